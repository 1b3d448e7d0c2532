"""One handle's in-memory list of a table's timeslices and episodes. It does no I/O.

The catalog says which steps are live and at which addresses they are; it holds no column's values.
`catalog_arrays.py` has its arrays, with an example, and `catalog_updater.py` feeds it records.

Timeslices are in the order of their commits, so all handles at one version agree on the order.
The handle's own unflushed timeslices come last. When a commit has to go before them, they are
*truncated*, which means dropped, and then appended again.

Evicted and deleted steps are *dead*. They keep their rows: eviction only raises an episode's first
live timestep. From time to time, a *trim* makes a new catalog of what follows the evicted steps.
That reads no file, and takes no pass over the steps.

A step's *position* counts all steps of the catalog, dead ones too, from 0 and without gaps. After
timeslices of 3 and 2 steps, the next timeslice begins at position 5. New steps always get the
highest positions, so an array by position, such as the priorities, only grows at its end. A step
keeps its position until it is truncated, or the catalog is trimmed or rebuilt.
"""

from typing import Any

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array, least
from diskreplay.memtable.buffer import BUFFERED_STEPS
from diskreplay.memtable.stage import LaneGrid
from diskreplay.read.catalog_history import CatalogHistory
from diskreplay.read.episode_slices import live_slices_of
from diskreplay.read.id_map import IdMap
from diskreplay.read.lane_positions import LanePositions
from diskreplay.segment import timeslices
from diskreplay.storage.id_ranges import IdRanges

# Up to this many records, a loop over scalars is quicker than the many calls to NumPy.
_FEW_RECORDS = 32


class CatalogMismatch(Exception):  # noqa: N818
    """New records contradict what the catalog holds. The catalog is unusable afterwards."""


