"""One schedule for each rule of the commit protocol. `python -m faults rules` removes the rules."""

import contextlib
import errno
import os
import time
from unittest import mock

import pytest

import diskreplay as dr
from diskreplay.rllib import ReplayBuffer
from diskreplay.storage import commit, garbage_collection, log
from diskreplay.storage.early_deletion import Reclaimer
from diskreplay.storage.locations import backend_for
from diskreplay.storage.posix import PosixBackend
from tests.helpers import newest_index, segment_files, stored


@pytest.fixture(autouse=True)
def short_memory(monkeypatch):
    monkeypatch.setattr("diskreplay.storage.garbage_collection.INDEXES_KEPT", 1)
    monkeypatch.setattr("diskreplay.write.upkeep.COMMITS_PER_TURN", 1000)


@contextlib.contextmanager
def once(method, prefix, before=None, after=None):
    """Stall the backend's next call on a name with this prefix, while others act."""
    real, calls = getattr(PosixBackend, method), []

    def stalled(backend, name, *arguments):
        is_it = name.startswith(prefix) and (calls.append(name) or len(calls) == 1)
        if is_it and before:
            before()
        result = real(backend, name, *arguments)
        if is_it and after:
            after()
        return result

    with mock.patch.object(PosixBackend, method, stalled):
        yield
    assert calls


def add(path, *numbers):
    with dr.open(path, "a") as other:
        for number in numbers:
            other.add_episode({"obs": [number]})
            other.flush()


def pass_by(path, *numbers):
    """Other writers commit, merge, and collect all the garbage that they can."""
    add(path, *numbers)
    dr.compact(path)
    dr.gc(path, grace=0)
    dr.gc(path, grace=0)


def numbers(path, **options):
    assert dr.verify(path)["ok"]
    with dr.open(path, **options) as store:
        return [number for (number,) in stored(store)]


def reclaim(path):
    """Delete all that a writer on a full disk can delete without garbage collection."""
    backend = backend_for(path)
    reclaimer = Reclaimer(log.Log(backend, log.load_newest(backend)))
    reclaimer.delete(reclaimer.deletable(reclaimer.dropped()).sizes)
    reclaimer.delete_indexes(1)


def lose_reply():
    raise OSError(errno.EIO, "the reply was lost")


def age_files(path, seconds):
    for file in path.rglob("*"):
        os.utime(file, (time.time(), file.stat().st_mtime - seconds))


def test_the_floor_only_rises(path):
    add(path, 1, 2)
    floors = []
    with once(
        "move",
        "floor",
        before=lambda: (pass_by(path, 3), floors.extend(os.listdir(path / "floor"))),
    ):
        dr.gc(path, grace=0)
    assert os.listdir(path / "floor") == floors


def test_a_listing_without_the_floors_marker_is_repeated(path):
    add(path, 1)
    marker, aside = next((path / "floor").iterdir()), path / ".tmp-marker"
    with once("list", "floor", lambda: marker.rename(aside), lambda: aside.rename(marker)):
        assert numbers(path) == [1]


def test_a_reader_trusts_an_index_only_above_the_floor(path):
    add(path, 1)
    file = max((path / "index").iterdir())
    stale = file.read_bytes()
    with once("read", "index", before=lambda: (pass_by(path, 2), file.write_bytes(stale))):
        assert log.load_newest(backend_for(path)).table("default").live == 2


def test_an_old_version_is_not_trusted_below_the_floor(path):
    add(path, 1)
    file = max((path / "index").iterdir())
    data = file.read_bytes()
    pass_by(path, 2)
    file.write_bytes(data)
    with pytest.raises(KeyError, match="only if they are tagged"):
        dr.open(path, version=int(file.stem))


def test_a_link_below_the_floor_is_no_commit(store, path):
    store.add_episode({"obs": [1]})
    with once("create", "index", before=lambda: pass_by(path, 2, 3)):
        store.flush()
    assert numbers(path) == [2, 3, 1]


