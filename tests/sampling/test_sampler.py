"""`Sampler`: its batches, epochs, ranks, saved states, copies, threads and prefetching."""

import contextlib
import itertools
import json
import pickle
import sys
import threading
import time
import traceback
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.errors import ReentryError, StorageError
from tests.helpers import episode, everything, rows, wait_until
from tests.sweeping import Sweep

SELECTORS = [dr.Uniform(), dr.Prioritized(), dr.Shuffled()]


@pytest.fixture
def filled(store):
    """Ten episodes of 7 steps. Episode i has the observations from 10 * i on."""
    for first in range(0, 100, 10):
        store.add_episode(episode(range(first, first + 8), actions=np.arange(7)))
    return store


def ids_of(batches):
    return [batch["ids"].tolist() for batch in batches]


def test_a_batch_has_the_documented_keys_and_dtypes(filled):
    batch = dr.Sampler(filled, selector=dr.Prioritized()).sample(5)
    assert {name: column.dtype.name for name, column in batch.items()} == {
        **dict.fromkeys(["obs", "next_obs", "rewards", "discounts", "weights"], "float32"),
        **dict.fromkeys(["terminateds", "truncateds"], "bool"),
        **dict.fromkeys(["actions", "ids"], "int64"),
    }
    assert {column.shape for column in batch.values()} == {(5,)}


@pytest.mark.parametrize(
    ("view", "columns", "keys"),
    [
        (dr.Transitions(), ["obs"], "obs next_obs discounts ids"),
        (dr.Transitions(), ["next_obs"], "next_obs discounts ids"),
        (dr.Transitions(n_step=2), ["actions", "episode_ids"], "actions discounts ids episode_ids"),
        (dr.Windows(3), ["obs"], "obs mask timesteps ids"),
        (dr.Windows(3), ["next_obs"], "next_obs mask timesteps ids"),
        (dr.Windows(3, returns_to_go=True), [], "mask timesteps returns_to_go ids"),
    ],
)
def test_columns_choose_the_keys_and_not_the_values(filled, view, columns, keys):
    batch = everything(dr.Sampler(filled, view, columns=columns))
    assert batch.keys() == set(keys.split())
    full = everything(dr.Sampler(filled, view, columns=[*filled.schema, "next_obs", "episode_ids"]))
    for name, column in batch.items():
        assert np.array_equal(column, full[name])


@pytest.mark.parametrize("view", [dr.Transitions(), dr.Windows(3, returns_to_go=True)])
def test_writing_into_a_batch_changes_no_other(filled, view):
    filled.flush()
    sampler = dr.Sampler(filled, view)
    before = pickle.dumps(everything(sampler))
    for column in everything(sampler).values():
        column[...] = 0
    assert pickle.dumps(everything(sampler)) == before


@pytest.mark.parametrize("view", [dr.Transitions(n_step=2, frame_stack=2), dr.Windows(3)])
def test_no_ids_give_a_batch_of_no_rows(filled, view):
    sampler = dr.Sampler(filled, view, dr.Prioritized())
    shapes = {name: (0, *column.shape[1:]) for name, column in sampler.sample(1).items()}
    assert {name: column.shape for name, column in sampler.get([]).items()} == shapes


@pytest.mark.parametrize("selector", SELECTORS)
def test_a_seed_gives_the_same_batches_whatever_the_cache_and_the_segments(tmp_path, selector):
    drawn = []
    for segment_size, cache in [(200, None), (7, 0), (31, 4000)]:
        with dr.open(tmp_path / str(segment_size), "a") as store:
            for start in range(0, 200, segment_size):
                obs = np.arange(start, min(start + segment_size, 200))
                store.add({"obs": obs, "terminateds": obs % 23 == 22})
                store.flush()
        with dr.open(tmp_path / str(segment_size), cache=cache) as store:
            sampler = dr.Sampler(store, dr.Windows(5, stride=2), selector, seed=3)
            drawn.append([sampler.sample(64)["obs"].tolist() for _ in range(4)])
    assert drawn[0] == drawn[1] == drawn[2]


