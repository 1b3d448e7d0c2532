"""`PrioritizedDQN`. SB3's own `train` neither weighs its loss nor tells a buffer its errors."""

import inspect
import math
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.utils import LinearSchedule, obs_as_tensor

from diskreplay._util import nested, validation
from diskreplay.errors import UsageError
from diskreplay.integrations.sb3.buffer import DiskReplayBuffer
from diskreplay.integrations.sb3.hindsight import DiskHerReplayBuffer
from diskreplay.sampling import batch_limits

_ANNEALED_BETA = LinearSchedule(0.4, 1.0, 1.0)
_STOCK_POLICIES = frozenset(DQN.policy_aliases.values())


class PrioritizedDQN(DQN):
    """SB3's `DQN` with prioritized replay. It takes DQN's arguments, and these two.

    Its buffer is a `DiskReplayBuffer`, whose options, such as `path`, go in `replay_buffer_kwargs`.
    A step's priority is the size of its last TD error, and a new step gets the highest so far.

    Args:
        alpha: A step's chance is in proportion to its priority to this power; 0 is uniform.
        beta: How much of that bias the loss corrects, from 0 to 1: a constant, or a function of
            the progress that remains. By default it rises from 0.4 to 1 over the training.
    """

    replay_buffer: Any
    replay_buffer_class: Any

    def __init__(
        self,
        policy: Any,
        env: Any,
        *arguments: Any,
        alpha: float = 0.6,
        beta: float | Callable[[float], float] = _ANNEALED_BETA,
        **options: Any,
    ) -> None:
        self.alpha, self.beta = alpha, beta
        super().__init__(policy, env, *arguments, **options)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take gradient steps on the weighted Huber loss, and set the drawn steps' priorities."""
        beta = self._beta_at(self._current_progress_remaining)
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        total_loss = sum(self._take_gradient_step(batch_size, beta) for _ in range(gradient_steps))
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", total_loss / max(gradient_steps, 1))
        self.logger.record("train/beta", beta)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Load a `DiskReplayBuffer`. If it was saved without priorities, all steps begin equal."""
        earlier = self.replay_buffer
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            _require_disk_buffer(type(self.replay_buffer), "Load one that such a buffer has saved.")
        except BaseException:
            self.replay_buffer = earlier
            raise

    def _setup_model(self) -> None:
        """`load` comes here too, after it has set the attributes."""
        self.alpha = validation.real("alpha", self.alpha)
        batch_limits.batch_size("batch_size", self.batch_size)
        for progress_remaining in (1.0, 0.0):
            self._beta_at(progress_remaining)
        _require_start_at_0("action_space", self.action_space)
        _require_start_at_0("observation_space", self.observation_space)
        if self.max_grad_norm != math.inf:
            validation.real("max_grad_norm", self.max_grad_norm)
        if validation.whole("n_steps", self.n_steps) > 1:
            validation.real("gamma", self.gamma, 1)
        self.replay_buffer_class = self.replay_buffer_class or DiskReplayBuffer
        _require_disk_buffer(self.replay_buffer_class, "Pass replay_buffer_class=None.")
        super()._setup_model()
        _refuse_closure(self.policy.optimizer)

    def _setup_learn(self, *arguments: Any, **options: Any) -> Any:
        _require_disk_buffer(type(self.replay_buffer), "Keep the buffer that the model has made.")
        return super()._setup_learn(*arguments, **options)

    def _beta_at(self, progress_remaining: float) -> float:
        # The last rollout may go past the end, where the progress that remains is negative.
        beta = self.beta(max(progress_remaining, 0.0)) if callable(self.beta) else self.beta
        return validation.real("beta", beta, 1)

    def _take_gradient_step(self, batch_size: int, beta: float) -> float:
        """Returns the loss."""
        samples, weights, update_priorities = self.replay_buffer._sample_by_priority(  # noqa: SLF001
            batch_size, self._vec_normalize_env, self.alpha, beta
        )
        with torch.no_grad():
            best_values = self.q_net_target(samples.next_observations).amax(1, keepdim=True)
            discounts = self.gamma if samples.discounts is None else samples.discounts
            targets = samples.rewards + (1 - samples.dones) * discounts * best_values
        values = self.q_net(samples.observations).gather(1, samples.actions.long())
        errors = (values.detach() - targets).cpu().numpy().ravel()
        # The Huber loss and its slope are quicker in NumPy than through autograd.
        slopes = np.minimum(np.maximum(errors, -1), 1)
        gradient = slopes * weights / len(errors)
        loss = float(gradient @ (errors - slopes / 2))
        if not math.isfinite(loss):
            raise UsageError(
                f"The TD errors at timestep {self.num_timesteps:,} are not all finite, so this "
                "update changed neither a weight nor a priority. Look for NaN or infinity in the "
                "rewards and observations, or lower learning_rate."
            )
        update_priorities(np.abs(errors))
        optimizer = self.policy.optimizer
        parameters = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        if type(optimizer).zero_grad is torch.optim.Optimizer.zero_grad:  # The same, but quicker.
            for parameter in parameters:
                parameter.grad = None
        else:
            optimizer.zero_grad()
        values.backward(torch.from_numpy(gradient[:, None]).to(self.device))
        norms = [torch.linalg.vector_norm(p.grad) for p in parameters if p.grad is not None]
        # Clipping is slow even where it changes nothing.
        if math.hypot(*torch.stack(norms).tolist()) > self.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        optimizer.step()
        return loss

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> Any:
        """DQN's actions. Its `predict` would set the mode of each layer again at every step."""
        policy = self.policy
        is_stock = type(policy) in _STOCK_POLICIES and self.predict == MethodType(DQN.predict, self)
        if self.num_timesteps < learning_starts or self.q_net.training or not is_stock:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        if np.random.rand() < self.exploration_rate:
            actions = np.array([self.action_space.sample() for _ in range(n_envs)])
        else:
            with torch.no_grad():
                # A copy, since an extractor may work in place, and the buffer has yet to get them.
                observations = obs_as_tensor(nested.mapped(np.array, self._last_obs), self.device)
                actions = policy._predict(observations, deterministic=False).cpu().numpy()  # noqa: SLF001
        return actions, actions


def _require_start_at_0(name: str, space: Any) -> None:
    """SB3 uses discrete values as indexes, of Q-values or of one-hot vectors."""
    for part in space.values() if isinstance(space, Mapping) else [space]:
        if np.any(getattr(part, "start", 0)):
            raise UsageError(
                f"SB3 needs discrete values that start at 0, and the {name} has {part}. Shift "
                "them with a wrapper, such as Gymnasium's TransformAction or TransformObservation."
            )


def _refuse_closure(optimizer: torch.optim.Optimizer) -> None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise UsageError(
            "PrioritizedDQN calls the optimizer's step() without a closure, and "
            f"{type(optimizer).__name__} needs one. Choose another optimizer_class, such as Adam."
        )


def _require_disk_buffer(kind: Any, remedy: str) -> None:
    """A subclass may change anything but `sample`, which draws by priority would go around."""
    is_ours = isinstance(kind, type) and issubclass(kind, DiskReplayBuffer)
    is_supported = is_ours and not issubclass(kind, DiskHerReplayBuffer)
    if not is_supported or kind.sample is not DiskReplayBuffer.sample:
        raise UsageError(
            "PrioritizedDQN needs a DiskReplayBuffer, without hindsight goals or another sample(), "
            f"and got {getattr(kind, '__name__', kind)}. {remedy} Or use SB3's DQN."
        )
