"""`copy`, and the commands that choose episodes and versions."""

from unittest import mock

import gymnasium as gym
import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from diskreplay.integrations.gymnasium import Recorder, spaces_of
from diskreplay.offline import split_episodes
from diskreplay.rllib import ReplayBuffer, SampleBatch
from tests import cli
from tests.formats.common import held, plain
from tests.helpers import episode, everything, files, newest_index, run_python, stored
from tests.segment.frames import common as cameras


@pytest.fixture
def filled(store, path):
    for number in range(20):
        store.add_episode(episode(100 * number + np.arange(number % 3 + 2)), {"odd": number % 2})
    store.delete_episodes([0, 5])
    store.tag("early")
    store.add_column("x", lambda own: -own["obs"])
    store.update_meta([3, 4], {"good": True})
    store.update_attrs({"fps": 5})
    store.table("notes", capacity=9).add_episode({"text": ["a"]})
    with dr.Sampler(store, selector=dr.Prioritized(name="Run")) as sampler:
        sampler.update_priorities(sampler.ids(), everything(sampler)["obs"])
    store.flush()
    return path


def test_a_copy_has_the_same_ids_and_all_that_goes_by_them(filled, tmp_path, location):
    target = f"{location}-copy"
    counts, there = [], dr.copy(filled, target)
    assert there["tables"] == {
        "default": {"steps": 35, "episodes": 18},
        "notes": {"steps": 1, "episodes": 1},
    }
    assert dr.verify(target, deep=True)["ok"]
    dr.copy(target, tmp_path / "back", progress=counts.append)
    assert sum(counts) == 36
    with dr.open(filled) as source, dr.open(tmp_path / "back", "a") as copy:
        assert plain(held(copy.path)) == plain(held(filled))
        assert plain(split_episodes(copy, 0.5)) == plain(split_episodes(source, 0.5))
        assert plain(dr.saved_priorities(copy)) == plain(dr.saved_priorities(source))
        assert (copy.attrs, copy.tags, copy.table("notes").capacity) == ({"fps": 5}, {}, 9)
        ours, theirs = (dr.Sampler(each, selector=dr.Shuffled()) for each in (copy, source))
        theirs.sample(3)
        ours.load_state_dict(theirs.state_dict())
        assert plain(ours.sample(20)) == plain(theirs.sample(20))
        assert copy.add_episode(episode([0, 1], x=np.float32([0]))) >= 20


def test_some_episodes_and_columns_of_a_version(filled, tmp_path):
    dr.copy(filled, tmp_path / "a", episodes=[7, 4], columns=["x", "terminateds"], table="default")
    with dr.open(tmp_path / "a") as copy:
        assert (copy.tables, list(copy.schema)) == (["default"], ["terminateds", "x"])
        assert (copy.episodes()["id"].tolist(), stored(copy, "x")[0]) == ([4, 7], [-400, -401])
        assert copy.episodes()["meta"].tolist() == [{"odd": 0, "good": True}, {"odd": 1}]
        assert dr.saved_priorities(copy)["Run"]["priorities"].tolist() == [
            400,
            401,
            700,
            701,
        ]
    dr.copy(filled, tmp_path / "b", version="early")
    assert "x" not in held(tmp_path / "b")[0]
    assert newest_index(tmp_path / "b")["read_features"] == []
    for name in ("store", "b"):
        import_dataset(tmp_path / name, tmp_path / "all", table=name)


@pytest.mark.heavy
@pytest.mark.parametrize("frame_bytes", [1 << 30, 4000], ids=["whole", "in pieces"])
@pytest.mark.parametrize("new", [None, *cameras.CODECS], ids=str)
@pytest.mark.parametrize("old", [None, *cameras.CODECS], ids=str)
def test_codecs(path, tmp_path, old, new, frame_bytes):
    cameras.recorded(path, old, 9, 10, 7, capacity=23)
    with mock.patch("diskreplay.maintenance.rewrite_segments._FRAME_BYTES", frame_bytes):
        dr.copy(path, tmp_path / "copy", codecs={"obs/camera": new})
    ours, theirs = cameras.cameras(tmp_path / "copy"), cameras.cameras(path)
    assert ours.keys() == theirs.keys()
    assert (ours == theirs) == (new in (old, None))
    assert dr.verify(tmp_path / "copy", deep=True)["ok"]
    with dr.open(tmp_path / "copy") as copy:
        assert copy.codecs == ({"obs/camera": new} if new else {})
        assert copy.episodes()["finished"].all()


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"episodes": [4, 5]}, "no live episode with id 5"),
        ({"columns": ["y"]}, "no column 'y'"),
        ({"columns": []}, "at least one"),
        ({"codecs": {"x": dr.Video()}}, "uint8 frames"),
        ({"version": "late"}, "no tag 'late'"),
        ({"table": "other"}, "no table 'other'"),
        ({"progress": lambda _: 1 / 0}, "division"),
    ],
)
def test_a_failed_copy_leaves_nothing(filled, tmp_path, options, told):
    with pytest.raises((dr.DiskReplayError, ZeroDivisionError), match=told):
        dr.copy(filled, tmp_path / "copy", **options)
    assert not (tmp_path / "copy").exists()


def test_a_killed_copy_passes_for_no_store_and_can_be_run_again(filled, tmp_path):
    code = "dr.copy(sys.argv[1], sys.argv[2], progress=lambda _: os._exit(0))"
    run_python(code, filled, target := tmp_path / "copy")
    for use in (dr.open, dr.verify, lambda path: dr.open(path, "a")):
        with pytest.raises(dr.StoreNotFoundError, match="run the copy again"):
            use(target)
    dr.copy(filled, target)
    assert len(dr.open(target)) == len(dr.open(filled))


