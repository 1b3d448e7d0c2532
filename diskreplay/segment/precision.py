"""Decides when numbers may be rounded to a narrower float, and refuses where that does harm.

Rounding is harmless for most values, and any two noisy ones may become equal by chance. So a column
refuses only where distinct successive values become equal, and most changes are as fine as that.
"""

import collections
import functools
import math
import operator
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array, from_tensor
from diskreplay.errors import SchemaError

# Learners expect float32 under these names. RLlib calls the next observation `new_obs`.
FLOAT32_NAMES = frozenset({"obs", "next_obs", "new_obs", "actions", "rewards"})

# Values below these may always be rounded. The spacing here is 1/16 and 1/512.
COARSE_FROM: dict[np.dtype[Any], float] = {np.dtype("f2"): 64.0, np.dtype("f4"): 16384.0}

# Smaller changes are taken for rounding noise.
_LEAST_CHANGE = 1e-4
# Where the years 2001 to 2038 begin and end: in seconds, and in milli-, micro- and nanoseconds.
_UNIX_TIME_EDGES = np.outer([1, 1e3, 1e6, 1e9], [1e9, 2.0**31]).ravel()
_RECENT_STEPS = 8
_MOST_ENVIRONMENTS = 4096
# Float64 holds every integer below this.
_EXACT_INTEGERS = 2.0**53
# Changes below this share of a value are taken for the noise of float64 arithmetic.
_LEAST_RELATIVE_CHANGE = 1e-10
# Each change that is kept excuses one that is lost, up to this many.
_MOST_CREDIT = 16
# This share of a value is far, and a single change that goes so far is a jump.
_FAR = 0.01
# Arrays that have lost no change lately are looked at only once in so many steps.
_STEPS_UNWATCHED = 61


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
    if rounded.size != np.count_nonzero(rounded) != np.count_nonzero(values):
        value = values[(rounded == 0) & (values != 0)].item(0)
        raise _too_coarse(
            label,
            rounded.dtype,
            f"{value!r} would become 0. Store its logarithm, {_or_widen(rounded.dtype)}",
        )


class RoundingGuard:
    """Sees the large values that are rounded into one column, and refuses those like a clock's."""

    def __init__(self, label: str, dtype: np.dtype[Any], remedy: str = "") -> None:
        self._label = label
        self._remedy = remedy or f"Subtract an offset, such as the start time, {_or_widen(dtype)}"
        self._dtype = dtype
        self._coarse = COARSE_FROM[dtype]
        self._epsilon = float(np.finfo(dtype).eps)
        # The last rows that were accepted.
        self._recent: collections.deque[Any] = collections.deque(maxlen=_RECENT_STEPS)
        # The last call's rows, if they had Unix times. Each may be another environment's.
        self._times: Array | None = None

    def check_step(self, value: Any, size: float) -> None:
        """Check one step's number or array, whose `peak` is `size`. Most pass a quick test."""
        if size < math.inf:
            changes = abs(value - self._recent[-1]) if self._recent else 0.0
            are_small = (changes >= _LEAST_CHANGE) & (changes < size * self._epsilon)
            if are_small is False or not np.count_nonzero(are_small & (abs(value) >= self._coarse)):
                self._recent.append(value if isinstance(value, float) else value.copy())
                return
        self.check_rows(np.array([value]))

    def check_rows(self, rows: Array) -> None:
        """Check the values of one or more steps, none of which overflows."""
        has_times = 1 < len(rows) <= _MOST_ENVIRONMENTS and _are_unix_times(rows).all(axis=0).any()
        if has_times and self._times is not None and self._times.shape == rows.shape:
            self._check_environments(np.stack([self._times, rows]))
        if len(rows) >= _RECENT_STEPS:
            self._check(rows[:1], list(self._recent))
            self._check(rows, [])
            self._recent.append(rows[-1].copy())
        else:
            self._check(rows, list(self._recent))
            self._recent.extend(rows.copy())
        self._times = rows.copy() if has_times else None

    def _check_environments(self, steps: Array) -> None:
        """Two vector steps, in which the environments' clocks may be far apart."""
        (is_change,), (is_lost,) = _changes(steps, self._dtype)
        before, after = steps.astype(self._dtype)
        harmed = is_lost & (before == after) & (2 * is_lost.sum(axis=0) > is_change.sum(axis=0))
        if harmed.any():
            raise _collapsing(self._label, self._dtype, steps, harmed[None], self._remedy)

    def _check(self, rows: Array, earlier: list[Any]) -> None:
        history = np.concatenate([earlier, rows]) if earlier else rows
        latest = history[-len(rows) - 1 :]
        if not (is_lost := _changes(latest, self._dtype)[1]).any():
            return
        rounded = latest.astype(self._dtype)
        harmed = is_lost & (rounded[1:] == rounded[:-1]) & _mostly_lost(history, self._dtype)
        if harmed.any():
            raise _collapsing(self._label, self._dtype, latest, harmed, self._remedy)


