"""The forms in which steps are added, and the rules that their lengths and flags must meet."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.segment.schema import Columns, Schema, row_count


def episode(schema: Schema, given: object) -> Columns:
    """One whole episode, whose `obs` may have a last row for the final observation."""
    columns = schema.check_rows(given)
    other = next((path for path in schema.columns if path not in schema.next_obs), None)
    if other and schema.obs and len(columns[schema.obs[0]]) == len(columns[other]) + 1:
        if schema.has_next_obs(columns):
            raise SchemaError(
                "'obs' has one row more than the other columns, so its last row is the final "
                "observation. Leave out 'next_obs', or that row."
            )
        _common_length(schema, {path: columns[path] for path in schema.obs})
        for path, next_column in schema.next_obs.items():
            columns[path], columns[next_column.path] = columns[path][:-1], columns[path][1:]
    count = _common_length(schema, columns)
    if not count:
        raise SchemaError("An episode needs at least one step, got columns with no rows.")
    for path in filter(None, (schema.terminateds, schema.truncateds)):
        if len(early := columns[path][:-1].nonzero()[0]):
            raise SchemaError(
                f"{schema.columns[path].label} is set at step {early[0]} of {count}, but "
                "add_episode takes one episode, which only its last step can end. Use add() for "
                "rows of several episodes."
            )
    return columns


def episodes(schema: Schema, given: object) -> Columns:
    """Whole episodes one after another, whose ends the caller knows."""
    columns = schema.check_rows(given)
    _common_length(schema, columns)
    return columns


def rows(schema: Schema, given: object) -> Columns:
    """Rows of one stream, or one row of each of many."""
    columns = schema.check_rows(given)
    schema.check_stream_flags()
    _common_length(schema, columns)
    return columns


def step(schema: Schema, given: object) -> Columns:
    """One step of a stream, without the leading axis."""
    columns = schema.check_row(given)
    schema.check_stream_flags()
    return columns


def has_no_rows(given: Any) -> bool:
    """Whether there are columns and all are empty, so that they cannot fix a schema."""
    if type(given) is np.ndarray:
        return bool(given.shape[:1] == (0,))
    if isinstance(given, Mapping | tuple):
        parts = list(given.values() if isinstance(given, Mapping) else given)
        return bool(parts) and all(map(has_no_rows, parts))
    if hasattr(given, "shape"):
        return tuple(given.shape[:1]) == (0,)
    return isinstance(given, Sized) and not isinstance(given, str | bytes) and not given


def _common_length(schema: Schema, columns: Columns) -> int:
    if len(set(map(len, columns.values()))) > 1:
        labels = {c.path: c.label for c in (*schema.columns.values(), *schema.next_obs.values())}
        lengths = ", ".join(f"{labels[path]} {len(rows)}" for path, rows in columns.items())
        raise SchemaError(
            f"Columns must have one row a step, but their lengths differ: {lengths}. Only 'obs' "
            "may have one row more, in add_episode."
        )
    return row_count(columns)
