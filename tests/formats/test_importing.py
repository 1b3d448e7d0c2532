"""Each format, from a small file that is made here."""

import base64
import gzip
import json
import os
import pickle
import random
import zipfile

import h5py
import lz4.frame
import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.formats.common import column, episode, fill, held, plain
from tests.helpers import everything

NAMES = ["episode", "step", "obs_0", "obs_1", "action", "reward", "done"]
ROWS = [
    [2, 0, 0.5, -1.25, 1, 0.5, 0],
    [2, 1, 1.5, -2.25, 0, 1.5, 1],
    [10, 0, 2.5, -3.25, 2, 2.5, 0],
    [10, 1, 3.5, -4.25, 3, 3.5, 0],
    [10, 2, 4.5, -5.25, 1, 4.5, 1],
]
OBS = [[row[2:4] for row in ROWS[:2]], [row[2:4] for row in ROWS[2:]]]
ARRAYS = {
    "observations": np.array([row[2:4] for row in ROWS]),
    "actions": np.array([row[4] for row in ROWS]),
    "rewards": np.array([row[5] for row in ROWS]),
    "terminals": np.array([row[6] for row in ROWS], bool),
}


def assert_holds_the_rows(path):
    assert column(path, "obs") == OBS
    assert column(path, "actions") == [[1, 0], [2, 3, 1]]
    assert held(path)[0]["actions"].dtype == np.int64
    assert column(path, "rewards") == [[0.5, 1.5], [2.5, 3.5, 4.5]]
    assert column(path, "terminateds") == [[False, True], [False, False, True]]


def csv(rows=ROWS, names=NAMES, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\r\n" for row in [names, *rows])


def written(file, content):
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def hdf5(file, arrays):
    with h5py.File(file, "w") as root:
        root.update(arrays)
    return file


def packed(value):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value))).decode()


SHUFFLED = random.Random(1).sample(ROWS, len(ROWS))
SPREADSHEET = csv(SHUFFLED, [name.title() for name in NAMES], ";").replace(".", ",")
LOGS = {
    "commas": ("csv", csv()),
    "semicolons, decimal commas, BOM, shuffled": ("csv", SPREADSHEET.encode("utf-8-sig")),
    "tabs in UTF-16": ("csv", csv(delimiter="\t").encode("utf-16")),
    "gzip": ("csv", gzip.compress(csv().encode())),
    "a title above": ("csv", "Run 7\n\n" + csv()),
    "a comment above": ("csv", "# Run 7\n" + csv()),
    "in a Markdown fence": ("csv", f"```csv\n{csv()}```\n"),
    "words after the usual names": (
        "csv",
        csv(
            names=[*NAMES[:2], "state_x_position", "state_x_velocity", "action_command", *NAMES[5:]]
        ),
    ),
    "a JSON array": (
        "jsonl",
        json.dumps([dict(zip(NAMES, r, strict=True)) for r in ROWS], indent=1),
    ),
    "only flags": ("csv", csv([row[2:] for row in ROWS], NAMES[2:])),
    "JSON Lines": (
        "jsonl",
        lines(
            {"episode": e, "t": t, "obs": [x, y], "action": a, "reward": r, "done": bool(done)}
            for e, t, x, y, a, r, done in SHUFFLED
        ),
    ),
}


@pytest.mark.parametrize("kind", LOGS)
def test_logs(tmp_path, path, kind):
    report = import_dataset(written(tmp_path / "log", LOGS[kind][1]), path)
    assert report["format"] == LOGS[kind][0]
    assert report["tables"] == {"default": {"steps": 5, "episodes": 2, "unfinished": 0}}
    assert_holds_the_rows(path)


def test_a_parquet_log(tmp_path, path):
    table = pyarrow.Table.from_pylist([dict(zip(NAMES, row, strict=True)) for row in SHUFFLED])
    pyarrow.parquet.write_table(table, tmp_path / "log")
    assert import_dataset(tmp_path / "log", path)["format"] == "parquet"
    assert_holds_the_rows(path)


def test_a_mapping_names_the_columns(tmp_path, path):
    rows = [[*row[:-1], 1 - row[-1]] for row in SHUFFLED]
    file = written(tmp_path / "log", csv(rows, ["run", "n", "x", "y", "move", "gain", "alive"]))
    mapping = {"episode": "run", "step": "n", "obs": ["x", "y"], "actions": "move"}
    import_dataset(file, path, mapping=mapping | {"rewards": "gain", "terminateds": "!alive"})
    assert_holds_the_rows(path)


