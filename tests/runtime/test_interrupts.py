"""Ctrl-C and exit in the middle of reading and closing."""

import contextlib
import itertools
import shutil
import signal
import socket
import threading
import time
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import kernels
from diskreplay.errors import StorageError
from diskreplay.read.cache.arena import Arena
from diskreplay.segment.codecs import NumberCodec
from diskreplay.storage.posix import PosixBackend
from tests.helpers import episode, everything, run_python, stored, wait_until
from tests.sweeping import Sweep, interrupt, traced


def test_rows_are_right_after_an_interrupt_while_the_cache_grows(store):
    def add():
        store.add_episode({"obs": np.ones((101, 4096), np.uint8), "rewards": np.ones(100)})
        store.flush()

    def release_and_stop(*arguments):
        release(*arguments)
        raise KeyboardInterrupt

    add()
    sampler, release = dr.Sampler(store, columns=["obs"]), Arena._release
    sampler.get(sampler.ids())
    for _ in range(9):
        add()
    with mock.patch.object(Arena, "_release", release_and_stop), pytest.raises(KeyboardInterrupt):
        sampler.get(sampler.ids())
    assert sampler.get(sampler.ids())["obs"].all()


def test_an_interrupted_update_leaves_the_tree_whole(store):
    store.add_episode({"obs": np.arange(20_001), "rewards": np.ones(20_000)})
    sampler = dr.Sampler(store, selector=dr.Prioritized(alpha=1, eps=0), seed=0)

    def set_only_leaves(sums, minima, leaves, masses):
        sums[0][leaves] = masses
        raise KeyboardInterrupt

    with (
        mock.patch.object(kernels, "set_leaves", set_only_leaves),
        pytest.raises(KeyboardInterrupt),
    ):
        sampler.update_priorities(np.arange(10_000), np.full(10_000, 9.0))
    assert (sampler.sample(5000)["ids"] < 10_000).mean() == pytest.approx(0.9, abs=0.02)


def test_a_script_ends_while_its_iterator_reads_ahead(store, path):
    store.add_episode({"obs": np.ones((2001, 8192), np.uint8), "rewards": np.ones(2000)})
    store.flush()
    code = """
        batches = dr.Sampler(dr.open(sys.argv[1], cache=0)).batches(1024, prefetch=8)
        print(len(next(batches)["ids"]))
    """
    assert int(run_python(code, path)) == 1024


def test_after_a_close_that_failed_every_sampler_still_saves(store, path, tmp_path):
    store.add_episode(episode([0, 1, 2]))
    folders = [tmp_path / str(number) for number in range(8)]
    samplers = [dr.Sampler(store, selector=dr.Prioritized(name="a", path=f)) for f in folders]
    own = [dr.Sampler(store, selector=dr.Prioritized(name=name)) for name in "abcdefgh"]
    for sampler in samplers:
        sampler.update_priorities([0], [2])
    shutil.rmtree(folders[3])
    folders[3].touch()
    with pytest.raises(OSError, match="Saving priorities"):
        store.close()
    folders[3].unlink()
    for sampler in own:
        sampler.update_priorities([0], [9])
        sampler.flush()
    assert [run["priorities"][0] for run in dr.saved_priorities(dr.open(path)).values()] == [9] * 8


@pytest.mark.parametrize("closed", ["store", "sampler"])
def test_after_an_interrupted_close_an_update_is_saved_or_refused(store, path, closed):
    store.add_episode(episode([0, 1, 2]))
    store.flush()
    for point in itertools.count(0, 5):
        with dr.open(path) as reader:
            sampler = dr.Sampler(reader, selector=dr.Prioritized(name="run"))
            sweep = Sweep(point, interrupt)
            with contextlib.suppress(KeyboardInterrupt):
                sweep.run((reader if closed == "store" else sampler).close)
            with contextlib.suppress(dr.errors.UsageError):
                sampler.update_priorities([0], [point])
                sampler.flush()
                assert dr.saved_priorities(store)["run"]["priorities"][0] == point
        if not sweep.has_fired:
            break
    assert point > 10


