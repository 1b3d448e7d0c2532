"""The contract that every backend keeps, and writers that race on each."""

import errno
import fcntl
import multiprocessing
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.storage import log
from diskreplay.storage.locations import backend_for
from faults.episodes import check_store, episode
from tests.helpers import read_pieces


@pytest.fixture
def backend(location):
    found = backend_for(location)
    found.check_writable()
    return found


def test_files_are_written_listed_found_and_read(backend):
    assert (backend.list(""), backend.list("a"), backend.find("a")) == ([], [], {})
    backend.write("a/one", [b"12", memoryview(b"345")])
    backend.write("a/b/%41 é", [])
    backend.touch("ab/empty")
    assert sorted(backend.list("")) == ["a", "ab"]
    assert sorted(backend.list("a")) == ["b", "one"]
    found = backend.find("a")
    assert {name: each.size for name, each in found.items()} == {"a/one": 5, "a/b/%41 é": 0}
    assert all(0 <= each.age < 60 for each in found.values())
    assert (backend.read("a/one", 99), backend.read("a/one", 2)) == (b"12345", b"12")
    assert backend.under("a").read("b/%41 é", 99) == b""
    assert pickle.loads(pickle.dumps(backend)).read("a/one", 5) == b"12345"
    with pytest.raises(FileNotFoundError):
        backend.read("a/two", 1)


def test_a_listing_of_more_than_a_page_is_whole(backend):
    names = [f"many/{number:04}" for number in range(1010)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(backend.touch, names))
    assert sorted(backend.find("many")) == names
    assert len(backend.list("many")) == len(names)


def test_one_of_many_creators_wins_even_with_the_same_content(backend):
    with ThreadPoolExecutor(8) as pool:
        for number in range(20):
            contents = [[b"%d" % (place * (number % 2))] for place in range(8)]
            won = list(pool.map(backend.create, [f"race/{number}"] * 8, contents))
            assert sum(won) == 1
            assert [backend.read(f"race/{number}", 9)] == contents[won.index(True)]


def test_files_are_moved_and_deleted(backend):
    backend.create_folder("floor", "0")
    backend.create_folder("floor", "1")
    backend.move("floor/0", "other/2")
    backend.sync("other")
    backend.copy("other/2", "copies/2")
    assert backend.list("copies") == ["2"]
    assert (backend.list("floor"), backend.list("other")) == ([], ["2"])
    for call in (backend.move, backend.copy):
        with pytest.raises(FileNotFoundError):
            call("floor/0", "other/3")
    for _ in range(2):
        backend.delete("other/2")
    assert backend.find("other") == {}


def test_a_copy_needs_no_link_across_folders(path):
    (backend := backend_for(path)).write("a/1", [b"123"])
    with mock.patch("os.link", side_effect=OSError(errno.EXDEV, "Invalid cross-device link")):
        backend.copy("a/1", "b/2")
    assert backend.read("b/2", 9) == b"123"


@pytest.fixture
def lost_replies(monkeypatch, tmp_path):
    """NFS sends a call again if its reply is lost, and reports what the second one says."""
    for name in ("link", "rename", "mkdir", "unlink"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, real=real, **k: (real(*a, **k), real(*a, **k))[1])


@pytest.mark.usefixtures("lost_replies")
def test_a_change_whose_reply_was_lost_is_reported_as_made(path):
    (backend := backend_for(path)).check_writable()
    assert [backend.create("a/1", [b"1"]) for _ in range(2)] == [True, False]
    backend.write("a/2", [b"2"])
    backend.copy("a/2", "b/2")
    backend.move("a/1", "b/1")
    backend.create_folder("floor", "0")
    backend.create_folder("floor", "1")
    with pytest.raises(FileExistsError):
        backend.copy("a/2", "b/1")
    with pytest.raises(FileNotFoundError):
        backend.move("a/1", "b/1")
    found = {name: backend.read(name, 9) for name in backend.find("")}
    assert found == {"a/2": b"2", "b/1": b"1", "b/2": b"2", "floor/0": b""}


@pytest.mark.usefixtures("lost_replies")
def test_with_lost_replies_the_only_run_keeps_saving_its_priorities(path):
    selector = dr.Prioritized(alpha=1, beta=1, eps=0, name="run")
    with dr.open(path, "a") as store:
        store.add_episode(episode(1))
        with dr.Sampler(store, selector=selector) as sampler:
            for priority in (2, 4):
                sampler.update_priorities(sampler.ids(), [1, priority])
                sampler.flush()
    with dr.open(path) as store, dr.Sampler(store, selector=selector) as sampler:
        assert sampler.get(sampler.ids())["weights"].tolist() == [1, 0.25]
        assert check_store(store, [1]) == {1}


