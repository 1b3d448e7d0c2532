"""Cuts a batch into padded sequences, for recurrent policies.

A sequence's *burn-in* is a copy of the steps just before it, on which a learner warms up its
recurrent state.
"""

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
    if seq_lens is None:
        lengths = batch.get("seq_lens")
    else:
        lengths = validation.id_array("seq_lens", seq_lens)
    if lengths is None or not len(lengths):
        raise SchemaError("Slicing needs seq_lens, as an argument or a column, and got none.")
    padded_length = validation.whole("zero_pad_max_seq_len", zero_pad_max_seq_len)
    burn_in = validation.whole("pre_overlap", pre_overlap)
    joined, row_counts, _ = cut(
        batch, lengths, padded_length, burn_in, zero_states=bool(zero_init_states)
    )
    return [
        wrap_columns(slicing.select(joined, slice(start, stop), np.array([number])))
        for number, (start, stop) in enumerate(itertools.pairwise([0, *row_counts.cumsum()]))
    ]


def cut(
    batch: SampleBatch,
    lengths: Array | None,
    padded_length: int,
    burn_in: int,
    *,
    zero_states: bool,
) -> tuple[SampleBatch, Array, Array]:
    """Lay out sequences of these `lengths` in one batch, each as burn-in, its steps, and padding.

    Returns that batch, each sequence's number of rows, and a mask of the rows that hold real steps.
    With `lengths` None, each episode is cut into sequences that fill the padded length. A
    `padded_length` of 0 means no padding. For the steps `a b c d e`, with `lengths` [3, 2],
    `padded_length` 4 and `burn_in` 1:

        obs   0 a b c | c d e 0    seq_lens    [4, 3], which includes the burn-in
        mask  F T T T | T T T F    row counts  [4, 4]
    """
    steps, step_count = slicing.without_padding(batch), batch.count
    begins_episode = np.append(True, columns.last_rows_of_episodes(steps)[:-1])
    (episode_starts,) = begins_episode.nonzero()
    if lengths is None:
        longest = padded_length - burn_in
        episode_lengths = np.diff(episode_starts, append=step_count)
        sequences_per_episode = (episode_lengths + longest - 1) // longest
        lengths = np.diff(spread(episode_starts, sequences_per_episode, longest), append=step_count)
    _check_lengths(lengths, step_count, padded_length, burn_in)
    mean_rows = padded_length or burn_in + step_count / len(lengths)
    refuse_large_batch(len(lengths), mean_rows, mean_rows * _row_bytes(steps))

    stops = lengths.cumsum()
    starts = stops - lengths
    episode_of_row = begins_episode.cumsum() - 1
    crossing = np.flatnonzero(episode_of_row[starts] != episode_of_row[stops - 1])
    if len(crossing):
        raise SchemaError(
            f"Sequence {crossing[0]} (rows {starts[crossing[0]]} to {stops[crossing[0]] - 1}) "
            "spans two episodes. Let seq_lens end a sequence where an episode ends."
        )

    # For each sequence. Its burn-in may begin before its episode, or even before row 0.
    row_counts = np.full(len(lengths), padded_length) if padded_length else lengths + burn_in
    burn_in_starts = starts - burn_in
    its_episode_starts = episode_starts[episode_of_row[starts]]
    # For each row of the result.
    source_rows = spread(burn_in_starts, row_counts)
    is_padding = source_rows >= stops.repeat(row_counts)
    is_blank = is_padding | (source_rows < its_episode_starts.repeat(row_counts))

    def gather(leaf: Array) -> Array:
        gathered = leaf.take(source_rows, axis=0, mode="clip")
        if leaf.dtype.kind == "O":  # Objects are 0 in a blank burn-in, but None in the padding.
            gathered[is_blank] = 0
            gathered[is_padding] = None
        else:
            gathered[is_blank] = np.zeros((), leaf.dtype)
        return gathered

    states = {
        name: _entering_states(steps, name, burn_in_starts, its_episode_starts, zero_states)
        for name in filter(columns.is_state_in, steps)
    }
    # The result has one `state_in` per sequence, and no `state_out`.
    not_gathered = {"seq_lens", *states, *(name.replace("_in_", "_out_") for name in states)}
    result = {
        name: nested.mapped(gather, column)
        for name, column in steps.items()
        if name not in not_gathered
    }
    result |= states | {"seq_lens": (lengths + burn_in).astype(np.int32)}
    return wrap_columns(result), row_counts, ~is_blank


def _row_bytes(steps: Columns) -> int:
    """Return the size of one row of all per-step columns."""
    per_step = {name: steps[name] for name in columns.step_names(steps)}
    return sum(leaf[:1].nbytes for leaf in nested.leaves(per_step))


def _entering_states(
    steps: Columns, name: str, first_rows: Array, episode_starts: Array, zero_states: bool
) -> Any:
    """Return the column `name`, a `state_in_<i>`, for sequences that begin at `first_rows`.

    `episode_starts` has the first row of each sequence's episode. The state is the batch's first
    `state_in` at row 0, and the previous row's `state_out` inside an episode. Anywhere else, and
    with `zero_states` everywhere, it is 0.
    """

    def initial(leaf: Array) -> Array:
        states = np.zeros((len(first_rows), *leaf.shape[1:]), leaf.dtype)
        if not zero_states:
            states[(first_rows == 0) & (episode_starts == 0)] = leaf[0]
        return states

    states = nested.mapped(initial, steps[name])
    if not zero_states:
        is_inside = first_rows > episode_starts
        if is_inside.any():
            states_inside = slicing.state_before(steps, name, first_rows[is_inside])
            slicing.assign(states, is_inside, states_inside)
    return states


def _check_lengths(lengths: Array, step_count: int, padded_length: int, burn_in: int) -> None:
    """Raise unless the sequences fit into the batch, and each into the padded length."""
    if lengths.min() < 1 or lengths.sum() > step_count:
        raise SchemaError(
            f"seq_lens must be above 0 and add up to at most the batch's {step_count} steps, got "
            f"{validation.listed(lengths.tolist(), 8)}."
        )
    if padded_length and burn_in + lengths.max() > padded_length:
        raise UsageError(
            f"A sequence of {lengths.max()} steps and its burn-in of {burn_in} do not fit the "
            f"padded length of {padded_length}, which includes the burn-in. Raise it, or cut "
            "shorter."
        )
