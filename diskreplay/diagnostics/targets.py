"""What one repetition is, for each category of an RLlib algorithm or of a plain object."""

import collections
import contextlib
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from diskreplay._util import nested, validation
from diskreplay.diagnostics import algorithms
from diskreplay.diagnostics.leaks import Check, Suspect, find_leaks
from diskreplay.errors import UsageError
from diskreplay.rllib.sample_batch import DEFAULT_POLICY_ID, SampleBatch
from diskreplay.sampling.sampler import Sampler
from diskreplay.store.store import Store

CATEGORIES = ("env", "policy", "model", "rollout_worker", "buffer")

_DRAWN = 32


def check_memory_leaks(
    algorithm: Any,
    to_check: Iterable[str] | None = None,
    repeats: int | None = None,
    max_num_trials: int = 3,
    *,
    warmup: int = 0,
) -> collections.defaultdict[str, list[Suspect]]:
    """The suspects of each leaking category, so a clean result is falsy.

    Args:
        algorithm: An RLlib algorithm, or any object with some of the attributes `env`, `policy`,
            `model`, `rollout_worker` and `buffer`.
        to_check: Some of those names. By default, all that it has.
        repeats: The runs in the first trial of every check, instead of 100 to 400.
        max_num_trials: See `find_leaks`.
        warmup: See `find_leaks`.
    """
    wanted = [to_check] if isinstance(to_check, str) else list(to_check or ())
    for name in wanted:
        validation.choice("to_check", name, CATEGORIES)
    target = _Target(algorithm)
    present = [name for name in CATEGORIES if getattr(target, name) is not None]
    if not wanted:
        wanted = ["env", *present] if target.is_rllib else present
    if missing := [name for name in wanted or CATEGORIES if name not in present]:
        hint = f" {algorithms.LOCAL_ENV}" if target.is_rllib and "env" in missing else ""
        raise UsageError(
            f"This {type(algorithm).__name__} has no {validation.listed(missing)} to check; it has "
            f"{validation.listed(present)}.{hint}"
        )
    own_checks = target.own_checks
    checks = [
        (name, own_checks[name](algorithm) if name in own_checks else _CHECKS[name](target))
        for name in CATEGORIES
        if name in wanted
    ]
    found: collections.defaultdict[str, list[Suspect]] = collections.defaultdict(list)
    for name, own in checks:
        for description, code, usual in own:
            print(f"Checking {name}: {description}")
            runs = usual if repeats is None else repeats
            if suspects := find_leaks(code, runs, max_num_trials, warmup=warmup):
                found[name] += suspects
    if target.is_current:
        algorithms.begin_anew(algorithm)
    return found


class _Target:
    """The parts of an algorithm, each None if it has none."""

    def __init__(self, algorithm: Any) -> None:
        self.env, self.policy, self.model, self.rollout_worker, self.buffer = (
            _first(algorithm, name) for name in CATEGORIES
        )
        workers = _first(algorithm, "env_runner_group", "workers")
        self.is_rllib = hasattr(workers, "local_env_runner") or hasattr(workers, "local_worker")
        worker = getattr(workers, "local_env_runner", None)
        self.is_current = hasattr(worker, "module")
        # By category, checks that take the algorithm.
        self.own_checks: Mapping[str, Callable[[Any], list[Check]]] = {}
        if getattr(algorithm, "offline_data", None) is not None and not self.is_current:
            self.policy, self.own_checks = algorithm.learner_group, algorithms.OFFLINE_CHECKS
        elif self.is_current:
            self.own_checks = algorithms.CHECKS
            self.env, self.rollout_worker, self.buffer = algorithms.parts(algorithm)
            self.policy = self.model = _first(worker, "module")
        elif self.is_rllib:
            worker = self.rollout_worker = worker or _first(workers, "local_worker")()
            envs = _first(
                getattr(worker, "async_env", None), "get_sub_environments", "get_unwrapped"
            )
            self.env = next(iter(envs() if envs else ()), None)
            with contextlib.suppress(KeyError):  # RLlib's map loads policies in __getitem__.
                self.policy = getattr(worker, "policy_map", {})[DEFAULT_POLICY_ID]
            self.buffer = _first(algorithm, "local_replay_buffer", "buffer")
        if self.model is None:
            self.model = getattr(self.policy, "model", None)
        config = getattr(algorithm, "config", None)
        horizon = (
            config.get("horizon") if isinstance(config, Mapping) else _first(config, "horizon")
        )
        self.horizon: int | None = horizon or _first(algorithm, "horizon")
        owners = self.policy, self.model, self.env, algorithm
        spaces = (_first(owner, "observation_space", "obs_space") for owner in owners)
        self._space = next((space for space in spaces if space is not None), None)

    def observations(self, count: int, category: str) -> Any:
        """One observation, stacked `count` times."""
        if self._space is None:
            raise UsageError(f"Checking {category!r} needs an observation_space, on it or on env.")
        return nested.mapped(lambda leaf: np.stack([leaf] * count), self._space.sample())


