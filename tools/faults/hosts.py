"""What one host does, another must see at once. `here` and `there` are two mounts of one folder."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import diskreplay as dr
from diskreplay.storage import log
from diskreplay.storage.locations import backend_for
from faults.episodes import WrongDataError, check_batch, check_store, episode

_ROUNDS = 4


def run(here: Path, there: Path) -> dict[str, int]:
    """Raises if the second host's view is ever stale."""
    checks = (flushes, deletions, floors, priorities, missed_names, deleted_files)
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
        # Or the reads might never reach the server.
        for file in (there / "segments").iterdir():
            with file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        dr.compact(here)
        dr.gc(here, grace=0)
        check_batch(sampler.sample(99))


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


def _expect(what: str, found: Any, expected: Any) -> None:
    if found != expected:
        raise WrongDataError(f"on the other host, {what} is {found} and not {expected}")
