"""Returns-to-go, computed once for each finished episode, when it is first drawn."""

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, distinct, grown
from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError
from diskreplay.kernels import spread
from diskreplay.read.live_steps import LiveSteps
from diskreplay.segment.paths import leaves
from diskreplay.segment.schema import REWARDS, Schema

_NOT_COMPUTED = np.iinfo(np.int64).max
# Episodes are computed in groups of about this many steps, which bounds the temporary memory.
_STEPS_AT_ONCE = 1 << 18


class ReturnsToGo:
    """A cache of each step's discounted return, its own reward included.

    It belongs to one `LiveSteps`, and empties itself when it is used with another. The returns of
    all cached episodes lie in one array, one episode after another.
    """

    def __init__(self, schema: Schema, gamma: float) -> None:
        if schema.rewards is None:
            raise SchemaError(
                f"returns_to_go needs the column 'rewards', but the table has only "
                f"{listed(list(schema.tree))}. Store the reward under that name."
            )
        self._reward_paths = leaves(schema.tree[REWARDS])
        layout = schema.columns[self._reward_paths[0]].layout
        self._gamma = gamma
        self._steps: LiveSteps | None = None
        # The first `_used` rows of `_returns` are filled.
        self._returns = np.zeros((0, *layout.shape), np.promote_types(layout.dtype, np.float32))
        self._used = 0
        # By episode row: the number to add to a timestep to get its index in `_returns`.
        self._offsets = NO_INDEXES

    def at(self, steps: LiveSteps, episode_rows: Array, timesteps: Array) -> Array:
        """Return the returns-to-go at live timesteps of finished episodes.

        `timesteps` is 2-D, with one row for each of the `episode_rows`.
        """
        if steps is not self._steps:
            self._offsets, self._used, self._steps = NO_INDEXES, 0, steps
        self._offsets = grown(self._offsets, steps.episode_count, _NOT_COMPUTED)
        offsets = self._offsets.take(episode_rows)
        if np.count_nonzero(offsets == _NOT_COMPUTED):
            new_rows = distinct(episode_rows[offsets == _NOT_COMPUTED])
            first, stop = steps.bounds(new_rows)
            group_numbers = (stop - first).cumsum() // _STEPS_AT_ONCE
            for group in np.split(new_rows, np.flatnonzero(np.diff(group_numbers)) + 1):
                self._compute(steps, group)
            offsets = self._offsets.take(episode_rows)
        return self._returns.take(offsets[:, None] + timesteps, axis=0)

    def _compute(self, steps: LiveSteps, episode_rows: Array) -> None:
        """Append the returns of these episodes' live steps to the cache."""
        first, stop = steps.bounds(episode_rows)
        lengths = stop - first
        addresses = steps.range_addresses(steps.step_ranges(episode_rows))
        (rewards,) = steps.gather(self._reward_paths, addresses)
        start, end = self._used, self._used + len(rewards)
        self._returns = grown(self._returns, end)
        self._returns[start:end] = _discounted_sums(rewards, lengths, self._gamma)
        self._used = end
        episode_starts = start + lengths.cumsum() - lengths
        self._offsets[episode_rows] = episode_starts - first


def _discounted_sums(rewards: Array, lengths: Array, gamma: float) -> Array:
    """Return each step's return, given the joined rewards of episodes that have these lengths.

    Before each pass, a step's sum covers `reach` rewards. Adding the discounted sum of the step
    `reach` further on doubles that, so there are about log2(length) passes. Unlike differences of
    one running sum, this lets no episode's large rewards or NaNs spoil another's returns.
    """
    sums = rewards.astype(np.float64)
    # For each step, how many steps its episode has from there on: 3, 2, 1 for a length of 3.
    steps_left = spread(lengths, lengths, -1).reshape(-1, *[1] * (rewards.ndim - 1))
    reach = 1
    with np.errstate(all="ignore"):
        while reach < lengths.max() and gamma > 0:
            sums[:-reach] += np.where(steps_left[:-reach] > reach, gamma**reach * sums[reach:], 0)
            reach *= 2
    return sums