def test_a_logs_nested_names_and_their_next_twins(tmp_path, path):
    rows = [{"s": {"a": 1, "b": 2}, "next_s": {"a": 3, "b": 4}, "action": 0, "done": 1}]
    source = written(tmp_path / "log", lines(rows))
    for names in ("s", ["s/a", "s.b"]):
        import_dataset(source, path, mapping={"obs": names}, again=True)
    assert column(path, "next_obs") == [[[3, 4]]] * 2


def test_columns_of_a_log_can_be_dropped(tmp_path, path):
    file = written(
        tmp_path / "log", csv([[*row, 1, "?"] for row in ROWS], [*NAMES, "obs_2", "Why"])
    )
    import_dataset(file, path, drop=["obs_2", "why"])
    assert_holds_the_rows(path)
    assert "why" not in held(path)[0]


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("first", [1_700_000_000_000_000_001, -(2**63), 2**64 - 4])
def test_large_integers_stay_exact(tmp_path, path, form, first):
    times = [first + 2, first, first + 1]
    rows = [{"episode": 0, "t": t, "obs": t, "action": n, "ns": t} for n, t in enumerate(times)]
    if form == "parquet":
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "log")
    else:
        text = csv([row.values() for row in rows], rows[0]) if form == "csv" else lines(rows)
        written(tmp_path / "log", text)
    import_dataset(tmp_path / "log", path)
    assert column(path, "ns") == column(path, "obs") == [sorted(times)]
    assert column(path, "actions") == [[1, 2, 0]]


def test_lists_of_objects_are_kept_as_text(tmp_path, path):
    calls = [[], [{"tool": "grep", "hits": 2}], [{"tool": "é"}, {"tool": "ls"}]]
    rows = [{"episode": 0, "obs": [1, 2], "action": 1, "calls": each} for each in calls]
    import_dataset(written(tmp_path / "log", lines(rows)), path)
    assert list(map(json.loads, column(path, "calls")[0])) == calls


@pytest.mark.parametrize("kind", ["csv", "gzip", "zips", "one zip", "parquet"])
def test_runs_are_told_apart_though_their_files_have_one_name(tmp_path, path, kind):
    text = b"episode,obs,action,reward\n0,1,2,3\n"
    for run in ("seed1", "seed2"):
        (folder := tmp_path / "logs" / run).mkdir(parents=True)
        if kind == "parquet":
            table = pyarrow.csv.read_csv(pyarrow.py_buffer(text))
            pyarrow.parquet.write_table(table, folder / "log")
        elif kind in ("zips", "one zip"):
            file, member = (folder, "log") if kind == "zips" else (folder.parent, f"{run}/log")
            with zipfile.ZipFile(file / "log.zip", "a") as archive:
                archive.writestr(member, text)
        else:
            (folder / "log").write_bytes(gzip.compress(text) if kind == "gzip" else text)
    with pytest.raises(dr.DiskReplayError, match="a new file begins"):
        import_dataset(tmp_path / "logs", path)


def transitions(path):
    batch = everything(dr.Sampler(dr.open(path)))
    return list(zip(batch["obs"].tolist(), batch["next_obs"].tolist(), strict=True))


