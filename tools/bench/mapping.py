"""Datasets of gigabytes with default settings, beside `np.memmap`."""

import contextlib
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt
import psutil

import diskreplay as dr
from bench import peers, workloads
from bench.timing import Result, Work, against, race
from bench.workloads import Columns

_RANDOM = np.random.default_rng(0)
_WARMING_SECONDS = 10
_RUNS = 4
# It draws until it decodes nothing any more, and goes on drawing so that no page is taken back.
_RUN = """
import sys, diskreplay as dr
store = dr.open(sys.argv[1])
sampler, decoded = dr.Sampler(store), -1
while decoded < (decoded := store.stats()["chunks_decoded"]) or not decoded:
    for _ in range(3000):
        sampler.sample(256)
print(flush=True)
while True:
    sampler.sample(256)
"""


def forty_million(folder: Path) -> Iterator[Result]:
    """Cheetah 40 times over, which is 3.9 GB that does not compress."""
    data = workloads.load("cheetah", workloads.FULL_SIZE["cheetah"])
    yield from _beside_memmap("40M steps, 256 transitions", data, 40, folder / "40M")
    shutil.rmtree(folder / "40M")


def four_runs(folder: Path) -> Iterator[Result | str]:
    """Cheetah 10 times over, cut to the precision of bfloat16, so that it compresses by half."""
    data = workloads.load("cheetah", workloads.FULL_SIZE["cheetah"])
    for name in ("obs", "final_obs", "actions", "rewards"):
        data[name] = (data[name].view(np.uint32) & 0xFFFF0000).view(np.float32)
    folder /= "rounded"
    yield from _beside_memmap("10M steps that compress, 256 transitions", data, 10, folder)
    with dr.open(folder / "store") as store:
        raw_bytes, disk_bytes = store.stats()["raw_bytes"], store.stats()["disk_bytes"]
    with contextlib.ExitStack() as stack:
        runs = []
        for _ in range(_RUNS):
            command = [sys.executable, "-c", _RUN, str(folder / "store")]
            runs.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(runs[-1].kill)
        if not all(run.stdout and run.stdout.readline() for run in runs):
            raise RuntimeError("a run has failed")
        used = sum(psutil.Process(run.pid).memory_full_info().pss for run in runs)
    work = f"PSS of {_RUNS} runs over those, {disk_bytes / 1e6:.0f} MB on disk"
    yield (
        f"| {work} | {used / 1e6:.0f} MB | the raw data | {raw_bytes / 1e6:.0f} MB "
        f"| {used / raw_bytes:.2f} |"
    )
    shutil.rmtree(folder)


def _beside_memmap(work: str, data: Columns, repeats: int, folder: Path) -> list[Result]:
    """Write the workload so many times as a store and as `.npy` files, and time draws from both."""
    episodes = list(workloads.episodes(data))
    with dr.open(folder / "store", "a") as store:
        for episode in episodes * repeats:
            store.add_episode(episode)
    for name in workloads.STEP_COLUMNS:
        np.save(folder / f"{name}.npy", np.concatenate([data[name]] * repeats))
    peers.sync(folder)
    # As plain arrays, since the subclass makes each `take` slower.
    mapped = {
        name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
        for name in workloads.STEP_COLUMNS
    }

    def take(rows: npt.NDArray[np.int64]) -> Columns:
        """Transitions, heedless of where episodes end."""
        batch = {name: column.take(rows, axis=0) for name, column in mapped.items()}
        return batch | {"next_obs": mapped["obs"].take(rows + 1, axis=0)}

    with dr.open(folder / "store") as store:
        sampler, count = dr.Sampler(store), len(store)
        draws: dict[str, Work] = {
            "ours": lambda: sampler.sample(256),
            "memmap": lambda: take(_RANDOM.integers(count - 1, size=256)),
        }
        for draw in draws.values():
            started = time.monotonic()
            while time.monotonic() - started < _WARMING_SECONDS:
                draw()
        times = race(draws)
        rows = np.arange(0, count - 1, 1010)  # None of them ends an episode.
        peers.assert_equal(sampler.get(sampler.ids()[rows]), take(rows))
    return against(work, times)
