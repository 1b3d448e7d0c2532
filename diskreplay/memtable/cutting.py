"""Cuts the rows of a stage into timeslices, and gives new episodes their ids.

The writer cuts a whole stage at once when it closes the stage. A reader of the same handle cuts the
rows for itself, a few at a time as they arrive. Both use `Cutter`, so they agree on every id.

Within a lane, a new episode begins after a row with an end flag, after an `ExplicitEnding`, and at
a discontinuity: a row whose `obs` is not the `next_obs` of the row before. Take two new streams, in
lanes of length 4, where row 2 terminates its episode:

    row           0  1  2  3  4
    lane          0  1  0  1  0
    terminateds   .  .  x  .  .

The rows are sorted by lane. An index into that order is a *place*, and the first place of each lane
is the lane's *head*. A step's *cell* is its id less the stage's first id, so step k of lane n has
the cell `n * lane_length + k`:

    place            0  1  2  3  4
    row              0  2  4  1  3
    cell             0  1  2  4  5
    is a head        x  .  .  x  .
    begins episode   x  .  x  x  .

A timeslice begins at each head and at each new episode. That gives three records, which are
returned in the order of their first rows:

    rows   episode   previous_episode   address   length   slice_address   end
    0, 2   0         FIRST_ON_STREAM    0         2        2               TERMINATED
    1, 3   1         FIRST_ON_STREAM    4         2        3               OPEN
    4      2         0                  2         1        4               OPEN

In these records, `address` is the first step's cell, and `slice_address` is the last step's row,
which has the `next_obs` that ends the timeslice. If row 5 then arrives in lane 1, the next call
returns one more record of episode 1, with `first_step` 2 and `address` 6.
"""

from typing import NamedTuple

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array, grown, objects
from diskreplay.kernels import spread
from diskreplay.memtable.stage import LANE, STREAM, LaneGrid, Stage
from diskreplay.memtable.tails import NEW_STREAM, NO_META, TAIL, Tail, exact_rows
from diskreplay.segment import timeslices
from diskreplay.segment.schema import Columns, Schema
from diskreplay.segment.timeslices import FINISHED, OPEN, TERMINATED, as_bytes

_NO_RECORDS = timeslices.blank(0)
# The heads of a stage with one lane.
_FIRST_PLACE = np.zeros(1, np.int64)


class CutTimeslices(NamedTuple):
    """The timeslices that one call of `Cutter.advance` has cut.

    Attributes:
        records: Their records, in the order of their first rows. A record's `address` is its first
            cell, and its `slice_address` is its last row in the stage.
        metas: The JSON meta of each record's episode, or a single string that holds for all.
        rows: The stage rows of the first record's steps, then the second record's, and so on. In
            the example above they are [0, 2, 1, 3, 4]. None means the new rows in their own order.
        closings: Records without steps. Each finishes an episode whose last row an earlier call has
            cut, and that an `ExplicitEnding` has ended since. Use only their `episode_id`, `length`
            and `end`: the other fields are left over from the episode's last record.
    """

    records: Array
    metas: Array | str
    rows: Array | None
    closings: Array


