"""Which arrays a table's steps and timeslices become in a segment, and how they are read back.

A table with the columns `obs` and `actions` gives these arrays:

    steps/obs, steps/actions   a row for each step, timeslice after timeslice
    slices/next_obs            a row for each timeslice: the observation after its last step
    slices/meta                a row for each timeslice: its episode's meta
    slices/first_id, ...       in the header: an array for each field of the records

Any other step's `next_obs` is the following row of `steps/obs`, so no observation is stored twice.
`archive.py` packs the arrays into a file.
"""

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
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import Index, Segment
from diskreplay.storage.index_file import FORMAT
from diskreplay.storage.readable_backend import Bytes, RangeReader

# A column is read and encoded in blocks of about this size, which bounds the memory of a merge.
_BLOCK_BYTES = 8 << 20
# For that purpose, a row of text or bytes is assumed to have this size.
_ASSUMED_VARIABLE_ROW_BYTES = 256
# A segment's entry in the index covers its episode ids with at most this many ranges.
_MOST_EPISODE_RANGES = 8
# A segment repeats parts of the index for `repair`: at most this many ranges of deleted episodes,
# and only the attributes whose JSON is at most this long.
_MOST_DELETED_RANGES = 256
_LARGEST_ATTRIBUTE = 4096
# zstd cannot do better than about 32,768 to 1, so a shard that claims more than this is damaged.
_BEST_COMPRESSION_RATIO = 1 << 16
_STORED_FIELDS = timeslices.STORED.names or ()

# Called with a column's path, `start` and `stop`, it returns those rows in their stored form.
RowSource = Callable[[str, int, int], Array]


class StoredArray(NamedTuple):
    """One of a segment's arrays outside the header.

    Attributes:
        name: The array's name in the file, such as "steps/obs" or "slices/next_obs".
        path: The path under which readers ask for its rows. Both of those arrays have "obs".
        column: The column in its stored form, which for a lossy column is packets.
        is_per_step: Whether the array has a row for each step, rather than for each timeslice.
    """

    name: str
    path: str
    column: Column
    is_per_step: bool

    def rows_in(self, entry: Segment) -> int:
        """Return how many rows the array has in the segment with this index entry."""
        return entry.steps if self.is_per_step else entry.slices


def stored_arrays(schema: Schema) -> list[StoredArray]:
    """List the arrays outside the header of a segment with this schema. A leaf of `obs` has two."""
    return [
        StoredArray(f"{group}/{column.path}", path, column.as_stored(), group == "steps")
        for group, columns in (("steps", schema.columns), ("slices", schema.slice_columns))
        for path, column in columns.items()
    ]


@dataclass(frozen=True)
class SegmentOrigin:
    """Where a new segment comes from. Its header keeps this, so that a lost index can be rebuilt.

    Attributes:
        index: The version of the store that the segment's writer knew.
        table: The name of the segment's table.
        order: A key that sorts the segment among the table's other segments.
        flush: For a segment that a flush wrote: the writer's id, the number of the writer's commit,
            and how many segments that commit has.
        staged: Whether a transaction, such as an import, wrote the segment. Such a commit also
            makes changes that no segment records. The name is that of the stored key.
    """

    index: Index
    table: str
    order: Sequence[int]
    flush: tuple[str, int, int] | None = None
    staged: bool = False


def encode(
    origin: SegmentOrigin,
    schema: Schema,
    records: Array,
    step_rows: RowSource,
    slice_rows: RowSource,
) -> tuple[list[Bytes], Segment]:
    """Return the bytes of a new segment, and its entry for the index, without a file name yet.

    `step_rows` gives the rows of the steps of `records`, in their order. `slice_rows` gives the
    rows of `Schema.slice_columns`, one for each record, in arrays that may be overwritten.
    """
    has_next_obs = needs_next_obs(records)
    header_arrays = {f"slices/{field}": records[field] for field in _STORED_FIELDS}
    header_arrays["slices/has_next_obs"] = has_next_obs
    if schema.holds_items:
        header_arrays["slices/cost"] = records["cost"]
    if (records["previous_episode"] != timeslices.NOT_STREAMED).any():
        header_arrays["slices/previous_episode"] = records["previous_episode"]
    arrays = _arrays_to_write(stored_arrays(schema), records, has_next_obs, step_rows, slice_rows)
    data, header = archive.encode(arrays, header_arrays, _attributes(origin, schema, records))
    return data, entry_for(header, records, schema)


