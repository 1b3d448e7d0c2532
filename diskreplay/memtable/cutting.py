"""Cuts the rows of a stage into timeslices, and gives new episodes their ids.

The writer cuts a whole stage at once when it closes the stage. A reader of the same handle cuts the
rows for itself, a few at a time as they arrive. Both use `Cutter`, so they agree on every id.

Within a lane, a new episode begins after a row with an end flag, after an explicit ending, and at
a discontinuity: a row whose `obs` is not the `next_obs` of the row before. Take two new streams, in
lanes of length 4, where row 2 terminates its episode:

    row           0  1  2  3  4
    lane          0  1  0  1  0
    terminateds   .  .  x  .  .

A step's *cell* is its id less the stage's first id, so step k of lane n has the cell
`n * lane_length + k`:

    cell          0  4  1  5  2

A timeslice begins at each lane's first new row, and at each new episode. That gives three records,
which are returned in the order of their first rows:

    rows   episode   previous_episode   cell      length   slice_address   end
    0, 2   0         FIRST_ON_STREAM    0         2        2               TERMINATED
    1, 3   1         FIRST_ON_STREAM    4         2        3               OPEN
    4      2         0                  2         1        4               OPEN

A record's `address` is `STAGED_STEPS` plus its first step's cell. Its `slice_address` is the last
step's row, which has the `next_obs` that ends the timeslice. If row 5 then arrives in lane 1, the
next call returns one more record of episode 1, with `first_step` 2, at the cell 6.
"""

from typing import NamedTuple

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array, grown, objects
from diskreplay.memtable.buffer import STAGED_STEPS
from diskreplay.memtable.stage import ENDED_ROW, LANE, NEXT_META, STREAM, LaneGrid, Stage
from diskreplay.memtable.tails import NEW_STREAM, NO_META, TAIL, Tail, exact_rows
from diskreplay.segment import timeslices
from diskreplay.segment.schema import Columns, Schema, row_count
from diskreplay.segment.timeslices import FINISHED, OPEN, TERMINATED

_NO_RECORDS = timeslices.blank(0)


