"""A crash, a power loss and three errors, at every system call of a short life of a store."""

import contextlib
import copy
import errno
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import diskreplay as dr
from faults.disk import Disk
from faults.episodes import WrongDataError, check_store, episode

T = TypeVar("T")

_SELECTOR = dr.Prioritized(alpha=1, beta=1, eps=0, name="run")
_ERRORS = [(errno.ENOSPC, False), (errno.EIO, False), (errno.EIO, True)]


@dataclass
class _Promised:
    """What must hold, whenever the writer stops."""

    flushed: set[int] = field(default_factory=set)
    deleted: set[int] = field(default_factory=set)
    tagged: set[int] | None = None
    # The last priority of the first step whose save has returned, and any that was tried since.
    priorities: list[int] = field(default_factory=lambda: [1])


class Scenario(NamedTuple):
    """A `life` keeps up to date what is `promised`, and `check` raises unless a store has that."""

    promised: Callable[[], Any]
    life: Callable[[Path, Any], None]
    check: Callable[[Path, Any], None]


def run(folder: Path, scenario: Scenario, every: int = 1) -> dict[str, int]:
    """Inject at each `every`-th call. Returns how many calls and cases there were."""
    with (
        mock.patch("diskreplay.storage.paging.PAGE_SEGMENTS", 1),
        mock.patch("diskreplay.storage.garbage_collection.INDEXES_KEPT", 2),
        mock.patch("diskreplay.sampling.priorities.saver._SHORTEST_PAUSE", 3600),
        mock.patch.object(logging.getLogger("diskreplay"), "disabled", True),
        warnings.catch_warnings(action="ignore", category=dr.CapacityWarning),  # After ENOSPC.
    ):
        calls, images = _crashes(folder, scenario, every)
        for call in range(0, calls, every):
            for number, after_success in _ERRORS:
                _error(folder, scenario, call, number, after_success)
    return {"calls": calls, "distinct images": images, "errors": 3 * len(range(0, calls, every))}


def _life(path: Path, promised: _Promised) -> None:
    store = patiently(lambda: dr.open(path, "a", flush_every=None))

    def add(*numbers: int) -> None:
        for number in numbers:
            patiently(lambda: store.add_episode(episode(number)))  # noqa: B023
        patiently(store.flush)
        promised.flushed |= set(numbers)

    def delete() -> None:
        store.refresh()
        if len(ids := store.episodes()["id"]) == 4:
            store.delete_episodes(ids[2:3])

    def tag() -> None:
        store.refresh()
        if not store.tags:
            store.tag("early")

    add(1, 2)
    patiently(tag)
    promised.tagged = {1, 2}
    add(3, 4)
    sampler = patiently(lambda: dr.Sampler(store, selector=_SELECTOR))
    for priority in (2, 4):
        sampler.update_priorities(sampler.ids()[:1], [priority])
        promised.priorities.append(priority)
        patiently(sampler.flush)
        promised.priorities = [priority]
    promised.flushed.remove(3)
    patiently(delete)
    promised.deleted.add(3)
    add(5)
    with mock.patch("diskreplay.write.compaction._MOST_MERGED", 1):  # Leaves enough for pages.
        patiently(lambda: dr.compact(path))
    patiently(lambda: dr.gc(path, grace=0))
    add(6)
    patiently(lambda: dr.compact(path))
    patiently(lambda: dr.gc(path, grace=0))
    patiently(store.close)


def patiently(action: Callable[[], T]) -> T:
    """One call fails, so the second try must work. The error must be one of ours."""
    try:
        return action()
    except dr.DiskReplayError as error:
        if isinstance(error, dr.CorruptionError) or not isinstance(error, OSError):
            raise
    return action()


def _check(path: Path, promised: _Promised) -> None:
    with dr.open(path, "a") as store:
        if check_store(store, promised.flushed) & promised.deleted:
            raise WrongDataError("a deleted episode is back")
        if len(store):
            sampler = dr.Sampler(store, selector=_SELECTOR)
            if (
                found := 1 / sampler.get(sampler.ids()[:1])["weights"][0]
            ) not in promised.priorities:
                raise WrongDataError(f"priority {found}, not one of {promised.priorities}")
        store.add_episode(episode(99))
    with dr.open(path) as store:
        check_store(store, promised.flushed | {99})
    if promised.tagged is not None:
        with dr.open(path, version="early") as store:
            check_store(store, promised.tagged)
    if not (found := dr.verify(path))["ok"]:
        raise WrongDataError(found["damage"])


SCENARIO = Scenario(_Promised, _life, _check)


@contextlib.contextmanager
def _root(folder: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=folder) as root:
        yield Path(root).resolve()


def _crashes(folder: Path, scenario: Scenario, every: int) -> tuple[int, int]:
    promised, calls = scenario.promised(), 0
    cases: dict[tuple[tuple[tuple[str, bytes], ...], str], Any] = {}

    def watch(name: str, call: Callable[[], Any]) -> Any:
        nonlocal calls
        for image in disk.images() if calls % every == 0 else ():
            cases[tuple(sorted(image.items())), repr(promised)] = copy.deepcopy(promised)
        calls += 1
        return call()

    with _root(folder) as root, (disk := Disk(root, watch)).installed():
        scenario.life(root / "store", promised)
    for (files, _), then in cases.items():
        with _root(folder) as root:
            for name, data in files:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(data)
            scenario.check(root / "store", then)
    return calls, len(cases)


def _error(
    folder: Path, scenario: Scenario, failing: int, number: int, after_success: bool
) -> None:
    promised, calls, failed = scenario.promised(), -1, ""

    def fail(name: str, call: Callable[[], Any]) -> Any:
        nonlocal calls, failed
        calls += 1
        if calls != failing:
            return call()
        failed = name
        # A descriptor is released even by a close that fails.
        if after_success or name == "close":
            result = call()
            if name == "open":
                os.close(result)
        raise OSError(number, os.strerror(number))

    with _root(folder) as root:
        try:
            with Disk(root, fail).installed():
                scenario.life(root / "store", promised)
            scenario.check(root / "store", promised)
        except Exception as error:
            error.add_note(f"Call {failing} ({failed}) failed, {after_success=}.")
            raise
