"""A snapshot of one table's memtable, which is what a writer gives to its own handle's reads."""

from collections.abc import Sequence
from typing import NamedTuple

from diskreplay.memtable.buffer import Buffer
from diskreplay.memtable.cutting import Cutter
from diskreplay.memtable.stage import Stage
from diskreplay.segment import timeslices
from diskreplay.storage.id_ranges import IdRanges


class Unflushed(NamedTuple):
    """The rows that a handle has added to a table, and that some version of the store lacks.

    The rows of `buffers`, oldest first, come before those of `stage`. No buffer and no stage here
    is empty, and later adds do not change their rows.
    """

    buffers: Sequence[Buffer] = ()
    stage: Stage | None = None

    @property
    def is_empty(self) -> bool:
        """Whether there is no buffer and no stage."""
        return not self.buffers and self.stage is None

    @property
    def step_count(self) -> int:
        """The number of steps in the buffers and the stage, with those of deleted episodes."""
        staged = 0 if self.stage is None else self.stage.rows.count
        return staged + sum(buffer.steps.count for buffer in self.buffers)

    def kept_buffered(self, deleted: IdRanges) -> int:
        """Count the buffers' steps that are not in deleted episodes; for items, sum their costs."""
        return sum([buffer.kept_steps(deleted) for buffer in self.buffers])

    def kept_staged(self, deleted: IdRanges) -> int:
        """Count the stage's steps that are not in deleted episodes."""
        if (stage := self.stage) is None:
            return 0
        if deleted is stage.grid.deleted or deleted == stage.grid.deleted:
            return stage.rows.count
        # Episodes were deleted since the stage was opened. Only cutting tells a row's episode.
        records = Cutter(stage.grid).advance(stage).records
        return stage.rows.count - timeslices.dead_steps(records, deleted)
