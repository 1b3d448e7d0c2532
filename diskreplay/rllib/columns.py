"""The columns of a batch: their conversion to arrays, their lengths, and their end flags.

Most columns are *per-step*: they have one row for each step. `returns_to_go` may have further rows
at its end. In a batch with `seq_lens`, that column and each `state_in_<i>` are *per-sequence*, and
the per-step columns may be padded so that all sequences have the same number of rows:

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
from diskreplay.segment.column import PADDING_ADVICE
from diskreplay.segment.precision import refuse_rounded_integers

Columns = Mapping[str, Any]

SEQ_LENS = "seq_lens"
RETURNS_TO_GO = "returns_to_go"
END_FLAGS = ("terminateds", "truncateds", "dones")

_STATE_IN = re.compile(r"state_in_[0-9]+")


def as_column(name: str, value: Any) -> Any:
    """Convert `value` to an array, or arrays nested in dicts and tuples. They may share memory."""
    if name == SEQ_LENS:
        return validation.id_array(SEQ_LENS, value).astype(np.int32)
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in "biufc":
        return value
    if name == "infos" and isinstance(value, tuple):
        value = list(value)  # Here a tuple has one entry per step, rather than nested columns.
    return nested.mapped(lambda leaf: _as_array(name, leaf), value)


def is_per_sequence(name: str, columns: Columns) -> bool:
    """Return whether the column has a row for each sequence, rather than for each step."""
    return SEQ_LENS in columns and (name == SEQ_LENS or is_state_in(name))


def is_state_in(name: str) -> bool:
    """Return whether the column is a recurrent state that enters a sequence."""
    return _STATE_IN.fullmatch(name) is not None


def step_names(columns: Columns) -> list[str]:
    """Return the names of the columns that must have exactly one row for each step."""
    return [
        name for name in columns if name != RETURNS_TO_GO and not is_per_sequence(name, columns)
    ]


def length(column: Any) -> int:
    """Return the number of rows of a column that may be nested."""
    return len(next(nested.leaves(column), ()))


def row_count(columns: Columns) -> int:
    """Return the number of rows of the per-step columns, padding included."""
    # The first array decides. A batch without any has only `seq_lens` to go by.
    for name in (*step_names(columns), RETURNS_TO_GO):
        for leaf in nested.leaves(columns.get(name, ())):
            return len(leaf)
    return int(np.sum(columns.get(SEQ_LENS, 0)))


def padded_length(columns: Columns) -> int:
    """Return the number of rows per sequence if the batch is padded, and otherwise 0."""
    seq_lens, rows = columns.get(SEQ_LENS), row_count(columns)
    return 0 if seq_lens is None or seq_lens.sum() == rows else rows // len(seq_lens)


def check_lengths(columns: Columns) -> None:
    """Raise unless the columns' lengths agree with each other, and with `seq_lens`."""
    rows, seq_lens = row_count(columns), columns.get(SEQ_LENS)
    for name, column in columns.items():
        per_sequence = is_per_sequence(name, columns)
        expected = len(columns[SEQ_LENS]) if per_sequence else rows
        for leaf in nested.leaves(column):
            if len(leaf) < expected or (len(leaf) > expected and name != RETURNS_TO_GO):
                raise SchemaError(
                    f"{name!r} has {len(leaf)} rows, but needs one for each of the {expected} "
                    f"{'sequences in seq_lens' if per_sequence else 'steps of the other columns'}."
                )
    if seq_lens is None:
        return
    count = len(seq_lens)
    is_padded = count > 0 and rows % count == 0 and seq_lens.max() <= rows // count
    if seq_lens.min(initial=1) < 1 or not (seq_lens.sum() == rows or is_padded):
        raise SchemaError(
            f"seq_lens ({listed(seq_lens.tolist(), 8)}) must be above 0, and either add up "
            f"to the {rows} rows or fit into equal shares of them."
        )


def refuse_mixed_padding(rows: Array, sequences: Array, seq_lens: Array) -> None:
    """Raise unless batches that are being joined are all unpadded, or all padded to one length.

    `rows` and `sequences` have each batch's counts, and `seq_lens` is the joined column.
    """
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
    """Return the column as a flat array. Raises if it has more than one value per step."""
    if not isinstance(column, np.ndarray) or column.size != len(column):
        shape = column.shape[1:] if isinstance(column, np.ndarray) else "nested columns"
        raise SchemaError(f"{name!r} must have one value per step, got {shape}.")
    return column.reshape(-1)


def episode_ends(columns: Columns) -> Array | None:
    """Return, for each row, whether any end flag is set; or None if the batch has no flags."""
    flags = [one_per_step(name, columns[name]) != 0 for name in END_FLAGS if name in columns]
    return np.logical_or.reduce(flags) if flags else None


def id_changes(ids: Array) -> Array:
    """Return, for each row, whether the next row has another `eps_id`."""
    changes = np.zeros(len(ids), bool)
    ids = one_per_step("eps_id", ids)
    changes[:-1] = ids[1:] != ids[:-1]
    return changes


def last_rows_of_episodes(columns: Columns, key: str | None = None) -> Array:
    """Return a mask of the rows after which another episode begins.

    It goes by `eps_id` if the batch has that, and otherwise by the end flags. A `key` of "eps_id"
    or "dones" allows only that way.
    """
    if key != "dones" and "eps_id" in columns:
        return id_changes(columns["eps_id"])
    ends = None if key == "eps_id" else episode_ends(columns)
    if ends is not None:
        return ends
    needed = {None: ("eps_id", *END_FLAGS), "eps_id": ("eps_id",), "dones": END_FLAGS}[key]
    raise UnknownError(
        f"Telling episodes apart needs one of the columns {listed(needed)}, and this "
        f"batch has {listed(list(columns.keys()))}."
    )


def _as_array(name: str, value: Any) -> Any:
    """Convert one leaf of a column. A list with dicts, as `infos` is, becomes an object array."""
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
        raise SchemaError(
            f"{name!r} is ragged ({error}). Every step needs one shape. {PADDING_ADVICE}"
        ) from error
    if isinstance(value, list):
        refuse_rounded_integers(repr(name), value, array)
    if not array.ndim:
        raise SchemaError(f"{name!r} is the single value {value!r:.40}, but needs a row per step.")
    return array


def _unpacked(name: str, value: Any) -> Any:
    """Decompress observations that RLlib packed, as a whole column or row by row."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU" and value.ndim < 2:
        has_packed_entries = any(map(packed_arrays.is_packed, value.flat))
        return _unpacked(name, value.tolist()) if has_packed_entries else value
    if packed_arrays.is_packed(value):
        return packed_arrays.unpack(repr(name), value)
    if isinstance(value, list) and value and packed_arrays.is_packed(value[0]):
        rows = [packed_arrays.unpack(repr(name), row) for row in value]
        return nested.mapped(lambda *leaves: np.array(leaves), *rows)
    return value
