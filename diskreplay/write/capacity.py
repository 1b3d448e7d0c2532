"""Estimates of a full table, against the disk and the memory that there is."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from diskreplay._runtime.lifecycle import log
from diskreplay._util import memory
from diskreplay._util.validation import size_text, warn
from diskreplay.errors import CapacityError, CapacityWarning, reporting
from diskreplay.memtable.buffer import counted_bytes
from diskreplay.memtable.cutting import Cutter
from diskreplay.memtable.unflushed import Unflushed
from diskreplay.segment import shard, timeslices
from diskreplay.segment.schema import Columns, Schema, row_count
from diskreplay.storage.backend import Backend
from diskreplay.storage.early_deletion import Reclaimer
from diskreplay.storage.index import TableState
from diskreplay.storage.log import Log, load_newest, versions
from diskreplay.write.disk_space import MOST_DROPPED_SHARE
from diskreplay.write.pending import FULL_COMMIT_BYTES
from diskreplay.write.upkeep import Forecast, Upkeep

CapacityCheck = Literal["raise", "warn", "off"]

_WARNING_SHARE = 0.2
_ROUGH_ESTIMATE_MARGIN = 10
_SAMPLE_BYTES = 4 << 20
# The most frames that a short sample of video is filled up to.
_FILLED = 8
# Measured on the arrays of the catalog, a sampler's intervals and the segment tree.
_BYTES_PER_SLICE = 200
_BYTES_PER_CHUNK = 24
_BYTES_PER_PRIORITY = 24
# The stage, the open buffer, the sealed one and its encoded form.
_BATCHES_IN_MEMORY = 4
_LOW_DISK_BYTES = 256 << 20


@dataclass(frozen=True)
class StepSize:
    """What a step takes on average. `rough` means that it was measured on less than a chunk."""

    disk: float
    raw: float
    slices: float
    rough: bool

    @classmethod
    def of_rows(cls, schema: Schema, columns: Columns, slices: float) -> "StepSize":
        """Measured by compressing some rows."""
        count = min(
            row_count(columns), max(_SAMPLE_BYTES // schema.step_bytes, _chunk_rows(schema))
        )
        disk = raw = 0
        for path, column in schema.columns.items():
            rows = columns[path][:count]
            if (codec := column.frame_codec) is None:
                raw_size, size = shard.measure(column.codec, rows)
            else:
                # A keyframe is shared by a whole group, so the last frame fills the first one up.
                filled = rows.take(range(max(count, min(codec.gop_size, _FILLED))), 0, mode="clip")
                packets = codec.encode_ranges(filled, np.array([len(filled)]))
                raw_size, size = rows.nbytes, sum(map(len, packets)) * count // len(filled)
            # On a few rows, the overhead of a chunk would outweigh the data.
            disk += min(size, int(1.02 * raw_size))
            raw += raw_size
        return cls(disk / count, raw / count, slices, rough=count < _chunk_rows(schema))

    @classmethod
    def of_unflushed(cls, unflushed: Unflushed) -> "StepSize | None":
        """Measured on the oldest rows that are not committed, if there are any."""
        if buffer := next((each for each in unflushed.buffers if each.steps.count), None):
            schema, rows, records = buffer.schema, buffer.steps, timeslices.merged(buffer.records)
        elif stage := unflushed.stage:
            schema, rows = stage.grid.schema, stage.rows
            records = Cutter(stage.grid).advance(stage).records
        else:
            return None
        columns = {path: array[: rows.count] for path, array in rows.arrays.items()}
        return cls.of_rows(schema, columns, len(records) / rows.count)

    def scaled(self, factor: float) -> "StepSize":
        """The size of `factor` steps."""
        return StepSize(self.disk * factor, self.raw * factor, self.slices * factor, self.rough)

    @classmethod
    def of_table(cls, schema: Schema, state: TableState) -> "StepSize | None":
        """Measured on what is stored, if anything is."""
        large = [entry for entry in state.segments if entry.steps >= _chunk_rows(schema)]
        entries = large or state.segments
        steps = sum(entry.cost for entry in entries)
        if not steps:
            return None
        raw = schema.raw_bytes(entries) / steps
        disk = sum(entry.data_bytes for entry in entries) / steps
        slices = sum(entry.slices for entry in entries) / steps
        return cls(disk if large else min(disk, raw), raw, slices, rough=not large)


class CapacityGuard:
    """Checks one handle's table. Each kind of warning comes once."""

    def __init__(self, backend: Backend, name: str, mode: CapacityCheck, cache: int) -> None:
        self.mode = mode
        self._backend = backend
        self._name = name
        self._cache = cache
        self._warned: set[object] = set()
        self._forecast: Forecast | None = None

    def check(
        self,
        schema: Schema,
        state: TableState,
        capacity: int,
        size: StepSize,
        *,
        writes: bool,
        prioritized: bool = False,
    ) -> None:
        """Raise, warn or log, by how much of the disk or the memory the full table will take."""
        if self.mode == "off":
            return
        buffers = self._cache + (most_buffered_bytes(schema) if writes else 0)

        def ram_for(steps: int) -> float:
            return ram_needed(schema, size, steps, buffers, prioritized=prioritized)

        free, ram_limit = self._backend.free_bytes(), memory.memory_limit()
        disk, ram = capacity * size.disk, ram_for(capacity)
        to_write = max(disk - state.disk_bytes, 0) if writes and free is not None else 0
        free_text = "no limit" if free is None else f"{size_text(free)} free"
        is_tight = free is not None and to_write > _WARNING_SHARE * free
        if is_tight and (dropped := self._dropped_bytes()):
            free = (free or 0) + dropped
            free_text += f", and {size_text(dropped)} in dropped files"
        share = max(to_write / max(free or 0, 1), ram / ram_limit)
        message = (
            f"At its capacity of {capacity:,} steps, {self._name} will take about "
            f"{size_text(disk)} of disk ({free_text}) and {size_text(ram)} of RAM "
            f"({size_text(ram_limit)} may be used)."
        )
        if share <= _WARNING_SHARE:
            log.info("%s", message)
            return
        if share > 1:
            fits = capacity
            while fits > 1 and (
                ram_for(fits) > 0.9 * ram_limit
                or (to_write and fits * size.disk > 0.9 * (free or 0) + state.disk_bytes)
            ):
                fits = int(float(f"{fits * 0.9:.1e}")) if fits > 100 else fits - 1
            message += f" A capacity of {fits:,} would fit."
            if self.mode == "raise" and share > (_ROUGH_ESTIMATE_MARGIN if size.rough else 1):
                raise CapacityError(
                    f"{message} Lower the capacity or the cache, or open the store with "
                    'capacity_check="warn".'
                )
        self._warn_once(capacity, message)

    def watch(self, state: TableState, capacity: int | None, upkeep: Upkeep | None) -> None:
        """After a commit, on the user's thread: warn if the disk is, or will be, short."""
        if upkeep is not None:
            upkeep.log_failures()
            self._watch_dropped_files(state, capacity, upkeep)
        free = None if self.mode == "off" or capacity is not None else self._backend.free_bytes()
        if free is not None and free < max(_LOW_DISK_BYTES, state.disk_bytes // 20):
            self._warn_once(
                "low disk",
                f"Only {size_text(free)} of disk is free, and {self._name} has no capacity "
                f"(it takes {size_text(state.disk_bytes)}). Free some space, or call resize().",
            )

    def _dropped_bytes(self) -> int:
        """What a writer deletes when it needs the space."""
        backend = self._backend
        with reporting(f"Measuring {backend.location} failed", "Try again."):
            if not versions(backend):  # An estimate may be for a store that is yet to be made.
                return 0
            return Reclaimer(Log(backend, load_newest(backend))).dropped().bytes

    def _watch_dropped_files(self, state: TableState, capacity: int | None, upkeep: Upkeep) -> None:
        grace, forecast, shortage = upkeep.grace, upkeep.forecast, upkeep.room.worst_shortage
        remedy = (
            "No step is lost, but a reader that stays at an older version gets an error. Free some "
            "space, or open the store with a shorter grace."
        )
        if self.mode != "off" and capacity and forecast and forecast is not self._forecast:
            self._forecast = forecast
            message = (
                f"At its capacity of {capacity:,} steps, {self._name} takes "
                f"{size_text(state.disk_bytes)} of disk. At the measured "
                f"{size_text(forecast.bytes_per_second)}/s, the store's dropped files will take "
                f"about {size_text(forecast.dropped_bytes)} more during their grace period of "
                f"{grace:g} s ({size_text(forecast.room)} is free for them)."
            )
            if forecast.dropped_bytes > MOST_DROPPED_SHARE * forecast.room and grace:
                self._warn_once("forecast", f"{message} So they will be deleted sooner. {remedy}")
            else:
                log.info("%s", message)
        if shortage is not None and shortage.seconds < grace:
            free = "" if shortage.free is None else f" ({size_text(shortage.free)} free)"
            self._warn_once(
                "shortage",
                f"Disk space or quota ran short for {self._backend.location}{free}, so dropped "
                f"files were deleted after {shortage.seconds:.1f} s of their grace period of "
                f"{grace:g} s. {remedy}",
            )

    def _warn_once(self, key: object, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warn(message, CapacityWarning)


def full_commit_bytes(schema: Schema) -> int:
    """The raw size of the steps in a full batch."""
    return FULL_COMMIT_BYTES * schema.step_bytes // counted_bytes(schema.columns.values())


def most_buffered_bytes(schema: Schema) -> int:
    """The memory that a writer's buffers take at most."""
    return full_commit_bytes(schema) * _BATCHES_IN_MEMORY


def ram_needed(
    schema: Schema, size: StepSize, steps: int, buffers: int, *, prioritized: bool
) -> float:
    """The catalog and the priorities, and as much of `buffers` as the data can fill."""
    chunks = sum(1 / column.layout.chunk_rows for column in schema.columns.values())
    bookkeeping = size.slices * _BYTES_PER_SLICE + chunks * _BYTES_PER_CHUNK
    bookkeeping += _BYTES_PER_PRIORITY if prioritized else 0
    return steps * bookkeeping + min(buffers, 2 * steps * size.raw)


def _chunk_rows(schema: Schema) -> int:
    """The rows in a chunk of the widest column, which decides the size."""
    widest = max(schema.columns.values(), key=lambda column: column.layout.row_bytes)
    return widest.as_stored().layout.chunk_rows
