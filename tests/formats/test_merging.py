"""An import adds each step once, keeps what the table has, and mixes nothing that differs."""

import json
import shutil
import struct
import zipfile

import google_crc32c
import h5py
import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests import cli
from tests.formats.common import column, episode, fill, held
from tests.formats.test_episode_ends import refusal
from tests.formats.test_importing import csv, hdf5, written
from tests.formats.test_own_arrays import npz
from tests.formats.test_samples import SAMPLES, copy_of


def save(kind, target, stop, start=0):
    """Steps in episodes of three."""
    rows = np.arange(start, stop)
    arrays = {"obs": rows + 0.5, "action": rows % 2, "done": (rows % 3 == 2).astype(int)}
    if kind == "csv":
        return written(target, csv(list(zip(*arrays.values(), strict=True)), arrays))
    if kind == "folder":
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        for first in range(start, stop, 3):
            save("npz", target / str(99 - first), min(first + 3, stop), first)
        return target
    if kind == "store":
        import_dataset(save("npz", target, stop, start), target.with_suffix(f".{start}-{stop}"))
        return target.with_suffix(f".{start}-{stop}")
    return (npz if kind == "npz" else hdf5)(target, arrays)


@pytest.mark.parametrize("kind", ["csv", "npz", "hdf5", "folder", "store"])
@pytest.mark.parametrize("first_steps", [2, 7])
def test_a_source_that_has_grown_is_not_added_twice(tmp_path, path, kind, first_steps):
    import_dataset(save(kind, tmp_path / "source", first_steps), path)
    grown = save(kind, tmp_path / "renamed", 12)
    with pytest.raises(dr.DiskReplayError, match=r"A part .* before, as 'source.*--again"):
        import_dataset(grown, path)
    assert len(dr.open(path)) == first_steps
    import_dataset(grown, path, table="other")
    import_dataset(save(kind, tmp_path / "source", 24, 12), path)
    import_dataset(grown, path, again=True)
    assert len(dr.open(path)) == first_steps + 24


def random_log(target, seed, kinds, length, part=slice(None)):
    """A part of 200 episodes. The last 60 are alike in all logs, as those of a trained policy."""
    obs = np.random.default_rng(seed).integers(kinds, size=(200, length))
    obs[140:] = 0
    obs = obs[part].ravel()
    done = np.arange(len(obs)) % length == length - 1
    return npz(target, {"obs": obs, "action": obs % 2, "timeout": done})


@pytest.mark.parametrize(("kinds", "length"), [(8, 1), (3, 2), (1000, 20)])
def test_an_overlap_is_told_from_chance(tmp_path, path, kinds, length):
    import_dataset(random_log(tmp_path / "a", 0, kinds, length, slice(20, None)), path)
    for part in (slice(70), slice(90, None), slice(50, 100), slice(None)):
        with pytest.raises(dr.DiskReplayError, match="A part"):
            import_dataset(random_log(tmp_path / "b", 0, kinds, length, part), path)
    for seed in (1, 2, 3):
        import_dataset(random_log(tmp_path / "b", seed, kinds, length), path)
    assert len(dr.open(path)) == 780 * length


def test_runs_may_share_an_episode(tmp_path, path):
    for run in (1, 2):
        episodes = [episode(9), episode(4, run), episode(3, 10 + run)]
        import_dataset(fill(tmp_path / str(run), episodes), path)
    assert len(held(path)) == 6


def test_an_import_evicts_only_when_asked_and_never_its_own_steps(tmp_path, path):
    dr.open(path, "a", capacity=7).close()
    import_dataset(save("npz", tmp_path / "a", 6), path)
    for stop, evict in [(12, False), (15, True)]:
        with pytest.raises(dr.CapacityError, match=f"6 steps of at most 7.* has {stop - 6}.*evict"):
            import_dataset(save("npz", tmp_path / "b", stop, 6), path, evict=evict)
    assert column(path, "obs") == [[0.5, 1.5, 2.5], [3.5, 4.5, 5.5]]
    output = cli.run("import", save("npz", tmp_path / "b", 12, 6), path, "--evict")
    assert "oldest 5 steps" in output
    assert len(dr.open(path)) == 7


