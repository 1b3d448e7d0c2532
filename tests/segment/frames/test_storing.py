"""Lossy columns: what is taken, what comes back, and that a flushed frame never changes."""

import pickle
import signal
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import diskreplay as dr
from bench import footage
from diskreplay.formats import export_dataset, import_dataset
from tests.format1 import stock_reader
from tests.helpers import ROOT, newest_index, run_python, start_python, stock_zarr_arrays
from tests.segment.frames import common
from tests.segment.frames.common import (
    cameras,
    each_codec,
    episode,
    frames,
    numbers_of,
    recorded,
    step,
)


@each_codec
@pytest.mark.parametrize("shape", [(48, 64, 3), (33, 47, 3), (33, 47), (48, 61, 1), (1, 1, 3)])
def test_frames_come_back_alike_and_as_stock_libraries_read_them(path, codec, shape):
    given = footage.generated(11, *shape[:2])[..., : (shape[2:] or (1,))[0]].reshape(11, *shape)
    with dr.open(path, "a", codecs={"obs": codec}) as store:
        store.add_episode({"obs": given, "actions": range(10)})
    with dr.open(path) as store:
        columns = store.episode(0)
        assert (store.schema["obs"], store.codecs) == ((np.uint8, shape), {"obs": codec})
    found = np.concatenate([columns["obs"], columns["next_obs"][-1:]])
    assert (found.dtype, found.shape) == (given.dtype, given.shape)
    assert np.abs(found - given.astype(int)).mean() < 4
    (stock,) = stock_reader.episodes_of(path, newest_index(path)["tables"]["default"]).values()
    for name in ("obs", "next_obs"):
        assert [each[name] for each in stock["steps"]] == columns[name].tolist()
    assert dr.verify(path, deep=True)["ok"]


def test_video_keeps_its_brightness_over_generations(tmp_path):
    colours = np.random.default_rng(0).integers(20, 235, (64, 1, 1, 3), np.uint8)
    given = found = np.broadcast_to(colours, (64, 16, 16, 3))
    for generation in range(4):
        with dr.open(tmp_path / str(generation), "a", codecs={"obs": dr.Video()}) as store:
            store.add_episode({"obs": found})
            store.flush()
            found = store.episode(0)["obs"]
        assert np.abs((found - given.astype(int)).mean(axis=(0, 1, 2))).max() < 0.25


def test_video_keeps_its_brightness_through_a_lerobot_export(path, tmp_path):
    given = np.full((4, 16, 16, 3), (90, 120, 200), np.uint8)
    with dr.open(path, "a", codecs={"obs": dr.Video()}) as store:
        store.add_episode({"obs": {"images": {"top": given}}, "actions": np.zeros((4, 2))})
    export_dataset(path, tmp_path / "out", format="lerobot")
    import_dataset(tmp_path / "out", tmp_path / "back", codecs={"obs/images": None})
    with dr.open(path) as store, dr.open(tmp_path / "back") as back:
        np.testing.assert_equal(back.episode(0)["obs"], store.episode(0)["obs"])


@pytest.mark.parametrize("codec", [dr.Jpeg(94), dr.Jpeg(100), dr.Video(0), dr.Video(51)], ids=repr)
def test_saturated_noise_can_be_flushed(tmp_path, codec, capfd):
    for shape in [(480, 640, 3), (480, 640), (128, 200, 3), (1, 8192, 3)]:
        noise = 255 * np.random.default_rng(0).integers(2, size=(1, *shape), dtype=np.uint8)
        with dr.open(tmp_path / str(shape), "a", codecs={"obs": codec}) as store:
            store.add_episode({"obs": noise})
            store.flush()
            assert store.episode(0)["obs"].shape == noise.shape
    assert not capfd.readouterr().err


