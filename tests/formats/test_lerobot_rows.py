"""What LeRobot's rows mean: where episodes end, how they end, and what GR00T's columns say."""

import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests import cli
from tests.formats.common import column, fill, held, plain
from tests.formats.test_samples import SAMPLES, copy_of

TASKS = ["valid", "pick the pear", "pick the salt"]


def dataset(root, episodes, **files):
    """Of version 2. Each episode's columns are added to an action and a reward."""
    (root / "data").mkdir(parents=True)
    (root / "meta").mkdir()
    for number, columns in enumerate(episodes):
        count = len(next(iter(columns.values())))
        usual = {
            "episode_index": [number] * count,
            "action": range(count),
            "next.reward": [1.0] * count,
        }
        kept = {name: rows for name, rows in (usual | columns).items() if rows is not None}
        pyarrow.parquet.write_table(pyarrow.table(kept), root / f"data/{number}.parquet")
    lines = {
        "episodes": [
            {"episode_index": number, "length": len(next(iter(columns.values())))}
            for number, columns in enumerate(episodes)
        ],
        "tasks": [{"task_index": number, "task": task} for number, task in enumerate(TASKS)],
    }
    for name, rows in lines.items():
        (root / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, content in ({"info": {"codebase_version": "v2.1", "features": {}}} | files).items():
        (root / f"meta/{name}.json").write_text(json.dumps(content))
    return root


def last(length, is_set=True):
    return [False] * (length - 1) + [is_set]


def endings(path):
    return [(each["terminateds"][-1], each["truncateds"][-1]) for each in held(path)]


@pytest.mark.parametrize(
    ("done", "other", "marks_limits"),
    [
        ("next.done", "next.truncated", True),
        ("done", "truncated", True),
        ("next.done", "next.timeout", True),
        ("next.done", "TimeLimit.truncated", True),
        ("next.done", "is_terminal", False),
    ],
)
def test_a_time_limit_is_no_terminal(tmp_path, path, done, other, marks_limits):
    episodes = [{done: last(2), other: last(2, cut == marks_limits)} for cut in (True, False)]
    import_dataset(dataset(tmp_path / "source", episodes), path)
    assert endings(path) == [(False, True), (True, False)]


def test_a_terminal_at_the_time_limit_stays_one(tmp_path, path):
    flags = dict.fromkeys(["next.done", "next.terminated", "next.truncated"], last(2))
    import_dataset(dataset(tmp_path / "source", [flags]), path)
    assert endings(path) == [(True, True)]


@pytest.mark.parametrize(
    "columns",
    [
        {"frame_index": [0, 1, 50, 51]},
        {"timestamp": [0, 0.1, 5, 5.1]},
        {"next.done": [False, True, False, True]},
        {"next.truncated": [False, True, False, False]},
    ],
)
def test_a_doubt_within_an_episode_needs_an_option(tmp_path, path, columns):
    source = dataset(tmp_path / "source", [columns | {"task_index": [1, 1, 2, 2]}])
    with pytest.raises(dr.DiskReplayError, match=r"after row 1.*--gaps split"):
        import_dataset(source, path)
    import_dataset(source, path, gaps="split")
    assert column(path, "actions") == [[0, 1], [2, 3]]
    assert [each["meta"]["task"] for each in held(path)] == TASKS[1:]
    import_dataset(source, tmp_path / "joined", gaps="join")
    assert column(tmp_path / "joined", "actions") == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("columns", "actions"),
    [({"next.done": [False, True, True]}, [[0, 1, 2]]), ({"is_first": [1, 0, 1]}, [[0, 1], [2]])],
)
def test_what_leaves_no_doubt_within_an_episode(tmp_path, path, columns, actions):
    import_dataset(dataset(tmp_path / "source", [columns]), path)
    assert column(path, "actions") == actions


def test_each_part_of_a_split_episode_has_its_own_length(tmp_path, path):
    source = dataset(tmp_path / "source", [{"next.done": last(2) * 2}])
    import_dataset(source, path, gaps="split", max_episode_steps=3)
    assert endings(path) == [(True, False)] * 2


def test_an_inverted_flag_is_no_doubt(tmp_path, path):
    source = dataset(tmp_path / "source", [{"alive": [True, True, False]}])
    import_dataset(source, path, mapping={"terminateds": "!alive"})
    assert column(path, "terminateds") == [last(3)]


@pytest.mark.parametrize("name", ["reward", "next_reward", "next.rewards", "Reward"])
def test_rewards_under_other_names(tmp_path, path, name):
    import_dataset(dataset(tmp_path / "source", [{name: [2.0], "next.reward": None}]), path)
    assert column(path, "rewards") == [[2]]


def test_many_episodes_of_the_greatest_length_need_a_word_on_time_limits(tmp_path, path):
    source = dataset(tmp_path / "source", [{"next.done": last(n)} for n in (2, 3, 3, 3, 3, 3)])
    told = cli.run("import", source, path, status=2)
    assert not path.exists()
    assert "--max-episode-steps 3" in " ".join(told.split())
    cli.run("import", source, path, "--max-episode-steps", 3)
    assert endings(path) == [(True, False)] + [(False, True)] * 5
    cli.run("import", source, tmp_path / "other", "--map", "terminateds=next.done")
    assert all(flags[-1] for flags in column(tmp_path / "other", "terminateds"))


def test_a_success_at_the_time_limit_is_terminal(tmp_path, path):
    episodes = [{"next.done": last(3), "next.success": last(3, won)} for won in (True, False)]
    import_dataset(dataset(tmp_path / "source", episodes), path, max_episode_steps=3)
    assert endings(path) == [(True, False), (False, True)]


