"""Handles: commits, versions, tables, copies."""

import errno
import multiprocessing
import os
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import ROOT, episode, everything, files, rows, run_python, stored, wait_until


def committed(path):
    with dr.open(path) as store:
        return stored(store)


def test_a_reader_stays_at_its_version_until_it_refreshes(store, path):
    with dr.open(path) as reader, dr.open(path, follow=0) as follower:
        store.add_episode(episode([1, 2]))
        assert (len(store), len(follower)) == (1, 0)
        store.flush()
        assert (len(reader), len(follower)) == (0, 1)
        reader.refresh()
        assert (len(reader), reader.version) == (1, store.version)


def test_reading_changes_no_file(store, path):
    store.add_episode(episode([1, 2]))
    store.close()
    before = files(path)
    with dr.open(path) as reader:
        dr.Sampler(reader, selector=dr.Prioritized()).update_priorities([0], [2])
        reader.flush()
    assert files(path) == before


def test_a_tag_or_a_number_opens_the_store_as_it_was(store, path):
    first = store.add_episode(episode([1, 2]))
    version = store.tag("before")
    store.delete_episodes([first])
    store.add_episode(episode([3, 4]))
    store.flush()
    for wanted in ("before", version):
        with dr.open(path, version=wanted) as old:
            old.refresh()
            assert (stored(old), old.version) == ([[1]], version)
    with pytest.raises(ValueError, match="already names"):
        store.tag("before")
    store.untag("before")
    assert store.tags == {}


def test_tables_have_their_own_schema_and_capacity_and_one_commit(store, path):
    with store.table("blue", capacity=2) as blue:
        store.add_episode(episode([1, 2]))
        blue.add({"text": ["a", "b", "c"], "truncateds": [0, 0, 1]})
        version = store.version
    assert store.version == version + 1
    with dr.open(path, table="blue") as blue:
        assert (blue.tables, blue.capacity) == (["blue", "default"], 2)
        assert stored(blue, "text") == [["b", "c"]]
        assert stored(blue.table("default")) == [[1]]


def test_commits_come_in_the_background(path):
    with dr.open(path, "a", flush_every=0.05) as store:
        for count in (1, 2):
            store.add(rows([count, 0], end="terminateds"))
            wait_until(lambda: len(committed(path)) == count)  # noqa: B023


@pytest.mark.parametrize("ending", ["", "raise SystemExit(0)", "del store"])
def test_an_exit_without_close_flushes(path, ending):
    run_python(
        f'store = dr.open(sys.argv[1], "a"); store.add_episode({{"obs": [1]}})\n{ending}', path
    )
    assert committed(path) == [[1]]


def test_a_dropped_handle_without_background_commits_still_flushes_at_exit(path):
    code = """
        import gc
        dr.open(sys.argv[1], "a", flush_every=None).add_episode({"obs": [1]})
        gc.collect()
    """
    run_python(code, path)
    assert committed(path) == [[1]]


def test_an_exit_handler_that_runs_after_ours_can_still_add(path):
    code = """if True:
        import atexit, sys
        atexit.register(lambda: store.add_episode({"obs": [2]}))
        import diskreplay as dr
        store = dr.open(sys.argv[1], "a")
        store.add_episode({"obs": [1]})
    """
    subprocess.run([sys.executable, "-c", code, path], check=True, cwd=ROOT)
    assert committed(path) == [[1], [2]]


def test_a_failed_commit_is_raised_and_its_steps_stay_for_a_retry(path, caplog):
    with dr.open(path, "a", flush_every=0.2) as store:
        store.add_episode(episode([1, 2]))
        full = OSError(errno.ENOSPC, "No space left on device")
        with mock.patch("os.fsync", side_effect=full):
            with pytest.raises(OSError, match=r"No space left.*still buffered") as caught:
                store.flush()
            assert caught.value.errno == errno.ENOSPC
            store.add_episode(episode([3, 4]))
            wait_until(lambda: "A commit to" in caplog.text)
            with pytest.raises(OSError, match="background commit"):
                store.add_episode(episode([5, 6]))
        assert stored(store) == [[1], [3]]
    assert committed(path) == [[1], [3]]


def test_a_copy_reads_what_was_committed_and_never_writes(store, path):
    def use(copy):
        assert stored(copy) == [[1]]
        with pytest.raises(PermissionError, match="is a copy"):
            copy.add_episode(episode([5, 6]))
        copy.close()

    store.add_episode(episode([1, 2]))
    store.flush()
    store.add_episode(episode([3, 4]))
    assert stored(store) == [[1], [3]]
    use(pickle.loads(pickle.dumps(store)))
    child = multiprocessing.get_context("fork").Process(target=use, args=[store])
    child.start()
    child.join()
    assert child.exitcode == 0
    assert committed(path) == [[1]]
    store.flush()
    assert committed(path) == [[1], [3]]


def test_two_handles_never_continue_each_others_streams(store, path):
    with dr.open(path, "a") as other:
        store.add(rows([0, 1]))
        store.flush()
        other.add(rows([1, 2]))
    store.add(rows([1, 5]))
    store.flush()
    assert committed(path) == [[0, 1], [1]]


def test_the_path_may_be_relative_or_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with dr.open("runs/new", "a") as store:
        os.chdir("/")
        store.add_episode(episode([1, 2]))
    assert committed("~/runs/new") == [[1]]


def test_vector_steps_reach_samplers_at_most_a_tenth_late_in_long_timeslices(store):
    sampler = dr.Sampler(store)
    for t in range(1, 501):
        obs = np.arange(8) * 1000 + t
        store.add_vector_step({"obs": obs, "next_obs": obs + 1, "terminateds": obs < 0})
        assert len(store) == 8 * t
        assert len(sampler) >= 0.9 * 8 * t
    store.flush()
    assert stored(store) == [list(range(n * 1000 + 1, n * 1000 + 501)) for n in range(8)]
    assert store.stats()["timeslices"] < 4000 / 8


def test_streams_that_take_turns_lose_only_old_steps_to_the_capacity(path):
    with dr.open(path, "a", capacity=100) as store:
        for t in range(200):
            store.add_vector_step({"t": [t] * 4, "terminateds": [False] * 4})
    with dr.open(path) as store:
        assert len(store) == 100
        assert everything(dr.Sampler(store))["t"].min() >= 200 - 25 - 3
        assert [steps[-1] for steps in stored(store, "t")] == [199] * 4
