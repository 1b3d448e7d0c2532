"""Cuts a stage into timeslices: the writer all at once, and a reader as the rows arrive."""

from typing import NamedTuple

import numpy as np

from diskreplay._arrays import Array, grown, objects, spread
from diskreplay.segment import timeslices
from diskreplay.segment.column import rows_differ
from diskreplay.segment.schema import Columns, Schema
from diskreplay.segment.stage import LANE, STREAM, Grid, Stage
from diskreplay.segment.tails import NO_META, Tail, exact_rows
from diskreplay.segment.timeslices import FINISHED, OPEN, TERMINATED

_NO_RECORDS = timeslices.blank(0)
_FIRST_PLACE = np.zeros(1, np.int64)


class Cut(NamedTuple):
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

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.row_count = self.episode_count = 0
        self._ending_count = 0
        # Each lane's latest record. Its length is 0 until the lane has had a row.
        self._latest = _NO_RECORDS
        # Both hold only metas that are not empty: by episode id, and by the row that they follow.
        # Before a lane's first row comes the row `-1 - lane`.
        self._metas: dict[int, str] = {}
        self._next_metas: dict[int, str] = {}

    def advance(self, stage: Stage) -> Cut:
        """Cut the rows that are new since the last call."""
        start, columns = self.row_count, stage.rows.arrays
        rows = slice(start, stage.rows.count)
        ends = end_flags(self.grid.schema, columns, rows)
        closings = self._apply_endings(stage, ends)
        self.row_count = stage.rows.count
        if not len(ends):
            return Cut(_NO_RECORDS, NO_META, None, closings)

        # A *place* indexes the new rows, sorted by lane and then by time. Rows in the lanes
        # [0, 1, 0, 1, 0] have the `order` [0, 2, 4, 1, 3]. Each lane's first place is in `heads`.
        order: Array | None = None
        heads = _FIRST_PLACE
        if self.grid.lane_count > 1:
            order, heads = _sort_by_lane(columns[LANE][rows], self.grid.lane_count)
            ends = ends if order is None else ends.take(order)

        def rows_at(places: Array) -> Array:
            return start + (places if order is None else order.take(places))

        head_rows = rows_at(heads)
        latest = self._latest_records(stage, head_rows)
        begins = np.empty(len(ends), bool)
        begins[1:], begins[heads] = ends[:-1], latest["end"]
        if self.grid.has_next_obs:
            begins |= self._jumps(columns, rows, order, heads, latest["slice_address"])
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
        self._latest[columns[LANE].take(first_rows)] = records

        step_rows = None
        if order is not None:
            by_age = first_rows.argsort()
            records = records.take(by_age)
            step_rows = rows_at(spread(firsts.take(by_age), records["length"]))
        return Cut(records, self._metas_of(records), step_rows, closings)

    def tails(self, stage: Stage) -> dict[int, Tail]:
        """Where the streams stand that have had a row."""
        columns, tails = stage.rows.arrays, {}
        next_obs = [columns[path] for path in self._next_obs_paths()]
        records = self._latest[self._latest["length"] > 0]
        names = ("slice_address", "episode_id", "end", "reward_sum", "previous_episode")
        for stream, length, led_to, row, episode_id, end, reward_sum, previous in zip(
            columns[STREAM].take(records["slice_address"]).tolist(),
            (records["first_step"] + records["length"]).tolist(),
            exact_rows(next_obs, records["slice_address"]),
            *(records[name].tolist() for name in names),
            strict=True,
        ):
            if end:
                tails[stream] = Tail(episode_id, self._next_metas.get(row, NO_META))
            else:
                meta = self._metas.get(episode_id, NO_META)
                tails[stream] = Tail(episode_id, meta, True, length, reward_sum, previous, led_to)
        return tails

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
        tails, ends = list(map(stage.tails.get, columns[STREAM].take(rows).tolist())), []
        for lane, first_obs, tail in zip(lanes.tolist(), exact_rows(obs, rows), tails, strict=True):
            ends.append(OPEN if tail.is_open and tail.leads_to(first_obs) else FINISHED)
            if tail.meta != NO_META and tail.is_open:
                self._metas[tail.episode_id] = tail.meta
            elif tail.meta != NO_META:
                self._next_metas[-1 - lane] = tail.meta
        made = timeslices.blank(len(new))
        made["episode_id"], _, _, made["first_step"], made["reward_sum"], previous, _ = zip(
            *tails, strict=True
        )
        made["previous_episode"], made["end"] = previous, ends
        made["address"], made["slice_address"] = lanes * grid.lane_length, -1 - lanes
        made["has_next_obs"] = grid.has_next_obs
        latest[new] = made
        return latest

    def _jumps(
        self, columns: Columns, rows: slice, order: Array | None, heads: Array, before_heads: Array
    ) -> Array:
        """For each place, whether its observation is not the one that the row before led to."""
        schema, start, stop = self.grid.schema, rows.start, rows.stop
        jumps = np.zeros(stop - start, bool)
        if order is None and len(heads) < len(jumps):
            jumps[1:] = obs_jump(schema, columns, slice(start, stop - 1), slice(start + 1, stop))
        elif order is not None and len(heads) < len(order):
            # Streams mostly take turns at one distance, and those rows are compared where they lie.
            distances = np.diff(order, prepend=0)
            distances[heads] = 0
            usual = int(distances[(distances > 0).argmax()])
            earlier, later = slice(start, stop - usual), slice(start + usual, stop)
            jumps[usual:] = obs_jump(schema, columns, earlier, later)
            jumps = jumps.take(order)
            (odd,) = ((distances != usual) & (distances > 0)).nonzero()
            jumps[odd] = obs_jump(schema, columns, start + order[odd - 1], start + order[odd])
        head_rows = start + (heads if order is None else order.take(heads))
        before = np.maximum(before_heads, 0)
        jumps[heads] = obs_jump(schema, columns, before, head_rows) & (before_heads >= 0)
        return jumps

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


def obs_jump(
    schema: Schema, columns: Columns, before: slice | Array, after: slice | Array
) -> Array:
    """Whether the observation of each row `after` is not the one that the row `before` led to."""
    differences = [
        rows_differ(columns[next_column.path][before], columns[path][after])
        for path, next_column in schema.next_obs.items()
    ]
    jumps: Array = differences[0] if len(differences) == 1 else np.any(differences, axis=0)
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
    records, firsts, lasts = latest.copy(), heads, heads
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


def _sort_by_lane(lanes: Array, lane_count: int) -> tuple[Array | None, Array]:
    """The stable order of `lanes`, or None if they rise; and each lane's first place in it."""
    if not np.count_nonzero(lanes[1:] <= lanes[:-1]):
        return None, np.arange(len(lanes))
    # Keys of 16 bits are sorted in linear time.
    order = (lanes.astype(np.uint16) if lane_count <= 1 << 16 else lanes).argsort(kind="stable")
    is_head, ordered = np.ones(len(lanes), bool), lanes.take(order)
    np.not_equal(ordered[1:], ordered[:-1], out=is_head[1:])
    return order, is_head.nonzero()[0]
