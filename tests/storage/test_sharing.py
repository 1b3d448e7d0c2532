"""Readers beside writers, upkeep, and real shared folders."""

import errno
import os
import pickle
import shutil
import stat
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from faults.episodes import check_batch, check_store, episode
from tests import cli
from tests.helpers import files, newest_index, reading_by_os_pread, run_python, segment_files


def add(store, numbers):
    for number in numbers:
        store.add_episode(episode(number))
        store.flush()


def tidy(path, *readers):
    dr.compact(path)
    dr.gc(path, grace=0)
    for reader in readers:  # As on NFS, where an open descriptor does not keep a file.
        reader._handle.store_reader.files.close()


@pytest.fixture
def no_upkeep(monkeypatch):
    monkeypatch.setattr("diskreplay.write.upkeep.Upkeep.after_commit", lambda *_, **__: None)


def test_a_reader_draws_the_same_batches_after_its_rows_have_moved(store, path):
    add(store, range(6))
    with dr.open(path, cache=0) as reader, dr.open(path) as twin:
        moved, expected = dr.Sampler(reader, seed=1), dr.Sampler(twin, seed=1)
        batches = [pickle.dumps(expected.sample(50)) for _ in range(3)]
        for number, batch in enumerate(batches, 10):
            add(store, [number])
            tidy(path, reader)
            assert pickle.dumps(moved.sample(50)) == batch
        assert reader.version == twin.version
        reader.refresh()
        assert check_store(reader, []) == {*range(6), 10, 11, 12}


def test_collected_steps_are_an_error_unless_the_handle_follows(store, path):
    add(store, range(6))
    with dr.open(path, cache=0) as reader, dr.open(path, cache=0, follow=3600) as follower:
        copy, sampler = pickle.dumps(reader), dr.Sampler(follower, selector=dr.Prioritized())
        ids, epoch = reader.episodes()["id"], sampler.epoch(4)
        store.delete_episodes(ids[:1])
        tidy(path, reader, follower)
        assert reader.episode(ids[1])["obs"].tolist() == [16, 17]
        with pytest.raises(dr.DiskReplayError, match=r"evicted or deleted.*follow=.*tag") as caught:
            reader.episode(ids[0])
        assert not isinstance(caught.value, dr.CorruptionError)
        assert sorted(obs for batch in epoch for obs in batch["ids"]) == sampler.ids().tolist()
        check_batch(sampler.sample(99))
        with pytest.raises(dr.DiskReplayError, match="are gone"):
            pickle.loads(copy).episodes()


def test_a_following_sampler_takes_up_new_and_evicted_steps(path):
    with dr.open(path, "a", capacity=3) as store, dr.open(path, follow=0) as follower:
        sampler = dr.Sampler(follower, selector=dr.Prioritized(alpha=1, beta=1, eps=0))
        add(store, [1])
        sampler.update_priorities(sampler.ids(), [1, 8])
        sampler.update_priorities(sampler.ids(), [1, 2])
        add(store, [8])
        tidy(path, follower)
        batch = sampler.get(sampler.ids())
        assert (batch["obs"].tolist(), batch["weights"].tolist()) == (
            [17, 128, 129],
            [1, 0.25, 0.25],
        )


@pytest.mark.usefixtures("no_upkeep")
def test_with_pages_a_commit_stays_small_and_a_refresh_reads_only_what_is_new(
    store, path, monkeypatch
):
    monkeypatch.setattr("diskreplay.storage.paging.PAGE_SEGMENTS", 16)
    monkeypatch.setattr("diskreplay.write.compaction._MOST_MERGED", 1)
    add(store, range(100))
    dr.compact(path)
    assert len(newest_index(path)["tables"]["default"]["segments"]) == 6 + 4
    with dr.open(path) as reader:
        add(store, [100])
        with reading_by_os_pread(), mock.patch("os.pread", wraps=os.pread) as pread:
            reader.refresh()
            assert len(dr.Sampler(reader)) == len(store)
        assert pread.call_count == 3  # The index, its end, and one header.
        store.resize(200)
        store.delete_episodes(store.episodes()["id"][20:21])
        tidy(path)
        reader.refresh()
        assert reader.episodes()["id"].tolist() == store.episodes()["id"].tolist()
        check_batch(dr.Sampler(reader).sample(999))
    assert dr.verify(path)["ok"]


@pytest.mark.heavy
def test_long_training_keeps_files_index_and_disk_bounded(path, monkeypatch):
    monkeypatch.setattr("diskreplay.storage.garbage_collection.INDEXES_KEPT", 10)
    for run in range(60):
        with dr.open(path, "a", capacity=400, grace=0) as store:
            add(store, range(run * 7, run * 7 + 7))
    assert len(files(path)) < 70
    assert len(newest_index(path)["tables"]["default"]["segments"]) < 30
    with dr.open(path) as store:
        assert len(store) == 400
        check_batch(dr.Sampler(store).sample(999))


def test_writers_that_only_exit_still_merge(path):
    code = """
        store = dr.open(sys.argv[1], "a")
        for number in range(8):
            store.flush()
            store.add_episode({"obs": [number]})
    """
    run_python(code, path)
    assert len(newest_index(path)["tables"]["default"]["segments"]) == 1


