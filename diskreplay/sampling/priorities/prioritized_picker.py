"""A sampler's state for drawing by priority."""

import base64
from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array, grown, least
from diskreplay._util.validation import listed
from diskreplay.errors import EmptyError, UnknownError, UsageError, ignoring_os_errors
from diskreplay.kernels.blockwise import spread_in_blocks
from diskreplay.read.drawable import DrawableSteps, IntervalChange
from diskreplay.read.id_map import IdMap
from diskreplay.read.live_steps import LiveSteps
from diskreplay.read.table_reader import TableReader
from diskreplay.sampling.picker import PickedSteps, Picker
from diskreplay.sampling.priorities import snapshot
from diskreplay.sampling.priorities.absent_steps import AbsentPriorities
from diskreplay.sampling.priorities.delta import Delta
from diskreplay.sampling.priorities.journal import AddedSteps, Journal, UpdatedSteps
from diskreplay.sampling.priorities.range_map import NO_RANGES, RangeMap
from diskreplay.sampling.priorities.snapshot import PrioritySnapshot
from diskreplay.sampling.priorities.stored_ids import StoredIds
from diskreplay.sampling.priorities.tree import SumTree
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.selectors import Prioritized
from diskreplay.sampling.step_values import StepValues

_BLOCK = 1 << 17
_UNCHANGED = "No priority was changed."
# So that no sum of masses overflows.
_LARGEST_MASS = 1e280
_UNRECORDED = Delta()


