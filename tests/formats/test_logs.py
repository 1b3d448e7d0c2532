"""Logs give the transitions and values that they hold, or are refused with what settles it."""

import gzip
import io
import itertools
import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests import cli
from tests.formats.common import column, held, plain
from tests.formats.test_importing import lines, transitions, written


def log(folder, text, form="csv"):
    """Spaces separate the rows, and " | " the files."""
    header, _, rows = text.partition(" ")
    (folder := folder / "logs").mkdir()
    for number, part in enumerate(rows.split(" | ")):
        file = written(folder / f"{number}", f"{header} {part} ".replace(" ", "\n"))
        if form == "parquet":
            pq.write_table(pyarrow.csv.read_csv(file), file)
        elif form == "jsonl":
            written(file, lines(pyarrow.csv.read_csv(file).to_pylist()))
    return folder


def refusal(source, path, **options):
    with pytest.raises(dr.DiskReplayError) as raised:
        import_dataset(source, path, **options)
    assert not path.exists()
    return str(raised.value)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("diskreplay.formats.files._PIECE_CHARACTERS", 60)
    monkeypatch.setattr("diskreplay.formats.readers.records._SMALLEST_BLOCK_BYTES", 0)
    monkeypatch.setattr("diskreplay.formats.blocks._BLOCK_BYTES", 600)


