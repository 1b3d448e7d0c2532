"""Faults that users of other replay buffers have met, each as its smallest case."""

import multiprocessing

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import (
    episode,
    everything,
    rows,
    segment_files,
    start_python,
    stored,
)

PLAIN = dr.Prioritized(alpha=1, beta=1, eps=0)


def test_sums_do_not_drift_over_many_updates_of_mixed_size(path):
    with dr.open(path, "a", capacity=1024) as store:
        store.add_episode(episode(range(101)))
        sampler = dr.Sampler(store, selector=PLAIN, seed=0)
        ids, random = sampler.ids(), np.random.default_rng(0)
        for _ in range(10_000):
            sampler.update_priorities(random.choice(ids, 10), random.choice([1e-3, 1e8], 10))
        sampler.update_priorities(ids, np.arange(100) == 7)
        batch = sampler.sample(10_000)
    assert (batch["obs"] == 7).all()
    assert (batch["weights"] == 1).all()


def test_the_only_item_and_the_last_item_are_drawn(store):
    store.add_episode(episode([1, 2]))
    sampler = dr.Sampler(store, selector=PLAIN, seed=0)
    batch = sampler.sample(1)
    assert (batch["obs"], batch["weights"]) == (1, 1)
    store.add_episode(episode([3, 4]))
    assert (sampler.sample(10_000)["obs"] == 3).mean() == pytest.approx(0.5, abs=0.02)


def test_a_bad_priority_refuses_the_whole_update(path):
    named = dr.Prioritized(alpha=1, beta=1, eps=0, name="run")
    with dr.open(path, "a") as store:
        store.add_episode(episode(range(4)))
        sampler = dr.Sampler(store, selector=named)
        for bad in (np.nan, np.inf, -1):
            with pytest.raises(ValueError, match=f"finite and 0 or more, got {bad}"):
                sampler.update_priorities(sampler.ids(), [2, bad, 3])
            assert everything(sampler)["weights"].tolist() == [1, 1, 1]
    with dr.open(path) as store:
        assert everything(dr.Sampler(store, selector=named))["weights"].tolist() == [1, 1, 1]


def test_a_late_update_does_not_land_on_the_replacement(path):
    with dr.open(path, "a", capacity=2) as store:
        sampler = dr.Sampler(store, selector=PLAIN)
        store.add_episode(episode([1, 0]))
        late = sampler.sample(1)["ids"]
        store.add_episode(episode([2, 0]))
        store.add_episode(episode([3, 0]))
        sampler.update_priorities(late, [100])
        assert everything(sampler)["weights"].tolist() == [1, 1]
        assert sampler.stats()["skipped_updates"] == 1
        store.add_episode(episode([4, 0]))
        assert everything(sampler)["weights"].tolist() == [1, 1]


def test_a_new_step_gets_the_highest_priority_exactly(store):
    sampler = dr.Sampler(store, selector=dr.Prioritized(alpha=0.5, eps=0), seed=0)
    store.add_episode(episode([1, 0]))
    sampler.update_priorities(sampler.ids(), [6.25])
    store.add_episode(episode([2, 0]))
    assert everything(sampler)["weights"].tolist() == [1, 1]
    assert (sampler.sample(10_000)["obs"] == 1).mean() == pytest.approx(0.5, abs=0.02)


def test_prioritized_windows_stay_in_one_episode(store):
    for values in ([0, 1], [10], [20, 21, 22], [30, 31, 32]):
        store.add_episode({"obs": values})
    steps = everything(dr.Sampler(store, dr.Windows(1)))
    sampler = dr.Sampler(store, dr.Windows(3, pad=None), PLAIN, seed=0)
    sampler.update_priorities(steps["ids"][np.isin(steps["obs"][:, 0], [1, 22])], [1e6, 1e6])
    assert np.unique(sampler.sample(500)["obs"], axis=0).tolist() == [[20, 21, 22], [30, 31, 32]]


