"""A repair of a lost index loses no step, gives no id out twice, and brings nothing back."""

import os
import shutil

import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests import cli
from tests.helpers import episode, files, rows, stored


@pytest.fixture(autouse=True)
def without_syncs(monkeypatch):
    monkeypatch.setattr("diskreplay.storage.posix._sync", lambda _: None)


@pytest.fixture
def curated(path):
    """A store in which a restore has undone an episode and a label, and an episode is deleted."""
    with dr.open(path, "a", flush_every=None) as store:
        for first in (0, 10, 20):
            store.add_episode(episode([first, first + 1]))
            store.flush()
        store.tag("early")
        store.update_meta([0], {"undone": True})
        store.add_episode(episode([666, 667]))
        store.restore("early")
        store.delete_episodes([1])
        yield store


def flush(store):
    store.add_episode(episode([30, 31]))
    store.flush()


# Each of these leaves a file, which tells what it did.
ADDING = {
    "a flush": flush,
    "labels": lambda store: store.update_meta([2], {"good": True}),
    "a column": lambda store: store.add_column("x", lambda own: own["obs"] * 2),
    "a merge": lambda store: dr.compact(store.path),
}
COMMITS = ADDING | {
    "a deletion": lambda store: store.delete_episodes([0]),
    "a restore": lambda store: store.restore("before-restore"),
    "a tag": lambda store: store.tag("late"),
    "a resize": lambda store: store.resize(1),
    "attrs": lambda store: store.update_attrs({"fps": 30}),
    "a GC": lambda store: dr.gc(store.path, grace=0),
}


def content(path):
    def of(version):
        with dr.open(path, version=version) as store:
            episodes = store.episodes()
            steps = [{k: v.tolist() for k, v in store.episode(n).items()} for n in episodes["id"]]
            metas = list(episodes["meta"])
            return episodes["id"].tolist(), steps, metas, store.attrs, store.capacity

    with dr.open(path) as store:
        return {version: of(version) for version in (None, *store.tags)}


def newest(path, folder="index"):
    return max((path / folder).iterdir())


def lose_with_its_copy(path, count=1):
    """As in a store of release 1.1, whose head markers are empty."""
    for file in [*sorted((path / "index").iterdir())[-count:], *(path / "head").iterdir()]:
        written = file.stat().st_mtime_ns
        file.write_bytes(b"")
        os.utime(file, ns=(written, written))


@pytest.mark.heavy
@pytest.mark.parametrize("commit", COMMITS)
def test_a_lost_index_is_put_back_as_it_was(curated, path, commit):
    COMMITS[commit](curated)
    sound, before = content(path), {file.name: file.read_bytes() for file in [newest(path)]}
    for harm in (
        lambda: newest(path).write_bytes(b"{}"),
        lambda: newest(path).unlink(),
        lambda: shutil.rmtree(path / "index"),
    ):
        harm()
        damaged = files(path)
        assert (dr.repair(path)["unknown"], files(path)) == ([], damaged)
        dr.repair(path, apply=True)
        assert {newest(path).name: newest(path).read_bytes()} == before
    assert content(path) == sound


def test_no_writer_commits_in_place_of_a_missing_index(curated, path):
    with dr.open(path, "a", flush_every=None) as behind:
        behind.add_episode(episode([40, 41]))
        flush(curated)
        newest(path).unlink()
        with pytest.raises(dr.CorruptionError, match="newest index"):
            behind.flush()
        dr.repair(path, apply=True)
    assert stored(dr.open(path)) == [[0], [20], [30], [40]]


@pytest.mark.parametrize("commit", ADDING)
def test_without_a_copy_a_commit_is_known_by_its_files(curated, path, commit):
    ADDING[commit](curated)
    sound = content(path)
    lose_with_its_copy(path)
    assert dr.repair(path, apply=True)["unknown"] == []
    assert content(path) == sound
    assert dr.verify(path)["ok"]


