"""`get_state` and `set_state` for buffers of items."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.errors import UsageError
from diskreplay.rllib import packing
from diskreplay.rllib.disk_sequence import Indexed
from diskreplay.rllib.draw_counts import Hits
from diskreplay.rllib.item_reader import ItemReader
from diskreplay.rllib.item_table import (
    ADDED,
    BASE,
    ITEMS,
    SAMPLED,
    WRAPPED,
    WRAPPED_ITEMS,
    ItemTable,
)
from diskreplay.rllib.rllib_store import RllibStore
from diskreplay.rllib.sample_batch import Batch, as_batch
from diskreplay.rllib.state_loading import entry, refuse_other_capacity, replacing, whole_entry
from diskreplay.sampling.priorities.snapshot import PrioritySnapshot
from diskreplay.store.frozen import FrozenStore
from diskreplay.store.store import Store, handle_of
from diskreplay.write.items import Items, add_items

_BLOCK_BYTES = 8 << 20
_COUNTS = ("_next_idx", "added_count", "added_count_wrapped", "sampled_count")
EMPTY = {"_storage": (), "priorities": (), "max_priority": 1.0, **dict.fromkeys(_COUNTS, 0)}


class SavedItems(Indexed[Batch]):
    """The items of a state, read from disk on demand, in the order of RLlib's slots."""

    def __init__(self, frozen: FrozenStore, name: str) -> None:
        self._frozen = frozen
        self.reader = ItemReader(handle_of(frozen.store).other(name))
        self.steps = self.reader.handle.reader.current()
        self.reader.update_parts()
        oldest_first = self.steps.last_slices(self.steps.live_episodes())
        # RLlib's list is a ring: with the cursor at 1, the items a, b, c lie in it as c, a, b.
        self.cursor = min(max(frozen.counter(f"{name}/{WRAPPED_ITEMS}"), 0), len(oldest_first))
        self.rows = np.roll(oldest_first, self.cursor)

    def __len__(self) -> int:
        return len(self.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedItems, (self._frozen, self.reader.handle.name)

    def blocks(self, places: Array) -> Iterator[Items]:
        """The items at these places, a few megabytes at a time."""
        rows = self.rows[places]
        costs = self.steps.costs(rows)
        sizes = costs.cumsum() * (self.reader.size_bytes(self.steps) / max(costs.sum(), 1))
        for block in np.split(rows, np.flatnonzero(np.diff(sizes // _BLOCK_BYTES)) + 1):
            if len(block):
                yield self._read(block)

    def _entry(self, place: int) -> Batch:
        return packing.as_one_batch(self._read(self.rows[place : place + 1]))

    def _read(self, rows: Array) -> Items:
        return self.reader.handle.store_reader.read(self.reader.read, self.steps, rows)


def state_of(table: ItemTable, frozen: FrozenStore) -> dict[str, Any]:
    """See `ReplayBuffer.get_state`. The caller is in a read of the source's gate."""
    items = SavedItems(frozen, table.name)
    added, wrapped, sampled, count = (
        frozen.counter(f"{table.name}/{name}") for name in (ADDED, WRAPPED, SAMPLED, ITEMS)
    )
    state = {
        "_storage": items,
        "_next_idx": items.cursor,
        "added_count": added,
        "added_count_wrapped": wrapped % table.capacity,
        "eviction_started": added >= table.capacity,
        "sampled_count": sampled,
        "est_size_bytes": items.reader.size_bytes(items.steps),
        "num_entries": len(items),
        "added_items": count,
        "capacity": table.capacity,
    }
    if (draws := table.selector_state.priorities) is None:
        return state
    ids = items.steps.step_ids(items.rows, np.zeros_like(items.rows))
    positions = table.current().steps.id_map.find(ids)
    priorities = np.full(len(positions), draws.highest)
    priorities[positions >= 0] = draws.priorities_of(ids[positions >= 0])
    masses = priorities**table.alpha
    return state | {
        "priorities": priorities,
        "sum_segment_tree": _tree(masses, np.add, 0),
        "min_segment_tree": _tree(masses, np.minimum, np.inf),
        "max_priority": draws.highest,
    }


def restore(
    home: RllibStore,
    states: Sequence[tuple[ItemTable, Any]],
    counters: Mapping[str, int] | None = None,
) -> None:
    """Replace all that these tables hold, and set `counters`, in one commit."""
    loads = [_Load(table, state) for table, state in states]
    new_counters = dict(counters or {})
    names = [table.name for table, _ in states]

    with replacing(home, names, new_counters) as draft:
        for load in loads:
            new_counters |= load.add_to(draft)
    for load in loads:
        home.store_reader.lock.read(load.finish)
    home.flush()


class _Load:
    """One table's state, checked as far as it can be without reading its items."""

    def __init__(self, table: ItemTable, state: Any) -> None:
        self._table, self._state = table, state
        self._items = entry(state, "_storage")
        validation.instance("state['_storage']", self._items, Sequence, "a list of batches")
        count = len(self._items)
        cursor = min(whole_entry(state, "_next_idx"), count)
        self._places = np.roll(np.arange(count), -cursor)
        self._counters = {
            ADDED: whole_entry(state, "added_count"),
            WRAPPED: whole_entry(state, "added_count_wrapped"),
            SAMPLED: whole_entry(state, "sampled_count"),
            ITEMS: max(whole_entry(state, "added_items") if "added_items" in state else 0, count),
            WRAPPED_ITEMS: cursor,
        }
        refuse_other_capacity(state, table.capacity, 0)
        self._priorities, self._highest = None, 1.0
        if table.alpha is not None:
            self._priorities = _priorities(state, count, table.alpha)[self._places]
            self._highest = validation.real("state['max_priority']", entry(state, "max_priority"))
            table.check_priorities(np.append(self._priorities, self._highest))

    def add_to(self, draft: Store) -> dict[str, int]:
        """Add the items, and return the table's counters."""
        table, done, cost = self._table, 0, 0
        handle = handle_of(draft).other(table.name)
        first_id = table.handle.reader.state.next_episode_id
        for items in self._blocks():
            count, cost = len(items.costs), cost + int(items.costs.sum())
            refuse_other_capacity(self._state, table.capacity, cost)
            priorities = None if self._priorities is None else self._priorities[done : done + count]
            stored = table.home.store_reader.lock.read(table.stored_form, items, priorities)
            ItemReader(handle).refuse_other_kinds(items)
            add_items(handle.writer_of, [stored], table.capacity, {})
            if not done:
                first_id = handle.writer().unissued_episode_ids().start - count
            done += count
        handle.session.require_writer().give_back_episode_ids(table.name)
        counters = {**self._counters, BASE: first_id + done - self._counters[ITEMS]}
        return {f"{table.name}/{name}": value for name, value in counters.items()}

    def finish(self) -> None:
        """After the commit: forget the priorities and the draws of the old items."""
        table = self._table
        if table.selector_state.priorities is not None:
            table.selector_state.priorities.load(
                PrioritySnapshot("", NO_INDEXES, NO_INDEXES, np.zeros(0), self._highest)
            )
        table.hits = Hits()
        table.current()
        if table.selector_state.saver is not None:
            table.selector_state.saver.changed()

    def _blocks(self) -> Iterator[Items]:
        if isinstance(self._items, SavedItems):
            return self._items.blocks(self._places)
        return (packing.one_item(as_batch(self._items[place])) for place in self._places)


def _priorities(state: Mapping[str, Any], count: int, alpha: float) -> Array:
    """The priorities as they were given; in a state of RLlib's own, only the tree has them."""
    if "priorities" in state:
        priorities = validation.real_array("state['priorities']", state["priorities"])
    else:
        tree = validation.real_array("state['sum_segment_tree']", entry(state, "sum_segment_tree"))
        priorities = tree[len(tree) // 2 :][:count] ** (1 / alpha if alpha else 0)
    if len(priorities) != count:
        raise UsageError(f"This state has {count:,} items, but {len(priorities):,} priorities.")
    return priorities


def _tree(masses: Array, combine: np.ufunc, empty: float) -> Array:
    """A binary tree in RLlib's layout: the root at 1, and the leaves in the second half."""
    levels = [np.full(1 << max(len(masses) - 1, 0).bit_length(), empty, np.float64)]
    levels[0][: len(masses)] = masses
    while len(levels[-1]) > 1:
        levels.append(combine(levels[-1][::2], levels[-1][1::2]))
    return np.concatenate([[empty], *reversed(levels)])
