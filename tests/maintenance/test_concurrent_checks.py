"""`verify`, `repair` and opening a tag, on a store that changes under them or is seen stale."""

import contextlib
import itertools
import os
import shutil
from unittest import mock

import pytest

import diskreplay as dr
from diskreplay.errors import GoneError
from diskreplay.storage import posix_reading
from diskreplay.storage.posix import PosixBackend
from faults.episodes import check_store, episode
from tests.helpers import files, reading_by_os_pread, segment_files


@pytest.fixture
def tagged(tmp_path, monkeypatch):
    """A store whose tag has an index, a page and a segment that nothing else needs."""
    monkeypatch.setattr("diskreplay.storage.garbage_collection.INDEXES_KEPT", 1)
    monkeypatch.setattr("diskreplay.storage.paging.PAGE_SEGMENTS", 1)
    monkeypatch.setattr("diskreplay.storage.posix._sync", lambda _: None)
    with dr.open(path := tmp_path / "original", "a") as store:
        for number in range(3):
            store.add_episode(episode(number))
            store.flush()
        with mock.patch("diskreplay.write.compaction._MOST_MERGED", 1):
            dr.compact(path)
        store.tag("best")
        store.delete_episodes(store.episodes()["id"][:1])
        with mock.patch("diskreplay.write.compaction._MOST_MERGED", 1):
            dr.compact(path)
    return path


def change_everything(path, *, moves_tag):
    with dr.open(path, "a") as store:
        store.untag("best")
        store.add_episode(episode(3))
        store.flush()
        store.resize(7)
        dr.compact(path)
        if moves_tag:
            store.tag("best")
    for _ in range(2):
        dr.gc(path, grace=0)


def with_a_change_before_each_read(original, path, check, *, moves_tag):
    """What `check` returns, for each moment at which the change can come."""
    for moment in itertools.count():
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(original, path)
        reads, real = itertools.count(), posix_reading._with_file

        def use(*arguments, reads=reads, moment=moment, real=real):
            if next(reads) == moment:
                change_everything(path, moves_tag=moves_tag)
            return real(*arguments)

        with mock.patch.object(posix_reading, "_with_file", use):
            yield check()
        if next(reads) <= moment:
            return


@pytest.mark.parametrize(("quick", "moves_tag"), [(False, True), (False, False), (True, True)])
def test_verify_finds_no_damage_whenever_files_are_collected(tagged, path, quick, moves_tag):
    damage = list(
        with_a_change_before_each_read(
            tagged, path, lambda: dr.verify(path, quick=quick)["damage"], moves_tag=moves_tag
        )
    )
    assert len(damage) > 4
    assert not any(damage)


def test_a_tag_that_is_moved_while_it_is_opened_is_no_damage(tagged, path):
    def version():
        with contextlib.suppress(GoneError), dr.open(path, version="best") as store:
            return store.version

    versions = set(with_a_change_before_each_read(tagged, path, version, moves_tag=True))
    assert len(versions - {None}) == 2


def test_verify_still_reports_the_damage_of_a_tag_that_stays(tagged):
    (lost := segment_files(tagged)[0]).unlink()
    (damage,) = dr.verify(tagged)["damage"]
    assert (damage["file"], damage["tags"]) == (f"segments/{lost.name}", ["best"])


@pytest.mark.parametrize("stale_listings", [1, 2, 30, 51, 10**6])
def test_repair_through_a_stale_listing_brings_no_deleted_episode_back(store, path, stale_listings):
    for number in range(2):
        store.add_episode(episode(number))
    store.flush()
    before, real, looks = (
        PosixBackend(str(path)).list("index"),
        PosixBackend.list,
        itertools.count(),
    )
    store.delete_episodes(store.episodes()["id"][:1])
    sound = files(path)

    def listing(backend, folder):
        is_stale = folder == "index" and next(looks) < stale_listings
        return before if is_stale else real(backend, folder)

    with mock.patch.object(PosixBackend, "list", listing):
        if stale_listings > 50:
            with pytest.raises(dr.DiskReplayError, match=r"nothing was changed.*out of date"):
                dr.repair(path, apply=True)
        else:
            assert not dr.repair(path, apply=True)["needed"]
    assert files(path) == sound
    assert check_store(dr.open(path), []) == {1}


@pytest.mark.parametrize("folder", ["index", "segments", "priorities"])
def test_a_size_that_is_stale_until_the_next_listing_is_no_damage(store, path, folder):
    def pread(descriptor, size, offset):
        name = os.readlink(f"/proc/self/fd/{descriptor}")
        if f"{path}/{folder}/" in name and is_stale.setdefault(name, True):
            return b""
        return real_pread(descriptor, size, offset)

    def listdir(where):
        is_stale.update(dict.fromkeys(is_stale, False))
        return real_listdir(where)

    store.add_episode(episode(1))
    store.flush()
    with dr.Sampler(store, selector=dr.Prioritized(name="run")) as sampler:
        sampler.update_priorities([0, 1], [3, 4])
    is_stale, real_pread, real_listdir = {}, os.pread, os.listdir
    with (
        reading_by_os_pread(),
        mock.patch.multiple(os, pread=pread, listdir=listdir),
        dr.open(path) as reader,
    ):
        check_store(reader, [1])
        assert dr.saved_priorities(reader)["run"]["priorities"].tolist() == [3, 4]
        assert is_stale
        is_stale.clear()
        assert dr.verify(path)["ok"]


def test_repair_keeps_a_file_that_only_read_wrongly_once(store, path):
    def pread(descriptor, size, offset):
        data = real_pread(descriptor, size, offset)
        if "/segments/" in os.readlink(f"/proc/self/fd/{descriptor}") and not spoiled:
            spoiled.append(True)
            return bytes(len(data))
        return data

    store.add_episode(episode(1))
    store.tag("kept")
    spoiled, real_pread = [], os.pread
    with reading_by_os_pread(), mock.patch.object(os, "pread", pread):
        assert dr.repair(path, apply=True)["needed"]
    with dr.open(path, version="kept") as reader:
        check_store(reader, [1])
    assert dr.verify(path)["ok"]
