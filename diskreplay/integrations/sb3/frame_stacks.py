"""Observations that are stacks of frames, taken apart so that each frame is stored once.

Each stack is checked against the one that a sampler will put together again.
"""

import itertools
from typing import Any

import numpy as np

from diskreplay._util import nested
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError


class FrameStacks:
    """For one vector environment. `axes` are nested as its observations, and count within one."""

    def __init__(self, size: int, axes: Any) -> None:
        self._size, self._axes = size, axes
        # The leaves of the last add's next stacks, and which environments' episodes ended there.
        self._awaited: list[Array] = []
        self._has_ended: Array | None = None

    def check_shapes(self, shapes: Any) -> None:
        """Raise unless observations of this shape, or this dict of shapes, can be such stacks."""
        is_dict = isinstance(shapes, dict)
        pairs = [(shapes[k], self._axes[k]) for k in shapes] if is_dict else [(shapes, self._axes)]
        for shape, axis in pairs:
            if not shape or shape[axis] % self._size:
                raise self._refusal(f"the shape {shape} cannot hold that many frames")

    def fill_of(self, obs: Any) -> str:
        """What these first stacks of episodes are padded with."""
        frames = list(nested.leaves(self._apart(obs)))
        return "edge" if any(each[:, :-1].any() for each in frames) else "zero"

    def add(self, obs: Any, next_obs: Any, ended: Array, fill: str) -> tuple[Any, Any, list[int]]:
        """The newest frames of both, and the environments that were reset."""
        stacks = self._apart(obs), self._apart(next_obs)
        before, after = (list(nested.leaves(tree)) for tree in stacks)
        shifted = [leaf[:, 1:] for leaf in before], [leaf[:, :-1] for leaf in after]
        if _differing_envs(*shifted).any():
            raise self._refusal("a next observation is not the observation with one more frame")
        was_reset = np.ones(len(ended), bool)
        if self._has_ended is not None:
            was_reset = self._has_ended | _differing_envs(before, self._awaited)
        reset_envs = was_reset.nonzero()[0].tolist()
        for env, leaf in itertools.product(reset_envs, before):
            if not (leaf[env, :-1] == (leaf[env, -1] if fill == "edge" else 0)).all():
                raise self._refusal(f"an episode's first stack does not have {fill} padding")
        self._awaited, self._has_ended = [leaf.copy("K") for leaf in after], ended.copy()
        newest, next_newest = (nested.rows_of(tree, np.s_[:, -1]) for tree in stacks)
        return newest, next_newest, reset_envs

    def joined(self, stacks: Any) -> Any:
        """A sampler's stacks, as the environment gave them."""

        def leaf(frames: Array, axis: int) -> Array:
            if axis == 0:
                return frames.reshape(len(frames), -1, *frames.shape[3:])
            return np.moveaxis(frames, 1, -2).reshape(len(frames), *frames.shape[2:-1], -1)

        return nested.mapped(leaf, stacks, self._axes)

    def _apart(self, obs: Any) -> Any:
        """Each leaf as `(environments, size, *frame)`."""

        def leaf(stacks: Array, axis: int) -> Array:
            if axis == 0:
                return stacks.reshape(len(stacks), self._size, -1, *stacks.shape[2:])
            return np.moveaxis(stacks.reshape(*stacks.shape[:-1], self._size, -1), -2, 1)

        return nested.mapped(leaf, obs, self._axes)

    def _refusal(self, problem: str) -> SchemaError:
        return SchemaError(
            f"With frame_stack={self._size}, the stacks could not be given back as they are: "
            f"{problem}. They must come from VecFrameStack or FrameStackObservation with that "
            "size, unchanged, and from a reset on: after load_replay_buffer, call set_env. "
            "Otherwise leave frame_stack out."
        )


def _differing_envs(leaves: list[Array], other_leaves: list[Array]) -> Array:
    """For each environment, whether any of its values differs. NaN equals NaN."""
    differs = np.zeros(len(leaves[0]), bool)
    for one, other in zip(leaves, other_leaves, strict=True):
        unequal = one != other
        if np.count_nonzero(unequal):
            if one.dtype.kind == "f":
                unequal &= ~(np.isnan(one) & np.isnan(other))
            differs |= unequal.any(axis=tuple(range(1, unequal.ndim)))
    return differs
