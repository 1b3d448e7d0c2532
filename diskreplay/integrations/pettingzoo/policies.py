"""Records each agent's life as an episode of its policy's table."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from diskreplay.integrations._infos import encoded_info
from diskreplay.integrations._recording import Recording
from diskreplay.store.store import Store, handle_of


class PolicyTables:
    """The tables of a `ParallelRecorder`. `game` and `meta` go into each episode that begins."""

    def __init__(
        self, env: Any, store: Store, policy_of: Callable[[Any], str], *, has_infos: bool
    ) -> None:
        self._env, self._store, self._policy_of, self._has_infos = env, store, policy_of, has_infos
        self._recordings: dict[Any, Recording] = {}
        # The last observation of each agent that is in the game.
        self._obs: dict[Any, Any] = {}
        self._env_step = 0

    @property
    def agents(self) -> Collection[Any]:
        """The agents whose next step will be recorded."""
        return self._obs.keys()

    def begin_game(
        self, observations: Mapping[Any, Any], game: Mapping[str, Any], meta: Mapping[str, Any]
    ) -> None:
        """Take what a reset has returned."""
        self.end_episodes()
        self._env_step = 0
        self._observe(observations, game, meta)

    def stored_actions(self, actions: Mapping[Any, Any]) -> dict[Any, Any]:
        """Check and copy the actions, before the environment gets them."""
        return {
            agent: self._recordings[agent].stored_actions(actions[agent]) for agent in self._obs
        }

    def add(
        self, stored_actions: Any, result: Any, game: Mapping[str, Any], meta: Mapping[str, Any]
    ) -> None:
        """Take what a step has returned."""
        observations, rewards, terminations, truncations, infos = result
        for agent, action in stored_actions.items():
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
            if agent not in self._env.agents or terminations.get(agent) or truncations.get(agent):
                self._end_episode(agent)
        self._observe(observations, game, meta)

    def end_episodes(self) -> None:
        """Finish all open episodes. The next step is not recorded, unless a reset comes first."""
        for agent in list(self._obs):
            self._end_episode(agent)

    def flush(self) -> None:
        """Flush the store. One commit covers all of its tables."""
        for recording in list(self._recordings.values())[:1]:
            recording.flush()

    def _observe(
        self, observations: Mapping[Any, Any], game: Mapping[str, Any], meta: Mapping[str, Any]
    ) -> None:
        env = self._env
        for agent in env.agents:
            if agent not in observations:
                continue
            if agent not in self._recordings:
                table = self._table(self._policy_of(agent))
                env_id = getattr(env, "metadata", {}).get("name")
                spaces = env.observation_space(agent), env.action_space(agent)
                self._recordings[agent] = Recording(table, env_id, *spaces)
            recording = self._recordings[agent]
            if agent not in self._obs:
                recording.begin([0], meta, agent=agent, **game)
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

    def _end_episode(self, agent: Any) -> None:
        self._recordings[agent].begin([0], {})
        del self._obs[agent]
