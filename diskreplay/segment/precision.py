"""Tells when a narrower float would erase the changes in a column, as float32 does to time stamps.

Rounding is harmless for most values, so only two signs count: a value looks like a Unix time, or
large values mostly change by less than the narrower dtype's spacing.
"""

import collections
from typing import Any

import numpy as np

from diskreplay import _options
from diskreplay._arrays import Array

# Values below these are always rounded without a word. The spacing here is 1/16 and 1/512.
COARSE_FROM: dict[np.dtype[Any], float] = {np.dtype("f2"): 64.0, np.dtype("f4"): 16384.0}

# Smaller changes are taken for rounding noise.
_LEAST_CHANGE = 1e-4
# The years 2001 to 2038: in seconds, and in milli-, micro- and nanoseconds.
_UNIX_TIMES = [(1e9 * unit, 2.0**31 * unit) for unit in (1, 1e3, 1e6, 1e9)]
_RECENT_STEPS = 8
_STEPS_PER_CHECK = 64


def needs_float64(rows: Array) -> bool:
    """Whether the first rows of a column, which would become float32, must stay as they are."""
    single = np.dtype(np.float32)
    if not rows.size or not is_coarse(rows, single):
        return False
    return bool(_unix_times(rows).any() or _lost_changes(rows, single).any())


def is_coarse(values: Array, dtype: np.dtype[Any]) -> bool:
    """Whether any of the floats is NaN, or so large that its rounding to `dtype` could matter."""
    sizes = abs(values)
    return not sizes.item(sizes.argmax()) < COARSE_FROM[dtype]


class RoundingWatch:
    """Sees the large values that are rounded into one column, and warns once if that does harm.

    A warning and no error, because the dtype cannot change any more and the run may not care.
    """

    def __init__(self, label: str, dtype: np.dtype[Any]) -> None:
        self._label = label
        self._dtype = dtype
        self._recent: collections.deque[Any] = collections.deque(maxlen=_RECENT_STEPS)
        self._steps = 0
        self._has_warned = False

    def see_step(self, value: float | Array) -> None:
        """Take one step's value. After the first few, only some are checked, to keep adds quick."""
        self._recent.append(value.copy() if isinstance(value, np.ndarray) else value)
        if self._steps < _RECENT_STEPS or not self._steps % _STEPS_PER_CHECK:
            self._check(np.array(self._recent), 1)
        self._steps += 1

    def see_rows(self, rows: Array) -> None:
        """Take the values of several steps."""
        if len(rows) < _RECENT_STEPS:
            self._check(np.array([*self._recent, *rows]), len(rows))
            self._recent.extend(rows.copy())
        else:
            self._check(np.array([*self._recent, rows[0]]), 1)
            self._check(rows, len(rows))
            self._recent.append(rows[-1].copy())

    def _check(self, rows: Array, new: int) -> None:
        if self._has_warned:
            return
        rows = rows.reshape(len(rows), -1)
        with np.errstate(over="ignore"):
            is_rounded = (rows[-new:].astype(self._dtype) != rows[-new:]).any(axis=0)
        harmed = is_rounded & (_unix_times(rows[-new:]) | _lost_changes(rows, self._dtype))
        if harmed.any():
            value = rows[-1, harmed.argmax()]
            _options.warn(
                f"{self._label} has dtype {self._dtype} in this table, which is too coarse for "
                f"these values: {float(value)!r} is stored as {float(self._dtype.type(value))!r}, "
                "and values close together become equal. Subtract an offset, such as the start "
                "time, or use a table whose first add has np.float64 values."
            )
            self._has_warned = True


def _unix_times(rows: Array) -> Array:
    """For each element of a row, whether it looks like a Unix time in all rows."""
    low, high = rows.min(axis=0).astype(np.float64), rows.max(axis=0).astype(np.float64)
    inside = [(first < low) & (high < last) for first, last in _UNIX_TIMES]
    return np.asarray(np.any(inside, axis=0))


def _lost_changes(rows: Array, dtype: np.dtype[Any]) -> Array:
    """For each element of a row, whether most of its changes are finer than `dtype` can hold."""
    with np.errstate(all="ignore"):
        changes, sizes = abs(np.diff(rows, axis=0)), abs(rows[1:])
        is_change = (changes >= _LEAST_CHANGE) & (sizes >= COARSE_FROM[dtype])
        is_change &= abs(rows[:-1]) >= COARSE_FROM[dtype]
        is_lost = is_change & (changes < np.spacing(sizes.astype(dtype)))
    return np.asarray(2 * is_lost.sum(axis=0) > is_change.sum(axis=0))
