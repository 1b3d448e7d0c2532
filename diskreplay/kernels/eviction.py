"""The kernel that evicts a catalog's oldest steps (`read/catalog.py`)."""

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.kernels.indexing import checked_take


def evict(
    slices: tuple[Array, Array, Array],
    costs: Array | None,
    live_from: Array,
    rows: tuple[int, int],
    excess: int,
) -> tuple[Array, int, int]:
    """Evict `excess` steps, or whole timeslices that cost at least that much if there are `costs`.

    Of `read/catalog_arrays.py`, `slices` has `episode`, `first` and `stop`, and `live_from` is the
    episodes' `first`, which this raises. `rows` is the range of slice rows that may lose steps, in
    that order. Returns the slice rows that have lost steps, how many steps, and at what cost.
    """
    slice_episodes, slice_firsts, slice_stops = slices
    start, stop = rows
    if not 0 <= start <= stop <= len(slice_episodes):
        raise IndexError("an index is outside its array")
    hit_rows, step_count, cost, block_size = [NO_INDEXES], 0, 0, 16
    while cost < excess and start < stop:
        block = np.arange(start, min(start + block_size, stop))
        episode_rows = slice_episodes[block]
        first = np.maximum(slice_firsts[block], checked_take(live_from, episode_rows))
        live_counts = np.maximum(slice_stops[block] - first, 0)
        live_costs = live_counts if costs is None else costs[block] * (live_counts > 0)
        # What is still to be evicted when each timeslice has its turn.
        excesses = excess - cost - (live_costs.cumsum() - live_costs)
        (hit,) = ((live_counts > 0) & (excesses > 0)).nonzero()
        lost_counts = (np.minimum(live_counts, excesses) if costs is None else live_counts)[hit]
        # Where an episode is hit twice, the later assignment is the higher one, and it wins.
        live_from[episode_rows[hit]] = first[hit] + lost_counts
        hit_rows.append(block[hit])
        step_count += int(lost_counts.sum())
        cost = step_count if costs is None else cost + int(live_costs[hit].sum())
        start, block_size = start + block_size, 4 * block_size
    return np.concatenate(hit_rows), step_count, 0 if costs is None else cost