def _env_checks(target: _Target) -> list[Check]:
    if not hasattr(target.env, "action_space"):
        raise UsageError("Checking 'env' needs an action_space on it.")
    env, action = target.env, target.env.action_space.sample()

    def play() -> None:
        env.reset()
        for _ in range(target.horizon) if target.horizon else itertools.count():
            # Old Gym gives one flag, and Gymnasium two; a multi-agent environment gives dicts.
            flags = env.step(action)[2:-1]
            if any(flag["__all__"] if isinstance(flag, Mapping) else flag for flag in flags):
                break

    return [("play an episode", play, 200)]


def _policy_checks(target: _Target) -> list[Check]:
    policy, obs = target.policy, target.observations(10, "policy")
    if (act := _first(policy, "compute_actions_from_input_dict")) is not None:
        checks: list[Check] = [("compute actions", lambda: act({"obs": obs}), 400)]
    else:
        act = _first(policy, "compute_actions") or policy
        checks = [("compute actions", lambda: act(obs), 400)]
    if hasattr(policy, "learn_on_batch"):
        dummy = _first(policy, "_get_dummy_batch_from_view_requirements")
        batch = dummy(batch_size=16) if dummy else _dummy_batch(target, 16)
        checks.append(("learn on a batch", lambda: policy.learn_on_batch(batch), 100))
    return checks


def _dummy_batch(target: _Target, count: int) -> SampleBatch:
    obs, flags = target.observations(count, "policy"), np.zeros(count, bool)
    space = _first(target.policy, "action_space") or _first(target.env, "action_space")
    action = 0 if space is None else space.sample()
    return SampleBatch(
        dict.fromkeys(("terminateds", "truncateds", "dones"), flags),
        obs=obs,
        new_obs=obs,
        actions=nested.mapped(lambda leaf: np.stack([leaf] * count), action),
        rewards=np.zeros(count, np.float32),
    )


def _model_checks(target: _Target) -> list[Check]:
    model, obs, torch = target.model, target.observations(1, "model"), sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module):
        obs = nested.mapped(lambda leaf: torch.as_tensor(leaf).float(), obs)
    takes_dict = target.is_rllib or hasattr(model, "obs_space")
    return [("a forward pass", lambda: model({"obs": obs} if takes_dict else obs), 400)]


def _worker_checks(target: _Target) -> list[Check]:
    worker = target.rollout_worker
    metrics = _first(worker, "get_metrics") or tuple
    return [("collect a batch and the metrics", lambda: (worker.sample(), metrics()), 200)]


def _buffer_checks(target: _Target) -> list[Check]:
    """Only a function can add or update: doing so here would spoil what the buffer holds."""
    buffer: Any = Sampler(target.buffer) if isinstance(target.buffer, Store) else target.buffer
    if (code := _first(buffer, "replay") or (buffer if callable(buffer) else None)) is not None:
        return [("run it" if code is buffer else "replay a batch", code, 200)]
    if not hasattr(buffer, "sample"):
        raise UsageError("buffer must be a function, a store, or have sample() or replay().")
    needed = [
        p for p in inspect.signature(buffer.sample).parameters.values() if p.default is p.empty
    ]
    arguments = [0.4 if parameter.name == "beta" else _DRAWN for parameter in needed[:2]]
    return [("draw a batch", lambda: buffer.sample(*arguments), 200)]


def _first(owner: Any, *names: str) -> Any:
    """The first of these attributes that is there and not None."""
    found = (getattr(owner, name, None) for name in names)
    return next((value for value in found if value is not None), None)


_CHECKS = {
    "env": _env_checks,
    "policy": _policy_checks,
    "model": _model_checks,
    "rollout_worker": _worker_checks,
    "buffer": _buffer_checks,
}
