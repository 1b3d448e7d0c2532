"""The slowest draw of an online learner, on a large table that is full."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import diskreplay as dr
from bench.timing import Result, told
from bench.workloads import Columns

_RANDOM = np.random.default_rng(0)
_ERRORS = _RANDOM.random(256)
_STREAMS = 8
_EPISODE_STEPS = 1000
_STEPS_AT_ONCE = 1_000_000
# Each timed stretch adds this many steps, which takes several commits.
_TIMED_STEPS = 400_000


def slowest_prioritized(folder: Path, capacity: int = 100_000_000) -> Iterator[Result | str]:
    """Eight environments step before each draw, and the priorities are named.

    A handle clears out evicted steps once a quarter of the table was replaced, and then after each
    eighth. Large adds, whose draws are not timed, skip ahead to shortly before those moments.
    """
    times: list[float] = []
    with dr.open(folder / "turnover", "a", capacity=capacity) as store:
        _skip_ahead(store, capacity)
        sampler = dr.Sampler(store, selector=dr.Prioritized(name="run"))
        for _ in range(20):
            sampler.sample(100_000)
        for skipped in (capacity // 4 - _TIMED_STEPS // 2, *[capacity // 8 - _TIMED_STEPS] * 3):
            _skip_ahead(store, skipped)
            sampler.sample(100_000)
            times += _timed_draws(store, sampler)
        sampler.close()
        commits = store.stats()["commits"]
    median, slow, slowest = np.percentile(times, [50, 99.9, 100])
    yield Result("the slowest prioritized draw, online, 100M steps", "the median", slowest, median)
    yield f"Of those {len(times):,} draws, during {commits} commits: 99.9th percentile {told(slow)}"


def _narrow_rows(count: int) -> Columns:
    return {
        "obs": _RANDOM.random(count, np.float32),
        "rewards": np.zeros(count, np.float32),
        "terminateds": _RANDOM.random(count) < 1 / _EPISODE_STEPS,
    }


def _skip_ahead(store: dr.Store, count: int) -> None:
    for start in range(0, count, _STEPS_AT_ONCE):
        stream = _STREAMS + start // _STEPS_AT_ONCE % _STREAMS
        store.add(_narrow_rows(min(_STEPS_AT_ONCE, count - start)), stream)
    store.flush()


def _timed_draws(store: dr.Store, sampler: dr.Sampler) -> Iterator[float]:
    """The time of each draw with its update."""
    rows = _narrow_rows(_TIMED_STEPS)
    for start in range(0, _TIMED_STEPS, _STREAMS):
        store.add_vector_step({name: rows[name][start : start + _STREAMS] for name in rows})
        started = time.perf_counter()
        sampler.update_priorities(sampler.sample(256)["ids"], _ERRORS)
        yield time.perf_counter() - started
