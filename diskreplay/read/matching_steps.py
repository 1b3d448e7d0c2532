"""The drawable steps of a sampler that also goes by the values of columns.

The intervals of `DrawableSteps` say which steps the view can draw. Those that their `StepCodes` do
not leave out *match*, and are listed. A rank is an index into the list, so a draw takes as long
whether every step matches or one in a million. Each change of the intervals is applied to the list.
"""

from collections.abc import Iterator

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.errors import UsageError
from diskreplay.kernels.members import POSITION_LIMIT, view_of
from diskreplay.read.catalog_updater import CatalogUpdater
from diskreplay.read.drawable import DrawableSteps, DrawBounds, EpisodeFilter, IntervalChange
from diskreplay.read.step_codes import FIRST_GROUP, StepCodes
from diskreplay.read.step_lists import StepLists

_NO_STAGE = POSITION_LIMIT, NO_INDEXES
_RANKS_AT_ONCE = 1 << 16


class MatchingSteps(DrawableSteps):
    """`DrawableSteps` whose ranks, counts and changes include only the steps that match.

    Args:
        codes: The codes for this catalog. They may have served earlier `MatchingSteps`.
        older: The same sampler's steps before a trim, with the same `codes` and up to date at the
            time. Their lists are taken over, so they can no longer be drawn from.

    Attributes:
        groups: The matching steps of each group. Its `touched` are those of the last update.
        joined: With several groups, all their steps in one list. It is None until ranks are needed.
    """

    def __init__(
        self,
        table: CatalogUpdater,
        rule: DrawBounds,
        episode_filter: EpisodeFilter | None,
        newest: int | None,
        codes: StepCodes,
        older: "MatchingSteps | None",
    ) -> None:
        super().__init__(table.catalog, table.steps, rule, episode_filter, newest)
        self._row_reader = table.row_reader
        self.codes = codes
        self.groups = StepLists()
        self.joined: StepLists | None = None
        self._older = older
        # Whether every step of the intervals matches, so that the intervals alone give the ranks.
        self._all_match = True

    def update(self, relabelled: Array = NO_INDEXES) -> IntervalChange:
        """Catch up with the table, and read the codes of the steps that have become drawable."""
        change = listed_change = super().update(relabelled)
        if self._catalog.position_count >= POSITION_LIMIT:
            raise UsageError(
                f"`where` and Weighted by a column can number {POSITION_LIMIT:,} steps, and table "
                f"{self.steps.table!r} has more. Give it a capacity, or split it."
            )
        forgotten_codes = self.codes.follow(self._catalog)
        if self._older is not None:
            listed_change = self._take_over(self._older) or change
            self._older = None
        groups, joined, stage = self.groups, self.joined, self._stage()
        groups.touched.clear()
        if listed_change.renumbered_from is not None:
            groups.drop_from(listed_change.renumbered_from, forgotten_codes.tolist())
            if joined is not None:
                joined.drop_from(listed_change.renumbered_from, [FIRST_GROUP])
        for positions in super().changed_positions(listed_change):
            step_codes = self.codes.at(self.steps, self._row_reader, positions)
            groups.toggle(len(self.codes.values), step_codes, positions, stage)
            if joined is not None:
                joined.toggle(
                    FIRST_GROUP + 1, np.minimum(step_codes, FIRST_GROUP), positions, stage
                )
        self._all_match, self.total = self.total == groups.total, groups.total
        return change

    def at_ranks(self, ranks: Array) -> tuple[Array, Array]:
        """The slice row and the timestep of the matching step at each rank."""
        if self._all_match:
            return super().at_ranks(ranks)
        positions = view_of(self._ranked()).take(ranks)
        return self._catalog.at_positions(positions.astype(np.int64))

    def ranks_of(self, slice_rows: Array, timesteps: Array) -> Array:
        """How many matching steps come before each of these steps, which need not match."""
        positions = self._catalog.positions_of(slice_rows, timesteps)
        return kernels.find_members(self._ranked(), positions, self._stage())

    def find(self, ids: Array) -> tuple[Array, Array, Array]:
        """The slice row and the timestep of each step id, and whether the step matches."""
        slice_rows, timesteps, is_drawable = super().find(ids)
        positions = self._catalog.positions_of(slice_rows[is_drawable], timesteps[is_drawable])
        is_drawable[is_drawable.nonzero()] = self.codes.are_kept(positions)
        return slice_rows, timesteps, is_drawable

    def id_ranges(self) -> tuple[Array, Array]:
        """The ids of all matching steps, as ranges, in the order of their ranks."""
        if self._all_match:
            return super().id_ranges()
        first_ids, counts = [NO_INDEXES], [NO_INDEXES]
        for start in range(0, self.total, _RANKS_AT_ONCE):
            ranks = np.arange(start, min(start + _RANKS_AT_ONCE, self.total))
            ids = self.steps.step_ids(*self.at_ranks(ranks))
            (range_starts,) = np.append(True, np.diff(ids) != self.stride).nonzero()
            first_ids.append(ids.take(range_starts))
            counts.append(np.diff(range_starts, append=len(ids)))
        return np.concatenate(first_ids), np.concatenate(counts)

    def counts_in(self, slice_rows: Array) -> Array:
        """The number of matching steps in each of these timeslices."""
        stop_ranks, has_next = np.full(len(slice_rows), self.total), slice_rows + 1 < self._count
        stop_ranks[has_next] = self._first_ranks(slice_rows[has_next] + 1)
        counts: Array = stop_ranks - self._first_ranks(slice_rows)
        return counts

    def timesteps_at(self, slice_rows: Array, offsets: Array) -> Array:
        """The timestep of the step in each timeslice that has `offsets` matching ones before it."""
        return self.at_ranks(self._first_ranks(slice_rows) + offsets)[1]

    def changed_positions(self, change: IntervalChange) -> Iterator[Array]:
        """Yield the positions of the steps that have come to match in `change`, or ceased to."""
        for positions in super().changed_positions(change):
            yield positions[self.codes.are_kept(positions)]

    def _first_ranks(self, slice_rows: Array) -> Array:
        """How many matching steps come before each of these timeslices."""
        return self.ranks_of(slice_rows, self._catalog.slices.first.take(slice_rows))

    def _ranked(self) -> bytearray:
        """The list of all matching steps."""
        if self.codes.is_grouped and self.joined is None:
            joined = StepLists()
            for positions in self.changed_positions(self.whole_change()):
                codes = np.full(len(positions), FIRST_GROUP)
                joined.toggle(FIRST_GROUP + 1, codes, positions, self._stage())
            self.joined = joined
        # Either of these has only one group, whose list is missing until a step has been listed.
        return (self.joined or self.groups).members[-1] or bytearray()

    def _stage(self) -> tuple[int, Array]:
        """The `stage` of `kernels/members.py`."""
        lanes = self._catalog.step_ids.lane_positions
        return _NO_STAGE if lanes is None else (lanes.first_position, lanes.slice_rows)

    def _take_over(self, older: "MatchingSteps") -> IntervalChange | None:
        """Adopt the lists from before a trim, and return how they must change; or None if not."""
        if (trim := self.change_since(older)) is None:
            return None
        trimmed_count, change = trim
        self.groups, self.joined = older.groups, older.joined
        for lists in filter(None, (self.groups, self.joined)):
            lists.lower_positions(trimmed_count)
        return change
