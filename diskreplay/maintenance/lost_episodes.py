"""Works out which episodes are lost with a damaged segment."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.kernels import spread
from diskreplay.maintenance.segment_checks import CheckedSegment
from diskreplay.segment import timeslices
from diskreplay.storage.id_ranges import IdRanges

# At most this many ids are taken from one range in the index, which may be damaged or very wide.
_MOST_IDS_PER_RANGE = 1_000_000


class SurveyedSegment(NamedTuple):
    """A checked segment, with the part of it that belongs in its table.

    Attributes:
        checked: The result of checking the segment's files.
        live_records: The records of its live steps. Empty if its header cannot be read.
        live_count: What it adds to the table's `live`, if it stays in the index as it is.
        can_stay: False if it has other steps too, which no index could mark as dead. It then has
            to be written anew even if it is sound.
    """

    checked: CheckedSegment
    live_records: Array
    live_count: int
    can_stay: bool = True


def lost_episodes(segments: Sequence[SurveyedSegment], deleted: IdRanges) -> dict[str, Array]:
    """Return, for each damaged file of one table's segments, the episodes that lose a step.

    If a segment's header is lost too, its episodes are not known exactly. Then the result has the
    ids that the index gives for it, less those that are deleted or are whole in other segments.
    """
    lost: dict[str, Array] = {}
    whole_elsewhere = None
    for segment in segments:
        checked, live = segment.checked, segment.live_records
        if checked.records is None:
            if whole_elsewhere is None:
                whole_elsewhere = _whole_episodes(segments)
            starts, stops = np.array(checked.entry.episodes, np.int64).reshape(-1, 2).T
            ids = spread(starts, np.minimum(stops - starts, _MOST_IDS_PER_RANGE))
            ids = ids[~np.isin(ids, whole_elsewhere) & ~deleted.contains(ids)]
        elif checked.problems:
            bad = checked.bad_addresses
            bad_before = bad.searchsorted(live["address"])
            has_bad_step = bad_before < bad.searchsorted(live["address"] + live["length"])
            has_bad_slice_row = np.isin(live["slice_address"], bad)
            ids = np.unique(live["episode_id"][has_bad_step | has_bad_slice_row])
        else:
            continue
        lost |= dict.fromkeys(checked.problems, ids)
    return lost


def _whole_episodes(segments: Sequence[SurveyedSegment]) -> Array:
    """Return the ids of the finished episodes that have all their steps in readable records."""
    records = timeslices.joined(
        [segment.checked.records for segment in segments if segment.checked.records is not None]
    )
    if not len(records):
        return NO_INDEXES
    ids, episode_of_record = np.unique(records["episode_id"], return_inverse=True)
    # The record that finishes an episode tells its length. An unfinished episode keeps -1.
    lengths = np.full(len(ids), -1)
    is_last = records["end"] != timeslices.OPEN
    lengths[episode_of_record[is_last]] = (records["first_step"] + records["length"])[is_last]
    step_counts = np.bincount(episode_of_record, records["length"])
    whole: Array = ids[step_counts == lengths]
    return whole
