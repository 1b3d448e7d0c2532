"""A batch comes from one version of the table, and shows each edit that its handle has made."""

import pickle
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.offline import Mixture
from diskreplay.sampling.batcher import Batcher
from tests.helpers import episode, everything


@pytest.fixture
def filled(store):
    """Episode 0 has observations from 100 on, and 1 from 0 on. The tag "earlier" has only 0."""
    for first in (100, 0):
        store.tag("earlier", replace=True)
        store.add_episode(episode(range(first, first + 31)), {"good": True})
        store.flush()
    return store


def relabel(store):
    store.add_column("rewards", lambda steps: steps["rewards"] + 1, replace=True)


# Each edit, and what is true of all batches after it.
EDITS = {
    "delete": (lambda store: store.delete_episodes([1]), lambda batch: batch["obs"] >= 100),
    "restore": (lambda store: store.restore("earlier"), lambda batch: batch["obs"] >= 100),
    "resize": (lambda store: store.resize(30), lambda batch: batch["obs"] < 100),
    "relabel": (relabel, lambda batch: batch["rewards"] == 2),
    "meta": (
        lambda store: store.update_meta([0, 1], {"good": False}),
        lambda batch: ~batch["meta"]["good"],
    ),
}
# The ways to iterate over batches, given a function that makes a sampler.
ROUTES = {
    "batches": lambda make: make().batches(16),
    "mixture": lambda make: Mixture([make(), make()]).batches(16),
    "epoch": lambda make: make().epoch(8),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("edit", EDITS)
def test_the_next_batch_shows_an_edit(filled, edit, route):
    batches = ROUTES[route](lambda: dr.Sampler(filled, extras=["meta/good"], seed=0))
    next(batches), next(batches)
    change, holds = EDITS[edit]
    change(filled)
    assert all(holds(next(batches)).all() for _ in range(2))


@pytest.mark.parametrize("call", ["sample", "batches"])
def test_a_relabelling_between_two_sources_does_not_split_a_mixtures_batch(filled, path, call):
    def read(*arguments):
        batch = real_read(*arguments)
        while edits:
            edits.pop()(filled)
        return batch

    real_read, edits = Batcher.read, []
    with dr.open(path, follow=0) as reader, mock.patch.object(Batcher, "read", read):
        mixture = Mixture([dr.Sampler(reader), dr.Sampler(reader)])
        batches = mixture.batches(4, prefetch=0)
        next(batches)
        edits.append(relabel)
        batch = mixture.sample(4) if call == "sample" else next(batches)
    assert batch["rewards"].tolist() == [2] * 4


def compact_and_gc(path):
    dr.compact(path)
    dr.gc(path, grace=0)


@pytest.mark.parametrize("edit", [*EDITS, "add"])
def test_a_copy_does_not_move_to_other_steps_after_garbage_collection(filled, path, edit):
    with dr.open(path) as reader:
        pickled = pickle.dumps(dr.Sampler(reader, extras=["meta/good"]))
    if edit == "add":
        filled.add_episode(episode([200, 201]))
    else:
        EDITS[edit][0](filled)
    filled.flush()
    for tag in filled.tags:
        filled.untag(tag)
    compact_and_gc(path)
    with pytest.raises(dr.DiskReplayError, match=r"are gone.*refresh\(\)"):
        everything(pickle.loads(pickled))


def test_a_copy_reads_the_same_steps_from_merged_files(filled, path):
    filled.untag("earlier")
    sampler = dr.Sampler(filled)
    pickled = pickle.dumps(sampler)
    compact_and_gc(path)
    assert np.array_equal(everything(pickle.loads(pickled))["obs"], everything(sampler)["obs"])