def test_the_options_trade_size_for_faithfulness(tmp_path):
    given, found = footage.generated(32, 64, 64), {}
    codecs = [
        dr.Video(0),
        dr.Video(),
        dr.Video(35),
        dr.Video(keyframe_every=1),
        dr.Jpeg(),
        dr.Jpeg(30),
    ]
    with dr.open(tmp_path, "a") as root:
        for codec in [*codecs, None]:
            store = root.table(repr(codec), codecs={"x": codec})
            store.add_episode({"x": given})
            store.flush()
            error = np.abs(store.episode(0)["x"] - given.astype(int)).mean()
            found[codec] = store.stats()["columns"]["x"]["disk_bytes"], error
    for better, worse in [codecs[:2], codecs[1:3], codecs[4:], (None, codecs[0])]:
        assert found[better][0] > found[worse][0]
        assert found[better][1] < found[worse][1]
    assert found[dr.Video(keyframe_every=1)][0] > 2 * found[dr.Video()][0]
    assert found[None] == (pytest.approx(given.nbytes, rel=0.2), 0)


@each_codec
def test_a_writer_sees_its_frames_exactly_until_they_are_flushed(path, codec):
    with dr.open(path, "a", codecs={"obs/camera": codec}, flush_every=None) as store:
        sampler = dr.Sampler(store)
        for number in range(6):
            store.add_step(step(number))
        assert np.array_equal(sampler.get(sampler.ids())["obs"]["camera"], frames(range(6)))
        store.flush()
        flushed = sampler.get(sampler.ids())["obs"]["camera"]
        assert [frame.tobytes() for frame in flushed] == list(cameras(path).values())[:6]
        assert not np.array_equal(flushed, frames(range(6)))
        store.add_step(step(6))
        batch = sampler.get(sampler.ids())
        assert np.array_equal(batch["next_obs"]["camera"][5:6], frames([6]))
        assert np.array_equal(batch["next_obs"]["camera"][:-1], batch["obs"]["camera"][1:])


ACTIONS = st.one_of(
    st.tuples(st.just("steps"), st.integers(0, 1), st.integers(1, 9), st.booleans()),
    st.tuples(st.just("episode"), st.integers(1, 9), st.booleans()),
    st.tuples(st.just("resize"), st.integers(9, 30)),
    st.tuples(st.sampled_from(["flush", "flush", "compact", "delete", "import", "lose index"])),
)


@given(
    st.sampled_from([*common.CODECS, dr.Video(keyframe_every=3)]), st.lists(ACTIONS, max_size=14)
)
def test_a_flushed_frame_never_changes(codec, actions):
    """Each frame must stay what it was when it was first read after a flush."""
    first_seen, upcoming = {}, {0: 0, 1: 1000, "whole": 2000}

    def check(location):
        found = cameras(location)
        assert found == {number: first_seen.setdefault(number, found[number]) for number in found}
        return found

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "store")
        store = dr.open(path, "a", codecs={"obs/camera": codec}, flush_every=None)
        store.add_step(step(3000, ends=True))
        sampler = dr.Sampler(store, dr.Windows(3), columns=["obs", "next_obs"])
        for number, (action, *arguments) in enumerate([*actions, ("compact",), ("import",)]):
            if action == "steps":
                stream, count, ends = arguments
                for t in range(count):
                    store.add_step(step(upcoming[stream] + t, ends=ends and t == count - 1), stream)
                upcoming[stream] += count + ends
                continue
            if action == "episode":
                length, has_discontinuities = arguments
                now = upcoming["whole"] + np.arange(length) * (1 + has_discontinuities)
                columns = {"obs": common.obs(now), "next_obs": common.obs(now + 1)}
                store.add_episode(columns | {"actions": now, "terminateds": now < 0})
                upcoming["whole"] += 20
                continue
            store.flush()
            live = check(path)
            if action == "resize":
                store.resize(*arguments)
            elif action == "delete" and len(ids := store.episodes()["id"]) > 1:
                store.delete_episodes(ids[:1])
            elif action == "compact":
                dr.compact(path)
            elif action == "import":
                import_dataset(path, Path(folder, str(number)))
                assert check(Path(folder, str(number))) == live
            elif action == "lose index":
                store.close()
                for file in (path / "index").iterdir():
                    file.unlink()
                dr.repair(path, apply=True)
                store = dr.open(path, "a", flush_every=None)
                sampler = dr.Sampler(store, dr.Windows(3), columns=["obs", "next_obs"])
                upcoming |= {stream: upcoming[stream] + 1 for stream in (0, 1)}
            store.refresh()
            check(path)
            batch = sampler.sample(8)
            for name in ("obs", "next_obs"):
                seen, numbers = (batch[name][key][batch["mask"]] for key in ("camera", "state"))
                assert list(map(bytes, seen)) == [first_seen[each] for each in numbers]
                assert not batch[name]["camera"][~batch["mask"]].any()
        store.close()
        assert dr.verify(path)["ok"]


