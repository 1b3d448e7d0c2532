"""`Store.add_column`: compute a column for all live steps, and store it in one commit.

Segments never change, so each gets a *patch*: a further file that holds only the new column.

1. Read every live episode at one fixed version, and call the user's `compute` on it. The results
   wait in temporary files, by episode and timestep (`computed_values.py`).
2. Write a patch for each segment of the newest version, as an uncommitted file.
3. Commit the patches together with the new schema. If the segments have changed, go back to 2.

Other handles may merge, evict and delete meanwhile, since the values do not depend on which segment
holds a step. But steps that were added meanwhile have no values, and then the call fails.
"""

import contextlib
import errno
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import CorruptionError, EmptyError, GoneError, SchemaError, StorageError
from diskreplay.read.column_selection import ColumnSelection
from diskreplay.read.store_reader import StoreReader
from diskreplay.read.table_reader import TableReader
from diskreplay.segment import encoding, patches, timeslices
from diskreplay.segment.archive import SegmentHeader
from diskreplay.segment.schema import with_schema
from diskreplay.segment.schema_changes import change_since, generation_of
from diskreplay.storage import names
from diskreplay.storage.commit import CommitConflict
from diskreplay.storage.index import Index, Segment
from diskreplay.storage.log import Log
from diskreplay.store import computed_values, uncommitted_files
from diskreplay.store.computed_values import Compute, ComputedValues
from diskreplay.store.handle import Handle

# Called with the number of steps that were just computed.
Progress = Callable[[int], object]

_CACHE_BYTES = 64_000_000
# How often to look for other writers, so that hours of computing do not fail only at their end.
_SECONDS_BETWEEN_LOOKS = 5.0
# Garbage collection with no grace period deletes uncommitted patches too. We still have the values,
# so we can write the patches again.
_ATTEMPTS_IF_COLLECTED = 3


def add_column(
    handle: Handle,
    name: str,
    compute: Compute,
    columns: list[str] | None,
    progress: Progress | None,
    *,
    replace: bool,
) -> None:
    """Compute the column `name` and commit it. `Store.add_column` explains the arguments."""
    writer = handle.writer().writer
    writer.flush()
    writer.refresh()
    handle.refuse_items()
    index, backend = writer.log.index, writer.log.backend
    step_count = index.table(handle.name).live
    if not step_count:
        raise EmptyError(f"Table {handle.name!r} has no step to compute {name!r} for. Add some.")
    folder = uncommitted_files.new_folder()
    with contextlib.ExitStack() as cleanup:
        # A reader of our own stays at this version, while the handle moves on.
        store_reader = StoreReader(Log(backend, index), _CACHE_BYTES, follow=None, is_pinned=True)
        cleanup.callback(store_reader.release)
        cleanup.callback(uncommitted_files.discard, backend, folder)
        reader = TableReader(store_reader, handle.name)
        schema, episodes = reader.read(
            lambda steps: (steps.schema, computed_values.live_episode_bounds(steps))
        )
        ColumnSelection.named(schema, columns or ())  # Raises for a name that the table lacks.
        keys = computed_values.target_keys(schema, name, replace=replace)
        if any(schema.columns[path].keys[: len(keys)] == keys for path in schema.lossy):
            validation.warn(
                f"The new frames of {name!r} are stored without loss, which takes much more space. "
                "To give them a codec, copy the store with `codecs`."
            )
        values = ComputedValues(schema, keys, episodes)
        cleanup.callback(values.close)
        patcher = _Patcher(handle, name, index, values, folder)
        with _progress_callback(name, step_count, progress) as report_progress:
            for _ in episodes.ids:
                try:
                    episode, has_final_row = reader.read(values.read_next_episode, columns)
                except GoneError:
                    raise patcher.conflict_error("steps were dropped from it") from None
                result = _call_compute(compute, episode)
                computed_steps = values.append(result, has_final_row=has_final_row)
                report_progress(computed_steps)
                patcher.check_for_conflicts_if_due()
        patcher.commit()


def _call_compute(compute: Compute, episode: dict[str, Any]) -> Any:
    """Return `compute(episode)`, and add advice to its error if it missed `next_obs`."""
    try:
        return compute(episode)
    except KeyError as error:
        if error.args == ("next_obs",):
            error.add_note(
                "An episode has 'next_obs' only if `columns` takes it in and its final observation "
                "is stored, which many datasets lack. Use the rows of 'obs' from the second on."
            )
        raise


class _SegmentToPatch(NamedTuple):
    """What we have read of a segment. The arrays have an entry for each of its timeslices."""

    # The header of the segment's own file, and then those of its earlier patches.
    headers: list[SegmentHeader]
    records: Array
    # The timeslice's episode, as an index into the episodes of `ComputedValues`.
    episode_indexes: Array
    # How many of the timeslice's first steps have no value. They are dead, and get blanks.
    skipped: Array


