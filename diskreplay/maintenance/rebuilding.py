"""Finds out from the segments alone what a store held.

Beside the live segments there may be evicted ones, the inputs and outputs of merges, and those of
commits that never landed. Step ids tell which are the same steps.
"""

import collections
import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay._arrays import Array
from diskreplay.errors import CorruptionError
from diskreplay.kernels import spread
from diskreplay.maintenance import leftovers
from diskreplay.maintenance.checks import Checked
from diskreplay.maintenance.leftovers import Described
from diskreplay.maintenance.losses import Holding
from diskreplay.maintenance.survey import Damage
from diskreplay.read.idmap import IdMap
from diskreplay.segment import timeslices
from diskreplay.segment.schema import with_schema
from diskreplay.segment.stage import MOST_CELLS
from diskreplay.storage import features, fields, index_file, log, names
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index
from diskreplay.storage.ranges import IdRanges
from diskreplay.storage.restoring import mark

# Far enough past all that was seen that a handle which knew a lost version takes it up.
_VERSION_GAP = 1000


def outline(backend: Backend) -> tuple[Index, dict[str, list[Described]], list[Damage]]:
    """An index with all but the segments; each table's segments; and the files that are damaged."""
    base, schemas, damage = _newest_outline(backend)
    found = []
    for name in sorted(f"{names.SEGMENTS}/{each}" for each in backend.list(names.SEGMENTS)):
        if names.is_segment(name):
            try:
                each = leftovers.described(backend, name)
                _with_facts(Index(each.attributes["store_id"], "", 0), each)  # Raises if malformed.
                found.append(each)
            except (*fields.MALFORMED, CorruptionError) as error:
                damage.append(Damage(name, getattr(error, "problem", str(error))))
    owners = collections.Counter(each.attributes["store_id"] for each in found)
    index = base or Index(max(owners, key=owners.__getitem__, default=names.unique()), "", 0)
    files: dict[str, list[Described]] = {}
    for each in sorted(found, key=lambda each: each.version):
        if each.attributes["store_id"] == index.store_id:
            files.setdefault(each.attributes["table"], []).append(each)
            index = _with_facts(index, each)
    tables, label_files = {}, leftovers.label_files(backend, index.store_id, damage)
    for table, own in files.items():
        schema = leftovers.newest_schema(own, base.version if base else 0, schemas.get(table))
        tables[table] = leftovers.with_patches(backend.location, own, schema, damage)
        index = with_schema(index, table, schema)
    for table in index.tables:
        own_labels = tuple(label_files.get(table, ()))
        index = index.with_table(table, replace(index.table(table), labels=own_labels))
    if label_files:
        index = replace(
            index, read_features=features.including(index.read_features, [features.LABELS])
        )
    numbers = [names.version_seen(each.entry.file.name) for each in found] + log.versions(backend)
    numbers += [names.version_seen(name) for own in label_files.values() for name, _ in own]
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
        range(len(found)), key=lambda p: (bool(checked[p].problems), -found[p].entry.steps)
    ):
        if (records := checked[place].records) is not None:
            # Steps that were dead when a column was added have no value in it.
            records = timeslices.without_first(records, found[place].skipped)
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


def _newest_outline(backend: Backend) -> tuple[Index | None, dict[str, Any], list[Damage]]:
    """The newest readable index and its schemas, with all that older ones know to be deleted."""
    schemas: dict[str, Any] = {}
    newest: Index | None = None
    damage: list[Damage] = []
    for version in reversed(log.versions(backend)):
        name = names.index_file(version)
        try:
            content = index_file.unseal(index_file.read(backend, name))
            own = {name: table["schema"] for name, table in content["tables"].items()}
            for table in content["tables"].values():
                table |= {"segments": [], "live": 0, "schema": None}
            index = index_file.decode(backend, version, index_file.seal(content))
        except (*fields.MALFORMED, CorruptionError) as error:
            if newest is None:
                damage.append(Damage(name, getattr(error, "problem", str(error))))
            continue
        newest, schemas = newest or index, schemas if newest else own
        for name in index.tables.keys() & newest.tables.keys():
            if index.store_id == newest.store_id and mark(index, name) == mark(newest, name):
                state = newest.table(name)
                deleted = state.deleted.with_ranges(index.table(name).deleted)
                newest = newest.with_table(name, replace(state, deleted=deleted))
    return newest, schemas, damage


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
    )
    # A restore brings back what had been deleted before it.
    own_mark = mark(replace(index, attributes=seen["attributes"]), about["table"])
    deleted, is_newer = IdRanges.from_pairs(seen["deleted"]), found.version > index.version
    if own_mark == mark(index, about["table"]):
        state = replace(state, deleted=state.deleted.with_ranges(deleted))
    elif is_newer:
        state = replace(state, deleted=deleted)
    if is_newer:
        state = replace(state, capacity=seen["capacity"] and fields.count(seen["capacity"]))
        counters = {name: fields.signed(value) for name, value in seen["counters"].items()}
        index = replace(
            index, attributes={**index.attributes, **seen["attributes"]}, counters=counters
        )
    return replace(
        index.with_table(about["table"], state),
        read_features=features.including(index.read_features, seen.get("read_features", ())),
        write_features=features.including(index.write_features, seen.get("write_features", ())),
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
