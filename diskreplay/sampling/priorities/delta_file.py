"""Encodes and decodes a file of saved priorities, which holds a header and a `Delta`.

The header is a line of JSON. Then come *tables*, which here are compressed columns of 8-byte
numbers: one for the dropped ranges, one for the added ranges, and one for each block of updates.
Ids are stored as differences, which compress well. docs/format.md has the details.
"""

import functools
import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numcodecs import Zstd

from diskreplay._util.arrays import Array
from diskreplay.sampling.priorities import delta, snapshot
from diskreplay.sampling.priorities.delta import Delta, UpdateBlock
from diskreplay.sampling.priorities.range_map import RangeMap
from diskreplay.storage import ancestry, fields, index_file
from diskreplay.storage.index import Reservation

_FORMAT = 2
_ZSTD = Zstd(level=1)
# A table begins with its number of rows and the size of its compressed bytes.
_TABLE_START = struct.Struct("<II")
# A file that claims more ranges than this counts as damaged.
_MOST_RANGES = 1 << 27


class SaveHeader(NamedTuple):
    """A file's first line. The names of the fields are the stored keys.

    Attributes:
        number: The number of the newest save that the file holds.
        id: The random id of that save, by which a saver recognizes its own file.
        series: A random name that is the same in all files that build on one complete save.
            It is empty in format 1.
        highest: The highest priority so far.
        store_id: The store that the priorities belong to. Only a complete save has it.
        name: The name that the priorities are saved under. Only a complete save has it.
        reservations: The table's reservations of ids, if the file lies outside the store. They
            tell the store from a copy that has since given the same ids to other steps.
    """

    number: int
    id: str
    series: str
    highest: float
    store_id: str | None = None
    name: str = ""
    reservations: tuple[Reservation, ...] = ()


def encode(header: SaveHeader, changes: Delta) -> Iterator[bytes]:
    """Yield the bytes of the file, one table at a time."""
    content = {"format": _FORMAT, **header._asdict()}
    if not changes.is_complete:
        del content["store_id"], content["name"]
    if not header.reservations:
        del content["reservations"]
    ranges = map(_encode_ranges, (changes.dropped, changes.added))
    blocks = (_encode_table(np.diff(ids, prepend=0), values) for ids, values in changes.updates())
    return snapshot.with_header_and_checksum(content, itertools.chain(ranges, blocks))


def decode(data: bytes, number: int) -> tuple[SaveHeader, Delta]:
    """Decode a file of either format, whose name says that its newest save is `number`.

    Damage raises one of `fields.MALFORMED`: either here, or when the delta's updates are read.
    """
    header_size = data.find(b"\n") + 1
    content = index_file.unseal(data[:header_size])
    if content["format"] != _FORMAT:
        saved = snapshot.decode(data)
        header = SaveHeader(number, "", "", saved.highest, saved.store_id, saved.name)
        return header, delta.from_snapshot(saved)
    if content["number"] != number:
        raise ValueError(f"it holds save {content['number']!r:.20}")
    highest = float(content["highest"])
    if not 0 <= highest < np.inf:
        raise ValueError("its highest priority is negative or not finite")
    header = SaveHeader(number, fields.text(content["id"]), fields.text(content["series"]), highest)
    reservations = ancestry.reservations_from_json(content.get("reservations", ()))
    header = header._replace(reservations=reservations)
    is_complete = "store_id" in content
    if is_complete:
        store_id, name = fields.text(content["store_id"]), fields.text(content["name"])
        header = header._replace(store_id=store_id, name=name)
    dropped, added, *blocks = _split_tables(snapshot.checked_body(data, header_size))
    updates = functools.partial(_decode_updates, blocks)
    return header, Delta(_decode_ranges(dropped), _decode_ranges(added), updates, is_complete)


class _EncodedTable(NamedTuple):
    rows: int
    compressed: memoryview


def _encode_ranges(ranges: RangeMap) -> bytes:
    """Encode each range as the gap after the range before it, its length, and its value."""
    gaps = ranges.starts - np.append(0, ranges.stops)[:-1]
    return _encode_table(gaps, ranges.lengths, ranges.values)


def _encode_table(*columns: Array) -> bytes:
    """Encode columns of 8-byte numbers, byte-shuffled so that zeros and exponents compress."""
    rows = len(columns[0])
    words = np.array([column.view(np.int64) for column in columns], "<i8")
    planes = words.view(np.uint8).reshape(len(columns), rows, 8).transpose(0, 2, 1)
    compressed: bytes = _ZSTD.encode(planes.tobytes()) if rows else b""
    return _TABLE_START.pack(rows, len(compressed)) + compressed


def _split_tables(body: memoryview) -> Iterator[_EncodedTable]:
    """Yield the tables of a file's body, still compressed."""
    while len(body) >= _TABLE_START.size:
        rows, size = _TABLE_START.unpack_from(body)
        stop = _TABLE_START.size + size
        if stop > len(body):
            break
        yield _EncodedTable(rows, body[_TABLE_START.size : stop])
        body = body[stop:]
    if len(body):
        raise ValueError("a table reaches past its end")


def _decode_table(table: _EncodedTable, columns: int, most_rows: int) -> tuple[Array, Array]:
    """Return the table's integer columns, and its last column, which holds priorities."""
    planes = np.zeros((columns, 8, fields.count(table.rows, most_rows)), np.uint8)
    if table.rows:
        try:
            _ZSTD.decode(table.compressed, planes.reshape(-1))
        except RuntimeError as error:
            raise ValueError(f"a table does not decode ({error})") from error
    words = planes.transpose(0, 2, 1).copy().view("<u8").reshape(columns, table.rows)
    numbers, values = words[:-1], words[-1].view("<f8")
    if numbers.sum(dtype=np.float64) > fields.LARGEST_ID:
        raise ValueError("its ids are too large")
    if ((values < 0) | (values == np.inf)).any():
        raise ValueError("it holds a priority that is negative or infinite")
    return numbers.view("<i8"), values


def _decode_ranges(table: _EncodedTable) -> RangeMap:
    (gaps, lengths), values = _decode_table(table, 3, _MOST_RANGES)
    if not lengths.all():
        raise ValueError("it has a run of no ids")
    stops = (gaps + lengths).cumsum()
    return RangeMap(stops - lengths, stops, values)


def _decode_updates(tables: list[_EncodedTable]) -> Iterator[UpdateBlock]:
    """Decode one block at a time, and check that the ids rise through all of them."""
    last_id = -1
    for table in tables:
        (differences,), values = _decode_table(table, 2, delta.BLOCK_ROWS)
        if not table.rows or differences[0] <= last_id or not differences[1:].all():
            raise ValueError("its ids do not rise")
        ids = differences.cumsum()
        last_id = ids[-1]
        yield ids, values
