"""What one repetition is for an algorithm of RLlib's new API stack, which has no policies."""

import copy
from typing import Any

from diskreplay._util import extras
from diskreplay.diagnostics.leaks import Check
from diskreplay.errors import UsageError

LOCAL_ENV = "In RLlib, set create_env_on_local_worker (earlier: create_env_on_driver)."
_STEPS = 32


def parts(algorithm: Any) -> tuple[Any, Any, Any]:
    """Its local environment, runner and buffer, each None if it has none."""
    runner = algorithm.env_runner_group.local_env_runner
    envs = getattr(getattr(runner.env, "unwrapped", None), "envs", [None])
    return envs[0], None if runner.env is None else runner, algorithm.local_replay_buffer


def begin_anew(algorithm: Any) -> None:
    """Start new episodes, since the checks have taken steps that training has not seen."""
    if (runner := parts(algorithm)[1]) is not None:
        runner.sample(num_timesteps=1, force_reset=True)
        runner.get_metrics()


def _episodes(algorithm: Any) -> list[Any]:
    if (runner := parts(algorithm)[1]) is None:
        raise UsageError(f"This check needs a local environment. {LOCAL_ENV}")
    return list(runner.sample(num_timesteps=_STEPS, force_reset=True))


def _draw(algorithm: Any, buffer: Any) -> list[Any]:
    is_stateful = algorithm.env_runner.module.is_stateful()
    length = algorithm.config.model_config.get("max_seq_len", 0) * is_stateful
    options = {"batch_length_T": length, "lookback": int(is_stateful), "sample_episodes": True}
    return list(buffer.sample(_STEPS, n_step=1, beta=0.4, **options))


def _module_input(algorithm: Any) -> Any:
    episodes, runner = _episodes(algorithm), algorithm.env_runner
    first = episodes[0]
    begun = type(first)(observation_space=first.observation_space, action_space=first.action_space)
    begun.add_env_reset(runner.env.single_observation_space.sample())
    connector = algorithm.config.build_env_to_module_connector(env=runner.env)
    return connector(rl_module=runner.module, episodes=[begun], explore=True, shared_data={})


def _policy_checks(algorithm: Any) -> list[Check]:
    module, batch = algorithm.env_runner.module, _module_input(algorithm)
    episodes = _episodes(algorithm)
    if algorithm.local_replay_buffer is not None:
        buffer = extras.require("ray.rllib.utils.replay_buffers", "rllib").EpisodeReplayBuffer()
        buffer.add(episodes)
        episodes = _draw(algorithm, buffer)

    def learn() -> None:
        timesteps = {"num_env_steps_sampled_lifetime": 0}
        algorithm.learner_group.update(episodes=copy.deepcopy(episodes), timesteps=timesteps)

    return [
        ("compute actions", lambda: module.forward_exploration(dict(batch), t=0), 400),
        ("learn on a batch", learn, 100),
    ]


def _model_checks(algorithm: Any) -> list[Check]:
    module, batch = algorithm.env_runner.module, _module_input(algorithm)
    return [("a forward pass", lambda: module.forward_inference(dict(batch)), 400)]


def _runner_checks(algorithm: Any) -> list[Check]:
    runner = algorithm.env_runner

    def collect() -> None:
        runner.sample(num_timesteps=_STEPS, force_reset=True)
        runner.get_metrics()

    return [("collect a batch and the metrics", collect, 200)]


def _buffer_checks(algorithm: Any) -> list[Check]:
    """An empty buffer first gets some steps, as it would in training."""
    if not len(buffer := algorithm.local_replay_buffer):
        buffer.add(_episodes(algorithm))
    return [("draw a batch", lambda: (_draw(algorithm, buffer), buffer.get_metrics()), 200)]


def _offline_checks(algorithm: Any) -> list[Check]:
    def learn() -> None:
        algorithm.training_step()
        algorithm.metrics.reduce()

    return [("read batches and learn on them", learn, 100)]


CHECKS = {
    "policy": _policy_checks,
    "model": _model_checks,
    "rollout_worker": _runner_checks,
    "buffer": _buffer_checks,
}
OFFLINE_CHECKS = {"policy": _offline_checks}