@pytest.mark.parametrize("selector", SELECTORS)
def test_a_state_from_any_point_resumes_the_stream(filled, path, selector):
    def step(sampler):
        batch = sampler.sample(16)
        if isinstance(selector, dr.Prioritized):
            sampler.update_priorities(batch["ids"], batch["obs"])
        return batch["ids"].tolist(), ids_of(sampler.epoch(70))

    sampler, states, stream = dr.Sampler(filled, selector=selector), [], []
    for _ in range(12):
        states.append(json.dumps(sampler.state_dict()))
        stream.append(step(sampler))
    filled.flush()
    with dr.open(path) as store:
        for point, state in enumerate(states):
            resumed = dr.Sampler(store, selector=selector, seed=99)
            resumed.sample(3)
            resumed.load_state_dict(json.loads(state))
            assert [step(resumed) for _ in stream[point:]] == stream[point:]


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(filled, tmp_path):
    sampler = dr.Sampler(filled, selector=dr.Prioritized(), seed=0)
    original = sampler.state_dict()
    with dr.open(tmp_path / "other", "a") as other:
        foreign = dr.Sampler(other, selector=dr.Prioritized()).state_dict()
    for state, message in [
        (dr.Sampler(filled).state_dict(), "selector='Uniform'"),
        (dr.Sampler(filled, dr.Transitions(n_step=2), dr.Prioritized()).state_dict(), "n_step=2"),
        (foreign, "another store"),
        (original | {"selector": original["selector"][:-20]}, "not what state_dict"),
        ({}, "not what state_dict"),
        (None, "not what state_dict"),
    ]:
        with pytest.raises(dr.DiskReplayError, match=message):
            sampler.load_state_dict(state)
        assert sampler.state_dict() == original


@pytest.mark.parametrize("selector", SELECTORS)
def test_an_epoch_has_every_step_once_in_a_new_order(filled, selector):
    sampler = dr.Sampler(filled, selector=selector, seed=0)
    first, second = ids_of(sampler.epoch(32)), ids_of(sampler.epoch(32))
    assert list(map(len, first)) == [32, 32, 6]
    assert sorted(np.concatenate(first)) == sampler.ids().tolist()
    assert first != second


def test_an_epoch_skips_what_is_deleted_and_leaves_out_what_is_new(filled):
    sampler = dr.Sampler(filled, selector=dr.Shuffled(), seed=0)
    epoch = sampler.epoch(1000)
    early = sampler.sample(10)["obs"]
    filled.delete_episodes(filled.episodes()["id"][:5])
    left = set(everything(sampler)["obs"])
    filled.add_episode(episode([500, 501], actions=[0]))
    assert set(next(epoch)["obs"]) == left
    assert set(sampler.sample(len(left - set(early)))["obs"]) == left - set(early)
    assert set(sampler.sample(36)["obs"]) == left | {500}


def ranks_of(stores, *view):
    """Return a shuffled sampler on each store, as the ranks of one data-parallel job."""
    selectors = (dr.Shuffled(rank=rank, world_size=len(stores)) for rank in range(len(stores)))
    return [dr.Sampler(store, *view, selector=next(selectors), seed=4) for store in stores]


@pytest.mark.parametrize("view", [dr.Transitions(), dr.Windows(2, pad=None, stride=2)])
@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_ranks_share_each_epoch(filled, world_size, view):
    shares = []
    for sampler in ranks_of([filled] * world_size, view):
        share = sorted(np.concatenate(ids_of(sampler.epoch(8))))
        early, state = sampler.sample(1)["ids"], json.dumps(sampler.state_dict())
        sampler.sample(2)
        sampler.load_state_dict(json.loads(state))
        assert sorted([*early, *sampler.sample(2 * len(share) - 1)["ids"]]) == sorted(2 * share)
        shares += share
    assert sorted(shares) == sampler.ids().tolist()


@pytest.mark.parametrize("change", ["add", "evict", "delete"])
def test_ranks_at_other_versions_share_no_step(filled, path, change):
    filled.flush()
    with dr.open(path) as earlier:
        if change == "delete":
            filled.delete_episodes([3])
        else:
            filled.resize(70 if change == "evict" else None)
            filled.add_episode(episode([500, 501], actions=[0]))
        ranks = ranks_of([earlier, filled])
        first, second = (set(rank.sample(200)["ids"]) for rank in ranks)
        assert first.isdisjoint(second)
        assert first | second >= set(ranks[0].ids()) & set(ranks[1].ids())
        assert [set(next(rank.epoch(99))["ids"]) for rank in ranks] == [first, second]


def test_a_rank_of_an_earlier_release_ends_its_epoch_as_it_began_it(filled):
    whole = dr.Sampler(filled, selector=dr.Shuffled(), seed=4)
    order, state = whole.sample(70)["ids"], whole.state_dict()
    del state["loader"]
    state["options"] |= {"rank": 1, "world_size": 2}
    state["selector"]["cursor"] = 11
    rank = ranks_of([filled] * 2)[1]
    rank.load_state_dict(state)
    rank.load_state_dict(rank.state_dict())
    assert rank.sample(30)["ids"].tolist() == order[11::2].tolist()


@pytest.mark.parametrize("selector", SELECTORS)
def test_episodes_limit_the_draws(filled, selector):
    chosen = filled.episodes()["id"][[7, 2]]
    sampler = dr.Sampler(filled, selector=selector, episodes=chosen, seed=0)
    filled.add_episode(episode([500, 501], actions=[0]))
    assert set(sampler.sample(500)["obs"]) == {*range(20, 27), *range(70, 77)}
    filled.delete_episodes(chosen[:1])
    assert set(sampler.sample(500)["obs"]) == set(range(20, 27))
    with pytest.raises(dr.EmptyError, match="in the given episodes"):
        dr.Sampler(filled, selector=selector, episodes=[]).sample(1)


