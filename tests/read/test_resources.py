"""What is read from disk, and what is held in memory."""

import json
import os
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import reading_by_os_pread, run_python, segment_files

FRAME_BYTES = 64 * 64
CHUNK_BYTES = 16 * FRAME_BYTES


@pytest.fixture
def noise(path, request):
    """Frames that do not compress, unless the test gives a number of levels below 256."""
    levels = getattr(request, "param", 256)
    random = np.random.default_rng(0)
    with dr.open(path, "a") as store:
        for _ in range(4):
            obs = random.integers(levels, size=(1000, 64, 64), dtype=np.uint8)
            store.add_episode({"obs": obs, "actions": np.arange(1000)})
            store.flush()
    return path


def bytes_read(work):
    real, pieces = os.pread, []
    with (
        reading_by_os_pread(),
        mock.patch("os.pread", lambda *place: pieces.append(real(*place)) or pieces[-1]),
    ):
        work()
    return sum(map(len, pieces))


def test_opening_reads_no_step_data(noise):
    def open_and_list():
        with dr.open(noise) as store:
            assert len(dr.Sampler(store, dr.Windows(8), dr.Prioritized())) == 4000

    assert 0 < bytes_read(open_and_list) < 4 * 8000 < CHUNK_BYTES


def test_windows_read_only_their_own_chunks_and_only_once(noise):
    with dr.open(noise) as store:
        sampler = dr.Sampler(store, dr.Windows(8, pad="right"), columns=["obs"])
        ids = sampler.ids()[[0, 8, 1012, 3500]]  # In chunks 0, 0, 0 and 1, 31.
        assert 4 * CHUNK_BYTES < bytes_read(lambda: sampler.get(ids)) < 4.1 * CHUNK_BYTES
        assert bytes_read(lambda: sampler.get(ids)) == 0
        actions = dr.Sampler(store, dr.Windows(8), columns=["actions"])
        assert bytes_read(lambda: actions.sample(64)) < CHUNK_BYTES / 4


@pytest.mark.parametrize("noise", [16], indirect=True)
def test_the_cache_keeps_to_its_budget_and_prefers_narrow_columns(noise):
    with dr.open(noise, cache="1MB") as store:
        for _ in dr.Sampler(store).epoch(256):
            assert store.stats()["cache_bytes"] <= 10**6
        assert store.stats()["cache_bytes"] > 0.9 * 10**6
        assert bytes_read(lambda: dr.Sampler(store, columns=["actions"]).sample(999)) == 0


@pytest.mark.heavy
def test_any_flipped_bit_is_noticed_or_harmless(store, path):
    columns = {"obs": np.arange(41, dtype=np.float32), "text": list("abcd" * 10)}
    store.add_episode(columns, {"a": 1})
    store.close()

    def read():
        with dr.open(path) as reader:
            return repr((reader.episodes(), reader.episode(0)))

    expected, noticed = read(), 0
    for file in (*segment_files(path), max((path / "index").iterdir())):
        sound = file.read_bytes()
        for place in range(0, len(sound), 7):
            file.write_bytes(sound[:place] + bytes([sound[place] ^ 4]) + sound[place + 1 :])
            try:
                assert read() == expected
            except dr.CorruptionError as error:
                noticed += str(error).count(file.name)
        file.write_bytes(sound[: len(sound) // 2])
        with pytest.raises(dr.CorruptionError, match=file.name):
            read()
        file.write_bytes(sound)
    assert noticed > 500


@pytest.mark.soak
def test_two_gigabytes_pass_through_in_bounded_memory(path):
    code = """
        import json, psutil, resource
        random, resident = np.random.default_rng(0), []
        with dr.open(sys.argv[1], "a", cache="64MB") as store:
            sampler = dr.Sampler(store, dr.Transitions(frame_stack=4), seed=0)
            for _ in range(8):
                for _ in range(72):
                    obs = np.frombuffer(random.bytes(501 * 84 * 84), np.uint8).reshape(-1, 84, 84)
                    store.add_episode({"obs": obs, "actions": np.arange(500)})
                    sampler.sample(32)
                resident.append(psutil.Process().memory_info().rss)
            store.flush()
            raw = store.stats()["raw_bytes"]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if sys.platform == "linux":  # There, ru_maxrss starts at the size of the parent.
            peak = 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        print(json.dumps([raw, peak, resident]))
    """
    raw, peak, resident = json.loads(run_python(code, path))
    print(f"peak resident memory: {peak / 1e6:.0f} MB")
    for file in segment_files(path):
        file.unlink()
    assert raw > 2e9
    assert peak < 400e6
    assert resident[-1] - resident[0] < 100e6


def test_a_closed_sampler_lets_go_of_its_tree_though_an_iterator_lives(store):
    store.add_episode({"obs": np.zeros(200_001, np.uint8), "rewards": np.zeros(200_000)})
    tracemalloc.start()
    try:
        sampler = dr.Sampler(store, selector=dr.Prioritized())
        batches = sampler.batches(4)
        next(batches)
        before = tracemalloc.get_traced_memory()[0]
        sampler.close()
        assert before - tracemalloc.get_traced_memory()[0] > 16 * 200_000
    finally:
        tracemalloc.stop()