class Cutter:
    """Cuts one growing stage. Each call goes on where the last one stopped.

    However the rows are divided among calls, the steps and episodes get the same ids.

    Attributes:
        grid: The grid of the stage. Every snapshot that is passed in must have this grid.
        row_count: How many rows were cut so far.
        episode_count: How many episodes began in those rows, and so how many ids they took.
    """

    def __init__(self, grid: LaneGrid) -> None:
        self.grid = grid
        self.row_count = self.episode_count = 0
        self._endings_applied = 0
        # The last record that was cut from each lane. Its length is 0 until the lane has had a row.
        self._latest_by_lane = _NO_RECORDS
        # The metas of the episodes that have one. Most episodes have no entry.
        self._meta_by_episode: dict[int, str] = {}
        # The metas of episodes that have not begun yet, by the row after which they will begin in
        # their lane. For a lane without rows, the key is `-1 - lane`.
        self._next_meta_by_row: dict[int, str] = {}

    def advance(self, stage: Stage) -> CutTimeslices:
        """Cut the rows, and apply the endings, that are new since the last call."""
        start, columns = self.row_count, stage.rows.arrays
        new_rows = slice(start, stage.rows.count)
        ends = end_flags(self.grid.schema, columns, new_rows)
        closings = self._apply_endings(stage, ends)
        self.row_count = stage.rows.count
        if not len(ends):
            return CutTimeslices(_NO_RECORDS, NO_META, None, closings)

        # 1. Sort the new rows by lane. Place p holds the row `start + order[p]`, and `order` is
        # None if the rows are sorted already. From here on, `ends` is indexed by place.
        order: Array | None = None
        heads = _FIRST_PLACE
        if self.grid.lane_count > 1:
            order, heads = _sort_by_lane(columns[LANE][new_rows])
            ends = ends if order is None else ends.take(order)

        def rows_at(places: Array) -> Array:
            return start + (places if order is None else order.take(places))

        # 2. Find the places that begin an episode: those after an end, and the discontinuities.
        # What comes before a head is not the place before it, but its lane's previous record.
        # `OPEN` is 0, so any other end becomes True.
        head_rows = rows_at(heads)
        before_heads = self._records_before(stage, head_rows)
        begins_episode = np.empty(len(ends), bool)
        begins_episode[1:] = ends[:-1]
        begins_episode[heads] = before_heads["end"]
        if self.grid.has_next_obs:
            # These arrays go by row and not by place, so that observations are read in the order
            # in which they lie in memory. A lane's very first row has a negative previous row;
            # `_records_before` has compared it with its stream's tail.
            rows = np.arange(new_rows.start, new_rows.stop)
            previous_rows = rows - 1
            if order is not None:
                previous_rows[order[1:]] = start + order[:-1]
            previous_rows[head_rows - start] = before_heads["slice_address"]
            is_discontinuity = obs_discontinuities(
                self.grid.schema, columns, np.maximum(previous_rows, 0), rows
            ) & (previous_rows >= 0)
            begins_episode |= is_discontinuity if order is None else is_discontinuity.take(order)

        # 3. Make a record for each timeslice, at first as if it continued its lane's episode.
        records, first_places, last_places = _split_lanes(before_heads, heads, begins_episode)
        first_rows = head_rows if first_places is heads else rows_at(first_places)
        records["first_id"] = records["address"] + self.grid.first_step_id
        records["end"] = ends.take(last_places)
        records["slice_address"] = rows_at(last_places)

        # 4. Correct the records that begin an episode. Episode ids go in the order of adding, so
        # they do not depend on how the rows are divided among calls.
        (beginning,) = begins_episode.take(first_places).nonzero()
        if len(beginning):
            beginning = beginning[first_rows[beginning].argsort()]
            head_indexes = heads.searchsorted(first_places[beginning])
            is_head = heads.take(head_indexes, mode="clip") == first_places[beginning]
            self._assign_new_episodes(
                records, beginning, is_head, before_heads.take(head_indexes[is_head])
            )
        add_rewards(
            self.grid.schema, columns, new_rows if order is None else start + order, records
        )
        # Where a lane has several records, NumPy keeps the last one that is assigned.
        as_bytes(self._latest_by_lane)[columns[LANE].take(first_rows)] = as_bytes(records)

        # 5. Put the records into the order of their first rows.
        step_rows = None
        if order is not None:
            oldest_first = first_rows.argsort()
            records = records.take(oldest_first)
            step_rows = rows_at(spread(first_places.take(oldest_first), records["length"]))
        return CutTimeslices(records, self._metas_of(records), step_rows, closings)

    def advance_by_one(self, stage: Stage) -> float | None:
        """A fast path of `advance`, for the usual turn of an online loop: one add, then one read.

        It applies if the stage has one lane, and the only change is one row that continues the open
        episode and does not end it. Then the lane's latest record grows by that step, and the
        episode's new `reward_sum` is returned. Otherwise nothing changes, the result is None, and
        the caller must call `advance`.
        """
        row, grid, columns = self.row_count, self.grid, stage.rows.arrays
        is_only_change = stage.rows.count == row + 1 and len(stage.endings) == self._endings_applied
        if not (row and is_only_change and grid.lane_count == 1):
            return None
        if self._latest_by_lane["end"].item(0) != OPEN:
            return None
        schema = grid.schema
        record = self._latest_by_lane[0]  # A view, so assigning to its fields changes the array.
        for path in (schema.terminateds, schema.truncateds):
            if path is not None and columns[path].item(row):
                return None
        if grid.has_next_obs:
            for path, next_column in schema.next_obs.items():
                expected_obs = columns[next_column.path][row - 1 : row]
                # For text this compares pointers. If they differ, `advance` compares the values.
                if expected_obs.tobytes() != columns[path][row : row + 1].tobytes():
                    return None
        reward_sum = float(record["reward_sum"])
        if schema.rewards is not None:
            reward_sum += sum(columns[schema.rewards][row : row + 1].ravel().tolist())
        record["length"] += 1
        record["slice_address"] = row
        record["reward_sum"] = reward_sum
        self.row_count = row + 1
        return reward_sum

    def tails(self, stage: Stage) -> tuple[Array, Array]:
        """Return the streams of the rows that were cut, and an array of their tails after those."""
        columns = stage.rows.arrays
        records = self._latest_by_lane.compress(self._latest_by_lane["length"])
        last_rows, is_open = records["slice_address"], records["end"] == OPEN
        tails = np.array([NEW_STREAM], TAIL).repeat(len(records))
        tails["episode_id"], tails["is_open"] = records["episode_id"], is_open
        open_records = records.compress(is_open)
        next_obs = [columns[path] for path in self._next_obs_paths()]
        tails["next_obs"][is_open] = exact_rows(next_obs, open_records["slice_address"])
        tails["length"][is_open] = open_records["first_step"] + open_records["length"]
        for name in ("reward_sum", "previous_episode"):
            tails[name][is_open] = open_records[name]
        tails["meta"][is_open] = self._metas_of(open_records)
        if self._next_meta_by_row:
            ended_rows = last_rows[~is_open].tolist()
            tails["meta"][~is_open] = [
                self._next_meta_by_row.get(row, NO_META) for row in ended_rows
            ]
        return columns[STREAM].take(last_rows), tails

    def _next_obs_paths(self) -> list[str]:
        """Return the keys in `Stage.rows` of the leaves of `next_obs`, if the stage has them."""
        next_obs = self.grid.schema.next_obs if self.grid.has_next_obs else {}
        return [column.path for column in next_obs.values()]

    def _apply_endings(self, stage: Stage, ends: Array) -> Array:
        """Apply the stage's new explicit endings, and note the metas that they give.

        An ending at a new row is marked in `ends`, which has an entry for each new row. An ending
        at a row that was cut before needs a record without steps, and those records are returned.
        """
        closings = [_NO_RECORDS]
        for row, next_meta in stage.endings[self._endings_applied :]:
            if next_meta is not None:
                self._next_meta_by_row[row] = next_meta
            lane = stage.rows.arrays[LANE].item(row)
            if row >= self.row_count:
                ends[row - self.row_count] = max(ends[row - self.row_count], FINISHED)
            elif self._latest_by_lane["end"][lane] == OPEN:  # An earlier call has cut the row.
                self._latest_by_lane["end"][lane] = FINISHED
                closings.append(self._latest_by_lane[lane : lane + 1].copy())
                closings[-1]["length"] = 0
        self._endings_applied = len(stage.endings)
        return timeslices.joined(closings)

    def _records_before(self, stage: Stage, head_rows: Array) -> Array:
        """Return, for each of these rows, the latest record of its lane.

        A lane that has had no row gets a stand-in of length 0, which is made from its stream's
        tail. The stand-in lies at the lane's first cell, has `-1 - lane` as its last row, and is
        `OPEN` only if the lane's first row continues the tail's episode. The tail's meta is noted
        too.
        """
        grid, columns = self.grid, stage.rows.arrays
        self._latest_by_lane = grown(self._latest_by_lane, grid.lane_count)
        lanes = columns[LANE].take(head_rows)
        records = self._latest_by_lane.take(lanes)
        (unused,) = (records["length"] == 0).nonzero()
        if not len(unused):
            return records

        new_lanes, first_rows = lanes[unused], head_rows[unused]
        tails = stage.tails.take(columns[STREAM].take(first_rows))
        first_obs = exact_rows([columns[path] for path in grid.schema.obs], first_rows)
        # An unknown `next_obs` is empty, and any observation may follow it.
        obs_follows = ~tails["next_obs"].astype(bool) | (tails["next_obs"] == first_obs)
        for index in np.flatnonzero(tails["meta"] != NO_META).tolist():
            tail = Tail(*tails.item(index))
            if tail.is_open:
                self._meta_by_episode[tail.episode_id] = tail.meta
            else:
                self._next_meta_by_row[-1 - new_lanes.item(index)] = tail.meta
        stand_ins = timeslices.blank(len(unused))
        for name in ("episode_id", "reward_sum", "previous_episode"):
            stand_ins[name] = tails[name]
        stand_ins["first_step"] = tails["length"]
        stand_ins["end"] = np.where(tails["is_open"] & obs_follows, OPEN, FINISHED)
        stand_ins["address"] = new_lanes * grid.lane_length
        stand_ins["slice_address"] = -1 - new_lanes
        stand_ins["has_next_obs"] = grid.has_next_obs
        as_bytes(records)[unused] = as_bytes(stand_ins)
        return records

    def _assign_new_episodes(
        self, records: Array, beginning: Array, is_head: Array, before_heads: Array
    ) -> None:
        """Give each record that begins an episode its id, its previous episode and its meta.

        Args:
            records: All new records, sorted by lane and then by time. They are changed in place.
            beginning: The indexes of the records that begin an episode, in the order of adding.
            is_head: For each of `beginning`, whether it is the first new record of its lane. Any
                other record's predecessor in its lane is the one before it in `records`.
            before_heads: The predecessors of the records that `is_head` marks, in their order.
        """
        ids = self.grid.first_episode_id + self.episode_count + np.arange(len(beginning))
        self.episode_count += len(beginning)
        records["episode_id"][beginning] = ids
        records["first_step"][beginning] = 0
        records["reward_sum"][beginning] = 0
        previous_ids = records["episode_id"].take(beginning - 1)
        previous_ids[is_head] = before_heads["episode_id"]
        records["previous_episode"][beginning] = previous_ids
        if self._next_meta_by_row:
            previous_rows = records["slice_address"].take(beginning - 1)
            previous_rows[is_head] = before_heads["slice_address"]
            for episode_id, row in zip(ids.tolist(), previous_rows.tolist(), strict=True):
                if row in self._next_meta_by_row:
                    self._meta_by_episode[episode_id] = self._next_meta_by_row.pop(row)

    def _metas_of(self, records: Array) -> Array | str:
        """Return the meta of each record's episode, or just `NO_META` if no episode has a meta."""
        if not self._meta_by_episode:
            return NO_META
        ids = records["episode_id"].tolist()
        return objects(
            (self._meta_by_episode.get(episode_id, NO_META) for episode_id in ids), len(ids)
        )


