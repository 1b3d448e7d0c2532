"""How often each item was drawn before it was evicted."""

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, grown
from diskreplay.read.live_steps import LiveSteps
from diskreplay.rllib.recent_stats import Summary

_GONE = -1


class Hits:
    """Counts this handle's draws of each item. `evicted` sums up the counts of those that left."""

    def __init__(self) -> None:
        self.evicted = Summary("evicted_hit")
        self._steps: LiveSteps | None = None
        self._revision = 0
        # By episode row, of which there were `_rows` at the last look.
        self._counts = NO_INDEXES
        self._rows = 0
        self._evicted_before: int | None = None

    def drawn(self, episode_rows: Array) -> None:
        """Count a draw of each."""
        np.add.at(self._counts, episode_rows, 1)

    def follow(self, steps: LiveSteps, evicted: int) -> None:
        """Push the counts of newly evicted items. `evicted` is how many there have ever been."""
        if self._evicted_before is None:
            self._evicted_before = evicted
        if steps is not self._steps:
            self._move_to(steps)
        elif steps.revision != self._revision:
            self._counts = grown(self._counts, steps.episode_count)
            rows = steps.episodes_changed_since(self._revision)
            gone = rows[_are_dead(steps, rows) & (self._counts[rows] != _GONE)]
            self.evicted.push(self._counts[gone])
            self._counts[gone] = _GONE
        self._steps, self._revision, self._rows = steps, steps.revision, steps.episode_count
        # Some items come and go between two looks.
        if (unseen := evicted - self._evicted_before - self.evicted.count) > 0:
            self.evicted.push(np.broadcast_to(0, unseen))

    def _move_to(self, steps: LiveSteps) -> None:
        counts = np.where(_are_dead(steps, np.arange(steps.episode_count)), _GONE, 0)
        if self._steps is not None:
            (old,) = (self._counts[: self._rows] != _GONE).nonzero()
            new = steps.find_episodes(self._steps.episode_ids(old))
            counts[new[new >= 0]] = self._counts[old[new >= 0]]
            self.evicted.push(self._counts[old[new < 0]])
        self._counts = counts


def _are_dead(steps: LiveSteps, episode_rows: Array) -> Array:
    dead: Array = np.equal(*steps.bounds(episode_rows))
    return dead