def test_a_sampler_that_was_idle_through_many_changes_catches_up(path):
    with dr.open(path, "a", capacity=150) as store:
        store.add(rows([0, 1]))
        idle, busy = dr.Sampler(store, selector=dr.Prioritized()), dr.Sampler(store)
        for t in range(1, 200):
            store.add(rows([t, t + 1]))
            busy.sample(1)
        assert set(idle.sample(10_000)["obs"]) == set(range(50, 200))


def test_one_nan_or_huge_reward_stays_in_its_own_episode(store):
    for rewards in ([1, 2], [np.nan, 1], [1e30, np.inf], [3, 4]):
        store.add_episode({"rewards": np.float32(rewards)})
    batch = everything(dr.Sampler(store, dr.Windows(1, returns_to_go=True)))
    expected = [3, 2, np.nan, 1, np.inf, np.inf, 7, 4]
    np.testing.assert_array_equal(batch["returns_to_go"][:, 0], expected)


def test_returns_of_long_episodes_agree_with_a_loop(store):
    rewards = np.random.default_rng(0).normal(size=(3, 150_000))
    expected = np.zeros_like(rewards)
    for t in reversed(range(rewards.shape[1])):
        expected[:, t] = rewards[:, t] + 0.999 * expected[:, (t + 1) % rewards.shape[1]]
    for episode_rewards in rewards:
        store.add_episode({"rewards": episode_rewards})
    batch = everything(dr.Sampler(store, dr.Windows(1, returns_to_go=True, gamma=0.999)))
    assert np.allclose(batch["returns_to_go"].reshape(3, -1), expected, rtol=1e-9, atol=1e-9)


def test_vector_rewards_are_summed_along_time_only(store):
    store.add_episode({"rewards": np.float32([[1, 10], [2, 20], [4, 40]])})
    batch = everything(dr.Sampler(store, dr.Transitions(n_step=2, gamma=0.5)))
    assert batch["rewards"].tolist() == [[2, 20], [4, 40], [4, 40]]
    batch = everything(dr.Sampler(store, dr.Windows(2, returns_to_go=True)))
    assert batch["returns_to_go"][0].tolist() == [[0, 0], [7, 70]]


def test_a_pickled_copy_draws_its_own_stream_and_a_prioritized_one_raises(filled):
    filled.flush()

    def streams():
        sampler = dr.Sampler(filled, seed=1)
        copies = [pickle.loads(pickle.dumps(sampler)) for _ in range(2)]
        return [tuple(drawer.sample(20)["ids"]) for drawer in (sampler, *copies)]

    assert len(set(streams())) == 3
    assert streams() == streams()
    copy = pickle.loads(pickle.dumps(dr.Sampler(filled, selector=dr.Prioritized())))
    with pytest.raises(dr.DiskReplayError, match="would miss updates"):
        copy.sample(1)


def test_threads_add_sample_and_update_at_once(path):
    failures = []

    def work(number, store, sampler):
        try:
            for t in range(number * 1000, number * 1000 + 400):
                step = {"obs": t, "next_obs": t + 1, "terminateds": t % 17 == 0}
                store.add_step(step, stream=number)
                batch = sampler.sample(16)
                assert (batch["next_obs"] == batch["obs"] + 1).all()
                sampler.update_priorities(batch["ids"], batch["obs"])
        except Exception as error:
            failures.append(error)

    with dr.open(path, "a", capacity=500, flush_every=0.005) as store:
        sampler = dr.Sampler(store, selector=dr.Prioritized(name="shared"))
        threads = [threading.Thread(target=work, args=(n, store, sampler)) for n in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert failures == []
        assert len(sampler) == 500


@pytest.mark.parametrize("prefetch", [0, 1, 3])
@pytest.mark.parametrize("selector", SELECTORS)
def test_reading_ahead_skips_no_batch(filled, selector, prefetch):
    plain, ahead = (dr.Sampler(filled, selector=selector, seed=2) for _ in range(2))
    expected = ids_of(plain.sample(16) for _ in range(14))
    batches = ahead.batches(16, prefetch=prefetch)
    taken = [*itertools.islice(batches, 5), ahead.sample(16), next(batches)]
    plain.load_state_dict(ahead.state_dict())
    taken += [next(batches), *itertools.islice(ahead.batches(16), 3), next(batches)]
    batches.close()
    taken += [ahead.sample(16), ahead.sample(16)]
    assert ids_of(taken) == expected
    assert ids_of([plain.sample(16)]) == expected[7:8]
    wait_until(lambda: not _threads_in("read_ahead.py"))


def _threads_in(file):
    """Return the stacks of the threads that are running code from this file."""
    stacks = map(traceback.extract_stack, sys._current_frames().values())
    return [stack for stack in stacks if any(frame.filename.endswith(file) for frame in stack)]


def test_timing_changes_no_batch_that_is_read_ahead(tmp_path, monkeypatch):
    def run(name, pause, quick_seconds):
        monkeypatch.setattr("diskreplay.sampling.read_ahead._QUICK_SECONDS", quick_seconds)
        with dr.open(tmp_path / name, "a", capacity=40, flush_every=None) as store:
            store.add(rows(range(30)))
            sampler, taken = dr.Sampler(store, selector=dr.Prioritized(), seed=0), []
            for t, batch in zip(range(29, 80), sampler.batches(8), strict=False):
                time.sleep(pause * (t % 3))
                store.add(rows([t, t + 1]))
                sampler.update_priorities(batch["ids"], batch["obs"] % 5)
                taken.append(batch)
            return ids_of(taken)

    assert run("quick", 0, 0) == run("slow", 0.002, 0) == run("without threads", 0, 60)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ReentryError, StorageError])
