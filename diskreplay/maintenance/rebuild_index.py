"""Rebuilds a store's index when the newest one is lost, together with its spare copy.

The newest index that is still sound is the *base*; if there is none, the base is an empty store.
The commits after the base are the *lost commits*. The rebuild has these steps:

1. Find the segments, patches and label files that the base lists, and those that lost commits may
   have *added* (`index_history.py`, `orphan_files.py`).
2. Apply to the base what the added files' headers say that their writers knew: attributes,
   counters, capacities and deleted episodes.
3. Decide whether the added files *explain* the lost commits. A commit can also delete, restore or
   tag, which leaves no file. If that may have happened, the user has to accept a guess.
4. Choose each table's schema, and put its segments in order, with each step once
   (`segment_order.py`).

Nothing is written here. The result is a `SalvagedVersion`, which `repairing.py` commits.
"""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from diskreplay.errors import CorruptionError
from diskreplay.maintenance import orphan_files, segment_order
from diskreplay.maintenance.index_history import IndexHistory
from diskreplay.maintenance.lost_episodes import SurveyedSegment
from diskreplay.maintenance.orphan_files import DescribedFile
from diskreplay.maintenance.salvaging import RepairWorkbench, SalvagedVersion
from diskreplay.maintenance.segment_checks import CheckedSegment
from diskreplay.maintenance.survey import DamagedFile
from diskreplay.segment import timeslices
from diskreplay.segment.schema import Schema, stored_schema, with_schema
from diskreplay.storage import features, fields, names
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import COPIED, Index, LastCommit, TableState
from diskreplay.storage.readable_backend import ReadableBackend
from diskreplay.storage.restoring import mark

# The rebuilt version is this far above all versions of which there is a trace. So an open handle
# that knew a lost version still takes the rebuilt one for newer.
_VERSION_GAP = 1000
# A handle holds at most two commits' worth of 32 MiB unflushed, and a step takes at least a byte.
_MOST_UNFLUSHED_STEPS = 1 << 26
# A writer reserves twice the ids that it has used, and its stage needs an episode id for each step.
_IDS_RESERVED_PER_USED = 4


class RebuiltIndex(NamedTuple):
    """The result of `rebuild`.

    Attributes:
        salvaged: The rebuilt version, with the segments that each table is to have.
        damage: The files that the rebuild could not use.
        unknown: Sentences for the user on what the rebuild may get wrong. Empty if it is certain.
    """

    salvaged: SalvagedVersion
    damage: list[DamagedFile]
    unknown: list[str]


