"""Puts a table's segments in order without an index, so that each step is in exactly one.

Beside the live segments there may be evicted ones, both the inputs and the outputs of merges, and
those of commits that never landed. Step ids tell which steps are the same. Segments *claim* steps
one after another, and each keeps only the steps that no other has claimed before it.

The *base* is the newest sound index, as in `rebuild_index.py`. A segment's *number* here is its
place in the list that the caller passes.
"""

import collections
import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.kernels import spread
from diskreplay.maintenance.lost_episodes import SurveyedSegment
from diskreplay.maintenance.orphan_files import DescribedFile
from diskreplay.maintenance.segment_checks import CheckedSegment
from diskreplay.read.id_map import IdMap
from diskreplay.segment import timeslices
from diskreplay.storage import fields
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import TableState


def ordered_segments(
    segments: Sequence[DescribedFile],
    checked: Sequence[CheckedSegment],
    base: TableState,
    deleted: IdRanges,
) -> list[SurveyedSegment]:
    """Return the segments that the table should list, oldest first, with the steps of each.

    Each episode's timeslices come in order and without a hole. Steps that were dead in the base
    stay dead.

    Args:
        segments: All segments that may belong to the table.
        checked: The result of checking each of them.
        base: The table in the base.
        deleted: The table's deleted episodes, with those that were deleted after the base.
    """
    records_by_number = _distinct_live_records(segments, checked, base, deleted)
    numbers = sorted(records_by_number, key=_sort_keys(segments, base).__getitem__)
    numbers = _in_episode_order(numbers, records_by_number)
    without_holes = _drop_before_holes([records_by_number[number] for number in numbers])
    surveyed = []
    for number, records in zip(numbers, without_holes, strict=True):
        entry = segments[number].entry
        keeps_all = len(records) == entry.slices and int(records["length"].sum()) == entry.steps
        surveyed.append(SurveyedSegment(checked[number], records, entry.cost, can_stay=keeps_all))
    return surveyed


def _distinct_live_records(
    segments: Sequence[DescribedFile],
    checked: Sequence[CheckedSegment],
    base: TableState,
    deleted: IdRanges,
) -> dict[int, Array]:
    """Give each live step to one segment. Returns the records of each segment that gets any."""
    budgets = base.budgets()  # It has the segments that the base lists.
    claimed = IdMap()
    candidates = {}
    for number, segment in enumerate(segments):
        stored = checked[number].records
        if stored is None:
            continue
        # Steps that were dead when a column was added have no value in that column.
        live = timeslices.without_first(stored, segment.skipped)
        if segment.name in budgets:
            live = timeslices.live_part(live, base.deleted, budgets[segment.name])
            # Claim this segment's dead steps at once, so that no merged file can revive them.
            live_ids = IdMap()
            _claim(live, live_ids)
            dead = _claim(stored, live_ids)
            _claim(dead, claimed)
        candidates[number] = live

    def claiming_order(number: int) -> tuple[bool, bool, int]:
        # Sound segments come first. Then unlisted and large ones, so that a merge comes before its
        # inputs, and few segments are left with only some of their steps.
        segment = segments[number]
        return bool(checked[number].problems), segment.name in budgets, -segment.entry.steps

    records_by_number = {}
    for number in sorted(candidates, key=claiming_order):
        undeleted = timeslices.live_part(candidates[number], deleted, fields.LARGEST_ID)
        records = _claim(undeleted, claimed)
        if len(records):
            records_by_number[number] = records
    return records_by_number


def _claim(records: Array, claimed: IdMap) -> Array:
    """Add the records' steps to the set `claimed`, and return records for those that were new.

    A timeslice is cut where some of its steps were claimed before. Records without steps are kept,
    unless the records had steps and none of those was new.
    """
    with_steps = records[records["length"] > 0]
    if not len(with_steps) or claimed.add(with_steps["first_id"], with_steps["length"], 0):
        return records
    # Some steps are claimed already. Find the ranges of new steps within each record.
    ids = spread(with_steps["first_id"], with_steps["length"])
    record_of_step = np.arange(len(with_steps)).repeat(with_steps["length"])
    is_new = claimed.find(ids) < 0
    joins_next = is_new[1:] & is_new[:-1] & (record_of_step[1:] == record_of_step[:-1])
    firsts = np.flatnonzero(is_new & np.append(True, ~joins_next))
    lasts = np.flatnonzero(is_new & np.append(~joins_next, True))
    lengths = lasts - firsts + 1
    # Make a record for each range, by cutting the start and then the end off the original.
    new = with_steps[record_of_step[firsts]]
    new = timeslices.without_first(new, ids[firsts] - new["first_id"])
    loses_end = new["length"] > lengths
    new["length"] = lengths
    new["end"][loses_end], new["has_next_obs"][loses_end] = timeslices.OPEN, False
    # `add` still fails if ids repeat within these records. Then none of them is used.
    if not len(new) or not claimed.add(new["first_id"], new["length"], 0):
        return new[:0]
    return timeslices.joined([new, records[records["length"] == 0]])


