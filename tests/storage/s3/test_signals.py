"""Ctrl-C and signal handlers that come during a request."""

import fcntl
import itertools
import logging
import os
import signal
import sys
import threading

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.storage.locations import backend_for
from faults.episodes import check_batch, episode
from tests.helpers import read_pieces

pytestmark = pytest.mark.heavy

DATA = np.random.default_rng(0).bytes(700_000)


# Python itself closes a file that an interrupt leaves between `open` and `with`, and says so.
@pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning")
def test_an_interrupt_at_any_call_of_a_read_leaves_reader_and_cache_right(url, tmp_path):
    backend = backend_for(url)
    backend.write("a/file", [DATA])
    offsets, files = [5, 400_000], set()
    expected = [DATA[offset : offset + 9000] for offset in offsets]
    for stop in itertools.count():
        os.environ["DISKREPLAY_CACHE_DIR"] = str(folder := tmp_path / str(stop))
        reader, calls = backend.range_reader(repeated=True), itertools.count()

        def interrupt(frame, event, argument, calls=calls, stop=stop):
            files.add(frame.f_code.co_filename)
            # Python drops what a generator raises as it is thrown away.
            is_generator = frame.f_code.co_name == "<genexpr>"
            if event in ("call", "c_return") and not is_generator and next(calls) == stop:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            read_pieces(reader, ["a/file"] * 2, offsets, [9000] * 2)
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            for usage in folder.glob("usage"):
                with usage.open() as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for each in (reader, backend.range_reader(repeated=True)):
            assert read_pieces(each, ["a/file"] * 2, offsets, [9000] * 2) == expected
            each.close()
    assert next(calls) <= stop  # The read that returned had swallowed no interrupt.
    assert stop > 100
    assert [file for file in files if "botocore" in file or "urllib3" in file] == []


def test_ctrl_c_does_not_wait_for_a_silent_server(url, proxy):
    with dr.open(url, "a") as store:
        store.add_episode(episode(5))
    has_returned, waits = threading.Event(), []

    def stay_silent(request):
        proxy.fault = lambda request: None
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        waits.append(has_returned.wait(20))

    with dr.open(url, storage_options={"cache_size": 0}) as store:
        sampler, proxy.fault = dr.Sampler(store), stay_silent
        with pytest.raises(KeyboardInterrupt):
            sampler.sample(9)
        assert waits == []
        has_returned.set()
        check_batch(sampler.sample(9))


def test_a_request_takes_none_of_loggings_locks(url, caplog):
    backend = backend_for(url)
    backend.check_writable()
    caplog.set_level(logging.DEBUG)
    writer = threading.Thread(target=backend_for(url).write, args=("a/file", [b"x"]))
    with logging._lock, caplog.handler.lock:
        writer.start()
        writer.join(30)
        assert not writer.is_alive()
    assert backend.read("a/file", 9) == b"x"
    logging.getLogger("botocore.endpoint").debug("Somebody else's request")
    assert caplog.messages == ["Somebody else's request"]
