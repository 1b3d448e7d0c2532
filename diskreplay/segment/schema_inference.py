"""Infers columns and their nesting from their first values, within the limits on a schema's size.

`Schema.infer` and `Schema.with_part` make a schema from the result. Dicts and tuples nest columns,
and any other value is one column, whose dtype and shape `infer_column` chooses.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay._util.validation import stored_name
from diskreplay.errors import SchemaError
from diskreplay.segment.column import TEXT_LAYOUT, Column, EncodedJson, infer_column, label_of
from diskreplay.segment.paths import Keys, Tree

DEEPEST_NESTING = 32
_LONGEST_PATH = 4096
MOST_COLUMNS = 10_000
# This counts the columns, and also the dicts and tuples around them.
_MOST_PARTS = 100_000
# The length of all paths together. The index and each segment's header repeat the paths, and must
# stay within the sizes that readers accept.
_LONGEST_PATHS = 2 << 20


class SchemaInference:
    """Walks through the first values of a table or a part, and collects their `columns`.

    With `one_step`, the values have no time axis. With `items`, they are for a table of items, in
    which arrays of objects or of text are stored as JSON. So is `infos` in any table, if it holds
    dicts.
    """

    def __init__(self, *, one_step: bool, items: bool) -> None:
        self.columns: list[Column] = []
        self._one_step, self._items = one_step, items
        self._part_count = 0

    def tree(self, keys: Keys, value: object) -> Tree:
        """Return the tree for the first values of the part at `keys`, and collect its columns."""
        if len(keys) > DEEPEST_NESTING:
            raise SchemaError(f"{label_of(keys[:1])} is nested more than {DEEPEST_NESTING} deep.")
        # This is checked on the way: a dict that repeats another dict can stand for vastly many.
        self._part_count += 1
        if len(self.columns) >= MOST_COLUMNS or self._part_count > _MOST_PARTS:
            raise SchemaError(
                f"A table has 1 to {MOST_COLUMNS:,} columns, and {label_of(keys[:1])} makes more. "
                "Join some of them into arrays."
            )
        is_infos = keys == ("infos",) and (
            isinstance(value, EncodedJson)
            or (isinstance(value, Mapping) if self._one_step else _holds_dicts(value))
        )
        if is_infos or (self._items and isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
            column = Column(keys, TEXT_LAYOUT, "json")
        elif isinstance(value, Mapping):
            return {key: self.tree((*keys, key), value[key]) for key in text_keys(keys, value)}
        elif isinstance(value, tuple):
            return tuple(self.tree((*keys, index), item) for index, item in enumerate(value))
        else:
            is_rewards = keys == ("rewards",)
            column = infer_column(keys, value, one_step=self._one_step, is_rewards=is_rewards)
        if self._items and column.encoding == "bytes":
            raise SchemaError(
                f"{label_of(keys)} holds bytes, which a batch cannot. Pass text or uint8."
            )
        self.columns.append(column)
        return column.path


def text_keys(keys: Keys, value: Mapping[Any, object]) -> list[str]:
    """Return the keys of the dict at `keys`. Raises unless each can be stored as a name."""
    for key in value:
        if not isinstance(key, str):
            where = f" under {label_of(keys)}" if keys else ""
            raise SchemaError(f"Column names must be text, got {key!r:.40}{where}. Use str().")
    return [stored_name("The column name", key) for key in value]


def within_limits(columns: list[Column]) -> list[Column]:
    """Return `columns`, or raise SchemaError if no schema may have them, not even a stored one."""
    if not 0 < len(columns) <= MOST_COLUMNS:
        raise SchemaError(f"A table has 1 to {MOST_COLUMNS:,} columns, got {len(columns)}.")
    for column in columns:
        if len(column.path) > _LONGEST_PATH:
            raise SchemaError(f"The name {column.label:.60}... is too long. Shorten it.")
    return columns


def within_limits_for_writing(columns: list[Column]) -> list[Column]:
    """Like `within_limits`, with one more limit that only new columns must meet."""
    if (length := sum(len(column.path) for column in columns)) > _LONGEST_PATHS:
        raise SchemaError(
            f"The paths of all columns can have {_LONGEST_PATHS:,} characters, got {length:,}. "
            "Shorten the names."
        )
    return within_limits(columns)


def _holds_dicts(value: object) -> bool:
    """Whether `value` is a sequence with a dict or None in it, like several steps' infos."""
    is_sequence = isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.ndim == 1
    )
    items: Any = value
    return is_sequence and any(item is None or isinstance(item, Mapping) for item in items)