@given(
    episodes=st.lists(
        st.tuples(st.integers(1, 3), st.sampled_from(["flag", "final row", "both", "late flag"])),
        min_size=1,
        max_size=4,
    ),
    keys=st.sampled_from(["", "step", "episode", "episode,step"]),
    is_inverted=st.booleans(),
    rows_per_file=st.integers(1, 20),
)
def test_a_logs_final_rows_go_to_their_own_episodes(
    tmp_path_factory, episodes, keys, is_inverted, rows_per_file
):
    rows, expected, folder = [], [], tmp_path_factory.mktemp("logs")
    for number, (length, end) in enumerate(episodes):
        for t in range(length + (end != "flag")):
            flag = t == {"final row": None, "late flag": length}.get(end, length - 1)
            row = {
                name: value for name, value in [("episode", number), ("step", t)] if name in keys
            }
            row["limit"] = int(flag != is_inverted) if flag or t < length else None
            step = {"action": 1, "reward": 1} if t < length else {}
            rows.append(json.dumps(row | {"obs": 100 * number + t} | step))
            expected += [(100 * number + t - 1, 100 * number + t)] * (t > 0)
    for start in range(0, len(rows), rows_per_file):
        (folder / f"{start}.jsonl").write_text("\n".join(rows[start : start + rows_per_file]))
    path = tmp_path_factory.mktemp("store")
    gaps = "join" if "step" not in keys and len(rows) > rows_per_file else None
    mapping = {"truncateds": "!limit" if is_inverted else "limit"}
    import_dataset(folder, path, mapping=mapping, gaps=gaps)
    flags = [[False] * (length - 1) + [end != "final row"] for length, end in episodes]
    assert column(path, "truncateds") == flags
    assert transitions(path) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("episode,obs,action,reward 0,0,, 0,1,1,1 0,2,1,1", "up by one row"),
        ("episode,t,obs,action,reward 0,0,0,, 0,1,1,1,1 0,2,2,1,1", "up by one row"),
        ("episode,t,obs,action,reward 0,0,0,1,1 0,1,1,, 0,2,2,1,1", "line 3 of log has no action"),
        ("episode,obs,action,reward 0,0,1,1 0,2,, 0,1,1,1", "put it there"),
        ("episode,obs,action,reward 0,0,1,1 0,1,, 1,10,1,1 0,5,1,1 1,15,1,1", "gaps=.split"),
        ("t,obs,action,reward 5,5,1,1 6,6,1,1 0,10,, 1,11,1,1", "line 4 of"),
        ("episode,t,obs,action,reward 0,0,0,1,1 0,1,1,, 0,0,5,1,1 0,1,6,,", "twice.*gaps=.split"),
    ],
)
def test_an_earlier_row_without_an_action_is_no_final_observation(tmp_path, path, text, message):
    with pytest.raises(dr.DiskReplayError, match=message):
        import_dataset(written(tmp_path / "log", text.replace(" ", "\n")), path)


@pytest.mark.parametrize("step", ["", 1, 2])
def test_a_final_row_may_lack_its_step_number_or_repeat_the_last(tmp_path, path, step):
    text = f"episode,t,obs,action,reward\n0,{step},7,,\n0,1,6,1,1\n0,0,5,1,1\n"
    import_dataset(written(tmp_path / "log", text), path)
    assert transitions(path) == [(5, 6), (6, 7)]


def test_actions_may_be_words(tmp_path, path):
    rows = [[1, step, 1, 1, word, 1, 0] for step, word in enumerate(["ask", "yes", "no"])]
    import_dataset(written(tmp_path / "log", csv(rows)), path)
    assert column(path, "actions") == [["ask", "yes", "no"]]


