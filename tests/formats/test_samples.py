"""Imports of what the real libraries wrote. `samples/write.py` says how they were made."""

import gzip
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests import cli
from tests.formats.common import column, held, plain
from tests.formats.samples import scene
from tests.helpers import files, run_python, stock_zarr_arrays

SAMPLES = Path(__file__).with_name("samples")
STEPS = [list(numbers[:-1]) for numbers in scene.EPISODES]
FOLLOWING = [list(numbers[1:]) for numbers in scene.EPISODES]
each_lerobot = pytest.mark.parametrize("name", ["lerobot_v2", "lerobot_v3"])


def expected(function, numbers=STEPS):
    return [np.array(list(map(function, each))).tolist() for each in numbers]


def part(path, *keys):
    found = held(path)
    for key in keys:
        found = [each[key] for each in found]
    return [each.tolist() if isinstance(each, np.ndarray) else each for each in found]


def numbers_shown(frames):
    """Of each episode's frames, which may be lossy."""
    choices = np.array(list(map(scene.frame, range(40))), int)
    errors = [abs(choices - np.array(own)[:, None]).mean(axis=(2, 3, 4)) for own in frames]
    assert all(own.min(axis=1).max() < 3 for own in errors)
    return [own.argmin(axis=1).tolist() for own in errors]


def assert_has_the_flags(path, *, has_truncateds=True):
    for flag, are_set in {
        "terminateds": scene.ARE_TERMINAL,
        "truncateds": np.logical_not(scene.ARE_TERMINAL),
    }.items():
        if has_truncateds or flag == "terminateds":
            wanted = [[False] * (len(s) - 1) + [e] for s, e in zip(STEPS, are_set, strict=True)]
            assert column(path, flag) == wanted


def copy_of(name, tmp_path):
    return shutil.copytree(SAMPLES / name, tmp_path / name)


def has_note(report, text):
    return any(text in note for note in report["notes"])


@each_lerobot
def test_lerobot(path, name):
    report = import_dataset(SAMPLES / name, path)
    assert report["format"] == "lerobot"
    assert has_note(report, "encoded once as Video(")
    assert part(path, "obs", "state") == expected(scene.state)
    assert part(path, "obs", "images", "wrist") == expected(scene.frame)
    assert numbers_shown(part(path, "obs", "images", "top")) == STEPS
    assert column(path, "actions") == expected(lambda n: scene.action(n)[0])
    assert column(path, "rewards") == expected(scene.reward)
    assert_has_the_flags(path, has_truncateds=False)
    assert part(path, "meta", "task") == scene.TASKS
    assert held(path)[2]["meta"]["task_changes"] == [[3, "let go"]]
    with dr.open(path) as store:
        assert store.codecs == {"obs/images/top": dr.Video()}
        names = {"obs/state": ["x", "y"], "actions": ["push"]}
        assert store.attrs == {"fps": 10, "robot_type": "arm", "names": names}


@pytest.mark.parametrize(("codec", "codecs"), [("jpeg", {dr.Jpeg()}), ("lossless", set())])
def test_another_codec_for_lerobots_video(path, codec, codecs):
    cli.run("import", SAMPLES / "lerobot_v3", path, "--codec", f"obs/images/top={codec}")
    assert numbers_shown(part(path, "obs", "images", "top")) == STEPS
    with dr.open(path) as store:
        assert set(store.codecs.values()) == codecs


@each_lerobot
def test_a_camera_that_git_has_not_fetched_is_named_and_can_be_dropped(tmp_path, path, name):
    source = copy_of(name, tmp_path)
    for file in source.rglob("*.mp4"):
        file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert "git lfs pull" in cli.run("import", source, path, status=2)
    assert not path.exists()
    cli.run("import", source, path, "--drop", "observation.images.top,timestamp")
    assert list(held(path)[0]["obs"]["images"]) == ["wrist"]
    assert "timestamp" not in held(path)[0]


def test_a_video_of_another_episode_that_is_too_short_is_refused(tmp_path, path):
    first, second, _ = sorted(copy_of("lerobot_v2", tmp_path).rglob("*.mp4"))
    shutil.copy(second, first)
    with pytest.raises(dr.DiskReplayError, match=r"no frame at 0\.200 s"):
        import_dataset(tmp_path / "lerobot_v2", path)


def test_some_episodes_of_lerobot(tmp_path, path):
    for file in list(copy_of("lerobot_v2", tmp_path).rglob("episode_000000.*")):
        file.unlink()
    assert has_note(import_dataset(tmp_path / "lerobot_v2", path), "have no rows here")
    assert numbers_shown(part(path, "obs", "images", "top")) == STEPS[1:]


def test_rows_of_only_a_later_episode_find_their_place_in_a_shared_video(tmp_path, path):
    (file,) = (copy_of("lerobot_v3", tmp_path) / "data").rglob("*.parquet")
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(file).slice(5), file)
    import_dataset(tmp_path / "lerobot_v3", path)
    assert numbers_shown(part(path, "obs", "images", "top")) == STEPS[2:]


