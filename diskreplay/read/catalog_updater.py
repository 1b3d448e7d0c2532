"""Keeps a catalog up to date with a table's commits, and with the handle's own unflushed rows.

The catalog has three parts, in the order in which their steps are, or will be, committed:

    | committed timeslices | buffered timeslices | staged timeslices |

A catalog can only grow at its end. So when one part gains timeslices, the parts after it are
truncated and appended again. After a commit by another writer, for example, the handle's buffered
and staged steps move behind the new segment's. A merge adds no steps: the committed timeslices stay
where they are, and only get addresses in the merged segment.

An update that cannot be done this way reports failure, and the table reader then builds a new
catalog from all segments. That is also how deleted steps are cleared out. Evicted steps only take a
trim.
"""

import numpy as np

from diskreplay._util.arrays import Array, grown
from diskreplay.errors import corruption
from diskreplay.kernels.rows import Region
from diskreplay.memtable.buffer import STAGED_SLICES, STAGED_STEPS, Buffer
from diskreplay.memtable.cutting import Cutter
from diskreplay.memtable.stage import Stage
from diskreplay.memtable.tails import NO_META
from diskreplay.memtable.unflushed import Unflushed
from diskreplay.read.catalog import Catalog, CatalogMismatch
from diskreplay.read.labels import LabelReader
from diskreplay.read.live_steps import EVICTED_KEPT_DIVISOR, LiveSteps
from diskreplay.read.row_reader import RowReader
from diskreplay.segment import timeslices
from diskreplay.segment.schema import META
from diskreplay.storage import names
from diskreplay.storage.index import REPAIRED, Index, TableState

__all__ = ["CatalogMismatch", "CatalogUpdater", "count_live"]

# A catalog is trimmed or rebuilt once it holds more dead steps than this, and also more than 1/4 of
# its live steps. A rebuild waits for a read to which it adds little delay, but only up to 1/2.
DEAD_STEPS_KEPT = 16_384
_EARLY_DIVISOR, _LATEST_DIVISOR = 4, 2


