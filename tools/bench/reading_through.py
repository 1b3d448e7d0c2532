"""Whole tables: exports, each episode in turn, and statistics."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from bench import peers, workloads
from bench.timing import Result, Work, against, medians, seconds
from bench.workloads import Columns
from diskreplay.formats import export_dataset
from diskreplay.offline import column_stats

_SHARES = (0.01, 0.5, 0.99)
_SHORT_STEPS, _SHORT_LENGTH = 200_000, 10


def exports(folder: Path) -> Iterator[Result]:
    """Both sides write next observations, and are synced."""
    data = workloads.stored("cheetah", folder)
    short, out = _in_short_episodes(data), folder / "exported"
    workloads.write(short, folder / "short")
    for label, source, steps in (
        ("1M steps", folder / "cheetah", data),
        ("20,000 episodes of 10", folder / "short", short),
    ):
        columns: Any = _flat(steps)
        export_dataset(source, out / "a.npz")
        with np.load(out / "a.npz") as exported:
            peers.assert_equal(exported, columns)
        shutil.rmtree(out)
        for kind in ("npz", "d4rl", "zarr", "parquet"):
            writers: dict[str, Work] = {
                "ours": partial(export_dataset, source, out / "a", format=kind),
                "`np.savez`": partial(np.savez, out / "a.npz", **columns),
            }
            timers = {name: partial(_synced, write, out) for name, write in writers.items()}
            yield from against(f"exporting {label} as {kind}", medians(timers, 3))
    shutil.rmtree(folder / "short")


def episodes(folder: Path) -> Iterator[Result]:
    """A new handle reads each of 1,000 episodes once. NumPy loads all of them from one file."""
    columns: Any = _flat(workloads.stored("cheetah", folder))
    np.savez(file := folder / "episodes.npz", **columns)

    def ours() -> list[Columns]:
        with dr.open(folder / "cheetah") as store:
            return [store.episode(episode_id) for episode_id in store.episodes()["id"]]

    def theirs() -> Columns:
        with np.load(file) as arrays:
            return dict(arrays)

    read = ours()
    peers.assert_equal({n: np.concatenate([e[n] for e in read]) for n in columns}, theirs())
    timers = {"ours": partial(seconds, ours), "`np.load`": partial(seconds, theirs)}
    yield from against("`episode()` for each of 1,000", medians(timers, 5))
    file.unlink()


def statistics(folder: Path) -> Iterator[Result]:
    """A new handle reads the floats from the disk. NumPy has them in RAM."""
    data, names = workloads.stored("cheetah", folder), ["obs", "actions", "rewards"]

    def ours() -> dict[str, Any]:
        with dr.open(folder / "cheetah") as store:
            return column_stats(store, names, quantiles=_SHARES)

    def theirs() -> dict[str, Any]:
        return {
            name: (data[name].mean(0), data[name].std(0), np.quantile(data[name], _SHARES, 0))
            for name in names
        }

    for stats, expected in zip(ours().values(), theirs().values(), strict=True):
        for pair in zip((stats.mean, stats.std, stats.quantiles), expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=0.01, atol=1e-3)  # NumPy sums in float32.
    timers = {"ours": partial(seconds, ours), "NumPy": partial(seconds, theirs)}
    yield from against("`column_stats` of 1M steps", medians(timers, 3))


def _flat(data: Columns) -> Columns:
    columns = {name: data[name] for name in workloads.STEP_COLUMNS}
    return columns | {"next_obs": workloads.next_obs(data)}


def _in_short_episodes(data: Columns) -> Columns:
    columns = {name: column[:_SHORT_STEPS] for name, column in _flat(data).items()}
    is_last = np.arange(1, _SHORT_STEPS + 1) % _SHORT_LENGTH == 0
    return columns | {"truncateds": is_last, "final_obs": columns["next_obs"][is_last]}


def _synced(write: Work, out: Path) -> float:
    out.mkdir()
    taken = seconds(write) + seconds(partial(peers.sync, out))
    shutil.rmtree(out)
    return taken