def test_a_commit_that_landed_is_not_repeated_and_is_synced(store, path):
    store.add_episode({"obs": [1]})
    with once("create", "index", after=lose_reply), pytest.raises(OSError, match="reply was lost"):
        store.flush()
    add(path, 2)
    with once("sync", "index"):
        store.flush()
    assert numbers(path) == [1, 2]


def test_a_batch_that_landed_with_a_lost_reply_is_seen_once(store, path):
    store.add_episode({"obs": [1]})
    with once("create", "index", after=lose_reply), pytest.raises(OSError, match="reply was lost"):
        store.flush()
    store.refresh()
    assert stored(store) == [[1]]


def test_a_failed_batch_is_not_passed_over_by_its_writers_other_commits(store, path):
    store.add_episode({"obs": [1]})
    with once("create", "index", before=lose_reply), pytest.raises(OSError, match="reply was lost"):
        store.flush()
    version = newest_index(path)["version"]
    store.table("other").add_episode({"obs": [2]})  # Commits, to reserve ids.
    assert newest_index(path)["version"] > version
    store.flush()
    assert numbers(path) == [1]


def test_a_forgotten_commit_has_an_unknown_outcome(path, monkeypatch):
    monkeypatch.setattr("diskreplay.storage.commit.REMEMBERED_WRITERS", 2)
    store = dr.open(path, "a", flush_every=None)
    store.add_episode({"obs": [1]})
    with once("create", "index", after=lose_reply), pytest.raises(OSError, match="reply was lost"):
        store.flush()
    pass_by(path, 2)
    store.add_episode({"obs": [3]})
    with pytest.raises(OSError, match=r"outcome .* is unknown"):
        store.flush()
    store.close()
    assert numbers(*(path / "damaged").iterdir()) == [1, 3]
    assert numbers(path) == [1, 2]


def test_a_writer_that_keeps_losing_among_many_still_lands(store, path, monkeypatch):
    monkeypatch.setattr("diskreplay.storage.commit.REMEMBERED_WRITERS", 3)
    store.add_episode({"obs": [1]})
    real, losses = log.Log.publish, iter(range(8))

    def publish(own, draft):
        if own is store._handle.store_reader.log and next(losses, None) is not None:
            dr.gc(path, grace=0)
        return real(own, draft)

    monkeypatch.setattr(log.Log, "publish", publish)
    store.flush()
    assert (numbers(path), next(losses, None)) == ([1], None)


def test_a_race_that_is_known_to_be_lost_is_tried_again_however_many_passed(
    store, path, monkeypatch
):
    monkeypatch.setattr("diskreplay.storage.commit.REMEMBERED_WRITERS", 2)
    store.add_episode({"obs": [1]})
    with once("create", "index", before=lambda: (add(path, 2), add(path, 3))):
        store.flush()
    assert numbers(path) == [2, 3, 1]


def test_the_horizon_never_falls(path):
    pass_by(path, 1)
    horizon = newest_index(path)["horizon"]
    dr.gc(path, grace=1000)
    assert newest_index(path)["horizon"] == horizon > 0


def test_files_stay_for_the_grace_period_after_they_are_dropped(path):
    add(path, 1, 2, 3)
    inputs = set(segment_files(path))
    age_files(path, 1000)
    dr.compact(path)
    dr.gc(path, grace=100)
    assert inputs < set(segment_files(path))
    age_files(path, 101)
    add(path, 4)
    dr.gc(path, grace=100)
    assert not inputs & set(segment_files(path))
    assert numbers(path) == [1, 2, 3, 4]


def test_a_segment_below_the_horizon_is_written_again(store, path):
    store.add_episode({"obs": [1]})
    with once("write", "segments", after=lambda: dr.gc(path, grace=0)):
        store.flush()
    assert numbers(path) == [1]


