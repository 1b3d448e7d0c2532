"""The forms in which steps are added, and the rules that their lengths and flags must meet."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._arrays import Array, from_tensor
from diskreplay.errors import SchemaError
from diskreplay.segment.column import Column
from diskreplay.segment.schema import Schema, Steps


def episode(schema: Schema, given: object) -> Steps:
    """One whole episode, whose `obs` may have a last row for the final observation."""
    columns, next_obs = schema.check_rows(given)
    others = [number for number in range(len(columns)) if number not in schema.obs]
    if others and schema.obs and len(columns[schema.obs[0]]) == len(columns[others[0]]) + 1:
        if next_obs is not None:
            raise SchemaError(
                "'obs' has one row more than the other columns, so its last row is the final "
                "observation. Leave out 'next_obs', or that row."
            )
        _common_length([schema.columns[n] for n in schema.obs], [columns[n] for n in schema.obs])
        next_obs = [columns[number][1:] for number in schema.obs]
        columns = [rows[:-1] if n in schema.obs else rows for n, rows in enumerate(columns)]
    steps = Steps(columns, next_obs)
    count = _length(schema, steps)
    if not count:
        raise SchemaError("An episode needs at least one step, got columns with no rows.")
    for number in (schema.terminateds, schema.truncateds):
        if number is not None and len(early := columns[number][:-1].nonzero()[0]):
            raise SchemaError(
                f"{schema.columns[number].label} is set at step {early[0]} of {count}, but "
                "add_episode takes one episode, which only its last step can end. Use add() for "
                "rows of several episodes."
            )
    return steps


def rows(schema: Schema, given: object) -> Steps:
    """Rows of one stream, or one row of each of many."""
    steps = schema.check_rows(given)
    schema.check_stream_flags()
    _length(schema, steps)
    return steps


def step(schema: Schema, given: object) -> Steps:
    """One step of a stream, without the leading axis."""
    steps = schema.check_row(given)
    schema.check_stream_flags()
    return steps


def has_no_rows(given: Any) -> bool:
    """Whether there are columns and all are empty, so that they cannot fix a schema."""
    if isinstance(given, Mapping | tuple):
        parts = list(given.values() if isinstance(given, Mapping) else given)
        return bool(parts) and all(map(has_no_rows, parts))
    return not given if isinstance(given, list) else np.shape(from_tensor(given))[:1] == (0,)


def _length(schema: Schema, steps: Steps) -> int:
    arrays = steps.columns + (steps.next_obs or [])
    return _common_length(schema.columns + schema.next_columns, arrays)


def _common_length(columns: Sequence[Column], arrays: Sequence[Array]) -> int:
    if len(set(map(len, arrays))) > 1:
        lengths = ", ".join(f"{c.label} {len(a)}" for c, a in zip(columns, arrays, strict=False))
        raise SchemaError(
            f"Columns must have one row a step, but their lengths differ: {lengths}. Only 'obs' "
            "may have one row more, in add_episode."
        )
    return len(arrays[0])
