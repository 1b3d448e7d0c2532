"""The view for learners that train on whole episodes, such as QMIX and policies of tokens."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array, greatest
from diskreplay.errors import UsageError
from diskreplay.kernels.rows import AddressRanges
from diskreplay.read.column_selection import ColumnSelection
from diskreplay.read.drawable import EpisodeFilter
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling import meta_values
from diskreplay.sampling.batch_limits import refuse_large_batch
from diskreplay.sampling.episode_groups import EpisodeGroups
from diskreplay.sampling.returns import ReturnsToGo
from diskreplay.segment.schema import Schema

GROUPS = "groups"
# Those of the added keys that have an axis of steps, as the stored columns do.
KEYS_BY_STEP = frozenset({"mask", "returns_to_go", "step_ids"})


@dataclass(frozen=True, kw_only=True)
class Episodes:
    """Whole episodes: columns of shape `(n, longest in the batch, ...)`, with zeros on the right.

    Only finished episodes that have lost no step to eviction are drawn. A batch has `mask`,
    `lengths`, and as `ids` the ids of the first steps. Selectors, priorities and `len` go by
    episode. `next_obs` comes when the sampler's `columns` names it; a last step whose next
    observation is unknown then counts as padding, unless it is terminal.

    Args:
        group_by: With "meta/KEY", the live episodes with equal values for that key are drawn
            together, in adjacent rows, and `groups` numbers each row's group from 0. `n` and `len`
            then count groups, and selectors go by a group's first row. An episode without a value
            is not drawn, and nor is a group with a member that cannot be drawn. `get` and
            `update_priorities` take any member's id, and a group gets the greatest of the
            priorities that one call gives its members.
        returns_to_go: Add each step's return, its own reward included.
        gamma: The discount of `returns_to_go`.
    """

    group_by: str | None = None
    returns_to_go: bool = False
    gamma: float = 1.0

    def __post_init__(self) -> None:
        if self.group_by is not None:
            group_by = validation.label("group_by", self.group_by)
            if not group_by.startswith(meta_values.PREFIX):
                raise UsageError(
                    f'group_by must name a key of the episodes\' meta, as "meta/prompt" does, got '
                    f"{group_by!r}."
                )
        vars(self).update(
            returns_to_go=validation.flag("returns_to_go", self.returns_to_go),
            gamma=validation.real("gamma", self.gamma, 1),
        )


class EpisodePlan:
    """The `ViewPlan` that reads whole episodes. An episode's only drawable step is its first.

    The steps of a timeslice have consecutive addresses, so they are read as one range.

    Args:
        view: The options.
        schema: The table's schema.
        names: The columns, or parts of columns, to read.
        extras: The wanted keys among this class's `extras`.
    """

    stride = 1
    extras = ("step_ids",)

    def __init__(
        self, view: Episodes, schema: Schema, names: Sequence[str], extras: Collection[str]
    ) -> None:
        self._columns = columns = ColumnSelection.named(schema, names)
        self._needs_next_obs = bool(columns.next_paths)
        self._returns = ReturnsToGo(schema, view.gamma) if view.returns_to_go else None
        self._wants_step_ids = "step_ids" in extras
        # These are the least that an episode takes. `read` checks the size of the drawn ones.
        self.steps_per_draw = 1
        self.bytes_per_draw = schema.row_bytes([*columns.paths, *columns.next_paths])

    @staticmethod
    def added_keys(view: Episodes) -> list[str]:
        """Return the keys that this view always adds to the stored columns."""
        keys = ["mask", "lengths"]
        if view.returns_to_go:
            keys.append("returns_to_go")
        if view.group_by is not None:
            keys.append(GROUPS)
        return keys

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        """Return each episode's range of drawable timesteps: just 0 if it is whole, or none."""
        first, stop = steps.bounds(episode_rows, with_next_obs=self._needs_next_obs)
        # Once timestep 0 is evicted, `first` is no longer below the upper bound.
        return first, np.minimum(stop, steps.are_finished(episode_rows))

    def read(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> dict[str, Any]:
        """Return the episodes that begin with these steps. Raises if they are too many steps."""
        episode_rows = steps.episodes_of(slice_rows)
        _, lengths = steps.bounds(episode_rows, with_next_obs=self._needs_next_obs)
        shape = count, longest = len(lengths), greatest(lengths) if len(lengths) else 0
        refuse_large_batch(count, longest, longest * self.bytes_per_draw)
        range_slices, first, counts, places, mask = steps.whole_episodes(
            slice_rows, lengths, longest
        )
        ranges = AddressRanges(steps.addresses(range_slices, first), counts, places, shape)
        next_ranges = None
        if self._needs_next_obs:
            next_ranges = _next_obs_ranges(steps, ranges, range_slices, first)
        batch = self._columns.read_ranges(steps, ranges, next_ranges)
        if self._returns is not None:
            returns = self._returns.at(steps, episode_rows, np.arange(longest) * mask)
            returns[~mask] = 0
            batch["returns_to_go"] = returns
        batch["mask"], batch["lengths"] = mask, lengths
        if self._wants_step_ids:  # Within a timeslice, ids are consecutive as addresses are.
            id_ranges = ranges._replace(starts=steps.step_ids(range_slices, first))
            batch["step_ids"] = id_ranges.to_array(blank=-1)
        return batch


class GroupPlan(EpisodePlan):
    """The `ViewPlan` for `group_by`. The `Batcher` hands `read` the members of the drawn groups.

    Attributes:
        groups: Which episodes belong together.
        episode_filter: Says which episodes may be drawn; None for all. The `BatchReader` sets it.
    """

    episode_filter: EpisodeFilter | None = None

    def __init__(
        self, view: Episodes, schema: Schema, names: Sequence[str], extras: Collection[str]
    ) -> None:
        super().__init__(view, schema, names, extras)
        self.groups = EpisodeGroups(cast(str, view.group_by))

    def follow(self, steps: LiveSteps, slice_rows: Array, kept_rows: int) -> Array:
        """Update which groups can be drawn, as `SpanningBounds` says."""
        return self.groups.follow(steps, self._are_ready, starts_over=not kept_rows)

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        """Return each episode's range of drawable timesteps: just 0 for a leader, or none."""
        first, _ = steps.bounds(episode_rows)
        return first, self.groups.are_leaders(episode_rows).astype(np.int64)

    def _are_ready(self, steps: LiveSteps, episode_rows: Array) -> Array:
        """Return whether the sampler could draw each episode if there were no groups."""
        low, high = super().bounds(steps, episode_rows)
        are_ready: Array = low < high
        if self.episode_filter is not None:
            are_ready &= self.episode_filter(steps, episode_rows)
        return are_ready


def _next_obs_ranges(
    steps: LiveSteps, ranges: AddressRanges, slice_rows: Array, first_timesteps: Array
) -> AddressRanges:
    """Return the addresses of the observations that the steps in `ranges` led to.

    Each range becomes two: its steps after the first, and what its last step led to.
    """
    starts, counts, places, shape = ranges
    to_last = counts - 1
    after_last = steps.next_obs_addresses(slice_rows, first_timesteps + to_last, starts + to_last)
    pairs = np.empty((3, len(starts), 2), np.int64)
    pairs[:, :, 0] = starts + 1, to_last, places
    pairs[0, :, 1], pairs[1, :, 1], pairs[2, :, 1] = after_last, 1, places + to_last
    next_starts, next_counts, next_places = pairs.reshape(3, -1)
    return AddressRanges(next_starts, next_counts, next_places, shape)
