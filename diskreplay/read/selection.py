"""Some of a table's columns, read together and nested as they were given."""

from collections.abc import Iterable, Sequence
from typing import Any

from diskreplay._arrays import Array
from diskreplay._options import listed
from diskreplay.errors import SchemaError, WrongTypeError
from diskreplay.read.rows import Reader
from diskreplay.segment.schema import NEXT_OBS, Schema, nest


class Selection:
    """Top-level names, and the `numbers` of the columns under them."""

    def __init__(self, schema: Schema, names: Iterable[str]) -> None:
        self._trees = {name: schema.tree[name] for name in names}
        self.is_flat = all(isinstance(tree, int) for tree in self._trees.values())
        self.numbers = [number for name in self._trees for number in schema.leaves(name)]

    def read(self, reader: Reader, addresses: Array) -> dict[str, Any]:
        """The rows at `addresses`."""
        return self.nested(reader.read(self.numbers, addresses))

    def nested(self, arrays: Sequence[Array]) -> dict[str, Any]:
        """Name an array for each of `numbers`."""
        if self.is_flat:
            return dict(zip(self._trees, arrays, strict=True))
        by_number = dict(zip(self.numbers, arrays, strict=True))
        return {name: nest(tree, by_number.__getitem__) for name, tree in self._trees.items()}


def column_names(columns: object) -> list[str] | None:
    """The `columns` argument as a list, or None for all."""
    if columns is None:
        return None
    names = (
        list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else None
    )
    if names is None or not all(isinstance(name, str) for name in names):
        raise WrongTypeError(f"columns must be a list of names, got {columns!r:.80}.")
    return list(dict.fromkeys(names))


def refuse_unknown_columns(names: Iterable[str], schema: Schema, extra: Sequence[str] = ()) -> None:
    """Raise unless each name is a column, or one of `extra`."""
    known = [*schema.tree, *([NEXT_OBS] if schema.obs else []), *extra]
    if unknown := [name for name in names if name not in known]:
        raise SchemaError(f"There is no column {listed(unknown)}. Choose from {listed(known)}.")
