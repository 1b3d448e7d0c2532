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

# The slice row, the timestep and the address of each transition's last step.
_LastSteps = tuple[Array, Array, Array]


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
    """The `ViewPlan` that reads transitions.

    A transition *spans* the drawn step and up to `n_step - 1` further steps of its episode:

        obs                        of the first step (with the frames before it, if stacked)
        rewards                    summed over all steps of the span
        terminateds, truncateds    of the last step
        next_obs                   the observation that the last step led to
        all other columns          of the first step

    `read` works out the addresses for each column, and then reads them all with one gather.

    Args:
        view: The options.
        schema: The table's schema.
        names: The columns, or parts of columns, to read.
        extras: The wanted keys among this class's `extras`.
    """

    stride = 1
    spans_episodes = False
    extras = ("timesteps", "returns_to_go", "spans", "next_actions")

    def __init__(
        self, view: Transitions, schema: Schema, names: Sequence[str], extras: Collection[str]
    ) -> None:
        columns = ColumnSelection.named(schema, names, next_obs_follows=True)
        _check_columns(view, schema, names)
        self._view = view
        self._table_has_obs = bool(schema.obs)

        # Split the columns by where they are read. With an `n_step` of 1, the first step is also
        # the last, so the reward and the flags are read like any other column.
        is_multi_step = view.n_step > 1
        self._obs_columns = columns.only([OBS, NEXT_OBS] if self._table_has_obs else [])
        self._last_step_columns = columns.only([TERMINATEDS, TRUNCATEDS] if is_multi_step else [])
        summed_columns = columns.only([REWARDS] if is_multi_step else [])
        self._summed_reward_path = next(iter(summed_columns.paths), None)
        other_than_obs = columns.without(self._obs_columns.trees)
        self._first_step_columns = other_than_obs.without(
            [*self._last_step_columns.trees, *summed_columns.trees]
        )

        obs_bytes = schema.row_bytes([*self._obs_columns.paths, *self._obs_columns.next_paths])
        self.steps_per_draw = view.frame_stack if obs_bytes else 1
        self.bytes_per_draw = schema.row_bytes(other_than_obs.paths) + view.frame_stack * obs_bytes
        self._reward_bytes = schema.row_bytes(summed_columns.paths)

        # Beside `discounts` of shape (n,), rewards of shape (n, 1) would broadcast to a matrix.
        self._keys_to_flatten: Collection[str] = ()
        if _has_one_reward_with_axes(schema):
            self._keys_to_flatten = {REWARDS, "returns_to_go"} & {*columns.trees, *extras}

        self._extras = extras
        self._returns = ReturnsToGo(schema, view.gamma) if "returns_to_go" in extras else None
        self._next_actions: ColumnSelection | None = None
        if "next_actions" in extras:
            self._next_actions = _action_columns(schema, columns)
            self.bytes_per_draw += schema.row_bytes(self._next_actions.paths)

    @staticmethod
    def added_keys(view: Transitions) -> list[str]:
        """Return the keys that this view always adds to the stored columns, but for `next_obs`."""
        return ["discounts", *goal_keys(view.goals)]

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        """Return each episode's first drawable timestep, and the timestep after its last."""
        first, stop = steps.bounds(episode_rows, with_next_obs=self._table_has_obs)
        if self._view.frame_stack > 1:
            # A stack is padded only before timestep 0. If an episode's start was evicted, its
            # oldest live steps lack their earlier frames, and are left out.
            first += (first > 0) * (self._view.frame_stack - 1)
        if self._returns is not None:
            stop *= steps.are_finished(episode_rows)  # A stop of 0 leaves the whole episode out.
        return first, stop

    def read(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> dict[str, Any]:
        """Return the transitions that start at these drawable steps."""
        view, obs_columns = self._view, self._obs_columns
        first_addresses = steps.addresses(slice_rows, timesteps)
        addresses_by_path = dict.fromkeys(self._first_step_columns.paths, first_addresses)
        if view.n_step == 1:
            last_steps = slice_rows, timesteps, first_addresses
            spans = None
            discounts = np.empty(len(timesteps), np.float32)
            discounts.fill(view.gamma)  # This is faster than `np.full`.
        else:
            last_steps, spans, gamma_powers = self._locate_spans(
                steps, slice_rows, timesteps, addresses_by_path
            )
            discounts = gamma_powers.take(spans).astype(np.float32)
        next_obs_addresses, terminal_indexes = steps.next_obs_addresses(*last_steps)
        if len(terminal_indexes):  # These transitions end in a step that terminated its episode.
            discounts[terminal_indexes] = 0

        if obs_columns.next_paths:  # These include all of `obs_columns.paths`.
            obs_addresses = first_addresses
            if view.frame_stack > 1:
                obs_addresses = last_stack = self._stack_addresses(steps, slice_rows, timesteps)
                if view.n_step > 1:
                    last_stack = self._stack_addresses(steps, last_steps[0], last_steps[1])
                # The next stack is the last step's, moved on by one frame.
                next_obs_addresses = np.concatenate(
                    [last_stack[:, 1:], next_obs_addresses[:, None]], axis=1
                )
            for path in obs_columns.next_paths:
                addresses_by_path[path] = next_obs_addresses
            # `obs` and `next_obs` are one stored column, and mostly lie in the same chunks. So they
            # are read as one array, whose two halves are separated below.
            both_addresses = np.concatenate((obs_addresses, next_obs_addresses))
            for path in obs_columns.paths:
                addresses_by_path[path] = both_addresses

        values = steps.gather_each(addresses_by_path)
        batch = self._first_step_columns.nested(values)
        if view.n_step > 1:
            if self._summed_reward_path is not None:
                rewards = values[self._summed_reward_path]
                batch[REWARDS] = _discounted_sum(rewards, gamma_powers[:-1])
            batch |= self._last_step_columns.nested(values)
        count = len(timesteps)
        if obs_columns.paths:
            batch[OBS] = nest(obs_columns.trees[OBS], lambda path: values[path][:count])
        if obs_columns.next_paths:
            batch[NEXT_OBS] = nest(obs_columns.trees[NEXT_OBS], lambda path: values[path][-count:])
        batch["discounts"] = discounts
        if self._extras:
            batch |= self._read_extras(steps, slice_rows, timesteps, last_steps, spans)
        for key in self._keys_to_flatten:
            batch[key] = batch[key].reshape(count)
        return batch

    def _read_extras(
        self,
        steps: LiveSteps,
        slice_rows: Array,
        timesteps: Array,
        last_steps: _LastSteps,
        spans: Array | None,
    ) -> dict[str, Any]:
        """Return the wanted extras. `spans` is None if `n_step` is 1."""
        extras: dict[str, Any] = {}
        if "timesteps" in self._extras:
            extras["timesteps"] = timesteps.copy()
        if "spans" in self._extras:
            extras["spans"] = np.ones_like(timesteps) if spans is None else spans
        if self._returns is not None:
            returns = self._returns.at(steps, steps.episodes_of(slice_rows), timesteps[:, None])
            extras["returns_to_go"] = returns[:, 0]
        if self._next_actions is not None:
            addresses = steps.next_step_addresses(*last_steps)
            extras["next_actions"] = self._next_actions.read(steps, addresses)[_ACTIONS]
        return extras

    def _locate_spans(
        self,
        steps: LiveSteps,
        slice_rows: Array,
        timesteps: Array,
        addresses_by_path: dict[str, Array],
    ) -> tuple[_LastSteps, Array, Array]:
        """Find the steps of n-step transitions, and add to `addresses_by_path` what they need.

        That is the addresses of all their rewards, and of their last steps' flags.

        Returns:
            The last step of each transition; how many steps each spans; and the powers of gamma,
            from 0 up to and including the longest span.
        """
        spans = spans_of(self._view, steps, slice_rows, timesteps)
        longest = int(spans.max(initial=1))
        # The size is checked only now, because a huge `n_step` is cut short by the episodes' ends.
        batch_limits.refuse_large_batch(len(timesteps), longest, longest * self._reward_bytes)
        # These arrays have a row for each transition. A shorter transition repeats its last step,
        # as in the timesteps [7, 8, 8], so the last column always has the last step.
        exponents = np.arange(longest + 1)
        span_slices, span_timesteps, is_in_span = steps.around(
            slice_rows, timesteps, exponents[:-1], timesteps, timesteps + spans
        )
        addresses = steps.addresses(span_slices, span_timesteps)
        if self._summed_reward_path is not None:  # `BLANK` reads as 0, which adds nothing.
            addresses_by_path[self._summed_reward_path] = np.where(is_in_span, addresses, BLANK)
        last_addresses = addresses[:, -1]
        addresses_by_path |= dict.fromkeys(self._last_step_columns.paths, last_addresses)
        last_steps = span_slices[:, -1], span_timesteps[:, -1], last_addresses
        return last_steps, spans, self._view.gamma**exponents

    def _stack_addresses(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> Array:
        """Return the addresses of each step's stack of frames, oldest first.

        A stack of 3 at timestep 1 has the timesteps 0, 0, 1; or with the fill "zero", blank, 0, 1.
        """
        offsets = np.arange(1 - self._view.frame_stack, 1)
        frame_slices, frame_timesteps, is_in_episode = steps.around(
            slice_rows, timesteps, offsets, np.zeros_like(timesteps), timesteps + 1
        )
        addresses = steps.addresses(frame_slices, frame_timesteps)
        return addresses if self._view.fill == "edge" else np.where(is_in_episode, addresses, BLANK)


def spans_of(view: Transitions, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> Array:
    """Return how many steps the transition from each of these steps spans."""
    _, stop = steps.bounds(steps.episodes_of(slice_rows), with_next_obs=bool(steps.schema.obs))
    spans: Array = np.minimum(stop - timesteps, view.n_step)
    return spans


def _action_columns(schema: Schema, columns: ColumnSelection) -> ColumnSelection:
    """Return what `next_actions` holds: the parts of `actions` in `columns`, or else all parts."""
    if _ACTIONS not in schema.tree:
        raise SchemaError(
            f"next_actions needs the column 'actions', but the table has only "
            f"{validation.listed(list(schema.tree))}."
        )
    if _ACTIONS in columns.trees:
        return columns.only([_ACTIONS])
    return ColumnSelection.named(schema, [_ACTIONS])


def _discounted_sum(rewards: Array, gamma_powers: Array) -> Array:
    """Weight rewards of shape (transitions, steps, ...) by step, and sum over the steps."""
    discounted = rewards * gamma_powers.reshape(-1, *[1] * (rewards.ndim - 2))
    dtype = np.promote_types(rewards.dtype, np.float32)  # Sums overflow float16.
    total: Array = discounted.sum(axis=1).astype(dtype)
    return total


def _check_columns(view: Transitions, schema: Schema, names: Sequence[str]) -> None:
    """Raise if stacking frames or spanning several steps would give wrong data on this table."""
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
    """Whether a step's reward is a single number with a shape such as (1,) or (1, 1)."""
    return schema.rewards is not None and set(schema.columns[schema.rewards].layout.shape) == {1}
