"""A table's segments written anew: some of its episodes and columns, perhaps with other codecs."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util import nested
from diskreplay._util.arrays import Array, objects
from diskreplay.errors import SchemaError
from diskreplay.kernels import spread
from diskreplay.read.row_reader import RowReader, uncached_reader
from diskreplay.segment import encoding, timeslices
from diskreplay.segment.column import Column, infer_column
from diskreplay.segment.frames.options import Codecs
from diskreplay.segment.paths import leaves, pruned
from diskreplay.segment.schema import TERMINATEDS, Schema, stored_schema
from diskreplay.storage.index import Index, Segment
from diskreplay.storage.labels import Labels
from diskreplay.storage.readable_backend import Bytes, ReadableBackend
from diskreplay.write import compaction

# Of the frames that are decoded for one segment.
_FRAME_BYTES = 128 << 20


class Choice(NamedTuple):
    """The checked arguments of `copy`. `episodes` rise."""

    episodes: Array | None
    columns: list[str] | None
    codecs: Codecs

    @property
    def is_made(self) -> bool:
        """Whether anything is left out or changed."""
        return self.episodes is not None or self.columns is not None or bool(self.codecs)


EVERYTHING = Choice(None, None, {})


def schema_for(old: Schema, choice: Choice) -> Schema:
    """That of the copy. It has no patches, and so no revisions."""
    names = old.tree if choice.columns is None else choice.columns
    stored = [keys for keys in old.keys_of(names) if keys[0] in old.tree]
    tree: Any = pruned(old.tree, stored)
    if not (paths := leaves(tree)):
        raise SchemaError(f"columns must name at least one stored column, got {choice.columns}.")
    if None in nested.leaves(tree):
        raise SchemaError("A copy cannot leave out some members of a tuple. Name all of it.")
    if old.terminateds is not None:  # Or exports and learners would bootstrap past terminal states.
        paths = leaves(tree := pruned(old.tree, [*stored, (TERMINATEDS,)]))
    columns = [replace(old.columns[path], revision="") for path in paths]
    new = Schema(tree, columns, items=old.holds_items)
    changed = {}
    for path, options in new.codecs_by_path(choice.codecs).items():
        column = new.columns[path]
        if options != (column.lossy and column.lossy.options):
            changed[path] = _lossless(column) if options is None else column.with_codec(options)
            if (codec := changed[path].frame_codec) is not None:
                codec.try_encoding()
    return new.with_columns(changed)


def segments(
    backend: ReadableBackend,
    index: Index,
    table: str,
    choice: Choice,
    schema: Schema,
    draft: Index,
    labels: Labels,
) -> Iterator[tuple[list[Bytes], Segment]]:
    """The bytes and the entry of each segment of the copy, whose index is `draft`."""
    state, old = index.table(table), stored_schema(backend.location, index, table)
    recoded = [p for p, c in schema.columns.items() if not _is_stored_alike(c, old.columns[p])]
    budgets, numbers = state.budgets(), itertools.count()
    for run in compaction.full_size_merges(state):
        with uncached_reader(backend, old) as reader:
            parts = [
                timeslices.live_part(records, state.deleted, budgets[entry.file.name])
                for entry, records in zip(run, reader.attach(run), strict=True)
            ]
            records = timeslices.joined(parts)
            if choice.episodes is not None:
                records = records[np.isin(records["episode_id"], choice.episodes)]
            if not schema.obs:
                records["has_next_obs"] = records["jumps"] = False
            if schema.rewards is None:
                records["reward_sum"] = 0
            for own in _pieces(records, _FRAME_BYTES // max(old.row_bytes(recoded), 1) + 1):
                about = encoding.SegmentOrigin(draft, table, (0, next(numbers)))
                yield _encoded(about, schema, reader, own, recoded, labels)


def _encoded(
    about: encoding.SegmentOrigin,
    schema: Schema,
    reader: RowReader,
    records: Array,
    recoded: list[str],
    labels: Labels,
) -> tuple[list[Bytes], Segment]:
    packed, step_rows, slice_rows = compaction.repacked(reader, records, labels)
    steps, slices = {}, {}
    for path in recoded:
        column, needed = schema.columns[path], packed["has_next_obs"]
        (frames,) = reader.gather([path], spread(records["address"], records["length"]))
        steps[path] = _stored(column, frames, packed["length"])
        if path in schema.obs:
            (frames,) = reader.gather([path], packed["slice_address"][needed])
            layout = column.as_stored().layout
            slices[path] = (
                objects([b""] * len(packed), len(packed))
                if column.lossy
                else layout.empty(len(packed))
            )
            slices[path][needed] = _stored(column, frames, np.ones(len(frames), np.int64))
    return encoding.encode(
        about,
        schema,
        packed,
        lambda path, *rows: steps[path][slice(*rows)] if path in steps else step_rows(path, *rows),
        lambda path, *rows: (
            slices[path][slice(*rows)] if path in slices else slice_rows(path, *rows)
        ),
    )


def _stored(column: Column, frames: Array, lengths: Array) -> Array:
    return (
        frames if column.frame_codec is None else column.frame_codec.encode_ranges(frames, lengths)
    )


def _pieces(records: Array, most_steps: int) -> Iterator[Array]:
    """The records in runs of at most so many steps. A timeslice is cut where it must be."""
    while (stops := records["length"].cumsum()).size and stops[-1] > most_steps:
        count = int(stops.searchsorted(most_steps, "right")) + 1
        head, rest = records[:count].copy(), int(stops[count - 1]) - most_steps
        taken = np.zeros(len(records) - count + 1, np.int64)
        taken[0] = head["length"][-1] = head["length"][-1] - rest
        head["end"][-1], head["has_next_obs"][-1] = timeslices.OPEN, False
        yield head if taken[0] else head[:-1]
        records = timeslices.without_first(records[count - 1 :], taken)
    if len(records):
        yield records


def _lossless(column: Column) -> Column:
    frame = np.zeros(column.layout.shape, column.layout.dtype)
    return infer_column(column.keys, frame, one_step=True, is_rewards=False)


def _is_stored_alike(new: Column, old: Column) -> bool:
    return (new.lossy and new.lossy.options) == (old.lossy and old.lossy.options)
