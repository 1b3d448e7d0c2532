"""`diskreplay.estimate`: the disk space and the memory that a full table will take."""

from collections.abc import Mapping
from typing import Any

from diskreplay._util import memory, validation
from diskreplay.errors import EmptyError, reporting
from diskreplay.segment.schema import Schema
from diskreplay.storage import garbage_collection
from diskreplay.store.store import Store, handle_of
from diskreplay.write import disk_forecast
from diskreplay.write.capacity import StepSize, full_commit_bytes, most_buffered_bytes, ram_needed

# Assumed where there is no table to measure: a timeslice for every 200 steps.
_SLICES_PER_STEP = 0.005
# Assumed when the user gives a rate of steps.
_SECONDS_PER_COMMIT = 5.0
_NO_RATE = disk_forecast.WriteRate(0, 0)
# The limit for a rate and for a grace period, which keeps their product finite.
_LARGEST_ARGUMENT = 1e12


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
    schema, size = _schema_and_step_size(like)
    cache_bytes = memory.default_cache() if cache is None else validation.byte_count("cache", cache)
    if grace is None:
        grace_seconds = _default_grace(like)
    else:
        grace_seconds = validation.real("grace", grace, _LARGEST_ARGUMENT)
    if steps_per_second is not None:
        speed = validation.real("steps_per_second", steps_per_second, _LARGEST_ARGUMENT)
        rate = _rate_at(schema, size, speed)
    else:
        rate = _measured_rate(like) if isinstance(like, Store) else _NO_RATE
    dropped_bytes = round(rate.dropped_bytes(steps * size.disk, grace_seconds))
    buffer_bytes = cache_bytes + most_buffered_bytes(schema)
    return {
        "raw_bytes": round(steps * size.raw),
        "disk_bytes": round(steps * size.disk) + dropped_bytes,
        "dropped_bytes": dropped_bytes,
        "bytes_per_second": round(rate.per_second),
        "ram_bytes": round(ram_needed(schema, size, steps, buffer_bytes, prioritized=True)),
        "ram_limit": memory.memory_limit(),
    }


def _schema_and_step_size(like: Store | Mapping[str, Any]) -> tuple[Schema, StepSize]:
    """Measure a table's stored steps, or else assume that the example step does not compress."""
    if not isinstance(like, Store):
        schema = Schema.infer(like, one_step=True)
        return schema, StepSize(schema.step_bytes, schema.step_bytes, _SLICES_PER_STEP, rough=True)
    measured = handle_of(like).measure_stored_steps()
    if measured is None:
        raise EmptyError(f"{like!r} has no committed step to measure. Give shapes instead.")
    return measured


def _default_grace(like: object) -> float:
    """Return the grace period of a store's writer, or else the library's default."""
    grace = handle_of(like).gc_grace_seconds if isinstance(like, Store) else None
    return garbage_collection.GRACE_SECONDS if grace is None else grace


def _rate_at(schema: Schema, size: StepSize, steps_per_second: float) -> disk_forecast.WriteRate:
    """Return the bytes per second and per commit of a writer that adds steps at this speed."""
    most_steps_per_commit = full_commit_bytes(schema) / max(size.raw, 1)
    steps_per_commit = min(steps_per_second * _SECONDS_PER_COMMIT, most_steps_per_commit)
    return disk_forecast.WriteRate(steps_per_second * size.disk, steps_per_commit * size.disk)


def _measured_rate(store: Store) -> disk_forecast.WriteRate:
    """Return the rate at which the store's last commits added to its table."""
    handle = handle_of(store)
    with reporting(f"Measuring how fast {store.path} was written failed", "Try again."):
        rates = disk_forecast.measure(handle.backend, handle.log.index)
    return rates.get(handle.name, _NO_RATE)
