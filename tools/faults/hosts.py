"""What one host does, another must see at once. `here` and `there` are two mounts of one folder."""

import contextlib
import ctypes
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil

import diskreplay as dr
from diskreplay import kernels
from diskreplay.storage import log, names
from diskreplay.storage.locations import backend_for
from faults.episodes import WrongDataError, check_batch, check_store, episode

_ROUNDS = 4


def run(here: Path, there: Path) -> dict[str, int]:
    """Raises if the second host's view is ever stale."""
    listings = (flushes, deletions, floors, crowded_listings, priorities)
    checks = (*listings, missed_names, deleted_files, deleted_mapped_files, deleted_drafts)
    for check in checks:
        check(here / check.__name__, there / check.__name__)
    return {"checks": len(checks)}


def flushes(here: Path, there: Path) -> None:
    """`refresh` takes up each flush."""
    with dr.open(here, "a") as store, dr.open(there) as reader, _watched(here, there):
        for number in range(_ROUNDS):
            store.add_episode(episode(number))
            store.flush()
            reader.refresh()
            check_store(reader, range(number + 1))


def deletions(here: Path, there: Path) -> None:
    """After a deletion the store is sound, and `repair` leaves the episode deleted."""
    with dr.open(here, "a") as store, _watched(here, there):
        for number in range(_ROUNDS):
            store.add_episode(episode(number))
        store.flush()
        for _ in range(_ROUNDS):
            store.delete_episodes(store.episodes()["id"][:1])
            _expect("the damage", dr.repair(there, apply=True)["damage"], [])
            with dr.open(there) as reader:
                _expect("the number of steps", len(reader), len(store))


def floors(here: Path, there: Path) -> None:
    """The floor, on which the commit protocol rests, is read as it is now."""
    dr.open(here, "a").close()
    with _watched(here, there):
        for floor in range(1, _ROUNDS + 1):
            log.raise_floor(backend_for(here), floor)
            _expect("the floor", log.read_floor(backend_for(there)), floor)


def crowded_listings(here: Path, there: Path, rounds: int = 60) -> None:
    """The floor is read as it is now, though others on that host keep reading it too."""
    dr.open(here, "a").close()
    theirs, is_over = backend_for(there), threading.Event()

    def keep_reading() -> None:
        while not is_over.is_set():
            log.read_floor(theirs)

    with ThreadPoolExecutor() as pool:
        crowd = [pool.submit(keep_reading) for _ in range(3)]
        try:
            for floor in range(1, rounds + 1):
                # Without the syncs of `raise_floor`, so that the listing follows at once.
                os.rename(*(here / names.numbered(names.FLOOR, n) for n in (floor - 1, floor)))
                _expect("the floor", log.read_floor(theirs), floor)
        finally:
            is_over.set()
    for each in crowd:
        each.result()


def priorities(here: Path, there: Path) -> None:
    """A run that resumes on the other host has the last priorities that were saved."""
    selector = dr.Prioritized(alpha=1, beta=1, eps=0, name="run")
    with dr.open(here, "a") as store, _watched(here, there):
        store.add_episode(episode(1))
        store.flush()
        for priority in (2**number for number in range(1, _ROUNDS + 1)):
            with dr.Sampler(store, selector=selector) as sampler:
                sampler.update_priorities(sampler.ids(), [1, priority])
            with dr.open(there) as reader, dr.Sampler(reader, selector=selector) as resumed:
                _expect("the priority", 1 / resumed.get(resumed.ids())["weights"][1], priority)


def missed_names(here: Path, there: Path) -> None:
    """A store, a folder in it and a version are found, though they were missing a moment ago."""
    for number in range(_ROUNDS):
        name = f"{number}/store"
        with contextlib.suppress(dr.StoreNotFoundError):
            dr.open(there / name)
        with _watched(here, there), dr.open(here / name, "a") as store:
            store.add_episode(episode(number))
            with contextlib.suppress(KeyError):
                dr.open(there / name, version=store.version + 1)
            store.flush()
            with dr.open(there / name, version=store.version) as reader:
                check_store(reader, [number])
            _expect("the damage", dr.verify(there / name, quick=True)["damage"], [])


