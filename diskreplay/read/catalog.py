"""The timeslices and episodes of a table, as arrays. Does no I/O.

A step is named by its timeslice and its timestep `t` in the episode. Timeslices are in the order of
their commits, followed by this handle's buffered ones, so all handles at one version agree on it.
Steps also have *positions*, which count them in that order.

Nothing is ever removed: a table replaces its catalog when too much of it is dead. Only buffered
timeslices ever get another row, when others commit first.
"""

import bisect
import collections
import itertools

import numpy as np

from diskreplay._arrays import NO_INDEXES, Array, distinct, grown, spread
from diskreplay.read.idmap import IdMap
from diskreplay.read.marks import Marks
from diskreplay.segment import timeslices as records_of
from diskreplay.segment.buffer import IN_MEMORY
from diskreplay.storage.ranges import IdRanges

_CHANGES_KEPT = 64


class Mismatch(Exception):  # noqa: N818
    """Records that cannot follow what the catalog holds."""


class _Arrays:
    """Arrays of one length with room to spare, of which `count` rows are in use."""

    def __init__(self) -> None:
        self.count = 0

    def extend(self, more: int) -> Array:
        """Add zeroed rows, and return their indexes."""
        for name, array in vars(self).items():
            if name != "count":
                setattr(self, name, grown(array, self.count + more))
        self.count += more
        return np.arange(self.count - more, self.count)

    def reorder(self, first: int, rows: Array) -> None:
        """Make `rows` the rows from `first` on."""
        for name, array in vars(self).items():
            if name != "count":
                array[first : self.count] = array[rows]


class Slices(_Arrays):
    """A row a timeslice, which holds the timesteps from `first` to `stop`."""

    def __init__(self) -> None:
        super().__init__()
        self.episode = self.first = self.stop = self.position = NO_INDEXES
        # Add t to these for a step's address and id.
        self.address0 = self.id0 = NO_INDEXES
        # The address of the observation that the last step led to; 0 if it is not known.
        self.after = NO_INDEXES
        self.slot = self.cost = NO_INDEXES
        # The episode's neighbouring timeslices; -1 if there is none.
        self.previous = self.next = NO_INDEXES
        self.has_next_obs = self.jumps = np.zeros(0, bool)


class Episodes(_Arrays):
    """A row an episode, whose live timesteps are those from `first` to `stop`."""

    def __init__(self) -> None:
        super().__init__()
        self.id = self.first = self.stop = self.last_slice = NO_INDEXES
        self.end: Array = np.zeros(0, np.uint8)
        self.reward_sum: Array = np.zeros(0)