def test_a_copy_outlasts_a_writer_that_keeps_collecting(store, path, tmp_path, monkeypatch):
    monkeypatch.setattr("diskreplay.write.compaction._MOST_MERGED", 1)
    reported = []

    def replace_all(steps):
        reported.append(steps)
        for _ in range(3):
            store.add_episode({"obs": [len(reported)]})
            store.flush()
        store.resize(3)
        dr.gc(path, grace=0)

    replace_all(0)
    dr.copy(path, tmp_path / "copy", progress=replace_all)
    store.refresh()
    assert (stored(dr.open(tmp_path / "copy")), sum(reported), store.tags) == ([[2]] * 3, 3, {})


def test_a_copy_keeps_out_writers_that_cannot_count_for_its_limiter(store, path, tmp_path):
    for table in (store, store.table("other")):
        table.add_episode({"obs": [0]})
        dr.RateLimiter(table, samples_per_step=1, min_steps=1, slack=8)
    store.flush()
    dr.copy(path, tmp_path / "copy", table="default")
    index = newest_index(tmp_path / "copy")
    assert index["write_features"] == ["counting"]
    assert "other" not in str(index)


def test_a_copy_overwrites_nothing(filled, tmp_path):
    dr.copy(filled, tmp_path / "copy")
    before = files(tmp_path)
    for target, told in [("copy", "a store already"), ("store/x", "within"), (".", "other things")]:
        with pytest.raises(dr.DiskReplayError, match=told):
            dr.copy(filled, tmp_path / target)
    assert files(tmp_path) == before


def test_the_environment_comes_along_while_it_describes_the_columns(store, path, tmp_path):
    (env := Recorder(gym.make("CartPole-v1"), store)).reset()
    env.step(0)
    env.close()
    dr.copy(path, tmp_path / "a")
    dr.copy(path, tmp_path / "b", columns=["actions"])
    with dr.open(tmp_path / "a") as whole, dr.open(tmp_path / "b") as part:
        assert spaces_of(whole) == spaces_of(store)
        assert list(part.environment) == ["id", "action_space"]


def test_terminal_states_outlast_a_choice_of_columns(store, path, tmp_path):
    store.add_episode({"obs": [0, 1, 2], "actions": [0, 1], "terminateds": [False, True]})
    store.flush()
    dr.copy(path, tmp_path / "part", columns=["obs"])
    import_dataset(tmp_path / "part", tmp_path / "imported")
    batch = everything(dr.Sampler(dr.open(tmp_path / "imported"), dr.Transitions(gamma=0.5)))
    assert (batch["discounts"].tolist(), "actions" in batch) == ([0.5, 0], False)


def test_a_buffer_of_rllib_is_copied_whole(path, tmp_path):
    with ReplayBuffer(10, path=path) as buffer:
        for number in range(4):
            buffer.add(SampleBatch({"obs": np.full(3, number)}))
        expected = len(buffer), buffer.stats()["added_count"]
    dr.copy(path, tmp_path / "copy")
    with ReplayBuffer(10, path=tmp_path / "copy") as buffer:
        assert (len(buffer), buffer.stats()["added_count"]) == expected
        assert set(buffer.sample(50)["obs"]) == {1, 2, 3}
    with pytest.raises(dr.DiskReplayError, match="RLlib"):
        dr.copy(path, tmp_path / "part", columns=["obs"])


@pytest.mark.parametrize(
    ("flags", "firsts"),
    [
        ("--meta good=true", [300, 400]),
        ("--ids 2,3 --ids 8 --min-length 3", [200, 800]),
        ("--version early --max-return 1 --meta odd=1", [300, 900, 1500]),
    ],
)
def test_copy_and_export_take_the_same_choices(filled, tmp_path, flags, firsts):
    cli.run("copy", filled, tmp_path / "copy", *flags.split(), "--columns", "obs,rewards")
    cli.run("export", filled, tmp_path / "a.parquet", *flags.split())
    import_dataset(tmp_path / "a.parquet", tmp_path / "back")
    for name in ("copy", "back"):
        assert [each["obs"][0] for each in held(tmp_path / name)] == firsts
    assert "No episode" in cli.run("copy", filled, tmp_path / "no", "--min-length", 9, status=2)


@pytest.mark.parametrize(
    "command", ["info", "show 3", "report", "estimate --capacity 9", "episodes"]
)
def test_reading_commands_take_a_version(filled, command):
    name, *flags = command.split()
    with dr.open(filled) as store:
        number = store.tags["early"]
    by_tag, by_number = (cli.facts(name, filled, *flags, "--version", v) for v in ("early", number))
    assert by_tag == by_number != cli.facts(name, filled, *flags)
    assert "no tag" in cli.run(name, filled, *flags, "--version", "late", status=2)


def test_a_copy_has_no_returns_without_rewards_and_takes_any_id_of_its_source(filled, tmp_path):
    ids = dr.open(filled).episodes()["id"]
    dr.copy(filled, tmp_path / "copy", columns=["obs"], episodes=ids[:1])
    with dr.open(tmp_path / "copy") as copy:
        assert copy.episodes()["return"].tolist() == [0]
        assert len(dr.Sampler(copy, dr.Windows(1), episodes=ids)) == len(copy)
