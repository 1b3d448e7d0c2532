"""Measures how fast tables are written, and predicts the disk that their dropped files will take.

A full table evicts as much as is added, and the evicted segments stay on disk for the grace period.
At a high rate, these *dropped* files take far more space than the live steps do.

`estimate` reports the prediction, and a writer warns with it before space runs short. Nothing here
deletes a file: `disk_space` does that, once space really is short.
"""

import collections
import contextlib
import itertools
from typing import NamedTuple

from diskreplay.errors import CorruptionError
from diskreplay.storage import garbage_collection, index_file
from diskreplay.storage.early_deletion import Reclaimer
from diskreplay.storage.index import Index, TableState
from diskreplay.storage.log import Log
from diskreplay.storage.readable_backend import ReadableBackend
from diskreplay.write import compaction

_SHORTEST_MEASUREMENT_SECONDS = 1.0
_VERSIONS_SAMPLED = 16


class WriteRate(NamedTuple):
    """The bytes on disk that all writers add to a table, not counting what merges rewrite."""

    per_second: float
    per_commit: float

    def dropped_bytes(self, table_bytes: float, grace: float) -> float:
        """Return the most disk that a full table takes beyond the `table_bytes` of live steps."""
        if self.per_commit < 1:
            return 0
        merges, segment_bytes = compaction.expected_merges(self.per_commit, table_bytes)
        seconds_kept = garbage_collection.longest_deletion_delay(grace)
        # One more commit, since garbage collection only runs after a commit.
        written = self.per_second * seconds_kept + self.per_commit
        # Each byte is dropped once by eviction and once by each merge. Files are dropped whole, and
        # the oldest listed segment is partly evicted, which together add a few segments.
        return (1 + merges) * written + (2 + merges) * segment_bytes


class DiskForecast(NamedTuple):
    """A prediction for all the full tables of a store together.

    Attributes:
        bytes_per_second: How fast the tables are written.
        dropped_bytes: The most that their dropped files will take at that rate.
        available_bytes: The space for dropped files: what is free, plus what they take now.
    """

    bytes_per_second: float
    dropped_bytes: float
    available_bytes: int


def is_full(state: TableState) -> bool:
    """Whether the table is at its capacity, so that each add evicts steps."""
    return state.live == state.capacity


def forecast(log: Log, grace: float) -> DiskForecast | None:
    """Predict the store's dropped files from the rate of its last commits.

    Returns None if the storage has no limit, or if no full table has a measurable rate.
    """
    backend, index = log.backend, log.index
    free_bytes = backend.free_bytes()
    if free_bytes is None:
        return None
    available_bytes = free_bytes + Reclaimer(log).dropped().bytes
    full_tables = [
        (rate, index.table(name).disk_bytes)
        for name, rate in measure(backend, index).items()
        if is_full(index.table(name))
    ]
    if not full_tables:
        return None
    return DiskForecast(
        sum(rate.per_second for rate, _ in full_tables),
        sum(rate.dropped_bytes(table_bytes, grace) for rate, table_bytes in full_tables),
        available_bytes,
    )


def measure(backend: ReadableBackend, newest: Index) -> dict[str, WriteRate]:
    """Return the write rate of each table that the last flushes added to.

    It goes by the ages of the index files, so it also works for writers that have ended. The result
    is empty if the store has had only one flush, or the flushes span less than a second.
    """
    all_ages = garbage_collection.index_ages(backend)
    ages = {version: age for version, age in all_ages.items() if version <= newest.version}
    recent_indexes = _load_indexes(backend, list(ages)[-_VERSIONS_SAMPLED:], newest)
    # The index before and after each flush. `Index.batches` counts the commits that add or change
    # steps, so the rarer ones, such as an import or an `update_meta`, pass for flushes here.
    flushes = [
        (before, after)
        for before, after in itertools.pairwise(recent_indexes)
        if after.version == before.version + 1 and after.batches == before.batches + 1
    ]
    if not flushes:
        return {}
    added_bytes: collections.Counter[str] = collections.Counter()
    for before, after in flushes:
        old_files = before.files()
        for name, state in after.tables.items():
            added_bytes[name] += sum(
                segment.size
                for page in state.pages
                if page.name not in old_files
                for segment in page.segments
                if segment.file.name not in old_files
            )

    # Count the flushes in one default grace period before the last flush, so that a pause between
    # two training runs does not count. If commits are further apart, go back at least one version.
    last = flushes[-1][1]
    oldest_age = max(ages[last.version] + garbage_collection.GRACE_SECONDS, ages[last.version - 1])
    first_version = min(version for version, age in ages.items() if age <= oldest_age)
    loaded = _load_indexes(backend, [first_version], newest)
    first = loaded[0] if loaded else flushes[0][0]
    seconds = ages[first.version] - ages[last.version]
    if seconds < _SHORTEST_MEASUREMENT_SECONDS or last.batches < 2:
        return {}
    commits_per_second = (last.batches - first.batches) / seconds
    return {
        name: WriteRate(commits_per_second * size / len(flushes), size / len(flushes))
        for name, size in added_bytes.items()
        if size
    }


def _load_indexes(backend: ReadableBackend, versions: list[int], newest: Index) -> list[Index]:
    """Load these versions, skipping those that garbage collection has made unreadable."""
    indexes = []
    for version in versions:
        with contextlib.suppress(FileNotFoundError, CorruptionError):
            indexes.append(index_file.load(backend, version, newest))
    return indexes
