"""The view for value learning: a step, and what it led to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay import _options
from diskreplay._arrays import Array
from diskreplay.errors import SchemaError
from diskreplay.read.catalog import Catalog
from diskreplay.read.rows import Reader
from diskreplay.read.selection import Selection
from diskreplay.sampling import limits, lookalikes
from diskreplay.sampling.view import Plan, View, step_bytes, stop_of_known_steps
from diskreplay.segment.schema import NEXT_OBS, OBS, REWARDS, TERMINATEDS, TRUNCATEDS, Schema
from diskreplay.segment.timeslices import TERMINATED


@dataclass(frozen=True, kw_only=True)
class Transitions(View):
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

    @property
    def _keys(self) -> tuple[str, ...]:
        return ("discounts",)

    def _plan(self, schema: Schema, names: Sequence[str]) -> Plan:
        if self.frame_stack > 1 and not schema.obs:
            raise SchemaError(
                f"frame_stack stacks the column 'obs', but the table has only "
                f"{_options.listed(list(schema.tree))}. Store observations as 'obs' and "
                "'next_obs', or leave frame_stack out."
            )
        if self.frame_stack > 1:
            lookalikes.refuse_for_frame_stack(schema, names)
        if self.n_step > 1:
            lookalikes.refuse_for_n_step(schema, names, self.n_step)
        if schema.rewards is not None and REWARDS in names:
            _warn_of_broadcasting(schema.columns[schema.rewards].layout.shape)
        return _TransitionPlan(self, schema, names)


class _TransitionPlan:
    stride = 1

    def __init__(self, view: Transitions, schema: Schema, names: Sequence[str]) -> None:
        self._view = view
        self._has_obs = bool(schema.obs)
        self._obs_keys = [OBS, NEXT_OBS] if OBS in names else [NEXT_OBS] * (NEXT_OBS in names)
        self._obs = Selection(schema, [OBS] if self._obs_keys else [])
        of_last = [name for name in (TERMINATEDS, TRUNCATEDS) if name in names and view.n_step > 1]
        self._summed = schema.rewards if REWARDS in names and view.n_step > 1 else None
        elsewhere = {OBS, NEXT_OBS, *of_last, *([] if self._summed is None else [REWARDS])}
        self._of_first = Selection(schema, [name for name in names if name not in elsewhere])
        self._of_last = Selection(schema, of_last)
        frames = len(self._obs_keys) * view.frame_stack
        others = [name for name in names if name not in (OBS, NEXT_OBS)]
        self.steps_per_draw = view.frame_stack if frames else 1
        self.bytes_per_draw = sum(step_bytes(schema, name) for name in others)
        self.bytes_per_draw += frames and frames * step_bytes(schema, OBS)
        self._reward_bytes = 0 if self._summed is None else step_bytes(schema, REWARDS)

    def bounds(self, catalog: Catalog, episodes: Array) -> tuple[Array, Array]:
        first = catalog.episodes.first.take(episodes)
        if self._view.frame_stack > 1:
            first += (first > 0) * (self._view.frame_stack - 1)
        return first, self._stop(catalog, episodes)

    def read(self, catalog: Catalog, reader: Reader, which: Array, t: Array) -> dict[str, Any]:
        slices = catalog.slices
        here = slices.address0.take(which)
        here += t
        batch = self._of_first.read(reader, here)
        if self._view.n_step == 1:
            last_slice, last_t, last = which, t, here
            discounts = np.empty(len(t), np.float32)
            discounts.fill(self._view.gamma)
        else:
            last_slice, last_t, last, discounts = self._span(catalog, reader, which, t, batch)

        following = last + 1
        (at_edge,) = (slices.stop.take(last_slice) == last_t + 1).nonzero()
        if len(at_edge):
            edges = last_slice.take(at_edge)
            following[at_edge] = slices.after.take(edges)
            terminal = catalog.episodes.end.take(slices.episode.take(edges)) == TERMINATED
            discounts[at_edge[terminal & (slices.next.take(edges) < 0)]] = 0
        if self._obs_keys:
            if self._view.frame_stack > 1:
                here = self._stack(catalog, which, t)
                before = here if last_t is t else self._stack(catalog, last_slice, last_t)
                following = np.concatenate([before[:, 1:], following[:, None]], axis=1)
            # One read for both, because they mostly lie in the same chunks.
            addresses = np.array([here, following][-len(self._obs_keys) :])
            leaves = reader.read(self._obs.numbers, addresses)
            for place, key in enumerate(self._obs_keys):
                batch[key] = (
                    leaves[0][place]
                    if self._obs.is_flat
                    else self._obs.nested([leaf[place] for leaf in leaves])[OBS]
                )
        batch["discounts"] = discounts
        return batch

    def _span(
        self, catalog: Catalog, reader: Reader, which: Array, t: Array, batch: dict[str, Any]
    ) -> tuple[Array, Array, Array, Array]:
        """Add the rewards and flags of several steps. Returns the last ones, and the discounts."""
        stop = self._stop(catalog, catalog.slices.episode.take(which))
        counts = np.minimum(stop - t, self._view.n_step)
        longest = int(counts.max(initial=1))
        # Only now, because a huge n_step costs no more than the rest of the episode.
        limits.refuse_large_batch(len(t), longest, longest * self._reward_bytes)
        ahead = np.arange(longest)
        timesteps = t[:, None] + np.minimum(ahead, counts[:, None] - 1)
        holders = catalog.holders(which, timesteps)
        addresses = catalog.slices.address0.take(holders) + timesteps
        powers = self._view.gamma ** np.arange(len(ahead) + 1)
        if self._summed is not None:
            (rewards,) = reader.read([self._summed], addresses * (ahead < counts[:, None]))
            discounted = rewards * powers[:-1].reshape(-1, *[1] * (rewards.ndim - 2))
            dtype = np.promote_types(rewards.dtype, np.float32)  # Sums overflow float16.
            batch[REWARDS] = discounted.sum(axis=1).astype(dtype)
        last = addresses[:, -1]
        batch |= self._of_last.read(reader, last)
        return holders[:, -1], timesteps[:, -1], last, powers.take(counts).astype(np.float32)

    def _stack(self, catalog: Catalog, which: Array, t: Array) -> Array:
        frames = t[:, None] + np.arange(1 - self._view.frame_stack, 1)
        return catalog.addresses(which, np.maximum(frames, 0))

    def _stop(self, catalog: Catalog, episodes: Array) -> Array:
        if self._has_obs:
            return stop_of_known_steps(catalog, episodes)
        return catalog.episodes.stop.take(episodes)


def _warn_of_broadcasting(reward_shape: tuple[int, ...]) -> None:
    if set(reward_shape) == {1}:
        _options.warn(
            f"Batches have 'rewards' of shape (n, {', '.join(map(str, reward_shape))}) but "
            "'discounts' of shape (n,), so rewards + discounts * values would broadcast to a "
            "matrix. Use rewards.reshape(-1), or store rewards without that axis."
        )
