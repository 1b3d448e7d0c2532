"""Priorities by step id, and their form in a sampler's state or a file of format 1."""

import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.read.id_map import IdMap
from diskreplay.storage import fields, index_file

_FORMAT = 1


class PrioritySnapshot(NamedTuple):
    """All priorities: `first_ids` [8, 2] and `lengths` [2, 1] give `values` to ids 8, 9 and 2."""

    store_id: str
    first_ids: Array
    lengths: Array
    values: Array
    highest: float
    # The name that they are saved under, of which a folder's name may hold only a part.
    name: str = ""


def encode(snapshot: PrioritySnapshot) -> Iterator[bytes]:
    """The pieces of the encoded form."""
    header = {
        "format": _FORMAT,
        "store_id": snapshot.store_id,
        "name": snapshot.name,
        "runs": len(snapshot.lengths),
        "highest": snapshot.highest,
    }
    runs = np.array([snapshot.first_ids, snapshot.lengths], "<i8").tobytes()
    return framed(header, [runs, snapshot.values.astype("<f8", copy=False).tobytes()])


def decode(data: bytes) -> PrioritySnapshot:
    """Raises one of `fields.MALFORMED` on damage."""
    header_size = data.find(b"\n") + 1
    header = index_file.unseal(data[:header_size])
    if header["format"] != _FORMAT:
        raise ValueError(f"it has format {header['format']!r:.20}, which needs a newer diskreplay")
    body = checked_body(data, header_size)
    runs_size = 16 * fields.count(header["runs"], len(body) // 16)
    first_ids, lengths = np.frombuffer(body[:runs_size], "<i8").reshape(2, -1)
    values = np.frombuffer(body[runs_size:], "<f8")
    if (
        (lengths <= 0).any()
        or lengths.sum(dtype=np.float64) != len(values)
        or (first_ids.view("<u8") >= fields.LARGEST_ID).any()
        or (len(lengths) and not IdMap().add(first_ids, lengths, 0))
    ):
        raise ValueError("its ids do not match its priorities")
    highest = float(np.max([header["highest"], values.max(initial=0)]))
    if not (values.min(initial=0) >= 0 and 0 <= highest < np.inf):
        raise ValueError("it holds a priority that is negative or not finite")
    store_id, name = fields.text(header["store_id"]), fields.text(header["name"])
    return PrioritySnapshot(store_id, first_ids, lengths, values, highest, name)


def framed(header: object, body: Iterable[bytes]) -> Iterator[bytes]:
    """The layout of both formats: a line of sealed JSON, the body, and the body's CRC-32."""
    yield index_file.seal(header)
    crc = 0
    for piece in body:
        crc = zlib.crc32(piece, crc)
        yield piece
    yield crc.to_bytes(4, "little")


def checked_body(data: bytes, header_size: int) -> memoryview:
    """The body of what `framed` wrote. Raises ValueError on damage."""
    body = memoryview(data)[header_size:-4]
    if zlib.crc32(body).to_bytes(4, "little") != data[-4:]:
        raise ValueError("it fails its checksum")
    return body
