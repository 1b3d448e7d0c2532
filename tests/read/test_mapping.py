"""Much-read shards are mapped, or decoded once for all processes, and give the same rows."""

import contextlib
import errno
import functools
import gc
import itertools
import json
import os
import resource
import signal
import subprocess
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay import kernels
from diskreplay._util import memory
from diskreplay.formats import export_dataset
from diskreplay.read.cache import mapper, shared_memory
from tests.helpers import extra, run_python, segment_files, start_python
from tests.sweeping import Sweep, interrupt

pytestmark = pytest.mark.skipif(
    not shared_memory.is_available(), reason="This needs Linux and the compiled kernels."
)

STEPS = 20_000
NOISE = np.random.default_rng(0).random((4 * STEPS, 16), np.float32) - 0.5
NOISE[:, -1] *= np.arange(len(NOISE)) % 3  # Some rows end in zeros, as a truncated file does.
SHARD_BYTES = STEPS * 64


def values(tags):
    return {
        "raw": NOISE[tags % len(NOISE)],
        "compressed": np.int32(tags[:, None] + np.arange(16)),
        "flag": tags % 7 == 0,
        "tag": tags,
    }


def write(path, segments=1):
    with dr.open(path, "a") as store:
        for first in range(0, segments * STEPS, STEPS):
            store.add_episode(values(first + np.arange(STEPS)))
            store.flush()
    return path


@pytest.fixture
def written(path):
    return write(path)


def check(batch):
    expected = values(batch["tag"])
    assert all(np.array_equal(batch[name], expected[name]) for name in expected.keys() & batch)


def read_all(store, *names, times=2):
    """Check every step of these columns. Returns how many chunks the last pass decoded."""
    sampler = dr.Sampler(store, columns=[*names, "tag"] if names else None)
    for _ in range(times):
        before = store.stats()["chunks_decoded"]
        check(sampler.get(sampler.ids()))
    return store.stats()["chunks_decoded"] - before


def mapped_files(path):
    return {area.path for area in psutil.Process().memory_maps() if area.path.startswith(str(path))}


def segments_made_by(pid):
    """The size and the permissions of each System V segment that this process has made."""
    names, *rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines())
    rows = [dict(zip(names, row, strict=True)) for row in rows]
    return [(int(row["size"]), row["perms"][-3:]) for row in rows if row["cpid"] == str(pid)]


def test_floats_and_flags_need_no_cache(written):
    with dr.open(written, cache=0) as store:
        sampler = dr.Sampler(store, columns=["raw", "flag"])
        for _ in range(3):
            before = store.stats()
            batch = sampler.get(sampler.ids())
        assert np.array_equal(batch["raw"], NOISE[:STEPS])
        assert np.array_equal(batch["flag"], np.arange(STEPS) % 7 == 0)
        assert store.stats() == before
        assert before["cache_bytes"] == 0
        assert mapped_files(written)
    assert not mapped_files(written)


@pytest.mark.parametrize("episodes", [200, 5])  # Five final observations do not fill one chunk.
def test_final_observations_need_no_cache(path, episodes):
    observations = NOISE[: STEPS + episodes].reshape(episodes, -1, 16)
    with dr.open(path, "a") as store:
        for obs in observations:
            store.add_episode({"obs": obs, "rewards": obs[1:, 0]})
    with dr.open(path, cache=0) as store:
        sampler = dr.Sampler(store, columns=["obs", "next_obs"])
        for _ in range(20):
            before = store.stats()
            batch = sampler.get(sampler.ids())
            assert np.array_equal(batch["next_obs"], observations[:, 1:].reshape(-1, 16))
        assert store.stats() == before


def test_one_pass_in_order_leaves_nothing_to_decode(path):
    with dr.open(write(path, segments=3)) as store:
        sampler = dr.Sampler(store, columns=["compressed", "tag"])
        for _ in range(2):
            before = store.stats()["chunks_decoded"]
            for ids in np.split(sampler.ids(), 12):
                check(sampler.get(ids))
        assert store.stats()["chunks_decoded"] == before


