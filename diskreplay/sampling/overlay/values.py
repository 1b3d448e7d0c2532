"""`OverlayValues`, which does the work behind a user's `Overlay`.

The rest of the library gets at it with `values_of(overlay)`, or as `batcher.overlay`. All that
reads or changes the file holds the store reader's lock. So an update comes either before a batch or
after it, and after the batches that are being read ahead.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from diskreplay._runtime import lifecycle
from diskreplay._util import validation
from diskreplay._util.arrays import Array, as_array
from diskreplay.errors import (
    ReadOnlyError,
    UnknownError,
    UsageError,
    WrongTypeError,
    is_alarm,
    reporting,
)
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling.overlay import columns, places
from diskreplay.sampling.overlay.file import OverlayFile
from diskreplay.sampling.overlay.header import Header, PlacedColumn
from diskreplay.sampling.priorities.range_map import RangeMap
from diskreplay.sampling.stored_steps import StoredSteps
from diskreplay.segment.column import Column
from diskreplay.segment.paths import Keys
from diskreplay.storage import names
from diskreplay.storage.early_deletion import is_disk_full
from diskreplay.storage.locations import is_url
from diskreplay.storage.posix import sync_file
from diskreplay.store.handle import Handle, OverlaySize

# Dead rows are freed once the extents have grown, or the live steps have fallen, by 1/8.
_FREEING_DIVISOR = 8
# A table without a capacity is expected to reach at least this many steps.
_LEAST_EXPECTED_STEPS = 1 << 16


class _CheckedUpdate(NamedTuple):
    """An update's ids, with -1 for each step that is not live; its rows; and the header for it."""

    ids: Array
    rows: Mapping[str, Array]
    header: Header


