"""Estimates the disk and RAM that a table will take at its capacity, and warns if it won't fit."""

import os
import shutil
import weakref
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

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
from diskreplay.write.disk_forecast import DiskForecast
from diskreplay.write.disk_space import MOST_DROPPED_SHARE
from diskreplay.write.pending import FULL_COMMIT_BYTES
from diskreplay.write.upkeep import Upkeep

CapacityCheck = Literal["raise", "warn", "off"]

# A table that will take more than this share of the free disk or of the RAM gets a warning.
_WARNING_SHARE = 0.2
# A rough estimate raises an error only if it exceeds the disk or the RAM this many times over.
_ROUGH_ESTIMATE_MARGIN = 10
# A table whose files take this share of its raw size has few compressed chunks.
_UNCOMPRESSED_SHARE = 0.9
_SAMPLE_BYTES = 4 << 20
# A short sample of video is padded to at most this many frames.
_MOST_PADDED_FRAMES = 8
# RAM, as measured on the arrays of the catalog, a sampler's intervals and the tree of priorities.
# A table that evicts also holds dead timeslices, and room to grow.
_BYTES_PER_SLICE = 360
_BYTES_PER_CHUNK = 32
_BYTES_PER_PRIORITY = 24
# A writer holds this many full commits at most: the stage, the buffer that is filling, the pending
# commit, and the pending commit's encoded form.
_COMMITS_IN_MEMORY = 4
_LOW_DISK_BYTES = 256 << 20
_EARLY_DELETION_REMEDY = (
    "No step is lost, but a reader that stays at an older version gets an error. Free some "
    "space, or open the store with a shorter grace."
)


