"""Some of a table's columns, read together and nested as they were given."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from diskreplay._arrays import Array
from diskreplay._options import listed
from diskreplay.errors import SchemaError, WrongTypeError
from diskreplay.read.live_steps import LiveSteps
from diskreplay.segment.schema import NEXT_OBS, Schema, nest


class Selection:
    """Some top-level names, and the `paths` of the columns under them."""

    def __init__(self, schema: Schema, names: Iterable[str]) -> None:
        self._trees = {name: schema.tree[name] for name in names}
        self._is_flat = all(isinstance(tree, str) for tree in self._trees.values())
        self.paths = [path for name in self._trees for path in schema.leaves(name)]

    def read(self, steps: LiveSteps, addresses: Array) -> dict[str, Any]:
        """The rows at `addresses`."""
        return self.nested(steps.gather_each(dict.fromkeys(self.paths, addresses)))

    def nested(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        """The array of each of `paths`, nested under their names."""
        if self._is_flat:
            return dict(zip(self._trees, map(arrays.__getitem__, self.paths)))  # noqa: B905
        return {name: nest(tree, arrays.__getitem__) for name, tree in self._trees.items()}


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