@pytest.mark.parametrize("template", ["../../{video_key}.mp4", "/etc/{video_key}"])
def test_a_video_outside_the_dataset_is_not_opened(tmp_path, path, template):
    info = copy_of("lerobot_v3", tmp_path) / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"video_path": template}))
    with pytest.raises(dr.DiskReplayError, match="lies outside"):
        import_dataset(tmp_path / "lerobot_v3", path)


def test_rlds(path):
    report = import_dataset(SAMPLES / "rlds", path)
    assert report["format"] == "rlds"
    assert has_note(report, "'points' has no fixed shape")
    for name, numbers in {"obs": STEPS, "next_obs": FOLLOWING}.items():
        assert part(path, name, "state") == expected(scene.state, numbers)
        assert part(path, name, "wrist") == expected(scene.frame, numbers)
        assert numbers_shown(part(path, name, "top")) == numbers
    plane = np.ones((scene.SIDE, scene.SIDE, 1))
    assert part(path, "obs", "depth") == expected(lambda n: plane * 1000 * n)
    assert part(path, "obs", "range") == expected(lambda n: plane * n / 8)
    assert part(path, "obs", "packed") == expected(lambda n: [n / 3, -n / 3])
    assert part(path, "actions", "arm") == expected(scene.action)
    assert part(path, "actions", "grip") == expected(lambda n: -n)
    assert column(path, "rewards") == expected(scene.reward)
    assert_has_the_flags(path)
    assert part(path, "meta") == [
        {"number": n, "task": task, "split": "val" if n == 2 else "train", "source": "rlds"}
        for n, task in enumerate(scene.TASKS)
    ]


def test_the_jpegs_of_rlds_keep_their_bytes(path):
    import_dataset(SAMPLES / "rlds", path)
    source = b"".join(files(SAMPLES / "rlds").values())
    (arrays,) = stock_zarr_arrays(path)
    packets = [p for name, rows in arrays.items() if name.endswith("top") for p in rows]
    assert len(packets) >= 10
    assert all(Image.open(io.BytesIO(p)).format == "JPEG" and p in source for p in packets)


def test_rlds_needs_no_tensorflow(path):
    code = """
        from diskreplay.formats import import_dataset
        import_dataset(sys.argv[1], sys.argv[2])
        print([name for name in sys.modules if "tensorflow" in name])
    """
    assert run_python(code, SAMPLES / "rlds", path) == "[]\n"


def test_the_last_row_of_rlds_can_be_a_step(path):
    cli.run("import", SAMPLES / "rlds", path, "--keep-last-row", "--map", "obs=observation/state")
    assert column(path, "obs") == expected(scene.state, scene.EPISODES)
    assert "next_obs" not in held(path)[0]
    assert [each[-1] for each in column(path, "terminateds")] == scene.ARE_TERMINAL


def test_one_shard_of_rlds_says_what_is_missing(path):
    report = import_dataset(next((SAMPLES / "rlds").glob("*val*")), path)
    assert has_note(report, "Of the 2 episodes of split 'train', 0 are here")
    assert part(path, "obs", "state") == expected(scene.state)[2:]


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:900] + b"?" + b[901:]])
def test_a_damaged_record_is_refused(tmp_path, path, damage):
    shard = next(copy_of("rlds", tmp_path).glob("*val*"))
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(dr.DiskReplayError, match=r"record 1 of scene-val.* checksum"):
        import_dataset(shard.parent, path)
    assert not path.exists()


def test_dopamines_checkpoints_join(path):
    report = import_dataset(SAMPLES / "dopamine", path)
    assert report["format"] == "dopamine"
    assert report["tables"] == {"default": {"steps": 10, "episodes": 3, "unfinished": 0}}
    assert column(path, "obs") == expected(lambda n: np.full((4, 4), n))
    assert column(path, "actions") == STEPS
    assert column(path, "rewards") == expected(scene.reward)
    assert_has_the_flags(path)


@pytest.mark.parametrize(
    ("number", "steps", "unfinished"), [(0, [STEPS[0], [20]], 1), (1, [[11, 12], *STEPS[1:]], 0)]
)
def test_one_of_dopamines_checkpoints(path, number, steps, unfinished):
    report = import_dataset(SAMPLES / f"dopamine/add_count_ckpt.{number}.gz", path)
    assert column(path, "actions") == steps
    assert report["tables"]["default"]["unfinished"] == unfinished
    assert has_note(report, "wrapped") == bool(number)


def test_a_pickle_for_one_of_dopamines_arrays_is_refused(tmp_path, path):
    with gzip.open(copy_of("dopamine", tmp_path) / "$store$_reward_ckpt.1.gz", "wb") as file:
        np.save(file, np.array([{}] * 15))
    with pytest.raises(dr.DiskReplayError, match="is a pickle"):
        import_dataset(tmp_path / "dopamine", path)


