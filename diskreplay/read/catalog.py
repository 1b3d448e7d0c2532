"""The timeslices and episodes of a table, as arrays with a row for each. Does no I/O.

Timeslices are in the order of their commits, so all handles at one version agree on it. This
handle's unflushed ones follow, and are dropped and appended again when something comes before them.
Dead ones stay, until the table replaces its catalog.

An episode with id 7 whose first two steps were evicted, and whose stream took turns with another:

    slices    row   episode  first  stop  position  previous  next
               0       0       0     3       0        -1        2
               1       1       0     2       3        -1       -1
               2       0       3     5       5         0       -1
    episodes  row   id  first  stop  last_slice
               0     7    2     5        2
               1     8    0     2        1
"""

import bisect
import collections
import itertools
from typing import NamedTuple

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array, distinct
from diskreplay.kernels import spread
from diskreplay.memtable.buffer import BUFFERED_STEPS, STAGED_STEPS
from diskreplay.read.catalog_arrays import EpisodeArrays, SliceArrays
from diskreplay.read.id_map import IdMap
from diskreplay.read.lane_positions import LanePositions
from diskreplay.segment import timeslices
from diskreplay.storage.id_ranges import IdRanges

_CHANGES_KEPT = 64
# Python sorts this many before NumPy has begun.
_FEW_ROWS = 16


class CatalogMismatch(Exception):  # noqa: N818
    """Records that cannot follow what the catalog holds."""


class CatalogTruncation(NamedTuple):
    """At `revision`, the timeslices from `slice_row` on were dropped, and their positions."""

    revision: int
    slice_row: int
    position: int


