"""`Store.add_column`: a patch for each segment, and one commit that lists them all.

The values are computed at one version. Others may merge, evict and delete meanwhile: a segment that
is new at the commit gets its patch then. Only steps that were added have no values.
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
from diskreplay.store.computed_values import Compute, Computed
from diskreplay.store.handle import Handle

Progress = Callable[[int], object]

_CACHE_BYTES = 64_000_000
# So that a run of hours does not learn only at its end that others are writing.
_SECONDS_BETWEEN_LOOKS = 5.0
# A collection without any grace takes staged files too, but the values are still at hand.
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
    """See `Store.add_column`."""
    writer = handle.writer().writer
    writer.flush()
    writer.refresh()
    handle.refuse_items()
    index, backend, folder = writer.log.index, writer.log.backend, uncommitted_files.new_folder()
    if not (total := index.table(handle.name).live):
        raise EmptyError(f"Table {handle.name!r} has no step to compute {name!r} for. Add some.")
    with contextlib.ExitStack() as stack:
        store_reader = StoreReader(Log(backend, index), _CACHE_BYTES, follow=None, is_pinned=True)
        stack.callback(store_reader.release)
        stack.callback(uncommitted_files.discard, backend, folder)
        reader = TableReader(store_reader, handle.name)
        schema, bounds = reader.read(lambda steps: (steps.schema, computed_values.bounds_of(steps)))
        ColumnSelection.named(schema, columns or ())
        keys = computed_values.keys_for(schema, name, replace=replace)
        if any(schema.columns[path].keys[: len(keys)] == keys for path in schema.lossy):
            validation.warn(
                f"The new frames of {name!r} are stored without loss, which takes much more space. "
                "To give them a codec, copy the store with `codecs`."
            )
        values = Computed(schema, keys, **bounds)
        stack.callback(values.close)
        patcher = _Patcher(handle, name, index, values, folder)
        with _showing(name, total, progress) as advance:
            for _ in bounds["ids"]:
                try:
                    episode, has_final_row = reader.read(values.read_next, columns)
                except GoneError:
                    raise patcher.conflict("steps were dropped from it") from None
                advance(values.append(_computed(compute, episode), has_final_row=has_final_row))
                patcher.look_if_due()
        patcher.commit()


def _computed(compute: Callable[[dict[str, Any]], Any], episode: dict[str, Any]) -> Any:
    try:
        return compute(episode)
    except KeyError as error:
        if error.args == ("next_obs",):
            error.add_note(
                "An episode has 'next_obs' only if `columns` takes it in and its final observation "
                "is stored, which many datasets lack. Use the rows of 'obs' from the second on."
            )
        raise


class _Found(NamedTuple):
    """A segment's headers and records; and for each of those, what `Computed.places` gives."""

    headers: list[SegmentHeader]
    records: Array
    places: Array
    skipped: Array


