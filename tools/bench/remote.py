"""A store on a loopback S3 server, and shards on a local Ray."""

import itertools
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from bench import peers, workloads
from bench.timing import Result, against, medians, race, seconds
from diskreplay.formats import import_dataset
from servers import local

_BATCH = 256


def s3(folder: Path) -> Iterator[Result]:
    """Epochs of a new handle, with the cache on disk empty and filled; and small flushes."""
    with local.s3() as endpoint, local.aws_settings(endpoint, cache := folder / "s3-cache"):
        for name in workloads.FULL_SIZE:
            workloads.stored(name, folder)
            import_dataset(folder / name, f"s3://test/{name}")
            yield from _epochs(name, folder / name, f"s3://test/{name}", cache)
            yield from _batches(name, folder / name, f"s3://test/{name}")
        with dr.open("s3://test/small", "a") as ours, dr.open(folder / "small", "a") as theirs:
            timers = {"ours": lambda: _flush(ours), "local": lambda: _flush(theirs)}
            yield from against("S3, add and flush one short episode", medians(timers, 100))


def shards(folder: Path) -> Iterator[Result]:
    """A learner keeps two requests under way at each shard, and sends priorities back."""
    data = workloads.load("cheetah", workloads.FULL_SIZE["cheetah"])
    columns = {name: data[name] for name in workloads.STEP_COLUMNS}
    columns["new_obs"], steps = workloads.next_obs(data), len(data["obs"])
    with local.ray_cluster(cpus=2) as ray:
        from diskreplay.rllib import ReplayActor

        def actors(count: int) -> list[Any]:
            paths = (str(folder / f"shard-{number}-of-{count}") for number in range(count))
            return [ReplayActor.remote(count, 0, steps, _BATCH, path=path) for path in paths]

        def add(group: list[Any]) -> None:
            for shard, start in zip(itertools.cycle(group), range(0, steps, 1000)):
                shard.add_batch.remote({n: c[start : start + 1000] for n, c in columns.items()})
            ray.get([shard.flush.remote() for shard in group])

        groups = {f"{count} shard{'s' * (count > 1)}": actors(count) for count in (1, 2, 4)}
        ray.get([shard.get_host.remote() for group in groups.values() for shard in group])
        adding = {name: seconds(partial(add, group)) for name, group in groups.items()}
        timers = {name: partial(_replay, ray, group) for name, group in groups.items()}
        replaying = medians(timers, 6, skipped=1)
        ray.get([shard.close.remote() for group in groups.values() for shard in group])
    for work, times in (("add 1M steps", adding), ("replay 256 and update", replaying)):
        for name in list(times)[1:]:
            yield Result(f"{name}, {work}", "1 shard", times[name], times["1 shard"])


def _epochs(name: str, path: Path, url: str, cache: Path) -> Iterator[Result]:
    last = {}

    def epoch(place: Path | str) -> None:
        with dr.open(place) as store:
            for batch in dr.Sampler(store, seed=0).epoch(_BATCH):
                last[place] = batch

    def cold() -> float:
        shutil.rmtree(cache, ignore_errors=True)
        return seconds(lambda: epoch(url))

    timers = {
        "first": cold,
        "second": lambda: seconds(lambda: epoch(url)),
        "local": lambda: seconds(lambda: epoch(path)),
    }
    times = medians(timers, 3)
    for batch in last.values():
        del batch["ids"]
    peers.assert_equal(last[url], last[path])
    yield Result(f"S3, {name}, first epoch", "local", times["first"], times["local"])
    yield Result(f"S3, {name}, second epoch", "local", times["second"], times["local"])


def _batches(name: str, path: Path, url: str) -> Iterator[Result]:
    """With nothing decoded in memory, so that every batch goes to the disk or to the server."""
    with (
        dr.open(path, cache=0) as folder,
        dr.open(url, cache=0) as cached,
        dr.open(url, cache=0, storage_options={"cache_size": 0}) as uncached,
    ):
        stores = {"local": folder, "warm": cached, "cold": uncached}
        times = race({k: partial(dr.Sampler(s).sample, _BATCH) for k, s in stores.items()})
    yield Result(f"S3, {name}, a batch from the disk cache", "local", times["warm"], times["local"])
    yield Result(f"S3, {name}, a batch from the server", "local", times["cold"], times["local"])


def _flush(store: dr.Store) -> float:
    store.add_episode({"obs": np.zeros((11, 17)), "rewards": np.zeros(10)})
    return seconds(store.flush)


def _replay(ray: Any, group: list[Any], batches: int = 500) -> float:
    """Seconds a batch."""
    errors, started = np.random.default_rng(0).random(_BATCH), time.perf_counter()
    waiting = [(shard, shard.replay.remote()) for shard in group * 2]
    for _ in range(batches):
        shard, reply = waiting.pop(0)
        indexes = ray.get(reply)["default_policy"]["batch_indexes"]
        shard.update_priorities.remote({"default_policy": (indexes, errors)})
        waiting.append((shard, shard.replay.remote()))
    ray.get([reply for _, reply in waiting])
    return (time.perf_counter() - started) / batches
