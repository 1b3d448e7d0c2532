"""Which steps of a catalog a sampler can draw: one interval for each timeslice."""

from typing import NamedTuple

import numpy as np

from diskreplay._arrays import NO_INDEXES, Array, distinct, grown
from diskreplay.read.catalog import Catalog
from diskreplay.read.marks import Marks
from diskreplay.sampling.view import Bounds

_DIRECTORY_COST = 1024


class Change(NamedTuple):
    """Timeslices whose intervals may have moved, and what these were before.

    The steps from position `renumbered_from` on have new positions, and count as new. It is 0 in a
    `Drawable`'s first change.
    """

    which: Array
    first: Array
    stop: Array
    renumbered_from: int | None


class Drawable:
    """The drawable steps, ranked in the order of the catalog's timeslices.

    Intervals count in strides: unit u is timestep `u * stride`. Both their ends only ever rise.
    """

    def __init__(self, catalog: Catalog, rule: Bounds, episode_ids: Array | None) -> None:
        self.catalog = catalog
        self.stride = rule.stride
        self.total = 0
        self.revision = -1
        self._rule = rule
        self._episode_ids = episode_ids
        self._count = 0
        self._first = self._stop = self._episode_stop = NO_INDEXES
        # From `_front` on, each timeslice's first rank, plus a constant. No earlier one has any.
        self._starts: Array = np.zeros(1, np.int64)
        self._front = 0
        self._directory: tuple[Marks, Array, Array] | None = None
        self._searched = 0

    def update(self) -> Change:
        """Follow the catalog. The cost is that of what changed at its two ends."""
        catalog, slices = self.catalog, self.catalog.slices
        changed, renumbered_from = None, None
        if self.revision < 0:
            renumbered_from = 0
        else:
            changed = catalog.changed_since(self.revision)
            if (moved := catalog.first_moved_since(self.revision)) is not None:
                self._first[moved : self._count] = self._stop[moved : self._count] = 0
                self._count, renumbered_from = min(self._count, moved), slices.position.item(moved)
        self._first = grown(self._first, slices.count)
        self._stop = grown(self._stop, slices.count)
        self._starts = grown(self._starts, slices.count + 1)
        self._episode_stop = grown(self._episode_stop, catalog.episodes.count)

        which = np.arange(slices.count) if changed is None else changed
        episodes = slices.episode.take(which)
        low, high = self._rule.bounds(catalog, episodes)
        if changed is not None and (others := self._neighbours(which, episodes, low, high)):
            which = distinct(np.concatenate([which, *others]))
            episodes = slices.episode.take(which)
            low, high = self._rule.bounds(catalog, episodes)
        self._episode_stop[episodes] = high
        if self._episode_ids is not None:
            ids, allowed = catalog.episodes.id.take(episodes), self._episode_ids
            high = high * (allowed.searchsorted(ids, "right") > allowed.searchsorted(ids))

        slice_stop = slices.stop.take(which)
        first = np.minimum(np.maximum(low, slices.first.take(which)), slice_stop)
        stop = np.maximum(np.minimum(high, slice_stop), first)
        if self.stride > 1:
            first, stop = -(-first // self.stride), -(-stop // self.stride)
        change = Change(which, self._first.take(which), self._stop.take(which), renumbered_from)
        self._first[which], self._stop[which] = first, stop
        self._count, self.revision = slices.count, catalog.revision
        self._directory, self._searched = None, 0
        if len(which):
            self._rank(which)
        return change

    def at_ranks(self, ranks: Array) -> tuple[Array, Array]:
        """The timeslice and the timestep of each rank."""
        self._searched += len(ranks)
        # A directory costs a pass over the timeslices, which earlier searches must have earned.
        if (
            self._directory is None
            and self._searched > self._count + (self.total >> 8) + _DIRECTORY_COST
        ):
            self._directory = self._make_directory()
        if self._directory is not None:
            marks, holders, shifts = self._directory
            places = marks.find(ranks)
            which, t = holders.take(places), shifts.take(places) + ranks
        else:
            starts, front = self._starts, self._front
            t = ranks + starts[front]
            which = starts[front + 1 : self._count].searchsorted(t, "right") + front
            t += self._first.take(which) - starts.take(which)
        return which, t if self.stride == 1 else t * self.stride

    def find(self, ids: Array) -> tuple[Array, Array, Array]:
        """The timeslice and the timestep of each id, which count only where it is drawable."""
        if not self._count:
            return ids, ids, np.zeros(len(ids), bool)
        positions = self.catalog.step_ids.find(ids)
        which, t = self.catalog.at_positions(positions)
        unit, rest = np.divmod(t, self.stride)
        inside = (self._first.take(which) <= unit) & (unit < self._stop.take(which))
        return which, t, inside & (positions >= 0) & (rest == 0)

    def id_runs(self) -> tuple[Array, Array]:
        """All drawable ids, in the order of their ranks: first ids, and counts of strides."""
        rows = slice(self._front, self._count)
        counts = self._stop[rows] - self._first[rows]
        first_ids = self.catalog.slices.id0[rows] + self._first[rows] * self.stride
        return first_ids[counts > 0], counts[counts > 0]

    def moved(self, change: Change) -> tuple[Array, Array]:
        """The steps that `change` took or gave: first positions, and counts of strides."""
        slices, which = self.catalog.slices, change.which
        first, stop = self._first.take(which), self._stop.take(which)
        position0 = slices.position.take(which) - slices.first.take(which)
        gained_from = np.maximum(change.stop, first)
        starts = np.array([change.first, gained_from])
        counts = np.array([np.minimum(first, change.stop), stop]) - starts
        return (starts * self.stride + position0).ravel(), counts.ravel()

    def _make_directory(self) -> tuple[Marks, Array, Array]:
        (holders,) = (self._stop[: self._count] > self._first[: self._count]).nonzero()
        starts, marks = self._starts[holders] - self._starts[self._front], Marks()
        marks.follow(starts, len(starts), self.total)
        return marks, holders, self._first[holders] - starts

    def _neighbours(self, which: Array, episodes: Array, low: Array, high: Array) -> list[Array]:
        """Other timeslices of these episodes that a moved bound reaches into."""
        slices, found = self.catalog.slices, []
        high_before = self._episode_stop.take(episodes)
        current, going = which, high != high_before
        while np.count_nonzero(going := going & (slices.first.take(current) > high_before)):
            current, high_before = slices.previous.take(current[going]), high_before[going]
            # New timeslices are all in `which` already.
            going = (current >= 0) & (current < self._count)
            found.append(current[going])
        live_from = self.catalog.episodes.first.take(episodes)
        current, going = which, slices.stop.take(which) >= live_from
        while np.count_nonzero(going := going & (slices.stop.take(current) < low)):
            current, low = slices.next.take(current[going]), low[going]
            going = current >= 0
            found.append(current[going])
        return found

    def _rank(self, which: Array) -> None:
        """Keep the ranks of the longest unchanged stretch, and count outwards from it."""
        starts, front, count = self._starts, self._front, self._count
        if which[0] < front:
            front = head = tail = int(which[0])
        else:
            edges = np.concatenate([[front - 1], which, [count]])
            gap = (edges[1:] - edges[:-1]).argmax()
            head, tail = int(edges[gap]) + 1, int(edges[gap + 1])
        if front < head:
            sizes = self._stop[front:head] - self._first[front:head]
            starts[front:head] = starts[head] - sizes[::-1].cumsum()[::-1]
        sizes = self._stop[tail:count] - self._first[tail:count]
        starts[tail + 1 : count + 1] = starts[tail] + sizes.cumsum()
        self._front = front + int(starts[front + 1 : count].searchsorted(starts[front], "right"))
        self.total = int(starts[count] - starts[front])
