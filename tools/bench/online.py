"""The online loop of a training library, without the learner: an add, and then a draw."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.timing import Result, Work, against, medians, seconds

_RANDOM = np.random.default_rng(0)
_EPISODE_STEPS = 1000
_STACK = 4
_RLLIB_CAPACITY = 20_000
_RLLIB_TURNS = 100
_ERRORS = _RANDOM.random(256) + 0.01


def sb3(folder: Path) -> Iterator[Result]:
    """`DiskReplayBuffer` beside SB3's own buffers. All are full, so each add also evicts."""
    from gymnasium.spaces import Box, Dict

    def floats(size: int) -> Any:
        return Box(-np.inf, np.inf, (size,), np.float32)

    goals = Dict({"observation": floats(25), "achieved_goal": floats(3), "desired_goal": floats(3)})
    for work, space, envs, capacity, batch_size in (
        ("16 environments, an add and a draw of 256", floats(17), 16, 1_000_000, 256),
        ("one environment", floats(17), 1, 30_000, 256),
        ("16 environments with dict observations", goals, 16, 200_000, 256),
        ("4 stacks of 84x84, a draw of 32", Box(0, 255, (_STACK, 84, 84), np.uint8), 4, 8000, 32),
    ):
        times = _sb3_loops(folder / f"sb3 {work}", space, envs, capacity, batch_size)
        yield from against(f"SB3's buffer, {work}", times)


def rllib_online(folder: Path) -> Iterator[Result]:
    """Our buffers for RLlib's two stacks, beside its own prioritized ones. Ray is not started."""
    for steps in (1, 64):
        work = f"an add of {steps}, a draw of 256 and an update"
        times = _episode_loops(folder / f"episodes {steps}", steps)
        yield from against(f"RLlib's episode buffer, {work}", times)
        times = _batch_loops(folder / f"batches {steps}", steps)
        yield from against(f"`LocalReplayBuffer`, {work}", times)


