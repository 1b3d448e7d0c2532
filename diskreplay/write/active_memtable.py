"""The part of a table's memtable that still takes rows: a buffer, followed by a stage.

The *buffer* holds finished timeslices, laid out as in a segment. The *stage* holds single steps in
the order in which they were added (see `memtable/stage.py`). *Closing* the stage cuts its steps
into timeslices and moves them to the end of the buffer. A flush takes the buffer away.

This module keeps those rows, their ids, and each stream's *tail*, which says where the stream
stands: its current episode, that episode's length and return so far, and its last `next_obs`.
The subclass `Appender` (`appender.py`) has the ways of adding input. It is what calls
`_extend_stage`, and fills the new rows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array
from diskreplay.memtable.buffer import LARGEST_RESERVE, RECORDS, Buffer, RowArrays, counted_bytes
from diskreplay.memtable.cutting import Cutter
from diskreplay.memtable.stage import (
    LANE,
    NO_ENDINGS,
    STREAM,
    LaneGrid,
    Stage,
    next_lane_length,
)
from diskreplay.memtable.tails import Tail, Tails
from diskreplay.segment import timeslices
from diskreplay.segment.layout import Layout, raw_size
from diskreplay.segment.schema import META, Columns, Schema
from diskreplay.segment.schema_changes import Generation, generation_of
from diskreplay.segment.timeslices import as_bytes
from diskreplay.storage.index import Index
from diskreplay.storage.log import DraftLog, Log
from diskreplay.write import ids

_INT64_LAYOUT = Layout(np.dtype(np.int64), (), 1)
# No timer closes the stage of a repeatable writer (see `Writer.is_repeatable`). So these limits on
# its lanes bound the steps that a killed process loses, and the stage's memory.
_REPEATABLE_LANE_LENGTH = 64
_REPEATABLE_STAGE_BYTES = 32 << 20
# Shorter timeslices take much more memory and disk, so `newest` makes them only where it must.
_FEWEST_STEPS_IN_A_LANE = 16
_NO_ROWS = RowArrays({}, 0, 0)
_FIRST_SEARCH_BLOCK = 1024


class ActiveMemtable:
    """One table's rows that no pending commit has yet. Each gets its step id when it is added.

    An instance that readers can see never changes. Methods that change anything are called on a
    `draft`, which is a shallow copy. They assign new values to its attributes and write only past
    the rows that the original has, so the original stays as it was. The one exception is the
    stage's `LaneGrid`, whose counts the drafts share.

    Args:
        table: The table's name.
        schema: The schema that the rows are checked against.
        index: The version at which the table had that schema.
        log: Gives the table's current capacity.
        commit: Commits a reservation of ids.
        first_metas: By stream, the meta of its first episode, as JSON.
        newest_counts: The `newest` of the table's samplers. The caller keeps it up to date.
        is_repeatable: Returns `Writer.is_repeatable`.
        name: The writer's name in its reservations of ids. See `writer_names`.

    Attributes:
        generation: The table's schema and last restore, as they were when the rows were added.
        table_state: The table's entry in the index, as of the creation or the last rebase at which
            it had a schema. A commit recreates the table from it if a restore has removed it.
        buffer: The timeslices since the last `take_buffer`.
        step_ids, episode_ids: The reserved ids. An open stage uses the first ids of both blocks,
            and they are only taken out of the blocks when it is closed.
        added_bytes: A running total of what all rows so far count towards a full commit.
    """

    def __init__(
        self,
        table: str,
        schema: Schema,
        index: Index,
        log: Log,
        commit: ids.CommitFunction,
        first_metas: Mapping[int, str],
        newest_counts: Sequence[int],
        is_repeatable: Callable[[], bool],
        name: str,
    ) -> None:
        self.name = name
        self.table_state = index.table(table)
        self.buffer = Buffer.empty(schema)
        self.step_ids = ids.FIRST_STEP_IDS
        self.episode_ids = ids.FIRST_EPISODE_IDS
        self.added_bytes = 0
        self._table = table
        self._log = log
        self._commit = commit
        self._is_repeatable = is_repeatable
        self._newest_counts = newest_counts
        # How many rows the earlier stages had, since `forget_stages`.
        self._rows_before_stage = 0
        # Where each stream stands after the buffered rows, and so before the staged ones.
        self._tails = Tails({stream: Tail(meta=meta) for stream, meta in first_metas.items()})
        # The open stage: its lanes (None if no stage is open), its rows, the `end_episode` calls
        # among those rows, and what one of its rows counts towards a full commit.
        self._grid: LaneGrid | None = None
        self._staged_rows = _NO_ROWS
        self._endings = NO_ENDINGS
        self._staged_row_bytes = 0
        # The deleted episodes as of the last rebase. No tail or unflushed row is in one of them.
        self._deleted = self.table_state.deleted
        self._adopt_schema(schema, generation_of(index, table)._replace(schema=schema.to_json()))

    def _adopt_schema(self, schema: Schema, generation: Generation) -> None:
        """Set the schema, the generation, and all that is derived from them."""
        self.schema = schema
        self.generation = generation
        # The last index that was seen to have this generation. All drafts share the list.
        self._index_of_generation: list[Index | None] = [None]
        # The last stage's lanes and number of rows, from which the next stage's size is guessed.
        self._last_stage: tuple[LaneGrid | None, int] = None, 0
        # The columns whose rows vary in size, such as text. Their bytes are counted at each add.
        self._variable_paths = [
            path for path, column in schema.columns.items() if column.layout.is_variable
        ]
        # What one buffered step, and one timeslice, count towards a full commit.
        self._step_bytes = counted_bytes(schema.columns.values())
        self._slice_bytes = counted_bytes(schema.next_obs.values()) + timeslices.RECORD.itemsize

    def draft(self) -> Self:
        """Return a copy to make a change on. It shares the arrays of rows with this instance."""
        draft = object.__new__(self.__class__)  # This takes a tenth of the time of `copy.copy`.
        draft.__dict__ = self.__dict__.copy()
        return draft

    def unshare(self) -> None:
        """Copy the arrays and the grid, into which another draft of the same original may write.

        Two drafts exist at once when a signal handler makes a change in the middle of another.
        """
        self.buffer = self.buffer.with_rows(self.buffer.steps.copy(), self.buffer.slices.copy())
        self._staged_rows = self._staged_rows.copy()
        self._endings = self._endings.copy()
        if self._grid is not None:
            self._grid = self._grid.copy()

    # Following changes of the table

    def tails(self) -> dict[int, Tail]:
        """Return where each stream stands, not counting the staged steps."""
        return self._tails.all()

    def is_of_generation_in(self, index: Index) -> bool:
        """Whether the table has the rows' generation in `index`. Any thread may call this.

        Each read after an add asks, and comparing two schemas takes a pass over the columns.
        """
        if index is not self._index_of_generation[0]:
            if self.generation != generation_of(index, self._table):
                return False
            self._index_of_generation[0] = index
        return True

    def needs_rebase(self, index: Index) -> bool:
        """Whether the table has another generation, or other deleted episodes, in `index`."""
        deleted = index.table(self._table).deleted
        return not self.is_of_generation_in(index) or deleted != self._deleted

    def rebase(self, schema: Schema, index: Index, tails: Mapping[int, Tail]) -> None:
        """Take on the table as it is in `index`, and these tails. This ends a rebase.

        The stage must be closed. If the generation changes, the buffer must be empty too.
        """
        state, generation = index.table(self._table), generation_of(index, self._table)
        self._tails = Tails(tails)
        self._deleted = state.deleted
        if state.schema is not None:
            self.table_state = state
        if generation != self.generation:
            self.buffer = self.buffer.successor(schema)
            self._adopt_schema(schema, generation)

    # Ids

    def take_episode_ids(self, count: int) -> int:
        """Hand out `count` consecutive episode ids, and return the first. No stage may be open."""
        # Each episode will have a step, and one commit can reserve both kinds of ids.
        self._reserve_ids(count, count)
        first_id = self.episode_ids.next
        self.episode_ids = self.episode_ids.after(count)
        return first_id

    def give_up_episode_ids(self) -> ids.IdBlock:
        """Return the episode ids that are reserved and unused, and never hand them out.

        The caller gives them back to the index, so that the next writer's ids follow without a gap.
        """
        self.close_stage()
        unused = self.episode_ids
        self.episode_ids = unused._replace(stop=unused.next)
        return unused

    def _reserve_ids(self, step_count: int, episode_count: int) -> None:
        """Make this many consecutive ids of each kind available, by a commit if need be.

        A stage needs unbroken ranges of ids. So if another writer has reserved ids between the old
        block and the new one, this closes the stage.
        """
        new_steps = self.step_ids.reservation_size(step_count)
        new_episodes = self.episode_ids.reservation_size(episode_count)
        if not new_steps and not new_episodes:
            return
        state = ids.reserve(
            self._commit,
            self._table,
            self.name,
            new_steps,
            new_episodes,
            is_transaction=isinstance(self._log, DraftLog),
        )
        if not (
            self.step_ids.adjoins(new_steps, state.next_step_id)
            and self.episode_ids.adjoins(new_episodes, state.next_episode_id)
        ):
            self.close_stage()
        self.step_ids = self.step_ids.with_reserved(new_steps, state.next_step_id)
        self.episode_ids = self.episode_ids.with_reserved(new_episodes, state.next_episode_id)

    # The stage

    @property
    def stage(self) -> Stage | None:
        """The staged steps; None if there are none."""
        if self._grid is None or not self._staged_rows.count:
            return None
        return Stage(self._grid, self._staged_rows, self._endings, self._tails)

    def close_stage(self, *, is_flush: bool = False) -> None:
        """Cut the staged steps into timeslices, and move them to the end of the buffer.

        `is_flush` promises that the buffer will get no more rows, which can save a copy.
        """
        stage = self.stage
        if stage is not None:
            cutter = Cutter(stage.grid)
            records, metas, row_order, _ = cutter.advance(stage)
            # The ids of lanes that are only partly filled are skipped for good.
            id_limit = int((records["first_id"] + records["length"]).max())
            self.step_ids = self.step_ids.after(id_limit - stage.grid.first_step_id)
            self.episode_ids = self.episode_ids.after(cutter.episode_count)
            self._tails = self._tails.with_staged(*cutter.tails(stage))
            if is_flush and row_order is None and not self.buffer.steps.count:
                # The staged rows are already in order, and are all that the buffer will hold. So it
                # takes over the stage's arrays: copying frames would hold up a recording.
                arrays = {path: stage.rows.arrays[path] for path in self.schema.columns}
                steps = RowArrays(arrays, stage.rows.count, stage.rows.count)
                self._buffer_records(steps, stage.rows.arrays, records, metas)
            else:
                self._buffer_timeslices(stage.rows.arrays, records, metas, row_order)
            self._last_stage = stage.grid, stage.rows.count
            self._rows_before_stage += stage.rows.count
        self._grid = None
        self._staged_rows = _NO_ROWS
        self._endings = NO_ENDINGS

    def forget_stages(self) -> None:
        """Close the stage, and give the next stage the lane length of a writer's first stage.

        The lane length affects the stored order. After this call, the same adds are stored in the
        same order as by a new writer, such as one that resumes from a checkpoint.
        """
        self.close_stage()
        self._last_stage = None, 0
        self._rows_before_stage = 0

    def _last_staged_row(self, stream: int) -> int | None:
        """Return the stream's last row in the stage; None if it has none.

        The search goes backwards in growing blocks, so its cost is that of the rows since then.
        """
        stop, block_size = self._staged_rows.count, _FIRST_SEARCH_BLOCK
        while stop:
            streams, start = self._staged_rows.arrays[STREAM], max(stop - block_size, 0)
            if streams.item(stop - 1) == stream:
                return stop - 1
            (matches,) = (streams[start:stop] == stream).nonzero()
            if len(matches):
                return start + int(matches[-1])
            stop, block_size = start, 4 * block_size
        return None

    def _extend_stage(
        self, columns: Columns, first_stream: int, width: int, count: int, *, is_vector: bool
    ) -> tuple[LaneGrid, int]:
        """Add `count` rows to the stage for the caller to fill.

        Returns the stage's grid, and the lane of `first_stream`.

        The rows are one step each of some of the `width` streams from `first_stream` on. This opens
        a stage if there is none, replaces one that cannot take the rows, and reserves their ids.
        `is_vector` says that the rows come from `add_vector_step`. Otherwise `width` and `count`
        are 1.
        """
        capacity = self._log.index.table(self._table).capacity
        has_next_obs = self.schema.has_next_obs(columns)
        while True:
            grid = self._grid
            if grid is None:
                grid = self._open_stage(has_next_obs, is_vector, width)
            elif (
                grid.has_next_obs != has_next_obs
                or grid.is_vector != is_vector
                # Closing a stage reorders its steps, and eviction goes by the stored order. To keep
                # that close to the order of adding, a stage holds at most a tenth of the capacity.
                or (capacity is not None and 10 * self._staged_rows.count >= capacity)
                or (self._newest_counts and self._has_passed_part_of_newest(grid, first_stream))
            ):
                self.close_stage()
                continue
            lanes = grid.count_step(first_stream, width)
            if lanes is None:  # The lanes are full, or the stage has no room for new ones.
                self.close_stage()
                continue
            last_lane = lanes.first_lane + width - 1
            step_ids_needed = last_lane * grid.lane_length + lanes.step_count
            # Episodes are only told apart later, and any row may turn out to begin one.
            episode_ids_needed = self._staged_rows.count + count
            if (
                step_ids_needed > self.step_ids.available
                or episode_ids_needed > self.episode_ids.available
            ):
                episode_ids_wanted = max(2 * episode_ids_needed, ids.FEWEST_STAGED_EPISODES)
                self._reserve_ids(step_ids_needed, episode_ids_wanted)
                if self._grid is None:  # The reservation has closed the stage.
                    continue
            self._staged_rows = self._staged_rows.extended(count)
            return grid, lanes.first_lane

    def _has_passed_part_of_newest(self, grid: LaneGrid, first_stream: int) -> bool:
        """Whether a stage that has or gets several streams must end, for a sampler with `newest`.

        Like eviction, `newest` goes by the stored order. So each `newest` steps are divided into
        up to ten stages. They count from the last `forget_stages`, so that a stage ends with each
        rollout of that many steps.
        """
        if grid.lane_count == 1 and first_stream in grid.groups:
            return False
        start = self._rows_before_stage
        stop = start + self._staged_rows.count
        fewest_rows = _FEWEST_STEPS_IN_A_LANE * max(grid.lane_count, 1)
        for count in self._newest_counts:
            parts = min(max(count // fewest_rows, 1), 10)
            if parts * start // count != parts * stop // count:
                return True
        return False

    def _open_stage(self, has_next_obs: bool, is_vector: bool, width: int) -> LaneGrid:
        """Begin an empty stage for `width` streams, sized by the last stage, and return its grid.

        It gets new arrays, since a read may still be using those of the last stage.
        """
        last_grid, last_row_count = self._last_stage
        schema = self.schema
        columns = list(schema.columns.values())
        if has_next_obs:
            columns += schema.next_obs.values()
        # Each row also has the numbers of its lane and its stream.
        layouts = {column.path: column.layout for column in columns}
        layouts |= {LANE: _INT64_LAYOUT, STREAM: _INT64_LAYOUT}
        self._staged_row_bytes = counted_bytes(columns) + 2 * _INT64_LAYOUT.row_bytes

        lane_length = next_lane_length(last_grid, width)
        if self._is_repeatable():
            longest_that_fits = _REPEATABLE_STAGE_BYTES // (self._staged_row_bytes * width)
            lane_length = max(min(lane_length, _REPEATABLE_LANE_LENGTH, longest_that_fits), 1)
        first_ids = self.step_ids.next, self.episode_ids.next
        grid = LaneGrid(schema, *first_ids, self._deleted, has_next_obs, is_vector, lane_length)
        self._grid = grid

        # Tables with lossy columns get the full reserve at once: they fill it fast, and copying
        # frames into larger arrays is slow.
        allocated_rows = LARGEST_RESERVE // self._staged_row_bytes
        if not schema.lossy:
            allocated_rows = min(2 * last_row_count + width, allocated_rows)
        self._staged_rows = RowArrays.empty(layouts, allocated_rows)
        return grid

    # The buffer

    def take_buffer(self, keeps_stage: bool) -> Buffer | None:
        """Return the buffer for a commit, and begin an empty one. None if it has no timeslices.

        The staged steps are moved into the returned buffer first, unless `keeps_stage` is set. A
        repeatable writer's background flushes set it, so that timing never decides where a stage
        ends.
        """
        if not keeps_stage:
            self.close_stage(is_flush=True)
        if not self.buffer.slices.count:
            return None
        # Forget old streams, but not under an open stage, which needs the tails that it began with.
        if self._grid is None:
            self._tails = self._tails.bounded(self._log.index.table(self._table).capacity)
        full_buffer = self.buffer
        self.buffer = full_buffer.successor(self.schema)
        return full_buffer

    def _buffer_timeslices(
        self, columns: Columns, records: Array, metas: Array | str, row_order: Array | None = None
    ) -> None:
        """Append timeslices to the buffer: copy their steps, and then call `_buffer_records`.

        The steps, one timeslice after another, are the rows `row_order` of `columns`, or by default
        the first rows of `columns`.
        """
        count = np.add.reduce(records["length"]).item()
        steps = self.buffer.steps.extended(count)
        start, stop = steps.count - count, steps.count
        if row_order is None:
            for path, array in steps.arrays.items():
                array[start:stop] = columns[path][:count]
        else:
            destination_rows = np.arange(start, stop)
            for path, array in steps.arrays.items():
                kernels.copy_rows(columns[path], row_order, array, destination_rows)
        self._buffer_records(steps, columns, records, metas)

    def _buffer_records(
        self, steps: RowArrays, columns: Columns, records: Array, metas: Array | str
    ) -> None:
        """Append each timeslice's record, meta and last `next_obs`, and keep the longer buffer.

        `steps` must hold the buffer's steps, followed by the steps of these timeslices. `metas` has
        a JSON text for each record, or is one text for all.

        On entry, a record's `slice_address` is its last row in `columns`. This overwrites it, and
        the record's `address`, with the addresses that the timeslice has in the buffer.
        """
        buffer, schema = self.buffer, self.schema
        slices = buffer.slices.extended(len(records))
        new_rows = slice(buffer.slices.count, slices.count)
        for path, column in schema.next_obs.items():
            if column.path in columns:
                slices.arrays[path][new_rows] = columns[column.path][records["slice_address"]]

        lengths = records["length"]
        first_address = buffer.first_address + buffer.steps.count
        records["address"] = np.add.accumulate(lengths) - lengths + first_address
        first_slice_address = buffer.first_slice_address + buffer.slices.count
        records["slice_address"] = np.arange(
            first_slice_address, first_slice_address + len(records)
        )
        slices.arrays[META][new_rows] = metas
        as_bytes(slices.arrays[RECORDS])[new_rows] = as_bytes(records)

        # What the timeslices count against the capacity: items have costs, and a step counts 1.
        cost = steps.count - buffer.steps.count
        if schema.holds_items:
            cost = int(records["cost"].sum())
        self.buffer = buffer.with_rows(steps, slices, cost)
        meta_bytes = len(records) * len(metas) if isinstance(metas, str) else raw_size(metas)
        self.added_bytes += len(records) * self._slice_bytes + meta_bytes
