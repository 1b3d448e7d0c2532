"""All priorities of a sampler at one moment, and their encoded form.

That form is format 1. A sampler's `state_dict()` holds it, and so do old files of saved priorities.
"""

import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.read.id_map import IdMap
from diskreplay.storage import fields, index_file

_FORMAT = 1


class PrioritySnapshot(NamedTuple):
    """A priority for each id of some ranges, which can be in any order.

    `first_ids` [8, 2] and `lengths` [2, 1] give the three `values` to the ids 8, 9 and 2.

    Attributes:
        store_id: The store whose steps these are.
        highest: The highest priority so far, which new steps get.
        name: The name that the priorities are saved under. A folder's name may hold only its start.
    """

    store_id: str
    first_ids: Array
    lengths: Array
    values: Array
    highest: float
    name: str = ""

    def without_nans(self) -> "PrioritySnapshot":
        """Return this snapshot without the steps whose priority is NaN, which `decode` refuses."""
        is_kept = ~np.isnan(self.values)
        if is_kept.all():
            return self
        # Cut the ranges wherever NaNs begin or end.
        offsets = self.lengths.cumsum() - self.lengths
        cuts = np.union1d(offsets, np.flatnonzero(np.diff(is_kept)) + 1)
        first_ids = cuts + (self.first_ids - offsets)[offsets.searchsorted(cuts, "right") - 1]
        lengths, stays = np.diff(cuts, append=len(is_kept)), is_kept[cuts]
        return self._replace(
            first_ids=first_ids[stays], lengths=lengths[stays], values=self.values[is_kept]
        )


def encode(snapshot: PrioritySnapshot) -> Iterator[bytes]:
    """Yield the bytes of the snapshot in format 1."""
    header = {
        "format": _FORMAT,
        "store_id": snapshot.store_id,
        "name": snapshot.name,
        "runs": len(snapshot.lengths),
        "highest": snapshot.highest,
    }
    ranges = np.array([snapshot.first_ids, snapshot.lengths], "<i8").tobytes()
    values = snapshot.values.astype("<f8", copy=False).tobytes()
    return with_header_and_checksum(header, [ranges, values])


def decode(data: bytes) -> PrioritySnapshot:
    """Decode and check what `encode` wrote. Raises one of `fields.MALFORMED` on damage."""
    header_size = data.find(b"\n") + 1
    header = index_file.unseal(data[:header_size])
    if header["format"] != _FORMAT:
        raise ValueError(f"it has format {header['format']!r:.20}, which needs a newer diskreplay")
    body = checked_body(data, header_size)
    # Each range takes 16 bytes: its first id and its length.
    ranges_size = 16 * fields.count(header["runs"], most=len(body) // 16)
    first_ids, lengths = np.frombuffer(body[:ranges_size], "<i8").reshape(2, -1)
    values = np.frombuffer(body[ranges_size:], "<f8")
    if (
        (lengths <= 0).any()
        or lengths.sum(dtype=np.float64) != len(values)
        or (first_ids.view("<u8") >= fields.LARGEST_ID).any()  # A negative id counts as huge.
        or (len(lengths) and not IdMap().add(first_ids, lengths, 0))  # The ranges overlap.
    ):
        raise ValueError("its ids do not match its priorities")
    highest = float(np.max([header["highest"], values.max(initial=0)]))
    if not (values.min(initial=0) >= 0 and 0 <= highest < np.inf):
        raise ValueError("it holds a priority that is negative or not finite")
    store_id, name = fields.text(header["store_id"]), fields.text(header["name"])
    return PrioritySnapshot(store_id, first_ids, lengths, values, highest, name)


def with_header_and_checksum(header: object, body: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the layout of both formats: a line of checksummed JSON, the body, and its CRC-32."""
    yield index_file.seal(header)
    crc = 0
    for piece in body:
        crc = zlib.crc32(piece, crc)
        yield piece
    yield crc.to_bytes(4, "little")


def checked_body(data: bytes, header_size: int) -> memoryview:
    """Return the body of what `with_header_and_checksum` wrote. Raises ValueError on damage."""
    body = memoryview(data)[header_size:-4]
    if zlib.crc32(body).to_bytes(4, "little") != data[-4:]:
        raise ValueError("it fails its checksum")
    return body
