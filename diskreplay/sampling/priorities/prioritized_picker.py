"""Holds one sampler's priorities, and draws steps in proportion to them.

A step's *mass* is `(priority + eps) ** alpha`, and its chance is its share of the total mass.

- The priorities are kept by step id, so they stay in place when the table changes.
- The sum tree has a leaf for each position of the catalog. A leaf holds its step's mass if the step
  is drawable, and otherwise 0. When a commit or an eviction *renumbers* the positions from some
  point on, the leaves from there on are cleared and set again.
- If the priorities are being saved, the journal records each change for the saver, and the
  priorities of steps that may come back are kept aside (`absent_steps.py`).

A new step gets its value in the `priorities` column if the table has one, and otherwise the highest
priority so far.
"""

import base64
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from diskreplay import kernels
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
from diskreplay.sampling.priorities.journal import AddedSteps, Journal, JournalEntry, UpdatedSteps
from diskreplay.sampling.priorities.range_map import NO_RANGES, RangeMap
from diskreplay.sampling.priorities.snapshot import PrioritySnapshot
from diskreplay.sampling.priorities.stored_ids import StoredIds
from diskreplay.sampling.priorities.tree import SumTree
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.selectors import Prioritized
from diskreplay.sampling.step_values import StepValues

# Work on all steps is done this many at a time, to bound the memory of temporary arrays.
_STEPS_AT_ONCE = 1 << 17
_UNCHANGED = "No priority was changed."
# Masses are limited so that no sum of them overflows.
_LARGEST_MASS = 1e280
# Stands in for an entry while the journal is not recording, which saves building one.
_UNRECORDED = Delta()


class _NewestSteps(NamedTuple):
    """The steps from `first_position` on all got one priority, and keep it until they are drawable.

    Most steps become drawable just after they are added. This saves looking up their priorities.
    """

    first_position: int
    priority: float
    mass: float