class Catalog:
    """What is live in one table, and where. After a `CatalogMismatch` it is of no use."""

    def __init__(self) -> None:
        self.slices = SliceArrays()
        self.episodes = EpisodeArrays()
        # From step ids to positions, and from episode ids to rows.
        self.step_ids = IdMap()
        self.episode_ids = IdMap()
        self.positions = 0
        self.live = 0
        # The costs of the live items; 0 in a table of ordinary episodes.
        self.cost = 0
        # Counts the changes.
        self.revision = 0
        self._changes: collections.deque[Array | list[int]] = collections.deque(
            maxlen=_CHANGES_KEPT
        )
        # Revisions and positions rise along the list. Rows can repeat, since a timeslice may grow.
        self._truncations: list[CatalogTruncation] = []
        # The timeslices before this row are dead.
        self._front = 0

    def changed_since(self, revision: int) -> Array | None:
        """The timeslices that gained, lost or finished something; None if that is forgotten."""
        missed = self.revision - revision
        if missed > len(self._changes):
            return None
        changes = list(itertools.islice(reversed(self._changes), missed))
        if sum(map(len, changes)) <= _FEW_ROWS:
            few = sorted(set(itertools.chain(*changes)))
            return np.array(few[: bisect.bisect_left(few, self.slices.count)], np.int64)
        rows = distinct(np.concatenate(changes))
        return rows[: rows.searchsorted(self.slices.count)]

    def truncation_since(self, revision: int) -> CatalogTruncation | None:
        """The deepest one since then, if there was any."""
        later = bisect.bisect_left(self._truncations, (revision,))
        return self._truncations[later] if later < len(self._truncations) else None

    def append(self, records: Array) -> None:
        """Add steps that come after all others, and finish the episodes of records without any."""
        if len(records) == 1 and self._extend_last(records):
            return
        has_steps = records["length"] > 0
        if has_steps.any():
            new = records if has_steps.all() else records[has_steps]
            new = new[1:] if self._extend_last(new) else new
            if len(new):
                lengths = new["length"]
                if not self.step_ids.add(new["first_id"], lengths, self.positions):
                    raise CatalogMismatch("a step id is used twice")
                self._append_slices(new, self.positions + lengths.cumsum() - lengths)
        finished = self.episode_ids.find(records["episode_id"][~has_steps])
        if len(finished := finished[finished >= 0]):
            self.episodes.end[finished] = timeslices.FINISHED
            last_slices = self.episodes.last_slice[finished]
            self._changed(last_slices[last_slices >= 0])

    def grow_last(self, length: int, slice_address: int, reward_sum: float) -> None:
        """Add steps to the newest timeslice, which is in memory."""
        slices, episodes, last = self.slices, self.episodes, self.slices.count - 1
        episode, t = slices.episode.item(last), slices.stop.item(last)
        if not self.step_ids.add_one(slices.id0.item(last) + t, length, self.positions):
            raise CatalogMismatch("a step id is used twice")
        slices.stop[last] = episodes.stop[episode] = t + length
        slices.slice_address[last], episodes.reward_sum[episode] = slice_address, reward_sum
        slices.next_obs_address[last] = slice_address if slices.has_next_obs.item(last) else 0
        self.positions += length
        self.live += length
        self._changed([last])

    def append_interleaved(self, records: Array, rows: Array, first_id: int) -> LanePositions:
        """Add the next `rows` of a stage with several lanes, each episode's to one timeslice."""
        slices, episodes = self.slices, self.episodes
        if (staged := self.step_ids.lane_positions) is None:
            staged = LanePositions(slices.count, self.positions, first_id)
            self.step_ids.lane_positions = staged
        cells, lengths = records["address"] - STAGED_STEPS, records["length"]
        episode_rows = self._episode_rows_for(records)
        slice_rows = episodes.last_slice.take(episode_rows)
        is_new = slice_rows < staged.first_slice
        if not is_new.all():
            self._extend(slice_rows[~is_new], records.compress(~is_new))
        if is_new.any():
            positions = staged.first_position + cells[is_new]
            slice_rows[is_new] = self._append_slices(records.compress(is_new), positions)
        timesteps = spread(records["first_step"], lengths)
        staged.add(rows, spread(cells, lengths), slice_rows.repeat(lengths), timesteps)
        return staged

    def append_committed(self, records: Array) -> None:
        """Add the live records of new segments. A merged one holds steps that are known already."""
        episode_rows = self.episode_ids.find(records["episode_id"])
        known = np.zeros(len(records), np.int64)
        if (episode_rows >= 0).any():
            behind = self.episodes.stop[episode_rows] - records["first_step"]
            known = np.clip(np.where(episode_rows >= 0, behind, 0), 0, records["length"])
        if not known.any():
            self.append(records)
            return
        moved = self._repoint(records[known > 0], known[known > 0])
        self.append(timeslices.without_first(records, known))
        previous = self.slices.previous[moved]
        self._link_observations(np.concatenate([moved, previous[previous >= 0]]))

    def truncate(self, first_row: int) -> None:
        """Forget the timeslices from this row on. All their live steps must be appended again."""
        slices, episodes = self.slices, self.episodes
        if first_row == slices.count:
            return
        rows = np.arange(first_row, slices.count)
        live_counts = self.live_ranges(rows)[1]
        self.live -= int(live_counts.sum())
        self.cost -= int(slices.cost[rows][live_counts > 0].sum())
        self.positions -= int((slices.stop[rows] - slices.first[rows]).sum())

        rows = rows[slices.previous[rows] < first_row]  # Each episode's first.
        episode_rows, previous = slices.episode[rows], slices.previous[rows]
        stops = np.where(previous >= 0, slices.first[rows], 0)
        episodes.last_slice[episode_rows], episodes.stop[episode_rows] = previous, stops
        episodes.first[episode_rows] = np.minimum(episodes.first[episode_rows], stops)
        previous = previous[previous >= 0]
        slices.next[previous], slices.count = -1, first_row
        self._link_observations(previous)

        # Another object, because samplers need the old one to move their priorities.
        self.step_ids = self.step_ids.below(self.positions)
        self._front = min(self._front, first_row)
        while self._truncations and self._truncations[-1].position >= self.positions:
            self._truncations.pop()
        self._truncations.append(CatalogTruncation(self.revision, first_row, self.positions))
        self._changed(previous)

    def delete(self, deleted: IdRanges) -> None:
        """Let no step of these episodes be live."""
        episodes = self.episodes
        first, stop = episodes.first[: episodes.count], episodes.stop[: episodes.count]
        doomed = deleted.contains(episodes.id[: episodes.count]) & (first < stop)
        if doomed.any():
            self.live -= int((stop - first)[doomed].sum())
            first[doomed] = stop[doomed]
            self._changed(np.flatnonzero(doomed[self.slices.episode[: self.slices.count]]))

    def evict_to(self, live: int) -> None:
        """Evict the oldest steps until `live` are left, or whole items until they cost no more."""
        slices, episodes = self.slices, self.episodes
        # Items count by their costs, and other steps one each.
        while (excess := (self.cost or self.live) - live) > 0:
            if not self.cost and self._evict_within_oldest(excess):
                return
            oldest = np.arange(self._front, min(self._front + excess + 16, slices.count))
            first, counts = self.live_ranges(oldest)
            costs = slices.cost[oldest] * (counts > 0) if self.cost else counts
            totals = costs.cumsum()
            reached = int(totals.searchsorted(excess))
            if self.cost:
                lost = counts[: reached + 1]
                self.cost -= int(totals[len(lost) - 1])
            else:
                lost = np.clip(excess - (totals - counts), 0, counts)
            hit = np.flatnonzero(lost > 0)
            # Where an episode is hit twice, the later assignment is the higher one, and it wins.
            episodes.first[slices.episode[oldest[hit]]] = first[hit] + lost[hit]
            self.live -= int(lost.sum())
            self._front += reached
            self._changed(oldest[hit])

    def live_ranges(self, slice_rows: Array) -> tuple[Array, Array]:
        """The first live timestep of each of these timeslices, and how many are live."""
        slices = self.slices
        live_from = self.episodes.first[slices.episode[slice_rows]]
        first = np.maximum(slices.first[slice_rows], live_from)
        return first, np.maximum(slices.stop[slice_rows] - first, 0)

    def live_slices(self) -> Array:
        """The timeslices that have a live step."""
        rows = np.arange(self._front, self.slices.count)
        live: Array = rows[self.live_ranges(rows)[1] > 0]
        return live

    def first_live_slices(self) -> Array:
        """The timeslice with each live episode's oldest step, oldest first."""
        rows = self.live_slices()
        firsts: Array = rows[
            self.slices.first[rows] <= self.episodes.first[self.slices.episode[rows]]
        ]
        return firsts

    def at_positions(self, positions: Array) -> tuple[Array, Array]:
        """The timeslice and the timestep of each position."""
        slices, staged = self.slices, self.step_ids.lane_positions
        count = slices.count if staged is None else max(staged.first_slice, 1)
        slice_rows, timesteps = kernels.find_ranges(
            slices.position, slices.first, 0, count, positions
        )
        if staged is not None:
            (late,) = (positions >= staged.first_position).nonzero()
            rows = positions.take(late) - staged.first_position
            slice_rows[late], timesteps[late] = staged.slice_rows[rows], staged.timesteps[rows]
        return slice_rows, timesteps

    def positions_of(self, slice_rows: Array, timesteps: Array) -> Array:
        """The inverse of `at_positions`."""
        positions: Array = self.slices.position.take(slice_rows) + timesteps
        positions -= self.slices.first.take(slice_rows)
        if (staged := self.step_ids.lane_positions) is not None:
            staged.by_row(positions)
        return positions

    def _changed(self, slice_rows: Array | list[int]) -> None:
        self._changes.append(slice_rows)
        self.revision += 1

    def _evict_within_oldest(self, count: int) -> bool:
        """Evict steps, if the oldest timeslice has more live ones than that."""
        row, live_from = self._front, self.episodes.first
        episode = self.slices.episode.item(row)
        first = max(self.slices.first.item(row), live_from.item(episode)) + count
        if first >= self.slices.stop.item(row):
            return False
        live_from[episode] = first
        self.live -= count
        self._changed([row])
        return True

    def _extend_last(self, records: Array) -> bool:
        """Take the first record as more of the newest timeslice, if that is what it is."""
        slices, episodes = self.slices, self.episodes
        first_id, episode_id, t, length, reward_sum, end, has_next_obs, jumps, *addresses = (
            records.item(0)
        )
        last, (address, slice_address) = slices.count - 1, addresses[:2]
        if last < 0 or jumps or not length or slices.address0.item(last) != address - t:
            return False
        episode = slices.episode.item(last)
        if (
            episodes.id.item(episode) != episode_id
            or slices.stop.item(last) != t
            or slices.id0.item(last) != first_id - t
            or address < BUFFERED_STEPS
        ):
            return False
        slices.has_next_obs[last], episodes.end[episode] = has_next_obs, end
        self.grow_last(length, slice_address, reward_sum)
        return True

    def _extend(self, slice_rows: Array, records: Array) -> None:
        """Take each record as more of the timeslice that is its episode's last."""
        self.slices.stop[slice_rows] += records["length"]
        self.slices.slice_address[slice_rows] = records["slice_address"]
        self.slices.next_obs_address[slice_rows] = (
            records["slice_address"] * records["has_next_obs"]
        )
        self._end_episodes_with(slice_rows, records)
        self._front = min(self._front, int(slice_rows.min()))
        self._count_new_steps(slice_rows, records)

    def _append_slices(self, records: Array, positions: Array) -> Array:
        """Returns their rows."""
        slices, episodes, first = self.slices, self.episodes, records["first_step"]
        episode_rows = self._episode_rows_for(records)
        new = slices.extend(len(records))
        rows = slice(new[0], slices.count)
        slices.episode[rows], slices.position[rows] = episode_rows, positions
        slices.first[rows], slices.stop[rows] = first, first + records["length"]
        slices.address0[rows] = records["address"] - first
        slices.id0[rows] = records["first_id"] - first
        slices.slice_address[rows], slices.jumps[rows] = records["slice_address"], records["jumps"]
        slices.has_next_obs[rows] = records["has_next_obs"]
        if records["cost"][0]:
            slices.cost[rows] = records["cost"]
            self.cost += int(records["cost"].sum())

        # Link each episode's timeslices, of which `leads` marks its first new one.
        order = episode_rows.argsort(kind="stable")
        grouped, members = episode_rows[order], new[order]
        leads = np.append(True, grouped[1:] != grouped[:-1])
        previous = np.where(leads, episodes.last_slice[grouped], np.roll(members, 1))
        linked = previous >= 0
        if (slices.stop[previous[linked]] != slices.first[members[linked]]).any():
            raise CatalogMismatch("a timeslice does not begin where the one before it ends")
        slices.previous[members], slices.next[rows] = previous, -1
        slices.next[previous[linked]] = members[linked]
        episodes.first[grouped[~linked]] = slices.first[members[~linked]]

        lasts = order[np.append(leads[1:], True)]
        self._end_episodes_with(new[lasts], records.take(lasts))
        self._link_observations(np.concatenate([new, previous[leads & linked]]))
        self._count_new_steps(new, records)
        return new

    def _end_episodes_with(self, slice_rows: Array, records: Array) -> None:
        episodes, rows = self.episodes, self.slices.episode.take(slice_rows)
        episodes.last_slice[rows], episodes.stop[rows] = slice_rows, self.slices.stop[slice_rows]
        episodes.end[rows], episodes.reward_sum[rows] = records["end"], records["reward_sum"]
        episodes.previous[rows] = records["previous_episode"]

    def _count_new_steps(self, slice_rows: Array, records: Array) -> None:
        added = int(records["length"].sum())
        self.positions += added
        self.live += added
        self._changed(slice_rows)

    def _episode_rows_for(self, records: Array) -> Array:
        """The episode of each record, made where it is new."""
        episodes, ids = self.episodes, records["episode_id"]
        rows = self.episode_ids.find(ids)
        unknown = np.flatnonzero(rows < 0)
        if not len(unknown):
            return rows
        new_ids = ids[unknown[np.sort(np.unique(ids[unknown], return_index=True)[1])]]
        self.episode_ids.add(new_ids, np.ones(len(new_ids), np.int64), episodes.count)
        new = episodes.extend(len(new_ids))
        episodes.id[new], episodes.last_slice[new] = new_ids, -1
        return self.episode_ids.find(ids)

    def _link_observations(self, slice_rows: Array) -> None:
        slices = self.slices
        following = slices.next[slice_rows]
        slices.next_obs_address[slice_rows] = np.where(
            (following >= 0) & ~slices.jumps[following],
            slices.address0[following] + slices.first[following],
            np.where(slices.has_next_obs[slice_rows], slices.slice_address[slice_rows], 0),
        )

    def _repoint(self, records: Array, known: Array) -> Array:
        """Point the timeslices that hold the first `known` steps of `records` at them."""
        slices, first_ids = self.slices, records["first_id"]
        ends = self.step_ids.find(np.concatenate([first_ids, first_ids + known - 1]))
        if (ends < 0).any():
            raise CatalogMismatch("a step has changed its id")
        low, high = self.at_positions(np.array([ends.min(), ends.max()]))[0]
        candidates = np.arange(low, high + 1)
        last_ids = slices.id0[candidates] + slices.stop[candidates] - 1
        homes, steps_left = timeslices.locate_ids(records, last_ids)
        inside = steps_left > 0
        moved: Array = candidates[inside]
        homes = homes[inside]
        slices.address0[moved] = homes["address"] - homes["first_step"]
        slices.slice_address[moved] = homes["slice_address"]
        slices.has_next_obs[moved] = homes["has_next_obs"]
        return moved
