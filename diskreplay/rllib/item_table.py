"""The items of one buffer, or of one policy: adding, drawing and counting them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay._util.validation import listed
from diskreplay.errors import EmptyError, UnknownError, UsageError
from diskreplay.read.drawable import DrawableSteps
from diskreplay.rllib import packing
from diskreplay.rllib.draw_counts import Hits
from diskreplay.rllib.item_reader import ItemReader, ids_of, rows_of
from diskreplay.rllib.recent_stats import Summary
from diskreplay.rllib.rllib_store import RllibStore
from diskreplay.rllib.sample_batch import Batch, SampleBatch
from diskreplay.sampling.batch_limits import refuse_large_batch
from diskreplay.sampling.selector_state import SelectorState
from diskreplay.sampling.selectors import Prioritized, Uniform
from diskreplay.write import items as writing
from diskreplay.write.items import Items

# The names of a table's counters. WRAPPED and WRAPPED_ITEMS count the steps and the items since the
# capacity was last passed, as RLlib's write cursor does. An item's index is its episode id less
# BASE, which only `set_state` moves.
ADDED, ITEMS, WRAPPED, WRAPPED_ITEMS, SAMPLED, BASE = (
    "added", "items", "wrapped", "wrapped_items", "sampled", "base",
)  # fmt: skip

_LEAST_MASS = 1e-300


class ItemTable:
    """Items under one table's name. The caller is in a read of the source's gate."""

    def __init__(self, home: RllibStore, name: str, alpha: float | None) -> None:
        self.home = home
        self.name = name
        self.capacity: int = home.options["capacity"]
        self.alpha = alpha
        self.handle = home.handle.other(name)
        self.reader = ItemReader(self.handle)
        self.hits = Hits()
        self.reprioritized = Summary("reprio")
        self.stale_updates = 0
        self._base = self.counter(BASE)
        saved_as = "rllib" if home.folder is None else None
        selector = Uniform() if alpha is None else Prioritized(alpha=alpha, eps=0, name=saved_as)
        self.selector_state = SelectorState(self.handle, selector, home.randomness)
        self.selector_state.start_saving(shared=True)
        self.current()

    def counter(self, name: str) -> int:
        """One of this table's counters."""
        return self.home.counter(f"{self.name}/{name}")

    def current(self) -> DrawableSteps:
        """The live items, with all their parts at one version."""
        self.handle.require_open()
        while True:
            drawable = self.home.store_reader.retry_if_collected(
                self.selector_state.current, lambda _: self.reader
            )
            if self.reader.update_parts():
                self.hits.follow(drawable.steps, self.counter(ITEMS) - drawable.total)
                return drawable

    def stored_form(self, items: Items, priorities: Array | None) -> Items:
        """The items under this table's names, with checked priorities or the highest so far."""
        self.reader.refuse_other_kinds(items)
        base, writer = self.counter(BASE), self.home.session.require_writer()
        if base != self._base:
            # Another handle has loaded a state, and indexes go on from that.
            writer.give_back_episode_ids(self.name)
        self._base = base
        if (draws := self.selector_state.priorities) is not None:
            if priorities is None:
                priorities = np.full(len(items.costs), draws.highest)
            self.check_priorities(priorities)
            items = packing.with_priorities(items, priorities)
        return Items(items.costs, {self.name + kind: part for kind, part in items.parts.items()})

    def check_priorities(self, priorities: Array) -> None:
        """Raise unless all are finite and above 0."""
        if len(priorities) and (draws := self.selector_state.priorities) is not None:
            least = _LEAST_MASS ** (1 / max(self.alpha or 0, 1))
            if not priorities.min() >= least:
                bad = priorities[~(priorities >= least)][0]
                raise UsageError(f"Priorities must be finite and above 0 ({least:.0e}), got {bad}.")
            draws.checked_highest(priorities, "Priorities")

    def counts_for(self, costs: Array) -> dict[str, int]:
        """What adding items of these costs adds to the counters."""
        steps, items = self.counter(WRAPPED), self.counter(WRAPPED_ITEMS)
        # With a capacity of 5 and costs of 3, the steps count 3, 0, 3, 0: a wrap drops the rest.
        totals, wrap, first = steps % self.capacity + costs.cumsum(), 0, -items
        while totals[-1] - wrap >= self.capacity:
            first = int(totals.searchsorted(wrap + self.capacity)) + 1
            wrap = int(totals[first - 1])
        counts = {
            ADDED: int(costs.sum()),
            ITEMS: len(costs),
            WRAPPED: int(totals[-1]) - wrap - steps,
            WRAPPED_ITEMS: len(costs) - first - items,
        }
        return {f"{self.name}/{name}": more for name, more in counts.items()}

    def added(self, priorities: Array | None) -> None:
        """After items were added with these first priorities."""
        draws, saver = self.selector_state.priorities, self.selector_state.saver
        if priorities is not None and draws is not None and priorities.max() > draws.highest:
            draws.highest = float(priorities.max())
            if saver is not None:
                saver.changed()

    def sample(self, count: int, beta: float) -> Batch:
        """Draw items, and join them."""
        return self.home.store_reader.retry_if_collected(self._sample, count, beta)

    def _sample(self, count: int, beta: float) -> Batch:
        drawable = self.current()
        if not drawable.total:
            if not count:
                return SampleBatch()
            raise EmptyError(f"The buffer at {self.home.store.path} is empty. Add items first.")
        steps = drawable.steps
        refuse_large_batch(count, *self.reader.mean_size(steps, drawable.total))
        rows, _, positions = self.selector_state.picker.draw(drawable, count, self.home.randomness)
        items = self.reader.read(steps, rows)
        batch = packing.as_one_batch(items)
        draws = self.selector_state.priorities
        if draws is not None and positions is not None and isinstance(batch, SampleBatch):
            lengths = items.parts[packing.OWN].lengths
            indexes = ids_of(steps, rows) - self.counter(BASE)
            weights = draws.weights(positions, beta)
            batch.update(weights=weights.repeat(lengths), batch_indexes=indexes.repeat(lengths))
        self.hits.drawn(steps.episodes_of(rows))
        self.home.count({f"{self.name}/{SAMPLED}": int(items.costs.sum())})
        return batch

    def check_update(self, indexes: Array, priorities: Array) -> None:
        """Raise unless `update` can take these."""
        if len(indexes) != len(priorities):
            raise UsageError(f"Got {len(indexes)} indexes, but {len(priorities)} priorities.")
        self.check_priorities(priorities)
        if self.selector_state.saver is not None:
            self.selector_state.saver.check_before_change()
        ids = indexes + self.counter(BASE)
        unissued = self.handle.writer().unissued_episode_ids()
        never = (indexes < 0) | (ids >= self.handle.reader.state.next_episode_id)
        never |= (ids >= unissued.start) & (ids < unissued.stop)
        if never.any() and (never := never & (self.current().steps.find_episodes(ids) < 0)).any():
            raise UnknownError(
                f"No item has had the index {listed(indexes[never].tolist(), 5)}. Pass a "
                "batch's 'batch_indexes'. No priority was changed."
            )

    def update(self, indexes: Array, priorities: Array) -> None:
        """Set checked priorities, skipping evicted items."""
        steps, draws = self.current().steps, self.selector_state.priorities
        rows = rows_of(steps, indexes + self.counter(BASE))
        if draws is None or not len(rows):
            return
        if rows.min() < 0:
            self.stale_updates += int((rows < 0).sum())
            rows, priorities = rows[rows >= 0], priorities[rows >= 0]
        first_steps = rows, np.zeros(len(rows), np.int64)
        before, after = draws.masses_at(steps.positions_of(*first_steps)), priorities**self.alpha
        # An item that comes twice changes the second time from what the first time gave it.
        order = rows.argsort(kind="stable")
        (repeats,) = (np.diff(rows.take(order)) == 0).nonzero()
        before[order[repeats + 1]] = after[order[repeats]]
        self.reprioritized.push(after - before)
        draws.update(steps, steps.step_ids(*first_steps), priorities)
        if self.selector_state.saver is not None:
            self.selector_state.saver.changed()

    def stats(self, debug: bool) -> dict[str, Any]:
        """See `ReplayBuffer.stats`."""
        drawable = self.current()
        found = {
            "added_count": self.counter(ADDED),
            "added_count_wrapped": self.counter(WRAPPED) % self.capacity,
            "eviction_started": self.counter(ADDED) >= self.capacity,
            "sampled_count": self.counter(SAMPLED),
            "est_size_bytes": self.reader.size_bytes(drawable.steps),
            "num_entries": drawable.total,
        }
        if debug:
            found |= self.hits.evicted.stats()
        if debug and self.alpha is not None:
            found |= self.reprioritized.stats() | {"stale_updates": self.stale_updates}
        return found


def add_items(
    home: RllibStore,
    additions: Sequence[tuple[ItemTable, Items, Array | None]],
    counts: Mapping[str, int],
) -> None:
    """Add items with their priorities to several tables, and `counts`: all in one commit, or none.

    The caller is in a read of the source's gate.
    """
    stored = [table.stored_form(items, first) for table, items, first in additions]
    for table, items, _ in additions:
        counts = {**counts, **table.counts_for(items.costs)}
    home.before_add()
    writing.add_items(home.handle.writer_of, stored, home.options["capacity"], counts)
    for table, _, priorities in additions:
        table.added(priorities)
    home.flush_at_exit()
