"""`ParallelRecorder(joint=True)`, against what the environment really gave."""

import copy
import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

import diskreplay as dr
from diskreplay.errors import UsageError
from diskreplay.integrations.gymnasium import spaces_of
from diskreplay.integrations.pettingzoo import ParallelRecorder
from tests.helpers import ROOT, everything, extra

# An agent's first time step, its number of steps, and whether it ends by a time limit.
LIVES = st.tuples(st.integers(0, 1), st.integers(1, 5), st.booleans())


class Scripted(ParallelEnv):
    """Agent i observes 100 * i + t + 1 at time t, in an array that it reuses."""

    def __init__(self, lives=((0, 3, False), (0, 1, False)), widths=None):
        self.lives = dict(enumerate(lives))
        self.possible_agents = list(self.lives)
        self.arrays = [np.zeros(width, np.float32) for width in widths or [2] * len(lives)]
        self.clock = np.zeros(1, np.int64)

    def observation_space(self, agent):
        return spaces.Box(0, 999, self.arrays[agent].shape)

    def action_space(self, agent):
        return spaces.Discrete(999)

    def state(self):
        return self.clock

    def reset(self, seed=None, options=None):
        self.clock[:] = 0
        return self.observe([]), {}

    def step(self, actions):
        self.clock += 1
        acted = self.agents
        observations = self.observe(acted)
        left = [agent for agent in acted if agent not in self.agents]
        terminations = {agent: agent in left and not self.lives[agent][2] for agent in observations}
        truncations = {agent: agent in left and self.lives[agent][2] for agent in observations}
        rewards = {agent: agent + 1 for agent in acted}
        return observations, rewards, terminations, truncations, {0: {"t": self.clock[0]}}

    def observe(self, acted):
        t = self.clock[0]
        self.agents = [a for a, (first, n, _) in self.lives.items() if first <= t < first + n]
        for agent, array in enumerate(self.arrays):
            array[:] = 100 * agent + t + 1
        return {agent: self.arrays[agent] for agent in {*acted, *self.agents}}


def play(env):
    env.reset(seed=3)
    while env.agents:
        env.step({agent: 10 + agent for agent in env.agents})


@given(st.lists(LIVES, max_size=3), st.booleans(), st.booleans(), st.integers(1, 3))
def test_a_row_has_all_agents_at_one_time(tmp_path_factory, others, is_cut, is_mixed, n_step):
    lives = [(0, 2, is_cut), *others]
    widths = [1 + agent * is_mixed for agent in range(len(lives))]
    with dr.open(tmp_path_factory.mktemp("joint"), "a") as store:
        env = ParallelRecorder(Scripted(lives, widths), store, joint=True)
        for _ in range(2):
            play(env)
        batch = everything(dr.Sampler(store, dr.Transitions(n_step=n_step, gamma=1)))
        episodes, names = store.episodes(), store.attrs["agents"]

    first, length, is_truncated = map(np.array, zip(*lives, strict=True))
    agents, stop = np.arange(len(lives)), first + length
    t = np.tile(np.arange(stop.max()), 2)[:, None]
    next_t = np.minimum(t + n_step, stop.max())
    is_over, is_terminal = next_t[:, 0] == stop.max(), not is_truncated[stop == stop.max()].any()
    for name in ("obs", "next_obs", "actions"):
        is_by_agent = isinstance(batch[name], dict)
        assert is_by_agent == (len(set(widths)) > 1)
        parts = [batch[name][key] for key in names] if is_by_agent else batch[name].swapaxes(0, 1)
        batch[name] = np.stack([part.reshape(len(t), -1)[:, -1] for part in parts], 1)
    expected = {
        "obs": (100 * agents + t + 1) * ((first <= t) & (t <= stop)),
        "next_obs": (100 * agents + next_t + 1) * (next_t <= stop),
        "actions": (10 + agents) * ((first <= t) & (t < stop)),
        "rewards": (agents + 1) * np.maximum(np.minimum(next_t, stop) - np.maximum(t, first), 0),
        "alive": (first <= t) & (t < stop),
        "next_alive": next_t < stop + is_truncated,
        "state": t,
        "next_state": next_t,
        "terminateds": is_over & is_terminal,
        "truncateds": is_over & (not is_terminal),
    }
    found = {name: batch[name].reshape(values.shape) for name, values in expected.items()}
    np.testing.assert_equal(found, expected)
    assert batch["infos"][0] == {"0": {"t": 1}}
    assert [meta["seed"] for meta in episodes["meta"]] == [3, 3]
    assert episodes["finished"].all()


def test_a_step_after_one_that_raised_begins_a_new_episode(store):
    class Failing(Scripted):
        def step(self, actions):
            result = super().step(actions)
            if self.clock[0] == 2:
                raise KeyboardInterrupt
            return result

    env = ParallelRecorder(Failing([(0, 6, False)]), store, joint=True)
    with pytest.raises(KeyboardInterrupt):
        play(env)
    while env.agents:
        env.step({0: 0})
    batch = everything(dr.Sampler(store))
    assert np.c_[batch["state"], batch["next_state"]].tolist() == [[0, 1], [3, 4], [4, 5], [5, 6]]
    assert store.episodes()["length"].tolist() == [1, 3]


def test_a_truncated_game_without_its_final_observation_is_not_bootstrapped_from_zeros(store):
    class Silent(Scripted):
        def observe(self, acted):
            return super().observe([])

    play(ParallelRecorder(Silent([(0, 3, True)]), store, joint=True))
    assert (len(store), len(dr.Sampler(store))) == (3, 2)


