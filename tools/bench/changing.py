"""Draws and edits among very many episodes or tables, which should cost only what has changed."""

import itertools
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from bench import workloads
from bench.timing import Result, Work, against, medians, race, seconds

_LENGTH = 10
_TASKS = 50
_LABELS = 300
_STEP: dict[str, Any] = {
    "obs": np.zeros(8, np.float32),
    "actions": np.zeros(2, np.float32),
    "rewards": 0.0,
}
_EPISODE = {name: np.stack([value] * _LENGTH) for name, value in _STEP.items()}
_EPISODE["terminateds"] = np.arange(_LENGTH) == _LENGTH - 1
_WINDOWS = {"view": dr.Windows(64, pad="right")}
# By name: the size of a batch, the sampler's options, and those of the plain sampler.
_DRAWS: dict[str, tuple[int, dict[str, Any], dict[str, Any]]] = {
    "across episodes": (16, {"view": dr.Windows(64, across_episodes=True)}, _WINDOWS),
    f"`Weighted` over {_TASKS} tasks": (256, {"selector": dr.Weighted("meta/task")}, {}),
    "`Weighted` by episode": (256, {"selector": dr.Weighted("episode")}, {}),
    "two `meta` extras": (256, {"extras": ["meta/task", "meta/seed"]}, {}),
}


def many_episodes(folder: Path) -> Iterator[Result]:
    """An online loop over a full table of 100,000 episodes, each of which has a meta."""
    source = _filled(folder / "many episodes", 100_000)
    for work, (count, *options) in _DRAWS.items():
        with ExitStack() as stack:
            loops = {}
            for name, sampler_options in zip(("ours", "plain"), options, strict=True):
                path = shutil.copytree(source, folder / f"{work}, {name}")
                store = stack.enter_context(dr.open(path, "a"))
                store.resize(len(store))
                sampler = dr.Sampler(store, **sampler_options)
                workloads.warmed(dr.Sampler(store))
                loops[name] = _online_loop(store, sampler, count)
            times = race(loops)
        yield Result(
            f"100,000 episodes, {_LENGTH} adds and draws, {work}", "plain", *times.values()
        )


def edits(folder: Path) -> Iterator[Result]:
    """An edit of one episode and the draws after it, beside a commit that only changes attrs."""
    path = _filled(folder / "edits", 1_000_000)
    with dr.open(path, "a") as store, dr.open(path) as other:
        ids = iter(np.random.default_rng(0).permutation(store.episodes()["id"]).tolist())
        changes: dict[str, Work] = {
            "label": lambda: store.update_meta(next(ids), {"task": "task 0"}),
            "delete": lambda: store.delete_episodes([next(ids)]),
            "attrs": lambda: store.update_attrs({"last": next(ids)}),
        }
        balanced: dict[str, Any] = {"selector": dr.Weighted("meta/task"), "extras": ["meta/task"]}
        for work, options in (("a plain draw", {}), ("a `Weighted` draw", balanced)):
            samplers = [dr.Sampler(handle, **options) for handle in (store, other)]
            timers = {
                name: partial(seconds, partial(_change_and_draw, change, other, samplers))
                for name, change in changes.items()
            }
            times = medians(timers, 12, skipped=3)
            for name in ("label", "delete"):
                row = f"{name} one of 1M episodes, and {work} in two handles"
                yield Result(row, "`update_attrs`", times[name], times["attrs"])


def labels(folder: Path) -> Iterator[Result]:
    """Reading all metas, and labelling episodes one after another."""
    path = shutil.copytree(_filled(folder / "many episodes", 100_000), folder / "labels")
    with dr.open(path, "a") as store:
        episodes = store.episodes()
        document = json.dumps(episodes["meta"].tolist())
        times = race({"ours": store.episodes, "`json.loads`": partial(json.loads, document)})
        yield from against("`episodes()` of 100,000 with meta", times)

        def label_each() -> None:
            for episode_id in itertools.islice(ids, _LABELS):
                store.update_meta(episode_id, {"score": episode_id / 7})

        def commit_each() -> None:
            for number in range(_LABELS):
                store.update_attrs({"score": number / 7})

        ids = iter(episodes["id"].tolist())
        timers = {
            "ours": partial(seconds, label_each),
            "`update_attrs`": partial(seconds, commit_each),
        }
        yield from against(f"{_LABELS} labels, one after another", medians(timers, 7))


def many_tables(folder: Path) -> Iterator[Result]:
    """A writer that has added to all tables goes on with one, and another handle follows it."""
    with ExitStack() as stack:
        loops = {}
        for count in (1, 100, 1000):
            path = folder / f"{count} tables"
            store = stack.enter_context(dr.open(path, "a", table="0"))
            for number in range(count):
                store.table(str(number)).add_episode(_EPISODE)
            store.flush()
            other = stack.enter_context(dr.open(path, table="0"))
            samplers = [dr.Sampler(store), dr.Sampler(other)]
            loops[f"{count:,}"] = partial(
                _change_and_draw, partial(_add_and_flush, store), other, samplers
            )
        times = race(loops)
    one_table = times.pop("1")
    for name, taken in times.items():
        yield Result(
            f"add, flush and draw in two handles, {name} tables", "1 table", taken, one_table
        )


def _add_and_flush(store: dr.Store) -> None:
    store.add_episode(_EPISODE)
    store.flush()


def _filled(path: Path, episode_count: int) -> Path:
    """Makes a store of short episodes at `path`, unless it is there."""
    if not path.exists():
        with dr.open(path, "a") as store:
            for number in range(episode_count):
                store.add_episode(_EPISODE, _meta(number))
    return path


def _meta(number: int) -> dict[str, Any]:
    return {"task": f"task {number % _TASKS}", "seed": number}


def _online_loop(store: dr.Store, sampler: dr.Sampler, count: int) -> Work:
    """Returns a function that adds the steps of one more episode, and draws after each."""
    numbers = itertools.count(len(store))

    def run_episode() -> None:
        store.begin_episode(_meta(next(numbers)))
        for timestep in range(_LENGTH):
            store.add_step({**_STEP, "terminateds": timestep == _LENGTH - 1})
            sampler.sample(count)

    return run_episode


def _change_and_draw(change: Work, other: dr.Store, samplers: list[dr.Sampler]) -> None:
    change()
    other.refresh()
    for sampler in samplers:
        sampler.sample(256)
