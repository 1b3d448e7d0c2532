"""The dtype and shape of an array's rows, and how many of them make a chunk."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array
from diskreplay._util.cached_property import cached_property


@dataclass(frozen=True)
class Layout:
    """How the rows of one array are stored.

    Attributes:
        dtype: The type of the values. `object` means one `str` or `bytes` in each row.
        shape: The shape of one row.
        chunk_rows: The number of rows in a chunk, which is the unit that is compressed and read.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    chunk_rows: int

    @cached_property
    def is_variable(self) -> bool:
        """Whether rows are strings or bytes, whose size varies."""
        return self.dtype.kind == "O"

    @cached_property
    def row_bytes(self) -> int:
        """The size of a row in an array. For a string or bytes, that is the size of a pointer."""
        return self.dtype.itemsize * math.prod(self.shape)

    def chunks_for(self, rows: int) -> int:
        """Return how many chunks are needed for `rows` rows."""
        return -(-rows // self.chunk_rows)

    def empty(self, rows: int) -> Array:
        """Return an uninitialized array of `rows` rows."""
        return np.empty((rows, *self.shape), self.dtype)


def raw_size(rows: Array) -> int:
    """Return the size of `rows` before compression. Strings and bytes count by their lengths."""
    return kernels.total_length(rows) if rows.dtype.kind == "O" else rows.nbytes