def test_eviction_never_joins_new_steps_to_old_ones(path):
    with dr.open(path, "a", capacity=4) as store:
        store.add({"obs": [1, 2, 11, 12, 21], "terminateds": [False, True, False, True, False]})
        batch = dr.Sampler(store, dr.Windows(2, pad=None)).sample(100)
    assert np.unique(batch["obs"], axis=0).tolist() == [[11, 12]]


def test_a_timed_out_episode_keeps_its_last_observation(store):
    store.add(rows([0, 1, 2], end="truncateds"))
    store.add(rows([100, 101]))
    batch = everything(dr.Sampler(store))
    step = {name: column[1] for name, column in batch.items()}
    assert (step["obs"], step["next_obs"], step["terminateds"], step["truncateds"]) == (1, 2, 0, 1)


def test_a_skipped_autoreset_step_is_no_transition(store):
    for a, b in zip([(0, 1), (1, 2), (2, 100), (100, 101)], range(50, 54), strict=True):
        step = {"obs": [a[0], b], "next_obs": [a[1], b + 1], "terminateds": [a[1] == 2, False]}
        store.add_vector_step(step, skip=[a[0] == 2, False])
    store.flush()
    batch = everything(dr.Sampler(store))
    assert sorted(zip(batch["obs"].tolist(), batch["next_obs"].tolist(), strict=True)) == [
        (0, 1), (1, 2), (50, 51), (51, 52), (52, 53), (53, 54), (100, 101),
    ]  # fmt: skip


@pytest.mark.parametrize("evicting", [False, True])
@pytest.mark.parametrize(("end", "last_discount"), [("terminateds", 0), ("truncateds", 0.25)])
def test_n_step_returns_stop_at_the_end(path, evicting, end, last_discount):
    with dr.open(path, "a", capacity=5) as store:
        if evicting:
            store.add_episode(episode([50, 51, 52, 53], [100] * 3))
        store.add_episode(episode(range(5), [1, 2, 4, 8], end=end))
        batch = everything(dr.Sampler(store, dr.Transitions(n_step=3, gamma=0.5)))
    found = np.stack([batch["rewards"], batch["next_obs"], batch["discounts"]], 1)[-4:].tolist()
    assert found[0] == [3, 3, 0.125]
    assert found[2] == [8, 4, last_discount]


def test_frame_stacks_do_not_reach_across_a_truncation(store):
    store.add_episode(episode([1, 2, 3], end="truncateds"))
    store.add_episode(episode([11, 12, 13]))
    batch = everything(dr.Sampler(store, dr.Transitions(frame_stack=2)))
    assert batch["obs"].tolist() == [[1, 1], [1, 2], [11, 11], [11, 12]]
    assert batch["next_obs"].tolist() == [[1, 2], [2, 3], [11, 12], [12, 13]]
    assert batch["terminateds"].tolist() == [False, False, False, True]


def test_returns_to_go_include_the_current_reward(store):
    store.add_episode({"rewards": [1, 2, 3, 4, 5]})
    store.add_episode({"rewards": [100]})
    batch = everything(dr.Sampler(store, dr.Windows(4, returns_to_go=True)))
    assert batch["returns_to_go"][:, -1].tolist() == [15, 14, 12, 9, 5, 100]
    assert batch["returns_to_go"][1].tolist() == [0, 0, 15, 14]
    assert batch["mask"][1].tolist() == [0, 0, 1, 1]


def test_an_unfinished_episode_is_not_continued_after_reopening(path):
    with dr.open(path, "a") as store:
        store.add(rows(range(4)))
    with dr.open(path, "a") as store:
        store.add(rows(range(3, 11), end="terminateds"))
        assert store.episodes()["length"].tolist() == [3, 7]
        assert store.episodes()["finished"].tolist() == [False, True]


