"""Which columns of a log hold integers, and what float64 has rounded off the large ones."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from diskreplay._arrays import Array

# From here on, float64 does not have every integer.
FIRST_INEXACT = 2**53

_WORD, _INTEGER = re.compile(r"[^\s,()\[\]]+"), re.compile(r"[+-]?\d+")


class Integers:
    """Of the columns that come as cells. Each number is held as a float64 and a remainder."""

    def __init__(self, names: Iterable[str], note: Callable[[str], None]) -> None:
        self.names = list(names)
        self._note = note
        self._whole, self._has_negatives = set(self.names), set[str]()
        # The least and the most of a column's large numbers.
        self._large: dict[str, tuple[int, int]] = {}

    def remainders(self, name: str, cells: Sequence[Any], numbers: Array, is_step: Array) -> Array:
        """Take a block of a column. Only the rows that are steps need to be filled."""
        rests = _remainders(cells, numbers)
        if rests is None or (numbers[is_step] % 1 != 0).any():
            self._whole.discard(name)
        if rests is None:
            return np.zeros(numbers.shape, np.int16)
        if (is_large := abs(numbers) >= FIRST_INEXACT).any():
            pairs = zip(numbers[is_large], rests[is_large].tolist(), strict=True)
            exact = [*(int(number) + rest for number, rest in pairs), *self._large.get(name, ())]
            self._large[name] = min(exact), max(exact)
        if (numbers < 0).any():
            self._has_negatives.add(name)
        return rests

    def typed(
        self,
        names: Sequence[str],
        arrays: list[Array],
        rests: Iterable[Array],
        *,
        prefers_floats: bool,
    ) -> list[Array]:
        """Rows of columns that are joined into one, and so share a dtype. Call it at the end."""
        large = [end for name in names for end in self._large.get(name, ())]
        is_unsigned = max(large, default=0) >= 2**63 and self._has_negatives.isdisjoint(names)
        limits = np.iinfo(np.uint64 if is_unsigned else np.int64)
        fits = all(limits.min <= end <= limits.max for end in large)
        if self._whole.issuperset(names) and fits and (large or not prefers_floats):
            return [_exact(*pair, limits.dtype) for pair in zip(arrays, rests, strict=True)]
        is_mixed = np.result_type(*arrays).kind == "f"
        if large or any(
            is_mixed and a.dtype.kind in "iu" and (abs(a) > FIRST_INEXACT).any() for a in arrays
        ):
            self._note(
                f"Integers above 2**53 in {', '.join(names)} lie among gaps or other numbers, so "
                "they were rounded to float64."
            )
        return arrays


def _remainders(cells: Sequence[Any], numbers: Array) -> Array | None:
    """None if a large number is not written as an integer."""
    found = np.zeros(numbers.shape, np.int16)
    is_large = abs(numbers) >= FIRST_INEXACT
    for row in np.flatnonzero(is_large.reshape(len(numbers), -1).any(axis=1)).tolist():
        cell, own = cells[row], np.ravel(numbers[row])
        words = _WORD.findall(
            cell.replace("\u2212", "-") if isinstance(cell, str) else json.dumps(cell)
        )
        if (
            len(words) != len(own)
            or abs(own).max() > 2**64
            or not all(map(_INTEGER.fullmatch, words))
        ):
            return None
        rests = [int(word) - int(value) for word, value in zip(words, own, strict=True)]
        found[row] = np.reshape(rests, numbers.shape[1:])
    return found


def _exact(numbers: Array, rests: Array, dtype: np.dtype[Any]) -> Array:
    """By halves, since rounding can have taken a number just past the dtype's limit."""
    half = np.trunc(numbers / 2)
    return np.asarray(half.astype(dtype) + (numbers - half).astype(dtype) + rests.astype(dtype))
