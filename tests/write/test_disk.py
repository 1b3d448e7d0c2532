"""The disk that dropped files take, and what happens when it runs short."""

import contextlib
import errno
import logging
import os
import shutil
import signal
import threading
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from diskreplay.storage.early_deletion import Reclaimer
from diskreplay.storage.log import Log, load_newest
from diskreplay.storage.posix import PosixBackend
from diskreplay.write import compaction
from tests import cli
from tests.disks import Clock, SmallDisk, bytes_under
from tests.helpers import ROOT, files, newest_index, segment_files

NOISE = np.random.default_rng(0).integers(256, size=(50, 1000), dtype=np.uint8)


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def clock(monkeypatch, path):
    return Clock(monkeypatch, path)


def writer(path, episodes=4, **options):
    """Open a table whose capacity is this many episodes; with None, a table without a capacity."""
    capacity = episodes and episodes * len(NOISE)
    options = {"capacity_check": "off", "flush_every": None} | options
    return dr.open(path, "a", capacity=capacity, **options)


def episode(number):
    ends = np.arange(len(NOISE)) == len(NOISE) - 1
    flags = {"terminateds": ends, "truncateds": np.zeros_like(ends)}
    return {"obs": NOISE, "actions": np.full(len(NOISE), number), **flags}


def add(store, numbers, clock=None):
    """Commit an episode of 50 kB for each number. With a clock, the commits are 5 s apart."""
    for number in numbers:
        if clock:
            clock.sleep(5)
        store.add_episode(episode(number))
        store.flush()


def numbers(path, **options):
    """Verify the store, and return the numbers of its live episodes."""
    assert dr.verify(path)["ok"]
    with dr.open(path, **options) as store:
        episode_ids = store.episodes()["id"]
        return [int(store.episode(episode_id)["actions"][0]) for episode_id in episode_ids]


def dropped_files(path):
    entries = newest_index(path)["tables"]["default"]["segments"]
    return set(segment_files(path)) - {path / entry["files"][0]["name"] for entry in entries}


def test_a_slow_writer_holds_six_minutes_worth_and_the_estimate_says_so(path, clock):
    with writer(path, 20) as store:
        add(store, range(100), clock)
        held, taken = [], []
        for number in range(100, 120):
            add(store, [number], clock)
            held.append(len(dropped_files(path)) * 5)
            taken.append(bytes_under(path / "segments"))
        estimate = dr.estimate(store, store.capacity)
    assert 300 <= min(held) <= max(held) <= 360
    size = segment_files(path)[-1].stat().st_size
    assert estimate["bytes_per_second"] == pytest.approx(size / 5, rel=0.01)
    assert max(taken) <= estimate["disk_bytes"] <= 1.1 * max(taken)
    clock.sleep(86_400)
    assert cli.facts("estimate", path, "--capacity", 1000)["disk_bytes"] == estimate["disk_bytes"]


def test_a_table_of_many_commits_is_still_merged_within_the_estimate(path, clock, monkeypatch):
    monkeypatch.setattr("diskreplay.write.compaction._SEGMENTS_LEFT_UNMERGED", 16)
    monkeypatch.setattr("diskreplay.write.compaction._LARGEST_SHARE", 1 / 2)
    with writer(path, 28, grace=50) as store:
        held = []
        for number in range(56):
            add(store, [number], clock)
            held.append(sum(map(os.path.getsize, dropped_files(path))))
        assert store.stats()["segments"] < 24
        assert max(held) <= dr.estimate(store, store.capacity)["dropped_bytes"]


def test_writers_that_each_live_for_a_moment_still_collect_garbage(path, clock):
    for number in range(16):
        clock.sleep(200)
        with writer(path, 1) as store:
            add(store, [number])
    assert len(dropped_files(path)) == 2


