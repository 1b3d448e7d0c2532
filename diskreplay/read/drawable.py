"""Which steps of a table a sampler can draw: one interval of each timeslice."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array, distinct, grown
from diskreplay.kernels.blockwise import spread_in_blocks
from diskreplay.read.catalog import Catalog
from diskreplay.read.live_steps import LiveSteps

_POSITIONS_AT_ONCE = 1 << 17

# Which of some episode rows may be drawn from.
EpisodeFilter = Callable[[LiveSteps, Array], Array]


class DrawBounds(Protocol):
    """Which steps can be drawn: those within the bounds whose timesteps `stride` divides."""

    stride: int
    # Whether an episode's bounds depend on other episodes.
    spans_episodes: bool

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        """For each episode, the timesteps from and up to which steps can be drawn.

        The lower one is never below the first live step, and never falls. The upper one falls only
        if they `spans_episodes`.
        """


class IntervalChange(NamedTuple):
    """Runs of positions that have become drawable, or no longer are: starts, and counts of strides.

    The steps from position `renumbered_from` on have new positions, and count as new. It is 0 in a
    `DrawableSteps`'s first change, and after a bound fell.
    """

    starts: Array
    counts: Array
    renumbered_from: int | None


class DrawableSteps:
    """The drawable steps of `steps`. A step's *rank* counts them in the order of the timeslices.

    Intervals count in strides: unit u is timestep `u * stride`. Both their ends only ever rise.
    With the intervals [2, 5), [0, 0) and [5, 7), rank 3 is unit 5 of the third timeslice.
    """

    def __init__(
        self, catalog: Catalog, steps: LiveSteps, rule: DrawBounds, among: EpisodeFilter | None
    ) -> None:
        self.steps = steps
        self.stride = rule.stride
        self.total = 0
        # That of `steps` at the last update.
        self.revision = -1
        self._catalog = catalog
        self._rule = rule
        self._among = among
        # The intervals of the first `_count` timeslices, and each episode's last upper bound.
        self._count = 0
        self._first = self._stop = self._episode_stop = NO_INDEXES
        # Prefix sums: timeslice i starts at rank `_starts[i] - _starts[_front]`. Those before
        # `_front` have no drawable step.
        self._starts: Array = np.zeros(1, np.int64)
        self._front = 0

    def update(self) -> IntervalChange:
        """Follow the table. The cost is that of what has changed at its two ends."""
        catalog, slices = self._catalog, self._catalog.slices
        changed, renumbered_from = None, 0 if self.revision < 0 else None
        if self.revision >= 0:
            changed = catalog.changed_since(self.revision)
            if (truncation := catalog.truncation_since(self.revision)) is not None:
                _, row, renumbered_from = truncation
                self._first[row : self._count] = self._stop[row : self._count] = 0
                self._count, self._front = min(self._count, row), min(self._front, row)
        self._first = grown(self._first, slices.count)
        self._stop = grown(self._stop, slices.count)
        self._starts = grown(self._starts, slices.count + 1)
        self._episode_stop = grown(self._episode_stop, catalog.episodes.count)

        if self._rule.spans_episodes and self.revision >= 0:
            if (moved := self._moved_by_others()) is None:
                self._first[:] = self._stop[:] = self._count = self._front = 0
                changed, renumbered_from = None, 0
            elif changed is not None:
                changed = distinct(np.concatenate([changed, moved]))
        rows = np.arange(slices.count) if changed is None else changed
        episode_rows = slices.episode.take(rows)
        low, high = self._rule.bounds(self.steps, episode_rows)
        if changed is not None and (others := self._neighbours(rows, episode_rows, low, high)):
            rows = distinct(np.concatenate([rows, *others]))
            episode_rows = slices.episode.take(rows)
            low, high = self._rule.bounds(self.steps, episode_rows)
        self._episode_stop[episode_rows] = high
        if self._among is not None:
            high = high * self._among(self.steps, episode_rows)

        intervals, ranges = (self._first, self._stop), (slices.first, slices.stop, slices.position)
        toggled = kernels.set_intervals(intervals, ranges, rows, low, high, self.stride)
        self._count, self.revision, starts = slices.count, catalog.revision, self._starts
        self._front = kernels.renew_prefix_sums(starts, intervals, self._front, self._count, rows)
        self.total = starts.item(self._count) - starts.item(self._front)
        return IntervalChange(*toggled, renumbered_from)

    def at_ranks(self, ranks: Array) -> tuple[Array, Array]:
        """The timeslice and the timestep of each rank."""
        rows, units = kernels.find_ranges(
            self._starts, self._first, self._front, self._count, ranks
        )
        return rows, units if self.stride == 1 else units * self.stride

    def ranks_of(self, slice_rows: Array, timesteps: Array) -> Array:
        """The inverse of `at_ranks`."""
        within = timesteps // self.stride - self._first.take(slice_rows)
        ranks: Array = self._starts.take(slice_rows) - self._starts[self._front] + within
        return ranks

    def find(self, ids: Array) -> tuple[Array, Array, Array]:
        """The timeslice and the timestep of each id, and whether it is drawable at all."""
        if not self._count:
            return ids, ids, np.zeros(len(ids), bool)
        positions = self._catalog.step_ids.find(ids)
        rows, timesteps = self._catalog.at_positions(np.maximum(positions, 0))
        units, rest = np.divmod(timesteps, self.stride)
        inside = (self._first.take(rows) <= units) & (units < self._stop.take(rows))
        return rows, timesteps, inside & (positions >= 0) & (rest == 0)

    def id_ranges(self) -> tuple[Array, Array]:
        """All drawable ids, in the order of their ranks: first ids, and counts of strides."""
        rows = slice(self._front, self._count)
        counts = self._stop[rows] - self._first[rows]
        first_ids = self._catalog.slices.id0[rows] + self._first[rows] * self.stride
        return first_ids[counts > 0], counts[counts > 0]

    def counts_by_slice(self) -> tuple[Array, Array]:
        """The timeslices that have drawable steps, in the order of their ranks, and how many."""
        counts = self._stop[self._front : self._count] - self._first[self._front : self._count]
        (rows,) = counts.nonzero()
        return rows + self._front, counts.take(rows)

    def changed_positions(self, change: IntervalChange) -> Iterator[Array]:
        """The positions of the steps that `change` made drawable or no longer so, in blocks."""
        for positions in spread_in_blocks(*change[:2], self.stride, _POSITIONS_AT_ONCE):
            if (staged := self._catalog.step_ids.lane_positions) is not None:
                staged.by_row(positions)
            yield positions

    def _moved_by_others(self) -> Array | None:
        """The last timeslice of each episode whose upper bound has risen; None if one fell."""
        episodes = self._catalog.episodes
        low, high = self._rule.bounds(self.steps, np.arange(episodes.count))
        before = self._episode_stop[: episodes.count]
        if ((high < before) & (low < before)).any():
            return None
        moved: Array = episodes.last_slice[: episodes.count][(high > before) & (low < high)]
        return moved

    def _neighbours(self, rows: Array, episode_rows: Array, low: Array, high: Array) -> list[Array]:
        """Other timeslices of these episodes that a moved bound reaches into."""
        slices, found = self._catalog.slices, []
        high_before = self._episode_stop.take(episode_rows)
        current, going = rows, slices.first.take(rows) > high_before
        if np.count_nonzero(going):
            going &= high != high_before
        while np.count_nonzero(going):
            current, high_before = slices.previous.take(current[going]), high_before[going]
            # New timeslices are all in `rows` already.
            going = (current >= 0) & (current < self._count)
            found.append(current[going])
            going &= slices.first.take(current) > high_before
        current, going = rows, (stop := slices.stop.take(rows)) < low
        if np.count_nonzero(going):
            going &= stop >= self._catalog.episodes.first.take(episode_rows)
        while np.count_nonzero(going):
            current, low = slices.next.take(current[going]), low[going]
            going = current >= 0
            found.append(current[going])
            going &= slices.stop.take(current) < low
        return found
