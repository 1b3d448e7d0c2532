"""Returns-to-go, computed once for each finished episode, when it is first drawn."""

import itertools

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, distinct, greatest, grown
from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError
from diskreplay.kernels import add_at, sum_to_episode_ends
from diskreplay.read.live_steps import LiveSteps
from diskreplay.segment.paths import leaves
from diskreplay.segment.schema import REWARDS, Schema

_NOT_COMPUTED = np.iinfo(np.int64).max
# Episodes are computed in groups of about this many steps, which bounds the temporary memory.
_STEPS_AT_ONCE = 1 << 18
# An episode whose returns are cached for the timesteps from `first` up to `stop`. A restore can
# take an episode's end away, so its id alone does not tell its rewards.
_EPISODE = np.dtype([(name, np.int64) for name in ("id", "last_step_id", "first", "stop")])


class ReturnsToGo:
    """A cache of each step's discounted return, its own reward included.

    The returns of all cached episodes lie in one array, one episode after another. When the catalog
    is rebuilt, those of dead episodes are dropped, and the others stay.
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
        # The first `_episode_count` rows say whose returns those are, in the same order.
        self._episodes = np.zeros(0, _EPISODE)
        self._episode_count = 0
        # By episode row: the number to add to a timestep to get its index in `_returns`.
        self._offsets = NO_INDEXES

    def at(self, steps: LiveSteps, episode_rows: Array, timesteps: Array) -> Array:
        """Return the returns-to-go at live timesteps of finished episodes.

        `timesteps` is 2-D, with one row for each of the `episode_rows`.
        """
        if steps is not self._steps:
            self._move_to(steps)
        self._offsets = grown(self._offsets, steps.episode_count, _NOT_COMPUTED)
        offsets = self._offsets.take(episode_rows)
        if len(offsets) and greatest(offsets) == _NOT_COMPUTED:
            new_rows = distinct(episode_rows[offsets == _NOT_COMPUTED])
            first, stop = steps.bounds(new_rows)
            group_numbers = (stop - first).cumsum() // _STEPS_AT_ONCE
            edges = (group_numbers[1:] != group_numbers[:-1]).nonzero()[0] + 1
            for start, end in itertools.pairwise([0, *edges.tolist(), len(new_rows)]):
                self._compute(steps, new_rows[start:end])
        return self._returns.take(add_at(self._offsets, episode_rows, timesteps), axis=0)

    def _move_to(self, steps: LiveSteps) -> None:
        """Keep the episodes that a new catalog has with the same end, and with no earlier steps."""
        episodes = self._episodes[: self._episode_count]
        episode_rows = steps.find_episodes(episodes["id"])
        is_kept = episode_rows >= 0
        before, now = episodes[is_kept], _describe(steps, episode_rows[is_kept])
        has_same_end = now[["last_step_id", "stop"]] == before[["last_step_id", "stop"]]
        is_kept[is_kept] = has_same_end & (now["first"] >= before["first"])
        returns = self._returns[: self._used][is_kept.repeat(_lengths(episodes))]
        offsets = np.full(steps.episode_count, _NOT_COMPUTED)
        # Atomic (see _runtime/atomic.py), so that an interrupt leaves the cache whole or empty.
        self._steps, self._offsets, self._used, self._episode_count = steps, offsets, 0, 0
        self._append(episode_rows[is_kept], episodes[is_kept], returns)

    def _compute(self, steps: LiveSteps, episode_rows: Array) -> None:
        """Add the returns of these episodes' live steps to the cache."""
        episodes = _describe(steps, episode_rows)
        addresses = steps.range_addresses(steps.step_ranges(episode_rows))
        (rewards,) = steps.gather(self._reward_paths, addresses)
        returns = _discounted_sums(rewards, _lengths(episodes), self._gamma)
        self._append(episode_rows, episodes, returns)

    def _append(self, episode_rows: Array, episodes: Array, returns: Array) -> None:
        """Cache the joined returns of some episodes, given by their rows and their records."""
        start, end = self._used, self._used + len(returns)
        self._returns = grown(self._returns, end)
        self._returns[start:end] = returns
        episode_count = self._episode_count + len(episodes)
        self._episodes = grown(self._episodes, episode_count)
        self._episodes[self._episode_count : episode_count] = episodes
        self._used, self._episode_count = end, episode_count  # Atomic (see _runtime/atomic.py).
        self._offsets[episode_rows] = start + _lengths(episodes).cumsum() - episodes["stop"]


def _describe(steps: LiveSteps, episode_rows: Array) -> Array:
    """Return a record of `_EPISODE` for each of these live episodes."""
    episodes = np.empty(len(episode_rows), _EPISODE)
    episodes["id"] = steps.episode_ids(episode_rows)
    episodes["first"], episodes["stop"] = steps.bounds(episode_rows)
    episodes["last_step_id"] = steps.step_ids(steps.last_slices(episode_rows), episodes["stop"] - 1)
    return episodes


def _lengths(episodes: Array) -> Array:
    lengths: Array = episodes["stop"] - episodes["first"]
    return lengths


def _discounted_sums(rewards: Array, lengths: Array, gamma: float) -> Array:
    """Return each step's return, given the joined rewards of episodes that have these lengths."""
    sums = rewards.astype(np.float64)
    pass_count = (greatest(lengths) - 1).bit_length() if gamma > 0 else 0
    sum_to_episode_ends(sums, lengths, np.array([gamma**2**k for k in range(pass_count)]))
    return sums