def test_a_name_that_is_listed_but_denied_is_an_error_and_never_damage(store, path, monkeypatch):
    store.add_episode(episode(1))
    store.flush()
    real = os.open

    def remembering_a_miss(file, *more):
        return real(f"{file}.absent" if file.endswith(denied) else file, *more)

    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr(os, "open", remembering_a_miss)
    for denied in ("/index", "/floor", "/head", ".json", ".zip"):  # noqa: B007
        with pytest.raises(dr.DiskReplayError, match="view of it is out of date"):
            dr.repair(path, apply=True)


def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(path, monkeypatch):
    (backend := backend_for(path)).write("a/b/1", [])
    real = os.open

    def failing(file, *more):
        if file.endswith("/b"):
            raise OSError(errno.EIO, "Input/output error")
        return real(file, *more)

    monkeypatch.setattr(os, "open", failing)
    with pytest.raises(OSError, match="Input/output"):
        backend.find("a")


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_temporary_file_that_goes_stale_is_missing_only_if_it_was_deleted(
    path, monkeypatch, is_deleted
):
    (backend := backend_for(path)).write("a/1", [])

    def stale(_):
        if is_deleted:
            (path / "a/2.part").unlink()
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr("diskreplay.storage.posix._sync", stale)
    with pytest.raises(OSError, match="No such file" if is_deleted else "Stale"):
        backend.write("a/2", [b"2"])
    assert backend.list("a") == ["1"]


def test_a_folder_is_listed_where_advice_is_refused(path, monkeypatch):
    (backend := backend_for(path)).write("a/1", [])
    refusal = mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented"))
    monkeypatch.setattr(os, "posix_fadvise", refusal, raising=False)
    monkeypatch.setattr(os, "POSIX_FADV_DONTNEED", 4, raising=False)
    assert backend.list("a") == ["1"]
    assert refusal.called


def test_on_nfs_a_listing_has_its_turn_and_does_not_wait_for_good(path, monkeypatch):
    """As when a signal handler lists in the middle of a listing."""
    (backend := backend_for(path)).write("a/1", [])
    monkeypatch.setattr("diskreplay.storage.posix_reading._is_nfs", lambda _: True)
    monkeypatch.setattr("diskreplay.storage.posix_reading._LOCK_SECONDS", 0.01)
    other, forked = os.open(path / "a", os.O_RDONLY), []

    def interrupted(descriptor):
        monkeypatch.setattr(os, "listdir", real)
        forked.append(os.dup(descriptor))
        with pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return backend.list("a")

    real = os.listdir
    monkeypatch.setattr(os, "listdir", interrupted)
    assert backend.list("a") == ["1"]
    fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    for descriptor in (other, *forked):
        os.close(descriptor)


def test_a_file_system_that_reports_no_size_is_not_full(path, monkeypatch):
    usage = shutil.disk_usage(path.parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    assert backend_for(path).free_bytes() == 0
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._make([0, 0, 0]))
    assert backend_for(path).free_bytes() is None
    with dr.open(path, "a", capacity=1000) as store:
        store.add_episode(episode(1))


@pytest.mark.parametrize("repeated", [False, True])
def test_ranges_come_in_order_and_short_where_the_file_is(backend, repeated):
    random = np.random.default_rng(0)
    contents = {f"segments/{size}": random.bytes(size) for size in (0, 5, 70_000, 5_000_000)}
    for name, data in contents.items():
        backend.write(name, [data])
    reader = backend.range_reader(repeated=repeated)
    for _ in range(3):
        names = random.choice(list(contents), 60).tolist()
        offsets = [int(random.integers(len(contents[name]) + 9)) for name in names]
        sizes = random.choice([0, 1, 3000, 200_000], 60).tolist()
        assert read_pieces(reader, names, offsets, sizes) == [
            contents[name][offset : offset + size]
            for name, offset, size in zip(names, offsets, sizes, strict=True)
        ]
    with pytest.raises(FileNotFoundError) as caught:
        read_pieces(reader, ["segments/5", "segments/gone"], [0, 0], [1, 1])
    assert caught.value.filename == "segments/gone"
    reader.close()


def test_racing_collectors_never_lower_the_floor(backend):
    log.create_if_absent(backend)

    def raise_to(floor):
        log.raise_floor(backend, floor)
        return log.read_floor(backend) >= floor

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(raise_to, range(1, 50)))
    log.raise_floor(backend, 50)
    assert backend.list("floor") == [f"{50:012}"]


def _write(location, writer, start):
    start.wait()
    with dr.open(location, "a") as store:
        for number in range(writer * 12, writer * 12 + 12):
            store.add_episode(episode(number))
            store.flush()


def test_writers_that_make_a_store_together_lose_nothing(location):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(6)
    writers = [context.Process(target=_write, args=(location, n, start)) for n in range(6)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * 6
    dr.gc(location, grace=0)
    with dr.open(location) as store:
        assert check_store(store, range(72)) == set(range(72))
        assert len(np.unique(dr.Sampler(store).ids())) == len(store)
    assert dr.verify(location, deep=True)["ok"]