def test_a_row_without_an_action_is_the_final_observation(tmp_path, path):
    import_dataset(written(tmp_path / "log", csv([*ROWS[:2], [2, 2, 8, 9, "", "", ""]])), path)
    assert column(path, "next_obs") == [[[1.5, -2.25], [8, 9]]]


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (csv([*ROWS, ROWS[0]]), "step number twice, in line 2 of log and line 7"),
        (csv([*ROWS, [11, 0, 1, 1, 1, "", 1]]), "'reward' is empty in line 7"),
        (csv([*ROWS, [11, 0, 1, 1, 1, "much", 1]]), "line 7"),
        (csv([*ROWS, [11, 0, 1, 1, 1, 1, 2]]), "0 or 1"),
        (csv().replace(".", ","), "decimal commas"),
        (csv([]), "no step"),
        (LOGS["JSON Lines"][1][:-9], "line 5"),
        (csv([*ROWS, [11, 0, "n/a", 1, 1, 1, 1]]), "'obs_0' is 'n/a' in line 7"),
        (csv([[1, 0, 1, 1, "#REF!", 1, 1], *ROWS]), "'action' in line 2"),
        (csv([[1, 0, 1, 1, 1, "(3.5)", 1]]), "plain number.* got '.3.5.'"),
        (lines({"t": 0, "obs": [x, 1], "action": 1} for x in ["n/a", 1, 2]), "'obs' .*in line 1"),
        ("# Run 7\n" + LOGS["JSON Lines"][1], "line 1 .* '# Run 7'"),
        ("```json\n" + LOGS["JSON Lines"][1], "line 1 .* '```json'"),
        (json.dumps([{"obs": 1, "action": 1}], indent=1)[:-1], "JSON array"),
        ("", "log is empty"),
        (csv(names=[*NAMES[:2], "obs_x", "obs_x_next", *NAMES[4:]]), "--map obs=NAME"),
        (csv(names=list("abcdefg")), "--map obs=x,y"),
        (csv(names=[*NAMES[:4], "move", *NAMES[5:]]), "--map actions=NAME"),
        (csv(names=[*NAMES[:6], "rew"]), "--map rewards=rew"),
        (csv([row[2:6] for row in ROWS], NAMES[2:6]), "--map episode=NAME"),
        (pickle.dumps(ROWS), "Pickles are never read"),
        (b"\x89HDF\r\n\x1a\n cut short", "cannot be read"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_bad_file_is_explained_and_makes_no_store(tmp_path, path, content, told):
    with pytest.raises(dr.DiskReplayError, match=told):
        import_dataset(written(tmp_path / "log", content), path)
    assert not path.exists()


def batch(rows, pack=list):
    return {
        "type": "SampleBatch",
        "eps_id": [row[0] for row in rows],
        "obs": pack(np.array([row[2:4] for row in rows]).tolist()),
        "new_obs": pack([[row[2] + 1, row[3] - 1] for row in rows]),
        "actions": [row[4] for row in rows],
        "rewards": [row[5] for row in rows],
        "dones": [bool(row[6]) for row in rows],
    }


@pytest.mark.parametrize("pack", [list, lambda rows: packed(np.array(rows))])
def test_rllib_episodes_go_on_across_lines(tmp_path, path, pack):
    file = written(tmp_path / "out.json", lines([batch(ROWS[:3], pack), batch(ROWS[3:], pack)]))
    assert import_dataset(file, path)["format"] == "rllib"
    assert_holds_the_rows(path)
    assert column(path, "next_obs")[0] == [[1.5, -2.25], [2.5, -3.25]]


def test_rllib_policies_become_tables(tmp_path, path):
    policies = {"red": batch(ROWS[:2]), "blue": batch(ROWS[2:4])}
    record = {"type": "MultiAgentBatch", "policy_batches": policies}
    assert import_dataset(written(tmp_path / "out.json", lines([record])), path)["tables"] == {
        "red": {"steps": 2, "episodes": 1, "unfinished": 0},
        "blue": {"steps": 2, "episodes": 1, "unfinished": 1},
    }
    assert column(path, "actions", "blue") == [[2, 3]]


class MakesFolder:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_a_packed_column_that_is_no_array_is_refused_and_not_run(tmp_path, path):
    record = batch(ROWS) | {"obs": packed(MakesFolder(tmp_path / "ran"))}
    file = written(tmp_path / "out.json", lines([record]))
    with pytest.raises(dr.DiskReplayError, match="not plain NumPy data"):
        import_dataset(file, path)
    assert list(tmp_path.iterdir()) == [file]


def test_a_pickle_in_an_npz_is_left_out_and_not_run(tmp_path, path):
    np.savez(tmp_path / "a.npz", **ARRAYS, extra=np.array([MakesFolder(tmp_path / "ran")] * 5))
    assert "'extra' is a pickle" in import_dataset(tmp_path / "a.npz", path)["notes"][0]
    assert not (tmp_path / "ran").exists()
    assert_holds_the_rows(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, path, save):
    save(tmp_path / "a.npz", **ARRAYS | {"observations": np.asfortranarray(ARRAYS["observations"])})
    assert import_dataset(tmp_path / "a.npz", path)["format"] == "npz"
    assert_holds_the_rows(path)


def test_d4rl(tmp_path, path):
    report = import_dataset(hdf5(tmp_path / "a.h5", ARRAYS | {"metadata/seed": 3}), path)
    assert report["format"] == "d4rl"
    assert any("'metadata/seed'" in note for note in report["notes"])
    assert_holds_the_rows(path)


def test_zarr_of_diffusion_policy(tmp_path, path):
    root = zarr.open_group(tmp_path / "a.zarr", mode="w")
    root.create_array("data/state", data=ARRAYS["observations"])
    root.create_array("data/action", data=ARRAYS["actions"])
    root.create_array("meta/episode_ends", data=np.array([2, 5]))
    import_dataset(tmp_path / "a.zarr", path)
    assert [each["obs"]["state"].tolist() for each in held(path)] == OBS
    assert column(path, "actions") == [[1, 0], [2, 3, 1]]


def test_robomimic(tmp_path, path):
    names = {"observations": "obs/arm", "terminals": "dones"}
    arrays = {
        f"data/{demo}/{names.get(name, name)}": array[rows]
        for demo, rows in {"demo_2": slice(2), "demo_10": slice(2, 5)}.items()
        for name, array in ARRAYS.items()
    }
    file = hdf5(tmp_path / "a.hdf5", arrays | {"mask/train": np.array([b"demo_10"])})
    assert import_dataset(file, path)["format"] == "robomimic"
    assert [each["obs"]["arm"].tolist() for each in held(path)] == OBS
    assert column(path, "terminateds") == [[False, True], [False, False, True]]
    assert [each["meta"]["masks"] for each in held(path)] == [[], ["train"]]


@pytest.mark.parametrize("way", ["link", "virtual", "raw"])
def test_hdf5_data_in_another_file_is_not_read(tmp_path, path, way):
    other = hdf5(tmp_path / "other.h5", ARRAYS)
    with h5py.File(hdf5(tmp_path / "a.h5", ARRAYS), "a") as root:
        if way == "link":
            root["infos/extra"] = h5py.ExternalLink(other, "rewards")
        elif way == "virtual":
            layout = h5py.VirtualLayout((5,), "f8")
            layout[:] = h5py.VirtualSource(other, "rewards", (5,))
            root.create_virtual_dataset("extra", layout)
        else:
            root.create_dataset("extra", (5,), "u1", external=[(other, 0, 5)])
    with pytest.raises(dr.DiskReplayError, match="leads to another file"):
        import_dataset(tmp_path / "a.h5", path)
    assert not path.exists()


def test_another_store_with_its_tables(tmp_path, path):
    source = fill(tmp_path / "source", [episode(3), episode(2, 1, terminal=False)])
    fill(source, [episode(4, 2)], "demos")
    assert import_dataset(source, path)["format"] == "diskreplay"
    for table in ("default", "demos"):
        assert plain(held(path, table)) == plain(held(source, table))
    with pytest.raises(dr.DiskReplayError, match="imported before"):
        import_dataset(source, path)


def data_files(path):
    """All but the index, in which even a failed import reserves ids."""
    files = filter(os.path.isfile, path.rglob("*"))
    return sorted(file for file in files if file.parent.name not in ("index", "head"))


def interrupt(steps):
    raise KeyboardInterrupt


@pytest.mark.parametrize("failure", ["bad line", "other columns", "interrupt"])
def test_a_failed_import_leaves_the_store_as_it_was(tmp_path, path, failure):
    import_dataset(written(tmp_path / "first.json", lines([batch(ROWS)])), path)
    before, files = plain(held(path)), data_files(path)
    ending = {"bad line": "{", "other columns": lines([batch(ROWS) | {"more": [1] * 5}])}
    file = written(tmp_path / "second.json", lines([batch(ROWS[:2])]) + ending.get(failure, ""))
    with pytest.raises(KeyboardInterrupt if failure == "interrupt" else dr.DiskReplayError):
        import_dataset(file, path, progress=interrupt if failure == "interrupt" else None)
    assert plain(held(path)) == before
    assert data_files(path) == files


def test_an_error_in_the_progress_callback_is_not_blamed_on_the_file(tmp_path, path):
    with pytest.raises(ZeroDivisionError):
        import_dataset(written(tmp_path / "a.csv", csv()), path, progress=lambda steps: steps / 0)
    assert not path.exists()


def test_the_same_content_is_imported_again_only_when_asked(tmp_path, path):
    import_dataset(written(tmp_path / "a.csv", csv()), path)
    with pytest.raises(dr.DiskReplayError, match=r"imported before, as 'a\.csv'"):
        import_dataset(written(tmp_path / "renamed.csv", csv()), path)
    assert column(path, "obs") == OBS
    counts = []
    import_dataset(tmp_path / "renamed.csv", path, again=True, progress=counts.append)
    assert column(path, "obs") == OBS * 2
    assert sum(counts) == 5


def test_a_copy_of_a_store_keeps_shapes_and_dtypes(store, path, tmp_path):
    store.add_episode({"rewards": np.ones((2, 1)), "terminateds": np.uint8([[0], [1]])})
    store.flush()
    import_dataset(path, tmp_path / "copy")
    with dr.open(tmp_path / "copy") as copy:
        assert copy.schema == store.schema
