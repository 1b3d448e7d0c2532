"""Counts how often each item was drawn before its eviction: RLlib's `evicted_hit` statistics."""

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, grown
from diskreplay.read.live_steps import LiveSteps
from diskreplay.rllib.recent_stats import RecentValues

# In place of the count of an item that is no longer live, so that it is not reported again.
_EVICTED = -1


class DrawCounts:
    """Counts this handle's draws of each item. An item is one episode of the catalog.

    Attributes:
        of_evicted: The final counts of the items that were evicted since this object was made.
    """

    def __init__(self) -> None:
        self.of_evicted = RecentValues("evicted_hit")
        # The live steps at the last `update`, with their revision and their episode count then.
        self._steps: LiveSteps | None = None
        self._revision = 0
        self._episode_count = 0
        # By episode row. The array may have spare room at its end.
        self._counts = NO_INDEXES
        # How many items had been evicted at the first `update`.
        self._evicted_at_start: int | None = None

    def count_draws(self, episode_rows: Array) -> None:
        """Count one draw for each entry of `episode_rows`."""
        np.add.at(self._counts, episode_rows, 1)

    def update(self, steps: LiveSteps, total_evicted: int) -> None:
        """Make room for new items, and move the counts of newly evicted ones to `of_evicted`.

        `total_evicted` is the number of items that the table has ever evicted.
        """
        if self._evicted_at_start is None:
            self._evicted_at_start = total_evicted
        if steps is not self._steps:  # This is the first call, or the catalog was built again.
            self._renumber(steps)
        elif steps.revision != self._revision:
            self._counts = grown(self._counts, steps.episode_count)
            rows = steps.episodes_changed_since(self._revision)
            newly_evicted = rows[_are_evicted(steps, rows) & (self._counts[rows] != _EVICTED)]
            self.of_evicted.push(self._counts[newly_evicted])
            self._counts[newly_evicted] = _EVICTED
        # One statement, so that Ctrl-C cannot leave the three describing different moments.
        self._steps, self._revision, self._episode_count = (
            steps,
            steps.revision,
            steps.episode_count,
        )
        # Items that were both added and evicted since the last update were never drawn.
        never_seen = total_evicted - self._evicted_at_start - self.of_evicted.count
        if never_seen > 0:
            self.of_evicted.push(np.broadcast_to(0, never_seen))

    def _renumber(self, steps: LiveSteps) -> None:
        """Carry the counts over, by episode id, to a rebuilt catalog with other episode rows."""
        counts = np.where(_are_evicted(steps, np.arange(steps.episode_count)), _EVICTED, 0)
        if self._steps is not None:
            (old_rows,) = (self._counts[: self._episode_count] != _EVICTED).nonzero()
            new_rows = steps.find_episodes(self._steps.episode_ids(old_rows))
            is_live = new_rows >= 0
            counts[new_rows[is_live]] = self._counts[old_rows[is_live]]
            self.of_evicted.push(self._counts[old_rows[~is_live]])
        self._counts = counts


def _are_evicted(steps: LiveSteps, episode_rows: Array) -> Array:
    """Return, for each episode, whether its range of live timesteps is empty."""
    is_empty: Array = np.equal(*steps.bounds(episode_rows))
    return is_empty