@dataclass(frozen=True)
class StepSize:
    """The average size of one step. In a table of items, it is the size of one unit of cost.

    Attributes:
        disk: Bytes on disk, after compression.
        raw: Bytes before compression.
        slices: Timeslices for each step, which is usually far below 1.
        rough: Whether it was measured on less than one chunk, and so may be far off.
    """

    disk: float
    raw: float
    slices: float
    rough: bool

    @classmethod
    def of_rows(cls, schema: Schema, columns: Columns, slices: float) -> "StepSize":
        """Measure by compressing the first few megabytes of `columns`.

        The rows do not show how many timeslices there are for each step, so `slices` gives that.
        """
        wanted_rows = max(_SAMPLE_BYTES // schema.step_bytes, _chunk_rows(schema))
        count = min(row_count(columns), wanted_rows)
        total_disk = total_raw = 0
        for path, column in schema.columns.items():
            rows = columns[path][:count]
            codec = column.frame_codec
            if codec is None:
                raw_bytes, disk_bytes = shard.measure(column.codec, rows)
            else:
                # A whole GOP shares the cost of its keyframe, so too few frames would look too
                # large. Pad a short sample by repeating its last frame.
                padded_count = max(count, min(codec.gop_size, _MOST_PADDED_FRAMES))
                padded = rows.take(range(padded_count), 0, mode="clip")
                packets = codec.encode_ranges(padded, np.array([padded_count]))
                raw_bytes = rows.nbytes
                disk_bytes = sum(map(len, packets)) * count // padded_count
            # On a few rows, the overhead of a chunk would outweigh the data, so allow it only 2%.
            total_disk += min(disk_bytes, int(1.02 * raw_bytes))
            total_raw += raw_bytes
        return cls(total_disk / count, total_raw / count, slices, rough=count < _chunk_rows(schema))

    @classmethod
    def of_unflushed(cls, unflushed: Unflushed) -> "StepSize | None":
        """Measure the oldest rows of a memtable. Returns None if it has no steps."""
        buffer = next((buffer for buffer in unflushed.buffers if buffer.steps.count), None)
        stage = unflushed.stage
        if buffer is not None:
            schema, rows, records = buffer.schema, buffer.steps, timeslices.merged(buffer.records)
        elif stage is not None:
            schema, rows = stage.grid.schema, stage.rows
            records = Cutter(stage.grid).advance(stage).records
        else:
            return None
        columns = {path: array[: rows.count] for path, array in rows.arrays.items()}
        return cls.of_rows(schema, columns, len(records) / rows.count)

    @classmethod
    def of_table(cls, schema: Schema, state: TableState) -> "StepSize | None":
        """Work out the size from the table's segments in the index. None if it has no steps.

        Segments of less than a chunk are mostly overhead, so they only count if all are that small.
        """
        large = [segment for segment in state.segments if segment.steps >= _chunk_rows(schema)]
        segments = large or state.segments
        steps = sum(segment.cost for segment in segments)
        if not steps:
            return None
        raw = schema.raw_bytes(segments) / steps
        disk = sum(segment.data_bytes for segment in segments) / steps
        slices = sum(segment.slices for segment in segments) / steps
        return cls(disk if large else min(disk, raw), raw, slices, rough=not large)

    def scaled(self, factor: float) -> "StepSize":
        """Return the size of `factor` steps."""
        return StepSize(self.disk * factor, self.raw * factor, self.slices * factor, self.rough)


class OverlaySize(NamedTuple):
    """The folder of an overlay's file, the bytes that it needs a step, and those it has already."""

    folder: str
    step_bytes: int
    disk_bytes: int


class SizedOverlay(Protocol):
    """An open overlay of a table."""

    def size(self) -> OverlaySize:
        """Return its size as of now."""


class CapacityGuard:
    """Checks one handle's table against the disk and the RAM, and gives each warning only once.

    `name` is what messages call the table, such as "table 'a' of /data/store". `mode` is the user's
    `capacity_check`, and `cache` is the size of the read cache in bytes. `shared_cache` is its size
    for rows that must be decoded, if that is larger.

    Attributes:
        overlays: The handle's open overlays of the table, which count in every check.
    """

    def __init__(
        self, backend: Backend, name: str, mode: CapacityCheck, cache: int, shared_cache: int = 0
    ) -> None:
        self.mode = mode
        self.overlays: weakref.WeakSet[SizedOverlay] = weakref.WeakSet()
        self._backend = backend
        self._name = name
        self._cache_bytes = cache
        self._shared_cache_bytes = max(cache, shared_cache)
        self._given_warnings: set[object] = set()
        self._reported_forecast: DiskForecast | None = None

    def check(
        self,
        schema: Schema,
        state: TableState,
        capacity: int,
        size: StepSize,
        *,
        writes: bool,
        prioritized: bool = False,
        new_overlay: OverlaySize | None = None,
    ) -> None:
        """Raise, warn or only log, by the share of the disk or RAM that the full table will take.

        The disk and the write buffers count only for a handle that `writes`. With `prioritized`,
        the RAM includes a priority for each step. `new_overlay` counts besides `overlays`.
        """
        if self.mode == "off":
            return
        free, ram_limit = self._backend.free_bytes(), memory.memory_limit()
        # Local files that are not compressed are mapped, and need no shared memory.
        is_decoded = free is None or size.disk < _UNCOMPRESSED_SHARE * size.raw
        cache_bytes = self._shared_cache_bytes if is_decoded else self._cache_bytes
        buffer_bytes = cache_bytes + (most_buffered_bytes(schema) if writes else 0)

        def ram_for(steps: int) -> float:
            return ram_needed(schema, size, steps, buffer_bytes, prioritized=prioritized)

        disk, ram = capacity * size.disk, ram_for(capacity)
        disk_to_write = max(disk - state.disk_bytes, 0) if writes and free is not None else 0
        overlays = [overlay.size() for overlay in self.overlays]
        self._check_overlays([*overlays, *filter(None, [new_overlay])], capacity, disk_to_write)
        free_text = "no limit" if free is None else f"{size_text(free)} free"
        # Dropped files make way for new ones. Counting them is slow, so do it only if it matters.
        if free is not None and disk_to_write > _WARNING_SHARE * free:
            dropped = self._dropped_bytes()
            if dropped:
                free += dropped
                free_text += f", and {size_text(dropped)} in dropped files"
        usable_disk = free or 0
        share = max(disk_to_write / max(usable_disk, 1), ram / ram_limit)
        message = (
            f"At its capacity of {capacity:,} steps, {self._name} will take about "
            f"{size_text(disk)} of disk ({free_text}) and {size_text(ram)} of RAM "
            f"({size_text(ram_limit)} may be used)."
        )
        if share <= _WARNING_SHARE:
            log.info("%s", message)
            return
        if share > 1:
            suggested = capacity
            while suggested > 1 and (
                ram_for(suggested) > 0.9 * ram_limit
                or (disk_to_write and suggested * size.disk > 0.9 * usable_disk + state.disk_bytes)
            ):
                suggested = _next_smaller_capacity(suggested)
            message += f" A capacity of {suggested:,} would fit."
            if self.mode == "raise" and share > (_ROUGH_ESTIMATE_MARGIN if size.rough else 1):
                raise CapacityError(
                    f"{message} Lower the capacity or the cache, or open the store with "
                    'capacity_check="warn".'
                )
        self._warn_once(capacity, message)

    def warn_about_disk(
        self, state: TableState, capacity: int | None, upkeep: Upkeep | None
    ) -> None:
        """Warn if the disk is short of space, or will be. Call it after a commit.

        It also passes on what `upkeep` has found, whose own thread may neither log nor warn. So
        call it on the user's thread.
        """
        if upkeep is not None:
            upkeep.log_failures()
            self._report_forecast(state, capacity, upkeep)
            self._report_shortage(upkeep)
        if self.mode == "off" or capacity is not None:
            return
        free = self._backend.free_bytes()
        if free is not None and free < max(_LOW_DISK_BYTES, state.disk_bytes // 20):
            self._warn_once(
                "low disk",
                f"Only {size_text(free)} of disk is free, and {self._name} has no capacity "
                f"(it takes {size_text(state.disk_bytes)}). Free some space, or call resize().",
            )

    def _check_overlays(
        self, overlays: list[OverlaySize], capacity: int, table_bytes_to_write: float
    ) -> None:
        """Raise or warn, by the share of each disk that the overlays of a full table will take."""
        by_device: dict[int, list[OverlaySize]] = {}
        for overlay in overlays:
            if overlay.step_bytes:
                by_device.setdefault(os.stat(overlay.folder).st_dev, []).append(overlay)
        for device, sizes in by_device.items():
            folder, step_bytes = sizes[0].folder, sum(size.step_bytes for size in sizes)
            written = sum(size.disk_bytes for size in sizes)
            free = shutil.disk_usage(folder).free
            room, table_text = float(free), ""
            if table_bytes_to_write and device == os.stat(self._backend.location).st_dev:
                room -= table_bytes_to_write
                table_text = f", of which the table will take {size_text(table_bytes_to_write)}"
            to_write = capacity * step_bytes - written
            message = (
                f"At its capacity of {capacity:,} steps, the overlays of {self._name} will take "
                f"about {size_text(capacity * step_bytes)} of disk in {folder} "
                f"({size_text(free)} free{table_text})."
            )
            if self.mode == "raise" and to_write > max(room, 0):
                raise CapacityError(
                    f"{message} Lower the capacity, give the overlay a path= on another disk, or "
                    'open the store with capacity_check="warn".'
                )
            if to_write > _WARNING_SHARE * max(room, 0):
                self._warn_once((capacity, device, step_bytes), message)

    def _dropped_bytes(self) -> int:
        """Return the size of the dropped files, which a writer deletes when it needs the space."""
        backend = self._backend
        with reporting(f"Measuring {backend.location} failed", "Try again."):
            if not versions(backend):  # An estimate may be for a store that does not exist yet.
                return 0
            return Reclaimer(Log(backend, load_newest(backend))).dropped().bytes

    def _report_forecast(self, state: TableState, capacity: int | None, upkeep: Upkeep) -> None:
        """Log a new forecast, or warn if it shows that the grace period will be cut short.

        This comes ahead of the shortage, and tells how much space the full grace period needs.
        """
        grace, forecast = upkeep.grace, upkeep.forecast
        is_new = forecast is not self._reported_forecast
        if self.mode == "off" or not capacity or forecast is None or not is_new:
            return
        self._reported_forecast = forecast
        message = (
            f"At its capacity of {capacity:,} steps, {self._name} takes "
            f"{size_text(state.disk_bytes)} of disk. At the measured "
            f"{size_text(forecast.bytes_per_second)}/s, the store's dropped files will take "
            f"about {size_text(forecast.dropped_bytes)} more during their grace period of "
            f"{grace:g} s ({size_text(forecast.available_bytes)} is free for them)."
        )
        if grace and forecast.dropped_bytes > MOST_DROPPED_SHARE * forecast.available_bytes:
            self._warn_once(
                "forecast", f"{message} So they will be deleted sooner. {_EARLY_DELETION_REMEDY}"
            )
        else:
            log.info("%s", message)

    def _report_shortage(self, upkeep: Upkeep) -> None:
        """Warn if files were deleted within their grace period.

        Unlike the forecast, this also covers quotas, tables without a capacity, and the mode "off".
        """
        grace, shortage = upkeep.grace, upkeep.disk_space.worst_shortage
        if shortage is None or shortage.seconds_dropped >= grace:
            return
        free = "" if shortage.free_bytes is None else f" ({size_text(shortage.free_bytes)} free)"
        self._warn_once(
            "shortage",
            f"Disk space or quota ran short for {self._backend.location}{free}, so dropped "
            f"files were deleted after {shortage.seconds_dropped:.1f} s of their grace period of "
            f"{grace:g} s. {_EARLY_DELETION_REMEDY}",
        )

    def _warn_once(self, key: object, message: str) -> None:
        if key not in self._given_warnings:
            self._given_warnings.add(key)
            warn(message, CapacityWarning)


def full_commit_bytes(schema: Schema) -> int:
    """Return the raw size of the steps in a full commit.

    That is more than `FULL_COMMIT_BYTES` for lossy columns, whose frames count at a discount.
    """
    return FULL_COMMIT_BYTES * schema.step_bytes // counted_bytes(schema.columns.values())


def most_buffered_bytes(schema: Schema) -> int:
    """Return the most RAM that a writer's unflushed rows take."""
    return full_commit_bytes(schema) * _COMMITS_IN_MEMORY


def ram_needed(
    schema: Schema, size: StepSize, steps: int, buffer_bytes: int, *, prioritized: bool
) -> float:
    """Return the RAM that a handle needs for a table of `steps` steps.

    That is the catalog and any priorities, plus as much of `buffer_bytes` (the read cache and the
    write buffers) as the table's data can fill.
    """
    chunks_per_step = sum(1 / column.layout.chunk_rows for column in schema.columns.values())
    bytes_per_step = size.slices * _BYTES_PER_SLICE + chunks_per_step * _BYTES_PER_CHUNK
    if prioritized:
        bytes_per_step += _BYTES_PER_PRIORITY
    return steps * bytes_per_step + min(buffer_bytes, 2 * steps * size.raw)


def _next_smaller_capacity(capacity: int) -> int:
    """Return about a tenth less, rounded to two significant digits; from 100 down, one less."""
    return int(float(f"{capacity * 0.9:.1e}")) if capacity > 100 else capacity - 1


def _chunk_rows(schema: Schema) -> int:
    """Return the rows in a chunk of the widest column, which matters most for a step's size."""
    widest = max(schema.columns.values(), key=lambda column: column.layout.row_bytes)
    return widest.as_stored().layout.chunk_rows
