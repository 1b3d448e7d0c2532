ppo:
  run: PPO
  env: CartPole-v1
