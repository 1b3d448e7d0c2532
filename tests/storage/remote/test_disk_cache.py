"""The disk cache, with a local folder standing in for the server."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from diskreplay.storage.posix_reading import PosixRangeReader
from diskreplay.storage.remote.cached_reading import CachedRangeReader
from diskreplay.storage.remote.disk_cache import DiskCache
from tests.helpers import read_pieces

CONTENTS = {str(n): np.random.default_rng(n).bytes(n * 130_001) for n in range(7)}


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    for name, data in CONTENTS.items():
        (folder / name).write_bytes(data)
    return folder


def reader(remote, folder, budget):
    return CachedRangeReader(
        PosixRangeReader(str(remote)), DiskCache(str(folder), budget), "s3://b"
    )


def used(folder):
    return sum(file.stat().st_blocks * 512 for file in Path(folder).glob("*.blocks"))


ranges = st.tuples(st.sampled_from(list(CONTENTS)), st.integers(0, 800_000), st.integers(0, 99_000))
actions = st.sampled_from(["read"] * 5 + ["forget", "distrust", "close"])


@given(
    st.sampled_from([1, 200_000, 900_000, 10**8]),
    st.lists(st.tuples(st.integers(0, 2), actions, st.lists(ranges, min_size=1, max_size=12))),
)
def test_readers_that_share_a_cache_read_what_is_there_within_its_size(remote, budget, steps):
    with tempfile.TemporaryDirectory() as folder:
        readers = [reader(remote, folder, budget) for _ in range(3)]
        readers[0]._open_files.limit = 4
        for number, action, wanted in steps:
            cached, (names, offsets, sizes) = readers[number], zip(*wanted, strict=True)
            if action == "read":
                expected = [CONTENTS[name][start : start + size] for name, start, size in wanted]
                assert read_pieces(cached, names, offsets, sizes) == expected
            elif action == "close":
                cached.close()
            else:
                cached.forget(names) if action == "forget" else cached.distrust(names[0])
            assert used(folder) <= budget
            assert len(readers[0]._open_files.by_name) <= 4


def test_a_full_cache_keeps_what_is_in_use_and_evicts_what_is_not(remote, tmp_path):
    (tmp_path / "mine.txt").write_bytes(bytes(10**6))
    first = reader(remote, tmp_path, 1_000_000)
    for _ in range(3):
        read_pieces(first, ["5"], [0], [650_005])
    before = set(tmp_path.glob("*.blocks"))
    for _ in range(3):
        read_pieces(reader(remote, tmp_path, 1_000_000), ["6"], [0], [780_006])
    assert read_pieces(reader(tmp_path / "offline", tmp_path, 1), ["5"], [0], [650_005]) == [
        CONTENTS["5"]
    ]
    first.close()
    for _ in range(3):
        read_pieces(reader(remote, tmp_path, 1_000_000), ["6"], [0], [780_006])
    assert before.isdisjoint(tmp_path.glob("*.blocks"))
    assert read_pieces(reader(tmp_path / "offline", tmp_path, 1), ["6"], [0], [780_006]) == [
        CONTENTS["6"]
    ]
    assert (tmp_path / "mine.txt").exists()


def test_a_cache_works_on_a_file_system_that_reports_no_size(remote, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result((4096, 4096, *[0] * 8)))
    for _ in range(3):
        read_pieces(reader(remote, tmp_path, 1_000_000), ["5"], [0], [650_005])
    assert read_pieces(reader(tmp_path / "offline", tmp_path, 1), ["5"], [0], [650_005]) == [
        CONTENTS["5"]
    ]


def test_a_cache_that_is_deleted_while_in_use_begins_anew_within_its_size(remote, tmp_path, caplog):
    cached = reader(remote, folder := tmp_path / "cache", 900_000)
    names = list(CONTENTS)[1:]
    for start in range(0, 700_000, 30_000):
        expected = [CONTENTS[name][start : start + 30_000] for name in names]
        assert read_pieces(cached, names, [start] * 6, [30_000] * 6) == expected
        assert (
            sum(os.fstat(copy).st_blocks * 512 for copy in cached._open_files.by_name.values())
            <= 900_000
        )
        if start == 0:
            shutil.rmtree(folder)
    assert (used(folder) > 0, caplog.text) == (True, "")
