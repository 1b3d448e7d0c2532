"""Remembers what some columns say of each step: that it is left out, or which group it is in.

That is the step's *code*. It takes one byte, and more only beyond 254 groups. A step is read when
its code is first asked for. The codes go by position, so a merge and a trim keep them, and a commit
forgets only those of the handle's unflushed steps.
"""

import functools
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, distinct, grown
from diskreplay.read.catalog import Catalog
from diskreplay.read.catalog_history import CatalogOrigin
from diskreplay.read.live_steps import LiveSteps
from diskreplay.read.row_reader import RowReader
from diskreplay.segment.column import from_json

_UNREAD, _LEFT_OUT, FIRST_GROUP = 0, 1, 2
# This bounds the memory that a column of long texts takes while it is read.
_STEPS_AT_ONCE = 1 << 14
# For more numbers than this, it is quicker to find the distinct ones than to look each up.
_MOST_LOOKED_UP = 256


class StepCodes:
    """The codes of one catalog's steps, and of the catalogs that trims make of it.

    An exception in the middle of any method leaves the codes correct.

    Args:
        allowed: By a column's path, the values with which a step is not left out.
        group_path: The column whose values are the groups. With None, all steps are in one group.

    Attributes:
        values: By code, the value of each group in the column at `group_path`. It only grows.
    """

    def __init__(self, allowed: Mapping[str, Set[Any]], group_path: str | None) -> None:
        self.is_grouped = group_path is not None
        self.values: list[Any] = [None] * (FIRST_GROUP + (not self.is_grouped))
        self._code_by_value: dict[Any, int] = {}
        # Each column, and what gives one of its values a code. The last column decides the group.
        self._coders: list[tuple[str, Callable[[Any], int]]] = [
            (path, functools.partial(_allowed_code, values))
            for path, values in allowed.items()
            if path != group_path
        ]
        if group_path is not None:
            coder = functools.partial(self._group_code, allowed.get(group_path))
            self._coders.append((group_path, coder))
        self._codes: Array = np.zeros(0, np.uint8)
        # The catalog's origin, revision and count of positions at the last `follow`.
        self._origin: CatalogOrigin | None = None
        self._revision = self._position_count = 0

    def follow(self, catalog: Catalog) -> Array:
        """Catch up with the catalog's positions. Returns the distinct codes that were forgotten."""
        origin, forgotten = catalog.origin, NO_INDEXES
        if origin is not self._origin:
            trimmed = 0 if self._origin is None else origin.position - self._origin.position
            codes, count = self._codes[trimmed:], max(self._position_count - trimmed, 0)
            # Atomic (see _runtime/atomic.py), so that the origin always describes the codes.
            self._codes, self._position_count, self._origin = codes, count, origin
        if (truncation := catalog.truncation_since(self._revision)) is not None:
            renumbered = self._codes[truncation.position : self._position_count]
            forgotten = distinct(renumbered)
            renumbered[:] = _UNREAD
        self._codes = grown(self._codes, catalog.position_count)
        self._position_count, self._revision = catalog.position_count, catalog.revision
        return forgotten

    def are_kept(self, positions: Array) -> Array:
        """Whether each of these steps has been read, and is not left out."""
        are_kept: Array = self._codes.take(positions) >= FIRST_GROUP
        return are_kept

    def at(self, steps: LiveSteps, row_reader: RowReader, positions: Array) -> Array:
        """The codes of these steps, which are in order. Those never asked for must be live."""
        codes = self._codes.take(positions)
        unread = positions[np.logical_not(codes)]
        for start in range(0, len(unread), _STEPS_AT_ONCE):
            self._read(steps, row_reader, unread[start : start + _STEPS_AT_ONCE])
        return self._codes.take(positions) if len(unread) else codes

    def _read(self, steps: LiveSteps, row_reader: RowReader, positions: Array) -> None:
        """Set the codes of these live steps. A column is read only where earlier ones allow."""
        addresses = steps.addresses(*steps.at_positions(positions))
        (path, coder), *further_coders = self._coders
        codes = _coded(_column_values(row_reader, path, addresses), coder)
        for path, coder in further_coders:
            (kept,) = (codes != _LEFT_OUT).nonzero()
            if len(kept):
                codes[kept] = _coded(_column_values(row_reader, path, addresses.take(kept)), coder)
        if len(self.values) > 256**self._codes.itemsize:
            self._codes = self._codes.astype(np.min_scalar_type(len(self.values)))
        self._codes[positions] = codes

    def _group_code(self, allowed: Set[Any] | None, value: Any) -> int:
        if allowed is not None and value not in allowed:
            return _LEFT_OUT
        if value not in self._code_by_value:
            self.values.append(value)
            self._code_by_value[value] = len(self.values) - 1
        return self._code_by_value[value]


def _allowed_code(allowed: Set[Any], value: Any) -> int:
    return FIRST_GROUP if value in allowed else _LEFT_OUT


def _column_values(row_reader: RowReader, path: str, addresses: Array) -> Array:
    """Read a column past the cache. The addresses are those of steps in the order of their ranks.

    An online loop comes here for each new step. So steps that are all in one unflushed region are
    taken straight from it, for which `scan` needs several times as long, above all for text.
    """
    first, last = addresses.item(0), addresses.item(-1)
    for start, stop, arrays, row_numbers in row_reader.regions:
        if start <= first < stop and start <= last < stop:
            rows = addresses - start
            values = arrays[path].take(rows if row_numbers is None else row_numbers.take(rows) - 1)
            return from_json(values) if values.dtype.kind == "O" else values
    return row_reader.scan([path], addresses)[0].ravel()


def _coded(values: Array, coder: Callable[[Any], int]) -> Array:
    """Give each value its code."""
    if len(values) <= _MOST_LOOKED_UP or values.dtype.kind == "O":
        return np.fromiter(map(coder, values.tolist()), np.int64, len(values))
    if values.dtype.kind == "b":  # Any byte but 0 is true, which a search would get wrong.
        return np.where(values, coder(True), coder(False))
    present = distinct(values)
    return np.fromiter(map(coder, present.tolist()), np.int64).take(present.searchsorted(values))
