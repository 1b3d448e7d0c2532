"""Cutting a batch into padded sequences with burn-in."""

import itertools
from typing import Any

import numpy as np

from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError, UsageError
from diskreplay.kernels import spread
from diskreplay.rllib import columns, slicing
from diskreplay.rllib.columns import Columns
from diskreplay.rllib.sample_batch import SampleBatch, wrap_columns
from diskreplay.sampling.batch_limits import refuse_large_batch


def timeslice_along_seq_lens_with_overlap(
    sample_batch: Any,
    seq_lens: Any = None,
    zero_pad_max_seq_len: int = 0,
    pre_overlap: int = 0,
    zero_init_states: bool = True,
) -> list[SampleBatch]:
    """One batch for each sequence, laid out as burn-in rows, its own rows, then zeros.

    Steps `a b c d e` with `seq_lens` [3, 2], a burn-in of 1 and 4 rows give `0 a b c`, `c d e 0`.

    Args:
        sample_batch: Rows with `eps_id`, or else with end flags.
        seq_lens: The sequences' lengths, by default the batch's column.
        zero_pad_max_seq_len: The rows of each result, burn-in included; 0 is no padding.
        pre_overlap: The burn-in rows. Those before the episode or the batch are zeros.
        zero_init_states: Make each `state_in_<i>` zero, rather than the state that entered the
            first row.
    """
    batch = SampleBatch(sample_batch)
    lengths = (
        batch.get("seq_lens") if seq_lens is None else validation.id_array("seq_lens", seq_lens)
    )
    if lengths is None or not len(lengths):
        raise SchemaError("Slicing needs seq_lens, as an argument or a column, and got none.")
    padded = validation.whole("zero_pad_max_seq_len", zero_pad_max_seq_len)
    burn_in = validation.whole("pre_overlap", pre_overlap)
    joined, rows, _ = cut(batch, lengths, padded, burn_in, zero_states=bool(zero_init_states))
    return [
        wrap_columns(slicing.select(joined, slice(start, stop), np.array([number])))
        for number, (start, stop) in enumerate(itertools.pairwise([0, *rows.cumsum()]))
    ]


def cut(
    batch: SampleBatch, lengths: Array | None, padded: int, burn_in: int, *, zero_states: bool
) -> tuple[SampleBatch, Array, Array]:
    """All sequences in one batch, each one's row count, and a mask of the rows that hold steps.

    Without `lengths`, each episode is cut into runs that fill the padded length. For the steps
    `a b c d e`, with `lengths` [3, 2], `padded` 4 and `burn_in` 1:

        obs      0 a b c | c d e 0    seq_lens  [4, 3], which includes the burn-in
        is_real  F T T T | T T T F    rows      [4, 4]
    """
    steps, count = slicing.without_padding(batch), batch.count
    begins_episode = np.append(True, columns.last_rows_of_episodes(steps)[:-1])
    (episode_starts,) = begins_episode.nonzero()
    if lengths is None:
        run = padded - burn_in
        runs_per_episode = (np.diff(episode_starts, append=count) + run - 1) // run
        lengths = np.diff(spread(episode_starts, runs_per_episode, run), append=count)
    _check_lengths(lengths, count, padded, burn_in)
    mean_rows = padded or burn_in + count / len(lengths)
    refuse_large_batch(len(lengths), mean_rows, mean_rows * _row_bytes(steps))
    stops = lengths.cumsum()
    starts = stops - lengths
    episode = begins_episode.cumsum() - 1
    if len(crossing := np.flatnonzero(episode[starts] != episode[stops - 1])):
        raise SchemaError(
            f"Sequence {crossing[0]} (rows {starts[crossing[0]]} to {stops[crossing[0]] - 1}) "
            "spans two episodes. Let seq_lens end a sequence where an episode ends."
        )
    rows = np.full(len(lengths), padded) if padded else lengths + burn_in
    first_rows, earliest = starts - burn_in, episode_starts[episode[starts]]
    source_rows = spread(first_rows, rows)
    is_padding = source_rows >= stops.repeat(rows)
    is_filler = is_padding | (source_rows < earliest.repeat(rows))

    def gather(leaf: Array) -> Array:
        gathered = leaf.take(source_rows, axis=0, mode="clip")
        if leaf.dtype.kind == "O":
            gathered[is_filler], gathered[is_padding] = 0, None
        else:
            gathered[is_filler] = np.zeros((), leaf.dtype)
        return gathered

    states = {
        name: _state_in(steps, name, first_rows, earliest, zero_states)
        for name in filter(columns.is_state_in, steps)
    }
    dropped = {"seq_lens", *states, *(name.replace("_in_", "_out_") for name in states)}
    found = {n: nested.mapped(gather, column) for n, column in steps.items() if n not in dropped}
    found |= states | {"seq_lens": (lengths + burn_in).astype(np.int32)}
    return wrap_columns(found), rows, ~is_filler


def _row_bytes(steps: Columns) -> int:
    per_step = {name: steps[name] for name in columns.step_names(steps)}
    return sum(leaf[:1].nbytes for leaf in nested.leaves(per_step))


def _state_in(steps: Columns, name: str, first_rows: Array, earliest: Array, zero: bool) -> Any:
    """The state that enters each of `first_rows`, whose episodes start at the rows `earliest`.

    It is the batch's first `state_in` at row 0, a `state_out` inside an episode, and otherwise 0.
    """

    def initial(leaf: Array) -> Array:
        states = np.zeros((len(first_rows), *leaf.shape[1:]), leaf.dtype)
        if not zero:
            states[(first_rows == 0) & (earliest == 0)] = leaf[0]
        return states

    states = nested.mapped(initial, steps[name])
    if not zero and (inside := first_rows > earliest).any():
        slicing.assign(states, inside, slicing.state_before(steps, name, first_rows[inside]))
    return states


def _check_lengths(lengths: Array, count: int, padded: int, burn_in: int) -> None:
    if lengths.min() < 1 or lengths.sum() > count:
        raise SchemaError(
            f"seq_lens must be above 0 and add up to at most the batch's {count} steps, got "
            f"{validation.listed(lengths.tolist(), 8)}."
        )
    if padded and burn_in + lengths.max() > padded:
        raise UsageError(
            f"A sequence of {lengths.max()} steps and its burn-in of {burn_in} do not fit the "
            f"padded length of {padded}, which includes the burn-in. Raise it, or cut shorter."
        )
