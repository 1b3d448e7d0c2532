"""How often each goal is drawn. test_against_model.py checks goals' values after any history."""

import collections

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import assert_frequencies, episode, everything, rows

DRAWS = 40_000


def with_goal(store, goals, **options):
    return dr.Sampler(store, dr.Transitions(goals={"goal": goals}), seed=0, **options)


def chances_of(goals, ahead):
    """The chance of each distance, for a step that is `ahead` steps from its last observation."""
    chances = collections.Counter({0: goals.current, -1: goals.random})
    chances[ahead] += goals.final
    for distance in range(1, ahead + 1):
        if goals.discount is None:
            chances[distance] += goals.future / ahead
        else:
            stops_here = 1 if distance == ahead else 1 - goals.discount
            chances[distance] += goals.future * goals.discount ** (distance - 1) * stops_here
    return chances


@pytest.mark.parametrize("discount", [None, 0, 0.7])
@pytest.mark.parametrize(
    "shares",
    [{}, {"final": 1}, {"future": 0.4, "current": 0.2, "random": 0.3, "final": 0.1}],
    ids=str,
)
def test_distances_come_as_often_as_promised(store, shares, discount):
    for t in range(7):
        store.add(rows([t, t + 1]))
        store.flush()
    goals = dr.Goals("obs", discount=discount, **shares)
    batch = with_goal(store, goals).sample(DRAWS)
    expected = {(t, d): p / 7 for t in range(7) for d, p in chances_of(goals, 7 - t).items()}
    assert_frequencies(zip(batch["obs"], batch["goal_distance"], strict=True), expected)
    is_ahead = batch["goal_distance"] >= 0
    assert (batch["goal"] - batch["obs"] == batch["goal_distance"])[is_ahead].all()


def test_without_a_final_observation_the_last_step_has_the_last_goal(store):
    store.add_episode({"obs": [1, 2, 3], "terminateds": [False, False, True]})
    batch = everything(with_goal(store, dr.Goals("obs", final=1)))
    assert (batch["goal"].tolist(), batch["goal_distance"].tolist()) == ([3, 3, 3], [2, 1, 0])


@pytest.mark.parametrize("steps", [1, 3, 2**60])
def test_a_goal_some_steps_ahead_stops_at_the_last_known_observation(store, steps):
    for t in range(5):
        store.add(rows([t, t + 1]))
        store.flush()
    store.add_episode({"obs": np.float32([10, 11, 12])} | ends_in_a_terminal_state(3))
    goals = {"waypoint": dr.Goals("obs", steps=steps), "goal": dr.Goals("obs", final=1)}
    batch = everything(dr.Sampler(store, dr.Transitions(goals=goals)))
    assert batch["goal"].tolist() == [5] * 5 + [12] * 3
    assert np.array_equal(batch["waypoint"], np.minimum(batch["obs"] + steps, batch["goal"]))
    assert np.array_equal(batch["waypoint_distance"], batch["waypoint"] - batch["obs"])


def ends_in_a_terminal_state(length):
    episode_columns = episode(range(length + 1))
    return {name: episode_columns[name] for name in ("rewards", "terminateds", "truncateds")}


def test_a_state_from_before_goals_had_steps_loads(store):
    store.add_episode(episode(range(9)))
    saving, loading = (with_goal(store, dr.Goals("obs", discount=0.5)) for _ in range(2))
    saving.sample(3)
    state = saving.state_dict()
    del state["options"]["goals"]["goal"]["steps"]
    loading.load_state_dict(state)
    np.testing.assert_equal(loading.sample(9), saving.sample(9))
    with pytest.raises(dr.DiskReplayError, match="same options"):
        with_goal(store, dr.Goals("obs", steps=2)).load_state_dict(
            with_goal(store, dr.Goals("obs", steps=3)).state_dict()
        )


def test_a_random_goal_is_any_step_that_the_sampler_can_draw(store):
    ids = [store.add_episode(episode(obs)) for obs in ([0, 1], [10, 11, 12, 13], [20, 21, 22])]
    batch = with_goal(store, dr.Goals("obs", random=1), episodes=ids[:2]).sample(DRAWS)
    steps = [0, 10, 11, 12]
    expected = {(step, goal): 1 / 16 for step in steps for goal in steps}
    assert_frequencies(zip(batch["obs"], batch["goal"], strict=True), expected)


def test_several_goals_are_independent_and_each_is_a_part_of_obs(store):
    obs = {"place": np.arange(4), "arm": {"angle": 10 * np.arange(4), "speed": np.ones((4, 2))}}
    store.add_episode({"obs": obs, "actions": np.zeros(3)})
    goals = {"near": dr.Goals("obs/place"), "far": dr.Goals("obs/arm")}
    sampler = dr.Sampler(store, dr.Transitions(goals=goals), columns=["actions"], seed=0)
    batch = sampler.get(sampler.ids()[:1].repeat(DRAWS))
    assert "obs" not in batch
    assert batch["far"]["speed"].shape == (DRAWS, 2)
    expected = {(near, far): 1 / 9 for near in (1, 2, 3) for far in (10, 20, 30)}
    assert_frequencies(zip(batch["near"], batch["far"]["angle"], strict=True), expected)


def test_goals_are_right_in_episodes_of_many_timeslices(store):
    sampler = with_goal(store, dr.Goals("obs"))
    for t in range(400):
        obs = np.float32([t, 1000 + t])
        store.add_vector_step({"obs": obs, "next_obs": obs + 1, "terminateds": [False, t == 250]})
        if t % 3 == 0:
            store.flush()
        batch = sampler.sample(20)
        assert (batch["goal"] - batch["obs"] == batch["goal_distance"]).all()
        assert not ((batch["obs"] > 999) & (batch["obs"] <= 1250) & (batch["goal"] > 1251)).any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dr.Goals("obs", future=0.5), "must add up to 1"),
        (lambda: dr.Goals("obs", random=0.3), "must add up to 1"),
        (lambda: dr.Goals("obs", steps=0), "steps must be at least 1"),
        (lambda: dr.Goals("obs", steps=2, future=1), "takes no shares"),
        (lambda: dr.Goals("obs", steps=2, discount=0.9), "no discount"),
        (lambda: dr.Goals("obs", discount=1), "use final="),
        (lambda: dr.Transitions(goals=dr.Goals("obs")), "must be a dict"),
        (lambda: dr.Transitions(goals={"obs": dr.Goals("obs")}), "'obs'"),
        (lambda: dr.Transitions(goals={"ids": dr.Goals("obs")}), "has 'ids' anyway"),
        (lambda: dr.Transitions(goals={"goal": dr.Goals("rewards")}), "no part of 'obs'"),
        (lambda: dr.Transitions(goals={"goal": dr.Goals("obs/achieved")}), "'obs/achieved'"),
    ],
)
def test_bad_goals_are_refused(store, make, message):
    store.add_episode(episode([0, 1]))
    with pytest.raises(dr.DiskReplayError, match=message):
        dr.Sampler(store, make())
