"""`diskreplay.compact` and `diskreplay.gc`. Writers do both as they go; these do them now."""

from typing import Any

from diskreplay import _options
from diskreplay.errors import CorruptionError, reporting
from diskreplay.storage import collection, names, paging
from diskreplay.storage.commit import Committer
from diskreplay.storage.locations import Location, StorageOptions, backend_for
from diskreplay.storage.log import Log, load_newest
from diskreplay.store import compaction


def compact(
    path: Location, *, dry_run: bool = False, storage_options: StorageOptions = None
) -> dict[str, Any]:
    """Merge small segments, and drop evicted and deleted steps from them. Safe while writers run.

    Returns `segments_before` and `segments_after`. The old files stay until they are collected.
    """
    backend = backend_for(path, storage_options)
    with reporting(f"Compacting {backend.location} failed", "Nothing is lost. Try again."):
        log = Log(backend, load_newest(backend))
        committer, tables = Committer(log), log.index.tables
        before = after = sum(len(state.segments) for state in tables.values())
        for table, state in tables.items():
            for run in compaction.all_runs(state):
                if dry_run or _merged(log, committer, table, run):
                    after -= len(run) - any(entry.kept for entry in run)
            if not dry_run:
                paging.write_pages(log, committer, table)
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
    Returns the `files` and their `bytes`.
    """
    seconds, backend = _options.real("grace", grace), backend_for(path, storage_options)
    with reporting(f"Collecting in {backend.location} failed", "Nothing is lost. Try again."):
        log = Log(backend, load_newest(backend))
        sizes = {n: f.size for folder in names.FOLDERS for n, f in backend.find(folder).items()}
        files = collection.collect(log, Committer(log), seconds, dry_run=dry_run)
    files = [name for name in files if not name.startswith(names.HEAD)]
    return {"files": files, "bytes": sum(sizes.get(name, 0) for name in files)}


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
