"""`ReplayBuffer`: one table of items, drawn uniformly."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay._runtime.locks import reading
from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.rllib import item_state, packing
from diskreplay.rllib.arguments import DEFAULT_CAPACITY, capacity_or_deprecated
from diskreplay.rllib.disk_sequence import DiskSequence
from diskreplay.rllib.item_table import ItemTable, add_items
from diskreplay.rllib.rllib_store import RllibStore, StoreBackedBuffer
from diskreplay.rllib.sample_batch import Batch, as_batch
from diskreplay.storage.locations import Location
from diskreplay.store.store import DEFAULT_TABLE


class ReplayBuffer(StoreBackedBuffer, DiskSequence[Batch]):
    """Batches, kept and drawn whole as *items*. `buffer[i]` is the i-th oldest.

    Args:
        capacity: The most timesteps. The oldest items make way until a new one fits.
        size: A deprecated name for `capacity`.
        path: The store's folder. With None it is a temporary one, removed on `close`.
        seed: Makes the draws repeatable.
        **open_options: Those of `diskreplay.open`, but for `table` and `codecs`.
    """

    _table: ItemTable

    def __init__(
        self,
        capacity: int = DEFAULT_CAPACITY,
        size: int | None = None,
        *,
        path: Location | None = None,
        seed: int | None = None,
        **open_options: Any,
    ) -> None:
        capacity = capacity_or_deprecated("size", size, capacity)
        arguments = {"capacity": (capacity, validation.whole("capacity", capacity, 1))}
        self._rllib_store = RllibStore(path, seed, "ReplayBuffer", arguments, open_options)
        self._table = ItemTable(self._rllib_store, DEFAULT_TABLE, None)

    @property
    def capacity(self) -> int:
        """The most timesteps."""
        return self._table.capacity

    def add(self, item: Any, weight: float | None = None) -> None:
        """Add a copy of a batch or a dict as one item. `weight` plays no part here."""
        self._add(item, None)

    @reading
    def sample(self, num_items: int) -> Batch:
        """Draw items uniformly, with replacement, and join them."""
        return self._table.sample(validation.whole("num_items", num_items), 0)

    @reading
    def stats(self, debug: bool = False) -> dict[str, Any]:
        """Counts of steps, items and bytes. `debug` adds summaries of this handle's history."""
        return self._table.stats(debug)

    def get_state(self) -> dict[str, Any]:
        """Flush, and take an unchanging snapshot, whose items stay on disk."""
        frozen = self._rllib_store.freeze()
        return self._lock.read(item_state.state_of, self._table, frozen)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace everything with a state, in one commit."""
        item_state.load_states(self._rllib_store, [(self._table, state)])

    @reading
    def __len__(self) -> int:
        return self._table.live_items().total

    @reading
    def _read_entry(self, index: int) -> Batch:
        def read() -> Batch:
            drawable = self._table.live_items()
            # Another thread may have evicted items since the index was checked.
            slice_rows, _ = drawable.at_ranks(np.array([min(index, drawable.total - 1)]))
            return packing.as_one_batch(self._table.item_reader.read(drawable.steps, slice_rows))

        return self._rllib_store.handle.retry_if_collected(read)

    def _add(self, item: Any, priorities: Array | None) -> None:
        """Add a batch as one item. `priorities` has that item's priority, if the user gave one."""
        items = packing.one_item(as_batch(item))
        self._lock.read(add_items, self._rllib_store, [(self._table, items, priorities)], {})
