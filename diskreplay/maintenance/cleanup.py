"""`diskreplay.compact` and `diskreplay.gc`; and `diskreplay.freeable`, what they would free.

Compaction rewrites files without their dead data, and commits the new files. Garbage collection
(GC) then deletes the files that nothing lists. Writers may commit while either runs.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from diskreplay._util import validation
from diskreplay.errors import CorruptionError, reporting
from diskreplay.maintenance import overlays
from diskreplay.maintenance.dead_data import TableWaste, WasteInspector, last_outdated_index
from diskreplay.sampling.priorities.range_map import RangeMap
from diskreplay.sampling.priorities.save_folder import SaveFolder
from diskreplay.storage import deletions, garbage_collection, names, paging, restoring
from diskreplay.storage.commit import Committer
from diskreplay.storage.early_deletion import Reclaimer, is_disk_full
from diskreplay.storage.index import Index, LabelFile
from diskreplay.storage.locations import Location, StorageOptions, backend_for
from diskreplay.storage.log import Log, load_newest
from diskreplay.write import compaction, label_pruning

T = TypeVar("T")


class _Inspection(NamedTuple):
    """What compaction can drop from one table, as of the version `at_index`.

    `pruned_labels` has the new bytes for each label file that holds needless labels.
    """

    at_index: Index
    waste: TableWaste
    pruned_labels: dict[LabelFile, bytes]


def compact(
    path: Location, *, dry_run: bool = False, storage_options: StorageOptions = None
) -> dict[str, Any]:
    """Merge small segments, and drop all that can no longer be read. Safe while writers run.

    That is evicted and deleted steps with their labels and saved priorities, and the old values of
    replaced columns, meta and attrs. Returns `segments_before` and `segments_after`. The old
    files stay until they are collected.
    """
    backend = backend_for(path, storage_options)
    remedy = "Nothing is lost. Try again, after `gc` if the disk is full."
    with reporting(f"Compacting {backend.location} failed", remedy):
        log = Log(backend, load_newest(backend))
        committer, inspector = Committer(log), WasteInspector(backend)
        segments_before = segments_after = 0
        deleted = {table: state.deleted for table, state in log.index.tables.items()}
        for table in deleted:
            before, after = _compact_table(log, committer, inspector, table, dry_run=dry_run)
            segments_before += before
            segments_after += after
        if not dry_run and any(map(deletions.has_many_deleted_ranges, log.index.tables.values())):
            committer.commit(lambda index: deletions.without_needless_ids(index, deleted))
    return {"segments_before": segments_before, "segments_after": segments_after}


def gc(
    path: Location,
    *,
    grace: float = garbage_collection.GRACE_SECONDS,
    dry_run: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Delete the files that neither the newest version nor a tag needs. Safe while writers run.

    Files that were needed in the last `grace` seconds stay, for readers that have not refreshed.
    It works on a disk with no byte free. Overlays that no run has open lose the rows of dead steps.
    Returns the `files`, and the `bytes` of those files and rows.
    """
    grace_seconds = validation.real("grace", grace)
    backend = backend_for(path, storage_options)
    with reporting(f"Collecting in {backend.location} failed", "Nothing is lost. Try again."):
        log = Log(backend, load_newest(backend))
        sizes = _file_sizes(log)
        try:
            files = _collect_garbage(log, grace_seconds, dry_run=dry_run)
        except OSError as error:
            if not is_disk_full(error):
                raise
            files = None
        in_overlays = overlays.free_dead_rows(backend, log.index, dry_run=dry_run)
        if files is None:  # The overlays may just have made room.
            files = _collect_garbage_on_a_full_disk(log, grace_seconds)
    # The report leaves out head markers and spare copies, which only repeat indexes and pages.
    files = [name for name in files if not name.startswith(names.HEAD)]
    return {"files": files, "bytes": sum(sizes.get(name, 0) for name in files) + in_overlays}


def freeable(path: Location, *, storage_options: StorageOptions = None) -> dict[str, int]:
    """The bytes of a store that its live steps do not need, by what frees them. Changes nothing.

    Returns `gc_bytes`, which `gc` deletes now; `grace_bytes`, which it leaves for the default grace
    period; `compact_bytes`, about what `compact` drops from files that are still needed; and
    `tag_bytes`, which only tags need.
    """
    backend = backend_for(path, storage_options)
    with reporting(f"Measuring {backend.location} failed", "Try again."):
        log = Log(backend, load_newest(backend))
        # List the files first. Otherwise a segment that is written meanwhile would be neither in
        # the index nor garbage, and so would count as needed by a tag.
        sizes = _file_sizes(log)
        due_garbage = set(_collect_garbage(log, garbage_collection.GRACE_SECONDS, dry_run=True))
        all_garbage = set(_collect_garbage(log, 0, dry_run=True))
        index, inspector = log.index, WasteInspector(backend)
        compact_bytes = sum(_compactable_bytes(log, inspector, table) for table in index.tables)
        in_overlays = overlays.free_dead_rows(backend, index, dry_run=True)
    data_files = {name for name in sizes if names.is_segment(name) or names.is_labels(name)}
    only_for_tags = data_files - index.files() - all_garbage if index.tags else set()
    return {
        "gc_bytes": sum(sizes.get(name, 0) for name in due_garbage) + in_overlays,
        "grace_bytes": sum(sizes.get(name, 0) for name in all_garbage - due_garbage),
        "compact_bytes": compact_bytes,
        "tag_bytes": sum(sizes[name] for name in only_for_tags),
    }