def test_a_given_rate_is_counted_for_the_grace_period():
    step = {"obs": np.zeros(400, np.uint8)}
    estimate = dr.estimate(step, 100_000, steps_per_second=50_000)
    assert estimate["disk_bytes"] - estimate["dropped_bytes"] == 40 * 10**6
    assert estimate["dropped_bytes"] == pytest.approx(360 * 20e6, rel=0.02)
    assert dr.estimate(step, 100_000, steps_per_second=50_000, grace=10)["disk_bytes"] < 400e6
    assert dr.estimate(step, 100_000)["dropped_bytes"] == 0


@pytest.mark.parametrize("name", ["steps_per_second", "grace"])
@pytest.mark.parametrize("value", [-1, float("nan"), 1e300, "5"])
def test_an_estimate_refuses_a_rate_or_a_grace_that_is_none(name, value):
    with pytest.raises(dr.DiskReplayError, match=name):
        dr.estimate({"obs": 0.0}, 10, **{name: value})


def test_a_writer_warns_ahead_if_dropped_files_will_not_fit(path, clock, monkeypatch, caplog):
    disk = SmallDisk(monkeypatch, path, 10**9)
    with writer(path, capacity_check="raise") as store:
        with caplog.at_level(logging.INFO):
            add(store, range(5), clock)
        assert "dropped files will take about" in caplog.text
        disk.size = 3 * 10**6
        with pytest.warns(dr.CapacityWarning, match=r"measured 1\d\.\d kB/s.* about 4\.\d MB more"):
            add(store, range(5), clock)


@pytest.mark.parametrize("quota", [False, True])
@pytest.mark.parametrize("indexes_kept", [100, 3])
def test_a_writer_deletes_dropped_files_early_rather_than_fail(
    path, clock, monkeypatch, quota, indexes_kept, recwarn
):
    monkeypatch.setattr("diskreplay.storage.garbage_collection.INDEXES_KEPT", indexes_kept)
    disk, held = SmallDisk(monkeypatch, path, 1_500_000, quota=quota), []
    with writer(path) as store:
        for number in range(40):
            add(store, [number], clock)
            held.append(len(dropped_files(path)))
    (warning,) = recwarn
    assert (warning.category, warning.filename) == (dr.CapacityWarning, __file__)
    assert "ran short" in str(warning.message)
    assert numbers(path) == [36, 37, 38, 39]
    assert bool(disk.refusals) == quota
    assert min(held[20:]) >= 5  # Readers keep as much of the grace period as fits.


def test_with_room_enough_the_grace_period_is_kept(path, clock, monkeypatch):
    SmallDisk(monkeypatch, path, 2_000_000)
    with writer(path) as store:
        add(store, range(20), clock)
    assert len(dropped_files(path)) == 16


@pytest.mark.filterwarnings("ignore:Disk space or quota ran short")
def test_the_inputs_of_merges_make_way_in_a_table_without_a_capacity(path, clock, monkeypatch):
    disk = SmallDisk(monkeypatch, path, 2_000_000)
    with writer(path, None) as store:
        add(store, range(28), clock)
    assert (numbers(path), disk.refusals) == (list(range(28)), 0)


@pytest.mark.filterwarnings("ignore::diskreplay.CapacityWarning")
@pytest.mark.parametrize("action", ["add", "tag", "resize", "delete", "import", "new writer"])
def test_every_kind_of_commit_makes_room_on_a_full_disk(path, monkeypatch, tmp_path, action):
    disk = SmallDisk(monkeypatch, path, 10**9)
    np.savez(tmp_path / "more.npz", **episode(9))
    with writer(path) as store:
        add(store, range(9))
        disk.fill()
        expected = [6, 7, 8, 9]
        if action == "add":
            add(store, [9])
        elif action == "new writer":
            with writer(path) as other:
                add(other, [9])
        elif action == "import":
            import_dataset(tmp_path / "more.npz", path, evict=True)
        elif action == "tag":
            store.tag("last")
            expected = [5, 6, 7, 8]
        elif action == "resize":
            store.resize(3 * len(NOISE))
            expected = [6, 7, 8]
        else:
            store.delete_episodes(store.episodes()["id"][:1])
            expected = [6, 7, 8]
    assert numbers(path) == expected


