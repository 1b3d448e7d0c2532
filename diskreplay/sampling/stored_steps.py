"""Finds the ids of the steps that are live in versions of a store, from its segments' records."""

import contextlib

from diskreplay._util.arrays import Array
from diskreplay.sampling.priorities.range_map import RangeMap
from diskreplay.segment import encoding, timeslices
from diskreplay.segment.archive import SegmentHeader
from diskreplay.storage import log
from diskreplay.storage.index import Index
from diskreplay.storage.readable_backend import ReadableBackend


class StoredSteps:
    """Tells live steps from dead in any versions of one store. It reads each header only once."""

    def __init__(self, backend: ReadableBackend) -> None:
        self._backend = backend
        # By a segment's files, which are its own and its patches.
        self._headers_and_records: dict[object, tuple[list[SegmentHeader], Array]] = {}

    def in_any_version(self, newest: Index, table: str) -> RangeMap:
        """Return the ids of the steps that are live in the newest version, or that a tag holds."""
        ids = self.live_steps(newest, table)
        for tag in newest.tags.values():
            ids = ids.union(self.live_steps(log.load_tagged(self._backend, tag, newest), table))
        return ids

    def live_steps(self, index: Index, table: str) -> RangeMap:
        """Return the ids of the steps that are live in one version."""
        live = timeslices.joined(self._live_records(index, table))
        live = live[live["length"] > 0]
        return RangeMap.of(live["first_id"], live["length"])

    def _live_records(self, index: Index, table: str) -> list[Array]:
        """Return the live records of each of the table's segments, and remember their headers."""
        state = index.table(table)
        unread = [entry for entry in state.segments if entry.files not in self._headers_and_records]
        with contextlib.closing(self._backend.range_reader()) as files:
            results = encoding.read_records(files, self._backend.location, unread)
        for entry, headers_and_records in zip(unread, results, strict=True):
            self._headers_and_records[entry.files] = headers_and_records
        budgets = state.budgets()
        live_by_segment = []
        for entry in state.segments:
            _, records = self._headers_and_records[entry.files]
            budget = budgets[entry.file.name]
            live_by_segment.append(timeslices.live_part(records, state.deleted, budget))
        return live_by_segment
