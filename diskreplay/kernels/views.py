"""Kernels for the views: they lead from drawn steps to the addresses that a batch reads.

A step is a slice row and a timestep, as in `read/live_steps.py`. The address 0 reads as blank.
"""

from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.kernels.indexing import checked_take, refuse_negative
from diskreplay.kernels.steps import add_at, following, walk

# An *extent* says how far an episode goes: to the last step that a transition can have, since its
# next observation is known or it is terminal; to the last step; or to the final observation, which
# counts as one more timestep if it is known.
TO_LAST_TRANSITION, TO_LAST_STEP, TO_FINAL_OBS = range(3)


class CatalogArrays(NamedTuple):
    """The order of the tuple `catalog` that these kernels take. See `read/catalog_arrays.py`.

    The last entry is no array, but the value that `episode_end` has for a terminated episode.
    """

    first: Array
    stop: Array
    previous: Array
    next: Array
    episode: Array
    address0: Array
    next_obs_address: Array
    episode_first: Array
    episode_stop: Array
    last_slice: Array
    episode_end: Array
    terminated: int


def episode_stops(catalog: tuple[Any, ...], episode_rows: Array, extent: int) -> Array:
    """The timestep after the `extent` of each episode. One without timeslices keeps its stop."""
    arrays = CatalogArrays(*catalog)
    stops = checked_take(arrays.episode_stop, episode_rows)
    if extent == TO_LAST_STEP:
        return stops
    last_slices = arrays.last_slice.take(episode_rows)
    has_steps = last_slices >= 0
    is_known = arrays.next_obs_address.take(last_slices * has_steps) != 0
    if extent == TO_FINAL_OBS:
        stops += has_steps & is_known
    elif np.count_nonzero(is_known) < is_known.size:
        is_terminated = arrays.episode_end.take(episode_rows) == arrays.terminated
        stops -= has_steps & ~is_known & ~is_terminated
    return stops


def locate_episodes(
    catalog: tuple[Any, ...], rows: Array, lengths: Array, width: int
) -> tuple[Array, Array, Array, Array, Array]:
    """Find the first `lengths` steps, 1 to `width`, of the episodes that begin in these timeslices.

    The steps are laid out with a row of `width` places for each episode, and come as a range for
    each timeslice. Returns the ranges' slice rows, first timesteps, counts and first flat places,
    in the order of those places; and a mask that is true on the places that have a step.
    """
    arrays = CatalogArrays(*catalog)
    if np.count_nonzero((lengths < 1) | (lengths > width)):
        raise IndexError("a length is outside its row")
    mask = np.arange(width) < lengths[:, None]
    row_starts, first = np.arange(len(rows)) * width, np.zeros_like(rows)
    parts = [np.zeros((4, 0), np.int64)]
    # Each round takes one timeslice of every episode that has steps left.
    while len(rows):
        stop = np.minimum(checked_take(arrays.stop, rows), lengths)
        refuse_negative(stop - first - 1)
        parts.append(np.array([rows, first, stop - first, row_starts + first]))
        goes_on = stop < lengths
        rows, first = arrays.next.take(rows[goes_on]), stop[goes_on]
        row_starts, lengths = row_starts[goes_on], lengths[goes_on]
    ranges = np.concatenate(parts, axis=1)
    slice_rows, first, counts, places = ranges.take(ranges[3].argsort(), axis=1)
    return slice_rows, first, counts, places, mask


