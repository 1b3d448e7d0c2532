"""Tells a store from a copy of it that has gone its own way. Both have the same `store_id`."""

from collections.abc import Iterable, Sequence

from diskreplay.errors import StrandedError
from diskreplay.storage import fields
from diskreplay.storage.index import Index, Reservation

# Every commit writes them again. What was saved before as many later writers is taken on trust.
_RESERVATIONS_KEPT = 64


def require_descendant(location: str, index: Index, known: Index) -> None:
    """Raise unless `index` is `known` or was made from it, as far as it still tells."""
    if index.store_id != known.store_id:
        problem = "another store than the one that was opened"
    elif not _descends(index, known):
        problem = f"a copy of the store without version {known.version}, which this handle has seen"
    else:
        return
    raise StrandedError(f"{location} now holds {problem}. Open it again.")


def _descends(index: Index, known: Index) -> bool:
    """A writer commits only on top of its own last commit.

    So a descendant has the commit that made `known`, or a later one of the same writer, unless it
    has forgotten all writers up to that version.
    """
    has_commit = all(
        writer in index.writers and index.writers[writer].number >= last.number
        for writer, last in known.writers.items()
        if last.version == known.version
    )
    return (
        index.version >= known.version
        and (has_commit or index.pruned >= known.version)
        and all(
            reservations_agree(t.reservations, index.table(n).reservations)
            for n, t in known.tables.items()
        )
    )


def with_reservation(
    reservations: Sequence[Reservation], new: Reservation
) -> tuple[Reservation, ...]:
    """A table's list, after more step ids were reserved."""
    if reservations and (reservations[-1].stop, reservations[-1].writer) == (new.start, new.writer):
        stored = reservations[-1].stored if new.stored == new.start else new.stored
        return *reservations[:-1], new._replace(start=reservations[-1].start, stored=stored)
    return (*reservations, new)[-_RESERVATIONS_KEPT:]


def with_stored(reservations: Sequence[Reservation], stop: int) -> tuple[Reservation, ...]:
    """A table's list, after a flush whose step ids end at `stop`. A writer's ids only rise."""
    writers = {each.writer for each in reservations if each.start < stop <= each.stop}
    return tuple(
        each._replace(stored=max(each.stored, min(stop, each.stop)))
        if each.writer in writers
        else each
        for each in reservations
    )


def writers_since(old: Index, index: Index, table: str) -> set[str]:
    """The names of those that have stored steps in the table since the version `old`."""
    then = {(each.start, each.stored) for each in old.table(table).reservations}
    return {
        each.writer
        for each in index.table(table).reservations
        if each.stored > each.start and (each.start, each.stored) not in then
    }


def reservations_agree(ours: Sequence[Reservation], theirs: Sequence[Reservation]) -> bool:
    """False if two writers have had the same step id, which then names two different steps."""
    others = set(theirs).difference(ours)
    return not any(
        own.writer != other.writer and own.start < other.stop and other.start < own.stop
        for own in set(ours).difference(theirs)
        for other in others
    )


def owners_as_json(reservations: Iterable[Reservation]) -> list[list[object]]:
    """All that `agree` needs of them, which no flush changes."""
    return [list(each._replace(stored=each.start)) for each in reservations]


def reservations_from_json(content: Iterable[Sequence[object]]) -> tuple[Reservation, ...]:
    """Raises one of `fields.MALFORMED` if the content is not sound."""
    return tuple(
        Reservation(
            fields.count(start), fields.count(stop), fields.text(writer), fields.count(stored)
        )
        for start, stop, writer, stored in content
    )[-_RESERVATIONS_KEPT:]
