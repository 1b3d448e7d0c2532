"""Cuts a stage into timeslices: the writer all at once, and a reader as the rows arrive."""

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
_FIRST_PLACE = np.zeros(1, np.int64)


class CutTimeslices(NamedTuple):
    """The records of some rows of a stage, in the order of their first rows.

    A record's `address` is its first cell, and its `slice_address` its last row.
    """

    records: Array
    # One for each record, or one for all.
    metas: Array | str
    # The rows of the records' steps, joined; None if that is the order of adding.
    rows: Array | None
    # Records without steps, which finish episodes of earlier cuts.
    closings: Array


class Cutter:
    """Follows one stage. However its rows are divided among calls, the steps get the same ids."""

    def __init__(self, grid: LaneGrid) -> None:
        self.grid = grid
        self.row_count = self.episode_count = 0
        self._ending_count = 0
        # Each lane's latest record. Its length is 0 until the lane has had a row.
        self._latest = _NO_RECORDS
        # Both hold only metas that are not empty: by episode id, and by the row that they follow.
        # Before a lane's first row comes the row `-1 - lane`.
        self._metas: dict[int, str] = {}
        self._next_metas: dict[int, str] = {}

    def advance(self, stage: Stage) -> CutTimeslices:
        """Cut the rows that are new since the last call."""
        start, columns = self.row_count, stage.rows.arrays
        rows = slice(start, stage.rows.count)
        ends = end_flags(self.grid.schema, columns, rows)
        closings = self._apply_endings(stage, ends)
        self.row_count = stage.rows.count
        if not len(ends):
            return CutTimeslices(_NO_RECORDS, NO_META, None, closings)

        # A *place* indexes the new rows, sorted by lane and then by time. Rows in the lanes
        # [0, 1, 0, 1, 0] have the `order` [0, 2, 4, 1, 3]. Each lane's first place is in `heads`.
        order: Array | None = None
        heads = _FIRST_PLACE
        if self.grid.lane_count > 1:
            order, heads = _sort_by_lane(columns[LANE][rows])
            ends = ends if order is None else ends.take(order)

        def rows_at(places: Array) -> Array:
            return start + (places if order is None else order.take(places))

        head_rows = rows_at(heads)
        latest = self._latest_records(stage, head_rows)
        begins = np.empty(len(ends), bool)
        begins[1:], begins[heads] = ends[:-1], latest["end"]
        if self.grid.has_next_obs:
            # By row, which is the order in memory: the one before it in its lane, if any.
            own = np.arange(rows.start, rows.stop)
            before = own - 1
            if order is not None:
                before[order[1:]] = start + order[:-1]
            before[head_rows - start] = latest["slice_address"]
            jumps = obs_discontinuities(self.grid.schema, columns, np.maximum(before, 0), own) & (
                before >= 0
            )
            begins |= jumps if order is None else jumps.take(order)
        records, firsts, lasts = _continue_lanes(latest, heads, begins)
        first_rows = head_rows if firsts is heads else rows_at(firsts)
        records["first_id"] = records["address"] + self.grid.first_step_id
        records["end"], records["slice_address"] = ends.take(lasts), rows_at(lasts)
        if len(new := begins.take(firsts).nonzero()[0]):
            new = new[first_rows[new].argsort()]
            places = heads.searchsorted(firsts[new])
            is_head = heads.take(places, mode="clip") == firsts[new]
            self._begin_episodes(records, new, is_head, latest.take(places[is_head]))
        add_rewards(self.grid.schema, columns, rows if order is None else start + order, records)
        # Where a lane has several records, the last assignment wins.
        as_bytes(self._latest)[columns[LANE].take(first_rows)] = as_bytes(records)

        step_rows = None
        if order is not None:
            by_age = first_rows.argsort()
            records = records.take(by_age)
            step_rows = rows_at(spread(firsts.take(by_age), records["length"]))
        return CutTimeslices(records, self._metas_of(records), step_rows, closings)

    def advance_by_one(self, stage: Stage) -> float | None:
        """`advance`, if all that is new is one step inside the episode of the only lane.

        That is each turn of an online loop. Returns the episode's `reward_sum`; or None, having
        changed nothing.
        """
        row, grid, columns = self.row_count, self.grid, stage.rows.arrays
        is_alone = stage.rows.count == row + 1 and len(stage.endings) == self._ending_count
        if not (row and is_alone and grid.lane_count == 1 and self._latest["end"].item(0) == OPEN):
            return None
        schema, latest = grid.schema, self._latest[0]
        for path in (schema.terminateds, schema.truncateds):
            if path is not None and columns[path].item(row):
                return None
        for path, next_column in schema.next_obs.items() if grid.has_next_obs else ():
            led_to, obs = columns[next_column.path][row - 1 : row], columns[path][row : row + 1]
            if led_to.tobytes() != obs.tobytes():  # For text, `advance` takes a closer look.
                return None
        reward_sum = float(latest["reward_sum"])
        if schema.rewards is not None:
            reward_sum += sum(columns[schema.rewards][row : row + 1].ravel().tolist())
        latest["length"] += 1
        latest["slice_address"], latest["reward_sum"], self.row_count = row, reward_sum, row + 1
        return reward_sum

    def tails(self, stage: Stage) -> tuple[Array, Array]:
        """The streams that have had a row, and where each stands."""
        columns, records = stage.rows.arrays, self._latest.compress(self._latest["length"])
        rows, is_open = records["slice_address"], records["end"] == OPEN
        tails = np.array([NEW_STREAM], TAIL).repeat(len(records))
        tails["episode_id"], tails["is_open"] = records["episode_id"], is_open
        going = records.compress(is_open)
        next_obs = [columns[path] for path in self._next_obs_paths()]
        tails["next_obs"][is_open] = exact_rows(next_obs, going["slice_address"])
        tails["length"][is_open] = going["first_step"] + going["length"]
        for name in ("reward_sum", "previous_episode"):
            tails[name][is_open] = going[name]
        tails["meta"][is_open] = self._metas_of(going)
        if self._next_metas:
            ended = rows[~is_open].tolist()
            tails["meta"][~is_open] = [self._next_metas.get(row, NO_META) for row in ended]
        return columns[STREAM].take(rows), tails

    def _next_obs_paths(self) -> list[str]:
        next_obs = self.grid.schema.next_obs if self.grid.has_next_obs else {}
        return [column.path for column in next_obs.values()]

    def _apply_endings(self, stage: Stage, ends: Array) -> Array:
        """Mark the new rows in `ends`. Returns the closing records for earlier rows."""
        closings = [_NO_RECORDS]
        for row, next_meta in stage.endings[self._ending_count :]:
            if next_meta is not None:
                self._next_metas[row] = next_meta
            lane = stage.rows.arrays[LANE].item(row)
            if row >= self.row_count:
                ends[row - self.row_count] = max(ends[row - self.row_count], FINISHED)
            elif self._latest["end"][lane] == OPEN:
                self._latest["end"][lane] = FINISHED
                closings.append(self._latest[lane : lane + 1].copy())
                closings[-1]["length"] = 0
        self._ending_count = len(stage.endings)
        return timeslices.joined(closings)

    def _latest_records(self, stage: Stage, head_rows: Array) -> Array:
        """The record before each of these rows. For a lane's first, one is made from its tail."""
        grid, columns = self.grid, stage.rows.arrays
        self._latest = grown(self._latest, grid.lane_count)
        lanes = columns[LANE].take(head_rows)
        latest = self._latest.take(lanes)
        (new,) = (latest["length"] == 0).nonzero()
        if not len(new):
            return latest
        lanes, rows, obs = lanes[new], head_rows[new], [columns[p] for p in grid.schema.obs]
        tails = stage.tails.take(columns[STREAM].take(rows))
        goes_on = ~tails["next_obs"].astype(bool) | (tails["next_obs"] == exact_rows(obs, rows))
        for place in np.flatnonzero(tails["meta"] != NO_META).tolist():
            if (tail := Tail(*tails.item(place))).is_open:
                self._metas[tail.episode_id] = tail.meta
            else:
                self._next_metas[-1 - lanes.item(place)] = tail.meta
        made = timeslices.blank(len(new))
        for name in ("episode_id", "reward_sum", "previous_episode"):
            made[name] = tails[name]
        made["first_step"] = tails["length"]
        made["end"] = np.where(tails["is_open"] & goes_on, OPEN, FINISHED)
        made["address"], made["slice_address"] = lanes * grid.lane_length, -1 - lanes
        made["has_next_obs"] = grid.has_next_obs
        as_bytes(latest)[new] = as_bytes(made)
        return latest

    def _begin_episodes(self, records: Array, new: Array, is_head: Array, latest: Array) -> None:
        """Give the `new` records, oldest first, their episodes.

        Each follows the record beside it, or, if it `is_head`, the next of `latest`.
        """
        ids = self.grid.first_episode_id + self.episode_count + np.arange(len(new))
        self.episode_count += len(new)
        records["episode_id"][new], records["first_step"][new] = ids, 0
        records["reward_sum"][new] = 0
        before = {name: records[name].take(new - 1) for name in ("episode_id", "slice_address")}
        for name, values in before.items():
            values[is_head] = latest[name]
        records["previous_episode"][new] = before["episode_id"]
        if self._next_metas:
            for episode_id, row in zip(ids.tolist(), before["slice_address"].tolist(), strict=True):
                if row in self._next_metas:
                    self._metas[episode_id] = self._next_metas.pop(row)

    def _metas_of(self, records: Array) -> Array | str:
        if not self._metas:
            return NO_META
        ids = records["episode_id"].tolist()
        return objects((self._metas.get(each, NO_META) for each in ids), len(ids))


