"""Sizes past the limits are refused before they cost anything, and merely large ones work."""

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import rllib
from diskreplay.offline import Mixture
from diskreplay.rllib import LocalReplayBuffer, timeslice_along_seq_lens_with_overlap
from tests.helpers import episode, everything, rows, run_python

ROWS = {"obs": np.zeros((4, 3)), "dones": [0, 0, 0, 1]}


def goals(count):
    return dict.fromkeys(map(str, range(count)), dr.Goals("obs"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dr.Windows(10**9), "length must be at most 2,000,000"),
        (lambda: dr.Windows(2, burn_in=10**9), "burn_in must be at most 2,000,000"),
        (lambda: dr.Windows(2, offsets={"obs": range(10**9)}), "at most 2,000,000 steps"),
        (lambda: dr.Windows(2, offsets={"obs": range(-(10**30), 0)}), "at most 2,000,000 steps"),
        (lambda: dr.Windows(2, offsets={"obs": np.broadcast_to(0, 10**9)}), "at most 2,000,000"),
        (lambda: dr.Transitions(frame_stack=10**6), "frame_stack must be at most 100,000"),
        (lambda: dr.Transitions(goals=goals(20_000)), "at most 1,000 goals"),
        (lambda: dr.Shuffled(world_size=10**7), "world_size must be at most 1,000,000"),
        (lambda: timeslice_along_seq_lens_with_overlap(ROWS, [4], 10**9), "most is 100,000,000"),
        (lambda: timeslice_along_seq_lens_with_overlap(ROWS, [4], 0, 2**60), "most is 100,000,000"),
    ],
)
def test_an_absurd_option(make, message):
    with pytest.raises(dr.DiskReplayError, match=message):
        make()


def test_an_absurd_number_of_rows_or_ids(store):
    with pytest.raises(dr.SchemaError, match="1,000,000,000,000 rows"):
        store.add_episode({"rewards": np.broadcast_to(0.0, 10**12)})
    store.add_episode(episode(range(3)))
    for call in (
        lambda numbers: store.table("other").add_episode({"x": numbers}),
        lambda numbers: dr.Sampler(store, episodes=numbers),
        dr.Sampler(store).get,
        store.delete_episodes,
    ):
        with pytest.raises(dr.DiskReplayError, match="at most 100,000,000 numbers"):
            call(range(10**12))


def test_endless_and_vast_values_are_refused_under_ulimit(path):
    code = """
    import itertools, psutil, pytest, resource

    class Wrapping:
        __len__, __getitem__ = lambda self: 3, lambda self, index: index % 3

    store, loop, dicts = dr.open(sys.argv[1], "a"), [], {}
    loop.append(loop)
    for _ in range(30):
        dicts = {"a": dicts, "b": dicts}
    zeros = [[[0] * 1000] * 1000] * 1000
    limit = psutil.Process().memory_info().vms + 10**9
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for value in (itertools.count(), Wrapping(), loop, dicts, zeros, [range(10**10)]):
        with pytest.raises(dr.SchemaError, match="'x'"):
            store.add({"x": value, "terminateds": [True]})
    texts = ["a" * 999] * 10**6
    for value in (loop, zeros, np.broadcast_to(0, 10**9), np.zeros((10**9, 0)), texts):
        with pytest.raises(dr.SchemaError, match="meta"):
            store.add_episode({"x": [1]}, meta={"key": value})
    store.add_episode({"x": [1]})
    for value in (np.broadcast_to(0, 10**9), zeros):
        with pytest.raises(dr.SchemaError, match="'x' does not fit in memory"):
            store.add_episode({"x": value})
    for names in (itertools.count(), itertools.repeat("x"), zeros):
        with pytest.raises(dr.DiskReplayError, match="columns"):
            dr.Sampler(store, columns=names)
    """
    run_python(code, path)


def test_names_that_would_make_a_segment_unreadable_are_refused(store):
    with pytest.raises(dr.SchemaError, match="Shorten the names"):
        store.add_episode({"a" * 4000: {str(number): [0] for number in range(600)}})


def test_an_absurd_sequence_length_adds_nothing():
    with LocalReplayBuffer(replay_sequence_length=10**9) as buffer:
        with pytest.raises(dr.DiskReplayError, match="most is 100,000,000"):
            buffer.add_batch(ROWS)
        assert buffer.num_added == 0


