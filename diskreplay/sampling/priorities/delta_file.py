"""A file of saved priorities: a header and a delta. docs/format.md describes it."""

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
# A table begins with its number of rows and the size of its frame.
_TABLE_START = struct.Struct("<II")
_MOST_RUNS = 1 << 27


class SaveHeader(NamedTuple):
    """A file's first line."""

    # The number of the newest save that it holds, and the random id of that save.
    number: int
    id: str
    # Random, and the same in all files that build on one complete save. Empty in format 1.
    series: str
    highest: float
    # Only a complete save has these.
    store_id: str | None = None
    name: str = ""
    # The table's, where the file lies outside the store, and so may meet a copy that has diverged.
    reservations: tuple[Reservation, ...] = ()


def encode(header: SaveHeader, changes: Delta) -> Iterator[bytes]:
    """The pieces of the file."""
    content = {"format": _FORMAT, **header._asdict()}
    if not changes.is_complete:
        del content["store_id"], content["name"]
    if not header.reservations:
        del content["reservations"]
    runs = map(_encode_runs, (changes.dropped, changes.added))
    blocks = (_encode_table(np.diff(ids, prepend=0), values) for ids, values in changes.updates())
    return snapshot.framed(content, itertools.chain(runs, blocks))


def decode(data: bytes, number: int) -> tuple[SaveHeader, Delta]:
    """Raises one of `fields.MALFORMED` on damage, and so may reading the delta's updates."""
    header_size = data.find(b"\n") + 1
    content = index_file.unseal(data[:header_size])
    if content["format"] != _FORMAT:
        whole = snapshot.decode(data)
        header = SaveHeader(number, "", "", whole.highest, whole.store_id, whole.name)
        return header, delta.from_snapshot(whole)
    if content["number"] != number:
        raise ValueError(f"it holds save {content['number']!r:.20}")
    if not 0 <= (highest := float(content["highest"])) < np.inf:
        raise ValueError("its highest priority is negative or not finite")
    header = SaveHeader(number, fields.text(content["id"]), fields.text(content["series"]), highest)
    reservations = ancestry.reservations_from_json(content.get("reservations", ()))
    header = header._replace(reservations=reservations)
    if is_complete := "store_id" in content:
        store_id, name = fields.text(content["store_id"]), fields.text(content["name"])
        header = header._replace(store_id=store_id, name=name)
    dropped, added, *blocks = _split(snapshot.checked_body(data, header_size))
    updates = functools.partial(_decode_blocks, blocks)
    return header, Delta(_decode_runs(dropped), _decode_runs(added), updates, is_complete)


class _EncodedTable(NamedTuple):
    rows: int
    frame: memoryview


def _encode_runs(runs: RangeMap) -> bytes:
    return _encode_table(runs.starts - np.append(0, runs.stops)[:-1], runs.lengths, runs.values)


def _encode_table(*columns: Array) -> bytes:
    """Columns of 8-byte numbers, byte-shuffled so that zeros and exponents compress."""
    rows = len(columns[0])
    words = np.array([column.view(np.int64) for column in columns], "<i8")
    planes = words.view(np.uint8).reshape(len(columns), rows, 8).transpose(0, 2, 1)
    frame: bytes = _ZSTD.encode(planes.tobytes()) if rows else b""
    return _TABLE_START.pack(rows, len(frame)) + frame


def _split(body: memoryview) -> Iterator[_EncodedTable]:
    while len(body) >= _TABLE_START.size:
        rows, size = _TABLE_START.unpack_from(body)
        if (stop := _TABLE_START.size + size) > len(body):
            break
        yield _EncodedTable(rows, body[_TABLE_START.size : stop])
        body = body[stop:]
    if len(body):
        raise ValueError("a table reaches past its end")


def _decode_table(table: _EncodedTable, columns: int, most_rows: int) -> tuple[Array, Array]:
    """The table's integer columns, and its last column, the priorities."""
    planes = np.zeros((columns, 8, fields.count(table.rows, most_rows)), np.uint8)
    if table.rows:
        try:
            _ZSTD.decode(table.frame, planes.reshape(-1))
        except RuntimeError as error:
            raise ValueError(f"a table does not decode ({error})") from error
    words = planes.transpose(0, 2, 1).copy().view("<u8").reshape(columns, table.rows)
    numbers, values = words[:-1], words[-1].view("<f8")
    if numbers.sum(dtype=np.float64) > fields.LARGEST_ID:
        raise ValueError("its ids are too large")
    if ((values < 0) | (values == np.inf)).any():
        raise ValueError("it holds a priority that is negative or infinite")
    return numbers.view("<i8"), values


def _decode_runs(table: _EncodedTable) -> RangeMap:
    (gaps, lengths), values = _decode_table(table, 3, _MOST_RUNS)
    if not lengths.all():
        raise ValueError("it has a run of no ids")
    stops = (gaps + lengths).cumsum()
    return RangeMap(stops - lengths, stops, values)


def _decode_blocks(tables: list[_EncodedTable]) -> Iterator[UpdateBlock]:
    last = -1
    for table in tables:
        (differences,), values = _decode_table(table, 2, delta.BLOCK_ROWS)
        if not table.rows or differences[0] <= last or not differences[1:].all():
            raise ValueError("its ids do not rise")
        ids = differences.cumsum()
        last = ids[-1]
        yield ids, values
