"""Goals, windows across episodes and weighted groups, each beside a plain draw."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from bench import workloads
from bench.timing import Result, race

_TASKS = 130
# Those of OGBench's HIQL.
_GOALS = {
    "value": dr.Goals("obs", future=0.5, current=0.2, random=0.3, discount=0.99),
    "actor": dr.Goals("obs"),
}


def goals_and_groups(folder: Path) -> Iterator[Result]:
    """Cheetah's steps in episodes of three lengths. The longest is stored in 1,000 timeslices."""
    data = workloads.stored("cheetah", folder)
    columns = {name: data[name] for name in ("obs", "actions", "rewards")}
    for length in (10, 1000, len(data["obs"])):
        with dr.open(folder / f"episodes of {length}", "a") as store:
            _fill(store, columns, length)
            pairs: dict[str, tuple[int, Any, Any]] = {
                "256 with two goals": (256, dr.Transitions(goals=_GOALS), dr.Transitions()),
                "16 windows of 64 across episodes": (
                    16,
                    dr.Windows(64, across_episodes=True),
                    dr.Windows(64, pad="right"),
                ),
            }
            for work, (count, *views) in pairs.items():
                times = _times(count, [dr.Sampler(store, view) for view in views])
                yield Result(f"episodes of {length:,}, {work}", "plain", *times)
            if length == 1000:
                ids = store.episodes()["id"]
                store.update_meta(ids, [{"task": n % _TASKS, "all": 0} for n in range(len(ids))])
                selectors = dr.Weighted("meta/task"), dr.Weighted("meta/all"), dr.Uniform()
                ours, *others = _times(256, [dr.Sampler(store, selector=s) for s in selectors])
                for peer, theirs in zip(("one task", "plain"), others, strict=True):
                    yield Result(f"256 balanced over {_TASKS} tasks", peer, ours, theirs)


def _fill(store: dr.Store, columns: workloads.Columns, length: int) -> None:
    count = len(columns["obs"])
    columns = columns | {"terminateds": np.arange(1, count + 1) % length == 0}
    for start in range(0, count, 1000):
        store.add({name: column[start : start + 1000] for name, column in columns.items()})
        store.add({name: column[:1] for name, column in columns.items()}, stream=1)
    store.flush()


def _times(count: int, samplers: list[dr.Sampler]) -> list[float]:
    draws = (partial(workloads.warmed(each).sample, count) for each in samplers)
    return list(race({str(number): draw for number, draw in enumerate(draws)}).values())
