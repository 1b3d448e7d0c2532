"""Windows across episodes, extras, `Weighted` and mixtures; and resuming each from a state."""

import itertools
import json
import pickle
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import kernels
from diskreplay.offline import Mixture
from tests.helpers import assert_frequencies, episode, everything, rows

DRAWS = 30_000
ACROSS = dr.Windows(3, across_episodes=True)
GOALS = dr.Transitions(goals={"goal": dr.Goals("obs", future=0.5, random=0.5, discount=0.8)})


@pytest.fixture
def tasks(store):
    """Three episodes of 1, 3 and 2 steps, whose meta has a `task` and the first obs as `n`."""
    for obs, task in (([0, 1], "lift"), ([10, 11, 12, 13], "push"), ([20, 21, 22], "lift")):
        store.add_episode(episode(obs, actions=np.int64(obs[:-1]) + 1), {"task": task, "n": obs[0]})
    return store


def test_windows_follow_each_stream_of_each_writer_and_all_are_equally_likely(store, path):
    with dr.open(path, "a") as other:
        for t in range(5):
            for base, handle in ((0, store), (100, other)):
                obs = np.float32([base + t, base + 50 + t])
                handle.add_vector_step({"obs": obs, "terminateds": [t % 2 == 1, t == 0]})
                handle.flush()
    store.refresh()
    batch = dr.Sampler(store, ACROSS, seed=0).sample(DRAWS)
    starts = [base + t for base in (0, 50, 100, 150) for t in range(3)]
    assert_frequencies(map(tuple, batch["obs"]), {(s, s + 1, s + 2): 1 / 12 for s in starts})
    times = batch["obs"] % 100
    assert (batch["is_first"] == np.isin(times, [0, 2, 4, 50, 51])).all()


def test_no_window_passes_over_a_deleted_episode_of_a_stream(store):
    for first in (0, 2, 4, 6):
        store.add(rows([first, first + 1, first + 2], end="terminateds"))
    sampler = dr.Sampler(store, ACROSS)
    assert len(sampler) == 6
    store.delete_episodes(store.episodes()["id"][1:2])
    assert everything(sampler)["obs"].tolist() == [[4, 5, 6], [5, 6, 7]]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("by_shares", [False, True])
