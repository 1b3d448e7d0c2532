"""`add_column`. test_against_model.py has its values under any history."""

import os
import pty
import subprocess
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import diskreplay as dr
from tests import cli
from tests.helpers import (
    episode,
    everything,
    files,
    rows,
    segment_files,
    start_python,
    stored,
)
from tests.segment.frames import common as cameras


@pytest.fixture
def filled(store):
    for obs in ([0, 1, 2], [10, 11, 12, 13]):
        store.add_episode(episode(obs), {"first": obs[0]})
        store.flush()
    return store


def double(ep):
    return ep["obs"] * 2


def test_only_the_new_column_is_written_and_all_else_stays(location):
    cameras.recorded(location, dr.Video(), 40, 50)
    with dr.open(location, "a") as store:
        with dr.Sampler(store, selector=dr.Prioritized(name="run")) as sampler:
            sampler.update_priorities(ids := sampler.ids(), np.arange(90))
        store.tag("before")
        frames, size, seen, counts = cameras.cameras(location), store.stats()["disk_bytes"], [], []

        def compute(ep):
            seen.append(list(ep["obs"]))
            return {
                "n": ep["obs"]["state"] + 0.5,
                "word": list(map(str, ep["obs"]["state"])),
            }

        store.add_column("extra", compute, columns=["obs/state"], progress=counts.append)
        assert (seen, counts) == ([["state"]] * 2, [40, 50])
        assert store.stats()["disk_bytes"] - size < 12_000 < size
        batch = dr.Sampler(store).get(ids)
        assert batch["extra"]["n"].tolist() == (batch["obs"]["state"] + 0.5).tolist()
        assert batch["extra"]["word"].tolist() == list(map(str, batch["obs"]["state"]))
        assert dr.saved_priorities(store)["run"]["priorities"].tolist() == list(range(90))
    assert cameras.cameras(location) == frames
    assert dr.verify(location, deep=True)["ok"]
    with dr.open(location, version="before") as old:
        assert "extra" not in old.schema


def test_new_rewards_reach_returns_and_running_samplers_but_no_tag(filled, path):
    filled.tag("before")
    follower = dr.open(path, follow=0)
    views = dr.Transitions(n_step=3, gamma=1), dr.Windows(1, returns_to_go=True)
    samplers = [dr.Sampler(each, view) for each in (filled, follower) for view in views]
    ahead = samplers[0].batches(50, prefetch=4)
    assert next(ahead)["rewards"].max() == 3
    assert [len(everything(each)["ids"]) for each in samplers] == [5] * 4
    filled.add_column("rewards", lambda ep: ep["obs"] + 100, replace=True)
    assert next(ahead)["rewards"].min() > 100
    for sampler, key in zip(samplers, ["rewards", "returns_to_go"] * 2, strict=True):
        assert everything(sampler)[key].ravel().tolist() == [201, 101, 333, 223, 112]
    assert follower.episodes()["return"].tolist() == [201, 333]
    assert cli.facts("episodes", path, "--min-return", 300)["matching"] == 1
    follower.close()
    dr.compact(path)
    dr.gc(path, grace=0)
    with dr.open(path) as merged, dr.open(path, version="before") as old:
        assert merged.episodes()["return"].tolist() == [201, 333]
        assert (old.episodes()["return"].tolist(), stored(old, "rewards")[0]) == ([2, 3], [1, 1])


@given(lengths=st.lists(st.integers(1, 3), min_size=1, max_size=5), capacity=st.integers(3, 30))
def test_a_part_of_obs_gets_its_next_observations(tmp_path_factory, lengths, capacity):
    with dr.open(tmp_path_factory.mktemp("store"), "a", capacity=capacity) as store:
        start = 0
        for length in lengths:
            for stream in (0, 1):
                steps = rows(100 * stream + np.arange(start, start + length + 1))
                store.add(steps | {n: {"x": steps[n]} for n in ("obs", "next_obs")}, stream)
            start += length
            store.flush()

        def compute(ep):
            return -np.append(ep["obs"]["x"], ep["next_obs"]["x"][-1])

        store.add_column("obs/y", compute)
        for _ in range(2):
            batch = everything(dr.Sampler(store))
            assert len(batch["ids"]) == min(2 * start, capacity)
            for name in ("obs", "next_obs"):
                assert batch[name]["y"].tolist() == (-batch[name]["x"]).tolist()
            dr.compact(store.path)
            store.refresh()


def fails_at_the_second(ep):
    return ep["obs"] if len(ep["obs"]) == 2 else 1 / 0


