"""What needs no server: URLs, options, and the cache beside plain slices."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.storage.posix_reading import PosixRangeReader
from diskreplay.storage.remote.cached_reading import CachedRangeReader
from diskreplay.storage.remote.disk_cache import DiskCache
from tests.helpers import read_pieces, run_python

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
            own, (names, offsets, sizes) = readers[number], zip(*wanted, strict=True)
            if action == "read":
                expected = [CONTENTS[name][start : start + size] for name, start, size in wanted]
                assert read_pieces(own, names, offsets, sizes) == expected
            elif action == "close":
                own.close()
            else:
                own.forget(names) if action == "forget" else own.distrust(names[0])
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
    own = reader(remote, folder := tmp_path / "cache", 900_000)
    names = list(CONTENTS)[1:]
    for start in range(0, 700_000, 30_000):
        expected = [CONTENTS[name][start : start + 30_000] for name in names]
        assert read_pieces(own, names, [start] * 6, [30_000] * 6) == expected
        assert (
            sum(os.fstat(each).st_blocks * 512 for each in own._open_files.by_name.values())
            <= 900_000
        )
        if start == 0:
            shutil.rmtree(folder)
    assert (used(folder) > 0, caplog.text) == (True, "")


@pytest.mark.parametrize(
    ("path", "options", "words"),
    [
        ("s3://", None, "s3://bucket/prefix"),
        ("s3://key:hush/hush@bucket/x", None, "s3://bucket/prefix"),
        ("s3://bucket/a/../b", None, "s3://bucket/prefix"),
        ("s3://bucket/a?secret=hush", None, "s3://bucket/prefix"),
        (Path("s3://bucket/a"), None, "URL as a str"),
        ("gs://hush@bucket/a", None, "begins 'gs://'"),
        ("s3://bucket", {"secret": "hush"}, "no 'secret'.*aws_secret_access_key"),
        ("s3://bucket", {"aws_secret_access_key": "hush"}, "both"),
        ("s3://bucket", {"aws_session_token": b"hush"}, "must be str"),
        ("s3://bucket", {"endpoint_url": "http://a:hush@127.0.0.1:1"}, "without a user"),
        ("s3://bucket", {"cache_size": "much"}, "2GB"),
        ("s3://bucket", "hush", "must be a dict"),
    ],
)
def test_bad_urls_and_options_are_refused_without_being_repeated(path, options, words):
    with pytest.raises(ValueError, match=words) as caught:
        dr.open(path, "a", storage_options=options)
    assert "hush" not in str(caught.value)


def test_missing_extras_are_named():
    code = """
        sys.modules.update(botocore=None, ray=None)
        from diskreplay.rllib import *
        for line in (
            "dr.open('s3://bucket')",
            "from diskreplay.rllib import ReplayActor",
            "import diskreplay.integrations.ray",
        ):
            try:
                exec(line)
            except ImportError as error:
                print(str(error).split()[-1])
    """
    assert run_python(code).split() == ['"diskreplay[s3]".', *['"diskreplay[ray]".'] * 2]