class CollapseGuard:
    """Sees the values that are rounded into one column, and refuses those that keep becoming equal.

    Values that settle, with each change a little smaller than the one before, may be rounded. So
    may those that have come far since their last jump, as a spring that comes to rest has.
    """

    def __init__(self, label: str, dtype: np.dtype[Any], size: int) -> None:
        self._label, self._dtype = label, dtype
        self._epsilon = float(np.finfo(dtype).eps)
        # For each element. The more there are, the likelier one loses its first change by chance.
        self._credit: Any = min(size // 4, _MOST_CREDIT)
        # The changes of a number that were kept, and are not yet in the credit.
        self._kept = 0
        self._after_jump: Any = math.nan
        self._before_last: Any = math.nan
        self._last: Any = math.nan
        # Steps of arrays: since a change was lost, and until the next is looked at.
        self._clean = self._unwatched = 0

    def check_number(self, value: float) -> None:
        """Check one step of a column of single numbers."""
        change, size = abs(value - self._last), abs(value)
        if not change <= size * _FAR:  # The first change is NaN.
            self._after_jump = value
        if change > size * self._epsilon:
            self._kept += 1
        elif change > size * _LEAST_RELATIVE_CHANGE:
            self.check_rows(np.array([value]))
            return
        self._before_last, self._last = self._last, value

    def check_array(self, value: Array) -> None:
        """Check one step's array."""
        if self._unwatched:
            self._unwatched -= 1
            if self._unwatched < 2:
                with np.errstate(all="ignore"):  # A jump over many steps must be larger.
                    has_jumped = abs(value - self._last) > abs(value) / 2
                self._after_jump = np.where(has_jumped, value, self._after_jump)
                self._before_last, self._last = self._last, value.copy()
            return
        self._clean = 0 if self.check_rows(value[None]) else self._clean + 1
        if self._clean >= _MOST_CREDIT:
            self._unwatched = _STEPS_UNWATCHED - 1

    def check_rows(self, rows: Array) -> bool:
        """Check the values of one or more steps. Returns whether a change was lost."""
        history = np.empty((len(rows) + 2, *rows.shape[1:]))
        history[0], history[1], history[2:] = self._before_last, self._last, rows
        with np.errstate(all="ignore"):
            rounded, changes = history[1:].astype(self._dtype), abs(history[1:] - history[:-1])
            before, changes, sizes = changes[:-1], changes[1:], abs(history[2:])
            is_lost = (rounded[1:] == rounded[:-1]) & (changes > sizes * _LEAST_RELATIVE_CHANGE)
            is_kept = changes > sizes * self._epsilon
            is_lost &= ~self._have_come_far(history[2:], ~(changes <= sizes * _FAR))
        credit = np.minimum(self._credit + self._kept, _MOST_CREDIT)
        if loses := bool(is_lost.any()):
            is_lost &= ~((changes < before) & (changes > before / 16))
            gains = (is_kept.astype(np.int64) - is_lost).cumsum(axis=0)
            credits = gains + np.minimum(credit, _MOST_CREDIT - np.maximum.accumulate(gains))
            if (harmed := is_lost & (credits <= 0)).any():
                remedy = f"Subtract an offset, {_or_widen(self._dtype)}"
                raise _collapsing(self._label, self._dtype, history[1:], harmed, remedy)
            self._credit = credits[-1].copy()
        else:
            self._credit = credit + is_kept.sum(axis=0)
        self._kept = self._unwatched = 0
        self._before_last, self._last = (
            history[-2:].copy() if rows.ndim > 1 else history[-2:].tolist()
        )
        return loses

    def _have_come_far(self, rows: Array, jumps: Array) -> Array:
        """Whether each value is far from the one after its element's last jump."""
        starts = np.concatenate([np.broadcast_to(self._after_jump, (1, *rows.shape[1:])), rows])
        places = np.arange(1, len(starts)).reshape(-1, *[1] * (rows.ndim - 1))
        starts = np.take_along_axis(starts, np.maximum.accumulate(places * jumps), axis=0)
        if len(starts):
            self._after_jump = starts[-1].copy()
        are_far: Array = abs(rows - starts) > _FAR * abs(rows)
        return are_far


def _collapsing(
    label: str, dtype: np.dtype[Any], rows: Array, harmed: Array, remedy: str
) -> SchemaError:
    """`harmed` says where a row becomes equal to the next."""
    first, second = rows[:-1][harmed].item(0), rows[1:][harmed].item(0)
    problem = f"{first!r} and {second!r} would both become {float(dtype.type(first))!r}"
    return _too_coarse(label, dtype, f"{problem}. {remedy}")


def _too_coarse(label: str, dtype: np.dtype[Any], problem: str) -> SchemaError:
    return SchemaError(
        f"{label} has dtype {dtype} in this table, which is too coarse for these values: {problem}."
    )


def _or_widen(dtype: np.dtype[Any]) -> str:
    return (
        "or use a table whose first add has np.float64 values. If the rounding does no harm, pass "
        f"np.{dtype} values"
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
