"""Episode ids for a sampler's `episodes`."""

import json
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from diskreplay._util import validation as validate
from diskreplay._util.arrays import Array
from diskreplay.errors import WrongTypeError
from diskreplay.offline.scanning import episodes_without_meta
from diskreplay.segment.missing_rewards import require_returns
from diskreplay.store.store import Store, handle_of

_ABSENT = object()


def select_episodes(
    store: Store,
    *,
    min_return: float = -math.inf,
    max_return: float = math.inf,
    min_length: int = 0,
    max_length: float = math.inf,
    finished: bool | None = None,
    meta: Mapping[str, Any] | Callable[[dict[str, Any]], bool] | None = None,
) -> Array:
    """The ids of the live episodes that meet every condition. Bounds are inclusive.

    `meta` is entries that an episode's meta must have, or a function that tests it. Bounds on the
    return are refused for a table without `rewards`.
    """
    schema = handle_of(store).schema
    bounds = {"return": (min_return, max_return), "length": (min_length, max_length)}
    episodes = episodes_without_meta(store) if meta is None else store.episodes()
    chosen = np.ones(len(episodes["id"]), bool)
    for name, (low, high) in bounds.items():
        if not all(isinstance(bound, numbers.Real) and bound == bound for bound in (low, high)):
            raise WrongTypeError(
                f"min_{name} and max_{name} must be numbers, got {low!r}, {high!r}."
            )
        if (low, high) != (-math.inf, math.inf):
            if name == "return" and schema is not None:
                require_returns(schema)
            chosen &= (low <= episodes[name]) & (episodes[name] <= high)
    if finished is not None:
        chosen &= episodes["finished"] == validate.flag("finished", finished)
    if callable(meta):
        chosen[chosen] = [bool(meta(each)) for each in episodes["meta"][chosen]]
    elif meta is not None:
        validate.instance("meta", meta, Mapping, "a dict or a function")
        # As it would be stored, where a tuple or an array becomes a list.
        wanted = json.loads(json.dumps(dict(meta), default=lambda each: np.asarray(each).tolist()))
        chosen[chosen] = [
            all(each.get(key, _ABSENT) == value for key, value in wanted.items())
            for each in episodes["meta"][chosen]
        ]
    return episodes["id"][chosen]


def split_episodes(store: Store, validation: float = 0.1, *, seed: int = 0) -> tuple[Array, Array]:
    """The ids of the training and of the validation episodes.

    An episode's side depends only on its id and the seed, so it stays as the store grows. Each is
    for validation with the chance `validation`, so a small store may have none.
    """
    handle_of(store)
    share, ids = validate.real("validation", validation, 1), episodes_without_meta(store)["id"]
    key = _mixed(np.array([validate.seed(seed) % 2**64], np.uint64))
    is_held_out = (_mixed(ids.astype(np.uint64) + key) >> 11) < share * 2**53
    return ids[~is_held_out], ids[is_held_out]


def _mixed(words: Array) -> Array:
    """SplitMix64. Users' splits depend on it, so it must never change."""
    words = (words + 1) * np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    mixed: Array = words ^ words >> 31
    return mixed