@pytest.mark.parametrize("state", [ParallelEnv.state, {"as": "in the tutorial"}, lambda env: None])
@pytest.mark.parametrize("more", [{}, {"metadata": {}}])
def test_an_environment_may_have_no_state(store, state, more):
    env = type("Stateless", (Scripted,), {"state": state, **more})()
    play(ParallelRecorder(BaseParallelWrapper(env), store, joint=True))
    assert (len(store), {"state", "next_state"} & store.schema.keys()) == (3, set())


@pytest.mark.parametrize(
    "state",
    [lambda env: env.missing, lambda env: env.agents[1], lambda env: env.agents],
    ids=["at once", "in the game", "shrinks"],
)
def test_a_state_that_cannot_be_stored_is_refused_with_a_way_out(store, state):
    env = type("Broken", (Scripted,), {"state": state})()
    with pytest.raises(dr.DiskReplayError, match="pass state=False"):
        play(ParallelRecorder(env, store, joint=True))
    play(ParallelRecorder(env, store, joint=True, state=False))
    assert len(store) == 3


def test_the_last_step_is_kept_where_the_state_fails_after_the_game(store):
    env = type("Fallen", (Scripted,), {"state": lambda env: env.agents[0] + 7})()
    play(ParallelRecorder(env, store, joint=True))
    batch = everything(dr.Sampler(store))
    assert (batch["next_state"].tolist(), batch["terminateds"][-1]) == ([7, 7, 0], True)


def test_cameras_with_a_codec_get_a_part_for_each_agent(path):
    class Seeing(Scripted):
        def observation_space(self, agent):
            return spaces.Box(0, 255, (8, 8, 3), np.uint8)

    env = Seeing()
    env.arrays = [np.zeros((8, 8, 3), np.uint8) for _ in env.arrays]
    for options in ({"codecs": {"obs": dr.Jpeg()}}, {}):
        with dr.open(path, "a", **options) as store:
            play(ParallelRecorder(env, store, joint=True))
            assert list(store.codecs) == ["obs/0", "obs/1"]
            assert list(spaces_of(store)[0]) == ["0", "1"]


def test_what_cannot_be_recorded_is_refused_when_the_recorder_is_made(store):
    play(ParallelRecorder(Scripted(), store, joint=True))
    reordered, unlisted, graphs = Scripted(), Scripted(), Scripted()
    reordered.possible_agents.reverse()
    del unlisted.possible_agents
    graphs.observation_space = lambda agent: spaces.Sequence(spaces.Discrete(2))
    for env, options, cause in (
        (reordered, {}, r"recorded with the agents \['0', '1'\]"),
        (unlisted, {}, "needs all agents in env.possible_agents"),
        (graphs, {}, "no fixed shape"),
        (Scripted(widths=[3, 3]), {}, "another observation_space"),
        (Scripted(), {"policy_of": repr}, "Leave policy_of out"),
        (AECEnv(), {}, "needs a parallel environment"),
        (gymnasium.make("CartPole-v1"), {}, "needs a parallel environment"),
    ):
        with pytest.raises(dr.DiskReplayError, match=cause):
            ParallelRecorder(env, store, joint=True, **options)
    assert len(store) == 3
    store.flush()
    with dr.open(store.path) as reader, pytest.raises(dr.errors.ReadOnlyError):
        ParallelRecorder(Scripted(), reader)


def test_a_missing_action_is_refused_before_the_step_and_an_unlisted_agent_at_once(store):
    env = ParallelRecorder(Scripted(), store, joint=True)
    env.reset()
    with pytest.raises(UsageError, match="has no action"):
        env.step({0: 0})
    assert env.unwrapped.clock[0] == 0
    crowded = Scripted([(0, 1, False)] * 3)
    crowded.possible_agents.pop()
    with pytest.raises(dr.SchemaError, match=r"is not in env\.possible_agents"):
        ParallelRecorder(crowded, store, joint=True).reset()


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "module", ["mpe2.simple_adversary_v3", "pettingzoo.butterfly.knights_archers_zombies_v11"]
)
def test_real_games_are_stored_as_they_were_played(store, module, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = ParallelRecorder(extra(module).parallel_env(), store, joint=True)
    random, played = np.random.default_rng(0), []
    observations, _ = env.reset(seed=0)
    while env.agents:
        actions = {agent: random.integers(5) for agent in env.agents}
        before = copy.deepcopy((observations, env.state()))
        observations, rewards, *_ = env.step(actions)
        played.append((*before, actions, rewards, env.state().copy()))
    steps = store.episode(store.episodes()["id"][0])
    assert len(steps["alive"]) == len(played)
    for t, (observations, state, actions, rewards, next_state) in enumerate(played):
        np.testing.assert_equal((steps["state"][t], steps["next_state"][t]), (state, next_state))
        for place, agent in enumerate(env.possible_agents):
            assert steps["alive"][t, place] == (agent in actions)
            assert steps["rewards"][t, place] == np.float32(rewards.get(agent, 0))
            for name, values in (("obs", observations), ("actions", actions)):
                column = steps[name]
                found = column[agent][t] if isinstance(column, dict) else column[t, place]
                np.testing.assert_equal(found, values.get(agent, 0))


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
def test_the_manuals_example_runs(tmp_path, monkeypatch):
    extra("mpe2")
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs/training.md").read_text(), {"dr": dr}
    exec(re.search(r"```py\n(from mpe2.*?)```", page, re.S)[1], names)  # noqa: S102
    assert (names["targets"].shape, names["team_targets"].shape) == ((256, 3), (32, 25))
    names["store"].close()
