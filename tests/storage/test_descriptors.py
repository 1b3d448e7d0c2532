"""Open files stay within one bound for the process, and none is closed under a read."""

import contextlib
import itertools
import os
import sys
from unittest import mock

import psutil
import pytest

import diskreplay as dr
from diskreplay.storage import descriptors
from diskreplay.storage.posix_reading import PosixRangeReader
from faults.episodes import episode
from tests.helpers import read_pieces, run_python

PRELUDE = """
        import resource, threading, psutil
        from faults.episodes import check_batch, check_store, episode

        resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[2]),) * 2)

        def sampler():
            return dr.Sampler(dr.open(sys.argv[1], cache=0))

        def take_all_but(count):
            taken = []
            try:
                while True:
                    taken.append(os.open(os.devnull, os.O_RDONLY))
            except OSError:
                list(map(os.close, taken[len(taken) - count :]))
            return len(taken)
"""
NAMES = [str(number) for number in range(6)]


def run(code, *arguments):
    return run_python(f"        sys.path[:0] = {sys.path!r}{PRELUDE}{code}", *arguments)


@pytest.fixture(scope="module")
def many_segments(tmp_path_factory):
    with (
        mock.patch("diskreplay.write.compaction._MOST_MERGED", 1),
        mock.patch("diskreplay.storage.posix._sync"),
        dr.open(path := tmp_path_factory.mktemp("many"), "a") as store,
    ):
        for number in range(140):
            store.add_episode(episode(number))
            store.flush()
        assert store.stats()["segments"] == 140
    return path


@pytest.mark.heavy
@pytest.mark.parametrize("limit", [64, pytest.param(1024, marks=pytest.mark.heavy)])
def test_many_handles_in_many_threads_leave_half_of_the_descriptors(many_segments, limit):
    code = """
        from concurrent.futures import ThreadPoolExecutor

        samplers = [sampler() for _ in range(9)]
        with ThreadPoolExecutor(9) as pool:
            list(pool.map(lambda each: check_batch(each.sample(400)), samplers * 2))
        print(take_all_but(0))
    """
    assert int(run(code, many_segments, limit)) >= limit // 2


@pytest.mark.parametrize("left", [0, 1])
def test_readers_close_their_files_when_the_process_runs_out(many_segments, path, left):
    code = """
        first, second, store = sampler(), sampler(), dr.open(sys.argv[4], "a")
        store.add_episode(episode(0))
        store.flush()
        first.sample(400)
        take_all_but(int(sys.argv[3]))
        store.add_episode(episode(1))
        store.flush()
        for each in (second, first, sampler()):
            check_batch(each.sample(400))
        check_store(dr.open(sys.argv[4]), [0, 1])
        assert dr.verify(sys.argv[4])["ok"]
        print(take_all_but(3))
    """
    assert int(run(code, many_segments, 64, left, path)) >= 8


def test_an_idle_handle_gives_up_its_files_to_a_busy_one(many_segments):
    code = """
        from diskreplay.storage import descriptors

        idle, busy = [sampler() for _ in range(6)], sampler()
        for each in idle:
            each.sample(400)
        descriptors._IDLE_SECONDS = 0
        busy.get(ids := busy.ids()[:12])
        os.open = None
        check_batch(busy.get(ids))
    """
    run(code, many_segments, 64)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.setattr(descriptors, "_shortage_ends", 0)
    for name in NAMES:
        (tmp_path / name).write_text(name)
    with contextlib.closing(PosixRangeReader(str(tmp_path))) as opened:
        opened._open_files.limit = 4
        yield opened


def check_read(reader, names):
    assert read_pieces(reader, names, [0] * len(names), [1] * len(names)) == [
        n.encode() for n in names
    ]


def at_each_event(prepare, action, intrusion, events):
    """Run `action` once for each event of a tracer within it, with `intrusion` at that event."""
    for moment in itertools.count():
        prepare()
        counter = itertools.count()

        def trace(frame, event, _, counter=counter, moment=moment):
            if "diskreplay" not in frame.f_code.co_filename:
                return None
            if event in events and next(counter) == moment:
                intrusion()
            return trace

        sys.settrace(trace)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                action()
        finally:
            sys.settrace(None)
        if next(counter) <= moment:
            return
        yield


def test_files_that_another_reader_closes_at_any_line_of_a_read_are_not_closed_under_it(reader):
    unrelated_descriptors = []

    def take_and_reuse_numbers():
        reader._open_files.close_if_idle(seconds=0)
        unrelated_descriptors.extend(os.open("/dev/zero", os.O_RDONLY) for _ in range(4))

    for _ in at_each_event(
        lambda: (reader.close(), check_read(reader, NAMES[:3])),
        lambda: check_read(reader, NAMES[1:4]),
        take_and_reuse_numbers,
        {"line"},
    ):
        while unrelated_descriptors:
            os.close(unrelated_descriptors.pop())


def test_a_read_that_begins_at_any_line_of_closing_idle_files_keeps_its_files(reader, tmp_path):
    """The read looks up its descriptors during `close_if_idle`, and uses them afterwards."""
    open_files, held = reader._open_files, {}

    def begin_read():
        open_files._is_reading = True
        held.update(open_files.by_name)

    for _ in at_each_event(
        lambda: check_read(reader, NAMES[:3]),
        lambda: open_files.close_if_idle(0),
        begin_read,
        {"line"},
    ):
        assert all(os.pread(each, 1, 0) == name.encode() for name, each in held.items())
        open_files._is_reading = False
        held.clear()


@pytest.mark.parametrize("has_room", [True, False])
def test_an_interrupt_at_any_call_leaks_at_most_one_descriptor(reader, monkeypatch, has_room):
    def interrupt():
        raise KeyboardInterrupt

    def prepare():
        monkeypatch.setattr(descriptors, "_shortage_ends", 0)
        check_read(reader, NAMES[:3])
        monkeypatch.setattr(descriptors, "_shortage_ends", 0 if has_room else float("inf"))

    def action():
        check_read(reader, NAMES[1:])
        reader._open_files.close_if_idle(0)

    before, rounds = psutil.Process().num_fds(), 0
    for _ in at_each_event(prepare, action, interrupt, {"call"}):
        assert all(
            os.pread(n, 1, 0) == name.encode() for name, n in reader._open_files.by_name.items()
        )
        check_read(reader, NAMES)
        reader.close()
        now = psutil.Process().num_fds()
        assert now <= before + 1
        before, rounds = now, rounds + 1
    assert rounds > 40