def end_flags(schema: Schema, columns: Columns, rows: slice) -> Array:
    """For each of these rows, how its flags end the episode."""
    ends = np.zeros(rows.stop - rows.start, np.uint8)
    for path, end in ((schema.truncateds, FINISHED), (schema.terminateds, TERMINATED)):
        if path is not None:
            ends[columns[path][rows].reshape(-1).nonzero()] = end
    return ends


def obs_discontinuities(schema: Schema, columns: Columns, before: Array, after: Array) -> Array:
    """Whether the observation of each row `after` is not the one that the row `before` led to."""
    jumps = np.zeros(len(after), bool)
    for path, next_column in schema.next_obs.items():
        led_to, obs = map(np.ascontiguousarray, (columns[next_column.path], columns[path]))
        jumps |= kernels.rows_differ(led_to, before, obs, after)
    return jumps


def add_rewards(schema: Schema, columns: Columns, rows: slice | Array, records: Array) -> None:
    """Add to each record's `reward_sum` the rewards of its steps, which are these rows."""
    if schema.rewards is not None:
        rewards, lengths = columns[schema.rewards][rows], records["length"]
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(rewards, lengths.cumsum() - lengths, dtype=np.float64)
            records["reward_sum"] += sums.reshape(len(sums), -1).sum(axis=1)


