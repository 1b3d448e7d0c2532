"""`released.pickle` holds what `objects()` returned in the first release. Never write it again."""

import pickle
from pathlib import Path

from diskreplay.rllib import MultiAgentBatch, SampleBatch, Trajectory


def step(trajectory, obs):
    values = {"actions": 0, "rewards": 1.0, "new_obs": obs, "dones": False, "infos": {}}
    trajectory.add_action_reward_next_obs(0, "agent", "policy", values)


def objects():
    padded = SampleBatch(obs=[1, 0, 2, 3], seq_lens=[1, 2], state_in_0=[7, 8])
    trajectory = Trajectory()
    trajectory.add_init_obs(0, "agent", "policy", 0.0)
    step(trajectory, 1.0)
    collected = trajectory.get_sample_batch_and_reset()
    step(trajectory, 2.0)
    return MultiAgentBatch({"a": padded}, 5), collected, trajectory


def test_pickles_of_the_first_release_load():
    data = Path(__file__).with_name("released.pickle").read_bytes()
    multi, collected, trajectory = pickle.loads(data)
    assert (type(multi), type(multi["a"])) == (MultiAgentBatch, SampleBatch)
    assert (multi.env_steps(), multi.agent_steps()) == (5, 3)
    assert [multi["a"][1:][name].tolist() for name in ("obs", "state_in_0")] == [[2, 3], [8]]
    assert collected._initial_inputs == {collected["unroll_id"][0]: {"new_obs": 0}}
    step(trajectory, 3.0)
    assert trajectory.get_sample_batch_and_reset(with_obs=True)["obs"].tolist() == [1, 2]
