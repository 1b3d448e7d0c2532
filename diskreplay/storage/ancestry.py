"""Tells a store from a copy of it that has diverged. Both have the same `store_id`.

If a store's folder is replaced by an old backup, and writers go on from there, version numbers and
step ids are given out a second time. Two records in the index reveal that: each writer's latest
commit, and each table's *reservations*, which say which writer got which range of step ids. This
module keeps the reservations up to date, and compares both records.
"""

from collections.abc import Iterable, Sequence

from diskreplay.errors import StrandedError
from diskreplay.storage import fields
from diskreplay.storage.index import Index, Reservation

# The list is bounded because every commit writes it again. Ids from older reservations cannot be
# compared, and are taken on trust.
_RESERVATIONS_KEPT = 64


def require_descendant(location: str, index: Index, previous: Index) -> None:
    """Raise `StrandedError` unless `index` is `previous` or may descend from it."""
    if index.store_id != previous.store_id:
        problem = "another store than the one that was opened"
    elif not _descends_from(index, previous):
        version = previous.version
        problem = f"a copy of the store without version {version}, which this handle has seen"
    else:
        return
    raise StrandedError(f"{location} now holds {problem}. Open it again.")


def _descends_from(index: Index, previous: Index) -> bool:
    """Whether `index` can be `previous`, or a later version in the same history.

    A writer commits only on top of its own last commit. So a descendant records the commit that
    made `previous`, or a later commit of the same writer, unless it has dropped its records up to
    that version.
    """
    has_commit = all(
        writer in index.writers and index.writers[writer].number >= last_commit.number
        for writer, last_commit in previous.writers.items()
        if last_commit.version == previous.version
    )
    return (
        index.version >= previous.version
        and (has_commit or index.pruned >= previous.version)
        and all(
            reservations_agree(state.reservations, index.table(name).reservations)
            for name, state in previous.tables.items()
            if state is not index.tables.get(name)
        )
    )


def with_reservation(
    reservations: Sequence[Reservation], new: Reservation
) -> tuple[Reservation, ...]:
    """Return a table's reservations with `new` appended.

    If `new` continues the last reservation, and has the same writer, the two are joined.
    """
    if reservations:
        last = reservations[-1]
        if last.stop == new.start and last.writer == new.writer:
            # Only a transaction's reservation begins with `stored` above `start`.
            stored = last.stored if new.stored == new.start else new.stored
            return *reservations[:-1], new._replace(start=last.start, stored=stored)
    return (*reservations, new)[-_RESERVATIONS_KEPT:]


def with_stored(reservations: Sequence[Reservation], stop: int) -> tuple[Reservation, ...]:
    """Return a table's reservations after a flush whose step ids end at `stop`.

    A writer uses its ids in rising order, so none of that writer's ids below `stop` still waits.
    """
    flushing_writers = {
        reservation.writer
        for reservation in reservations
        if reservation.start < stop <= reservation.stop
    }
    updated = []
    for reservation in reservations:
        if reservation.writer in flushing_writers:
            stored = max(reservation.stored, min(stop, reservation.stop))
            reservation = reservation._replace(stored=stored)
        updated.append(reservation)
    return tuple(updated)


def writers_since(old: Index, index: Index, table: str) -> set[str]:
    """Return the writers that have stored steps in the table between `old` and `index`."""
    old_progress = {
        (reservation.start, reservation.stored) for reservation in old.table(table).reservations
    }
    return {
        reservation.writer
        for reservation in index.table(table).reservations
        if reservation.stored > reservation.start
        and (reservation.start, reservation.stored) not in old_progress
    }


def reservations_agree(ours: Sequence[Reservation], theirs: Sequence[Reservation]) -> bool:
    """Return False if the lists give one step id to two writers, and so to two different steps."""
    only_ours = set(ours).difference(theirs)
    only_theirs = set(theirs).difference(ours)
    return not any(
        our.writer != their.writer and our.start < their.stop and their.start < our.stop
        for our in only_ours
        for their in only_theirs
    )


def owners_as_json(reservations: Iterable[Reservation]) -> list[list[object]]:
    """Return who reserved which ids, as JSON. `stored` is reset, so no flush changes the result.

    A sampler's saved state holds this list, to check with `reservations_agree` when it is loaded.
    """
    return [list(reservation._replace(stored=reservation.start)) for reservation in reservations]


def reservations_from_json(entries: Iterable[Sequence[object]]) -> tuple[Reservation, ...]:
    """Parse a list of reservations. Raises one of `fields.MALFORMED` if it is malformed."""
    return tuple(
        Reservation(
            fields.count(start), fields.count(stop), fields.text(writer), fields.count(stored)
        )
        for start, stop, writer, stored in entries
    )[-_RESERVATIONS_KEPT:]
