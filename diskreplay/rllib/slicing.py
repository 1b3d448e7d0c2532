"""Takes rows out of a dict of columns, and keeps `seq_lens` and the recurrent states in step.

`columns.py` explains per-step and per-sequence columns, and padding.
"""

from typing import Any

import numpy as np

from diskreplay._util import nested
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError
from diskreplay.kernels import spread
from diskreplay.rllib import columns
from diskreplay.rllib.columns import Columns


def select(batch: Columns, rows: Array | slice, sequences: Array) -> dict[str, Any]:
    """Return the per-step columns at `rows`, and the per-sequence columns at `sequences`."""
    return {
        name: nested.rows_of(column, sequences if columns.is_per_sequence(name, batch) else rows)
        for name, column in batch.items()
    }


def without_padding(batch: Columns) -> Columns:
    """Return the columns without their padding rows, or `batch` itself if it has none."""
    padded_length = columns.padded_length(batch)
    if not padded_length:
        return batch
    sequences = np.arange(len(batch["seq_lens"]))
    return select(batch, spread(sequences * padded_length, batch["seq_lens"]), sequences)


def without_extra_returns(batch: Columns) -> Columns:
    """Return the columns without the rows of `returns_to_go` that come after the last step."""
    if columns.RETURNS_TO_GO not in batch:
        return batch
    returns = nested.rows_of(batch[columns.RETURNS_TO_GO], slice(columns.row_count(batch)))
    return {**batch, columns.RETURNS_TO_GO: returns}


def take_steps(batch: Columns, start: int, stop: int) -> Columns:
    """Return the steps `start:stop` of an unpadded batch.

    Sequences are cut to that range: with `seq_lens` [3, 2], the steps 1:4 have [2, 1]. A sequence
    that loses its first steps gets the state that entered its new first step.
    """
    start, stop, _ = slice(start, stop).indices(columns.row_count(batch))
    rows = slice(start, max(start, stop))
    if "seq_lens" not in batch:
        return {name: nested.rows_of(column, rows) for name, column in batch.items()}
    sequence_stops = batch["seq_lens"].cumsum()
    sequence_starts = sequence_stops - batch["seq_lens"]
    overlaps = np.minimum(sequence_stops, stop) - np.maximum(sequence_starts, start)
    (sequences,) = (overlaps > 0).nonzero()
    taken = select(batch, rows, sequences)
    taken["seq_lens"] = overlaps[sequences].astype(np.int32)
    if len(sequences) and sequence_starts[sequences[0]] < start:
        for name in filter(columns.is_state_in, taken):
            assign(taken[name], 0, state_before(batch, name, start))
    return taken


def state_before(batch: Columns, state_in: str, rows: Array | int) -> Any:
    """Return the recurrent state that enters each of `rows`: the `state_out` of the row before."""
    state_out = state_in.replace("_in_", "_out_")
    if state_out not in batch:
        raise SchemaError(
            f"Beginning a sequence at another step needs {state_out!r}, for the {state_in!r} "
            "there. Add that column."
        )
    return nested.rows_of(batch[state_out], rows - 1)


def assign(column: Any, rows: Array | int, values: Any) -> None:
    """Do `column[rows] = values`, for a column that may be nested."""
    nested.mapped(lambda leaf, new: leaf.__setitem__(rows, new), column, values)
