"""`diskreplay.verify`."""

from typing import Any

from diskreplay._util import extras
from diskreplay.errors import CorruptionError, UsageError, reporting
from diskreplay.maintenance import segment_checks, survey
from diskreplay.maintenance.lost_episodes import lost_episodes
from diskreplay.maintenance.segment_checks import Checked
from diskreplay.maintenance.survey import Check, Damage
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
        return _report(*find_damage(backend, quick=quick, deep=deep))


def find_damage(
    backend: Backend, *, quick: bool = False, deep: bool = False
) -> tuple[Index | None, list[Damage]]:
    """The version that was checked, if its index is sound; and the damaged files."""
    try:
        index = load_newest(backend)
    except CorruptionError as error:
        return None, [Damage(error.file, error.problem)]
    require_finished(backend.location, index)
    check = _size_check(backend) if quick else survey.full_check(backend, deep=deep)
    found = {
        each.file: each
        for table, state in index.tables.items()
        if state.schema is not None
        for each in _damage_to_table(backend, index, table, check, quick=quick)
    }
    found |= {each.file: each for each in survey.damage_to_labels(backend, index)}
    problems = {file: each.problem for file, each in found.items()}
    tagged = survey.damage_to_tags(backend, index, problems, check)
    # What was dropped meanwhile may have been collected, which is no damage.
    try:
        newest = load_newest(backend, index)
    except CorruptionError as error:
        return None, [Damage(error.file, error.problem)]
    gone = index.files() - newest.files()
    found = {file: each for file, each in found.items() if file not in gone}
    for each in tagged:
        if tags := [tag for tag in each.tags if newest.tags.get(tag) == index.tags[tag]]:
            found[each.file] = found.get(each.file, each)._replace(tags=tags)
    return index, [*found.values(), *([] if quick else survey.damage_to_priorities(backend))]


def _report(index: Index | None, damage: list[Damage]) -> dict[str, Any]:
    return {
        "ok": not damage,
        "version": index.version if index else None,
        "files": len(index.files()) + 1 if index else 0,
        "damage": [each._asdict() for each in damage],
    }


def _size_check(backend: ReadableBackend) -> Check:
    found = backend.find(names.SEGMENTS)

    def check(reader: RowReader, entry: Segment) -> Checked:
        problems = {}
        for name, size, *_ in entry.files:
            if name not in found:
                problems[name] = "the file is missing"
            elif found[name].size != size:
                problems[name] = f"it has {found[name].size:,} bytes instead of {size:,}"
        return Checked(entry, None if problems else timeslices.joined([]), problems)

    return check


def _damage_to_table(
    backend: ReadableBackend, index: Index, table: str, check: Check, *, quick: bool
) -> list[Damage]:
    state = index.table(table)
    try:
        schema = stored_schema(backend.location, index, table)
    except CorruptionError as error:
        return [Damage(error.file, error.problem, table)]
    with uncached_reader(backend, schema) as reader:
        holdings = survey.holdings_of(reader, state, check)
        problems = {file: p for each in holdings for file, p in each.checked.problems.items()}
        if quick and problems:
            holdings = survey.holdings_of(reader, state, segment_checks.check_header)
    if problems:
        lost = lost_episodes(holdings, state.deleted)
        return [
            Damage(file, problem, table, lost[file].tolist() if file in lost else [])
            for file, problem in problems.items()
        ]
    try:
        live = count_live(timeslices.joined([each.records for each in holdings]))
        if not (quick or state.holds_items or live == state.live):
            raise CatalogMismatch(f"{live} steps are live, not {state.live}")
    except CatalogMismatch as error:
        return [Damage(names.index_file(index.version), f"in table {table!r}, {error}", table)]
    return []
