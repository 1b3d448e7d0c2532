"""`diskreplay leaks`."""

import multiprocessing
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import click
import yaml

import diskreplay as dr
from diskreplay.diagnostics import check_memory_leaks
from diskreplay_cli import BAD_INPUT, FINDING
from diskreplay_cli.leak_workloads import WORKLOADS, rllib_algorithm
from diskreplay_cli.output import printable, say

_USUAL = ("env", "policy", "rollout_worker", "buffer")
_RUNS = f'{", ".join(WORKLOADS)}, "module:factory" or an RLlib algorithm such as DQN'
# Not 1, with which a process that crashes may end.
_LEAKED = 3


class Options(NamedTuple):
    """The command's flags."""

    to_check: list[str]
    framework: str | None
    local_mode: bool
    repeats: int | None


def run(place: str, options: Options) -> int:
    """Check each experiment, and return the exit status."""
    for name in options.to_check:
        if name not in (*_USUAL, "model"):
            raise click.UsageError(f"--to-check takes {', '.join(_USUAL)} or model, got {name!r}.")
    path = Path(place)
    files = [*path.glob("*.yaml"), *path.glob("*.yml")] if path.is_dir() else [path]
    if not files:
        raise click.UsageError(f"{place!r} holds no .yaml or .yml file.")
    experiments = {file: _experiment(file, options) for file in sorted(files, reverse=True)}
    for file, (factory, config) in experiments.items():
        say(f"{file}: {factory}, with {config}")
        arguments = file, factory, config, options
        status = _check(*arguments) if options.local_mode else _in_new_process(*arguments)
        say(f"{ {0: 'PASSED', _LEAKED: 'FAILED'}.get(status, 'ERROR') }: {file}", "bold")
        if status:
            return FINDING if status == _LEAKED else BAD_INPUT
    return 0


def _experiment(file: Path, options: Options) -> tuple[str, dict[str, Any]]:
    try:
        content = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError, RecursionError, ValueError) as error:
        raise _bad(file, f"it cannot be read as YAML ({' '.join(str(error).split())})") from error
    if not isinstance(content, dict) or len(content) != 1:
        raise _bad(file, "it must hold exactly one experiment, as {name: {run, env, config}}")
    (experiment,) = content.values()
    factory = experiment.get("run") if isinstance(experiment, dict) else None
    if not isinstance(factory, str):
        raise _bad(file, f"run must be {_RUNS}, got {factory!r}")
    if not isinstance(config := experiment.get("config") or {}, dict):
        raise _bad(file, f"config must be a mapping, got {config!r}")
    if "env" in experiment:
        config["env"] = experiment["env"]
    if factory not in WORKLOADS and ":" not in factory and "env" not in config:
        raise _bad(file, f"run must be {_RUNS}, got {factory!r} without an env")
    config["create_env_on_driver"] = True
    if options.framework:
        config["framework"] = options.framework
        if options.framework in ("tf2", "tfe") and not options.local_mode:
            config["eager_tracing"] = True
    return factory, config


def _bad(file: Path, problem: str) -> click.UsageError:
    return click.UsageError(printable(f"{file}: {problem}."))


def _in_new_process(*arguments: Any) -> int:
    process = multiprocessing.get_context("spawn").Process(target=_check_and_exit, args=arguments)
    process.start()
    process.join()
    return BAD_INPUT if process.exitcode is None else process.exitcode


def _check_and_exit(*arguments: Any) -> None:
    sys.exit(_check(*arguments))


def _check(file: Path, factory: str, config: dict[str, Any], options: Options) -> int:
    sys.path[:0] = [str(file.parent.absolute()), os.getcwd()]
    try:
        if ":" in factory:
            target = pkgutil.resolve_name(factory)(config)
        elif factory in WORKLOADS:
            target = WORKLOADS[factory](config)
        else:
            target = rllib_algorithm(factory, config)
        try:
            found = check_memory_leaks(target, options.to_check or _usual(target), options.repeats)
        finally:
            next((getattr(target, n) for n in ("stop", "close") if hasattr(target, n)), tuple)()
    except dr.DiskReplayError as error:
        click.echo(f"Error: {printable(error)}", err=True)
        return BAD_INPUT
    except (Exception, SystemExit):  # The experiment's code can do either, and that is no leak.
        traceback.print_exc()
        return BAD_INPUT
    return _LEAKED if found else 0


def _usual(target: Any) -> list[str]:
    if getattr(target, "offline_data", None) is not None:
        return ["policy"]
    if hasattr(target, "workers") or hasattr(target, "env_runner_group"):
        return ["env", "policy", "rollout_worker"]
    return [name for name in _USUAL if getattr(target, name, None) is not None]