def test_flushes_with_nothing_to_do_let_an_interrupted_add_end(store):
    flushes = []

    def flush_while_storing(frame, *_):
        if frame.f_code.co_name == "_buffer_timeslices" and len(flushes) < 50:
            flushes.append(store.flush())

    store.add_episode(episode([0, 1]))
    traced(flush_while_storing, lambda: store.add_episode(episode([2, 3])))
    assert 0 < len(flushes) <= 2
    assert stored(store) == [[0], [2]]


def test_no_decoding_thread_outlives_an_interrupt_of_the_wait_for_it(store, path):
    def decode(*arguments):
        is_main = threading.current_thread() is threading.main_thread()
        if is_main:
            wait_until(lambda: begun)
        else:
            begun.append(True)
            time.sleep(0.2)
        decode_chunks(*arguments)
        ended.extend([True] * (not is_main))

    def interrupt_the_wait(frame, *_):
        if frame.f_code.co_name == "cancel":
            raise KeyboardInterrupt

    store.add_episode({"obs": np.ones((41, 1 << 16), np.uint8), "rewards": np.ones(40)})
    store.flush()
    begun, ended, decode_chunks = [], [], NumberCodec.decode
    sampler = dr.Sampler(dr.open(path), columns=["obs"])
    with (
        mock.patch.object(NumberCodec, "decode", decode),
        mock.patch("diskreplay._runtime.parallel.all_cores", return_value=2),
        pytest.raises(KeyboardInterrupt),
    ):
        traced(interrupt_the_wait, lambda: everything(sampler))
    assert len(ended) == len(begun) > 0


@pytest.mark.heavy
def test_an_alarms_timeout_is_not_taken_for_a_failure_of_the_storage(store, path):
    def time_out():
        raise TimeoutError

    def read():
        reader.refresh()
        return everything(dr.Sampler(reader))

    store.add_episode(episode(range(9999)))
    store.flush()
    for point in itertools.count(0, 3):
        with dr.open(path) as reader:
            sweep, raised = Sweep(point, time_out), None
            try:
                sweep.run(read)
            except OSError as error:
                raised = type(error)
        if not sweep.has_fired:
            break
        assert raised is TimeoutError or sweep.was_dropped
    assert point > 100


def wait_for_a_silent_peer(seconds):
    ours, peer = socket.socketpair()
    with ours, peer:
        ours.settimeout(seconds)
        ours.recv(1)


def test_a_sockets_timeout_is_a_failure_of_the_storage(store, path):
    def time_out(*_):
        wait_for_a_silent_peer(0.01)

    with (
        mock.patch.object(PosixBackend, "list", time_out),
        pytest.raises(StorageError, match=r"Opening .* failed: timed out") as caught,
    ):
        dr.open(path)
    assert type(caught.value.__cause__) is TimeoutError


@pytest.mark.parametrize("arguments", [(), ("too slow",), ("timed out",)])
def test_an_alarm_during_a_wait_on_a_socket_comes_out_as_itself(store, path, arguments):
    error = TimeoutError(*arguments)

    def time_out(*_):
        raise error

    def wait_for_the_alarm(*_):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        wait_for_a_silent_peer(30)

    earlier_handler = signal.signal(signal.SIGALRM, time_out)
    earlier_timer = signal.getitimer(signal.ITIMER_REAL)
    try:
        with (
            mock.patch.object(PosixBackend, "list", wait_for_the_alarm),
            pytest.raises(TimeoutError) as caught,
        ):
            dr.open(path)
    finally:
        signal.setitimer(signal.ITIMER_REAL, *earlier_timer)
        signal.signal(signal.SIGALRM, earlier_handler)
    assert caught.value is error