def deleted_files(here: Path, there: Path) -> None:
    """A reader follows its rows when the files that it has open are merged and deleted."""
    with dr.open(here, "a") as store:
        for number in range(_ROUNDS):
            store.add_episode(episode(number))
            store.flush()
    with dr.open(there, cache=0) as reader:
        sampler = dr.Sampler(reader)
        check_batch(sampler.sample(99))
        _drop_pages(there)
        dr.compact(here)
        dr.gc(here, grace=0)
        check_batch(sampler.sample(99))


def deleted_mapped_files(here: Path, there: Path) -> None:
    """The same holds for files that the reader has mapped, whose pages then raise SIGBUS."""
    noise = np.random.default_rng(0).integers(256, size=(2, 5000, 64), dtype=np.uint8)
    with dr.open(here, "a") as store:
        for rows in noise:
            store.add_episode({"noise": rows})
            store.flush()
    with dr.open(there, cache=0) as reader:
        sampler = dr.Sampler(reader)
        sampler.sample(999)
        _expect("the number of mapped files", _drop_pages(there), 2 * kernels.CAN_MAP)
        dr.compact(here)
        dr.gc(here, grace=0)
        _expect("the number of segments", len(os.listdir(here / "segments")), 1)
        is_right = sampler.get(sampler.ids())["noise"].tobytes() == noise.tobytes()
        _expect("the rightness of the rows", is_right, True)


def deleted_drafts(here: Path, there: Path) -> None:
    """A segment, an index or a save is written again if the other host collects it half made."""
    selector = dr.Prioritized(alpha=1, beta=1, eps=0, name="run")
    with dr.open(here, "a", flush_every=None) as store:
        for number, folder in enumerate(("segments", "index")):
            store.add_episode(episode(number))
            with _collected_while_written(here / folder, there):
                store.flush()
        with (
            dr.Sampler(store, selector=selector) as sampler,
            _collected_while_written(here / "priorities", there),
        ):
            sampler.update_priorities(sampler.ids(), [1] + [2] * (len(sampler) - 1))
            sampler.flush()
    with dr.open(there) as reader, dr.Sampler(reader, selector=selector) as resumed:
        check_store(reader, range(2))
        _expect("the priority", 1 / resumed.get(resumed.ids())["weights"][1], 2)


@contextlib.contextmanager
def _collected_while_written(folder: Path, there: Path) -> Iterator[None]:
    """Once a file is opened for writing under `folder`, the other host collects the store."""
    real = os.open
    drafts: list[str] = []

    def opening(path: str, flags: int, *mode: int) -> int:
        descriptor = real(path, flags, *mode)
        if flags & os.O_CREAT and Path(path).is_relative_to(folder) and not drafts:
            drafts.append(Path(path).name)
            _expect("the draft collected", drafts[0] in str(dr.gc(there, grace=0)["files"]), True)
        return descriptor

    with mock.patch.object(os, "open", opening):
        yield
    _expect("the number of drafts", len(drafts), 1)


@contextlib.contextmanager
def _watched(here: Path, there: Path) -> Iterator[None]:
    """Just before a name is made, the other host lists its folder and misses it there.

    That is the worst moment: a folder's times may not change again if it has only just changed.
    """

    def watching(call: Callable[..., None]) -> Callable[..., None]:
        def watched(*paths: str) -> None:
            if Path(paths[-1]).is_relative_to(here):
                seen = there / Path(paths[-1]).relative_to(here)
                with contextlib.suppress(FileNotFoundError):
                    os.listdir(seen.parent)
                    os.lstat(seen)
            call(*paths)

        return watched

    with mock.patch.multiple(
        os, link=watching(os.link), rename=watching(os.rename), mkdir=watching(os.mkdir)
    ):
        yield


def _drop_pages(store: Path) -> int:
    """Make the next reads of the segments reach the server. Returns how many mappings they have."""
    folder = (store / "segments").resolve()
    areas = psutil.Process().memory_maps(grouped=False)
    areas = [area for area in areas if Path(area.path).parent == folder]
    for area in areas:
        start, stop = (int(address, 16) for address in area.addr.split("-"))
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED
        )
    for file in folder.iterdir():
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return len(areas)


def _expect(what: str, found: Any, expected: Any) -> None:
    if found != expected:
        raise WrongDataError(f"on the other host, {what} is {found} and not {expected}")
