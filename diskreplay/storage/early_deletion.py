"""Deletes dropped files ahead of garbage collection, which works even when the disk is full.

Garbage collection first commits a new horizon, so that no writer can still commit a file that it
deletes. That commit needs free space. But a segment that neither the newest version nor a tag lists
can be deleted without a commit in two cases:

- Its name is already below the horizon.
- An earlier version listed it. Only a restore brings such a file back, and only from a tag.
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
    """Files in `segments/` that neither `newest` nor its tags list, with their sizes by name."""

    newest: Index
    sizes: dict[str, int]

    @property
    def bytes(self) -> int:
        """The total size of the files."""
        return sum(self.sizes.values())


class Reclaimer:
    """Finds and deletes a store's dropped segments and old indexes. For one thread at a time."""

    def __init__(self, store_log: Log) -> None:
        self._log = store_log
        self._backend = store_log.backend
        # A committer of its own, because it commits between the attempts of one of the writer's
        # commits, which would otherwise seem to have landed.
        self._committer = Committer(store_log)
        # The old indexes below this version have been read, to fill the next two attributes.
        self._next_unread_version = 0
        # For each dropped file, the last version that is known to have listed it.
        self._last_listed: dict[str, int] = {}
        # The dropped files that a committed version has listed, which no writer will commit again.
        self._once_committed: set[str] = set()

    def dropped(self) -> DroppedSegments:
        """Return the segment files that are not listed: they were dropped, or await a commit.

        While a tagged index cannot be read, the result is empty.
        """
        index = self._log.refresh()
        needed = index.files()
        try:
            for tag in index.tags.values():
                needed |= log.load_tagged(self._backend, tag, index).files()
        except CorruptionError:  # Every garbage collection reports this.
            return DroppedSegments(index, {})
        sizes = {
            name: info.size
            for name, info in self._backend.find(names.SEGMENTS).items()
            if name not in needed and names.is_segment(name.removesuffix(names.PARTIAL))
        }
        return DroppedSegments(index, sizes)

    def deletable(self, dropped: DroppedSegments, horizon: int = 0) -> DroppedSegments:
        """Return the part of `dropped` that no writer can commit any more, first dropped first.

        If raising the GC horizon to `horizon` would make more files deletable, and the disk has
        room for that commit, the horizon is raised.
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
                    lambda newest: (
                        newest if newest.horizon >= horizon else replace(newest, horizon=horizon)
                    )
                )
                return self.deletable(self.dropped())
            except OSError as error:
                if not is_disk_full(error):
                    raise
        oldest_first = sorted(sizes.keys() - committable, key=self._last_version_listing)
        return DroppedSegments(index, {name: sizes[name] for name in oldest_first})

    def delete(self, files: Collection[str]) -> None:
        """Delete files that `deletable` has returned, or abandoned temporary or staging files."""
        # The version that dropped the files must survive a power loss, whoever committed it.
        self._backend.sync(names.INDEX)
        for name in files:
            self._backend.delete(name)
        if any(name.startswith(names.SEGMENTS) for name in files):
            # Some file systems count the space as free only now.
            self._backend.sync(names.SEGMENTS)

    def seconds_dropped(self, name: str) -> float:
        """Return a lower bound on the seconds since a file from `deletable` was dropped."""
        ages = garbage_collection.index_ages(self._backend)
        last_version = self._last_version_listing(name)
        return next((age for version, age in ages.items() if version > last_version), 0.0)

    def delete_indexes(self, newest_kept: int, spared: Collection[int] = ()) -> list[str]:
        """Delete old index files, and return their names.

        The `newest_kept` newest versions stay, and so do the tagged versions and those in `spared`.
        """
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

    def _last_version_listing(self, name: str) -> int:
        """Return the last version known to have listed a file, or else the version in its name."""
        return self._last_listed.get(name, names.version_seen(name))

    def _read_old_indexes(self, dropped: DroppedSegments) -> None:
        """Read the old indexes that are still unread, to see which dropped files they list."""
        index, sizes = dropped
        last_listed = {name: last for name, last in self._last_listed.items() if name in sizes}
        newly_listed: dict[str, int] = {}
        for version in log.versions(self._backend):
            if self._next_unread_version <= version < index.version:
                # Skipping a deleted or damaged index only makes some files stay for longer.
                with contextlib.suppress(FileNotFoundError, CorruptionError):
                    files = index_file.load(self._backend, version, index).files()
                    newly_listed |= dict.fromkeys(files & sizes.keys(), version)
        # An index file at or below the floor may be a stalled writer's, and not a commit.
        floor = log.read_floor(self._backend)
        self._once_committed &= sizes.keys()
        self._once_committed |= {name for name, version in newly_listed.items() if version > floor}
        self._last_listed = last_listed | newly_listed
        self._next_unread_version = index.version
