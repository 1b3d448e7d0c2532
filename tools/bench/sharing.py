"""Many writers on a large store, and very many small flushes."""

import multiprocessing
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import diskreplay as dr
from faults.episodes import check_store, episode


def crowd(
    folder: Path, writers: int = 100, segments: int = 4000, seconds: int = 60
) -> Iterator[str]:
    """Writers flush every 5 s. Segments count as full, so that there stay as many as in 128 GB."""
    path, context = folder / "crowd", multiprocessing.get_context("fork")
    waits = context.SimpleQueue()
    with mock.patch("diskreplay.write.compaction.FULL_WEIGHT", 1):
        with dr.open(path, "a") as store:
            for number in range(segments):
                store.add_episode(episode(number))
                store.flush()
        start = context.Barrier(writers)
        processes = [
            context.Process(target=_write, args=(path, number, seconds, start, waits))
            for number in range(1, writers + 1)
        ]
        for process in processes:
            process.start()
        found = np.concatenate([waits.get() for _ in processes])
        for process in processes:
            process.join()
    with dr.open(path) as store:
        stored = len(check_store(store, range(segments)))
    yield (
        f"{len(found):,} flushes of {writers} writers to {segments:,} segments "
        f"({stored - segments:,} stored): median {np.median(found) * 1e3:.0f} ms, "
        f"longest {found.max() * 1e3:.0f} ms"
    )


def tiny_flushes(folder: Path, count: int = 100_000) -> Iterator[str]:
    """One step a flush. Then the grace period passes, and the writer flushes once more."""
    with dr.open(path := folder / "tiny", "a") as store:
        started = time.perf_counter()
        for t in range(count):
            store.add_step({"obs": t, "next_obs": t + 1, "terminateds": t % 1000 == 999})
            store.flush()
        seconds, during = time.perf_counter() - started, _files(path)
        time.sleep(301)
        store.add_step({"obs": 0, "terminateds": True})
    with dr.open(path) as store:
        sampler = dr.Sampler(store)
        np.testing.assert_array_equal(sampler.get(sampler.ids())["obs"][:-1], np.arange(count))
    yield (
        f"{count:,} flushes at {seconds / count * 1e3:.1f} ms each: {during:,} files at the end, "
        f"{_files(path):,} after the grace period"
    )


def _write(path: Path, writer: int, seconds: int, start: Any, waits: Any) -> None:
    found = []
    with dr.open(path, "a") as store:
        start.wait()
        time.sleep(random.Random(writer).uniform(0, 5))
        for number in range(seconds // 5):
            started = time.perf_counter()
            store.add_episode(episode(writer * 100_000 + number))
            store.flush()
            found.append(time.perf_counter() - started)
            time.sleep(max(5 - found[-1], 0))
    waits.put(found)


def _files(path: Path) -> int:
    return sum(file.is_file() for file in path.rglob("*"))