E, ES = "episode,obs,action", "episode,step,obs,action"
# A log, the reason for doubt, and the episodes' observations once it is split.
DOUBTFUL = {
    "reused id": (
        f"{E} 0,1,0 0,2,0 1,11,0 1,12,0 0,101,0",
        "comes back",
        [[1, 2], [101], [11, 12]],
    ),
    "reused after one step": (f"{E} 0,1,0 0,2,0 1,11,0 0,101,0", "back", [[1, 2], [101], [11]]),
    "reused in turns": (
        f"{E} 0,1,0 1,11,0 2,21,0 3,31,0 2,22,0 3,32,0 0,101,0",
        "comes back",
        [[1], [101], [11], [21, 22], [31, 32]],
    ),
    "reused in a new file": (f"{E} 0,1,0 0,2,0 | 0,101,0", "new file", [[1, 2], [101]]),
    "reused with steps": (f"{ES} 0,0,1,0 0,1,2,0 | 0,0,101,0", "twice", [[1, 2], [101]]),
    "missing rows": (f"{ES} 0,0,1,0 0,1,2,0 0,50,101,0", "missing", [[1, 2], [101]]),
    "one missing row": ("t,obs,action 0,1,0 2,101,0", "missing", [[1], [101]]),
    "missing before the final row": (f"{ES} 0,0,1,0 0,1,2,0 0,9,101,", "missing", [[1, 2]]),
    "missing ticks": ("t,obs,action .1,1,0 .2,2,0 .3,3,0 .7,9,0", "missing", [[1, 2, 3], [9]]),
    "unnamed environments": ("t,obs,action 0,1,0 0,101,0", "go back", [[1], [101]]),
    "back after a flag": (
        "t,obs,action,timeout 0,1,0,0 1,2,0,0 2,3,0,1 1,9,0,1",
        "go back",
        [[1, 2, 3], [9]],
    ),
    "times fall": ("episode,t,obs,action 0,.1,1,0 0,.5,2,0 0,.2,9,0", "go back", [[1, 2], [9]]),
    "newest first": ("episode,t,obs,action 0,.5,1,0 0,.2,101,0", "go back", [[1], [101]]),
    "no flag ends a file": ("obs,action,timeout 1,0,0 | 101,0,1", "new file", [[1], [101]]),
    "reused by an environment": (
        f"env,{E} 0,0,1,0 0,0,2,0 0,1,6,0 0,0,9,0",
        "back",
        [[1, 2], [9], [6]],
    ),
    "named environments": (f"env,{E} a,0,1,0 b,0,11,0", "--map env=env", [[1], [11]]),
    "another run": ("seed,obs,action,timeout 7,1,0,0 8,101,0,1", "--map env=seed", [[1], [101]]),
    "next_obs differs": ("obs,action,next_obs,done 1,0,2,0 | 9,0,3,1", "new file", [[1], [9]]),
    "one file, no ends": ("obs,action 1,0 2,0", "Nothing tells", [[1, 2]]),
}
CLEAR = {
    "episodes take turns": (
        f"{E} 0,1,0 1,11,0 0,2,0 1,12,0 2,21,0 1,13,0",
        [[1, 2], [11, 12, 13], [21]],
    ),
    "any order with steps": (f"{ES} 0,0,1,0 0,1,2,0 1,0,11,0 | 0,2,3,0", [[1, 2, 3], [11]]),
    "reused after a flag": (f"{E},done 0,1,0,1 1,11,0,1 | 0,101,0,1", [[1], [101], [11]]),
    "environments": ("env,obs,action,done 0,1,0,0 1,11,0,0 0,2,0,1 1,12,0,1", [[1, 2], [11, 12]]),
    "each counts its own": (f"env_id,{ES} 0,0,0,1,0 1,0,0,11,0 0,0,1,2,0", [[1, 2], [11]]),
    "workers' environments": (f"worker,env,{E} 0,0,0,1,0 1,0,0,11,0 0,1,0,6,0", [[1], [11], [6]]),
    "env is a measure": (f"env,{E} .5,0,1,0 .7,0,2,0", [[1, 2]]),
    "every fourth frame": ("t,obs,action 0,1,0 4,2,0 8,3,0 0,11,0", [[1, 2, 3], [11]]),
    "a file an episode": ("obs,action 1,0 2,0 | 11,0", [[1, 2], [11]]),
    "next_obs agrees": ("obs,action,next_obs,done 1,0,2,0 | 2,0,3,1", [[1, 2]]),
    "next_obs alone": ("obs,action,next_obs 1,0,2 2,0,3 11,0,12", [[1, 2], [11]]),
    "episodes of one step": ("t,obs,action 0,1,0 0,11,0 1,12,0", [[1], [11, 12]]),
    "random starts": ("step,obs,action,done 70,1,0,1 40,11,0,1 9,21,0,1", [[1], [11], [21]]),
    "t is a temperature": ("episode,t,obs,action 0,20.5,1,0 0,19.5,2,0 0,22.1,3,0", [[1, 2, 3]]),
    "first column PK": (f"PK,{E} 7,0,1,0", [[1]]),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubtful_transition_is_refused_until_it_is_settled(tmp_path, path, name):
    text, reason, expected = DOUBTFUL[name]
    told = refusal(source := log(tmp_path, text), path)
    assert reason in told
    assert "gaps='split' or --gaps split" in told
    import_dataset(source, path, gaps="split")
    assert column(path, "obs") == expected
    if name != "next_obs differs":
        assert transitions(path) == [p for own in expected for p in itertools.pairwise(own)]


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("name", CLEAR)
def test_a_log_without_a_doubt_needs_no_option(tmp_path, path, name, form):
    import_dataset(log(tmp_path, CLEAR[name][0], form), path)
    assert column(path, "obs") == CLEAR[name][1]


def test_a_readme_is_no_part_of_a_log(tmp_path, path):
    written((source := log(tmp_path, f"{E} 0,1,0")) / "README.md", "# Runs")
    import_dataset(source, path)
    assert column(path, "obs") == [[1]]


def test_the_command_settles_doubts(tmp_path, path):
    text = "agent;t;obs;action;say\n1;0;1.250;0;да\n2;0;0,5;0;a\n1;1;2;0;b\n1;7;3;0;c\n"
    options = ["--gaps", "join", "--encoding", "cp1251", "--decimal", ",", "--map", "env=agent"]
    cli.run("import", written(tmp_path / "log", text.encode("cp1251")), path, *options)
    assert column(path, "obs") == [[1250, 2, 3], [0.5]]
    assert column(path, "t") == [[0, 1, 7], [0]]
    assert column(path, "say")[0][0] == "да"


@given(
    lengths=st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), min_size=1, max_size=3),
    keys=st.sampled_from(["episode", "episode,t", "env", "env,t"]),
    has_final_rows=st.booleans(),
)
def test_a_vector_environments_log(tmp_path_factory, lengths, keys, has_final_rows):
    turns, expected, numbers = [[] for _ in lengths], [], itertools.count()
    for env, own in enumerate(lengths):
        for length, number in zip(own, numbers, strict=False):
            expected.append(list(range(10 * number, 10 * number + length)))
            for t, obs in enumerate(expected[-1]):
                told = {"episode": number, "env": env, "t": t}
                row = {key: told[key] for key in keys.split(",")} | {"obs": obs}
                turns[env].append([row | {"action": 0, "done": t == length - 1}])
            turns[env][-1] += [row | {"obs": obs + 1}] * has_final_rows
    rows = [
        row for turn in itertools.zip_longest(*turns, fillvalue=()) for own in turn for row in own
    ]
    folder = tmp_path_factory.mktemp("vector")
    import_dataset(written(folder / "log", lines(rows)), folder / "store")
    assert column(folder / "store", "obs") == expected
    assert all(("next_obs" in each) == has_final_rows for each in held(folder / "store"))


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (f"{ES} 0,0,1,0 0,2,3,0 0,1,2,", "line 4 of 0 has no action"),
        (f"{E} 0,1,0 0,2,0 1,11,0 1,12,0 0,101,", "comes back"),
        ("obs,action,truncated 0,1,1 | 100,,", "new file"),
        ("t,obs,action,reward 0,0,1,0 1,1,,100", "move the rewards up"),
        ("obs,action,next_obs,done 0,1,,0 1,1,2,1", "next observation is empty in line 2"),
        (f"{E} 0,#REF!,0 | 1,1,0 1,2,0", "'obs' in line 2 of 0 should be a plain number"),
        (f"{E},env_reward 0,1,0,5", "--map rewards=env_reward"),
        (f"{E},ns 0,1,0,{2**60 + 1} 0,2,0,", "would round"),
        (f'{E},say 0,1,0,"a 0,2,0,b', "line 2 of 0 has a quote"),
        (f'{E},say 0,1,0,"a b" 0,,0,c', "'obs' is empty in line 4"),
        (f'{E} 0,"[1,2]",0 0,"[1]",0', "line 3 of 0 does not have the shape (2,)"),
    ],
)
@pytest.mark.usefixtures("small_pieces")
def test_what_no_option_settles_is_explained(tmp_path, path, text, told):
    assert told in refusal(log(tmp_path, text), path)


