"""Finds the timeslices of some episodes, at a cost that goes with their number."""

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.read.catalog_arrays import EpisodeArrays, SliceArrays

# One round of following links costs about as much as scanning this many timeslices.
_SLICES_SCANNED_PER_ROUND = 256


def live_slices_of(slices: SliceArrays, episodes: EpisodeArrays, episode_rows: Array) -> Array:
    """The slice rows that hold the live steps of distinct, live episodes, episode by episode."""
    rows, live_from = episodes.last_slice.take(episode_rows), episodes.first.take(episode_rows)
    if not np.count_nonzero(slices.first.take(rows) > live_from):  # Each has one live timeslice.
        return rows
    # Collect slice rows, each with its *owner*: the index of its episode in `episode_rows`.
    # Every round follows the links back by one timeslice in all episodes at once.
    row_parts, owner_parts, owners = [], [], np.arange(len(episode_rows))
    for _ in range(16 + slices.count // _SLICES_SCANNED_PER_ROUND):
        row_parts.append(rows)
        owner_parts.append(owners)
        has_earlier = slices.first[rows] > live_from
        rows = slices.previous[rows[has_earlier]]
        owners, live_from = owners[has_earlier], live_from[has_earlier]
        if not len(rows):
            rows, owners = np.concatenate(row_parts), np.concatenate(owner_parts)
            break
    else:  # The links have cost as much as a scan of all timeslices by now, so do that scan.
        owner_of_episode = np.full(episodes.count, -1)
        owner_of_episode[episode_rows] = np.arange(len(episode_rows))
        (rows,) = (owner_of_episode[slices.episode[: slices.count]] >= 0).nonzero()
        rows = rows[slices.stop[rows] > episodes.first[slices.episode[rows]]]
        owners = owner_of_episode[slices.episode[rows]]
    ordered: Array = rows[np.lexsort((rows, owners))]
    return ordered
