"""`warn_replay_capacity`: estimates whether a buffer will fit, before any buffer exists."""

import tempfile
import warnings
from typing import Any

from diskreplay._util import memory, validation
from diskreplay.rllib import packing
from diskreplay.rllib.sample_batch import as_batch
from diskreplay.segment.schema import Schema
from diskreplay.storage.index import TableState
from diskreplay.storage.locations import Location, backend_for
from diskreplay.write import items
from diskreplay.write.capacity import CapacityGuard, StepSize


def warn_replay_capacity(*, item: Any, num_items: float, path: Location | None = None) -> None:
    """Estimate a buffer of `num_items` like `item`, against the disk at `path` and the RAM.

    Above 100% of either it raises `CapacityError`, above 20% it gives a `CapacityWarning`, and
    otherwise it logs a line. Buffers check themselves, so they need no call of this.
    """
    batch = as_batch(item)
    count = validation.real("num_items", num_items)
    costs, parts = packing.one_item(batch)
    schemas = [Schema.infer(part.columns, items=True) for part in parts.values()]
    sizes = [
        items.measure(schema, schema.check_rows(part.columns), costs)
        for schema, part in zip(schemas, parts.values(), strict=True)
    ]
    # An item's size per step is the sum over the tables that hold its parts.
    step_size = StepSize(
        sum(size.disk for size in sizes),
        sum(size.raw for size in sizes),
        sum(size.slices for size in sizes),
        rough=False,
    )
    backend = backend_for(tempfile.gettempdir() if path is None else path)
    description = (
        f"a buffer of {count:,.0f} items of {batch.count:,} steps and {batch.size_bytes():,} bytes"
    )
    guard = CapacityGuard(backend, description, "raise", memory.default_cache())
    capacity = round(count * batch.count)
    # Estimate for a table that is still empty, and for the costlier case that it has priorities.
    guard.check(schemas[0], TableState(), capacity, step_size, writes=True, prioritized=True)


def warn_replay_buffer_size(*, item: Any, num_items: float) -> None:
    """A deprecated name for `warn_replay_capacity`."""
    message = "warn_replay_buffer_size is deprecated: use warn_replay_capacity."
    warnings.warn(message, DeprecationWarning, stacklevel=2)
    warn_replay_capacity(item=item, num_items=num_items)
