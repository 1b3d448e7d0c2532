"""One version's tables, less the episodes that damaged files cost."""

import contextlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.maintenance import segment_checks, survey
from diskreplay.maintenance.lost_episodes import Holding, lost_episodes
from diskreplay.maintenance.segment_checks import Checked
from diskreplay.maintenance.survey import Damage
from diskreplay.read.row_reader import RowReader, uncached_reader
from diskreplay.segment.schema import Schema, stored_schema
from diskreplay.storage import names
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index, Page, Segment, TableState
from diskreplay.storage.log import Log
from diskreplay.write import compaction


class Workbench:
    """Checks and rewrites each segment only once, so that a repair can keep up with writers."""

    def __init__(self, backend: Backend, readers: contextlib.ExitStack) -> None:
        self.backend = backend
        self._stack = readers
        self._readers: dict[tuple[str, bool], RowReader] = {}
        self._checked: dict[object, Checked] = {}
        self._rewritten: dict[object, tuple[Segment, ...]] = {}

    def reader(self, index: Index, table: str) -> RowReader:
        """The reader at whose addresses the records of the table's checked segments are."""
        return self._reader_for(stored_schema(self.backend.location, index, table))

    def check(self, reader: RowReader, entry: Segment) -> Checked:
        """A `survey.Check` of every chunk."""
        reader = self._reader_for(reader.schema)
        if (key := (reader, entry.files)) not in self._checked:
            self._checked[key] = segment_checks.check_fully(self.backend, reader, entry, deep=False)
        return self._checked[key]._replace(entry=entry)

    def holdings(self, index: Index) -> dict[str, list[Holding]]:
        """The segments that `index` lists for each table, checked."""
        return {
            table: survey.holdings_of(self.reader(index, table), state, self.check)
            for table, state in index.tables.items()
            if state.schema is not None
        }

    def rewrite(self, target: Log, table: str, records: Array) -> tuple[Segment, ...]:
        """A segment in the store of `target` that holds these records, unless there are none."""
        index, reader = target.index, self.reader(target.index, table)
        key = target.backend.location, reader, records.tobytes()
        written = self._rewritten.get(key)
        if written is None or any(names.version_seen(e.file.name) < index.horizon for e in written):
            written = compaction.rewrite(reader, target, index, table, records)
        self._rewritten[key] = written
        return written

    def _reader_for(self, schema: Schema) -> RowReader:
        if (key := (json.dumps(schema.to_json()), schema.holds_items)) not in self._readers:
            self._readers[key] = self._stack.enter_context(uncached_reader(self.backend, schema))
        return self._readers[key]


class Salvage:
    """`damage` has the damaged segments and labels. `most_live` limits some tables' steps."""

    def __init__(
        self,
        bench: Workbench,
        index: Index,
        holdings: Mapping[str, Sequence[Holding]],
        most_live: Mapping[str, int] | None = None,
    ) -> None:
        self.index, self.holdings = index, holdings
        self.damage = {each.file: each for each in survey.damage_to_labels(bench.backend, index)}
        self._bench, self._most_live = bench, most_live or {}
        self._lost: dict[str, Array] = {}
        for table, own in holdings.items():
            state = index.table(table)
            lost = lost_episodes(own, state.deleted)
            for file, problem in (pair for each in own for pair in each.checked.problems.items()):
                ids = lost.get(file, NO_INDEXES)
                self.damage[file] = Damage(file, problem, table, ids.tolist())
                # An item that loses a part goes from the table that has them all, too.
                for name in {table, table.partition("/")[0] if state.holds_items else table}:
                    self._lost[name] = np.union1d(self._lost.get(name, NO_INDEXES), ids)

    def damaged_tables(self) -> set[str]:
        """The tables that lose a file or an episode."""
        hit = {each.table for each in self.damage.values()}
        return {table for table in self.holdings if table in hit or table in self._lost}

    def steps(self, table: str) -> int:
        """The steps that the table will have."""
        steps = sum(int(self._kept(table, each)["length"].sum()) for each in self.holdings[table])
        return min(
            steps, self.index.table(table).capacity or steps, self._most_live.get(table, steps)
        )

    def tables(self, target: Backend, chosen: Collection[str]) -> dict[str, TableState]:
        """These tables without damage. Segments that have to be written anew go to `target`."""
        return {table: self._table(Log(target, self.index), table) for table in chosen}

    def _kept(self, table: str, holding: Holding) -> Array:
        lost = self._lost.get(table, NO_INDEXES)
        return holding.records[~np.isin(holding.records["episode_id"], lost)]

    def _table(self, target: Log, table: str) -> TableState:
        state, entries, live = self.index.table(table), [], 0
        state = replace(state, labels=tuple(f for f in state.labels if f.name not in self.damage))
        for holding in self.holdings[table]:
            kept = self._kept(table, holding)
            if (
                holding.is_listed_as_is
                and not holding.checked.problems
                and len(kept) == len(holding.records)
            ):
                entries.append(holding.checked.entry)
                live += holding.live
            else:
                written = self._bench.rewrite(target, table, kept)
                entries += written
                live += sum(entry.cost for entry in written)
        if not state.holds_items:
            # So that a writer which still has one of these episodes open cannot add to it.
            deleted = state.deleted.with_ids(self._lost.get(table, NO_INDEXES))
            state = replace(state, deleted=deleted)
        live = min(live, self._most_live.get(table, live))
        return state.with_pages([Page(tuple(entries))], replace(state, live=0).live_after(live))
