"""`compact` and `gc`; and `freeable`, what they would free."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from diskreplay._util import validation
from diskreplay.errors import CorruptionError, reporting
from diskreplay.maintenance.dead_data import Inspector, TableWaste, last_outdated_index
from diskreplay.sampling.priorities.range_map import RangeMap
from diskreplay.sampling.priorities.save_folder import SaveFolder
from diskreplay.storage import deletions, garbage_collection, names, paging
from diskreplay.storage.commit import Committer
from diskreplay.storage.early_deletion import Reclaimer, is_disk_full
from diskreplay.storage.index import Index, LabelFile
from diskreplay.storage.locations import Location, StorageOptions, backend_for
from diskreplay.storage.log import Log, load_newest
from diskreplay.storage.restoring import mark
from diskreplay.write import compaction, label_pruning

T = TypeVar("T")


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
        log, inspector = Log(backend, load_newest(backend)), Inspector(backend)
        committer, before, after = Committer(log), 0, 0
        for table in log.index.tables:
            index, waste, labels = _at_newest(log, partial(_inspected, log, inspector, table))
            while not (dry_run or label_pruning.commit(log, committer, index, table, labels)):
                index, waste, labels = _at_newest(log, partial(_inspected, log, inspector, table))
            for run in compaction.full_size_merges(index.table(table)):
                is_due = len(run) > 1 or run[0].file.name in waste.by_segment
                is_merged = is_due and (
                    dry_run or _merged(log, committer, table, run, index, waste)
                )
                before += len(run)
                after += any(entry.kept for entry in run) if is_merged else len(run)
            if not dry_run:
                paging.write_pages(log, committer, table)
                for chain, in_use, _ in _wasteful_priorities(log, inspector, table):
                    chain.keep_only(in_use)
        if not dry_run and any(map(deletions.has_many_deleted_ranges, log.index.tables.values())):
            committer.commit(deletions.without_needless_ids)
    return {"segments_before": before, "segments_after": after}


def gc(
    path: Location,
    *,
    grace: float = garbage_collection.GRACE_SECONDS,
    dry_run: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Delete the files that neither the newest version nor a tag needs. Safe while writers run.

    Files that were needed in the last `grace` seconds stay, for readers that have not refreshed.
    It works on a disk with no byte free. Returns the `files` and their `bytes`.
    """
    seconds, backend = validation.real("grace", grace), backend_for(path, storage_options)
    with reporting(f"Collecting in {backend.location} failed", "Nothing is lost. Try again."):
        log = Log(backend, load_newest(backend))
        sizes = _sizes(log)
        try:
            files = _collect(log, seconds, dry_run=dry_run)
        except OSError as error:
            if not is_disk_full(error):
                raise
            files = _collect_on_a_full_disk(log, seconds)
    files = [name for name in files if not name.startswith(names.HEAD)]
    return {"files": files, "bytes": sum(sizes.get(name, 0) for name in files)}


def freeable(path: Location, *, storage_options: StorageOptions = None) -> dict[str, int]:
    """The bytes of a store that its live steps do not need, by what frees them. Changes nothing.

    Returns `gc_bytes`, which `gc` deletes now; `grace_bytes`, which it leaves for the default grace
    period; `compact_bytes`, about what `compact` drops from files that are still needed; and
    `tag_bytes`, which only tags need.
    """
    backend = backend_for(path, storage_options)
    with reporting(f"Measuring {backend.location} failed", "Try again."):
        log = Log(backend, load_newest(backend))
        sizes = _sizes(log)  # First, or a segment that is written meanwhile would count as tagged.
        due, dropped = (
            set(_collect(log, grace, dry_run=True))
            for grace in (garbage_collection.GRACE_SECONDS, 0)
        )
        index, inspector, compactable = log.index, Inspector(backend), 0
        for table in index.tables:
            _, waste, labels = _at_newest(log, partial(_inspected, log, inspector, table))
            compactable += sum(waste.by_segment.values())
            compactable += sum(max(file.size - len(data), 1) for file, data in labels.items())
            compactable += sum(size for *_, size in _wasteful_priorities(log, inspector, table))
    listable = {name for name in sizes if names.is_segment(name) or names.is_labels(name)}
    tagged = listable - index.files() - dropped if index.tags else set()
    return {
        "gc_bytes": sum(sizes.get(name, 0) for name in due),
        "grace_bytes": sum(sizes.get(name, 0) for name in dropped - due),
        "compact_bytes": compactable,
        "tag_bytes": sum(sizes[name] for name in tagged),
    }


