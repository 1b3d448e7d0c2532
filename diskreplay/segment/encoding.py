"""How a table's steps and timeslices are laid out in a segment."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from diskreplay._arrays import Array
from diskreplay.errors import corruption
from diskreplay.segment import archive, shard
from diskreplay.segment import timeslices as slices
from diskreplay.segment.archive import Header, Source
from diskreplay.segment.buffer import Buffer
from diskreplay.segment.column import TEXT_LAYOUT, Column
from diskreplay.segment.schema import Schema
from diskreplay.storage import fields
from diskreplay.storage.backend import Bytes, RangeReader
from diskreplay.storage.index import Index, Segment
from diskreplay.storage.index_file import FORMAT
from diskreplay.storage.ranges import IdRanges

META = Column(("meta",), TEXT_LAYOUT, "json")

_BLOCK_BYTES = 8 << 20
_MOST_EPISODE_RANGES = 8
# Of what the index held, a segment repeats only this much for `repair`.
_MOST_DELETED_RANGES = 256
_LARGEST_ATTRIBUTE = 4096
# zstd cannot do better than about 32,768 to 1.
_BEST_RATIO = 1 << 16
_FIELDS = slices.STORED.names or ()

# Gives rows `start` to `stop` of the column with that number; the meta follows the last column.
RowSource = Callable[[int, int, int], Array]


def steps_path(column: Column) -> str:
    """The array with a column's row for each step."""
    return f"steps/{column.path}"


def slots_path(column: Column) -> str:
    """The array with a row for each timeslice: for its meta, or a leaf of its next observation."""
    return f"slices/{column.path}"


def slot_columns(schema: Schema) -> dict[int, Column]:
    """The columns with a row a timeslice, by the number under which they are read."""
    return {**dict(zip(schema.obs, schema.next_columns, strict=True)), len(schema.columns): META}


@dataclass(frozen=True)
class About:
    """Whose segment it is. `order` sorts it among the others, should the index be lost."""

    index: Index
    table: str
    order: Sequence[int]


