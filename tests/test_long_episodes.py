"""An episode of any length is exported, imported, shown and summed up a block at a time."""

import json
import shutil
import sys
from unittest import mock

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from diskreplay.offline import scanning
from tests import cli
from tests.formats.common import held, plain
from tests.helpers import ROOT, run_python
from tests.peaks import measured

FORMATS = ["minari", "d4rl", "zarr", "npz", "parquet"]


def blocks_of(rows):
    return mock.patch.object(scanning, "_rows_per_block", return_value=rows)


def steps(start, stop, *, next_obs=True, **more):
    numbers = np.arange(start, stop)
    columns = {"obs": numbers * 1.0, "actions": numbers, "rewards": np.float32(numbers % 3)}
    columns |= dict.fromkeys(["terminateds", "truncateds"], np.zeros(len(numbers), bool))
    return columns | ({"next_obs": numbers + 1.0} if next_obs else {}) | more


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=40),
    capacity=st.none() | st.integers(10, 60),
    next_obs=st.booleans(),
    size=st.integers(1, 9),
)
def test_blocks_join_to_the_whole_episode(tmp_path_factory, lengths, capacity, next_obs, size):
    with dr.open(tmp_path_factory.mktemp("store"), "a", capacity=capacity) as store:
        for stop, length in zip(np.cumsum(lengths), lengths, strict=True):
            store.add(steps(stop - length, stop, next_obs=next_obs), "long")
            store.add(steps(0, 1, next_obs=next_obs, truncateds=[True]), "short")
        with blocks_of(size):
            episodes = list(scanning.Listing(store))
        for episode in episodes:
            blocks = [episode.read(*bounds) for bounds in episode.block_bounds()]
            joined = {name: np.concatenate([b[name] for b in blocks]) for name in blocks[0]}
            expected = steps(episode.timesteps.start, episode.timesteps.stop, next_obs=next_obs)
            assert plain(joined) == plain(store.episode(episode.id))
            assert plain(joined | {"truncateds": 0}) == plain(expected | {"truncateds": 0})


@settings(max_examples=12)
@given(
    adds=st.lists(st.tuples(st.integers(0, 2), st.integers(1, 4), st.booleans()), min_size=1),
    capacity=st.none() | st.integers(10, 60),
    size=st.integers(1, 9),
)
def test_an_export_has_each_episode_whatever_its_blocks(tmp_path_factory, adds, capacity, size):
    """Streams take turns, and an episode may lack its final observation."""
    folder, row = tmp_path_factory.mktemp("export"), 0
    with dr.open(folder / "store", "a", capacity=capacity) as store:
        for stream, length, ends in adds:
            flags = (np.arange(length) == length - 1) & ends
            store.add(
                steps(row, row := row + length, next_obs=stream > 0, truncateds=flags), stream
            )
    with blocks_of(size):
        export_dataset(folder / "store", folder / "out.parquet")
    table, start = pyarrow.parquet.read_table(folder / "out.parquet"), 0
    for episode in (episodes := held(folder / "store")):
        rows = table[start : (start := start + len(episode["obs"]))].to_pydict()
        assert rows["timestep"] == list(range(len(episode["obs"])))
        assert json.loads(rows["episode_meta"][0])["finished"] == episode["finished"]
        for name in episode.keys() - {"meta", "finished"}:
            assert rows[name] == episode[name].tolist()
        if "next_obs" not in episode:
            np.testing.assert_equal(rows["next_obs"], [*rows["obs"][1:], np.nan])
    assert start == len(table)
    with blocks_of(size), mock.patch("diskreplay.formats.arrow._BLOCK_BYTES", 300 * size):
        for source in ("store", "out.parquet"):
            counts = import_dataset(folder / source, folder / f"from {source}")["tables"]["default"]
            assert plain(held(folder / f"from {source}")) == plain(episodes)
            assert (counts["steps"], counts["episodes"]) == (start, len(episodes))