@pytest.mark.parametrize(
    ("name", "compute", "options", "told"),
    [
        (
            "x",
            lambda ep: ep["obs"][:2],
            {},
            "episode 1, 'x' needs a row for each of its 3 steps",
        ),
        (
            "x",
            lambda ep: np.eye(len(ep["obs"])),
            {},
            r"episode 1: 'x' has shape \(2,\)",
        ),
        ("x", lambda ep: None, {}, "returned None"),
        ("x", lambda ep: {}, {}, "at least one array"),
        ("x", fails_at_the_second, {}, "division by zero"),
        ("x", [1, 2], {}, "must be a function"),
        ("x", double, {"columns": ["nothing"]}, "no column 'nothing'"),
        ("x", double, {"replace": True}, "no column 'x' to replace"),
        ("rewards", double, {}, "replace=True"),
        (
            "rewards",
            lambda ep: ["a"] * len(ep["obs"]),
            {"replace": True},
            "rewards",
        ),
        ("obs", double, {"replace": True}, "one for its final observation"),
        ("obs/x", double, {}, "'obs' is no dict"),
        ("terminateds", double, {"replace": True}, "where episodes end"),
        ("next_obs", double, {}, "stored as 'obs'"),
        ("priorities", double, {}, "update_priorities"),
    ],
)
def test_a_failure_changes_nothing(filled, path, name, compute, options, told):
    before = files(path)
    with pytest.raises((dr.DiskReplayError, ZeroDivisionError), match=told):
        filled.add_column(name, compute, **options)
    assert files(path) == before


def test_a_part_of_obs_is_refused_at_a_discontinuity(store):
    store.add_episode({"obs": {"x": [0, 5]}, "next_obs": {"x": [1, 6]}})
    with pytest.raises(dr.SchemaError, match="not the next step's obs"):
        store.add_column("obs/y", lambda ep: np.zeros(3))


def test_later_adds_need_the_column_and_streams_keep_their_meta(filled):
    filled.begin_episode({"task": "push"})
    filled.add(rows([20, 21]))
    filled.add_column("x", double)
    with pytest.raises(dr.SchemaError, match="missing: 'x'"):
        filled.add(rows([21, 22]))
    filled.add(rows([21, 22], x=np.float32([42])))
    assert stored(filled, "x") == [[0, 2], [20, 22, 24], [40, 42]]
    assert filled.episodes()["meta"][2:].tolist() == [{"task": "push"}]


@pytest.mark.parametrize("seconds", [0, 100], ids=["noticed early", "at the commit"])
def test_steps_that_others_add_meanwhile_stop_it(filled, path, seconds):
    calls = []

    def compute(ep):
        if not calls:
            with dr.open(path, "a") as other:
                other.add_episode(episode([20, 21]))
        calls.append(ep)
        return ep["obs"]

    with (
        mock.patch("diskreplay.store.add_column._SECONDS_BETWEEN_LOOKS", seconds),
        pytest.raises(dr.SchemaError, match=r"column 'x' was not written .* steps were added"),
    ):
        filled.add_column("x", compute)
    assert len(calls) == (2 if seconds else 1)
    assert ("x" in filled.schema, len(filled)) == (False, 6)


def merge_and_run_gc(other):
    dr.compact(other.path)
    dr.gc(other.path, grace=0)


@pytest.mark.parametrize("moment", ["computing", "committing"])
@pytest.mark.parametrize(
    ("act", "expected"),
    [
        (merge_and_run_gc, [[0, 2], [20, 22, 24]]),
        (lambda other: other.delete_episodes([0]), [[20, 22, 24]]),
        (lambda other: other.resize(2), [[22, 24]]),
        (lambda other: other.update_meta([0], {"a": 1}), [[0, 2], [20, 22, 24]]),
        (lambda other: other.add_column("y", double), "column 'y' .* was added"),
        (lambda other: other.restore("now"), "restored"),
    ],
)
def test_other_changes_meanwhile(filled, path, moment, act, expected):
    filled.tag("now")
    pending, commit = [act], dr.store.uncommitted_files.commit

    def meddle(when):
        if when == moment and pending:
            with dr.open(path, "a") as other:
                pending.pop()(other)

    def add():
        with mock.patch(
            "diskreplay.store.uncommitted_files.commit",
            lambda *given: meddle("committing") or commit(*given),
        ):
            filled.add_column("x", lambda ep: meddle("computing") or double(ep))

    if isinstance(expected, str):
        with pytest.raises(dr.SchemaError, match=f"column 'x' was not written .*{expected}"):
            add()
    else:
        add()
        assert stored(filled, "x") == expected
    assert dr.verify(path)["ok"]


def test_a_reader_that_stays_never_mixes_versions(filled, path):
    def run_gc():
        dr.compact(path)
        dr.gc(path, grace=0)
        reader._handle.store_reader.files.close()

    with dr.open(path, cache=0) as reader:
        filled.add_column("x", double)
        filled.add_episode(episode([20, 21], x=np.float32([40])))
        filled.flush()
        run_gc()
        assert ("x" in reader.episode(0), stored(reader, "rewards")[0]) == (False, [1, 1])
        filled.add_column("rewards", double, replace=True)
        filled.delete_episodes(filled.episodes()["id"][-1:])
        run_gc()
        with pytest.raises(OSError, match="are gone"):
            reader.episode(0)
        reader.refresh()
        assert stored(reader, "rewards")[0] == [0, 2]


