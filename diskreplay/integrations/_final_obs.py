"""Final observations in Gymnasium's same-step mode, which resets before it copies them.

An environment that reuses its observation's memory has then overwritten the final observation with
the next episode's first.
"""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay._util import extras, nested

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = extras.require("gymnasium", "gymnasium")


class FinalObsGuard:
    """Saves the final observations of environments in this process, and checks all others."""

    def __init__(self, envs: Any) -> None:
        self._envs = envs
        self._is_local = isinstance(envs.unwrapped, gymnasium.vector.SyncVectorEnv)
        # The leaves of the observation, by number, that a reset was seen to leave alone; and those
        # that it seems to have overwritten.
        self._safe_leaves: set[int] = set()
        self._suspect_leaves: set[int] = set()

    def step(self, actions: Any) -> Any:
        """Step the vector environment."""
        if not self._is_local:
            return self._envs.step(actions)
        base = self._envs.unwrapped
        members = base.envs
        try:
            base.envs = list(map(_CopyFinalObs, members))
            return self._envs.step(actions)
        finally:
            base.envs = members

    def is_intact(self, before: Any, final: Any, after_reset: Any) -> bool:
        """Whether one environment's `final` observation is known to be what its step gave."""
        if self._is_local:
            return True
        trees = map(nested.leaves, (before, final, after_reset))
        for number, (old, own, new) in enumerate(zip(*trees, strict=True)):
            if not np.ndim(own) or not np.array_equal(own, new, equal_nan=True):
                self._safe_leaves.add(number)
            elif not np.array_equal(own, old, equal_nan=True):  # A constant equals both.
                self._suspect_leaves.add(number)
        return self._suspect_leaves <= self._safe_leaves


class _CopyFinalObs:
    """No `gymnasium.Wrapper`, which would refuse an environment that only acts like an `Env`."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self._env.step(action)
        obs = copy.deepcopy(obs) if terminated or truncated else obs
        return obs, reward, terminated, truncated, info
