"""The limits on a source's sizes, checked on what it declares before any of it is read."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay._util.packed_arrays import LARGEST_PIECE
from diskreplay.errors import FormatError
from diskreplay.storage.fields import LARGEST_STEP

# In characters.
LONGEST_JSON_LINE = 128 << 20
LONGEST_CSV_ROW = 32 << 20
MOST_CSV_CELLS = 100_000
_MOST_ROWS = 10**10
_BEST_RATIO_OF_DEFLATE = 1032


def check_array(label: str, leaf: Any, chunk_shape: Sequence[int] | None = None) -> None:
    """Raise if an array's rows, their number or its compressed chunks are past their limits."""
    shape = tuple(leaf.shape or ())
    check_step(label, row_bytes(leaf))
    if shape and shape[0] > _MOST_ROWS:
        raise FormatError(
            f"{label} has {shape[0]:,} rows, and the most is {_MOST_ROWS:,}. Split the dataset."
        )
    if chunk_shape is not None:
        check_piece(f"A chunk of {label}", math.prod(chunk_shape) * leaf.dtype.itemsize)


def row_bytes(leaf: Any) -> int:
    """The size of one row. For text of any length, that of a pointer."""
    return int(math.prod((leaf.shape or ())[1:]) * leaf.dtype.itemsize)


def check_step(label: str, size: int) -> None:
    """Raise if a table could not hold a step of this many bytes."""
    if size > LARGEST_STEP:
        raise FormatError(
            f"{label} has {size:,} bytes a step, and the most is {LARGEST_STEP >> 20} MiB. Check "
            "that the first axis is time, or leave the large columns out with drop= or --drop."
        )


def check_columns(where: str, step_bytes: Mapping[str, int]) -> None:
    """`check_step` of each column, and of all together but for the next observations."""
    for name, size in step_bytes.items():
        check_step(f"{name!r} in {where}", size)
    stored = (size for name, size in step_bytes.items() if not name.startswith(("next_", "new_")))
    check_step(where, sum(stored))


def check_piece(label: str, size: int) -> None:
    """Raise if something that can only be read whole is too large for that."""
    if size > LARGEST_PIECE:
        raise FormatError(
            f"{label} takes at least {size:,} bytes, and the most that is read in one piece is "
            f"{LARGEST_PIECE >> 20} MiB. Write the source again in smaller parts."
        )


def is_packed_too_tightly(size: int, packed_size: int) -> bool:
    """Whether a little of it, which a decompressor takes at once, may unpack to too much."""
    return size > max(LARGEST_PIECE, packed_size * _BEST_RATIO_OF_DEFLATE)


def whole(name: str, leaf: Any) -> Array:
    """All of an array that is needed at once, such as one of flags or of episodes' ends."""
    check_piece(repr(name), math.prod(leaf.shape) * leaf.dtype.itemsize)
    return np.asarray(leaf[:])


def pop_whole(leaves: dict[str, Any], name: str) -> Array:
    """`whole`, of an array that is taken out of `leaves`, so that it becomes no column."""
    return whole(name, leaves.pop(name))


def json_file(file: Path) -> Any:
    """What a JSON file holds."""
    check_piece(str(file), file.stat().st_size)
    return json.loads(file.read_bytes())
