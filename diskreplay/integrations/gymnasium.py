"""Wrappers that record Gymnasium environments into a store."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay._util import extras, nested
from diskreplay.errors import UnknownError, UsageError
from diskreplay.integrations import _choices, _spaces
from diskreplay.integrations._final_obs import FinalObsGuard
from diskreplay.integrations._infos import encoded_info, encoded_vector_infos
from diskreplay.integrations._recording import (
    Recording,
    checked_meta,
    stored_rewards,
)
from diskreplay.offline import redaction
from diskreplay.store.store import Store

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = extras.require("gymnasium", "gymnasium")

__all__ = ["Recorder", "VectorRecorder", "spaces_of"]

_NOT_RESET = "A recorded environment needs reset() before step()."
# In place of the observation, while a call may have moved the environment unrecorded.
_UNKNOWN = object()
# What `make_vec` puts among a spec's arguments that is not for the environment.
_OF_MAKE_VEC = ("num_envs", "vectorization_mode", "vector_kwargs", "disable_env_checker")


def spaces_of(store: Store) -> tuple[Any, Any]:
    """The observation space and the action space that a table was recorded with."""
    if not {"observation_space", "action_space"} <= (described := store.environment).keys():
        raise UnknownError(f"{store!r} was not recorded from an environment, so it has no spaces.")
    return _spaces.from_json(described["observation_space"]), _spaces.from_json(
        described["action_space"]
    )


class Recorder(gymnasium.Wrapper):
    """Adds each step to `store`: `obs`, `actions`, float32 `rewards`, both flags and `infos`.

    A reset finishes the open episode, and its seed and options go into the next one's `meta`.
    Values that may be secrets, such as text that the environment's code does not name, are withheld
    from those options and from the environment's arguments. `close` flushes the store, and leaves
    it open. `infos=False` leaves the infos out. Each episode also gets what the attribute `meta`
    has when it begins.

    After a `step` that raised, as on Ctrl-C, it is not known where the next one starts. That one is
    left out, and a new episode begins where it ends.
    """

    def __init__(
        self, env: Any, store: Store, *, infos: bool = True, meta: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(env)
        self.meta = checked_meta(meta)
        env_id = getattr(env.unwrapped.spec, "id", None)
        spaces, choices = (env.observation_space, env.action_space), _choices.of(env)
        self._recording = Recording(store, env_id, *spaces, _as_attrs(env.spec, choices), choices)
        self._has_infos = infos
        self._obs: Any = None
        self._autoresets = _wrappers_in(env, gymnasium.wrappers.Autoreset)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the environment."""
        self._obs = None
        obs, info = self.env.reset(seed=seed, options=options)
        self._recording.begin([0], self.meta, seed=seed, options=self._recording.redacted(options))
        self._obs = self._recording.stored_obs(obs)
        return obs, info

    def step(self, action: Any) -> Any:
        """Step the environment, and record it."""
        if self._obs is None:
            raise UsageError(_NOT_RESET)
        recording = self._recording
        stored_action = recording.stored_actions(action)
        is_reset = self._autoresets and any(wrapper.autoreset for wrapper in self._autoresets)
        obs, self._obs = self._obs, _UNKNOWN
        result = next_obs, reward, terminated, truncated, info = self.env.step(action)
        next_obs = recording.stored_obs(next_obs)
        if is_reset or obs is _UNKNOWN:
            recording.begin([0], self.meta)
        else:
            infos = {"infos": encoded_info(info)} if self._has_infos else {}
            recording.add(0, obs, stored_action, (next_obs, reward, terminated, truncated), infos)
        self._obs = next_obs
        return result

    def close(self) -> None:
        """Flush the store, and close the environment."""
        self._recording.flush()
        super().close()


