"""Lossy columns in samplers, in the cache, in statistics, in the commands and in exports."""

import base64
import contextlib
import itertools
import json
import os
import pickle
import threading
from unittest import mock

import h5py
import numpy as np
import pytest
from PIL import Image

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from diskreplay.offline import column_stats
from diskreplay.rllib import ReplayBuffer, SampleBatch
from diskreplay.segment.frames import h264
from tests import cli
from tests.helpers import everything, extra
from tests.segment.frames.common import (
    SHAPE,
    cameras,
    each_codec,
    episode,
    frames,
    numbers_of,
    recorded,
)
from tests.sweeping import Sweep, interrupt

VIEWS = [
    dr.Transitions(n_step=3, frame_stack=2),
    dr.Windows(5, burn_in=1),
    dr.Windows(4, pad="right", fill="edge", offsets={"obs/camera": [-1, 0]}),
]


@each_codec
@pytest.mark.parametrize("cache", [0, 20_000, "10MB"])
def test_batches_are_those_of_a_lossless_copy(location, tmp_path, codec, cache):
    recorded(location, codec, 13, 1, 22)
    import_dataset(location, tmp_path / "exact", codecs={"obs/camera": None})
    with dr.open(location, cache=cache) as store, dr.open(tmp_path / "exact") as exact:
        for view in VIEWS:
            ours, twin = (
                dr.Sampler(each, view, dr.Prioritized(), columns=["obs", "next_obs"], seed=0)
                for each in (store, exact)
            )
            for _ in range(6):
                batches = ours.sample(7), twin.sample(7)
                for sampler, batch in zip((ours, twin), batches, strict=True):
                    sampler.update_priorities(batch.pop("ids"), np.arange(1, 8))
                np.testing.assert_equal(*batches)
        assert store.stats()["cache_bytes"] <= store.stats()["cache_budget"]


@pytest.fixture
def decoded():
    """A list that collects each packet that FFmpeg is given."""
    av, seen = extra("av"), []
    packet = av.Packet
    with mock.patch.object(av, "Packet", lambda data: seen.append(data) or packet(data)):
        yield seen


def test_a_window_decodes_each_frame_once(path, decoded):
    recorded(path, dr.Video(), 40)
    with dr.open(path, cache=0) as store:
        sampler = dr.Sampler(store, dr.Windows(10, pad="right"), columns=["obs", "next_obs"])
        batch = sampler.get([11, 11, 12])
    assert numbers_of(batch["next_obs"]["camera"])[2] == list(range(13, 23))
    assert len(decoded) == len(set(decoded)) == len(range(8, 23))


def test_a_pass_in_small_blocks_decodes_each_frame_once(path, tmp_path, decoded):
    recorded(path, dr.Video(keyframe_every=32), 40)
    with mock.patch("diskreplay.offline.scanning._BLOCK_BYTES", 9000):
        export_dataset(path, tmp_path / "all.npz")
    assert len(decoded) <= 41 + 3  # Where a block has two GOPs, their decoders may swap.


@each_codec
def test_cached_frames_are_not_decoded_again_until_their_segment_goes(path, codec):
    recorded(path, codec, 10, 10)
    with dr.open(path, "a") as store:
        sampler = dr.Sampler(store)
        first, count = everything(sampler), store.stats()["chunks_decoded"]
        first["obs"]["camera"][:] = 0
        assert numbers_of(everything(sampler)["obs"]["camera"]) == first["obs"]["state"].tolist()
        assert store.stats()["chunks_decoded"] == count
        store.resize(10)
        for number in range(2, 6):  # Their segments take over the addresses of the evicted ones.
            store.add_episode(episode(100 * number, 10))
            store.flush()
            expected = list(range(100 * number + 1, 100 * number + 11))
            assert numbers_of(everything(sampler)["next_obs"]["camera"]) == expected


def test_gops_are_decoded_in_as_many_threads_as_there_are_cores(path):
    recorded(path, dr.Video(), 48)
    together, decode = threading.Barrier(6, timeout=60), h264.H264Codec.decode_gop

    def waiting(*arguments):
        together.wait()
        return decode(*arguments)

    with (
        mock.patch("os.sched_getaffinity", return_value=range(6), create=True),
        mock.patch.object(h264.H264Codec, "decode_gop", waiting),
        dr.open(path) as store,
    ):
        assert numbers_of(store.episode(0, ["obs"])["obs"]["camera"]) == list(range(48))


