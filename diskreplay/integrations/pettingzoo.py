"""A wrapper that records a PettingZoo parallel environment into a table for each policy."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from diskreplay._util import extras, validation
from diskreplay.errors import UsageError
from diskreplay.integrations._infos import encoded_info
from diskreplay.integrations._recording import Recording, checked_meta
from diskreplay.storage import names
from diskreplay.store.store import Store, handle_of

if TYPE_CHECKING:
    from pettingzoo import utils
else:
    utils = extras.require("pettingzoo.utils", "pettingzoo")

__all__ = ["ParallelRecorder"]


class ParallelRecorder(utils.BaseParallelWrapper):
    """Each agent's life is one episode in the table that `policy_of(agent)` names.

    Beside the columns of a Gymnasium `Recorder` there is `env_step`. An episode's `meta` has its
    `agent`, the `seed`, a `game` id that the agents of one reset share, and what the attribute
    `meta` has when it begins. Each table gets the capacity and the codecs of `store`, unless it
    has its own.
    """

    def __init__(
        self,
        env: Any,
        store: Store,
        *,
        policy_of: Callable[[Any], str] = str,
        infos: bool = True,
        meta: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(env)
        self.meta = checked_meta(meta)
        self._store, self._policy_of, self._has_infos = store, policy_of, infos
        self._recordings: dict[Any, Recording] = {}
        # The last observation of each agent that is in the game.
        self._obs: dict[Any, Any] = {}
        self._game: dict[str, Any] = {}
        self._env_step = 0
        # Still set after a call that raised, which may have moved the environment unrecorded.
        self._is_moving = False

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the environment, which finishes every open episode."""
        self._is_moving = True
        observations, infos = self.env.reset(seed=seed, options=options)
        self._leave_all()
        self._game, self._env_step = {"game": names.unique(), "seed": seed}, 0
        self._observe(observations)
        self._is_moving = False
        return observations, infos

    def step(self, actions: Mapping[Any, Any]) -> Any:
        """Step the environment, and record each agent's step."""
        if not self._game:
            raise UsageError("A recorded environment needs reset() before step().")
        if self._is_moving:
            self._leave_all()
        if idle := [agent for agent in self._obs if agent not in actions]:
            raise UsageError(
                f"Agent {validation.listed(idle)} is in the game but has no action, so its reward "
                "could not be recorded. Pass an action for each of env.agents."
            )
        acting = {
            agent: self._recordings[agent].stored_actions(actions[agent]) for agent in self._obs
        }
        self._is_moving = True
        result = observations, rewards, terminations, truncations, infos = self.env.step(actions)
        for agent, action in acting.items():
            recording, next_obs = self._recordings[agent], observations.get(agent)
            if next_obs is not None:
                next_obs = recording.stored_obs(next_obs)
            more: dict[str, Any] = {"env_step": self._env_step}
            if self._has_infos:
                more["infos"] = encoded_info(infos.get(agent, {}))
            flags = terminations.get(agent, False), truncations.get(agent, False)
            recording.add(
                0, self._obs[agent], action, (next_obs, rewards.get(agent, 0), *flags), more
            )
        self._env_step += 1
        for agent in list(self._obs):
            if agent not in self.env.agents or terminations.get(agent) or truncations.get(agent):
                self._leave(agent)
        self._observe(observations)
        self._is_moving = False
        return result

    def close(self) -> None:
        """Flush the store, and close the environment."""
        for recording in list(self._recordings.values())[:1]:
            recording.flush()
        super().close()

    def _observe(self, observations: Mapping[Any, Any]) -> None:
        for agent in self.env.agents:
            if agent not in observations:
                continue
            if agent not in self._recordings:
                table = self._table(self._policy_of(agent))
                env_id = getattr(self.env, "metadata", {}).get("name")
                spaces = self.env.observation_space(agent), self.env.action_space(agent)
                self._recordings[agent] = Recording(table, env_id, *spaces)
            recording = self._recordings[agent]
            if agent not in self._obs:
                recording.begin([0], self.meta, agent=agent, **self._game)
            self._obs[agent] = recording.stored_obs(observations[agent])

    def _table(self, name: str) -> Store:
        """A policy's table, with the store's capacity and codecs unless it has its own."""
        handle, table = handle_of(self._store), self._store.table(name)
        own = handle_of(table)
        has_codecs = own.schema is not None or bool(own.writer().codecs)
        return self._store.table(
            name,
            capacity=handle.capacity if own.capacity is None else None,
            codecs=None if has_codecs else handle.writer().codecs or self._store.codecs,
        )

    def _leave_all(self) -> None:
        for agent in list(self._obs):
            self._leave(agent)

    def _leave(self, agent: Any) -> None:
        self._recordings[agent].begin([0], {})
        del self._obs[agent]
