"""Looks at everything that a version needs, for `verify` and `repair`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from diskreplay.errors import CorruptionError
from diskreplay.maintenance import segment_checks
from diskreplay.maintenance.lost_episodes import Holding
from diskreplay.maintenance.segment_checks import Checked
from diskreplay.read.row_reader import RowReader, uncached_reader
from diskreplay.sampling.priorities import save_folder
from diskreplay.segment import timeslices
from diskreplay.segment.schema import stored_schema
from diskreplay.storage import labels, log
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index, Segment, TableState
from diskreplay.storage.readable_backend import ReadableBackend

Check = Callable[[RowReader, Segment], Checked]


class Damage(NamedTuple):
    """A damaged file. `tags` are those that need it."""

    file: str
    problem: str
    table: str | None = None
    episodes: list[int] = []  # noqa: RUF012
    tags: list[str] = []  # noqa: RUF012


def holdings_of(reader: RowReader, state: TableState, check: Check) -> list[Holding]:
    """Each of a table's segments, checked."""
    found, budgets = [], state.budgets()
    for entry in state.segments:
        checked, budget = check(reader, entry), budgets[entry.file.name]
        records = timeslices.joined([]) if checked.records is None else checked.records
        live = timeslices.live_part(records, state.deleted, budget)
        if state.holds_items and live["cost"].sum() > budget:
            live = live[1:]
        found.append(Holding(checked, live, min(budget, entry.kept)))
    return found


def damage_to_tags(
    backend: ReadableBackend, newest: Index, problems: dict[str, str], check: Check
) -> list[Damage]:
    """The damaged files that tags need. Those of `newest` are in `problems`, and not read again."""
    problems = dict.fromkeys(newest.files(), "") | problems
    tags: dict[str, list[str]] = {}
    for name, tag in newest.tags.items():
        try:
            index = log.load_tagged(backend, tag, newest)
            for table, state in index.tables.items():
                unread = (each for each in state.labels if each.name not in problems)
                problems |= {each.name: label_problem(backend, each.name) for each in unread}
                if new := [
                    e for e in state.segments if any(f.name not in problems for f in e.files)
                ]:
                    with uncached_reader(
                        backend, stored_schema(backend.location, index, table)
                    ) as reader:
                        for entry in new:
                            sound = dict.fromkeys((file.name for file in entry.files), "")
                            problems = sound | problems | dict(check(reader, entry).problems)
            damaged = [file for file in index.files() if problems.get(file)]
        except CorruptionError as error:
            problems[error.file], damaged = error.problem, [error.file]
        for file in damaged:
            tags.setdefault(file, []).append(name)
    return [Damage(file, problems[file], tags=tags[file]) for file in sorted(tags)]


def label_problem(backend: ReadableBackend, name: str) -> str:
    """What is wrong with a file of labels, if anything."""
    try:
        labels.decode(backend.location, name, labels.read(backend, name))
    except CorruptionError as error:
        return error.problem
    return ""


def damage_to_labels(backend: ReadableBackend, index: Index) -> list[Damage]:
    """The files of labels that cannot be read."""
    return [
        Damage(name, problem, table)
        for table, state in index.tables.items()
        for name, _ in state.labels
        if (problem := label_problem(backend, name))
    ]


def damage_to_priorities(backend: Backend) -> Iterator[Damage]:
    """The saved priorities that cannot be loaded."""
    return (Damage(file, problem) for file, problem in save_folder.damaged_files(backend))


def full_check(backend: ReadableBackend, *, deep: bool = False) -> Check:
    """The check of every chunk."""
    return lambda reader, entry: segment_checks.check_fully(backend, reader, entry, deep=deep)