def test_no_window_or_goal_comes_from_an_episode_that_is_left_out(store, by_shares, is_streamed):
    for first in range(0, 50, 10):
        steps = rows([first, first + 1, first + 2], end="terminateds")
        if is_streamed:
            store.add(steps)
        else:
            store.add_episode(steps)
    ids = store.episodes()["id"]
    store.update_meta(ids, {"use": True})
    options = (
        {"selector": dr.Weighted("meta/use", {True: 1})}
        if by_shares
        else {"episodes": ids[[0, 2, 3]]}
    )
    windows, goals = (dr.Sampler(store, view, **options) for view in (ACROSS, GOALS))
    store.update_meta(ids[[1, 4]], {"use": False})
    # Episodes that were added whole follow each other as stored, so a window can pass over one.
    skipping = [] if is_streamed else [[0, 1, 20], [1, 20, 21]]
    assert everything(windows)["obs"].tolist() == [*skipping, [20, 21, 30], [21, 30, 31]]
    assert (len(goals), set(goals.sample(999)["goal"] // 10)) == (6, {0, 2, 3})


@pytest.mark.parametrize(
    "values",
    [
        [2**64 - 1, 1],
        [2**53 + 1, 0.5],
        [2**53 + 1, 1, 1.0],
        [10**30, 1],
        [True, 1],
        [False, 0.5],
        [[True, 2]],
        [True, False],
    ],
    ids=str,
)
def test_meta_is_never_rounded(store, values):
    for value in values:
        store.add_episode(episode([0, 1]), {"n": value})
    drawn = everything(dr.Sampler(store, extras=["meta/n"]))["meta"]["n"]
    assert repr(drawn.tolist()) == repr(values)


def test_the_dtype_of_meta_goes_by_the_live_episodes(tasks):
    sampler = dr.Sampler(tasks, extras=["meta/n"])
    without_meta = tasks.add_episode(episode([3, 4], actions=[4]))
    assert sampler.sample(1)["meta"]["n"].dtype == object
    tasks.delete_episodes([without_meta])
    assert sampler.sample(1)["meta"]["n"].dtype == np.int64


def test_meta_comes_as_numbers_or_objects_and_follows_labels(tasks):
    sampler = dr.Sampler(tasks, dr.Windows(2), extras=["meta/task", "meta/n"])
    meta = everything(sampler)["meta"]
    assert meta["task"].tolist() == ["lift", "push", "push", "push", "lift", "lift"]
    assert (meta["n"].dtype, meta["n"].tolist()) == (np.int64, [0, 10, 10, 10, 20, 20])
    tasks.update_meta(0, {"task": ["open", "it"]})
    tasks.add_episode(episode([30, 31], actions=[31]))
    meta = everything(sampler)["meta"]
    assert (meta["task"][0], meta["task"][-1], meta["n"][-1]) == (["open", "it"], None, None)
    meta["task"][0].clear()
    assert everything(sampler)["meta"]["task"][0] == ["open", "it"]


@pytest.mark.parametrize(
    ("view", "extra", "message"),
    [
        (dr.Transitions(), "step_ids", "Transitions has no extra 'step_ids'"),
        (dr.Windows(2), "masks", "for the names in offsets"),
        (dr.Windows(2), "meta/tsak", "No episode .* has 'tsak' .* 'task'"),
    ],
)
def test_extras_that_are_not_available_are_refused(tasks, view, extra, message):
    with pytest.raises(dr.DiskReplayError, match=message):
        dr.Sampler(tasks, view, extras=[extra]).sample(1)


@pytest.mark.parametrize(
    ("selector", "chances"),
    [
        (dr.Weighted("episode"), [1 / 3, 1 / 9, 1 / 9, 1 / 9, 1 / 6, 1 / 6]),
        (dr.Weighted("episode", {0: 1, np.int64(2): 3}), [1 / 4, 0, 0, 0, 3 / 8, 3 / 8]),
        (dr.Weighted("meta/task"), [1 / 6] * 6),
        (dr.Weighted("meta/task", {"lift": 1e308, "push": 1e308}), [1 / 6] * 6),
        (dr.Weighted("meta/task", {"lift": 1, "push": 3}), np.array([1, 3, 3, 3, 1, 1]) / 12),
        (dr.Weighted("meta/n", {10.0: 1, 20: 1}), [0, 1 / 6, 1 / 6, 1 / 6, 1 / 4, 1 / 4]),
    ],
    ids=str,
)
def test_groups_are_drawn_by_their_shares(tasks, selector, chances):
    drawn = dr.Sampler(tasks, selector=selector, seed=0).sample(DRAWS)["obs"]
    assert_frequencies(drawn, dict(zip([0, 10, 11, 12, 20, 21], chances, strict=True)))


def test_groups_follow_adds_labels_and_eviction(tasks):
    sampler = dr.Sampler(tasks, selector=dr.Weighted("meta/task"), seed=0)
    sampler.sample(1)
    tasks.add_episode(episode([30, 31], actions=[31]))
    tasks.update_meta(2, {"task": "pull"})
    tasks.resize(5)
    expected = {11: 1 / 6, 12: 1 / 6, 20: 1 / 6, 21: 1 / 6, 30: 1 / 3}
    assert_frequencies(sampler.sample(DRAWS)["obs"], expected)


def test_shares_that_name_no_group_are_refused(tasks):
    with pytest.raises(dr.EmptyError, match=r"psuh.* the groups are 'lift', 'push'"):
        dr.Sampler(tasks, selector=dr.Weighted("meta/task", {"lift": 1, "psuh": 1})).sample(1)
    with pytest.raises(dr.EmptyError, match="the groups are 'lift', 'push'"):
        dr.Sampler(tasks, selector=dr.Weighted("meta/task", {"psuh": 1})).sample(1)


def resumes(make):
    """Whether a state saved amid `batches()` gives the same next batches. `make` takes a seed."""
    first, second = make(1), make(2)
    batches = first.batches(6, prefetch=3)
    next(batches)
    state, expected = json.dumps(first.state_dict()), list(itertools.islice(batches, 5))
    second.load_state_dict(json.loads(state))
    resumed = [second.sample(6), *itertools.islice(second.batches(6), 4)]
    return pickle.dumps(resumed) == pickle.dumps(expected)


@pytest.mark.parametrize("view", [GOALS, ACROSS], ids=["goals", "across"])
@pytest.mark.parametrize(
    "selector", [dr.Uniform(), dr.Prioritized(), dr.Shuffled(), dr.Weighted("meta/task")], ids=str
)
def test_a_state_resumes_exactly(tasks, view, selector):
    assert resumes(lambda seed: dr.Sampler(tasks, view, selector, extras=["meta/n"], seed=seed))


@pytest.mark.parametrize("shares", [[1, 2], [0.3, 0.7]], ids=["whole rows", "odd rows"])
def test_a_mixtures_batches_resume_exactly(tasks, shares):
    def make(seed):
        selectors = dr.Weighted("episode"), dr.Prioritized()
        return Mixture(
            [dr.Sampler(tasks, GOALS, selector, seed=seed) for selector in selectors], shares
        )

    assert resumes(make)
    assert len(make(0)) == 12


def test_a_mixture_names_the_source_that_is_empty(tasks):
    online = tasks.table("online")
    mixture = Mixture([dr.Sampler(tasks, selector=dr.Shuffled()), dr.Sampler(online)])
    with pytest.raises(dr.EmptyError, match=r"In source 1 \(table 'online'"):
        next(mixture.batches(4))
    online.add_episode(episode([0, 1], actions=[1]))
    assert len(set(next(mixture.batches(12))["obs"][:6])) == 6


def test_a_state_is_refused_by_other_goals_or_shares(tasks):
    state = dr.Sampler(tasks, GOALS, dr.Weighted("episode")).state_dict()
    for others in ((dr.Transitions(), dr.Weighted("episode")), (GOALS, dr.Weighted("meta/task"))):
        with pytest.raises(ValueError, match=r"goals|by"):
            dr.Sampler(tasks, *others).load_state_dict(state)


@pytest.mark.parametrize(
    ("obs", "fill", "expected", "obs_count"),
    [
        ([10, 11, 12, 13], "zero", [0, 10, 11, 12, 13, 0], 4),
        ([10, 11, 12, 13], "edge", [10, 10, 11, 12, 13, 13], 4),
        ([10, 11, 12], "zero", [0, 10, 11, 12, 0, 0], 3),
        ([10, 11, 12], "edge", [10, 10, 11, 12, 12, 12], 3),
    ],
)
@pytest.mark.parametrize("more_columns", [[], ["next_obs"]])
def test_offsets_of_obs_reach_the_final_observation(
    store, obs, fill, expected, obs_count, more_columns
):
    store.add_episode({"obs": {"arm": obs}, "actions": [1, 2, 3]})
    offsets = dict.fromkeys(["obs/arm", "actions"], range(-1, 5))
    view = dr.Windows(5, pad="right", burn_in=1, fill=fill, offsets=offsets)
    batch = dr.Sampler(
        store, view, columns=["obs", "actions", *more_columns], extras=["masks"]
    ).get([0])
    assert batch["obs"]["arm"].tolist() == [expected]
    assert batch["masks"]["obs/arm"].tolist() == [[0 <= t < obs_count for t in range(-1, 5)]]
    assert batch["masks"]["actions"].tolist() == batch["mask"].tolist()


def test_masks_come_from_the_walks_that_find_the_columns(store):
    store.add_episode({"obs": [10, 11, 12], "actions": [1, 2], "rewards": [3, 4]})
    view = dr.Windows(2, offsets={"obs": [2, 3], "actions": [-1, 0], "rewards": [1, 2]})
    sampler = dr.Sampler(store, view, columns=["obs", "actions"], extras=["masks"])
    with mock.patch.object(kernels, "locate_windows", wraps=kernels.locate_windows) as walks:
        batch = sampler.get([0])
    assert walks.call_count == 3
    assert [(name, mask.tolist()) for name, mask in batch["masks"].items()] == [
        ("actions", [[False, True]]),
        ("obs", [[True, False]]),
        ("rewards", [[True, False]]),
    ]
    assert not np.shares_memory(batch["masks"]["actions"], batch["mask"])


def test_a_group_that_loses_its_steps_stops_neither_a_run_nor_its_restart(tasks):
    selector = dr.Weighted("meta/task", {"lift": 1, "push": 1})
    sampler = dr.Sampler(tasks, selector=selector)
    sampler.sample(1)
    tasks.delete_episodes([0])
    resumed = dr.Sampler(tasks, selector=selector)
    resumed.load_state_dict(sampler.state_dict())
    assert min(sampler.sample(50)["obs"]) == min(resumed.sample(50)["obs"]) == 10
