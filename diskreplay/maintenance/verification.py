"""`diskreplay.verify`."""

from functools import partial
from typing import Any

from diskreplay._util import extras
from diskreplay.errors import CorruptionError, UsageError, reporting
from diskreplay.maintenance import segment_checks, survey
from diskreplay.maintenance.lost_episodes import lost_episodes
from diskreplay.maintenance.segment_checks import CheckedSegment
from diskreplay.maintenance.survey import DamagedFile, SegmentCheck
from diskreplay.read.catalog_updater import CatalogMismatch, count_live
from diskreplay.read.row_reader import RowReader, uncached_reader
from diskreplay.segment import timeslices
from diskreplay.segment.schema import stored_schema
from diskreplay.storage import names
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index, Segment
from diskreplay.storage.locations import Location, StorageOptions, backend_for
from diskreplay.storage.log import load_newest, require_finished
from diskreplay.storage.readable_backend import ReadableBackend


def verify(
    path: Location,
    *,
    quick: bool = False,
    deep: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Check every chunk of the newest version and of the tags. Safe while writers run.

    With `quick`, check only that the files are there, at their sizes. With `deep`, also compare
    with what stock zarr reads.

    Returns `ok`, `version`, the number of `files`, and `damage`: for each damaged `file`, its
    `problem`, its `table`, the ids of the `episodes` that it costs, and the `tags` that need it.
    """
    if quick and deep:
        raise UsageError("A check is either quick or deep. Leave one out.")
    if deep:
        extras.require_zarr_3()
    backend = backend_for(path, storage_options)
    with reporting(f"Verifying {backend.location} failed", "Try again."):
        index, damage = find_damage(backend, quick=quick, deep=deep)
    return {
        "ok": not damage,
        "version": index.version if index else None,
        "files": len(index.files()) + 1 if index else 0,  # The index counts as a file too.
        "damage": [damaged._asdict() for damaged in damage],
    }


def find_damage(
    backend: Backend, *, quick: bool = False, deep: bool = False
) -> tuple[Index | None, list[DamagedFile]]:
    """Check the newest version, its tags and, unless `quick`, saved priorities and overlays.

    Returns the index that was checked, or None if it cannot be loaded; and the damaged files.
    """
    try:
        index = load_newest(backend)
    except CorruptionError as error:
        return None, [DamagedFile(error.file, error.problem)]
    require_finished(backend.location, index)
    check: SegmentCheck = (
        _size_check(backend) if quick else partial(segment_checks.check_fully, backend, deep=deep)
    )
    damage: dict[str, DamagedFile] = {}
    for table, state in index.tables.items():
        if state.schema is not None:
            for damaged in _damage_to_table(backend, index, table, check, quick=quick):
                damage[damaged.file] = damaged
    for damaged in survey.damage_to_labels(backend, index):
        damage[damaged.file] = damaged
    problems = {file: damaged.problem for file, damaged in damage.items()}
    damage_to_tags = survey.damage_to_tags(backend, index, problems, check)

    # During the check, writers may have dropped files and tags, and GC may have deleted their
    # files. That is no damage, so report only the files that are still needed.
    try:
        newest = load_newest(backend, index)
    except CorruptionError as error:
        return None, [DamagedFile(error.file, error.problem)]
    dropped = index.files() - newest.files()
    damage = {file: damaged for file, damaged in damage.items() if file not in dropped}
    for damaged in damage_to_tags:
        tags = [tag for tag in damaged.tags if newest.tags.get(tag) == index.tags[tag]]
        if tags:
            damage[damaged.file] = damage.get(damaged.file, damaged)._replace(tags=tags)
    damage_to_runs = [] if quick else list(survey.damage_to_runs(backend))
    return index, [*damage.values(), *damage_to_runs]


def _size_check(backend: ReadableBackend) -> SegmentCheck:
    """Return a check that compares a segment's files with one listing, and reads none of them.

    Its result for a sound segment has no records.
    """
    listing = backend.find(names.SEGMENTS)

    def check(reader: RowReader, entry: Segment) -> CheckedSegment:
        problems = {}
        for name, size, *_ in entry.files:
            if name not in listing:
                problems[name] = "the file is missing"
            elif listing[name].size != size:
                problems[name] = f"it has {listing[name].size:,} bytes instead of {size:,}"
        return CheckedSegment(entry, None if problems else timeslices.joined([]), problems)

    return check


def _damage_to_table(
    backend: ReadableBackend, index: Index, table: str, check: SegmentCheck, *, quick: bool
) -> list[DamagedFile]:
    """Return a table's damaged segment files; or else the index, if it disagrees with them."""
    state = index.table(table)
    try:
        schema = stored_schema(backend.location, index, table)
    except CorruptionError as error:
        return [DamagedFile(error.file, error.problem, table)]
    with uncached_reader(backend, schema) as reader:
        segments = survey.survey_segments(reader, state, check)
        problems: dict[str, str] = {}
        for segment in segments:
            problems.update(segment.checked.problems)
        if quick and problems:  # It takes the records to tell which episodes are lost.
            segments = survey.survey_segments(reader, state, segment_checks.check_header)
    if problems:
        lost = lost_episodes(segments, state.deleted)
        return [
            DamagedFile(file, problem, table, lost[file].tolist() if file in lost else [])
            for file, problem in problems.items()
        ]
    try:
        live = count_live(timeslices.joined([segment.live_records for segment in segments]))
        # A quick check has read no records, and a table of items counts costs and not steps.
        if not (quick or state.holds_items or live == state.live):
            raise CatalogMismatch(f"{live} steps are live, not {state.live}")
    except CatalogMismatch as error:
        return [DamagedFile(names.index_file(index.version), f"in table {table!r}, {error}", table)]
    return []
