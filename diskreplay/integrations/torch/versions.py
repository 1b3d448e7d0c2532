"""Keeps a `DataLoader`'s workers at the steps and the values that their parent's handles see."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from diskreplay.errors import GoneError
from diskreplay.integrations.torch.parent import InParent
from diskreplay.read.edit_detection import EditState, edit_state_of
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.storage.index import Index
from diskreplay.store.handle import Handle

T = TypeVar("T")


class ParentVersions:
    """The parent's side. Its lists have an entry for each sampler."""

    def __init__(self, samplers: Sequence[Sampler]) -> None:
        self._samplers = samplers
        # By sampler: its table's edits, and the version at which they were first seen.
        self._edits: dict[int, tuple[EditState, int]] = {}

    @property
    def handles(self) -> list[Handle]:
        """Those of the samplers."""
        return [batcher_of(sampler).handle for sampler in self._samplers]

    def flush(self) -> None:
        """Workers see only what is committed."""
        for handle in self.handles:
            handle.flush_if_writing()

    def current(self) -> list[Index]:
        """The versions that the handles are at. Raises if a sampler is closed."""
        for sampler in self._samplers:
            batcher_of(sampler).require_open()
        return [handle.index for handle in self.handles]

    def edited_since(self, versions: Sequence[int]) -> list[Index | None]:
        """The current version of each table that may have been edited since the given one."""
        found: list[Index | None] = []
        for place, (handle, index) in enumerate(zip(self.handles, self.current(), strict=True)):
            edits = edit_state_of(index, handle.name)
            if place not in self._edits or self._edits[place][0] != edits:
                self._edits[place] = edits, index.version
            found.append(index if versions[place] < self._edits[place][1] else None)
        return found


class WorkerVersions:
    """A dataset's side. In a worker it moves the handles, and elsewhere they are the user's own.

    A worker takes up adds only when an epoch begins, so that timing changes no batch.
    """

    def __init__(self, samplers: Sequence[Sampler]) -> None:
        self._parent = InParent(ParentVersions(samplers))
        self._settled_in: int | None = None
        self._parent.local.flush()  # For the copies of the dataset that are no worker's.

    @property
    def has_begun(self) -> bool:
        """Whether this worker has called `begin`."""
        return self._settled_in == os.getpid()

    def begin(self, workers: int) -> None:
        """In a worker: take its share of the cache, and all that the parent has added so far."""
        for handle in self._parent.local.handles:
            handle.become_worker(workers)
        self._settled_in = os.getpid()
        self._parent.call(ParentVersions.flush)
        self._move_to(self._parent.call(ParentVersions.current))

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call `action` once this process has seen every edit that the parent has."""
        if not self._parent.is_remote:
            return action(*arguments)
        own = [handle.index.version for handle in self._parent.local.handles]
        self._move_to(self._parent.call(ParentVersions.edited_since, own))
        while True:
            try:
                return action(*arguments)
            except GoneError:
                parents = self._parent.call(ParentVersions.current)
                if not (self._move_to(parents) or self._move_to(self._newest_if_unedited())):
                    raise

    def _newest_if_unedited(self) -> list[Index | None]:
        """After a collection, such a version has the same values for the steps that it keeps."""
        found: list[Index | None] = []
        for handle in self._parent.local.handles:
            own, newest = handle.index, handle.load_newest_index()
            is_alike = edit_state_of(newest, handle.name) == edit_state_of(own, handle.name)
            found.append(newest if is_alike and newest.store_id == own.store_id else None)
        return found

    def _move_to(self, indexes: Sequence[Index | None]) -> bool:
        """Returns whether any handle has moved on."""
        pairs = zip(self._parent.local.handles, indexes, strict=True)
        moved = [handle.advance_to(index) for handle, index in pairs if index is not None]
        return any(moved)
