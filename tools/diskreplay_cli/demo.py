"""`diskreplay demo`: each stage runs in a process of its own, so only the disk connects them."""

import importlib.util
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import click
import numpy as np

import diskreplay as dr
from diskreplay_cli import info, stopping
from diskreplay_cli.output import say

T = TypeVar("T")

_STEPS = 30_000
_SELECTOR = dr.Prioritized(name="demo")
_VIEW = dr.Transitions(n_step=3)


def run(folder: str | None) -> None:
    """Run the demo in `folder`, or in a temporary one."""
    if importlib.util.find_spec("gymnasium") is None:
        raise click.UsageError('The demo needs Gymnasium: pip install "diskreplay[gymnasium]".')
    if folder and os.path.isdir(folder := os.path.expanduser(folder)) and os.listdir(folder):
        raise click.UsageError(f"{folder!r} is not empty. Choose a new folder for the demo.")
    with stopping.cleanly(), tempfile.TemporaryDirectory(prefix="diskreplay-") as temporary:
        path = folder or os.path.join(temporary, "cartpole")
        say("1. Record CartPole with a random policy", "bold")
        _record(path)
        say("2. In a new process: draw batches, and update priorities", "bold")
        before = _in_new_process(_train, path)
        say("3. In another: open the store again", "bold")
        if not np.array_equal(before, _in_new_process(_reopened_weights, path)):
            raise click.ClickException("The priorities did not come back.")
        say(f"   All {len(before):,} priorities came back ({len(set(before)):,} distinct weights).")
        say("4. diskreplay info", "bold")
        with dr.open(path, cache=0) as store:
            info.show(info.facts(store))


def _in_new_process(stage: Callable[[str], T], path: str) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(stage, path).result()


def _record(path: str) -> None:
    import gymnasium

    env = gymnasium.make("CartPole-v1")
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    with dr.open(path, "a", capacity=100_000) as store:
        for _ in range(_STEPS):
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            step = {"obs": obs, "actions": action, "rewards": reward, "next_obs": next_obs}
            store.add_step(step | {"terminateds": terminated, "truncateds": truncated})
            obs = env.reset()[0] if terminated or truncated else next_obs
        say(f"   {len(store):,} steps in {len(store.episodes()['id']):,} episodes.")


def _train(path: str) -> list[float]:
    with dr.open(path) as store:
        transitions = dr.Sampler(store, _VIEW, _SELECTOR, seed=0)
        windows = dr.Sampler(store, dr.Windows(20, returns_to_go=True), seed=0)

        def draw_and_update() -> None:
            batch = transitions.sample(256)
            # The pole's next angle stands in for a TD error.
            transitions.update_priorities(batch["ids"], abs(batch["next_obs"][:, 2]))

        rate = _batches_a_second(draw_and_update)
        say(f"   256 prioritized 3-step transitions, and their update: {rate:,.0f} batches/s")
        rate = _batches_a_second(lambda: windows.sample(64))
        say(f"   64 padded windows of 20, with returns-to-go: {rate:,.0f} batches/s")
        window = windows.get(windows.ids()[4:5])
        say(f"   A window's mask: {''.join(str(int(live)) for live in window['mask'][0])}")
        return _weights(transitions)


def _reopened_weights(path: str) -> list[float]:
    with dr.open(path) as store:
        return _weights(dr.Sampler(store, _VIEW, _SELECTOR))


def _weights(sampler: dr.Sampler) -> list[float]:
    return list(map(float, sampler.get(sampler.ids())["weights"]))


def _batches_a_second(draw: Callable[[], object]) -> float:
    started, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < 0.5:
        draw()
        count += 1
    return count / seconds
