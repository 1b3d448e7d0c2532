"""Small array tools that every layer uses."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from diskreplay._util import memory

Array = npt.NDArray[Any]

NO_INDEXES: Array = np.zeros(0, np.int64)

# NumPy makes a Python int of each number first, so a longer one takes minutes, or all memory.
_LONGEST_RANGE = 100_000_000
_MOST_AXES = 64
# Below this, an array is made without asking how much memory there is.
_LARGE_BYTES = 256 << 20
_USER_DEFINED = 2
_WIDER_DTYPES = (np.int8, np.float32, np.complex64)


def grown(array: Array, size: int, fill: int | tuple[int, ...] = 0) -> Array:
    """`array` if it has `size` rows, or a copy with room to spare whose new rows hold `fill`."""
    if size <= len(array):
        return array
    # Zeroed pages take no memory until they are written.
    larger = np.zeros((max(size, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    if fill:
        larger[len(array) :] = fill
    return larger


def least(values: Array) -> Any:
    """The least value, or a NaN. On a batch this takes a third of the time of `min`."""
    return values.item(values.argmin())


def greatest(values: Array) -> Any:
    """Like `least`."""
    return values.item(values.argmax())


def distinct(numbers: Array) -> Array:
    """The sorted distinct values of a flat array; quicker than `np.unique` on a batch."""
    ordered = np.sort(numbers)
    first = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    return ordered[first]


def are_in(values: Array, rising: Array) -> Array:
    """`np.isin`, without sorting what is sorted already."""
    found: Array = rising.searchsorted(values, "right") > rising.searchsorted(values)
    return found


def objects(items: Iterable[object], count: int) -> Array:
    """A flat object array, even where the items are lists."""
    return np.fromiter(items, object, count)


def from_tensor(value: Any) -> Any:
    """A torch tensor or a JAX array as a NumPy array; anything else as it is.

    Dtypes that NumPy lacks, such as bfloat16, become the usual one that holds each of their values.
    """
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        is_foreign = str(tensor.dtype).startswith(("torch.bfloat", "torch.float8"))
        return (tensor.float() if is_foreign else tensor).numpy()
    dtype = getattr(value, "dtype", None)
    if not isinstance(dtype, np.dtype):
        return value
    if dtype.isbuiltin == _USER_DEFINED and dtype.type.__module__ == "ml_dtypes":
        return np.asarray(value).astype(next(t for t in _WIDER_DTYPES if np.can_cast(dtype, t)))
    return np.asarray(value) if hasattr(value, "block_until_ready") else value


def innermost(value: Any) -> tuple[Any, int]:
    """The first item of nested lists that is no list, and how many the lists have if not ragged."""
    count = 1
    for _ in range(_MOST_AXES):  # A list may contain itself.
        if not isinstance(value, list) or not value:
            break
        value, count = value[0], count * len(value)
    return value, count


def as_array(value: Any) -> Array:
    """`np.asarray`, also of tensors and of lists of them.

    Raises what NumPy raises, but at once where NumPy would first take minutes, or all memory.
    """
    if type(value) is np.ndarray and value.dtype.isbuiltin != _USER_DEFINED:
        return value
    first, count = innermost(value)
    if type(first) in (float, int, bool) and 8 * count < _LARGE_BYTES:
        return np.asarray(value)
    _refuse_vast(first, count)
    if first is not value and not isinstance(first, np.ndarray | np.generic | int | float | str):
        value = [as_array(item) if type(item) is list else from_tensor(item) for item in value]
    array: Array = from_tensor(np.asarray(from_tensor(value)))
    return array


def require_memory(size: int) -> None:
    """Raise MemoryError unless this process has room for an array of `size` bytes."""
    if size >= _LARGE_BYTES:
        left = memory.address_space_left()
        if size > (room := memory.memory_limit() if left is None else left):
            raise MemoryError(f"it would take {size:,} bytes, and this process may use {room:,}")


def _refuse_vast(first: Any, count: int) -> None:
    """Raise unless `count` items like `first` can become one array."""
    if isinstance(first, list) and first:
        raise ValueError(f"a list contains itself, or is nested more than {_MOST_AXES} deep")
    if type(first) is range and first[_LONGEST_RANGE:]:
        raise ValueError(f"a range can have at most {_LONGEST_RANGE:,} numbers, got {first}")
    if _is_endless(first):
        raise ValueError(f"a {type(first).__name__} gives more items than its length says")
    is_sequence = type(first) in (range, tuple)
    size = count * (8 * len(first) if is_sequence else getattr(first, "nbytes", 8))
    if count > 1:
        require_memory(size)


def _is_endless(value: Any) -> bool:
    """Whether it is a sequence whose indexes never run out, as when they wrap around."""
    kind = type(value)
    if hasattr(kind, "__iter__") or hasattr(kind, "__array__") or not hasattr(kind, "__len__"):
        return False
    return any(True for _ in itertools.islice(value, len(value), None))