class CatalogUpdater:
    """Builds one catalog, and applies each later index and each later add to it.

    Attributes:
        catalog: The catalog.
        row_reader: Reads the rows at the catalog's addresses. It can outlive this updater, which
            attaches and detaches its segments and tells it where the unflushed rows are.
        steps: The interface through which other code reads the catalog and the rows.
        unflushed: The handle's unflushed rows, as of the last update.
    """

    def __init__(
        self,
        table: str,
        row_reader: RowReader,
        labels: LabelReader,
        index: Index,
        unflushed: Unflushed,
    ) -> None:
        """Read the records of all segments. Raises `CorruptionError` if they do not add up."""
        self.row_reader = row_reader
        self.catalog = catalog = Catalog()
        self.steps = LiveSteps(table, catalog, row_reader, labels)
        self.unflushed = unflushed
        self._table = table
        self._index = index
        # The catalog has the buffered timeslices whose `slice_address` is below this one.
        self._next_slice_address = 0
        # None while the catalog has no staged part.
        self._stage_updater: _StageUpdater | None = None
        state = index.table(table)
        try:
            catalog.append(self._attach_new_segments(state, unflushed, None))
            # The slice row at which the committed part ends.
            self._committed_slices = catalog.slices.count
            if not self._append_unflushed(state, unflushed):
                raise CatalogMismatch(
                    f"{catalog.live_count} steps are live, which is not what the index says"
                )
        except CatalogMismatch as error:
            file = names.index_file(index.version)
            raise corruption(row_reader.location, file, f"in table {table!r}, {error}") from error
        listed = {entry.file.name for entry in state.segments}
        row_reader.detach(row_reader.segments.keys() - listed)

    def update(self, index: Index, unflushed: Unflushed) -> bool:
        """Bring the catalog up to this index and these unflushed rows.

        Returns False if the caller must build a new catalog instead. This one may then be half
        changed, and must not be used again.
        """
        catalog = self.catalog
        old_state, state = self._index.table(self._table), index.table(self._table)
        has_commits = index is not self._index and self._has_commits(old_state, state, unflushed)
        # Not only a repair sets this mark, but every commit that an update cannot follow, such as
        # a restore.
        if index.attributes.get(REPAIRED) != self._index.attributes.get(REPAIRED):
            return False
        if has_commits and not self.unflushed.is_empty and _may_revive_steps(old_state, state):
            return False
        old_stage_updater = self._stage_updater
        try:
            if has_commits:
                records = self._attach_new_segments(state, unflushed, old_state)
                catalog.truncate(self._committed_slices)
                catalog.append_committed(records)
                if old_state.deleted != state.deleted:
                    catalog.delete(state.deleted)
                self._committed_slices = catalog.slices.count
                # The truncation dropped all unflushed timeslices, so append them from the start.
                self._next_slice_address = 0
                self._stage_updater = None
            counts_agree = self._append_unflushed(state, unflushed)
        except CatalogMismatch:
            # This need not be damage. If steps were both added and evicted since the last update,
            # an episode's new timeslice does not continue its old one. A rebuild tells which it is.
            return False
        if not counts_agree:
            return False
        if self._has_too_many_dead(_EARLY_DIVISOR) and not self._try_to_trim():
            # A rebuild has to cut the whole stage into timeslices again. So an early rebuild waits
            # until there is no stage; or until the stage is new, and so still short, and this read
            # has no new segment to decode.
            is_new_stage = self._stage_updater is not old_stage_updater
            is_good_time = unflushed.stage is None or (is_new_stage and not has_commits)
            if is_good_time or self._has_too_many_dead(_LATEST_DIVISOR):
                return False
        if has_commits:
            attached = self.row_reader.segments.keys()
            self.row_reader.detach(_dropped_files(old_state, state) & attached)
        self._index, self.unflushed = index, unflushed
        return True

    def _has_too_many_dead(self, divisor: int) -> bool:
        """Whether the dead steps exceed both `DEAD_STEPS_KEPT` and the live steps / `divisor`."""
        return self.catalog.dead_count > max(self.catalog.live_count // divisor, DEAD_STEPS_KEPT)

    def _try_to_trim(self) -> bool:
        """Trim the catalog if that clears out enough of its dead steps, and say whether it did.

        A committed step must stay, since the unflushed ones may have to be appended again.
        """
        catalog = self.catalog
        count = catalog.evicted_count() - catalog.live_count // EVICTED_KEPT_DIVISOR
        if count <= catalog.dead_count // 4 or count == catalog.position_count:
            return False
        slice_row, timestep = map(np.ndarray.item, catalog.at_positions(np.array([count])))
        if slice_row >= self._committed_slices:
            return False
        self.catalog = catalog.trimmed(slice_row, timestep)
        self.steps = LiveSteps(self._table, self.catalog, self.row_reader, self.steps.labels)
        self._committed_slices -= slice_row
        if self._stage_updater is not None:
            self._stage_updater.first_slice -= slice_row
        return True

    def _has_commits(self, old_state: TableState, state: TableState, unflushed: Unflushed) -> bool:
        """Whether a new index affects this catalog. Many only reserve ids, for example."""
        # If the oldest buffer is gone, it was committed. The table's state need not show that: it
        # stays the same if all of the buffer's rows were evicted or deleted.
        old_buffers, buffers = self.unflushed.buffers, unflushed.buffers
        if old_buffers and (
            not buffers or buffers[0].first_address != old_buffers[0].first_address
        ):
            return True
        fields = ("live", "capacity", "deleted", "pages")
        return any(getattr(old_state, name) != getattr(state, name) for name in fields)

    def _attach_new_segments(
        self, state: TableState, unflushed: Unflushed, old_state: TableState | None
    ) -> Array:
        """Attach the segments that the catalog lacks, and return their live records, oldest first.

        `old_state` is what the catalog has seen. With None, it lacks all segments. A merged segment
        is new too, so the records may repeat steps that the catalog has. `Catalog.append_committed`
        recognizes those steps.

        The index only says how many of the newest steps are live. So this walks from the newest
        segment back, and counts that number down by each segment's steps that are not deleted.
        """
        unflushed_count = unflushed.kept_buffered(state.deleted)
        unflushed_count += unflushed.kept_staged(state.deleted)
        # The unflushed steps are the newest of all, and take their part of the capacity first.
        live_left = state.live_after(unflushed_count) - unflushed_count
        # A page with a name is a file that lists segments. Files never change, so a page that the
        # catalog has seen has no new segment.
        old_pages = {page.name for page in old_state.pages if page.name} if old_state else set()
        new_entries, live_limits = [], []
        for page in reversed(state.pages):
            if page.name in old_pages:
                live_left -= page.kept
                continue
            for entry in reversed(page.segments):
                if old_state is None or entry.file.name not in self.row_reader.segments:
                    new_entries.append(entry)
                    live_limits.append(max(live_left, 0))
                live_left -= entry.kept
        records_by_segment = self.row_reader.attach(new_entries[::-1])
        live_records = [
            timeslices.live_part(records, state.deleted, live_limit)
            for records, live_limit in zip(records_by_segment, live_limits[::-1], strict=True)
        ]
        return timeslices.joined(live_records)

    def _append_unflushed(self, state: TableState, unflushed: Unflushed) -> bool:
        """Append the buffered and staged steps that the catalog lacks, and evict to the capacity.

        Returns whether the catalog then has as many live steps as the index and `unflushed` imply.
        A table of items is not checked. Its index counts each item's *cost*, the amount of the
        capacity that the item takes, which need not be its number of steps.
        """
        catalog, deleted = self.catalog, state.deleted
        buffers, stage = unflushed.buffers, unflushed.stage
        staged_count = unflushed.kept_staged(deleted)
        live_count = state.live_after(unflushed.kept_buffered(deleted) + staged_count)
        # Drop the staged part if its stage has closed. A buffer gains steps only after that, so new
        # buffered timeslices never come behind staged ones.
        if self._stage_updater is not None and not self._stage_updater.can_follow(stage):
            catalog.truncate(self._stage_updater.first_slice)
            self._stage_updater = None

        stop = buffers[-1].first_slice_address + buffers[-1].slices.count if buffers else 0
        if self._next_slice_address < stop:
            start = self._next_slice_address
            self._next_slice_address = stop
            new_records = [
                buffer.records[max(start - buffer.first_slice_address, 0) :] for buffer in buffers
            ]
            # Records that continue each other are joined, so they take only one slice row.
            records = timeslices.merged(timeslices.joined(new_records))
            live_limit = max(live_count - staged_count, 0)
            catalog.append(timeslices.live_part(records, deleted, live_limit))
        regions = [region for buffer in buffers for region in _regions_of(buffer)]

        if stage is not None:
            if self._stage_updater is None:
                self._stage_updater = _StageUpdater(catalog.slices.count, stage)
            regions += self._stage_updater.append_new_rows(catalog, stage)
            if staged_count < stage.rows.count:  # Some staged steps are in deleted episodes.
                catalog.delete(deleted)
        self.row_reader.regions = regions
        catalog.evict_to(live_count)
        return catalog.live_count == live_count or state.holds_items


class _StageUpdater:
    """Keeps the staged part of a catalog up to date, for as long as one stage is being filled.

    A stage has no records, only rows in the order of adding. This cuts the new rows into timeslices
    with the code that the writer uses later, so the steps get the ids that they will keep.

    A step's *cell* is its id less the stage's first id. The top of `memtable/stage.py` shows how
    rows, lanes and cells relate.

    Attributes:
        first_slice: The slice row at which the staged part begins.
    """

    def __init__(self, first_slice: int, stage: Stage) -> None:
        self.first_slice = first_slice
        self._cutter = Cutter(stage.grid)
        # With one lane, a step's cell is its stage row, and its records are appended like a
        # buffer's. With several lanes, `lane_positions.py` has to map between the two.
        self._has_several_lanes = stage.grid.lane_count > 1
        # `LanePositions.row_numbers`, by which a read finds a cell's row; None with one lane.
        self._row_numbers: Array | None = None
        # By stage row: the episode's meta. It holds only for rows at which a timeslice has ended.
        self._metas: Array = np.zeros(0, object)

    def can_follow(self, stage: Stage | None) -> bool:
        """Whether `stage` is the same stage as before, and has not gone from one lane to several.

        All states of one stage share their `grid`.
        """
        grid = self._cutter.grid
        if stage is None or stage.grid is not grid:
            return False
        return self._has_several_lanes == (grid.lane_count > 1)

    def append_new_rows(self, catalog: Catalog, stage: Stage) -> list[Region]:
        """Append the rows that are new since the last call. Returns the whole stage's regions."""
        start, stop = self._cutter.row_count, stage.rows.count
        self._metas = grown(self._metas, stop, NO_META)
        reward_sum = self._cutter.advance_by_one(stage)
        if reward_sum is not None:  # The fast path: one more step in the only lane's episode.
            self._metas[start] = self._metas[start - 1]
            catalog.grow_last(1, STAGED_SLICES + start, reward_sum)
            return self._regions(stage)
        records, metas, stage_rows, closing_records = self._cutter.advance(stage)
        if len(closing_records):  # They have no steps, and only finish earlier episodes.
            catalog.append(closing_records)
        if len(records):
            last_rows = records["slice_address"]  # The cutter gives a stage row, and no address.
            if metas is not NO_META:
                self._metas[last_rows] = metas
            last_rows += STAGED_SLICES
            if self._has_several_lanes:
                if stage_rows is None:  # The new rows are in the order of the records already.
                    stage_rows = np.arange(start, stop)
                lanes = catalog.append_interleaved(records, stage_rows, stage.grid)
                self._row_numbers = lanes.row_numbers
            else:
                catalog.append(records)
        return self._regions(stage)

    def _regions(self, stage: Stage) -> list[Region]:
        """The arrays that hold the staged steps, and those that hold their timeslices' own rows.

        A timeslice's *own row* has what is stored once for each timeslice: the episode's meta, and
        the observation after the last step. For a staged timeslice it is the stage row of its last
        step, and that step's `next_obs` is read there under the path of `obs`.

        Cells can exceed the number of rows, so the steps' region takes all addresses up to
        `STAGED_SLICES`. A `Region` is (first address, stop address, arrays, row numbers).
        """
        arrays, schema = stage.rows.arrays, stage.grid.schema
        slice_arrays = {META: self._metas}
        if stage.grid.has_next_obs:
            slice_arrays |= {path: arrays[column.path] for path, column in schema.next_obs.items()}
        return [
            (STAGED_STEPS, STAGED_SLICES, arrays, self._row_numbers),
            (STAGED_SLICES, STAGED_SLICES + stage.rows.count, slice_arrays, None),
        ]


def count_live(records: Array) -> int:
    """Count the steps in all live records of a table, in order to verify it.

    Raises `CatalogMismatch` if the records contradict each other.
    """
    catalog = Catalog()
    catalog.append(records)
    return catalog.live_count


def _regions_of(buffer: Buffer) -> list[Region]:
    """The arrays that hold a buffer's steps, and those that hold its timeslices' own rows."""
    steps_start, slices_start = buffer.first_address, buffer.first_slice_address
    return [
        (steps_start, steps_start + buffer.steps.count, buffer.steps.arrays, None),
        (slices_start, slices_start + buffer.slices.count, buffer.slices.arrays, None),
    ]


def _may_revive_steps(old_state: TableState, state: TableState) -> bool:
    """Whether steps that the catalog has evicted may be live at the new state.

    The catalog evicts committed steps to make room for unflushed ones, before any index says so.
    If the capacity then rises, or episodes are deleted, there may be room for those steps after
    all. A catalog cannot undo an eviction.
    """
    has_changed = (old_state.capacity, old_state.deleted) != (state.capacity, state.deleted)
    return has_changed and old_state.capacity is not None


def _dropped_files(old_state: TableState, state: TableState) -> set[str]:
    """The segment files that `old_state` lists and `state` does not.

    Pages that both states have are skipped, so the cost does not grow with the number of segments.
    """
    old_pages = {page.name or id(page): page for page in old_state.pages}
    new_pages = {page.name or id(page): page for page in state.pages}
    dropped = {file for key in old_pages.keys() - new_pages.keys() for file in old_pages[key].files}
    for key in new_pages.keys() - old_pages.keys():
        dropped -= new_pages[key].files
    return dropped