def _continue_lanes(latest: Array, heads: Array, begins: Array) -> tuple[Array, Array, Array]:
    """A record for each run of places that a head or a new episode begins, with its first and last.

    Each continues the `latest` record of its lane, even if it should begin an episode.
    """
    records, firsts, lasts = as_bytes(latest).copy().view(latest.dtype), heads, heads
    if len(heads) < len(begins):  # Otherwise each lane has one place, as after one add.
        is_first = begins.copy()
        is_first[heads] = True
        (firsts,) = is_first.nonzero()
        lasts, lane_of = np.append(firsts[1:], len(begins)) - 1, heads.searchsorted(firsts, "right")
        records = latest.take(lane_of - 1)
        records["address"] += firsts - heads.take(lane_of - 1)
    records["address"] += records["length"]
    records["first_step"] += records["length"]
    records["length"] = 1 if lasts is firsts else lasts - firsts + 1
    return records, firsts, lasts


def _sort_by_lane(lanes: Array) -> tuple[Array | None, Array]:
    """The stable order of `lanes`, or None if they rise; and each lane's first place in it."""
    if not np.count_nonzero(lanes[1:] <= lanes[:-1]):
        return None, np.arange(len(lanes))
    _, edges, order, _ = kernels.group(lanes, np.arange(len(lanes)), 0)
    return order, edges[:-1]