def packets(path):
    return [row for arrays in stock_zarr_arrays(path) for row in arrays["steps/obs/camera"]]


def test_merging_within_a_gop_joins_the_packets_that_the_first_frame_needs(path, tmp_path):
    recorded(path, dr.Video(), 20, 5)
    before, rows = cameras(path), packets(path)
    with dr.open(path, "a") as store:
        store.resize(14)
    with mock.patch("av.CodecContext", side_effect=AssertionError("nothing is encoded or decoded")):
        dr.compact(path)
        import_dataset(path, tmp_path / "copy")
    for location in (path, tmp_path / "copy"):
        assert packets(location) == [b"".join(rows[8:12]), *rows[12:]]
        assert cameras(location) == {n: frame for n, frame in before.items() if n >= 11}
    stock = stock_reader.episodes_of(path, newest_index(path)["tables"]["default"])
    assert np.uint8(stock[0]["steps"][0]["obs"]["camera"]).tobytes() == before[11]


def test_a_store_is_copied_exactly_in_blocks_that_cut_its_gops(path, tmp_path):
    recorded(path, dr.Video(), 30)
    with (
        mock.patch("diskreplay.offline.scanning._BLOCK_BYTES", 1000),
        mock.patch("diskreplay.write.writer.FULL_COMMIT_BYTES", 1500),
    ):
        import_dataset(path, tmp_path / "copy")
    assert len(list(stock_zarr_arrays(tmp_path / "copy"))) > 2
    assert cameras(tmp_path / "copy") == cameras(path)


def test_an_import_of_a_store_changes_a_codec_only_on_request(path, tmp_path):
    recorded(path, dr.Video(), 9)
    found = import_dataset(path, tmp_path / "exact", codecs={"obs/camera": None})
    assert cameras(tmp_path / "exact") == cameras(path)
    assert (dr.open(tmp_path / "exact").codecs, "decoded" in found["notes"][0]) == ({}, True)
    recorded(tmp_path / "jpeg", dr.Jpeg(), 1)
    assert "decoded" in import_dataset(path, tmp_path / "jpeg")["notes"][0]
    with dr.open(tmp_path / "jpeg") as store:
        assert numbers_of(store.episode(store.episodes()["id"][1])["obs"]["camera"]) == [*range(9)]
    with pytest.raises(dr.SchemaError, match="no column 'obs/camra'"):
        import_dataset(path, tmp_path / "typo", codecs={"obs/camra": dr.Jpeg()})
    assert not (tmp_path / "typo").exists()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.zeros((2, 16, 16, 3), np.float32), "float32 of shape"),
        (np.zeros((2, 16, 16), np.uint16), "uint16 of shape"),
        (np.zeros((2, 3, 16, 16), np.uint8), "Move the channels last"),
        (np.zeros((2, 16, 16, 4), np.uint8), r"\(16, 16, 4\)"),
        (np.zeros((2, 2, 16, 16, 3), np.uint8), r"\(2, 16, 16, 3\)"),
        (np.zeros((2, 16), np.uint8), r"\(16,\)"),
        (np.zeros((2, 1, 8193), np.uint8), "sides of up to 8,192"),
        (["a", "b"], "is text"),
        ([b"a", b"b"], "is bytes"),
    ],
)
@each_codec
def test_anything_but_frames_is_refused_at_the_first_add(path, codec, value, message):
    with dr.open(path, "a", codecs={"x": codec}) as store:
        with pytest.raises(dr.SchemaError, match=message):
            store.add_episode({"x": value})
        assert (store.tables, newest_index(path)["read_features"]) == ([], [])
        store.add_episode({"x": frames([1])})