class PrioritizedPicker(Picker):
    """The state of the `Prioritized` selector.

    The saver reads this object from another thread, without a lock. So each change of priorities
    and its journal entry are assigned in one atomic statement, with the entry last. No interrupt
    separates the two, and the saver never sees an entry that has not been applied. The entry's key
    comes from `Journal.next_key`, which takes the entry's size and the number of steps so that it
    can bound the journal's memory.

    Attributes:
        highest: The highest priority so far.
        journal: The changes that are not saved yet.
    """

    def __init__(self, selector: Prioritized, table: TableReader) -> None:
        self._selector = selector
        self._table = table
        self.highest = 1.0
        self.journal = Journal()
        # The *known* steps are those whose position in `_id_map` is below `_count`. Only their
        # entries in `_priorities` are valid. The map is the catalog's own, which keeps growing.
        self._id_map = IdMap()
        self._count = 0
        self._priorities = StepValues(np.float64, np.nan)
        # True from `load` until the next `follow`: `_id_map` then describes the loaded snapshot,
        # and a priority may still be NaN, which stands for the value in the `priorities` column.
        self._is_loaded = False
        self._absent = AbsentPriorities()
        self._stored_ids = StoredIds(table.store_reader.log.backend, table.name)
        # These two go by position. `_is_drawable` has a spare last entry that stays False, so that
        # the position -1 of an unknown id reads as not drawable.
        self._is_drawable: Array = np.zeros(1, bool)
        self._tree = SumTree()
        self._newest: _NewestSteps | None = None
        with np.errstate(all="ignore"):
            largest = np.float64(_LARGEST_MASS) ** (1 / max(np.float64(selector.alpha), 1))
        self._largest_priority = float(largest) - selector.eps

    @property
    def count(self) -> int:
        """How many steps have a priority, not counting absent ones."""
        return self._count

    def start_journal(self) -> None:
        """Record all changes from now on."""
        self.journal = Journal(is_recording=True)

    def follow(self, drawable: DrawableSteps, change: IntervalChange) -> None:
        """Give new steps their first priorities, and update the tree to the drawable steps."""
        steps = drawable.steps
        if change.renumbered_from is not None:
            start = min(change.renumbered_from, self._count)
            self._newest = None
            self._clear_tree_from(start)
            self._renumber(steps, start)
        if steps.position_count > self._count:
            self._add_new_steps(steps)
        if self._count >= len(self._is_drawable):
            self._is_drawable = grown(self._is_drawable, self._count + 1)
        self._tree.make_room(self._count)
        # For a whole new tree, a table is quicker than asking the catalog for every step's id.
        id_table = _ids_by_position(steps.id_map) if change.renumbered_from == 0 else None
        # Each of these steps has either become drawable, or stopped being so.
        for positions in drawable.changed_positions(change):
            is_drawable = ~self._is_drawable.take(positions)
            self._is_drawable[positions] = is_drawable
            newest = self._newest
            # Are all steps that became drawable among the newest? On booleans, `least` is a fast
            # `all`, and `a <= b` says that a implies b.
            if newest is not None and least(is_drawable <= (positions >= newest.first_position)):
                masses = np.where(is_drawable, newest.mass, 0.0)
            else:
                if id_table is None:
                    ids = steps.step_ids(*steps.at_positions(positions))
                else:
                    ids = kernels.map_runs(id_table, positions)
                masses = self._masses(self._priorities.get(ids)) * is_drawable
            self._tree.set(positions, masses)

    def draw(self, drawable: DrawableSteps, count: int, randomness: Randomness) -> PickedSteps:
        """Draw `count` steps with replacement, each in proportion to its mass."""
        if not self._tree.total:
            raise EmptyError(
                f"All {drawable.total:,} drawable steps have priority 0, so none can be drawn. "
                "Raise some priorities, or use an eps above 0."
            )
        positions = self._tree.draw(count, randomness.generator)
        return *drawable.steps.at_positions(positions), positions

    def weights(self, positions: Array, beta: float | None) -> Array:
        """Return these steps' importance weights: (the least mass above 0 / the mass) ** beta.

        A step without mass gets the weight 1. If `beta` is None, the selector's is used.
        """
        least_mass = min(self._tree.least, _LARGEST_MASS)
        weights: Array = least_mass / np.maximum(self._tree.masses(positions), least_mass)
        weights **= self._selector.beta if beta is None else beta
        return weights

    def update(self, steps: LiveSteps, ids: Array, priorities: Array) -> int:
        """Set the float64 priorities of these steps, or raise and set none.

        Steps that are no longer live are skipped. Returns how many ids were skipped.
        """
        id_count = len(ids)
        if not id_count:
            return 0
        highest = self.checked_highest(priorities, "priorities")
        positions = steps.id_map.find(ids)
        are_all_drawable = least(self._is_drawable.take(positions))
        if not are_all_drawable:
            self._newest = None
            is_live = self._are_live(steps, ids, positions)
            ids, positions, priorities = ids[is_live], positions[is_live], priorities[is_live]
            highest = float(priorities.max(initial=0))
        highest = max(self.highest, highest)
        journal = self.journal
        key = journal.next_key(len(ids), self._count)
        entry = UpdatedSteps(ids.copy(), priorities.copy()) if journal.is_recording else _UNRECORDED
        slots = self._priorities.slots(ids)
        # `Picker.drawable` is None while the tree is out of date. If an interrupt leaves it so, the
        # next read rebuilds the tree.
        drawable, self.drawable = self.drawable, None
        # Atomic (see _runtime/atomic.py): the priorities and the journal change together.
        self._priorities.array[slots], self.highest, journal.entries[key], journal.due_key = (
            priorities, highest, entry, key,
        )  # fmt: skip
        if not are_all_drawable:
            is_drawable = self._is_drawable[positions]
            positions, priorities = positions[is_drawable], priorities[is_drawable]
        self._tree.set(positions, self._masses(priorities))
        self.drawable = drawable
        return id_count - len(ids)

    def check(self, steps: LiveSteps, ids: Array, priorities: Array) -> None:
        """Raise the error that `update` would raise, if any, and change nothing."""
        if len(ids):
            self.checked_highest(priorities, "priorities")
            self._are_live(steps, ids, steps.id_map.find(ids))

    def checked_highest(self, priorities: Array, label: str) -> float:
        """Return the highest of `priorities`. Raises if any is negative, NaN or too large.

        `label` names the priorities in the error.
        """
        highest = priorities.item(priorities.argmax())
        if least(priorities) >= 0 and highest <= self._largest_priority:
            return float(highest)
        is_valid = (priorities >= 0) & (priorities <= self._largest_priority)
        index = int(np.argmin(is_valid))
        bad = priorities[index]
        is_too_large = 0 < bad < np.inf
        expected = (
            f"at most {self._largest_priority:.3g}" if is_too_large else "finite and 0 or more"
        )
        raise UsageError(f"{label} must be {expected}, got {bad} at index {index}. {_UNCHANGED}")

    def masses_at(self, positions: Array) -> Array:
        """Return the masses at these positions, with 0 for a step that is not drawable."""
        return self._tree.masses(positions)

    def priorities_of(self, ids: Array) -> Array:
        """Return the priorities of these steps, which must all be in the catalog."""
        return self._priorities.get(ids)

    def snapshot(self) -> PrioritySnapshot:
        """Return a copy of the priorities of the known steps, in the order of their positions."""
        return self._snapshot_of(self._id_map, self._count, self._priorities)

    def complete_delta(self) -> Delta:
        """Return a copy of all priorities, with those of absent steps.

        The saver calls this from its own thread, while the sampler goes on.
        """
        while True:
            # Atomic (see _runtime/atomic.py), so that these all belong to one moment.
            id_map, count, priorities, drop_count, absent = (
                self._id_map, self._count, self._priorities, self._priorities.drop_count,
                self._absent,
            )  # fmt: skip
            present = self._snapshot_of(id_map, count, priorities)
            # If blocks were dropped during the copy, it may have read other steps' priorities.
            if priorities.drop_count == drop_count:
                return absent.complete_delta_with(present)

    def load(self, saved: PrioritySnapshot) -> None:
        """Replace the known steps and their priorities by those of a snapshot.

        Absent steps keep their priorities, unless the snapshot has them too. The next `follow`
        matches the loaded steps with the table's.
        """
        self.checked_highest(np.array([saved.highest]), "Saved priorities")
        id_map = IdMap()
        if len(saved.lengths):
            id_map.add(saved.first_ids, saved.lengths, 0)
        priorities = StepValues(np.float64, np.nan)
        priorities.reserve(saved.first_ids, saved.lengths)
        for ids, values in _ids_with_values(saved.first_ids, saved.lengths, saved.values):
            priorities.set(ids, values)
        journal, count = self.journal, len(saved.values)
        # A step that has come back may still be listed as absent, but is replaced as a known step.
        absent = self._as_absent(self._absent.ranges.without(self._known_ids()))
        key, entry = journal.next_key(count, count), absent.complete_delta_with(saved)
        # Atomic (see _runtime/atomic.py): the priorities and the journal change together.
        (
            self._id_map, self._count, self._priorities, self.highest, self._absent,
            self.drawable, self._is_loaded, journal.entries[key], journal.loaded_key,
        ) = (
            id_map, count, priorities, saved.highest, absent,
            None, True, entry, key,
        )  # fmt: skip

    def state(self, randomness: Randomness) -> Any:
        """Return the encoded snapshot as base64 text."""
        return base64.b64encode(b"".join(snapshot.encode(self.snapshot()))).decode()

    def restore(self, state: Any, randomness: Randomness) -> None:
        """Load the priorities from what `state` returned."""
        self.load(snapshot.decode(base64.b64decode(state)))

    def _masses(self, priorities: Array) -> Array:
        masses: Array = priorities + self._selector.eps
        masses **= self._selector.alpha
        return masses

    def _are_live(self, steps: LiveSteps, ids: Array, positions: Array) -> Array:
        """Return whether each step is live. Raises if an id never belonged to any step."""
        unknown = self._table.never_issued(
            ids, steps.id_map.id_limit, self._table.state.next_step_id
        )
        if len(unknown):
            raise UnknownError(
                f"No step of table {self._table.name!r} has id {listed(unknown.tolist(), 5)}. Pass "
                f"a batch's 'ids'. {_UNCHANGED}"
            )
        return steps.are_live(positions)

    def _snapshot_of(self, id_map: IdMap, count: int, priorities: StepValues) -> PrioritySnapshot:
        first_ids, lengths = _ranges_below(id_map, count)
        values = np.empty(count)
        for ids, out in _ids_with_values(first_ids, lengths, values):
            out[:] = priorities.get(ids)
        store_id = self._table.store_reader.log.index.store_id
        return PrioritySnapshot(store_id, first_ids, lengths, values, self.highest)

    def _add_new_steps(self, steps: LiveSteps) -> None:
        """Give the steps after the known ones their first priorities, and make them known."""
        start, count = self._count, steps.position_count
        first_ids, lengths = steps.id_ranges_from(start)
        if steps.schema.priorities is not None or self._absent.may_overlap(first_ids):
            self._newest = None
            self._assign_priorities(steps, start, IdMap())
        else:
            if 1 < len(lengths) == count - start:
                # Each range is a single id, as after a step of a vector environment.
                self._priorities.set(np.asarray(first_ids), self.highest)
            else:
                self._priorities.fill(first_ids, lengths, self.highest)
            if self._newest is None or self._newest.priority != self.highest:
                mass = self._masses(np.array([self.highest])).item()
                self._newest = _NewestSteps(start, self.highest, mass)
        entry: JournalEntry = _UNRECORDED
        if self.journal.is_recording:
            entry = AddedSteps(first_ids, lengths, self._first_priority(steps))
        key = self.journal.next_key(len(lengths), count)
        # Atomic (see _runtime/atomic.py): the known steps and the journal change together.
        self._count, self.journal.entries[key] = count, entry

    def _clear_tree_from(self, start: int) -> None:
        """Make all positions from `start` on undrawable, and take their mass out of the tree."""
        if not start:
            self._tree, self._is_drawable = SumTree(), np.zeros(1, bool)
            return
        positions = start + np.flatnonzero(self._is_drawable[start:])
        self._is_drawable[start:] = False
        self._tree.set(positions, np.zeros(len(positions)))

    def _renumber(self, steps: LiveSteps, start: int) -> None:
        """Adopt the catalog's new positions, which may differ from position `start` on.

        New steps get their first priorities. Steps that have left the catalog lose theirs, unless
        they may come back. The tree is left to the caller.
        """
        if start and self._keeps_positions(steps, start):  # As after a commit of one stream.
            self._id_map = steps.id_map
            return
        known = self._known_ids()
        present = RangeMap.of(*steps.id_map.ranges[:2])
        self._priorities.reserve(present.starts, present.lengths)
        # Any loaded priority may be NaN. Otherwise only steps that were not known need a priority.
        first_unset = start if self._is_loaded else _first_position_outside(known, steps)
        self._assign_priorities(steps, max(start, first_unset), self._id_map)

        # The steps that have departed, and those that were absent and still are, are *missing*.
        # Each is either dropped for good or kept as absent. Without a saver, all are dropped.
        departed, arrived = known.without(present), present.without(known)
        dropped, absent = departed, self._absent
        # Only a new catalog, or steps that have departed, can change which steps are absent.
        if self.journal.is_recording and (not start or len(departed.starts)):
            missing = departed.union(absent.ranges.without(present))
            # Loaded steps are known, but need never have been in this sampler's catalog.
            seen = NO_RANGES if self._is_loaded else known
            dropped = self._gone_for_good(missing, seen, present)
            absent = self._as_absent(missing.without(dropped))
        added = RangeMap.of(arrived.starts, arrived.lengths, self._first_priority(steps))
        journal, id_map, count = self.journal, steps.id_map, steps.position_count
        key = journal.next_key(len(dropped.starts) + len(arrived.starts), count)
        entry = Delta(dropped, added)
        # Atomic (see _runtime/atomic.py): the known steps and the journal change together.
        self._id_map, self._count, self._absent, self._is_loaded, journal.entries[key] = (
            id_map, count, absent, False, entry,
        )  # fmt: skip
        if len(departed.starts):
            self._priorities.keep_only(present.starts, present.lengths)

    def _keeps_positions(self, steps: LiveSteps, start: int) -> bool:
        """Return whether every known step from position `start` on is where it was before."""
        if steps.position_count < self._count:
            return False
        positions = np.arange(start, self._count)
        ids = steps.step_ids(*steps.at_positions(positions))
        return np.array_equal(self._id_map.find(ids), positions)

    def _known_ids(self) -> RangeMap:
        return RangeMap.of(*_ranges_below(self._id_map, self._count))

    def _gone_for_good(self, missing: RangeMap, seen: RangeMap, present: RangeMap) -> RangeMap:
        """Return those of the `missing` steps that neither a refresh nor a restore can bring back.

        `present` has the steps in the catalog, and `seen` those that were in it until now.
        """
        # A step that this sampler has never seen may still be in some writer's memtable, unless
        # it is older than all present steps.
        is_older = missing.stops <= (present.starts[0] if len(present.starts) else 0)
        not_older = RangeMap(*(array[~is_older] for array in missing))
        maybe_unflushed = not_older.without(seen)
        candidates = missing.without(maybe_unflushed)
        if len(candidates.starts):
            # A tag can be removed or be damaged while it is read. Then we drop no step this time.
            with ignoring_os_errors():
                index = self._table.store_reader.log.index
                stored = self._stored_ids.in_other_versions(index, self._table.version)
                return candidates.without(stored)
        return NO_RANGES

    def _as_absent(self, ranges: RangeMap) -> AbsentPriorities:
        """Return a copy of the priorities of these steps, each of which is known or absent."""
        values = np.empty(int(ranges.lengths.sum()))
        for ids, out in _ids_with_values(ranges.starts, ranges.lengths, values):
            self._look_up(ids, self._id_map, out)
        return AbsentPriorities(ranges, values)

    def _first_priority(self, steps: LiveSteps) -> float:
        """Return a new step's priority as the journal records it: NaN if a column holds it."""
        return self.highest if steps.schema.priorities is None else np.nan

    def _assign_priorities(self, steps: LiveSteps, first_unset: int, known: IdMap) -> None:
        """Make sure that each step from position `first_unset` on has a priority.

        A step keeps its priority if it is absent, or known by the map `known`. Any other step, and
        one that was saved as NaN, gets the priority of a new step.
        """
        column, stop = steps.schema.priorities, first_unset
        if first_unset >= steps.position_count:
            return
        first_ids, lengths = map(np.asarray, steps.id_ranges_from(first_unset))
        for ids in spread_in_blocks(first_ids, lengths, 1, _STEPS_AT_ONCE):
            first, stop = stop, stop + len(ids)
            values = np.full(len(ids), self.highest)
            has_priority = self._look_up(ids, known, values)
            is_in_column = np.isnan(values)
            values[is_in_column] = self.highest
            if column is not None:
                # Dead steps are never drawn, so they keep `highest` and are not read.
                slice_rows, timesteps = steps.at_positions(np.arange(first, stop))
                first_live, _ = steps.bounds(steps.episodes_of(slice_rows))
                must_read = (~has_priority | is_in_column) & (timesteps >= first_live)
                addresses = steps.addresses(slice_rows[must_read], timesteps[must_read])
                values[must_read] = steps.gather([column], addresses)[0].reshape(-1)
                highest = self.checked_highest(values, "The 'priorities' column")
                self.highest = max(self.highest, highest)
            self._priorities.set(ids, values)

    def _look_up(self, ids: Array, known: IdMap, out: Array) -> Array:
        """Write to `out` the priorities of the steps that are absent, or known by the map `known`.

        Returns the mask of those steps. For a step that is both, the known priority is the newer.
        """
        is_absent = self._absent.look_up(ids, out)
        positions = known.find(ids)
        is_known = (positions >= 0) & (positions < self._count)
        out[is_known] = self._priorities.get(ids[is_known])
        has_priority: Array = is_known | is_absent
        return has_priority