def encode_patch(
    origin: SegmentOrigin,
    schema: Schema,
    paths: Collection[str],
    records: Array,
    row_sources: tuple[RowSource, RowSource],
    header_arrays: Mapping[str, Array],
    more_attributes: Mapping[str, object],
) -> tuple[list[Bytes], SegmentHeader]:
    """Return the bytes and the header of a patch with the columns at `paths`.

    `records` are those of the segment that is patched. `row_sources` are `step_rows` and
    `slice_rows`, as `encode` takes them. `more_attributes` are added to the header's usual
    attributes.
    """
    stored = [array for array in stored_arrays(schema) if array.path in paths]
    arrays = _arrays_to_write(stored, records, records["has_next_obs"], *row_sources)
    return archive.encode(
        arrays, header_arrays, {**_attributes(origin, schema, records), **more_attributes}
    )


def entry_for(header: SegmentHeader, records: Array, schema: Schema) -> Segment:
    """Return the index's entry for the segment with this header and these records.

    The entry's `raw_bytes` leave out lossy columns. So they measure the work of merging the
    segment, which copies packets without decoding them.
    """
    lossless = {f"steps/{path}" for path in schema.columns.keys() - schema.lossy.keys()}
    steps = int(records["length"].sum())
    return Segment(
        header.file,
        steps,
        len(records),
        sum(
            shard_location.raw_size
            for name, shard_location in header.shards.items()
            if name in lossless
        ),
        sum(shard_location.size for shard_location in header.shards.values()),
        int(records["cost"].sum()) or steps,
        IdRanges.covering(records["episode_id"], _MOST_EPISODE_RANGES).bounds,
    )


def read_records(
    reader: RangeReader, location: str, segments: Sequence[Segment]
) -> list[tuple[list[SegmentHeader], Array]]:
    """For each segment, read the headers of its files, and its records. Reads no step's values.

    The records' addresses count from 0 in each segment. If a patch replaced the rewards, the
    records have the patch's reward sums.
    """
    all_headers = archive.read_headers(
        reader, location, [file for entry in segments for file in entry.files]
    )
    segments_read = []
    for entry in segments:
        headers: list[SegmentHeader] = []
        for header, data in itertools.islice(all_headers, len(entry.files)):
            try:
                if not headers:  # The segment's own file comes before its patches.
                    records = _records_matching_entry(entry, header, data)
                elif patches.REWARD_SUM in header.shards:
                    records["reward_sum"] = archive.header_array(
                        header, data, patches.REWARD_SUM, records["reward_sum"].dtype, len(records)
                    )
            except ValueError as error:
                raise corruption(location, header.file.name, str(error)) from error
            headers.append(header)
        segments_read.append((headers, records))
    return segments_read


def _records_matching_entry(entry: Segment, header: SegmentHeader, data: bytes) -> Array:
    """Return the records in a header. Raises ValueError if their totals are not the index's."""
    records = records_in(header, data, entry.slices)
    cost = records["cost"].sum() or entry.steps  # Only items have costs of their own.
    if records["length"].sum() != entry.steps or cost != entry.cost:
        raise ValueError(f"its timeslices do not describe its {entry.steps} steps")
    return records


def checked_patched_segment(
    location: str, entry: Segment, headers: Sequence[SegmentHeader], schema: Schema
) -> patches.PatchedSegment:
    """Apply a segment's patches, and check that the result fits `schema` and the index's entry.

    Raises CorruptionError unless each array of `schema` has a shard whose sizes are possible for
    its number of rows.
    """
    patched = patches.apply_patches(location, headers, schema)
    header = patched.header
    if ("slices/cost" in header.shards) != schema.holds_items:
        raise corruption(location, entry.file.name, "its columns are not those in the index")
    for array in stored_arrays(schema):
        shard_location = header.shards.get(array.name)
        layout, rows = array.column.layout, array.rows_in(entry)
        if (
            shard_location is None
            or (rows and shard_location.size <= shard.table_size(layout.chunks_for(rows)))
            or shard_location.raw_size > shard_location.size * _BEST_COMPRESSION_RATIO
            or (not layout.is_variable and shard_location.raw_size != rows * layout.row_bytes)
        ):
            file = patched.files.get(array.path, entry.file.name)
            raise corruption(location, file, f"{array.name} does not hold {rows} rows")
    return patched