@pytest.mark.filterwarnings("ignore:Disk space or quota ran short")
def test_a_disk_full_of_live_steps_fails_the_flush_until_some_are_dropped(path, monkeypatch):
    disk = SmallDisk(monkeypatch, path, 10**9)
    with writer(path, None) as store, writer(path, None) as other:
        add(store, range(3))
        disk.fill()
        with pytest.raises(OSError, match="still buffered") as caught:
            add(store, [3])
        assert caught.value.errno == errno.ENOSPC
        disk.fill()
        other.resize(2 * len(NOISE))
        disk.size += 20_000
        store.flush()
    assert numbers(path) == [2, 3]


def test_a_commit_that_lands_and_then_meets_a_full_disk_is_not_repeated(store):
    real, calls = PosixBackend.create, []

    def create(backend, name, pieces):
        calls.append(real(backend, name, pieces))
        raise OSError(errno.ENOSPC, "the folder could not be synced")

    with mock.patch.object(PosixBackend, "create", create):
        store.tag("once")
    assert (calls, list(store.tags)) == ([True], ["once"])


@pytest.mark.filterwarnings("ignore:Disk space or quota ran short")
def test_what_a_killed_writer_left_makes_way_last(path, monkeypatch):
    disk = SmallDisk(monkeypatch, path, 10**9)
    with writer(path) as store:
        add(store, [0])
        left = path / f"segments/{store.version:012}-{0:016}.zarr.zip.part"
        left.write_bytes(bytes(200_000))
        add(store, [1])
        disk.fill()
        disk.size += 20_000
        add(store, [2])
    assert (numbers(path), left.exists()) == ([0, 1, 2], False)


@contextlib.contextmanager
def between_segment_and_commit(action):
    """Call `action` right after the first segment is written. Yields the names of all segments."""
    real, written = PosixBackend.write, []

    def write(backend, name, pieces):
        real(backend, name, pieces)
        written.append(name)
        if len(written) == 1:
            action()

    with mock.patch.object(PosixBackend, "write", write):
        yield written


@pytest.mark.filterwarnings("ignore:Disk space or quota ran short")
def test_making_room_spares_tags_and_what_another_writer_is_committing(path, monkeypatch):
    disk = SmallDisk(monkeypatch, path, 10**9)
    with writer(path, 2) as store, writer(path, 2) as other:
        add(store, range(2))
        store.tag("kept")
        add(store, range(2, 7))
        with between_segment_and_commit(lambda: (disk.fill(), add(store, [7]))) as written:
            add(other, [8])
    assert len(written) == 2
    assert (numbers(path), numbers(path, version="kept")) == ([7, 8], [0, 1])


def test_an_index_below_the_floor_does_not_show_that_a_file_was_committed(path, monkeypatch):
    """A stalled writer makes such an index, and then commits the same segment again."""
    monkeypatch.setattr("diskreplay.storage.garbage_collection.INDEXES_KEPT", 1)
    real, calls = PosixBackend.create, []

    def create(backend, name, pieces):
        calls.append(name)
        if len(calls) > 1:
            return real(backend, name, pieces)
        for _ in range(3):
            dr.gc(path)
        assert real(backend, name, pieces)
        reclaimer = Reclaimer(Log(backend, load_newest(backend)))
        dropped = reclaimer.dropped()
        assert (len(dropped.sizes), reclaimer.deletable(dropped).sizes) == (1, {})
        return True

    with writer(path) as store:
        store.add_episode(episode(0))
        with mock.patch.object(PosixBackend, "create", create):
            store.flush()
    assert numbers(path) == [0]


