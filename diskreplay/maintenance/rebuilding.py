"""Finds out from the segments alone what a store held.

Beside the live segments there may be evicted ones, the inputs and outputs of merges, and those of
commits that never landed. Step ids tell which are the same steps.
"""

import collections
import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from diskreplay import _memory
from diskreplay._arrays import Array
from diskreplay.errors import CorruptionError, NewerFormatError
from diskreplay.kernels import spread
from diskreplay.maintenance.checks import Checked
from diskreplay.maintenance.losses import Holding
from diskreplay.maintenance.survey import Damage
from diskreplay.read.idmap import IdMap
from diskreplay.segment import archive, encoding, timeslices
from diskreplay.segment.schema import Schema
from diskreplay.segment.stage import MOST_CELLS
from diskreplay.storage import features, fields, index_file, log, names
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index, Segment
from diskreplay.storage.ranges import IdRanges

# Far enough past all that was seen that a handle which knew a lost version takes it up.
_VERSION_GAP = 1000


class Described(NamedTuple):
    """A segment, by its own account."""

    entry: Segment
    attributes: Mapping[str, Any]
    order: tuple[int, ...]
    id_limits: tuple[int, int]
    has_streams: bool


def outline(backend: Backend) -> tuple[Index, dict[str, list[Described]], list[Damage]]:
    """An index with all but the segments; each table's segments; and the files that are damaged."""
    base, damage = _newest_outline(backend)
    found = []
    for name in sorted(f"{names.SEGMENTS}/{each}" for each in backend.list(names.SEGMENTS)):
        if names.is_segment(name):
            try:
                found.append(_described(backend, name))
            except (*fields.MALFORMED, CorruptionError) as error:
                damage.append(Damage(name, getattr(error, "problem", str(error))))
    owners = collections.Counter(each.attributes["store_id"] for each in found)
    index = base or Index(max(owners, key=owners.__getitem__, default=names.unique()), "", 0)
    tables: dict[str, list[Described]] = {}
    for each in sorted(found, key=lambda each: each.attributes["seen"]["version"]):
        if each.attributes["store_id"] == index.store_id:
            tables.setdefault(each.attributes["table"], []).append(each)
            index = _with_facts(index, each)
    numbers = [names.version_seen(each.entry.file.name) for each in found] + log.versions(backend)
    for folder in (names.FLOOR, names.HEAD):
        numbers += names.numbers_in(backend.list(folder))
    version = max(numbers, default=0) + _VERSION_GAP
    return (
        replace(index, id=names.unique(), version=version, pruned=version, writers={}),
        tables,
        damage,
    )


def holdings_from(
    found: Sequence[Described], checked: Sequence[Checked], deleted: IdRanges
) -> list[Holding]:
    """Each step once, with the timeslices of each episode in order and without a hole."""
    taken, kept = IdMap(), {}
    # The soundest and the largest first, so that few segments must be written anew.
    for place in sorted(
        range(len(found)), key=lambda p: (bool(checked[p].problem), -found[p].entry.steps)
    ):
        if (records := checked[place].records) is not None:
            records = _without_taken(
                timeslices.live_part(records, deleted, fields.LARGEST_ID), taken
            )
            if len(records):
                kept[place] = records
    places = _in_order(sorted(kept, key=lambda place: found[place].order), kept)
    holdings = []
    for place, records in zip(places, _after_holes([kept[place] for place in places]), strict=True):
        entry, steps = found[place].entry, int(records["length"].sum())
        is_whole = (len(records), steps) == (entry.slices, entry.steps)
        holdings.append(Holding(checked[place], records, entry.cost, is_whole))
    return holdings


def _newest_outline(backend: Backend) -> tuple[Index | None, list[Damage]]:
    """The newest readable index, with all that older ones know to be deleted and it forgot."""
    newest: Index | None = None
    damage: list[Damage] = []
    for version in reversed(log.versions(backend)):
        name = names.index_file(version)
        try:
            content = index_file.unseal(index_file.read(backend, name))
            for table in content["tables"].values():
                table |= {"segments": [], "live": 0, "schema": None}
            index = index_file.decode(backend, version, index_file.seal(content))
        except (*fields.MALFORMED, CorruptionError) as error:
            if newest is None:
                damage.append(Damage(name, getattr(error, "problem", str(error))))
            continue
        newest = newest or index
        for name in index.tables.keys() & newest.tables.keys():
            if index.store_id == newest.store_id:
                state = newest.table(name)
                deleted = state.deleted.with_ranges(index.table(name).deleted)
                newest = newest.with_table(name, replace(state, deleted=deleted))
    return newest, damage


def _described(backend: Backend, name: str) -> Described:
    data = backend.read(name, _memory.memory_limit() // 2)
    file = archive.describe(name, data)
    data = data[file.header_start : file.header_end]
    header = archive.parse_header(backend.location, file, data)
    about = header.attributes
    if about["format"] != index_file.FORMAT:
        raise NewerFormatError(f"{backend.location}/{name} has a newer format. Upgrade diskreplay.")
    features.require_for_reading(backend.location, about["seen"].get("read_features", ()))
    features.require_for_writing(backend.location, about["seen"].get("write_features", ()))
    records = encoding.records_in(header, data, fields.count(about["slices"]))
    schema = Schema.from_json(about["schema"], items=about["items"] is True)
    id_limits = (
        int((records["first_id"] + records["length"]).max()),
        int(records["episode_id"].max()),
    )
    order = tuple(map(fields.count, about["order"]))
    has_streams = bool((records["previous_episode"] != timeslices.NOT_STREAMED).any())
    entry = encoding.entry_for(header, records, schema)
    described = Described(entry, about, order, id_limits, has_streams)
    _with_facts(Index(fields.text(about["store_id"]), "", 0), described)  # Raises if malformed.
    return described


def _with_facts(index: Index, found: Described) -> Index:
    """`index` with what a segment knows, and the index does not."""
    about, seen = found.attributes, found.attributes["seen"]
    state = index.table(fields.text(about["table"]))
    # Past the blocks that a writer which is still running has reserved, which grow with use.
    steps, episodes = (min(3 * limit + 1024, fields.LARGEST_ID) for limit in found.id_limits)
    if found.has_streams:  # Their stage reserves episode ids by its number of steps.
        episodes = max(episodes, min(2 * steps, fields.LARGEST_ID))
    steps = min(steps + 4 * MOST_CELLS, fields.LARGEST_ID)  # And past the lanes of its stages.
    state = replace(
        state,
        schema=about["schema"],
        holds_items=about["items"] is True,
        next_step_id=max(state.next_step_id, steps),
        next_episode_id=max(state.next_episode_id, episodes),
        deleted=state.deleted.with_ranges(IdRanges.from_pairs(seen["deleted"])),
    )
    if fields.count(seen["version"]) > index.version:
        state = replace(state, capacity=seen["capacity"] and fields.count(seen["capacity"]))
        counters = {name: fields.signed(value) for name, value in seen["counters"].items()}
        index = replace(
            index, attributes={**index.attributes, **seen["attributes"]}, counters=counters
        )
    return replace(
        index.with_table(about["table"], state),
        read_features=tuple(sorted({*index.read_features, *seen.get("read_features", ())})),
        write_features=tuple(sorted({*index.write_features, *seen.get("write_features", ())})),
    )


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
