"""The disk and the memory that a full table will take."""

from collections.abc import Mapping
from typing import Any

from diskreplay._util import memory, validation
from diskreplay.errors import EmptyError, reporting
from diskreplay.segment.schema import Schema
from diskreplay.storage import garbage_collection
from diskreplay.store.store import Store, handle_of
from diskreplay.write import disk_forecast
from diskreplay.write.capacity import StepSize, full_commit_bytes, most_buffered_bytes, ram_needed

_SLICES_PER_STEP = 0.005
_SECONDS_PER_COMMIT = 5.0
_NO_RATE = disk_forecast.WriteRate(0, 0)
# Of a rate or a grace period, so that their product stays a number.
_LARGEST = 1e12


def estimate(
    like: Store | Mapping[str, Any],
    capacity: int,
    *,
    cache: int | str | None = None,
    steps_per_second: float | None = None,
    grace: float | None = None,
) -> dict[str, int]:
    """The bytes that a full table will take, with a writer and a prioritized sampler.

    `like` is a table, whose compression is measured; or one step, as for `add_step`, which is
    taken not to compress. Dropped files count at `steps_per_second`, or else at the rate of the
    table's last commits, for `grace` seconds: by default, those of the handle's writer, or 300.

    Returns `raw_bytes`; `disk_bytes`, of which `dropped_bytes` are dropped files at a rate of
    `bytes_per_second` (both 0 if no rate is known); `ram_bytes`; and this process's `ram_limit`.
    """
    steps = validation.whole("capacity", capacity, 1)
    validation.instance("like", like, Store | Mapping, "an opened store, or one step as a dict")
    if isinstance(like, Store):
        reader = handle_of(like).reader
        if (schema := reader.schema) is None or (
            size := StepSize.of_table(schema, reader.state)
        ) is None:
            raise EmptyError(f"{like!r} has no committed step to measure. Give shapes instead.")
    else:
        schema = Schema.infer(like, one_step=True)
        size = StepSize(schema.step_bytes, schema.step_bytes, _SLICES_PER_STEP, rough=True)
    buffers = memory.default_cache() if cache is None else validation.byte_count("cache", cache)
    seconds = _grace_of(like) if grace is None else validation.real("grace", grace, _LARGEST)
    if steps_per_second is not None:
        speed = validation.real("steps_per_second", steps_per_second, _LARGEST)
        rate = _rate_at(schema, size, speed)
    else:
        rate = _measured_rate(like) if isinstance(like, Store) else _NO_RATE
    dropped = round(rate.dropped_bytes(steps * size.disk, seconds))
    return {
        "raw_bytes": round(steps * size.raw),
        "disk_bytes": round(steps * size.disk) + dropped,
        "dropped_bytes": dropped,
        "bytes_per_second": round(rate.per_second),
        "ram_bytes": round(
            ram_needed(schema, size, steps, buffers + most_buffered_bytes(schema), prioritized=True)
        ),
        "ram_limit": memory.memory_limit(),
    }


def _grace_of(like: object) -> float:
    writer = handle_of(like).session.writer if isinstance(like, Store) else None
    return writer.upkeep.grace if writer and writer.upkeep else garbage_collection.GRACE_SECONDS


def _rate_at(schema: Schema, size: StepSize, steps_per_second: float) -> disk_forecast.WriteRate:
    most_steps = full_commit_bytes(schema) / max(size.raw, 1)
    steps_per_commit = min(steps_per_second * _SECONDS_PER_COMMIT, most_steps)
    return disk_forecast.WriteRate(steps_per_second * size.disk, steps_per_commit * size.disk)


def _measured_rate(store: Store) -> disk_forecast.WriteRate:
    handle = handle_of(store)
    with reporting(f"Measuring how fast {store.path} was written failed", "Try again."):
        return disk_forecast.measure(handle.session.backend, handle.store_reader.log.index).get(
            handle.name, _NO_RATE
        )