@pytest.mark.parametrize(
    "make",
    [
        lambda: dr.Video(crf=52),
        lambda: dr.Video(crf="21"),
        lambda: dr.Video(keyframe_every=0),
        lambda: dr.Video(keyframe_every=257),
        lambda: dr.Jpeg(quality=0),
        lambda: dr.Jpeg(quality=0.9),
    ],
)
def test_options_are_checked(make):
    with pytest.raises(dr.DiskReplayError, match="must be"):
        make()


@pytest.mark.parametrize("codecs", [dr.Video(), {"obs": dr.Video}, {"obs": "video"}, {0: None}])
def test_the_form_of_codecs_is_checked_before_a_store_is_made(path, codecs):
    with pytest.raises(TypeError, match=r"codecs.* must be"):
        dr.open(path, "a", codecs=codecs)
    assert not path.exists()


def test_codecs_go_by_paths_and_stay_with_the_table(path):
    images = {"top": frames([1]), "wrist": frames([2]), "mask": frames([3])}
    codecs = {"obs/wrist": dr.Jpeg(), "obs": dr.Video(), "obs/mask": None}
    for wrong, message in (
        ({"obs/tpo": dr.Video()}, "'obs/top'"),
        ({"next_obs": None}, "m 'obs', 'obs/"),
    ):
        with (
            dr.open(path, "a", codecs=wrong) as store,
            pytest.raises(dr.SchemaError, match=message),
        ):
            store.add_episode({"obs": images})
    with dr.open(path, "a", codecs={"obs/top": None}) as late:
        for options in ({"codecs": codecs}, {"codecs": codecs}, {}):
            with dr.open(path, "a", **options) as store:
                store.add_episode({"obs": images})
                assert store.codecs == {"obs/top": dr.Video(), "obs/wrist": dr.Jpeg()}
        with pytest.raises(dr.SchemaError, match=r"stores 'obs'\['top'\] as Video"):
            late.add_episode({"obs": images})
    for mode in "ra":
        with pytest.raises(dr.SchemaError, match="without loss, but `codecs` has Jpeg"):
            dr.open(path, mode, codecs={"obs/mask": dr.Jpeg()})
    assert pickle.loads(pickle.dumps(codecs)) == codecs


def test_without_the_extra_nothing_is_taken_or_called_damaged(path):
    recorded(path, dr.Video(), 3)
    code = """
        sys.modules["av"] = None
        store = dr.open(sys.argv[1], "a")
        new = dr.open(sys.argv[1] + "2", "a", codecs={"x": dr.Video()})
        frames = np.zeros((2, 18, 24, 3), np.uint8)
        for call in (
            lambda: store.add_episode({"obs": {"camera": frames, "state": [0, 1]}, "actions": [0]}),
            lambda: new.add_episode({"x": frames}),
            lambda: store.episode(0),
            lambda: dr.repair(sys.argv[1], apply=True),
        ):
            try:
                call()
            except ImportError as error:
                print("diskreplay[video]" in str(error))
        print(store.episode(0, ["obs/state"])["obs"]["state"], len(store), new.tables)
    """
    assert run_python(code, path).splitlines() == [*["True"] * 4, "[0 1 2] 3 []"]


@pytest.mark.parametrize(
    ("value", "codec", "feature"),
    [(frames([1]), dr.Video(), "h264"), (frames([1]), dr.Jpeg(), "jpeg"), ([b"a"], None, "bytes")],
)
def test_the_feature_is_named_however_the_table_came(path, tmp_path, value, codec, feature):
    with dr.open(path, "a", codecs={"x": codec}) as store:
        store.add_episode({"x": value})
    import_dataset(path, tmp_path / "copy")
    assert newest_index(tmp_path / "copy")["read_features"] == [feature]
    for file in (path / "index").iterdir():
        file.unlink()
    dr.repair(path, apply=True)
    assert newest_index(path)["read_features"] == [feature]