def test_a_last_step_may_lack_its_next_observation(tmp_path, path):
    import_dataset(log(tmp_path, "obs,action,next_obs,done 0,1,1,0 1,1,,1 5,1,6,1"), path)
    assert ["next_obs" in each for each in held(path)] == [False, True]


def test_a_time_is_stored(tmp_path, path):
    import_dataset(log(tmp_path, "episode,t,obs,action 0,0.0,1,0 0,0.02,2,0 0,0.05,3,0"), path)
    assert column(path, "t") == [[0, 0.02, 0.05]]


@pytest.mark.parametrize(
    ("obs", "rewards", "decimal", "expected"),
    [
        ("0,5", ["1.250", "980", "2.000"], ",", [1250, 980, 2000]),
        ("1", ["1.250", "980", "2.000"], ",", [1250, 980, 2000]),
        ("0,5", ["1.234,5", "-1.234.567"], ",", [1234.5, -1234567]),
        ("0.5", ["1,250", "980"], ".", [1250, 980]),
        ("1", ["1,250", "2,125"], ",", [1.25, 2.125]),
        ("0,5", ["1,250", "980"], None, [1.25, 980]),
        ("0.5", ["1.250", "980"], None, [1.25, 980]),
        ("1", ["1.250", "2.000"], ".", [1.25, 2]),
        ("1", ["1.251", "980", "2.345"], ",", [1251, 980, 2345]),
    ],
)
def test_marks_for_decimals_and_thousands(tmp_path, path, obs, rewards, decimal, expected):
    source = log(
        tmp_path, "episode;obs;action;reward " + " ".join(f"0;{obs};0;{r}" for r in rewards)
    )
    assert decimal is None or "--decimal" in refusal(source, path)
    import_dataset(source, path, decimal=decimal)
    assert column(path, "rewards") == [expected]


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("form", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("encoding", "word"),
    [
        ("cp1251", "влево"),
        ("gbk", "向左走"),
        ("cp1252", "5 €"),
        ("utf-16", "é"),
        ("utf-8-sig", "é"),
    ],
)
def test_text_is_right_or_refused(tmp_path, path, form, encoding, word):
    words = ["a" * 9000, word]
    text = "".join(f'{{"t": {t}, "obs": 0, "action": "{w}"}}\n' for t, w in enumerate(words))
    text = f"t,obs,action\n0,0,{words[0]}\n1,0,{word}" if form == "csv" else text
    source = written(tmp_path / "log", gzip.compress(text.encode(encoding)))
    encoding = None if encoding.startswith("utf") else encoding
    assert encoding is None or "--encoding" in refusal(source, path)
    import_dataset(source, path, encoding=encoding)
    assert column(path, "actions") == [words]