def end_flags(schema: Schema, columns: Columns, rows: slice) -> Array:
    """Return what each row's flags say of its episode: `OPEN`, `FINISHED` or `TERMINATED`.

    A row that is both truncated and terminated counts as terminated.
    """
    ends = np.zeros(rows.stop - rows.start, np.uint8)
    for path, end in ((schema.truncateds, FINISHED), (schema.terminateds, TERMINATED)):
        if path is not None:
            ends[columns[path][rows].reshape(-1).nonzero()] = end
    return ends


def obs_discontinuities(
    schema: Schema, columns: Columns, rows_before: Array, rows_after: Array
) -> Array:
    """For each pair of rows, whether the later row's `obs` is not the earlier row's `next_obs`.

    A difference in any bit of any leaf counts. `columns` must have `next_obs`.
    """
    differs = np.zeros(len(rows_after), bool)
    for path, next_column in schema.next_obs.items():
        next_obs, obs = map(np.ascontiguousarray, (columns[next_column.path], columns[path]))
        differs |= kernels.rows_differ(next_obs, rows_before, obs, rows_after)
    return differs


def add_rewards(schema: Schema, columns: Columns, rows: slice | Array, records: Array) -> None:
    """Add the rewards of each record's steps to its `reward_sum`, in place.

    `rows` selects the first record's steps from `columns`, then the second record's, and so on. A
    reward that is a vector counts with the sum of its elements.
    """
    if schema.rewards is not None:
        rewards, lengths = columns[schema.rewards][rows], records["length"]
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(rewards, lengths.cumsum() - lengths, dtype=np.float64)
            records["reward_sum"] += sums.reshape(len(sums), -1).sum(axis=1)