def records_in(header: SegmentHeader, data: bytes, count: int) -> Array:
    """Decode the `count` records in a header, whose bytes are `data`.

    Their addresses count from 0. Raises ValueError if they are damaged or impossible.
    """
    cost_field = ["cost"] if "slices/cost" in header.shards else []
    columns = {
        field: archive.header_array(
            header, data, f"slices/{field}", timeslices.RECORD[field], count
        )
        for field in (*_STORED_FIELDS, *cost_field)
    }
    counts = [column for column in columns.values() if column.dtype == np.int64]
    lengths = columns["length"]
    # A count that is negative or too large has a high bit set, and so does the OR of all counts.
    all_bits = np.bitwise_or.reduce(np.concatenate(counts)).view(np.uint64)
    if (
        all_bits >= fields.LARGEST_ID
        or lengths.sum(dtype=np.float64) > fields.MOST_STEPS
        or columns.get("cost", lengths).sum(dtype=np.float64) >= fields.LARGEST_ID
        or ("cost" in columns and min(columns["cost"].min(), lengths.min()) < 1)
        or columns["end"].max() > timeslices.TERMINATED
    ):
        raise ValueError("its timeslices have impossible counts")
    records = timeslices.blank(count)
    name = "slices/previous_episode"
    if name in header.shards:
        columns["previous_episode"] = archive.header_array(header, data, name, lengths.dtype, count)
    for field, column in columns.items():
        records[field] = column
    records["address"] = lengths.cumsum() - lengths
    records["slice_address"] = np.arange(count)
    return records


def _arrays_to_write(
    stored: Sequence[StoredArray],
    records: Array,
    has_next_obs: Array,
    step_rows: RowSource,
    slice_rows: RowSource,
) -> dict[str, ArrayToWrite]:
    """Return the `stored` arrays by name, as `archive.encode` takes them. Reads no rows yet."""

    def needed_slice_rows(array: StoredArray, path: str, start: int, stop: int) -> Array:
        rows = slice_rows(path, start, stop)
        if path != META:  # An observation that is not needed is stored blank, to save space.
            rows[~has_next_obs[start:stop]] = array.column.blank
        return rows

    return {
        array.name: _array_to_write(array, int(records["length"].sum()), step_rows)
        if array.is_per_step
        else _array_to_write(array, len(records), partial(needed_slice_rows, array))
        for array in stored
    }


def _attributes(origin: SegmentOrigin, schema: Schema, records: Array) -> dict[str, object]:
    """Return the attributes for a header. "seen" repeats parts of the index, for `repair`."""
    state = origin.index.table(origin.table)
    return {
        "format": FORMAT,
        "store_id": origin.index.store_id,
        "table": origin.table,
        "schema": schema.to_json(),
        "items": schema.holds_items,
        "steps": int(records["length"].sum()),
        "slices": len(records),
        "order": origin.order,
        **({"flush": origin.flush} if origin.flush else {}),
        **({"staged": True} if origin.staged else {}),
        "seen": {
            "version": origin.index.version,
            "capacity": state.capacity,
            "deleted": state.deleted.pairs()[-_MOST_DELETED_RANGES:],
            "read_features": origin.index.read_features,
            "write_features": origin.index.write_features,
            "counters": origin.index.counters,
            "attributes": {
                name: value
                for name, value in origin.index.attributes.items()
                if len(json.dumps(value)) <= _LARGEST_ATTRIBUTE
            },
        },
    }


def _array_to_write(array: StoredArray, rows: int, read_rows: RowSource) -> ArrayToWrite:
    """Return an array of `rows` rows that calls `read_rows` block by block as it is written."""
    layout = array.column.layout
    chunk_bytes = layout.chunk_rows * (
        _ASSUMED_VARIABLE_ROW_BYTES if layout.is_variable else layout.row_bytes
    )
    block_rows = max(_BLOCK_BYTES // chunk_bytes, 1) * layout.chunk_rows
    if array.column.lossy is not None:
        # One block for all. A block that began within a GOP would repeat that GOP's first packets.
        block_rows = max(rows, 1)

    def blocks() -> Iterator[Array]:
        for start in range(0, rows, block_rows):
            yield read_rows(array.path, start, min(start + block_rows, rows))

    return ArrayToWrite(array.column.codec, rows, blocks())


def needs_next_obs(records: Array) -> Array:
    """For each record, whether a segment of `records` must store the observation after it.

    It need not if that observation is unknown, or if the episode's next timeslice is among
    `records` and begins with that observation.
    """
    # In this order, the timeslices of an episode are neighbours.
    order = np.argsort(records["episode_id"], kind="stable")
    before, after = order[:-1], order[1:]
    is_continued = np.zeros(len(records), bool)
    is_continued[before] = (
        (records["episode_id"][before] == records["episode_id"][after])
        & (records["length"][after] > 0)
        & ~records["jumps"][after]
    )
    needs: Array = records["has_next_obs"] & ~is_continued
    return needs
