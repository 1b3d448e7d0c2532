"""The infos that a `VectorRecorder` stores, against those that each environment gave."""

import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, VectorEnv
from hypothesis import given
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.integrations.gymnasium import Recorder, VectorRecorder
from tests.helpers import everything

ENVS = 3
# Gymnasium keeps each key's values in one array, so a key has one type.
leaves = {
    "lives": st.integers(-9, 9),
    "cost": st.floats(allow_nan=False),
    "success": st.booleans(),
    "name": st.text(max_size=3),
    "place": st.lists(st.integers(0, 9), min_size=2, max_size=2).map(np.array),
}
flat_infos = st.fixed_dictionaries({}, optional=leaves)
infos = st.fixed_dictionaries({}, optional={**leaves, "episode": flat_infos})
vector_steps = st.lists(st.tuples(infos, st.booleans()), min_size=ENVS, max_size=ENVS)


class Scripted(VectorEnv):
    """A step's argument to `script` has each environment's info, and whether it terminates."""

    num_envs = ENVS
    single_observation_space = single_action_space = gymnasium.spaces.Discrete(99)
    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, script, shared=()):
        self.script, self.shared, self.obs = iter(script), dict(shared), np.arange(ENVS)

    def reset(self, **_):
        return self.obs, {}

    def step(self, _):
        env_infos, ended = zip(*next(self.script), strict=True)
        vector_info = dict(self.shared)
        for env, info in enumerate(env_infos):
            after_reset = {"final_info": info, "final_obs": 98, "lives": 3}
            vector_info = self._add_info(vector_info, after_reset if ended[env] else info, env)
        self.obs = self.obs + ENVS
        return self.obs, np.zeros(ENVS), np.array(ended), np.zeros(ENVS, bool), vector_info


def recorded_infos(store, envs, step_count):
    recorder = VectorRecorder(envs, store)
    recorder.reset()
    for _ in range(step_count):
        recorder.step(np.zeros(ENVS, int))
    store.flush()
    steps = everything(dr.Sampler(store))
    return steps["infos"][steps["obs"].argsort()].tolist()


def as_lists(info):
    if isinstance(info, dict):
        return {key: as_lists(value) for key, value in info.items()}
    return info.tolist() if isinstance(info, np.ndarray) else info


@given(st.lists(vector_steps, min_size=1, max_size=4))
def test_each_step_has_its_environments_info(script):
    with tempfile.TemporaryDirectory() as folder, dr.open(Path(folder, "store"), "a") as store:
        stored = recorded_infos(store, Scripted(script), len(script))
    assert stored == [as_lists(info) for step in script for info, _ in step]


def test_entries_without_a_mask_belong_to_all_environments(store):
    shared = {"level": 2, 7: [4, 5, 6], "log": {"time": np.float32([0, 1, 2])}, "kind": int}
    stored = recorded_infos(store, Scripted([[({}, False)] * ENVS], shared), 1)
    assert stored == [
        {"level": 2, "7": 4 + env, "log": {"time": env}, "kind": repr(int)} for env in range(ENVS)
    ]


def test_an_info_that_is_too_large_or_too_deep_is_refused(store):
    text, endless = "x" * (3 << 20), {}
    endless["again"] = endless
    for shared, problem in (
        ({"frame": np.zeros((ENVS, 3 << 20), np.uint8)}, "too long"),
        ({"one": text, "other": text}, "too long"),
        (endless, "too deeply"),
    ):
        with pytest.raises(dr.SchemaError, match=problem):
            recorded_infos(store, Scripted([[({}, False)] * ENVS], shared), 1)


class Counting(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(99)

    def reset(self, **_):
        return 0, {}

    def step(self, _):
        return 1, 0.0, True, False, {"lives": 3}


def add_one_step(store, infos):
    numbers = {"obs": [7], "next_obs": [8], "actions": [0], "rewards": np.float32([0])}
    store.add_episode({**numbers, "terminateds": [True], "truncateds": [False], "infos": infos})


def test_a_recorder_goes_on_with_a_table_whose_infos_are_columns(store):
    add_one_step(store, {"lives": [5]})
    recorder = Recorder(Counting(), store)
    recorder.reset()
    recorder.step(0)
    assert everything(dr.Sampler(store))["infos"]["lives"].tolist() == [5, 3]


def test_the_refusal_of_infos_shows_what_the_environment_gave(store):
    add_one_step(store, np.array(["text"], object))
    with pytest.raises(dr.SchemaError, match=r"holds text, got \{'level': 2\}"):
        recorded_infos(store, Scripted([[({}, False)] * ENVS], {"level": 2}), 1)
