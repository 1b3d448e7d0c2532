"""`ParallelRecorder`, which follows the calls to the environment."""

from collections.abc import Callable, Mapping
from typing import Any

from pettingzoo import utils

from diskreplay._util import validation
from diskreplay.errors import UsageError, WrongTypeError
from diskreplay.integrations._recording import checked_meta
from diskreplay.integrations.pettingzoo.joint import JointTable
from diskreplay.integrations.pettingzoo.policies import PolicyTables
from diskreplay.storage import names
from diskreplay.store.store import Store, handle_of


class ParallelRecorder(utils.BaseParallelWrapper):
    """Each agent's life is one episode in the table that `policy_of(agent)` names.

    Beside the columns of a Gymnasium `Recorder` there is `env_step`. An episode's `meta` has its
    `agent`, the `seed`, a `game` id that the agents of one reset share, and what the attribute
    `meta` has when it begins. Each table gets the capacity and the codecs of `store`, unless it
    has its own.

    With `joint=True`, each game is one episode of `store` itself, with a row for each time step.
    `obs` and `actions` have an axis for `possible_agents`; or a part for each agent, if their
    spaces differ or hold text, or the table has a codec for `obs`. `rewards`, `alive` and
    `next_alive` always have that axis. If the environment has a `state()`, there are `state` and
    `next_state`, unless `state=False`.
    """

    def __init__(
        self,
        env: Any,
        store: Store,
        *,
        policy_of: Callable[[Any], str] = str,
        joint: bool = False,
        state: bool = True,
        infos: bool = True,
        meta: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(env, utils.AECEnv) or not callable(getattr(env, "observation_space", None)):
            raise WrongTypeError(
                f"ParallelRecorder needs a parallel environment of PettingZoo, got {env!r:.80}. "
                "Make it with parallel_env(), or pass it through pettingzoo.utils.aec_to_parallel."
            )
        handle_of(store).require_writer()
        joint, state = validation.flag("joint", joint), validation.flag("state", state)
        if joint and policy_of is not str:
            raise UsageError("joint=True records all agents into one table. Leave policy_of out.")
        super().__init__(env)
        self.meta = checked_meta(meta)
        self._tables: JointTable | PolicyTables = (
            JointTable(env, store, has_infos=infos, has_state=state)
            if joint
            else PolicyTables(env, store, policy_of, has_infos=infos)
        )
        self._game: dict[str, Any] = {}
        # Still set after a call that raised, which may have moved the environment unrecorded.
        self._is_moving = False

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the environment, which finishes every open episode."""
        self._is_moving = True
        observations, infos = self.env.reset(seed=seed, options=options)
        self._game = {"game": names.unique(), "seed": seed}
        self._tables.begin_game(observations, self._game, self.meta)
        self._is_moving = False
        return observations, infos

    def step(self, actions: Mapping[Any, Any]) -> Any:
        """Step the environment, and record the agents' step."""
        if not self._game:
            raise UsageError("A recorded environment needs reset() before step().")
        tables = self._tables
        if self._is_moving:
            tables.end_episodes()
        if idle := [agent for agent in tables.agents if agent not in actions]:
            raise UsageError(
                f"Agent {validation.listed(idle)} is in the game but has no action, so its reward "
                "could not be recorded. Pass an action for each of env.agents."
            )
        stored_actions = tables.stored_actions(actions)
        self._is_moving = True
        result = self.env.step(actions)
        tables.add(stored_actions, result, self._game, self.meta)
        self._is_moving = False
        return result

    def close(self) -> None:
        """Flush the store, and close the environment."""
        self._tables.flush()
        super().close()
