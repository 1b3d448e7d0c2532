"""Checks the user's input for each way of adding steps.

`Schema` checks each column's dtype and shape. The `check_*` functions here add the rules about
lengths and end flags. Each returns the input as flat columns by path, or raises `SchemaError`.
"""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.segment.schema import Columns, Schema, row_count


def check_episode(schema: Schema, user_input: object) -> Columns:
    """Check one whole episode, of which only the last step may have an end flag.

    `obs` may have one more row than the other columns, which is the final observation. It is then
    split into `obs` and `next_obs`.
    """
    columns = schema.check_rows(user_input)
    non_obs_path = next((path for path in schema.columns if path not in schema.next_obs), None)
    if (
        non_obs_path
        and schema.obs
        and len(columns[schema.obs[0]]) == len(columns[non_obs_path]) + 1
    ):
        if schema.has_next_obs(columns):
            raise SchemaError(
                "'obs' has one row more than the other columns, so its last row is the final "
                "observation. Leave out 'next_obs', or that row."
            )
        _require_equal_lengths(schema, {path: columns[path] for path in schema.obs})
        for path, next_column in schema.next_obs.items():
            observations = columns[path]
            columns[path] = observations[:-1]
            columns[next_column.path] = observations[1:]
    count = _require_equal_lengths(schema, columns)
    if not count:
        raise SchemaError("An episode needs at least one step, got columns with no rows.")
    for path in filter(None, (schema.terminateds, schema.truncateds)):
        early_ends = columns[path][:-1].nonzero()[0]
        if len(early_ends):
            raise SchemaError(
                f"{schema.columns[path].label} is set at step {early_ends[0]} of {count}, but "
                "add_episode takes one episode, which only its last step can end. Use add() for "
                "rows of several episodes."
            )
    return columns


def check_episodes(schema: Schema, user_input: object) -> Columns:
    """Check whole episodes that lie one after another. The caller knows where each one ends."""
    columns = schema.check_rows(user_input)
    _require_equal_lengths(schema, columns)
    return columns


def check_stream_rows(schema: Schema, user_input: object) -> Columns:
    """Check consecutive rows of one stream, or one row for each of many streams."""
    columns = schema.check_rows(user_input)
    schema.check_stream_flags()
    _require_equal_lengths(schema, columns)
    return columns


def check_step(schema: Schema, user_input: object) -> Columns:
    """Check one step of a stream. Its values have no leading axis of rows."""
    columns = schema.check_row(user_input)
    schema.check_stream_flags()
    return columns


def has_no_rows(user_input: Any) -> bool:
    """Whether the input has columns and all are empty. No schema can be inferred from those."""
    if type(user_input) is np.ndarray:
        return bool(user_input.shape[:1] == (0,))
    if isinstance(user_input, tuple):
        return bool(user_input) and all(map(has_no_rows, user_input))
    if type(user_input) is dict or isinstance(user_input, Mapping):
        return bool(len(user_input)) and all(map(has_no_rows, user_input.values()))
    if hasattr(user_input, "shape"):
        return tuple(user_input.shape[:1]) == (0,)
    is_sequence = isinstance(user_input, Sized) and not isinstance(user_input, str | bytes)
    return is_sequence and not user_input


def _require_equal_lengths(schema: Schema, columns: Columns) -> int:
    """Return the number of rows, or raise if the columns differ in it."""
    if len(set(map(len, columns.values()))) > 1:
        all_columns = (*schema.columns.values(), *schema.next_obs.values())
        labels = {column.path: column.label for column in all_columns}
        lengths = ", ".join(f"{labels[path]} {len(rows)}" for path, rows in columns.items())
        raise SchemaError(
            f"Columns must have one row a step, but their lengths differ: {lengths}. Only 'obs' "
            "may have one row more, in add_episode."
        )
    return row_count(columns)
