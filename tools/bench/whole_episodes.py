"""Whole episodes and groups of them, beside padding them from a Python list of arrays."""

import collections
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import diskreplay as dr
from bench.timing import Result, Work, against, medians
from bench.workloads import Columns

_STEPS = 10_000_000
_EPISODES_IN_A_BATCH = 32
_DRAWS_IN_A_ROUND = 200
_RANDOM = np.random.default_rng(0)


class _Workload(NamedTuple):
    """`make_columns` takes an episode's length. With a `group_size` of 1 there are no groups."""

    make_columns: Callable[[int], Columns]
    shortest: int
    longest: int
    group_size: int = 1


def _three_agents(length: int) -> Columns:
    return {
        "obs": _RANDOM.random((length, 3, 8), np.float32),
        "state": _RANDOM.random((length, 12), np.float32),
        "actions": _RANDOM.integers(9, size=(length, 3)),
        "available_actions": _RANDOM.random((length, 3, 9)) < 0.7,
        "rewards": _RANDOM.random(length, np.float32),
        "terminateds": np.arange(length) == length - 1,
    }


def _tokens(length: int) -> Columns:
    return {
        "tokens": _RANDOM.integers(150_000, size=length, dtype=np.int32),
        "log_probs": -_RANDOM.random(length, np.float32),
        "is_response": np.arange(length) >= length // 4,
        "rewards": (np.arange(length) == length - 1).astype(np.float32),
        "terminateds": np.arange(length) == length - 1,
    }


def _one_robot(length: int) -> Columns:
    return {
        "obs": _RANDOM.random((length, 17), np.float32),
        "actions": _RANDOM.random((length, 6), np.float32),
        "rewards": _RANDOM.random(length, np.float32),
        "truncateds": np.arange(length) == length - 1,
    }


_WORKLOADS = {
    "of three agents, 20 to 200 steps": _Workload(_three_agents, 20, 200),
    "of 100 to 4,000 tokens, in groups of 8": _Workload(_tokens, 100, 4000, group_size=8),
    "of 1,000 steps": _Workload(_one_robot, 1000, 1000),
}


def whole_episodes(folder: Path) -> Iterator[Result]:
    """Draws from a full table of 10M steps. Each follows an add, which is not timed."""
    for name, workload in _WORKLOADS.items():
        with dr.open(folder / f"episodes {name}", "a", capacity=_STEPS, grace=10) as store:
            timers = _timers(store, workload)
            # One after the other, since what `add_episode` commits is decoded by later draws.
            for add in ("add_step", "add_episode"):
                times = medians({"ours": timers[add], "a list of arrays": timers["list"]}, 9, 2)
                work = f"10M steps, {_EPISODES_IN_A_BATCH} episodes {name}, after `{add}`"
                yield from against(work, times)


def _timers(store: dr.Store, workload: _Workload) -> dict[str, Callable[[], float]]:
    """Fills the store and a list alike, and returns their timers, ours by the kind of add."""
    size, numbers = workload.group_size, itertools.count()

    def new_episode() -> Columns:
        return workload.make_columns(int(_RANDOM.integers(workload.shortest, workload.longest + 1)))

    def new_meta() -> dict[str, int]:
        return {"prompt": next(numbers) // size} if size > 1 else {}

    def new_steps() -> Iterator[Columns]:
        while True:
            store.begin_episode(new_meta())
            episode = new_episode()
            for row in zip(*episode.values(), strict=True):
                yield dict(zip(episode, row, strict=True))

    episodes: list[Columns] = []
    while len(store) < _STEPS:
        episodes.append(new_episode())
        store.add_episode(episodes[-1], new_meta())
    store.flush()
    oldest = itertools.cycle(range(len(episodes)))
    count = _EPISODES_IN_A_BATCH // size

    def add_to_list() -> None:
        episodes[next(oldest)] = new_episode()

    def draw_from_list() -> Columns:
        starts = (size * _RANDOM.integers(len(episodes) // size, size=count)).tolist()
        return _padded([episode for start in starts for episode in episodes[start : start + size]])

    sampler = dr.Sampler(store, dr.Episodes(group_by="meta/prompt" if size > 1 else None))
    for _ in range(3):
        collections.deque(sampler.epoch(count), maxlen=0)
    draw, steps = partial(sampler.sample, count), new_steps()
    return {
        "add_step": partial(_seconds_a_draw, lambda: store.add_step(next(steps)), draw),
        "add_episode": partial(
            _seconds_a_draw, lambda: store.add_episode(new_episode(), new_meta()), draw
        ),
        "list": partial(_seconds_a_draw, add_to_list, draw_from_list),
    }


def _padded(episodes: list[Columns]) -> Columns:
    """The same batch as `Episodes` gives, without the ids."""
    lengths = [len(episode["rewards"]) for episode in episodes]
    shape = len(episodes), max(lengths)
    batch = {"lengths": np.array(lengths), "mask": np.zeros(shape, bool)}
    for row, length in enumerate(lengths):
        batch["mask"][row, :length] = True
    for name, example in episodes[0].items():
        column = batch[name] = np.zeros(shape + example.shape[1:], example.dtype)
        for row, length in enumerate(lengths):
            column[row, :length] = episodes[row][name]
    return batch


def _seconds_a_draw(add: Work, draw: Work) -> float:
    total = 0.0
    for _ in range(_DRAWS_IN_A_ROUND):
        add()
        started = time.perf_counter()
        draw()
        total += time.perf_counter() - started
    return total / _DRAWS_IN_A_ROUND
