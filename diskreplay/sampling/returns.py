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
_STEPS_AT_ONCE = 1 << 18


class ReturnsToGo:
    """The returns of the episodes of one `LiveSteps`. It starts anew when it is shown another."""

    def __init__(self, schema: Schema, gamma: float) -> None:
        if schema.rewards is None:
            raise SchemaError(
                f"returns_to_go needs the column 'rewards', but the table has only "
                f"{listed(list(schema.tree))}. Store the reward under that name."
            )
        self._rewards = leaves(schema.tree[REWARDS])
        layout = schema.columns[self._rewards[0]].layout
        self._gamma = gamma
        self._steps: LiveSteps | None = None
        self._values = np.zeros((0, *layout.shape), np.promote_types(layout.dtype, np.float32))
        self._count = 0
        # By episode row: add a timestep to it for the index of that step's value.
        self._offsets = NO_INDEXES

    def at(self, steps: LiveSteps, episode_rows: Array, timesteps: Array) -> Array:
        """The returns at a row of live `timesteps` for each of these finished episodes."""
        if steps is not self._steps:
            self._offsets, self._count, self._steps = NO_INDEXES, 0, steps
        self._offsets = grown(self._offsets, steps.episode_count, _NOT_COMPUTED)
        offsets = self._offsets.take(episode_rows)
        if np.count_nonzero(offsets == _NOT_COMPUTED):
            new = distinct(episode_rows[offsets == _NOT_COMPUTED])
            first, stop = steps.bounds(new)
            blocks = (stop - first).cumsum() // _STEPS_AT_ONCE
            for rows in np.split(new, np.flatnonzero(np.diff(blocks)) + 1):
                self._compute(steps, rows)
            offsets = self._offsets.take(episode_rows)
        return self._values.take(offsets[:, None] + timesteps, axis=0)

    def _compute(self, steps: LiveSteps, episode_rows: Array) -> None:
        first, stop = steps.bounds(episode_rows)
        lengths = stop - first
        (rewards,) = steps.gather(
            self._rewards, steps.range_addresses(steps.step_ranges(episode_rows))
        )
        start, count = self._count, self._count + len(rewards)
        self._values = grown(self._values, count)
        self._values[start:count] = _discounted_sums(rewards, lengths, self._gamma)
        self._count = count
        self._offsets[episode_rows] = start + lengths.cumsum() - lengths - first


def _discounted_sums(rewards: Array, lengths: Array, gamma: float) -> Array:
    """The return from each step of some joined episodes. Each pass doubles the steps in a sum.

    Unlike differences of one running sum, this lets no episode's size or NaN reach another.
    """
    sums = rewards.astype(np.float64)
    steps_left = spread(lengths, lengths, -1).reshape(-1, *[1] * (rewards.ndim - 1))
    reach = 1
    with np.errstate(all="ignore"):
        while reach < lengths.max() and gamma > 0:
            sums[:-reach] += np.where(steps_left[:-reach] > reach, gamma**reach * sums[reach:], 0)
            reach *= 2
    return sums