def test_dreamerv3s_chunks_join(path):
    import_dataset(SAMPLES / "dreamerv3", path)
    order = [0, 2, 1]
    steps, following = ([each[n] for n in order] for each in (STEPS, FOLLOWING))
    assert part(path, "obs", "image") == expected(scene.frame, steps)
    assert part(path, "next_obs", "state") == expected(scene.state, following)
    assert column(path, "actions") == expected(scene.action, steps)
    assert column(path, "rewards") == expected(scene.reward, steps)
    assert [each[-1] for each in column(path, "terminateds")] == [True, True, False]
    assert [each[-1] for each in column(path, "truncateds")] == [False, False, True]


def test_no_step_bridges_a_missing_chunk(tmp_path, path):
    _, *second, _, _ = sorted(copy_of("dreamerv3", tmp_path).iterdir())
    for file in second:
        file.unlink()
    import_dataset(tmp_path / "dreamerv3", path)
    assert column(path, "actions") == expected(scene.action, [STEPS[0], [34], STEPS[1]])


def test_isaac_lab(path):
    import_dataset(SAMPLES / "isaac_lab", path)
    assert part(path, "obs", "state") == expected(scene.state)
    assert column(path, "actions") == expected(scene.action)
    assert part(path, "meta", "success") == scene.ARE_TERMINAL
    initial = part(path, "meta", "initial_state", "robot", "pose")
    assert initial == expected(scene.state, [each[:1] for each in STEPS])


def test_umi(path):
    with pytest.raises(dr.DiskReplayError, match=r"Import .*scene\.zarr\.zip itself"):
        import_dataset(SAMPLES / "umi", path)
    import_dataset(SAMPLES / "umi/scene.zarr.zip", path)
    assert numbers_shown(part(path, "obs", "camera0_rgb")) == STEPS
    assert part(path, "obs", "robot0_eef_pos") == expected(scene.state)


@pytest.mark.parametrize("name", ["rllib_episodes", "rllib_columns", "rllib_json"])
def test_what_rllibs_recorder_repeats_comes_once(path, name):
    report = import_dataset(SAMPLES / name, path)
    assert report["format"] == ("rllib" if name == "rllib_json" else "rllib-parquet")
    assert has_note(report, "imported once")
    assert column(path, "obs") == expected(scene.state)
    assert column(path, "next_obs") == expected(scene.state, FOLLOWING)
    assert column(path, "rewards") == expected(scene.reward)
    assert_has_the_flags(path)
    if name == "rllib_episodes":
        assert column(path, "infos") == expected(lambda n: {"number": n}, FOLLOWING)


def test_steps_that_rllibs_recorder_left_out_end_an_episode(tmp_path, path):
    next(copy_of("rllib_columns", tmp_path).glob("*3/*_000007-0.parquet")).unlink()
    report = import_dataset(next((tmp_path / "rllib_columns").glob("*3")), path)
    assert has_note(report, "left steps out")
    assert column(path, "obs") == expected(scene.state, [*STEPS[:2], [30, 31], [33, 34]])


def test_the_shape_that_ray_has_pickled(path):
    import_dataset(SAMPLES / "ray_tensors", path)
    assert column(path, "obs") == expected(lambda n: scene.frame(n)[:4, :4])


@pytest.mark.parametrize("name", ["lerobot_v3", "rlds", "dopamine", "dreamerv3", "isaac_lab"])
def test_a_zip_of_a_dataset_gives_the_same(tmp_path, path, name):
    file = Path(shutil.make_archive(str(tmp_path / "data"), "zip", SAMPLES, name))
    import_dataset(file.rename(tmp_path / name), path)
    import_dataset(SAMPLES / name, tmp_path / "plain")
    assert plain(held(path)) == plain(held(tmp_path / "plain"))


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("lerobot_v3", "next.reward", "rewards"),
        ("rlds", "reward", "rewards"),
        ("dopamine", "reward", "rewards"),
        ("dreamerv3", "reward", "rewards"),
        ("isaac_lab", "states", "states"),
        ("rllib_episodes", "action_logp", "action_logp"),
        ("rllib_columns", "action_*", "action_logp"),
    ],
)
def test_any_array_can_be_dropped(tmp_path, path, name, theirs, ours):
    with pytest.raises(dr.DiskReplayError, match=r"is called 'nothing'\. There are: .*action"):
        import_dataset(SAMPLES / name, path, drop="nothing")
    import_dataset(SAMPLES / name, path, drop=theirs)
    import_dataset(SAMPLES / name, tmp_path / "whole")
    assert ours in held(tmp_path / "whole")[0]
    assert ours not in held(path)[0]
    assert plain(part(path, "obs")) == plain(part(tmp_path / "whole", "obs"))
