"""Cameras that are stored as a JPEG or PNG file in each row of an array."""

import io

import h5py
import numpy as np
import pytest
import zarr
from PIL import Image

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats.common import column, fill, held, plain
from tests.formats.test_importing import hdf5
from tests.formats.test_merging import STEPS, rlds
from tests.formats.test_own_arrays import npz
from tests.segment.frames.test_damage import claiming_65000_pixels


def files_of(kind, count=4, shape=(16, 24, 3)):
    files = []
    for seed in range(count):
        frame = np.random.default_rng(seed).integers(0, 40 * (seed % 6) + 1, shape, np.uint8)
        Image.fromarray(frame).save(file := io.BytesIO(), kind)
        files.append(file.getvalue())
    return files


def pixels(files):
    return [np.asarray(Image.open(io.BytesIO(file))).tolist() for file in files]


def padded(files, filler=b"\0"):
    width = max(map(len, files)) + 3
    return np.array([list(file.ljust(width, filler)) for file in files], np.uint8)


def ragged(files):
    rows = np.empty(len(files), h5py.vlen_dtype(np.uint8))
    rows[:] = [np.frombuffer(file, np.uint8) for file in files]
    return rows


FORMS = {
    "padded": padded,
    "padded with 255": lambda files: padded(files, b"\xff"),
    "with the axis of old OpenCV": lambda files: padded(files)[..., None],
    "fixed strings": np.array,
    "opaque": lambda files: np.array(files).view(f"V{max(map(len, files))}"),
    "ragged": ragged,
}


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("form", FORMS)
def test_a_file_for_each_episode_as_aloha_has_them(tmp_path, path, kind, form):
    (folder := tmp_path / "demos").mkdir()
    episodes = [files_of(kind, 2), files_of(kind, 4)]
    for number, files in enumerate(episodes):
        arrays = {"observations/images/top": FORMS[form](files), "action": np.ones((len(files), 2))}
        hdf5(folder / f"episode_{number}.hdf5", arrays)
    report = import_dataset(folder, path)
    assert [each["obs"]["images"]["top"].tolist() for each in held(path)] == [
        *map(pixels, episodes)
    ]
    assert any("keep their bytes" in note for note in report["notes"]) == (kind == "JPEG")


@pytest.mark.filterwarnings("ignore:.*Zarr")
@pytest.mark.parametrize("layout", ["npz", "robomimic", "d4rl", "zarr 2", "zarr 3", "next_obs"])
def test_image_files_in_other_layouts(tmp_path, path, layout):
    files, source, actions = files_of("JPEG"), tmp_path / "source", np.arange(3)
    if layout == "npz":
        source = npz(source, {"obs": np.array(files), "actions": actions})
    elif layout == "robomimic":
        hdf5(source, {"data/demo_0/obs": padded(files), "data/demo_0/actions": actions})
    elif layout == "next_obs":
        hdf5(source, {"obs": ragged(files[:3]), "next_obs": ragged(files[1:]), "action": actions})
    elif layout == "d4rl":
        arrays = {"observations": padded(files[:3]), "next_observations": padded(files[1:])}
        hdf5(source, arrays | {"actions": actions, "terminals": actions == 2})
    else:
        root = zarr.open_group(source, mode="w", zarr_format=int(layout[-1]))
        root.create_array("actions", data=actions)
        cells = root.create_array("obs", shape=(4,), dtype=zarr.dtype.VariableLengthBytes())
        cells[:] = np.array(files, object)
    import_dataset(source, path)
    assert column(path, "obs") == [pixels(files[:3])]
    assert column(path, "next_obs") == [pixels(files[1:])]


def test_image_files_among_the_strings_of_rlds(tmp_path, path):
    files = files_of("JPEG", 3)
    import_dataset(rlds(tmp_path / "rlds", STEPS | {"observation": files}), path)
    assert column(path, "next_obs") == [pixels(files[1:])]


def test_frames_are_decoded_a_few_at_a_time(tmp_path, path):
    Image.new("L", (2500, 2500), 7).save(file := io.BytesIO(), "PNG")
    source, counts = npz(tmp_path / "a", {"obs": [file.getvalue()] * 4, "actions": [1, 2, 3]}), []
    import_dataset(source, path, progress=counts.append)
    assert counts == [2, 1]
    assert [(each["next_obs"] == 7).sum() for each in held(path)] == [3 * 2500**2]


@pytest.mark.parametrize("row", [0, 2])
def test_an_image_that_claims_a_vast_size_is_refused(tmp_path, path, row):
    files = files_of("JPEG")
    files[row] = claiming_65000_pixels(files[row])
    with pytest.raises(dr.DiskReplayError, match=r"image of 'obs'.* claims.*--drop"):
        import_dataset(npz(tmp_path / "a", {"obs": padded(files), "actions": [1, 2, 3]}), path)
    assert not path.exists()


@pytest.mark.parametrize("row", [0, 2])
@pytest.mark.parametrize("kept_bytes", [0, 640])
def test_a_missing_or_cut_image_is_refused(tmp_path, path, row, kept_bytes):
    rows = padded(files_of("JPEG", 5)[1:])
    rows[row, kept_bytes:] = 0
    with pytest.raises(dr.DiskReplayError, match=r"image of 'obs'.*--drop"):
        import_dataset(npz(tmp_path / "a", {"obs": rows, "actions": np.arange(4)}), path)
    assert not path.exists()


def test_an_exports_bytes_come_back_as_bytes(tmp_path, path):
    source = fill(tmp_path / "source", [{"obs": padded(files_of("PNG")), "actions": np.arange(4)}])
    export_dataset(source, tmp_path / "a.npz")
    import_dataset(tmp_path / "a.npz", path)
    assert plain(held(path)) == plain(held(source))


def test_a_grey_first_frame_takes_no_colour_from_the_others(tmp_path, path):
    files = [*files_of("PNG", 1, (16, 24)), *files_of("PNG", 1)]
    source = hdf5(tmp_path / "a.h5", {"obs": padded(files), "actions": [0, 0]})
    with pytest.raises(dr.DiskReplayError, match="All must be alike"):
        import_dataset(source, path)


def test_webp_files_become_frames(tmp_path, path):
    files = files_of("WEBP")
    import_dataset(hdf5(tmp_path / "a.h5", {"obs": padded(files), "actions": [0] * 4}), path)
    assert np.array_equal(held(path)[0]["obs"], pixels(files))
