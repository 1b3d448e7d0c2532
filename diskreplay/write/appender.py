"""Adds checked input to a table's memtable, and works out which episode each row belongs to.

Input of many rows is cut into timeslices at once, and goes straight to the buffer. Single steps go
to the stage, and are cut when the stage is closed. The buffer's rows come before the stage's, so
the methods that add many rows close the stage first. A table of items never has a stage.

A stream's *tail* says where its last add left off: in which episode, after how many steps, and with
which `next_obs` (see `memtable/tails.py`).

A timeslice stores only the `next_obs` of its last step, since each other step's is the following
`obs`. Where that does not hold, there is a *discontinuity*, and a new timeslice has to begin:

    obs         0  1  2  7  8
    next_obs    1  2  3  8  9     timeslices: rows 0 to 2, and rows 3 to 4

In `add_episode` and `add_episodes` the episode goes on, and the later record has `jumps` set. On a
stream, a discontinuity means that the environment was reset, and begins a new episode.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import Array, objects
from diskreplay.memtable import cutting
from diskreplay.memtable.stage import ENDED_ROW, LANE, NEXT_META, STREAM
from diskreplay.memtable.tails import NEW_STREAM, NO_META, Tail, exact_rows
from diskreplay.segment import timeslices
from diskreplay.segment.layout import raw_size
from diskreplay.segment.schema import Columns, row_count
from diskreplay.write.active_memtable import ActiveMemtable

_FIRST_ROW, _LAST_ROW = np.array([0]), np.array([-1])


class EpisodePart(NamedTuple):
    """Marks the rows of one `add_episode` call as a part of an episode that takes several calls.

    Attributes:
        stream: The same number for all parts of the episode, whose tail is kept under it.
        is_last: Whether this part finishes the episode.
    """

    stream: int
    is_last: bool


# An episode that is added in one call. No user can name this stream.
WHOLE = EpisodePart(1 << 62, is_last=True)


class Appender(ActiveMemtable):
    """An `ActiveMemtable` with a method for each way of adding. Call them only on a `draft`.

    Input has passed `input_checks`, and each meta is a JSON text. `segment/timeslices.py` describes
    the fields of the records that these methods fill in.
    """

    def add_episode(
        self, columns: Columns, meta: str, may_be_discontinuous: bool, part: EpisodePart
    ) -> int:
        """Add an episode, or the next part of one, and return the episode's id.

        Only input with a `next_obs` of the user's own `may_be_discontinuous`. `meta` is ignored for
        all parts but the first.
        """
        self.close_stage()
        schema, count = self.schema, row_count(columns)
        last_rows = np.array([count - 1])
        if may_be_discontinuous:
            breaks_after = cutting.obs_discontinuities(schema, columns)
            last_rows = np.append(breaks_after.nonzero(), last_rows)
        self._reserve_ids(count, 1)
        tail = self._tails.get(part.stream)
        continues_episode = tail.is_open
        if not continues_episode:
            episode_id = self.take_episode_ids(1)
            tail = Tail(episode_id, meta, is_open=True, previous_episode=timeslices.NOT_STREAMED)

        records = self._new_records(last_rows, columns)
        records["episode_id"] = tail.episode_id
        records["first_step"] = records["address"]
        if len(records) > 1:
            records["reward_sum"] = records["reward_sum"].cumsum()
            records["jumps"][1:] = True
        if continues_episode:
            records["first_step"] += tail.length
            records["reward_sum"] += tail.reward_sum
            records["jumps"][0] = not self._follows_tail(tail, columns)
        flagged_end = cutting.end_flags(schema, columns, slice(count - 1, count)).item()
        default_end = timeslices.FINISHED if part.is_last else timeslices.OPEN
        records["end"][-1] = end = flagged_end or default_end
        self._buffer_timeslices(columns, records, tail.meta)

        if end == timeslices.OPEN:
            new_tail = self._tail_after(records, columns, tail.meta)
            self._tails = self._tails.with_changes({part.stream: new_tail})
        elif continues_episode:
            self._tails = self._tails.with_changes({part.stream: NEW_STREAM})
        return tail.episode_id

    def add_episodes(self, columns: Columns, stops: Array, metas: Array) -> None:
        """Add finished episodes, with the same result as one `add_episode` for each.

        Episode i has the meta `metas[i]`, and its last row is `stops[i] - 1`.
        """
        self.close_stage()
        schema, count = self.schema, row_count(columns)
        last_rows = stops - 1
        if schema.has_next_obs(columns):
            breaks_after = cutting.obs_discontinuities(schema, columns)
            last_rows = np.union1d(breaks_after.nonzero()[0], last_rows)
        self._reserve_ids(count, len(stops))
        first_id = self.take_episode_ids(len(stops))

        records = self._new_records(last_rows, columns)
        # For each record, the number of its episode within this call.
        episode_numbers = stops.searchsorted(last_rows, "right")
        records["episode_id"] = first_id + episode_numbers
        records["first_step"] = records["address"] - np.append(0, stops)[episode_numbers]
        # Only a discontinuity begins a timeslice in the middle of an episode. The `reward_sum` of
        # such a timeslice has to include the episode's earlier timeslices.
        records["jumps"] = records["first_step"] > 0
        reward_sums = records["reward_sum"]
        for row in np.flatnonzero(records["jumps"]).tolist():
            reward_sums[row] = reward_sums.item(row) + reward_sums.item(row - 1)
        flagged_ends = cutting.end_flags(schema, columns, slice(0, count)).take(stops - 1)
        ends_episode = last_rows + 1 == stops[episode_numbers]
        records["end"][ends_episode] = np.maximum(flagged_ends, timeslices.FINISHED)
        self._buffer_timeslices(columns, records, metas[episode_numbers])

    def add_items(self, columns: Columns, lengths: Array, costs: Array, item_ids: Array) -> None:
        """Add items (see `items.py`), each as one finished timeslice with its id as episode id.

        Item i has the next `lengths[i]` rows, and counts as `costs[i]` against the capacity.
        """
        self._reserve_ids(row_count(columns), 0)
        records = self._new_records(lengths.cumsum() - 1, columns)
        records["episode_id"] = item_ids
        records["cost"] = costs
        records["end"] = timeslices.FINISHED
        self._buffer_timeslices(columns, records, NO_META)

    def add_rows(self, columns: Columns, stream: int) -> Array:
        """Add consecutive rows of one stream, which may span several episodes. Returns their ids.

        An end flag or a discontinuity ends an episode, as it does for staged steps. So each new
        timeslice has an episode of its own, and only the first can continue the stream's open one.
        """
        self.close_stage()
        schema, count, tail = self.schema, row_count(columns), self._tails.get(stream)
        flagged_ends = cutting.end_flags(schema, columns, slice(0, count))
        ends_timeslice = flagged_ends > 0
        if schema.has_next_obs(columns):
            ends_timeslice[:-1] |= cutting.obs_discontinuities(schema, columns)
        ends_timeslice[-1] = True
        (last_rows,) = ends_timeslice.nonzero()
        record_count = len(last_rows)
        self._reserve_ids(count, record_count)
        records = self._new_records(last_rows, columns)

        continues_episode = tail.is_open and self._follows_tail(tail, columns)
        new_episode_count = record_count - 1 if continues_episode else record_count
        self.episode_ids = self.episode_ids.after(new_episode_count)
        # The stream's episodes in order: the one before the first record's, and then each record's.
        # The new ids are at the end, and the one or two entries before them come from the tail.
        id_stop = self.episode_ids.next
        episode_chain = np.arange(id_stop - record_count - 1, id_stop)
        if continues_episode:
            episode_chain[:2] = tail.previous_episode, tail.episode_id
            records["first_step"][0] = tail.length
            records["reward_sum"][0] = tail.reward_sum + records["reward_sum"].item(0)
        else:
            episode_chain[0] = tail.episode_id
        records["previous_episode"] = episode_chain[:-1]
        records["episode_id"] = episode_chain[1:]
        records["end"] = flagged_ends.take(last_rows)

        # An open tail has the meta of its episode, and any other tail that of the next episode.
        metas = objects([NO_META] * record_count, record_count)
        if continues_episode or not tail.is_open:
            metas[0] = tail.meta
        new_tail = self._tail_after(records, columns, metas[-1])
        self._tails = self._tails.with_changes({stream: new_tail})
        self._buffer_timeslices(columns, records, metas)
        return np.arange(self.step_ids.next - count, self.step_ids.next)

    def add_step(self, step: Columns, stream: int) -> int:
        """Add a row to the stage, fill it with one step of a stream, and return the step's id.

        The step's id is fixed now, but is not stored: it follows from the row's lane and the number
        of earlier rows in that lane. `Cutter` works it out later, along with the step's episode.
        """
        grid, lane = self._extend_stage(step, stream, width=1, count=1, is_vector=False)
        arrays, row = self._staged_rows.arrays, self._staged_rows.count - 1
        for path, value in step.items():
            arrays[path][row] = value
        arrays[LANE][row] = lane
        arrays[STREAM][row] = stream
        self.added_bytes += self._staged_row_bytes
        for path in self._variable_paths:
            self.added_bytes += len(step[path])
        return int(grid.take_ids(self._staged_rows, 1, lane))

    def add_vector_step(self, columns: Columns, first_stream: int, skip: Array | None) -> Array:
        """Stage one step for each environment, but for those that the mask `skip` marks.

        Row i of `columns` belongs to environment i, whose stream is `first_stream + i`. Returns
        each row's step id, or -1 if the row was skipped.
        """
        width = row_count(columns)
        envs = np.arange(width) if skip is None else (~skip).nonzero()[0]
        count = len(envs)
        if count < width:
            columns = {path: values.take(envs, axis=0) for path, values in columns.items()}
        grid, first_lane = self._extend_stage(columns, first_stream, width, count, is_vector=True)
        arrays, stop = self._staged_rows.arrays, self._staged_rows.count
        rows = slice(stop - count, stop)
        for path, values in columns.items():
            arrays[path][rows] = values
        arrays[LANE][rows] = lanes = envs + first_lane if first_lane else envs
        arrays[STREAM][rows] = envs + first_stream if first_stream else envs
        self.added_bytes += count * self._staged_row_bytes + self._variable_bytes(columns)
        ids: Array = grid.take_ids(self._staged_rows, count, lanes)
        if count == width:
            return ids
        ids_by_env = np.full(width, -1)
        ids_by_env[envs] = ids
        return ids_by_env

    def end_episodes(self, streams: Sequence[int], next_meta: str | None) -> None:
        """Finish each stream's open episode, if it has one, and give its next episode `next_meta`.

        With None, a meta that is already waiting for the next episode stays.
        """
        for stream in streams:
            self._end_episode(stream, next_meta)

    def _end_episode(self, stream: int, next_meta: str | None) -> None:
        if (row := self._last_staged_row(stream)) is not None:
            # The ending takes effect when the stage is cut into timeslices.
            self._endings = endings = self._endings.extended(1)
            endings.arrays[ENDED_ROW][endings.count - 1] = row
            endings.arrays[NEXT_META][endings.count - 1] = next_meta
            return
        tail = self._tails.get(stream)
        if tail.is_open and not tail.length:
            # A rebase opened this episode in place of one that is gone. It has no steps to finish.
            tail = NEW_STREAM
        elif tail.is_open:
            self.finish_episode(tail)
            tail = Tail(tail.episode_id)
        elif next_meta in (None, tail.meta):
            return
        self._tails = self._tails.with_changes({stream: tail._replace(meta=next_meta or NO_META)})

    def finish_episode(self, tail: Tail) -> None:
        """Mark the open episode of `tail` as finished, by buffering a record that has no steps."""
        record = timeslices.blank(1)
        record["first_id"] = self.step_ids.next
        record["episode_id"] = tail.episode_id
        record["previous_episode"] = tail.previous_episode
        record["first_step"] = tail.length
        record["reward_sum"] = tail.reward_sum
        record["end"] = timeslices.FINISHED
        no_rows = {path: column.layout.empty(0) for path, column in self.schema.columns.items()}
        self._buffer_timeslices(no_rows, record, tail.meta)

    def _new_records(self, last_rows: Array, columns: Columns) -> Array:
        """Return records that divide `columns` into timeslices ending at `last_rows`.

        This hands out the rows' step ids, which must be reserved, and counts their bytes. In each
        record, `address` is its first row, `slice_address` is its last row, and `reward_sum` covers
        only its own rows. The caller fills in all that concerns the episode.
        """
        count = last_rows.item(-1) + 1
        records = timeslices.blank(len(last_rows))
        first_rows, stops = records["address"], last_rows + 1
        first_rows[1:] = stops[:-1]
        records["slice_address"] = last_rows
        records["length"] = stops - first_rows
        records["first_id"] = first_rows + self.step_ids.next
        records["has_next_obs"] = self.schema.has_next_obs(columns)
        cutting.add_rewards(self.schema, columns, slice(count), records)
        self.step_ids = self.step_ids.after(count)
        self.added_bytes += count * self._step_bytes + self._variable_bytes(columns)
        return records

    def _follows_tail(self, tail: Tail, columns: Columns) -> bool:
        """Whether the first row's `obs` equals the tail's `next_obs`, or that is not known."""
        obs = [columns[path] for path in self.schema.obs]
        return not tail.next_obs or bool(tail.next_obs == exact_rows(obs, _FIRST_ROW)[0])

    def _tail_after(self, records: Array, columns: Columns, meta: str) -> Tail:
        """Return a stream's tail after `records`, the last of which ends with `columns`."""
        # As a dict of Python values, which are quicker to read than the fields of a NumPy record.
        last = dict(zip(timeslices.RECORD.names or (), records.item(-1), strict=True))
        if last["end"]:
            return Tail(last["episode_id"])
        next_obs = [
            columns[column.path]
            for column in self.schema.next_obs.values()
            if column.path in columns
        ]
        return Tail(
            last["episode_id"],
            meta,
            is_open=True,
            length=last["first_step"] + last["length"],
            reward_sum=last["reward_sum"],
            previous_episode=last["previous_episode"],
            next_obs=exact_rows(next_obs, _LAST_ROW)[0],
        )

    def _variable_bytes(self, columns: Columns) -> int:
        """Return the size of the values in the columns whose rows vary in size."""
        paths = self._variable_paths
        return sum([raw_size(columns[path]) for path in paths]) if paths else 0
