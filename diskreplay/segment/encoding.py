"""How a table's steps and timeslices are laid out in a segment."""

import itertools
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import corruption
from diskreplay.segment import archive, patches, shard, timeslices
from diskreplay.segment.archive import ArrayToWrite, SegmentHeader
from diskreplay.segment.column import Column
from diskreplay.segment.schema import META, Schema
from diskreplay.storage import fields
from diskreplay.storage.backend import Bytes
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import Index, Segment
from diskreplay.storage.index_file import FORMAT
from diskreplay.storage.readable_backend import RangeReader

_BLOCK_BYTES = 8 << 20
_MOST_EPISODE_RANGES = 8
# Of what the index held, a segment repeats only this much for `repair`.
_MOST_DELETED_RANGES = 256
_LARGEST_ATTRIBUTE = 4096
# zstd cannot do better than about 32,768 to 1.
_BEST_RATIO = 1 << 16
_FIELDS = timeslices.STORED.names or ()

# Gives the rows from `start` to `stop` of the column with that path, as they are stored.
RowSource = Callable[[str, int, int], Array]


class StoredArray(NamedTuple):
    """An array of a segment: its `name` there, and the `path` under which it is read."""

    name: str
    path: str
    column: Column
    # Otherwise it has a row for each timeslice.
    is_per_step: bool

    def rows_in(self, entry: Segment) -> int:
        """How many rows it has in that segment."""
        return entry.steps if self.is_per_step else entry.slices


def stored_arrays(schema: Schema) -> list[StoredArray]:
    """The arrays that are not in a segment's header. A leaf of `obs` has two."""
    return [
        StoredArray(f"{group}/{column.path}", path, column.as_stored(), group == "steps")
        for group, columns in (("steps", schema.columns), ("slices", schema.slice_columns))
        for path, column in columns.items()
    ]


@dataclass(frozen=True)
class SegmentOrigin:
    """Whose segment it is. `order` and `flush` are for a repair, should the index be lost.

    `order` sorts it among the others. A flush's segment has the id of its writer, the number of
    its commit, and how many segments that commit has. A transaction's is `staged`: its commit
    also changes what no segment tells.
    """

    index: Index
    table: str
    order: Sequence[int]
    flush: tuple[str, int, int] | None = None
    staged: bool = False


def encode(
    about: SegmentOrigin,
    schema: Schema,
    records: Array,
    step_rows: RowSource,
    slice_rows: RowSource,
) -> tuple[list[Bytes], Segment]:
    """The bytes of a segment, and its entry for the index, which has no name yet."""
    has_next_obs = needs_next_obs(records)
    header_arrays = {f"slices/{field}": records[field] for field in _FIELDS}
    header_arrays["slices/has_next_obs"] = has_next_obs
    if schema.holds_items:
        header_arrays["slices/cost"] = records["cost"]
    if (records["previous_episode"] != timeslices.NOT_STREAMED).any():
        header_arrays["slices/previous_episode"] = records["previous_episode"]
    arrays = _arrays(stored_arrays(schema), records, has_next_obs, step_rows, slice_rows)
    data, header = archive.encode(arrays, header_arrays, _attributes(about, schema, records))
    return data, entry_for(header, records, schema)


def encode_patch(
    about: SegmentOrigin,
    schema: Schema,
    paths: Collection[str],
    records: Array,
    rows: tuple[RowSource, RowSource],
    header_arrays: Mapping[str, Array],
    own: Mapping[str, object],
) -> tuple[list[Bytes], SegmentHeader]:
    """A patch with these columns, for the segment that has `records`. `own` are more attributes."""
    stored = [array for array in stored_arrays(schema) if array.path in paths]
    arrays = _arrays(stored, records, records["has_next_obs"], *rows)
    return archive.encode(arrays, header_arrays, {**_attributes(about, schema, records), **own})


def entry_for(header: SegmentHeader, records: Array, schema: Schema) -> Segment:
    """What the index says of a segment. Its `raw_bytes` leave out lossy frames.

    So they tell the work of merging it, which copies packets without decoding them.
    """
    lossless = {f"steps/{path}" for path in schema.columns.keys() - schema.lossy.keys()}
    steps = int(records["length"].sum())
    return Segment(
        header.file,
        steps,
        len(records),
        sum(place.raw_size for name, place in header.shards.items() if name in lossless),
        sum(place.size for place in header.shards.values()),
        int(records["cost"].sum()) or steps,
        IdRanges.covering(records["episode_id"], _MOST_EPISODE_RANGES).bounds,
    )


def read_records(
    reader: RangeReader, location: str, segments: Sequence[Segment]
) -> list[tuple[list[SegmentHeader], Array]]:
    """Each segment's headers and records, whose addresses count from 0. Reads no step data."""
    read = archive.read_headers(reader, location, [f for entry in segments for f in entry.files])
    found = []
    for entry in segments:
        headers: list[SegmentHeader] = []
        for header, data in itertools.islice(read, len(entry.files)):
            try:
                if not headers:
                    records = _records_of(entry, header, data)
                elif patches.REWARD_SUM in header.shards:
                    records["reward_sum"] = archive.header_array(
                        header, data, patches.REWARD_SUM, records["reward_sum"].dtype, len(records)
                    )
            except ValueError as error:
                raise corruption(location, header.file.name, str(error)) from error
            headers.append(header)
        found.append((headers, records))
    return found


