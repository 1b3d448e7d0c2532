"""What was deleted or replaced leaves the disk with `compact` and `gc`, and is counted before."""

import os
import zipfile

import numpy as np
import psutil
import pytest
import zstandard

import diskreplay as dr
from diskreplay.formats import import_dataset
from diskreplay.sampling.priorities.save_folder import SaveFolder
from diskreplay.storage.locations import backend_for
from diskreplay.store.store import handle_of
from tests.helpers import episode, everything, files, newest_index, rows, segment_files, wait_until

RUN = dr.Prioritized(name="run", alpha=1, beta=1, eps=0)


@pytest.fixture(autouse=True)
def without_syncs(monkeypatch):
    monkeypatch.setattr("diskreplay.storage.posix._sync", lambda _: None)


@pytest.fixture
def filled(store, path):
    """Three episodes of two steps, with nothing left to free."""
    for first in (0, 10, 20):
        store.add_episode(episode([first, first + 1, first + 2]))
    store.flush()
    return store


def free(path):
    """Whether anything was counted before. Nothing is afterwards."""
    counted = dr.freeable(path)["compact_bytes"]
    dr.compact(path)
    dr.gc(path, grace=0)
    left = dr.freeable(path)
    assert left["compact_bytes"] == left["grace_bytes"] == 0
    assert dr.verify(path)["ok"]
    return counted > 0


def holds(path, text):
    return any(text.encode() in data for data in files(path).values())


def saved_ids(path):
    """All ids that any file of the run has a priority for."""
    folder, found = SaveFolder(backend_for(path), "priorities/run/default"), set()
    for span in folder.spans():
        changes = folder._read(span)[1]
        found.update(*map(range, changes.added.starts, changes.added.stops))
        found.update(*(ids.tolist() for ids, _ in changes.updates()))
    return found


def prioritize(sampler):
    sampler.update_priorities(sampler.ids(), sampler.ids() + 1)
    sampler.flush()


def assert_prioritized(path):
    with dr.open(path) as store, dr.Sampler(store, selector=RUN) as sampler:
        batch = everything(sampler)
        weighted = batch["weights"] * (batch["ids"] + 1)
        np.testing.assert_allclose(weighted, weighted[0], rtol=1e-5)


@pytest.mark.parametrize("how", ["deleted", "evicted", "replaced", "deleted while open"])
def test_labels_that_no_episode_shows(filled, path, how):
    filled.add(rows([30, 31]))
    ids = filled.episodes()["id"]
    hidden = ids[-1:] if how == "deleted while open" else ids[:1]
    filled.update_meta(hidden, {"note": "SECRET"})
    filled.update_meta(ids[1:2], {"long": "kept" * 10_000})
    assert not free(path)
    if how == "replaced":
        filled.update_meta(hidden, {"note": "public"})
    elif how == "evicted":
        filled.resize(5)
    else:
        filled.delete_episodes(hidden)
    metas = list(filled.episodes()["meta"])
    assert free(path)
    assert not holds(path, "SECRET")
    assert list(dr.open(path).episodes()["meta"]) == metas


def test_the_old_values_of_a_replaced_column(filled, path):
    filled.add_column("rewards", lambda own: own["obs"] * 2, replace=True)
    old = segment_files(path)
    assert free(path)
    (file,) = segment_files(path)
    assert file not in old
    assert zipfile.ZipFile(file).namelist().count("steps/rewards/zarr.json") == 1
    assert dr.open(path).episode(1)["rewards"].tolist() == [20, 22]


def test_replaced_attrs(store, path):
    store.update_attrs({"key": "SECRET"})
    store.add_episode(episode([0, 1]))
    store.update_attrs({"more": 1})
    assert not free(path)
    store.update_attrs({"key": "public"})
    assert free(path)
    assert not holds(path, "SECRET")


def test_a_tag_keeps_what_it_needs_until_it_is_removed(filled, path):
    filled.update_meta([0], {"note": "SECRET"})
    filled.tag("kept")
    filled.delete_episodes([0])
    free(path)
    assert dr.open(path, version="kept").episodes()["meta"][0] == {"note": "SECRET"}
    filled.untag("kept")
    free(path)
    assert not holds(path, "SECRET")


@pytest.mark.parametrize("is_imported", [False, True])
def test_the_priorities_of_steps_that_are_gone(filled, path, tmp_path, is_imported):
    if is_imported:
        import_dataset(path, path := tmp_path / "imported")
    with dr.open(path, "a") as store:
        with dr.Sampler(store, selector=RUN) as sampler:
            prioritize(sampler)
        assert not free(path)
        store.delete_episodes(store.episodes()["id"][::2])
        assert free(path)
        assert saved_ids(path) == set(dr.Sampler(store).ids().tolist())
        assert_prioritized(path)
        store.delete_episodes(store.episodes()["id"])
        assert free(path)
        assert saved_ids(path) == set()


def test_priorities_stay_for_the_undo_of_a_restore(filled, path):
    filled.tag("early")
    filled.add_episode(episode([30, 31, 32]))
    with dr.Sampler(filled, selector=RUN) as sampler:
        prioritize(sampler)
    filled.restore("early")
    free(path)
    filled.restore("before-restore")
    assert_prioritized(path)