class CutTimeslices(NamedTuple):
    """The timeslices that one call of `Cutter.advance` has cut.

    Attributes:
        records: Their records, in the order of their first rows. A record's `slice_address` is its
            last row in the stage.
        metas: The JSON meta of each record's episode, or just `NO_META` if none has one.
        rows: The stage rows of the first record's steps, then the second record's, and so on. In
            the example above they are [0, 2, 1, 3, 4]. None means the new rows in their own order.
        closings: Records without steps. Each finishes an episode whose last row an earlier call has
            cut, and that an explicit ending has ended since. Use only their `episode_id`, `length`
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
        # For each leaf, its keys in `Stage.rows` as `next_obs` and as `obs`, if the stage has both.
        next_obs = grid.schema.next_obs if grid.has_next_obs else {}
        self._obs_paths = [(next_column.path, path) for path, next_column in next_obs.items()]
        # The last record that was cut from each lane. Its length is 0 until the lane has had a row.
        self._latest_by_lane = _NO_RECORDS
        self._started_lane_count = 0
        # The metas of the episodes that have one. Most episodes have no entry.
        self._meta_by_episode: dict[int, str] = {}
        # The metas of episodes that have not begun yet, by the row after which they will begin in
        # their lane. For a lane without rows, the key is `-1 - lane`.
        self._next_meta_by_row: dict[int, str] = {}

    def advance(self, stage: Stage) -> CutTimeslices:
        """Cut the rows, and apply the endings, that are new since the last call."""
        grid, columns = self.grid, stage.rows.arrays
        start, stop = self.row_count, stage.rows.count
        new_rows = slice(start, stop)
        ends = end_flags(grid.schema, columns, new_rows)
        closings = _NO_RECORDS
        if stage.endings.count > self._endings_applied:
            closings = self._apply_endings(stage, ends)
        self.row_count = stop
        if start == stop:
            return CutTimeslices(_NO_RECORDS, NO_META, None, closings)

        lanes = columns[LANE][new_rows]
        if self._started_lane_count < grid.lane_count:
            self._start_lanes(stage, start, lanes)
        latest = self._latest_by_lane
        leaves = [(columns[next_path], columns[path]) for next_path, path in self._obs_paths]
        is_discontinuity = kernels.lane_discontinuities(latest, lanes, start, leaves)
        # Episode ids go in the order of adding, so they do not depend on how the rows are divided
        # among calls.
        first_episode_id = grid.first_episode_id + self.episode_count
        records, record_lanes, step_rows, rows_before_episodes = kernels.cut_lanes(
            latest, lanes, start, ends, is_discontinuity, first_episode_id
        )
        self.episode_count += len(rows_before_episodes)
        if self._next_meta_by_row:
            for episode_id, row in enumerate(rows_before_episodes.tolist(), first_episode_id):
                if row in self._next_meta_by_row:
                    self._meta_by_episode[episode_id] = self._next_meta_by_row.pop(row)
        add_rewards(grid.schema, columns, new_rows if step_rows is None else step_rows, records)
        # Where a lane has several records, the last one stays.
        latest.put(record_lanes, records)
        return CutTimeslices(records, self._metas_of(records), step_rows, closings)

    def advance_by_one(self, stage: Stage) -> float | None:
        """A fast path of `advance`, for the usual turn of an online loop: one add, then one read.

        It applies if the stage has one lane, and the only change is one row that continues the open
        episode and does not end it. Then the lane's latest record grows by that step, and the
        episode's new `reward_sum` is returned. Otherwise nothing changes, the result is None, and
        the caller must call `advance`.
        """
        row, grid, columns = self.row_count, self.grid, stage.rows.arrays
        is_only_change = (
            stage.rows.count == row + 1 and stage.endings.count == self._endings_applied
        )
        if not (row and is_only_change and grid.lane_count == 1):
            return None
        schema, latest = grid.schema, self._latest_by_lane
        if latest["end"].item(0) != OPEN:
            return None
        for path in (schema.terminateds, schema.truncateds):
            if path is not None and columns[path].item(row):
                return None
        for next_path, path in self._obs_paths:
            # For text this compares pointers. If they differ, `advance` compares the values.
            if (
                columns[next_path][row - 1 : row].tobytes()
                != columns[path][row : row + 1].tobytes()
            ):
                return None
        # A field of the array is quicker to change than a field of its record.
        lengths, reward_sums = latest["length"], latest["reward_sum"]
        reward_sum: float = reward_sums.item(0)
        if schema.rewards is not None:
            reward_sum += sum(columns[schema.rewards][row : row + 1].ravel().tolist())
        lengths[0] = lengths.item(0) + 1
        latest["slice_address"][0], reward_sums[0] = row, reward_sum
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
        next_obs = [columns[next_path] for next_path, _ in self._obs_paths]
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

    def _apply_endings(self, stage: Stage, ends: Array) -> Array:
        """Apply the stage's new explicit endings, and note the metas that they give.

        An ending at a new row is marked in `ends`, which has an entry for each new row. An ending
        at a row that was cut before needs a record without steps, and those records are returned.
        """
        closings = [_NO_RECORDS]
        endings, new = stage.endings.arrays, slice(self._endings_applied, stage.endings.count)
        for row, next_meta in zip(
            endings[ENDED_ROW][new].tolist(), endings[NEXT_META][new].tolist(), strict=True
        ):
            if next_meta is not None:
                self._next_meta_by_row[row] = next_meta
            if row >= self.row_count:
                ends[row - self.row_count] = ends.item(row - self.row_count) or FINISHED
                continue
            lane = stage.rows.arrays[LANE].item(row)  # An earlier call has cut the row.
            if self._latest_by_lane["end"][lane] == OPEN:
                self._latest_by_lane["end"][lane] = FINISHED
                closings.append(self._latest_by_lane[lane : lane + 1].copy())
                closings[-1]["length"] = 0
        self._endings_applied = stage.endings.count
        return timeslices.joined(closings)

    def _start_lanes(self, stage: Stage, start: int, lanes: Array) -> None:
        """Give a latest record to the lanes whose first rows are among those from `start` on.

        That record is a stand-in of length 0, which is made from the stream's tail. It lies at the
        lane's first cell, has `-1 - lane` as its last row, and is `OPEN` only if the lane's first
        row continues the tail's episode. The tail's meta is noted too.
        """
        grid, columns = self.grid, stage.rows.arrays
        self._latest_by_lane = grown(self._latest_by_lane, grid.lane_count)
        (unstarted,) = (self._latest_by_lane["length"][lanes] == 0).nonzero()
        if not len(unstarted):
            return
        # Where a lane has several rows, the one that is assigned last stays.
        first_by_lane = np.full(grid.lane_count, -1)
        first_by_lane[lanes[unstarted[::-1]]] = unstarted[::-1]
        (new_lanes,) = (first_by_lane >= 0).nonzero()
        first_rows = start + first_by_lane[new_lanes]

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
        stand_ins = timeslices.blank(len(new_lanes))
        for name in ("episode_id", "reward_sum", "previous_episode"):
            stand_ins[name] = tails[name]
        stand_ins["first_step"] = tails["length"]
        stand_ins["end"] = np.where(tails["is_open"] & obs_follows, OPEN, FINISHED)
        first_cells = new_lanes * grid.lane_length
        stand_ins["address"] = first_cells + STAGED_STEPS
        stand_ins["slice_address"] = -1 - new_lanes
        stand_ins["has_next_obs"] = grid.has_next_obs
        stand_ins["first_id"] = first_cells + grid.first_step_id
        self._latest_by_lane.put(new_lanes, stand_ins)
        self._started_lane_count += len(new_lanes)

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
        if path is not None and len(flagged := columns[path][rows].nonzero()[0]):
            ends[flagged] = end
    return ends


def obs_discontinuities(schema: Schema, columns: Columns) -> Array:
    """For each row but the last, whether its `next_obs` is not the following row's `obs`.

    A difference in any bit of any leaf counts. `columns` must have `next_obs`.
    """
    rows = np.arange(row_count(columns))
    differs = np.zeros(len(rows) - 1, bool)
    for path, next_column in schema.next_obs.items():
        next_obs, obs = map(np.ascontiguousarray, (columns[next_column.path], columns[path]))
        differs |= kernels.rows_differ(next_obs, rows[:-1], obs, rows[1:])
    return differs


def add_rewards(schema: Schema, columns: Columns, rows: slice | Array, records: Array) -> None:
    """Add the rewards of each record's steps to its `reward_sum`, in place.

    `rows` selects the first record's steps from `columns`, then the second record's, and so on. A
    reward that is a vector counts with the sum of its elements.
    """
    if schema.rewards is None:
        return
    sums = columns[schema.rewards][rows]
    if len(sums) > len(records) or sums.ndim > 1:
        lengths = records["length"]
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(sums, np.add.accumulate(lengths) - lengths, dtype=np.float64)
            if sums.ndim > 1:
                sums = sums.reshape(len(sums), -1).sum(axis=1)
    kernels.add_reward_sums(records, sums)
