"""A store is untrusted input. These files have correct checksums, but false content."""

import os
import shutil
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numcodecs import Zstd

import diskreplay as dr
from diskreplay.segment import shard
from diskreplay.storage import index_file
from faults.episodes import check_store, episode
from tests.helpers import newest_index, segment_files


def made(path):
    with dr.open(path, "a") as store:
        for number in range(1, 4):
            store.add_episode(episode(number))
            store.flush()
    return newest_index(path)


def forge(path, content):
    max((path / "index").iterdir()).write_bytes(index_file.seal(content))


def read(path):
    with dr.open(path) as store:
        store.episodes()
        if len(store):
            dr.Sampler(store, dr.Windows(2), dr.Prioritized()).sample(4)
        return check_store(store, [])


def assert_refused(path):
    tracemalloc.start()
    try:
        with pytest.raises(dr.CorruptionError):
            read(path)
        assert not dr.verify(path)["ok"]
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def put(content, keys, value):
    for key in keys[:-1]:
        content = content[key]
    content[keys[-1]] = value


TABLE = ("tables", "default")
SEGMENT = (*TABLE, "segments", 0)


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        ((*SEGMENT, "files", 0, "name"), "../outside.zarr.zip"),
        ((*SEGMENT, "files", 0, "name"), "/dev/zero"),
        (SEGMENT, {"page": "../../outside.json"}),
        ((*SEGMENT, "files", 0), {"size": 2**50, "crc32": 0, "header": [0, 1, 2**49, 0]}),
        ((*SEGMENT, "steps"), 10**15),
        ((*SEGMENT, "slices"), 10**12),
        ((*SEGMENT, "cost"), 10**12),
        ((*TABLE, "live"), 10**12),
        ((*TABLE, "live"), -1),
        ((*TABLE, "deleted"), [[5, 1]]),
        ((*TABLE, "items"), True),
        ((*TABLE, "schema", "wide", "shape"), [10**6, 10**6]),
        ((*TABLE, "schema", "wide", "shape"), [10**7]),
        ((*TABLE, "schema", "wide", "dtype"), "float32"),
        ((*TABLE, "schema", "wide", "dtype"), "object"),
        ((*TABLE, "schema", "wide", "chunk_rows"), 2**40),
        (("horizon",), 10**9),
    ],
)
def test_an_index_that_lies(path, keys, value):
    content = made(path)
    put(content, keys, value)
    forge(path, content)
    assert_refused(path)


def places(node, keys=()):
    children = (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    )
    return [
        found for key, child in children for found in [(*keys, key), *places(child, (*keys, key))]
    ]


@settings(max_examples=300)
@given(
    st.integers(0, 10**6),
    st.sampled_from([None, -1, 0, 1, 2**59, 2**70, 1.5, "", "x", [], [[]], {}, True]),
)
def test_any_value_anywhere_in_an_index_gives_our_error_or_stored_data(
    tmp_path_factory, pick, value
):
    path = tmp_path_factory.getbasetemp() / "forged"
    sound = newest_index(path) if path.exists() else made(path)
    content = newest_index(path)
    put(content, places(content)[pick % len(places(content))], value)
    forge(path, content)
    try:
        dr.verify(path)
        with dr.open(path) as store:
            steps = dr.Sampler(store).sample(20)["obs"]
        assert set(steps) <= {obs for number in (1, 2, 3) for obs in episode(number)["obs"]}
    except dr.DiskReplayError:
        pass
    finally:
        forge(path, sound)


BOMB = Zstd().encode(np.zeros(400_000_000, np.uint8))


@pytest.mark.parametrize("column", ["wide", "text"])
@pytest.mark.parametrize("frame", [BOMB, Zstd().encode(b"\xff" * 9)], ids=["inflates", "is short"])
def test_a_chunk_of_the_wrong_size(path, column, frame):
    real = shard.write_shard

    def write_shard(codec, blocks, write):
        layout = codec.layout
        if not (layout.is_variable if column == "text" else layout.shape == (40,)):
            return real(codec, blocks, write)
        compressor = mock.Mock(compress=lambda _: frame)
        with mock.patch("diskreplay.segment.codecs.ZstdCompressor", return_value=compressor):
            return real(codec, blocks, write)

    with mock.patch.object(shard, "write_shard", write_shard):
        made(path)
    assert_refused(path)


def test_a_segment_listed_twice(path):
    content = made(path)
    listed = content["tables"]["default"]["segments"]
    listed.append(listed[0])
    forge(path, content)
    assert_refused(path)


@pytest.mark.parametrize("folder", ["index", "segments"])
@pytest.mark.parametrize("plant", [os.mkfifo, os.mkdir, lambda file: os.symlink("/dev/zero", file)])
def test_something_that_is_no_file(path, folder, plant):
    made(path)
    file = max((path / folder).iterdir())
    file.unlink()
    plant(file)
    assert_refused(path)


def test_a_huge_index_is_not_read_whole(path):
    made(path)
    os.truncate(max((path / "index").iterdir()), 10**11)
    assert_refused(path)


def test_a_later_format_or_feature_is_refused_by_name(path):
    content = made(path)
    for change, mode in [
        ({"format": 2}, "r"),
        ({"read_features": ["video"]}, "r"),
        ({"write_features": ["video"]}, "a"),
    ]:
        forge(path, content | change)
        with pytest.raises(dr.DiskReplayError, match=r"(format 2|'video').*Upgrade"):
            dr.open(path, mode)
    with pytest.raises(dr.DiskReplayError, match="'video'"):
        dr.gc(path, grace=0)
    assert (read(path), len(segment_files(path))) == ({1, 2, 3}, 3)


@pytest.mark.parametrize("kind", ["read_features", "write_features"])
def test_a_known_feature_stays_through_commits_and_a_lost_index(path, kind):
    forge(path, made(path) | {kind: ["video"]})
    with mock.patch("diskreplay.storage.features.KNOWN", {"video"}):
        with dr.open(path, "a") as store:
            store.add_episode(episode(4))
        dr.compact(path)
        dr.gc(path, grace=0)
    with pytest.raises(dr.DiskReplayError, match="'video'"):
        dr.open(path, "a")
    shutil.rmtree(path / "index")
    with pytest.raises(dr.DiskReplayError, match="'video'"):
        dr.repair(path, apply=True)
    with mock.patch("diskreplay.storage.features.KNOWN", {"video"}):
        dr.repair(path, apply=True)
    with pytest.raises(dr.DiskReplayError, match="'video'"):
        dr.open(path, "a")
