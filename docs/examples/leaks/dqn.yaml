dqn:
  run: DQN
  env: CartPole-v1
  config:
    replay_buffer_config:
      type: diskreplay.integrations.rllib.DiskEpisodeReplayBuffer
