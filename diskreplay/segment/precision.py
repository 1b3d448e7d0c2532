"""Decides when numbers may be rounded to a narrower float, and refuses where that does harm.

Rounding is harmless for most values, so only two signs count: a value looks like a Unix time, or
large values mostly change by less than the narrower dtype's spacing.
"""

import collections
import functools
import operator
from typing import Any

import numpy as np

from diskreplay._arrays import Array, from_tensor
from diskreplay.errors import SchemaError

# Learners expect float32 under these names. RLlib calls the next observation `new_obs`.
FLOAT32_NAMES = frozenset({"obs", "next_obs", "new_obs", "actions", "rewards"})

# Values below these may always be rounded. The spacing here is 1/16 and 1/512.
COARSE_FROM: dict[np.dtype[Any], float] = {np.dtype("f2"): 64.0, np.dtype("f4"): 16384.0}

# Smaller changes are taken for rounding noise.
_LEAST_CHANGE = 1e-4
# Where the years 2001 to 2038 begin and end: in seconds, and in milli-, micro- and nanoseconds.
_UNIX_TIME_EDGES = np.outer([1, 1e3, 1e6, 1e9], [1e9, 2.0**31]).ravel()
_FIRST_UNIX_TIME = _UNIX_TIME_EDGES.item(0)
_RECENT_STEPS = 8
# Float64 holds every integer below this.
_EXACT_INTEGERS = 2.0**53


def needs_float64(rows: Array) -> bool:
    """Whether the first rows of a column, which would become float32, must stay as they are."""
    single = np.dtype(np.float32)
    if not rows.size or peak(rows) < COARSE_FROM[single]:
        return False
    with np.errstate(over="ignore"):
        overflows = np.isinf(rows.astype(single)) != np.isinf(rows)
    is_clock = _are_unix_times(rows).all(axis=0) | _mostly_lost(rows, single)
    return bool(overflows.any() or is_clock.any())


def peak(values: Array) -> float:
    """The greatest absolute value, or NaN."""
    sizes = abs(values)
    greatest: float = sizes.item(sizes.argmax())
    return greatest


def refuse_rounded_integers(label: str, given: Any, array: Array) -> None:
    """Raise if NumPy has changed an integer to make one `array` of floats from the list `given`."""
    if array.dtype.char not in "dD" or not array.size or peak(array) < _EXACT_INTEGERS:
        return
    sizes = abs(array)
    for place in np.argwhere((sizes >= _EXACT_INTEGERS) & (sizes <= 2.0**64)).tolist():
        item = from_tensor(functools.reduce(operator.getitem, place, given))
        if np.asarray(item).dtype.kind in "iu" and int(item) != int(float(item)):
            raise SchemaError(
                f"{label} mixes numbers that no one dtype holds, so {int(item)} would become "
                f"{int(float(item))}. Pass only integers that all fit int64 or all fit uint64, or "
                "pass text. If the rounding does no harm, pass an np.float64 array."
            )


def refuse_underflow(label: str, values: Array, rounded: Array) -> None:
    """Raise if a value that is not 0 has been rounded to 0."""
    if np.count_nonzero(rounded) != np.count_nonzero(values):
        value = values[(rounded == 0) & (values != 0)].item(0)
        raise _too_coarse(label, rounded.dtype, f"{value!r} would become 0. Store its logarithm")


class RoundingGuard:
    """Sees the large values that are rounded into one column, and refuses where that does harm."""

    def __init__(self, label: str, dtype: np.dtype[Any]) -> None:
        self._label = label
        self._dtype = dtype
        self._coarse = COARSE_FROM[dtype]
        self._epsilon = float(np.finfo(dtype).eps)
        # The last rows that were accepted.
        self._recent: collections.deque[Any] = collections.deque(maxlen=_RECENT_STEPS)

    def check_step(self, value: Any, size: float) -> None:
        """Check one step's number or array, whose `peak` is `size`. Most pass a quick test."""
        if size < _FIRST_UNIX_TIME:
            changes = abs(value - self._recent[-1]) if self._recent else 0.0
            are_small = (changes >= _LEAST_CHANGE) & (changes < size * self._epsilon)
            if are_small is False or not np.count_nonzero(are_small & (abs(value) >= self._coarse)):
                self._recent.append(value if isinstance(value, float) else value.copy())
                return
        self.check_rows(np.array([value]))

    def check_rows(self, rows: Array) -> None:
        """Check the values of one or more steps, none of which overflows."""
        if len(rows) >= _RECENT_STEPS:
            self._check(rows[:1], list(self._recent))
            self._check(rows, [])
            self._recent.append(rows[-1].copy())
        else:
            self._check(rows, list(self._recent))
            self._recent.extend(rows.copy())

    def _check(self, rows: Array, earlier: list[Any]) -> None:
        history = np.concatenate([earlier, rows]) if earlier else rows
        is_clock = _are_unix_times(rows).all(axis=0)
        loses_changes = _changes(history[-len(rows) - 1 :], self._dtype)[1].any(axis=0)
        if loses_changes.any():
            is_clock |= loses_changes & _mostly_lost(history, self._dtype)
        if not is_clock.any():
            return
        harmed = is_clock & (rows.astype(self._dtype) != rows)
        if harmed.any():
            value = rows[harmed].item(-1)
            raise _too_coarse(
                self._label,
                self._dtype,
                f"{value!r} would become {float(self._dtype.type(value))!r}, and values close "
                "together would become equal. Subtract an offset, such as the start time",
            )


def _too_coarse(label: str, dtype: np.dtype[Any], problem: str) -> SchemaError:
    return SchemaError(
        f"{label} has dtype {dtype} in this table, which is too coarse for these values: "
        f"{problem}, or use a table whose first add has np.float64 values. If the rounding does "
        f"no harm, pass np.{dtype} values."
    )


def _are_unix_times(values: Array) -> Any:
    """Those lie between the two edges of one unit, so an odd number of edges is below them."""
    return _UNIX_TIME_EDGES.searchsorted(values) & 1 == 1


def _mostly_lost(rows: Array, dtype: np.dtype[Any]) -> Array:
    """For each element of a row, whether most of its changes are finer than `dtype` can hold."""
    is_change, is_lost = _changes(rows, dtype)
    return np.asarray(2 * is_lost.sum(axis=0) > is_change.sum(axis=0))


def _changes(rows: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Where a large value changes from one row to the next, and where `dtype` cannot show that."""
    with np.errstate(all="ignore"):
        changes, sizes = abs(np.diff(rows, axis=0)), abs(rows[1:])
        is_change = (changes >= _LEAST_CHANGE) & (sizes >= COARSE_FROM[dtype])
        is_change &= abs(rows[:-1]) >= COARSE_FROM[dtype]
        return is_change, is_change & (changes < np.spacing(sizes.astype(dtype)))
