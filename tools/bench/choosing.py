"""`where`, `newest` and shares by a column in an online loop, each beside a plain draw."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from bench import workloads
from bench.timing import Result, Work, race
from bench.workloads import Columns

_RANDOM = np.random.default_rng(0)
_EPISODE_STEPS = 1000
_STEPS_AT_ONCE = 500_000
_STREAMS = 8
_TRAINING_COLUMNS = ["obs", "actions", "rewards", "terminateds"]
_CHOICES: dict[str, dict[str, Any]] = {
    "`where`, a random half": {"where": "half"},
    "`where`, long runs": {"where": "runs"},
    "`where`, 1 step in 100,000": {"where": "rare"},
    "`where`, by a text": {"where": {"who": "human"}},
    "`newest`, 1M": {"newest": 1_000_000},
    "`Weighted` with shares of 3 sources": {"selector": dr.Weighted("source", {0: 8, 1: 1, 2: 1})},
    "`Weighted` over 1,000 equal groups": {"selector": dr.Weighted("task")},
}


def chosen_steps(folder: Path, step_count: int = 10_000_000) -> Iterator[Result]:
    """A full table, which evicts at each add. Each sampler has a handle of its own on a copy."""
    source = folder / "choosing"
    with dr.open(source, "a", capacity=step_count) as store:
        for start in range(0, step_count, _STEPS_AT_ONCE):
            store.add(_rows(start, _STEPS_AT_ONCE), _STREAMS)
    for work, options in _CHOICES.items():
        copies = {name: folder / f"choosing, {name}" for name in ("ours", "plain")}
        with ExitStack() as stack:
            samplers = []
            for copy, sampler_options in zip(copies.values(), (options, {}), strict=True):
                store = stack.enter_context(dr.open(shutil.copytree(source, copy), "a"))
                workloads.warmed(dr.Sampler(store, columns=_TRAINING_COLUMNS))
                sampler = dr.Sampler(store, columns=_TRAINING_COLUMNS, **sampler_options)
                samplers.append((store, sampler))
            for streams, add in ((1, "an add"), (_STREAMS, f"{_STREAMS} streams' adds")):
                loops = [_online_loop(store, sampler, streams) for store, sampler in samplers]
                times = race(dict(zip(copies, loops, strict=True)))
                row = f"{step_count / 1e6:g}M steps, {add} and a draw, {work}"
                yield Result(row, "plain", *times.values())
        for copy in copies.values():
            shutil.rmtree(copy)


def _rows(start: int, count: int) -> Columns:
    numbers = np.arange(start, start + count)
    return {
        "obs": _RANDOM.random((count, 8), np.float32),
        "actions": _RANDOM.random((count, 2), np.float32),
        "rewards": _RANDOM.random(count, np.float32),
        "terminateds": _RANDOM.random(count) < 1 / _EPISODE_STEPS,
        "half": _RANDOM.random(count) < 0.5,
        "runs": numbers // 3000 % 3 > 0,
        "rare": _RANDOM.random(count) < 1e-5,
        "who": np.array(["human", "robot"], object)[numbers // 50 % 2],
        "source": _RANDOM.integers(3, size=count),
        "task": _RANDOM.integers(1000, size=count),
    }


def _online_loop(store: dr.Store, sampler: dr.Sampler, streams: int) -> Work:
    """Returns a function that adds a step to each stream, and draws 256."""
    steps = workloads.vector_steps(_rows(0, 9000 * streams), streams)
    if streams == 1:
        steps = [{name: column[0] for name, column in step.items()} for step in steps]
    add, next_steps = (
        store.add_step if streams == 1 else store.add_vector_step,
        itertools.cycle(steps),
    )

    def add_and_draw() -> None:
        add(next(next_steps))
        sampler.sample(256)

    return add_and_draw
