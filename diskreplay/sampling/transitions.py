"""The view for value learning: a step, and what it led to."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError
from diskreplay.read.column_selection import ColumnSelection
from diskreplay.read.live_steps import BLANK, LiveSteps
from diskreplay.sampling import batch_limits, misnamed_columns
from diskreplay.sampling.goals import Goals, checked_goals, goal_keys
from diskreplay.sampling.returns import ReturnsToGo
from diskreplay.segment.paths import nest
from diskreplay.segment.schema import NEXT_OBS, OBS, REWARDS, TERMINATEDS, TRUNCATEDS, Schema

_ACTIONS = "actions"


@dataclass(frozen=True, kw_only=True)
class Transitions:
    """A step's columns, with `next_obs` and `discounts`.

    A transition spans k = min(n_step, steps stored from here in the episode) steps. `rewards` is
    their discounted sum, `next_obs` and the flags are those of the last, and `discounts` is
    gamma**k, or 0 after termination. A last step whose next observation is unknown is left out,
    unless it is terminal: then that observation is zeros. One reward a step gives `rewards` of
    shape `(n,)`, like `discounts`, even if it was stored with an axis.

    Other columns are those of the first step. So `n_step` refuses one that looks like a reward, a
    next observation or a flag under another name, such as `reward`, `next_state` or `dones`.

    Args:
        n_step: The most steps that a transition spans.
        gamma: The discount for each step.
        frame_stack: Above 1, `obs` and `next_obs` are `(n, frame_stack, ...)`, oldest first, with
            the first frame repeated at an episode's start. A step whose stack was evicted is not
            drawn.
        fill: With "zero", a stack has zeros before an episode's start, as SB3's `VecFrameStack`.
        goals: `{"goal": Goals(...)}` adds `goal`, which is one observation or a part of it, and
            `goal_distance`.
    """

    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int = 1
    fill: Literal["edge", "zero"] = "edge"
    goals: Mapping[str, Goals] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        vars(self).update(
            n_step=validation.whole("n_step", self.n_step, 1),
            gamma=validation.real("gamma", self.gamma, 1),
            frame_stack=validation.whole(
                "frame_stack", self.frame_stack, 1, batch_limits.MOST_FRAMES
            ),
            fill=validation.choice("fill", self.fill, ("edge", "zero")),
            goals=checked_goals(self.goals),
        )


class TransitionPlan:
    """Reads transitions. `names` are those that `ColumnSelection.named` takes."""

    stride, spans_episodes = 1, False
    extras = ("timesteps", "returns_to_go", "spans", "next_actions")

    def __init__(
        self, view: Transitions, schema: Schema, names: Sequence[str], extras: Collection[str]
    ) -> None:
        chosen = ColumnSelection.named(schema, names, next_obs_follows=True)
        _check_columns(view, schema, names)
        self._view = view
        self._has_obs = bool(schema.obs)
        self._obs = chosen.only([OBS, NEXT_OBS] if self._has_obs else [])
        self._of_last = chosen.only([TERMINATEDS, TRUNCATEDS] if view.n_step > 1 else [])
        summed = chosen.only([REWARDS] if view.n_step > 1 else [])
        self._summed = next(iter(summed.paths), None)
        others = chosen.without(self._obs.trees)
        self._of_first = others.without([*self._of_last.trees, *summed.trees])
        obs_bytes = schema.row_bytes([*self._obs.paths, *self._obs.next_paths])
        self.steps_per_draw = view.frame_stack if obs_bytes else 1
        self.bytes_per_draw = schema.row_bytes(others.paths) + view.frame_stack * obs_bytes
        self._reward_bytes = schema.row_bytes(summed.paths)
        # Beside `discounts` of shape (n,), rewards of shape (n, 1) would broadcast to a matrix.
        has_axes = _has_one_reward_with_axes(schema)
        self._flattened = {REWARDS, "returns_to_go"} & {*chosen.trees, *extras} if has_axes else ()
        self._extras = extras
        self._returns = ReturnsToGo(schema, view.gamma) if "returns_to_go" in extras else None
        self._next_actions = _actions(schema, chosen) if "next_actions" in extras else None
        if self._next_actions is not None:
            self.bytes_per_draw += schema.row_bytes(self._next_actions.paths)

    @staticmethod
    def own_keys(view: Transitions) -> list[str]:
        """The keys that it adds to the stored columns, apart from `next_obs`."""
        return ["discounts", *goal_keys(view.goals)]

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        """See `DrawBounds`."""
        first, stop = steps.bounds(episode_rows, with_next_obs=self._has_obs)
        if self._view.frame_stack > 1:
            # A stack is padded only at timestep 0. After an eviction, steps may lack older frames.
            first += (first > 0) * (self._view.frame_stack - 1)
        if self._returns is not None:
            stop *= steps.are_finished(episode_rows)
        return first, stop

    def read(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> dict[str, Any]:
        """See `ViewPlan`."""
        view, obs = self._view, steps.addresses(slice_rows, timesteps)
        wanted = dict.fromkeys(self._of_first.paths, obs)
        if view.n_step == 1:
            last, counts = (slice_rows, timesteps, obs), None
            discounts = np.empty(len(timesteps), np.float32)
            discounts.fill(view.gamma)
        else:
            last, counts, powers = self._span(steps, slice_rows, timesteps, wanted)
            discounts = powers.take(counts).astype(np.float32)
        next_obs, terminal = steps.next_obs_addresses(*last)
        if len(terminal):
            discounts[terminal] = 0
        if self._obs.next_paths:
            if view.frame_stack > 1:
                obs = self._stack(steps, slice_rows, timesteps)
                last_obs = obs if view.n_step == 1 else self._stack(steps, *last[:2])
                next_obs = np.concatenate([last_obs[:, 1:], next_obs[:, None]], axis=1)
            for path in self._obs.next_paths:
                wanted[path] = next_obs
            # One array for both, because they mostly lie in the same chunks.
            both = np.concatenate((obs, next_obs))
            for path in self._obs.paths:
                wanted[path] = both

        found = steps.gather_each(wanted)
        batch = self._of_first.nested(found)
        if view.n_step > 1:
            if self._summed is not None:
                batch[REWARDS] = _discounted_sum(found[self._summed], powers[:-1])
            batch |= self._of_last.nested(found)
        count = len(timesteps)
        if self._obs.paths:
            batch[OBS] = nest(self._obs.trees[OBS], lambda path: found[path][:count])
        if self._obs.next_paths:
            batch[NEXT_OBS] = nest(self._obs.trees[NEXT_OBS], lambda path: found[path][-count:])
        batch["discounts"] = discounts
        if self._extras:
            batch |= self._read_extras(steps, slice_rows, timesteps, last, counts)
        for name in self._flattened:
            batch[name] = batch[name].reshape(count)
        return batch

    def _read_extras(
        self,
        steps: LiveSteps,
        slice_rows: Array,
        timesteps: Array,
        last: tuple[Array, Array, Array],
        counts: Array | None,
    ) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if "timesteps" in self._extras:
            found["timesteps"] = timesteps.copy()
        if "spans" in self._extras:
            found["spans"] = np.ones_like(timesteps) if counts is None else counts
        if self._returns is not None:
            returns = self._returns.at(steps, steps.episodes_of(slice_rows), timesteps[:, None])
            found["returns_to_go"] = returns[:, 0]
        if self._next_actions is not None:
            addresses = steps.next_step_addresses(*last)
            found["next_actions"] = self._next_actions.read(steps, addresses)[_ACTIONS]
        return found

    def _span(
        self, steps: LiveSteps, slice_rows: Array, timesteps: Array, wanted: dict[str, Array]
    ) -> tuple[tuple[Array, Array, Array], Array, Array]:
        """Add to `wanted` the rewards and the flags of transitions of several steps.

        Returns the timeslices, timesteps and addresses of their last steps; how many steps each
        has; and the powers of gamma up to the most.
        """
        counts = spans_of(self._view, steps, slice_rows, timesteps)
        longest = int(counts.max(initial=1))
        # Only now, because a huge n_step costs no more than the rest of the episode.
        batch_limits.refuse_large_batch(len(timesteps), longest, longest * self._reward_bytes)
        # A row for each transition. One that is shorter repeats its last step: [7, 8, 8].
        ahead = np.arange(longest + 1)
        span_slices, spans, is_own = steps.around(
            slice_rows, timesteps, ahead[:-1], timesteps, timesteps + counts
        )
        addresses = steps.addresses(span_slices, spans)
        if self._summed is not None:
            wanted[self._summed] = np.where(is_own, addresses, BLANK)
        last = span_slices[:, -1], spans[:, -1], addresses[:, -1]
        wanted |= dict.fromkeys(self._of_last.paths, last[2])
        return last, counts, self._view.gamma**ahead

    def _stack(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> Array:
        """The addresses of each step's frames. A stack of 3 at timestep 1 has those of 0, 0, 1."""
        offsets, first = np.arange(1 - self._view.frame_stack, 1), np.zeros_like(timesteps)
        rows, nearest, is_own = steps.around(slice_rows, timesteps, offsets, first, timesteps + 1)
        addresses = steps.addresses(rows, nearest)
        return addresses if self._view.fill == "edge" else np.where(is_own, addresses, BLANK)