class PrioritizedPicker(Picker):
    """Priorities as they were given, and a tree of the masses of the drawable steps.

    A step's *mass* is `(priority + eps) ** alpha`. The tree goes by the steps' positions, and
    the priorities by their ids. Saved priorities outlast their steps' absence: a
    handle may be behind, and a restore can bring steps back.

    One statement assigns priorities and then their entry in the `journal`. So no interrupt
    separates the two, and the saver never sees an entry that has not been applied.
    """

    def __init__(self, selector: Prioritized, table: TableReader) -> None:
        self._selector = selector
        self._table = table
        self._ids = IdMap()
        self._values = StepValues(np.float64, np.nan)
        self._count = 0
        self._absent = AbsentPriorities()
        self._stored_ids = StoredIds(table.store_reader.log.backend, table.name)
        self.highest = 1.0
        self.journal = Journal()
        # Whether `_ids` came from a snapshot, and not from the table.
        self._is_loaded = False
        self._is_drawable: Array = np.zeros(0, bool)
        self._tree = SumTree()
        with np.errstate(all="ignore"):
            largest = np.float64(_LARGEST_MASS) ** (1 / max(np.float64(selector.alpha), 1))
        self._largest = float(largest) - selector.eps

    @property
    def count(self) -> int:
        """How many steps have a priority."""
        return self._count

    def start_journal(self) -> None:
        """Record the changes from now on."""
        self.journal = Journal(is_recording=True)

    def follow(self, drawable: DrawableSteps, change: IntervalChange) -> None:
        steps = drawable.steps
        if change.renumbered_from is not None:
            start = min(change.renumbered_from, self._count)
            self._clear_tree_from(start)
            self._renumber(steps, start)
        if (count := steps.position_count) > self._count:
            first_ids, lengths = steps.id_ranges_from(self._count)
            if steps.schema.priorities is None and not self._absent.may_have(first_ids):
                self._values.fill(first_ids, lengths, self.highest)
            else:
                self._fill(steps, self._count, self._count, IdMap())
            entry = AddedSteps(first_ids, lengths, self._first_priority(steps))
            key = self.journal.next_key(len(entry.lengths), count)
            # Atomic (see _runtime/atomic.py): the priorities and the journal change together.
            self._count, self.journal.entries[key] = count, entry
        self._is_drawable = grown(self._is_drawable, self._count)
        self._tree.make_room(self._count)
        for positions in drawable.changed_positions(change):
            self._is_drawable[positions] = is_drawable = ~self._is_drawable.take(positions)
            masses = self._masses(self._values.get(steps.step_ids(*steps.at_positions(positions))))
            self._tree.set(positions, masses * is_drawable)

    def draw(self, drawable: DrawableSteps, count: int, randomness: Randomness) -> PickedSteps:
        if not self._tree.total:
            raise EmptyError(
                f"All {drawable.total:,} drawable steps have priority 0, so none can be drawn. "
                "Raise some priorities, or use an eps above 0."
            )
        positions = self._tree.draw(count, randomness.generator)
        return *drawable.steps.at_positions(positions), positions

    def weights(self, positions: Array, beta: float | None) -> Array:
        """The importance weights of these steps. A step that has no chance gets 1."""
        lowest = min(self._tree.least, _LARGEST_MASS)
        ratios: Array = lowest / np.maximum(self._tree.masses(positions), lowest)
        ratios **= self._selector.beta if beta is None else beta
        return ratios

    def update(self, steps: LiveSteps, ids: Array, priorities: Array) -> int:
        """Set float64 priorities, all or none. Returns how many ids are no longer live."""
        if not len(ids):
            return 0
        highest = self.checked_highest(priorities, "priorities")
        positions = steps.id_map.find(ids)
        given = len(ids)
        all_drawable = least(positions) >= 0 and least(self._is_drawable.take(positions))
        if not all_drawable:
            live = self._are_live(steps, ids, positions)
            ids, positions, priorities = ids[live], positions[live], priorities[live]
            highest = priorities.max(initial=0)
        highest, journal = max(self.highest, float(highest)), self.journal
        key = journal.next_key(len(ids), self._count)
        entry = UpdatedSteps(ids.copy(), priorities.copy()) if journal.is_recording else _UNRECORDED
        slots = self._values.slots(ids)
        followed, self.drawable = self.drawable, None
        # Atomic (see _runtime/atomic.py): the priorities and the journal change together.
        self._values.array[slots], self.highest, journal.entries[key], journal.due = (
            priorities, highest, entry, key,
        )  # fmt: skip
        if not all_drawable:
            is_drawable = self._is_drawable[positions]
            positions, priorities = positions[is_drawable], priorities[is_drawable]
        self._tree.set(positions, self._masses(priorities))
        self.drawable = followed
        return given - len(ids)

    def check(self, steps: LiveSteps, ids: Array, priorities: Array) -> None:
        """Raise what `update` would."""
        if len(ids):
            self.checked_highest(priorities, "priorities")
            self._are_live(steps, ids, steps.id_map.find(ids))

    def masses_at(self, positions: Array) -> Array:
        """What these steps weigh in the tree."""
        return self._tree.masses(positions)

    def priorities_of(self, ids: Array) -> Array:
        """The priorities of these steps."""
        return self._values.get(ids)

    def snapshot(self) -> PrioritySnapshot:
        """The priorities of the table's steps."""
        return self._snapshot_of(self._ids, self._values, self._count)

    def complete_delta(self) -> Delta:
        """A copy of all priorities, with those of absent steps. The saver calls this, unlocked."""
        while True:
            values = self._values
            drop_count = values.drop_count
            current, ids, count, absent = self._values, self._ids, self._count, self._absent
            present = self._snapshot_of(ids, current, count)
            if current is values and values.drop_count == drop_count:
                return absent.under(present)

    def _snapshot_of(self, ids: IdMap, values: StepValues, count: int) -> PrioritySnapshot:
        first_ids, lengths = _ranges_below(ids, count)
        priorities = np.empty(count)
        for step_ids, block in _blocks_of(first_ids, lengths, priorities):
            block[:] = values.get(step_ids)
        store_id = self._table.store_reader.log.index.store_id
        return PrioritySnapshot(store_id, first_ids, lengths, priorities, self.highest)

    def load(self, saved: PrioritySnapshot) -> None:
        """Replace the priorities of the table's steps. Absent ones keep theirs if it has none."""
        self.checked_highest(np.array([saved.highest]), "Saved priorities")
        ids = IdMap()
        if len(saved.lengths):
            ids.add(saved.first_ids, saved.lengths, 0)
        values = StepValues(np.float64, np.nan)
        values.reserve(saved.first_ids, saved.lengths)
        for step_ids, block in _blocks_of(saved.first_ids, saved.lengths, saved.values):
            values.set(step_ids, block)
        journal, count = self.journal, len(saved.values)
        absent = self._as_absent(self._absent.runs.without(self._known_runs()))
        key, entry = journal.next_key(count, count), absent.under(saved)
        # Atomic (see _runtime/atomic.py): the priorities and the journal change together.
        (
            self._ids, self._values, self._count, self.highest, self.drawable, self._is_loaded,
            self._absent, journal.entries[key], journal.loaded,
        ) = ids, values, count, saved.highest, None, True, absent, entry, key  # fmt: skip

    def state(self, randomness: Randomness) -> Any:
        return base64.b64encode(b"".join(snapshot.encode(self.snapshot()))).decode()

    def restore(self, state: Any, randomness: Randomness) -> None:
        self.load(snapshot.decode(base64.b64decode(state)))

    def _masses(self, priorities: Array) -> Array:
        masses: Array = priorities + self._selector.eps
        masses **= self._selector.alpha
        return masses

    def _clear_tree_from(self, start: int) -> None:
        if not start:
            self._tree, self._is_drawable = SumTree(), np.zeros(0, bool)
            return
        positions = start + np.flatnonzero(self._is_drawable[start:])
        self._is_drawable[start:] = False
        self._tree.set(positions, np.zeros(len(positions)))

    def _renumber(self, steps: LiveSteps, start: int) -> None:
        """Go by the current positions, which are as before up to `start`."""
        if start and self._keeps_positions(steps, start):  # As after a commit of one stream.
            self._ids = steps.id_map
            return
        count = steps.position_count
        known, present = self._known_runs(), RangeMap.of(*steps.id_map.ranges[:2])
        self._values.reserve(present.starts, present.lengths)
        first_unknown = start if self._is_loaded else _first_position_outside(known, steps)
        self._fill(steps, start, first_unknown, self._ids)
        missing, added = known.without(present), present.without(known)
        dropped, absent = missing, self._absent
        # Only a new catalog, or steps that have left, can change what is absent.
        if self.journal.is_recording and (not start or len(missing.starts)):
            missing = missing.union(absent.runs.without(present))
            dropped = self._gone_for_good(missing, NO_RANGES if self._is_loaded else known, present)
            absent = self._as_absent(missing.without(dropped))
        entry = Delta(
            dropped, RangeMap.of(added.starts, added.lengths, self._first_priority(steps))
        )
        journal = self.journal
        key = journal.next_key(len(dropped.starts) + len(added.starts), count)
        # Atomic (see _runtime/atomic.py): the priorities and the journal change together.
        self._ids, self._count, self._absent, self._is_loaded, journal.entries[key] = (
            steps.id_map, count, absent, False, entry,
        )  # fmt: skip
        if len(missing.starts):
            self._values.keep_only(present.starts, present.lengths)

    def _known_runs(self) -> RangeMap:
        return RangeMap.of(*_ranges_below(self._ids, self._count))

    def _gone_for_good(self, missing: RangeMap, seen: RangeMap, present: RangeMap) -> RangeMap:
        """Those of the `missing` steps that neither a refresh nor a restore can bring back."""
        # Steps that this sampler has never seen may be in a writer's buffer, unless they are older.
        is_older = missing.stops <= (present.starts[0] if len(present.starts) else 0)
        unseen = RangeMap(*(column[~is_older] for column in missing)).without(seen)
        if len((gone := missing.without(unseen)).starts):
            # A tag can go, or be damaged, while it is read. Then all stay until the next time.
            with ignoring_os_errors():
                index = self._table.store_reader.log.index
                return gone.without(self._stored_ids.beyond(index, self._table.version))
        return NO_RANGES

    def _as_absent(self, runs: RangeMap) -> AbsentPriorities:
        """The priorities that these steps have now."""
        values = np.empty(int(runs.lengths.sum()))
        for ids, block in _blocks_of(runs.starts, runs.lengths, values):
            self._look_up(ids, self._ids, block)
        return AbsentPriorities(runs, values)

    def _keeps_positions(self, steps: LiveSteps, start: int) -> bool:
        if steps.position_count < self._count:
            return False
        positions = np.arange(start, self._count)
        ids = steps.step_ids(*steps.at_positions(positions))
        return np.array_equal(self._ids.find(ids), positions)

    def _first_priority(self, steps: LiveSteps) -> float:
        """What a new step gets, as the journal says it: NaN if the step has its own."""
        return self.highest if steps.schema.priorities is None else np.nan

    def _fill(self, steps: LiveSteps, start: int, first_unknown: int, known: IdMap) -> None:
        """Give the steps from position `start` on their known priorities, or their first ones."""
        for first in range(start, steps.position_count, _BLOCK):
            stop = min(first + _BLOCK, steps.position_count)
            if stop <= first_unknown:
                continue
            block = np.full(stop - first, self.highest)
            slice_rows, timesteps = steps.at_positions(np.arange(first, stop))
            ids = steps.step_ids(slice_rows, timesteps)
            is_known = self._look_up(ids, known, block)
            is_unread = np.isnan(block)  # Saved as the value in the step's own column.
            block[is_unread] = self.highest
            if (path := steps.schema.priorities) is not None:
                live_from = steps.bounds(steps.episodes_of(slice_rows))[0]
                new = (~is_known | is_unread) & (timesteps >= live_from)
                addresses = steps.addresses(slice_rows[new], timesteps[new])
                block[new] = steps.gather([path], addresses)[0].reshape(-1)
                given = self.checked_highest(block, "The 'priorities' column")
                self.highest = max(self.highest, given)
            self._values.set(ids, block)

    def _look_up(self, ids: Array, known: IdMap, found: Array) -> Array:
        """Put into `found` the priorities that these steps have had, and return which had one."""
        was_absent, positions = self._absent.look_up(ids, found), known.find(ids)
        is_known = (positions >= 0) & (positions < self._count)
        found[is_known] = self._values.get(ids[is_known])
        has_priority: Array = is_known | was_absent
        return has_priority

    def _are_live(self, steps: LiveSteps, ids: Array, positions: Array) -> Array:
        unknown = self._table.never_issued(
            ids, steps.id_map.id_limit, self._table.state.next_step_id
        )
        if len(unknown):
            raise UnknownError(
                f"No step of table {self._table.name!r} has id {listed(unknown.tolist(), 5)}. Pass "
                f"a batch's 'ids'. {_UNCHANGED}"
            )
        return steps.are_live(positions)

    def checked_highest(self, priorities: Array, label: str) -> float:
        """The highest of `priorities`. Raises unless the tree can hold them all."""
        highest = float(priorities[priorities.argmax()])
        if least(priorities) >= 0 and highest <= self._largest:
            return highest
        place = int(np.argmin((priorities >= 0) & (priorities <= self._largest)))
        bad = priorities[place]
        expected = f"at most {self._largest:.3g}" if 0 < bad < np.inf else "finite and 0 or more"
        raise UsageError(f"{label} must be {expected}, got {bad} at index {place}. {_UNCHANGED}")


def _ranges_below(id_map: IdMap, count: int) -> tuple[Array, Array]:
    """Return the ids at the positions below `count`, in that order, as first ids and lengths."""
    first_ids, lengths, first_positions = id_map.ranges
    order = np.flatnonzero(first_positions < count)
    order = order[first_positions[order].argsort()]
    return first_ids[order], np.minimum(lengths, count - first_positions)[order]


def _first_position_outside(known: RangeMap, steps: LiveSteps) -> int:
    """Return the lowest position of a step that `known` lacks, or else the number of positions."""
    if not len(known.starts):
        return 0
    first_ids, lengths, first_positions = steps.id_map.ranges
    rows = known.find(first_ids)
    known_lengths = np.where(rows >= 0, known.stops[rows] - first_ids, 0)
    positions = (first_positions + known_lengths)[known_lengths < lengths]
    return int(positions.min(initial=steps.position_count))


def _blocks_of(first_ids: Array, lengths: Array, values: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the ids of these ranges a block at a time, each with its part of `values` as a view."""
    done = 0
    for ids in spread_in_blocks(first_ids, lengths, 1, _BLOCK):
        yield ids, values[done : done + len(ids)]
        done += len(ids)