def test_a_replaced_patch_is_collected(filled, path):
    for factor in (2, 3, 4):
        filled.add_column("x", lambda ep, n=factor: ep["obs"] * n, replace=factor > 2)
    dr.gc(path, grace=0)
    assert (len(segment_files(path)), stored(filled, "x")[0]) == (4, [0, 4])


@pytest.mark.parametrize("damage", ["a chunk", "missing"])
def test_a_damaged_patch_is_named_and_costs_only_its_episodes(filled, path, damage):
    filled.tag("before")
    before = segment_files(path)
    filled.add_column("x", double)
    filled.close()
    (name,) = (e.patches[0].name for e in filled._handle.reader.state.segments if e.steps == 2)
    data = (path / name).read_bytes()
    (path / name).unlink()
    if damage == "a chunk":
        at = data.index(b"\x28\xb5\x2f\xfd") + 12
        (path / name).write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    with pytest.raises(dr.CorruptionError, match=name), dr.open(path) as store:
        store.episode(0)
    assert [(each["file"], each["episodes"]) for each in dr.verify(path)["damage"]] == [(name, [0])]
    dr.repair(path, apply=True)
    assert dr.verify(path)["ok"]
    assert list((path / "damaged").rglob(before[0].name))
    with dr.open(path) as store, dr.open(path, version="before") as old:
        assert (stored(store, "x"), len(old)) == ([[20, 22, 24]], 5)


@pytest.mark.parametrize("is_whole", [True, False], ids=["landed", "killed half way"])
def test_a_lost_index_is_rebuilt_with_all_patches_or_none(filled, path, is_whole):
    filled.resize(4)
    filled.resize(None)
    filled.add_column("rewards", lambda ep: ep["obs"] + 100, replace=True)
    filled.close()
    if not is_whole:
        (path / filled._handle.reader.state.segments[-1].patches[0].name).unlink()
    for file in [*path.glob("index/*"), *path.glob("head/*")]:
        file.unlink()
    dr.repair(path, apply=True, guess=True)
    with dr.open(path) as store:
        # The step that was evicted has no new value, so it must not come back with a blank one.
        expected = [[101], [110, 111, 112]] if is_whole else [[1, 1], [1, 1, 1]]
        assert stored(store, "rewards") == expected
        assert store.episodes()["return"].tolist() == list(map(sum, expected))


def test_a_terminal_shows_progress(filled, path):
    code = 'dr.open(sys.argv[1], "a").add_column("[x]", lambda own: time.sleep(0.2) or own["obs"])'
    terminal, other_end = pty.openpty()
    with (
        mock.patch.dict(os.environ, TERM="xterm"),
        start_python(code, path, stderr=other_end, stdin=subprocess.DEVNULL) as process,
    ):
        assert process.wait() == 0
    shown = os.read(terminal, 1 << 16)
    assert b"'[x]'" in shown
    assert b"40%" in shown
    for each in (terminal, other_end):
        os.close(each)


@pytest.mark.parametrize("has_noticed", [False, True])
def test_steps_that_are_set_aside_do_not_mislead_a_repair(filled, path, has_noticed):
    with dr.open(path, "a", flush_every=None) as late:
        late.add(rows([20, 21]))
        filled.add_column("rewards", double, replace=True)
        dr.compact(path)
        before = segment_files(path)
        if has_noticed:
            late.refresh()
        with pytest.raises(dr.SchemaError):
            late.flush()
    assert len(set(segment_files(path)) - set(before)) == 1
    max((path / "index").iterdir()).write_text("")
    dr.repair(path, apply=True)
    assert stored(dr.open(path), "rewards") == [[0, 2], [20, 22, 24]]


def test_no_batch_that_was_read_ahead_has_the_old_values(filled, path):
    with dr.open(path, follow=0) as reader:
        batches = dr.Sampler(reader).batches(8, prefetch=3)
        next(batches)
        filled.add_column("rewards", double, replace=True)
        batch = next(batches)
    assert (batch["rewards"] == 2 * batch["obs"]).all()


def test_lossless_frames_in_place_of_lossy_ones_are_announced(path):
    with dr.open(path, "a", codecs={"camera": dr.Jpeg()}) as store:
        store.add_episode({"camera": np.zeros((2, 16, 16, 3), np.uint8)})
        with pytest.warns(UserWarning, match="'camera' are stored without loss"):
            store.add_column("camera", lambda ep: ep["camera"] + 1, replace=True)


def test_a_missing_next_obs_is_explained(store):
    store.add_episode({"obs": [0, 1], "actions": [0, 0]})
    with pytest.raises(KeyError, match="its final observation is stored"):
        store.add_column("x", lambda ep: ep["next_obs"])