def test_a_few_draws_and_a_check_map_nothing(written):
    with dr.open(written) as store:
        check(dr.Sampler(store, seed=0).sample(8))
        assert dr.verify(written, deep=True)["ok"]
        assert not mapped_files(written)


def test_an_export_maps_only_the_segment_that_it_is_in(path, tmp_path):
    write(path, segments=3)
    counts, target = [], tmp_path / "out.npz"
    with mock.patch("diskreplay.offline.scanning._rows_per_block", return_value=STEPS // 4):
        export_dataset(path, target, progress=lambda _: counts.append(len(mapped_files(path))))
    assert (len(segment_files(path)), max(counts)) == (3, 1)
    with np.load(target) as arrays:
        check(dict(arrays))


def test_a_damaged_chunk_is_noticed_at_its_first_use_after_mapping(written):
    (file,) = segment_files(written)
    content = file.read_bytes()
    place = content.index(NOISE[STEPS - 1000].tobytes())
    file.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
    with dr.open(written) as store:
        sampler = dr.Sampler(store)
        ids = sampler.ids()
        check(sampler.get(ids[: STEPS // 2]))
        assert mapped_files(written)
        for step in (-1000, -999):
            with pytest.raises(dr.CorruptionError, match=file.name):
                sampler.get(ids[[step]])
        check(sampler.get(ids[-500:]))


TRUNCATING = """
    import faulthandler, signal, threading
    from tests.read.test_mapping import NOISE, mapped_files, read_all, segment_files

    path, how = sys.argv[1:]
    (file,) = segment_files(path)
    content, store = file.read_bytes(), dr.open(path, cache=0)
    sampler = dr.Sampler(store, columns=["raw"])

    def truncate_and_read():
        if how == "blocked":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGBUS])
        # The step is cut in half; or lies after the end in its last page; or in a later page.
        for step in (9_000, 9_001, 9_002):
            for bytes_kept in (32, -64, -20_000):
                read_all(store, "raw", times=6)
                assert mapped_files(path)
                if how == "faulthandler":
                    faulthandler.enable()
                os.truncate(file, content.index(NOISE[step].tobytes()) + bytes_kept)
                try:
                    sampler.get(sampler.ids()[[0, step]])
                except dr.CorruptionError as error:
                    print(file.name in str(error))
                file.write_bytes(content)
        assert (signal.SIGBUS in signal.pthread_sigmask(signal.SIG_BLOCK, [])) == (how == "blocked")

    if how == "thread":
        threading.Thread(target=truncate_and_read).start()
    else:
        truncate_and_read()
"""


def test_a_truncated_file_gives_an_error(path):
    ways = ["faulthandler", "blocked", "thread"]
    processes = [start_python(TRUNCATING, write(path / how), how) for how in ways]
    for process in processes:
        assert (process.communicate()[0].split(), process.returncode) == (["True"] * 9, 0)


def test_a_bus_error_of_the_program_still_reaches_its_own_handler(written):
    code = """
        import faulthandler, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable(sys.stdout)
        sampler = dr.Sampler(dr.open(sys.argv[1]))
        for _ in range(3):
            sampler.sample(9999)
        array = np.memmap(sys.argv[2], mode="w+", shape=99_999)
        os.truncate(sys.argv[2], 0)
        array.sum()
    """
    with start_python(code, written, written.parent / "own") as process:
        assert "Bus error" in process.stdout.read()
    assert process.returncode == -signal.SIGBUS


HOLDING = """
    store = dr.open(sys.argv[1])
    sampler = dr.Sampler(store)
    sampler.get(sampler.ids())
    print("ready", flush=True)
    sys.stdin.read()
"""


def test_processes_decode_once_and_a_kill_leaves_nothing(written):
    with start_python(HOLDING, written, stdin=subprocess.PIPE) as first:
        first.stdout.readline()
        ((size, permissions),) = segments_made_by(first.pid)
        assert (size // 100_000, permissions) == (SHARD_BYTES // 100_000, "600")
        with dr.open(written) as store:
            sampler = dr.Sampler(store, columns=["compressed"])
            ids = sampler.ids()
            sampler.get(ids[: STEPS // 10])
            first.kill()
            first.wait()
            before = store.stats()["chunks_decoded"]
            assert np.array_equal(sampler.get(ids)["compressed"][:, 0], np.arange(STEPS))
            assert store.stats()["chunks_decoded"] == before
        assert not segments_made_by(first.pid)


def test_shared_memory_that_was_half_written_is_decoded_again(written):
    with dr.open(written) as first, dr.open(written) as second:
        read_all(first)
        code = """
            import ctypes
            libc = ctypes.CDLL(None)
            libc.shmat.restype = ctypes.c_void_p
            for row in map(str.split, open("/proc/sysvipc/shm")):
                if row[4] == sys.argv[1] and int(row[3]) // 100_000 == 12:
                    ctypes.memset(libc.shmat(int(row[1]), None, 0) + 1_000_000, 7, 5000)
        """
        before = segments_made_by(os.getpid())
        run_python(code, os.getpid())
        sampler = dr.Sampler(second, columns=["compressed"])
        sampler.get(sampler.ids()[: STEPS // 10])
        assert segments_made_by(os.getpid()) == before
        dr.Sampler(second, columns=["tag"]).get(sampler.ids())
        assert 3 <= read_all(second, "compressed", times=1) <= 4


def test_decoded_frames_are_shared(path):
    extra("av")
    frames = np.arange(100, dtype=np.uint8).repeat(64 * 64 * 3).reshape(100, 64, 64, 3)
    with dr.open(path, "a", codecs={"camera": dr.Video()}) as store:
        store.add_episode({"camera": frames})
    with dr.open(path) as first, dr.open(path) as second, dr.open(path, cache=0) as uncached:
        first.episode(0)
        sampler = dr.Sampler(second)
        sampler.get(sampler.ids()[:20])
        before = second.stats()["chunks_decoded"]
        shared = sampler.get(sampler.ids())["camera"]
        assert second.stats()["chunks_decoded"] == before
        assert np.array_equal(shared, uncached.episode(0)["camera"])


def test_shared_memory_is_within_the_budget_and_yields_to_a_scattered_hot_set(path):
    """The budget has room for two of four shards, and for a third of one in the slab."""
    with dr.open(write(path, segments=4), cache=3_000_000) as store:
        sampler, random = dr.Sampler(store, columns=["compressed"]), np.random.default_rng(0)
        everything = np.arange(4 * STEPS)
        ids, hot_set = sampler.ids(), everything[everything % 5120 < 1280]

        def decoded_in_the_end(steps):
            for _ in range(100):
                before, drawn = store.stats()["chunks_decoded"], random.choice(steps, 500)
                assert np.array_equal(sampler.get(ids[drawn])["compressed"][:, 0], drawn)
                assert store.stats()["cache_bytes"] <= 3_000_000
            return store.stats()["chunks_decoded"] - before

        before = len(segments_made_by(os.getpid()))
        assert decoded_in_the_end(hot_set) == 0
        assert decoded_in_the_end(everything) > 0
        assert len(segments_made_by(os.getpid())) == before + 2
        assert decoded_in_the_end(hot_set) == 0


@pytest.mark.parametrize("obstacle", ["the bound", "too many segments", "refused"])
def test_without_shared_memory_a_process_has_its_own_cache(written, monkeypatch, obstacle):
    if obstacle == "the bound":  # Another dataset's runs have taken it all.
        monkeypatch.setattr(shared_memory, "_segments_of_this_user", lambda _: {0: 2**60})
    elif obstacle == "too many segments":
        monkeypatch.setattr(shared_memory, "_MOST_SEGMENTS", 0)
    else:
        refuse = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
        monkeypatch.setattr(kernels, "Mapping", mock.Mock(of_file=refuse, create_shared=refuse))
    before = segments_made_by(os.getpid())
    with dr.open(written) as store:
        assert read_all(store, times=3) == 0
        assert len(segments_made_by(os.getpid())) <= len(before)


def test_files_beyond_the_memory_are_not_mapped(written):
    with dr.open(written, cache=0) as store:
        with mock.patch.object(memory, "memory_limit", return_value=SHARD_BYTES):
            read_all(store, "raw")
        assert not mapped_files(written)


def test_a_shard_that_can_never_be_mapped_costs_no_look_at_the_limits(written):
    with dr.open(written, cache=0) as store:
        sampler = dr.Sampler(store, columns=["compressed"])
        sampler.sample(1)
        with mock.patch.object(memory, "memory_limit") as memory_limit:
            sampler.sample(2000)
        memory_limit.assert_not_called()


@contextlib.contextmanager
def waiting_for_the_disk():
    usages = (SimpleNamespace(ru_majflt=faults, ru_inblock=0) for faults in range(0, 10**6, 100))
    with (
        mock.patch.object(resource, "getrusage", side_effect=usages),
        mock.patch("diskreplay.read.row_reader._SLOW_SECONDS", 0),
    ):
        yield


def test_files_whose_pages_keep_leaving_the_memory_are_let_go(written):
    with dr.open(written, cache=0) as store:
        read_all(store, "raw")
        assert mapped_files(written)
        sampler = dr.Sampler(store, columns=["raw"])
        for is_first_time in (True, False):
            with waiting_for_the_disk():
                sampler.sample(8)
                sampler.sample(8)
            assert not mapped_files(written)
            read_all(store, "raw", times=1)
            assert bool(mapped_files(written)) == is_first_time
        read_all(store, "raw", times=4)
        assert mapped_files(written)


def test_a_forked_child_reads_and_the_parent_keeps_its_maps(written):
    code = """
        from tests.read.test_mapping import read_all
        store = dr.open(sys.argv[1])
        read_all(store)
        if not os.fork():
            decoded = read_all(store, times=1)
            store.close()
            os._exit(decoded)
        print([os.wait()[1], read_all(store, times=1)])
    """
    assert json.loads(run_python(code, written)) == [0, 0]


@given(
    cache=st.sampled_from([0, 60_000, None]),
    changes=st.lists(
        st.sampled_from(["add", "add", "compact", "delete", "column", "restore"]), max_size=8
    ),
)
@mock.patch("diskreplay.read.cache.slab._LEAST_MAPPED_BYTES", 0)
@mock.patch("diskreplay.read.cache.countdowns._FEWEST_MISSES", 1)
def test_rows_are_right_while_segments_come_and_go(cache, changes):
    with tempfile.TemporaryDirectory() as folder:
        writer = dr.open(folder, "a", capacity=2000, cache=cache, grace=0, flush_every=None)
        reader, sign, tags = dr.open(folder, cache=cache, follow=0), 1, np.arange(0)
        for change in ["add", "tag", *changes]:
            if change == "add":
                tags = tags.max(initial=0) + 1 + np.arange(700)
                writer.add_episode(values(tags) | {"signed": sign * values(tags)["raw"]})
            elif change == "tag":
                writer.tag("first")
            elif change == "compact":
                dr.compact(folder)
            elif change == "delete":
                writer.delete_episodes(writer.episodes()["id"][:-1][:1])
            elif change == "column":
                writer.add_column("signed", lambda rows: -rows["signed"], replace=True)
                sign = -sign
            else:
                writer.restore("first")
                sign = 1
            writer.flush()
            for store in (writer, reader, writer, reader):
                check(batch := dr.Sampler(store, seed=0).sample(300))
                assert np.array_equal(batch["signed"], sign * batch["raw"])
        writer.close()
        reader.close()
        assert not mapped_files(folder)


def test_a_shard_whose_file_no_longer_fits_is_shared_instead(path):
    """The last chunk is nearly all padding, so it is compressed, and has a place of its own."""
    with dr.open(path, "a") as store:
        store.add_episode(values(np.arange(STEPS // 64 * 64 + 1)))
    with dr.open(path) as store:
        read_all(store, "raw")
        sampler = dr.Sampler(store, columns=["raw"])
        with waiting_for_the_disk():
            sampler.sample(8)
            sampler.sample(8)
        with mock.patch("diskreplay.read.cache.mapper._FILE_SHARE_OF_MEMORY", 0):
            assert read_all(store, "raw", times=3) == 0
        assert not mapped_files(path)


def test_handles_of_one_store_count_its_files_once(written):
    with (
        dr.open(written, cache=0) as first,
        dr.open(written, cache=0) as second,
        mock.patch.object(memory, "memory_limit", return_value=2 * SHARD_BYTES),
        mock.patch.object(mapper, "_all_slabs", weakref.WeakValueDictionary()),
    ):
        for store in (first, second):
            sampler = dr.Sampler(store, columns=["raw"])
            for _ in range(3):
                before = store.stats()["chunks_decoded"]
                sampler.get(sampler.ids())
            assert store.stats()["chunks_decoded"] == before


def test_a_process_that_is_stopped_with_the_lock_prevents_no_sharing(written):
    before = len(segments_made_by(os.getpid()))
    refuse = mock.patch.object(shared_memory, "lock_exclusively", side_effect=BlockingIOError)
    with dr.open(written) as store, refuse:
        read_all(store, "compressed")
        assert len(segments_made_by(os.getpid())) == before + 1


@mock.patch.object(mapper, "_BYTES_PER_READ", 1)
def test_a_read_that_fills_the_cache_leaves_no_shard_unshared(path):
    before = len(segments_made_by(os.getpid()))
    with dr.open(write(path, segments=3)) as store:
        assert read_all(store, "compressed", times=3) == 0
        assert len(segments_made_by(os.getpid())) == before + 3


@pytest.mark.heavy
def test_the_chunks_of_a_bucket_are_shared(url):
    with dr.open(write(url)) as first, dr.open(url) as second:
        read_all(first, "raw", "compressed")
        sampler = dr.Sampler(second, columns=["raw", "compressed"])
        ids = sampler.ids()
        sampler.get(ids[: STEPS // 10])
        before = second.stats()["bytes_read"]
        batch = sampler.get(ids)
        assert second.stats()["bytes_read"] == before
        check(batch | {"tag": np.arange(STEPS)})


@pytest.mark.heavy
# Unlike a signal, a trace function can keep a `with` from closing its file.
@pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning")
def test_rows_are_right_after_an_interrupt_at_any_line_of_mapping(written):
    before = segments_made_by(os.getpid())
    for point in itertools.count():
        with dr.open(written, cache=2_000_000) as store:
            sampler = dr.Sampler(store, seed=0)
            sampler.sample(8)
            sweep = Sweep(point, interrupt, lines=True)
            with contextlib.suppress(KeyboardInterrupt):
                sweep.run(functools.partial(sampler.sample, 200))
            read_all(store)
        if not sweep.has_fired:
            break
    assert point > 300
    assert not mapped_files(written)
    assert segments_made_by(os.getpid()) == before


def test_the_leak_finder_can_tell_what_mapping_makes_resident(written):
    gc.collect()  # Other tests' handles.
    before = mapper.resident_bytes()
    with dr.open(written) as store:
        read_all(store)
        assert mapper.resident_bytes() - before == pytest.approx(2 * SHARD_BYTES, rel=0.05)