def test_episodes_in_order_share_the_misses_of_their_flags(store, path):
    for _ in range(32):
        store.add_episode(steps(0, 1024, terminateds=np.arange(1024) == 1023))
    store.flush()
    with dr.open(path) as reader:
        reader.episode(0, ["terminateds"])
        decoded = reader.stats()["chunks_decoded"]
        flags = [reader.episode(number, ["terminateds"])["terminateds"] for number in range(32)]
        assert reader.stats()["chunks_decoded"] == decoded
    assert np.flatnonzero(flags).tolist() == list(range(1023, 32 * 1024, 1024))


def test_a_jump_is_exported_also_from_an_episode_without_its_final_obs(store, path, tmp_path):
    store.add(steps(0, 2) | {"next_obs": np.array([1.0, 77])})
    store.add(steps(2, 4, next_obs=False))
    store.flush()
    export_dataset(path, tmp_path / "out.parquet")
    next_obs = pyarrow.parquet.read_table(tmp_path / "out.parquet")["next_obs"].to_pylist()
    np.testing.assert_equal(next_obs, [1, 77, 3, np.nan])


@pytest.fixture(scope="module", params=["final obs", "no final obs"])
def endless(tmp_path_factory, request):
    """Partly evicted, in many timeslices, with text; and after it a finished episode."""
    path, next_obs = tmp_path_factory.mktemp("endless"), request.param == "final obs"

    def with_text(start, stop, **more):
        infos = [{"at": "é" * row} for row in range(start, stop)]
        return steps(start, stop, next_obs=next_obs, infos=infos, **more)

    with dr.open(path, "a", capacity=22) as store:
        for start in range(0, 21, 3):
            store.add(with_text(start, start + 3))
            store.flush()
        store.add(with_text(0, 5, terminateds=np.arange(5) == 4), "other")
    return path


@pytest.mark.parametrize("format", FORMATS)
def test_the_size_of_blocks_changes_no_export(endless, tmp_path, format):
    options = {"format": format, "repeat_final_obs": True}
    whole = export_dataset(endless, tmp_path / "whole", **options)
    import_dataset(tmp_path / "whole", tmp_path / "expected")
    with (
        blocks_of(4),
        mock.patch("diskreplay.formats.writers.pieces.BLOCK_BYTES", 1),
        mock.patch("diskreplay.formats.arrow._BLOCK_BYTES", 500),
        mock.patch("diskreplay.formats.blocks._BLOCK_BYTES", 5000),
    ):
        assert export_dataset(endless, tmp_path / "parts", **options) == whole
        import_dataset(tmp_path / "parts", tmp_path / "got")
    got = held(tmp_path / "got")
    assert plain(got) == plain(held(tmp_path / "expected"))
    assert [each["obs"].tolist() for each in got] == [list(range(4, 21)), list(range(5))]


def test_a_store_is_imported_and_shown_in_blocks(endless, path):
    expected, table = held(endless), cli.run("show", endless, 0, "--limit=9")
    with blocks_of(4):
        import_dataset(endless, path)
        assert cli.run("show", endless, 0, "--limit=9") == table
        shown = cli.run("show", endless, 0, "--limit=0", "--json")
    assert plain(held(path)) == plain(expected)
    columns = {k: v.tolist() for k, v in expected[0].items() if k not in ("meta", "finished")}
    assert shown == json.dumps({"columns": columns}, indent=2) + "\n"


def test_a_jump_between_two_blocks_is_kept_or_refused(store, path, tmp_path):
    store.add_episode(steps(0, 4) | {"next_obs": np.array([1.0, 77, 3, 4])})
    store.flush()
    with blocks_of(2):
        import_dataset(path, tmp_path / "copy")
        with pytest.raises(dr.DiskReplayError, match="not the next step's obs"):
            export_dataset(path, tmp_path / "out", format="minari")
    assert held(tmp_path / "copy")[0]["next_obs"].tolist() == [1, 77, 3, 4]