def _episode_loops(path: Path, steps: int) -> dict[str, float]:
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer

    from diskreplay.integrations.rllib import DiskEpisodeReplayBuffer

    obs = list(_RANDOM.standard_normal((_EPISODE_STEPS + 1, 17), np.float32))
    actions = list(_RANDOM.standard_normal((_EPISODE_STEPS, 6), np.float32))

    def fragments(length: int) -> Iterator[Any]:
        for episode, start in itertools.product(range(10_000), range(0, _EPISODE_STEPS, length)):
            stop = min(start + length, _EPISODE_STEPS)
            yield SingleAgentEpisode(
                f"{length} {episode}",
                observations=obs[start : stop + 1],
                actions=actions[start:stop],
                rewards=[1.0] * (stop - start),
                truncated=stop == _EPISODE_STEPS,
                t_started=start,
                len_lookback_buffer=0,
            )

    def turn(buffer: Any) -> Work:
        buffer.add(list(itertools.islice(fragments(_EPISODE_STEPS), _RLLIB_CAPACITY // 1000)))
        new_fragments = fragments(steps)

        def work() -> None:
            buffer.add(next(new_fragments))
            buffer.sample(256, n_step=1, beta=0.4, gamma=0.99)
            buffer.update_priorities(_ERRORS)

        return work

    ours = DiskEpisodeReplayBuffer(_RLLIB_CAPACITY, path=path, alpha=0.6)
    theirs = PrioritizedEpisodeReplayBuffer(_RLLIB_CAPACITY, alpha=0.6)
    times = _long_race({"ours": turn(ours), "RLlib": turn(theirs)})
    ours.close()
    return times


def _batch_loops(path: Path, steps: int) -> dict[str, float]:
    from ray.rllib.policy.sample_batch import SampleBatch
    from ray.rllib.utils.replay_buffers import MultiAgentPrioritizedReplayBuffer

    from diskreplay.rllib import LocalReplayBuffer

    def batch(count: int) -> Any:
        shapes = {"obs": (17,), "new_obs": (17,), "actions": (6,), "rewards": ()}
        floats = {name: _RANDOM.random((count, *shapes[name]), np.float32) for name in shapes}
        return SampleBatch({**floats, "terminateds": np.zeros(count, bool)})

    def turn(add: Callable[[Any], object], draw: Callable[[], Any], buffer: Any) -> Work:
        for _ in range(_RLLIB_CAPACITY // 1000):
            add(batch(1000))
        new_steps = batch(steps)

        def work() -> None:
            add(new_steps)
            indexes = draw().policy_batches["default_policy"]["batch_indexes"]
            buffer.update_priorities({"default_policy": (indexes, _ERRORS)})

        return work

    theirs = MultiAgentPrioritizedReplayBuffer(_RLLIB_CAPACITY)
    with LocalReplayBuffer(1, 0, _RLLIB_CAPACITY, 256, path=path) as ours:
        return _long_race(
            {
                "ours": turn(ours.add_batch, ours.replay, ours),
                "RLlib": turn(theirs.add, lambda: theirs.sample(256), theirs),
            }
        )


def _long_race(contenders: dict[str, Work]) -> dict[str, float]:
    """Rounds so long that each has its share of Python's garbage collections, which are slow."""

    def timer(work: Work) -> Callable[[], float]:
        return lambda: seconds(lambda: [work() for _ in range(_RLLIB_TURNS)]) / _RLLIB_TURNS

    return medians({name: timer(work) for name, work in contenders.items()}, 4, skipped=1)


def _sb3_loops(path: Path, space: Any, envs: int, capacity: int, count: int) -> dict[str, float]:
    from gymnasium.spaces import Box, Dict
    from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

    from diskreplay.integrations.sb3 import DiskReplayBuffer

    arguments = capacity, space, Box(-1, 1, (6,), np.float32), "cpu", envs
    frame_stack = _STACK if space.dtype == np.uint8 else 1
    ours = DiskReplayBuffer(*arguments, path=path, frame_stack=frame_stack)
    theirs = (DictReplayBuffer if isinstance(space, Dict) else ReplayBuffer)(*arguments)
    steps = _sb3_steps(space, envs)

    def timer(buffer: Any) -> Callable[[], float]:
        for step in itertools.islice(
            itertools.cycle(steps), -(-capacity // envs // len(steps)) * len(steps)
        ):
            buffer.add(*step)
        for _ in range(capacity // 256):  # As many rows as it holds, which fills our cache.
            buffer.sample(count)

        def episode() -> None:
            for step in steps:
                buffer.add(*step)
                buffer.sample(count)

        return lambda: seconds(episode) / len(steps)

    times = medians({"ours": timer(ours), "SB3": timer(theirs)}, 9)
    ours.close()
    return times


def _sb3_steps(space: Any, envs: int) -> list[tuple[Any, ...]]:
    """The arguments of `add` for one episode of each environment, which a time limit ends."""
    observations = _observations(space, envs)
    return [
        (
            observations[step],
            observations[step + 1],
            _RANDOM.uniform(-1, 1, (envs, 6)).astype(np.float32),
            _RANDOM.random(envs, np.float32),
            np.full(envs, step == _EPISODE_STEPS - 1),
            [{"TimeLimit.truncated": step == _EPISODE_STEPS - 1} for _ in range(envs)],
        )
        for step in range(_EPISODE_STEPS)
    ]


def _observations(space: Any, envs: int) -> list[Any]:
    """An episode's observations. Images are stacks of a scene in which a square moves."""
    count = _EPISODE_STEPS + 1
    if hasattr(space, "spaces"):
        parts = [_observations(part, envs) for part in space.values()]
        return [dict(zip(space, values, strict=True)) for values in zip(*parts, strict=True)]
    if space.dtype != np.uint8:
        return list(_RANDOM.standard_normal((count, envs, *space.shape), np.float32))
    frames = np.zeros((envs, _STACK - 1 + count, *space.shape[1:]), np.uint8)
    for step, (top, left) in enumerate(_RANDOM.integers(76, size=(count, 2))):
        frames[:, _STACK - 1 + step, top : top + 8, left : left + 8] = 200
    return [frames[:, step : step + _STACK].copy() for step in range(count)]