def _records_of(entry: Segment, header: SegmentHeader, data: bytes) -> Array:
    records = records_in(header, data, entry.slices)
    if (records["length"].sum(), records["cost"].sum() or entry.steps) != (entry.steps, entry.cost):
        raise ValueError(f"its timeslices do not describe its {entry.steps} steps")
    return records


def checked_patched_segment(
    location: str, entry: Segment, headers: Sequence[SegmentHeader], schema: Schema
) -> patches.PatchedSegment:
    """Raises unless the segment has a shard of a fitting size for each array of `schema`."""
    header, files = layers = patches.apply_patches(location, headers, schema)
    if ("slices/cost" in header.shards) != schema.holds_items:
        raise corruption(location, entry.file.name, "its columns are not those in the index")
    for array in stored_arrays(schema):
        place = header.shards.get(array.name)
        layout, rows = array.column.layout, array.rows_in(entry)
        if (
            place is None
            or (rows and place.size <= shard.table_size(layout.chunks_for(rows)))
            or place.raw_size > place.size * _BEST_RATIO
            or (not layout.is_variable and place.raw_size != rows * layout.row_bytes)
        ):
            file = files.get(array.path, entry.file.name)
            raise corruption(location, file, f"{array.name} does not hold {rows} rows")
    return layers


def records_in(header: SegmentHeader, data: bytes, count: int) -> Array:
    """The records in a header. Raises ValueError if they are not sound."""
    columns = {
        field: archive.header_array(
            header, data, f"slices/{field}", timeslices.RECORD[field], count
        )
        for field in (*_FIELDS, *(["cost"] if "slices/cost" in header.shards else []))
    }
    counts = [column for column in columns.values() if column.dtype == np.int64]
    lengths = columns["length"]
    if (
        np.bitwise_or.reduce(np.concatenate(counts)).view(np.uint64) >= fields.LARGEST_ID
        or lengths.sum(dtype=np.float64) > fields.MOST_STEPS
        or columns.get("cost", lengths).sum(dtype=np.float64) >= fields.LARGEST_ID
        or ("cost" in columns and min(columns["cost"].min(), lengths.min()) < 1)
        or columns["end"].max() > timeslices.TERMINATED
    ):
        raise ValueError("its timeslices have impossible counts")
    records = timeslices.blank(count)
    if (name := "slices/previous_episode") in header.shards:
        columns["previous_episode"] = archive.header_array(header, data, name, lengths.dtype, count)
    for field, column in columns.items():
        records[field] = column
    records["address"] = lengths.cumsum() - lengths
    records["slice_address"] = np.arange(count)
    return records


def _arrays(
    stored: Sequence[StoredArray],
    records: Array,
    has_next_obs: Array,
    step_rows: RowSource,
    slice_rows: RowSource,
) -> dict[str, ArrayToWrite]:
    def needed_slice_rows(array: StoredArray, path: str, start: int, stop: int) -> Array:
        rows = slice_rows(path, start, stop)
        if path != META:
            rows[~has_next_obs[start:stop]] = array.column.blank
        return rows

    return {
        array.name: _to_write(array, int(records["length"].sum()), step_rows)
        if array.is_per_step
        else _to_write(array, len(records), partial(needed_slice_rows, array))
        for array in stored
    }


def _attributes(about: SegmentOrigin, schema: Schema, records: Array) -> dict[str, object]:
    state = about.index.table(about.table)
    return {
        "format": FORMAT,
        "store_id": about.index.store_id,
        "table": about.table,
        "schema": schema.to_json(),
        "items": schema.holds_items,
        "steps": int(records["length"].sum()),
        "slices": len(records),
        "order": about.order,
        **({"flush": about.flush} if about.flush else {}),
        **({"staged": True} if about.staged else {}),
        "seen": {
            "version": about.index.version,
            "capacity": state.capacity,
            "deleted": state.deleted.pairs()[-_MOST_DELETED_RANGES:],
            "read_features": about.index.read_features,
            "write_features": about.index.write_features,
            "counters": about.index.counters,
            "attributes": {
                name: value
                for name, value in about.index.attributes.items()
                if len(json.dumps(value)) <= _LARGEST_ATTRIBUTE
            },
        },
    }


def _to_write(array: StoredArray, rows: int, read: RowSource) -> ArrayToWrite:
    layout = array.column.layout
    chunk_bytes = layout.chunk_rows * (256 if layout.is_variable else layout.row_bytes)
    size = max(_BLOCK_BYTES // chunk_bytes, 1) * layout.chunk_rows
    if array.column.lossy is not None:  # A block that began within a group would repeat its start.
        size = max(rows, 1)

    def blocks() -> Iterator[Array]:
        for start in range(0, rows, size):
            yield read(array.path, start, min(start + size, rows))

    return ArrayToWrite(array.column.codec, rows, blocks())


def needs_next_obs(records: Array) -> Array:
    """Whether each led to a known observation that no later one of `records` begins with."""
    order = np.argsort(records["episode_id"], kind="stable")
    before, after = order[:-1], order[1:]
    continued = np.zeros(len(records), bool)
    continued[before] = (
        (records["episode_id"][before] == records["episode_id"][after])
        & (records["length"][after] > 0)
        & ~records["jumps"][after]
    )
    needs: Array = records["has_next_obs"] & ~continued
    return needs
