"""Collecting steps: the recorders, and adds of short episodes and of many columns."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from bench import peers
from bench.timing import Result, Work, against, medians, race, seconds

_RANDOM = np.random.default_rng(0)
_CAPACITY = 1_000_000
_VECTOR_STEPS_PER_ROUND = 400
_AGENTS = 8


def recorders(folder: Path) -> Iterator[Result]:
    """Each recorder, beside the bare environment with cpprb's `add` after each step."""
    yield from against("`Recorder`, a step of CartPole", _single(folder / "recorder"))
    yield from against("`VectorRecorder`, 1,024 CartPoles, synced", _vector(folder / "recorders"))
    yield from against(f"`ParallelRecorder`, {_AGENTS} CartPoles", _parallel(folder / "agents"))
    yield from against("`ParallelRecorder`, the same jointly", _joint(folder / "joint"))


def shapes(folder: Path) -> Iterator[Result]:
    """Adds whose cost lies in their number of calls and columns, and not in their bytes."""

    def floats(*shape: int) -> Any:
        return _RANDOM.random((10, *shape), np.float32)

    rest = {"actions": floats(6), "rewards": floats(), "terminateds": np.arange(10) == 9}
    plain = {"obs": floats(17), **rest}
    wide = plain | {f"sensor_{number}": floats() for number in range(96)}
    arms = {
        side: {"joints": floats(7), "grip": (floats(3), floats())} for side in ("left", "right")
    }
    with dr.open(folder / "episodes", "a", capacity=_CAPACITY) as store:
        cpprb = _cpprb_for(plain)
        times = race(
            {"ours": lambda: store.add_episode(plain), "cpprb": lambda: cpprb.add(**plain)}
        )
        yield from against("`add_episode`, 10 steps", times)
    yield from against("`add_step`, 100 columns", _single_steps(wide, folder / "wide"))
    nested = {"obs": arms, **rest}
    yield from against(
        "`add_step`, 6 nested observations", _single_steps(nested, folder / "nested")
    )


def _single(path: Path) -> dict[str, float]:
    import gymnasium

    from diskreplay.integrations.gymnasium import Recorder

    with dr.open(path, "a", capacity=_CAPACITY) as store:
        cpprb = _cartpole_cpprb()
        ours = _stepping(Recorder(gymnasium.make("CartPole-v1"), store), None)
        theirs = _stepping(gymnasium.make("CartPole-v1"), cpprb)
        for _ in range(1000):
            ours(), theirs()
        sampler = dr.Sampler(store)
        peers.assert_equal(sampler.get(sampler.ids()), cpprb.get_all_transitions())
        return race({"ours": ours, "cpprb": theirs})


