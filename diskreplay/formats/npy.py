"""Arrays in NumPy's file format, alone or in an `.npz`, which are read as they are sliced."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from diskreplay._util import memory
from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.files import open_zip


def leaf(label: str, stream: IO[bytes]) -> Any:
    """The array that a stream begins with; None if it is a pickle."""
    npy = np.lib.format
    is_old = npy.read_magic(stream) == (1, 0)
    shape, is_fortran, dtype = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(
        stream
    )
    if dtype.hasobject:
        return None
    sizes.check_array(label, found := _Streamed(stream, shape, dtype))
    return _whole_array(label, stream, shape, dtype) if is_fortran or not shape else found


@contextlib.contextmanager
def members(file: Path, assembler: Assembler) -> Iterator[dict[str, Any]]:
    """The arrays of an `.npz`."""
    found = {}
    with open_zip(file) as archive, contextlib.ExitStack() as streams:
        for entry in archive.namelist():
            with assembler.naming.opening(name := entry.removesuffix(".npy")):
                array = leaf(f"{name!r} in {file}", streams.enter_context(archive.open(entry)))
                if array is None:
                    assembler.note(f"{name!r} is a pickle, which could run code, and was left out.")
                else:
                    found[name] = array
        yield found


class _Streamed:
    """Reading forwards is quick, also where the stream is compressed."""

    def __init__(self, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self._stream, self._start = stream, stream.tell()
        self._row_bytes = sizes.row_bytes(self)
        # The last row read, since a block of observations begins with the last of the one before.
        self._last_row = b""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        own = range(len(self))[rows]
        place, known = self._start + own.start * self._row_bytes, b""
        if self._stream.tell() - place == len(self._last_row) and len(own):
            known = self._last_row
        else:
            self._stream.seek(place)
        data = known + self._stream.read(len(own) * self._row_bytes - len(known))
        self._last_row = data[-self._row_bytes :]
        return np.frombuffer(data, self.dtype).reshape(len(own), *self.shape[1:])


def _whole_array(
    label: str, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Array:
    """A single value; or an array in Fortran order, each row of which is spread over all of it."""
    size, most = math.prod(shape) * dtype.itemsize, memory.memory_limit() // 4
    if size > most:
        raise FormatError(
            f"{label} is in Fortran order, so its {size:,} bytes would be read whole, and the most "
            f"is a quarter of the memory ({most:,}). Save np.ascontiguousarray of it."
        )
    return np.frombuffer(stream.read(size), dtype).reshape(shape, order="F")
