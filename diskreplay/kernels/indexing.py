"""Indexing that refuses what the compiled kernels refuse."""

from diskreplay._util.arrays import Array


def checked_take(array: Array, rows: Array) -> Array:
    """`array[rows]`, but a negative index raises IndexError, as it does in the compiled kernels."""
    refuse_negative(rows)
    return array.take(rows, axis=0)


def refuse_negative(indexes: Array) -> None:
    """Raise IndexError if an index is negative."""
    if indexes.size and indexes.item(indexes.argmin()) < 0:
        raise IndexError("an index is negative")