def test_quick_draws_need_no_thread_and_let_a_handlers_error_through(filled, monkeypatch, error):
    def handler():
        raise error

    monkeypatch.setattr("diskreplay.sampling.read_ahead._QUICK_SECONDS", 60)
    plain, ahead = (dr.Sampler(filled, selector=dr.Shuffled(), seed=2) for _ in range(2))
    everything(plain)  # This fills the cache.
    for point in itertools.count(1, 3):
        batches, sweep = ahead.batches(16), Sweep(point, handler)
        taken = [next(batches)]
        len(ahead)  # This waits for the thread.
        with mock.patch("diskreplay._runtime.threads.start", None):
            taken += itertools.islice(batches, 3)
            with contextlib.suppress(error):
                taken.append(sweep.run(batches.__next__))
        assert len(taken) == (4 if sweep.has_fired else 5)
        taken.append(ahead.sample(16))
        assert ids_of(taken) == ids_of(plain.sample(16) for _ in taken)
        if not sweep.has_fired:
            break


@pytest.mark.parametrize("quick_seconds", [0, 60])
def test_a_draws_error_waits_for_the_turn_of_its_batch(path, monkeypatch, quick_seconds):
    monkeypatch.setattr("diskreplay.sampling.read_ahead._QUICK_SECONDS", quick_seconds)
    with dr.open(path, "a", capacity=10, flush_every=None) as store:
        store.add_episode(episode(range(9)))
        sampler = dr.Sampler(store, episodes=[0])
        batches = sampler.batches(4)
        next(batches)
        len(sampler)  # This waits for the thread.
        store.add_episode(episode(range(11)))
        assert np.shape(ids_of([next(batches), next(batches)])) == (2, 4)
        with pytest.raises(dr.EmptyError):
            next(batches)


def test_an_error_while_reading_ahead_reaches_the_caller(store):
    with pytest.raises(dr.EmptyError):
        next(dr.Sampler(store).batches(1))
    store.add_episode(episode([1, 2]))
    batches = dr.Sampler(store).batches(1)
    next(batches)
    store.close()
    with pytest.raises(ValueError, match="closed"):
        next(batches)


def test_many_draws_at_one_version_agree_with_the_first_ones(store):
    store.add({"obs": np.arange(3000), "terminateds": np.arange(3000) % 37 % 5 == 0})
    view = dr.Windows(3, pad=None, stride=2)
    used = dr.Sampler(store, view)
    used.sample(10_000)
    for seed in range(5):
        fresh = dr.Sampler(store, view, seed=seed)
        used.load_state_dict(fresh.state_dict())
        assert used.sample(10_000)["ids"][:200].tolist() == fresh.sample(200)["ids"].tolist()


def test_an_option_that_a_state_lacks_takes_its_default(store):
    store.add_episode({"obs": np.arange(9.0), "rewards": np.ones(8)})
    first = dr.Sampler(store, dr.Transitions(n_step=2))
    state = first.state_dict()
    del state["options"]["frame_stack"]
    second = dr.Sampler(store, dr.Transitions(n_step=2))
    second.load_state_dict(state)
    assert second.sample(20)["ids"].tolist() == first.sample(20)["ids"].tolist()
    with pytest.raises(ValueError, match="frame_stack=1, and this one has 3"):
        dr.Sampler(store, dr.Transitions(n_step=2, frame_stack=3)).load_state_dict(state)
    state["options"]["later"] = 1
    with pytest.raises(ValueError, match=r"'later'.*Upgrade"):
        second.load_state_dict(state)
