"""Kernels that find steps.

Kernels know only arrays. Where they speak of *linked ranges*, the caller passes a catalog's
timeslices (`read/catalog_arrays.py`): a range is a timeslice, and `rows` are slice rows.
"""

from collections.abc import Sequence

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.kernels.indexing import checked_take, refuse_negative


def spread(starts: Array, counts: Array, step: int = 1) -> Array:
    """Concatenate the ranges `start, start + step, ...` of `count` numbers each.

    The starts [10, 20] with the counts [2, 3] give [10, 11, 20, 21, 22].
    """
    if counts.sum(dtype=np.float64) >= 2**63:  # `repeat` would crash.
        raise ValueError("a count is absurd")
    joined: Array = (starts - (counts.cumsum() - counts) * step).repeat(counts)
    joined += np.arange(len(joined)) * step
    return joined


def add_at(table: Array, rows: Array, values: Array) -> Array:
    """`table[rows] + values`, for arrays of one shape, or with a row of `values` for each row."""
    entries = checked_take(table, rows)
    sums: Array = (entries[:, None] if entries.ndim < values.ndim else entries) + values
    return sums


def scale_to_ranks(fractions: Array, total: int) -> Array:
    """Turn numbers from 0 up to 1 into whole numbers from 0 up to `total`."""
    return (fractions * total).astype(np.int64)


def find_ranges(
    starts: Array, firsts: Array, low: int, high: int, numbers: Array
) -> tuple[Array, Array]:
    """Find the range that holds each number, and the number's value in that range.

    Only the ranges from `low` up to `high` are searched. Range i begins at the number
    `starts[i] - starts[low]`, and its values count up from `firsts[i]`. With the starts [10, 13,
    13] and the firsts [2, 0, 5], the number 4 is in range 2 and has the value 6.
    """
    if not len(numbers):
        return numbers, numbers
    if not 0 <= low < high <= min(len(starts), len(firsts)):
        raise IndexError("there are no such ranges")
    numbers = numbers + starts[low]
    rows = low + starts[low + 1 : high].searchsorted(numbers, "right")
    return rows, numbers - starts.take(rows) + firsts.take(rows)


def map_runs(runs: Array, ids: Array) -> Array:
    """Map each id to `id + shift` of the range that holds it, or to -1 if no range does.

    `runs` has a row `(first id, stop id, shift)` for each range, sorted by id.
    """
    first, stop, shift = runs.take(runs[1:, 0].searchsorted(ids, "right"), axis=0).T
    return np.where((first <= ids) & (ids < stop), ids + shift, -1)


def following(
    stops: Array, ends: Array, rows: Array, timesteps: Array, addresses: Array
) -> tuple[Array, Array]:
    """The address that follows each step's, and the flat indexes of the steps that end a range.

    It is `address + 1` inside a range. The last step of range i has the timestep `stops[i] - 1`,
    and is followed by the address `ends[i]`.
    """
    is_last = timesteps + 1 == checked_take(stops, rows)
    return np.where(is_last, ends.take(rows), addresses + 1), np.flatnonzero(is_last)


def walk(
    links: Sequence[Array], rows: Array, timesteps: Array, offsets: Array, low: Array, stop: Array
) -> tuple[Array, Array, Array]:
    """Find the steps at `offsets` from each timestep, clipped to its range of `low` and `stop`.

    `links` are the arrays `first`, `stop`, `previous` and `next` of linked ranges, and `rows` the
    ranges to start from. The results have a row for each step and a column for each offset: the
    ranges, the timesteps, and whether the timestep was reached without clipping.

    It is a part of several kernels, and has no compiled twin of its own.
    """
    firsts, stops, previous_rows, next_rows = links
    wanted = timesteps[:, None] + offsets
    reached = np.minimum(np.maximum(wanted, low[:, None]), stop[:, None] - 1)
    reached_rows = rows[:, None].repeat(len(offsets), axis=1)
    # Links must lead to lower rows backwards and to higher rows forwards, so both loops end.
    while (is_before := reached < checked_take(firsts, reached_rows)).any():
        refuse_negative(
            reached_rows[is_before] - 1 - (neighbours := previous_rows[reached_rows[is_before]])
        )
        reached_rows[is_before] = neighbours
    while (is_after := reached >= checked_take(stops, reached_rows)).any():
        refuse_negative(
            (neighbours := next_rows[reached_rows[is_after]]) - 1 - reached_rows[is_after]
        )
        reached_rows[is_after] = neighbours
    return reached_rows, reached, reached == wanted