def _split_lanes(
    before_heads: Array, heads: Array, begins_episode: Array
) -> tuple[Array, Array, Array]:
    """Split the places into timeslices: one begins at each head, and one at each new episode.

    Returns their records, their first places and their last places. Each record is a copy of its
    lane's record in `before_heads`, moved on past that record's steps, with its own `address` and
    `length`. The caller sets the other fields where they differ.
    """
    # Usually each lane has one new row, as after one add. Then each head is a timeslice.
    records = as_bytes(before_heads).copy().view(before_heads.dtype)
    first_places = last_places = heads
    if len(heads) < len(begins_episode):
        begins_timeslice = begins_episode.copy()
        begins_timeslice[heads] = True
        (first_places,) = begins_timeslice.nonzero()
        last_places = np.append(first_places[1:], len(begins_episode)) - 1
        head_indexes = heads.searchsorted(first_places, "right") - 1
        records = before_heads.take(head_indexes)
        records["address"] += first_places - heads.take(head_indexes)
    records["address"] += records["length"]
    records["first_step"] += records["length"]
    records["length"] = 1 if last_places is first_places else last_places - first_places + 1
    return records, first_places, last_places


def _sort_by_lane(lanes: Array) -> tuple[Array | None, Array]:
    """Return the order that sorts rows stably by their `lanes`, and each lane's head.

    The order is None if the lanes rise strictly, as after one vector step. Then every row is a
    head.
    """
    if not np.count_nonzero(lanes[1:] <= lanes[:-1]):
        return None, np.arange(len(lanes))
    _, edges, order, _ = kernels.group(lanes, np.arange(len(lanes)), 0)
    return order, edges[:-1]
