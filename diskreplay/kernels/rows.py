"""Kernels that copy and compare rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.kernels.indexing import checked_take, refuse_negative
from diskreplay.kernels.maps import MappedChunks
from diskreplay.kernels.steps import spread

# In a table of chunks: the slot of a chunk that is not cached.
ABSENT = 2**32 - 1

# Unflushed rows, as (start, stop, arrays by path, row numbers). They have the addresses from start
# up to stop. An address is in the arrays' row `row_numbers[address - start] - 1`, or simply in the
# row `address - start` if the row numbers are None.
Region = tuple[int, int, Mapping[str, Array], Array | None]


class AddressRanges(NamedTuple):
    """An array of addresses, given by its ranges of consecutive ones. All others are 0, or blank.

    Range i has `counts[i]` addresses from `starts[i]` on, and begins at the flat index `places[i]`
    of an array of this `shape`. The ranges are in the order of their places, and do not overlap.
    """

    starts: Array
    counts: Array
    places: Array
    shape: tuple[int, int]

    def to_array(self, blank: int = 0) -> Array:
        """Return the array, with `blank` outside the ranges."""
        array = np.full(self.shape, blank, np.int64)
        array.reshape(-1)[spread(self.places, self.counts)] = spread(self.starts, self.counts)
        return array


class CachedColumn(Protocol):
    """What `gather` reads of a column's slab.

    Attributes:
        rows: The cached rows.
        shift: A chunk has `1 << shift` rows.
        chunks: A uint32 row for each chunk: its slot in `rows` or `ABSENT`, and the time of its
            last use.
        is_packed: Whether the rows are booleans, which `rows` holds as bits by their addresses.
            `chunks` then only tells which chunks are there.
        mapped: The chunks in mapped memory. It is None unless the compiled kernels are in use.
    """

    rows: Array
    shift: int
    chunks: Array
    is_packed: bool
    mapped: MappedChunks | None


def gather(
    slabs: Mapping[str, CachedColumn],
    wanted: Mapping[str, Array],
    now: int,
    regions: Sequence[Region],
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Read each path's rows at its `wanted` addresses, from its slab and from unflushed `regions`.

    A hit sets the chunk's time of last use to `now`. Returns two dicts by path: the rows, in the
    shape of the addresses; and for the paths that have misses, the flat indexes of those misses,
    which the caller must fill.
    """
    arrays, misses = {}, {}
    for path, addresses in wanted.items():
        arrays[path], missing = _gather_column(slabs[path], now, regions, path, addresses)
        if len(missing):
            misses[path] = missing
    return arrays, misses


def _gather_column(
    slab: CachedColumn, now: int, regions: Sequence[Region], path: str, addresses: Array
) -> tuple[Array, Array]:
    cached, chunks, shift = slab.rows, slab.chunks, slab.shift
    flat = addresses.reshape(-1)
    chunk_numbers = flat >> shift
    slots = checked_take(chunks, np.minimum(chunk_numbers, len(chunks) - 1))[:, 0].astype(np.int64)
    is_cached = (slots != ABSENT) & (chunk_numbers < len(chunks))
    if slab.is_packed:
        out = (cached.take((flat >> 3) * is_cached) >> (flat & 7) & 1).astype(bool)
    else:
        chunks[chunk_numbers[is_cached], 1] = now
        out = cached.take(((slots << shift) + flat - (chunk_numbers << shift)) * is_cached, axis=0)
    (missing,) = (~is_cached).nonzero()
    for start, stop, arrays, row_numbers in regions if len(missing) else ():
        if (is_inside := (start <= flat[missing]) & (flat[missing] < stop)).any():
            places, missing = missing[is_inside], missing[~is_inside]
            rows = flat[places] - start
            rows = rows if row_numbers is None else row_numbers.take(rows) - 1
            out[places] = checked_take(arrays[path], rows)
    return out.reshape(addresses.shape + out.shape[1:]), missing


def gather_ranges(
    slab: CachedColumn, ranges: AddressRanges, now: int, regions: Sequence[Region], path: str
) -> tuple[Array, Array]:
    """Like `gather`, for one column of numbers, with a cost for each chunk and not for each row.

    Returns the rows, with zeros outside the ranges; and the indexes of the ranges that have a miss,
    which the caller must fill. The rows of a region with row numbers do not lie together, and are
    misses. No range may go on from one region into another.
    """
    starts, counts, places, shape = ranges
    room = np.append(places[1:], math.prod(shape)) - places
    refuse_negative(np.concatenate([counts, places, room - counts]))
    regions = [region for region in regions if region[3] is None]
    rows, missing = _gather_column(slab, now, regions, path, spread(starts, counts))
    out = np.zeros(shape + rows.shape[1:], rows.dtype)
    out.reshape(-1, *rows.shape[1:])[spread(places, counts)] = rows
    return out, np.unique(counts.cumsum().searchsorted(missing, "right"))


def copy_rows(source: Array, rows: Array, out: Array, places: Array) -> None:
    """`out[places] = source[rows]`, for arrays with rows of one dtype and shape."""
    refuse_negative(places)
    out[places] = checked_take(source, rows)


def rows_differ(left: Array, left_rows: Array, right: Array, right_rows: Array) -> Array:
    """For each pair of rows, whether any bit differs. So NaN equals itself."""
    one, other = checked_take(left, left_rows), checked_take(right, right_rows)
    if one.dtype.kind == "O" or not len(one):
        return np.asarray(one != other, bool).reshape(len(one))
    row = f"V{one[0].nbytes}"
    return np.asarray(one.reshape(-1).view(row) != other.reshape(-1).view(row))


def group(keys: Array, places: Array, shift: int) -> tuple[Array, Array, Array, Array]:
    """Group the flat indexes `places` by chunk, where a place's chunk is `keys[place] >> shift`.

    Returns four arrays: the distinct chunks, sorted; the edges, so that chunk i has the places from
    `edges[i]` up to `edges[i + 1]`; the places, sorted stably by chunk; and for each of those, its
    row when only the distinct chunks are laid end to end. The keys [21, 6, 20] with a shift of 2
    give the chunks [1, 5], the edges [0, 1, 3], the places [1, 0, 2] and the rows [2, 5, 4].
    """
    keys = checked_take(keys.reshape(-1), places)
    refuse_negative(keys)
    order = (keys >> shift).argsort(kind="stable")
    chunks, counts = np.unique(keys >> shift, return_counts=True)
    packed_rows = keys[order] + ((np.arange(len(chunks)) - chunks) << shift).repeat(counts)
    return chunks, np.append(0, counts.cumsum()), places[order], packed_rows


def total_length(values: Array) -> int:
    """The sum of the lengths of the texts or bytes in an array of objects."""
    return sum(map(len, values.tolist()))


def join_alike(parts: list[Any]) -> Any:
    """Concatenate arrays of one dtype and one shape of rows, or dicts of such, key by key.

    Returns None if the parts differ anywhere, or hold anything else.
    """
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        return None
    if type(first) is np.ndarray:
        forms = {(part.dtype, part.shape[1:]) for part in parts}
        return np.concatenate(parts) if len(forms) == 1 else None
    if type(first) is not dict or any(part.keys() != first.keys() for part in parts):
        return None
    joined = {key: join_alike([part[key] for part in parts]) for key in first}
    return None if any(value is None for value in joined.values()) else joined