def test_a_segment_below_the_horizon_may_go_while_it_is_written(store, path):
    real, calls = os.rename, []

    def rename(old, new):
        if old.endswith(".part") and not calls:
            calls.append(dr.gc(path, grace=0))
        real(old, new)

    store.add_episode({"obs": [1]})
    with mock.patch("os.rename", rename):
        store.flush()
    assert (numbers(path), len(segment_files(path))) == ([1], 1)


def test_a_merge_below_the_horizon_is_given_up(path):
    add(path, 1, 2)
    with once("write", "segments", after=lambda: dr.gc(path, grace=0)):
        dr.compact(path)
    assert numbers(path) == [1, 2]


def test_a_page_below_the_horizon_is_given_up(path, monkeypatch):
    add(path, 1, 2, 3)
    monkeypatch.setattr("diskreplay.storage.paging.PAGE_SEGMENTS", 1)
    monkeypatch.setattr("diskreplay.write.compaction._MOST_MERGED", 1)
    with once("write", "pages", after=lambda: dr.gc(path, grace=0)):
        dr.compact(path)
    assert numbers(path) == [1, 2, 3]


def test_a_transaction_below_the_horizon_fails_and_changes_nothing(path):
    with ReplayBuffer(path=path) as buffer, ReplayBuffer() as source:
        buffer.add({"obs": [1]}, None)
        source.add({"obs": [2]}, None)
        state = source.get_state()
        with (
            once("copy", "staging", after=lambda: dr.gc(path, grace=0)),
            pytest.raises(OSError, match="Try again"),
        ):
            buffer.set_state(state)
    assert numbers(path) == [1]


def test_a_transaction_lands_although_each_copy_outlasts_the_grace_period(path, monkeypatch):
    real, names = PosixBackend.copy, []

    def slowly(backend, old, new):
        real(backend, old, new)
        names.append(new)
        dr.gc(path, grace=0)

    with ReplayBuffer(path=path) as buffer, ReplayBuffer() as source:
        source.add({"obs": [2]}, None)
        monkeypatch.setattr(garbage_collection, "_abandoned_files", lambda *_: ())
        monkeypatch.setattr(PosixBackend, "copy", slowly)
        buffer.set_state(source.get_state())
    assert (numbers(path), len(names)) == ([2], 2)


def test_a_stalled_collector_spares_what_came_after_its_commit(path):
    add(path, 1)
    with once("list", "segments", before=lambda: add(path, 2)):
        store_log = log.Log(backend_for(path), log.load_newest(backend_for(path)))
        garbage_collection.collect_garbage(store_log, commit.Committer(store_log), 0)
    assert numbers(path) == [1, 2]


def test_only_the_version_that_gc_committed_decides_what_is_deleted(path):
    add(path, 1, 2)
    dr.compact(path)
    before, real = segment_files(path), PosixBackend.create

    def landed_but_taken(backend, name, pieces):
        real(backend, name, pieces)
        with mock.patch.object(PosixBackend, "create", real):
            add(path, 3)
        return False

    with mock.patch.object(PosixBackend, "create", landed_but_taken):
        assert dr.gc(path, grace=0)["files"] == []
    assert set(before) < set(segment_files(path))


def test_the_floor_rises_before_an_index_is_deleted(path):
    add(path, 1, 2)
    floors = []
    with once("delete", "index", before=lambda: floors.append(log.read_floor(backend_for(path)))):
        deleted = dr.gc(path, grace=0)["files"]
    assert max(int(name[6:18]) for name in deleted) <= floors[0] < newest_index(path)["sweep"]


def test_a_tag_keeps_its_index_and_its_segments(store, path):
    add(path, 1, 2)
    store.tag("kept")
    pass_by(path, 3)
    assert numbers(path, version="kept") == [1, 2]
    store.untag("kept")
    dr.gc(path, grace=0)
    assert len(segment_files(path)) == 1