def draw_goals(
    ranges: Sequence[Array],
    episodes: Sequence[Array],
    order: Sequence[Array],
    steps: Sequence[Array],
    rules: Array,
    chances: Array,
    total: int,
) -> tuple[Array, Array, Array, Array]:
    """Choose a goal for each rule and each step, for goal-conditioned learning.

    A goal is the observation some distance ahead in the step's episode: a future one, the final
    one, or the current one at the distance 0. Or else it is a random step of the whole table.

    Args:
        ranges: The four `links` of `walk`; then each range's episode, the address of its timestep
            0, and the address of the observation after its last step, which is 0 if unknown.
        episodes: Each episode's stop timestep, and its last range.
        order: The sorted index of ranges. See `read/timestep_index.py`.
        steps: The steps' ranges and timesteps.
        rules: A row for each rule. It has the three thresholds from which a goal is final, current
            and random; then 1 / log(discount), or NaN if future goals are uniform; and then the
            greatest distance, which may be infinite.
        chances: Random numbers from 0 to 1, of the shape (2, rules, steps). The first of each pair
            is compared with the thresholds, and the second chooses the distance or the rank.
        total: The number of steps that a random goal can be.

    Returns:
        The goals' addresses and distances, both of the shape (rules, steps); then the flat indexes
        of the random goals, and a rank below `total` for each. A random goal has the distance -1,
        and the caller must set its address from its rank.
    """
    *links, episode_of_range, address0, next_obs_addresses = ranges
    rows, timesteps = steps
    kinds, fractions = chances
    final, current, random, scales, limits = rules.T[:, :, None]
    episode_rows = checked_take(episode_of_range, rows)
    # The distance to the episode's last known observation.
    max_distances = (
        checked_take(episodes[0], episode_rows)
        - timesteps
        - (checked_take(next_obs_addresses, checked_take(episodes[1], episode_rows)) == 0)
    )
    max_distances = np.minimum(max_distances, limits).astype(np.int64)
    beyond_next = np.where(
        np.isnan(scales), fractions * max_distances, np.log1p(-fractions) * scales
    )
    distances = np.where(
        kinds >= final, max_distances, np.minimum(beyond_next + 1, max_distances).astype(np.int64)
    )
    distances *= kinds < current

    # A later observation is the one that the step before it led to.
    goal_steps = (timesteps + np.maximum(distances - 1, 0)).ravel()
    rows, episode_rows = np.tile([rows, episode_rows], len(rules))
    # Where that step is beyond the current range, the index gives a range near it to walk from.
    keys, sorted_rows, bases, last_keys = order
    (far,) = ((goal_steps >= links[1].take(rows)) & (episode_rows < len(bases))).nonzero()
    wanted = np.minimum(
        bases.take(episode_rows[far]) + goal_steps[far], last_keys.take(episode_rows[far])
    )
    near_rows = sorted_rows.take(keys[1:].searchsorted(wanted, "right"))
    rows[far] = np.where(
        checked_take(episode_of_range, near_rows) == episode_rows[far], near_rows, rows[far]
    )
    rows = walk(links, rows, goal_steps, np.zeros(1, np.int64), goal_steps, goal_steps + 1)[
        0
    ].ravel()
    step_addresses = add_at(address0, rows, goal_steps)
    addresses = np.where(
        distances.ravel() > 0,
        following(links[1], next_obs_addresses, rows, goal_steps, step_addresses)[0],
        step_addresses,
    )
    distances.flat[(indexes := np.flatnonzero(kinds >= random))] = -1
    ranks = scale_to_ranks(fractions.take(indexes), total)
    return addresses.reshape(distances.shape), distances, indexes, ranks


def chase(
    ranges: Sequence[Array], chains: Sequence[Array], rows: Array, timesteps: Array, length: int
) -> tuple[Array, Array, Array]:
    """Find the `length` steps from each timestep on, going on into the next episode where one ends.

    A *chain* is an episode: a list of linked ranges. `ranges` are three arrays: each range's chain,
    its stop timestep and its next range. `chains` are three too: each chain's stop timestep, and
    the range and the timestep at which to go on after it. The results have the shape (steps,
    length): the ranges, the timesteps, and whether another chain begins at that step.
    """
    chain_of_range, stops, next_range = ranges
    chain_stops, next_rows, next_timesteps = chains
    out_rows, out_timesteps = np.empty((2, len(rows), length), np.int64)
    begins = np.zeros(out_rows.shape, bool)
    places = np.arange(len(rows)) * length
    limits = places + length
    # Each round fills one range into every window that is not full yet, at its flat `places`.
    while len(rows):
        chain = checked_take(chain_of_range, rows)
        stop = np.minimum(stops[rows], checked_take(chain_stops, chain))
        if ((timesteps < 0) | (timesteps >= stop)).any():
            raise IndexError("a timestep is outside its range")
        counts = np.minimum(stop - timesteps, limits - places)
        filled = spread(places, counts)
        out_rows.flat[filled], out_timesteps.flat[filled] = (
            rows.repeat(counts),
            spread(timesteps, counts),
        )
        is_unfilled = places + counts < limits
        rows, stop, chain, limits = (
            rows[is_unfilled],
            stop[is_unfilled],
            chain[is_unfilled],
            limits[is_unfilled],
        )
        places, is_end = (places + counts)[is_unfilled], stop == chain_stops[chain]
        begins.flat[places[is_end]] = True
        rows = np.where(is_end, next_rows[chain], next_range[rows])
        timesteps = np.where(is_end, next_timesteps[chain], stop)
    return out_rows, out_timesteps, begins
