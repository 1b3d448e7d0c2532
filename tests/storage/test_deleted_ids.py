"""The index forgets the deleted episodes that can no longer matter, and no others."""

import contextlib
import os
import tempfile
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.storage import deletions, index_file
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.write import label_pruning
from diskreplay.write.upkeep import Upkeep
from tests.disks import Clock
from tests.helpers import newest_index

ID_SETS = st.sets(st.integers(0, 24))


def deleted_ranges(path):
    return newest_index(path)["tables"]["default"]["deleted"]


def one_step_episodes(store, count):
    store.add({"x": np.arange(count), "terminateds": np.ones(count, bool)}, stream="short")


def churn(store, path, count=600):
    """Add episodes, delete every other one, and merge their steps away."""
    one_step_episodes(store, count)
    store.delete_episodes(store.episodes()["id"][-count::2])
    dr.compact(path)


@given(ID_SETS, ID_SETS)
def test_overlapping_ranges_against_sets(ours, theirs):
    first, second = (IdRanges().with_ids(np.array([*ids], np.int64)) for ids in (ours, theirs))
    expected = [pair for pair in first.pairs() if theirs.intersection(range(*pair))]
    assert first.overlapping(second).pairs() == expected
    assert first.id_count == len(ours)
    assert first.covers(second) == (ours >= theirs)


def test_the_index_of_ten_live_steps_is_small(path):
    with dr.open(path, "a") as store:
        one_step_episodes(store, 20_000)
        store.delete_episodes(store.episodes()["id"][::2])
        store.resize(10)
    assert max((path / "index").glob("*.json")).stat().st_size < 2000
    with dr.open(path) as store:
        assert store.episodes()["id"].tolist() == list(range(19_981, 20_000, 2))


def test_a_writer_that_keeps_deleting_keeps_the_list_short(path):
    with dr.open(path, "a", capacity=100) as store:
        for _ in range(24):
            one_step_episodes(store, 100)
            store.delete_episodes(store.episodes()["id"][::2])
    assert len(deleted_ranges(path)) <= 256 + 50


def test_a_handle_that_missed_a_deletion_and_its_forgetting_drops_the_right_steps(store, path):
    one_step_episodes(store, 600)
    store.flush()
    with dr.open(path) as reader:
        sampler = dr.Sampler(reader, selector=dr.Prioritized(alpha=1, beta=1, eps=0))
        ids = sampler.ids()
        sampler.update_priorities(ids, 1.0 + np.arange(600))
        store.delete_episodes(store.episodes()["id"][1::2])
        dr.compact(path)
        assert len(deleted_ranges(path)) == 1
        reader.refresh()
        batch = sampler.get(sampler.ids())
        assert batch["x"].tolist() == list(range(0, 600, 2))
        assert batch["weights"] == pytest.approx(1 / (1 + batch["x"]))
        sampler.update_priorities(ids[1::2], np.ones(300))  # These ids are known to be deleted.


@pytest.mark.parametrize("has_note", [True, False])
def test_an_episode_that_another_writer_has_open_stays_deleted(store, path, has_note):
    with dr.open(path, "a", flush_every=None) as sleeper:
        sleeper.add({"x": [-1], "terminateds": [False]})
        sleeper.flush()
        sleeper.add({"x": [-2], "terminateds": [False]})
        store.delete_episodes([0])
        if not has_note:  # Release 1.0 wrote no note when it deleted.
            content = newest_index(path) | {"attributes": {}, "id": "older"}
            content["version"] += 1
            (path / f"index/{content['version']:012}.json").write_bytes(index_file.seal(content))
        churn(store, path)
        assert len(deleted_ranges(path)) == 2
    store.refresh()
    assert (len(store), 0 in store.episodes()["id"]) == (301, False)
    assert store.episode(store.episodes()["id"][-1])["x"].tolist() == [-2]


def test_past_the_limit_a_forgotten_open_episode_goes_on_without_its_deleted_steps(
    store, path, monkeypatch
):
    monkeypatch.setattr("diskreplay.storage.deletions.MOST_UNFINISHED_RANGES", 5)
    with dr.open(path, "a", flush_every=None) as sleeper:
        sleeper.add_vector_step({"x": np.arange(600), "terminateds": np.zeros(600, bool)})
        sleeper.flush()
        store.delete_episodes(np.arange(0, 600, 2))
        dr.compact(path)
        assert len(deleted_ranges(path)) == 5
        sleeper.add({"x": [1000], "terminateds": [True]})
    store.refresh()
    assert (len(store), store.episode(0)["x"].tolist()) == (301, [1000])
    assert dr.verify(path)["ok"]


@dataclass
class _Twin:
    """A store, with two writers and a reader."""

    path: str
    writers: list = field(default_factory=list)
    reader: object = None

    def do(self, number, action, who, size):
        store, x = self.writers[who], 100 * number + np.arange(size)
        if action == "finished":
            store.add({"x": x, "terminateds": np.ones(size, bool)}, stream="short")
        elif action in ("open", "end"):
            store.add_vector_step({"x": x, "terminateds": np.full(size, action == "end")})
        elif action == "delete":
            store.flush()
            store.refresh()
            store.delete_episodes(np.sort(store.episodes()["id"])[size % 3 :: 2])
        elif action == "resize":
            store.resize(None if size > 5 else 3 * size)
        elif action == "compact":
            dr.compact(self.path)
        elif action == "forget":
            store._handle.session.writer.commit(
                lambda index: deletions.without_needless_ids(index, {})
            )
        elif action == "flush":
            store.flush()
        else:
            handle = self.reader if size % 2 else store
            handle.refresh()
            return _contents(handle)
        return None


