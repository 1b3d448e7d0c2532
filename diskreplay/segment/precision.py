"""Decides when floats may be rounded to a narrower dtype, and refuses where that does harm.

Rounding float64 to float32 is harmless for most values. It is not for a Unix time: in float32,
1700000000.0 and 1700000001.0 are the same number. But any two noisy values may become equal by
chance, so one such pair proves nothing. The checks therefore look at the *changes* of a value from
step to step. A change is *lost* if the narrow dtype is too coarse to show it, and *kept* otherwise.
A column refuses its input only if distinct successive values become equal, and most changes are
lost.

`Column` uses two guards. `RoundingGuard` watches the large values of every float16 or float32
column. `CollapseGuard` watches values of any size, except in the columns of `FLOAT32_NAMES`.
"""

import collections
import functools
import math
import operator
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array, from_tensor
from diskreplay.errors import SchemaError

# Learners expect float32 under these names, so Python floats become that. RLlib calls the next
# observation `new_obs`.
FLOAT32_NAMES = frozenset({"obs", "next_obs", "new_obs", "actions", "rewards"})

# For each narrow float, the magnitude from which values are *large*: neighbouring floats are then
# at least 1/16 (float16) or 1/512 (float32) apart. `RoundingGuard` ignores smaller values.
COARSE_FROM: dict[np.dtype[Any], float] = {np.dtype("f2"): 64.0, np.dtype("f4"): 16384.0}

# Float64 holds every integer below this.
_EXACT_INTEGERS = 2.0**53
# Where the years 2001 to 2038 begin and end: in seconds, and in milli-, micro- and nanoseconds.
_UNIX_TIME_EDGES = np.outer([1, 1e3, 1e6, 1e9], [1e9, 2.0**31]).ravel()

# For `RoundingGuard`. A change smaller than this is taken for noise.
_LEAST_CHANGE = 1e-4
# The number of accepted rows that it remembers.
_RECENT_STEPS = 8
# A call with more rows than this is not taken for one step of a vector environment.
_MOST_ENVIRONMENTS = 4096

# For `CollapseGuard`. A change below this share of a value is taken for the noise of float64.
_LEAST_RELATIVE_CHANGE = 1e-10
# Each change that is kept excuses one that is lost, up to this many.
_MOST_CREDIT = 16
# Two values are *far* apart if they differ by more than this share.
_FAR = 0.01
# A value *settles* if its change is smaller than the one before, but by less than this factor.
_FASTEST_SETTLING = 16
# After `_QUIET_STEPS` checked steps without a lost change, an array is checked only once in
# `_STEPS_UNWATCHED` steps.
_QUIET_STEPS = 16
_STEPS_UNWATCHED = 61


def needs_float64(rows: Array) -> bool:
    """Whether the first rows of a column that would become float32 must stay float64.

    They must if a value would overflow, or if an element looks like a clock: it always is a Unix
    time, or it is large and most of its changes would be lost.
    """
    float32 = np.dtype(np.float32)
    if not rows.size or peak(rows) < COARSE_FROM[float32]:
        return False
    with np.errstate(over="ignore"):
        overflows = np.isinf(rows.astype(float32)) != np.isinf(rows)
    is_clock = _are_unix_times(rows).all(axis=0) | _mostly_lost(rows, float32)
    return bool(overflows.any() or is_clock.any())


def peak(values: Array) -> float:
    """Return the greatest absolute value in an array that is not empty; NaN if it has a NaN."""
    magnitudes = abs(values)
    greatest: float = magnitudes.item(magnitudes.argmax())
    return greatest