def locate_windows(
    catalog: tuple[Any, ...],
    rows: Array,
    timesteps: Array,
    offsets: Array,
    extent: int,
    blanks_padding: bool,
) -> tuple[Array, Array, Array, Array, bool]:
    """Find the steps at `offsets` from each step, in its episode.

    A timestep before the episode's live steps, or beyond the `extent`, is padding. The nearest
    timestep that is no padding stands in for it, though with `blanks_padding` its address is 0.

    Returns four arrays with a row for each step and a column for each offset: the addresses, the
    slice rows, the timesteps, and a mask that is false on padding. From timestep 1, the offsets
    [-2, -1, 0] give [0, 0, 1] and [False, True, True]. Last comes whether there is any padding.
    """
    arrays = CatalogArrays(*catalog)
    episode_rows = checked_take(arrays.episode, rows)
    first = checked_take(arrays.episode_first, episode_rows)
    stop = episode_stops(catalog, episode_rows, extent)
    last_step_stop = np.minimum(stop, arrays.episode_stop.take(episode_rows))
    window_rows, reached, mask = walk(arrays[:4], rows, timesteps, offsets, first, last_step_stop)
    addresses = add_at(arrays.address0, window_rows, reached)
    if extent == TO_FINAL_OBS:
        wanted = timesteps[:, None] + offsets
        is_final = np.minimum(wanted, stop[:, None] - 1) > reached
        addresses[is_final] = arrays.next_obs_address.take(window_rows[is_final])
        reached += is_final
        mask = reached == wanted
    if blanks_padding:
        addresses *= mask
    return addresses, window_rows, reached, mask, not mask.all()


def locate_transitions(
    catalog: tuple[Any, ...],
    rows: Array,
    timesteps: Array,
    gamma_powers: Array,
    extent: int,
    frames: int,
    blanks_padding: bool,
) -> tuple[Array, Array, Array, Array, Array, Array]:
    """Find the transition from each step, which spans up to `len(gamma_powers) - 1` steps.

    A span ends early at the `extent`, which is not `TO_FINAL_OBS`. A stack of `frames` observations
    is padded as a window is.

    Returns:
        The addresses of the first steps, and those of the last steps. Those of all steps, with a
        row for each transition that is as long as the longest span, and is filled with 0. Those of
        all observations and then of all next observations, in one array, with an axis for stacks of
        several frames. The spans. The discounts: `gamma_powers[span]`, or 0 after termination.
    """
    arrays = CatalogArrays(*catalog)
    if extent == TO_FINAL_OBS or frames < 1 or len(gamma_powers) < 2:
        raise ValueError("there are no such transitions")
    first_addresses = last_addresses = add_at(arrays.address0, rows, timesteps)
    span_addresses, spans = first_addresses[:, None], np.ones(len(rows), np.int64)
    last_rows, last_timesteps = rows, timesteps
    if len(gamma_powers) > 2:
        stops = episode_stops(catalog, arrays.episode.take(rows), extent)
        spans = np.minimum(stops - timesteps, len(gamma_powers) - 1)
        offsets = np.arange(spans.max(initial=1))
        span_rows, span_timesteps, is_in_span = walk(
            arrays[:4], rows, timesteps, offsets, timesteps, timesteps + spans
        )
        addresses = add_at(arrays.address0, span_rows, span_timesteps)
        span_addresses, last_addresses = addresses * is_in_span, addresses[:, -1]
        last_rows, last_timesteps = span_rows[:, -1], span_timesteps[:, -1]
    next_obs_addresses, slice_ends = following(
        arrays.stop, arrays.next_obs_address, last_rows, last_timesteps, last_addresses
    )

    discounts = gamma_powers.astype(np.float32).take(spans)
    if len(slice_ends):
        episode_ends = slice_ends[arrays.next.take(last_rows.take(slice_ends)) < 0]
        episode_rows = arrays.episode.take(last_rows.take(episode_ends))
        is_terminated = checked_take(arrays.episode_end, episode_rows) == arrays.terminated
        discounts[episode_ends[is_terminated]] = 0

    obs_addresses = first_addresses
    if frames > 1:
        stacking = np.arange(1 - frames, 1), TO_LAST_STEP, blanks_padding
        obs_addresses = last_stacks = locate_windows(catalog, rows, timesteps, *stacking)[0]
        if last_rows is not rows:
            last_stacks = locate_windows(catalog, last_rows, last_timesteps, *stacking)[0]
        # The next stack is the last step's, moved on by one frame.
        next_obs_addresses = np.column_stack([last_stacks[:, 1:], next_obs_addresses])
    both_addresses = np.concatenate([obs_addresses, next_obs_addresses])
    return first_addresses, last_addresses, span_addresses, both_addresses, spans, discounts
