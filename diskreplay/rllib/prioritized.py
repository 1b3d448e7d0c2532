"""`PrioritizedReplayBuffer`: one table of items, drawn by priority."""

from typing import Any, Self

import numpy as np

from diskreplay._runtime.locks import reading
from diskreplay._util import validation
from diskreplay.errors import UsageError
from diskreplay.rllib.arguments import DEFAULT_CAPACITY, capacity_or_deprecated, marked_default
from diskreplay.rllib.item_table import ItemTable
from diskreplay.rllib.replay import ReplayBuffer
from diskreplay.rllib.rllib_store import RllibStore
from diskreplay.rllib.sample_batch import Batch
from diskreplay.storage.locations import Location
from diskreplay.store.store import DEFAULT_TABLE

_DEFAULT_ALPHA = marked_default(1.0)


class PrioritizedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` that draws each item in proportion to `priority ** alpha`."""

    def __init__(
        self,
        capacity: int = DEFAULT_CAPACITY,
        alpha: float = _DEFAULT_ALPHA,
        size: int | None = None,
        *,
        path: Location | None = None,
        seed: int | None = None,
        **open_options: Any,
    ) -> None:
        capacity = capacity_or_deprecated("size", size, capacity)
        arguments = {
            "capacity": (capacity, validation.whole("capacity", capacity, 1)),
            "alpha": (alpha, validation.real("alpha", alpha)),
        }
        self._rllib_store = RllibStore(
            path, seed, "PrioritizedReplayBuffer", arguments, open_options
        )
        self._table = ItemTable(
            self._rllib_store, DEFAULT_TABLE, self._rllib_store.arguments["alpha"]
        )

    def add(self, item: Any, weight: float | None = None) -> None:
        """Add a copy of a batch as one item, with priority `weight`, or else the highest so far."""
        priorities = None if weight is None else validation.real_array("weight", weight)
        if priorities is not None and len(priorities) != 1:
            raise UsageError(f"weight is one number for the whole item, got {len(priorities)}.")
        self._add(item, priorities)

    @reading
    def sample(self, num_items: int, beta: float) -> Batch:  # type: ignore[override]
        """Draw items by priority, and join them.

        Plain batches get, in each row, their item's importance weight as `weights` and its serial
        number as `batch_indexes`.
        """
        count, beta = validation.whole("num_items", num_items), validation.real("beta", beta)
        return self._table.sample(count, beta)

    @reading
    def update_priorities(self, idxes: Any, priorities: Any) -> None:
        """Set the priorities of items by their `batch_indexes`: all, or none.

        The last of a repeated index wins. An evicted item is skipped, and counted in
        `stats(debug=True)["stale_updates"]`.
        """
        validation.instance("idxes", idxes, list | np.ndarray, "a list or an array")
        indexes = validation.id_array("idxes", idxes)
        values = validation.real_array("priorities", priorities)
        self._table.check_update(indexes, values)
        self._table.update_priorities(indexes, values)

    @classmethod
    def _for_policy(cls, table: ItemTable) -> Self:
        """Return a buffer over one policy's table in the store of a `LocalReplayBuffer`."""
        buffer = cls.__new__(cls)
        buffer._rllib_store = table.rllib_store  # noqa: SLF001
        buffer._owns_store = False  # noqa: SLF001
        buffer._table = table  # noqa: SLF001
        return buffer