def _contents(store):
    return {each: store.episode(each)["x"].tolist() for each in store.episodes()["id"].tolist()}


ACTIONS = ["finished", "open", "end", "delete", "forget", "resize", "compact", "flush", "look"]
STEPS = st.tuples(st.sampled_from(ACTIONS), st.integers(0, 1), st.integers(1, 8))


@settings(max_examples=settings.default.max_examples // 4)
@given(st.lists(STEPS, min_size=20, max_size=40))
def test_a_store_that_forgets_reads_like_one_that_does_not(steps):
    def run(fewest_forgotten):
        with contextlib.ExitStack() as stack:
            twin = _Twin(stack.enter_context(tempfile.TemporaryDirectory()))
            for patch in (
                mock.patch("diskreplay.storage.deletions.FEWEST_FORGOTTEN", fewest_forgotten),
                mock.patch("diskreplay.write.upkeep.Upkeep.request_turn"),
                mock.patch.object(os, "fsync"),
            ):
                stack.enter_context(patch)
            for _ in range(2):
                twin.writers.append(stack.enter_context(dr.open(twin.path, "a", flush_every=None)))
            twin.reader = stack.enter_context(dr.open(twin.path))
            ending = [("flush", 0, 1), ("flush", 1, 1), ("look", 0, 1), ("look", 0, 2)]
            return [twin.do(number, *step) for number, step in enumerate([*steps, *ending])]

    assert run(1) == run(10**9)


@pytest.mark.parametrize("loses_the_race", [False, True])
def test_a_deleted_episode_loses_its_labels_before_its_id_is_forgotten(path, loses_the_race):
    """Afterwards it would pass for an episode that was evicted while unfinished."""
    commit = mock.Mock(return_value=False) if loses_the_race else label_pruning.commit
    with (
        mock.patch("diskreplay.write.upkeep._LABEL_BYTES_PRUNED_PER_DELETION", 0),
        mock.patch.object(label_pruning, "commit", commit),
        dr.open(path, "a") as store,
    ):
        store.add({"x": [0], "terminateds": [False]})
        (labelled,) = store.episodes()["id"]
        store.update_meta(labelled, {"who": "a secret"})
        store.add({"x": [1], "terminateds": [True]})
        one_step_episodes(store, 900)
        ids = store.episodes()["id"]
        store.delete_episodes(ids[np.arange(len(ids)) % 3 != 1])
    assert (deleted_ranges(path)[0][0] > labelled) != loses_the_race
    dr.compact(path)
    dr.gc(path, grace=0)
    assert not any(b"a secret" in file.read_bytes() for file in path.rglob("*.json"))


def test_an_earlier_pruning_does_not_count_for_as_many_later_deletions(path, monkeypatch):
    def add_labelled(store, text):
        """Add 900 episodes, and return two thirds of them. The first is labelled unfinished."""
        store.add({"x": [0], "terminateds": [False]})
        store.update_meta(store.episodes()["id"][-1], {"who": text})
        store.add({"x": [1], "terminateds": [True]})
        one_step_episodes(store, 899)
        return store.episodes()["id"][-900:][np.arange(900) % 3 != 1]

    Clock(monkeypatch, path)  # With it, an edit returns only when its upkeep is done.
    with (
        mock.patch("diskreplay.write.upkeep._LABEL_BYTES_PRUNED_PER_DELETION", 0),
        dr.open(path, "a") as store,
    ):
        store.delete_episodes(add_labelled(store, "the first"))
        assert len(deleted_ranges(path)) == 1
        with mock.patch.object(label_pruning, "commit", return_value=False):  # It loses a race.
            # One id is still listed, so this makes the list as long as it was.
            store.delete_episodes(add_labelled(store, "a secret")[:-1])
    dr.compact(path)
    dr.gc(path, grace=0)
    assert not any(b"a secret" in file.read_bytes() for file in path.rglob("*.json"))


def test_a_deletion_during_a_compaction_keeps_no_earlier_id_listed(store, path):
    def commit_after_a_deletion(*args):
        store.delete_episodes(store.episodes()["id"][-1:])
        return commit(*args)

    commit = label_pruning.commit
    with mock.patch.object(Upkeep, "request_turn"):
        one_step_episodes(store, 600)
        ids = store.episodes()["id"]
        store.update_meta(ids[1], {"stays": True})
        store.delete_episodes(ids[::2])
        with mock.patch.object(deletions, "FEWEST_FORGOTTEN", 10**9):
            dr.compact(path)
        one_step_episodes(store, 1)
        with mock.patch.object(label_pruning, "commit", commit_after_a_deletion):
            dr.compact(path)
    assert len(deleted_ranges(path)) == 1
