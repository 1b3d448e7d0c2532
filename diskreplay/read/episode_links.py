"""Which live episode follows which, for windows that go on across the ends of episodes.

A streamed episode follows the one that came before it on its stream, if that one is live. Episodes
that were not streamed follow one another in the order in which they are stored. Only live episodes
count, so all handles at one version agree.

The episodes that are live, and that the sampler allows, are *members*. A member's *head* is the
slice row of its oldest live step.
"""

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array, distinct, grown
from diskreplay._util.sorted_set import SortedSet
from diskreplay.read.catalog import Catalog
from diskreplay.segment.timeslices import NOT_STREAMED


class EpisodeLinks:
    """Where one sampler's windows go on after each episode. An update costs what has changed.

    Args:
        catalog: The table's catalog.
        most_ahead: The steps that a window has after its first.
    """

    def __init__(self, catalog: Catalog, most_ahead: int) -> None:
        self._catalog = catalog
        self._most_ahead = most_ahead
        # All of these go by episode row. The head is -1 unless the episode is a member.
        self._head = NO_INDEXES
        # Windows use the episode's steps up to this timestep.
        self._stop = NO_INDEXES
        # The member that follows, or -1; and the episode that this one follows or once followed.
        self._successor = self._predecessor = NO_INDEXES
        # The slice row and the timestep of the first usable step in the episodes that follow, and
        # the number of those steps, counted up to `most_ahead`.
        self._next_slice = self._next_first = self._ahead = NO_INDEXES
        # The heads of the members that were not streamed.
        self._unstreamed_heads = SortedSet()
        # By slice row: its episode row, which the catalog forgets in a truncation.
        self._episode_of_head = NO_INDEXES
        self._slice_count = 0

    def window_starts(self, episode_rows: Array) -> tuple[Array, Array]:
        """Each episode's range of timesteps from which a whole window can be read."""
        stop = self._stop.take(episode_rows) + self._ahead.take(episode_rows)
        first = self._catalog.episodes.first.take(episode_rows)
        return first, np.maximum(stop - self._most_ahead, first)

    def windows(self, slice_rows: Array, timesteps: Array) -> tuple[Array, Array, Array]:
        """Find the window that begins at each given step.

        Returns three arrays with a row for each window: the slice rows, the timesteps, and whether
        the window enters another episode at that step.
        """
        slices = self._catalog.slices
        ranges = slices.episode, slices.stop, slices.next
        episodes = self._stop, self._next_slice, self._next_first
        return kernels.chase(ranges, episodes, slice_rows, timesteps, self._most_ahead + 1)

    def update(
        self, slice_rows: Array, kept_rows: int, stop: Array, allowed: Array | None
    ) -> Array:
        """Catch up with the catalog. Returns the members that have more or fewer steps ahead now.

        Args:
            slice_rows, kept_rows: What has changed, as in `IntervalChange`.
            stop: For the episode of each slice row: the timestep up to which steps are usable.
            allowed: Likewise: whether the episode may be a member. None allows all.
        """
        slices, episodes = self._catalog.slices, self._catalog.episodes
        if episodes.count > len(self._head):
            self._make_room(episodes.count)
        episode_rows = slices.episode.take(slice_rows)
        self._stop[episode_rows] = stop

        # A head stays while its timeslice holds the episode's oldest live step.
        first, heads = episodes.first.take(episode_rows), self._head.take(episode_rows)
        is_settled = (heads >= 0) & (first < slices.stop.take(heads))
        if allowed is not None:
            is_settled = np.where(allowed, is_settled, heads < 0)
        changed = episode_rows
        if kept_rows < self._slice_count or np.count_nonzero(is_settled) < len(is_settled):
            relinked = self._move_heads(slice_rows, kept_rows, allowed)
            changed = distinct(np.concatenate([episode_rows, relinked]))
        self._slice_count = slices.count

        recounted = kernels.count_ahead(
            (self._predecessor, self._successor),
            (self._head, episodes.first, self._stop),
            (self._next_slice, self._next_first, self._ahead),
            changed,
            self._most_ahead,
        )
        members: Array = recounted[self._head.take(recounted) >= 0]
        return members

    def _make_room(self, count: int) -> None:
        self._head = grown(self._head, count, -1)
        self._stop = grown(self._stop, count)
        self._successor = grown(self._successor, count, -1)
        self._predecessor = grown(self._predecessor, count, -1)
        self._next_slice = grown(self._next_slice, count, -1)
        self._next_first = grown(self._next_first, count)
        self._ahead = grown(self._ahead, count)

    def _move_heads(self, slice_rows: Array, kept_rows: int, allowed: Array | None) -> Array:
        """Find the heads of the changed episodes anew, and link those whose heads have moved.

        Returns the episodes that have a new head or a new successor.
        """
        slices, episodes = self._catalog.slices, self._catalog.episodes
        episode_rows = slices.episode.take(slice_rows)
        truncated = self._episode_of_head[kept_rows : self._slice_count]
        truncated = truncated[truncated >= 0]
        truncated = truncated[self._head.take(truncated) >= kept_rows]
        rows = distinct(np.concatenate([episode_rows, truncated]))
        old_heads = self._head.take(rows)

        # A new head is a changed timeslice, or else follows one that was evicted just to its end.
        first = episodes.first.take(episode_rows)
        is_evicted = slices.stop.take(slice_rows) <= first
        candidates = np.where(is_evicted, slices.next.take(slice_rows), slice_rows)
        is_head = (slices.first.take(candidates) <= first) & (first < slices.stop.take(candidates))
        is_head &= candidates >= 0
        has_lost_head = slices.stop.take(self._head.take(episode_rows)) <= first
        if allowed is not None:
            is_head &= allowed
            has_lost_head |= ~allowed
        self._head[episode_rows[has_lost_head]] = self._head[truncated] = -1
        self._head[episode_rows[is_head]] = candidates[is_head]
        self._episode_of_head = grown(self._episode_of_head, slices.count, -1)
        self._episode_of_head[candidates[is_head]] = episode_rows[is_head]

        has_moved = (old_heads != self._head.take(rows)) | (old_heads >= kept_rows)
        rows, old_heads = rows[has_moved], old_heads[has_moved]
        is_streamed = episodes.previous_id.take(rows) != NOT_STREAMED
        relinked = [rows]
        if np.count_nonzero(is_streamed):
            relinked.append(self._link_streamed(rows[is_streamed]))
        if np.count_nonzero(is_streamed) < len(rows):
            relinked.append(self._link_unstreamed(rows[~is_streamed], old_heads[~is_streamed]))
        return np.concatenate(relinked)

    def _link_streamed(self, rows: Array) -> Array:
        """Link these episodes to those before them on their streams, and return the latter."""
        episodes = self._catalog.episodes
        before = self._catalog.episode_ids.find(episodes.previous_id.take(rows))
        self._predecessor[rows] = before
        rows, before = rows[before >= 0], before[before >= 0]
        # Several episodes can name the same one. Of the members among them, the last one follows.
        is_live = episodes.first.take(before) < episodes.stop.take(before)
        has_left = is_live & (self._head.take(rows) < 0)
        rivals = self._successor.take(before)
        if np.count_nonzero(has_left):
            (former,) = np.isin(self._predecessor[: episodes.count], before[has_left]).nonzero()
            rivals = np.concatenate([rivals, former])
        rows = np.concatenate([rows, rivals[rivals >= 0]])
        rows = rows[self._head.take(rows) >= 0]
        rows = rows.take(self._head.take(rows).argsort(kind="stable"))
        self._successor[before] = -1
        self._successor[self._predecessor.take(rows)] = rows
        return before

    def _link_unstreamed(self, rows: Array, old_heads: Array) -> Array:
        """Move these episodes in the order of storage. Returns those with a new successor."""
        self._successor[rows] = self._predecessor[rows] = -1
        new_heads = self._head.take(rows)
        old_heads, new_heads = old_heads[old_heads >= 0], new_heads[new_heads >= 0]
        self._unstreamed_heads.replace(old_heads, new_heads)
        heads = self._unstreamed_heads.numbers
        if not len(heads):
            return NO_INDEXES
        # Each place is a gap between two heads, where one has left or beside one that has come.
        places = heads.searchsorted(np.concatenate([old_heads, new_heads, new_heads + 1]))
        episode_of = self._catalog.slices.episode
        before = np.where(places > 0, episode_of.take(heads.take(places - 1)), -1)
        after = np.where(places < len(heads), episode_of.take(heads.take(places, mode="clip")), -1)
        self._predecessor[after[after >= 0]] = before[after >= 0]
        self._successor[before[before >= 0]] = after[before >= 0]
        relinked: Array = before[before >= 0]
        return relinked