def refuse_rounded_integers(label: str, values: Any, array: Array) -> None:
    """Raise SchemaError if NumPy rounded an integer when it made `array` from the list `values`.

    NumPy makes floats of a list that mixes integers with floats, or int64 with uint64 values.
    """
    if array.dtype.char not in "dD" or not array.size or peak(array) < _EXACT_INTEGERS:
        return
    magnitudes = abs(array)
    for index in np.argwhere((magnitudes >= _EXACT_INTEGERS) & (magnitudes <= 2.0**64)).tolist():
        item = from_tensor(functools.reduce(operator.getitem, index, values))
        if np.asarray(item).dtype.kind in "iu" and int(item) != int(float(item)):
            raise SchemaError(
                f"{label} mixes numbers that no one dtype holds, so {int(item)} would become "
                f"{int(float(item))}. Pass only integers that all fit int64 or all fit uint64, or "
                "pass text. If the rounding does no harm, pass an np.float64 array."
            )


def refuse_underflow(label: str, values: Array, rounded: Array) -> None:
    """Raise SchemaError if a value that is not 0 has been rounded to 0."""
    nonzero_count = np.count_nonzero(rounded)
    if nonzero_count != rounded.size and nonzero_count != np.count_nonzero(values):
        value = values[(rounded == 0) & (values != 0)].item(0)
        raise _too_coarse_error(
            label,
            rounded.dtype,
            f"{value!r} would become 0. Store its logarithm, {_advice_to_widen(rounded.dtype)}",
        )


class RoundingGuard:
    """Watches the large values that are rounded into one column, and refuses those like a clock's.

    The checks raise SchemaError if two successive values would become equal, and most recent
    changes of that element are lost. `remedy` replaces the usual advice in that error.
    """

    def __init__(self, label: str, dtype: np.dtype[Any], remedy: str = "") -> None:
        self._label = label
        self._remedy = (
            remedy or f"Subtract an offset, such as the start time, {_advice_to_widen(dtype)}"
        )
        self._dtype = dtype
        self._coarse_from = COARSE_FROM[dtype]
        self._epsilon = float(np.finfo(dtype).eps)
        # The last rows that were accepted.
        self._recent: collections.deque[Any] = collections.deque(maxlen=_RECENT_STEPS)
        # The last call's rows, if they had Unix times. Each row may be another environment's.
        self._last_unix_times: Array | None = None

    def check_step(self, value: Any, size: float) -> None:
        """Check one step's number or array, whose `peak` is `size`.

        Most steps pass a quick test: no large element has a change so small that it might be lost.
        """
        if size < math.inf:  # The quick test needs a finite peak.
            changes = abs(value - self._recent[-1]) if self._recent else 0.0
            are_small = (changes >= _LEAST_CHANGE) & (changes < size * self._epsilon)
            # For a Python float, `are_small` is a bool, and the first test saves NumPy's calls.
            if are_small is False or not np.count_nonzero(
                are_small & (abs(value) >= self._coarse_from)
            ):
                self._recent.append(value if isinstance(value, float) else value.copy())
                return
        self.check_rows(np.array([value]))

    def check_rows(self, rows: Array) -> None:
        """Check the values of one or more steps. None of them may overflow the dtype."""
        has_times = 1 < len(rows) <= _MOST_ENVIRONMENTS and _are_unix_times(rows).all(axis=0).any()
        if (
            has_times
            and self._last_unix_times is not None
            and self._last_unix_times.shape == rows.shape
        ):
            self._check_environments(np.stack([self._last_unix_times, rows]))
        if len(rows) >= _RECENT_STEPS:
            # So many rows are evidence enough. Only the change that leads to them needs the past.
            self._check(rows[:1], list(self._recent))
            self._check(rows, [])
            self._recent.append(rows[-1].copy())
        else:
            self._check(rows, list(self._recent))
            self._recent.extend(rows.copy())
        self._last_unix_times = rows.copy() if has_times else None

    def _check_environments(self, steps: Array) -> None:
        """Check two successive calls as two steps of a vector environment, with a row for each.

        The environments' clocks may be far apart, so each row is compared with the same row of the
        call before, rather than with its neighbour.
        """
        (is_change,), (is_lost,) = _large_changes(steps, self._dtype)
        before, after = steps.astype(self._dtype)
        harmed = is_lost & (before == after) & (2 * is_lost.sum(axis=0) > is_change.sum(axis=0))
        if harmed.any():
            raise _collapse_error(self._label, self._dtype, steps, harmed[None], self._remedy)

    def _check(self, rows: Array, earlier: list[Any]) -> None:
        """Check the changes that lead to each of `rows`. The `earlier` rows count as evidence."""
        history = np.concatenate([earlier, rows]) if earlier else rows
        latest = history[-len(rows) - 1 :]
        _, is_lost = _large_changes(latest, self._dtype)
        if not is_lost.any():
            return
        rounded = latest.astype(self._dtype)
        harmed = is_lost & (rounded[1:] == rounded[:-1]) & _mostly_lost(history, self._dtype)
        if harmed.any():
            raise _collapse_error(self._label, self._dtype, latest, harmed, self._remedy)


