"""Holds a log's columns in temporary files, until their types and their rows' order are known."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay._util.extras import pyarrow
from diskreplay.errors import FormatError
from diskreplay.formats import arrow
from diskreplay.formats.readers import cells
from diskreplay.formats.readers.records import Places


class Spill:
    """Rows are numbered as they come. A column has texts, bytes, or numbers of one shape."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self.places: list[Places] = []
        self.starts = [0]
        self.row_bytes = 0
        self.shapes: dict[str, list[int]] = {}
        self.dtypes: dict[str, set[np.dtype[Any]]] = {}
        # The columns with integers that float64 would round.
        self._large: set[str] = set()

    def where(self, row: int) -> str:
        """For a message."""
        block = int(np.searchsorted(self.starts, row, "right")) - 1
        return self.places[block].of(row - self.starts[block])

    def gaps(self, name: str, column: Any, places: Places) -> tuple[Array, Array]:
        """Note a block's column's type. Returns which rows have a null, and only nulls or NaN."""
        dtypes, is_null = self.dtypes.setdefault(name, set()), _as_bools(column.is_null())
        if not len(present := np.flatnonzero(~is_null)):
            return is_null, is_null
        filled = column.drop_null()
        usual = self.shapes.setdefault(name, arrow.unnested(filled[:1])[1])
        values, shape = arrow.unnested(filled)
        if arrow.is_list(values.type) or shape != usual:
            unlike = (n for n in present if arrow.unnested(column[n : n + 1])[1] != usual)
            raise FormatError(
                f"{name!r} in {places.of(int(next(unlike, present[0])))} does not have the shape "
                f"{tuple(usual)} throughout. Pad it, or leave it out with drop= or --drop."
            )
        if values.type != "null":
            dtypes.add(values[:0].to_numpy(zero_copy_only=False).dtype)
        if str(values.type).endswith("int64") and cells.has_large(values):
            self._large.add(name)
        has_null, is_blank = is_null.copy(), is_null
        if (absent := values.is_null(nan_is_null=True)).true_count:
            has_null[present] = _as_bools(values.is_null()).reshape(len(present), -1).any(axis=1)
            is_blank[present] = _as_bools(absent).reshape(len(present), -1).all(axis=1)
        return has_null, is_blank

    def add(self, columns: Mapping[str, Any], places: Places) -> None:
        """A block, whose columns `gaps` has seen."""
        batch = pyarrow.RecordBatch.from_pydict(dict(columns))
        with pyarrow.ipc.new_file(self._file(len(self.places)), batch.schema) as file:
            file.write(batch)
        self.places.append(places)
        self.starts.append(self.starts[-1] + len(batch))
        self.row_bytes = max(self.row_bytes, batch.nbytes // len(batch))

    def dtype(self, names: Sequence[str], *, prefers_floats: bool = False) -> np.dtype[Any]:
        """One that holds all these columns exactly."""
        dtypes = set().union(*(self.dtypes[name] for name in names)) or {np.dtype(float)}
        dtype, large = np.result_type(*dtypes), sorted(self._large.intersection(names))
        if large and dtype.kind == "f":
            if any(each.kind == "f" for each in dtypes):
                raise FormatError(
                    f"{large[0]!r} has integers above 2**53 beside gaps or fractions, so float64 "
                    "would round them. Fill the gaps, or leave it out with drop= or --drop."
                )
            return np.dtype(np.uint64)  # A negative number is refused by the cast.
        return np.dtype(float) if prefers_floats and dtype.kind == "i" and not large else dtype

    def column(self, name: str, dtype: Any = None) -> Array:
        """All rows of one."""
        return self.read({name: dtype or self.dtype([name])}, np.arange(self.starts[-1]))[name]

    def read(self, dtypes: Mapping[str, Any], rows: Array) -> dict[str, Array]:
        """These rows of these columns. A null is NaN, 0 or empty."""
        found = {n: np.empty((len(rows), *self.shapes.get(n, ())), d) for n, d in dtypes.items()}
        order = np.argsort(rows, kind="stable")
        bounds = itertools.pairwise(np.searchsorted(rows[order], self.starts).tolist())
        for block, own in ((n, order[a:b]) for n, (a, b) in enumerate(bounds) if a < b):
            wanted, into = _as_slice(rows[own] - self.starts[block]), _as_slice(own)
            with pyarrow.memory_map(self._file(block)) as file:
                batch = pyarrow.ipc.open_file(file).get_batch(0).select(list(dtypes))
                batch = batch[wanted] if isinstance(wanted, slice) else batch.take(wanted)
                for name, array in found.items():
                    array[into] = _as_array(batch[name], array)
        return found

    def _file(self, block: int) -> str:
        return str(self._folder / f"{block}.arrow")


def _as_bools(column: Any) -> Array:
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _as_slice(rows: Array) -> Any:
    """If the rows follow each other, which is far quicker."""
    return slice(int(rows[0]), int(rows[-1]) + 1) if (np.diff(rows) == 1).all() else rows


def _as_array(column: Any, like: Array) -> Any:
    if column.null_count == len(column):
        return {"f": np.nan, "O": b"" if "binary" in str(column.type) else ""}.get(
            like.dtype.kind, 0
        )
    if like.dtype.kind == "O":
        return column.fill_null("").to_numpy(zero_copy_only=False)
    values = arrow.unnested(column.drop_null() if column.null_count else column)[0]
    values = values.cast(pyarrow.from_numpy_dtype(like.dtype))
    numbers = values.to_numpy(zero_copy_only=False).reshape(-1, *like.shape[1:])
    if not column.null_count:
        return numbers
    filled = np.full((len(column), *like.shape[1:]), _as_array(column[:0], like), like.dtype)
    filled[_as_bools(column.is_valid())] = numbers
    return filled
