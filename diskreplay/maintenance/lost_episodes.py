"""Which episodes a damaged segment costs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.kernels import spread
from diskreplay.maintenance.segment_checks import Checked
from diskreplay.segment import timeslices
from diskreplay.storage.id_ranges import IdRanges

_MOST_LISTED = 1_000_000


class Holding(NamedTuple):
    """A checked segment, and its live records. `live` is what the index counts for them.

    Without `is_listed_as_is`, the segment has other steps too, and so must be written anew.
    """

    checked: Checked
    records: Array
    live: int
    is_listed_as_is: bool = True


def lost_episodes(holdings: Sequence[Holding], deleted: IdRanges) -> dict[str, Array]:
    """For each damaged file, the episodes that lose a step.

    Where its header is lost too, these are the ids that the index gives for it, less those of
    episodes that are whole elsewhere.
    """
    lost, whole = dict[str, Array](), None
    for (entry, records, problems, bad), live, *_ in holdings:
        if records is None:
            whole = _whole_episodes(holdings) if whole is None else whole
            starts, stops = np.array(entry.episodes, np.int64).reshape(-1, 2).T
            ids = spread(starts, np.minimum(stops - starts, _MOST_LISTED))
            lost |= dict.fromkeys(problems, ids[~np.isin(ids, whole) & ~deleted.contains(ids)])
        elif problems:
            ends = bad.searchsorted([live["address"], live["address"] + live["length"]])
            is_hit = (ends[0] < ends[1]) | np.isin(live["slice_address"], bad)
            lost |= dict.fromkeys(problems, np.unique(live["episode_id"][is_hit]))
    return lost


def _whole_episodes(holdings: Sequence[Holding]) -> Array:
    parts = [each.checked.records for each in holdings if each.checked.records is not None]
    records = timeslices.joined(parts)
    if not len(records):
        return NO_INDEXES
    ids, episode = np.unique(records["episode_id"], return_inverse=True)
    lengths = np.full(len(ids), -1)
    endings = records["end"] != timeslices.OPEN
    lengths[episode[endings]] = (records["first_step"] + records["length"])[endings]
    whole: Array = ids[np.bincount(episode, records["length"]) == lengths]
    return whole
