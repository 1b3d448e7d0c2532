"""Tells time limits from terminal states, where a source has one *done flag* for both."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats.choices import Choices, how_to_map
from diskreplay.formats.columns import Columns

# So many episodes seldom share the greatest length by chance.
_TIES_OF_A_TIME_LIMIT = 5


def refuse_ties(lengths: Counter[int], length: int, where: object, done_name: str) -> None:
    """Raise if a done flag after `length` steps may be a time limit, among these `lengths`.

    Episodes of one step are a bandit's, or single transitions.
    """
    if length > 1 and lengths[length] >= _TIES_OF_A_TIME_LIMIT and length == max(lengths):
        raise FormatError(
            f"{lengths[length]:,} episodes of {where} stop at {length:,} steps and "
            f"none is longer, so its last rows may be time limits. If they are, pass "
            f"max_episode_steps={length} or --max-episode-steps {length}; if they are "
            f"terminal, {how_to_map('terminateds', done_name)}."
        )


class _Flag(NamedTuple):
    name: str
    timestep_column: str | None


class DoneFlags:
    """Follows the episodes of an import, for readers that learn their lengths only by reading."""

    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._flag: _Flag | None = None
        # By stream, the steps of each episode that may go on, and its table.
        self._open: dict[int, tuple[int, str]] = {}
        # By table and length, how many episodes the flag has ended. Other lengths count 0.
        self._lengths = defaultdict[str, Counter[int]](Counter)
        self._names: dict[str, str] = {}
        self._settled_tables: set[str] = set()

    @property
    def is_watching(self) -> bool:
        """Whether the `terminateds` of the next steps may mark time limits."""
        return self._flag is not None

    def watch(self, done_name: str | None, timestep_column: str | None = None) -> None:
        """Name the done flag that the next steps have as `terminateds`; None if they have none.

        A flag that the user has mapped is terminal. `timestep_column` counts an episode's steps
        from 0, also those that the source lacks.
        """
        is_settled = done_name is None or "terminateds" in self._choices.mapping
        self._flag = None if is_settled else _Flag(str(done_name), timestep_column)

    def settle(self, table: str) -> None:
        """The source marks this table's time limits in another way, so ties leave no doubt."""
        self._settled_tables.add(table)

    def applied(self, table: str, stream: int | None, block: Columns, stops: Array) -> Columns:
        """The block, with `max_episode_steps` heeded. Episodes end before the rows in `stops`.

        Without any stop, the block is a part of the episode on `stream`, which may go on.
        """
        if self._flag is None or "terminateds" not in block:
            return block
        done, earlier = block["terminateds"], 0
        if stream is not None:
            earlier, _ = self._open.pop(stream, (0, table))
            if not len(stops):
                self._open[stream] = earlier + len(done), table
        lengths = np.diff(stops, prepend=-earlier)
        timesteps = block.get(self._flag.timestep_column or "")
        if isinstance(timesteps, np.ndarray) and timesteps.dtype.kind in "iu":
            lengths = np.maximum(lengths, timesteps.reshape(len(done), -1)[stops - 1, 0] + 1)
        if limit := self._choices.max_episode_steps:
            is_at_limit = np.zeros(len(done), bool)
            is_at_limit[stops[lengths >= limit] - 1] = True
            truncated = block.get("truncateds", False) | is_at_limit
            return block | {"terminateds": done & ~is_at_limit, "truncateds": truncated}
        self._names[table] = self._flag.name
        self._lengths[table].update(lengths[done[stops - 1]].tolist())
        self._lengths[table][int(lengths.max(initial=0))] += 0
        return block

    def refuse_doubts(self, source: str) -> None:
        """After the last step: raise if the flag may have marked a table's time limits."""
        for length, table in self._open.values():
            self._lengths[table][length] += 0
        for table, name in self._names.items():
            if table not in self._settled_tables:
                where = f"table {table!r} of {source}" if len(self._names) > 1 else source
                refuse_ties(lengths := self._lengths[table], max(lengths), where, name)