def spans_of(view: Transitions, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> Array:
    """How many steps each of these transitions spans."""
    stop = steps.bounds(steps.episodes_of(slice_rows), with_next_obs=bool(steps.schema.obs))[1]
    counts: Array = np.minimum(stop - timesteps, view.n_step)
    return counts


def _actions(schema: Schema, chosen: ColumnSelection) -> ColumnSelection:
    """The parts that are read of them, or else all."""
    if _ACTIONS not in schema.tree:
        raise SchemaError(
            f"next_actions needs the column 'actions', but the table has only "
            f"{validation.listed(list(schema.tree))}."
        )
    return (
        chosen.only([_ACTIONS])
        if _ACTIONS in chosen.trees
        else ColumnSelection.named(schema, [_ACTIONS])
    )


def _discounted_sum(rewards: Array, powers: Array) -> Array:
    """Over the second axis."""
    discounted = rewards * powers.reshape(-1, *[1] * (rewards.ndim - 2))
    dtype = np.promote_types(rewards.dtype, np.float32)  # Sums overflow float16.
    total: Array = discounted.sum(axis=1).astype(dtype)
    return total


def _check_columns(view: Transitions, schema: Schema, names: Sequence[str]) -> None:
    if view.frame_stack > 1 and not schema.obs:
        raise SchemaError(
            f"frame_stack stacks the column 'obs', but the table has only "
            f"{validation.listed(list(schema.tree))}. Store observations as 'obs' and 'next_obs', "
            "or leave frame_stack out."
        )
    if view.frame_stack > 1:
        misnamed_columns.refuse_for_frame_stack(schema, names)
    if view.n_step > 1:
        misnamed_columns.refuse_for_n_step(schema, names, view.n_step)


def _has_one_reward_with_axes(schema: Schema) -> bool:
    return schema.rewards is not None and set(schema.columns[schema.rewards].layout.shape) == {1}
