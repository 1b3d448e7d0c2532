"""A replay buffer for Stable-Baselines3's DQN, SAC and TD3."""

import multiprocessing.util
import warnings
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay import _extras
from diskreplay.errors import StoreNotFoundError, UsageError
from diskreplay.sampling.sampler import Sampler
from diskreplay.sampling.transitions import Transitions
from diskreplay.storage.locations import Location
from diskreplay.store.frozen import Frozen, TemporaryFolder
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import handle_of

if TYPE_CHECKING:
    from stable_baselines3.common import buffers
else:
    buffers = _extras.require("stable_baselines3.common.buffers", "sb3")

__all__ = ["DiskReplayBuffer"]

_buffers: weakref.WeakSet["DiskReplayBuffer"] = weakref.WeakSet()


class DiskReplayBuffer(buffers.ReplayBuffer):
    """Pass it as `replay_buffer_class`, with these `replay_buffer_kwargs`. `store` is its table.

    Args:
        path: The store's folder, whose steps a later run goes on with. None is a temporary one.
        cache: As in `diskreplay.open`.
        handle_timeout_termination: Tell time limits from terminal states.
        n_steps: The most steps that a transition spans.
        gamma: The model's discount, which `n_steps` above 1 needs.
    """

    pos: int
    full: bool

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
    ) -> None:
        # Not the parent's, which would allocate the arrays. Observations are stored once anyway.
        buffers.BaseBuffer.__init__(
            self, buffer_size, observation_space, action_space, device, n_envs
        )
        self.buffer_size = max(buffer_size // n_envs, 1)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        if gamma is None and n_steps != 1:
            raise UsageError("n_steps needs the model's gamma. Add it to replay_buffer_kwargs.")
        self._view = Transitions() if gamma is None else Transitions(n_step=n_steps, gamma=gamma)
        self._cache = cache
        folder = TemporaryFolder() if path is None else None
        self._open(folder.path if folder else path or "", folder)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Add one step of each environment."""
        ended = np.asarray(done, bool)
        timed_out = np.zeros(self.n_envs, bool)
        if self.handle_timeout_termination:
            for env in ended.nonzero()[0]:
                timed_out[env] = infos[env].get("TimeLimit.truncated", False)
        rows = 0 if self.n_envs == 1 else slice(None)
        actions = np.asarray(action, self._maybe_cast_dtype(self.action_space.dtype))
        columns = {
            "obs": self._stored(obs, rows),
            "next_obs": self._stored(next_obs, rows),
            "actions": actions.reshape(self.n_envs, self.action_dim)[rows],
            "rewards": np.asarray(reward, np.float32)[rows],
            "terminateds": ended[rows] ^ timed_out[rows],
            "truncateds": timed_out[rows],
        }
        (self.store.add_step if self.n_envs == 1 else self.store.add_vector_step)(columns)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full |= self.pos == 0

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw transitions uniformly. A `VecNormalize` normalises them with its present figures."""
        batch = self._sampler.sample(batch_size)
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
        super().reset()

    def __getstate__(self) -> dict[str, Any]:
        """For `save_replay_buffer`: the options, and the compressed files as they are now."""
        own = ("store", "_sampler", "_folder")
        state = {name: value for name, value in vars(self).items() if name not in own}
        path = None if self._folder else self.store.path
        return state | {"saved": (path, Frozen(self.store, self._folder))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Go on at the path if it still holds what was saved, and else in a temporary copy."""
        path, frozen = state.pop("saved")
        self.__dict__.update(state)
        if path is not None and _holds(path, frozen):
            self._open(path, None)
            return
        if path is not None:
            warnings.warn(
                f"{path} has changed since this buffer was saved, so it is loaded into a temporary "
                "folder. To go on with that store instead, do not call load_replay_buffer().",
                stacklevel=2,
            )
        self._open(frozen.store.path, frozen.folder)

    def _open(self, path: Location, folder: TemporaryFolder | None) -> None:
        self._folder = folder
        self.store = open_store(
            path, "a", capacity=self.buffer_size * self.n_envs, cache=self._cache
        )
        _buffers.add(self)
        if folder is not None:
            writer = handle_of(self.store).session.require_writer()
            multiprocessing.util.Finalize(self, writer.abandon, exitpriority=200)
        # From NumPy's global generator, which the model's `seed` has set.
        self._sampler = Sampler(self.store, self._view, seed=np.random.randint(2**31))
        steps = len(self.store) // self.n_envs
        self.pos, self.full = steps % self.buffer_size, steps >= self.buffer_size

    def _tensors(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """`_nested.mapped` without its checks, since this runs in every training step."""
        return {
            name: self._tensors(each) if isinstance(each, dict) else self.to_torch(each, copy=False)
            for name, each in arrays.items()
        }

    def _stored(self, obs: Any, rows: int | slice) -> Any:
        def leaf(value: Any, space: Any, shape: tuple[int, ...]) -> Any:
            return np.asarray(value, space.dtype).reshape(self.n_envs, *shape)[rows]

        if isinstance(self.obs_shape, dict):
            return {
                k: leaf(obs[k], self.observation_space[k], s) for k, s in self.obs_shape.items()
            }
        return leaf(obs, self.observation_space, self.obs_shape)


def _holds(path: str, frozen: Frozen) -> bool:
    for buffer in list(_buffers):  # The one that is being replaced would commit later anyway.
        if buffer.store.path == path and not handle_of(buffer.store).is_closed:
            buffer.store.flush()
    try:
        with open_store(path, cache=0) as store:
            indexes = handle_of(store).index, handle_of(frozen.store).index
            return len({(i.store_id, i.batches, i.table("default").live) for i in indexes}) == 1
    except StoreNotFoundError:
        return False
