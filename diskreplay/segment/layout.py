"""The dtype and shape of an array's rows, and how many of them make a chunk."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay._util.cached_property import cached_property


@dataclass(frozen=True)
class Layout:
    """`shape` is that of one row. The dtype `object` means one `str` or `bytes` a row."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    chunk_rows: int

    @cached_property
    def is_variable(self) -> bool:
        """Whether rows are strings or bytes, whose size varies."""
        return self.dtype.kind == "O"

    @cached_property
    def row_bytes(self) -> int:
        """The size of a row in an array; for an object, that of its pointer."""
        return self.dtype.itemsize * math.prod(self.shape)

    def chunks_for(self, rows: int) -> int:
        """How many chunks hold `rows` rows."""
        return -(-rows // self.chunk_rows)

    def empty(self, rows: int) -> Array:
        """An array for `rows` rows, not yet filled."""
        return np.empty((rows, *self.shape), self.dtype)


def raw_size(rows: Array) -> int:
    """The bytes of `rows` before compression."""
    return sum(map(len, rows)) if rows.dtype.kind == "O" else rows.nbytes
