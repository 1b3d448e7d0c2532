"""All handles at one version have the steps in one order, whoever wrote what."""

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.rllib import PrioritizedReplayBuffer
from tests.helpers import episode, everything

SELECTORS = [dr.Uniform(), dr.Shuffled(), dr.Prioritized()]


@pytest.fixture
def writers(path):
    with (
        dr.open(path, "a", flush_every=None) as first,
        dr.open(path, "a", flush_every=None) as second,
    ):
        for number, store in enumerate((first, second)):
            store.add_episode(episode(np.arange(51) + 100 * number))
        yield first, second


def commit_in_turn(writers):
    for store in writers:
        store.flush()
    for store in writers:
        store.refresh()


def test_ranks_that_each_wrote_a_part_share_no_step_and_miss_none(writers):
    samplers = [
        dr.Sampler(store, selector=dr.Shuffled(rank=rank, world_size=2), seed=0)
        for rank, store in enumerate(writers)
    ]
    assert list(map(len, samplers)) == [50, 50]
    commit_in_turn(writers)
    drawn = [batch["obs"] for sampler in samplers for batch in sampler.epoch(7)]
    assert sorted(np.concatenate(drawn)) == [*range(50), *range(100, 150)]


@pytest.mark.parametrize("selector", SELECTORS, ids=repr)
def test_a_writer_and_a_reader_draw_the_same_batches(path, writers, selector):
    sampler = dr.Sampler(writers[1], selector=selector, seed=0)
    commit_in_turn(writers)
    twin = dr.Sampler(dr.open(path), selector=selector, seed=0)
    assert sampler.sample(30)["ids"].tolist() == twin.sample(30)["ids"].tolist()
    resumed = dr.Sampler(dr.open(path), selector=selector)
    resumed.load_state_dict(sampler.state_dict())
    assert sampler.sample(90)["ids"].tolist() == resumed.sample(90)["ids"].tolist()


def test_priorities_stay_with_buffered_steps_when_another_writer_commits_first(writers):
    first, second = writers
    sampler = dr.Sampler(second, selector=dr.Prioritized(alpha=1, beta=1, eps=0, name="run"))
    buffered_ids = sampler.ids()
    sampler.update_priorities(buffered_ids, np.arange(1, 51))
    commit_in_turn([first])
    second.refresh()
    batch, expected = everything(sampler), [*[50] * 50, *range(1, 51)]
    assert batch["obs"].tolist() == [*range(50), *range(100, 150)]
    assert 1 / batch["weights"] == pytest.approx(expected)
    second.flush()
    sampler.flush()
    saved = dr.saved_priorities(second)["run"]
    assert dict(zip(saved["ids"], saved["priorities"], strict=True)) == dict(
        zip(batch["ids"], expected, strict=True)
    )


def test_rllib_items_keep_their_indexes_when_another_writer_commits_first(path):
    with (
        PrioritizedReplayBuffer(100, alpha=1, path=path) as first,
        PrioritizedReplayBuffer(100, alpha=1, path=path) as second,
    ):
        for number in range(6):
            (second, first)[number % 2].add({"obs": [number]}, 1.0)
        drawn = second.sample(200, 1.0)
        indexes = dict(zip(drawn["obs"], drawn["batch_indexes"], strict=True))
        first.flush()
        second.flush()
        second.update_priorities([indexes[2]], [1e9])
        drawn = second.sample(20, 1.0)
        assert (set(drawn["obs"]), set(drawn["batch_indexes"])) == ({2}, {indexes[2]})
        assert len(second) == 6
