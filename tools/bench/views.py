"""Cached draws of other views, sizes and schemas than the usual 256 transitions."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from bench import peers, workloads
from bench.timing import Result, Work, against, race
from bench.workloads import Columns

_RANDOM = np.random.default_rng(0)
_SCHEMA_STEPS = 100_000


def views(folder: Path) -> Iterator[Result]:
    """Other views, and `get`, each beside a plain draw of as many steps."""
    workloads.stored("cheetah", folder)
    chunking = dr.Windows(16, pad="right", fill="edge", offsets={"obs": [-1, 0]})
    with dr.open(folder / "cheetah") as store:
        plain = workloads.warmed(dr.Sampler(store))
        ids = itertools.cycle(_RANDOM.choice(plain.ids(), (4000, 256)))
        draws: dict[str, Work] = {
            "with `n_step=3`": partial(dr.Sampler(store, dr.Transitions(n_step=3)).sample, 256),
            "of 4 frames": partial(dr.Sampler(store, dr.Transitions(frame_stack=4)).sample, 256),
            "with 2 observations and 16 actions": partial(dr.Sampler(store, chunking).sample, 256),
            "by `get`": lambda: plain.get(next(ids)),
        }
        for work, draw in draws.items():
            times = race({"ours": draw, "plain": partial(plain.sample, 256)})
            yield from against(f"cheetah, 256 {work}", times)


def batch_sizes(folder: Path) -> Iterator[Result]:
    """Tiny and huge batches."""
    data = workloads.stored("cheetah", folder)
    columns = {name: data[name] for name in workloads.STEP_COLUMNS}
    cpprb = peers.cpprb_buffer(columns | {"next_obs": workloads.next_obs(data)})
    with dr.open(folder / "cheetah") as store:
        sampler = workloads.warmed(dr.Sampler(store))
        for count in (1, 32, 65_536):
            draws = {"ours": partial(sampler.sample, count), "cpprb": partial(cpprb.sample, count)}
            yield from against(f"cheetah, a batch of {count:,}", race(draws))


def schemas(folder: Path) -> Iterator[Result]:
    """Many narrow columns: side by side, and as the parts of a nested observation."""

    def column() -> Any:
        return _RANDOM.random((_SCHEMA_STEPS, 3), np.float32)

    ends = {"terminateds": np.arange(1, _SCHEMA_STEPS + 1) % 1000 == 0}
    wide = {"obs": column()} | {f"sensor{number}": column() for number in range(99)} | ends
    limbs = {f"limb{n}": {f"joint{k}": column() for k in range(5)} for n in range(4)}
    parts = {f"{limb}{joint}": limbs[limb][joint] for limb in limbs for joint in limbs[limb]}
    # cpprb has no nested columns, so it gets the parts side by side.
    cases: dict[str, tuple[dict[str, Any], Columns]] = {
        "100 columns": (wide, wide | {"next_obs": column()}),
        "an observation of 20 parts": (
            {"obs": limbs} | ends,
            {"obs": parts.pop("limb0joint0"), "next_obs": column()}
            | parts
            | {f"next_{name}": column() for name in parts}
            | ends,
        ),
    }
    for work, (rows, flat_columns) in cases.items():
        cpprb = peers.cpprb_buffer(flat_columns)
        with dr.open(folder / work, "a") as store:
            store.add(rows)
            store.flush()
            sampler = workloads.warmed(dr.Sampler(store))
            draws = {"ours": partial(sampler.sample, 256), "cpprb": partial(cpprb.sample, 256)}
            yield from against(f"256 transitions with {work}", race(draws))