@pytest.mark.parametrize("options", [{"encoding": "zip"}, {"decimal": ";"}, {"gaps": True}])
def test_a_wrong_option_is_named(tmp_path, path, options):
    assert next(iter(options)) in refusal(log(tmp_path, f"{E} 0,1,0"), path, **options)


def test_the_missing_extra_is_named(tmp_path, path, monkeypatch):
    for module in [name for name in sys.modules if name.startswith("pyarrow")]:
        monkeypatch.setitem(sys.modules, module, None)
    assert "diskreplay[parquet]" in refusal(log(tmp_path, f"{E} 0,1,0"), path)


def test_a_package_that_refuses_to_load_is_not_called_missing(tmp_path, path, monkeypatch):
    (tmp_path / "pyarrow.py").write_text("raise ImportError('pyarrow requires NumPy 2.0')")
    monkeypatch.syspath_prepend(tmp_path)
    for module in [name for name in sys.modules if name.startswith("pyarrow")]:
        monkeypatch.delitem(sys.modules, module)
    message = refusal(log(tmp_path, f"{E} 0,1,0"), path)
    assert "is installed, but cannot be imported: pyarrow requires NumPy 2.0" in message


VALUES = {
    "action": [[0.0, 100.0], [1.0, 2.0]],
    "won": [True, False],
    "code": ["007", "1e3"],
    "day": ["2024-03-01", "2024-03-02 10:00:00"],
    "next.reward": [0.5, 2],
}


@pytest.mark.parametrize(
    "more",
    [{}, {"loss": [np.inf, 1.0]}, {"ns": [2**64 - 1, 1]}, {"n.day": ["2024-03-01", "2024-03-02"]}],
)
def test_json_values_keep_their_types(tmp_path, path, more):
    rows = [{"t": t, "obs": t} | {n: own[t] for n, own in (VALUES | more).items()} for t in (0, 1)]
    for row in rows if "n.day" in more else ():
        row["n"] = {"day": row.pop("n.day")}
    import_dataset(written(tmp_path / "log", lines(rows)), path)
    (found,) = held(path)
    for name, values in (VALUES | more).items():
        own = found[{"action": "actions", "next.reward": "rewards"}.get(name, name)].tolist()
        assert repr(own) == repr([0.5, 2.0] if "reward" in name else values)


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize("texts", ["007 1.10", "Yes No", "1 2 none", "42 17 x+1", "[1] [2]"])
def test_typed_text_stays_text(tmp_path, path, form, texts):
    rows = [{"episode": 0, "obs": text, "action": text, "reward": "2"} for text in texts.split()]
    written(tmp_path / "log", lines(rows))
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "log")
    import_dataset(tmp_path / "log", path)
    assert column(path, "obs") == column(path, "actions") == [texts.split()]
    assert column(path, "rewards") == [[2] * len(rows)]


@pytest.mark.parametrize("count", [2, 9])
@pytest.mark.usefixtures("small_pieces")
def test_a_word_among_typed_numbers_is_refused(tmp_path, path, count):
    rows = [{"episode": 0, "obs": obs, "action": 0} for obs in [*range(count), "oops"]]
    assert "got 'oops'" in refusal(written(tmp_path / "log", lines(rows)), path)


def test_between_commas_a_point_is_decimal(tmp_path, path):
    import_dataset(log(tmp_path, f"{E} 0,1.250,0 0,0,0 0,2.500,0"), path)
    assert column(path, "obs") == [[1.25, 0, 2.5]]


@pytest.mark.parametrize("cell", ["[0,5 -1,5]", "[0,5, -1,5]", "(0,5 -1,5)"])
def test_decimal_commas_in_a_list(tmp_path, path, cell):
    source = written(tmp_path / "log", f"episode;obs;action\n0;{cell};[1,2]")
    assert "--decimal" in refusal(source, path)
    import_dataset(source, path, decimal=",")
    assert (column(path, "obs"), column(path, "actions")) == ([[[0.5, -1.5]]], [[[1, 2]]])


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_empty_lists_stay_empty(tmp_path, path, form):
    text = lines([{"t": 0, "obs": 1, "action": 0, "calls": []}])
    text = "t,obs,action,calls\n0,1,0,[]" if form == "csv" else text
    import_dataset(written(tmp_path / "log", text), path)
    assert column(path, "calls") == [["[]"]]


