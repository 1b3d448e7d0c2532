"""Records each game as one episode, whose rows hold all agents at one time step."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector.utils import batch_space
from pettingzoo import AECEnv, ParallelEnv

from diskreplay._util import nested, validation
from diskreplay._util.arrays import from_tensor
from diskreplay.errors import SchemaError, UsageError
from diskreplay.integrations import _spaces
from diskreplay.integrations._infos import encoded_info
from diskreplay.integrations._recording import Recording, stored_rewards
from diskreplay.store.store import Store, handle_of

# In the table's attrs: the agents' names, in the order of the agent axis.
_AGENTS = "agents"
_WITHOUT_STATE = "To record without the state, pass state=False."


class _Moment(NamedTuple):
    """The game between two steps, in the stored form. `state` is None if it has none."""

    obs: Any
    state: Any


class JointTable:
    """The table of a `ParallelRecorder` with `joint=True`. `PolicyTables` has the same methods.

    Attributes:
        agents: The agents that are in the game. It is empty while nothing is being recorded.
    """

    def __init__(self, env: Any, store: Store, *, has_infos: bool, has_state: bool) -> None:
        self._env, self._has_infos = env, has_infos
        self._possible_agents = agents = list(getattr(env, "possible_agents", ()))
        names = [str(agent) for agent in agents]
        if not names or len(set(names)) < len(names):
            raise UsageError(
                "joint=True needs all agents in env.possible_agents, with distinct names, got "
                f"{names!r:.80}. List them there, or record without joint."
            )
        if (recorded := store.attrs.get(_AGENTS, names)) != names:
            raise SchemaError(
                f"{store!r} was recorded with the agents {recorded!r:.80}, and this environment "
                f"has {names!r:.80}. Record into another table."
            )
        obs_spaces = {agent: env.observation_space(agent) for agent in agents}
        action_spaces = {agent: env.action_space(agent) for agent in agents}
        for space in (*obs_spaces.values(), *action_spaces.values()):
            _spaces.to_json(space)  # Raises for a space that cannot be stored.
        # A codec takes one frame a step, so cameras cannot be stacked.
        lossy_paths = handle_of(store).writer().codecs or store.codecs
        has_codec = any(path.partition("/")[0] == "obs" for path in lossy_paths)
        has_axis = _can_stack(obs_spaces) and _can_stack(action_spaces) and not has_codec
        self._obs = _JointColumn("obs", obs_spaces, has_axis=has_axis)
        self._actions = _JointColumn("actions", action_spaces, has_axis=has_axis)
        env_id = getattr(env, "metadata", {}).get("name")
        spaces = self._obs.space, self._actions.space
        self._recording = Recording(store, env_id, *spaces, {_AGENTS: names})
        self._states = _States(env, is_wanted=has_state)
        self.agents: list[Any] = []
        self._moment = _Moment(None, None)

    def begin_game(
        self, observations: Mapping[Any, Any], game: Mapping[str, Any], meta: Mapping[str, Any]
    ) -> None:
        """Take what a reset has returned."""
        self._begin_episode(list(self._env.agents), observations, game, meta)

    def stored_actions(self, actions: Mapping[Any, Any]) -> Any:
        """Check and copy the actions, before the environment gets them."""
        return self._actions.stored({agent: actions[agent] for agent in self.agents})

    def add(
        self, stored_actions: Any, result: Any, game: Mapping[str, Any], meta: Mapping[str, Any]
    ) -> None:
        """Take what a step has returned."""
        observations, rewards, terminations, truncations, infos = result
        remaining = [
            agent
            for agent in self._env.agents
            if not (terminations.get(agent) or truncations.get(agent))
        ]
        if not self.agents:
            self._begin_episode(remaining, observations, game, meta)
            return
        acting, before = set(self.agents), self._moment
        # A truncated agent acts no more, but learners still bootstrap from its next observation.
        survivors = {*remaining, *(agent for agent in acting if not terminations.get(agent))}
        after = self._observed(remaining, observations, is_terminal=not survivors)
        more = {
            "alive": self._mask(acting),
            "next_alive": self._mask(survivors & observations.keys()),
        }
        if after.state is not None:
            more |= {"state": before.state, "next_state": after.state}
        if self._has_infos:
            more["infos"] = encoded_info(infos)
        is_final_obs_missing = not remaining and not survivors <= observations.keys()
        next_obs = None if is_final_obs_missing else after.obs
        flags = not survivors, bool(survivors) and not remaining
        outcome = next_obs, self._rewards(rewards), *flags
        self._recording.add(0, before.obs, stored_actions, outcome, more)
        self.agents, self._moment = remaining, after

    def end_episodes(self) -> None:
        """Finish the open episode. The next step is not recorded, unless a reset comes first."""
        self.agents = []
        self._recording.begin([0], {})

    def flush(self) -> None:
        """Flush the store."""
        self._recording.flush()

    def _begin_episode(
        self,
        agents: list[Any],
        observations: Mapping[Any, Any],
        game: Mapping[str, Any],
        meta: Mapping[str, Any],
    ) -> None:
        self._recording.begin([0], meta, **game)
        self._moment = self._observed(agents, observations, is_terminal=not agents)
        self.agents = agents

    def _observed(
        self, agents: Sequence[Any], observations: Mapping[Any, Any], *, is_terminal: bool
    ) -> _Moment:
        if unknown := [agent for agent in agents if agent not in self._obs.agents]:
            raise SchemaError(
                f"Agent {validation.listed(unknown)} is not in env.possible_agents, so a joint row "
                "has no place for it. List it there, or record without joint."
            )
        if unseen := [agent for agent in agents if agent not in observations]:
            raise SchemaError(
                f"Agent {validation.listed(unseen)} is in env.agents but got no observation. Make "
                "the environment give one, or record without joint."
            )
        return _Moment(self._obs.stored(observations), self._states.now(is_terminal=is_terminal))

    def _mask(self, agents: set[Any]) -> Any:
        return np.array([agent in agents for agent in self._possible_agents])

    def _rewards(self, rewards: Mapping[Any, Any]) -> Any:
        stored = {agent: stored_rewards(reward) for agent, reward in rewards.items()}
        # A multi-objective environment gives each agent an array.
        zero = np.zeros(next(iter(stored.values())).shape if stored else (), np.float32)
        return np.array([stored.get(agent, zero) for agent in self._possible_agents])


class _JointColumn:
    """Puts the agents' values of one column together. An agent without a value gets zeros.

    Attributes:
        agents: All agents, in order.
        space: The space of the result.
    """

    def __init__(self, name: str, spaces: Mapping[Any, Any], *, has_axis: bool) -> None:
        self.agents, self._has_axis = spaces.keys(), has_axis
        parts = _spaces.spaces.Dict([(str(agent), space) for agent, space in spaces.items()])
        first = next(iter(spaces.values()))
        self.space = batch_space(first, len(spaces)) if has_axis else parts
        self._converters = {
            agent: _spaces.converter((name, str(agent)), copy.deepcopy(space))
            for agent, space in spaces.items()
        }
        self._zeros = {agent: _spaces.zeros(space) for agent, space in spaces.items()}

    def stored(self, values: Mapping[Any, Any]) -> Any:
        """A checked copy of the values, which are by agent."""
        parts = [
            convert(values[agent]) if agent in values else self._zeros[agent]
            for agent, convert in self._converters.items()
        ]
        if not self._has_axis:
            return dict(zip(map(str, self.agents), parts, strict=True))
        if isinstance(parts[0], dict | tuple):
            return nested.mapped(lambda *leaves: np.array(leaves), *parts)
        return np.array(parts)  # The usual case, without the checks of `mapped`.


class _States:
    """Takes copies of an environment's `state()`. They are None if it has no state."""

    def __init__(self, env: Any, *, is_wanted: bool) -> None:
        self._env, self._has_state = env, is_wanted
        self._first: Any = None

    def now(self, *, is_terminal: bool) -> Any:
        """The present state. As for an observation, an unknown terminal one is zeros."""
        if not self._has_state:
            return None
        try:
            state = self._env.state()
        except Exception as error:
            if is_terminal and self._first is not None:  # As in multiwalker, after a fall.
                return nested.mapped(np.zeros_like, self._first)
            if self._first is not None or not self._means_no_state(error):
                raise UsageError(f"env.state() raised {error!r}. {_WITHOUT_STATE}") from error
            state = None
        if state is None and self._first is None:
            self._has_state = False
            return None
        state = nested.mapped(lambda leaf: np.array(from_tensor(leaf)), state)
        self._first = state if self._first is None else self._first
        shapes, expected = ([leaf.shape for leaf in nested.leaves(x)] for x in (state, self._first))
        if shapes != expected:
            raise SchemaError(
                f"env.state() has changed its shape from {expected} to {shapes}. {_WITHOUT_STATE}"
            )
        return state

    def _means_no_state(self, error: Exception) -> bool:
        # PettingZoo's default method raises AttributeError where there is no `metadata`, and
        # environments that follow its tutorial replace the method by a dict.
        defaults = ParallelEnv.state, AECEnv.state
        method = getattr(self._env.unwrapped, "state", None)
        is_own = callable(method) and getattr(method, "__func__", None) not in defaults
        return isinstance(error, NotImplementedError) or not is_own


def _can_stack(spaces: Mapping[Any, Any]) -> bool:
    """Whether the agents' spaces are equal, and of numbers only."""
    first, *others = spaces.values()
    has_text = any(isinstance(leaf, str) for leaf in nested.leaves(_spaces.zeros(first)))
    return not has_text and all(other == first for other in others)
