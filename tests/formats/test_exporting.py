"""Exports are read by the formats' own libraries, and come back equal."""

import errno
import os
from unittest import mock

import h5py
import minari
import numpy as np
import pyarrow.parquet
import pytest
import zarr
from hypothesis import example, given, settings
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.errors import StorageError
from diskreplay.formats import blocks, export_dataset, import_dataset
from diskreplay.offline import scanning
from diskreplay.store.store import handle_of
from diskreplay.write.table_writer import EpisodePart
from diskreplay.write.writer import Writer
from tests.formats.common import episode, fill, held, minari_reads_frames, plain

FORMATS = ["minari", "d4rl", "zarr", "npz", "parquet"]
EPISODES = [episode(4, 0), episode(1, 1, terminal=False), episode(3, 2)]
FLAT = {
    name: np.concatenate([each[name] for each in EPISODES])
    for name in ("actions", "rewards", "terminateds", "truncateds")
} | {
    "obs": np.concatenate([each["obs"][:-1] for each in EPISODES]),
    "next_obs": np.concatenate([each["obs"][1:] for each in EPISODES]),
}


def nested(random, rows):
    return {
        "frame": random.integers(0, 256, (rows, 32, 32, 3), np.uint8),
        "arm": (random.random((rows, 2)), random.random(rows) > 0.5),
        "mission": np.array([f"gå {row}" for row in range(rows)], object),
    }


def with_extras(columns):
    length = len(columns["actions"])
    return columns | {
        "infos": [{"lives": row, "why": {"text": "é"}} if row else {} for row in range(length)],
        "logp": np.linspace(-1, 0, length, dtype=np.float16),
        "rewards": columns["rewards"].astype(np.float64),
    }