@each_codec
def test_copies_of_a_handle_decode_after_their_parent_has(path, codec):
    recorded(path, codec, 20)
    with dr.open(path, cache=0) as store:
        expected = store.episode(0)
        np.testing.assert_equal(pickle.loads(pickle.dumps(store)).episode(0), expected)
        if not (child := os.fork()):
            os._exit(
                not np.array_equal(store.episode(0)["obs"]["camera"], expected["obs"]["camera"])
            )
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("every", [23, pytest.param(1, marks=pytest.mark.soak)])
def test_an_interrupted_draw_leaves_no_wrong_frame_behind(path, every):
    recorded(path, dr.Video(keyframe_every=4), 12, 12)
    expected = cameras(path)
    for point in itertools.count(0, every):
        with dr.open(path, cache=16_000) as store:
            sampler, sweep = dr.Sampler(store, seed=0), Sweep(point, interrupt, lines=True)
            sampler.sample(1)
            with contextlib.suppress(KeyboardInterrupt):
                sweep.run(lambda sampler=sampler: sampler.sample(9))
            obs = everything(sampler)["obs"]
            assert list(map(bytes, obs["camera"])) == [expected[each] for each in obs["state"]]
        if not sweep.has_fired:
            break


@pytest.mark.heavy
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_of_a_data_loader_read_every_frame(path, start):
    torch = extra("torch")
    from diskreplay.integrations.torch import BatchDataset

    recorded(path, dr.Video(), 30, 30)
    with dr.open(path) as store:
        sampler = dr.Sampler(store, dr.Windows(2, fill="edge"), dr.Shuffled(), columns=["obs"])
        sampler.sample(4)
        options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": start}
        batches = list(torch.utils.data.DataLoader(BatchDataset(sampler, 8), **options))
    found = {
        int(number): frame.numpy().tobytes()
        for obs in (batch["obs"] for batch in batches)
        for number, frame in zip(obs["state"][:, 1], obs["camera"][:, 1], strict=True)
    }
    assert found == {n: frame for n, frame in cameras(path).items() if n % 100 < 30}


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((9, 10, 3), (1, 2)),
        ((3, 9, 10), (2, 3)),
        ((9, 10), (1, 2)),
        ((9, 10, 1), (1, 2)),
        ((9,), ()),
    ],
)
def test_statistics_per_channel_pool_the_pixels(store, shape, axes):
    values = np.random.default_rng(0).integers(256, size=(7, *shape), dtype=np.uint8)
    store.add_episode({"x": values})
    with mock.patch("diskreplay.offline.statistics._VALUES_AT_ONCE", 600):
        found = column_stats(store, quantiles=[0.25], per_channel=True)["x"]
    pooled = {"axis": (0, *axes), "keepdims": True}
    expected = [f(values, **pooled)[0] for f in (np.mean, np.std, np.min, np.max)]
    for ours, theirs in zip(
        found[1:], [*expected, np.quantile(values, 0.25, **pooled)], strict=True
    ):
        np.testing.assert_allclose(ours, theirs)
        assert ours.shape == theirs.shape
    assert found.normalize(values).std(**pooled) == pytest.approx(1, abs=1e-5)


def test_statistics_are_of_the_frames_as_they_are_read(path):
    recorded(path, dr.Video(), 20)
    with dr.open(path) as store:
        found = column_stats(store, ["obs/camera"], per_channel=True)["obs"]["camera"]
        expected = store.episode(0)["obs"]["camera"].mean(axis=(0, 1, 2))
    np.testing.assert_allclose(found.mean.ravel(), expected)


@pytest.mark.parametrize(
    ("dtype", "result"), [("f4", "f4"), ("f8", "f8"), ("f2", "f4"), ("u1", "f4"), ("i8", "f4")]
)
def test_normalizing_keeps_float32(store, dtype, result):
    values = np.array([[1, 7], [3, 7]], dtype)
    store.add_episode({"x": values})
    stats = column_stats(store)["x"]
    normalized = stats.normalize(values)
    assert (normalized.dtype, normalized.tolist()) == (result, [[-1, 0], [1, 0]])
    restored = stats.denormalize(normalized)
    assert (restored.dtype, restored.tolist()) == (result, values.tolist())


@each_codec
def test_the_commands_know_the_frames(path, tmp_path, codec):
    recorded(path, codec, 16, 16)
    frame_bytes, info = np.prod(SHAPE), cli.facts("info", path)["tables"]["default"]
    column = info["columns"]["obs/camera"]
    assert (column["codec"], column["raw_bytes"]) == (repr(codec), 32 * frame_bytes)
    assert info["raw_bytes"] == sum(each["raw_bytes"] for each in info["columns"].values())
    assert f"uint8 as {codec}" in cli.run("info", path)
    estimate = cli.facts("estimate", path, "--capacity", 3200, "--steps-per-second", 0)
    assert estimate["raw_bytes"] == 100 * info["raw_bytes"]
    assert 100 * column["disk_bytes"] < estimate["disk_bytes"] < 100 * info["disk_bytes"]
    shown = cli.facts("show", path, 0, "--limit", 3)["columns"]["next_obs/camera"]
    assert numbers_of(np.array(shown)) == [1, 2, 3]
    cli.run("show", path, 0, "--frames", tmp_path / "film.gif", "--column", "obs/camera")
    with Image.open(tmp_path / "film.gif") as film:
        assert film.n_frames == 16
    report = cli.facts("report", path)
    assert report["columns"]["obs/camera"]["mean"] == pytest.approx(
        frames(range(16)).mean(), rel=0.1
    )
    assert (report["warnings"], "frames" in report["listing"][0]) == ([], True)


