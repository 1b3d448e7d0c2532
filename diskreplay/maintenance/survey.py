"""Checks a version's segments, labels and tags, the saved priorities and the overlays.

`verify` and `repair` share these functions. Each passes its own way of checking a segment.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from diskreplay.errors import CorruptionError
from diskreplay.maintenance import overlays
from diskreplay.maintenance.lost_episodes import SurveyedSegment
from diskreplay.maintenance.segment_checks import CheckedSegment
from diskreplay.read.row_reader import RowReader, uncached_reader
from diskreplay.sampling.priorities import save_folder
from diskreplay.segment import timeslices
from diskreplay.segment.schema import stored_schema
from diskreplay.storage import labels, log
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index, Segment, TableState
from diskreplay.storage.readable_backend import ReadableBackend

SegmentCheck = Callable[[RowReader, Segment], CheckedSegment]


class DamagedFile(NamedTuple):
    """An entry of the `damage` that `verify` and `repair` return. The fields are its keys.

    Attributes:
        file: The file's name in the store.
        problem: What is wrong with the file.
        table: The table that the file belongs to, if that is known.
        episodes: The ids of the episodes that are lost with the file.
        tags: The tags that need the file.
    """

    file: str
    problem: str
    table: str | None = None
    episodes: list[int] = []  # noqa: RUF012
    tags: list[str] = []  # noqa: RUF012


def survey_segments(
    reader: RowReader, state: TableState, check: SegmentCheck
) -> list[SurveyedSegment]:
    """Check each of a table's segments, and find its live records."""
    budgets = state.budgets()
    surveyed = []
    for entry in state.segments:
        checked = check(reader, entry)
        budget = budgets[entry.file.name]
        records = timeslices.joined([]) if checked.records is None else checked.records
        live = timeslices.live_part(records, state.deleted, budget)
        if state.holds_items and live["cost"].sum() > budget:
            live = live[1:]  # `live_part` keeps an item that fits only in part, which is not live.
        surveyed.append(SurveyedSegment(checked, live, min(budget, entry.kept)))
    return surveyed


def damage_to_tags(
    backend: ReadableBackend, newest: Index, newest_problems: dict[str, str], check: SegmentCheck
) -> list[DamagedFile]:
    """Return the damaged files that the tags of `newest` need, each with those tags.

    The caller has checked the files of `newest` itself, and passes the problems that it found, by
    file. Those files are not read again.
    """
    # This has every file that was checked so far. A sound file's problem is "".
    problems = dict.fromkeys(newest.files(), "") | newest_problems
    tags_by_file: dict[str, list[str]] = {}
    for name, tag in newest.tags.items():
        try:
            index = log.load_tagged(backend, tag, newest)
            for table in index.tables:
                _check_unchecked_files(backend, index, table, check, problems)
            damaged = [file for file in index.files() if problems.get(file)]
        except CorruptionError as error:
            problems[error.file] = error.problem
            damaged = [error.file]
        for file in damaged:
            tags_by_file.setdefault(file, []).append(name)
    return [
        DamagedFile(file, problems[file], tags=tags) for file, tags in sorted(tags_by_file.items())
    ]


def _check_unchecked_files(
    backend: ReadableBackend,
    index: Index,
    table: str,
    check: SegmentCheck,
    problems: dict[str, str],
) -> None:
    """Check the table's files that are not in `problems` yet, and add them to it."""
    state = index.table(table)
    for label_file in state.labels:
        if label_file.name not in problems:
            problems[label_file.name] = _label_file_problem(backend, label_file.name)
    unchecked = [
        entry for entry in state.segments if any(file.name not in problems for file in entry.files)
    ]
    if not unchecked:
        return
    with uncached_reader(backend, stored_schema(backend.location, index, table)) as reader:
        for entry in unchecked:
            problems.update(check(reader, entry).problems)
            for file in entry.files:
                problems.setdefault(file.name, "")


def damage_to_labels(backend: ReadableBackend, index: Index) -> list[DamagedFile]:
    """Return the label files of `index` that cannot be read."""
    return [
        DamagedFile(name, problem, table)
        for table, state in index.tables.items()
        for name, _ in state.labels
        if (problem := _label_file_problem(backend, name))
    ]


def _label_file_problem(backend: ReadableBackend, name: str) -> str:
    """Return what is wrong with a label file, or "" if it is sound."""
    try:
        labels.decode(backend.location, name, labels.read(backend, name))
    except CorruptionError as error:
        return error.problem
    return ""


def damage_to_runs(backend: Backend) -> Iterator[DamagedFile]:
    """Yield the files of saved priorities and of overlays that cannot be loaded."""
    for file, problem in (*save_folder.damaged_files(backend), *overlays.damaged_overlays(backend)):
        yield DamagedFile(file, problem)