def test_show_prints_thousands_of_rows(store, path):
    store.add(steps(0, 2500))
    store.flush()
    heading, *rows, count = map(str.split, cli.run("show", path, 0, "--limit=0").splitlines())
    assert (heading[:3], count[:3]) == (["row", "obs", "actions"], ["2,500", "of", "2,500"])
    assert [row[2] for row in rows] == list(map(str, range(2500)))


@pytest.mark.parametrize("shape", [(9, 12), (9, 12, 3)])
def test_a_film_is_joined_from_blocks(store, path, tmp_path, shape):
    frames = np.random.default_rng(0).integers(256, size=(7, *shape), dtype=np.uint8)
    store.add_episode({"camera": frames})
    store.flush()
    with blocks_of(3):
        cli.run("show", path, 0, "--frames", tmp_path / "film.gif")
    with Image.open(tmp_path / "film.gif") as film:
        mode = "L" if len(shape) == 2 else "RGB"
        assert np.array_equal([f.convert(mode) for f in ImageSequence.Iterator(film)], frames)


@pytest.mark.parametrize("is_collected", [False, True])
def test_an_export_has_its_version_or_fails_while_a_writer_evicts(tmp_path, path, is_collected):
    def evict_all(_):
        if not evictions:
            evictions.append(writer.add(steps(40, 80)))
            writer.flush()
            if is_collected:
                dr.gc(path, grace=0)

    evictions, target = [], tmp_path / "out.npz"
    with dr.open(path, "a", capacity=40) as writer, blocks_of(5):
        for start in range(0, 40, 10):
            writer.add(steps(start, start + 10))
            writer.flush()
        try:
            export_dataset(path, target, progress=evict_all)
        except dr.DiskReplayError as error:
            outcome = str(error)
        else:  # A file that is open can be read after it is collected.
            with np.load(target) as arrays:
                outcome = arrays["obs"].tolist()
    if is_collected and isinstance(outcome, str):
        assert "longer grace" in outcome
        assert list(tmp_path.iterdir()) == [path]
    else:
        assert outcome == list(range(40))


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss counts kilobytes only there.")
def test_the_peak_does_not_grow_with_the_length(tmp_path):
    """Blocks are made small, so that 24 MB are many. Each job runs in a forked process."""
    code = """
        sys.path.insert(0, sys.argv[2])
        import json, h5py, pyarrow.compute, pyarrow.parquet, zarr
        from diskreplay.formats import arrow, blocks
        from diskreplay.formats.writers import pieces
        from diskreplay.offline import scanning, statistics
        from diskreplay.write import pending
        from diskreplay.write import upkeep
        from diskreplay.write import writer
        from diskreplay_cli import converting, report, steps
        from diskreplay_cli.pages import report as report_page
        from diskreplay_cli.main import main

        for module in (arrow, blocks, scanning):
            module._BLOCK_BYTES = 1_000_000
        pieces.BLOCK_BYTES = 1_000_000
        writer.FULL_COMMIT_BYTES = pending.FULL_COMMIT_BYTES = scanning.CACHE_BYTES = 1_000_000
        statistics._VALUES_AT_ONCE = 100_000
        upkeep.Upkeep.request_turn = lambda *_, **__: None  # It would merge the small batches.

        def peak(job):
            if not (child := os.fork()):
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                os._exit(main(job.split(), standalone_mode=False) or 0)
            _, status, usage = os.wait4(child, 0)
            assert status == 0
            return 1024 * usage.ru_maxrss

        def peaks(folder):
            os.chdir(os.path.join(sys.argv[1], folder))
            jobs = ["report store", "show store 0", "import store copy"]
            for kind in ("minari", "d4rl", "zarr", "npz", "parquet"):
                jobs += [f"export store {kind} --format={kind}", f"import {kind} {kind}-copy"]
            return {job: peak(job) for job in jobs}

        print(json.dumps([peaks("short"), peaks("long")]))
    """
    for folder, length in {"short": 400, "long": 2000}.items():
        with dr.open(tmp_path / folder / "store", "a") as store:
            store.add_episode({"obs": np.zeros((length + 1, 1000)), "actions": np.arange(length)})
    short, long = json.loads(run_python(code, tmp_path, ROOT / "tools"))
    one_copy = (2000 - 400) * 8000
    assert [(job, long[job], short[job]) for job in long if long[job] > short[job] + one_copy] == []