class Catalog(CatalogHistory):
    """Which steps of one table are live, and where they are.

    Attributes:
        step_ids: Maps step ids to positions.
        episode_ids: Maps episode ids to episode rows.
        position_count: The number of steps, live or dead.
        live_count: The number of live steps.
        live_cost: The total cost of the live items; 0 in a table of ordinary episodes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.step_ids = IdMap()
        self.episode_ids = IdMap()
        self.position_count = 0
        self.live_count = 0
        self.live_cost = 0
        # All timeslices before this slice row are dead. Eviction goes on from here.
        self._front = 0

    # Queries

    @property
    def dead_count(self) -> int:
        """The number of dead steps, or of the surplus episode rows that truncations leave."""
        return max(self.position_count, self.episodes.count) - self.live_count

    def live_ranges(self, slice_rows: Array) -> tuple[Array, Array]:
        """The first live timestep of each of these timeslices, and its number of live steps."""
        slices = self.slices
        live_from = self.episodes.first[slices.episode[slice_rows]]
        first = np.maximum(slices.first[slice_rows], live_from)
        return first, np.maximum(slices.stop[slice_rows] - first, 0)

    def live_slices(self) -> Array:
        """The slice rows of the timeslices that have a live step, oldest first."""
        rows = np.arange(self._front, self.slices.count)
        live_rows: Array = rows[self.live_ranges(rows)[1] > 0]
        return live_rows

    def first_live_slices(self) -> Array:
        """For each live episode, the slice row of its oldest live step. The rows are sorted."""
        rows = self.live_slices()
        live_from = self.episodes.first[self.slices.episode[rows]]
        first_rows: Array = rows[self.slices.first[rows] <= live_from]
        return first_rows

    def evicted_count(self) -> int:
        """How many of the first positions eviction has passed. Their steps are all dead."""
        slices, lanes, row = self.slices, self.step_ids.lane_positions, self._front
        if lanes is not None and row >= lanes.first_slice:
            return lanes.first_position
        if row == slices.count:
            return self.position_count
        first, live_from = slices.first.item(row), self.episodes.first[slices.episode[row]]
        return int(slices.position[row] + min(max(live_from, first), slices.stop[row]) - first)

    def at_positions(self, positions: Array) -> tuple[Array, Array]:
        """The slice row and the timestep of the step at each position."""
        slices, lanes = self.slices, self.step_ids.lane_positions
        # The timeslices of a stage with several lanes have no consecutive positions. They are left
        # out of the search, which needs at least one row, and their steps are looked up below.
        searched = slices.count if lanes is None else max(lanes.first_slice, 1)
        slice_rows, timesteps = kernels.find_ranges(
            slices.position, slices.first, 0, searched, positions
        )
        if lanes is not None:
            stage = lanes.first_position, lanes.slice_rows, lanes.timesteps
            kernels.locate_staged(stage, positions, (slice_rows, timesteps))
        return slice_rows, timesteps

    def positions_of(self, slice_rows: Array, timesteps: Array) -> Array:
        """The position of each step. This is the inverse of `at_positions`."""
        positions: Array = self.slices.position.take(slice_rows) + timesteps
        positions -= self.slices.first.take(slice_rows)
        if (lanes := self.step_ids.lane_positions) is not None:
            lanes.convert_cell_positions(positions)
        return positions

    # Adding steps

    def append(self, records: Array) -> None:
        """Add the steps of `records` after all others.

        A record of length 0 adds no step, and only marks its episode as finished.
        """
        if len(records) == 1 and self._try_to_extend_last(records):
            return
        if 0 < len(records) <= _FEW_RECORDS and self._try_to_begin_episodes(records.tolist()):
            return
        has_steps = records["length"] > 0
        if has_steps.any():
            new = records if has_steps.all() else records[has_steps]
            if self._try_to_extend_last(new):
                new = new[1:]
            if len(new):
                lengths = new["length"]
                if not self.step_ids.add(new["first_id"], lengths, self.position_count):
                    raise CatalogMismatch("a step id is used twice")
                self._append_slices(new, self.position_count + lengths.cumsum() - lengths)
        finished_rows = self.episode_ids.find(records["episode_id"][~has_steps])
        finished_rows = finished_rows[finished_rows >= 0]
        if len(finished_rows):
            self.episodes.end[finished_rows] = timeslices.FINISHED
            last_slices = self.episodes.last_slice[finished_rows]
            self._note_change(last_slices[last_slices >= 0])

    def grow_last(self, length: int, slice_address: int, reward_sum: float) -> None:
        """Add `length` steps to the newest timeslice, which must be unflushed.

        An online loop comes here at every step, so this works on scalars only.
        """
        slices, episodes, last = self.slices, self.episodes, self.slices.count - 1
        episode_row, timestep = slices.episode.item(last), slices.stop.item(last)
        if not self.step_ids.add_one(slices.id0.item(last) + timestep, length, self.position_count):
            raise CatalogMismatch("a step id is used twice")
        slices.stop[last] = episodes.stop[episode_row] = timestep + length
        slices.slice_address[last] = slice_address
        episodes.reward_sum[episode_row] = reward_sum
        slices.next_obs_address[last] = slice_address if slices.has_next_obs.item(last) else 0
        self.position_count += length
        self.live_count += length
        self._note_change(last, stays_live=episodes.first.item(episode_row) < timestep)

    def append_interleaved(
        self, records: Array, stage_rows: Array, grid: LaneGrid
    ) -> LanePositions:
        """Add the newest steps of a stage with several lanes, and return the stage's positions.

        Each episode gets a single timeslice for the whole stage, however often this is called. So
        a record either begins that timeslice or extends it.

        Args:
            records: The records of the new steps, at most one for each episode.
            stage_rows: The row in the stage of each of their steps, record after record.
            grid: The stage's lanes.
        """
        lanes = self.step_ids.lane_positions
        if lanes is None:
            lanes = LanePositions(self.slices.count, self.position_count, grid.first_step_id)
            self.step_ids.lane_positions = lanes
        slice_rows, extended_count = self._extend_slices(records, lanes.first_slice)
        if extended_count < len(records):
            is_new = slice_rows < 0
            new_records = records.compress(is_new)
            cell_positions = new_records["first_id"] + (lanes.first_position - lanes.first_id)
            slice_rows[is_new] = self._append_slices(new_records, cell_positions)
        lanes.add(records, slice_rows, stage_rows, grid.lane_count * grid.lane_length)
        return lanes

    def append_committed(self, records: Array) -> None:
        """Add the live records of new segments.

        A segment that compaction wrote holds steps that the catalog has already. Those steps keep
        their slice rows and positions, and only get the new segment's addresses.
        """
        episode_rows = self.episode_ids.find(records["episode_id"])
        # For each record, how many of its first steps are in the catalog.
        old_counts = np.zeros(len(records), np.int64)
        if (episode_rows >= 0).any():
            overlaps = self.episodes.stop[episode_rows] - records["first_step"]
            old_counts = np.clip(np.where(episode_rows >= 0, overlaps, 0), 0, records["length"])
        if not old_counts.any():
            self.append(records)
            return
        moved_rows = self._readdress(records[old_counts > 0], old_counts[old_counts > 0])
        self.append(timeslices.without_first(records, old_counts))
        previous = self.slices.previous[moved_rows]
        self._set_next_obs_addresses(np.concatenate([moved_rows, previous[previous >= 0]]))

    # Removing steps

    def truncate(self, first_row: int) -> None:
        """Drop the timeslices from this slice row on. Their episodes keep their episode rows.

        The caller must append all their live steps again.
        """
        slices, episodes = self.slices, self.episodes
        if first_row == slices.count:
            return
        dropped = np.arange(first_row, slices.count)
        live_counts = self.live_ranges(dropped)[1]
        self.live_count -= int(live_counts.sum())
        self.live_cost -= int(slices.cost[dropped][live_counts > 0].sum())
        self.position_count -= int((slices.stop[dropped] - slices.first[dropped]).sum())

        # Each episode now ends where its first dropped timeslice began, or else is empty.
        first_dropped = dropped[slices.previous[dropped] < first_row]
        episode_rows, last_kept = slices.episode[first_dropped], slices.previous[first_dropped]
        stops = np.where(last_kept >= 0, slices.first[first_dropped], 0)
        episodes.last_slice[episode_rows] = last_kept
        episodes.stop[episode_rows] = stops
        episodes.first[episode_rows] = np.minimum(episodes.first[episode_rows], stops)
        last_kept = last_kept[last_kept >= 0]
        slices.next[last_kept] = -1
        slices.count = first_row
        self._set_next_obs_addresses(last_kept)

        # This makes a new map, because samplers need the old one to move their priorities.
        self.step_ids = self.step_ids.below(self.position_count)
        self._front = min(self._front, first_row)
        self._note_truncation(first_row, self.position_count, episode_rows)
        self._note_change(last_kept)

    def trimmed(self, slice_row: int, timestep: int) -> "Catalog":
        """Return a catalog that begins at this step. This catalog must not be used any more.

        All steps before must be dead, and the step must not be staged.
        """
        slices, trimmed = self.slices, Catalog()
        count = int(slices.position[slice_row] + timestep - slices.first[slice_row])
        trimmed.episodes, new_episode_rows = self.episodes.from_slice(slice_row)
        trimmed.slices = slices.from_step(slice_row, timestep, new_episode_rows)
        trimmed.step_ids = self.step_ids.without_first(count, slice_row)
        trimmed.episode_ids.add(trimmed.episodes.id, np.ones_like(trimmed.episodes.id), 0)
        trimmed.position_count = self.position_count - count
        trimmed.live_count, trimmed.live_cost = self.live_count, self.live_cost
        trimmed._front = max(self._front - slice_row, 0)
        trimmed._continue_history(self, slice_row, count)
        return trimmed

    def delete(self, deleted: IdRanges) -> None:
        """Make all steps dead of the episodes whose ids are in `deleted`.

        Items cannot be deleted, so `live_cost` stays as it is.
        """
        episodes = self.episodes
        if deleted.id_count < episodes.count:  # Look the fewer up among the more.
            rows = self.episode_ids.find(deleted.ids())
            rows = rows[rows >= 0]
        else:
            (rows,) = deleted.contains(episodes.id[: episodes.count]).nonzero()
        rows = rows[episodes.first[rows] < episodes.stop[rows]]
        if len(rows):
            slice_rows = live_slices_of(self.slices, episodes, rows)
            self.live_count -= int((episodes.stop[rows] - episodes.first[rows]).sum())
            episodes.first[rows] = episodes.stop[rows]
            self._note_change(slice_rows)

    def evict_to(self, limit: int) -> None:
        """Evict the oldest steps until at most `limit` are live.

        In a table of items, evict the oldest whole items until the rest cost at most `limit`.
        """
        excess = (self.live_cost or self.live_count) - limit
        if excess <= 0:
            return
        slices, live_from = self.slices, self.episodes.first
        hit_rows, step_count, cost = kernels.evict(
            (slices.episode, slices.first, slices.stop),
            slices.cost if self.live_cost else None,
            live_from,
            (self._front, slices.count),
            excess,
        )
        self.live_count -= step_count
        self.live_cost -= cost
        self._front = hit_rows.item(-1)
        # Unless the first of them has a step left, eviction has passed a timeslice's end.
        row = hit_rows.item(0)
        stays_live = live_from.item(slices.episode.item(row)) < slices.stop.item(row)
        self._note_change(hit_rows, stays_live=stays_live)

    def _try_to_extend_last(self, records: Array) -> bool:
        """Add the first record to the newest timeslice if it continues it, and say whether it did.

        The record must be unflushed, and go on in episode, timestep, id and address. This keeps a
        loop that reads after every add from making a timeslice for each add.
        """
        slices, episodes, record = self.slices, self.episodes, records.item(0)
        # One `item` is far quicker than a look-up of each field. The order is `timeslices.RECORD`.
        first_id, episode_id, timestep, length, reward_sum, end = record[:6]
        has_next_obs, is_discontinuous, address, slice_address = record[6:10]
        last = slices.count - 1
        if last < 0 or is_discontinuous or not length:
            return False
        if slices.address0.item(last) != address - timestep:
            return False
        episode_row = slices.episode.item(last)
        if (
            episodes.id.item(episode_row) != episode_id
            or slices.stop.item(last) != timestep
            or slices.id0.item(last) != first_id - timestep
            or address < BUFFERED_STEPS
        ):
            return False
        slices.has_next_obs[last] = has_next_obs
        episodes.end[episode_row] = end
        self.grow_last(length, slice_address, reward_sum)
        return True

    def _try_to_begin_episodes(self, records: list[tuple[Any, ...]]) -> bool:
        """Do as `_append_slices` if each record begins a new episode, and say whether it did.

        A loop that draws after every `add_episode` comes here, so this works on scalars only.
        """
        slices, episodes, id_limit = self.slices, self.episodes, self.episode_ids.id_limit
        for _, episode_id, _, length, *_, cost, _ in records:  # The order is `timeslices.RECORD`.
            if episode_id < id_limit or cost or not length:
                return False
            id_limit = episode_id + 1
        slice_rows, episode_rows = slices.extend(len(records)), episodes.extend(len(records))
        new_rows = zip(records, slice_rows.tolist(), episode_rows.tolist(), strict=True)
        for record, row, episode_row in new_rows:
            first_id, episode_id, first, length, reward_sum, end, has_next_obs = record[:7]
            is_discontinuous, address, slice_address, _, previous_id = record[7:]
            if not self.step_ids.add_one(first_id, length, self.position_count):
                raise CatalogMismatch("a step id is used twice")
            self.episode_ids.add_one(episode_id, 1, episode_row)
            slices.episode[row], slices.position[row] = episode_row, self.position_count
            slices.first[row] = episodes.first[episode_row] = first
            slices.stop[row] = episodes.stop[episode_row] = first + length
            slices.address0[row], slices.id0[row] = address - first, first_id - first
            slices.slice_address[row], slices.has_next_obs[row] = slice_address, has_next_obs
            slices.next_obs_address[row] = slice_address if has_next_obs else 0
            slices.is_discontinuous[row] = is_discontinuous
            slices.previous[row] = slices.next[row] = -1
            episodes.id[episode_row], episodes.last_slice[episode_row] = episode_id, row
            episodes.end[episode_row], episodes.reward_sum[episode_row] = end, reward_sum
            episodes.previous_id[episode_row] = previous_id
            self.position_count += length
            self.live_count += length
        self._note_change(slice_rows)
        return True

    def _extend_slices(self, records: Array, first_slice: int) -> tuple[Array, int]:
        """Add each record's steps to its episode's last timeslice, if that is a staged one.

        Those begin at the slice row `first_slice`. All rows of a stage agree in `has_next_obs`, so
        that stays. Returns each record's slice row or else -1, and how many have one.
        """
        slices, episodes = self.slices, self.episodes
        slice_rows, extended_rows, step_count = kernels.extend_slices(
            records,
            self.episode_ids.find(records["episode_id"]),
            first_slice,
            (slices.stop, slices.slice_address, slices.next_obs_address),
            (episodes.last_slice, episodes.stop, episodes.end, episodes.reward_sum),
        )
        if step_count:
            if self._front > first_slice:  # A wholly evicted timeslice may have live steps again.
                self._front = min(self._front, least(extended_rows))
            self._count_new_steps(extended_rows, step_count)
        return slice_rows, len(extended_rows)

    def _append_slices(self, records: Array, positions: Array) -> Array:
        """Make a timeslice of each record, at the given first positions. Returns the slice rows.

        The caller enters the step ids, in `step_ids` or its `lane_positions`.
        """
        slices, episodes, first = self.slices, self.episodes, records["first_step"]
        episode_rows = self._find_or_add_episodes(records)
        new_rows = slices.extend(len(records))
        new = slice(new_rows[0], slices.count)
        slices.episode[new] = episode_rows
        slices.position[new] = positions
        slices.first[new] = first
        slices.stop[new] = first + records["length"]
        slices.address0[new] = records["address"] - first
        slices.id0[new] = records["first_id"] - first
        slices.slice_address[new] = records["slice_address"]
        slices.is_discontinuous[new] = records["jumps"]
        slices.has_next_obs[new] = records["has_next_obs"]
        if records["cost"][0]:
            slices.cost[new] = records["cost"]
            self.live_cost += int(records["cost"].sum())

        # Link each episode's timeslices. Sorted by episode, each new timeslice follows its left
        # neighbour. Only an episode's first new one follows the episode's last old one, if any.
        order = episode_rows.argsort(kind="stable")
        sorted_episodes, sorted_rows = episode_rows[order], new_rows[order]
        is_first_new = np.append(True, sorted_episodes[1:] != sorted_episodes[:-1])
        last_old = episodes.last_slice[sorted_episodes]
        previous = np.where(is_first_new, last_old, sorted_rows.take(np.arange(-1, len(order) - 1)))
        has_previous = previous >= 0
        if (slices.stop[previous[has_previous]] != slices.first[sorted_rows[has_previous]]).any():
            raise CatalogMismatch("a timeslice does not begin where the one before it ends")
        slices.previous[sorted_rows] = previous
        slices.next[new] = -1
        slices.next[previous[has_previous]] = sorted_rows[has_previous]
        episodes.first[sorted_episodes[~has_previous]] = slices.first[sorted_rows[~has_previous]]

        last_records = order[np.append(is_first_new[1:], True)]  # The last one of each episode.
        self._set_episode_ends(new_rows[last_records], records.take(last_records))
        continued_rows = previous[is_first_new & has_previous]
        self._set_next_obs_addresses(np.concatenate([new_rows, continued_rows]))
        self._count_new_steps(new_rows, int(records["length"].sum()))
        return new_rows

    def _set_episode_ends(self, slice_rows: Array, records: Array) -> None:
        """Make each timeslice the last of its episode, and update the episode from its record."""
        episodes, episode_rows = self.episodes, self.slices.episode.take(slice_rows)
        episodes.last_slice[episode_rows] = slice_rows
        episodes.stop[episode_rows] = self.slices.stop[slice_rows]
        episodes.end[episode_rows] = records["end"]
        episodes.reward_sum[episode_rows] = records["reward_sum"]
        episodes.previous_id[episode_rows] = records["previous_episode"]

    def _count_new_steps(self, slice_rows: Array, step_count: int) -> None:
        """Add the steps that went to these timeslices to the totals."""
        self.position_count += step_count
        self.live_count += step_count
        self._note_change(slice_rows)

    def _find_or_add_episodes(self, records: Array) -> Array:
        """The episode row of each record. New episodes get rows in the order of their records."""
        episodes, ids = self.episodes, records["episode_id"]
        episode_rows = self.episode_ids.find(ids)
        (unknown,) = (episode_rows < 0).nonzero()
        if not len(unknown):
            return episode_rows
        first_mentions = np.sort(np.unique(ids[unknown], return_index=True)[1])
        new_ids = ids[unknown[first_mentions]]
        self.episode_ids.add(new_ids, np.ones(len(new_ids), np.int64), episodes.count)
        new_rows = episodes.extend(len(new_ids))
        episodes.id[new_rows] = new_ids
        episodes.last_slice[new_rows] = -1
        return self.episode_ids.find(ids)

    def _set_next_obs_addresses(self, slice_rows: Array) -> None:
        """Compute where the observation is that the last step of each of these timeslices led to.

        It is the first `obs` of the episode's next timeslice, unless there is none or that one
        begins with a discontinuity. Then it is in the timeslice's own row, or else unknown.
        """
        slices = self.slices
        next_rows = slices.next[slice_rows]
        slices.next_obs_address[slice_rows] = np.where(
            (next_rows >= 0) & ~slices.is_discontinuous[next_rows],
            slices.address0[next_rows] + slices.first[next_rows],
            np.where(slices.has_next_obs[slice_rows], slices.slice_address[slice_rows], 0),
        )

    def _readdress(self, records: Array, old_counts: Array) -> Array:
        """Point old timeslices at the merged `records` that now hold their steps.

        The first `old_counts` steps of each record are in the catalog already. Returns the slice
        rows of the timeslices that have moved.
        """
        slices, first_ids = self.slices, records["first_id"]
        # The positions of each record's first and last old step enclose the timeslices that move.
        end_positions = self.step_ids.find(np.concatenate([first_ids, first_ids + old_counts - 1]))
        if (end_positions < 0).any():
            raise CatalogMismatch("a step has changed its id")
        low, high = self.at_positions(np.array([end_positions.min(), end_positions.max()]))[0]
        candidates = np.arange(low, high + 1)
        # Look for each timeslice's last step, since a merge leaves out first steps that are dead.
        last_ids = slices.id0[candidates] + slices.stop[candidates] - 1
        new_records, steps_left = timeslices.locate_ids(records, last_ids)
        has_moved = steps_left > 0  # Otherwise none of the records has that step.
        moved_rows: Array = candidates[has_moved]
        new_records = new_records[has_moved]
        slices.address0[moved_rows] = new_records["address"] - new_records["first_step"]
        slices.slice_address[moved_rows] = new_records["slice_address"]
        slices.has_next_obs[moved_rows] = new_records["has_next_obs"]
        return moved_rows
