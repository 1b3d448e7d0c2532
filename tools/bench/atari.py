"""Image observations: sampling stacks of 4 frames, and writing."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

import diskreplay as dr
from bench import peers, workloads
from bench.timing import Result, against, medians, race, seconds
from bench.workloads import Columns

VIEW = dr.Transitions(frame_stack=4)
_RANDOM = np.random.default_rng(0)


def _stacks(columns: Columns, rows: Any) -> Columns:
    """Transitions out of plain arrays, heedless of where episodes end."""
    batch = {name: column.take(rows, axis=0) for name, column in columns.items() if name != "obs"}
    frames = rows[:, None] + np.arange(-3, 1)
    return batch | {
        "obs": columns["obs"].take(frames, axis=0),
        "next_obs": columns["obs"].take(frames + 1, axis=0),
    }


def sampling(folder: Path) -> Iterator[Result]:
    """Cached, not cached, and with the page cache cold too."""
    data = workloads.stored("atari", folder)
    columns = {name: data[name] for name in workloads.STEP_COLUMNS}
    count = len(data["obs"])
    episode = np.append(0, (data["terminateds"] | data["truncateds"])[:-1].cumsum())
    storage = peers.torchrl_storage(columns | {"episode": episode}, folder / "frames")
    slices = peers.torchrl_buffer(storage, 256, slice_len=5)

    def torchrl() -> dict[str, Any]:
        batch = slices.sample().reshape(256, 5)
        stacks = {
            "obs": batch["obs"][:, :4].contiguous(),
            "next_obs": batch["obs"][:, 1:].contiguous(),
        }
        return {name: batch[name][:, 3] for name in (*columns, "index")} | stacks

    def take() -> Columns:
        return _stacks(columns, _RANDOM.integers(3, count - 1, size=256))

    with (
        dr.open(folder / "atari", cache="2GB") as store,
        dr.open(folder / "atari", cache=0) as uncached,
    ):
        ours, cold = workloads.warmed(dr.Sampler(store, VIEW)), dr.Sampler(uncached, VIEW)
        batch = torchrl()
        rows = batch["index"].numpy().ravel()
        for sampler in (ours, cold):
            peers.assert_equal(sampler.get(sampler.ids()[rows]), batch)
        peers.assert_equal(ours.get(ours.ids()[rows]), _stacks(columns, rows))
        times = race({"ours": lambda: ours.sample(256), "take": take})
        yield from against("atari, 256 transitions of 4 frames", times)
        times = race({"ours": lambda: cold.sample(256), "TorchRL": torchrl, "take": take})
        yield from against("the same, `cache=0`", times)

        (raw := folder / "raw").mkdir()
        for name, column in columns.items():
            np.save(raw / name, column)
        peers.sync(raw)

        def own_batch() -> float:
            peers.make_cold(folder / "atari")
            return seconds(lambda: cold.sample(32))

        def mapped_batch() -> float:
            peers.make_cold(raw)
            mapped = {name: np.load(raw / f"{name}.npy", mmap_mode="r") for name in columns}
            return seconds(lambda: _stacks(mapped, _RANDOM.integers(3, count - 1, size=32)))

        times = medians({"ours": own_batch, "memmap": mapped_batch}, 25)
        yield from against("32 of them, cold page cache", times)
    shutil.rmtree(raw)


def writing(folder: Path) -> Iterator[Result | str]:
    """All 200,000 steps, until they are on the disk. zstd only compresses, on one core."""
    data = workloads.stored("atari", folder)
    columns, episodes = (
        {name: data[name] for name in workloads.STEP_COLUMNS},
        list(workloads.episodes(data)),
    )
    target = folder / "written"

    def ours() -> None:
        with dr.open(target, "a") as store:
            for episode in episodes:
                store.add_episode(episode)

    def torchrl() -> None:
        peers.torchrl_storage(columns, target)
        peers.sync(target)

    def zstd() -> None:
        compress = zstandard.ZstdCompressor(1, write_checksum=True).compress
        for chunk in data["obs"].reshape(-1, 8 * data["obs"][0].size):
            compress(chunk.data)

    def timed(work: Any) -> float:
        taken = seconds(work)
        shutil.rmtree(target)
        return taken

    timers = {
        "ours": lambda: timed(ours),
        "TorchRL": lambda: timed(torchrl),
        "zstd": lambda: seconds(zstd),
    }
    yield from against("writing atari, synced", medians(timers, 3))
    raw = sum(column.nbytes for column in columns.values())
    stored = workloads.size_on_disk(folder / "atari")
    yield f"Atari's {raw / 1e6:,.0f} MB take {stored / 1e6:.1f} MB: {raw / stored:.1f} times less"


def reading_ahead(folder: Path) -> Iterator[Result]:
    """A loop whose training step waits 10 ms for a device, with `cache=0`."""
    workloads.stored("atari", folder)
    with dr.open(folder / "atari", cache=0) as store:
        plain, ahead = (dr.Sampler(store, VIEW).batches(256, prefetch=depth) for depth in (0, 2))
        times = race(
            {
                "ours": lambda: (next(ahead), time.sleep(0.01)),  # type: ignore[func-returns-value]
                "`prefetch=0`": lambda: (next(plain), time.sleep(0.01)),  # type: ignore[func-returns-value]
                "the step alone": lambda: time.sleep(0.01),
            }
        )
        ahead.close()
    yield from against("atari, `cache=0`, 10 ms step, `prefetch=2`", times)
