"""Kills concurrent writers at random, under following readers, compaction and collection."""

import itertools
import multiprocessing
import os
import random
import signal
import struct
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any
from unittest import mock

import diskreplay as dr
from faults.episodes import WrongDataError, check_batch, check_store, episode

_WRITERS = 8
_EPISODES_A_WRITER = 100_000


def run(paths: Sequence[str], kills: int, seed: int = 0) -> dict[str, int]:
    """`paths` are one store, perhaps through several mounts. Returns counts of what happened."""
    context, chance = multiprocessing.get_context("fork"), random.Random(seed)
    dr.open(paths[0], "a").close()
    places, stop, batches = itertools.cycle(paths), context.Event(), context.Value("q", 0)

    def started(work: Callable[..., None], *arguments: Any) -> BaseProcess:
        process = context.Process(target=work, args=(next(places), *arguments))
        process.start()
        return process

    with (
        tempfile.TemporaryFile("a+b") as acknowledged,
        mock.patch("diskreplay.storage.garbage_collection.INDEXES_KEPT", 20),
        mock.patch("diskreplay.storage.paging.PAGE_SEGMENTS", 2),
    ):
        readers = [started(_read, stop, batches, follow) for follow in (0.01, 0.3)]
        writers = [started(_write, number, acknowledged.fileno()) for number in range(_WRITERS)]
        try:
            for number in range(_WRITERS, _WRITERS + kills):
                # Each death waits for a flush, so that slow storage sees as much work as fast.
                size, deadline = os.fstat(acknowledged.fileno()).st_size, time.monotonic() + 60
                while (
                    os.fstat(acknowledged.fileno()).st_size == size and time.monotonic() < deadline
                ):
                    time.sleep(0.005)
                time.sleep(chance.uniform(0, 0.08))
                place = chance.randrange(_WRITERS)
                _kill(writers[place])
                writers[place] = started(_write, number, acknowledged.fileno())
        finally:
            stop.set()
            for writer in writers:
                writer.kill()
            for process in (*writers, *readers):
                process.join()
        acknowledged.seek(0)
        flushed = [number for (number,) in struct.iter_unpack("q", acknowledged.read())]
    if any(reader.exitcode for reader in readers):
        raise WrongDataError("a reader failed")
    for path in paths:
        with dr.open(path) as store:
            stored, stats = check_store(store, flushed), store.stats()
    if not (found := dr.verify(paths[-1]))["ok"]:
        raise WrongDataError(found["damage"])
    counts = {"kills": kills, "flushed episodes": len(flushed), "stored episodes": len(stored)}
    return counts | {
        "commits": stats["version"],
        "segments": stats["segments"],
        "batches read": batches.value,
    }


def _kill(writer: BaseProcess) -> None:
    writer.kill()
    writer.join()
    if writer.exitcode != -signal.SIGKILL:
        raise WrongDataError("a writer failed by itself")


def _write(path: str, writer: int, acknowledged: int) -> None:
    chance, numbers = random.Random(writer), itertools.count(writer * _EPISODES_A_WRITER)
    with dr.open(path, "a", flush_every=0.02, grace=0.5) as store:
        while True:
            added = list(itertools.islice(numbers, chance.randint(1, 4)))
            for number in added:
                store.add_episode(episode(number))
            store.flush()
            os.write(acknowledged, struct.pack(f"{len(added)}q", *added))


def _read(path: str, stop: Any, batches: Any, follow: float) -> None:
    with dr.open(path, follow=follow, cache=0) as store:
        sampler, most = dr.Sampler(store, selector=dr.Prioritized()), 0
        while not stop.wait(0.02):
            if (count := len(sampler)) < most:
                raise WrongDataError(f"{most} steps became {count}")
            if most := count:
                check_batch(batch := sampler.sample(32))
                sampler.update_priorities(batch["ids"], batch["obs"] % 5)
                with batches.get_lock():
                    batches.value += 1
