"""Kernels for the intervals of drawable steps (`read/drawable.py`).

The intervals are the arrays `first` and `stop`. They count in strides: u stands for the timestep
`u * stride`.
"""

from collections.abc import Sequence

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, distinct
from diskreplay.kernels.indexing import checked_take


def united(parts: Sequence[Array | int], limit: int) -> Array:
    """The sorted, distinct numbers below `limit` that are in any of these arrays, or are given."""
    numbers = distinct(np.concatenate([NO_INDEXES, *map(np.ravel, parts)]))
    return numbers[: numbers.searchsorted(limit)]


def affected_ranges(
    links: Sequence[Array],
    episodes: Sequence[Array],
    rows: Array,
    bounds: Sequence[Array],
    old_count: int,
) -> Array:
    """Find the ranges that have not changed themselves, but whose intervals may have.

    With windows of 8, for example, a new step makes the step 7 before it drawable, and that step
    may be in an earlier range. Returns sorted rows, which may repeat, and may be among `rows`.

    Args:
        links: The ranges' arrays `first`, `stop`, `previous` and `next`.
        episodes: By episode row: the old upper bound, and the first live timestep.
        rows: The ranges that have changed.
        bounds: For each of `rows`: its episode's row, new lower bound and new upper bound.
        old_count: The ranges from this row on are new, so they are in `rows` already.
    """
    (first, stop, previous, following), (episode_rows, low, high) = links, bounds
    old_high, live_from = (checked_take(array, episode_rows) for array in episodes)
    affected = [NO_INDEXES]

    # Where the upper bound has moved, walk back to the range with the lesser of the two.
    current, lesser = rows, np.minimum(old_high, high)
    walks_on = (checked_take(first, rows) > lesser) & (high != old_high)
    while np.count_nonzero(walks_on):
        origin, lesser = current[walks_on], lesser[walks_on]
        current = previous.take(origin)
        walks_on = (current >= 0) & (current < np.minimum(origin, old_count))
        affected.append(current[walks_on])
        walks_on &= first.take(current, mode="clip") > lesser

    # Where the lower bound lies beyond a range, walk on to the range that holds it. With frame
    # stacks, for example, an eviction also makes the next few live steps undrawable. If the
    # episode's live steps begin later still, a later row in `rows` does that walk.
    current, stops = rows, stop.take(rows)
    walks_on = (live_from <= stops) & (stops < low)
    while np.count_nonzero(walks_on):
        origin, low = current[walks_on], low[walks_on]
        current = following.take(origin)
        walks_on = (origin < current) & (current < len(stop))
        affected.append(current[walks_on])
        walks_on &= stop.take(current, mode="clip") < low
    return np.sort(np.concatenate(affected))


def set_intervals(
    intervals: Sequence[Array],
    ranges: Sequence[Array],
    rows: Array,
    low: Array,
    high: Array,
    stride: int,
) -> tuple[Array, Array]:
    """Set the intervals of distinct `rows` to the part of each range from `low` up to `high`.

    `ranges` are the arrays `first`, `stop`, and the `position` of each first. Returns two ranges of
    positions for each row, as starts and counts of strides: all that its interval has lost or
    gained.
    """
    lowest, limit, position = (checked_take(array, rows) for array in ranges)
    old_first, old_stop = (array.take(rows) for array in intervals)
    first = np.minimum(np.maximum(low, lowest), limit)
    stop = np.maximum(np.minimum(high, limit), first)
    intervals[0][rows], intervals[1][rows] = first, stop = -(-first // stride), -(-stop // stride)
    # Of the four ends in rising order, the first two enclose one range, and the last two the other.
    later_first, earlier_stop = np.maximum(old_first, first), np.minimum(old_stop, stop)
    starts = np.array([np.minimum(old_first, first), np.maximum(later_first, earlier_stop)])
    counts = np.array([np.minimum(later_first, earlier_stop), np.maximum(old_stop, stop)]) - starts
    return (starts * stride + position - lowest).T.ravel(), counts.T.ravel()


def renew_prefix_sums(
    sums: Array, intervals: Sequence[Array], front: int, count: int, changed: Array
) -> int:
    """Update `sums` after the intervals at the sorted rows `changed`, and return the new `front`.

    Afterwards `sums[i + 1] - sums[i]` is the size of interval i, from `front` up to `count`. The
    intervals before `front` are empty. The sums of the longest stretch without a change stay as
    they are, and the others are counted outwards from it, so changes at the two ends are cheap.
    """
    first, stop = intervals
    checked_take(sums, np.append(changed, count))
    early_count = changed.searchsorted(front)
    early, edges = (
        changed[:early_count],
        np.concatenate([[front - 1], changed[early_count:], [count]]),
    )
    gap = (edges[1:] - edges[:-1]).argmax()
    head, tail = int(edges[gap]) + 1, int(edges[gap + 1])
    # A change before the front matters only if its interval is no longer empty.
    front = int(early[stop.take(early) > first.take(early)].min(initial=front))
    sums[front:head] = sums[head] - (stop[front:head] - first[front:head])[::-1].cumsum()[::-1]
    sums[tail + 1 : count + 1] = sums[tail] + (stop[tail:count] - first[tail:count]).cumsum()
    return front + int(sums[front + 1 : count].searchsorted(sums[front], "right"))


def locate_staged(stage: tuple[int, Array, Array], positions: Array, out: Sequence[Array]) -> None:
    """For those of the positions that lie in a stage, write the slice row and timestep to `out`.

    `stage` is the stage's first position, and by stage row the slice rows and the timesteps.
    """
    first_position, *tables = stage
    (staged,) = (positions >= first_position).nonzero()
    for found, table in zip(out, tables, strict=True):
        found[staged] = table.take(positions.take(staged) - first_position)