def test_an_unreadable_tag_stops_the_collection_of_segments(store, path):
    add(path, 1, 2)
    file = path / f"index/{store.tag('kept'):012}.json"
    sound = file.read_bytes()
    file.write_bytes(b"")
    pass_by(path, 3)
    file.write_bytes(sound)
    assert numbers(path, version="kept") == [1, 2]


def test_a_tag_that_loses_a_race_to_gc_names_a_later_version(store, path):
    add(path, 1)
    with once("create", "index", before=lambda: pass_by(path, 2)):
        store.tag("kept")
    assert numbers(path, version="kept") == [1, 2]


def test_a_tag_checks_the_id_of_its_index(store, path, tmp_path):
    add(path, 1)
    name = f"index/{store.tag('kept'):012}.json"
    add(tmp_path / "twin", 2)
    (path / name).write_bytes((tmp_path / "twin" / name).read_bytes())
    with pytest.raises(dr.CorruptionError, match="not the index that was tagged"):
        dr.open(path, version="kept")


def test_a_merge_checks_that_its_inputs_are_still_listed(path):
    add(path, 1, 2, 3)
    with once("write", "segments", after=lambda: dr.compact(path)):
        assert dr.compact(path)["segments_after"] == 3
    assert numbers(path) == [1, 2, 3]
    assert len(segment_files(path)) == 4


def test_a_merge_gives_way_to_a_deletion(store, path):
    add(path, 1, 2, 3)
    store.refresh()
    with once(
        "write", "segments", after=lambda: store.delete_episodes(store.episodes()["id"][1:2])
    ):
        dr.compact(path)
    assert numbers(path) == [1, 3]


def test_saved_priorities_under_a_number_that_was_passed_do_not_count(store, path, monkeypatch):
    def rival():
        with (
            mock.patch("diskreplay.sampling.priorities.saver._savers", set()),
            dr.open(path) as other,
        ):
            theirs = dr.Sampler(other, selector=selector)
            for priority in range(2, 8):
                theirs.update_priorities([0], [priority])
                theirs.flush()
            theirs.close()
        assert not list(path.glob("priorities/*/*/000000000001.bin"))  # It has been merged.

    monkeypatch.setattr("diskreplay.sampling.priorities.save_folder._SPARE_BYTES", 0)
    add(path, 1)
    store.refresh()
    selector = dr.Prioritized(name="run")
    sampler = dr.Sampler(store, selector=selector)
    sampler.update_priorities([0], [9])
    with once("create", "priorities", before=rival), pytest.raises(OSError, match="Another run"):
        sampler.flush()


def test_a_lost_newest_index_is_not_taken_for_an_older_store(path):
    add(path, 1, 2)
    max((path / "index").iterdir()).unlink()
    with pytest.raises(dr.CorruptionError, match="newest index file is missing"):
        dr.open(path)


def test_reclaiming_spares_a_segment_that_is_yet_to_be_committed(store, path):
    def others_commit():
        add(path, 2, 3)
        dr.gc(path)

    store.add_episode({"obs": [1]})
    # The first attempt makes an index below the floor, which lists the segment and is no commit.
    with once("create", "index", before=others_commit, after=lambda: reclaim(path)):
        store.flush()
    assert numbers(path) == [2, 3, 1]


def test_reclaiming_spares_a_tag(store, path):
    add(path, 1, 2)
    store.tag("kept")
    add(path, 3)
    dr.compact(path)
    before = len(segment_files(path))
    reclaim(path)
    assert len(segment_files(path)) == before - 1
    assert numbers(path, version="kept") == [1, 2]


def test_reclaiming_raises_the_floor_before_it_deletes_an_index(store, path):
    store.add_episode({"obs": [1]})
    with once("create", "index", before=lambda: (add(path, 2, 3), reclaim(path))):
        store.flush()
    assert numbers(path) == [2, 3, 1]