@pytest.mark.parametrize("commit", ["a deletion", "a restore"])
def test_a_commit_that_left_no_trace_is_undone_only_if_asked(curated, path, commit):
    before = content(path)
    COMMITS[commit](curated)
    lose_with_its_copy(path)
    damaged = files(path)
    assert "--apply --guess" in cli.run("repair", path, status=1)
    with pytest.raises(ValueError, match=r"nothing was changed.*deletion.*guess=True"):
        dr.repair(path, apply=True)
    assert files(path) == damaged
    dr.repair(path, apply=True, guess=True)
    assert content(path) == before


def test_deleted_episodes_do_not_come_back_unasked_when_all_indexes_are_lost(curated, path):
    for folder in ("index", "head"):
        shutil.rmtree(path / folder)
    with pytest.raises(ValueError, match="No index is left"):
        dr.repair(path, apply=True)


@pytest.mark.parametrize("is_collected", [False, True])
def test_many_lost_commits_keep_all_that_they_added(curated, path, is_collected):
    kept = {file: data for file, data in files(path).items() if file.parent.name == "index"}
    for commit in (*ADDING, "a deletion"):
        COMMITS[commit](curated)
    curated.add_episode(episode([50, 51], x=[7.0]))
    curated.flush()
    sound = content(path)
    if is_collected:
        dr.gc(path, grace=0)
    for folder in ("index", "head"):
        shutil.rmtree(path / folder)
    (path / "index").mkdir()
    for file, data in kept.items():
        file.write_bytes(data)
    (path / "index" / "000000000099.json").write_bytes(b"")
    dr.repair(path, apply=True, guess=True)
    assert content(path) == sound


def test_a_writer_goes_on_with_ids_whose_reservation_is_lost(curated, path):
    with dr.open(path, "a", flush_every=None) as live:
        live.add(rows(range(100, 20_101), end="terminateds"))
        lose_with_its_copy(path)
        dr.repair(path, apply=True, guess=True)
        with dr.open(path, "a") as new:
            new.add(rows(range(30_000), end="terminateds"))
    with dr.open(path) as store:
        assert len(set(dr.Sampler(store).ids().tolist())) == len(store) == 2 + 20_000 + 29_999
        assert len(store.episodes()["id"]) == 4


def test_a_flush_that_failed_on_the_damage_is_stored_once(curated, path):
    curated.add_episode(episode([40, 41]))
    with dr.open(path, "a") as other:
        other.tag("lost")
    lose_with_its_copy(path)
    with pytest.raises(dr.CorruptionError):
        curated.flush()
    dr.repair(path, apply=True, guess=True)
    flush(curated)
    assert stored(curated) == stored(dr.open(path)) == [[0], [20], [40], [30]]


def test_a_copy_is_rebuilt_with_its_labels_attrs_and_capacities(curated, path, tmp_path):
    curated.update_meta([2], {"long": os.urandom(20_000).hex(), "good": False})
    curated.update_meta([2], {"good": True})
    curated.update_attrs({"fps": 30})
    curated.resize(50)
    flush(curated.table("other", capacity=7))
    dr.copy(path, target := tmp_path / "copy")
    sound = content(target)
    lose_with_its_copy(target)
    with pytest.raises(ValueError, match="A copy loses its large attrs"):
        dr.repair(target, apply=True)
    dr.repair(target, apply=True, guess=True)
    assert content(target) == sound
    with dr.open(target) as store:
        assert (store.attrs, store.capacity, store.table("other").capacity) == ({"fps": 30}, 50, 7)


def test_the_segments_of_an_import_do_not_explain_its_commit(curated, path, tmp_path):
    curated.update_attrs({"fps": 30})
    for name in ("one", "two"):
        curated.table(name).add_episode(episode([1, 2]))
    curated.flush()
    import_dataset(path, target := tmp_path / "imported")
    lose_with_its_copy(target)
    with pytest.raises(ValueError, match="an import its attrs"):
        dr.repair(target, apply=True)
