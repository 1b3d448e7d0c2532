"""Holds one sampler's priorities, while steps come, go and change their positions.

- A step is *known* once it has a priority. The known steps are one range of positions, and their
  priorities lie in a `Ring`. When the ring is full, some evicted steps are *forgotten*.
- When a commit *renumbers* the positions from some point on, only those steps' priorities move.
- If the priorities are being saved, the journal records each change for the saver, and the
  priorities of steps that may come back are kept aside (`absent_steps.py`).

A new step gets its value in the `priorities` column if the table has one, and otherwise the highest
priority so far.
"""

import numpy as np

from diskreplay._util.arrays import Array, least
from diskreplay.errors import UsageError, ignoring_os_errors
from diskreplay.read.id_map import IdMap
from diskreplay.read.live_steps import LiveSteps
from diskreplay.read.table_reader import TableReader
from diskreplay.sampling.priorities.absent_steps import AbsentPriorities
from diskreplay.sampling.priorities.delta import Delta, ids_with_values
from diskreplay.sampling.priorities.journal import Journal, JournalEntry, added_steps
from diskreplay.sampling.priorities.range_map import NO_RANGES, RangeMap
from diskreplay.sampling.priorities.ring import Ring
from diskreplay.sampling.priorities.snapshot import PrioritySnapshot
from diskreplay.sampling.priorities.stored_ids import StoredIds
from diskreplay.sampling.selectors import Prioritized

UNCHANGED = "No priority was changed."
# Stands in for an entry while the journal is not recording, which saves building one.
UNRECORDED = Delta()
# Masses are limited so that no sum of them overflows.
_LARGEST_MASS = 1e280


