"""Hands out step ids and episode ids, which never change once a row has them.

Each table's entry in the index has two counters, `next_step_id` and `next_episode_id`. A writer
*reserves* a block of ids by a commit that raises a counter. It then hands those ids out from
memory, so an add seldom needs a commit. Ids that are reserved and never used leave a harmless gap.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from diskreplay.storage import ancestry
from diskreplay.storage.commit import Change
from diskreplay.storage.index import Index, Reservation, TableState

# Commits a change to the index, and returns an index that contains the change.
CommitFunction = Callable[[Change], Index]


class IdBlock(NamedTuple):
    """The ids from `next` up to `stop`, which this handle has reserved and not yet handed out.

    Attributes:
        min_reservation: The fewest ids that one commit reserves.
        used: How many ids the handle has handed out so far, from earlier blocks too.
    """

    min_reservation: int
    next: int = 0
    stop: int = 0
    used: int = 0

    @property
    def available(self) -> int:
        """How many ids can be handed out without another reservation."""
        return self.stop - self.next

    @property
    def is_wasteful(self) -> bool:
        """Whether more ids are left than the normal growth of reservations would explain.

        A writer that closes then gives its episode ids back: see `give_back_episodes`.
        """
        return self.available > max(self.min_reservation, 3 * self.used)

    def reservation_size(self, needed: int) -> int:
        """How many ids to reserve so that `needed` are available; 0 if they already are.

        Reservations grow with the ids used so far, so a busy writer makes few of them.
        """
        if needed <= self.available:
            return 0
        return max(self.min_reservation, 2 * (self.used + needed))

    def adjoins(self, count: int, stop: int) -> bool:
        """Whether a reservation of `count` ids that ends at `stop` directly follows this block.

        An empty reservation always does, since it leaves the block as it is.
        """
        return not count or stop - count == self.stop

    def with_reserved(self, count: int, stop: int) -> "IdBlock":
        """Return the block after a reservation of `count` ids that ends at `stop`.

        The ids that were left are kept if the new ids adjoin them, and are given up otherwise.
        """
        if self.adjoins(count, stop):
            return self._replace(stop=self.stop + count)
        return self._replace(next=stop - count, stop=stop)

    def after(self, count: int) -> "IdBlock":
        """Return the block that is left after the next `count` ids were handed out."""
        return IdBlock(self.min_reservation, self.next + count, self.stop, self.used + count)


# The empty blocks that an appender begins with.
FIRST_STEP_IDS = IdBlock(min_reservation=1024)
FIRST_EPISODE_IDS = IdBlock(min_reservation=64)
# A stage needs an available episode id for each of its rows, and asks for at least this many.
# The reservation is twice as large, so it lasts as long as the first reservation of step ids.
FEWEST_STAGED_EPISODES = 512


def reserve(
    commit: CommitFunction,
    table: str,
    writer_name: str,
    step_count: int,
    episode_count: int,
    *,
    is_transaction: bool,
) -> TableState:
    """Reserve this many step ids and episode ids, and return the table as that commit left it.

    The new ids end at the returned table's `next_step_id` and `next_episode_id`.

    The index also gets a `Reservation` for the step ids. It names the writer, and has a mark,
    `stored`, below which no step is waiting for a flush. Flushes raise that mark. A transaction's
    mark begins at the end: its steps are committed without a flush, and no sampler sees them first.
    """
    attempts: list[TableState] = []

    def change(index: Index) -> Index:
        state = index.table(table)
        if step_count:
            start, stop = state.next_step_id, state.next_step_id + step_count
            reservation = Reservation(start, stop, writer_name, stop if is_transaction else start)
            reservations = ancestry.with_reservation(state.reservations, reservation)
            state = replace(state, reservations=reservations)
        state = replace(
            state,
            next_step_id=state.next_step_id + step_count,
            next_episode_id=state.next_episode_id + episode_count,
        )
        attempts.append(state)
        return index.with_table(table, state)

    commit(change)
    # The index that `commit` returns may already have other writers' later reservations. So use
    # the last attempt, which is the only one that can have landed.
    return attempts[-1]


def give_back_episodes(commit: CommitFunction, table: str, unused: IdBlock) -> None:
    """Return unused episode ids to the table, so that the next writer's ids follow without a gap.

    Does nothing if another writer has reserved episode ids after these.
    """

    def change(index: Index) -> Index:
        state = index.table(table)
        if state.next_episode_id != unused.stop:
            return index
        return index.with_table(table, replace(state, next_episode_id=unused.next))

    if unused.next < unused.stop:
        commit(change)
