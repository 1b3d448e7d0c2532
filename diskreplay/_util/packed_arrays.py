"""Safely unpacks RLlib's *packed* columns, which are pickles, compressed by LZ4, in base64.

The pickles come from datasets, so they are not trusted. Nothing that a pickle names is imported,
and NumPy's own unpickling code never runs. The few allowed names stand for the builders in this
file, which only ever make arrays of plain values.
"""

import base64
import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from diskreplay._util import extras
from diskreplay._util.arrays import Array, objects
from diskreplay.errors import SchemaError

# The magic number of an LZ4 frame, in base64.
_PREFIX = "BCJNG"
# The most bytes that are decompressed at once, here and by the readers of other formats.
LARGEST_PIECE = 512 << 20
# An LZ4 frame's header has at most 19 bytes, which these characters of base64 cover.
_HEADER_CHARACTERS = 28
# LZ4 never compresses by more than this factor.
_BEST_RATIO = 256
_BYTES_PER_COUNTING_STEP = 64 << 10


def is_packed(value: object) -> bool:
    """Whether `value` is a packed text."""
    if isinstance(value, bytes):
        return value.startswith(_PREFIX.encode())
    return isinstance(value, str) and value.startswith(_PREFIX)


def unpacked_size(text: str | bytes) -> int:
    """Return the unpacked size in bytes that the header of `text` claims, or 0 if it has none."""
    lz4_frame = extras.require("lz4.frame", "lz4")
    try:
        return int(
            lz4_frame.get_frame_info(base64.b64decode(text[:_HEADER_CHARACTERS]))["content_size"]
        )
    except (ValueError, RuntimeError):  # `unpack` will report what is wrong with the text.
        return 0


def unpack(label: str, text: str | bytes) -> Any:
    """Return the arrays, lists, dicts and tuples in a packed text. Errors call it `label`."""
    lz4_frame = extras.require("lz4.frame", "lz4")
    try:
        data = _decompressed(lz4_frame, text)
        if not data.startswith(b"\x80"):
            raise ValueError(
                "it is no pickle, but perhaps the pyarrow.serialize form of early 2019"
            )
        return plain_data(data)
    except _TooLarge:
        raise SchemaError(
            f"{label} unpacks to more than {LARGEST_PIECE >> 20} MiB, which is the most. Pack "
            "fewer steps together."
        ) from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise SchemaError(
            f"{label} is packed, but is not plain NumPy data: {error!s:.200}. None of it was run."
        ) from error


def plain_data(pickled: bytes) -> Any:
    """Return the arrays, numbers and containers in a pickle. Raises if it holds anything else."""
    return _with_real_arrays(_RestrictedUnpickler(io.BytesIO(pickled)).load())


class _TooLarge(Exception):  # noqa: N818
    """A packed text holds more than `LARGEST_PIECE`."""


def _decompressed(lz4_frame: Any, text: str | bytes) -> bytes:
    """Return the pickle in `text`. Raises `_TooLarge` before it would take too much memory."""
    if unpacked_size(text) > LARGEST_PIECE:
        raise _TooLarge
    data = base64.b64decode(text)
    # A header may omit the size, or lie. So if the result could be too large, first decompress in
    # small steps and only count the bytes.
    if len(data) * _BEST_RATIO > LARGEST_PIECE:
        counter, size = lz4_frame.LZ4FrameDecompressor(), 0
        for start in range(0, len(data), _BYTES_PER_COUNTING_STEP):
            size += len(counter.decompress(data[start : start + _BYTES_PER_COUNTING_STEP]))
            if size > LARGEST_PIECE:
                raise _TooLarge
    return bytes(lz4_frame.decompress(data))


class _PickledDtype:
    """Stands in for `np.dtype` in a pickle. It accepts only plain dtypes, which have no fields."""

    def __init__(self, code: str, *flags: object) -> None:
        if not isinstance(code, str) or code[:1] not in tuple("biufcUSO") or not code[1:].isdigit():
            raise ValueError(f"it has the dtype {code!r:.40}")
        self.dtype = np.dtype(object if code[0] == "O" else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _PickledArray:
    """Stands in for `np.ndarray` in a pickle, which creates an array empty and then fills it."""

    def __init__(self, *placeholders: object) -> None:
        self.array: Array = np.zeros(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        self.array = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(data: Any, dtype: _PickledDtype, shape: tuple[int, ...], order: Any) -> Array:
    if dtype.dtype.kind == "O":
        return objects(map(_with_real_arrays, data), len(data)).reshape(shape)
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order).copy()


def _scalar(dtype: _PickledDtype, data: bytes) -> Any:
    return _from_buffer(data, dtype, (), "C")[()]


# By module and name: what is called in place of each global that a pickle may ask for.
_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "dtype"): _PickledDtype,
    ("numpy", "ndarray"): _PickledArray,
    ("numpy.core.multiarray", "_reconstruct"): _PickledArray,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("ray.cloudpickle.cloudpickle_fast", "_numpy_frombuffer"): _from_buffer,
    ("collections", "OrderedDict"): dict,
    ("builtins", "set"): set,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        builder = _BUILDERS.get((module.replace("numpy._core", "numpy.core"), name))
        if builder is None:
            raise ValueError(f"it asks for {module}.{name}")
        # A fresh wrapper, because a pickle can set attributes on whatever it is given.
        return lambda *arguments: builder(*arguments)


def _with_real_arrays(value: Any) -> Any:
    """Return `value` with each `_PickledArray` in it replaced by its array."""
    if isinstance(value, _PickledArray):
        return value.array
    if isinstance(value, dict):
        return {key: _with_real_arrays(item) for key, item in value.items()}
    return type(value)(map(_with_real_arrays, value)) if isinstance(value, list | tuple) else value
