"""Turns the values of an update into columns and rows, and joins those columns to a schema."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError, WrongTypeError
from diskreplay.segment.column import Column, label_of, number_column, numeric
from diskreplay.segment.paths import Keys, grafted, keys_by_name, leaves, path_of
from diskreplay.segment.schema import NEXT_OBS, OBS, TERMINATEDS, TRUNCATEDS, Schema
from diskreplay.segment.schema_inference import DEEPEST_NESTING, within_limits

_ENDS_EPISODES = "says where the table's episodes end, which an overlay cannot change"
_RESERVED_NAMES = {
    NEXT_OBS: "is read from the next step's 'obs'. Update that",
    TERMINATEDS: _ENDS_EPISODES,
    TRUNCATEDS: _ENDS_EPISODES,
}


def named_arrays(values: object, id_shape: tuple[int, ...]) -> dict[Keys, Array]:
    """Return the arrays in a user's nested `values` by their keys, each with a row for each id."""
    validation.instance("values", values, Mapping, 'a dict such as {"deter": array}')
    arrays = {}
    for keys, part in nested.parts(values):
        if len(keys) > DEEPEST_NESTING:
            raise SchemaError(f"values can be nested at most {DEEPEST_NESTING} deep.")
        if isinstance(part, Mapping):
            if wrong := [key for key in part if not isinstance(key, str)]:
                raise WrongTypeError(f"The names in values must be text, got {wrong[0]!r:.80}.")
        elif not isinstance(part, tuple):
            array = numeric(label_of(keys), part)
            if array.shape[: len(id_shape)] != id_shape:
                raise SchemaError(
                    f"{label_of(keys)} has shape {array.shape}, which must begin with the shape "
                    f"of the ids, {id_shape}. Pass one row for each id."
                )
            arrays[keys] = array.reshape(math.prod(id_shape), *array.shape[len(id_shape) :])
    return arrays


def checked_rows(
    stored: Schema, existing: Mapping[str, Column], arrays: Mapping[Keys, Array]
) -> tuple[dict[str, Array], list[Column]]:
    """Return an update's rows by path in their columns' dtypes, and the columns that are new.

    `stored` is the table's schema, and `existing` has the overlay's columns by path. A new column
    gets the dtype and the shape of the stored column that it shadows, or else those of its rows.
    """
    rows, new_columns = {}, []
    for given_keys, array in arrays.items():
        keys = given_keys if path_of(given_keys) in existing else _keys_for(stored, given_keys)
        column = existing.get(path := path_of(keys))
        if column is None:
            column = _new_column(stored, keys, array)
            new_columns.append(column)
        if path in rows:
            raise SchemaError(f"values names {column.label} twice. Pass it once.")
        if array.shape[1:] != column.layout.shape:
            raise SchemaError(
                f"{column.label} has shape {column.layout.shape} a step, got {array.shape[1:]}. "
                "Reshape it, or use another name."
            )
        rows[path] = column.rows(array)
    if new_columns:
        extended(stored, [*existing.values(), *new_columns])  # Only for its checks.
    return rows, new_columns


def extended(stored: Schema, columns: Iterable[Column]) -> Schema:
    """Return a table's schema with an overlay's columns. Raises if a column cannot be in it."""
    tree, by_path = stored.tree, dict(stored.columns)
    for column in columns:
        shadowed = stored.columns.get(column.path)
        if shadowed is None:
            _require_free(tree, column)
            tree = grafted(tree, column.keys, column.path)
            by_path[column.path] = column
        elif _described(shadowed) != _described(column):
            raise SchemaError(
                f"{column.label} is {_described(column)} in the overlay, but "
                f"{_described(shadowed)} in the table. Use a new overlay."
            )
    return Schema(tree, within_limits([by_path[path] for path in leaves(tree)]), items=False)


def _keys_for(stored: Schema, given_keys: Keys) -> Keys:
    """Return the keys that a user means. A name such as "obs/state" is a part, as in `columns`."""
    name = "/".join(map(str, given_keys))
    if (keys := keys_by_name(stored.tree).get(name)) is not None:
        return keys
    if not all(isinstance(key, str) for key in given_keys):
        raise SchemaError(f"{label_of(given_keys)} is in a tuple. Pass an array, a list or a dict.")
    return tuple(validation.label("A name in values", key) for key in name.split("/"))


def _new_column(stored: Schema, keys: Keys, rows: Array) -> Column:
    if keys[0] in _RESERVED_NAMES:
        raise SchemaError(f"{keys[0]!r} {_RESERVED_NAMES[str(keys[0])]}, or use another name.")
    shadowed = stored.columns.get(path_of(keys))
    if shadowed is None:
        return number_column(keys, rows.dtype, rows.shape[1:])
    if shadowed.layout.dtype.kind == "O":
        raise SchemaError(
            f"An overlay holds numbers, unlike the table's {shadowed.label}. Use another name."
        )
    return number_column(keys, shadowed.layout.dtype, shadowed.layout.shape)


def _require_free(tree: Mapping[str, Any], column: Column) -> None:
    """Raise unless a column that the table lacks can be added to `tree`."""
    if column.keys[0] == OBS:
        raise SchemaError(
            f"The table has no column {column.label}, and an overlay cannot add to 'obs': an "
            "episode's final observation has no id. Use a name outside 'obs'."
        )
    node: Any = tree
    for key in column.keys:
        if not isinstance(node, Mapping):
            break
        if key not in node:
            return
        node = node[key]
    raise SchemaError(
        f"{column.label} would replace nested columns, or lie within an array. Nest it as the "
        "table and earlier updates do, or use another name."
    )


def _described(column: Column) -> str:
    return f"{column.layout.dtype} of shape {column.layout.shape}"
