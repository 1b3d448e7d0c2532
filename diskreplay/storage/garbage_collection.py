"""Removes the files that no version needs any more, with no lock and no trusted clock.

Safety rests on version numbers alone. File ages, by the storage's clock, only set the grace period.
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
INDEXES_KEPT = 100
# An import may read for a long time between two segments.
_STAGING_GRACE_FACTOR = 288
# As many old indexes are kept as witnesses: their ages tell how old the versions are.
_SWEEPS_PER_GRACE = 10
_SHORTEST_SWEEP_PERIOD = 1.0


class _Past(NamedTuple):
    """What old index files tell about the grace period."""

    # The newest version that is older than the grace period; 0 if there is none.
    old_version: int
    # A few evenly spaced versions from then on, and the files that they list.
    witnesses: set[int]
    files: set[str]


def gc_interval(grace: float) -> float:
    """The seconds after which writers collect again."""
    return max(grace / _SWEEPS_PER_GRACE, _SHORTEST_SWEEP_PERIOD)


def longest_deletion_delay(grace: float) -> float:
    """The most seconds for which a dropped file stays while writers keep committing."""
    return grace + grace / _SWEEPS_PER_GRACE + gc_interval(grace)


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
    """Commit a sweep, and delete what it leaves behind. Returns the names.

    Temporary and staged files are kept for `litter_grace` if that is longer than `grace`. The
    indexes up to the version `outdated` go after the grace period, even if they are recent ones.
    """
    backend = store_log.backend
    past = _read_past(backend, store_log.refresh(), grace)

    def change(index: Index) -> Index:
        is_idle = grace == 0 or past.old_version == index.version
        horizon = index.version + 1 if is_idle else past.old_version
        index = state_tags.without_orphans(index)
        return replace(index, gc_version=index.version + 1, horizon=max(horizon, index.horizon))

    if dry_run:
        swept = replace(change(store_log.index), version=store_log.index.version + 1)
    else:
        swept = committer.commit(change)
    if swept.gc_version != swept.version:
        return []  # Its reply was lost, and others have committed since.
    past_grace = past.old_version - 1 if grace else swept.gc_version - 1
    floor = max(swept.gc_version - INDEXES_KEPT, min(outdated, past_grace))
    if not dry_run:
        log.raise_floor(backend, floor)
    garbage = [
        *old_indexes(backend, swept, floor, past.witnesses),
        *_unlisted(backend, swept, past, grace, warn),
        *_litter(backend, swept, max(grace, litter_grace)),
    ]
    if not dry_run:
        for name in garbage:
            backend.delete(name)
    return garbage


def index_ages(backend: ReadableBackend) -> dict[int, float]:
    """The seconds since each index file was written, by its version, rising."""
    files = backend.find(names.INDEX)
    file_names = (name.removeprefix(f"{names.INDEX}/") for name in files)
    versions = names.numbers_in(file_names, ".json")
    return {version: files[names.index_file(version)].age for version in versions}


def old_indexes(
    backend: ReadableBackend, newest: Index, floor: int, spared: Collection[int]
) -> list[str]:
    """The index files up to `floor` whose versions are neither tagged nor `spared`."""
    kept = set(spared) | {tag.version for tag in newest.tags.values()}
    old = (version for version in log.versions(backend) if version <= floor)
    return [names.index_file(version) for version in old if version not in kept]


def witness_versions(backend: ReadableBackend, newest: Index, grace: float) -> set[int]:
    """The old versions that a collection keeps, so that the next one can date the versions."""
    return _read_past(backend, newest, grace).witnesses


def _read_past(backend: ReadableBackend, newest: Index, grace: float) -> _Past:
    all_ages = index_ages(backend) if grace else {}
    ages = {version: age for version, age in all_ages.items() if version <= newest.version}
    old_version = max((version for version, age in ages.items() if age >= grace), default=0)
    witnesses, files, last_age = set(), set(), float("inf")
    for version, age in ages.items():
        if version >= old_version and age <= last_age - grace / _SWEEPS_PER_GRACE:
            witnesses.add(version)
            last_age = age
            try:
                files |= index_file.load(backend, version, newest).files()
            except (FileNotFoundError, CorruptionError):
                continue  # Another collector was quicker. Only some grace is lost.
    return _Past(old_version, witnesses, files)


def _unlisted(
    backend: ReadableBackend, swept: Index, past: _Past, grace: float, warn: Callable[..., None]
) -> Iterator[str]:
    """The segments, pages and labels below the horizon that no kept version lists."""
    needed = swept.files() | past.files
    for name, tag in swept.tags.items():
        try:
            needed |= log.load_tagged(backend, tag, swept).files()
        except CorruptionError as error:
            warn("No segment is collected while tag %r cannot be read: %s", name, error)
            return
    # A collection with a shorter grace may have raised the horizon further.
    is_idle = not grace or past.old_version == swept.version - 1
    limit = swept.horizon if is_idle else min(swept.horizon, past.old_version)
    for folder in (names.SEGMENTS, names.PAGES, names.LABELS):
        for name in (f"{folder}/{file}" for file in backend.list(folder)):
            final_name = name.removesuffix(names.PARTIAL)
            is_ours = any(f(final_name) for f in (names.is_segment, names.is_page, names.is_labels))
            if is_ours and name not in needed and names.version_seen(name) < limit:
                yield name
    for page in (f"{names.PAGES}/{file}" for file in backend.list(names.HEAD)):
        if names.is_page(page) and page not in needed and names.version_seen(page) < limit:
            yield names.spare_copy(page)


def _litter(backend: ReadableBackend, swept: Index, grace: float) -> Iterator[str]:
    """The head markers, temporary files and staged segments that dead writers have left."""
    tagged = {tag.version for tag in swept.tags.values()}
    for version in names.numbers_in(backend.list(names.HEAD)):
        if version < swept.version - 1 and version not in tagged:
            yield names.numbered(names.HEAD, version)
    index_files = {}
    if any(map(names.is_temporary, backend.list(names.INDEX))):  # Cheaper than `find`.
        index_files = backend.find(names.INDEX)
    for name, info in (index_files | backend.find(names.PRIORITIES)).items():
        if names.is_temporary(name) and info.age >= grace:
            yield name
    staged = backend.find(names.STAGING)
    for _, group in itertools.groupby(sorted(staged), lambda name: name.split("/")[1]):
        files = list(group)
        if min(staged[name].age for name in files) >= grace * _STAGING_GRACE_FACTOR:
            yield from files
