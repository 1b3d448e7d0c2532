"""The view for value learning: a step, and what it led to."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from diskreplay import kernels
from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError
from diskreplay.kernels.views import TO_LAST_STEP, TO_LAST_TRANSITION
from diskreplay.read.column_selection import ColumnSelection
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling import batch_limits, misnamed_columns
from diskreplay.sampling.goals import Goals, checked_goals, goal_keys
from diskreplay.sampling.returns import ReturnsToGo
from diskreplay.segment.schema import NEXT_OBS, OBS, REWARDS, TERMINATEDS, TRUNCATEDS, Schema

_ACTIONS = "actions"

# While whole spans would take up to this many bytes of a batch, they are read without a look at
# how long they really are.
_MOST_UNMEASURED_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Transitions:
    """A step's columns, with `next_obs` and `discounts`.

    A transition spans k = min(n_step, steps stored from here in the episode) steps. `rewards` is
    their discounted sum, `next_obs` and the flags are those of the last, and `discounts` is
    gamma**k, or 0 after termination. A last step whose next observation is unknown is left out,
    unless it is terminal: then that observation is zeros. One reward a step gives `rewards` of
    shape `(n,)`, like `discounts`, even if it was stored with an axis.

    In a table with `obs`, a column `next_X` beside a column `X` is that of the last step too.
    Other columns are those of the first step. So `n_step` refuses one that looks like a reward, a
    next observation or a flag under another name, such as `reward`, `new_obs` or `dones`.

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
        next_X beside X            of the last step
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
    extras = ("timesteps", "returns_to_go", "spans", "next_actions")

    def __init__(
        self, view: Transitions, schema: Schema, names: Sequence[str], extras: Collection[str]
    ) -> None:
        columns = ColumnSelection.named(schema, names, next_obs_follows=True)
        _check_columns(view, schema, names)
        self._view = view
        self._table_has_obs = bool(schema.obs)
        self._extent = TO_LAST_TRANSITION if schema.obs else TO_LAST_STEP
        self._gamma_powers = view.gamma ** np.arange(2)

        # Split the columns by where they are read. With an `n_step` of 1, the first step is also
        # the last, so the reward and the flags are read like any other column.
        is_multi_step = view.n_step > 1
        self._obs_columns = columns.only([OBS, NEXT_OBS] if self._table_has_obs else [])
        last_step_names = [TERMINATEDS, TRUNCATEDS, *misnamed_columns.next_columns(schema)]
        self._last_step_columns = columns.only(last_step_names if is_multi_step else [])
        summed_columns = columns.only([REWARDS] if is_multi_step else [])
        self._summed_reward_path = next(iter(summed_columns.paths), None)
        other_than_obs = columns.without(self._obs_columns.trees)
        self._first_step_columns = other_than_obs.without(
            [*self._last_step_columns.trees, *summed_columns.trees]
        )
        self._next_obs_only_paths = [
            path for path in self._obs_columns.next_paths if path not in self._obs_columns.paths
        ]
        # The order of a batch's keys.
        groups = self._first_step_columns, summed_columns, self._last_step_columns
        names_in_order = [*(name for group in groups for name in group.trees), OBS, NEXT_OBS]
        self._columns = ColumnSelection(
            schema, {name: columns.trees[name] for name in names_in_order if name in columns.trees}
        )

        obs_bytes = schema.row_bytes([*self._obs_columns.paths, *self._obs_columns.next_paths])
        self.steps_per_draw = view.frame_stack if obs_bytes else 1
        self.bytes_per_draw = schema.row_bytes(other_than_obs.paths) + view.frame_stack * obs_bytes
        self._frames = view.frame_stack if self._obs_columns.next_paths else 1
        self._reward_bytes = schema.row_bytes(summed_columns.paths)
        self._span_bytes = view.n_step * (self._reward_bytes + 8)  # An address takes 8.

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
        view, obs_columns, count = self._view, self._obs_columns, len(timesteps)
        is_multi_step = view.n_step > 1
        if is_multi_step:
            self._prepare_gamma_powers(steps, slice_rows, timesteps)
        powers = self._gamma_powers
        first_addresses, last_addresses, span_addresses, obs_addresses, spans, discounts = (
            steps.transitions(
                slice_rows, timesteps, powers, self._extent, self._frames, view.fill == "zero"
            )
        )
        wanted = dict.fromkeys(self._first_step_columns.paths, first_addresses)
        if self._summed_reward_path is not None:  # After a short span, blanks add nothing.
            wanted[self._summed_reward_path] = span_addresses
        for path in self._last_step_columns.paths:
            wanted[path] = last_addresses
        # `obs` and `next_obs` are one stored column, and mostly lie in the same chunks. So they are
        # read as one array, whose two halves are separated below.
        for path in obs_columns.paths:
            wanted[path] = obs_addresses
        for path in self._next_obs_only_paths:
            wanted[path] = obs_addresses[count:]

        values = steps.gather_each(wanted)
        if self._summed_reward_path is not None:
            rewards = values[self._summed_reward_path]
            values[self._summed_reward_path] = kernels.discounted_sums(rewards, powers)
        next_values = {}
        for path in obs_columns.paths:
            both = values[path]
            values[path], next_values[path] = both[:count], both[count:]
        for path in self._next_obs_only_paths:
            next_values[path] = values[path]
        batch = self._columns.nested(values, next_values)
        batch["discounts"] = discounts
        if self._extras:
            batch |= self._read_extras(steps, slice_rows, timesteps, last_addresses, spans)
        for key in self._keys_to_flatten:
            batch[key] = batch[key].reshape(count)
        return batch

    def _read_extras(
        self,
        steps: LiveSteps,
        slice_rows: Array,
        timesteps: Array,
        last_addresses: Array,
        spans: Array,
    ) -> dict[str, Any]:
        """Return the wanted extras. `last_addresses` are those of the spans' last steps."""
        extras: dict[str, Any] = {}
        if "timesteps" in self._extras:
            extras["timesteps"] = timesteps.copy()
        if "spans" in self._extras:
            extras["spans"] = spans
        if self._returns is not None:
            returns = self._returns.at(steps, steps.episodes_of(slice_rows), timesteps[:, None])
            extras["returns_to_go"] = returns[:, 0]
        if self._next_actions is not None:
            last_rows, last_timesteps = slice_rows, timesteps
            if self._view.n_step > 1:
                last_timesteps = timesteps + (spans - 1)
                last_rows = steps.locate(slice_rows, last_timesteps)
            addresses = steps.next_step_addresses(last_rows, last_timesteps, last_addresses)
            extras["next_actions"] = self._next_actions.read(steps, addresses)[_ACTIONS]
        return extras

    def _prepare_gamma_powers(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> None:
        """Make the powers go up to these transitions' longest span, or at most to `n_step`.

        Raises if the spans are too many steps for a batch.
        """
        longest = self._view.n_step
        if (len(timesteps) or 1) * self._span_bytes > _MOST_UNMEASURED_BYTES:
            # The size is checked only now, because the episodes' ends cut a huge `n_step` short.
            longest = int(spans_of(self._view, steps, slice_rows, timesteps).max(initial=1))
            batch_limits.refuse_large_batch(len(timesteps), longest, longest * self._reward_bytes)
        if len(self._gamma_powers) != longest + 1:
            self._gamma_powers = self._view.gamma ** np.arange(longest + 1)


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