class VectorRecorder(gymnasium.vector.VectorWrapper):
    """Like `Recorder`, for a vector environment in any of the three autoreset modes."""

    def __init__(
        self, envs: Any, store: Store, *, infos: bool = True, meta: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(envs)
        self.meta = checked_meta(meta)
        if _wrappers_in(envs, gymnasium.wrappers.vector.DictInfoToList):
            raise UsageError("A recorder needs infos as a dict. Put DictInfoToList around it.")
        base = envs.unwrapped
        # The attribute first: vector environments of one class share their `metadata`.
        mode = getattr(base, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        if mode is None:
            raise UsageError(f"{envs} does not say how it resets. Set metadata['autoreset_mode'].")
        self._mode = gymnasium.vector.AutoresetMode(mode).name
        env_id = getattr(base.spec, "id", None)
        spaces = envs.single_observation_space, envs.single_action_space
        choices = _choices.of(envs)
        self._recording = Recording(store, env_id, *spaces, _shared_spec(envs, choices), choices)
        self._has_infos = infos
        self._obs: Any = None
        self._is_resetting = np.zeros(envs.num_envs, bool)
        self._final_obs = FinalObsGuard(envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Reset all environments, or those in `options["reset_mask"]`."""
        count, given = self.num_envs, dict(options or {})
        mask = given.pop("reset_mask", np.ones(count, bool))
        earlier, self._obs = self._obs, _UNKNOWN
        obs, infos = self.env.reset(seed=seed, options=options)
        stored_obs = self._recording.stored_obs(obs, count)
        base, places = self.env.unwrapped, np.flatnonzero(mask).tolist()
        is_known = earlier is not None and earlier is not _UNKNOWN
        if is_known and not (_is_standard(base) or _is_ale(base)):
            # It may know no mask, as Gymnasium's own CartPoleVectorEnv does not.
            places = sorted({*places, *_changed_rows(earlier, stored_obs, count)})
        own_options = self._recording.redacted(given or None)
        for place, seeds in zip(places, _seeds_of(base, seed, places), strict=True):
            self._recording.begin([place], self.meta, **seeds, options=own_options)
            self._is_resetting[place] = False
        if earlier is not _UNKNOWN or np.all(mask):
            self._obs = stored_obs
        return obs, infos

    def step(self, actions: Any) -> Any:
        """Step the environments, and record those whose step was no reset."""
        if self._obs is None:
            raise UsageError(_NOT_RESET)
        recording, count = self._recording, self.num_envs
        stored_actions = recording.stored_actions(actions, count)
        obs, self._obs = self._obs, _UNKNOWN
        step = self._final_obs.step if self._mode == "SAME_STEP" else self.env.step
        result = new_obs, _, terminateds, truncateds, _ = step(actions)
        new_obs = recording.stored_obs(new_obs, count)
        ended = np.logical_or(terminateds, truncateds)
        if obs is _UNKNOWN:
            beginning = np.ones(count, bool)
        else:
            self._add(obs, stored_actions, (new_obs, *result[1:]), ended)
            beginning = ended & bool(recording.own_meta or self.meta)
        if places := beginning.nonzero()[0].tolist():
            recording.begin(places, self.meta)
        self._obs, self._is_resetting = new_obs, ended & (self._mode == "NEXT_STEP")
        return result

    def close(self, **options: Any) -> None:
        """Flush the store, and close the environments."""
        self._recording.flush()
        super().close(**options)

    def _add(self, obs: Any, actions: Any, result: tuple[Any, ...], ended: Any) -> None:
        recording, count = self._recording, self.num_envs
        next_obs, rewards, terminateds, truncateds, infos = result
        was_reset = ended & (self._mode == "SAME_STEP")
        (reset,) = was_reset.nonzero()
        next_obs = nested.mapped(np.copy, next_obs) if len(reset) else next_obs
        lacks_final_obs = np.zeros(count, bool)
        for place in reset.tolist():
            final = recording.stored_obs(infos["final_obs"][place])
            before, after_reset = nested.rows_of(obs, place), nested.rows_of(next_obs, place)
            lacks_final_obs[place] = not self._final_obs.is_intact(before, final, after_reset)
            nested.mapped(
                lambda leaf, value, row=place: leaf.__setitem__(row, value), next_obs, final
            )
        columns = {"obs": obs, "next_obs": next_obs, "actions": actions}
        columns |= {
            "rewards": stored_rewards(rewards),
            "terminateds": np.bool_(terminateds),
            "truncateds": np.bool_(truncateds),
        }
        if self._has_infos:
            columns["infos"] = encoded_vector_infos(infos, was_reset)
        writer = recording.handle.writer()
        writer.add_vector_step(
            columns, self._is_resetting | lacks_final_obs, recording.first_stream
        )
        if len(reset) and lacks_final_obs.any():
            del columns["next_obs"]
            writer.add_vector_step(columns, ~lacks_final_obs, recording.first_stream)


def _is_standard(base: Any) -> bool:
    return isinstance(base, gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv)


def _is_ale(base: Any) -> bool:
    return any(kind.__module__.startswith("ale_py.") for kind in type(base).__mro__)


def _seeds_of(base: Any, seed: Any, places: list[int]) -> list[dict[str, Any]]:
    """What the meta of each environment that was reset says of its seed."""
    if seed is None:
        return [{} for _ in places]
    if _is_ale(base):  # It counts only the environments that it resets, and -1 is no seed.
        seeds = seed if np.ndim(seed) else range(seed, seed + len(places))
        return [{"seed": own} if own >= 0 else {} for own in seeds]
    if _is_standard(base):
        return [{"seed": seed[place] if np.ndim(seed) else seed + place} for place in places]
    # Others may draw for all environments from one generator, so that none has a seed of its own.
    return [{"vector_seed": seed} for _ in places]


def _changed_rows(old: Any, new: Any, count: int) -> list[int]:
    changed = np.zeros(count, bool)
    for before, after in zip(nested.leaves(old), nested.leaves(new), strict=True):
        differs = (before != after) & ((before == before) | (after == after))
        changed |= differs.reshape(count, -1).any(axis=1)
    return list(np.flatnonzero(changed).tolist())


def _wrappers_in(env: Any, kind: type) -> list[Any]:
    is_wrapper = isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper)
    return [env] * isinstance(env, kind) + _wrappers_in(env.env, kind) if is_wrapper else []


def _shared_spec(envs: Any, choices: Collection[str]) -> dict[str, Any]:
    """The spec that all its environments share, as attrs; nothing if that is not known."""
    if envs is not envs.unwrapped:  # A spec cannot hold wrappers of vector environments.
        return {}
    if isinstance(envs, gymnasium.vector.SyncVectorEnv):
        first, *others = (_as_attrs(env.spec, choices) for env in envs.envs)
        return first if all(other == first for other in others) else {}
    # The vector environments of other packages, such as ALE, may differ from their single ones.
    is_gymnasiums = type(envs).__module__.startswith("gymnasium.")
    if envs.spec is None or "wrappers" in envs.spec.kwargs or not is_gymnasiums:
        return {}
    kwargs = {key: value for key, value in envs.spec.kwargs.items() if key not in _OF_MAKE_VEC}
    limit = kwargs.pop("max_episode_steps", envs.spec.max_episode_steps)
    limit = None if limit == -1 else limit
    return _as_attrs(
        dataclasses.replace(envs.spec, kwargs=kwargs, max_episode_steps=limit), choices
    )


def _as_attrs(spec: Any, choices: Collection[str]) -> dict[str, Any]:
    """How Gymnasium would make an environment again; nothing if JSON cannot say that."""
    if spec is None:
        return {}
    try:
        return {"env_spec": redaction.spec(json.loads(spec.to_json()), choices)}
    except (TypeError, ValueError):
        return {}
