"""Some of a table's columns, or parts of them, read together and nested as they were given."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.kernels.rows import AddressRanges
from diskreplay.read.live_steps import LiveSteps
from diskreplay.segment.paths import Keys, Tree, leaves, nest, pruned
from diskreplay.segment.schema import NEXT_OBS, OBS, Schema

Arrays = dict[str, Array]


class ColumnSelection:
    """The columns that a caller wants, and how to nest their arrays in the result.

    `next_obs` is not a column of its own: its values are those of `obs`, read at other addresses.
    Only in a table of items, whose `schema.obs` is empty, is it a column like any other.

    Attributes:
        trees: By top-level name: a column's path, or nested containers of paths. An example is
            `{"obs": {"state": "obs/state"}, "rewards": "rewards"}`.
        paths: The columns to read at the steps' own addresses.
        next_paths: The columns of `obs` to read at the addresses of the next observations.
    """

    def __init__(self, schema: Schema, trees: Mapping[str, Tree]) -> None:
        self.trees = trees
        self._schema = schema
        self._next_obs = NEXT_OBS if schema.obs and NEXT_OBS in trees else None
        stored = {name: tree for name, tree in trees.items() if name != self._next_obs}
        self.paths = leaves(stored)
        self.next_paths = leaves(trees[NEXT_OBS]) if self._next_obs else []

    @classmethod
    def named(
        cls, schema: Schema, names: Iterable[str], *, next_obs_follows: bool = False
    ) -> "ColumnSelection":
        """Select columns by the names that a user gave. Raises unless each is a column or in one.

        The name `next_obs` alone selects the same parts as are named of `obs`, or all parts if none
        is. With `next_obs_follows`, `next_obs` gets those parts even if it is not named.
        """
        # By top-level name: the keys of each part that is named below it, or () for the whole.
        parts: dict[Any, list[Keys]] = {}
        for name, *below in schema.keys_of(names):
            parts.setdefault(name, []).append(tuple(below))
        if schema.obs and OBS in parts and (next_obs_follows or () in parts.get(NEXT_OBS, ())):
            parts[NEXT_OBS] = [*parts[OBS], *filter(None, parts.get(NEXT_OBS, ()))]
        return cls(
            schema, {name: pruned(schema.readable[name], below) for name, below in parts.items()}
        )

    def only(self, names: Collection[str]) -> "ColumnSelection":
        """A selection of only those top-level names that are in `names`."""
        return ColumnSelection(
            self._schema, {name: tree for name, tree in self.trees.items() if name in names}
        )

    def without(self, names: Collection[str]) -> "ColumnSelection":
        """A selection without these top-level names."""
        return self.only(self.trees.keys() - set(names))

    def read(self, steps: LiveSteps, addresses: Array) -> dict[str, Any]:
        """Read all columns at `addresses`, and nest them. There must be no `next_paths`."""
        return self.nested(steps.gather_each(dict.fromkeys(self.paths, addresses)))

    def read_each(self, steps: LiveSteps, wanted: Arrays, next_wanted: Arrays) -> dict[str, Any]:
        """Read each column at addresses of its own, and nest the results.

        `wanted` has the addresses for each of `paths`, and `next_wanted` for each of `next_paths`.
        It is a single read, so a chunk or a frame that both need is decoded once.
        """
        if not next_wanted:
            return self.nested(steps.gather_each(wanted))
        shared_paths = wanted.keys() & next_wanted.keys()
        joined = {
            path: np.concatenate((wanted[path], next_wanted[path]), axis=None)
            for path in shared_paths
        }
        arrays = steps.gather_each(wanted | next_wanted | joined)
        next_arrays = arrays.copy()
        for path in shared_paths:
            rows, count = arrays[path], wanted[path].size
            arrays[path] = rows[:count].reshape(wanted[path].shape + rows.shape[1:])
            next_arrays[path] = rows[count:].reshape(next_wanted[path].shape + rows.shape[1:])
        return self.nested(arrays, next_arrays)

    def read_ranges(
        self, steps: LiveSteps, ranges: AddressRanges, next_ranges: AddressRanges | None
    ) -> dict[str, Any]:
        """Like `read_each`, with all `paths` at `ranges`, and all `next_paths` at `next_ranges`."""
        wanted = dict.fromkeys(self.paths, ranges)
        if next_ranges is None:
            return self.nested(steps.gather_ranges(wanted))
        row_count, width = ranges.shape
        joined = AddressRanges(
            np.concatenate([ranges.starts, next_ranges.starts]),
            np.concatenate([ranges.counts, next_ranges.counts]),
            np.concatenate([ranges.places, next_ranges.places + row_count * width]),
            (2 * row_count, width),
        )
        next_wanted = {path: joined if path in wanted else next_ranges for path in self.next_paths}
        arrays = steps.gather_ranges(wanted | next_wanted)
        next_arrays = arrays.copy()
        for path in wanted.keys() & next_wanted.keys():
            arrays[path], next_arrays[path] = arrays[path][:row_count], arrays[path][row_count:]
        return self.nested(arrays, next_arrays)

    def nested(self, arrays: Arrays, next_arrays: Arrays | None = None) -> dict[str, Any]:
        """Nest the arrays, given by path, as `trees` says. `next_obs` takes `next_arrays`."""
        batch = {}
        for name, tree in self.trees.items():
            source = (next_arrays or {}) if name == self._next_obs else arrays
            batch[name] = source[tree] if type(tree) is str else nest(tree, source.__getitem__)
        return batch


def column_names(columns: object, argument: str = "columns") -> list[str] | None:
    """Check a user's `columns` argument, and return its distinct names. None means all."""
    return None if columns is None else list(dict.fromkeys(validation.name_list(argument, columns)))
