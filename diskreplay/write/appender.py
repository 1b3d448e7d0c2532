"""One table's uncommitted rows, and how checked input is added to them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array, objects
from diskreplay.memtable import cutting
from diskreplay.memtable.buffer import LARGEST_RESERVE, RECORDS, Buffer, RowArrays, counted_bytes
from diskreplay.memtable.cutting import Cutter
from diskreplay.memtable.stage import (
    LANE,
    STREAM,
    ExplicitEnding,
    LaneGrid,
    Stage,
    next_lane_length,
)
from diskreplay.memtable.tails import NEW_STREAM, NO_META, Tail, Tails, exact_rows
from diskreplay.segment import timeslices
from diskreplay.segment.layout import Layout, raw_size
from diskreplay.segment.schema import META, Columns, Schema, row_count
from diskreplay.segment.schema_changes import Generation, generation_of
from diskreplay.storage.index import Index
from diskreplay.storage.log import DraftLog, Log
from diskreplay.write import ids

_NUMBER = Layout(np.dtype(np.int64), (), 1)
# A repeatable writer's stage waits for no clock, so these bound what a kill loses, and its memory.
_REPEATABLE_LANE_LENGTH, _REPEATABLE_STAGE_BYTES = 64, 32 << 20
_NO_ROWS = RowArrays({}, 0, 0)
_FIRST_ROW, _LAST_ROW = np.array([0]), np.array([-1])


class EpisodePart(NamedTuple):
    """For an episode added in several calls: the stream that joins them, and if this ends it."""

    stream: int
    is_last: bool


# On a stream that no user can name.
WHOLE = EpisodePart(1 << 62, is_last=True)


class Appender:
    """A buffer, and after it a stage for single steps. Every row has its id from the start.

    Methods that change anything are called on a `draft`. They give its attributes new values, and
    never alter the old ones, so the appender that it was made from stays as it was. Only the
    counts of the stage's `LaneGrid` are shared.
    """

    def __init__(
        self,
        table: str,
        schema: Schema,
        index: Index,
        log: Log,
        commit: ids.CommitFunction,
        metas: Mapping[int, str],
        is_repeatable: Callable[[], bool],
        name: str,
    ) -> None:
        self._table = table
        self._log = log
        self._commit = commit
        self._is_repeatable = is_repeatable
        # For its reservations of ids.
        self.name = name
        self.buffer = Buffer.empty(schema)
        # While there is a stage, both blocks begin with its ids.
        self.step_ids, self.episode_ids = ids.FIRST_STEP_IDS, ids.FIRST_EPISODE_IDS
        # What all rows so far have counted towards batches.
        self.added_bytes = 0
        self._tails = Tails({stream: Tail(meta=meta) for stream, meta in metas.items()})
        self._grid: LaneGrid | None = None
        self._staged = _NO_ROWS
        self._endings: tuple[ExplicitEnding, ...] = ()
        self._staged_bytes = 0
        # The table as it last was with columns, in case a restore removes it under unflushed rows.
        self.table_state = index.table(table)
        # No tail and no unflushed row is in one of these episodes.
        self._deleted = self.table_state.deleted
        self._begin_with(schema, generation_of(index, table)._replace(schema=schema.to_json()))

    def _begin_with(self, schema: Schema, generation: Generation) -> None:
        self.schema, self.generation = schema, generation
        # The last stage's grid and size, from which the next one's are guessed.
        self._last_stage: tuple[LaneGrid | None, int] = None, 0
        self._text = [path for path, column in schema.columns.items() if column.layout.is_variable]
        self._step_bytes = counted_bytes(schema.columns.values())
        self._slice_bytes = counted_bytes(schema.next_obs.values()) + timeslices.RECORD.itemsize

    @property
    def stage(self) -> Stage | None:
        """The staged steps, if there are any."""
        if self._grid is None or not self._staged.count:
            return None
        return Stage(self._grid, self._staged, self._endings, self._tails)

    def tails(self) -> dict[int, Tail]:
        """Where its streams stand, apart from the staged rows."""
        return self._tails.all()

    def is_behind(self, index: Index) -> bool:
        """Whether the table has other columns there, or was restored, or has lost episodes."""
        deleted = index.table(self._table).deleted
        return self.generation != generation_of(index, self._table) or deleted != self._deleted

    def rebase(self, schema: Schema, index: Index, tails: Mapping[int, Tail]) -> None:
        """Go on from `index`, with these tails. It has no stage, and on a new basis no rows."""
        state, generation = index.table(self._table), generation_of(index, self._table)
        self._tails, self._deleted = Tails(tails), state.deleted
        self.table_state = self.table_state if state.schema is None else state
        if generation != self.generation:
            self.buffer = self.buffer.successor(schema)
            self._begin_with(schema, generation)

    def draft(self) -> "Appender":
        """A copy that shares the arrays, and writes only past the rows that this one has."""
        draft = object.__new__(Appender)  # A tenth of the time of `copy.copy`.
        draft.__dict__ = self.__dict__.copy()
        return draft

    def unshare(self) -> None:
        """Share nothing any more that another draft of the same appender writes to."""
        self.buffer = self.buffer.with_rows(self.buffer.steps.copy(), self.buffer.slices.copy())
        self._staged, self._grid = self._staged.copy(), self._grid and self._grid.copy()

    def take_buffer(self, keeps_stage: bool) -> Buffer | None:
        """All rows since the last call, or all but the staged ones, if there are any."""
        if not keeps_stage:
            self.close_stage(ends_buffer=True)
        if not self.buffer.slices.count:
            return None
        if self._grid is None:  # A stage goes on from the tails that it began with.
            self._tails = self._tails.bounded(self._log.index.table(self._table).capacity)
        full, self.buffer = self.buffer, self.buffer.successor(self.schema)
        return full

    def forget_stages(self) -> None:
        """Make the next stage's lanes as long as a first one's."""
        self.close_stage()
        self._last_stage = None, 0

    def give_up_episode_ids(self) -> ids.IdBlock:
        """The ids that are reserved and unused, none of which will be given out any more."""
        self.close_stage()
        unused = self.episode_ids
        self.episode_ids = unused._replace(stop=unused.next)
        return unused

    def take_episode_ids(self, count: int) -> int:
        """The first of `count` consecutive new ids."""
        self._reserve(count, count)  # Each has a step, and one commit can reserve both kinds.
        first, self.episode_ids = self.episode_ids.next, self.episode_ids.after(count)
        return first

    def add_episode(self, columns: Columns, meta: str, may_jump: bool, part: EpisodePart) -> int:
        """Add an episode, or the next part of one, and return its id.

        Where a `next_obs` is not the next row's `obs`, a new timeslice begins, and both are kept.
        """
        self.close_stage()
        schema, count = self.schema, row_count(columns)
        lasts = np.array([count - 1])
        if may_jump:
            jumps = cutting.obs_discontinuities(
                schema, columns, np.arange(count - 1), np.arange(1, count)
            )
            lasts = np.append(jumps.nonzero(), lasts)
        self._reserve(count, 1)
        if not (continues := (tail := self._tails.get(part.stream)).is_open):
            tail = Tail(self.take_episode_ids(1), meta, True, 0, 0.0, timeslices.NOT_STREAMED)
        records = self._records_up_to(lasts, columns)
        records["episode_id"] = tail.episode_id
        records["first_step"] = records["address"] + tail.length
        records["reward_sum"] = records["reward_sum"].cumsum() + tail.reward_sum
        records["jumps"][1:] = True
        records["jumps"][0] = not self._leads_to(tail, columns)
        end = cutting.end_flags(schema, columns, slice(count - 1, count)).item()
        records["end"][-1] = end or (timeslices.FINISHED if part.is_last else timeslices.OPEN)
        self._buffer(columns, records, tail.meta)
        if records["end"][-1] == timeslices.OPEN:
            self._tails = self._tails.with_changes(
                {part.stream: self._tail_after(records, columns, tail.meta)}
            )
        elif continues:
            self._tails = self._tails.with_changes({part.stream: NEW_STREAM})
        return tail.episode_id

    def add_episodes(self, columns: Columns, stops: Array, metas: Array) -> None:
        """Add finished episodes, as `add_episode` would one by one. Each ends before its stop."""
        self.close_stage()
        schema, count, lasts = self.schema, row_count(columns), stops - 1
        if schema.has_next_obs(columns):
            jumps = cutting.obs_discontinuities(
                schema, columns, np.arange(count - 1), np.arange(1, count)
            )
            lasts = np.union1d(jumps.nonzero()[0], lasts)
        self._reserve(count, len(stops))
        first_id, episodes = self.take_episode_ids(len(stops)), stops.searchsorted(lasts, "right")
        records = self._records_up_to(lasts, columns)
        records["episode_id"] = first_id + episodes
        records["first_step"] = records["address"] - np.append(0, stops)[episodes]
        records["jumps"], sums = records["first_step"] > 0, records["reward_sum"]
        for later in np.flatnonzero(records["jumps"]).tolist():
            sums[later] = sums.item(later) + sums.item(later - 1)
        ends = cutting.end_flags(schema, columns, slice(0, count)).take(stops - 1)
        records["end"][lasts + 1 == stops[episodes]] = np.maximum(ends, timeslices.FINISHED)
        self._buffer(columns, records, metas[episodes])

    def add_items(self, columns: Columns, lengths: Array, costs: Array, item_ids: Array) -> None:
        """Add timeslices that are never cut."""
        self._reserve(row_count(columns), 0)
        records = self._records_up_to(lengths.cumsum() - 1, columns)
        records["episode_id"], records["cost"] = item_ids, costs
        records["end"] = timeslices.FINISHED
        self._buffer(columns, records, NO_META)

    def add_rows(self, columns: Columns, stream: int) -> None:
        """Add consecutive rows of one stream. As in `Cutter`, a flag or a jump ends an episode."""
        self.close_stage()
        schema, count, tail = self.schema, row_count(columns), self._tails.get(stream)
        ends = cutting.end_flags(schema, columns, slice(0, count))
        is_last = ends > 0
        if schema.has_next_obs(columns):
            is_last[:-1] |= cutting.obs_discontinuities(
                schema, columns, np.arange(count - 1), np.arange(1, count)
            )
        is_last[-1] = True
        (lasts,) = is_last.nonzero()
        self._reserve(count, len(lasts))
        records = self._records_up_to(lasts, columns)
        metas = objects([NO_META] * len(lasts), len(lasts))
        continues = tail.is_open and self._leads_to(tail, columns)
        first_id = self.episode_ids.next
        self.episode_ids = self.episode_ids.after(len(lasts) - continues)
        # Each record's episode, after the one that came before the first.
        episode_ids = np.arange(first_id - continues - 1, first_id - continues + len(lasts))
        episode_ids[0] = tail.episode_id
        if continues:
            episode_ids[:2] = tail.previous_episode, tail.episode_id
            records["first_step"][0] = tail.length
            records["reward_sum"][0] = tail.reward_sum + records["reward_sum"].item(0)
        if continues or not tail.is_open:
            metas[0] = tail.meta
        records["previous_episode"], records["episode_id"] = episode_ids[:-1], episode_ids[1:]
        records["end"] = ends.take(lasts)
        self._tails = self._tails.with_changes(
            {stream: self._tail_after(records, columns, metas[-1])}
        )
        self._buffer(columns, records, metas)

    def add_step(self, step: Columns, stream: int) -> None:
        """Stage one step."""
        lane = self._extend_stage(step, stream, 1, 1, is_vector=False)
        arrays, row = self._staged.arrays, self._staged.count - 1
        for path, value in step.items():
            arrays[path][row] = value
        arrays[LANE][row], arrays[STREAM][row] = lane, stream
        text_bytes = sum(len(step[path]) for path in self._text) if self._text else 0
        self.added_bytes += self._staged_bytes + text_bytes

    def add_vector_step(self, columns: Columns, first_stream: int, width: int, envs: Array) -> None:
        """Stage one step of some of `width` environments, whose numbers are `envs`."""
        count = len(envs)
        first_lane = self._extend_stage(columns, first_stream, width, count, is_vector=True)
        arrays, rows = self._staged.arrays, slice(self._staged.count - count, self._staged.count)
        for path, values in columns.items():
            arrays[path][rows] = values
        np.add(envs, first_lane, out=arrays[LANE][rows])
        np.add(envs, first_stream, out=arrays[STREAM][rows])
        self.added_bytes += count * self._staged_bytes + self._text_bytes(columns)

    def end_episode(self, stream: int, next_meta: str | None) -> None:
        """Finish the stream's open episode, if it has one, and give the next one this meta."""
        staged = self._staged
        streams = staged.arrays[STREAM][: staged.count] if staged.count else NO_INDEXES
        if len(own_rows := np.flatnonzero(streams == stream)):
            self._endings += (ExplicitEnding(own_rows.item(-1), next_meta),)
            return
        tail = self._tails.get(stream)
        if tail.is_open and not tail.length:  # It was to go on with an episode that is gone.
            tail = NEW_STREAM
        elif tail.is_open:
            self.finish_episode(tail)
            tail = Tail(tail.episode_id)
        elif next_meta in (None, tail.meta):
            return
        self._tails = self._tails.with_changes({stream: tail._replace(meta=next_meta or NO_META)})

    def finish_episode(self, tail: Tail) -> None:
        """Buffer the record without steps that finishes an episode at this tail."""
        record = timeslices.blank(1)
        record["episode_id"], record["first_step"] = tail.episode_id, tail.length
        record["reward_sum"], record["end"] = tail.reward_sum, timeslices.FINISHED
        record["first_id"] = self.step_ids.next
        record["previous_episode"] = tail.previous_episode
        nothing = {path: each.layout.empty(0) for path, each in self.schema.columns.items()}
        self._buffer(nothing, record, tail.meta)

    def _extend_stage(
        self, columns: Columns, first_stream: int, width: int, count: int, *, is_vector: bool
    ) -> int:
        """Give the stage `count` more rows to fill, and ids for them. Returns their first lane."""
        state, has_next_obs = self._log.index.table(self._table), self.schema.has_next_obs(columns)
        while True:
            grid = self._grid
            if grid is None:
                grid = self._open_stage(has_next_obs, is_vector, width)
            elif (
                grid.has_next_obs != has_next_obs
                or grid.is_vector != is_vector
                # Steps are evicted in stored order, which must stay close to the order of adding.
                or (state.capacity is not None and 10 * self._staged.count >= state.capacity)
            ):
                self.close_stage()
                continue
            if (group := grid.count_step(first_stream, width)) is None:
                self.close_stage()
                continue
            # Any row may turn out to begin an episode.
            cells = (group.first_lane + width - 1) * grid.lane_length + group.step_count
            rows = self._staged.count + count
            if cells > self.step_ids.at_hand or rows > self.episode_ids.at_hand:
                self._reserve(cells, max(2 * rows, ids.FEWEST_STAGED_EPISODES))
                if self._grid is None:
                    continue
            self._staged = self._staged.extended(count)
            return group.first_lane

    def _open_stage(self, has_next_obs: bool, is_vector: bool, width: int) -> LaneGrid:
        """Its arrays are new, since a read may still be using those of the last one."""
        (last_grid, last_count), schema = self._last_stage, self.schema
        first_ids = self.step_ids.next, self.episode_ids.next
        columns = [*schema.columns.values(), *(schema.next_obs.values() if has_next_obs else ())]
        layouts = {column.path: column.layout for column in columns}
        self._staged_bytes = counted_bytes(columns) + 2 * _NUMBER.row_bytes
        length = next_lane_length(last_grid, width)
        if self._is_repeatable():
            fitting = _REPEATABLE_STAGE_BYTES // (self._staged_bytes * width)
            length = max(min(length, _REPEATABLE_LANE_LENGTH, fitting), 1)
        self._grid = grid = LaneGrid(
            schema, *first_ids, self._deleted, has_next_obs, is_vector, length
        )
        room = LARGEST_RESERVE // self._staged_bytes
        if not schema.lossy:  # Or else a stage soon is that large, and growing it takes long.
            room = min(2 * last_count + width, room)
        self._staged = RowArrays.empty(layouts | {LANE: _NUMBER, STREAM: _NUMBER}, room)
        return grid

    def close_stage(self, *, ends_buffer: bool = False) -> None:
        """Move the staged steps into the buffer, regrouped by episode."""
        if (stage := self.stage) is not None:
            cutter = Cutter(stage.grid)
            records, metas, rows, _ = cutter.advance(stage)
            self.step_ids = self.step_ids.after(int((records["address"] + records["length"]).max()))
            self.episode_ids = self.episode_ids.after(cutter.episode_count)
            self._tails = self._tails.with_staged(*cutter.tails(stage))
            if ends_buffer and rows is None and not self.buffer.steps.count:
                # They are all that it gets, and in order. Copying frames would hold up a recording.
                arrays = {path: stage.rows.arrays[path] for path in self.schema.columns}
                steps = RowArrays(arrays, stage.rows.count, stage.rows.count)
                self._buffer_slices(steps, stage.rows.arrays, records, metas)
            else:
                self._buffer(stage.rows.arrays, records, metas, rows)
            self._last_stage = stage.grid, stage.rows.count
        self._grid, self._staged, self._endings = None, _NO_ROWS, ()

    def _records_up_to(self, lasts: Array, columns: Columns) -> Array:
        """Records that end at these rows and have all rows among them, with new step ids."""
        records, count = timeslices.blank(len(lasts)), lasts.item(-1) + 1
        records["address"][1:] = lasts[:-1] + 1
        records["length"], records["slice_address"] = lasts + 1 - records["address"], lasts
        records["first_id"] = records["address"] + self.step_ids.next
        records["has_next_obs"] = self.schema.has_next_obs(columns)
        cutting.add_rewards(self.schema, columns, slice(count), records)
        self.step_ids = self.step_ids.after(count)
        self.added_bytes += count * self._step_bytes + self._text_bytes(columns)
        return records

    def _leads_to(self, tail: Tail, columns: Columns) -> bool:
        """Whether the first row's observation can be the one that the tail's last step led to."""
        obs = [columns[path] for path in self.schema.obs]
        return not tail.next_obs or bool(tail.next_obs == exact_rows(obs, _FIRST_ROW)[0])

    def _tail_after(self, records: Array, columns: Columns, meta: str) -> Tail:
        """Where a stream stands after the last of `records`, which ends at the last row."""
        last = dict(zip(timeslices.RECORD.names or (), records.item(-1), strict=True))
        if last["end"]:
            return Tail(last["episode_id"])
        next_obs = [columns[c.path] for c in self.schema.next_obs.values() if c.path in columns]
        return Tail(
            last["episode_id"],
            meta,
            is_open=True,
            length=last["first_step"] + last["length"],
            reward_sum=last["reward_sum"],
            previous_episode=last["previous_episode"],
            next_obs=exact_rows(next_obs, _LAST_ROW)[0],
        )

    def _buffer(
        self, columns: Columns, records: Array, metas: Array | str, rows: Array | None = None
    ) -> None:
        """Append timeslices, whose steps are these `rows` of `columns`, or else its first ones.

        A record's `slice_address` is its last row there. Both addresses become the buffer's.
        """
        count = int(records["length"].sum())
        steps = self.buffer.steps.extended(count)
        new = slice(steps.count - count, steps.count)
        places = None if rows is None else np.arange(new.start, new.stop)
        for path, array in steps.arrays.items():
            if rows is None or places is None:
                array[new] = columns[path][:count]
            else:
                kernels.copy_rows(columns[path], rows, array, places)
        self._buffer_slices(steps, columns, records, metas)

    def _buffer_slices(
        self, steps: RowArrays, columns: Columns, records: Array, metas: Array | str
    ) -> None:
        """The rest of `_buffer`, once `steps` has the buffer's rows and then the new ones."""
        buffer, schema, stops = self.buffer, self.schema, records["length"].cumsum()
        slices = buffer.slices.extended(len(records))
        new = slice(buffer.slices.count, slices.count)
        for path, column in schema.next_obs.items():
            if column.path in columns:
                slices.arrays[path][new] = columns[column.path][records["slice_address"]]
        records["address"] = stops - records["length"] + (buffer.first_address + buffer.steps.count)
        first_slice_address = buffer.first_slice_address + buffer.slices.count
        records["slice_address"] = np.arange(
            first_slice_address, first_slice_address + len(records)
        )
        slices.arrays[META][new], slices.arrays[RECORDS][new] = metas, records
        cost = int(records["cost"].sum()) if schema.holds_items else stops.item(-1)
        self.buffer = buffer.with_rows(steps, slices, cost)
        meta_bytes = len(records) * len(metas) if isinstance(metas, str) else raw_size(metas)
        self.added_bytes += len(records) * self._slice_bytes + meta_bytes

    def _reserve(self, steps: int, episodes: int) -> None:
        """Make sure that this many consecutive ids of each kind are at hand.

        If another writer has reserved some in between, the stage cannot go on, and is closed.
        """
        steps, episodes = self.step_ids.wanted(steps), self.episode_ids.wanted(episodes)
        if steps or episodes:
            is_draft = isinstance(self._log, DraftLog)
            state = ids.reserve(
                self._commit, self._table, self.name, steps, episodes, is_draft=is_draft
            )
            if not (
                self.step_ids.adjoins(steps, state.next_step_id)
                and self.episode_ids.adjoins(episodes, state.next_episode_id)
            ):
                self.close_stage()
            self.step_ids = self.step_ids.with_reserved(steps, state.next_step_id)
            self.episode_ids = self.episode_ids.with_reserved(episodes, state.next_episode_id)

    def _text_bytes(self, columns: Columns) -> int:
        return sum(raw_size(columns[path]) for path in self._text)
