"""Episodes whose every value follows from their number, and the check of a store of them."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

import diskreplay as dr

_STEPS_A_NUMBER = 16


class WrongDataError(Exception):
    """What these runs look for."""


def length(number: Any) -> Any:
    """The steps of an episode."""
    return 1 + number % 7


def episode(number: int) -> dict[str, Any]:
    """The episode with this number."""
    obs = number * _STEPS_A_NUMBER + np.arange(length(number) + 1)
    return {"obs": obs, "wide": _wide(obs[:-1]), "text": list(map(str, obs[:-1]))}


def check_batch(batch: Mapping[str, Any]) -> None:
    """Raise unless each transition is one that `episode` made."""
    obs = batch["obs"]
    if not (
        (obs % _STEPS_A_NUMBER < length(obs // _STEPS_A_NUMBER)).all()
        and np.array_equal(batch["next_obs"], obs + 1)
        and np.array_equal(batch["wide"], _wide(obs))
        and batch["text"].tolist() == list(map(str, obs))
    ):
        raise WrongDataError(f"wrong values among the steps {obs}")


def check_store(store: dr.Store, flushed: Collection[int]) -> set[int]:
    """The stored episodes. Raises unless each is right, whole and there once, and `flushed` are."""
    sampler = dr.Sampler(store)
    steps: collections.Counter[int] = collections.Counter()
    for batch in sampler.epoch(50_000) if len(store) else ():
        check_batch(batch)
        steps.update(batch["obs"].tolist())
    counts = collections.Counter(obs // _STEPS_A_NUMBER for obs in steps)
    faults = {
        "repeated steps": [obs for obs, count in steps.items() if count > 1],
        "partial episodes": [number for number, count in counts.items() if count != length(number)],
        "lost episodes": sorted(set(flushed) - counts.keys()),
    }
    for fault, which in faults.items():
        if which:
            raise WrongDataError(f"{len(which)} {fault}: {which[:10]}")
    return set(counts)


def _wide(obs: Any) -> Any:
    return (obs[:, None] * 31 + np.arange(40)).astype(np.int32)