@pytest.mark.parametrize(
    "view",
    [
        dr.Windows(10**6),
        dr.Windows(1, offsets={"obs": range(10**4)}),
        dr.Transitions(frame_stack=10**5),
        dr.Transitions(n_step=10**9),
    ],
)
def test_a_batch_with_too_many_steps(store, view):
    store.add_episode(episode(range(20_001)))
    sampler = dr.Sampler(store, view, seed=0)
    for read in (sampler.sample, lambda n: sampler.get([0] * n), lambda n: next(sampler.epoch(n))):
        with pytest.raises(dr.DiskReplayError, match="steps, and the most is 100,000,000"):
            read(20_000)
    assert len(sampler.sample(1)["ids"]) == 1


def test_a_batch_that_is_larger_than_memory(store):
    store.add_episode({"obs": np.zeros((3, 4000, 1000), np.uint8), "rewards": [1, 2]})
    with pytest.raises(dr.DiskReplayError, match=r"8\.0 TB, and this process may use"):
        dr.Sampler(store).sample(10**6)
    assert len(dr.Sampler(store, columns=["rewards"]).sample(10**6)["rewards"]) == 10**6


@pytest.mark.parametrize("selector", [dr.Uniform(), dr.Prioritized(), dr.Shuffled()])
def test_an_absurd_batch_draws_nothing(store, selector):
    store.add_episode(episode(range(9)))
    sampler, twin = (dr.Sampler(store, dr.Windows(1000), selector, seed=0) for _ in range(2))
    for draw in (sampler.sample, sampler.batches, Mixture([sampler]).sample):
        for n in (10**12, 10**6):
            with pytest.raises(dr.DiskReplayError, match="100,000,000"):
                draw(n)
    with pytest.raises(dr.DiskReplayError, match="prefetch must be at most 10,000"):
        sampler.batches(1, prefetch=10**9)
    assert sampler.sample(5)["ids"].tolist() == twin.sample(5)["ids"].tolist()


def test_an_absurd_batch_of_an_rllib_buffer():
    steps = {"obs": np.zeros((4, 10**5)), "actions": [0] * 4, "rewards": [1] * 4}
    steps["dones"] = [0, 0, 0, 1]
    for kind, more in [
        (rllib.ReplayBuffer, []),
        (rllib.PrioritizedReplayBuffer, [0.4]),
        (rllib.SegmentationBuffer, []),
        (rllib.MultiAgentSegmentationBuffer, []),
    ]:
        with kind(8) as buffer:
            buffer.add(steps)
            for n, message in ((10**12, "100,000,000"), (2 * 10**6, "TB, and this process")):
                with pytest.raises(dr.DiskReplayError, match=message):
                    buffer.sample(n, *more)


def test_more_ranks_than_steps(store):
    store.add_episode(episode(range(4)))
    sampler = dr.Sampler(store, selector=dr.Shuffled(rank=999_999, world_size=10**6), seed=1)
    assert list(sampler.epoch(1)) == []
    with pytest.raises(dr.EmptyError, match="None of the 3 drawable steps belongs"):
        sampler.sample(1)
    with pytest.raises(dr.DiskReplayError, match="1,000,000 epochs"):
        dr.Sampler(store, selector=dr.Shuffled()).sample(3 * 10**6)


def test_huge_numbers_that_mean_to_the_end_cost_nothing(store):
    store.add(rows([0, 1, 2, 3], [1, 2, 4], end="terminateds"))
    batch = everything(dr.Sampler(store, dr.Transitions(n_step=10**15, gamma=1)))
    assert batch["rewards"].tolist() == [7, 6, 4]
    view = dr.Windows(1, stride=10**15, fill="edge", offsets={"obs": [-(10**15), 10**15]})
    assert everything(dr.Sampler(store, view))["obs"].tolist() == [[0, 3]]
    assert [len(batch["ids"]) for batch in dr.Sampler(store).epoch(10**15)] == [3]


def test_goals_count_against_the_size_of_a_batch(store):
    store.add_episode(episode(range(4)))
    with pytest.raises(dr.DiskReplayError, match="the most is 100,000,000"):
        dr.Sampler(store, dr.Transitions(goals=goals(1000))).sample(100_000)