class OverlayValues:
    """One run's values for the steps of one table. It is a `Saver` of the table's handle.

    Args:
        handle: The table.
        file: The overlay's file. If it is only open to read, this object is a *copy*.
        folder: The folder on whose disk the file lies.
        path: The file's path, or None if the overlay has no name.
    """

    def __init__(self, handle: Handle, file: OverlayFile, folder: str, path: str | None) -> None:
        self.handle = handle
        self.file = file
        self.folder = folder
        self.path = path
        self._run_lock: int | None = None
        # How many extents were left, and the most steps that were live, since rows were freed.
        self._kept_extents = self._most_live = 0
        lifecycle.call_in_child(self, OverlayValues._become_copy)

    @classmethod
    def open(cls, handle: Handle, name: str | None, folder: str | None) -> "OverlayValues":
        """Open or create an overlay for this run, under `folder` or else under the store."""
        handle.require_open()
        handle.refuse_items()
        if folder is None:
            if is_url(handle.location):
                raise UsageError(
                    f"An overlay is a file that is changed in place, which {handle.location} "
                    "cannot hold. Pass path=, a folder on a local disk."
                )
            folder = os.path.join(handle.location, names.OVERLAYS) if name else handle.location
        header = Header(names.unique(), name or "", handle.index.store_id, "", 0, (), {})
        path = places.named_path(folder, name, handle.name) if name else None
        remedy = "Pass path=, a folder that you may write to and that has room."
        with reporting(f"Opening an overlay in {folder} failed", remedy):
            if path is None:
                values = cls(handle, places.create_unnamed(folder, header), folder, None)
            else:
                values = cls(handle, places.open_to_write(path, header), folder, path)
            try:
                values._begin_run()
            except BaseException:
                values.close()
                raise
        return values

    @property
    def columns(self) -> dict[str, Column]:
        """The overlay's columns by path, as of the file's last `refresh`."""
        return {path: placed.column for path, placed in self.file.header.columns.items()}

    def size(self) -> OverlaySize:
        """Return what the capacity check needs to know."""
        step_bytes = sum(placed.record_bytes for placed in self.file.header.columns.values())
        return OverlaySize(self.folder, step_bytes, self.file.disk_bytes)

    def require_open(self) -> None:
        """Raise if the overlay or its store is closed."""
        self.handle.require_open()
        if self.file.is_closed:
            raise UsageError("This overlay is closed. Make a new one.")

    def check_update(self, ids: object, values: object) -> None:
        """Raise if `update` would refuse these arguments. It changes nothing."""
        self.handle.read(self._checked, *_parsed(ids, values))

    def update(self, ids: object, values: object) -> None:
        """Check the arguments of `Overlay.update`, and then write the rows."""
        self.handle.read(self._update, *_parsed(ids, values))

    def flush(self) -> None:
        """Wait until a named overlay's rows are on the disk. A signal handler may call this."""
        if self._run_lock is not None:
            remedy = (
                "Rows since the last flush may be lost. Free some space, and update them again."
            )
            with reporting(f"Flushing {self.file.label} failed", remedy):
                sync_file(self.file.descriptor)

    def finish(self) -> None:
        """Free a named overlay's dead rows, and flush."""
        if self._run_lock is not None and self.file.header.columns:
            with self._logging_failure():
                self.handle.read(self._free_dead_rows)
        self.flush()

    def free_if_due(self) -> None:
        """Give back the room of the steps that are gone, if they are many. Updates do so too."""
        if self.file.is_writing and self.file.header.columns:
            with self._logging_failure():
                self.handle.read(self._free_if_due)

    def close(self) -> None:
        """Close the file, and free the name. The caller holds the store reader's lock."""
        self.handle.overlays.discard(self)
        lifecycle.cancel_at_exit(self.flush)
        self._become_copy()
        self.file.close()

    def _begin_run(self) -> None:
        """Take the name, and check that the file's ids mean the steps of this store."""
        handle, file = self.handle, self.file
        if self.path is not None:
            self._run_lock = file.locked(places.claim, self.path)
            # This also keeps the name taken until `close`, even if the user drops the overlay.
            lifecycle.call_at_exit(self.flush)
            if owner := file.refresh().other_owner(handle.load_newest_index(), handle.name):
                raise UsageError(
                    f"{file.label} holds values for {owner}, and not for {handle.location}. "
                    "Choose another name or path, or delete that file."
                )
            file.locked(file.set_freed_at_version, 0)
        if file.header.columns:
            handle.check_capacity(handle.capacity, new_overlay=self.size())
        handle.overlays.add(self)
        handle.keep_saved(self)

    def _become_copy(self) -> None:
        """Only read from now on. A forked child must not keep the name of a run that is killed."""
        run_lock, self._run_lock, self.file.is_writing = self._run_lock, None, False
        if run_lock is not None:
            os.close(run_lock)

    def _checked(
        self, steps: LiveSteps, ids: Array, arrays: Mapping[Keys, Array]
    ) -> _CheckedUpdate:
        self.require_open()
        if not self.file.is_writing:
            raise ReadOnlyError(
                "This overlay is a copy, made by a fork or by pickle, and copies only read. Update "
                "it in the process that made it."
            )
        handle, header = self.handle, self.file.refresh()
        state, positions = handle.reader.state, steps.id_map.find(ids)
        if len(absent := ids[(positions < 0) & (ids != -1)]):
            self._require_gone(steps, absent)
        rows, new_columns = columns.checked_rows(steps.schema, self.columns, arrays)
        if new_columns:
            step_count = handle.capacity or max(steps.count, _LEAST_EXPECTED_STEPS)
            new = {
                column.path: PlacedColumn.for_steps(column, step_count) for column in new_columns
            }
            step_bytes = sum(placed.record_bytes for placed in new.values())
            handle.check_capacity(
                handle.capacity, new_overlay=OverlaySize(self.folder, step_bytes, 0)
            )
            header = replace(header, columns={**header.columns, **new})
        if state.next_step_id > header.next_step_id:
            header = replace(
                header,
                location=handle.location,
                next_step_id=state.next_step_id,
                reservations=state.reservations,
            )
        return _CheckedUpdate(np.where(steps.are_live(positions), ids, -1), rows, header)

    def _require_gone(self, steps: LiveSteps, ids: Array) -> None:
        """Raise unless these steps, which the handle lacks, are gone. Only those may be skipped."""
        handle, seen_limit = self.handle, steps.id_map.id_limit
        unknown = handle.reader.never_issued(ids, seen_limit, handle.reader.state.next_step_id)
        if len(unknown) or len(unknown := handle.steps_to_come(ids)):
            raise UnknownError(
                f"Table {handle.name!r} has no step with id "
                f"{validation.listed(unknown.tolist(), 5)}. Pass a batch's `ids` or `step_ids`. "
                "If another handle has added the step, flush() that one and refresh() this one. A "
                "Mixture's ids are its own, and go to mixture.update_overlays(ids, values)."
            )

    def _update(self, steps: LiveSteps, ids: Array, arrays: Mapping[Keys, Array]) -> None:
        remedy = (
            "Some of its rows may be written. Free some space, or give the overlay a path= on "
            "another disk."
        )
        with reporting(f"An update of {self.file.label} failed", remedy):
            try:
                self._write(self._checked(steps, ids, arrays))
            except OSError as error:
                if not is_disk_full(error):
                    raise
                self._free_dead_rows(steps)
                self._write(self._checked(steps, ids, arrays))
        self._free_if_due(steps)

    def _free_if_due(self, steps: LiveSteps) -> None:
        """Freeing takes a pass over the table's records, so it waits until it is worth that."""
        self._most_live = max(self._most_live, steps.count)
        has_grown = self._extent_count() > self._kept_extents * (1 + 1 / _FREEING_DIVISOR)
        if has_grown or steps.count < self._most_live * (1 - 1 / _FREEING_DIVISOR):
            self._free_dead_rows(steps)

    def _write(self, update: _CheckedUpdate) -> None:
        self.file.locked(self.file.write, update.header, update.ids, update.rows)

    def _extent_count(self) -> int:
        return sum(len(placed.extents) for placed in self.file.header.columns.values())

    def _free_dead_rows(self, steps: LiveSteps) -> None:
        """Keep only the steps that the handle sees, or that a refresh or a restore can bring."""
        handle, file = self.handle, self.file
        # Until a copy of the store has given out ids of its own, its source can use a file that
        # lies outside both, and the source may have more steps.
        is_inside = self.folder == os.path.join(handle.location, names.OVERLAYS)
        if is_inside or file.header.location == handle.location:
            slice_rows, first, counts = steps.step_ranges()
            seen = RangeMap.of(steps.step_ids(slice_rows, first), counts)
            with self._logging_failure():
                newest = handle.load_newest_index()
                stored = StoredSteps(handle.backend).in_any_version(newest, handle.name)
                # Unflushed steps hide steps from a writer that a copy at its version still has.
                version = newest.version if handle.is_writing else handle.catalog_version
                file.locked(file.keep_only, stored.union(seen), version)
        self._kept_extents, self._most_live = self._extent_count(), steps.count

    @contextlib.contextmanager
    def _logging_failure(self) -> Iterator[None]:
        """A failure to free rows loses nothing, and must not keep anything from closing."""
        try:
            yield
        except OSError as error:
            if is_alarm(error):
                raise
            lifecycle.log.warning("%s keeps its dead rows for now: %s", self.file.label, error)


def id_array_of_any_shape(ids: object) -> Array:
    """Return a user's ids as an array of int64, in the shape that they have."""
    try:
        id_array = as_array(ids)
    except (ValueError, TypeError, RuntimeError, MemoryError) as error:
        raise WrongTypeError(f"ids must be an array of whole numbers: {error}") from error
    return validation.id_array("ids", id_array.reshape(-1)).reshape(id_array.shape)


def _parsed(ids: object, values: object) -> tuple[Array, dict[Keys, Array]]:
    """Return an update's ids as a flat array, and its arrays with a row for each id."""
    id_array = id_array_of_any_shape(ids)
    return id_array.reshape(-1), columns.named_arrays(values, id_array.shape)
