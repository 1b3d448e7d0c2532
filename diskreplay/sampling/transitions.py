"""The view for value learning: a step, and what it led to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay import _options
from diskreplay._arrays import Array
from diskreplay.errors import SchemaError
from diskreplay.read.live_steps import BLANK, LiveSteps
from diskreplay.read.selection import Selection
from diskreplay.sampling import limits, lookalikes
from diskreplay.segment.schema import NEXT_OBS, OBS, REWARDS, TERMINATEDS, TRUNCATEDS, Schema


@dataclass(frozen=True, kw_only=True)
class Transitions:
    """A step's columns, with `next_obs` and `discounts`.

    A transition spans k = min(n_step, steps stored from here in the episode) steps. `rewards` is
    their discounted sum, `next_obs` and the flags are those of the last, and `discounts` is
    gamma**k, or 0 after termination. A last step whose next observation is unknown is left out,
    unless it is terminal: then that observation is zeros.

    Other columns are those of the first step. So `n_step` refuses one that looks like a reward, a
    next observation or a flag under another name, such as `reward`, `next_state` or `dones`.

    Args:
        n_step: The most steps that a transition spans.
        gamma: The discount for each step.
        frame_stack: Above 1, `obs` and `next_obs` are `(n, frame_stack, ...)`, oldest first, with
            the first frame repeated at an episode's start. A step whose stack was evicted is not
            drawn.
    """

    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int = 1

    def __post_init__(self) -> None:
        vars(self).update(
            n_step=_options.whole("n_step", self.n_step, 1),
            gamma=_options.real("gamma", self.gamma, 1),
            frame_stack=_options.whole("frame_stack", self.frame_stack, 1, limits.MOST_FRAMES),
        )


class TransitionPlan:
    """Reads transitions. `names` are stored columns, and perhaps `next_obs`."""

    stride = 1

    def __init__(self, view: Transitions, schema: Schema, names: Sequence[str]) -> None:
        _check_columns(view, schema, names)
        self._view = view
        self._has_obs = bool(schema.obs)
        self._obs_keys = [OBS, NEXT_OBS] if OBS in names else [n for n in names if n == NEXT_OBS]
        self._obs = Selection(schema, [OBS] if self._obs_keys else [])
        of_last = [name for name in (TERMINATEDS, TRUNCATEDS) if name in names and view.n_step > 1]
        self._summed = schema.rewards if REWARDS in names and view.n_step > 1 else None
        elsewhere = {OBS, NEXT_OBS, *of_last, *([] if self._summed is None else [REWARDS])}
        self._of_first = Selection(schema, [name for name in names if name not in elsewhere])
        self._of_last = Selection(schema, of_last)
        frames = len(self._obs_keys) * view.frame_stack
        others = [name for name in names if name not in (OBS, NEXT_OBS)]
        self.steps_per_draw = view.frame_stack if frames else 1
        self.bytes_per_draw = sum(schema.batch_bytes(name) for name in others)
        self.bytes_per_draw += frames * schema.batch_bytes(OBS) if frames else 0
        self._reward_bytes = 0 if self._summed is None else schema.batch_bytes(REWARDS)

    @staticmethod
    def own_keys(view: Transitions) -> list[str]:
        """The keys that it adds to the stored columns, apart from `next_obs`."""
        return ["discounts"]

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        """See `Bounds`."""
        first, stop = steps.bounds(episode_rows, with_next_obs=self._has_obs)
        if self._view.frame_stack > 1:
            # A stack is padded only at timestep 0. After an eviction, steps may lack older frames.
            first += (first > 0) * (self._view.frame_stack - 1)
        return first, stop

    def read(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> dict[str, Any]:
        """See `Plan`."""
        obs = steps.addresses(slice_rows, timesteps)
        batch = self._of_first.read(steps, obs)
        if self._view.n_step == 1:
            last = slice_rows, timesteps, obs
            discounts = np.empty(len(timesteps), np.float32)
            discounts.fill(self._view.gamma)
        else:
            last, discounts = self._span(steps, slice_rows, timesteps, batch)
        next_obs, terminal = steps.outcomes(*last)
        if len(terminal):
            discounts[terminal] = 0
        if self._obs_keys:
            if self._view.frame_stack > 1:
                obs = self._stack(steps, slice_rows, timesteps)
                last_obs = obs if self._view.n_step == 1 else self._stack(steps, *last[:2])
                next_obs = np.concatenate([last_obs[:, 1:], next_obs[:, None]], axis=1)
            # One read for both, because they mostly lie in the same chunks.
            leaves = steps.gather(
                self._obs.paths, np.array([obs, next_obs][-len(self._obs_keys) :])
            )
            for place, key in enumerate(self._obs_keys):
                batch[key] = (
                    leaves[0][place]
                    if self._obs.is_flat
                    else self._obs.nested([leaf[place] for leaf in leaves])[OBS]
                )
        batch["discounts"] = discounts
        return batch

    def _span(
        self, steps: LiveSteps, slice_rows: Array, timesteps: Array, batch: dict[str, Any]
    ) -> tuple[tuple[Array, Array, Array], Array]:
        """Give `batch` the rewards and flags of several steps.

        Returns the timeslices, timesteps and addresses of the last steps, and the discounts.
        """
        stop = steps.bounds(steps.episodes_of(slice_rows), with_next_obs=self._has_obs)[1]
        counts = np.minimum(stop - timesteps, self._view.n_step)
        longest = int(counts.max(initial=1))
        # Only now, because a huge n_step costs no more than the rest of the episode.
        limits.refuse_large_batch(len(timesteps), longest, longest * self._reward_bytes)
        # A row for each transition. One that is shorter repeats its last step: [7, 8, 8].
        ahead = np.arange(longest)
        spans = timesteps[:, None] + np.minimum(ahead, counts[:, None] - 1)
        span_slices = steps.locate(slice_rows, spans)
        addresses = steps.addresses(span_slices, spans)
        powers = self._view.gamma ** np.arange(longest + 1)
        if self._summed is not None:
            (rewards,) = steps.gather(
                [self._summed], np.where(ahead < counts[:, None], addresses, BLANK)
            )
            discounted = rewards * powers[:-1].reshape(-1, *[1] * (rewards.ndim - 2))
            dtype = np.promote_types(rewards.dtype, np.float32)  # Sums overflow float16.
            batch[REWARDS] = discounted.sum(axis=1).astype(dtype)
        last = span_slices[:, -1], spans[:, -1], addresses[:, -1]
        batch |= self._of_last.read(steps, last[2])
        return last, powers.take(counts).astype(np.float32)

    def _stack(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> Array:
        """The addresses of each step's frames. A stack of 3 at timestep 1 has those of 0, 0, 1."""
        frames = np.maximum(timesteps[:, None] + np.arange(1 - self._view.frame_stack, 1), 0)
        return steps.addresses(steps.locate(slice_rows, frames), frames)


def _check_columns(view: Transitions, schema: Schema, names: Sequence[str]) -> None:
    if view.frame_stack > 1 and not schema.obs:
        raise SchemaError(
            f"frame_stack stacks the column 'obs', but the table has only "
            f"{_options.listed(list(schema.tree))}. Store observations as 'obs' and 'next_obs', "
            "or leave frame_stack out."
        )
    if view.frame_stack > 1:
        lookalikes.refuse_for_frame_stack(schema, names)
    if view.n_step > 1:
        lookalikes.refuse_for_n_step(schema, names, view.n_step)
    if schema.rewards is not None and REWARDS in names:
        _warn_of_broadcasting(schema.columns[schema.rewards].layout.shape)


def _warn_of_broadcasting(reward_shape: tuple[int, ...]) -> None:
    if set(reward_shape) == {1}:
        _options.warn(
            f"Batches have 'rewards' of shape (n, {', '.join(map(str, reward_shape))}) but "
            "'discounts' of shape (n,), so rewards + discounts * values would broadcast to a "
            "matrix. Use rewards.reshape(-1), or store rewards without that axis."
        )