def rebuild(workbench: RepairWorkbench, damaged_files: Collection[str]) -> RebuiltIndex:
    """Work out the lost index, and change nothing.

    If an index file is among `damaged_files`, its lists of segments are not trusted.
    """
    backend = workbench.backend
    history = IndexHistory(backend, damaged_files)
    damage = list(history.damage)

    # Step 1: find the files.
    data_files = [name for name in history.files if names.is_segment(name) or names.is_labels(name)]
    maybe_new = set(filter(history.may_be_new, data_files))
    files = _describe_segment_files(backend, history, data_files, maybe_new, damage)
    files = _without_unfinished_flush(files, history)
    unreadable = {damaged.file: damaged.problem for damaged in damage}
    base = history.base or Index(_commonest_store_id(files), "", 0)
    files = [file for file in files if file.attributes["store_id"] == base.store_id]
    listed = base.files()
    added = [file for file in files if file.name not in listed]

    # Step 2: apply what the added files know.
    index = base
    for file in sorted(added, key=lambda file: file.version):
        index = _with_facts_from(index, file, is_copied=_is_from_copy(base, file))
    new_label_files = filter(names.is_labels, maybe_new)
    index, label_versions = _with_new_labels(backend, history, index, new_label_files, damage)

    # Step 3: decide whether those files explain the lost commits.
    version_by_file = {file.name: file.version for file in added} | label_versions
    last_version = max([history.last_version, *version_by_file.values()])
    lost_commits = last_version - base.version
    is_explained = lost_commits == 0 or (
        lost_commits == 1 and _explain_one_commit(history, base, added, version_by_file)
    )
    unknown = _unknowns(history, last_version, is_explained=is_explained) if data_files else []
    if not is_explained:
        index = _with_ids_past_lost_reservations(index, files)

    # Step 4: choose each table's schema and segments.
    segments_by_table = {}
    for table in [name for name, state in index.tables.items() if state.schema is not None]:
        table_files = [file for file in files if file.table == table]
        schema = _final_schema(backend, base, table, table_files, has_lost_commits=lost_commits > 0)
        index = with_schema(index, table, schema)
        segments = orphan_files.segments_with_patches(backend.location, table_files, schema, damage)
        checked = [
            workbench.check(workbench.reader(index, table), segment.entry) for segment in segments
        ]
        base_state, deleted = base.table(table), index.table(table).deleted
        segments_by_table[table] = [
            *segment_order.ordered_segments(segments, checked, base_state, deleted),
            *_unreadable_segments(base_state, unreadable, history, lost_commits),
        ]

    # Versions leave traces in the names of data files, and in the *floor*: the version up to which
    # garbage collection may have deleted index files.
    name_versions = map(names.version_seen, data_files)
    floors = names.numbers_in(backend.list(names.FLOOR))
    version = max([last_version, *name_versions, *floors]) + _VERSION_GAP
    writers = {**base.writers, **_last_commits(added, version)}
    # Commits up to the version `pruned` may be missing from `writers`. So an open handle accepts
    # this index, even if it does not find the commit there that it saw last.
    index = replace(index, id=names.unique(), version=version, pruned=version, writers=writers)
    # If only lists of segments were lost, and no commit, the base's counts of live steps hold.
    # `unlisted_tables` has that count for each table whose list is lost.
    most_live = {} if lost_commits else history.unlisted_tables
    salvaged = SalvagedVersion(workbench, index, segments_by_table, most_live)
    return RebuiltIndex(salvaged, damage, unknown)


def _describe_segment_files(
    backend: ReadableBackend,
    history: IndexHistory,
    data_files: Iterable[str],
    maybe_new: Collection[str],
    damage: list[DamagedFile],
) -> list[DescribedFile]:
    """Read the segments and patches that may be live, and append unreadable ones to `damage`.

    Those are the files that the base lists, the files that a lost commit may have added, and all
    files of any table whose list of segments is lost.
    """
    listed = history.base.files() if history.base else set()
    # Only a file's header tells its table, so if a table's list is lost, every file must be read.
    candidates = {*listed, *(data_files if history.unlisted_tables else maybe_new)}
    files = []
    for name in sorted(filter(names.is_segment, candidates)):
        try:
            file = orphan_files.describe_file(backend, name)
            # Try the header on an empty index, so that a malformed one raises here and not later.
            _with_facts_from(Index(file.attributes["store_id"], "", 0), file)
        except FileNotFoundError:
            damage.append(DamagedFile(name, "the file is missing"))
            continue
        except (*fields.MALFORMED, CorruptionError) as error:
            damage.append(DamagedFile(name, getattr(error, "problem", str(error))))
            continue
        if (
            name in listed
            or file.table in history.unlisted_tables
            or (name in maybe_new and history.could_commit_segment(file))
        ):
            files.append(file)
    return files


def _without_unfinished_flush(
    files: list[DescribedFile], history: IndexHistory
) -> list[DescribedFile]:
    """Leave out the segments of a last flush that never wrote all its segments, nor committed.

    An earlier flush can also lack segments, since merges and GC remove them. Its files stay.
    """
    if history.base is None:
        return files
    listed = history.base.files()
    files_per_flush = collections.Counter(file.flush for file in files)
    newest_version = max((file.version for file in files), default=0)

    def is_unfinished(file: DescribedFile) -> bool:
        if file.flush is None or file.name in listed:
            return False
        # A file's version is the one that its writer knew, so its own commit is at least 1 later.
        is_last = file.version == newest_version and history.last_version <= file.version + 1
        return is_last and files_per_flush[file.flush] < file.flush.segment_count

    return [file for file in files if not is_unfinished(file)]


