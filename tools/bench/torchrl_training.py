"""TorchRL's `DiskReplayBuffer` beside its own buffer in RAM: in a DQN loop, and call by call."""

import contextlib
import functools
import itertools
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import diskreplay as dr
from bench.timing import Result, against, medians, seconds

_CAPACITY = 100_000
_BATCH_SIZE = 128
_ROUNDS = 150
# The number of environments, and the frames in a collector's batch.
_SHAPES = ((1, 1), (1, 10), (1, 200), (16, 16), (16, 512))


def torchrl_dqn(folder: Path) -> Iterator[Result]:
    """Collecting, extending, and an update for each 10 frames or less, with a small network."""
    for (envs, frames), is_prioritized in itertools.product(_SHAPES, (False, True)):
        with _buffers(folder, is_prioritized) as buffers:
            loops = {name: _dqn(buffer, envs, frames) for name, buffer in buffers.items()}
            timers = {name: _timer(loop, max(10 // frames, 1)) for name, loop in loops.items()}
            times = medians(timers, _ROUNDS if frames < 100 else 6, skipped=1)
        kind = "prioritized" if is_prioritized else "uniform"
        yield from against(f"TorchRL's DQN, {kind}, {envs} x {frames // envs} frames", times)


def torchrl_calls(folder: Path) -> Iterator[Result]:
    """`extend` alone, and then `sample` alone."""
    for envs, frames in _SHAPES:
        calls = max(30 // frames, 1)
        collector = _collector(envs, frames)[0]
        batches = [batch.reshape(-1).clone() for batch in itertools.islice(collector, 8 * calls)]
        with _buffers(folder, is_prioritized=False) as buffers:
            timers = {
                name: _timer(map(buffer.extend, batches).__next__, calls)
                for name, buffer in buffers.items()
            }
            shape = f"{envs} x {frames // envs} frames"
            yield from against(f"TorchRL's `extend`, {shape}", medians(timers, 8, skipped=1))
            timers = {name: _timer(buffer.sample, 5) for name, buffer in buffers.items()}
            yield from against(f"`sample` of {_BATCH_SIZE} after that", medians(timers, _ROUNDS))


def _timer(work: Callable[[], object], calls: int) -> Callable[[], float]:
    import torch

    def timer() -> float:
        torch.set_num_threads(1)  # TorchRL's batched environments change this when they close.
        return seconds(lambda: [work() for _ in range(calls)]) / calls

    return timer


@contextlib.contextmanager
def _buffers(folder: Path, is_prioritized: bool) -> Iterator[dict[str, Any]]:
    import torch
    from torchrl import data

    from diskreplay.integrations.torchrl import DiskReplayBuffer

    # TorchRL logs to the standard output, where the table of results goes.
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    threads = torch.get_num_threads()
    theirs = data.TensorDictReplayBuffer(
        storage=data.LazyTensorStorage(_CAPACITY),
        sampler=data.PrioritizedSampler(_CAPACITY, 0.6, 0.4) if is_prioritized else None,
        batch_size=_BATCH_SIZE,
    )
    with dr.open(tempfile.mkdtemp(dir=folder), "a", capacity=_CAPACITY) as store:
        selector = dr.Prioritized() if is_prioritized else dr.Uniform()
        ours = DiskReplayBuffer(store, selector=selector, batch_size=_BATCH_SIZE)
        yield {"ours": ours, "TorchRL in RAM": theirs}
    torch.set_num_threads(threads)


def _collector(env_count: int, frames: int) -> tuple[Any, Any]:
    """An endless collector on CartPole, and its Q-network."""
    import torch
    from tensordict.nn import TensorDictSequential
    from torchrl import collectors, envs, modules

    torch.manual_seed(0)
    make = functools.partial(envs.GymEnv, "CartPole-v1")
    env = envs.SerialEnv(env_count, make) if env_count > 1 else make()
    env = envs.TransformedEnv(env, envs.StepCounter())
    env.set_seed(0)
    actor = modules.QValueActor(modules.MLP(4, 2, num_cells=[120, 84]), spec=env.action_spec)
    policy = TensorDictSequential(actor, modules.EGreedyModule(env.action_spec))
    return collectors.Collector(env, policy, frames_per_batch=frames), actor


def _dqn(buffer: Any, env_count: int, frames: int) -> Callable[[], None]:
    """One turn of the loop in TorchRL's DQN script for CartPole."""
    import torch
    from torchrl import objectives

    collector, actor = _collector(env_count, frames)
    loss = objectives.DQNLoss(actor, action_space="one-hot")
    targets = objectives.HardUpdate(loss, value_network_update_interval=50)
    optimiser = torch.optim.Adam(loss.parameters(), 2.5e-4)
    collected = iter(collector)

    def turn() -> None:
        buffer.extend(next(collected).reshape(-1))
        for _ in range(max(frames // 10, 1)):
            batch = buffer.sample()
            optimiser.zero_grad()
            loss(batch)["loss"].backward()
            optimiser.step()
            targets.step()
            buffer.update_tensordict_priority(batch)

    return turn