def narrow(start, stop):
    numbers = np.arange(start, stop + 1)
    obs, flags = np.float32(numbers % 1_000_003), np.zeros(stop - start, bool)
    columns = {"obs": obs[:-1], "next_obs": obs[1:], "actions": np.int32(numbers[:-1] % 7)}
    return columns | {"rewards": obs[1:] % 2, "terminateds": flags, "truncateds": flags}


def with_frames(shape):
    def rows(start, stop):
        columns = narrow(start, stop)
        ramp = np.arange(np.prod(shape)).astype(np.uint8).reshape(shape)
        frames = np.add.outer(np.arange(start, stop + 1).astype(np.uint8), ramp)
        return columns | {"obs": frames[:-1], "next_obs": frames[1:]}

    return rows


def with_infos(start, stop):
    infos = [{"step": row, "note": "x" * 200} for row in range(start, stop)]
    return narrow(start, stop) | {"infos": infos}


# The rows, the steps, the steps in each add, and the capacity.
SHAPES = {
    "few timeslices": (narrow, 20_000_000, 1_000_000, None),
    "many timeslices": (narrow, 20_000_000, 100, None),
    "partly evicted": (narrow, 24_000_000, 700_000, 20_000_000),
    "frames": (with_frames((84, 84)), 100_000, 1000, None),
    "large frames": (with_frames((720, 1280, 3)), 200, 10, None),
    "text": (with_infos, 1_500_000, 50_000, None),
}


@pytest.mark.soak
@pytest.mark.parametrize("shape", SHAPES)
def test_an_endless_episode_takes_under_500_mb(tmp_path, path, shape):
    rows, length, at_once, capacity = SHAPES[shape]
    with dr.open(path, "a", capacity=capacity, capacity_check="off") as store:
        for start in range(0, length, at_once):
            store.add(rows(start, min(start + at_once, length)))
            if shape == "many timeslices":  # A second stream keeps them from being joined.
                store.add(rows(start // at_once, start // at_once + 1), "other")
        store.flush()
        expected = sorted(store.episodes()["length"]), store.stats()["timeslices"]
    peaks, copy, out = {}, tmp_path / "copy", tmp_path / "out"

    def imported(source):
        found = measured("import", source, copy)
        with dr.open(copy) as store:
            assert sorted(store.episodes()["length"]) == expected[0]
        shutil.rmtree(copy)
        return found

    peaks["report"] = measured("report", path, "-o", tmp_path / "report.html")
    if shape == "partly evicted":
        with dr.open(path) as store, dr.Sampler(store, selector=dr.Prioritized(name="a")) as draws:
            draws.update_priorities(draws.ids(), np.linspace(1, 2, len(store)))
        peaks["with priorities"] = measured("report", path, "--json")
    peaks["show"] = measured("show", path, 0)
    peaks["statistics"] = measured("helpers", path, "[]" if "frames" in shape else "[0.5]")
    if shape == "frames":
        peaks["film"] = measured("show", path, 0, "--frames", tmp_path / "film.gif")
    if shape == "few timeslices":
        peaks["show many"] = measured("show", path, 0, "--limit=2000000", "--json")
    peaks["import store"] = imported(path)
    for format in FORMATS:
        peaks[f"export {format}"] = measured("export", path, out / "it", f"--format={format}")
        peaks[f"import {format}"] = imported(out / "it")
        shutil.rmtree(out)
    shutil.rmtree(tmp_path)
    print(f"\n{shape}, {expected[1]:,} timeslices")
    for job, (peak, seconds, _) in peaks.items():
        print(f"{job:>16}: {peak / 1e6:4.0f} MB, {seconds:5.1f} s of CPU")
    assert [job for job, (peak, *_) in peaks.items() if peak > 500e6] == []
