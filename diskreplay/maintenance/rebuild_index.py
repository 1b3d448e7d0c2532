"""Rebuilds a lost index from the newest sound one, and the files that later commits have added."""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from diskreplay.errors import CorruptionError
from diskreplay.maintenance import orphan_files, segment_order
from diskreplay.maintenance.index_history import History
from diskreplay.maintenance.lost_episodes import Holding
from diskreplay.maintenance.orphan_files import Described
from diskreplay.maintenance.salvaging import Salvage, Workbench
from diskreplay.maintenance.segment_checks import Checked
from diskreplay.maintenance.survey import Damage
from diskreplay.segment import patches, timeslices
from diskreplay.segment.schema import Schema, stored_schema, with_schema
from diskreplay.storage import features, fields, names
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import COPIED, Index, LastCommit
from diskreplay.storage.readable_backend import ReadableBackend
from diskreplay.storage.restoring import mark

# Far enough past all that was seen that a handle which knew a lost version takes it up.
_VERSION_GAP = 1000
# A handle holds two batches of 32 MiB at most, and a step takes a byte at least.
_MOST_UNFLUSHED_STEPS = 1 << 26
# A block of ids is twice what its writer has used, and a stage takes an episode id for each step.
_IDS_RESERVED_PER_USED = 4


class Rebuilt(NamedTuple):
    """The rebuilt version; the files that it cannot use; and sentences on what is not known."""

    salvage: Salvage
    damage: list[Damage]
    unknown: list[str]


def rebuild(bench: Workbench, damaged: Collection[str]) -> Rebuilt:
    """Changes nothing. The lists of segments in a `damaged` index are not trusted."""
    backend, history = bench.backend, History(bench.backend, damaged)
    files = [name for name in history.files if names.is_segment(name) or names.is_labels(name)]
    new = set(filter(history.may_be_new, files))
    damage = list(history.damage)
    found = _segments(backend, history, files, new, damage)
    unreadable = {each.file: each.problem for each in damage}
    owners = collections.Counter(each.attributes["store_id"] for each in found)
    base = history.base or Index(max(owners, key=owners.__getitem__, default=names.unique()), "", 0)
    found = [each for each in found if each.attributes["store_id"] == base.store_id]
    listed, index = base.files(), base
    added = [each for each in found if each.entry.file.name not in listed]
    for each in sorted(added, key=lambda each: each.version):
        index = _with_facts(index, each, is_copied=_is_copied(base, each))
    index, label_versions = _with_labels(
        backend, history, index, filter(names.is_labels, new), damage
    )

    versions_seen = {each.entry.file.name: each.version for each in added} | label_versions
    last_version = max([history.last_version, *versions_seen.values()])
    lost_commits = last_version - base.version
    traces = [name for name, version in versions_seen.items() if version == base.version]
    # The commit of a copy or of a transaction does more than its files tell.
    if any(_is_copied(base, each) or each.attributes.get("staged") for each in added):
        traces = []
    is_explained = not lost_commits or (
        lost_commits == 1 and any(map(history.explains_next_commit, traces))
    )
    unknown = _unknown(history, last_version, is_explained=is_explained) if files else []
    if not is_explained:
        index = _past_reserved_ids(index, found)

    holdings = {}
    for table in [name for name, state in index.tables.items() if state.schema is not None]:
        own = [each for each in found if each.attributes["table"] == table]
        schema = _schema(backend, base, table, own, is_certain=not lost_commits)
        index = with_schema(index, table, schema)
        own = orphan_files.with_patches(backend.location, own, schema, damage)
        checked = [bench.check(bench.reader(index, table), each.entry) for each in own]
        state, deleted = base.table(table), index.table(table).deleted
        holdings[table] = segment_order.holdings_from(own, checked, state, deleted)
        # It takes two commits, a merge and a sweep, to remove a listed file in good order.
        may_be_collected = lost_commits > 1
        holdings[table] += [
            Holding(Checked(entry, None, {name: unreadable[name]}), timeslices.joined([]), 0)
            for entry in state.segments
            for name in unreadable.keys() & {file.name for file in entry.files}
            if name in history.files or not may_be_collected
        ]

    numbers = [names.version_seen(name) for name in files]
    version = max(last_version, *numbers, *names.numbers_in(backend.list(names.FLOOR)), 0)
    version += _VERSION_GAP
    writers = {**base.writers, **_flushes(added, version)}
    # `pruned` tells open handles that the commit which they saw last may be missing from `writers`.
    index = replace(index, id=names.unique(), version=version, pruned=version, writers=writers)
    most_live = {} if lost_commits else history.unlisted
    return Rebuilt(Salvage(bench, index, holdings, most_live), damage, unknown)


def _segments(
    backend: ReadableBackend,
    history: History,
    files: Iterable[str],
    new: Collection[str],
    damage: list[Damage],
) -> list[Described]:
    """The segments and patches that the base lists, and those that may have come since."""
    listed, found = history.base.files() if history.base else set(), []
    for name in sorted(filter(names.is_segment, {*listed, *(files if history.unlisted else new)})):
        try:
            each = orphan_files.described(backend, name)
            _with_facts(Index(each.attributes["store_id"], "", 0), each)  # Raises if malformed.
        except FileNotFoundError:
            damage.append(Damage(name, "the file is missing"))
        except (*fields.MALFORMED, CorruptionError) as error:
            damage.append(Damage(name, getattr(error, "problem", str(error))))
        else:
            is_unlisted = each.attributes["table"] in history.unlisted
            if name in listed or is_unlisted or (name in new and history.fits(each)):
                found.append(each)
    # The newest flush has not landed if some of its segments were never written.
    counts = collections.Counter(each.flush for each in found)
    newest = max((each.version for each in found), default=0)
    return [
        each
        for each in found
        if each.flush is None
        or counts[each.flush] >= each.flush.segments
        or each.entry.file.name in listed
        or each.version < newest
        or history.last_version > each.version + 1
        or history.base is None
    ]