class CollapseGuard:
    """Watches the values that are rounded into one column, and refuses if they keep becoming equal.

    Each element has a *credit*. A kept change adds 1 to it, up to `_MOST_CREDIT`, and a lost change
    takes 1 away. A lost change that leaves no credit raises SchemaError.

    Two kinds of lost change are excused. One is that of a value that settles, with each change a
    little smaller than the one before. The other is that of a value that has come far since its
    last *leap*, as a spring that comes to rest has. A leap is a single change that goes far, as at
    a reset.
    """

    def __init__(self, label: str, dtype: np.dtype[Any], size: int) -> None:
        self._label, self._dtype = label, dtype
        self._epsilon = float(np.finfo(dtype).eps)
        # The credit of each of a row's `size` elements. Wide rows start with some, since the more
        # elements there are, the likelier one of them loses its first change by chance.
        self._credit: Any = min(size // 4, _MOST_CREDIT)
        # The kept changes that `check_number` has counted, and that are not yet in the credit.
        self._kept_changes = 0
        # Each element's value after its last leap, and its last two values. NaN until it has them.
        self._after_leap: Any = math.nan
        self._before_last: Any = math.nan
        self._last: Any = math.nan
        # For `check_array`: the checked steps since a change was lost, and the steps until the next
        # check.
        self._steps_without_loss = self._steps_to_skip = 0

    def check_number(self, value: float) -> None:
        """Check one step of a column of single numbers. Only a doubtful change needs NumPy."""
        change, size = abs(value - self._last), abs(value)
        if not change <= size * _FAR:  # This also holds for the first change, which is NaN.
            self._after_leap = value
        if change > size * self._epsilon:
            self._kept_changes += 1
        elif change > size * _LEAST_RELATIVE_CHANGE:
            self.check_rows(np.array([value]))
            return
        self._before_last, self._last = self._last, value

    def check_array(self, value: Array) -> None:
        """Check one step's array. After many steps without a loss, most steps are skipped."""
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            if self._steps_to_skip < 2:  # The next check needs the two values before it.
                with np.errstate(all="ignore"):  # Across many skipped steps, a leap must be larger.
                    has_leapt = abs(value - self._last) > abs(value) / 2
                self._after_leap = np.where(has_leapt, value, self._after_leap)
                self._before_last, self._last = self._last, value.copy()
            return
        self._steps_without_loss = (
            0 if self.check_rows(value[None]) else self._steps_without_loss + 1
        )
        if self._steps_without_loss >= _QUIET_STEPS:
            self._steps_to_skip = _STEPS_UNWATCHED - 1

    def check_rows(self, rows: Array) -> bool:
        """Check the values of one or more steps. Returns whether a change was lost."""
        history = np.empty((len(rows) + 2, *rows.shape[1:]))
        history[0], history[1], history[2:] = self._before_last, self._last, rows
        with np.errstate(all="ignore"):
            rounded, changes = history[1:].astype(self._dtype), abs(history[1:] - history[:-1])
            # Row i of these three, and of the masks below, is about the change to `rows[i]`.
            previous_changes, changes, sizes = changes[:-1], changes[1:], abs(history[2:])
            is_lost = (rounded[1:] == rounded[:-1]) & (changes > sizes * _LEAST_RELATIVE_CHANGE)
            is_kept = changes > sizes * self._epsilon
            is_lost &= ~self._have_come_far(history[2:], ~(changes <= sizes * _FAR))
        credit = np.minimum(self._credit + self._kept_changes, _MOST_CREDIT)
        loses_a_change = bool(is_lost.any())
        if loses_a_change:
            least_changes = previous_changes / _FASTEST_SETTLING
            is_lost &= ~((changes < previous_changes) & (changes > least_changes))  # It settles.
            gains = (is_kept.astype(np.int64) - is_lost).cumsum(axis=0)
            # The credit after each row: a running sum that is capped at `_MOST_CREDIT` on the way.
            credits = gains + np.minimum(credit, _MOST_CREDIT - np.maximum.accumulate(gains))
            if (harmed := is_lost & (credits <= 0)).any():
                remedy = f"Subtract an offset, {_advice_to_widen(self._dtype)}"
                raise _collapse_error(self._label, self._dtype, history[1:], harmed, remedy)
            self._credit = credits[-1].copy()
        else:
            self._credit = credit + is_kept.sum(axis=0)
        self._kept_changes = self._steps_to_skip = 0
        self._before_last, self._last = (
            history[-2:].copy() if rows.ndim > 1 else history[-2:].tolist()
        )
        return loses_a_change

    def _have_come_far(self, rows: Array, leaps: Array) -> Array:
        """Whether each value is far from its element's value after the last leap up to that row.

        `leaps` marks the values that a leap led to. The last leaps are remembered for the next
        call.
        """
        starts = np.concatenate([np.broadcast_to(self._after_leap, (1, *rows.shape[1:])), rows])
        # For each row and element, pick the latest row with a leap; row 0 is from earlier calls.
        places = np.arange(1, len(starts)).reshape(-1, *[1] * (rows.ndim - 1))
        starts = np.take_along_axis(starts, np.maximum.accumulate(places * leaps), axis=0)
        if len(starts):
            self._after_leap = starts[-1].copy()
        are_far: Array = abs(rows - starts) > _FAR * abs(rows)
        return are_far


def _collapse_error(
    label: str, dtype: np.dtype[Any], rows: Array, harmed: Array, remedy: str
) -> SchemaError:
    """Return the error for the first value that `harmed` marks as rounding to the next row's."""
    first, second = rows[:-1][harmed].item(0), rows[1:][harmed].item(0)
    problem = f"{first!r} and {second!r} would both become {float(dtype.type(first))!r}"
    return _too_coarse_error(label, dtype, f"{problem}. {remedy}")


def _too_coarse_error(label: str, dtype: np.dtype[Any], problem: str) -> SchemaError:
    return SchemaError(
        f"{label} has dtype {dtype} in this table, which is too coarse for these values: {problem}."
    )


def _advice_to_widen(dtype: np.dtype[Any]) -> str:
    return (
        "or use a table whose first add has np.float64 values. If the rounding does no harm, pass "
        f"np.{dtype} values"
    )


def _are_unix_times(values: Array) -> Any:
    """Whether each value is a Unix time from 2001 to 2038, in one of four units.

    Such a value lies between the two edges of one unit, so an odd number of edges is below it.
    """
    return _UNIX_TIME_EDGES.searchsorted(values) & 1 == 1


def _mostly_lost(rows: Array, dtype: np.dtype[Any]) -> Array:
    """For each element of a row, whether most of its changes are finer than `dtype` can hold."""
    is_change, is_lost = _large_changes(rows, dtype)
    return np.asarray(2 * is_lost.sum(axis=0) > is_change.sum(axis=0))


def _large_changes(rows: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return two masks: where a large value changes between rows, and where that change is lost."""
    with np.errstate(all="ignore"):
        changes, sizes = abs(np.diff(rows, axis=0)), abs(rows[1:])
        is_change = (changes >= _LEAST_CHANGE) & (sizes >= COARSE_FROM[dtype])
        is_change &= abs(rows[:-1]) >= COARSE_FROM[dtype]
        return is_change, is_change & (changes < np.spacing(sizes.astype(dtype)))
