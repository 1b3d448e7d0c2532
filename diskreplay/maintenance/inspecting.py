"""Facts about a store that the handle does not give: saved priorities, and sizes to come."""

from collections.abc import Mapping
from typing import Any

from diskreplay import _options
from diskreplay._arrays import Array, spread
from diskreplay.errors import EmptyError, reporting
from diskreplay.sampling import saver
from diskreplay.storage import names
from diskreplay.store import limits
from diskreplay.store.capacity import StepSize, ram_needed
from diskreplay.store.schema import Schema
from diskreplay.store.store import Store, require_store
from diskreplay.store.writer import MOST_BUFFERED_BYTES

_SLICES_A_STEP = 0.005


def saved_priorities(store: Store) -> dict[str, dict[str, Array]]:
    """For each run with priorities saved under the store: live steps' `ids` and `priorities`."""
    require_store(store)
    store._require_open()
    session, table, found = store._session, store._table, {}
    with reporting(f"Reading the priorities in {store.path} failed", "Try again."):
        for run in sorted(session.backend.list(names.PRIORITIES)):
            folder = f"{names.PRIORITIES}/{run}/{names.folder_for(table.name)}"
            if (newest := saver.load_newest(session.backend, folder)) is not None:
                _, saved = newest
                ids = spread(saved.first_ids, saved.lengths)
                with session.lock:
                    catalog = table.sync()
                    live = catalog.are_live(catalog.step_ids.find(ids))
                found[saved.name] = {"ids": ids[live], "priorities": saved.values[live]}
    return found


def estimate(
    like: Store | Mapping[str, Any], capacity: int, *, cache: int | str | None = None
) -> dict[str, int]:
    """The bytes that a full table will take, with a writer and a prioritized sampler.

    `like` is a table, whose compression is measured; or one step, as for `add_step`, which is
    taken not to compress. Returns `raw_bytes`, `disk_bytes`, `ram_bytes` and this process's
    `ram_limit`.
    """
    steps = _options.whole("capacity", capacity, 1)
    _options.instance("like", like, Store | Mapping, "an opened store, or one step as a dict")
    if isinstance(like, Store):
        schema = like._table.schema
        if schema is None or (size := StepSize.of_table(schema, like._table.state)) is None:
            raise EmptyError(f"{like!r} has no committed step to measure. Give shapes instead.")
    else:
        schema = Schema.infer(like, one_step=True)
        size = StepSize(schema.step_bytes, schema.step_bytes, _SLICES_A_STEP, rough=True)
    buffers = limits.default_cache() if cache is None else _options.byte_count("cache", cache)
    return {
        "raw_bytes": round(steps * size.raw),
        "disk_bytes": round(steps * size.disk),
        "ram_bytes": round(
            ram_needed(schema, size, steps, buffers + MOST_BUFFERED_BYTES, prioritized=True)
        ),
        "ram_limit": limits.memory_limit(),
    }
