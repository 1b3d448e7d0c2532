"""Which steps of a table one sampler can draw.

A view cannot be read around every live step: a window of 8 without padding needs 7 more steps
after its first, for example. The view's `DrawBounds` give each episode a range of drawable
timesteps, and `DrawableSteps` cuts that to one *interval* for each timeslice. So a draw never has
to be rejected and repeated.

A step's *rank* counts the drawable steps from 0, in the order of the timeslices. A uniform draw is
a random rank below `total`. Ranks belong to one sampler, and are valid for one read only, since
every eviction shifts them. They have nothing to do with a process's rank in distributed training.

    slice row    interval    ranks
        0         [2, 5)     0, 1, 2
        1         [0, 0)
        2         [5, 7)     3, 4       so rank 3 is timestep 5 in slice row 2

With a `stride`, only every stride-th timestep is drawable, and intervals count in *units*: unit u
is the timestep `u * stride`.

A sampler's `newest` also only narrows the intervals. Its `where` is in `matching_steps.py`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array, distinct, grown
from diskreplay.kernels.blockwise import spread_in_blocks
from diskreplay.read.catalog import Catalog
from diskreplay.read.catalog_history import CatalogOrigin
from diskreplay.read.live_steps import LiveSteps

_POSITIONS_AT_ONCE = 1 << 17
_ABOVE_ALL_TIMESTEPS = np.iinfo(np.int64).max

# Given episode rows, says for each whether its steps may be drawn at all.
EpisodeFilter = Callable[[LiveSteps, Array], Array]


class DrawBounds(Protocol):
    """A view's rule for which timesteps can be drawn.

    Attributes:
        stride: Only multiples of this are drawable timesteps.
    """

    stride: int

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        """The arrays `low` and `high`: each episode's timesteps in that range can be drawn.

        `low` is never below the first live timestep, and never falls from one call to the next.
        """


@runtime_checkable
class SpanningBounds(Protocol):
    """`DrawBounds` that depend on other episodes, as for windows that go on into the next one."""

    def follow(self, steps: LiveSteps, slice_rows: Array, kept_rows: int) -> Array:
        """Catch up with the table, and return the episode rows whose upper bounds have moved.

        The arguments are as in `IntervalChange`. The result may repeat a row, and may leave out the
        episodes of `slice_rows`.
        """


class AllLiveSteps:
    """The `DrawBounds` with which every live step can be drawn."""

    stride = 1

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        """Each episode's live timesteps."""
        return steps.bounds(episode_rows)


class IntervalChange(NamedTuple):
    """What one `DrawableSteps.update` changed. `changed_positions` lists the steps one by one.

    Attributes:
        starts, counts: The steps that became drawable, or ceased to be. Range i has `counts[i]`
            steps, a stride apart, from the position `starts[i]` on. The ranges are in the order of
            their slice rows and timesteps.
        renumbered_from: The positions from this one on may now belong to other steps, and all of
            those steps count as new; None if no position has changed. It is 0 in the first update.
        slice_rows: The sorted rows of the timeslices that may have changed, in their intervals or
            their episodes' labels.
        kept_rows: The slice rows below this mean the same timeslices as before. All later ones are
            new, and so are in `slice_rows`.
    """

    starts: Array
    counts: Array
    renumbered_from: int | None
    slice_rows: Array
    kept_rows: int