KINDS = {
    "plain": EPISODES,
    "nested": [episode(3, 0, obs=nested), episode(2, 1, obs=nested)],
    "extras": list(map(with_extras, EPISODES)),
    "no final obs": [each | {"obs": each["obs"][:-1]} for each in EPISODES],
    "no rewards": [{k: v for k, v in each.items() if k != "rewards"} for each in EPISODES],
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    return {kind: fill(folder / kind, episodes) for kind, episodes in KINDS.items()}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", FORMATS)
def test_a_round_trip_keeps_values_and_dtypes(stores, tmp_path, path, format, kind):
    repeats = (format, kind) == ("minari", "no final obs")
    report = export_dataset(stores[kind], tmp_path / "out", format=format, repeat_final_obs=repeats)
    assert import_dataset(tmp_path / "out", path)["format"] == format
    expected = held(stores[kind])
    assert report["episodes"] == len(expected)
    assert report["steps"] == sum(len(each["actions"]) for each in expected)
    if kind == "no rewards" and format in ("minari", "d4rl"):
        assert "zeros" in report["notes"][0]
        expected = [e | {"rewards": np.zeros(len(e["actions"]), np.float32)} for e in expected]
    assert plain(held(path)) == plain(expected)


@pytest.mark.parametrize(
    "kind", ["plain", pytest.param("nested", marks=minari_reads_frames), "extras"]
)
def test_minari_reads_its_export(stores, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    export_dataset(stores[kind], tmp_path / "ours-v0", format="minari")
    dataset = minari.load_dataset("ours-v0")
    assert dataset.total_steps == sum(len(each["actions"]) for each in KINDS[kind])
    for theirs, ours in zip(dataset.iterate_episodes(), KINDS[kind], strict=True):
        obs = ours["obs"]
        if kind == "nested":
            obs = obs | {"mission": obs["mission"].tolist()}
        assert plain(theirs.observations) == plain(obs)
        got = [theirs.actions, theirs.rewards, theirs.terminations, theirs.truncations]
        names = ["actions", "rewards", "terminateds", "truncateds"]
        assert plain(got) == plain([ours[name] for name in names])


def test_minari_gets_no_invented_observation_to_bootstrap_from(stores, tmp_path):
    source, target = stores["no final obs"], tmp_path / "out"
    with dr.open(source) as store:
        first, truncated, last = store.episodes()["id"]
    with pytest.raises(dr.DiskReplayError, match=f"Episode {truncated} is not terminal"):
        export_dataset(source, target, format="minari")
    assert not list(tmp_path.iterdir())
    assert export_dataset(source, target, format="minari", episodes=[first, last])["steps"] == 7


def test_h5py_reads_a_d4rl_export(stores, tmp_path):
    export_dataset(stores["plain"], tmp_path / "out.hdf5")
    names = {
        "obs": "observations",
        "next_obs": "next_observations",
        "terminateds": "terminals",
        "truncateds": "timeouts",
    }
    with h5py.File(tmp_path / "out.hdf5") as root:
        assert plain({name: root[names.get(name, name)][:] for name in FLAT}) == plain(FLAT)


def test_zarr_reads_its_export(stores, tmp_path):
    export_dataset(stores["plain"], tmp_path / "out.zarr")
    root = zarr.open_group(tmp_path / "out.zarr", mode="r")
    assert root["meta/episode_ends"][:].tolist() == [4, 5, 8]
    got = {name: root["data/" + name.replace("actions", "action")][:] for name in FLAT}
    assert plain(got) == plain(FLAT)


def test_numpy_reads_an_npz_export(stores, tmp_path):
    export_dataset(stores["plain"], tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as arrays:
        assert arrays["episode_ends"].tolist() == [4, 5, 8]
        assert plain({name: arrays[name] for name in FLAT}) == plain(FLAT)


def test_pyarrow_reads_a_parquet_export(stores, tmp_path):
    export_dataset(stores["plain"], tmp_path / "out.parquet")
    got = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert got["timestep"] == [0, 1, 2, 3, 0, 0, 1, 2]
    assert {name: got[name] for name in FLAT} == {name: c.tolist() for name, c in FLAT.items()}


@pytest.mark.parametrize("format", FORMATS)
def test_an_unfinished_episode_is_kept_or_noted(tmp_path, path, format):
    with dr.open(tmp_path / "source", "a") as store:
        store.add({name: values[:7] for name, values in FLAT.items()})
    notes = export_dataset(tmp_path / "source", tmp_path / "out", format=format)["notes"]
    import_dataset(tmp_path / "out", path)
    expected = held(tmp_path / "source")
    assert not expected[-1]["finished"]
    if format not in ("minari", "parquet"):
        assert "This format does not mark unfinished episodes." in notes
        expected[-1]["finished"] = True
        expected[-1]["truncateds"] = np.array([False, format == "d4rl"])
    assert plain(held(path)) == plain(expected)


@pytest.mark.parametrize("format", ["zarr", "npz", "parquet"])
def test_columns_with_other_tools_names_keep_them(tmp_path, path, format):
    own = {"rew": np.arange(3), "discount": np.ones(3), "observation": np.arange(3) * 2}
    own |= {"indices": np.arange(3), "acts": np.arange(3), "episode_starts": np.ones(3)}
    source = fill(tmp_path / "source", [{"obs": np.zeros((4, 2)), **own}])
    export_dataset(source, tmp_path / "out", format=format)
    import_dataset(tmp_path / "out", path)
    assert plain(held(path)) == plain(held(source))


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("npz", "episode_ends"),
        ("npz", "episode_metas"),
        ("d4rl", "episode_metas"),
        ("d4rl", "terminals"),
        ("parquet", "timestep"),
        ("zarr", "action"),
        ("zarr", "infos_json"),
        ("zarr", ".."),
    ],
)
def test_a_name_that_the_format_needs_is_refused(tmp_path, path, format, name):
    fill(path, [episode(2) | {name: np.arange(2)}])
    with pytest.raises(dr.DiskReplayError, match="column name"):
        export_dataset(path, tmp_path / "out", format=format)
    assert list(tmp_path.iterdir()) == [path]


def test_an_export_overwrites_nothing(stores, tmp_path):
    (tmp_path / "out.npz").write_text("mine")
    with pytest.raises(dr.DiskReplayError, match="there already"):
        export_dataset(stores["plain"], tmp_path / "out.npz")
    assert (tmp_path / "out.npz").read_text() == "mine"


def test_an_unknown_suffix_asks_for_a_format(stores, tmp_path):
    with pytest.raises(dr.DiskReplayError, match=r"format.*minari"):
        export_dataset(stores["plain"], tmp_path / "out.bin")


@pytest.mark.heavy
@pytest.mark.parametrize("format", FORMATS)
def test_episodes_larger_than_the_blocks_that_are_held_in_memory(tmp_path, path, format):
    def frames(random, rows):
        return np.repeat(random.integers(0, 256, (rows, 1, 256), np.uint8), 256, axis=1)

    source = fill(tmp_path / "source", [episode(n, n, obs=frames) for n in (2, 270, 3)])
    export_dataset(source, tmp_path / "out", format=format)
    import_dataset(tmp_path / "out", path)
    for got, expected in zip(held(path), held(source), strict=True):
        assert got.keys() == expected.keys()
        assert [name for name in got if not np.array_equal(got[name], expected[name])] == []


@pytest.mark.parametrize("format", FORMATS)
def test_only_some_episodes_have_a_final_observation(tmp_path, path, format):
    source = fill(tmp_path / "source", [EPISODES[0], KINDS["no final obs"][2]])
    notes = export_dataset(source, tmp_path / "out", format=format)["notes"]
    assert "final observation" in notes[0]
    import_dataset(tmp_path / "out", path)
    assert plain(held(path)) == plain(held(source))


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_has_only_the_live_episodes_of_its_table(tmp_path, path, format):
    source = fill(fill(tmp_path / "source", EPISODES[:1]), EPISODES, "demos")
    with dr.open(source, "a", table="demos") as store:
        store.delete_episodes(store.episodes()["id"][1:2])
        store.resize(5)
    report = export_dataset(source, tmp_path / "out", format=format, table="demos")
    assert report["notes"] == ["Only table 'demos' was exported."]
    import_dataset(tmp_path / "out", path, table="copy")
    assert plain(held(path, "copy")) == plain(held(source, "demos"))


def test_only_what_shrinks_is_compressed(store, path, tmp_path):
    noise = np.random.default_rng(0).normal(size=(3001, 9)).astype(np.float32)
    store.add_episode({"obs": np.zeros((3001, 8, 8), np.uint8), "actions": noise[1:]})
    store.flush()
    for suffix in ("npz", "h5", "zarr"):
        export_dataset(path, tmp_path / f"a.{suffix}")
    with np.load(tmp_path / "a.npz") as arrays:
        assert [arrays.zip.getinfo(f"{n}.npy").compress_type for n in ("obs", "actions")] == [8, 0]
        assert np.array_equal(arrays["actions"], noise[1:])
    with h5py.File(tmp_path / "a.h5") as root:
        assert [root[name].compression for name in ("observations", "actions")] == ["gzip", None]
        assert np.array_equal(root["actions"], noise[1:])
    group = zarr.open_group(tmp_path / "a.zarr/data", mode="r")
    assert [len(group[name].compressors) for name in ("obs", "action")] == [1, 0]
    assert np.array_equal(group["action"], noise[1:])


@pytest.mark.parametrize("format", ["d4rl", "zarr", "npz", "parquet", "store"])
def test_short_episodes_come_back_equal_in_few_adds(path, tmp_path, format):
    """Some lack their final observation, and one has a jump."""
    episodes = [episode(3, seed, terminal=seed % 3 == 0) for seed in range(30)]
    for lacking in episodes[10:20]:
        lacking["obs"] = lacking["obs"][:-1]
    episodes[5] |= {"obs": episodes[5]["obs"][:-1], "next_obs": episodes[6]["obs"][:-1]}
    source = fill(path, episodes)
    if format != "store":
        export_dataset(path, source := tmp_path / "exported", format=format)
    with mock.patch.object(Writer, "add", autospec=True, side_effect=Writer.add) as add:
        import_dataset(source, tmp_path / "back")
    assert add.call_count < 10
    assert plain(held(tmp_path / "back")) == plain(held(path))


def transitions(path):
    """Of each step whose next observation is known, with its episode's meta."""
    with dr.open(path) as store:
        sampler = dr.Sampler(store, selector=dr.Shuffled(), extras=["meta/seed"])
        batch = sampler.sample(2 * len(store))
    seeds = batch["meta"]["seed"].tolist()
    return set(zip(seeds, batch["obs"]["x"].tolist(), batch["next_obs"]["x"].tolist(), strict=True))


@settings(max_examples=settings.default.max_examples // 4)
@given(
    format=st.sampled_from(["d4rl", "zarr", "npz", "parquet", "store"]),
    # For each episode: whether each step but the last leads elsewhere, and if the last is known.
    episodes=st.lists(
        st.tuples(st.lists(st.booleans(), min_size=1, max_size=4), st.booleans()),
        min_size=1,
        max_size=6,
    ),
    block_rows=st.sampled_from([1, 3, 100]),
)
@example(format="npz", episodes=[([True, False], False)] * 4, block_rows=100)
@example(format="parquet", episodes=[([False, True], False)] * 4, block_rows=100)
@example(format="store", episodes=[([True, False], False)] * 2, block_rows=100)
@example(format="store", episodes=[([True, False, True], False)], block_rows=3)
def test_a_differing_next_obs_comes_back_without_a_final_one(
    tmp_path_factory, format, episodes, block_rows
):
    folder = tmp_path_factory.mktemp("jumps")
    with dr.open(source := folder / "store", "a") as store:
        writer = handle_of(store).writer()
        for seed, (jumps, has_final_obs) in enumerate(episodes):
            for t, jump in enumerate([*jumps, False]):  # As an import of a log adds them.
                is_last = t == len(jumps)
                step = {"obs": {"x": [t], "name": ["a"]}, "actions": [0], "truncateds": [is_last]}
                if has_final_obs or not is_last:
                    step["next_obs"] = {"x": [t + 1 + 50 * jump], "name": ["a"]}
                writer.add_episode(step, {"seed": seed}, EpisodePart(0, is_last))
    with (
        mock.patch.object(scanning, "_rows_per_block", return_value=block_rows),
        mock.patch.object(blocks, "_rows_at_once", return_value=block_rows),
    ):
        if format != "store":
            export_dataset(source, source := folder / "exported", format=format)
        report = import_dataset(source, folder / "back")
    steps = sum(len(jumps) + 1 for jumps, _ in episodes)
    assert report["tables"]["default"] == {
        "steps": steps,
        "episodes": len(episodes),
        "unfinished": 0,
    }
    assert transitions(folder / "back") == transitions(folder / "store")


def test_obs_may_be_edited_in_parquet_whose_next_obs_only_repeats_it(path, tmp_path):
    fill(path, 5 * [{"obs": [1.0, 2.0], "actions": [0, 0]}])
    export_dataset(path, file := tmp_path / "a.parquet")
    table = pyarrow.parquet.read_table(file)
    pyarrow.parquet.write_table(
        table.drop_columns("obs").append_column("obs", [5 * [7.0, 8.0]]), file
    )
    import_dataset(file, tmp_path / "back")
    with dr.open(tmp_path / "back") as store:
        assert set(dr.Sampler(store).sample(100)["next_obs"]) == {8}


def test_a_format_without_next_obs_tells_of_one_that_differs(path, tmp_path):
    fill(path, [episode(3) | {"obs": np.zeros((3, 2)), "next_obs": np.ones((3, 2))}])
    notes = export_dataset(path, tmp_path / "out", format="lerobot")["notes"]
    assert any("not the next `obs`" in note for note in notes)


@pytest.mark.parametrize("format", [*FORMATS, "lerobot"])
def test_an_export_is_synced_before_it_takes_its_name(path, tmp_path, format):
    fill(path, [episode(3)])
    target, synced = tmp_path / "out", set()

    def sync(descriptor):
        status = os.fstat(descriptor)
        synced.add((status.st_ino, status.st_size, target.exists()))

    with mock.patch("diskreplay.storage.posix._sync", sync):
        export_dataset(path, target, format=format)
    for status in map(os.stat, [target, *target.rglob("*")]):
        assert (status.st_ino, status.st_size, False) in synced
    assert (tmp_path.stat().st_ino, True) in {(inode, exists) for inode, _, exists in synced}


@pytest.mark.parametrize("earlier_syncs", range(3))
def test_an_export_that_cannot_be_synced_leaves_nothing(path, tmp_path, earlier_syncs):
    fill(path, [episode(3)])
    results = [*[None] * earlier_syncs, OSError(errno.EIO, "Input/output error")]
    with (
        mock.patch("diskreplay.storage.posix._sync", side_effect=results),
        pytest.raises(StorageError, match="Nothing was left"),
    ):
        export_dataset(path, tmp_path / "new/out.npz")
    assert not list((tmp_path / "new").iterdir())
