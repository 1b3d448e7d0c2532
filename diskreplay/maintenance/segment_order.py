"""Puts segments that no index lists in order, with each step once.

Beside the live segments there may be evicted ones, the inputs and outputs of merges, and those of
commits that never landed. Step ids tell which are the same steps.
"""

import collections
import heapq
from collections.abc import Mapping, Sequence

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.kernels import spread
from diskreplay.maintenance.lost_episodes import Holding
from diskreplay.maintenance.orphan_files import Described
from diskreplay.maintenance.segment_checks import Checked
from diskreplay.read.id_map import IdMap
from diskreplay.segment import timeslices
from diskreplay.storage import fields
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import TableState


def holdings_from(
    found: Sequence[Described], checked: Sequence[Checked], base: TableState, deleted: IdRanges
) -> list[Holding]:
    """Each step once, with the timeslices of each episode in order and without a hole.

    The steps that were dead in the segments of `base` stay dead.
    """
    budgets, files = base.budgets(), [each.entry.file.name for each in found]
    taken, live = IdMap(), {}
    for place, name in enumerate(files):
        if (stored := checked[place].records) is not None:
            # Steps that were dead when a column was added have no value in it.
            live[place] = timeslices.without_first(stored, found[place].skipped)
            if name in budgets:
                live[place] = timeslices.live_part(live[place], base.deleted, budgets[name])
                own = IdMap()
                _without_taken(live[place], own)
                _without_taken(_without_taken(stored, own), taken)  # No merge may revive these.
    kept = {}
    # The soundest first, and merges before their inputs, so that few segments are cut in two.
    for place in sorted(
        live, key=lambda p: (bool(checked[p].problems), files[p] in budgets, -found[p].entry.steps)
    ):
        records = timeslices.live_part(live[place], deleted, fields.LARGEST_ID)
        if len(records := _without_taken(records, taken)):
            kept[place] = records
    places = sorted(kept, key=_ranks(found, base).__getitem__)
    places, holdings = _in_order(places, kept), []
    for place, records in zip(places, _after_holes([kept[place] for place in places]), strict=True):
        entry, steps = found[place].entry, int(records["length"].sum())
        is_whole = (len(records), steps) == (entry.slices, entry.steps)
        holdings.append(Holding(checked[place], records, entry.cost, is_whole))
    return holdings


def _ranks(found: Sequence[Described], base: TableState) -> list[tuple[int, tuple[int, ...]]]:
    """Sort keys: the order of `base`, in which a merge takes its first input's place; then others.

    If listed segments are gone, only each one's own account is left.
    """
    by_name = {each.entry.file.name: each for each in found}
    listed = [entry.file.name for entry in base.segments]
    ranks = {name: n for n, name in enumerate(listed)} if by_name.keys() >= set(listed) else {}
    by_order = {by_name[name].order: rank for name, rank in ranks.items()}

    def rank_of(each: Described) -> int:
        unlisted = len(ranks) if each.flush else by_order.get(each.order, len(ranks))
        return ranks.get(each.entry.file.name, unlisted)

    return [(rank_of(each), each.order) for each in found]


def _without_taken(records: Array, taken: IdMap) -> Array:
    """The records less the steps that `taken` has, which then has all."""
    steps = records[records["length"] > 0]
    if not len(steps) or taken.add(steps["first_id"], steps["length"], 0):
        return records
    ids = spread(steps["first_id"], steps["length"])
    owner = np.arange(len(steps)).repeat(steps["length"])
    is_new = taken.find(ids) < 0
    goes_on = is_new[1:] & is_new[:-1] & (owner[1:] == owner[:-1])
    firsts = np.flatnonzero(is_new & np.append(True, ~goes_on))
    lasts = np.flatnonzero(is_new & np.append(~goes_on, True))
    rest = steps[owner[firsts]]
    rest = timeslices.without_first(rest, ids[firsts] - rest["first_id"])
    is_cut = rest["length"] > lasts - firsts + 1
    rest["length"] = lasts - firsts + 1
    rest["end"][is_cut], rest["has_next_obs"][is_cut] = timeslices.OPEN, False
    if not len(rest) or not taken.add(rest["first_id"], rest["length"], 0):
        return rest[:0]
    return timeslices.joined([rest, records[records["length"] == 0]])


def _by_episode(parts: Sequence[Array]) -> tuple[Array, Array, Array, Array]:
    """All records sorted by episode and time; their parts; which follow on; and the sorting."""
    records = timeslices.joined(parts)
    order = np.lexsort((records["first_step"], records["episode_id"]))
    records, owners = records[order], np.arange(len(parts)).repeat(list(map(len, parts)))[order]
    return records, owners, records["episode_id"][1:] == records["episode_id"][:-1], order


def _in_order(places: list[int], kept: Mapping[int, Array]) -> list[int]:
    """`places`, changed as little as it takes for each episode's timeslices to follow in time."""
    _, owners, follows, _ = _by_episode([kept[place] for place in places])
    later: dict[int, set[int]] = {rank: set() for rank in range(len(places))}
    crossing = follows & (owners[1:] != owners[:-1])
    for before, after in zip(
        owners[:-1][crossing].tolist(), owners[1:][crossing].tolist(), strict=True
    ):
        later[before].add(after)
    waits = collections.Counter(after for each in later.values() for after in each)
    ready, done = [rank for rank in later if not waits[rank]], []
    while ready:
        done.append(heapq.heappop(ready))
        for after in later[done[-1]]:
            waits[after] -= 1
            if not waits[after]:
                heapq.heappush(ready, after)
    return [places[rank] for rank in (*done, *sorted(later.keys() - set(done)))]


def _after_holes(parts: Sequence[Array]) -> list[Array]:
    """Of an episode with a hole, only the end: its start is evicted, and was not yet collected."""
    records, owners, follows, order = _by_episode(parts)
    stops = records["first_step"] + records["length"]
    is_hole = follows & ((stops[:-1] != records["first_step"][1:]) | (owners[:-1] > owners[1:]))
    is_kept = np.ones(len(records), bool)
    for hole in np.flatnonzero(is_hole):
        is_kept[
            order[records["episode_id"].searchsorted(records["episode_id"][hole]) : hole + 1]
        ] = False
    masks = np.split(is_kept, np.cumsum(list(map(len, parts)))[:-1]) if parts else []
    return [part[mask] for part, mask in zip(parts, masks, strict=True)]
