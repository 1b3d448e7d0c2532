"""Cuts the rows that a handle adds to one table into episodes and timeslices."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay._arrays import Array, objects, spread
from diskreplay.segment import timeslices as slices
from diskreplay.segment.buffer import Buffer, Rows
from diskreplay.segment.column import rows_differ
from diskreplay.segment.layout import Layout, raw_size
from diskreplay.segment.schema import Schema, Steps
from diskreplay.segment.tails import Tail, Tails
from diskreplay.storage.log import Log
from diskreplay.storage.ranges import IdRanges
from diskreplay.write import ids

_STREAM = Layout(np.dtype(np.int64), (), 1)
_NO_META = "{}"


class Part(NamedTuple):
    """Which open episode some rows go on with, whatever their observations; and if they end it."""

    stream: int
    is_last: bool


# On a stream that no user can name.
WHOLE = Part(1 << 62, is_last=True)


class _Runs(NamedTuple):
    """Input rows cut into timeslices. `rows` lists them all in stored order; None is as given."""

    rows: Array | None
    firsts: Array
    lasts: Array
    lengths: Array


class Appender:
    """Single steps wait on a *stage*, so that streams that take turns still get long timeslices.

    Methods that change anything are called on a `draft`. They give its attributes new values, and
    never alter the old ones, so the appender that it was made from stays as it was.
    """

    def __init__(
        self,
        table: str,
        schema: Schema,
        log: Log,
        commit_ids: ids.CommitFunction,
        next_metas: Mapping[int, str],
    ) -> None:
        self.schema = schema
        self.buffer = Buffer.empty(schema)
        self.episode_ids = ids.FIRST_EPISODE_IDS
        # The memory that all rows so far have taken.
        self.added_bytes = 0
        self._step_ids = ids.FIRST_STEP_IDS
        self._table = table
        self._log = log
        self._commit_ids = commit_ids
        staged = [column.layout for column in (*schema.columns, *schema.next_columns)]
        self._stage = Rows.none([*staged, _STREAM])
        # The rows of the stage after which `end_episode` was called.
        self._ended_rows: tuple[int, ...] = ()
        self._stage_row_bytes = sum(layout.row_bytes for layout in (*staged, _STREAM))
        self._slot_bytes = sum(column.layout.row_bytes for column in schema.next_columns)
        self._slot_bytes += slices.RECORD.itemsize
        self._stage_has_next_obs = False
        self._stage_may_lag = False
        self._vector_steps = 0
        self._tails = Tails()
        self._deleted = IdRanges()
        # By stream: the meta, as JSON, of the episode that it begins next.
        self._next_metas = next_metas
        self._text = [n for n, column in enumerate(schema.columns) if column.layout.is_text]

    @property
    def staged(self) -> int:
        """How many steps wait on the stage."""
        return self._stage.count

    def draft(self) -> "Appender":
        """A copy that shares the arrays, and writes only past the rows that this one has."""
        draft = object.__new__(Appender)  # A tenth of the time of `copy.copy`.
        draft.__dict__ = self.__dict__.copy()
        return draft

    def with_own_arrays(self) -> "Appender":
        """A copy that shares nothing which a draft of this one writes to."""
        copy = self.draft()
        copy.buffer = self.buffer.with_rows(self.buffer.steps.copy(), self.buffer.slots.copy())
        copy._stage = self._stage.copy()
        return copy

    def take_buffer(self) -> Buffer | None:
        """All rows since the last call, if there are any."""
        self.publish()
        if not self.buffer.slots.count:
            return None
        full, self.buffer = self.buffer, self.buffer.successor()
        return full

    def give_up_episode_ids(self) -> ids.Block:
        """The ids that are reserved and unused, none of which will be given out any more."""
        unused = self.episode_ids
        self.episode_ids = unused._replace(stop=unused.next)
        return unused

    def take_episode_ids(self, count: int) -> int:
        """The first of `count` consecutive new ids."""
        self._reserve(count, count)  # Each has a step, and one commit can reserve both kinds.
        first, self.episode_ids = self.episode_ids.next, self.episode_ids.after(count)
        return first

    def begin_episode(self, stream: int, meta: str) -> None:
        """Finish the stream's open episode, and give the next one this meta."""
        self.end_episode(stream)
        if meta != self._next_metas.get(stream, _NO_META):
            self.publish()
            self._next_metas = {**self._next_metas, stream: meta}

    def add_episode(self, steps: Steps, meta: str, may_jump: bool, part: Part) -> int:
        """Add an episode, or the next part of one, and return its id."""
        self.publish()
        count = len(steps.columns[0])
        cuts = np.zeros(count, bool)
        if may_jump:
            cuts[:-1] = self._jumps(steps, slice(0, count - 1), slice(1, count))
        runs = _runs(cuts, None)
        self._reserve(count, 1)
        tail = self._tails.get(part.stream) or Tail(self.take_episode_ids(1), 0, 0.0, None, meta)
        records = np.zeros(len(runs.lengths), slices.RECORD)
        records["episode_id"] = tail.episode_id
        records["first_step"], records["length"] = tail.length + runs.firsts, runs.lengths
        records["reward_sum"] = tail.reward_sum + self._reward_sums(steps, runs).cumsum()
        records["jumps"][1:], records["jumps"][0] = True, not self._goes_on(tail, steps, 0)
        records["end"][-1] = max(self.ends(steps)[-1], slices.FINISHED * part.is_last)
        after = None
        if not records["end"][-1]:
            next_obs = None if steps.next_obs is None else _row_of(steps.next_obs, count - 1)
            after = Tail(
                tail.episode_id, tail.length + count, records["reward_sum"][-1], next_obs, tail.meta
            )
        self._store(steps, runs, records, tail.meta, {part.stream: after})
        return tail.episode_id

    def add_items(self, steps: Steps, lengths: Array, costs: Array, item_ids: Array) -> None:
        """Add timeslices that are never cut."""
        self._reserve(len(steps.columns[0]), 0)
        stops = lengths.cumsum()
        runs = _Runs(None, stops - lengths, stops - 1, lengths)
        records = np.zeros(len(lengths), slices.RECORD)
        records["episode_id"], records["length"], records["cost"] = item_ids, lengths, costs
        records["reward_sum"], records["end"] = self._reward_sums(steps, runs), slices.FINISHED
        self._store(steps, runs, records, _NO_META, {})

    def add_rows(self, steps: Steps, stream: int) -> None:
        """Add consecutive rows of one stream."""
        self.publish()
        self._store_streams(steps, stream, self.ends(steps))

    def add_step(self, step: Steps, stream: int) -> None:
        """Stage one step."""
        row = self._extend_stage(1, step, may_lag=False)
        arrays = self._stage.arrays
        for array, value in zip(arrays, step.columns + (step.next_obs or []), strict=False):
            array[row] = value
        arrays[-1][row] = stream
        text_bytes = sum(len(step.columns[number]) for number in self._text) if self._text else 0
        self.added_bytes += self._stage_row_bytes + text_bytes

    def add_vector_step(self, steps: Steps, streams: Array) -> None:
        """Stage one step of each of `streams`."""
        count = len(streams)
        first = self._extend_stage(count, steps, may_lag=True)
        arrays, rows = self._stage.arrays, slice(first, first + count)
        for array, value in zip(arrays, steps.columns + (steps.next_obs or []), strict=False):
            array[rows] = value
        arrays[-1][rows] = streams
        self.added_bytes += count * self._stage_row_bytes + self._text_bytes(steps)
        self._vector_steps += count

    def end_episode(self, stream: int) -> None:
        """Finish the stream's open episode, if it has one."""
        own_rows = np.flatnonzero(self._stage.arrays[-1][: self.staged] == stream)
        if len(own_rows):
            self._ended_rows += (own_rows.item(-1),)
            return
        self._drop_deleted_tails()
        if (tail := self._tails.get(stream)) is None:
            return
        record = np.zeros(1, slices.RECORD)
        record["episode_id"], record["first_step"] = tail.episode_id, tail.length
        record["reward_sum"], record["end"] = tail.reward_sum, slices.FINISHED
        nothing = Steps([column.layout.empty(0) for column in self.schema.columns], None)
        lengths = record["length"]
        self._store(
            nothing, _Runs(None, lengths, lengths, lengths), record, tail.meta, {stream: None}
        )

    def may_lag(self, live: Callable[[], int]) -> bool:
        """Whether the stage is within the tenth of vector steps that samplers may get late."""
        return self._stage_may_lag and 10 * self.staged <= min(self._vector_steps, live())

    def publish(self) -> None:
        """Move the staged steps into the buffer, where they get their ids and can be read."""
        count = self._stage.count
        if not count:
            return
        *arrays, streams = (array[:count] for array in self._stage.arrays)
        width = len(self.schema.columns)
        steps = Steps(arrays[:width], arrays[width:] if self._stage_has_next_obs else None)
        ends = self.ends(steps)
        if ended := list(self._ended_rows):
            ends[ended] = np.maximum(ends[ended], slices.FINISHED)
        one_stream = count == 1 or bool((streams == streams[0]).all())
        self._store_streams(steps, streams.item(0) if one_stream else streams, ends, staged=True)
        self._stage, self._ended_rows = Rows(self._stage.arrays), ()

    def ends(self, steps: Steps) -> Array:
        """For each row, how its flags end the episode."""
        ends = np.zeros(len(steps.columns[0]), np.uint8)
        for number, end in (
            (self.schema.truncateds, slices.FINISHED),
            (self.schema.terminateds, slices.TERMINATED),
        ):
            if number is not None:
                ends[steps.columns[number].reshape(-1).nonzero()] = end
        return ends

    def _reserve(self, steps: int, episodes: int) -> None:
        """Make sure that this many consecutive ids of each kind are at hand."""
        steps, episodes = self._step_ids.wanted(steps), self.episode_ids.wanted(episodes)
        if steps or episodes:
            state = ids.reserve(self._commit_ids, self._table, steps, episodes)
            self._step_ids = self._step_ids.with_reserved(steps, state.next_step_id)
            self.episode_ids = self.episode_ids.with_reserved(episodes, state.next_episode_id)

    def _extend_stage(self, count: int, steps: Steps, *, may_lag: bool) -> int:
        """Give the stage `count` more rows to fill, and return the first."""
        has_next_obs = steps.next_obs is not None
        capacity = self._log.index.table(self._table).capacity
        if (
            has_next_obs != self._stage_has_next_obs
            or may_lag != self._stage_may_lag
            # Steps are evicted in stored order, which must stay close to the order of adding.
            or (capacity is not None and 10 * self._stage.count >= capacity)
        ):
            self.publish()
            # Until this draft takes its place, the appender before it needs the old rows.
            self._stage = self._stage.copy(len(self._stage.arrays[0]))
            self._stage_has_next_obs, self._stage_may_lag = has_next_obs, may_lag
        self._stage = self._stage.extended(count)
        return self._stage.count - count

    def _store_streams(
        self, steps: Steps, streams: int | Array, ends: Array, *, staged: bool = False
    ) -> None:
        count = len(ends)
        if isinstance(streams, int):
            cuts = ends > 0
            if count > 1:
                cuts[:-1] |= self._jumps(steps, slice(0, count - 1), slice(1, count))
            runs = _runs(cuts, None)
            run_streams = [streams] * len(runs.lengths)
        else:
            # Keys of 16 bits are sorted in linear time.
            is_small = int(streams.max()) - int(streams.min()) < 1 << 16
            order = (streams.astype(np.uint16) if is_small else streams).argsort(kind="stable")
            cuts = ends.take(order) > 0
            cuts[:-1] |= self._breaks(steps, streams, order)
            runs = _runs(cuts, order)
            run_streams = streams[runs.firsts].tolist()
        self._reserve(count, len(run_streams))
        self._drop_deleted_tails()
        tails: dict[int, Tail | None] = {}
        records, metas, new_episodes = [], [], 0
        next_metas = dict(self._next_metas)
        for stream, first, last, length, rewards, end in zip(
            run_streams,
            runs.firsts.tolist(),
            runs.lasts.tolist(),
            runs.lengths.tolist(),
            self._reward_sums(steps, runs).tolist(),
            ends[runs.lasts].tolist(),
            strict=True,
        ):
            tail = tails[stream] if stream in tails else self._tails.get(stream)
            if tail is None or not self._goes_on(tail, steps, first):
                episode_id, new_episodes = self.episode_ids.next + new_episodes, new_episodes + 1
                tail = Tail(episode_id, 0, 0.0, None, next_metas.pop(stream, _NO_META))
            reward_sum = tail.reward_sum + rewards
            records.append((0, tail.episode_id, tail.length, length, reward_sum, end, *[0] * 5))
            metas.append(tail.meta)
            next_obs = None if end or steps.next_obs is None else _row_of(steps.next_obs, last)
            tails[stream] = (
                None
                if end
                else Tail(tail.episode_id, tail.length + length, reward_sum, next_obs, tail.meta)
            )
        if new_episodes:
            self.episode_ids, self._next_metas = self.episode_ids.after(new_episodes), next_metas
        self._store(
            steps,
            runs,
            np.array(records, slices.RECORD),
            objects(metas, len(metas)),
            tails,
            staged=staged,
        )

    def _store(
        self,
        steps: Steps,
        runs: _Runs,
        records: Array,
        meta: str | Array,
        tails: dict[int, Tail | None],
        *,
        staged: bool = False,
    ) -> None:
        """Give the records their ids and addresses, and put them and the rows into the buffer."""
        buffer = self.buffer
        count, run_count = len(steps.columns[0]), len(records)
        starts = runs.lengths.cumsum() - runs.lengths
        records["first_id"] = starts + self._step_ids.next
        records["address"] = starts + (buffer.first_address + buffer.steps.count)
        first_slot = buffer.first_slot + buffer.slots.count
        records["slot"] = np.arange(first_slot, first_slot + run_count)
        records["has_next_obs"] = steps.next_obs is not None

        step_rows = buffer.steps.extended(count)
        rows = slice(buffer.steps.count, step_rows.count)
        for array, values in zip(step_rows.arrays, steps.columns, strict=True):
            if runs.rows is None:
                array[rows] = values
            else:
                values.take(runs.rows, axis=0, out=array[rows], mode="clip")
        slot_rows = buffer.slots.extended(run_count)
        slots = slice(buffer.slots.count, slot_rows.count)
        *next_arrays, metas, stored_records = slot_rows.arrays
        for array, values in zip(next_arrays, steps.next_obs or (), strict=False):
            array[slots] = values[runs.lasts]
        metas[slots], stored_records[slots] = meta, records

        size = run_count * self._slot_bytes
        size += run_count * len(meta) if isinstance(meta, str) else raw_size(meta)
        if not staged:
            size += count * self.schema.step_bytes + self._text_bytes(steps)
        surplus = int(records["cost"].sum()) - count if self.schema.holds_items else 0
        self.buffer = buffer.with_rows(step_rows, slot_rows, surplus)
        self.added_bytes += size
        self._step_ids = self._step_ids.after(count)
        self._tails = self._tails.with_changes(tails)

    def _breaks(self, steps: Steps, streams: Array, order: Array) -> Array:
        """For the rows in `order`, whether the next is of another stream or does not follow."""
        before, after = order[:-1], order[1:]
        breaks: Array = np.diff(streams.take(order)) != 0
        if steps.next_obs is None or breaks.all():
            return breaks
        # Streams mostly take turns at one distance, and those rows are compared where they lie.
        distances = after - before
        usual = int(distances[breaks.argmin()])
        jumps = np.zeros(len(order), bool)
        jumps[:-usual] = self._jumps(steps, slice(0, -usual), slice(usual, None))
        (odd,) = (~breaks & (distances != usual)).nonzero()
        jumps[before[odd]] = self._jumps(steps, before[odd], after[odd])
        return breaks | jumps.take(before)

    def _jumps(self, steps: Steps, before: slice | Array, after: slice | Array) -> Array | bool:
        """Whether the observation of each row `after` is not the one that row `before` led to."""
        jumps: Array | bool = False
        for number, next_obs in zip(self.schema.obs, steps.next_obs or (), strict=False):
            jumps = jumps | rows_differ(next_obs[before], steps.columns[number][after])
        return jumps

    def _goes_on(self, tail: Tail, steps: Steps, row: int) -> bool:
        if tail.next_obs is None:
            return True
        return tail.next_obs == _row_of([steps.columns[n] for n in self.schema.obs], row)

    def _reward_sums(self, steps: Steps, runs: _Runs) -> Array:
        if self.schema.rewards is None:
            return np.zeros(len(runs.lengths))
        rewards = steps.columns[self.schema.rewards]
        rewards = (rewards if runs.rows is None else rewards[runs.rows]).reshape(len(rewards), -1)
        with np.errstate(all="ignore"):
            starts = runs.lengths.cumsum() - runs.lengths
            sums: Array = np.add.reduceat(rewards, starts, dtype=np.float64).sum(axis=1)
        return sums

    def _text_bytes(self, steps: Steps) -> int:
        return sum(raw_size(steps.columns[number]) for number in self._text)

    def _drop_deleted_tails(self) -> None:
        """Let a stream whose episode was deleted begin another, so that its rows are kept."""
        deleted = self._log.index.table(self._table).deleted
        if deleted is self._deleted:
            return
        if deleted != self._deleted:
            tails = self._tails.all()
            gone = deleted.contains(np.array([tail.episode_id for tail in tails.values()]))
            self._tails = Tails(
                {s: tails[s] for s, is_gone in zip(tails, gone, strict=True) if not is_gone}
            )
        self._deleted = deleted


def _runs(cuts: Array, order: Array | None) -> _Runs:
    """Runs that end at `cuts`, over the rows in `order`, sorted by when each began."""
    cuts[-1] = True
    (lasts,) = cuts.nonzero()
    firsts = np.zeros_like(lasts)
    firsts[1:] = lasts[:-1] + 1
    lengths = lasts - firsts + 1
    if order is None:
        return _Runs(None, firsts, lasts, lengths)
    by_age = order[firsts].argsort()
    firsts, lasts, lengths = firsts[by_age], lasts[by_age], lengths[by_age]
    return _Runs(order[spread(firsts, lengths)], order[firsts], order[lasts], lengths)


def _row_of(leaves: Sequence[Any], row: int) -> list[object]:
    """One row of an observation, as values that are equal only if every bit is."""
    return [leaf[row] if leaf.dtype.kind == "O" else leaf[row].tobytes() for leaf in leaves]
