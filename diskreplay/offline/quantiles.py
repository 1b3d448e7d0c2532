"""Exact quantiles of data that is read again and again, but never held.

Values are mapped to unsigned numbers in the same order. Each pass counts one more byte of those
that begin like the wanted one.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array

_MOST_COUNTERS = 1 << 23


def exact_quantiles(blocks: Callable[[], Iterator[Array]], counts: Array, shares: Array) -> Array:
    """What `np.nanquantile` gives along the first axis. `counts` leave NaNs out."""
    if not len(shares):
        return np.zeros((0, len(counts)))
    places = shares[:, None] * np.maximum(counts - 1, 0)
    ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(np.int64)
    width = max(_MOST_COUNTERS // 256 // len(ranks), 1)
    parts = [slice(start, start + width) for start in range(0, len(counts), width)]
    values = np.concatenate([_at_ranks(blocks, part, ranks[:, part]) for part in parts], axis=1)
    low, high = np.split(values, 2)
    return np.where(
        counts > 0, np.where(low == high, low, low + (high - low) * (places % 1)), np.nan
    )


def _at_ranks(blocks: Callable[[], Iterator[Array]], part: slice, ranks: Array) -> Array:
    dtype = next(blocks()).dtype
    found, width = np.zeros(ranks.shape, f"u{dtype.itemsize}"), ranks.shape[1]
    for shift in range(8 * dtype.itemsize - 8, -1, -8):
        counts = np.zeros((len(ranks), width * 256), np.int64)
        for block in blocks():
            keys = _keys(block[:, part]) >> shift
            bins = (keys & 255).astype(np.int64) + np.arange(width) * 256
            if shift == 8 * dtype.itemsize - 8:
                counts += np.bincount(bins.ravel(), minlength=width * 256)
                continue
            keys >>= 8
            for own, start in zip(counts, found, strict=True):
                own += np.bincount(bins[keys == start], minlength=width * 256)
        totals = counts.reshape(*ranks.shape, 256).cumsum(axis=2)
        is_below = totals[..., :-1] <= ranks[..., None]
        ranks = ranks - (totals[..., :-1] * is_below).max(axis=2)
        found = (found.astype(np.uint64) * 256 + is_below.sum(axis=2, dtype=np.uint64)).astype(
            found.dtype
        )
    return _values(found, dtype).astype(np.float64)


def _keys(values: Array) -> Array:
    bits = np.ascontiguousarray(values).view(f"u{values.itemsize}")
    sign, ones = bits.dtype.type(1 << 8 * values.itemsize - 1), ~bits.dtype.type(0)
    if values.dtype.kind == "f":
        return np.where(values != values, ones, np.where(bits >= sign, ~bits, bits | sign))
    return bits ^ sign if values.dtype.kind == "i" else bits


def _values(keys: Array, dtype: np.dtype[Any]) -> Array:
    sign = keys.dtype.type(1 << 8 * keys.itemsize - 1)
    if dtype.kind == "f":
        keys = np.where(keys >= sign, keys ^ sign, ~keys)
    return (keys ^ sign if dtype.kind == "i" else keys).view(dtype)
