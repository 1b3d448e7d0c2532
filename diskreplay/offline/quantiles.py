"""Exact quantiles of data that is read again and again, but never held.

Values are mapped to *keys*: unsigned numbers in the same order. Each pass counts some more bits of
the keys that begin like a wanted one. Once those keys are few, a last pass collects and sorts them.
Blocks have a row for each element of a step, and a column for each step.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.kernels import spread

_MOST_COUNTERS = 1 << 23
_MOST_SORTED = 1 << 22
# A pass counts more than 8 bits only with so few counters that they stay in the processor's cache.
_MOST_CACHED_COUNTERS = 1 << 21

Blocks = Callable[[], Iterator[Array]]


def exact_quantiles(
    blocks: Blocks, dtype: np.dtype[Any], length: int, counts: Array, shares: Array
) -> Array:
    """What `np.nanquantile` gives for each row of `length` values. `counts` leave NaNs out.

    `dtype` must hold all values exactly. A narrower one takes fewer passes.
    """
    if not len(shares):
        return np.zeros((0, len(counts)))
    places = shares[:, None] * np.maximum(counts - 1, 0)
    ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(np.int64)
    width = max(_MOST_COUNTERS // 256 // len(ranks), 1)
    parts = []
    for start in range(0, len(counts), width):
        search = _Search(blocks, dtype, length, rows := slice(start, start + width), ranks[:, rows])
        parts.append(_values(search.wanted_keys(), dtype))
    low, high = np.split(np.concatenate(parts, axis=1, dtype=np.float64), 2)
    return np.where(
        counts > 0, np.where(low == high, low, low + (high - low) * (places % 1)), np.nan
    )


class _Search:
    """Finds the keys at `ranks`, which has a column for each of the blocks' `rows`.

    All but the last `_unknown_bits` of each wanted key are known: its *prefix*. `_ranks` count
    among the keys with that prefix, and `_sizes` says how many those are.
    """

    def __init__(
        self, blocks: Blocks, dtype: np.dtype[Any], length: int, rows: slice, ranks: Array
    ) -> None:
        self._blocks, self._dtype, self._rows = blocks, dtype, rows
        self._unknown_bits = 8 * dtype.itemsize
        self._prefixes = np.zeros(ranks.shape, f"u{dtype.itemsize}")
        self._ranks, self._sizes = ranks, np.full(ranks.shape, length)

    def wanted_keys(self) -> Array:
        while self._unknown_bits:
            # Each distinct prefix of a row has its keys once among the candidates.
            order = self._prefixes.argsort(axis=0)
            prefixes, sizes = (
                np.take_along_axis(a, order, 0) for a in (self._prefixes, self._sizes)
            )
            sizes[1:][prefixes[1:] == prefixes[:-1]] = 0
            most = int(sizes.sum(axis=0).max())
            if self._unknown_bits > 8 and most * order.shape[1] <= _MOST_SORTED:
                return self._pick_among_candidates(most)
            self._count_more_bits()
        return self._prefixes

    def _count_more_bits(self) -> None:
        distinct, numbers = self._distinct_prefixes()
        fitting_bits = (_MOST_CACHED_COUNTERS // distinct.size).bit_length() - 1
        bits = min(max(fitting_bits, 8), 16, self._unknown_bits)
        shift, width = self._unknown_bits - bits, distinct.shape[1]
        counts = np.zeros((len(distinct), width << bits), np.int64)
        offsets = np.arange(width)[:, None] << bits
        for keys in self._keys():
            bins = ((keys >> shift) & ((1 << bits) - 1)).astype(np.int64) + offsets
            if self._unknown_bits == 8 * keys.itemsize:
                np.add.at(counts[0], bins.ravel("K"), 1)
                continue
            keys >>= self._unknown_bits
            for prefix_counts, prefixes in zip(counts, distinct, strict=True):
                np.add.at(prefix_counts, bins[keys == prefixes[:, None]], 1)
        # In a running total of all counters, one search finds the bin of every rank.
        totals = counts.reshape(-1)
        totals.cumsum(out=totals)

        def before(bins: Array) -> Array:
            return np.where(bins > 0, totals[bins - 1], 0)

        first_bins = (numbers[:, None] * width + np.arange(width)) << bits
        places = before(first_bins) + self._ranks
        bins = totals.searchsorted(places, "right")
        self._ranks, self._sizes = places - before(bins), totals[bins] - before(bins)
        digits = (bins - first_bins).astype(self._prefixes.dtype)
        self._prefixes, self._unknown_bits = (self._prefixes << bits) | digits, shift

    def _pick_among_candidates(self, most: int) -> Array:
        """No row has more than `most` keys with a wanted prefix."""
        distinct, _ = self._distinct_prefixes()
        rows = np.arange(distinct.shape[1])
        candidates = np.full((len(rows), most), ~distinct.dtype.type(0))
        next_places = rows * most
        for keys in self._keys():
            is_wanted, beginnings = np.zeros_like(keys, bool), keys >> self._unknown_bits
            for prefixes in distinct:
                is_wanted |= beginnings == prefixes[:, None]
            counts = np.count_nonzero(is_wanted, axis=1)
            candidates.reshape(-1)[spread(next_places, counts)] = keys[is_wanted]
            next_places += counts
        candidates.sort(axis=1)
        lowest = self._prefixes << self._unknown_bits
        below = np.stack([np.count_nonzero(candidates < keys[:, None], axis=1) for keys in lowest])
        wanted: Array = candidates[rows, below + self._ranks]
        return wanted

    def _distinct_prefixes(self) -> tuple[Array, Array]:
        """The distinct rows of `_prefixes`, and the number of each row among them."""
        numbers: dict[bytes, int] = {}
        inverse = [numbers.setdefault(row.tobytes(), len(numbers)) for row in self._prefixes]
        distinct = np.frombuffer(b"".join(numbers), self._prefixes.dtype)
        return distinct.reshape(len(numbers), -1), np.array(inverse)

    def _keys(self) -> Iterator[Array]:
        for block in self._blocks():
            yield _keys(block[self._rows].astype(self._dtype, copy=False))


def _keys(values: Array) -> Array:
    """A new array. NaN comes last."""
    bits = values.view(f"u{values.itemsize}")
    sign = bits.dtype.type(1 << 8 * values.itemsize - 1)
    if values.dtype.kind != "f":
        return bits ^ sign if values.dtype.kind == "i" else bits.copy("K")
    # All bits of a negative float are inverted, and only the sign of any other.
    keys: Array = (values.view(f"i{values.itemsize}") >> 8 * values.itemsize - 1).view(bits.dtype)
    keys |= sign
    keys ^= bits
    if (is_nan := np.isnan(values)).any():
        keys[is_nan] = ~bits.dtype.type(0)
    return keys


def _values(keys: Array, dtype: np.dtype[Any]) -> Array:
    sign = keys.dtype.type(1 << 8 * keys.itemsize - 1)
    if dtype.kind == "f":
        keys = np.where(keys >= sign, keys ^ sign, ~keys)
    return (keys ^ sign if dtype.kind == "i" else keys).view(dtype)