@pytest.mark.parametrize("obs", [None, [None, 1], [[1, None]], {"a": None, "b": 1}])
def test_a_null_in_an_observation_is_refused(tmp_path, path, obs):
    source = written(tmp_path / "log", "\n" + lines([{"obs": obs, "action": 1, "done": True}]))
    assert "in line 2 of log. Fill it in" in refusal(source, path)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_an_observation_may_have_a_list_of_objects(tmp_path, path, form):
    seen = [[], [], [{"id": 1}, {"id": 2}]]
    rows = [{"t": t, "obs": {"at": [t, 0.5], "seen": s}, "action": 0} for t, s in enumerate(seen)]
    written(tmp_path / "log", lines(rows))
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "log")
    import_dataset(tmp_path / "log", path)
    obs = held(path)[0]["obs"]
    assert obs["at"].tolist() == [[0, 0.5], [1, 0.5], [2, 0.5]]
    assert list(map(json.loads, obs["seen"])) == seen


@pytest.mark.parametrize(
    "shown", [str, lambda a: str(a.tolist()), lambda a: str(tuple(a.tolist()))]
)
@pytest.mark.parametrize("shape", [(30,), (2, 3), (2, 1, 2)])
def test_arrays_in_cells(tmp_path, path, shown, shape):
    obs = np.arange(3 * np.prod(shape)).reshape(3, *shape) / 4 - 1
    text = "".join(f'0,"{shown(row)}",{"" if t == 2 else 1}\n' for t, row in enumerate(obs))
    import_dataset(written(tmp_path / "log", f"{E}\n{text}"), path)
    assert column(path, "next_obs") == [obs[1:].tolist()]


@pytest.mark.usefixtures("small_pieces")
def test_types_and_quotes_go_on_across_pieces(tmp_path, path):
    said = ["007"] * 9 + ['a "b",\r\n' * 30 + "c", "d"]
    cells = ['"' + text.replace('"', '""') + '"' for text in said]
    rows = [f"{t // 2},{t},{t if t < 10 else 0.5},{cell}" for t, cell in enumerate(cells)]
    import_dataset(written(tmp_path / "log", "\r\n".join([f"{E},said", *rows])), path)
    assert np.hstack(column(path, "said")).tolist() == said
    assert np.hstack(column(path, "actions")).tolist() == [*range(10), 0.5]


@pytest.mark.parametrize(
    "cell",
    [bytes, lambda file: np.frombuffer(file, np.uint8), lambda file: {"bytes": file, "path": None}],
)
def test_image_files_in_parquet_become_frames(tmp_path, path, cell):
    files = [io.BytesIO() for _ in range(4)]
    for level, file in enumerate(files):
        Image.new("RGB", (16, 8), (50 * level, 0, 0)).save(file, "JPEG")
    cells = [cell(file.getvalue()) for file in files]
    table = {"episode": range(4), "obs.top": cells, "obs.arm": [1.0] * 4, "action": [0] * 4}
    pq.write_table(pa.table(table), tmp_path / "log")
    import_dataset(tmp_path / "log", path)
    frames = [each["obs"]["top"][0] for each in held(path)]
    assert np.array_equal(frames, [np.asarray(Image.open(file)) for file in files])


def test_many_short_episodes_are_stored_as_if_added_one_by_one(tmp_path, path):
    random, rows = np.random.default_rng(0), []
    with dr.open(tmp_path / "added", "a") as store:
        for number, length in enumerate(random.integers(1, 6, 12).tolist()):
            obs = random.integers(2, size=(2, length)).astype(float)  # Some jump, and some do not.
            ends = np.arange(length) == length - 1
            columns = {"obs": obs[0], "next_obs": obs[1], "actions": np.arange(length)}
            columns |= {"rewards": obs[0] + 1, "terminateds": ends & (number % 2 == 0)}
            columns["truncateds"] = ends & (number % 2 == 1)
            store.add_episode(columns, meta={"source": "log", "episode": number})
            rows += [r | {"episode": number} for r in pa.table(columns).to_pylist()]
    import_dataset(written(tmp_path / "log", lines(rows)), path, gaps="join")
    assert plain(held(path)) == plain(held(tmp_path / "added"))
    with dr.open(path) as ours, dr.open(tmp_path / "added") as added:
        assert ours.episodes()["return"].tolist() == added.episodes()["return"].tolist()
    assert cli.facts("verify", path)["ok"]
