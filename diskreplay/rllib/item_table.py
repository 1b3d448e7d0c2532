"""Adds, draws and counts the items of one policy, and keeps their priorities.

An item is a batch that is added, drawn and evicted whole, and its *cost* is the number of steps
that it counts against the capacity. It is stored in *parts*, under one episode id: one in the *main
table*, and any others, such as RNN states, in *side tables*. `packing.py` has the layout.

Users know an item by its *index*, which they get as `batch_indexes`. It is a serial number, so
unlike a slot of RLlib's ring it is not used again for a later item. An item's priority is that of
its first step.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay._util.validation import listed
from diskreplay.errors import EmptyError, UnknownError, UsageError
from diskreplay.read.drawable import DrawableSteps
from diskreplay.rllib import packing
from diskreplay.rllib.draw_counts import DrawCounts
from diskreplay.rllib.item_reader import ItemReader, find_items, item_ids_at
from diskreplay.rllib.recent_stats import RecentValues
from diskreplay.rllib.rllib_store import RllibStore
from diskreplay.rllib.sample_batch import Batch, SampleBatch
from diskreplay.sampling.batch_limits import refuse_large_batch
from diskreplay.sampling.selector_state import SelectorState
from diskreplay.sampling.selectors import Prioritized, Uniform
from diskreplay.write import items as item_writing
from diskreplay.write.items import Items

# A table's counters, which the index holds as "<table>/<counter>".
ADDED_STEPS = "added"
ADDED_ITEMS = "items"
SAMPLED_STEPS = "sampled"
# RLlib's buffer is a ring, whose write cursor wraps to 0 once `capacity` steps have been added.
# These two count what came since the last wrap, so that stats and states can show RLlib's values.
STEPS_SINCE_WRAP = "wrapped"
ITEMS_SINCE_WRAP = "wrapped_items"
# An item's episode id minus its index. Only `set_state` changes this offset.
ID_OFFSET = "base"

# The lowest `priority ** alpha` that is accepted, which is safely above an underflow to 0.
_LEAST_MASS = 1e-300


class ItemTable:
    """The items whose main table is `name`. The caller of every method holds the read lock.

    Attributes:
        alpha: The exponent of the priorities, or None if items are drawn uniformly.
        selector_state: Draws the items, and has their priorities.
        draw_counts: How often each item was drawn. This and the next two are for debug stats, and
            cover only this handle.
        mass_changes: By how much recent updates changed `priority ** alpha`.
        stale_updates: How many priority updates were skipped because their item was evicted.
    """

    def __init__(self, rllib_store: RllibStore, name: str, alpha: float | None) -> None:
        self.rllib_store = rllib_store
        self.name = name
        self.capacity: int = rllib_store.arguments["capacity"]
        self.alpha = alpha
        self.handle = rllib_store.handle.other(name)
        self.item_reader = ItemReader(self.handle)
        self.draw_counts = DrawCounts()
        self.mass_changes = RecentValues("reprio")
        self.stale_updates = 0
        self._last_id_offset = self.counter(ID_OFFSET)
        # Only named priorities are saved, and saving is of no use in a temporary store.
        is_temporary = rllib_store.folder is not None
        saved_as = None if is_temporary else "rllib"
        selector = Uniform() if alpha is None else Prioritized(alpha=alpha, eps=0, name=saved_as)
        self.selector_state = SelectorState(self.handle, selector, rllib_store.randomness)
        self.selector_state.start_saving(shared=True)
        self.live_items()

    def counter(self, name: str) -> int:
        """Return one of this table's counters, over all handles and runs."""
        return self.handle.counter(f"{self.name}/{name}")

    def live_items(self) -> DrawableSteps:
        """Update the main and side tables to one version; return the live items' first steps."""
        self.handle.require_open()
        while True:  # Repeats if a commit comes between updating the main table and the others.
            # `item_reader` takes the place of a view: it lets only an item's first step be drawn.
            drawable = self.handle.retry_if_collected(
                self.selector_state.current, lambda _: self.item_reader
            )
            if self.item_reader.update_side_tables():
                total_evicted = self.counter(ADDED_ITEMS) - drawable.total
                self.draw_counts.update(drawable.steps, total_evicted)
                return drawable

    def prepare_to_add(self, items: Items, priorities: Array | None) -> Items:
        """Check new items, and return them with their parts keyed by table name, not by suffix.

        In a prioritized table they get `priorities`, or else the highest priority so far.
        """
        self.item_reader.refuse_other_layout(items)
        id_offset = self.counter(ID_OFFSET)
        writer = self.handle.require_writer()
        if id_offset != self._last_id_offset:
            # A state was loaded. Ids reserved before that would give indexes below the state's.
            writer.give_back_episode_ids(self.name)
        self._last_id_offset = id_offset
        picker = self.selector_state.priorities
        if picker is not None:
            if priorities is None:
                priorities = np.full(len(items.costs), picker.highest)
            self.check_priorities(priorities)
            items = packing.with_priorities(items, priorities)
        parts = {self.name + suffix: part for suffix, part in items.parts.items()}
        return Items(items.costs, parts)

    def check_priorities(self, priorities: Array) -> None:
        """Raise unless all priorities are finite and above 0. A uniform table accepts any."""
        picker = self.selector_state.priorities
        if len(priorities) and picker is not None:
            least = _LEAST_MASS ** (1 / max(self.alpha or 0, 1))
            if not priorities.min() >= least:  # Written so that NaN fails too.
                bad = priorities[~(priorities >= least)][0]
                raise UsageError(f"Priorities must be finite and above 0 ({least:.0e}), got {bad}.")
            picker.checked_highest(priorities, "Priorities")  # Raises if one is too large.

    def counter_increments(self, costs: Array) -> dict[str, int]:
        """Return by how much each counter changes when items of these costs are added.

        A wrap resets the steps to 0, and drops the excess. With a capacity of 5, items of cost 3
        take `STEPS_SINCE_WRAP` through 3, 0, 3, 0.
        """
        old_steps, old_items = self.counter(STEPS_SINCE_WRAP), self.counter(ITEMS_SINCE_WRAP)
        # What the steps would be after each new item, without any further wrap.
        totals = old_steps % self.capacity + costs.cumsum()
        # The latest wrap: the total at it, and the place in `costs` of the first item after it.
        total_at_wrap = 0
        first_after_wrap = -old_items
        while totals[-1] - total_at_wrap >= self.capacity:
            first_after_wrap = int(totals.searchsorted(total_at_wrap + self.capacity)) + 1
            total_at_wrap = int(totals[first_after_wrap - 1])
        increments = {
            ADDED_STEPS: int(costs.sum()),
            ADDED_ITEMS: len(costs),
            STEPS_SINCE_WRAP: int(totals[-1]) - total_at_wrap - old_steps,
            ITEMS_SINCE_WRAP: len(costs) - first_after_wrap - old_items,
        }
        return {f"{self.name}/{name}": increment for name, increment in increments.items()}

    def sample(self, count: int, beta: float) -> Batch:
        """Draw `count` items, and join them into one batch."""
        return self.handle.retry_if_collected(self._sample, count, beta)

    def _sample(self, count: int, beta: float) -> Batch:
        """Make one attempt at `sample`. It is repeated if garbage collection removes a file."""
        drawable = self.live_items()
        if not drawable.total:
            if not count:
                return SampleBatch()
            path = self.rllib_store.store.path
            raise EmptyError(f"The buffer at {path} is empty. Add items first.")
        steps = drawable.steps
        refuse_large_batch(count, *self.item_reader.mean_size(steps, drawable.total))
        slice_rows, _, positions = self.selector_state.picker.draw(
            drawable, count, self.rllib_store.randomness
        )
        items = self.item_reader.read(steps, slice_rows)
        batch = packing.as_one_batch(items)
        picker = self.selector_state.priorities
        if picker is not None and positions is not None and isinstance(batch, SampleBatch):
            lengths = items.parts[packing.MAIN].lengths
            indexes = item_ids_at(steps, slice_rows) - self.counter(ID_OFFSET)
            weights = picker.weights(positions, beta)
            batch.update(weights=weights.repeat(lengths), batch_indexes=indexes.repeat(lengths))
        self.draw_counts.count_draws(steps.episodes_of(slice_rows))
        self.handle.add_to_counters({f"{self.name}/{SAMPLED_STEPS}": int(items.costs.sum())})
        return batch

    def check_update(self, indexes: Array, priorities: Array) -> None:
        """Raise unless `update_priorities` can take these. The index of an evicted item is fine."""
        if len(indexes) != len(priorities):
            raise UsageError(f"Got {len(indexes)} indexes, but {len(priorities)} priorities.")
        self.check_priorities(priorities)
        if self.selector_state.saver is not None:
            self.selector_state.saver.check_before_change()
        episode_ids = indexes + self.counter(ID_OFFSET)
        # No item has an id that no writer has reserved, or that this writer has yet to use.
        unused_ids = self.handle.writer().unissued_episode_ids()
        is_unknown = (indexes < 0) | (episode_ids >= self.handle.next_episode_id)
        is_unknown |= (episode_ids >= unused_ids.start) & (episode_ids < unused_ids.stop)
        if not is_unknown.any():
            return
        # A live item is valid whatever its index, as one that another handle has just added.
        is_unknown &= self.live_items().steps.find_episodes(episode_ids) < 0
        if is_unknown.any():
            raise UnknownError(
                f"No item has had the index {listed(indexes[is_unknown].tolist(), 5)}. Pass a "
                "batch's 'batch_indexes'. No priority was changed."
            )

    def update_priorities(self, indexes: Array, priorities: Array) -> None:
        """Set priorities that have passed `check_update`. Evicted items are skipped."""
        steps, picker = self.live_items().steps, self.selector_state.priorities
        slice_rows = find_items(steps, indexes + self.counter(ID_OFFSET))
        if picker is None or not len(slice_rows):
            return
        if slice_rows.min() < 0:
            is_live = slice_rows >= 0
            self.stale_updates += int((~is_live).sum())
            slice_rows, priorities = slice_rows[is_live], priorities[is_live]
        timesteps = np.zeros(len(slice_rows), np.int64)
        old_masses = picker.masses_at(steps.positions_of(slice_rows, timesteps))
        new_masses = priorities**self.alpha
        # If an item comes twice, its second change starts from the mass that the first one set.
        order = slice_rows.argsort(kind="stable")
        (repeats,) = (np.diff(slice_rows.take(order)) == 0).nonzero()
        old_masses[order[repeats + 1]] = new_masses[order[repeats]]
        self.mass_changes.push(new_masses - old_masses)
        picker.update(steps, steps.step_ids(slice_rows, timesteps), priorities)
        if self.selector_state.saver is not None:
            self.selector_state.saver.changed()

    def forget_replaced_items(self, highest_priority: float) -> None:
        """After `set_state` has replaced the items: drop the old priorities and draw counts.

        The new items then get the priorities that were stored with them.
        """
        self.selector_state.forget_priorities(highest_priority)
        self.draw_counts = DrawCounts()
        self.live_items()
        if self.selector_state.saver is not None:
            self.selector_state.saver.changed()

    def stats(self, debug: bool) -> dict[str, Any]:
        """Return the result of `ReplayBuffer.stats`, under RLlib's keys."""
        drawable = self.live_items()
        stats = {
            "added_count": self.counter(ADDED_STEPS),
            "added_count_wrapped": self.counter(STEPS_SINCE_WRAP) % self.capacity,
            "eviction_started": self.counter(ADDED_STEPS) >= self.capacity,
            "sampled_count": self.counter(SAMPLED_STEPS),
            "est_size_bytes": self.item_reader.size_bytes(drawable.steps),
            "num_entries": drawable.total,
        }
        if debug:
            stats |= self.draw_counts.of_evicted.stats()
        if debug and self.alpha is not None:
            stats |= self.mass_changes.stats() | {"stale_updates": self.stale_updates}
        return stats


def add_items(
    rllib_store: RllibStore,
    additions: Sequence[tuple[ItemTable, Items, Array | None]],
    increments: Mapping[str, int],
) -> None:
    """Add items to several tables and `increments` to counters: all for one commit, or nothing.

    Each addition is a table, its new items, and their priorities if the user gave any. The caller
    holds the read lock.
    """
    prepared = [table.prepare_to_add(items, priorities) for table, items, priorities in additions]
    for table, items, _ in additions:
        increments = {**increments, **table.counter_increments(items.costs)}
    rllib_store.before_add()  # The first add records in the index that this buffer is adding.
    capacity = rllib_store.arguments["capacity"]
    item_writing.add_items(rllib_store.handle.writer_of, prepared, capacity, increments)
    for table, _, priorities in additions:
        if priorities is not None:
            table.selector_state.raise_highest_priority(float(priorities.max()))
    rllib_store.flush_at_exit()