def without_indexes(source, names):
    for file in (source / "data").rglob("*.parquet"):
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(file).drop_columns(names), file)
    return file


@pytest.mark.parametrize("name", ["lerobot_v2", "lerobot_v3"])
@pytest.mark.parametrize("others", [[], ["frame_index", "index", "task_index"]])
def test_the_metadata_tells_the_episodes_of_rows_without_indexes(tmp_path, path, name, others):
    without_indexes(source := copy_of(name, tmp_path), ["episode_index", *others])
    import_dataset(source, path)
    import_dataset(SAMPLES / name, whole := tmp_path / "whole")
    for ours, expected in zip(held(path), held(whole), strict=True):
        assert plain(ours | {"meta": None}) == plain(expected | {"meta": None})


def test_rows_that_nothing_assigns_to_episodes_are_refused(tmp_path, path):
    file = without_indexes(source := copy_of("lerobot_v3", tmp_path), ["episode_index"])
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(file).slice(1), file)
    with pytest.raises(dr.DiskReplayError, match="9 rows where the metadata lists 10"):
        import_dataset(source, path)


def test_a_column_of_a_later_file_is_refused_until_it_is_dropped(tmp_path, path):
    source = dataset(tmp_path / "source", [{"a": [0]}, {"a": [0], "b": [1]}])
    with pytest.raises(dr.DiskReplayError, match=r"'b'.*--drop"):
        import_dataset(source, path)
    import_dataset(source, path, drop="b")
    assert len(held(path)) == 2


def test_the_lance_form_is_named(tmp_path, path):
    info = {"codebase_version": "v3.0", "storage_format": "lance"}
    with pytest.raises(dr.DiskReplayError, match="in the Lance storage format"):
        import_dataset(dataset(tmp_path / "source", [], info=info), path)


def test_gr00ts_annotations_keep_their_texts(tmp_path, path):
    names, modality = (
        ["annotation.task", "annotation.human.validity"],
        {"state": {"arm": {"end": 7}}},
    )
    episodes = [{"task_index": [n, n], names[0]: [n, 1], names[1]: [0, 0]} for n in (2, 1)]
    import_dataset(dataset(tmp_path / "source", episodes, modality=modality), path)
    assert column(path, names[0]) == [[TASKS[2], TASKS[1]], [TASKS[1]] * 2]
    export_dataset(path, out := tmp_path / "out", format="lerobot")
    tasks = pyarrow.parquet.read_table(out / "meta/tasks.parquet")["task"]
    rows = pyarrow.parquet.read_table(out / "data")
    for name in names:
        assert tasks.take(rows[name]).to_pylist() == np.ravel(column(path, name)).tolist()
    assert json.loads((out / "meta/modality.json").read_text()) == modality
    import_dataset(out, tmp_path / "back")
    assert plain(held(tmp_path / "back")) == plain(held(path))


def test_gr00ts_original_keys_follow_their_features(tmp_path, path):
    modality = {"state": {"arm": {"original_key": "state"}}}
    modality["annotation"] = {"human.task": {"original_key": "said"}}
    import_dataset(
        dataset(tmp_path / "in", [{"state": [0.5], "said": [2]}], modality=modality), path
    )
    export_dataset(path, out := tmp_path / "out", format="lerobot")
    exported = json.loads((out / "meta/modality.json").read_text())
    (row,) = pyarrow.parquet.read_table(out / "data").to_pylist()
    tasks = pyarrow.parquet.read_table(out / "meta/tasks.parquet")["task"].to_pylist()
    assert row[exported["state"]["arm"]["original_key"]] == 0.5
    assert tasks[row[exported["annotation"]["human.task"]["original_key"]]] == TASKS[2]


def test_annotations_that_lerobots_tools_have_left_behind_are_refused(tmp_path, path):
    columns = {"task_index": [2], "annotation.human.action.task_description": [1]}
    with pytest.raises(dr.DiskReplayError, match="name another task"):
        import_dataset(source := dataset(tmp_path / "source", [columns]), path)
    import_dataset(source, path, drop="annotation.*")
    assert held(path)[0]["meta"]["task"] == TASKS[2]


@pytest.mark.parametrize(
    "convert", [lambda x: np.uint16(x) * 256, lambda x: np.float32(x).transpose(0, 3, 1, 2) / 255]
)
def test_a_camera_of_another_dtype_is_exported_as_a_camera(tmp_path, path, convert):
    frames = np.random.default_rng(0).integers(0, 256, (2, 16, 20, 3), np.uint8)
    fill(path, [{"obs": {"images": {"top": convert(frames)}}, "actions": [0, 0]}])
    export_dataset(path, out := tmp_path / "out", format="lerobot")
    features = json.loads((out / "meta/info.json").read_text())["features"]
    assert features["observation.images.top"]["dtype"] == "image"
    files = pyarrow.parquet.read_table(out / "data")["observation.images.top"].to_pylist()
    assert np.array_equal([Image.open(io.BytesIO(each["bytes"])) for each in files], frames)


def test_annotations_without_their_texts_are_refused(tmp_path, path):
    columns = {"annotation.human.validity": [7]}
    with pytest.raises(dr.DiskReplayError, match="indexes tasks that the dataset lacks"):
        import_dataset(dataset(tmp_path / "source", [columns]), path)
    with pytest.raises(dr.DiskReplayError, match="Import its dataset again"):
        export_dataset(fill(path, [columns]), tmp_path / "out", format="lerobot")