def _sizes(log: Log) -> dict[str, int]:
    return {n: f.size for folder in names.FOLDERS for n, f in log.backend.find(folder).items()}


def _at_newest(log: Log, look: Callable[[Index], T]) -> T:
    """Call `look` with the newest version, and again if files were collected under it."""
    while True:
        index = log.refresh()
        try:
            return look(index)
        except CorruptionError as error:
            newest = log.refresh()
            if error.file not in index.files() - newest.files() and newest.tags == index.tags:
                raise


def _inspected(
    log: Log, inspector: Inspector, table: str, index: Index
) -> tuple[Index, TableWaste, dict[LabelFile, bytes]]:
    waste = inspector.waste(index, table)
    return index, waste, label_pruning.pruned_files(log.backend, index, table, waste.has_episodes)


def _wasteful_priorities(
    log: Log, inspector: Inspector, table: str
) -> Iterator[tuple[SaveFolder, RangeMap, int]]:
    """The runs' folders that have needless bytes, the ids that each must keep, and those bytes."""
    backend = log.backend
    for run in backend.list(names.PRIORITIES):
        chain = SaveFolder(backend, f"{names.PRIORITIES}/{run}/{names.folder_for(table)}")
        # A damaged tag may hold any step. `verify` reports that, and damaged priorities too.
        with contextlib.suppress(CorruptionError, PermissionError):
            if chain.spans():
                in_use = _at_newest(log, partial(inspector.steps_in_use, table=table))
                if size := chain.needless_bytes(in_use):
                    yield chain, in_use, size


def _collect(log: Log, grace: float, *, dry_run: bool = False) -> list[str]:
    outdated = last_outdated_index(log.backend, log.refresh())
    return garbage_collection.collect_garbage(
        log, Committer(log), grace, dry_run=dry_run, outdated=outdated
    )


def _collect_on_a_full_disk(log: Log, grace: float) -> list[str]:
    """Make room for the sweep by deleting first what needs none."""
    reclaimer = Reclaimer(log)
    planned = set(_collect(log, grace, dry_run=True))
    files = [name for name in reclaimer.deletable(reclaimer.dropped()).sizes if name in planned]
    files += [n for n in planned if n.startswith(names.STAGING) or names.is_temporary(n)]
    if files:
        reclaimer.delete(files)
    elif planned:
        files = reclaimer.delete_indexes(
            1, garbage_collection.witness_versions(log.backend, log.index, grace)
        )
    else:
        return []
    try:
        return files + _collect(log, grace)
    except OSError as error:
        if not (files and is_disk_full(error)):
            raise
    return files + _collect_on_a_full_disk(log, grace)


def _merged(
    log: Log,
    committer: Committer,
    table: str,
    run: compaction.AdjacentSegments,
    inspected: Index,
    waste: TableWaste,
) -> bool:
    index = log.refresh()
    # Only a restore takes labels back, and then the meta that they hid is needed again.
    labels = waste.labels if mark(index, table) == mark(inspected, table) else None
    if not set(run) <= set(index.table(table).segments):
        return False
    try:
        return compaction.merge(log, committer, index, table, run, lambda: None, labels)
    except CorruptionError as error:
        if error.file in log.refresh().files():
            raise
        return False