def test_the_report_finds_duplicates_that_only_their_frames_tell(path):
    with dr.open(path, "a", codecs={"camera": dr.Video()}) as store:
        for first in (0, 100, 0):
            store.add_episode({"camera": frames(range(first, first + 5)), "actions": range(5)})
    assert cli.facts("report", path)["warnings"] == ["1 duplicate episode, such as 2."]


@pytest.mark.parametrize("name", ["x.hdf5", "x.zarr", "x.npz", "x.parquet", "x-v0"])
def test_exports_hold_the_decoded_frames_and_imports_take_a_codec(path, tmp_path, name):
    recorded(path, dr.Video(), 9, 3)
    kind = "minari" if name == "x-v0" else None
    assert (
        "'obs/camera' were decoded"
        in export_dataset(path, tmp_path / name, format=kind)["notes"][0]
    )
    if name == "x.parquet":
        table = extra("pyarrow.parquet").read_table(tmp_path / name)
        assert np.uint8(table["obs/camera"][4].as_py()).tobytes() == cameras(path)[4]
        return
    cli.run("import", tmp_path / name, tmp_path / "exact", "--codec", "obs/camera=lossless")
    assert cameras(tmp_path / "exact") == cameras(path)
    cli.run("import", tmp_path / name, tmp_path / "jpeg", "--codec", "obs/camera=jpeg")
    assert dr.open(tmp_path / "jpeg").codecs == {"obs/camera": dr.Jpeg()}
    assert cameras(tmp_path / "jpeg").keys() == cameras(path).keys()


def test_an_unknown_codec_is_told_the_known_ones(path, tmp_path):
    said = cli.run("import", path, tmp_path / "new", "--codec", "obs=mp4", status=2)
    assert "video, jpeg or lossless" in said


VALUES = [b"", b"\0\xff\0", "é".encode(), bytes(range(256)) * 50]


def test_bytes_are_stored_as_they_are(path, tmp_path):
    with dr.open(path, "a", flush_every=None) as store:
        store.add_episode({"obs": [*VALUES, b"end"], "truncateds": [False] * 4})
        store.add_step({"obs": bytearray(b"a\0"), "next_obs": np.bytes_(b"b"), "truncateds": False})
        store.add_step({"obs": b"b", "next_obs": memoryview(b"c"), "truncateds": False})
        with pytest.raises(dr.SchemaError, match="holds bytes, got 'text'"):
            store.add_step({"obs": "text", "truncateds": False})
        for _ in ("buffered", "flushed"):
            batch = everything(dr.Sampler(store, dr.Windows(2), columns=["obs", "next_obs"]))
            assert batch["obs"].dtype == object
            assert batch["obs"][:, 1].tolist() == [*VALUES, b"a\0", b"b"]
            assert batch["next_obs"][:, 0].tolist() == [b"", *VALUES[1:], b"", b"b"]
            store.flush()
        assert store.stats()["columns"]["obs"]["dtype"] == "bytes"
    assert dr.verify(path, deep=True)["ok"]
    assert "12,800 bytes" in cli.run("show", path, 0)
    texts = [base64.b64encode(value).decode() for value in VALUES]
    assert json.loads(cli.run("show", path, 0, "--json"))["columns"]["obs"] == texts
    cli.run("report", path, "-o", tmp_path / "report.html")


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("add", ["add", "add_step", "add_vector_step"])
def test_an_empty_next_observation_is_a_known_one(path, add, flushes):
    with dr.open(path, "a", flush_every=None) as store:
        for now, following in (b"a", b""), (b"", b""), (b"b", b"c"):
            row = {"obs": now, "next_obs": following, "truncateds": False}
            getattr(store, add)(row if add == "add_step" else {k: [v] for k, v in row.items()})
            if flushes:
                store.flush()
        assert store.episodes()["length"].tolist() == [2, 1]
        assert everything(dr.Sampler(store))["next_obs"].tolist() == [b"", b"", b"c"]


def test_episodes_that_differ_only_in_bytes_are_no_duplicates(path, tmp_path):
    with dr.open(path, "a") as store:
        for sound in (b"a", b"b", b"a"):
            store.add_episode({"actions": [0, 1], "sound": [b"", sound]})
    assert "1 duplicate episode, such as 2." in str(cli.facts("report", path, "-o", tmp_path / "a"))


def test_a_batch_of_rllib_cannot_hold_bytes(path):
    with ReplayBuffer(9, path=path) as buffer, pytest.raises(dr.SchemaError, match="holds bytes"):
        buffer.add(SampleBatch({"obs": [0], "sound": np.array([b"a"])}))


def test_exports_hold_bytes_in_base64(path, tmp_path):
    with dr.open(path, "a") as store:
        store.add_episode({"obs": range(4), "actions": range(4), "sound": VALUES})
    assert "base64" in export_dataset(path, tmp_path / "x.hdf5")["notes"][0]
    with h5py.File(tmp_path / "x.hdf5") as file:
        assert list(map(base64.b64decode, file["sound"])) == VALUES