def _commonest_store_id(files: Iterable[DescribedFile]) -> str:
    """Return the id of the store that most files belong to, or a new id if there are no files."""
    counts = collections.Counter(file.attributes["store_id"] for file in files)
    store_id: str = max(counts, key=counts.__getitem__, default=names.unique())
    return store_id


def _is_from_copy(base: Index, file: DescribedFile) -> bool:
    """Return whether `diskreplay.copy` wrote the file, when it filled the store after `base`."""
    return not base.tables and COPIED in file.attributes["seen"]["attributes"]


def _with_facts_from(index: Index, file: DescribedFile, *, is_copied: bool = False) -> Index:
    """Return `index`, updated by what the header of a segment or a patch says.

    A header tells the state from before its file's commit. So its capacity and attributes count
    only if its writer knew a later version than the base. A copy's headers (`is_copied`) are the
    exception: they tell the state that the copy's own commit sets.
    """
    attributes, table = file.attributes, file.table
    seen = attributes["seen"]
    is_newer = is_copied or file.version > index.version
    state = index.table(table)
    state = replace(state, schema=attributes["schema"], holds_items=attributes["items"] is True)
    # Deletions add up, except across a restore, which brings deleted episodes back. A table's
    # mark changes at each restore, so equal marks mean that no restore lies in between.
    deleted = IdRanges.from_pairs(seen["deleted"])
    if file.restore_mark(index) == mark(index, table):
        state = replace(state, deleted=state.deleted.with_ranges(deleted))
    elif is_newer:
        state = replace(state, deleted=deleted)
    if is_newer:  # A capacity of None, for no limit, stays None.
        state = replace(state, capacity=seen["capacity"] and fields.count(seen["capacity"]))
        index = replace(index, attributes={**index.attributes, **seen["attributes"]})
    # Unlike the rest, a header's counters already include what its own commit adds. So they are
    # newer than the base's even if the file was written at the base version.
    if file.version >= index.version:
        counters = {name: fields.signed(value) for name, value in seen["counters"].items()}
        index = replace(index, counters=counters)
    return replace(
        index.with_table(table, state),
        read_features=features.including(index.read_features, seen.get("read_features", ())),
        write_features=features.including(index.write_features, seen.get("write_features", ())),
    )


def _with_new_labels(
    backend: ReadableBackend,
    history: IndexHistory,
    index: Index,
    label_files: Iterable[str],
    damage: list[DamagedFile],
) -> tuple[Index, dict[str, int]]:
    """Add to `index` those of the label files that a lost commit could have added.

    Returns the new index; and for each added file, the version that its writer knew.
    """
    version_by_file = {}
    for file, content in orphan_files.read_label_files(backend, label_files, damage):
        state = index.table(content.table)
        is_ours = content.store_id == index.store_id and state.exists
        if is_ours and history.could_commit_labels(content):
            index = replace(
                index.with_table(content.table, replace(state, labels=(*state.labels, file))),
                read_features=features.including(index.read_features, [features.LABELS]),
            )
            version_by_file[file.name] = content.version
    return index, version_by_file


def _explain_one_commit(
    history: IndexHistory,
    base: Index,
    added: Iterable[DescribedFile],
    version_by_file: Mapping[str, int],
) -> bool:
    """Return whether the added files show that the only lost commit just added them.

    That takes a file that was written at the base version, before the lost commit was made. A file
    that was written later belongs to another commit, or to an attempt that failed.
    """
    # The commit of a copy or of a transaction (`staged`) does more than its files tell.
    if any(_is_from_copy(base, file) or file.attributes.get("staged") for file in added):
        return False
    return any(
        version == base.version and history.predates_first_lost_commit(name)
        for name, version in version_by_file.items()
    )