def _compact_table(
    log: Log, committer: Committer, inspector: WasteInspector, table: str, *, dry_run: bool
) -> tuple[int, int]:
    """Compact a table's labels, segments and priorities. Returns its segments before and after."""
    while True:  # If a writer's commit gets in the way of the pruned labels, look again.
        inspection = _inspect(log, inspector, table)
        index, waste, pruned_labels = inspection
        if dry_run or label_pruning.commit(log, committer, index, table, pruned_labels):
            break
    before = after = 0
    for inputs in compaction.full_size_merges(index.table(table)):
        before += len(inputs)
        is_due = len(inputs) > 1 or inputs[0].file.name in waste.bytes_by_segment
        if not (is_due and (dry_run or _try_to_merge(log, committer, table, inputs, inspection))):
            after += len(inputs)
        elif any(entry.kept for entry in inputs):  # Merging only deleted steps leaves no segment.
            after += 1
    if not dry_run:
        paging.write_pages(log, committer, table)
        for folder, ids_in_use, _ in _wasteful_save_folders(log, inspector, table):
            folder.keep_only(ids_in_use)
    return before, after


def _try_to_merge(
    log: Log,
    committer: Committer,
    table: str,
    inputs: compaction.AdjacentSegments,
    inspection: _Inspection,
) -> bool:
    """Merge the segments into one. Returns False if another commit has made that impossible."""
    index = log.refresh()
    # The merge drops the meta that labels hide. But a restore may have taken those labels back
    # since the inspection, and then that meta is needed again.
    was_restored = restoring.mark(index, table) != restoring.mark(inspection.at_index, table)
    labels = None if was_restored else inspection.waste.labels
    if not set(inputs) <= set(index.table(table).segments):
        return False
    try:
        return compaction.merge(
            log, committer, index, table, inputs, check_cancelled=lambda: None, labels=labels
        )
    except CorruptionError as error:
        if error.file in log.refresh().files():
            raise
        return False  # The file was dropped meanwhile, and GC has deleted it.


def _compactable_bytes(log: Log, inspector: WasteInspector, table: str) -> int:
    """Estimate the bytes that `_compact_table` would drop."""
    _, waste, pruned_labels = _inspect(log, inspector, table)
    in_segments = sum(waste.bytes_by_segment.values())
    in_labels = sum(max(file.size - len(data), 1) for file, data in pruned_labels.items())
    in_priorities = sum(size for _, _, size in _wasteful_save_folders(log, inspector, table))
    return in_segments + in_labels + in_priorities


def _inspect(log: Log, inspector: WasteInspector, table: str) -> _Inspection:
    """Find the table's dead data in the newest version."""

    def inspect_at(index: Index) -> _Inspection:
        waste = inspector.waste(index, table)
        pruned = label_pruning.pruned_files(log.backend, index, table, waste.are_episodes_live)
        return _Inspection(index, waste, pruned)

    return _call_with_newest(log, inspect_at)


def _wasteful_save_folders(
    log: Log, inspector: WasteInspector, table: str
) -> Iterator[tuple[SaveFolder, RangeMap, int]]:
    """Yield each folder that holds needless priorities of the table.

    With the folder come the ids whose priorities it must keep, and its number of needless bytes.
    """
    backend = log.backend
    for run in backend.list(names.PRIORITIES):
        folder = SaveFolder(backend, f"{names.PRIORITIES}/{run}/{names.folder_for(table)}")
        # Skip the folder if it is damaged; or if a tag is, since that tag may hold any step.
        # `verify` reports both.
        with contextlib.suppress(CorruptionError, PermissionError):
            if folder.spans():
                ids_in_use = _call_with_newest(log, partial(inspector.steps_in_use, table=table))
                size = folder.needless_bytes(ids_in_use)
                if size:
                    yield folder, ids_in_use, size


def _call_with_newest(log: Log, action: Callable[[Index], T]) -> T:
    """Call `action` with the newest index, and again if GC may have deleted files under it."""
    while True:
        index = log.refresh()
        try:
            return action(index)
        except CorruptionError as error:
            newest = log.refresh()
            was_dropped = error.file in index.files() - newest.files()
            if not was_dropped and newest.tags == index.tags:
                raise


def _file_sizes(log: Log) -> dict[str, int]:
    """Return the size of each file in the store's folders, by name."""
    return {
        name: file.size
        for folder in names.FOLDERS
        for name, file in log.backend.find(folder).items()
    }


def _collect_garbage(log: Log, grace: float, *, dry_run: bool = False) -> list[str]:
    """Run GC, also on old indexes that hold replaced attrs. Returns the names of the files."""
    outdated = last_outdated_index(log.backend, log.refresh())
    return garbage_collection.collect_garbage(
        log, Committer(log), grace, dry_run=dry_run, outdated=outdated
    )


def _collect_garbage_on_a_full_disk(log: Log, grace: float) -> list[str]:
    """Run GC where there is no room for its commit, by first deleting what needs no commit.

    Dropped segments, uncommitted files and temporary files go first. Old indexes go only if there
    are none of those. Returns the names of all deleted files.
    """
    reclaimer = Reclaimer(log)
    garbage = set(_collect_garbage(log, grace, dry_run=True))
    if not garbage:
        return []
    deleted = [name for name in reclaimer.deletable(reclaimer.dropped()).sizes if name in garbage]
    deleted += [
        name for name in garbage if name.startswith(names.STAGING) or names.is_temporary(name)
    ]
    if deleted:
        reclaimer.delete(deleted)
    else:
        # Keep the few old indexes by whose ages GC tells when the grace period has passed.
        spared = garbage_collection.witness_versions(log.backend, log.index, grace)
        deleted = reclaimer.delete_indexes(newest_kept=1, spared=spared)
    try:
        return deleted + _collect_garbage(log, grace)
    except OSError as error:
        if not (deleted and is_disk_full(error)):
            raise
    # The disk is still full, but this round has deleted something, so another may delete more.
    return deleted + _collect_garbage_on_a_full_disk(log, grace)
