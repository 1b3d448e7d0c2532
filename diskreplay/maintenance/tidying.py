"""`compact` and `gc`, which writers also do as they go; and `freeable`, what they would free."""

from typing import Any

from diskreplay import _options
from diskreplay.errors import CorruptionError, reporting
from diskreplay.storage import collection, deletions, names, paging
from diskreplay.storage.commit import Committer
from diskreplay.storage.index import TableState
from diskreplay.storage.locations import Location, StorageOptions, backend_for
from diskreplay.storage.log import Log, load_newest
from diskreplay.storage.reclaiming import Reclaimer, is_disk_full
from diskreplay.write import compaction


def compact(
    path: Location, *, dry_run: bool = False, storage_options: StorageOptions = None
) -> dict[str, Any]:
    """Merge small segments, and drop evicted and deleted steps from them. Safe while writers run.

    Returns `segments_before` and `segments_after`. The old files stay until they are collected.
    """
    backend = backend_for(path, storage_options)
    remedy = "Nothing is lost. Try again, after `gc` if the disk is full."
    with reporting(f"Compacting {backend.location} failed", remedy):
        log = Log(backend, load_newest(backend))
        committer, tables = Committer(log), log.index.tables
        before = after = sum(len(state.segments) for state in tables.values())
        for table, state in tables.items():
            for run in compaction.all_runs(state):
                if dry_run or _merged(log, committer, table, run):
                    after -= len(run) - any(entry.kept for entry in run)
            if not dry_run:
                paging.write_pages(log, committer, table)
        if not dry_run and any(map(deletions.is_long, log.index.tables.values())):
            committer.commit(deletions.without_needless)
    return {"segments_before": before, "segments_after": after}


def gc(
    path: Location,
    *,
    grace: float = collection.GRACE_SECONDS,
    dry_run: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Delete the files that neither the newest version nor a tag needs. Safe while writers run.

    Files that were needed in the last `grace` seconds stay, for readers that have not refreshed.
    It works on a disk with no byte free. Returns the `files` and their `bytes`.
    """
    seconds, backend = _options.real("grace", grace), backend_for(path, storage_options)
    with reporting(f"Collecting in {backend.location} failed", "Nothing is lost. Try again."):
        log = Log(backend, load_newest(backend))
        sizes = _sizes(log)
        try:
            files = collection.collect(log, Committer(log), seconds, dry_run=dry_run)
        except OSError as error:
            if not is_disk_full(error):
                raise
            files = _collect_on_a_full_disk(log, seconds)
    files = [name for name in files if not name.startswith(names.HEAD)]
    return {"files": files, "bytes": sum(sizes.get(name, 0) for name in files)}


def freeable(path: Location, *, storage_options: StorageOptions = None) -> dict[str, int]:
    """The bytes of a store that its live steps do not need, by what frees them. Changes nothing.

    Returns `gc_bytes`, which `gc` deletes now; `grace_bytes`, which it leaves for the default grace
    period; `compact_bytes`, about what dropped steps take in files that also hold live ones; and
    `tag_bytes`, which only tags need.
    """
    backend = backend_for(path, storage_options)
    with reporting(f"Measuring {backend.location} failed", "Try again."):
        log = Log(backend, load_newest(backend))
        sizes = _sizes(log)  # First, or a segment that is written meanwhile would count as tagged.
        due, dropped = (
            set(collection.collect(log, Committer(log), grace, dry_run=True))
            for grace in (collection.GRACE_SECONDS, 0)
        )
    index = log.index
    segments = {name for name in sizes if names.is_segment(name)}
    tagged = segments - index.files() - dropped if index.tags else set()
    return {
        "gc_bytes": sum(sizes.get(name, 0) for name in due),
        "grace_bytes": sum(sizes.get(name, 0) for name in dropped - due),
        "compact_bytes": sum(map(_dropped_within_segments, index.tables.values())),
        "tag_bytes": sum(sizes[name] for name in tagged),
    }


def _sizes(log: Log) -> dict[str, int]:
    return {n: f.size for folder in names.FOLDERS for n, f in log.backend.find(folder).items()}


def _dropped_within_segments(state: TableState) -> int:
    budgets, total = state.budgets(), 0
    for entry in (entry for run in compaction.all_runs(state) for entry in run):
        dropped = entry.cost - min(entry.kept, budgets[entry.file.name])
        total += entry.data_bytes * dropped // max(entry.cost, 1)
    return total


def _collect_on_a_full_disk(log: Log, grace: float) -> list[str]:
    """Make room for the sweep by deleting first what needs none."""
    reclaimer = Reclaimer(log)
    planned = set(collection.collect(log, Committer(log), grace, dry_run=True))
    files = [name for name in reclaimer.deletable(reclaimer.dropped()).sizes if name in planned]
    files += [n for n in planned if n.startswith(names.STAGING) or names.is_temporary(n)]
    if files:
        reclaimer.delete(files)
    elif planned:
        files = reclaimer.delete_indexes(1, collection.witnesses(log.backend, log.index, grace))
    else:
        return []
    try:
        return files + collection.collect(log, Committer(log), grace)
    except OSError as error:
        if not (files and is_disk_full(error)):
            raise
    return files + _collect_on_a_full_disk(log, grace)


def _merged(log: Log, committer: Committer, table: str, run: compaction.Run) -> bool:
    index = log.refresh()
    if not set(run) <= set(index.table(table).segments):
        return False
    try:
        return compaction.merge(log, committer, index, table, run, lambda: None)
    except CorruptionError as error:
        if error.file in log.refresh().files():
            raise
        return False
