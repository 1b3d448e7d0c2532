"""Observations that are stacks of frames, taken apart so that each frame is stored once.

Each stack is checked against the one that a sampler will put together again.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from diskreplay._util import nested
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError


class FrameStacks:
    """For one vector environment. `axes` are nested as its observations, and count within one."""

    def __init__(self, size: int, axes: Any) -> None:
        self._size, self._axes = size, axes
        # By environment: the stack that its open episode has led to.
        self._awaited: dict[int, list[Array]] = {}

    def fill_of(self, obs: Any) -> str:
        """What these first stacks of episodes are padded with."""
        frames = list(nested.leaves(self._apart(obs)))
        return "edge" if any(each[:, :-1].any() for each in frames) else "zero"

    def add(
        self, obs: Any, next_obs: Any, ended: Array, fill: str, begin: Callable[[int], None]
    ) -> tuple[Any, Any]:
        """The newest frames of both. It calls `begin` for each environment that was reset."""
        stacks = self._apart(obs), self._apart(next_obs)
        before, after = (list(nested.leaves(each)) for each in stacks)
        if not all(_same(a[:, 1:], b[:, :-1]) for a, b in zip(before, after, strict=True)):
            raise self._refusal("a next observation is not the observation with one more frame")
        for env in range(len(ended)):
            own, awaited = [each[env] for each in before], self._awaited.pop(env, None)
            if awaited is None or not all(map(_same, own, awaited)):
                if not all((e[:-1] == (e[-1] if fill == "edge" else 0)).all() for e in own):
                    raise self._refusal(f"an episode's first stack does not have {fill} padding")
                begin(env)
            if not ended[env]:
                self._awaited[env] = [each[env].copy() for each in after]
        newest, next_newest = (nested.rows_of(each, np.s_[:, -1]) for each in stacks)
        return newest, next_newest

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
            if stacks.shape[1 if axis == 0 else -1] % self._size:
                raise self._refusal(f"the shape {stacks.shape[1:]} cannot hold that many frames")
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


def _same(one: Array, other: Array) -> bool:
    return np.array_equal(one, other, equal_nan=one.dtype.kind == "f")