def _is_copied(base: Index, found: Described) -> bool:
    """Whether the segment belongs to a copy that filled the store after `base`."""
    return not base.tables and COPIED in found.attributes["seen"]["attributes"]


def _with_facts(index: Index, found: Described, *, is_copied: bool = False) -> Index:
    """`index` with what a segment knows, and the index does not.

    A copy's segments know what their own commit sets, and others only what came before it.
    """
    about, seen = found.attributes, found.attributes["seen"]
    state = index.table(fields.text(about["table"]))
    state = replace(state, schema=about["schema"], holds_items=about["items"] is True)
    # A restore brings back what had been deleted before it.
    own_mark = mark(replace(index, attributes=seen["attributes"]), about["table"])
    deleted = IdRanges.from_pairs(seen["deleted"])
    is_newer = is_copied or found.version > index.version
    if own_mark == mark(index, about["table"]):
        state = replace(state, deleted=state.deleted.with_ranges(deleted))
    elif is_newer:
        state = replace(state, deleted=deleted)
    if is_newer:
        state = replace(state, capacity=seen["capacity"] and fields.count(seen["capacity"]))
        index = replace(index, attributes={**index.attributes, **seen["attributes"]})
    if found.version >= index.version:  # Its counters include those of its own commit.
        counters = {name: fields.signed(value) for name, value in seen["counters"].items()}
        index = replace(index, counters=counters)
    return replace(
        index.with_table(about["table"], state),
        read_features=features.including(index.read_features, seen.get("read_features", ())),
        write_features=features.including(index.write_features, seen.get("write_features", ())),
    )


def _with_labels(
    backend: ReadableBackend,
    history: History,
    index: Index,
    new: Iterable[str],
    damage: list[Damage],
) -> tuple[Index, dict[str, int]]:
    """`index` with the labels that came after the base; and the version that each file knew."""
    versions = {}
    for file, content in orphan_files.label_files(backend, new, damage):
        state = index.table(content.table)
        if content.store_id == index.store_id and state.exists and history.fits_labels(content):
            index = replace(
                index.with_table(content.table, replace(state, labels=(*state.labels, file))),
                read_features=features.including(index.read_features, [features.LABELS]),
            )
            versions[file.name] = content.version
    return index, versions


def _unknown(history: History, last_version: int, *, is_explained: bool) -> list[str]:
    if history.base is None:
        return [
            "No index is left, so episodes that were deleted or evicted may come back, as may the "
            "steps, labels and columns that a restore undid. Tags and large attrs are lost."
        ]
    unknown = [
        f"The list of the segments of table {table!r} is lost, so steps that were evicted, or "
        "that a restore undid, may come back."
        for table in history.unlisted
    ]
    if not is_explained:
        first = history.base.version + 1
        lost = (
            f"version {first}" if first == last_version else f"versions {first} to {last_version}"
        )
        unknown.append(
            f"No file tells all that {lost} did. The steps, labels and columns that were added "
            "are kept, but a deletion, a restore, a resize, a tag or a change of attrs is undone. "
            "A copy loses its large attrs and its empty tables, and an import its attrs and spaces."
        )
    return unknown


def _past_reserved_ids(index: Index, found: Sequence[Described]) -> Index:
    """`index` with ids beyond all that a lost commit can have reserved for a running writer."""
    for table, state in index.tables.items():
        used = [each.highest_id for each in found if each.attributes["table"] == table]
        highest = max(state.next_step_id, state.next_episode_id, *used) + _MOST_UNFLUSHED_STEPS
        limit = min(_IDS_RESERVED_PER_USED * highest, fields.LARGEST_ID)
        index = index.with_table(table, replace(state, next_step_id=limit, next_episode_id=limit))
    return index


def _schema(
    backend: ReadableBackend, base: Index, table: str, own: Sequence[Described], *, is_certain: bool
) -> Schema:
    """The table's columns after the lost commits."""
    if base.table(table).schema is None:
        return orphan_files.newest_schema(own)
    schema, listed = stored_schema(backend.location, base, table), base.files()
    added = [] if is_certain else [each for each in own if each.entry.file.name not in listed]
    if any(each.version > base.version for each in added):
        return orphan_files.newest_schema(own)
    # New columns count only if every segment has them: the change may have lost to a flush.
    for each in sorted(added, key=lambda each: each.version, reverse=True):
        if patches.is_patch(each.attributes):
            lacking: list[Damage] = []
            orphan_files.with_patches(backend.location, own, each.schema, lacking)
            if not lacking:
                return each.schema
    return schema


def _flushes(added: Iterable[Described], version: int) -> Mapping[str, LastCommit]:
    """Marks these segments' commits as landed, so that a running writer does not repeat one."""
    flushes = sorted(each.flush for each in added if each.flush)
    return {flush.writer: LastCommit(flush.number, version) for flush in flushes}
