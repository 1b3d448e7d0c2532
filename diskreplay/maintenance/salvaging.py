"""Makes sound tables out of one version, by leaving out the episodes that damage has hit.

An episode that loses any step is dropped whole, also from the sound segments that hold parts of it.
"""

import contextlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.maintenance import segment_checks, survey
from diskreplay.maintenance.lost_episodes import SurveyedSegment, lost_episodes
from diskreplay.maintenance.segment_checks import CheckedSegment
from diskreplay.maintenance.survey import DamagedFile
from diskreplay.read.row_reader import RowReader, uncached_reader
from diskreplay.segment.schema import Schema, stored_schema
from diskreplay.storage import names
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index, Page, Segment, TableState
from diskreplay.storage.log import Log
from diskreplay.write import compaction


class RepairWorkbench:
    """Checks and rewrites segments for one repair, and remembers the results.

    A repair has to begin again whenever a writer changes a damaged table. Since each segment is
    checked and rewritten only once, the repair can still keep up with the writer.

    Args:
        backend: The store.
        open_readers: Closes the readers that the workbench opens.
    """

    def __init__(self, backend: Backend, open_readers: contextlib.ExitStack) -> None:
        self.backend = backend
        self._open_readers = open_readers
        self._reader_by_schema: dict[tuple[str, bool], RowReader] = {}
        self._checked: dict[object, CheckedSegment] = {}
        self._rewritten: dict[object, tuple[Segment, ...]] = {}

    def reader(self, index: Index, table: str) -> RowReader:
        """Return the reader for the table's schema. Checked records have its addresses."""
        return self._reader_for(stored_schema(self.backend.location, index, table))

    def check(self, reader: RowReader, entry: Segment) -> CheckedSegment:
        """Check every chunk of a segment. This is a `survey.SegmentCheck`.

        It takes only the schema from `reader`, and reads through the workbench's own reader, so
        that the addresses in the result stay valid.
        """
        reader = self._reader_for(reader.schema)
        key = (reader, entry.files)
        if key not in self._checked:
            self._checked[key] = segment_checks.check_fully(self.backend, reader, entry, deep=False)
        # The same files may have another entry by now, for example after a deletion.
        return self._checked[key]._replace(entry=entry)

    def survey_tables(self, index: Index) -> dict[str, list[SurveyedSegment]]:
        """Check the segments that `index` lists, and return them for each table with a schema."""
        return {
            table: survey.survey_segments(self.reader(index, table), state, self.check)
            for table, state in index.tables.items()
            if state.schema is not None
        }

    def rewrite(self, target: Log, table: str, records: Array) -> tuple[Segment, ...]:
        """Write a segment with these records to the store of `target`, and return its entry.

        The result is empty if there are no records.
        """
        index = target.index
        reader = self.reader(index, table)
        key = (target.backend.location, reader, records.tobytes())
        entries = self._rewritten.get(key)
        # A file from an earlier attempt cannot be committed once the GC horizon has passed it.
        if entries is None or any(
            names.version_seen(entry.file.name) < index.horizon for entry in entries
        ):
            entries = compaction.rewrite(reader, target, index, table, records)
            self._rewritten[key] = entries
        return entries

    def _reader_for(self, schema: Schema) -> RowReader:
        key = (json.dumps(schema.to_json()), schema.holds_items)
        if key not in self._reader_by_schema:
            reader = self._open_readers.enter_context(uncached_reader(self.backend, schema))
            self._reader_by_schema[key] = reader
        return self._reader_by_schema[key]


class SalvagedVersion:
    """One version of a store, and what can be kept of it. Only `write_tables` writes anything.

    Args:
        workbench: The workbench that has checked the segments.
        index: The version's index. Its own lists of segments are not used.
        segments_by_table: The checked segments of each table, oldest first.
        most_live: For some tables, a limit on the number of live steps.

    Attributes:
        damage: The damaged files of segments and labels, by name.
    """

    def __init__(
        self,
        workbench: RepairWorkbench,
        index: Index,
        segments_by_table: Mapping[str, Sequence[SurveyedSegment]],
        most_live: Mapping[str, int] | None = None,
    ) -> None:
        self.index = index
        self.segments_by_table = segments_by_table
        self.damage = {
            damaged.file: damaged for damaged in survey.damage_to_labels(workbench.backend, index)
        }
        self._workbench = workbench
        self._most_live = most_live or {}
        # The ids of the episodes that each table loses.
        self._lost_by_table: dict[str, Array] = {}
        for table, segments in segments_by_table.items():
            self._note_losses(table, segments)

    def damaged_tables(self) -> set[str]:
        """Return the tables that lose a file or an episode."""
        affected = {damaged.table for damaged in self.damage.values()} | self._lost_by_table.keys()
        return {table for table in self.segments_by_table if table in affected}

    def step_count(self, table: str) -> int:
        """Return how many steps the table will have after the repair."""
        count = sum(
            int(self._kept_records(table, segment)["length"].sum())
            for segment in self.segments_by_table[table]
        )
        capacity = self.index.table(table).capacity
        return min(count, capacity or count, self._most_live.get(table, count))

    def write_tables(self, target: Backend, tables: Collection[str]) -> dict[str, TableState]:
        """Return these tables without their damage, and write their new segments to `target`."""
        return {table: self._write_table(Log(target, self.index), table) for table in tables}

    def _note_losses(self, table: str, segments: Sequence[SurveyedSegment]) -> None:
        """Record a table's damaged files, and the episodes that are lost with them."""
        state = self.index.table(table)
        lost_by_file = lost_episodes(segments, state.deleted)
        losing_tables = {table}
        if state.holds_items:
            # The table "a/b" holds parts of the items of table "a", under the same episode ids. An
            # item that loses a part has to leave "a" too.
            losing_tables.add(table.partition("/")[0])
        for segment in segments:
            for file, problem in segment.checked.problems.items():
                ids = lost_by_file.get(file, NO_INDEXES)
                self.damage[file] = DamagedFile(file, problem, table, ids.tolist())
                for name in losing_tables:
                    self._lost_by_table[name] = np.union1d(self._lost_episodes(name), ids)

    def _lost_episodes(self, table: str) -> Array:
        return self._lost_by_table.get(table, NO_INDEXES)

    def _kept_records(self, table: str, segment: SurveyedSegment) -> Array:
        """Return the segment's live records, without those of lost episodes."""
        records = segment.live_records
        return records[~np.isin(records["episode_id"], self._lost_episodes(table))]

    def _write_table(self, target: Log, table: str) -> TableState:
        """Rewrite each segment that is damaged or loses steps, and return the repaired table."""
        entries: list[Segment] = []
        live = 0
        for segment in self.segments_by_table[table]:
            kept = self._kept_records(table, segment)
            is_intact = not segment.checked.problems and len(kept) == len(segment.live_records)
            if is_intact and segment.can_stay:
                entries.append(segment.checked.entry)
                live += segment.live_count
            else:
                rewritten = self._workbench.rewrite(target, table, kept)
                entries += rewritten
                live += sum(entry.cost for entry in rewritten)
        state = self.index.table(table)
        sound_labels = tuple(file for file in state.labels if file.name not in self.damage)
        state = replace(state, labels=sound_labels)
        if not state.holds_items:
            # Mark the lost episodes as deleted, so that a writer which still has one of them open
            # cannot add to it.
            state = replace(state, deleted=state.deleted.with_ids(self._lost_episodes(table)))
        live = min(live, self._most_live.get(table, live))
        if state.capacity is not None:
            live = min(live, state.capacity)
        return state.with_pages([Page(tuple(entries))], live)