def _stepping(env: Any, cpprb: Any) -> Work:
    """Return a function that takes one random step, and adds it to `cpprb` unless that is None."""
    actions = itertools.cycle(np.random.default_rng(0).integers(2, size=9973))
    obs, _ = env.reset(seed=0)

    def step() -> None:
        nonlocal obs
        action = next(actions)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        if cpprb is not None:
            _add_to(cpprb, obs, action, next_obs, reward, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs

    return step


def _vector(path: Path) -> dict[str, float]:
    import gymnasium

    from diskreplay.integrations.gymnasium import VectorRecorder

    all_actions = _RANDOM.integers(2, size=(_VECTOR_STEPS_PER_ROUND, 1024))
    with dr.open(path, "a", capacity=_CAPACITY) as store:
        recorder = VectorRecorder(gymnasium.make_vec("CartPole-v1", 1024), store)
        bare, cpprb = gymnasium.make_vec("CartPole-v1", 1024), _cartpole_cpprb()
        recorder.reset(seed=0)
        obs, _ = bare.reset(seed=0)

        def ours() -> None:
            for actions in all_actions:
                recorder.step(actions)
            store.flush()

        def theirs() -> None:
            """It also adds the steps that only reset an environment, which a recorder skips."""
            nonlocal obs
            for actions in all_actions:
                next_obs, rewards, terminateds, truncateds, _ = bare.step(actions)
                _add_to(cpprb, obs, actions, next_obs, rewards, terminateds, truncateds)
                obs = next_obs

        times = medians({"ours": lambda: seconds(ours), "cpprb": lambda: seconds(theirs)}, 7)
    return {name: taken / _VECTOR_STEPS_PER_ROUND for name, taken in times.items()}


def _parallel(path: Path) -> dict[str, float]:
    from diskreplay.integrations.pettingzoo import ParallelRecorder

    def stepping(env: Any, cpprb: Any) -> Work:
        observations, _ = env.reset(seed=0)

        def step() -> None:
            nonlocal observations
            actions = dict(zip(env.agents, _RANDOM.integers(2, size=_AGENTS), strict=False))
            results = env.step(actions)[:4]
            for agent in actions if cpprb is not None else ():
                outcome = [result[agent] for result in results]
                _add_to(cpprb, observations[agent], actions[agent], *outcome)
            observations = results[0] if env.agents else env.reset()[0]

        return step

    with dr.open(path, "a", capacity=_CAPACITY) as store:
        recorder = ParallelRecorder(_cartpole_game(), store, policy_of=lambda _: "shared")
        bare = stepping(_cartpole_game(), _cartpole_cpprb())
        return race({"ours": stepping(recorder, None), "cpprb": bare})


def _joint(path: Path) -> dict[str, float]:
    """Both play on until all agents are gone. cpprb gets rows that are put together by hand."""
    from diskreplay.integrations.pettingzoo import ParallelRecorder

    recorder_env, bare = _cartpole_game(), _cartpole_game()

    def play(env: Any) -> tuple[Any, Any]:
        actions = dict(zip(env.agents, _RANDOM.integers(2, size=_AGENTS), strict=False))
        return actions, env.step(actions)

    def stacked(values: Mapping[str, Any], zero: Any) -> Any:
        return np.array([values.get(agent, zero) for agent in bare.possible_agents])

    no_obs = np.zeros(4, np.float32)
    obs = stacked(bare.reset()[0], no_obs)
    flags = np.zeros((1, _AGENTS), bool)
    numbers = {
        "obs": obs[None],
        "next_obs": obs[None],
        "actions": flags * 1,
        "rewards": flags * 1.0,
    }
    cpprb = _cpprb_for(numbers | {"alive": flags, "next_alive": flags})

    def theirs() -> None:
        nonlocal obs
        actions, (observations, rewards, *_) = play(bare)
        next_obs = stacked(observations, no_obs)
        cpprb.add(
            obs=obs,
            next_obs=next_obs,
            actions=stacked(actions, 0),
            rewards=stacked(rewards, 0),
            alive=[agent in actions for agent in bare.possible_agents],
            next_alive=[agent in bare.agents for agent in bare.possible_agents],
        )
        obs = next_obs if bare.agents else stacked(bare.reset()[0], no_obs)

    with dr.open(path, "a", capacity=_CAPACITY) as store:
        recorder = ParallelRecorder(recorder_env, store, joint=True, infos=False)
        recorder.reset()

        def ours() -> None:
            play(recorder)
            if not recorder.agents:
                recorder.reset()

        return race({"ours": ours, "cpprb": theirs})


def _cartpole_game() -> Any:
    """A PettingZoo environment in which each agent plays its own CartPole until that ends."""
    import gymnasium
    from pettingzoo import ParallelEnv

    envs = {f"agent_{number}": gymnasium.make("CartPole-v1") for number in range(_AGENTS)}

    class Game(ParallelEnv):  # type: ignore[misc]
        possible_agents = list(envs)  # noqa: RUF012

        def observation_space(self, agent: str) -> Any:
            return envs[agent].observation_space

        def action_space(self, agent: str) -> Any:
            return envs[agent].action_space

        def reset(self, seed: Any = None, options: Any = None) -> Any:
            self.agents = list(envs)
            return _by_field({agent: env.reset() for agent, env in envs.items()})

        def step(self, actions: Any) -> Any:
            results = {agent: envs[agent].step(action) for agent, action in actions.items()}
            self.agents = [agent for agent, result in results.items() if not any(result[2:4])]
            return _by_field(results)

    return Game()


def _by_field(results: Mapping[str, tuple[Any, ...]]) -> list[dict[str, Any]]:
    fields = zip(*results.values(), strict=True)
    return [dict(zip(results, values, strict=True)) for values in fields]


def _single_steps(episode: dict[str, Any], path: Path) -> dict[str, float]:
    """cpprb has no nested columns, so it is given the leaves under flat names."""
    flat = _flattened("", episode)
    steps = itertools.cycle([_row(episode, row) for row in range(10)])
    flat_steps, cpprb = itertools.cycle([_row(flat, row) for row in range(10)]), _cpprb_for(flat)
    with dr.open(path, "a", capacity=_CAPACITY) as store:
        return race(
            {
                "ours": lambda: store.add_step(next(steps)),
                "cpprb": lambda: cpprb.add(**next(flat_steps)),
            }
        )


def _row(node: Any, row: int) -> Any:
    if isinstance(node, dict):
        return {name: _row(child, row) for name, child in node.items()}
    return tuple(_row(child, row) for child in node) if isinstance(node, tuple) else node[row]


def _flattened(prefix: str, node: Any) -> dict[str, Any]:
    if isinstance(node, np.ndarray):
        return {prefix[1:]: node}
    flat: dict[str, Any] = {}
    for name, child in node.items() if isinstance(node, dict) else enumerate(node):
        flat |= _flattened(f"{prefix}_{name}", child)
    return flat


def _cpprb_for(columns: Mapping[str, Any]) -> Any:
    """An empty buffer for rows like those of these flat columns."""
    import cpprb

    spec = {name: {"shape": c.shape[1:] or 1, "dtype": c.dtype} for name, c in columns.items()}
    return cpprb.ReplayBuffer(_CAPACITY, spec)


def _cartpole_cpprb() -> Any:
    obs, flags = np.empty((0, 4), np.float32), np.empty(0, bool)
    numbers = {"actions": np.empty(0, np.int64), "rewards": np.empty(0, np.float32)}
    return _cpprb_for(
        {"obs": obs, "next_obs": obs, **numbers, "terminateds": flags, "truncateds": flags}
    )


def _add_to(cpprb: Any, obs: Any, actions: Any, next_obs: Any, rewards: Any, *flags: Any) -> None:
    cpprb.add(
        obs=obs,
        actions=actions,
        next_obs=next_obs,
        rewards=rewards,
        terminateds=flags[0],
        truncateds=flags[1],
    )
