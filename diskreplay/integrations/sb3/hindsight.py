"""`DiskHerReplayBuffer`, which gives a part of each batch goals that were reached."""

from typing import Any

import numpy as np
from stable_baselines3 import her
from stable_baselines3.common import preprocessing
from stable_baselines3.common.vec_env import VecEnv

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import UsageError
from diskreplay.integrations._buffer_place import Place
from diskreplay.integrations.sb3 import layout
from diskreplay.integrations.sb3.buffer import DiskReplayBuffer
from diskreplay.read.drawable import DrawableSteps
from diskreplay.sampling.goals import GoalPlan, Goals
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.storage.locations import Location


class DiskHerReplayBuffer(DiskReplayBuffer, her.HerReplayBuffer):
    """In place of `HerReplayBuffer`, with its arguments and `DiskReplayBuffer`'s for the store.

    Episodes that are still running, or have lost their first steps, are drawn from too.
    """

    __module__ = "diskreplay.integrations.sb3"

    env: Any = None

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        env: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: Any = "future",
        copy_info_dict: bool = False,
        *,
        path: Location | None = None,
        cache: int | str | None = None,
        resume: bool = False,
        shared: bool = False,
        **open_options: Any,
    ) -> None:
        Place.checked(path, resume, shared, open_options)  # It refuses the parent's other options.
        _require_goals(observation_space, env)
        usual = device, n_envs, optimize_memory_usage, handle_timeout_termination
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            *usual,
            path=path,
            cache=cache,
            resume=resume,
            shared=shared,
            **open_options,
        )
        strategy = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).lower()
        strategy = validation.choice(
            "goal_selection_strategy", strategy, ("future", "final", "episode")
        )
        self.goal_selection_strategy = her.GoalSelectionStrategy[strategy.upper()]
        self.n_sampled_goal = validation.whole("n_sampled_goal", n_sampled_goal)
        self.her_ratio = 1 - 1 / (self.n_sampled_goal + 1)
        self.env, self.copy_info_dict = env, copy_info_dict

    def truncate_last_trajectory(self) -> None:
        """Finish the episodes that are running."""
        if self._is_writing:  # A loaded buffer continues none.
            for stream in range(self.n_envs):
                self.store.end_episode(stream)

    def _refuse_other_values(self, model: Any) -> None:
        _refuse_several_steps(model.n_steps)

    def _kept_of(self, infos: Any) -> dict[str, Any]:
        return {"infos": layout.stored_infos(infos)} if self.copy_info_dict else {}

    def _draw(self, sampler: Sampler, count: int, env: Any, beta: float | None) -> dict[str, Any]:
        """The last rows get a goal that was reached, and the environment's reward for that."""
        _refuse_several_steps(self._n_steps_and_gamma()[0])
        batch = super()._draw(sampler, count, env, beta)
        if not (relabelled := int(self.her_ratio * count)):
            return batch
        rows, goals = slice(count - relabelled, count), batch["new_goals"]
        batch["obs"]["desired_goal"][rows] = batch["next_obs"]["desired_goal"][rows] = goals
        infos = [
            {
                key: np.array(value) if isinstance(value, list) else value
                for key, value in info.items()
            }
            for info in (batch["infos"][rows] if self.copy_info_dict else [{}] * relabelled)
        ]
        reached = batch["next_obs"]["achieved_goal"][rows]
        rewards = self.env.env_method("compute_reward", reached, goals, infos, indices=[0])[0]
        batch["rewards"][rows] = np.ravel(rewards)
        return batch

    def _read(
        self, drawable: DrawableSteps, sampler: Sampler, count: int, env: Any, beta: float | None
    ) -> dict[str, Any]:
        batch = super()._read(drawable, sampler, count, env, beta)
        if relabelled := int(self.her_ratio * count):
            batch["new_goals"] = self._goals_for(drawable, sampler, batch["ids"][-relabelled:])
        return batch

    def _goals_for(self, drawable: DrawableSteps, sampler: Sampler, ids: Array) -> Any:
        steps, (slice_rows, timesteps, _) = drawable.steps, drawable.find(ids)
        if self.goal_selection_strategy.name == "EPISODE":  # That is the future of its start.
            timesteps = steps.bounds(steps.episodes_of(slice_rows))[0]
            slice_rows = steps.locate(slice_rows, timesteps)
        goal = Goals("obs/achieved_goal", final=float(self.goal_selection_strategy.name == "FINAL"))
        plan = GoalPlan({"goal": goal}, steps.schema)
        chances = plan.chances(batcher_of(sampler).generator, len(ids))
        return plan.read(drawable, slice_rows, timesteps, chances)["goal"]


def _require_goals(observation_space: Any, env: Any) -> None:
    shapes = preprocessing.get_obs_shape(observation_space)
    if not isinstance(shapes, dict) or not {"achieved_goal", "desired_goal"} <= shapes.keys():
        raise UsageError(
            'Hindsight replay needs dict observations with "achieved_goal" and "desired_goal", '
            f"got {observation_space}. Add those, or use DiskReplayBuffer."
        )
    if isinstance(env, VecEnv) and not env.has_attr("compute_reward"):
        raise UsageError(
            "Hindsight replay needs the rewards for other goals, and the environment has no "
            "compute_reward(achieved_goal, desired_goal, info). Add it, or use DiskReplayBuffer."
        )


def _refuse_several_steps(n_steps: int) -> None:
    if n_steps > 1:
        raise UsageError(
            f"Hindsight replay relabels single steps, and the model has n_steps={n_steps}. Set "
            "that to 1."
        )