class StepPriorities:
    """The priorities of one table's steps. `PrioritizedPicker` extends this, and draws by them.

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
        self._table = table
        self.highest = 1.0
        self.journal = Journal()
        # The known steps have the positions from `_ring.first` up to `_stop` in `_id_map`. That map
        # is the catalog's own, which keeps growing. `_priorities` goes by the ring's slots. A dead
        # step's priority may be NaN, which stands for its value in the `priorities` column.
        self._id_map = IdMap()
        self._ring = Ring(0, 0)
        self._stop = 0
        self._priorities: Array = np.zeros(0)
        # True from `load` until the next `_start_over`: `_id_map` then describes the loaded
        # snapshot, and any priority may be NaN.
        self._is_loaded = False
        self._absent = AbsentPriorities()
        self._stored_ids = StoredIds(table.store_reader.log.backend, table.name)
        with np.errstate(all="ignore"):
            largest = np.float64(_LARGEST_MASS) ** (1 / max(np.float64(selector.alpha), 1))
        self._largest_priority = float(largest) - selector.eps

    @property
    def count(self) -> int:
        """How many steps have a priority, not counting absent ones."""
        return self._stop - self._ring.first

    def start_journal(self) -> None:
        """Record all changes from now on."""
        self.journal = Journal(is_recording=True)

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
        raise UsageError(f"{label} must be {expected}, got {bad} at index {index}. {UNCHANGED}")

    def priorities_of(self, ids: Array) -> Array:
        """Return the priorities of these steps, with the highest for a step that has none."""
        priorities = np.full(len(ids), np.nan)
        self._look_up(ids, priorities)
        priorities[np.isnan(priorities)] = self.highest
        return priorities

    def snapshot(self) -> PrioritySnapshot:
        """Return a copy of the priorities of the known steps, in the order of their positions."""
        return self._copy()[0].without_nans()

    def complete_delta(self) -> Delta:
        """Return a copy of all priorities, with those of absent steps."""
        known, absent = self._copy()
        return absent.complete_delta_with(known)

    def load(self, saved: PrioritySnapshot) -> None:
        """Replace the known steps and their priorities by those of a snapshot.

        Absent steps keep their priorities, unless the snapshot has them too. The next `follow`
        matches the loaded steps with the table's.
        """
        self.checked_highest(np.array([saved.highest]), "Saved priorities")
        id_map = IdMap()
        if len(saved.lengths):
            id_map.add(saved.first_ids, saved.lengths, 0)
        journal, count = self.journal, len(saved.values)
        # A step that has come back may still be listed as absent, but is replaced as a known step.
        absent = self._absent.without(self._known_ids(self._ring.first, self._stop))
        key, entry = journal.next_key(count, count), absent.complete_delta_with(saved)
        # The journal can share this array, since `_start_over` replaces it before any change.
        ring, priorities = Ring(count, 0), np.require(saved.values, np.float64, ["C", "A", "W"])
        # Atomic (see _runtime/atomic.py): the priorities and the journal change together.
        (
            self._id_map, self._ring, self._stop, self._priorities, self.highest, self._absent,
            self._is_loaded, journal.entries[key], journal.loaded_key,
        ) = (
            id_map, ring, count, priorities, saved.highest, absent,
            True, entry, key,
        )  # fmt: skip

    # Following the catalog

    def _start_over(self, steps: LiveSteps, ring: Ring) -> None:
        """Move to a new ring, which begins at slot 0, and to positions that may all be new."""
        id_map, stop, priorities = steps.id_map, steps.position_count, np.zeros(ring.size)
        self._find_priorities(steps, ring.first, priorities[: stop - ring.first])
        absent, key, entry = self._account_for(steps, self._ring.first, ring.first)
        # Atomic (see _runtime/atomic.py): the known steps and the journal change together.
        (
            self._id_map, self._ring, self._stop, self._priorities, self._absent,
            self._is_loaded, self.journal.entries[key],
        ) = id_map, ring, stop, priorities, absent, False, entry  # fmt: skip

    def _renumber_from(self, steps: LiveSteps, start: int) -> None:
        """Adopt the catalog's positions from `start` on. The ring must have room for all."""
        id_map, stop, journal = steps.id_map, steps.position_count, self.journal
        slots, priorities = self._ring.slots(np.arange(start, stop)), np.empty(stop - start)
        self._find_priorities(steps, start, priorities)
        absent, key, entry = self._account_for(steps, start, start)
        # Atomic (see _runtime/atomic.py): the known steps and the journal change together.
        self._priorities[slots], self._id_map, self._stop, self._absent, journal.entries[key] = (
            priorities, id_map, stop, absent, entry,
        )  # fmt: skip

    def _add_new_steps(self, steps: LiveSteps) -> None:
        """Make the steps after the known ones known. The ring must have room for them."""
        start, stop, journal = self._stop, steps.position_count, self.journal
        before_wrap, after_wrap = self._ring.slices(start, stop)
        key, may_be_absent = 0, False
        entry: JournalEntry = UNRECORDED
        if journal.is_recording or self._absent.parts:
            first_ids, lengths = steps.id_ranges_from(start)
            may_be_absent = self._absent.may_overlap(first_ids)
        if steps.schema.priorities is not None or may_be_absent:
            priorities = np.empty(stop - start)
            self._find_priorities(steps, start, priorities)
            split = np.split(priorities, [before_wrap.stop - before_wrap.start])
            self._priorities[before_wrap], self._priorities[after_wrap] = split
        else:
            self._priorities[before_wrap] = self._priorities[after_wrap] = self.highest
        if journal.is_recording:
            entry = added_steps(first_ids, lengths, self._first_priority(steps))
            key = journal.next_key(len(lengths), stop - self._ring.first)
        # Atomic (see _runtime/atomic.py): the known steps and the journal change together.
        self._stop, journal.entries[key] = stop, entry

    def _forget_below(self, steps: LiveSteps, first: int) -> None:
        """Forget the known steps below this position, which are dead, to free their slots."""
        absent, entry, row_count = self._absent, UNRECORDED, 0
        if self.journal.is_recording:
            absent, dropped = self._set_aside(steps, self._known_ids(self._ring.first, first))
            entry, row_count = Delta(dropped), len(dropped.starts)
        ring, key = self._ring.advanced(first), self.journal.next_key(row_count, self.count)
        # Atomic (see _runtime/atomic.py): the known steps and the journal change together.
        self._ring, self._absent, self.journal.entries[key] = ring, absent, entry

    def _lower_positions(self, count: int, id_map: IdMap) -> None:
        """Follow a trim of `count` forgotten steps. `id_map` has the known steps' new positions."""
        ring = Ring(self._ring.size, self._ring.first - count, self._ring.first_slot)
        # Atomic (see _runtime/atomic.py), so that each step keeps its slot.
        self._id_map, self._ring, self._stop = id_map, ring, self._stop - count

    def _resize(self, size: int) -> None:
        """Move the priorities to a ring of this size."""
        ring, priorities = Ring(size, self._ring.first), np.zeros(size)
        self._ring.unroll(self._priorities, self._stop, priorities)
        # Atomic (see _runtime/atomic.py), so that the ring always describes the array.
        self._ring, self._priorities = ring, priorities

    # Steps that depart and arrive

    def _known_ids(self, start: int, stop: int) -> RangeMap:
        return RangeMap.of(*self._id_map.ranges_between(start, stop))

    def _account_for(
        self, steps: LiveSteps, old_start: int, start: int
    ) -> tuple[AbsentPriorities, int, Delta]:
        """Prepare to replace the known steps from `old_start` on by the catalog's from `start` on.

        Returns the absent steps after that, and the key and the entry for the journal.
        """
        if not self.journal.is_recording:
            return self._absent, 0, UNRECORDED
        known = self._known_ids(old_start, self._stop)
        present = RangeMap.of(*steps.id_map.ranges_between(start, steps.position_count))
        departed, arrived = known.without(present), present.without(known)
        absent, dropped = self._absent, NO_RANGES
        # Only a new catalog, or steps that have departed, can change which steps are absent.
        if len(departed.starts) or old_start == self._ring.first:
            absent, dropped = self._set_aside(steps, departed)
        added = RangeMap.of(arrived.starts, arrived.lengths, self._first_priority(steps))
        key = self.journal.next_key(len(dropped.starts) + len(added.starts), steps.position_count)
        return absent.without(arrived), key, Delta(dropped, added)

    def _set_aside(self, steps: LiveSteps, departed: RangeMap) -> tuple[AbsentPriorities, RangeMap]:
        """Decide on known steps that depart, and on those that are absent already.

        Returns the steps that a refresh, a restore or a crash may bring back, and those to drop for
        good.
        """
        # A step that this sampler has never seen may still be in some writer's memtable, unless it
        # is older than all steps in the catalog. Loaded steps need never have been seen.
        absent, lowest_id = self._absent.without(departed), steps.id_map.lowest_id
        gone = departed.below(lowest_id) if self._is_loaded else departed
        dropped = self._in_no_version(absent.ranges.below(lowest_id).union(gone))
        kept = departed.without(dropped)
        priorities = np.empty(kept.lengths.sum())
        for ids, out in ids_with_values(kept.starts, kept.lengths, priorities):
            self._look_up(ids, out)
        dropped = RangeMap.of(dropped.starts, dropped.lengths)
        return absent.without(dropped).with_steps(kept, priorities), dropped

    def _in_no_version(self, ids: RangeMap) -> RangeMap:
        """Return those of the steps that neither a tag nor the newest version has."""
        if len(ids.starts):
            # A tag can be removed or be damaged while it is read. Then we drop no step this time.
            with ignoring_os_errors():
                table, index = self._table, self._table.store_reader.log.index
                stored = self._stored_ids.in_versions(index, table.version, table.displaced_count)
                return ids.without(stored)
        return NO_RANGES

    # Reading priorities

    def _first_priority(self, steps: LiveSteps) -> float:
        """Return a new step's priority as the journal records it: NaN if a column holds it."""
        return self.highest if steps.schema.priorities is None else np.nan

    def _find_priorities(self, steps: LiveSteps, start: int, out: Array) -> None:
        """Write to `out` a priority for each of the catalog's steps from position `start` on.

        A step keeps its priority if it is known or absent. Any other step, and one that was saved
        as NaN, gets the priority of a new step.
        """
        if not len(out):
            return
        column, stop = steps.schema.priorities, start
        first_ids, lengths = map(np.asarray, steps.id_ranges_from(start))
        for ids, values in ids_with_values(first_ids, lengths, out):
            first, stop = stop, stop + len(ids)
            values[:] = np.nan
            self._look_up(ids, values)
            is_new = np.isnan(values)
            if column is None:
                values[is_new] = self.highest
            elif is_new.any():
                # Dead steps cannot be read. They stay NaN, in case a restore brings them back.
                slice_rows, timesteps = steps.at_positions(np.arange(first, stop))
                first_live, _ = steps.bounds(steps.episodes_of(slice_rows))
                must_read = is_new & (timesteps >= first_live)
                addresses = steps.addresses(slice_rows[must_read], timesteps[must_read])
                values[must_read] = steps.gather([column], addresses)[0].reshape(-1)
                of_live = np.where(is_new & ~must_read, 0, values)
                highest = self.checked_highest(of_live, "The 'priorities' column")
                self.highest = max(self.highest, highest)

    def _look_up(self, ids: Array, out: Array) -> None:
        """Write to `out` the priorities of the steps that are known or absent.

        For a step that is both, the known priority is the newer.
        """
        self._absent.look_up(ids, out)
        if self.count:
            positions = self._id_map.find(ids)
            is_known = (positions >= self._ring.first) & (positions < self._stop)
            out[is_known] = self._priorities.take(self._ring.slots(positions[is_known]))

    def _copy(self) -> tuple[PrioritySnapshot, AbsentPriorities]:
        """Return a copy of the known priorities, and the absent ones of the same moment.

        The saver calls this from its own thread, while the sampler goes on.
        """
        while True:
            # Atomic (see _runtime/atomic.py), so that these all belong to one moment.
            id_map, ring, stop, priorities, absent = (
                self._id_map, self._ring, self._stop, self._priorities, self._absent,
            )  # fmt: skip
            # Unlike NumPy, `join` keeps the GIL. So a sampler cannot keep overtaking a long copy.
            values = bytearray().join(
                priorities[part].data for part in ring.slices(ring.first, stop)
            )
            # A priority moves, or gives up its slot, only together with a new map or a new ring.
            if self._id_map is id_map and self._ring is ring:
                break
        first_ids, lengths = id_map.without_first(0).ranges_between(ring.first, stop)
        store_id = self._table.store_reader.log.index.store_id
        known = PrioritySnapshot(store_id, first_ids, lengths, np.frombuffer(values), self.highest)
        return known, absent
