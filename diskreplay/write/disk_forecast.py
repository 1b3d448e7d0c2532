"""How fast a table is written, and how much disk its dropped files take at that rate."""

import collections
import contextlib
import itertools
from typing import NamedTuple

from diskreplay.errors import CorruptionError
from diskreplay.storage import garbage_collection, index_file
from diskreplay.storage.index import Index
from diskreplay.storage.readable_backend import ReadableBackend
from diskreplay.write import compaction

_SHORTEST_MEASUREMENT = 1.0
_VERSIONS_SAMPLED = 16


class WriteRate(NamedTuple):
    """The bytes on disk that all writers add to a table, without those that merges rewrite."""

    per_second: float
    per_commit: float

    def dropped_bytes(self, table_bytes: float, grace: float) -> float:
        """The most that a full table of this size takes beyond its live steps."""
        if self.per_commit < 1:
            return 0
        merges, segment_bytes = compaction.expected_merges(self.per_commit, table_bytes)
        # Collections only follow commits, files go whole, and the oldest one is partly evicted.
        written = (
            self.per_second * garbage_collection.longest_deletion_delay(grace) + self.per_commit
        )
        return (1 + merges) * written + (2 + merges) * segment_bytes


def measure(backend: ReadableBackend, newest: Index) -> dict[str, WriteRate]:
    """The rate of each table that the last commits added to; none if they took under a second.

    It goes by the times of the index files, so it also holds for writers that have ended.
    """
    ages = {
        v: age for v, age in garbage_collection.index_ages(backend).items() if v <= newest.version
    }
    recent = _indexes(backend, list(ages)[-_VERSIONS_SAMPLED:], newest)
    batches = [
        (before, after)
        for before, after in itertools.pairwise(recent)
        if (after.version, after.batches) == (before.version + 1, before.batches + 1)
    ]
    if not batches:
        return {}
    added: collections.Counter[str] = collections.Counter()
    for before, after in batches:
        known = before.files()
        for name, state in after.tables.items():
            pages = (page for page in state.pages if page.name not in known)
            new = (each for page in pages for each in page.segments if each.file.name not in known)
            added[name] += sum(each.size for each in new)

    # A pause between two runs must not count, unless commits are that far apart.
    last = batches[-1][1]
    oldest_age = max(ages[last.version] + garbage_collection.GRACE_SECONDS, ages[last.version - 1])
    first_version = min(version for version, age in ages.items() if age <= oldest_age)
    first = next(iter(_indexes(backend, [first_version], newest)), batches[0][0])
    seconds = ages[first.version] - ages[last.version]
    if seconds < _SHORTEST_MEASUREMENT or last.batches < 2:
        return {}
    commits_per_second = (last.batches - first.batches) / seconds
    return {
        name: WriteRate(commits_per_second * size / len(batches), size / len(batches))
        for name, size in added.items()
        if size
    }


def _indexes(backend: ReadableBackend, versions: list[int], newest: Index) -> list[Index]:
    found = []
    for version in versions:
        with contextlib.suppress(FileNotFoundError, CorruptionError):  # It was collected.
            found.append(index_file.load(backend, version, newest))
    return found
