"""Draws steps in proportion to their priorities.

A step's *mass* is `(priority + eps) ** alpha`, and its chance is its share of the total mass. The
sum tree has a leaf for each slot of the priorities' ring. A leaf holds its step's mass if the step
is drawable, and otherwise 0.

A read costs as much as has changed since the last. Only a catalog that is built again, as after a
restore, takes a pass over all steps; and so does a ring that must grow.
"""

import base64
from typing import Any

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array, least
from diskreplay._util.validation import listed
from diskreplay.errors import EmptyError, UnknownError
from diskreplay.read.drawable import DrawableSteps, IntervalChange
from diskreplay.read.live_steps import LiveSteps
from diskreplay.read.table_reader import TableReader
from diskreplay.sampling.picker import PickedSteps, Picker
from diskreplay.sampling.priorities import snapshot
from diskreplay.sampling.priorities.journal import JournalEntry, updated_steps
from diskreplay.sampling.priorities.ring import (
    Ring,
    evicted_kept_for,
    free_slots_for,
    ring_size_for,
)
from diskreplay.sampling.priorities.snapshot import PrioritySnapshot
from diskreplay.sampling.priorities.step_priorities import UNCHANGED, UNRECORDED, StepPriorities
from diskreplay.sampling.priorities.tree import SumTree
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.selectors import Prioritized


