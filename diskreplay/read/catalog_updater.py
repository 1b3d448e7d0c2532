"""Keeps a catalog in step with a table's commits, and with the handle's unflushed rows."""

import numpy as np

from diskreplay._util.arrays import Array, grown
from diskreplay.errors import corruption
from diskreplay.kernels.plain import Region
from diskreplay.memtable.buffer import STAGED_SLICES, STAGED_STEPS, Buffer
from diskreplay.memtable.cutting import Cutter
from diskreplay.memtable.stage import Stage
from diskreplay.memtable.unflushed import Unflushed
from diskreplay.read.catalog import Catalog, CatalogMismatch
from diskreplay.read.labels import LabelReader
from diskreplay.read.live_steps import LiveSteps
from diskreplay.read.row_reader import RowReader
from diskreplay.segment import timeslices
from diskreplay.segment.schema import META
from diskreplay.storage import names
from diskreplay.storage.index import REPAIRED, Index, TableState

__all__ = ["CatalogMismatch", "CatalogUpdater", "count_live"]

# A catalog is made anew when it holds more dead steps than this, and than a quarter of the live
# ones; while a stage is filling, half.
DEAD_STEPS_KEPT = 16_384


class CatalogUpdater:
    """One catalog, which has the committed timeslices, then the buffered, then the staged ones.

    When one of those parts gains timeslices, the parts after it are dropped and appended again.
    """

    def __init__(
        self, table: str, rows: RowReader, labels: LabelReader, index: Index, unflushed: Unflushed
    ) -> None:
        self.rows = rows
        self.catalog = catalog = Catalog()
        self.steps = LiveSteps(table, catalog, rows, labels)
        self._table, self._index, self.unflushed = table, index, unflushed
        # The first buffered timeslice that the catalog lacks.
        self._next_slice_address = 0
        self._staged: _StageFollower | None = None
        state = index.table(table)
        try:
            catalog.append(self._committed_records(state, unflushed, None))
            self._committed_count = catalog.slices.count
            if not self._append_unflushed(state, unflushed):
                raise CatalogMismatch(
                    f"{catalog.live} steps are live, which is not what the index says"
                )
        except CatalogMismatch as error:
            file = names.index_file(index.version)
            raise corruption(rows.location, file, f"in table {table!r}, {error}") from error
        rows.detach(rows.segments.keys() - {entry.file.name for entry in state.segments})

    def update(self, index: Index, unflushed: Unflushed) -> bool:
        """Apply what is new. False means that the catalog has to be made anew."""
        catalog = self.catalog
        state, before = index.table(self._table), self._index.table(self._table)
        has_commits = index is not self._index and self._has_commits(before, state, unflushed)
        if index.attributes.get(REPAIRED) != self._index.attributes.get(REPAIRED):
            return False
        if has_commits and not self.unflushed.is_empty and _may_revive_steps(before, state):
            return False
        # A new catalog cuts the stage anew. So it waits for a new stage, and for a read that has no
        # new segment to decode.
        is_new_stage = self._staged is None or not self._staged.can_follow(unflushed.stage)
        divisor = 4 if unflushed.stage is None or (is_new_stage and not has_commits) else 2
        if self._has_too_many_dead(divisor):
            return False
        try:
            if has_commits:
                records = self._committed_records(state, unflushed, before)
                catalog.truncate(self._committed_count)
                catalog.append_committed(records)
                if before.deleted != state.deleted:
                    catalog.delete(state.deleted)
                self._committed_count, self._next_slice_address = catalog.slices.count, 0
                self._staged = None
            is_sound = self._append_unflushed(state, unflushed)
        except CatalogMismatch:  # As when all that was known is evicted, and more besides.
            return False
        if not is_sound or self._has_too_many_dead(2):
            return False
        if has_commits:
            self.rows.detach(_dropped_files(before, state) & self.rows.segments.keys())
        self._index, self.unflushed = index, unflushed
        return True

    def _has_too_many_dead(self, divisor: int) -> bool:
        catalog = self.catalog
        dead = max(catalog.positions, catalog.episodes.count) - catalog.live
        return dead > max(catalog.live // divisor, DEAD_STEPS_KEPT)

    def _has_commits(self, before: TableState, state: TableState, unflushed: Unflushed) -> bool:
        """Whether a new index means anything to the catalog. Most only reserve ids, say."""
        # A commit of rows that were all evicted or deleted leaves the table's state as it was.
        old, new = self.unflushed.buffers, unflushed.buffers
        if old and not (new and new[0].first_address == old[0].first_address):
            return True
        fields = ("live", "capacity", "deleted", "pages")
        return any(getattr(before, name) != getattr(state, name) for name in fields)

    def _committed_records(
        self, state: TableState, unflushed: Unflushed, known: TableState | None
    ) -> Array:
        """The records of the live committed steps; with `known`, only those of new segments."""
        added = unflushed.kept_buffered(state.deleted) + unflushed.kept_staged(state.deleted)
        live, entries, budgets = state.live_after(added) - added, [], []
        known_pages = {page.name for page in known.pages if page.name} if known else set()
        for page in reversed(state.pages):
            if page.name in known_pages:
                live -= page.kept
                continue
            for entry in reversed(page.segments):
                if known is None or entry.file.name not in self.rows.segments:
                    entries.append(entry)
                    budgets.append(max(live, 0))
                live -= entry.kept
        parts = zip(self.rows.attach(entries[::-1]), budgets[::-1], strict=True)
        return timeslices.joined(
            [timeslices.live_part(records, state.deleted, budget) for records, budget in parts]
        )

    def _append_unflushed(self, state: TableState, unflushed: Unflushed) -> bool:
        """Append what is new of them, and evict. False if the steps do not add up."""
        catalog, (buffers, stage), deleted = self.catalog, unflushed, state.deleted
        staged_count = unflushed.kept_staged(deleted)
        live = state.live_after(unflushed.kept_buffered(deleted) + staged_count)
        if self._staged is not None and not self._staged.can_follow(stage):
            catalog.truncate(self._staged.first_slice)
            self._staged = None
        stop = buffers[-1].first_slice_address + buffers[-1].slices.count if buffers else 0
        if self._next_slice_address < stop:
            start, self._next_slice_address = self._next_slice_address, stop
            parts = [each.records[max(start - each.first_slice_address, 0) :] for each in buffers]
            records = timeslices.merged(timeslices.joined(parts))
            catalog.append(timeslices.live_part(records, deleted, max(live - staged_count, 0)))
        regions = [region for buffer in buffers for region in _regions_of(buffer)]
        if stage is not None:
            self._staged = self._staged or _StageFollower(catalog, stage)
            regions += self._staged.append(stage)
            if staged_count < stage.rows.count:
                catalog.delete(deleted)
        self.rows.regions = regions
        catalog.evict_to(live)
        return catalog.live == live or state.holds_items


class _StageFollower:
    """Appends the rows of one stage as they arrive."""

    def __init__(self, catalog: Catalog, stage: Stage) -> None:
        self.first_slice = catalog.slices.count
        self._catalog = catalog
        self._cutter = Cutter(stage.grid)
        # With one lane, a step's cell is its row, and the stage is as good as a buffer.
        self._is_interleaved = stage.grid.lane_count > 1
        self._row_numbers: Array | None = None
        # By row: the meta of the timeslice that has ended there.
        self._metas: Array = np.zeros(0, object)

    def can_follow(self, stage: Stage | None) -> bool:
        """Whether `stage` is the same one, with rows that fit those so far."""
        grid = self._cutter.grid
        return bool(stage and stage.grid is grid and self._is_interleaved == (grid.lane_count > 1))

    def append(self, stage: Stage) -> list[Region]:
        """Append its new rows, and return where they are read."""
        catalog, start, stop = self._catalog, self._cutter.row_count, stage.rows.count
        if (reward_sum := self._cutter.advance_by_one(stage)) is not None:
            self._metas = grown(self._metas, stop)
            self._metas[start] = self._metas[start - 1]
            catalog.grow_last(1, STAGED_SLICES + start, reward_sum)
            return self._regions(stage)
        records, metas, rows, closings = self._cutter.advance(stage)
        if len(closings):
            catalog.append(closings)
        if len(records):
            self._metas = grown(self._metas, stop)
            self._metas[records["slice_address"]] = metas
            records["address"] += STAGED_STEPS
            records["slice_address"] += STAGED_SLICES
            if self._is_interleaved:
                rows = np.arange(start, stop) if rows is None else rows
                staged = catalog.append_interleaved(records, rows, stage.grid.first_step_id)
                self._row_numbers = staged.row_numbers
            else:
                catalog.append(records)
        return self._regions(stage)

    def _regions(self, stage: Stage) -> list[Region]:
        columns, schema = stage.rows.arrays, stage.grid.schema
        by_slice = {META: self._metas}
        if stage.grid.has_next_obs:
            by_slice |= {path: columns[column.path] for path, column in schema.next_obs.items()}
        return [
            (STAGED_STEPS, STAGED_SLICES, columns, self._row_numbers),
            (STAGED_SLICES, STAGED_SLICES + stage.rows.count, by_slice, None),
        ]


def count_live(records: Array) -> int:
    """The steps in a table's live records. Raises `CatalogMismatch` unless those fit together."""
    catalog = Catalog()
    catalog.append(records)
    return catalog.live


def _regions_of(buffer: Buffer) -> list[Region]:
    """A buffer's steps, and its timeslices' rows."""
    steps, slices = buffer.first_address, buffer.first_slice_address
    return [
        (steps, steps + buffer.steps.count, buffer.steps.arrays, None),
        (slices, slices + buffer.slices.count, buffer.slices.arrays, None),
    ]


def _may_revive_steps(before: TableState, state: TableState) -> bool:
    """Whether steps that had only made way for unflushed ones may be live again."""
    rules_changed = (before.capacity, before.deleted) != (state.capacity, state.deleted)
    return rules_changed and before.capacity is not None


def _dropped_files(before: TableState, state: TableState) -> set[str]:
    """The segments that `state` no longer lists. Pages that both have are not looked into."""
    old, new = ({page.name or id(page): page for page in each.pages} for each in (before, state))
    dropped = {file for key in old.keys() - new.keys() for file in old[key].files}
    return dropped.difference(*(new[key].files for key in new.keys() - old.keys()))