def _sort_keys(
    segments: Sequence[DescribedFile], base: TableState
) -> list[tuple[int, tuple[int, ...]]]:
    """Return a key for each segment, which sorts the segments from oldest to newest.

    Listed segments keep their order in the base. A merged segment has the `order` of its first
    input, and takes that input's place. All others come after those, by the `order` in their
    headers. If a listed segment is gone, all segments go by that `order` alone.
    """
    by_name = {segment.name: segment for segment in segments}
    listed = [entry.file.name for entry in base.segments]
    place_by_name = {}
    if by_name.keys() >= set(listed):
        place_by_name = {name: place for place, name in enumerate(listed)}
    place_by_order = {by_name[name].order: place for name, place in place_by_name.items()}
    last_place = len(place_by_name)

    def place_of(segment: DescribedFile) -> int:
        if segment.name in place_by_name:
            return place_by_name[segment.name]
        return last_place if segment.flush else place_by_order.get(segment.order, last_place)

    return [(place_of(segment), segment.order) for segment in segments]


class _RecordsByEpisode(NamedTuple):
    """The records of several segments, sorted by episode and then by timestep.

    Attributes:
        records: The sorted records.
        places: For each record, the place of its segment in the list of segments.
        is_same_episode: For each record but the last, whether the next one has the same episode.
        unsorted_rows: For each record, its row among the joined records before they were sorted.
    """

    records: Array
    places: Array
    is_same_episode: Array
    unsorted_rows: Array


def _sort_by_episode(records_by_place: Sequence[Array]) -> _RecordsByEpisode:
    records = timeslices.joined(records_by_place)
    places = np.arange(len(records_by_place)).repeat(list(map(len, records_by_place)))
    order = np.lexsort((records["first_step"], records["episode_id"]))
    episode_ids = records["episode_id"][order]
    is_same_episode = episode_ids[1:] == episode_ids[:-1]
    return _RecordsByEpisode(records[order], places[order], is_same_episode, order)


def _in_episode_order(numbers: list[int], records_by_number: Mapping[int, Array]) -> list[int]:
    """Reorder the segments' numbers so that each episode's timeslices come in time order.

    This is a topological sort that always takes the earliest segment that is ready, so the given
    order stays wherever it can. Segments in a cycle, or that depend on one, come last.
    """
    _, places, is_same_episode, _ = _sort_by_episode([records_by_number[n] for n in numbers])
    successors: dict[int, set[int]] = {place: set() for place in range(len(numbers))}
    changes_segment = is_same_episode & (places[1:] != places[:-1])
    earlier, later = places[:-1][changes_segment].tolist(), places[1:][changes_segment].tolist()
    for place, successor in zip(earlier, later, strict=True):
        successors[place].add(successor)
    waiting_for = collections.Counter(
        successor for following in successors.values() for successor in following
    )
    ready = [place for place in successors if not waiting_for[place]]
    done = []
    while ready:
        place = heapq.heappop(ready)
        done.append(place)
        for successor in successors[place]:
            waiting_for[successor] -= 1
            if not waiting_for[successor]:
                heapq.heappush(ready, successor)
    never_ready = sorted(successors.keys() - set(done))
    return [numbers[place] for place in (*done, *never_ready)]


def _drop_before_holes(records_by_place: Sequence[Array]) -> list[Array]:
    """Return each segment's records, without the part of any episode that comes before a hole.

    A hole is where steps are missing, or where the segments are out of order. The part before it
    was evicted, and its file is only there because GC has not deleted it yet.
    """
    if not records_by_place:
        return []
    records, places, is_same_episode, unsorted_rows = _sort_by_episode(records_by_place)
    stops = records["first_step"] + records["length"]
    lacks_steps = stops[:-1] != records["first_step"][1:]
    is_before_hole = is_same_episode & (lacks_steps | (places[:-1] > places[1:]))
    is_kept = np.ones(len(records), bool)
    for row in np.flatnonzero(is_before_hole):
        episode_start = records["episode_id"].searchsorted(records["episode_id"][row])
        is_kept[unsorted_rows[episode_start : row + 1]] = False
    masks = np.split(is_kept, np.cumsum(list(map(len, records_by_place)))[:-1])
    return [unsorted[mask] for unsorted, mask in zip(records_by_place, masks, strict=True)]
