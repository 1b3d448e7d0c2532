"""Some of a table's columns, or parts of them, read together and nested as they were given."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.read.live_steps import LiveSteps
from diskreplay.segment.paths import Keys, Tree, leaves, nest, pruned
from diskreplay.segment.schema import NEXT_OBS, OBS, Schema

Arrays = dict[str, Array]


class ColumnSelection:
    """The `trees` of some top-level names, and the `paths` of their columns.

    The leaves of `next_obs` are paths of `obs`, which are read at other addresses. Those are the
    `next_paths`.
    """

    def __init__(self, schema: Schema, trees: Mapping[str, Tree]) -> None:
        self.trees = trees
        self._schema = schema
        self._next_obs = NEXT_OBS if schema.obs and NEXT_OBS in trees else None
        stored = {name: tree for name, tree in trees.items() if name != self._next_obs}
        self.paths = leaves(stored)
        self.next_paths = leaves(trees[NEXT_OBS]) if self._next_obs else []
        self._is_flat = not self._next_obs and all(type(tree) is str for tree in trees.values())

    @classmethod
    def named(
        cls, schema: Schema, names: Iterable[str], *, next_obs_follows: bool = False
    ) -> "ColumnSelection":
        """Raises unless each name is a column or a path in one.

        A bare `next_obs` has the parts that are named of `obs`, or else all. If it
        `next_obs_follows`, it has those parts even where it is not named.
        """
        parts: dict[Any, list[Keys]] = {}
        for name, *below in schema.keys_of(names):
            parts.setdefault(name, []).append(tuple(below))
        if schema.obs and OBS in parts and (next_obs_follows or () in parts.get(NEXT_OBS, ())):
            parts[NEXT_OBS] = [*parts[OBS], *filter(None, parts.get(NEXT_OBS, ()))]
        return cls(schema, {n: pruned(schema.readable[n], below) for n, below in parts.items()})

    def only(self, names: Collection[str]) -> "ColumnSelection":
        """What it has of these top-level names."""
        return ColumnSelection(
            self._schema, {n: tree for n, tree in self.trees.items() if n in names}
        )

    def without(self, names: Collection[str]) -> "ColumnSelection":
        """All but these top-level names."""
        return self.only(self.trees.keys() - set(names))

    def read(self, steps: LiveSteps, addresses: Array) -> dict[str, Any]:
        """The rows at `addresses`, for a selection without `next_paths`."""
        return self.nested(steps.gather_each(dict.fromkeys(self.paths, addresses)))

    def read_each(self, steps: LiveSteps, wanted: Arrays, next_wanted: Arrays) -> dict[str, Any]:
        """The rows at the addresses of each of `paths`, and of each of `next_paths`.

        It is one read, so a chunk or a frame that both need is decoded once.
        """
        if not next_wanted:
            return self.nested(steps.gather_each(wanted))
        shared = wanted.keys() & next_wanted.keys()
        joined = {path: np.append(wanted[path], next_wanted[path]) for path in shared}
        found = steps.gather_each(wanted | next_wanted | joined)
        next_found = found.copy()
        for path in shared:
            own, following = np.split(found[path], [wanted[path].size])
            found[path] = own.reshape(wanted[path].shape + own.shape[1:])
            next_found[path] = following.reshape(next_wanted[path].shape + own.shape[1:])
        return self.nested(found, next_found)

    def nested(self, arrays: Arrays, next_arrays: Arrays | None = None) -> dict[str, Any]:
        """The array of each of `paths` and of `next_paths`, nested under their names."""
        if self._is_flat:
            return dict(zip(self.trees, map(arrays.__getitem__, self.paths)))  # noqa: B905
        following = next_arrays or {}
        return {
            name: nest(tree, (following if name == self._next_obs else arrays).__getitem__)
            for name, tree in self.trees.items()
        }


def column_names(columns: object, argument: str = "columns") -> list[str] | None:
    """An argument of names as a list, or None for all."""
    return None if columns is None else list(dict.fromkeys(validation.name_list(argument, columns)))