def test_a_column_that_hardly_shrinks_gets_advice_once(tmp_path, caplog):
    photos = footage.generated(50, 128, 128)

    def advice(name, images, **options):
        caplog.clear()
        with dr.open(tmp_path / name, "a", **options) as store:
            for image in [*images, *images]:
                store.add_step({"obs": {"wrist": image}, "truncateds": False})
        return caplog.messages

    (said,) = advice("photos", photos)
    assert "codecs={'obs/wrist': dr.Video()}" in said
    assert advice("photos", photos) == []
    assert advice("game", photos // 128) == []
    assert advice("chosen", photos, codecs={"obs": None}) == []
    notes = import_dataset(tmp_path / "photos", tmp_path / "imported")["notes"]
    assert (said[:40] in notes[0], caplog.messages) == (True, [])


_RECORDING = """
    import psutil
    sys.path.insert(0, sys.argv[3])
    from tests.segment.frames.common import frames
    shape, steps = (480, 640, 3), int(sys.argv[2])
    frames([0], shape)
    before, peak = psutil.Process().memory_info().rss, 0
    store = dr.open(sys.argv[1], "a", codecs={"obs": dr.Video()})
    for t in range(steps):
        now, following = (dict(zip("ab", frames([n, n + 2000], shape))) for n in (t, t + 1))
        store.add_step({"obs": now, "next_obs": following, "truncateds": False})
        peak = max(peak, psutil.Process().memory_info().rss - before)
        if t == steps - 50:
            store.flush()
    print(peak, flush=True)
    time.sleep(600)
"""


@pytest.mark.heavy
def test_a_recording_of_two_cameras_is_bounded_and_survives_a_kill(path):
    steps, shape = 600, (480, 640, 3)
    with start_python(_RECORDING, path, steps, ROOT / "tools") as process:
        try:
            peak = int(process.stdout.readline())
        finally:
            process.send_signal(signal.SIGKILL)
    assert peak < 500e6 < steps * 2 * np.prod(shape) / 2
    assert dr.verify(path)["ok"]
    with dr.open(path, cache=0) as store:
        sampler = dr.Sampler(store)
        ids = sampler.ids()
        assert steps - 50 < len(ids) <= steps
        assert store.stats()["raw_bytes"] > 30 * store.stats()["disk_bytes"]
        for start in range(0, len(ids), 50):
            batch, numbers = sampler.get(ids[start : start + 50]), range(len(ids))[start:][:50]
            assert numbers_of(batch["obs"]["a"], shape) == list(numbers)
            assert numbers_of(batch["next_obs"]["b"], shape) == [n + 2001 for n in numbers]
            assert np.array_equal(batch["next_obs"]["a"][:-1], batch["obs"]["a"][1:])


def test_the_capacity_check_goes_by_the_encoded_size(path):
    with (
        mock.patch("diskreplay.storage.posix.PosixBackend.free_bytes", return_value=300e6),
        dr.open(path, "a", capacity=500_000, codecs={"obs/camera": dr.Video()}) as store,
    ):
        store.add_episode(episode(0, 40))
        with pytest.raises(dr.CapacityError):
            store.table("exact", capacity=500_000).add_episode(episode(0, 40))


def test_a_first_step_is_not_taken_to_mean_that_all_frames_are_keyframes(path):
    given = footage.generated(16, 96, 96)
    with dr.open(path, "a", codecs={"obs": dr.Video()}) as store:
        store.add_episode({"obs": given})
        store.flush()
        enough = 5 * 100_000 * store.stats()["disk_bytes"] / len(given)
        with mock.patch("diskreplay.storage.posix.PosixBackend.free_bytes", return_value=enough):
            table = store.table("steps", capacity=100_000, codecs={"obs": dr.Video()})
            table.add_step({"obs": given[0], "truncateds": False})  # A warning would fail it.
        assert len(table) == 1
