"""An overlay file's header: whose values the file holds, and where each column's rows lie.

A column divides all step ids into *blocks* of equal length. A block that has had an update owns an
*extent*: a range of the file with a record for each of the block's ids. Records that were never
written are holes in the file, so gaps between ids take no disk.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.sampling.priorities.range_map import RangeMap
from diskreplay.segment import column_json
from diskreplay.segment.column import Column
from diskreplay.storage import ancestry, fields, index_file
from diskreplay.storage.index import Index, Reservation

# Extents and headers begin at multiples of this.
ALIGNMENT = 4096
# What follows each row. `stamp` is the step's id plus 1, so that a hole has no step's stamp.
TRAILER = np.dtype([("stamp", "<i8"), ("checksum", "<u4")])

# The live steps take about this many extents. More extents would make the header longer, and fewer
# would make the file's length follow the live steps less closely.
_WANTED_EXTENTS = 32
_SMALLEST_EXTENT = 64 << 10
_LARGEST_EXTENT = 64 << 20


def aligned(size: int) -> int:
    """Round a size up to a multiple of `ALIGNMENT`."""
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class PlacedColumn:
    """One of an overlay's columns, and where its extents are.

    Attributes:
        column: The keys, the dtype and the shape.
        block_length: How many ids a block has. An id's block is `id // block_length`.
        extents: By block: the offset of its extent in the file.
    """

    column: Column
    block_length: int
    extents: Mapping[int, int]

    @classmethod
    def for_steps(cls, column: Column, step_count: int) -> "PlacedColumn":
        """Return a column without extents, whose blocks suit a table of that many steps."""
        size = cls(column, 1, {}).record_bytes
        length = max(step_count // _WANTED_EXTENTS, _SMALLEST_EXTENT // size)
        return cls(column, max(min(length, _LARGEST_EXTENT // size), 1), {})

    @property
    def record_bytes(self) -> int:
        """The bytes that one step takes in the file."""
        return self.column.layout.row_bytes + TRAILER.itemsize

    @property
    def extent_bytes(self) -> int:
        """The size of each extent."""
        return aligned(self.block_length * self.record_bytes)

    def missing_blocks(self, ids: Array) -> set[int]:
        """Return the blocks of these ids that have no extent."""
        return set((ids // self.block_length).tolist()).difference(self.extents)

    def ids(self) -> RangeMap:
        """Return the ids of each block that has an extent, with the block as their value."""
        blocks = np.array(list(self.extents), np.int64)
        lengths = np.full(len(blocks), self.block_length)
        return RangeMap.of(blocks * self.block_length, lengths, blocks)

    def byte_ranges_without(self, kept: RangeMap) -> Iterable[tuple[int, int]]:
        """Yield the start and the stop of each part of an extent that holds no `kept` id."""
        starts, stops, _ = self.ids().without(kept)
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            block, index = divmod(start, self.block_length)
            is_at_end = stop % self.block_length == 0
            end = self.extent_bytes if is_at_end else (index + stop - start) * self.record_bytes
            yield self.extents[block] + index * self.record_bytes, self.extents[block] + end

    def only_for(self, kept: RangeMap) -> "PlacedColumn":
        """Return the column without the extents that hold no `kept` id."""
        blocks = set(self.ids().intersection(kept).values.astype(np.int64).tolist())
        return replace(self, extents={block: self.extents[block] for block in blocks})


@dataclass(frozen=True)
class Header:
    """All that an overlay's file says apart from its rows.

    Attributes:
        id: The file's random id.
        name: The overlay's name, or "" if it has none.
        store_id: The id of the store whose steps the rows belong to.
        location: Where that store was when `next_step_id` last rose.
        next_step_id: All rows have lower ids. The store had given those out.
        reservations: To which writers it had given them, which reveals a diverged copy.
        columns: The columns by path. None is ever removed or changed, except in its extents.
    """

    id: str
    name: str
    store_id: str
    location: str
    next_step_id: int
    reservations: tuple[Reservation, ...]
    columns: Mapping[str, PlacedColumn]

    def extents(self) -> list[tuple[int, int]]:
        """Return the start and the stop of every extent."""
        return [
            (offset, offset + placed.extent_bytes)
            for placed in self.columns.values()
            for offset in placed.extents.values()
        ]

    def other_owner(self, newest: Index, table: str) -> str | None:
        """Describe the store that the rows are for, unless it is the one with this index.

        `newest` must have been loaded after this header.
        """
        state = newest.table(table)
        if self.store_id != newest.store_id:
            return "another store"
        if self.next_step_id > state.next_step_id or not ancestry.reservations_agree(
            self.reservations, state.reservations
        ):
            return "a copy of this store that has given its step ids to other steps"
        return None

    def encode(self) -> bytes:
        """Return the header as sealed JSON."""
        columns = [
            {
                "keys": placed.column.keys,
                "column": column_json.encode(placed.column),
                "block_length": placed.block_length,
                "extents": list(placed.extents.items()),
            }
            for placed in self.columns.values()
        ]
        reservations = ancestry.owners_as_json(self.reservations)
        return index_file.seal(vars(self) | {"reservations": reservations, "columns": columns})

    @classmethod
    def decode(cls, data: bytes) -> "Header":
        """Parse the result of `encode`. Raises one of `fields.MALFORMED` if it is damaged."""
        content = index_file.unseal(data)
        columns = map(_decode_column, content["columns"])
        return cls(
            id=fields.text(content["id"]),
            name=fields.text(content["name"]),
            store_id=fields.text(content["store_id"]),
            location=fields.text(content["location"]),
            next_step_id=fields.count(content["next_step_id"]),
            reservations=ancestry.reservations_from_json(content["reservations"]),
            columns={placed.column.path: placed for placed in columns},
        )


def _decode_column(entry: Mapping[str, Any]) -> PlacedColumn:
    keys = tuple(key if type(key) is int else fields.text(key) for key in entry["keys"])
    column = column_json.decode(keys, entry["column"])
    block_length = fields.count(entry["block_length"], _LARGEST_EXTENT)
    is_plain = column.encoding == "raw" and column.lossy is None
    if not (keys and block_length and is_plain and column.layout.row_bytes <= fields.LARGEST_STEP):
        raise ValueError(f"impossible column {column.path!r:.60}")
    extents = {
        fields.count(block, fields.LARGEST_ID // block_length): fields.count(offset)
        for block, offset in entry["extents"]
    }
    return PlacedColumn(column, block_length, extents)
