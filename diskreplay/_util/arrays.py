"""Small array tools that every layer uses."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from diskreplay._util import memory

Array = npt.NDArray[Any]

NO_INDEXES: Array = np.zeros(0, np.int64)

# To convert a `range`, NumPy first makes a Python int of each number. With more numbers than this,
# that takes minutes, or all memory.
_LONGEST_RANGE = 100_000_000
_MAX_AXES = 64
# Below this, an array is made without asking how much memory there is.
_LARGE_BYTES = 256 << 20
# The value of `dtype.isbuiltin` for dtypes that another package defines, such as JAX's bfloat16.
_USER_DEFINED = 2
# What such dtypes are converted to: the first of these that holds all their values.
_WIDER_DTYPES = (np.int8, np.float32, np.complex64)


def grown(array: Array, size: int, fill: int | str | tuple[int, ...] = 0) -> Array:
    """Return `array` if it has at least `size` rows, and otherwise a larger copy.

    The copy grows by at least half, so that repeated growth is cheap. Its new rows hold `fill`.
    """
    if size <= len(array):
        return array
    # Zeroed pages take no memory until they are written.
    larger = np.zeros((max(size, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    if fill:
        larger[len(array) :] = fill
    return larger


def least(values: Array) -> Any:
    """Return the minimum, or NaN if there is one. On a batch this is faster than `min`."""
    return values.item(values.argmin())


def greatest(values: Array) -> Any:
    """Return the maximum, or NaN if there is one. On a batch this is faster than `max`."""
    return values.item(values.argmax())


def distinct(numbers: Array) -> Array:
    """Return the sorted distinct values of a flat array. On a batch this beats `np.unique`."""
    ordered = np.sort(numbers)
    is_first = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    return ordered[is_first]


def are_in(values: Array, ascending: Array) -> Array:
    """Return `np.isin(values, ascending)`, making use of the fact that `ascending` is sorted."""
    is_in: Array = ascending.searchsorted(values, "right") > ascending.searchsorted(values)
    return is_in


def objects(items: Iterable[object], count: int) -> Array:
    """Return a flat object array of `count` items, even if the items are themselves lists."""
    return np.fromiter(items, object, count)


def from_tensor(value: Any) -> Any:
    """Convert a torch tensor or a JAX array to a NumPy array. Return anything else unchanged.

    A dtype that NumPy lacks, such as bfloat16, is widened to a standard dtype without loss.
    """
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        needs_widening = str(tensor.dtype).startswith(("torch.bfloat", "torch.float8"))
        return (tensor.float() if needs_widening else tensor).numpy()
    dtype = getattr(value, "dtype", None)
    if not isinstance(dtype, np.dtype):
        return value
    if dtype.isbuiltin == _USER_DEFINED and dtype.type.__module__ == "ml_dtypes":
        wider = next(candidate for candidate in _WIDER_DTYPES if np.can_cast(dtype, candidate))
        return np.asarray(value).astype(wider)
    is_jax_array = hasattr(value, "block_until_ready")
    return np.asarray(value) if is_jax_array else value


def innermost(value: Any) -> tuple[Any, int]:
    """Return the first leaf of nested lists, and the number of leaves, assuming none is ragged.

    For example, `[[1, 2, 3], [4, 5, 6]]` gives `(1, 6)`. A value that is no list is its own leaf.
    """
    count = 1
    for _ in range(_MAX_AXES):  # A list may contain itself.
        if not isinstance(value, list) or not value:
            break
        value, count = value[0], count * len(value)
    return value, count


def as_array(value: Any) -> Array:
    """Like `np.asarray`, but also convert tensors, and lists of tensors.

    Raises what NumPy raises, but at once where NumPy would first take minutes, or all memory.
    """
    if type(value) is np.ndarray and value.dtype.isbuiltin != _USER_DEFINED:
        return value
    first, count = innermost(value)
    if type(first) in (float, int, bool) and 8 * count < _LARGE_BYTES:
        return np.asarray(value)
    _require_convertible(first, count)
    if first is not value and not isinstance(first, np.ndarray | np.generic | int | float | str):
        value = [as_array(item) if type(item) is list else from_tensor(item) for item in value]
    array: Array = from_tensor(np.asarray(from_tensor(value)))
    return array


def require_memory(size: int) -> None:
    """Raise MemoryError unless this process has room for an array of `size` bytes."""
    if size >= _LARGE_BYTES:
        address_space = memory.address_space_left()
        room = memory.memory_limit() if address_space is None else address_space
        if size > room:
            raise MemoryError(f"it would take {size:,} bytes, and this process may use {room:,}")


def _require_convertible(first: Any, count: int) -> None:
    """Raise unless `count` items like `first` can become one array."""
    if isinstance(first, list) and first:
        raise ValueError(f"a list contains itself, or is nested more than {_MAX_AXES} deep")
    if type(first) is range and first[_LONGEST_RANGE:]:
        raise ValueError(f"a range can have at most {_LONGEST_RANGE:,} numbers, got {first}")
    if _is_endless(first):
        raise ValueError(f"a {type(first).__name__} gives more items than its length says")
    is_sequence = type(first) in (range, tuple)
    size = count * (8 * len(first) if is_sequence else getattr(first, "nbytes", 8))
    if count > 1:
        require_memory(size)


def _is_endless(value: Any) -> bool:
    """Whether `value` is a sequence whose indexes never run out, as when they wrap around."""
    kind = type(value)
    if hasattr(kind, "__iter__") or hasattr(kind, "__array__") or not hasattr(kind, "__len__"):
        return False
    return any(True for _ in itertools.islice(value, len(value), None))