def test_a_merge_joins_the_timeslices_of_one_stream(store, path):
    for t in range(5):
        store.add_step({"obs": t, "next_obs": t + 1, "terminateds": False})
        store.flush()
    tidy(path)
    store.refresh()
    assert store.stats()["timeslices"] == 1
    assert store.episode(0)["next_obs"].tolist() == [1, 2, 3, 4, 5]


def test_the_commands_that_change_a_store(store, path, tmp_path):
    add(store, range(3))
    store.close()
    before = files(path)
    assert "Would delete 2 episodes with 4 steps" in cli.run("delete", path, 0, 2, "--dry-run")
    assert "3 segments would become 1" in cli.run("compact", path, "--dry-run")
    assert "first" in cli.run("tag", path, "first", "--dry-run")
    assert "no live episode with id 9" in cli.run("delete", path, 0, 9, status=2)
    assert files(path) == before
    assert list(cli.facts("tag", path, "first")["tags"]) == ["first"]
    cli.run("delete", path, 0, 2)
    cli.run("compact", path)
    assert cli.facts("gc", path, "--grace", 0)["files"] == []
    assert "no tags" in cli.run("tag", path, "first", "--delete")
    assert cli.facts("gc", path)["files"] == []
    before, planned = files(path), cli.facts("gc", path, "--grace", 0, "--dry-run")
    assert (files(path), len(planned["files"])) == (before, 3)
    assert cli.facts("gc", path, "--grace", 0) == planned | {"dry_run": False}
    with dr.open(path) as reader:
        assert (check_store(reader, []), len(segment_files(path))) == ({1}, 1)
    for command in (
        ["tag", "x"],
        ["delete", 0],
        ["gc"],
        ["compact"],
        ["verify"],
        ["repair", "--apply"],
    ):
        assert "no store" in cli.run(command[0], tmp_path / "typo", *command[1:], status=2)
    assert not (tmp_path / "typo").exists()


def test_collection_removes_litter_and_nothing_of_the_users(store, path):
    add(store, [1])
    litter = [
        "index/.tmp-1",
        "priorities/a/b/.tmp-2",
        "staging/x/segments/y",
        f"segments/{0:012}-{0:016}.zarr.zip",
    ]
    theirs = ["notes.txt", "segments/notes.txt", "index/notes.json", "damaged/1/x"]
    for name in litter + theirs:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).touch()
    assert dr.gc(path)["files"] == []
    assert sorted(dr.gc(path, grace=0)["files"]) == sorted(litter)
    assert all((path / name).exists() for name in theirs)


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_files_honour_the_umask_and_the_folders_group(path, umask):
    path.mkdir()
    group = 4242 if os.geteuid() == 0 else os.getgroups()[-1]
    os.chown(path, -1, group)
    path.chmod(0o2777)
    before = os.umask(umask)
    try:
        with dr.open(path, "a") as store:
            add(store, range(3))
            dr.Sampler(store, selector=dr.Prioritized(name="run")).update_priorities([0], [2])
        tidy(path)
    finally:
        os.umask(before)
    for each in path.rglob("*"):
        assert (
            stat.S_IMODE(each.stat().st_mode) & 0o777
            == (0o777 if each.is_dir() else 0o666) & ~umask
        )
        assert each.stat().st_gid == group


def test_a_store_that_cannot_be_written_is_read_and_verified(store, path, tmp_path):
    real = os.open

    def read_only(file, flags, *more, **options):
        if flags & os.O_CREAT and Path(file).is_relative_to(path):
            raise OSError(errno.EROFS, "Read-only file system")
        return real(file, flags, *more, **options)

    add(store, [1])
    with mock.patch("os.open", read_only), dr.open(path) as reader:
        assert check_store(reader, [1]) == {1}
        assert dr.verify(path, quick=True)["ok"]
        assert dr.verify(path)["ok"]
        dr.Sampler(reader, selector=dr.Prioritized(name="run", path=tmp_path / "mine")).close()
        with pytest.raises(OSError, match="Read-only"):
            dr.open(path, "a")


def test_a_file_system_without_hard_links_is_refused_at_open(store, path, tmp_path):
    add(store, [1])
    with mock.patch("os.link", side_effect=OSError(errno.EPERM, "Operation not permitted")):
        for target in (path, tmp_path / "new"):
            with pytest.raises(dr.DiskReplayError, match="no hard links"):
                dr.open(target, "a")
        dr.open(path).close()
    assert files(tmp_path / "new") == {}


def test_a_copy_without_empty_folders_or_times_opens_and_goes_on(store, path, tmp_path):
    add(store, range(3))
    tidy(path)
    copy = shutil.copytree(path, tmp_path / "copy", copy_function=shutil.copyfile)
    with dr.open(copy, "a") as other:
        add(other, [3])
        assert check_store(other, []) == {0, 1, 2, 3}
        assert len(np.unique(dr.Sampler(other).ids())) == len(other)
    assert check_store(store, []) == {0, 1, 2}
