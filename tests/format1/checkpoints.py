"""Writes one small checkpoint of each kind: `python -m tests.format1.checkpoints FOLDER`.

Release 1.1 wrote `released-1.1/checkpoints` with this script, so the script uses only what 1.1 has.
Never write that folder again. The tests also run the script on today's code.
"""

import json
import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import diskreplay as dr
from diskreplay import offline, rllib
from tests.format1 import contents

SB3_STEPS = 6
SB3_KWARGS = {"n_steps": 2, "gamma": 0.5, "cache": "16MB"}
EPISODE_ERRORS = [1.0, 2.0, 4.0]


def open_ring():
    """The table that the samplers' states belong to."""
    return dr.open(contents.FOLDER / "released" / "store", table="ring")


def samplers_of(ring, seed):
    """By name, the samplers whose `state_dict()` is saved."""

    def sampler(view=None, selector=None):
        return dr.Sampler(ring, view or dr.Transitions(), selector or dr.Uniform(), seed=seed)

    return {
        "windows": sampler(dr.Windows(2)),
        "shuffled": sampler(selector=dr.Shuffled()),
        "prioritized": sampler(selector=dr.Prioritized(alpha=1, eps=0)),
        "mixture": offline.Mixture([sampler(), sampler(selector=dr.Shuffled())], [1, 2]),
    }


def write_samplers(folder):
    """Each state is saved beside the ids of the batch that was drawn next."""
    saved = {}
    with open_ring() as ring:
        for name, sampler in samplers_of(ring, seed=1).items():
            if name == "prioritized":
                sampler.update_priorities(sampler.ids(), sampler.get(sampler.ids())["obs"])
            sampler.sample(4)
            saved[name] = {"state": sampler.state_dict(), "ids": sampler.sample(20)["ids"].tolist()}
    (folder / "samplers.json").write_text(json.dumps(saved))


def write_rllib_classes(folder):
    """The buffers of `diskreplay.rllib`, which need neither Ray nor torch."""

    def save(name, buffer):
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(buffer.get_state()))

    with rllib.ReplayBuffer(6) as buffer:
        for number in range(3):
            buffer.add(contents.item(number))
        buffer.sample(1)
        save("replay", buffer)
    with rllib.PrioritizedReplayBuffer(6, alpha=0.5) as buffer:
        for number in range(3):
            buffer.add(contents.item(number), 2.0)
        buffer.update_priorities([2], [8])
        save("prioritized", buffer)
    for mode in ("independent", "lockstep"):
        with rllib.LocalReplayBuffer(replay_mode=mode) as buffer:
            buffer.add_batch(rllib.MultiAgentBatch(contents.agents(), 2))
            save(f"local-{mode}", buffer)
    fragments = [contents.fragment(*step) for step in ((1, 0, False), (2, 5, False), (1, 1, True))]
    with rllib.SegmentationBuffer() as buffer:
        for fragment in fragments:
            buffer.add(fragment)
        save("segmentation", buffer)
    with rllib.MultiAgentSegmentationBuffer() as buffer:
        for fragment in fragments:
            buffer.add(rllib.MultiAgentBatch({"b/2": fragment}, 1))
        save("multi-agent-segmentation", buffer)


def write_rllib_integration(folder):
    """The state of an episode buffer, and the classes as an algorithm's checkpoint holds them."""
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    from diskreplay.integrations.rllib import DiskEpisodeReplayBuffer, DiskOfflineData

    episode = SingleAgentEpisode(
        observations=[np.float32([t]) for t in range(4)],
        actions=[0, 1, 0],
        rewards=[10.0, 11.0, 12.0],
        terminated=True,
        len_lookback_buffer=0,
    )
    buffer = DiskEpisodeReplayBuffer(10, alpha=1, beta=1)
    buffer.add(episode)
    timesteps = [int(drawn.get_observations(0)[0]) for drawn in buffer.sample(60)]
    buffer.update_priorities(np.take(EPISODE_ERRORS, timesteps))
    (folder / "episode-buffer.pickle").write_bytes(pickle.dumps(buffer.get_state()))
    buffer.close()
    config = {
        "replay_buffer_config": {"type": DiskEpisodeReplayBuffer, "capacity": 10},
        "offline_data_class": DiskOfflineData,
    }
    (folder / "algorithm-config.pickle").write_bytes(pickle.dumps(config))


def write_sb3(folder):
    """In both buffers, step `t` has the reward `t` and an observation that is full of `t`."""
    from stable_baselines3 import DQN
    from stable_baselines3.common.envs import BitFlippingEnv

    from diskreplay.integrations.sb3 import DiskHerReplayBuffer, DiskReplayBuffer

    def filled_model(policy, env, buffer_class, buffer_kwargs, obs_at):
        model = DQN(
            policy,
            env,
            buffer_size=50,
            gamma=0.5,
            policy_kwargs={"net_arch": []},
            replay_buffer_class=buffer_class,
            replay_buffer_kwargs=dict(buffer_kwargs),
        )
        for t in range(SB3_STEPS):
            action, reward, done = np.array([t % 2]), np.array([t]), np.array([t == SB3_STEPS - 1])
            model.replay_buffer.add(obs_at(t), obs_at(t + 1), action, reward, done, [{}])
        return model

    def cart_pole_obs(t):
        return np.full((1, 4), t)

    def goal_obs(t):
        return dict.fromkeys(("observation", "achieved_goal", "desired_goal"), np.full((1, 2), t))

    model = filled_model("MlpPolicy", "CartPole-v1", DiskReplayBuffer, SB3_KWARGS, cart_pole_obs)
    model.save_replay_buffer(folder / "sb3-buffer.pickle")
    model.save(folder / "sb3-model.zip", include=["replay_buffer"])
    her_kwargs = {"n_sampled_goal": 1, "goal_selection_strategy": "final"}
    env = BitFlippingEnv(2)
    model = filled_model("MultiInputPolicy", env, DiskHerReplayBuffer, her_kwargs, goal_obs)
    model.save_replay_buffer(folder / "sb3-her-buffer.pickle")


def write_options(folder):
    """The views, selectors and codecs, which a program may have put into a model's arguments."""
    options = [
        dr.Transitions(n_step=3, goals={"goal": dr.Goals("obs", future=0.5, random=0.5)}),
        dr.Windows(4),
        dr.Uniform(),
        dr.Prioritized(alpha=0.5, name="run"),
        dr.Shuffled(),
        dr.Weighted("meta/task", {"lift": 1, "push": 3}),
        dr.Video(keyframe_every=3),
        dr.Jpeg(),
    ]
    (folder / "options.pickle").write_bytes(pickle.dumps(options))
    return options


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True)
    with mock.patch("platform.node", return_value="host"):
        for write in (
            write_samplers,
            write_rllib_classes,
            write_options,
            write_sb3,
            write_rllib_integration,
        ):
            write(target)
