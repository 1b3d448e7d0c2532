"""Small stores, and comparing what they hold."""

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import IS_NUMPY_1

minari_reads_frames = pytest.mark.skipif(
    IS_NUMPY_1, reason="Minari reads our frames from 0.5.4 on, which needs NumPy 2"
)


def episode(length, seed=0, *, terminal=True, obs=None):
    random, last = np.random.default_rng(seed), np.arange(length) == length - 1
    return {
        "obs": obs(random, length + 1) if obs else random.random((length + 1, 3), np.float32),
        "actions": random.integers(0, 4, length),
        "rewards": random.random(length, np.float32),
        "terminateds": last & terminal,
        "truncateds": last & (not terminal),
    }


def fill(path, episodes, table="default"):
    with dr.open(path, "a", table=table) as store:
        for number, columns in enumerate(episodes):
            store.add_episode(columns, {"seed": number})
    return path


def held(path, table="default"):
    """Each episode's columns, with its meta and whether it is finished."""
    with dr.open(path, table=table) as store:
        listed = store.episodes()
        return [
            store.episode(number) | {"meta": meta, "finished": bool(finished)}
            for number, meta, finished in zip(
                listed["id"], listed["meta"], listed["finished"], strict=True
            )
        ]


def plain(node):
    """Comparable by `==`, dtypes included."""
    if isinstance(node, dict):
        return {key: plain(child) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(map(plain, node))
    return (node.dtype.name, node.tolist()) if isinstance(node, np.ndarray) else node


def column(path, name, table="default"):
    """A list of values for each episode."""
    return [each[name].tolist() for each in held(path, table)]