class PrioritizedPicker(StepPriorities, Picker):
    """The state of the `Prioritized` selector."""

    def __init__(self, selector: Prioritized, table: TableReader) -> None:
        super().__init__(selector, table)
        self._selector = selector
        # NumPy takes longer to convert a Python float than to add it to a batch.
        self._eps = np.asarray(selector.eps, np.float64)
        # The drawable steps that the tree describes, and their `updates` at that time. It is
        # None while the tree changes. If an interrupt leaves it so, a new tree is built.
        self._followed: tuple[DrawableSteps, int] | None = None
        self._clear_tree(0)

    def follow(self, drawable: DrawableSteps, change: IntervalChange) -> None:
        """Give new steps their first priorities, and update the tree to the drawable steps."""
        steps, old_ring = drawable.steps, self._ring
        followed, self._followed = self._followed, None
        if followed is not None and followed[0] is not drawable:
            older, updates = followed
            if older.updates == updates and (trim := drawable.change_since(older)):
                change = self._follow_trim(steps, *trim) or change
        renumbered_from, stop = change.renumbered_from, steps.position_count
        needs_rearranging = renumbered_from is not None or stop > self._ring.stop
        if needs_rearranging and not self._try_to_rearrange(steps, renumbered_from):
            self._build_again(steps)
            change = drawable.whole_change()
        if stop > self._stop:
            self._add_new_steps(steps)
        # Each of these steps has either become drawable, or stopped being so.
        for positions in drawable.changed_positions(change):
            slots = self._ring.slots(positions)
            if self._ring is not old_ring:  # Steps that were just forgotten have left the tree.
                slots = slots[slots >= 0]
            self._tree.toggle(self._is_drawable, slots, self._masses(self._priorities.take(slots)))
        self._followed = drawable, drawable.updates

    def draw(self, drawable: DrawableSteps, count: int, randomness: Randomness) -> PickedSteps:
        """Draw `count` steps with replacement, each in proportion to its mass."""
        if not self._tree.least:
            raise EmptyError(
                f"All {drawable.total:,} drawable steps have priority 0, so none can be drawn. "
                "Raise some priorities, or use an eps above 0."
            )
        # Counting from the oldest step makes a draw independent of where the ring wraps around.
        slots = self._tree.draw(randomness.generator.random(count), self._ring.first_slot)
        positions = self._ring.positions(slots)
        slice_rows, timesteps = drawable.steps.at_positions(positions)
        return slice_rows, timesteps, positions

    def weights(self, positions: Array, beta: float | None) -> Array:
        """Return these steps' importance weights: (the least mass above 0 / the mass) ** beta.

        A step without mass gets the weight 1. If `beta` is None, the selector's is used.
        """
        tree = self._tree
        weights = kernels.mass_ratios(tree.leaves, self._ring.slots(positions), tree.least)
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
        slots = self._ring.slots(positions)
        # A step with mass is drawable. Unlike `_is_drawable`, its leaf is still cached from a draw.
        all_have_mass = least(self._tree.leaves.take(slots)) > 0
        if not all_have_mass:
            is_live = self._are_live(steps, ids, positions)
            ids, slots, priorities = ids[is_live], slots[is_live], priorities[is_live]
            highest = float(priorities.max(initial=0))
        highest = max(self.highest, highest)
        journal, key = self.journal, 0
        entry: JournalEntry = UNRECORDED
        if journal.is_recording:
            key = journal.next_key(len(ids), self.count)
            entry = updated_steps(ids, priorities)
        # Both are None while the tree is out of date. If an interrupt leaves them so, the next read
        # builds a new tree.
        drawable, followed, self.drawable, self._followed = (
            self.drawable,
            self._followed,
            None,
            None,
        )
        # Atomic (see _runtime/atomic.py): the priorities and the journal change together.
        self._priorities[slots], self.highest, journal.entries[key], journal.due_key = (
            priorities, highest, entry, key,
        )  # fmt: skip
        if not all_have_mass:
            is_drawable = self._is_drawable[slots]
            slots, priorities = slots[is_drawable], priorities[is_drawable]
        self._tree.set(slots, self._masses(priorities))
        self.drawable, self._followed = drawable, followed
        return id_count - len(ids)

    def check(self, steps: LiveSteps, ids: Array, priorities: Array) -> None:
        """Raise the error that `update` would raise, if any, and change nothing."""
        if len(ids):
            self.checked_highest(priorities, "priorities")
            self._are_live(steps, ids, steps.id_map.find(ids))

    def masses_at(self, positions: Array) -> Array:
        """Return the masses at these live positions, with 0 for a step that is not drawable."""
        return self._tree.leaves.take(self._ring.slots(positions))

    def load(self, saved: PrioritySnapshot) -> None:
        """Replace the priorities by those of a snapshot. The next read builds a new tree."""
        self.drawable = self._followed = None
        super().load(saved)

    def state(self, randomness: Randomness) -> Any:
        """Return the encoded snapshot as base64 text."""
        return base64.b64encode(b"".join(snapshot.encode(self.snapshot()))).decode()

    def restore(self, state: Any, randomness: Randomness) -> None:
        """Load the priorities from what `state` returned."""
        self.load(snapshot.decode(base64.b64decode(state)))

    def _masses(self, priorities: Array) -> Array:
        masses: Array = priorities + self._eps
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
                f"a batch's 'ids'. {UNCHANGED}"
            )
        return steps.are_live(positions)

    def _build_again(self, steps: LiveSteps) -> None:
        """Give the priorities a new ring, and leave the tree empty."""
        evicted_count = steps.evicted_count()
        span = steps.position_count - evicted_count
        self._clear_tree(0)  # First, so that two large trees are never in memory together.
        first = max(evicted_count - evicted_kept_for(span), 0)
        self._start_over(steps, Ring(ring_size_for(span, self._table.state), first))
        self._clear_tree(self._ring.size)

    def _follow_trim(
        self, steps: LiveSteps, count: int, change: IntervalChange
    ) -> IntervalChange | None:
        """Let go of the first `count` positions. Returns `change`, or None if none would stay."""
        if count >= self._stop:
            return None
        if count:
            self._forget(steps, count)
            is_renumbered = change.renumbered_from is not None
            id_map = self._id_map.without_first(count) if is_renumbered else steps.id_map
            self._lower_positions(count, id_map)
            span = max(steps.position_count, self._stop)
            if (size := ring_size_for(span, self._table.state)) < self._ring.size // 4:
                self._resize_with_tree(size)
        return change

    def _try_to_rearrange(self, steps: LiveSteps, renumbered_from: int | None) -> bool:
        """Make room for all steps, and move those that are renumbered, with no mass in the tree.

        Returns False, and changes nothing, if no known step would keep its position.
        """
        ring, stop = self._ring, steps.position_count
        kept_stop = self._stop if renumbered_from is None else min(renumbered_from, self._stop)
        first, size = ring.first, ring.size
        if stop > ring.stop:
            evicted_count = steps.evicted_count()
            first = stop + free_slots_for(stop - evicted_count) - size
            if first > evicted_count:  # Forgetting cannot make enough room.
                first = max(evicted_count - evicted_kept_for(stop - evicted_count), ring.first)
                size = ring_size_for(stop - evicted_count, self._table.state, outgrown=size)
        if first >= kept_stop:
            return False
        self._forget(steps, first)
        if size != ring.size:
            self._resize_with_tree(size)
        if renumbered_from is not None:
            self._take_out_of_tree(kept_stop, self._stop)
            self._renumber_from(steps, kept_stop)
        return True

    def _forget(self, steps: LiveSteps, first: int) -> None:
        """Free the slots of all positions below `first`, whose steps are dead."""
        if first > self._ring.first:
            self._take_out_of_tree(self._ring.first, first)
            self._forget_below(steps, first)

    def _take_out_of_tree(self, start: int, stop: int) -> None:
        """Make the steps at these positions undrawable."""
        for part in self._ring.slices(start, stop):
            slots = part.start + np.flatnonzero(self._is_drawable[part])
            self._tree.toggle(self._is_drawable, slots, np.zeros(len(slots)))

    def _clear_tree(self, size: int) -> None:
        # The spare last leaf stays 0, so that the slot -1 of an unknown id has no mass.
        self._tree, self._is_drawable = SumTree(size + 1), np.zeros(size, bool)

    def _resize_with_tree(self, size: int) -> None:
        """Move the priorities and the tree to a ring of this size."""
        old_tree, was_drawable = self._tree, self._is_drawable
        self._clear_tree(size)
        self._ring.unroll(was_drawable, self._stop, self._is_drawable)
        self._ring.unroll(old_tree.leaves, self._stop, self._tree.leaves)
        del old_tree  # Its memory is needed for the priorities' copy.
        self._tree.sum_up(self.count)
        self._resize(size)
