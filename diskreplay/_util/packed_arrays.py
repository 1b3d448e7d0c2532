"""RLlib's packed columns: a pickle, compressed by LZ4, in base64.

The pickle is never handed to NumPy, and nothing that it names is imported. Its few allowed names
stand for our own builders, which only ever make arrays of plain values.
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
# The most that is decompressed in one piece, here and in any other source.
LARGEST_PIECE = 512 << 20
# An LZ4 frame's header has at most 19 bytes.
_HEADER_CHARACTERS = 28
_BEST_RATIO = 256
_COUNTED_AT_ONCE = 64 << 10


def is_packed(value: object) -> bool:
    """Whether `value` is a packed text."""
    if isinstance(value, bytes):
        return value.startswith(_PREFIX.encode())
    return isinstance(value, str) and value.startswith(_PREFIX)


def unpacked_size(text: str | bytes) -> int:
    """The bytes that a packed text says that it holds; 0 if it does not say."""
    frame = extras.require("lz4.frame", "lz4")
    try:
        return int(
            frame.get_frame_info(base64.b64decode(text[:_HEADER_CHARACTERS]))["content_size"]
        )
    except (ValueError, RuntimeError):  # `unpack` tells what is wrong with it.
        return 0


def unpack(label: str, text: str | bytes) -> Any:
    """The arrays, lists, dicts and tuples in a packed text."""
    frame = extras.require("lz4.frame", "lz4")
    try:
        data = _decompressed(frame, text)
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
    """The arrays, numbers and containers in a pickle. Raises if it holds anything else."""
    return _finished(_Unpickler(io.BytesIO(pickled)).load())


class _TooLarge(Exception):  # noqa: N818
    """A packed text holds more than `LARGEST_PIECE`."""


def _decompressed(frame: Any, text: str | bytes) -> bytes:
    if unpacked_size(text) > LARGEST_PIECE:
        raise _TooLarge
    data = base64.b64decode(text)
    # A header need not tell the size, or the truth. So count first, unless it cannot be too much.
    if len(data) * _BEST_RATIO > LARGEST_PIECE:
        counter, size = frame.LZ4FrameDecompressor(), 0
        for start in range(0, len(data), _COUNTED_AT_ONCE):
            size += len(counter.decompress(data[start : start + _COUNTED_AT_ONCE]))
            if size > LARGEST_PIECE:
                raise _TooLarge
    return bytes(frame.decompress(data))


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        if not isinstance(code, str) or code[:1] not in tuple("biufcUSO") or not code[1:].isdigit():
            raise ValueError(f"it has the dtype {code!r:.40}")
        self.dtype = np.dtype(object if code[0] == "O" else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *placeholders: object) -> None:
        self.array: Array = np.zeros(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        self.array = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(data: Any, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> Array:
    if dtype.dtype.kind == "O":
        return objects(map(_finished, data), len(data)).reshape(shape)
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order).copy()


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return _from_buffer(data, dtype, (), "C")[()]


_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("ray.cloudpickle.cloudpickle_fast", "_numpy_frombuffer"): _from_buffer,
    ("collections", "OrderedDict"): dict,
    ("builtins", "set"): set,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        builder = _BUILDERS.get((module.replace("numpy._core", "numpy.core"), name))
        if builder is None:
            raise ValueError(f"it asks for {module}.{name}")
        # A fresh wrapper, because a pickle can set attributes on whatever it is given.
        return lambda *arguments: builder(*arguments)


def _finished(value: Any) -> Any:
    if isinstance(value, _Array):
        return value.array
    if isinstance(value, dict):
        return {key: _finished(item) for key, item in value.items()}
    return type(value)(map(_finished, value)) if isinstance(value, list | tuple) else value
