"""A whole training loop, with our buffer and with the library's own."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.timing import Result, against, medians, seconds

_STEPS_PER_ROUND = 50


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
