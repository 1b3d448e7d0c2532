"""Garbage collection (GC): deletes the files that no version needs, without a lock.

A file that the newest index does not list may still be wanted in two ways:

- A writer may be about to commit it. So GC first commits a new *horizon*, and then deletes only
  files that are named for a version below the horizon. No later commit may add such a file. Safety
  thus rests on version numbers alone, and trusts no clock.
- A reader of a slightly older version may still read it. So files stay for a *grace period*, which
  is measured by the ages of index files on the storage's own clock.

To tell later how old a version is, GC spares a few old index files, called *witnesses*, that are
spread evenly over the grace period. It also spares the files that the witnesses list.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from diskreplay._runtime.lifecycle import log as logger
from diskreplay.errors import CorruptionError
from diskreplay.storage import index_file, log, names, state_tags
from diskreplay.storage.commit import Committer
from diskreplay.storage.index import Index
from diskreplay.storage.log import Log
from diskreplay.storage.readable_backend import ReadableBackend

GRACE_SECONDS = 300.0
# This many of the newest index files normally stay, whatever their age.
INDEXES_KEPT = 100
# Uncommitted files in `staging/` get this many grace periods, which is a day by default, because an
# import may read for a long time between two segments.
_STAGING_GRACE_FACTOR = 288
# How often writers collect garbage in one grace period, and so about how many witnesses are kept.
_GCS_PER_GRACE = 10
_SHORTEST_GC_INTERVAL = 1.0


class _GraceHistory(NamedTuple):
    """What the ages of the index files tell about the last grace period.

    Attributes:
        old_version: The newest version that is older than the grace period; 0 if there is none.
        witnesses: A few versions from `old_version` on, evenly spaced in time.
        files: The files that the witnesses list.
    """

    old_version: int
    witnesses: set[int]
    files: set[str]


def gc_interval(grace: float) -> float:
    """Return the seconds after which writers collect garbage again."""
    return max(grace / _GCS_PER_GRACE, _SHORTEST_GC_INTERVAL)


def longest_deletion_delay(grace: float) -> float:
    """Return the most seconds that a dropped file stays, as long as writers keep committing."""
    return grace + grace / _GCS_PER_GRACE + gc_interval(grace)


def collect_garbage(
    store_log: Log,
    committer: Committer,
    grace: float,
    *,
    dry_run: bool = False,
    litter_grace: float = 0.0,
    outdated: int = 0,
    warn: Callable[..., None] = logger.warning,
) -> list[str]:
    """Commit a new horizon, delete the files that are no longer needed, and return their names.

    `grace` is the grace period in seconds. With `dry_run`, nothing is committed or deleted.
    Temporary files, and uncommitted files in `staging/`, go by `litter_grace` if that is longer
    than `grace`. `outdated` is the last version whose index holds attrs that the user has replaced
    since. So that those values leave the disk, the index files up to that version are deleted after
    the grace period, even if they are among the newest `INDEXES_KEPT`.
    """
    backend = store_log.backend
    history = _read_history(backend, store_log.refresh(), grace)

    def change(index: Index) -> Index:
        # If nothing was committed for a whole grace period, every unlisted file is past its grace.
        is_idle = grace == 0 or history.old_version == index.version
        horizon = index.version + 1 if is_idle else history.old_version
        index = state_tags.without_orphans(index)
        return replace(index, gc_version=index.version + 1, horizon=max(horizon, index.horizon))

    if dry_run:
        gc_index = replace(change(store_log.index), version=store_log.index.version + 1)
    else:
        gc_index = committer.commit(change)
    if gc_index.gc_version != gc_index.version:
        # The commit's reply was lost, and other writers have committed since. Only the version of
        # the commit itself is safe to go by, so leave the deleting to the next GC.
        return []
    last_past_grace = history.old_version - 1 if grace else gc_index.gc_version - 1
    floor = max(gc_index.gc_version - INDEXES_KEPT, min(outdated, last_past_grace))
    if not dry_run:
        log.raise_floor(backend, floor)
    garbage = [
        *old_indexes(backend, gc_index, floor, history.witnesses),
        *_unlisted_files(backend, gc_index, history, grace, warn),
        *_abandoned_files(backend, gc_index, max(grace, litter_grace)),
    ]
    if not dry_run:
        for name in garbage:
            backend.delete(name)
    return garbage


def index_ages(backend: ReadableBackend) -> dict[int, float]:
    """Return the seconds since each index file was written, by version, in rising order."""
    files = backend.find(names.INDEX)
    file_names = (name.removeprefix(f"{names.INDEX}/") for name in files)
    versions = names.numbers_in(file_names, ".json")
    return {version: files[names.index_file(version)].age for version in versions}


def old_indexes(
    backend: ReadableBackend, newest: Index, floor: int, spared: Collection[int]
) -> list[str]:
    """Return the names of the index files up to `floor` that are neither tagged nor `spared`."""
    kept = set(spared) | {tag.version for tag in newest.tags.values()}
    old = (version for version in log.versions(backend) if version <= floor)
    return [names.index_file(version) for version in old if version not in kept]


def witness_versions(backend: ReadableBackend, newest: Index, grace: float) -> set[int]:
    """Return the versions whose index files a garbage collection would now spare as witnesses."""
    return _read_history(backend, newest, grace).witnesses


def _read_history(backend: ReadableBackend, newest: Index, grace: float) -> _GraceHistory:
    """Choose the witnesses by the ages of the index files, and read which files they list."""
    all_ages = index_ages(backend) if grace else {}
    ages = {version: age for version, age in all_ages.items() if version <= newest.version}
    old_version = max((version for version, age in ages.items() if age >= grace), default=0)
    witnesses: set[int] = set()
    files: set[str] = set()
    last_witness_age = float("inf")
    for version, age in ages.items():
        if version >= old_version and age <= last_witness_age - grace / _GCS_PER_GRACE:
            witnesses.add(version)
            last_witness_age = age
            try:
                files |= index_file.load(backend, version, newest).files()
            except (FileNotFoundError, CorruptionError):
                continue  # Probably another GC has deleted it. Some files may lose some grace.
    return _GraceHistory(old_version, witnesses, files)


def _unlisted_files(
    backend: ReadableBackend,
    gc_index: Index,
    history: _GraceHistory,
    grace: float,
    warn: Callable[..., None],
) -> Iterator[str]:
    """Yield the segments, pages and label files below the horizon that no kept version lists.

    The kept versions are `gc_index`, its tags and the witnesses. If a tagged index cannot be read,
    this warns and yields nothing.
    """
    needed = gc_index.files() | history.files
    for name, tag in gc_index.tags.items():
        try:
            needed |= log.load_tagged(backend, tag, gc_index).files()
        except CorruptionError as error:
            warn("No segment is collected while tag %r cannot be read: %s", name, error)
            return
    # Another process, with a shorter grace period, may have raised the horizon beyond ours.
    is_idle = not grace or history.old_version == gc_index.version - 1
    horizon = gc_index.horizon if is_idle else min(gc_index.horizon, history.old_version)
    for folder in (names.SEGMENTS, names.PAGES, names.LABELS):
        for name in (f"{folder}/{file}" for file in backend.list(folder)):
            final_name = name.removesuffix(names.PARTIAL)
            is_store_file = (
                names.is_segment(final_name)
                or names.is_page(final_name)
                or names.is_labels(final_name)
            )
            if is_store_file and name not in needed and names.version_seen(name) < horizon:
                yield name
    # A page's spare copy lies in `head/` under the same file name, and goes with the page.
    for page in (f"{names.PAGES}/{file}" for file in backend.list(names.HEAD)):
        if names.is_page(page) and page not in needed and names.version_seen(page) < horizon:
            yield names.spare_copy(page)


def _abandoned_files(backend: ReadableBackend, gc_index: Index, grace: float) -> Iterator[str]:
    """Yield the head markers, temporary files and uncommitted files that dead writers left."""
    tagged = {tag.version for tag in gc_index.tags.values()}
    for version in names.numbers_in(backend.list(names.HEAD)):
        if version < gc_index.version - 1 and version not in tagged:
            yield names.numbered(names.HEAD, version)
    index_files = {}
    if any(map(names.is_temporary, backend.list(names.INDEX))):  # Cheaper than `find`.
        index_files = backend.find(names.INDEX)
    for name, info in (index_files | backend.find(names.PRIORITIES)).items():
        if names.is_temporary(name) and info.age >= grace:
            yield name
    staged = backend.find(names.STAGING)
    # A folder in `staging/` is deleted as a whole, once even its newest file is old.
    for _, folder_files in itertools.groupby(sorted(staged), lambda name: name.split("/")[1]):
        files = list(folder_files)
        if min(staged[name].age for name in files) >= grace * _STAGING_GRACE_FACTOR:
            yield from files