class _Patcher:
    def __init__(
        self, handle: Handle, name: str, base: Index, values: Computed, folder: str
    ) -> None:
        self._writer, self._table = handle.writer().writer, handle.name
        self._name, self._values, self._folder = name, values, folder
        self._backend = self._writer.log.backend
        self._generation = generation_of(base, self._table)
        self._checked = {entry.file for entry in base.table(self._table).segments}
        self._looked_at = time.monotonic()
        # By a segment's name: its entry with the patch, which has its name in the folder.
        self._patched: dict[str, Segment] = {}
        # Those whose patch says that it is the last. It tells a repair that all others were there.
        self._marked: set[str] = set()

    def conflict(self, cause: str) -> SchemaError:
        return SchemaError(
            f"The column {self._name!r} was not written to table {self._table!r}, since {cause} "
            "meanwhile. Nothing was changed. Stop its other writers, and try again."
        )

    def look_if_due(self) -> None:
        if time.monotonic() - self._looked_at >= _SECONDS_BETWEEN_LOOKS:
            with self._skipping_collected():
                for entry in (index := self._newest()).table(self._table).segments:
                    if entry.file not in self._checked:
                        self._find(index, entry)
            self._looked_at = time.monotonic()

    def commit(self) -> None:
        for attempt in range(1, _ATTEMPTS_IF_COLLECTED + 1):
            try:
                self._write_and_commit()
                return
            except StorageError as error:
                if error.errno != errno.ENOENT or attempt == _ATTEMPTS_IF_COLLECTED:
                    raise
                self._patched.clear()

    def _write_and_commit(self) -> None:
        while True:
            with self._skipping_collected(), contextlib.suppress(CommitConflict):
                entries = (index := self._newest()).table(self._table).segments
                if not entries:
                    raise self.conflict("steps were dropped from it")
                for entry in entries:
                    name, is_last = entry.file.name, entry is entries[-1]
                    if name not in self._patched or is_last != (name in self._marked):
                        self._patched[name] = self._patch(index, entry, is_last=is_last)
                        self._marked = self._marked | {name} if is_last else self._marked - {name}
                staged = [self._staged(entry) for entry in entries]
                uncommitted_files.commit(self._writer, staged, self._change)
                return

    def _newest(self) -> Index:
        self._writer.flush()
        self._writer.refresh()
        return self._unchanged(self._writer.log.index)

    def _unchanged(self, index: Index) -> Index:
        if generation_of(index, self._table) != self._generation:
            raise self.conflict(change_since(self._generation, index, self._table))
        return index

    @contextlib.contextmanager
    def _skipping_collected(self) -> Iterator[None]:
        try:
            yield
        except CorruptionError as error:
            if error.file in self._newest().files():
                raise

    def _find(self, index: Index, entry: Segment) -> _Found:
        """Raises if it has live steps that have no values."""
        with contextlib.closing(self._backend.range_reader()) as files:
            ((headers, records),) = encoding.read_records(files, self._backend.location, [entry])
        state = index.table(self._table)
        live = timeslices.live_part(records, state.deleted, state.budgets()[entry.file.name])
        if self._values.places(live)[1].any():
            raise self.conflict("steps were added to it")
        self._checked.add(entry.file)
        return _Found(headers, records, *self._values.places(records))

    def _patch(self, index: Index, entry: Segment, *, is_last: bool) -> Segment:
        found, schema, paths = self._find(index, entry), self._values.schema, self._values.paths
        stops = found.records["first_step"] + found.records["length"]
        sums = self._values.reward_sums(found.places, stops) if schema.rewards in paths else None
        data, header = encoding.encode_patch(
            encoding.SegmentOrigin(with_schema(index, self._table, schema), self._table, ()),
            schema,
            paths,
            found.records,
            (partial(self._step_rows, found), partial(self._slice_rows, found)),
            patches.header_arrays(found.skipped, sums),
            {"of": entry.file.name, "last": is_last},
        )
        header = replace(header, file=header.file._replace(name=names.new_segment(index.version)))
        write = partial(self._backend.write, f"{self._folder}/{header.file.name}", data)
        with self._writer.reporting("Nothing was changed."):
            self._writer.write_files(write, header.file.size)
        base, *earlier = found.headers
        headers = [
            base,
            *(each for each in earlier if patches.columns_in_file(each, schema)),
            header,
        ]
        layers = patches.apply_patches(self._backend.location, headers, schema)
        patched = encoding.entry_for(layers.header, found.records, schema)
        return patched._replace(patches=tuple(each.file for each in headers[1:]))

    def _staged(self, entry: Segment) -> str:
        return f"{self._folder}/{self._patched[entry.file.name].patches[-1].name}"

    def _change(self, copies: Mapping[str, str], index: Index) -> Index:
        state, new = self._unchanged(index).table(self._table), {}
        for entry in state.segments:
            if entry.file.name not in self._patched or self._staged(entry) not in copies:
                raise CommitConflict
            *earlier, own = (patched := self._patched[entry.file.name]).patches
            files = *earlier, own._replace(name=copies[self._staged(entry)])
            new[entry.file.name] = [patched._replace(dead=entry.dead, patches=files)]
        index = index.with_table(self._table, state.with_replaced(new))
        index = with_schema(index, self._table, self._values.schema)
        return replace(index, batches=index.batches + 1)

    def _step_rows(self, found: _Found, path: str, start: int, stop: int) -> Array:
        rows, records = self._blank(path, stop - start), found.records
        firsts = np.maximum(records["address"] + found.skipped, start)
        stops = np.minimum(records["address"] + records["length"], stop)
        shifts = records["first_step"] - records["address"]
        for n in np.flatnonzero(firsts < stops).tolist():
            own = self._values.rows(
                path, found.places[n], firsts[n] + shifts[n], stops[n] + shifts[n]
            )
            rows[firsts[n] - start : stops[n] - start] = own
        return rows

    def _slice_rows(self, found: _Found, path: str, start: int, stop: int) -> Array:
        rows, records = self._blank(path, stop - start), found.records[start:stop]
        needed = records["has_next_obs"] & (found.skipped[start:stop] < records["length"])
        for n in np.flatnonzero(needed).tolist():
            after = records["first_step"][n] + records["length"][n]
            own = self._values.rows(path, found.places[start + n], after, after + 1)
            rows[n : n + len(own)] = own
        return rows

    def _blank(self, path: str, count: int) -> Array:
        rows = (column := self._values.schema.columns[path]).layout.empty(count)
        rows[:] = column.blank
        return rows


@contextlib.contextmanager
def _showing(name: str, total: int, progress: Progress | None) -> Iterator[Progress]:
    """Without a callback, a bar on standard error, where that is a terminal or a notebook."""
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
