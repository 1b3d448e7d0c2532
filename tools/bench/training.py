"""A whole training loop, with our buffer and with the library's own."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.timing import Result, against, medians, seconds

_STEPS_PER_ROUND = 50
# Those that the RL Zoo has tuned for DQN on CartPole, for 50,000 steps.
ZOO_CARTPOLE: dict[str, Any] = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}


def sac(folder: Path) -> Iterator[Result]:
    """A step of SB3's SAC on Pendulum. The network is small, so that the buffer shows."""
    import torch
    from stable_baselines3 import SAC

    from diskreplay.integrations.sb3 import DiskReplayBuffer

    def timer(**options: Any) -> Any:
        model = SAC("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [64, 64]}, **options)
        model.learn(500)
        return lambda: (
            seconds(lambda: model.learn(_STEPS_PER_ROUND, reset_num_timesteps=False))
            / _STEPS_PER_ROUND
        )

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    own = {
        "replay_buffer_class": DiskReplayBuffer,
        "replay_buffer_kwargs": {"path": folder / "sac"},
    }
    times = medians({"ours": timer(**own), "SB3": timer()}, 60)
    torch.set_num_threads(threads)
    yield from against("a step of SAC, two layers of 64", times)


def dqn(folder: Path) -> Iterator[Result]:
    """A step of `PrioritizedDQN` on CartPole, and of SB3's DQN with its own buffer.

    The rounds are summed, so that those with a commit count. CPU time includes background threads.
    """
    import torch
    from stable_baselines3 import DQN

    from diskreplay.integrations.sb3 import PrioritizedDQN

    threads, steps, rounds = torch.get_num_threads(), 256, 60
    torch.set_num_threads(1)
    for name, options in (("SB3's defaults", {}), ("the RL Zoo's settings", ZOO_CARTPOLE)):
        place: dict[str, Any] = {"replay_buffer_kwargs": {"path": folder / f"dqn, {name}"}}
        models = {
            "ours": PrioritizedDQN("MlpPolicy", "CartPole-v1", seed=0, **place, **options),
            "SB3": DQN("MlpPolicy", "CartPole-v1", seed=0, **options),
        }
        for model in models.values():
            model.learn(5 * steps)
        wall, cpu = dict.fromkeys(models, 0.0), dict.fromkeys(models, 0.0)
        for _ in range(rounds):
            for who, model in models.items():
                started, cpu_started = time.perf_counter(), time.process_time()
                model.learn(steps, reset_num_timesteps=False)
                wall[who] += (time.perf_counter() - started) / (steps * rounds)
                cpu[who] += (time.process_time() - cpu_started) / (steps * rounds)
        models["ours"].replay_buffer.close()
        yield from against(f"a step of `PrioritizedDQN` beside DQN, {name}", wall)
        yield from against("the same, in CPU time", cpu)
    torch.set_num_threads(threads)
