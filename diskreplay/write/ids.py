"""Permanent ids, from blocks that a writer reserves in the index."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from diskreplay.storage import ancestry
from diskreplay.storage.commit import Change
from diskreplay.storage.index import Index, Reservation, TableState

# Lands a change in the index.
CommitFunction = Callable[[Change], Index]


class IdBlock(NamedTuple):
    """The ids from `next` to `stop` are this handle's to give out. It has given out `used`."""

    smallest: int
    next: int = 0
    stop: int = 0
    used: int = 0

    @property
    def at_hand(self) -> int:
        """How many it can still give out."""
        return self.stop - self.next

    @property
    def is_wasteful(self) -> bool:
        """Whether it has more at hand than growing with use explains."""
        return self.at_hand > max(self.smallest, 3 * self.used)

    def wanted(self, count: int) -> int:
        """How many ids to reserve so that `count` are at hand. Blocks grow with use."""
        return 0 if count <= self.at_hand else max(self.smallest, 2 * (self.used + count))

    def adjoins(self, count: int, stop: int) -> bool:
        """Whether `count` more ids up to `stop` continue these."""
        return not count or stop - count == self.stop

    def with_reserved(self, count: int, stop: int) -> "IdBlock":
        """After `count` ids up to `stop` were reserved. What was left is kept if they adjoin."""
        if self.adjoins(count, stop):
            return self._replace(stop=self.stop + count)
        return self._replace(next=stop - count, stop=stop)

    def after(self, count: int) -> "IdBlock":
        """After the next `count` ids were given out."""
        return IdBlock(self.smallest, self.next + count, self.stop, self.used + count)


FIRST_STEP_IDS, FIRST_EPISODE_IDS = IdBlock(smallest=1024), IdBlock(smallest=64)
# A stage needs an episode id at hand for each row. This many last as long as the first step ids.
FEWEST_STAGED_EPISODES = 512


def reserve(
    commit: CommitFunction, table: str, writer: str, steps: int, episodes: int, *, is_draft: bool
) -> TableState:
    """Reserve this many more ids. They end at the next ids of the table that is returned.

    The steps of a draft are committed without a flush, and no sampler sees them before.
    """
    attempts: list[TableState] = []

    def change(index: Index) -> Index:
        state = index.table(table)
        if steps:
            start, stop = state.next_step_id, state.next_step_id + steps
            new = Reservation(start, stop, writer, stop if is_draft else start)
            state = replace(state, reservations=ancestry.with_reservation(state.reservations, new))
        attempts.append(
            replace(
                state,
                next_step_id=state.next_step_id + steps,
                next_episode_id=state.next_episode_id + episodes,
            )
        )
        return index.with_table(table, attempts[-1])

    commit(change)
    # Only the last attempt can have landed, and the newest index may be past it already.
    return attempts[-1]


def give_back_episodes(commit: CommitFunction, table: str, unused: IdBlock) -> None:
    """Let the next writer continue from this one's last episode id, unless another is past it."""

    def change(index: Index) -> Index:
        state = index.table(table)
        if state.next_episode_id != unused.stop:
            return index
        return index.with_table(table, replace(state, next_episode_id=unused.next))

    if unused.next < unused.stop:
        commit(change)