@pytest.mark.parametrize("change", ["names", "fps"])
def test_a_dataset_whose_values_mean_something_else(tmp_path, path, change):
    import_dataset(SAMPLES / "lerobot_v3", path)
    about = json.loads((file := copy_of("lerobot_v3", tmp_path) / "meta/info.json").read_text())
    about["features"]["observation.state"]["names"] = (
        ["y", "x"] if change == "names" else ["x", "y"]
    )
    file.write_text(json.dumps(about | {"fps": 10 if change == "names" else 20}))
    with pytest.raises(dr.DiskReplayError, match=f"'{change}' is .*--ignore-attrs"):
        import_dataset(tmp_path / "lerobot_v3", path, again=True)
    assert len(dr.open(path)) == 10


@pytest.mark.parametrize("name", ["hz", "created_at"])
def test_the_files_of_one_folder_must_agree_on_all_but_their_origin(tmp_path, path, name):
    (folder := tmp_path / "files").mkdir()
    for value in (10, 20):
        hdf5(folder / f"{value}.h5", {"ep_0/obs": [value], "ep_0/actions": [0]})
        with h5py.File(folder / f"{value}.h5", "a") as root:
            root.attrs[name] = value
    if name == "hz":
        assert "'hz' is 20" in refusal(folder, path)
    cli.run("import", folder, path, *["--ignore-attrs"] * (name == "hz"))
    assert dr.open(path).attrs == {name: 10}


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("kind", ["csv", "npz", "obs.npy"])
def test_a_zip_with_one_name_twice(tmp_path, path, kind):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for start in (0, 3):
            file = save(kind.replace("obs.npy", "npz"), tmp_path / "part", start + 3, start)
            archive.write(file, kind if "." in kind else f"run.{kind}")
    assert "two members called" in refusal(tmp_path / "all.zip", path)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_zarr_overwrites_by_adding_a_member(tmp_path, path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as storage:
        root = zarr.open_group(storage)
        for name in ("obs", "actions"):
            root.create_array(name, data=np.array([1, 2]))[1] = 5
    import_dataset(tmp_path / "a.zip", path)
    assert column(path, "obs") == [[1, 5]]


def field(number, content):
    """Of a protocol buffer."""
    size, header = len(content), bytes([number << 3 | 2])
    while size > 127:
        header, size = header + bytes([size & 127 | 128]), size >> 7
    return header + bytes([size]) + content


def rlds(folder, *episodes):
    """The last row of each has `is_last`. A value is a list of floats or of binary strings."""

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    features, records = {}, b""
    for steps in episodes:
        entries, is_last = b"", [False] * (len(steps["action"]) - 1) + [True]
        for name, rows in (steps | {"is_last": is_last}).items():
            dtype, feature = "bool", field(3, field(1, bytes(is_last)))
            if name in ("is_first", "is_terminal"):
                feature = field(3, field(1, bytes(rows)))
            elif isinstance(rows[0], bytes):
                dtype, feature = "string", field(1, b"".join(field(1, row) for row in rows))
            elif name != "is_last":
                dtype, feature = "float32", field(2, field(1, np.float32(rows).tobytes()))
            features[name] = {"tensor": {"dtype": dtype}}
            entries += field(1, field(1, f"steps/{name}".encode()) + field(2, feature))
        records += checked(struct.pack("<Q", len(field(1, entries)))) + checked(field(1, entries))
    folder.mkdir()
    steps = {"sequence": {"feature": {"featuresDict": {"features": features}}}}
    written(folder / "features.json", json.dumps({"featuresDict": {"features": {"steps": steps}}}))
    written(folder / "a-train.tfrecord-00000-of-00001", records)
    return folder


STEPS = {"observation": [1, 2, 3], "action": [4, 5, 6], "reward": [0, 0, 0]}


@pytest.mark.parametrize(
    ("flag", "rewards"), [("--keep-last-row", [0, 0, 1]), ("--no-keep-last-row", [0, 0])]
)
def test_a_reward_in_the_last_row_of_rlds_needs_an_option(tmp_path, path, flag, rewards):
    source = rlds(tmp_path / "rlds", STEPS, STEPS | {"reward": [0, 0, 1]})
    assert flag in refusal(source, path)
    cli.run("import", source, path, flag)
    assert column(path, "rewards")[1] == rewards


@pytest.mark.parametrize("name", ["is_first", "is_terminal"])
def test_a_bound_within_an_episode_of_rlds_is_refused(tmp_path, path, name):
    steps = {"observation": [1, 2, 3, 4], "action": [0] * 4, name: [0, 1, 0, 0]}
    source = rlds(tmp_path / "source", steps)
    assert f"--drop {name}" in refusal(source, path)
    import_dataset(source, path, drop=name)
    assert column(path, "obs") == [[1, 2, 3]]


def demos(file, first, **attrs):
    file.parent.mkdir(exist_ok=True)
    arrays = {"data/demo_0/obs": [first, first + 1], "data/demo_0/actions": [0, 0]}
    with h5py.File(hdf5(file, arrays), "a") as root:
        root["data"].attrs.update({name: json.dumps(value) for name, value in attrs.items()})
    return file


def test_demonstrations_with_another_controller(tmp_path, path):
    first, second = (
        demos(tmp_path / f"both/{hz}.h5", hz, env_args={"env_kwargs": {"control_freq": hz}})
        for hz in (20, 10)
    )
    assert "'control_freq' is 20" in refusal(tmp_path / "both", path)
    import_dataset(first, path)
    with pytest.raises(dr.DiskReplayError, match="'control_freq' is 10"):
        import_dataset(second, path)
    import_dataset(second, path, ignore_attrs=True)
    assert column(path, "obs") == [[20, 21], [10, 11]]


def test_the_controller_of_several_tasks_is_remembered(tmp_path, path):
    for first, (name, hz) in enumerate({"a/lift": 20, "a/can": 20, "b/can": 10}.items()):
        arguments = {"env_name": name, "env_kwargs": {"control_freq": hz}}
        demos(tmp_path / f"{name}.h5", first, env_args=arguments, problem_info="no object")
    import_dataset(tmp_path / "a", path)
    with pytest.raises(dr.DiskReplayError, match="'control_freq' is 10"):
        import_dataset(tmp_path / "b", path)


def test_each_file_of_libero_has_its_own_task(tmp_path, path):
    for number, task in enumerate(["open it", "shut it"]):
        about = {"language_instruction": task}
        demos(tmp_path / f"suite/{number}.hdf5", number, problem_info=about, shared=1)
    import_dataset(tmp_path / "suite", path)
    assert [each["meta"]["task"] for each in held(path)] == ["open it", "shut it"]
    with dr.open(path) as store:
        assert store.environment == {"shared": "1"}


def test_no_file_of_a_folder_is_skipped_without_a_word(tmp_path, path):
    folder = tmp_path / "demos"
    for number, name in enumerate(["first.h5", "second.h5", "_backup.h5"]):
        demos(folder / name, 10 * number)
    written(folder / "_SUCCESS", "")
    np.savez(folder / "stats.npz", mean=0)
    written(folder / "third.h5", "version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in refusal(folder, path)
    (folder / "third.h5").unlink()
    notes = " ".join(import_dataset(folder, path)["notes"])
    assert all(name in notes for name in ("_backup.h5", "stats.npz"))
    assert column(path, "obs") == [[0, 1], [10, 11]]


def test_a_binary_string_of_tfds_stays_bytes(tmp_path, path):
    binary, text = (STEPS | {"raw": [first, b"b", b""]} for first in (b"\xff\0", "é".encode()))
    assert "'steps/raw' holds b'\\xff" in refusal(rlds(tmp_path / "a", text, binary), path)
    import_dataset(rlds(tmp_path / "b", binary, text), path)
    assert column(path, "raw") == [[b"\xff\0", b"b"], [b"\xc3\xa9", b"b"]]


def test_a_binary_string_of_hdf5_is_refused_by_its_name(tmp_path, path):
    source = hdf5(tmp_path / "a.h5", {"obs": [1], "actions": [1], "raw": np.array([b"\xe9t\xe9"])})
    assert "'raw' holds" in refusal(source, path)


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("1.0.0/a-train.array_record-00000-of-00001", "ArrayRecord"),
        ("checkpoints/7/replay/checkpoint.msgpack", "Orbax"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, path, name, told):
    (file := tmp_path / "source" / name).parent.mkdir(parents=True)
    written(file, b"\x83\0\0")
    archive = shutil.make_archive(str(tmp_path / "source"), "zip", tmp_path / "source")
    for source in (tmp_path / "source", file, archive):
        assert told in refusal(source, path)