def test_a_killed_recorder_leaves_its_committed_episodes_exact(path):
    code = """
        store = dr.open(sys.argv[1], "a", flush_every=None)
        for number in (1, 2, 3, 4):
            for t in range(5):
                store.add_step({"obs": number, "video": [number] * 9, "terminateds": t == 4})
                if (number, t) == (4, 2):
                    print(flush=True)
                    time.sleep(100)
            store.flush()
    """
    with start_python(code, path) as writer:
        writer.stdout.readline()
        writer.kill()
    with dr.open(path, "a") as store:
        assert len(store) == 15
        store.add({"obs": [9], "video": [[9] * 9], "terminateds": [True]})
        assert stored(store) == [[1] * 5, [2] * 5, [3] * 5, [9]]
        assert stored(store, "video") == [[[n] * 9] * 5 for n in (1, 2, 3)] + [[[9] * 9]]


@pytest.mark.parametrize(("capacity", "count"), [(4, 4), (5, 5), (None, 4), (None, 6), (None, 8)])
def test_an_exactly_full_store_is_saved(path, capacity, count):
    obs = np.arange(count * 150, dtype=np.float32).reshape(count, 150)  # Four rows a chunk.
    with dr.open(path, "a", capacity=capacity) as store:
        store.add_episode({"obs": obs})
    with dr.open(path) as store:
        assert stored(store) == [obs.tolist()]


@pytest.mark.heavy
def test_four_processes_append_while_one_reads(path):
    code = """
        with dr.open(sys.argv[1], "a") as store:
            for number in range(250):
                tags = int(sys.argv[2]) * 2500 + number * 10 + np.arange(10)
                store.add_episode({"a": tags, "b": np.stack([tags, -tags], 1)})
                if number % 10 == 0:
                    store.flush()
    """
    dr.open(path, "a").close()
    writers = [start_python(code, path, number) for number in range(4)]
    with dr.open(path, follow=0) as store:
        sampler = dr.Sampler(store)
        while any(writer.poll() is None for writer in writers):
            if len(sampler):
                batch = sampler.sample(64)
                assert (batch["b"] == batch["a"][:, None] * [1, -1]).all()
        assert [writer.communicate() and writer.returncode for writer in writers] == [0] * 4
        batch = everything(sampler)
        assert sorted(batch["a"]) == list(range(10_000))
        assert len(set(batch["ids"])) == 10_000
        assert store.episodes()["length"].tolist() == [10] * 1000


def test_a_missing_file_raises_and_real_zeros_do_not(path):
    with dr.open(path, "a") as store:
        zeros = store.add_episode({"obs": np.zeros(100, int)})
        store.flush()
        store.add_episode({"obs": np.arange(1, 101)})
    with dr.open(path) as store:
        assert store.episode(zeros)["obs"].tolist() == [0] * 100
    lost = segment_files(path)[-1]
    lost.unlink()
    with pytest.raises(dr.CorruptionError, match=lost.name), dr.open(path) as store:
        stored(store)


def draw_in_forked_workers(path, selector):
    context = multiprocessing.get_context("fork")
    with dr.open(path) as store:
        sampler = dr.Sampler(store, selector=selector, seed=5)
        batches = [sampler.sample(32)["obs"].tolist()]
        for _ in range(2):
            ours, theirs = context.Pipe()
            worker = context.Process(
                target=lambda pipe: pipe.send(sampler.sample(32)["obs"].tolist()), args=[theirs]
            )
            worker.start()
            assert ours.poll(10)
            batches.append(ours.recv())
            worker.join()
        return [*batches, sampler.sample(32)["obs"].tolist()]


@pytest.mark.parametrize("selector", [dr.Uniform(), dr.Shuffled()])
def test_forked_workers_draw_their_own_reproducible_streams(path, selector):
    with dr.open(path, "a") as store:
        store.add_episode(episode(range(10_001)))
    batches = draw_in_forked_workers(path, selector)
    assert len(set(map(tuple, batches))) == 4
    assert draw_in_forked_workers(path, selector) == batches
