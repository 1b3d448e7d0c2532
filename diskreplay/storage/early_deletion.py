"""Deletes dropped files ahead of a collection, which is possible with no byte free.

A collection commits a sweep first, so that no writer can still commit what it deletes. A segment
that neither the newest version nor a tag lists needs no sweep in two cases: its name is below the
horizon already, or an earlier version listed it: only a restore brings a file back, from a tag.
"""

import contextlib
import errno
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from diskreplay.errors import CorruptionError
from diskreplay.storage import features, garbage_collection, index_file, log, names
from diskreplay.storage.commit import Committer
from diskreplay.storage.index import Index
from diskreplay.storage.log import Log


def is_disk_full(error: OSError) -> bool:
    """Whether the disk, or the user's quota on it, is used up."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


class DroppedSegments(NamedTuple):
    """The size of each file in `segments/` that neither `newest` nor its tags list."""

    newest: Index
    sizes: dict[str, int]

    @property
    def bytes(self) -> int:
        """Their total size."""
        return sum(self.sizes.values())


class Reclaimer:
    """Finds and deletes a store's dropped segments and old indexes. For one thread at a time."""

    def __init__(self, store_log: Log) -> None:
        self._log = store_log
        self._backend = store_log.backend
        # Not the writer's committer: this one commits between the attempts of the writer's commit.
        self._committer = Committer(store_log)
        # Indexes below this version have been read. The two fields below keep what they told.
        self._read_below = 0
        self._last_listed: dict[str, int] = {}
        self._once_committed: set[str] = set()

    def dropped(self) -> DroppedSegments:
        """The segments that are dropped or not committed yet. Empty while a tag is unreadable."""
        index = self._log.refresh()
        needed = index.files()
        try:
            for tag in index.tags.values():
                needed |= log.load_tagged(self._backend, tag, index).files()
        except CorruptionError:  # Each collection reports it.
            return DroppedSegments(index, {})
        sizes = {
            name: info.size
            for name, info in self._backend.find(names.SEGMENTS).items()
            if name not in needed and names.is_segment(name.removesuffix(names.PARTIAL))
        }
        return DroppedSegments(index, sizes)

    def deletable(self, dropped: DroppedSegments, horizon: int = 0) -> DroppedSegments:
        """The dropped files that no writer can commit any more, in the order of dropping.

        If raising the horizon to `horizon` adds some, and there is room to commit, it is raised.
        """
        features.require_for_writing(self._backend.location, dropped.newest.write_features)
        self._read_old_indexes(dropped)
        index, sizes = dropped
        committable = {
            name
            for name in sizes.keys() - self._once_committed
            if names.version_seen(name) >= index.horizon
        }
        if any(names.version_seen(name) < horizon for name in committable):
            try:
                self._committer.commit(
                    lambda now: now if now.horizon >= horizon else replace(now, horizon=horizon)
                )
                return self.deletable(self.dropped())
            except OSError as error:
                if not is_disk_full(error):
                    raise
        in_order = sorted(sizes.keys() - committable, key=self._last_version)
        return DroppedSegments(index, {name: sizes[name] for name in in_order})

    def delete(self, files: Collection[str]) -> None:
        """Delete files that `deletable` gave."""
        # The version that dropped them must outlast a power loss, whoever committed it.
        self._backend.sync(names.INDEX)
        for name in files:
            self._backend.delete(name)
        if any(name.startswith(names.SEGMENTS) for name in files):
            # Some file systems count the space as free only now.
            self._backend.sync(names.SEGMENTS)

    def seconds_dropped(self, name: str) -> float:
        """For how long, at least, a file that `deletable` gave has been dropped."""
        ages, last_version = garbage_collection.index_ages(self._backend), self._last_version(name)
        return next((age for version, age in ages.items() if version > last_version), 0.0)

    def delete_indexes(self, newest_kept: int, spared: Collection[int] = ()) -> list[str]:
        """Delete the untagged indexes, but for the newest few and `spared`. Returns the names."""
        index = self._log.refresh()
        features.require_for_writing(self._backend.location, index.write_features)
        floor = index.version - newest_kept
        files = garbage_collection.old_indexes(self._backend, index, floor, spared)
        if files:
            self._backend.sync(names.INDEX)
            log.raise_floor(self._backend, floor)
            for name in files:
                self._backend.delete(name)
            self._backend.sync(names.INDEX)
        return files

    def _last_version(self, name: str) -> int:
        return self._last_listed.get(name, names.version_seen(name))

    def _read_old_indexes(self, dropped: DroppedSegments) -> None:
        index, sizes = dropped
        last_listed = {name: last for name, last in self._last_listed.items() if name in sizes}
        listed_in: dict[str, int] = {}
        for version in log.versions(self._backend):
            if self._read_below <= version < index.version:
                # Skipping a collected or damaged index only makes some files stay for longer.
                with contextlib.suppress(FileNotFoundError, CorruptionError):
                    files = index_file.load(self._backend, version, index).files()
                    listed_in |= dict.fromkeys(files & sizes.keys(), version)
        # At or below the floor, a stalled writer may have made an index that is no commit.
        floor = log.read_floor(self._backend)
        self._once_committed &= sizes.keys()
        self._once_committed |= {name for name, version in listed_in.items() if version > floor}
        self._last_listed, self._read_below = last_listed | listed_in, index.version