def _unknowns(history: IndexHistory, last_version: int, *, is_explained: bool) -> list[str]:
    """Return sentences that tell the user what the rebuilt index may get wrong."""
    if history.base is None:
        return [
            "No index is left, so episodes that were deleted or evicted may come back, as may the "
            "steps, labels and columns that a restore undid. Tags and large attrs are lost."
        ]
    sentences = [
        f"The list of the segments of table {table!r} is lost, so steps that were evicted, or "
        "that a restore undid, may come back."
        for table in history.unlisted_tables
    ]
    if not is_explained:
        first = history.base.version + 1
        lost = (
            f"version {first}" if first == last_version else f"versions {first} to {last_version}"
        )
        sentences.append(
            f"No file tells all that {lost} did. The steps, labels and columns that were added "
            "are kept, but a deletion, a restore, a resize, a tag or a change of attrs is undone. "
            "A copy loses its large attrs and its empty tables, and an import its attrs and spaces."
        )
    return sentences


def _with_ids_past_lost_reservations(index: Index, files: Sequence[DescribedFile]) -> Index:
    """Raise each table's next ids above all that a lost commit can have reserved.

    A writer that is still running may hold such ids, and no other writer may be given them.
    """
    for table, state in index.tables.items():
        stored_ids = [file.highest_id for file in files if file.table == table]
        highest_stored = max(state.next_step_id, state.next_episode_id, *stored_ids)
        highest_used = highest_stored + _MOST_UNFLUSHED_STEPS
        limit = min(_IDS_RESERVED_PER_USED * highest_used, fields.LARGEST_ID)
        index = index.with_table(table, replace(state, next_step_id=limit, next_episode_id=limit))
    return index


def _final_schema(
    backend: ReadableBackend,
    base: Index,
    table: str,
    table_files: Sequence[DescribedFile],
    *,
    has_lost_commits: bool,
) -> Schema:
    """Return the schema that the table had after the lost commits."""
    if base.table(table).schema is None:
        return orphan_files.newest_schema(table_files)
    base_schema = stored_schema(backend.location, base, table)
    if not has_lost_commits:
        return base_schema
    listed = base.files()
    added = [file for file in table_files if file.name not in listed]
    if any(file.version > base.version for file in added):
        return orphan_files.newest_schema(table_files)
    # No file was written after a lost commit. So added patches may be from an `add_column` that
    # lost a race with a flush. Their columns count only if every segment has them.
    for file in sorted(added, key=lambda file: file.version, reverse=True):
        if file.is_patch:
            unpatched: list[DamagedFile] = []
            orphan_files.segments_with_patches(
                backend.location, table_files, file.schema, unpatched
            )
            if not unpatched:
                return file.schema
    return base_schema


def _unreadable_segments(
    base_state: TableState, unreadable: Mapping[str, str], history: IndexHistory, lost_commits: int
) -> list[SurveyedSegment]:
    """Return an empty, damaged segment for each unreadable file that the base lists for a table.

    These make the repair report the episodes that are lost with the files. `unreadable` has the
    problem of each file.
    """
    # A missing file need not be damage if two commits are lost: a merge, and then a GC.
    may_have_been_garbage = lost_commits > 1
    segments = []
    for entry in base_state.segments:
        for name in unreadable.keys() & {file.name for file in entry.files}:
            if name in history.files or not may_have_been_garbage:
                checked = CheckedSegment(entry, None, {name: unreadable[name]})
                segments.append(SurveyedSegment(checked, timeslices.joined([]), 0))
    return segments


def _last_commits(added: Iterable[DescribedFile], version: int) -> Mapping[str, LastCommit]:
    """Return entries for `Index.writers` that mark the added segments' flushes as committed.

    Otherwise a writer that is still running could commit one of those flushes again.
    """
    flushes = sorted(file.flush for file in added if file.flush)  # A writer's highest number wins.
    return {flush.writer: LastCommit(flush.number, version) for flush in flushes}