@pytest.mark.parametrize("quota", [False, True])
def test_gc_works_with_no_byte_free(path, monkeypatch, quota):
    with writer(path, 1) as store:
        add(store, range(10))
    disk = SmallDisk(monkeypatch, path, 0, quota=quota)
    disk.fill()
    before, planned = files(path), dr.gc(path, grace=0, dry_run=True)
    assert (dr.gc(path)["files"], files(path)) == ([], before)
    freed = cli.facts("gc", path, "--grace", 0)
    assert (sorted(freed["files"]), freed["bytes"]) == (sorted(planned["files"]), planned["bytes"])
    assert (len(segment_files(path)), numbers(path)) == (1, [9])


def test_gc_on_a_full_disk_keeps_the_grace_period(path, clock, monkeypatch):
    with writer(path, 1) as store:
        add(store, range(10), clock)
    SmallDisk(monkeypatch, path, 0).fill()
    dr.gc(path, grace=18)
    assert len(dropped_files(path)) == 4


def test_gc_on_a_full_disk_gives_up_old_indexes_to_reach_what_was_never_committed(
    path, monkeypatch
):
    copy = shutil.copytree(ROOT / "tests/format1/released/store", path)
    dr.gc(copy, grace=0)
    left = copy / f"segments/{newest_index(copy)['version']:012}-{0:016}.zarr.zip"
    left.write_bytes(bytes(100_000))
    SmallDisk(monkeypatch, copy, 0).fill()
    assert dr.gc(copy, grace=0)["bytes"] > 100_000
    assert not left.exists()
    assert dr.verify(copy)["ok"]


def test_a_short_grace_does_not_take_the_files_of_a_running_import(path, clock):
    with writer(path, grace=0) as store:
        staged = path / "staging/running/segments/part"
        staged.parent.mkdir(parents=True)
        staged.touch()
        add(store, range(6), clock)
    assert (len(dropped_files(path)), staged.exists()) == (0, True)


def test_info_shows_what_can_be_freed(path, clock):
    with writer(path, 2) as store:
        add(store, [0])
        store.tag("kept")
        add(store, [1, 2, 3])
        clock.sleep(400)
        add(store, [4])
        store.resize(len(NOISE) * 3 // 2)
    size = segment_files(path)[0].stat().st_size
    before, info = files(path), cli.facts("info", path)
    assert info["freeable"] == pytest.approx(
        {"gc_bytes": 0, "grace_bytes": size, "compact_bytes": 25_000, "tag_bytes": size}, rel=0.05
    )
    assert info["freeable_bytes"] == sum(info["freeable"].values())
    assert "gc --grace 0" in cli.run("info", path)
    assert files(path) == before
    clock.sleep(400)
    due = dr.freeable(path)
    assert (due["gc_bytes"], due["grace_bytes"]) == (dr.gc(path)["bytes"], 0)
    assert due["gc_bytes"] == info["freeable"]["grace_bytes"]


def test_a_failed_merge_is_logged_by_the_users_thread_and_does_not_stop_gc(path, clock, caplog):
    with writer(path, 1, grace=0) as store:
        with mock.patch.object(compaction, "next_due_merge", side_effect=OSError("no good")):
            add(store, range(3), clock)
        assert len(dropped_files(path)) == 0
    assert "no good" in caplog.text
    assert {record.thread for record in caplog.records} == {threading.get_ident()}


@pytest.mark.parametrize("interrupt", [False, True])
def test_a_signal_during_the_last_merge_leaves_it_whole(path, monkeypatch, interrupt):
    monkeypatch.setattr("diskreplay._runtime.threads.Background.schedule", lambda *_: None)
    store, handled, main = writer(path, None), threading.Event(), threading.get_ident()
    add(store, range(8))

    def handler(*_):
        with contextlib.suppress(dr.DiskReplayError):  # It is closed by now.
            store.flush()
        handled.set()
        if interrupt:
            raise KeyboardInterrupt

    def send():
        signal.pthread_kill(main, signal.SIGUSR1)
        assert handled.wait(60)

    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        outcome = pytest.raises(KeyboardInterrupt) if interrupt else contextlib.nullcontext()
        with between_segment_and_commit(send), outcome:
            store.close()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    store.close()
    assert (numbers(path), len(dropped_files(path))) == (list(range(8)), 8)
