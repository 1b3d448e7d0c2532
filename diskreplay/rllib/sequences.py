"""Cutting a batch into padded sequences with burn-in."""

import itertools
from typing import Any

import numpy as np

from diskreplay import _nested, _options
from diskreplay._arrays import Array, spread
from diskreplay.errors import SchemaError, UsageError
from diskreplay.rllib import columns
from diskreplay.rllib.sample_batch import SampleBatch, checked_batch
from diskreplay.sampling.limits import refuse_large_batch


def timeslice_along_seq_lens_with_overlap(
    sample_batch: Any,
    seq_lens: Any = None,
    zero_pad_max_seq_len: int = 0,
    pre_overlap: int = 0,
    zero_init_states: bool = True,
) -> list[SampleBatch]:
    """One batch for each sequence, laid out as burn-in rows, its own rows, then zeros.

    Args:
        sample_batch: Rows with `eps_id`, or else with end flags.
        seq_lens: The sequences' lengths, by default the batch's column.
        zero_pad_max_seq_len: The rows of each result, burn-in included; 0 is no padding.
        pre_overlap: The burn-in rows. Those before the episode or the batch are zeros.
        zero_init_states: Make each `state_in_<i>` zero, rather than the state that entered the
            first row.
    """
    batch = SampleBatch(sample_batch)
    lengths = batch.get("seq_lens") if seq_lens is None else _options.id_array("seq_lens", seq_lens)
    if lengths is None or not len(lengths):
        raise SchemaError("Slicing needs seq_lens, as an argument or a column, and got none.")
    padded = _options.whole("zero_pad_max_seq_len", zero_pad_max_seq_len)
    burn_in = _options.whole("pre_overlap", pre_overlap)
    joined, rows, _ = cut(batch, lengths, padded, burn_in, zero_states=bool(zero_init_states))
    return [
        joined._select(slice(start, stop), np.array([number]))
        for number, (start, stop) in enumerate(itertools.pairwise([0, *rows.cumsum()]))
    ]


def cut(
    batch: SampleBatch, lengths: Array | None, padded: int, burn_in: int, *, zero_states: bool
) -> tuple[SampleBatch, Array, Array]:
    """All sequences in one batch, the rows of each, and for each row whether it is a real one.

    Without `lengths`, each episode is cut into runs that fill the padded length.
    """
    batch = batch._without_padding()
    begins_episode = np.append(True, batch._episode_ends()[:-1])
    (episode_starts,) = begins_episode.nonzero()
    if lengths is None:
        run = padded - burn_in
        runs = -(-np.diff(episode_starts, append=batch.count) // run)
        lengths = np.diff(spread(episode_starts, runs, run), append=batch.count)
    _check_lengths(lengths, batch.count, padded, burn_in)
    longest = padded or burn_in + batch.count / len(lengths)
    refuse_large_batch(len(lengths), longest, longest * _row_bytes(batch))
    stops = lengths.cumsum()
    starts = stops - lengths
    episode = begins_episode.cumsum() - 1
    if len(crossing := np.flatnonzero(episode[starts] != episode[stops - 1])):
        raise SchemaError(
            f"Sequence {crossing[0]} (rows {starts[crossing[0]]} to {stops[crossing[0]] - 1}) "
            "spans two episodes. Let seq_lens end a sequence where an episode ends."
        )
    rows = np.full(len(lengths), padded) if padded else lengths + burn_in
    firsts = starts - burn_in
    sources = spread(firsts, rows)
    is_before = sources < episode_starts[episode[starts]].repeat(rows)
    is_after = sources >= stops.repeat(rows)
    is_real = ~(is_before | is_after)

    def laid_out(leaf: Array) -> Array:
        is_object = leaf.dtype.kind == "O"
        found = leaf.take(sources, axis=0, mode="clip")
        found[~is_real] = 0 if is_object else np.zeros((), leaf.dtype)
        if is_object:
            found[is_after] = None
        return found

    numbers = [name.rpartition("_")[2] for name in batch if columns.is_state_in(name)]
    # The state is zero behind filler, and where an episode begins inside the batch.
    is_stored = (firsts > episode_starts[episode[starts]]) & (not zero_states)
    is_given = (firsts == 0) & (episode[starts] == 0) & (not zero_states)
    found = {f"state_in_{i}": _states(batch, i, firsts, is_stored, is_given) for i in numbers}
    dropped = {*found, *(f"state_out_{i}" for i in numbers)}
    steps = {
        name: _nested.mapped(laid_out, column)
        for name, column in batch.items()
        if name not in dropped and name != "seq_lens"
    }
    found["seq_lens"] = (lengths + burn_in).astype(np.int32)
    return checked_batch(steps | found), rows, is_real


def _row_bytes(batch: SampleBatch) -> int:
    per_step = {name: batch[name] for name in columns.step_names(batch)}
    return sum(leaf[:1].nbytes for leaf in _nested.leaves(per_step))


def _states(batch: SampleBatch, number: str, firsts: Array, stored: Array, given: Array) -> Any:
    name = f"state_in_{number}"

    def initial(leaf: Array) -> Array:
        states = np.zeros((len(firsts), *leaf.shape[1:]), leaf.dtype)
        states[given] = leaf[0]
        return states

    states = _nested.mapped(initial, batch[name])
    if stored.any():
        before = batch._state_before(name, firsts[stored])
        _nested.mapped(lambda leaf, values: leaf.__setitem__(stored, values), states, before)
    return states


def _check_lengths(lengths: Array, count: int, padded: int, burn_in: int) -> None:
    if lengths.min() < 1 or lengths.sum() > count:
        raise SchemaError(
            f"seq_lens must be above 0 and add up to at most the batch's {count} steps, got "
            f"{_options.listed(lengths.tolist(), 8)}."
        )
    if padded and burn_in + lengths.max() > padded:
        raise UsageError(
            f"A sequence of {lengths.max()} steps and its burn-in of {burn_in} do not fit the "
            f"padded length of {padded}, which includes the burn-in. Raise it, or cut shorter."
        )
