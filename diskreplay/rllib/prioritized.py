"""`PrioritizedReplayBuffer`."""

from typing import Any, Self

import numpy as np

from diskreplay._runtime.locks import reading
from diskreplay._util import validation
from diskreplay.errors import UsageError
from diskreplay.rllib.arguments import CAPACITY, default, renamed
from diskreplay.rllib.item_table import ItemTable
from diskreplay.rllib.replay import ReplayBuffer
from diskreplay.rllib.rllib_store import RllibStore
from diskreplay.rllib.sample_batch import Batch
from diskreplay.storage.locations import Location
from diskreplay.store.store import DEFAULT_TABLE

_ALPHA = default(1.0)


class PrioritizedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` that draws each item in proportion to `priority ** alpha`."""

    def __init__(
        self,
        capacity: int = CAPACITY,
        alpha: float = _ALPHA,
        size: int | None = None,
        *,
        path: Location | None = None,
        seed: int | None = None,
        **open_options: Any,
    ) -> None:
        capacity = renamed("size", size, capacity)
        arguments = {
            "capacity": (capacity, validation.whole("capacity", capacity, 1)),
            "alpha": (alpha, validation.real("alpha", alpha)),
        }
        self._home = RllibStore(path, seed, "PrioritizedReplayBuffer", arguments, open_options)
        self._table = ItemTable(self._home, DEFAULT_TABLE, self._home.options["alpha"])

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
        update = (
            validation.id_array("idxes", idxes),
            validation.real_array("priorities", priorities),
        )
        self._table.check_update(*update)
        self._table.update(*update)

    @classmethod
    def _of_policy(cls, table: ItemTable) -> Self:
        buffer = cls.__new__(cls)
        buffer._home, buffer._owns_home, buffer._table = table.home, False, table  # noqa: SLF001
        return buffer
