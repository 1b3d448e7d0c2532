"""Permanent ids, from blocks that a writer reserves in the index."""

from dataclasses import dataclass, replace

from diskreplay.storage.commit import Committer
from diskreplay.storage.index import Index, TableState


@dataclass
class _Block:
    smallest: int
    next: int = 0
    stop: int = 0
    used: int = 0

    def wanted(self, count: int) -> int:
        """How many ids to reserve so that `count` are at hand. Blocks grow with use."""
        return 0 if count <= self.stop - self.next else max(self.smallest, 2 * (self.used + count))

    def receive(self, count: int, stop: int) -> None:
        if count:
            self.next, self.stop = self.next if stop - count == self.stop else stop - count, stop

    def take(self, count: int) -> int:
        self.next += count
        self.used += count
        return self.next - count


class Ids:
    """The step ids and episode ids that one handle may give out in one table."""

    def __init__(self, committer: Committer, table: str) -> None:
        self.steps = _Block(smallest=1024)
        self.episodes = _Block(smallest=64)
        self._committer = committer
        self._table = table

    def give_back_episodes(self) -> None:
        """Let the next writer go on from this one's last episode id, unless another is past it."""
        block = self.episodes
        first, stop = block.next, block.stop
        block.stop = first

        def change(index: Index) -> Index:
            table = index.table(self._table)
            if table.next_episode_id != stop:
                return index
            return index.with_table(self._table, replace(table, next_episode_id=first))

        if first < stop:
            self._committer.commit(change)

    def reserve(self, steps: int, episodes: int) -> None:
        """Make sure that this many consecutive ids of each kind can be taken."""
        steps, episodes = self.steps.wanted(steps), self.episodes.wanted(episodes)
        if not (steps or episodes):
            return
        attempts: list[TableState] = []

        def change(index: Index) -> Index:
            table = index.table(self._table)
            attempts.append(
                replace(
                    table,
                    next_step_id=table.next_step_id + steps,
                    next_episode_id=table.next_episode_id + episodes,
                )
            )
            return index.with_table(self._table, attempts[-1])

        self._committer.commit(change)
        # Only the last attempt can have landed, and the newest index may be past it already.
        self.steps.receive(steps, attempts[-1].next_step_id)
        self.episodes.receive(episodes, attempts[-1].next_episode_id)