def _ranges_below(id_map: IdMap, count: int) -> tuple[Array, Array]:
    """Return the ids at the positions below `count`, in that order, as first ids and lengths."""
    first_ids, lengths, first_positions = id_map.ranges
    order = np.flatnonzero(first_positions < count)
    order = order[first_positions[order].argsort()]
    return first_ids[order], np.minimum(lengths, count - first_positions)[order]


def _ids_by_position(id_map: IdMap) -> Array:
    """Return the inverse of `id_map`, as a table for `kernels.map_runs`."""
    first_ids, lengths, first_positions = id_map.ranges
    rows = np.stack([first_positions, first_positions + lengths, first_ids - first_positions], 1)
    return np.concatenate([[[-1, -1, 0]], rows[first_positions.argsort()]])


def _first_position_outside(known: RangeMap, steps: LiveSteps) -> int:
    """Return the lowest position of a step that `known` lacks, or else the number of positions."""
    if not len(known.starts):
        return 0
    first_ids, lengths, first_positions = steps.id_map.ranges
    rows = known.find(first_ids)
    # How many ids in a row are known, from the start of each of the catalog's ranges.
    known_lengths = np.where(rows >= 0, known.stops[rows] - first_ids, 0)
    positions = (first_positions + known_lengths)[known_lengths < lengths]
    return int(positions.min(initial=steps.position_count))


def _ids_with_values(
    first_ids: Array, lengths: Array, values: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield the ids of these ranges, some at a time, each time with a view of their `values`."""
    done = 0
    for ids in spread_in_blocks(first_ids, lengths, 1, _STEPS_AT_ONCE):
        yield ids, values[done : done + len(ids)]
        done += len(ids)