class Catalog:
    """What is live in one table, and where it is."""

    def __init__(self) -> None:
        self.slices = Slices()
        self.episodes = Episodes()
        self.step_ids = IdMap()
        self.episode_ids = IdMap()
        self.positions = 0
        self.live = 0
        # The costs of the live items; 0 in a table of ordinary episodes.
        self.cost = 0
        self.revision = 0
        self._changes: collections.deque[Array] = collections.deque(maxlen=_CHANGES_KEPT)
        # The revision at which timeslices moved, and the first that did. Both rise along the list.
        self._moves: list[tuple[int, int]] = []
        # The timeslices before `_front` are dead, and those before `_settled` are committed.
        self._front = 0
        self._settled = 0
        self._marks = Marks()

    def changed_since(self, revision: int) -> Array | None:
        """The timeslices that gained, lost or finished something; None if that is forgotten."""
        missed = self.revision - revision
        if missed > len(self._changes):
            return None
        return distinct(np.concatenate(list(itertools.islice(reversed(self._changes), missed))))

    def first_moved_since(self, revision: int) -> int | None:
        """The row from which on timeslices have changed rows and positions, if any have."""
        later = bisect.bisect_left(self._moves, (revision, 0))
        return self._moves[later][1] if later < len(self._moves) else None

    def append(self, records: Array) -> None:
        """Add steps that come after all others. Raises Mismatch, and is then of no further use."""
        if len(records) == 1 and self._extend_last(records):
            return
        has_steps = records["length"] > 0
        if has_steps.any():
            steps = records if has_steps.all() else records[has_steps]
            steps = steps[1:] if self._extend_last(steps) else steps
            if len(steps):
                self._append_slices(steps)
        endings = self.episode_ids.find(records["episode_id"][~has_steps])
        if len(endings := endings[endings >= 0]):
            self.episodes.end[endings] = records_of.FINISHED
            self._changed(self.episodes.last_slice[endings])

    def take_up(self, records: Array, gone_from_memory: int) -> None:
        """Take up the live records of new segments, which may hold steps that are known already.

        Addresses in memory below `gone_from_memory` belong to buffers that have been committed.
        """
        episode = self.episode_ids.find(records["episode_id"])
        known = np.zeros(len(records), np.int64)
        if (episode >= 0).any():
            known = np.where(episode >= 0, self.episodes.stop[episode] - records["first_step"], 0)
            known = np.clip(known, 0, records["length"])
        if known.any():
            moved = self._repoint(records[known > 0], known[known > 0])
            self.append(records_of.without_first(records, known))
            previous = self.slices.previous[moved]
            self._link_observations(np.concatenate([moved, previous[previous >= 0]]))
        else:
            self.append(records)
        self._settle(gone_from_memory)

    def settle_all(self) -> None:
        """Note that everything so far is committed, in the order in which it was appended."""
        self._settled = self.slices.count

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
        while (excess := (self.cost or self.live) - live) > 0:
            if not self.cost and self._evict_within_oldest(excess):
                return
            oldest = np.arange(self._front, min(self._front + excess + 16, slices.count))
            first, counts = self.live_steps(oldest)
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

    def live_steps(self, which: Array) -> tuple[Array, Array]:
        """The first live timestep of each of these timeslices, and how many are live."""
        slices = self.slices
        first = np.maximum(slices.first[which], self.episodes.first[slices.episode[which]])
        return first, np.maximum(slices.stop[which] - first, 0)

    def live_episodes(self) -> Array:
        """The episodes with live steps, in the order of their oldest ones."""
        which = np.arange(self._front, self.slices.count)
        first, counts = self.live_steps(which)
        episode = self.slices.episode[which]
        found: Array = episode[(counts > 0) & (first == self.episodes.first[episode])]
        return found

    def find_episodes(self, ids: Array) -> Array:
        """The row of each live episode id, or -1."""
        rows = self.episode_ids.find(ids)
        if not self.episodes.count:
            return rows
        return np.where(self.episodes.first[rows] < self.episodes.stop[rows], rows, -1)

    def at_positions(self, positions: Array) -> tuple[Array, Array]:
        """The timeslice and the timestep of each position."""
        slices = self.slices
        self._marks.follow(slices.position, slices.count, self.positions)
        which = self._marks.find(positions)
        return which, positions - slices.position.take(which) + slices.first.take(which)

    def are_live(self, positions: Array) -> Array:
        """For each position, or -1, whether a live step is there."""
        live: Array = positions >= 0
        which, t = self.at_positions(positions[live])
        live[live.copy()] = t >= self.live_steps(which)[0]
        return live

    def addresses(self, which: Array, timesteps: Array) -> Array:
        """The addresses of a row of rising live `timesteps` in the episode of each of `which`."""
        return self.slices.address0.take(self.holders(which, timesteps)) + timesteps

    def holders(self, which: Array, timesteps: Array) -> Array:
        """The timeslices that hold those timesteps. One column stands for all if they agree."""
        slices = self.slices
        holders = which[:, None]
        # Each pass moves all rows one link on, so passes number the timeslices in one window.
        current = which
        while np.count_nonzero(moving := timesteps[:, 0] < (first := slices.first.take(current))):
            current = np.where(moving, slices.previous.take(current), current)
            holders = np.where(timesteps < first[:, None], current[:, None], holders)
        current = which
        while np.count_nonzero(moving := timesteps[:, -1] >= (stop := slices.stop.take(current))):
            current = np.where(moving, slices.next.take(current), current)
            holders = np.where(timesteps >= stop[:, None], current[:, None], holders)
        return holders

    def next_addresses(self, which: Array, timesteps: Array, addresses: Array) -> Array:
        """The address of the observation that each of these steps led to."""
        is_last = timesteps + 1 == self.slices.stop.take(which)
        return np.where(is_last, self.slices.after.take(which), addresses + 1)

    def live_slices_of(self, episodes: Array) -> Array:
        """The timeslices with live steps of distinct live `episodes`, by episode and then time."""
        slices = self.slices
        found, ranks = [], []
        current, rank = self.episodes.last_slice[episodes], np.arange(len(episodes))
        live_from = self.episodes.first[episodes]
        while len(current):
            found.append(current)
            ranks.append(rank)
            more = slices.first[current] > live_from
            current, rank, live_from = slices.previous[current[more]], rank[more], live_from[more]
        if not found:
            return NO_INDEXES
        which = np.concatenate(found)
        return which[np.lexsort((which, np.concatenate(ranks)))]

    def live_addresses(self, which: Array) -> Array:
        """The addresses of the live steps of these timeslices, joined."""
        first, counts = self.live_steps(which)
        return spread(self.slices.address0[which] + first, counts)

    def _changed(self, which: Array) -> None:
        self._changes.append(which)
        self.revision += 1

    def _evict_within_oldest(self, count: int) -> bool:
        """Evict steps, if the oldest timeslice has more live ones than that."""
        which, live_from = self._front, self.episodes.first
        episode = self.slices.episode.item(which)
        first = max(self.slices.first.item(which), live_from.item(episode)) + count
        if first >= self.slices.stop.item(which):
            return False
        live_from[episode] = first
        self.live -= count
        self._changed(np.array([which]))
        return True

    def _extend_last(self, records: Array) -> bool:
        """Take the first record as more of the newest timeslice, if that is what it is."""
        slices, episodes = self.slices, self.episodes
        first_id, episode_id, t, length, reward_sum, end, has_next_obs, jumps, address, slot = (
            records.item(0)[:-1]
        )
        last = slices.count - 1
        if last < 0 or jumps or not length or slices.address0.item(last) != address - t:
            return False
        episode = slices.episode.item(last)
        if (
            episodes.id.item(episode) != episode_id
            or slices.stop.item(last) != t
            or slices.id0.item(last) != first_id - t
            or address < IN_MEMORY
            or not self.step_ids.extend_last(first_id, length, self.positions)
        ):
            return False
        slices.stop[last] = episodes.stop[episode] = t + length
        slices.slot[last], slices.has_next_obs[last] = slot, has_next_obs
        slices.after[last] = slot if has_next_obs else 0
        episodes.end[episode], episodes.reward_sum[episode] = end, reward_sum
        self.positions += length
        self.live += length
        self._changed(np.array([last]))
        return True

    def _append_slices(self, records: Array) -> None:
        slices, episodes = self.slices, self.episodes
        first, lengths = records["first_step"], records["length"]
        if not self.step_ids.add(records["first_id"], lengths, self.positions):
            raise Mismatch("a step id is used twice")
        episode = self._episodes_for(records)
        new = slices.extend(len(records))
        rows = slice(new[0], slices.count)
        slices.episode[rows] = episode
        slices.first[rows], slices.stop[rows] = first, first + lengths
        slices.position[rows] = self.positions + lengths.cumsum() - lengths
        slices.address0[rows] = records["address"] - first
        slices.id0[rows] = records["first_id"] - first
        slices.slot[rows], slices.jumps[rows] = records["slot"], records["jumps"]
        slices.has_next_obs[rows] = records["has_next_obs"]
        if records["cost"][0]:
            slices.cost[rows] = records["cost"]
            self.cost += int(records["cost"].sum())

        order = episode.argsort(kind="stable")
        grouped, members = episode[order], new[order]
        leads = np.append(True, grouped[1:] != grouped[:-1])
        previous = np.where(leads, episodes.last_slice[grouped], np.roll(members, 1))
        linked = previous >= 0
        if (slices.stop[previous[linked]] != slices.first[members[linked]]).any():
            raise Mismatch("a timeslice does not begin where the one before it ends")
        slices.previous[members], slices.next[rows] = previous, -1
        slices.next[previous[linked]] = members[linked]

        lasts = order[np.append(leads[1:], True)]
        ended = episode[lasts]
        episodes.last_slice[ended], episodes.stop[ended] = new[lasts], slices.stop[new[lasts]]
        episodes.end[ended] = records["end"][lasts]
        episodes.reward_sum[ended] = records["reward_sum"][lasts]
        self._link_observations(np.concatenate([new, previous[leads & linked]]))
        added = int(lengths.sum())
        self.positions += added
        self.live += added
        self._changed(new)

    def _episodes_for(self, records: Array) -> Array:
        """The episode of each record, made where it is new."""
        episodes, ids = self.episodes, records["episode_id"]
        rows = self.episode_ids.find(ids)
        unknown = np.flatnonzero(rows < 0)
        if not len(unknown):
            return rows
        openers = unknown[np.sort(np.unique(ids[unknown], return_index=True)[1])]
        self.episode_ids.add(ids[openers], np.ones(len(openers), np.int64), episodes.count)
        new = episodes.extend(len(openers))
        episodes.id[new], episodes.first[new] = ids[openers], records["first_step"][openers]
        episodes.last_slice[new] = -1
        return self.episode_ids.find(ids)

    def _link_observations(self, which: Array) -> None:
        slices = self.slices
        following = slices.next[which]
        slices.after[which] = np.where(
            (following >= 0) & ~slices.jumps[following],
            slices.address0[following] + slices.first[following],
            np.where(slices.has_next_obs[which], slices.slot[which], 0),
        )

    def _repoint(self, records: Array, known: Array) -> Array:
        """Point the timeslices that hold the first `known` steps of `records` at them."""
        slices = self.slices
        first_ids = records["first_id"]
        ends = self.step_ids.find(np.concatenate([first_ids, first_ids + known - 1]))
        if (ends < 0).any():
            raise Mismatch("a step has changed its id")
        low, high = self.at_positions(np.array([ends.min(), ends.max()]))[0]
        candidates = np.arange(low, high + 1)
        last_ids = slices.id0[candidates] + slices.stop[candidates] - 1
        by_id = records[first_ids.argsort()]
        home = by_id[np.maximum(by_id["first_id"].searchsorted(last_ids, "right") - 1, 0)]
        inside = (home["first_id"] <= last_ids) & (last_ids < home["first_id"] + home["length"])
        moved: Array = candidates[inside]
        home = home[inside]
        slices.address0[moved] = home["address"] - home["first_step"]
        slices.slot[moved], slices.has_next_obs[moved] = home["slot"], home["has_next_obs"]
        return moved

    def _settle(self, gone_from_memory: int) -> None:
        """Put what was not committed before into the order of commits, which addresses tell."""
        slices = self.slices
        tail = np.arange(self._settled, slices.count)
        addresses = slices.address0[tail] + slices.stop[tail] - 1
        # What a commit left behind was evicted or deleted, and so is older than what it kept.
        addresses[(addresses >= IN_MEMORY) & (addresses < gone_from_memory)] = 0
        in_order = tail[addresses.argsort(kind="stable")]
        if len(moved := np.flatnonzero(in_order != tail)):
            self._reorder(int(tail[moved[0]]), in_order[moved[0] :])
        self._front = min(self._front, self._settled)
        self._settled += int((addresses < IN_MEMORY).sum())

    def _reorder(self, first: int, old_rows: Array) -> None:
        """Put the timeslices from `first` on into the order of `old_rows`."""
        slices, rows = self.slices, np.arange(first, self.slices.count)
        start, new_rows = slices.position.item(first), first + old_rows.argsort()
        slices.reorder(first, old_rows)

        earlier = slices.previous[rows]
        for links, owners in (
            (slices.previous, rows),
            (slices.next, np.concatenate([earlier[(earlier >= 0) & (earlier < first)], rows])),
            (self.episodes.last_slice, distinct(slices.episode[rows])),
        ):
            owners = owners[links[owners] >= first]
            links[owners] = new_rows[links[owners] - first]

        lengths = slices.stop[rows] - slices.first[rows]
        slices.position[rows] = start + lengths.cumsum() - lengths
        # Another object, because samplers need the old one to move their priorities.
        self.step_ids = self.step_ids.below(start)
        self.step_ids.add(slices.id0[rows] + slices.first[rows], lengths, start)
        self._marks.forget_from(first, start)
        while self._moves and self._moves[-1][1] >= first:
            self._moves.pop()
        self._moves.append((self.revision, first))
        self._changed(rows)