class DrawableSteps:
    """The steps of a table that one sampler can draw, as an interval for each timeslice.

    Attributes:
        steps: The table.
        stride: Only multiples of this are drawable timesteps.
        total: The number of drawable steps.
        revision: `steps.revision` at the last `update`; -1 before the first.
        updates: How often `update` has begun. A label can change the steps, but not the revision.
    """

    def __init__(
        self,
        catalog: Catalog,
        steps: LiveSteps,
        rule: DrawBounds,
        episode_filter: EpisodeFilter | None,
        newest: int | None = None,
    ) -> None:
        """With `newest`, only that many live steps can be drawn: those that are evicted last."""
        self.steps = steps
        self.stride = rule.stride
        self.total = 0
        self.revision = -1
        self.updates = 0
        self._catalog = catalog
        self._rule = rule
        self._spanning_rule = rule if isinstance(rule, SpanningBounds) else None
        self._episode_filter = episode_filter
        # By slice row: the interval, in units. The first `_count` rows are in use.
        self._count = 0
        self._first = self._stop = NO_INDEXES
        # By episode row: the upper bound that the rule last gave.
        self._episode_high = NO_INDEXES
        # The timeslices before this slice row have no drawable step.
        self._front = 0
        # Prefix sums of the intervals' sizes: slice row i begins at the rank
        # `_sums[i] - _sums[_front]`. Since only differences count, an eviction changes the first
        # few sums, an add the last few, and all between stay as they are.
        self._sums: Array = np.zeros(1, np.int64)
        self._newest = None if newest is None else _NewestSteps(catalog, steps, newest)

    def update(self, relabelled: Array = NO_INDEXES) -> IntervalChange:
        """Catch up with the table, and return what has changed.

        The cost depends on how much was evicted and added, and not on the size of the table.

        Args:
            relabelled: The rows of live episodes that the episode filter may now judge otherwise.
        """
        self.updates += 1
        catalog, slices = self._catalog, self._catalog.slices
        # The slice rows whose intervals must be computed again; None for all.
        changed_rows: Array | None = None
        renumbered_from: int | None = 0
        if self.revision >= 0:
            changed_rows = catalog.changed_since(self.revision)
            renumbered_from = None
            if (truncation := catalog.truncation_since(self.revision)) is not None:
                _, row, renumbered_from = truncation
                self._first[row : self._count] = self._stop[row : self._count] = 0
                self._count, self._front = min(self._count, row), min(self._front, row)
        if slices.count > self._count:
            self._first = grown(self._first, slices.count)
            self._stop = grown(self._stop, slices.count)
            self._sums = grown(self._sums, slices.count + 1)
        self._episode_high = grown(self._episode_high, catalog.episodes.count)

        kept_rows = self._count
        rows = np.arange(slices.count) if changed_rows is None else changed_rows
        if len(relabelled):
            rows = distinct(np.concatenate([rows, self.steps.step_ranges(relabelled).slice_rows]))
        if self._spanning_rule is not None:
            moved = self._spanning_rule.follow(self.steps, rows, kept_rows)
            if len(moved) and changed_rows is not None:
                rows = distinct(np.concatenate([rows, self.steps.last_slices(moved)]))
        if self._newest is not None:
            rows = kernels.united([rows, *self._newest.update()], slices.count)
        episode_rows = slices.episode.take(rows)
        low, high = self._rule.bounds(self.steps, episode_rows)
        if changed_rows is not None:
            links = slices.first, slices.stop, slices.previous, slices.next
            episodes = self._episode_high, catalog.episodes.first
            bounds = episode_rows, low, high
            neighbours = kernels.affected_ranges(links, episodes, rows, bounds, kept_rows)
            if len(neighbours):
                rows = distinct(np.concatenate([rows, neighbours]))
                episode_rows = slices.episode.take(rows)
                low, high = self._rule.bounds(self.steps, episode_rows)
        self._episode_high[episode_rows] = high
        if self._episode_filter is not None:
            # An upper bound of 0 leaves nothing to draw from an episode that is filtered out.
            high = high * self._episode_filter(self.steps, episode_rows)
        if self._newest is not None:
            low = self._newest.raised(rows, low)

        intervals, ranges = (self._first, self._stop), (slices.first, slices.stop, slices.position)
        starts, counts = kernels.set_intervals(intervals, ranges, rows, low, high, self.stride)
        self._count, self.revision = slices.count, catalog.revision
        sums = self._sums
        self._front = kernels.renew_prefix_sums(sums, intervals, self._front, self._count, rows)
        self.total = sums.item(self._count) - sums.item(self._front)
        return IntervalChange(starts, counts, renumbered_from, rows, kept_rows)

    def intervals(self) -> tuple[CatalogOrigin, Array, Array]:
        """The origin of the slice rows, and by slice row each interval's first and stop."""
        return self._catalog.origin, self._first[: self._count], self._stop[: self._count]

    def whole_change(self) -> IntervalChange:
        """The change from no drawable step to the present ones."""
        slices, count = self._catalog.slices, self._count
        starts = self._first[:count] * self.stride + slices.position[:count] - slices.first[:count]
        return IntervalChange(
            starts, self._stop[:count] - self._first[:count], 0, np.arange(count), 0
        )

    def change_since(self, older: "DrawableSteps") -> tuple[int, IntervalChange] | None:
        """What differs from the same sampler's earlier drawable steps, as after a trim.

        Returns by how much the positions have fallen, and the change in the new positions. The
        change leaves out the steps that were trimmed off. Returns None if no position is related.
        """
        catalog, slices, stride = self._catalog, self._catalog.slices, self.stride
        origin, (old_origin, old_first, old_stop) = catalog.origin, older.intervals()
        trimmed_rows = origin.slice_row - old_origin.slice_row
        kept, renumbered_from = len(old_first) - trimmed_rows, None
        if origin.build is not old_origin.build or stride != older.stride:
            return None
        if (truncation := catalog.truncation_since(older.revision)) is not None:
            kept, renumbered_from = min(kept, truncation.slice_row), truncation.position
        if kept <= 0:
            return None
        old_first = old_first[trimmed_rows : trimmed_rows + kept]
        old_stop = old_stop[trimmed_rows : trimmed_rows + kept]
        (rows,) = ((old_first != self._first[:kept]) | (old_stop != self._stop[:kept])).nonzero()
        edges = np.zeros((4, len(rows) + self._count - kept), np.int64)
        edges[:2, : len(rows)] = old_first[rows], old_stop[rows]
        rows = np.append(rows, np.arange(kept, self._count))
        edges[2:] = self._first[rows], self._stop[rows]
        # A trim can cut the first timeslice short.
        edges = np.maximum(edges, -(-slices.first[rows] // stride))
        # A step is in just one of two intervals if an odd number of their edges come before it.
        edges.sort(axis=0)
        starts = (edges[::2] * stride + slices.position[rows] - slices.first[rows]).T
        counts = (edges[1::2] - edges[::2]).T
        change = IntervalChange(starts.ravel(), counts.ravel(), renumbered_from, rows, kept)
        return origin.position - old_origin.position, change

    def at_ranks(self, ranks: Array) -> tuple[Array, Array]:
        """The slice row and the timestep of the step at each rank."""
        rows, units = kernels.find_ranges(self._sums, self._first, self._front, self._count, ranks)
        return rows, units if self.stride == 1 else units * self.stride

    def ranks_of(self, slice_rows: Array, timesteps: Array) -> Array:
        """The rank of each of these drawable steps. This is the inverse of `at_ranks`."""
        within_interval = timesteps // self.stride - self._first.take(slice_rows)
        ranks: Array = self._sums.take(slice_rows) - self._sums[self._front] + within_interval
        return ranks

    def find(self, ids: Array) -> tuple[Array, Array, Array]:
        """The slice row and the timestep of each step id, and whether the step is drawable.

        The first two mean nothing for a step that is not drawable.
        """
        if not self._count:
            return ids, ids, np.zeros(len(ids), bool)
        positions = self._catalog.step_ids.find(ids)
        rows, timesteps = self._catalog.at_positions(np.maximum(positions, 0))
        units, is_drawable = timesteps, positions >= 0
        if self.stride > 1:
            units = timesteps // self.stride
            is_drawable &= units * self.stride == timesteps
        is_drawable &= (self._first.take(rows) <= units) & (units < self._stop.take(rows))
        return rows, timesteps, is_drawable

    def id_ranges(self) -> tuple[Array, Array]:
        """The ids of all drawable steps, in the order of their ranks.

        Returns `first_ids` and `counts`: range i has `counts[i]` ids, which are a stride apart.
        """
        rows = slice(self._front, self._count)
        counts = self._stop[rows] - self._first[rows]
        first_ids = self._catalog.slices.id0[rows] + self._first[rows] * self.stride
        return first_ids[counts > 0], counts[counts > 0]

    @property
    def slice_count(self) -> int:
        """The number of slice rows."""
        return self._count

    def counts_in(self, slice_rows: Array) -> Array:
        """The number of drawable steps in each of these timeslices."""
        counts: Array = self._stop.take(slice_rows) - self._first.take(slice_rows)
        return counts

    def timesteps_at(self, slice_rows: Array, offsets: Array) -> Array:
        """The timestep of the step in each timeslice that has `offsets` drawable ones before it."""
        units = kernels.add_at(self._first, slice_rows, offsets)
        return units if self.stride == 1 else units * self.stride

    def changed_positions(self, change: IntervalChange) -> Iterator[Array]:
        """Yield the positions of the steps that became drawable in `change`, or ceased to be.

        They come in blocks, so that a change of the whole table takes little memory.
        """
        blocks = spread_in_blocks(change.starts, change.counts, self.stride, _POSITIONS_AT_ONCE)
        for positions in blocks:
            if (lanes := self._catalog.step_ids.lane_positions) is not None:
                lanes.convert_cell_positions(positions)
            yield positions


class _NewestSteps:
    """Tracks the *border*: the oldest of a table's `count` newest live steps."""

    def __init__(self, catalog: Catalog, steps: LiveSteps, count: int) -> None:
        self._count = count
        # Ranks are in the order of eviction, so the border is the live step of a known rank.
        self._live = DrawableSteps(catalog, steps, AllLiveSteps(), None)
        self._border_row = self._border_timestep = 0

    def update(self) -> list[Array | int]:
        """Move the border, and return the slice rows from its old place to its new one."""
        self._live.update()
        old_row, older_count = self._border_row, self._live.total - self._count
        self._border_row = self._border_timestep = 0
        if older_count > 0:
            rows, timesteps = self._live.at_ranks(np.array([older_count]))
            self._border_row, self._border_timestep = rows.item(), timesteps.item()
        if old_row == self._border_row:  # The usual case, for which a number is quicker.
            return [old_row]
        return [np.arange(min(old_row, self._border_row), max(old_row, self._border_row) + 1)]

    def raised(self, rows: Array, low: Array) -> Array:
        """Raise the lower bounds of these sorted slice rows, which include the border's, to it."""
        low, place = low.copy(), rows.searchsorted(self._border_row)
        low[:place] = _ABOVE_ALL_TIMESTEPS
        if place < len(rows):  # There may be no timeslice at all.
            low[place] = max(low.item(place), self._border_timestep)
        return low
