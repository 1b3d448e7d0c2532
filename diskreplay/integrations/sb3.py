"""Replay buffers for Stable-Baselines3's DQN, SAC and TD3."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay import _extras, _nested, _options
from diskreplay._arrays import Array
from diskreplay.errors import EmptyError, SchemaError, UsageError
from diskreplay.integrations._buffer_store import BufferStore, calling
from diskreplay.integrations._frame_stacks import FrameStacks
from diskreplay.integrations._recording import as_json
from diskreplay.integrations._spaces import has_axes_of
from diskreplay.read.drawable import Drawable
from diskreplay.sampling.goals import GoalPlan, Goals
from diskreplay.sampling.limits import MOST_FRAMES
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.sampling.transitions import Transitions
from diskreplay.storage.locations import Location, backend_for

if TYPE_CHECKING:
    from stable_baselines3 import her
    from stable_baselines3.common import buffers, preprocessing
    from stable_baselines3.common import off_policy_algorithm as off_policy
else:
    her, buffers, off_policy, preprocessing = (
        _extras.require(f"stable_baselines3.{module}", "sb3")
        for module in (
            "her",
            "common.buffers",
            "common.off_policy_algorithm",
            "common.preprocessing",
        )
    )

__all__ = ["DiskHerReplayBuffer", "DiskReplayBuffer"]

# In the table's attrs: the `size` of the stacks, and their `fill`.
_STACKS = "frame_stack"
# SB3 rounds a size down to a multiple of the number of environments.
_ROUNDING = 0.01


class DiskReplayBuffer(BufferStore, buffers.ReplayBuffer):
    """Pass it as `replay_buffer_class`, with these `replay_buffer_kwargs`.

    Args:
        path: The store's folder, whose steps a later run goes on with. None is a temporary one.
        cache: As in `diskreplay.open`.
        handle_timeout_termination: Tell time limits from terminal states.
        n_steps: The most steps that a transition spans.
        gamma: The model's discount, which `n_steps` above 1 needs.
        frame_stack: That of `VecFrameStack`, to store each frame once.
    """

    _frame_stack = 1  # The first release's pickles have none.

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: Location | None = None,
        cache: int | str | None = None,
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: int = 1,
    ) -> None:
        # Not the parent's, which would allocate the arrays. Observations are stored once anyway.
        buffers.BaseBuffer.__init__(
            self, buffer_size, observation_space, action_space, device, n_envs
        )
        del self.pos, self.full
        self.buffer_size = max(buffer_size // n_envs, 1)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        if gamma is None and n_steps != 1:
            raise UsageError("n_steps needs the model's gamma. Add it to replay_buffer_kwargs.")
        self._view = Transitions() if gamma is None else Transitions(n_step=n_steps, gamma=gamma)
        self._frame_stack = _options.whole("frame_stack", frame_stack, 1, MOST_FRAMES)
        self._path, self._cache = None if path is None else backend_for(path).location, cache
        self._seed = np.random.randint(2**31)  # The model's `seed` has set that generator.

    @cached_property
    def pos(self) -> int:
        """Where SB3's own buffer would put the next step."""
        return int(len(self.store) // self.n_envs % self.buffer_size)

    @cached_property
    def full(self) -> bool:
        """Whether it holds all that it can."""
        return bool(len(self.store) // self.n_envs >= self.buffer_size)

    @cached_property
    def dones(self) -> dict[int, bool]:
        """SB3 marks a reset here. That changes nothing, since the next observation shows it."""
        return {}

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Add one step of each environment."""
        ended = np.asarray(done, bool)
        timed_out = np.zeros(self.n_envs, bool)
        if self.handle_timeout_termination:
            for env in ended.nonzero()[0]:
                timed_out[env] = infos[env].get("TimeLimit.truncated", False)
        obs, next_obs = self._shaped(obs), self._shaped(next_obs)
        if self._frame_stack > 1:
            obs, next_obs = self._newest_frames(obs, next_obs, ended)
        actions = np.asarray(action, self._maybe_cast_dtype(self.action_space.dtype))
        columns = {
            "obs": obs,
            "next_obs": next_obs,
            "actions": actions.reshape(self.n_envs, self.action_dim),
            "rewards": np.asarray(reward, np.float32),
            "terminateds": ended ^ timed_out,
            "truncateds": timed_out,
            **self._kept_of(infos),
        }
        pos, full = (self.pos + 1) % self.buffer_size, self.full
        if self.n_envs == 1:
            self.store.add_step({name: _first_row(each) for name, each in columns.items()})
        else:
            self.store.add_vector_step(columns)
        self.pos, self.full = pos, full or pos == 0

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw transitions uniformly. A `VecNormalize` normalises them with its present figures."""
        batch = self._draw(batch_size)
        if self._frame_stack > 1:
            batch |= {name: self._stacks.joined(batch[name]) for name in ("obs", "next_obs")}
        arrays = {
            "observations": self._normalize_obs(batch["obs"], env),
            "actions": batch["actions"],
            "next_observations": self._normalize_obs(batch["next_obs"], env),
            "dones": batch["terminateds"][:, None].astype(np.float32),
            "rewards": self._normalize_reward(batch["rewards"][:, None], env),
        }
        if self._view.n_step > 1:
            arrays["discounts"] = batch["discounts"][:, None]
        is_dict = isinstance(self.obs_shape, dict)
        kind = buffers.DictReplayBufferSamples if is_dict else buffers.ReplayBufferSamples
        return kind(**self._tensors(arrays))

    def reset(self) -> None:
        """Delete every step."""
        self.store.delete_episodes(self.store.episodes()["id"])
        self.__dict__.pop("_stacks", None)
        buffers.BaseBuffer.reset(self)

    def __getstate__(self) -> dict[str, Any]:
        """For `save_replay_buffer`: the options, and the compressed files as they are now."""
        saved = self._saved()
        own = ("store", "pos", "full", "env", "_sampler", "_stacks", "_fill", "_folder")
        state = {name: value for name, value in vars(self).items() if name not in own}
        return state | {"saved": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Under `load_replay_buffer`, the store at the model's path gets the saved steps."""
        saved, model = state.pop("saved"), calling(off_policy.OffPolicyAlgorithm)
        self.__dict__.update({name: state[name] for name in state.keys() - {"pos", "full"}})
        self._seed = np.random.randint(2**31)
        self._load(saved, getattr(model, "replay_buffer", None))

    def _is_resuming(self) -> bool:
        model = calling(off_policy.OffPolicyAlgorithm)
        return model is not None and model.num_timesteps > self.n_envs

    def _wanted_capacity(self) -> tuple[int, float]:
        wanted = self.buffer_size * self.n_envs
        return wanted, max(_ROUNDING * wanted, self.n_envs)

    @cached_property
    def _sampler(self) -> Sampler:
        if self._fill is None and self._frame_stack > 1:
            raise EmptyError(f"{self.store.path} is empty. Add steps first.")
        view = replace(self._view, frame_stack=self._frame_stack, fill=self._fill or "edge")
        return Sampler(self.store, view, seed=self._seed)

    @cached_property
    def _fill(self) -> Any:
        """How the table's stacks are padded, if that is known."""
        stored = self.store.attrs.get(_STACKS, {"size": 1} if len(self.store) else {})
        if (size := stored.get("size", self._frame_stack)) != self._frame_stack:
            raise SchemaError(
                f"{self.store.path} was recorded with frame_stack={size}, got {self._frame_stack}."
            )
        return stored.get("fill")

    @cached_property
    def _stacks(self) -> FrameStacks:
        def axis(space: Any) -> int:
            is_image = preprocessing.is_image_space(space)
            return 0 if is_image and preprocessing.is_image_space_channels_first(space) else -1

        spaces = getattr(self.observation_space, "spaces", self.observation_space)
        return FrameStacks(self._frame_stack, _nested.mapped(axis, spaces))

    def _newest_frames(self, obs: Any, next_obs: Any, ended: Array) -> tuple[Any, Any]:
        fill = self._fill or self._stacks.fill_of(obs)
        frames = self._stacks.add(obs, next_obs, ended, fill, self.store.end_episode)
        if self._fill is None:
            self.store.update_attrs({_STACKS: {"size": self._frame_stack, "fill": fill}})
            self._fill = fill
        return frames

    def _kept_of(self, infos: Any) -> dict[str, Any]:
        return {}

    def _draw(self, count: int) -> dict[str, Any]:
        return self._sampler.sample(count)

    def _tensors(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """`_nested.mapped` without its checks, since this runs in every training step."""
        return {
            name: self._tensors(each) if isinstance(each, dict) else self.to_torch(each, copy=False)
            for name, each in arrays.items()
        }

    def _shaped(self, obs: Any) -> Any:
        def leaf(value: Any, space: Any, shape: tuple[int, ...]) -> Any:
            array, shape = np.asarray(value, space.dtype), (self.n_envs, *shape)
            if array.shape != shape and not has_axes_of(array, shape):
                raise SchemaError(
                    f"Observations of the space {space} need the shape {shape}, got {array.shape}. "
                    f"This buffer is for n_envs={self.n_envs}. "
                    "For images, put VecTransposeImage inside VecNormalize."
                )
            return array.reshape(shape)

        if isinstance(self.obs_shape, dict):
            return {
                k: leaf(obs[k], self.observation_space[k], s) for k, s in self.obs_shape.items()
            }
        return leaf(obs, self.observation_space, self.obs_shape)


class DiskHerReplayBuffer(DiskReplayBuffer, her.HerReplayBuffer):
    """In place of `HerReplayBuffer`, with its arguments, and `path` and `cache`.

    Episodes that are still running, or have lost their first steps, are drawn from too.
    """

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
    ) -> None:
        usual = device, n_envs, optimize_memory_usage, handle_timeout_termination
        super().__init__(
            buffer_size, observation_space, action_space, *usual, path=path, cache=cache
        )
        strategy = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).lower()
        strategy = _options.choice(
            "goal_selection_strategy", strategy, ("future", "final", "episode")
        )
        self.goal_selection_strategy = her.GoalSelectionStrategy[strategy.upper()]
        self.n_sampled_goal = _options.whole("n_sampled_goal", n_sampled_goal)
        self.her_ratio = 1 - 1 / (self.n_sampled_goal + 1)
        self.env, self.copy_info_dict = env, copy_info_dict

    def truncate_last_trajectory(self) -> None:
        """Finish the episodes that are running."""
        for stream in range(self.n_envs):
            self.store.end_episode(stream)

    def _kept_of(self, infos: Any) -> dict[str, Any]:
        if not self.copy_info_dict:
            return {}
        kept = ({k: v for k, v in info.items() if k != "terminal_observation"} for info in infos)
        return {"infos": list(map(as_json, kept))}

    def _draw(self, count: int) -> dict[str, Any]:
        """The last rows get a goal that was reached, and the environment's reward for that."""
        batch, batcher = super()._draw(count), batcher_of(self._sampler)
        if not (relabelled := int(self.her_ratio * count)):
            return batch
        rows = slice(count - relabelled, count)
        goals = batcher.read(self._goals_for, batch["ids"][rows])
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

    def _goals_for(self, drawable: Drawable, ids: Array) -> Any:
        steps, (slice_rows, timesteps, _) = drawable.steps, drawable.find(ids)
        if self.goal_selection_strategy.name == "EPISODE":  # That is the future of its start.
            timesteps = steps.bounds(steps.episodes_of(slice_rows))[0]
            slice_rows = steps.locate(slice_rows, timesteps)
        goal = Goals("obs/achieved_goal", final=float(self.goal_selection_strategy.name == "FINAL"))
        plan = GoalPlan({"goal": goal}, steps.schema)
        chances = plan.chances(batcher_of(self._sampler).engine.randomness.generator, len(ids))
        return plan.read(drawable, slice_rows, timesteps, chances)["goal"]


def _first_row(column: Any) -> Any:
    return {k: v[0] for k, v in column.items()} if isinstance(column, dict) else column[0]
