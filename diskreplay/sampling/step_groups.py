"""The drawable steps of each group of a `Weighted` selector, kept up to date change by change.

Groups are in the order of their oldest drawable steps, and a group's steps in the order of their
ranks. So a seed gives the same batches however the steps are cut into timeslices and files, and
whatever changes led to them.

Each group has a *list* of its timeslices, oldest first, and a count tree (`kernels/episodes.py`) of
their drawable steps. All lists share one array, in which each has a power of two of places. For
three timeslices, of the groups 0 (2 steps), 1 (3 steps) and 0 again (1 step):

    place       0  1  2      starts = [0, 2]      heads = [0, 1]
    slice row   0  2  1      rooms = [2, 1]
    node        2  3  3      lengths = [2, 1]

A group's *head* is the slice row of its oldest drawable step.
"""

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array, distinct, grown
from diskreplay._util.sorted_set import SortedSet

NO_GROUP = -1
# Lists that only grow take under 4 places for each timeslice, their former places included.
_MOST_PLACES_PER_SLICE = 8


class StepGroups:
    """Groups are numbered from 0 by the caller. A list grows and shrinks only at its end.

    Attributes:
        revision: Rises whenever the order of the groups that have drawable steps may have changed.
    """

    def __init__(self) -> None:
        self.revision = 0
        # By slice row: the group in whose list it is, its index there, and its drawable steps.
        self._group = self._index = self._count = NO_INDEXES
        self._slice_count = 0
        # By group: the start, the room and the length of its list, and its head or -1.
        self._starts = self._rooms = self._lengths = self._head = NO_INDEXES
        # By place: a slice row of a list, and a node of its tree.
        self._slice_rows = self._nodes = NO_INDEXES
        self._places_used = 0
        self._heads = SortedSet()

    @property
    def count(self) -> int:
        """The number of groups that have drawable steps."""
        return len(self._heads.numbers)

    @property
    def is_wasteful(self) -> bool:
        """Whether timeslices that have moved on have left so many places that new lists pay off."""
        return self._places_used > _MOST_PLACES_PER_SLICE * self._slice_count

    def by_age(self, order: Array | None = None) -> Array:
        """The groups that have drawable steps, oldest first; or those at these indexes in that."""
        heads = self._heads.numbers
        return self._group.take(heads if order is None else heads.take(order))

    def steps_at(self, groups: Array, fractions: Array) -> tuple[Array, Array]:
        """Find the drawable step that lies a fraction of the way through each group.

        Returns its slice row, and the number of drawable steps before it in that timeslice.
        """
        forest = self._nodes, self._starts, self._rooms
        places, offsets = kernels.find_counts(forest, groups, fractions)
        return self._slice_rows.take(places), offsets

    def update(self, slice_rows: Array, kept_rows: int, groups: Array, counts: Array) -> None:
        """Give these timeslices their groups, and their numbers of drawable steps.

        `slice_rows` and `kept_rows` are as in `IntervalChange`. A timeslice that has no drawable
        step may have `NO_GROUP`.
        """
        # The groups whose heads may have moved.
        touched = []
        if kept_rows < self._slice_count:
            dropped = np.arange(kept_rows, self._slice_count)
            dropped = dropped[self._group.take(dropped) != NO_GROUP]
            touched.append(self._group.take(dropped))
            self._pop_from(touched[-1], dropped)
            self._group[dropped], self._slice_count = NO_GROUP, kept_rows
        if len(slice_rows) and (slice_count := slice_rows.item(-1) + 1) > self._slice_count:
            self._group = grown(self._group, slice_count, NO_GROUP)
            self._index = grown(self._index, slice_count)
            self._count = grown(self._count, slice_count)
            self._slice_count = slice_count

        listed_groups = self._group.take(slice_rows)
        if np.count_nonzero((groups != listed_groups) | (groups == NO_GROUP)):
            # A dead timeslice stays in its list, so that a deletion moves no other timeslice.
            is_moving = (groups != listed_groups) & (groups != NO_GROUP)
            if np.count_nonzero(is_moving):
                touched.append(self._move(slice_rows[is_moving], groups[is_moving]))
            groups = self._group.take(slice_rows)
            is_listed = groups != NO_GROUP
            slice_rows, groups, counts = slice_rows[is_listed], groups[is_listed], counts[is_listed]
        if len(slice_rows):
            old_counts = self._count.take(slice_rows)
            self._add(slice_rows, groups, counts - old_counts)
            self._count[slice_rows] = counts
            if np.count_nonzero(old_counts * counts) < len(counts):
                touched.append(groups[(old_counts == 0) != (counts == 0)])
        if touched:
            self._find_heads(distinct(np.concatenate(touched)))

    def _add(self, slice_rows: Array, groups: Array, amounts: Array) -> None:
        """Add to the counts of these listed timeslices in their groups' trees."""
        forest = self._nodes, self._starts, self._rooms
        kernels.add_counts(forest, groups, self._index.take(slice_rows), amounts)

    def _move(self, slice_rows: Array, groups: Array) -> Array:
        """Put these timeslices into these groups' lists, and return the groups that changed."""
        self._make_room_for_groups(int(groups.max()) + 1)
        old_groups = self._group.take(slice_rows)
        is_listed = old_groups != NO_GROUP
        self._count[slice_rows[~is_listed]] = 0
        changed = np.concatenate([groups, old_groups[is_listed]])
        # The later timeslices of both lists come off, and go back on with the moved ones in order.
        popped = self._pop_from(changed, np.concatenate([slice_rows, slice_rows[is_listed]]))
        self._group[slice_rows] = groups
        self._append(np.concatenate([popped, slice_rows[~is_listed]]))
        return changed

    def _make_room_for_groups(self, count: int) -> None:
        if count > len(self._starts):
            self._starts, self._rooms = grown(self._starts, count), grown(self._rooms, count)
            self._lengths, self._head = grown(self._lengths, count), grown(self._head, count, -1)

    def _pop_from(self, groups: Array, first_rows: Array) -> Array:
        """Take the timeslices from each slice row on off its group's list, and return them."""
        # Bisect all lists at once, where their ends do not show that there is nothing to take.
        (searched,) = self._lengths.take(groups).nonzero()
        if len(searched):
            groups, first_rows = groups.take(searched), first_rows.take(searched)
            starts, high = self._starts.take(groups), self._lengths.take(groups) - 1
            (searched,) = (self._slice_rows.take(starts + high) >= first_rows).nonzero()
        if not len(searched):
            return NO_INDEXES
        groups, first_rows = groups.take(searched), first_rows.take(searched)
        starts, high = starts.take(searched), high.take(searched)
        low = np.zeros_like(high)
        for _ in range(int(high.max()).bit_length()):
            middle = (low + high) >> 1
            is_kept = self._slice_rows.take(starts + middle) < first_rows
            low, high = np.where(is_kept, middle + 1, low), np.where(is_kept, high, middle)

        shortened = distinct(groups)
        old_lengths = self._lengths.take(shortened)
        np.minimum.at(self._lengths, groups, low)
        lengths = self._lengths.take(shortened)
        places = kernels.spread(self._starts.take(shortened) + lengths, old_lengths - lengths)
        popped = self._slice_rows.take(places)
        self._add(popped, self._group.take(popped), -self._count.take(popped))
        return popped

    def _append(self, slice_rows: Array) -> None:
        """Put these timeslices, which are later than all listed ones, on their groups' lists."""
        # One key sorts by group, and then by slice row.
        keys = self._group.take(slice_rows) * self._slice_count + slice_rows
        keys.sort(kind="stable")
        groups, slice_rows = np.divmod(keys, self._slice_count)
        extended = distinct(groups)
        added = groups.searchsorted(extended, "right") - groups.searchsorted(extended)
        old_lengths = self._lengths.take(extended)
        is_full = old_lengths + added > self._rooms.take(extended)
        if np.count_nonzero(is_full):
            self._enlarge(extended[is_full], (old_lengths + added)[is_full])
        self._index[slice_rows] = indexes = kernels.spread(old_lengths, added)
        self._slice_rows[self._starts.take(groups) + indexes] = slice_rows
        self._lengths[extended] = old_lengths + added
        self._add(slice_rows, groups, self._count.take(slice_rows))

    def _enlarge(self, groups: Array, least_rooms: Array) -> None:
        """Give these groups new places after all others. The old ones are not used again."""
        rooms = np.int64(1) << np.frexp(least_rooms - 1)[1].astype(np.int64)
        stops = self._places_used + rooms.cumsum()
        self._places_used = stops.item(-1)
        self._slice_rows = grown(self._slice_rows, self._places_used)
        self._nodes = grown(self._nodes, self._places_used)
        old_starts, lengths = self._starts.take(groups), self._lengths.take(groups)
        self._starts[groups], self._rooms[groups] = stops - rooms, rooms
        if np.count_nonzero(lengths):
            listed = self._slice_rows.take(kernels.spread(old_starts, lengths))
            self._slice_rows[kernels.spread(stops - rooms, lengths)] = listed
            self._add(listed, groups.repeat(lengths), self._count.take(listed))

    def _find_heads(self, groups: Array) -> None:
        """Find the heads of these distinct groups anew."""
        if not len(groups):
            return
        oldest, _ = self.steps_at(groups, np.zeros(len(groups)))
        totals = self._nodes.take(self._starts.take(groups) + self._rooms.take(groups) - 1)
        old_heads, heads = self._head.take(groups), np.where(totals > 0, oldest, -1)
        if np.count_nonzero(old_heads != heads):
            self._head[groups] = heads
            has_moved = old_heads != heads
            old_heads, heads = old_heads[has_moved], heads[has_moved]
            self._heads.replace(old_heads[old_heads >= 0], heads[heads >= 0])
            self.revision += 1
