"""What a handle has added to one table, and a version of the store does not have yet."""

from collections.abc import Sequence
from typing import NamedTuple

from diskreplay.memtable.buffer import Buffer
from diskreplay.memtable.cutting import Cutter
from diskreplay.memtable.stage import Stage
from diskreplay.segment import timeslices
from diskreplay.storage.id_ranges import IdRanges


class Unflushed(NamedTuple):
    """The buffers, oldest first, and then the stage. None of them is empty, or ever changes."""

    buffers: Sequence[Buffer] = ()
    stage: Stage | None = None

    @property
    def is_empty(self) -> bool:
        """Whether it has no buffer and no stage."""
        return not self.buffers and self.stage is None

    @property
    def step_count(self) -> int:
        """How many steps it has."""
        staged = 0 if self.stage is None else self.stage.rows.count
        return staged + sum(buffer.steps.count for buffer in self.buffers)

    def kept_buffered(self, deleted: IdRanges) -> int:
        """The buffers' steps that are not in deleted episodes; for items, their costs."""
        return sum([buffer.kept_steps(deleted) for buffer in self.buffers])

    def kept_staged(self, deleted: IdRanges) -> int:
        """The stage's steps that are not in deleted episodes."""
        if (stage := self.stage) is None:
            return 0
        if deleted is stage.grid.deleted or deleted == stage.grid.deleted:
            return stage.rows.count
        records = Cutter(stage.grid).advance(stage).records
        return stage.rows.count - timeslices.dead_steps(records, deleted)