def encode(
    about: About, schema: Schema, records: Array, step_rows: RowSource, slot_rows: RowSource
) -> tuple[list[Bytes], Segment]:
    """The bytes of a segment, and its entry for the index, which has no name yet."""
    steps = int(records["length"].sum())
    needs_next_obs = records["has_next_obs"] & ~_is_continued(records)

    def known_slot_rows(number: int, start: int, stop: int) -> Array:
        rows = slot_rows(number, start, stop)
        if number < len(schema.columns):
            rows[~needs_next_obs[start:stop]] = schema.columns[number].blank
        return rows

    arrays = {
        steps_path(column): _source(column, number, steps, step_rows)
        for number, column in enumerate(schema.columns)
    }
    for number, column in slot_columns(schema).items():
        arrays[slots_path(column)] = _source(column, number, len(records), known_slot_rows)
    header_arrays = {f"slices/{field}": records[field] for field in _FIELDS}
    header_arrays["slices/has_next_obs"] = needs_next_obs
    if schema.holds_items:
        header_arrays["slices/cost"] = records["cost"]
    state = about.index.table(about.table)
    attributes = {
        "format": FORMAT,
        "store_id": about.index.store_id,
        "table": about.table,
        "schema": schema.to_json(),
        "items": schema.holds_items,
        "steps": steps,
        "slices": len(records),
        "order": about.order,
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
    data, header = archive.encode(arrays, header_arrays, attributes)
    return data, entry_for(header, records)


def entry_for(header: Header, records: Array) -> Segment:
    """What the index says of a segment."""
    steps = int(records["length"].sum())
    return Segment(
        header.file,
        steps,
        len(records),
        sum(place.raw_size for path, place in header.shards.items() if path.startswith("steps/")),
        sum(place.size for place in header.shards.values()),
        int(records["cost"].sum()) or steps,
        IdRanges.covering(records["episode_id"], _MOST_EPISODE_RANGES).bounds,
    )


def encode_buffer(about: About, buffer: Buffer) -> tuple[list[Bytes], Segment]:
    """The segment for all that is in `buffer`."""
    records = slices.merged(buffer.records)
    slots = records["slot"] - buffer.first_slot
    return encode(
        about,
        buffer.schema,
        records,
        lambda number, start, stop: buffer.parts(number)[0][1][start:stop],
        lambda number, start, stop: buffer.parts(number)[-1][1][slots[start:stop]],
    )


def read_catalogs(
    reader: RangeReader, location: str, segments: Sequence[Segment]
) -> list[tuple[Header, Array]]:
    """Each segment's header and records, whose addresses count from 0. Reads no step data."""
    headers = archive.read_headers(reader, location, [entry.file for entry in segments])
    catalogs = []
    for entry, (header, data) in zip(segments, headers, strict=True):
        try:
            records = records_in(header, data, entry.slices)
            if (records["length"].sum(), records["cost"].sum() or entry.steps) != (
                entry.steps,
                entry.cost,
            ):
                raise ValueError(f"its timeslices do not describe its {entry.steps} steps")
            catalogs.append((header, records))
        except ValueError as error:
            raise corruption(location, entry.file.name, str(error)) from error
    return catalogs


def check_shards(location: str, entry: Segment, header: Header, schema: Schema) -> None:
    """Raise unless the segment has a shard of a fitting size for each array of `schema`."""
    has_costs = "slices/cost" in header.shards
    if header.attributes.get("schema") != schema.to_json() or has_costs != schema.holds_items:
        raise corruption(location, entry.file.name, "its columns are not those in the index")
    arrays = [(steps_path(column), column, entry.steps) for column in schema.columns]
    arrays += [
        (slots_path(column), column, entry.slices) for column in slot_columns(schema).values()
    ]
    for path, column, rows in arrays:
        place, layout = header.shards.get(path), column.layout
        if (
            place is None
            or (rows and place.size <= shard.table_size(layout.chunks_for(rows)))
            or place.raw_size > place.size * _BEST_RATIO
            or (not layout.is_text and place.raw_size != rows * layout.row_bytes)
        ):
            raise corruption(location, entry.file.name, f"{path} does not hold {rows} rows")


def records_in(header: Header, data: bytes, count: int) -> Array:
    """The records in a header. Raises ValueError if they are not sound."""
    columns = {
        field: archive.header_array(header, data, f"slices/{field}", slices.RECORD[field], count)
        for field in (*_FIELDS, *(["cost"] if "slices/cost" in header.shards else []))
    }
    counts = [column for column in columns.values() if column.dtype == np.int64]
    lengths = columns["length"]
    if (
        np.bitwise_or.reduce(np.concatenate(counts)).view(np.uint64) >= fields.LARGEST_ID
        or lengths.sum(dtype=np.float64) > fields.MOST_STEPS
        or columns.get("cost", lengths).sum(dtype=np.float64) >= fields.LARGEST_ID
        or ("cost" in columns and min(columns["cost"].min(), lengths.min()) < 1)
        or columns["end"].max() > slices.TERMINATED
    ):
        raise ValueError("its timeslices have impossible counts")
    records = np.zeros(count, slices.RECORD)
    for field, column in columns.items():
        records[field] = column
    records["address"] = lengths.cumsum() - lengths
    records["slot"] = np.arange(count)
    return records


def _source(column: Column, number: int, rows: int, read: RowSource) -> Source:
    layout = column.layout
    chunk_bytes = layout.chunk_rows * (256 if layout.is_text else layout.row_bytes)
    size = max(_BLOCK_BYTES // chunk_bytes, 1) * layout.chunk_rows

    def blocks() -> Iterator[Array]:
        for start in range(0, rows, size):
            yield read(number, start, min(start + size, rows))

    return Source(column.codec, rows, blocks())


def _is_continued(records: Array) -> Array:
    """Whether a later one of `records` begins with the observation that this one led to."""
    order = np.argsort(records["episode_id"], kind="stable")
    before, after = order[:-1], order[1:]
    continued = np.zeros(len(records), bool)
    continued[before] = (
        (records["episode_id"][before] == records["episode_id"][after])
        & (records["length"][after] > 0)
        & ~records["jumps"][after]
    )
    return continued
