"""`get_state` and `set_state` for the buffers of items.

A state has the keys of RLlib's own, and `set_state` also takes a state that RLlib made. RLlib keeps
its items in a ring, `_storage`, whose next slot to overwrite is `_next_idx`. With that cursor at 1,
the items a, b, c (oldest first) lie in the slots as c, a, b. Our tables hold them oldest first.

Checkpoints of 1.0 and 1.1 call `SavedItems(frozen, table)` in this module. Keep that working.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import UsageError
from diskreplay.rllib import packing
from diskreplay.rllib.disk_sequence import DiskSequence
from diskreplay.rllib.item_reader import ItemReader
from diskreplay.rllib.item_table import (
    ADDED_ITEMS,
    ADDED_STEPS,
    ID_OFFSET,
    ITEMS_SINCE_WRAP,
    SAMPLED_STEPS,
    STEPS_SINCE_WRAP,
    ItemTable,
)
from diskreplay.rllib.rllib_store import RllibStore
from diskreplay.rllib.sample_batch import Batch, as_batch
from diskreplay.rllib.state_loading import (
    refuse_other_capacity,
    replacing_tables,
    required_count,
    required_entry,
)
from diskreplay.store.frozen import FrozenStore, load
from diskreplay.store.store import Store, handle_of
from diskreplay.write.items import Items, add_items

# About how much of a state's items `set_state` holds in memory at a time.
_BLOCK_BYTES = 8 << 20

EMPTY_STATE = {
    "_storage": (),
    "_next_idx": 0,
    "added_count": 0,
    "added_count_wrapped": 0,
    "sampled_count": 0,
    "priorities": (),
    "max_priority": 1.0,
}


class SavedItems(DiskSequence[Batch]):
    """A state's `_storage`: the items of a snapshot, in the order of RLlib's slots.

    Attributes:
        cursor: RLlib's `_next_idx`.
    """

    def __init__(self, frozen: FrozenStore, table: str) -> None:
        self._frozen = frozen
        self._handle = handle_of(frozen.store).other(table)
        self._item_reader = ItemReader(self._handle)
        self._steps = self._handle.reader_of(table).current()
        self._item_reader.update_side_tables()
        oldest_first = self._steps.last_slices(self._steps.live_episodes())
        items_since_wrap = frozen.counter(f"{table}/{ITEMS_SINCE_WRAP}")
        self.cursor = min(max(items_since_wrap, 0), len(oldest_first))
        # By slot.
        self._slice_rows = np.roll(oldest_first, self.cursor)

    def __len__(self) -> int:
        return len(self._slice_rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return load, ("items", self._frozen, self._handle.name)

    def size_bytes(self) -> int:
        """Return the memory that all the items would take as arrays."""
        return self._item_reader.size_bytes(self._steps)

    def first_step_ids(self) -> Array:
        """Return, by slot, the id of each item's first step, which carries its priority."""
        return self._steps.step_ids(self._slice_rows, np.zeros_like(self._slice_rows))

    def read_in_blocks(self, slots: Array) -> Iterator[Items]:
        """Yield the items in these slots, in that order, a few megabytes at a time."""
        slice_rows = self._slice_rows[slots]
        costs = self._steps.costs(slice_rows)
        bytes_so_far = costs.cumsum() * (self.size_bytes() / max(costs.sum(), 1))
        block_starts = np.flatnonzero(np.diff(bytes_so_far // _BLOCK_BYTES)) + 1
        for block_rows in np.split(slice_rows, block_starts):
            if len(block_rows):
                yield self._read(block_rows)

    def _read_entry(self, index: int) -> Batch:
        return packing.as_one_batch(self._read(self._slice_rows[index : index + 1]))

    def _read(self, slice_rows: Array) -> Items:
        handle = self._handle
        items: Items = handle.read_lock.read(
            handle.retry_if_collected, self._item_reader.read, self._steps, slice_rows
        )
        return items


def state_of(table: ItemTable, frozen: FrozenStore) -> dict[str, Any]:
    """Return the state of a table, from a snapshot of its store. The caller holds the read lock.

    Priorities are not in the snapshot, so they are copied into the state as they are now.
    """

    def counter(name: str) -> int:
        return frozen.counter(f"{table.name}/{name}")

    items = SavedItems(frozen, table.name)
    state = {
        "_storage": items,
        "_next_idx": items.cursor,
        "added_count": counter(ADDED_STEPS),
        # Adds through several handles at once can take this counter past the capacity.
        "added_count_wrapped": counter(STEPS_SINCE_WRAP) % table.capacity,
        "eviction_started": counter(ADDED_STEPS) >= table.capacity,
        "sampled_count": counter(SAMPLED_STEPS),
        "est_size_bytes": items.size_bytes(),
        "num_entries": len(items),
        "added_items": counter(ADDED_ITEMS),
        "capacity": table.capacity,
    }
    picker = table.selector_state.priorities
    if picker is None:
        return state
    table.live_items()  # This brings the picker up to date.
    # An item that has left the table since the snapshot gets the highest priority.
    priorities = picker.priorities_of(items.first_step_ids())
    masses = priorities**table.alpha
    return state | {
        "priorities": priorities,
        "sum_segment_tree": _segment_tree(masses, np.add, 0),
        "min_segment_tree": _segment_tree(masses, np.minimum, np.inf),
        "max_priority": picker.highest,
    }


def load_states(
    rllib_store: RllibStore,
    states: Sequence[tuple[ItemTable, Any]],
    counters: Mapping[str, int] | None = None,
) -> None:
    """Replace the content of each table by its state, and set `counters`, all in one commit."""
    checked_states = [_CheckedItemState(table, state) for table, state in states]
    new_counters = dict(counters or {})
    table_names = [table.name for table, _ in states]
    with replacing_tables(rllib_store, table_names, new_counters) as draft:
        for checked in checked_states:
            new_counters.update(checked.add_to(draft))
    for checked in checked_states:
        rllib_store.handle.read_lock.read(
            checked.table.forget_replaced_items, checked.highest_priority
        )
    rllib_store.flush()


class _CheckedItemState:
    """A state to load into `table`, checked as far as is possible without reading its items."""

    def __init__(self, table: ItemTable, state: Any) -> None:
        self.table = table
        self._state = state
        self._items = required_entry(state, "_storage")
        validation.instance("state['_storage']", self._items, Sequence, "a list of batches")
        item_count = len(self._items)
        cursor = min(required_count(state, "_next_idx"), item_count)
        self._slots_oldest_first = np.roll(np.arange(item_count), -cursor)
        self._counters = {
            ADDED_STEPS: required_count(state, "added_count"),
            STEPS_SINCE_WRAP: required_count(state, "added_count_wrapped"),
            SAMPLED_STEPS: required_count(state, "sampled_count"),
            ADDED_ITEMS: item_count,
            ITEMS_SINCE_WRAP: cursor,
        }
        if "added_items" in state:  # RLlib's own states lack it.
            self._counters[ADDED_ITEMS] = max(required_count(state, "added_items"), item_count)
        # The items' total cost is not known yet. `add_to` checks it as it reads them.
        refuse_other_capacity(state, table.capacity, content_size=0)
        # Oldest first. None for a uniform table.
        self._priorities: Array | None = None
        self.highest_priority = 1.0
        if table.alpha is not None:
            priorities_by_slot = _priorities_in(state, item_count, table.alpha)
            self._priorities = priorities_by_slot[self._slots_oldest_first]
            self.highest_priority = validation.real(
                "state['max_priority']", required_entry(state, "max_priority")
            )
            table.check_priorities(np.append(self._priorities, self.highest_priority))

    def add_to(self, draft: Store) -> dict[str, int]:
        """Add the items to a transaction, oldest first. Returns the table's new counters."""
        table = self.table
        draft_handle = handle_of(draft).other(table.name)
        # The episode id of the oldest item. This value stays only if the state has no items.
        first_id = table.handle.next_episode_id
        added_count = total_cost = 0
        for items in self._blocks():
            count = len(items.costs)
            total_cost += int(items.costs.sum())
            refuse_other_capacity(self._state, table.capacity, total_cost)
            priorities = None
            if self._priorities is not None:
                priorities = self._priorities[added_count : added_count + count]
            prepared = table.handle.read_lock.read(table.prepare_to_add, items, priorities)
            # That compared the items with the table's old ones. They must also suit each other.
            ItemReader(draft_handle).refuse_other_layout(items)
            add_items(draft_handle.writer_of, [prepared], table.capacity, {})
            if not added_count:  # The first block has just taken the `count` ids before these.
                first_id = draft_handle.writer().unissued_episode_ids().start - count
            added_count += count
        draft_handle.require_writer().give_back_episode_ids(table.name)
        # The items have new episode ids. With this offset, they keep their `batch_indexes`.
        id_offset = first_id + added_count - self._counters[ADDED_ITEMS]
        counters = {**self._counters, ID_OFFSET: id_offset}
        return {f"{table.name}/{name}": value for name, value in counters.items()}

    def _blocks(self) -> Iterator[Items]:
        """Yield the items oldest first: in blocks if the state is ours, and otherwise singly."""
        if isinstance(self._items, SavedItems):
            return self._items.read_in_blocks(self._slots_oldest_first)
        return (packing.one_item(as_batch(self._items[slot])) for slot in self._slots_oldest_first)


def _priorities_in(state: Mapping[str, Any], item_count: int, alpha: float) -> Array:
    """Return a state's priorities by slot.

    RLlib's own states have only `priority ** alpha`, in the leaves of their sum tree.
    """
    if "priorities" in state:
        priorities = validation.real_array("state['priorities']", state["priorities"])
    else:
        tree = validation.real_array(
            "state['sum_segment_tree']", required_entry(state, "sum_segment_tree")
        )
        leaves = tree[len(tree) // 2 :]
        priorities = leaves[:item_count] ** (1 / alpha if alpha else 0)
    if len(priorities) != item_count:
        raise UsageError(
            f"This state has {item_count:,} items, but {len(priorities):,} priorities."
        )
    return priorities


def _segment_tree(masses: Array, combine: np.ufunc, neutral: float) -> Array:
    """Build a binary tree in RLlib's layout: the root at 1, and the leaves in the second half.

    `neutral` fills entry 0, and pads the leaves to a power of two.
    """
    leaf_count = 1 << max(len(masses) - 1, 0).bit_length()
    levels = [np.full(leaf_count, neutral, np.float64)]
    levels[0][: len(masses)] = masses
    while len(levels[-1]) > 1:
        levels.append(combine(levels[-1][::2], levels[-1][1::2]))
    return np.concatenate([[neutral], *reversed(levels)])
