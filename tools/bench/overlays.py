"""Dreamer's draw and write-back through an overlay, beside the same on `np.memmap`.

Dreamer's latents for all 10M steps would take 410 GB. So its full rows are timed on the newest
steps of that table, and rows of 128 bytes on all steps. All fit the page cache. With 50,000 full
rows the system keeps writing changed pages to the disk, and with 5,000 it seldom does.
"""

import itertools
import shutil
import tracemalloc
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from bench.timing import Result, Work, against, race

_STEPS = 10_000_000
_EPISODE_LENGTH = 1000
_WINDOWS, _LENGTH = 16, 64
_DREAMER_SHAPES = {"deter": (8192,), "stoch": (32, 64)}
_SMALL_SHAPES = {"deter": (16,), "stoch": (4, 4)}
_STEP: dict[str, Any] = {
    "obs": np.zeros(8, np.float32),
    "actions": np.zeros(2, np.float32),
    "rewards": np.float32(0),
    "terminateds": np.False_,
}
_BYTES_AT_ONCE = 64 << 20

Shapes = Mapping[str, tuple[int, ...]]


def write_back(folder: Path) -> Iterator[Result]:
    """An online loop over a full table: add a step, draw 16 windows of 64, and rewrite them."""
    for rows, shapes, step_count in (
        ("41 kB on 50,000 of 10M steps", _DREAMER_SHAPES, 50_000),
        ("41 kB on 5,000 of 10M steps", _DREAMER_SHAPES, 5_000),
        ("128 B on all 10M steps", _SMALL_SHAPES, _STEPS),
    ):
        with _full_table(folder / "table", _STEPS) as store:
            loops = {"ours": _overlay_loop(store, shapes, step_count)}
            loops |= _memmap_loops(folder / "memmaps", shapes, step_count)
            _read_all(folder / "table", folder / "memmaps")
            times = race(loops)
        shutil.rmtree(folder / "table")
        shutil.rmtree(folder / "memmaps")
        yield from against(f"Add, draw and update Dreamer's batch, {rows}", times)


def overlay_memory(folder: Path) -> Iterator[str]:
    """What an overlay allocates in that loop, beyond what a sampler without one does."""
    for step_count in (_STEPS // 10, _STEPS):
        kept_bytes = []
        for shapes in ({}, _SMALL_SHAPES):
            with _full_table(folder / "table", step_count) as store:
                tracemalloc.start()
                loop = _overlay_loop(store, shapes, step_count, columns=list(shapes))
                for _ in range(200):
                    loop()
                kept_bytes.append(tracemalloc.get_traced_memory()[0])
                tracemalloc.stop()
            shutil.rmtree(folder / "table")
        size = (kept_bytes[1] - kept_bytes[0]) / 1e6
        yield f"| Private memory of an overlay on all {step_count:,} steps | {size:.2f} MB | | | |"


def _full_table(path: Path, step_count: int) -> dr.Store:
    """Returns a table that is at its capacity. Not all of its steps need get Dreamer's rows."""
    store = dr.open(path, "a", capacity=step_count, capacity_check="off")
    episode = {name: np.stack([value] * _EPISODE_LENGTH) for name, value in _STEP.items()}
    episode["terminateds"][-1] = True
    for _ in range(step_count // _EPISODE_LENGTH):
        store.add_episode(episode)
    store.flush()
    return store


def _read_all(*folders: Path) -> None:
    """Brings back the pages that the system has dropped while other files were being filled."""
    buffer = bytearray(_BYTES_AT_ONCE)
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            while file.readinto(buffer):
                pass


def _latents(shapes: Shapes, *leading: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    return {name: random.random((*leading, *shape), np.float32) for name, shape in shapes.items()}


def _overlay_loop(
    store: dr.Store, shapes: Shapes, step_count: int, columns: list[str] | None = None
) -> Work:
    """Gives the newest steps their rows, and returns one round of the loop over those steps."""
    overlay = dr.Overlay(store, "dreamer")
    episodes = None
    if step_count < len(store):
        episodes = store.episodes()["id"][-step_count // _EPISODE_LENGTH :]
    row_bytes = sum(array.nbytes for array in _latents(shapes, 1).values())
    ids = dr.Sampler(store, dr.Windows(1), episodes=episodes).ids()
    for part in np.array_split(ids, len(ids) * row_bytes // _BYTES_AT_ONCE + 1):
        overlay.update(part, _latents(shapes, len(part)))
    overlay.flush()
    view, latents = dr.Windows(_LENGTH, across_episodes=True), _latents(shapes, _WINDOWS, _LENGTH)
    sampler = dr.Sampler(
        store, view, columns=columns, episodes=episodes, extras=["step_ids"], overlay=overlay
    )

    def one_round() -> None:
        store.add_step(_STEP)
        overlay.update(sampler.sample(_WINDOWS)["step_ids"], latents)

    return one_round


def _memmap_loops(folder: Path, shapes: Shapes, step_count: int) -> dict[str, Work]:
    """Returns the same round on a ring of memory-mapped arrays, written in two usual ways."""
    folder.mkdir()
    latents, random = _latents(shapes, _WINDOWS, _LENGTH), np.random.default_rng(0)
    arrays = {}
    for name, row in (_STEP | {name: rows[0, 0] for name, rows in latents.items()}).items():
        mapped = np.memmap(folder / name, row.dtype, "w+", shape=(step_count, *row.shape))
        mapped[:] = row
        mapped.flush()
        arrays[name] = np.asarray(mapped)  # The subclass would slow every index down.
    slots = itertools.cycle(range(_EPISODE_LENGTH))

    def add_and_choose() -> Any:
        slot = next(slots)
        for name, value in _STEP.items():
            arrays[name][slot] = value
        return random.integers(step_count - _LENGTH, size=_WINDOWS)

    def by_indexes() -> object:
        indexes = add_and_choose()[:, None] + np.arange(_LENGTH)
        batch = {name: array.take(indexes, 0) for name, array in arrays.items()}
        for name, rows in latents.items():
            arrays[name][indexes] = rows
        return batch

    def by_slices() -> object:
        windows = [slice(start, start + _LENGTH) for start in add_and_choose().tolist()]
        batch = {name: np.stack([array[w] for w in windows]) for name, array in arrays.items()}
        for name, rows in latents.items():
            for window, window_rows in zip(windows, rows, strict=True):
                arrays[name][window] = window_rows
        return batch

    return {"`np.memmap`, by indexes": by_indexes, "`np.memmap`, by slices": by_slices}