class _Patcher:
    """Writes the computed `values` as patches into `folder`, and commits them.

    `base` is the index at which the values are computed.
    """

    def __init__(
        self, handle: Handle, name: str, base: Index, values: ComputedValues, folder: str
    ) -> None:
        self._writer = handle.writer().writer
        self._backend = self._writer.log.backend
        self._table = handle.name
        self._column_name = name
        self._values = values
        self._folder = folder
        self._generation = generation_of(base, self._table)
        # The files of the segments that are known to hold no live step without a value.
        self._checked_files = {entry.file for entry in base.table(self._table).segments}
        self._checked_at = time.monotonic()
        # By segment name: the segment's index entry with the new patch appended. The patch still
        # has the name that it has in `folder`.
        self._patched_entries: dict[str, Segment] = {}
        # The names of the segments whose patch is marked as the last. That patch is copied into the
        # store after all others, so a repair that finds it knows that the others were there.
        self._marked_last: set[str] = set()

    def conflict_error(self, cause: str) -> SchemaError:
        """Return the error for another handle's change that makes the values unusable."""
        return SchemaError(
            f"The column {self._column_name!r} was not written to table {self._table!r}, since "
            f"{cause} meanwhile. Nothing was changed. Stop its other writers, and try again."
        )

    def check_for_conflicts_if_due(self) -> None:
        """Every few seconds, raise if the table has got new steps, a new schema or a restore."""
        if time.monotonic() - self._checked_at < _SECONDS_BETWEEN_LOOKS:
            return
        with self._ignoring_deleted_segments():
            index = self._newest_index()
            for entry in index.table(self._table).segments:
                if entry.file not in self._checked_files:
                    self._read_and_check(index, entry)
        self._checked_at = time.monotonic()

    def commit(self) -> None:
        """Write and commit the patches. Write them again if garbage collection deletes them."""
        for attempt in range(1, _ATTEMPTS_IF_COLLECTED + 1):
            try:
                self._write_and_commit()
                return
            except StorageError as error:
                if error.errno != errno.ENOENT or attempt == _ATTEMPTS_IF_COLLECTED:
                    raise
                self._patched_entries.clear()

    def _write_and_commit(self) -> None:
        """Write the patches that the newest segments lack, and commit. Repeat after a conflict."""
        while True:
            with self._ignoring_deleted_segments(), contextlib.suppress(CommitConflict):
                index = self._newest_index()
                entries = index.table(self._table).segments
                if not entries:
                    raise self.conflict_error("steps were dropped from it")
                for entry in entries:
                    self._ensure_patch(index, entry, is_last=entry is entries[-1])
                patch_paths = [self._patch_path(entry) for entry in entries]
                uncommitted_files.commit(self._writer, patch_paths, self._with_patches)
                return

    def _newest_index(self) -> Index:
        """Flush, and return the newest index. Raises if the table has another generation there."""
        self._writer.flush()
        self._writer.refresh()
        index = self._writer.log.index
        self._require_same_generation(index)
        return index

    def _require_same_generation(self, index: Index) -> None:
        if generation_of(index, self._table) != self._generation:
            raise self.conflict_error(change_since(self._generation, index, self._table))

    @contextlib.contextmanager
    def _ignoring_deleted_segments(self) -> Iterator[None]:
        """End the block quietly if it cannot read a file that the store no longer needs."""
        try:
            yield
        except CorruptionError as error:
            if error.file in self._newest_index().files():
                raise

    def _read_and_check(self, index: Index, entry: Segment) -> _SegmentToPatch:
        """Read a segment's headers and records. Raises if one of its live steps has no value."""
        with contextlib.closing(self._backend.range_reader()) as files:
            ((headers, records),) = encoding.read_records(files, self._backend.location, [entry])
        state = index.table(self._table)
        live = timeslices.live_part(records, state.deleted, state.budgets()[entry.file.name])
        _, live_steps_without_value = self._values.locate(live)
        if live_steps_without_value.any():
            raise self.conflict_error("steps were added to it")
        self._checked_files.add(entry.file)
        return _SegmentToPatch(headers, records, *self._values.locate(records))

    def _ensure_patch(self, index: Index, entry: Segment, *, is_last: bool) -> None:
        """Write a patch for the segment, unless it has one whose mark as the last is right."""
        name = entry.file.name
        if name in self._patched_entries and is_last == (name in self._marked_last):
            return
        self._patched_entries[name] = self._write_patch(index, entry, is_last=is_last)
        if is_last:
            self._marked_last.add(name)
        else:
            self._marked_last.discard(name)

    def _write_patch(self, index: Index, entry: Segment, *, is_last: bool) -> Segment:
        """Write a segment's patch into the folder, and return its index entry with that patch."""
        segment = self._read_and_check(index, entry)
        schema, paths = self._values.schema, self._values.paths
        reward_sums = None
        if schema.rewards in paths:  # New rewards also replace the running sums in the records.
            stops = segment.records["first_step"] + segment.records["length"]
            reward_sums = self._values.reward_sums(segment.episode_indexes, stops)
        new_index = with_schema(index, self._table, schema)
        data, header = encoding.encode_patch(
            encoding.SegmentOrigin(new_index, self._table, order=()),
            schema,
            paths,
            segment.records,
            (partial(self._step_rows, segment), partial(self._next_obs_rows, segment)),
            patches.header_arrays(segment.skipped, reward_sums),
            {"of": entry.file.name, "last": is_last},
        )
        header = replace(header, file=header.file._replace(name=names.new_segment(index.version)))
        write = partial(self._backend.write, f"{self._folder}/{header.file.name}", data)
        with self._writer.reporting("Nothing was changed."):
            self._writer.write_files(write, header.file.size)

        # An earlier patch is dropped once all of its columns have been replaced.
        base_header, *earlier_patches = segment.headers
        patch_headers = [old for old in earlier_patches if patches.columns_in_file(old, schema)]
        patch_headers.append(header)
        patched = patches.apply_patches(
            self._backend.location, [base_header, *patch_headers], schema
        )
        new_entry = encoding.entry_for(patched.header, segment.records, schema)
        return new_entry._replace(patches=tuple(patch.file for patch in patch_headers))

    def _patch_path(self, entry: Segment) -> str:
        """Return the path of the uncommitted patch that we wrote for a segment."""
        return f"{self._folder}/{self._patched_entries[entry.file.name].patches[-1].name}"

    def _with_patches(self, final_names: Mapping[str, str], index: Index) -> Index:
        """Return `index` with the new schema and the patches, under their `final_names`.

        Raises `CommitConflict` if `index` has a segment whose patch is not among them.
        """
        self._require_same_generation(index)
        state = index.table(self._table)
        replacements = {}
        for entry in state.segments:
            patched = self._patched_entries.get(entry.file.name)
            if patched is None or self._patch_path(entry) not in final_names:
                raise CommitConflict
            *earlier_patches, new_patch = patched.patches
            new_patch = new_patch._replace(name=final_names[self._patch_path(entry)])
            replacements[entry.file.name] = [
                patched._replace(dead=entry.dead, patches=(*earlier_patches, new_patch))
            ]
        index = index.with_table(self._table, state.with_replaced(replacements))
        index = with_schema(index, self._table, self._values.schema)
        return replace(index, batches=index.batches + 1)

    def _step_rows(self, segment: _SegmentToPatch, path: str, start: int, stop: int) -> Array:
        """Return a column's values for the segment's rows from `start` up to `stop`."""
        rows = self._blank_rows(path, stop - start)
        records = segment.records
        # For each timeslice: the requested rows for which it has values.
        firsts = np.maximum(records["address"] + segment.skipped, start)
        stops = np.minimum(records["address"] + records["length"], stop)
        row_to_timestep = records["first_step"] - records["address"]
        for n in np.flatnonzero(firsts < stops).tolist():
            rows[firsts[n] - start : stops[n] - start] = self._values.rows(
                path,
                segment.episode_indexes[n],
                firsts[n] + row_to_timestep[n],
                stops[n] + row_to_timestep[n],
            )
        return rows

    def _next_obs_rows(self, segment: _SegmentToPatch, path: str, start: int, stop: int) -> Array:
        """Return the observation after each of the segment's timeslices from `start` to `stop`."""
        rows = self._blank_rows(path, stop - start)
        records = segment.records[start:stop]
        has_values = segment.skipped[start:stop] < records["length"]
        for n in np.flatnonzero(records["has_next_obs"] & has_values).tolist():
            timestep = records["first_step"][n] + records["length"][n]
            episode_index = segment.episode_indexes[start + n]
            row_if_any = self._values.rows(path, episode_index, timestep, timestep + 1)
            rows[n : n + len(row_if_any)] = row_if_any
        return rows

    def _blank_rows(self, path: str, count: int) -> Array:
        column = self._values.schema.columns[path]
        rows = column.layout.empty(count)
        rows[:] = column.blank
        return rows


@contextlib.contextmanager
def _progress_callback(name: str, total: int, progress: Progress | None) -> Iterator[Progress]:
    """Yield the user's `progress`, or else a callback that advances a bar on standard error.

    The bar shows only in a terminal or a notebook.
    """
    if progress is not None:
        yield progress
        return
    import rich.console
    import rich.markup
    import rich.progress

    console = rich.console.Console(stderr=True)
    is_hidden = not (console.is_terminal or console.is_jupyter)
    with rich.progress.Progress(console=console, transient=True, disable=is_hidden) as bar:
        yield partial(bar.advance, bar.add_task(rich.markup.escape(repr(name)), total=total))