@pytest.mark.parametrize("has_saved", [False, True])
def test_a_live_run_saves_on_and_keeps_the_priorities_of_unflushed_steps(filled, path, has_saved):
    with dr.open(path, "a", flush_every=None) as live:
        live.add_episode(episode([30, 31, 32]))
        sampler = dr.Sampler(live, selector=RUN)
        prioritize(sampler)
        if not has_saved:
            sampler.close()
            sampler = dr.Sampler(live, selector=RUN)
        for number in (0, 1):
            filled.delete_episodes([number])
            assert free(path)
        sampler.update_priorities([4], [5])
        sampler.close()
    assert_prioritized(path)


def test_a_copy_has_only_its_own_steps_priorities(filled, path, tmp_path):
    with dr.Sampler(filled, selector=RUN) as sampler:
        prioritize(sampler)
    dr.copy(path, tmp_path / "copy", episodes=[1])
    assert saved_ids(tmp_path / "copy") == {2, 3}


def test_writers_drop_deleted_labels_and_replaced_columns_as_they_go(path):
    with dr.open(path, "a", grace=0) as store:
        for _ in range(2):
            store.add_episode({"obs": np.random.default_rng(0).random((20_000, 2))})
        store.update_meta([0], {"note": "SECRET"})
        store.add_column("obs", lambda own: np.zeros(len(own["obs"])), replace=True)
        store.delete_episodes([0])

        def is_tidy():
            store.add_episode({"obs": [0.0]})
            store.flush()
            return dr.freeable(path)["compact_bytes"] == 0

        wait_until(is_tidy)


def test_no_change_leaves_a_descriptor_open(filled, path):
    def open_files():
        everything(sampler)
        filled.refresh()
        filled.episodes()
        return [f.path for f in psutil.Process().open_files() if f.path.startswith(str(path))]

    with dr.open(path, follow=0, cache=0) as reader:
        sampler = dr.Sampler(reader)
        filled.tag("first")
        for _ in range(2):
            for change in (
                lambda: filled.add_column("rewards", lambda own: own["obs"], replace=True),
                lambda: filled.update_meta([0], {"good": True}),
                lambda: dr.compact(path),
                lambda: filled.restore("first"),
                lambda: (max((path / "index").iterdir()).unlink(), dr.repair(path, apply=True)),
            ):
                change()
                names = {os.path.relpath(name, path) for name in open_files()}
                assert names <= reader._handle.index.files()


def holds_compressed(path, text):
    """Whether any file has the text, plainly or in a zstd frame."""
    magic, decompressor = b"\x28\xb5\x2f\xfd", zstandard.ZstdDecompressor()
    return holds(path, text) or any(
        text.encode() in decompressor.decompressobj().decompress(magic + frame)
        for data in files(path).values()
        for frame in data.split(magic)[1:]
    )


@pytest.mark.parametrize("as_label", [False, True])
def test_meta_that_was_replaced(store, path, tmp_path, as_label):
    store.add_episode(episode([0, 1, 2]), meta={"key": "" if as_label else "SECRET", "seed": 3})
    store.add_episode(episode([3, 4, 5]), meta={"key": "other"})
    first = store.episodes()["id"][:1]
    long = os.urandom(20_000).hex()  # Keeps this file of labels apart from the next.
    store.update_meta(first, {"long": long} | ({"key": "SECRET"} if as_label else {}))
    store.update_meta(first, {"key": None})
    assert holds_compressed(path, "SECRET")
    dr.copy(path, tmp_path / "copy")
    assert free(path)
    for each in (path, tmp_path / "copy"):
        assert not holds_compressed(each, "SECRET")
        with dr.open(each) as found:
            metas = list(found.episodes()["meta"])
        assert metas == [{"key": None, "seed": 3, "long": long}, {"key": "other"}]


def test_a_restore_brings_back_meta_that_compact_dropped(store, path):
    episode_id = store.add_episode(episode([0, 1, 2]), meta={"key": "old"})
    store.tag("before")
    store.update_meta([episode_id], {"key": "new"})
    dr.compact(path)
    dr.gc(path, grace=0)
    store.restore("before")
    assert list(store.episodes()["meta"]) == [{"key": "old"}]


def test_a_reader_that_stays_never_sees_meta_without_a_replaced_value(store, path):
    store.add_episode({"obs": [0, 1]}, {"who": "ann", "take": 1})
    store.flush()
    early = dr.open(path, cache=0)
    store.update_meta([0], {"who": "bob"})
    late = dr.open(path, cache=0)
    dr.compact(path)
    dr.gc(path, grace=0)
    for reader in (early, late):
        reader._handle.store_reader.files.close()
    assert list(late.episodes()["meta"][0].items()) == [("who", "bob"), ("take", 1)]
    assert early.episode(0)["obs"].tolist() == [0, 1]
    with pytest.raises(dr.errors.GoneError, match="meta of episode 0"):
        early.episodes()
    early.refresh()
    assert early.episodes()["meta"][0] == {"who": "bob", "take": 1}


def test_upkeep_prunes_large_label_files_only_after_many_deletions(path):
    def label_bytes_after_a_turn(deleted):
        with dr.open(path, "a") as store:
            store.delete_episodes(deleted)
            handle_of(store).session.writer.upkeep.request_turn(busy=False)
        return sum(size for _, size in newest_index(path)["tables"]["default"]["labels"])

    with dr.open(path, "a") as store:
        ids = [store.add_episode({"obs": [0, 1], "actions": [0]}) for _ in range(20)]
        store.update_meta(ids, [{"note": f"{number:5000}"} for number in ids])
    assert label_bytes_after_a_turn(ids[:1]) > 20 * 5000
    assert label_bytes_after_a_turn(ids[1:10]) < 11 * 5000
