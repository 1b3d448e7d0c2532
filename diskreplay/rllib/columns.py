"""The columns of a batch: their conversion to arrays, their lengths, and their end flags.

A column has a row per step, and `returns_to_go` may have more. With `seq_lens`, `state_in_<i>` has
a row per sequence, and the sequences may be padded to one length:

    seq_lens    2       3
    state_in_0  s       t
    obs         a b 0 | c d e    5 steps in 6 rows; unpadded, it is a b | c d e
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay._util import nested, packed_arrays, validation
from diskreplay._util.arrays import Array, as_array, objects
from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError, UnknownError
from diskreplay.segment.precision import refuse_rounded_integers

Columns = Mapping[str, Any]

SEQ_LENS = "seq_lens"
RETURNS_TO_GO = "returns_to_go"
FLAGS = ("terminateds", "truncateds", "dones")

_STATE_IN = re.compile(r"state_in_[0-9]+")


def as_column(name: str, value: Any) -> Any:
    """An array, or arrays nested in dicts and tuples. May share memory with `value`."""
    if name == SEQ_LENS:
        return validation.id_array(SEQ_LENS, value).astype(np.int32)
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in "biufc":
        return value
    if name == "infos" and isinstance(value, tuple):
        value = list(value)
    return nested.mapped(lambda leaf: _as_array(name, leaf), value)


def is_per_sequence(name: str, columns: Columns) -> bool:
    """Whether the column has a row for each sequence, rather than for each step."""
    return SEQ_LENS in columns and (name == SEQ_LENS or is_state_in(name))


def is_state_in(name: str) -> bool:
    """Whether the column is a recurrent state that enters a sequence."""
    return _STATE_IN.fullmatch(name) is not None


def step_names(columns: Columns) -> list[str]:
    """The columns that must have a row for each step."""
    return [n for n in columns if n != RETURNS_TO_GO and not is_per_sequence(n, columns)]


def length(column: Any) -> int:
    """The number of rows of a column that may be nested."""
    return len(next(nested.leaves(column), ()))


def row_count(columns: Columns) -> int:
    """The number of rows of the per-step columns, padding included."""
    for name in (*step_names(columns), RETURNS_TO_GO):
        for leaf in nested.leaves(columns.get(name, ())):
            return len(leaf)
    return int(np.sum(columns.get(SEQ_LENS, 0)))


def padded_length(columns: Columns) -> int:
    """The number of rows per sequence if there is padding, else 0."""
    lengths, rows = columns.get(SEQ_LENS), row_count(columns)
    return 0 if lengths is None or lengths.sum() == rows else rows // len(lengths)


def check_lengths(columns: Columns) -> None:
    """Raise unless each column has the rows that it should."""
    rows, lengths = row_count(columns), columns.get(SEQ_LENS)
    for name, column in columns.items():
        per_sequence = is_per_sequence(name, columns)
        expected = len(columns[SEQ_LENS]) if per_sequence else rows
        for leaf in nested.leaves(column):
            if len(leaf) < expected or (len(leaf) > expected and name != RETURNS_TO_GO):
                raise SchemaError(
                    f"{name!r} has {len(leaf)} rows, but needs one for each of the {expected} "
                    f"{'sequences in seq_lens' if per_sequence else 'steps of the other columns'}."
                )
    if lengths is None:
        return
    is_padded = len(lengths) and rows % len(lengths) == 0 and lengths.max() <= rows // len(lengths)
    if lengths.min(initial=1) < 1 or not (lengths.sum() == rows or is_padded):
        raise SchemaError(
            f"seq_lens ({listed(lengths.tolist(), 8)}) must be above 0, and either add up "
            f"to the {rows} rows or fit into equal shares of them."
        )


def refuse_mixed_padding(rows: Array, sequences: Array, seq_lens: Array) -> None:
    """Raise unless batches with these row and sequence counts are unpadded, or padded alike."""
    if rows.sum() == seq_lens.sum():
        return
    padded = rows[0] // sequences[0]
    if (rows != sequences * padded).any() or seq_lens.max() > padded:
        lengths = listed(np.unique(rows / sequences).tolist(), 5)
        raise SchemaError(
            f"Padded batches must agree on the padded length, but have {lengths} rows per "
            f"sequence, and up to {seq_lens.max()} steps."
        )


def one_per_step(name: str, column: Any) -> Array:
    """The column as a flat array. Raises if it has more than one value per step."""
    if not isinstance(column, np.ndarray) or column.size != len(column):
        shape = column.shape[1:] if isinstance(column, np.ndarray) else "nested columns"
        raise SchemaError(f"{name!r} must have one value per step, got {shape}.")
    return column.reshape(-1)


def episode_ends(columns: Columns) -> Array | None:
    """For each row, whether a flag ends an episode there; None if there are no flags."""
    flags = [one_per_step(name, columns[name]) != 0 for name in FLAGS if name in columns]
    return np.logical_or.reduce(flags) if flags else None


def id_changes(ids: Array) -> Array:
    """For each row, whether the next one has another id."""
    changes = np.zeros(len(ids), bool)
    ids = one_per_step("eps_id", ids)
    changes[:-1] = ids[1:] != ids[:-1]
    return changes


def last_rows_of_episodes(columns: Columns, key: str | None = None) -> Array:
    """A mask of the rows after which another episode begins. `key` is `split_by_episode`'s."""
    if key != "dones" and "eps_id" in columns:
        return id_changes(columns["eps_id"])
    if key != "eps_id" and (ends := episode_ends(columns)) is not None:
        return ends
    needed = {None: ("eps_id", *FLAGS), "eps_id": ("eps_id",), "dones": FLAGS}[key]
    raise UnknownError(
        f"Telling episodes apart needs one of the columns {listed(needed)}, and this "
        f"batch has {listed(list(columns.keys()))}."
    )


def _as_array(name: str, value: Any) -> Any:
    if name in ("obs", "new_obs"):
        value = _unpacked(name, value)
        if isinstance(value, Mapping | tuple):
            return as_column(name, value)
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        return objects(value, len(value))
    try:
        array = as_array(value)
    except MemoryError as error:
        raise SchemaError(f"{name!r} does not fit in memory ({error}). Pass fewer rows.") from error
    except ValueError as error:
        raise SchemaError(f"{name!r} is ragged ({error}). Every step needs one shape.") from error
    if isinstance(value, list):
        refuse_rounded_integers(repr(name), value, array)
    if not array.ndim:
        raise SchemaError(f"{name!r} is the single value {value!r:.40}, but needs a row per step.")
    return array


def _unpacked(name: str, value: Any) -> Any:
    """Decompress observations that RLlib packed, as a whole column or row by row."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU" and value.ndim < 2:
        return (
            _unpacked(name, value.tolist())
            if any(map(packed_arrays.is_packed, value.flat))
            else value
        )
    if packed_arrays.is_packed(value):
        return packed_arrays.unpack(repr(name), value)
    if isinstance(value, list) and value and packed_arrays.is_packed(value[0]):
        rows = [packed_arrays.unpack(repr(name), row) for row in value]
        return nested.mapped(lambda *leaves: np.array(leaves), *rows)
    return value
