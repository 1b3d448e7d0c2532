"""Added columns, labels, restores and copies: under injected faults, and when they are killed."""

import contextlib
import itertools
import multiprocessing
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import diskreplay as dr
from faults.episodes import WrongDataError, check_batch, check_store, episode
from faults.injection import Scenario, patiently


class State(NamedTuple):
    """The episodes' numbers; what `rewards` is times `obs`, if it is there; and their label."""

    numbers: frozenset[int]
    factor: int | None
    label: int | None


def state_of(store: dr.Store) -> State:
    """Raises unless all steps and episodes agree on it."""
    numbers, listed = frozenset(check_store(store, ())), store.episodes()
    factors = set[int | None]()
    for episode_id, total in zip(listed["id"], listed["return"], strict=True):
        own = store.episode(episode_id)
        factors.add(_factor(own))
        if total != own.get("rewards", np.zeros(0)).sum():
            raise WrongDataError(f"episode {episode_id} has the return {total}")
    labels = {meta.get("label") for meta in listed["meta"]}
    if len(factors) > 1 or len(labels) > 1:
        raise WrongDataError(f"a change is half done: {factors=}, {labels=}")
    return State(numbers, next(iter(factors), None), next(iter(labels), None))


def _factor(columns: Any) -> int | None:
    if "rewards" not in columns:
        return None
    (factor, *others) = np.unique(columns["rewards"] / columns["obs"]).tolist()
    if others:
        raise WrongDataError(f"rewards of several versions: {[factor, *others]}")
    return int(factor)


def _relabel(store: dr.Store, factor: int) -> None:
    store.add_column(
        "rewards",
        lambda own: own["obs"] * float(factor),
        columns=["obs"],
        replace="rewards" in store.schema,
    )


@dataclass
class _Promised:
    """The states that the store may be in, whenever the writer stops."""

    states: list[State] | None = field(default=None)


def _life(path: Path, promised: _Promised) -> None:
    store = patiently(lambda: dr.open(path, "a", flush_every=None))
    for numbers in ((1, 2), (3,)):
        for number in numbers:
            patiently(lambda: store.add_episode(episode(number)))  # noqa: B023
        patiently(store.flush)
    patiently(lambda: store.tag("start", replace=True))
    promised.states = [start := State(frozenset({1, 2, 3}), None, None)]

    def change(action: Callable[[], object], state: State) -> None:
        def again_if_need_be() -> None:
            store.refresh()
            action()

        promised.states = [*(promised.states or ()), state]
        patiently(again_if_need_be)
        promised.states = [state]

    ids = patiently(store.episodes)["id"]
    change(lambda: _relabel(store, 2), start._replace(factor=2))
    change(lambda: store.update_meta(ids, {"label": 1}), State(start.numbers, 2, 1))
    change(lambda: _relabel(store, 3), State(start.numbers, 3, 1))
    change(lambda: store.update_meta(ids, {"label": 2}), State(start.numbers, 3, 2))
    patiently(lambda: dr.gc(path, grace=0))
    with contextlib.suppress(dr.errors.UsageError):  # The first try has landed.
        patiently(lambda: dr.copy(path, path.with_name("copy")))
    patiently(lambda: dr.compact(path))
    change(lambda: store.restore("start"), start)
    patiently(lambda: dr.gc(path, grace=0))
    patiently(store.close)


def _check(path: Path, promised: _Promised) -> None:
    if promised.states is None:
        return
    copy = path.with_name("copy")
    try:
        dr.open(copy).close()
        has_copy = True
    except dr.StoreNotFoundError:  # It is not whole yet.
        has_copy = False
    for place, states in [(path, promised.states), *[(copy, _COPIED)] * has_copy]:
        with dr.open(place) as store:
            if (found := state_of(store)) not in states:
                raise WrongDataError(f"{place.name} has {found}, not one of {states}")
        if not (report := dr.verify(place))["ok"]:
            raise WrongDataError(report["damage"])


_COPIED = [State(frozenset({1, 2, 3}), 3, 2)]
SCENARIO = Scenario(_Promised, _life, _check)


def run_kills(path: str, kills: int, seed: int = 0) -> dict[str, int]:
    """Kills a process that keeps changing a store, beside a follower and a collector."""
    context, chance = multiprocessing.get_context("fork"), random.Random(seed)
    with dr.open(path, "a") as store:
        for number in range(1, 30):
            store.add_episode(episode(number))
            if not number % 10:
                store.flush()
        store.tag("start")
        start = state_of(store)
    done, stop = context.RawValue("q", 0), context.Event()
    others = [context.Process(target=work, args=(path, stop)) for work in (_follow, _tidy)]
    for process in others:
        process.start()
    try:
        for _ in range(kills):
            before, deadline = done.value, time.monotonic() + 60
            (changer := context.Process(target=_keep_changing, args=(path, done))).start()
            while done.value == before and changer.is_alive() and time.monotonic() < deadline:
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 0.06))
            changer.kill()
            changer.join()
            if changer.exitcode != -signal.SIGKILL:
                raise WrongDataError("a change failed by itself")
            with dr.open(path, follow=0) as store:
                if (found := state_of(store)) not in (
                    _after(done.value + n, start) for n in (0, 1)
                ):
                    raise WrongDataError(f"{found} after {done.value} changes")
    finally:
        stop.set()
        for process in others:
            process.join()
    if any(process.exitcode for process in others) or not dr.verify(path)["ok"]:
        raise WrongDataError("the follower, the collector or the last check failed")
    return {"kills": kills, "changes": done.value}


def _after(count: int, start: State) -> State:
    """The changes go round: a column, a label, the column again, and a restore."""
    first = count - count % 4 + 1
    later = [(None, None), (first, None), (first, first + 1), (first + 2, first + 1)]
    return State(start.numbers, *later[count % 4])


def _keep_changing(path: str, done: Any) -> None:
    with dr.open(path, "a", grace=0.5) as store:
        for count in itertools.count(done.value + 1):
            if count % 2:
                _relabel(store, count)
            elif count % 4:
                store.update_meta(store.episodes()["id"], {"label": count})
            else:
                store.restore("start")
            done.value = count


def _follow(path: str, stop: Any) -> None:
    with dr.open(path, follow=0.01, cache="1MB") as store:
        sampler = dr.Sampler(store, selector=dr.Prioritized())
        while not stop.wait(0.005):
            check_batch(batch := sampler.sample(64))
            _factor(batch)


def _tidy(path: str, stop: Any) -> None:
    while not stop.wait(0.05):
        dr.compact(path)
        dr.gc(path, grace=0.2)
