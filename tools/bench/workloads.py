"""Two workloads from real simulators under a seeded random policy, kept in `.cache` once made."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

import diskreplay as dr

Columns = dict[str, npt.NDArray[Any]]

CACHE = Path(__file__).parents[2] / ".cache"
FULL_SIZE = {"cheetah": 1_000_000, "atari": 200_000}
STEP_COLUMNS = ("obs", "actions", "rewards", "terminateds", "truncateds")


def load(name: str, steps: int) -> Columns:
    """The `STEP_COLUMNS`, and `final_obs` with a row an episode."""
    file = CACHE / f"{name}-{steps}.npz"
    if not file.exists():
        CACHE.mkdir(exist_ok=True)
        draft = file.with_suffix(f".{os.getpid()}.npz")
        with warnings.catch_warnings(action="ignore"):  # Gymnasium's, about float32 bounds.
            columns: Any = _simulate(name, steps)
        np.savez(draft, **columns)
        draft.rename(file)
    with np.load(file) as arrays:
        return dict(arrays)


def episode_stops(data: Columns) -> npt.NDArray[np.int64]:
    """The row after each episode."""
    return np.flatnonzero(data["terminateds"] | data["truncateds"]) + 1


def episodes(data: Columns) -> Iterator[Columns]:
    """Each episode, with the final observation as one more row of `obs`."""
    start = 0
    for stop, final in zip(episode_stops(data), data["final_obs"], strict=True):
        episode = {name: data[name][start:stop] for name in STEP_COLUMNS}
        yield episode | {"obs": np.concatenate([episode["obs"], [final]])}
        start = stop


def next_obs(data: Columns) -> npt.NDArray[Any]:
    """The observation that each step led to."""
    following = np.roll(data["obs"], -1, axis=0)
    following[episode_stops(data) - 1] = data["final_obs"]
    return following


def write(data: Columns, path: Path) -> None:
    """Make a store of the workload."""
    with dr.open(path, "a") as store:
        for episode in episodes(data):
            store.add_episode(episode)


def size_on_disk(folder: Path) -> int:
    """The bytes of all files below it."""
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def stored(name: str, folder: Path) -> Columns:
    """The full workload, with a store of it under its name in `folder`."""
    data = load(name, FULL_SIZE[name])
    if not (folder / name).exists():
        write(data, folder / name)
    return data


def vector_steps(columns: Columns, environments: int) -> list[Columns]:
    """The rows as steps of so many environments, each of which plays one stretch of them."""
    length = len(columns["obs"]) // environments
    return [
        {
            name: column[t : length * environments : length].copy()
            for name, column in columns.items()
        }
        for t in range(length)
    ]


def warmed(sampler: dr.Sampler) -> dr.Sampler:
    """The sampler, after a pass that fills the cache."""
    ids = sampler.ids()
    for start in range(0, len(ids), 2048):
        sampler.get(ids[start : start + 2048])
    return sampler


def _environments(name: str) -> list[Any]:
    import gymnasium

    if name == "cheetah":
        return [gymnasium.wrappers.DtypeObservation(gymnasium.make("HalfCheetah-v5"), np.float32)]
    import ale_py

    gymnasium.register_envs(ale_py)
    return [
        gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{game}-v5", frameskip=1))
        for game in ("Breakout", "Seaquest", "MsPacman", "SpaceInvaders")
    ]


def _simulate(name: str, steps: int) -> Columns:
    """The environments take turns, an episode each. The last episode is truncated to fit."""
    envs = _environments(name)
    for number, each in enumerate(envs):
        each.reset(seed=number)
        each.action_space.seed(number)
    found: dict[str, list[Any]] = {column: [] for column in (*STEP_COLUMNS, "final_obs")}
    obs = None
    for left in reversed(range(steps)):
        env = envs[len(found["final_obs"]) % len(envs)]
        if obs is None:
            obs = env.reset()[0]
        found["obs"].append(obs)
        found["actions"].append(env.action_space.sample())
        obs, reward, terminated, truncated, _ = env.step(found["actions"][-1])
        found["rewards"].append(np.float32(reward))
        found["terminateds"].append(terminated)
        found["truncateds"].append(truncated or not (left or terminated))
        if terminated or found["truncateds"][-1]:
            found["final_obs"].append(obs)
            obs = None
    return {column: np.array(values) for column, values in found.items()}
