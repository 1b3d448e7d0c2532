"""`warn_replay_capacity`."""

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
    batch, count = as_batch(item), validation.real("num_items", num_items)
    costs, parts = packing.one_item(batch)
    schemas = [Schema.infer(part.columns, items=True) for part in parts.values()]
    sizes = [
        items.measure(schema, schema.check_rows(part.columns), costs)
        for schema, part in zip(schemas, parts.values(), strict=True)
    ]
    disk, raw, slices = (
        sum(getattr(each, key) for each in sizes) for key in ("disk", "raw", "slices")
    )
    backend = backend_for(tempfile.gettempdir() if path is None else path)
    name = (
        f"a buffer of {count:,.0f} items of {batch.count:,} steps and {batch.size_bytes():,} bytes"
    )
    guard = CapacityGuard(backend, name, "raise", memory.default_cache())
    size, capacity = StepSize(disk, raw, slices, rough=False), round(count * batch.count)
    guard.check(schemas[0], TableState(), capacity, size, writes=True, prioritized=True)


def warn_replay_buffer_size(*, item: Any, num_items: float) -> None:
    """A deprecated name for `warn_replay_capacity`."""
    message = "warn_replay_buffer_size is deprecated: use warn_replay_capacity."
    warnings.warn(message, DeprecationWarning, stacklevel=2)
    warn_replay_capacity(item=item, num_items=num_items)
