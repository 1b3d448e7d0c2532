"""Encodes the segments of a copy: some of a table's episodes and columns, maybe with other codecs.

A column whose codec changes is *recoded*: its frames are decoded and encoded again. All other
columns are copied as a merge copies them, so lossy frames keep their bytes.
"""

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

# About the most bytes of frames that are decoded for one segment, when columns are recoded.
_FRAME_BYTES = 128 << 20


class CopyChoice(NamedTuple):
    """The checked arguments of `copy`. `episodes` has rising ids. None stands for all."""

    episodes: Array | None
    columns: list[str] | None
    codecs: Codecs

    @property
    def changes_anything(self) -> bool:
        """Whether the user has chosen episodes, columns or codecs."""
        return self.episodes is not None or self.columns is not None or bool(self.codecs)


EVERYTHING = CopyChoice(None, None, {})


def schema_for(old: Schema, choice: CopyChoice) -> Schema:
    """Return the schema of the copy. Raises if the chosen columns or codecs cannot be stored."""
    chosen = old.tree if choice.columns is None else choice.columns
    stored_keys = [keys for keys in old.keys_of(chosen) if keys[0] in old.tree]
    tree: Any = pruned(old.tree, stored_keys)
    if not leaves(tree):
        raise SchemaError(f"columns must name at least one stored column, got {choice.columns}.")
    if None in nested.leaves(tree):  # `pruned` puts None for a member that a tuple lacks.
        raise SchemaError("A copy cannot leave out some members of a tuple. Name all of it.")
    # Without `terminateds`, exports and learners would bootstrap past terminal states.
    if old.terminateds is not None:
        tree = pruned(old.tree, [*stored_keys, (TERMINATEDS,)])
    # A column's revision tells which patch holds it, and the copy has no patches.
    columns = [replace(old.columns[path], revision="") for path in leaves(tree)]
    new = Schema(tree, columns, items=old.holds_items)
    recoded = {}
    for path, options in new.codecs_by_path(choice.codecs).items():
        column = new.columns[path]
        if options != _lossy_options(column):
            recoded[path] = _as_lossless(column) if options is None else column.with_codec(options)
            codec = recoded[path].frame_codec
            if codec is not None:
                codec.try_encoding()  # Fail now, before the target is touched.
    return new.with_columns(recoded)


def encode_segments(
    source: ReadableBackend,
    source_index: Index,
    table: str,
    choice: CopyChoice,
    schema: Schema,
    draft: Index,
    labels: Labels,
) -> Iterator[tuple[list[Bytes], Segment]]:
    """Yield the bytes and the index entry of each segment of the copy of `table`.

    `schema` and `draft` are the copy's schema and index. Meta that `labels` replace is left out.
    """
    state = source_index.table(table)
    old = stored_schema(source.location, source_index, table)
    recoded = [
        path
        for path, column in schema.columns.items()
        if _lossy_options(column) != _lossy_options(old.columns[path])
    ]
    most_steps = _FRAME_BYTES // max(old.row_bytes(recoded), 1) + 1
    budgets = state.budgets()
    segment_numbers = itertools.count()
    for inputs in compaction.full_size_merges(state):
        with uncached_reader(source, old) as reader:
            live_by_segment = [
                timeslices.live_part(records, state.deleted, budgets[entry.file.name])
                for entry, records in zip(inputs, reader.attach(inputs), strict=True)
            ]
            records = timeslices.joined(live_by_segment)
            if choice.episodes is not None:
                records = records[np.isin(records["episode_id"], choice.episodes)]
            # Clear what the records say about columns that the copy lacks. `jumps` marks a
            # discontinuity: an obs that is not the previous step's next_obs.
            if not schema.obs:
                records["has_next_obs"] = records["jumps"] = False
            if schema.rewards is None:
                records["reward_sum"] = 0
            for segment_records in _split_records(records, most_steps):
                # A flush's order starts with a version, so the 0 sorts these before later flushes.
                origin = encoding.SegmentOrigin(draft, table, order=(0, next(segment_numbers)))
                yield _encode_segment(origin, schema, reader, segment_records, recoded, labels)


def _encode_segment(
    origin: encoding.SegmentOrigin,
    schema: Schema,
    reader: RowReader,
    records: Array,
    recoded: list[str],
    labels: Labels,
) -> tuple[list[Bytes], Segment]:
    """Encode one segment with the steps of `records`, which are at the addresses of `reader`."""
    packed, copied_step_rows, copied_slice_rows = compaction.repacked(reader, records, labels)
    # For each recoded column: a row for each step; and for an observation, also a row for each
    # timeslice, with the observation that its last step led to.
    recoded_steps, recoded_next_obs = {}, {}
    has_next_obs = packed["has_next_obs"]
    for path in recoded:
        column = schema.columns[path]
        (frames,) = reader.gather([path], spread(records["address"], records["length"]))
        recoded_steps[path] = _encode_frames(column, frames, packed["length"])
        if path in schema.obs:
            (frames,) = reader.gather([path], packed["slice_address"][has_next_obs])
            if column.lossy:
                rows = objects([b""] * len(packed), len(packed))
            else:
                rows = column.as_stored().layout.empty(len(packed))
            rows[has_next_obs] = _encode_frames(column, frames, np.ones(len(frames), np.int64))
            recoded_next_obs[path] = rows

    def step_rows(path: str, start: int, stop: int) -> Array:
        if path in recoded_steps:
            return recoded_steps[path][start:stop]
        return copied_step_rows(path, start, stop)

    def slice_rows(path: str, start: int, stop: int) -> Array:
        if path in recoded_next_obs:
            return recoded_next_obs[path][start:stop]
        return copied_slice_rows(path, start, stop)

    return encoding.encode(origin, schema, packed, step_rows, slice_rows)


def _encode_frames(column: Column, frames: Array, lengths: Array) -> Array:
    """Return the rows to store: packets for a lossy column, and otherwise the frames themselves.

    `lengths` divides the frames into sequences, each of which is encoded by itself.
    """
    return (
        frames if column.frame_codec is None else column.frame_codec.encode_ranges(frames, lengths)
    )


def _split_records(records: Array, most_steps: int) -> Iterator[Array]:
    """Yield the records in parts of at most `most_steps` steps, cutting timeslices if need be."""
    while records["length"].sum() > most_steps:
        stops = records["length"].cumsum()
        # This is the first record that does not fit whole, and these of its steps do fit.
        cut = int(stops.searchsorted(most_steps, "right"))
        fitting_steps = most_steps - int(stops[cut] - records["length"][cut])
        part = records[: cut + 1].copy()
        part["length"][-1] = fitting_steps
        part["end"][-1], part["has_next_obs"][-1] = timeslices.OPEN, False
        yield part if fitting_steps else part[:-1]
        done_steps = np.zeros(len(records) - cut, np.int64)
        done_steps[0] = fitting_steps
        records = timeslices.without_first(records[cut:], done_steps)
    if len(records):
        yield records


def _as_lossless(column: Column) -> Column:
    """Return the column that a first add of such frames would make, without a lossy codec."""
    frame = np.zeros(column.layout.shape, column.layout.dtype)
    return infer_column(column.keys, frame, one_step=True, is_rewards=False)


def _lossy_options(column: Column) -> object:
    """Return the options of the column's lossy codec, or None if it is lossless."""
    return None if column.lossy is None else column.lossy.options
