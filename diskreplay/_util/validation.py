"""Checks of the arguments that users pass, with one wording for what is wrong.

A check takes the argument's `name`, for the message, and its `value`. It returns the value in a
normal form, or raises `UsageError` or its subclass `WrongTypeError`. For example,
`whole("capacity", 1e6, least=1)` returns the int 1000000. The end of the file has helpers for
writing messages.
"""

import itertools
import math
import numbers
import os
import re
import reprlib
import sys
import warnings
from collections.abc import Iterable, Sequence, Set
from types import UnionType
from typing import TypeVar

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, as_array
from diskreplay.errors import UsageError, WrongTypeError

T = TypeVar("T")

LARGEST_COUNT = 2**60

_MAX_NAMES = 100_000
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_UNIT_EXPONENTS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 3, 80, 80
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def whole(name: str, value: object, least: int = 0, most: int = LARGEST_COUNT) -> int:
    """Return `value` as an int from `least` to `most`. A whole float such as 1e6 is accepted."""
    if type(value) is int and least <= value <= most:  # Every draw comes through here.
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise WrongTypeError(f"{name} must be a whole number, got {value!r}.")
    if not least <= value <= most:
        highest = "2**60" if most == LARGEST_COUNT else f"{most:,}"
        bound = f"at least {least}" if value < least else f"at most {highest}"
        raise UsageError(f"{name} must be {bound}, got {value}.")
    return int(value)


def real(name: str, value: object, most: float = math.inf) -> float:
    """Return `value` as a finite float from 0 to `most`."""
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
        raise WrongTypeError(f"{name} must be a number, got {value!r}.")
    number = float(value)
    if not (math.isfinite(number) and 0 <= number <= most):
        bound = "finite and 0 or more" if math.isinf(most) else f"from 0 to {most:g}"
        raise UsageError(f"{name} must be {bound}, got {value}.")
    return number


def flag(name: str, value: object) -> bool:
    """Return `value` as a bool. Values that are merely truthy or falsy are refused."""
    if not isinstance(value, bool | np.bool_):
        raise WrongTypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def choice(name: str, value: T, allowed: Sequence[T]) -> T:
    """Return `value` if it is one of `allowed`, which are strings or None."""
    if not isinstance(value, str | None) or value not in allowed:
        raise UsageError(f"{name} must be one of {listed(allowed)}, got {value!r}.")
    return value


def instance(name: str, value: object, kind: type | UnionType, expected: str) -> None:
    """Raise unless `value` is an instance of `kind`, which `expected` describes in words."""
    if not isinstance(value, kind):
        raise WrongTypeError(f"{name} must be {expected}, got {brief(value)}.")


def seed(value: object) -> int:
    """Return `value` as a seed: a non-negative int of any size."""
    if isinstance(value, int | np.integer) and value > LARGEST_COUNT:
        return int(value)
    return whole("seed", value)


def label(name: str, value: object) -> str:
    """Return `value` as the name of a table, a tag or a run: text of 1 to 1,000 characters."""
    if not isinstance(value, str):
        raise WrongTypeError(f"{name} must be text, got {value!r}.")
    if not 0 < len(value) <= 1000:
        raise UsageError(f"{name} must have 1 to 1,000 characters, got {len(value):,}.")
    return stored_name(name, value)


def stored_name(what: str, name: str) -> str:
    """Return `name` as the plain `str` that will come back from JSON. `what` is for the message.

    A member of a string enum becomes its value. A name that JSON would change is refused.
    """
    if _SURROGATE_PAIR.search(name):
        raise UsageError(
            f"{what} {name!r:.60} has the two halves of a UTF-16 character, which would come back "
            "as one. Decode it as UTF-16."
        )
    return str.__str__(name)


def name_list(name: str, value: object) -> list[str]:
    """Return an iterable of strings as a list. It refuses one string, and endless iterables."""
    is_iterable = isinstance(value, Iterable) and not isinstance(value, str)
    names = list(itertools.islice(value, _MAX_NAMES + 1)) if is_iterable else None  # type: ignore[call-overload]
    if names is None or not all(isinstance(item, str) for item in names):
        raise WrongTypeError(f"{name} must be a list of names, got {brief(value)}.")
    if len(names) > _MAX_NAMES:
        raise UsageError(
            f"{name} can have at most {_MAX_NAMES:,} names, and {brief(value)} has more."
        )
    return names


def byte_count(name: str, value: object) -> int:
    """Return a number of bytes, given as a number or as text such as "2GB" or "512MiB"."""
    if not isinstance(value, str):
        return whole(name, value)
    match = _SIZE.fullmatch(value)
    if match is None:
        raise UsageError(f'{name} must be bytes, or a size such as "2GB", got {value!r}.')
    number, prefix, binary_mark = match.groups(default="")
    base = 1024 if binary_mark else 1000
    return int(float(number) * base ** _UNIT_EXPONENTS[prefix.lower()])


def vector(name: str, value: object) -> Array:
    """Return a flat array, from an array, list or tensor of shape `(n,)` or `(n, 1)`."""
    if type(value) is np.ndarray and value.ndim == 1:
        return as_array(value)
    try:
        array = as_array(sorted(value) if isinstance(value, Set) else value)
    except (ValueError, TypeError, RuntimeError, MemoryError) as error:
        raise WrongTypeError(f"{name} must be a flat list or array of numbers: {error}") from error
    if array.ndim > 1 and array.shape[1:] != (1,):
        raise UsageError(f"{name} must have shape (n,) or (n, 1), got {array.shape}.")
    return array.reshape(-1)


def id_array(name: str, value: object) -> Array:
    """Return ids as flat int64. A boolean mask is refused, as it would mean the ids 0 and 1."""
    array = vector(name, value)
    if array.dtype.kind in "iu":
        return array.astype(np.int64, copy=False)
    if not len(array) and array.dtype != bool:
        return NO_INDEXES
    if array.dtype == bool:
        raise WrongTypeError(f"{name} must be ids, got a boolean mask. Pass ids[mask] instead.")
    raise WrongTypeError(f"{name} must be whole numbers, got {array.dtype}.")


def real_array(name: str, value: object) -> Array:
    """Return real numbers as a flat float64 array."""
    array = vector(name, value)
    if array.dtype.kind not in "biuf":
        raise WrongTypeError(f"{name} must be real numbers, got {array.dtype}.")
    return array.astype(np.float64, copy=False)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line, however deep in this package the call is."""
    level, frame = 1, sys._getframe()  # noqa: SLF001
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def brief(value: object) -> str:
    """Return the start of a value's repr. The whole repr could take minutes, or all memory."""
    return _BRIEF.repr(value)[:80]


def listed(names: Sequence[object], most: int = 20) -> str:
    """Join up to `most` names for a message, quoted so that control characters stay visible."""
    shown = ", ".join(map(repr, names[:most])) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def size_text(count: float) -> str:
    """Format a number of bytes for a message, in powers of 1000, such as "1.5 GB"."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"
