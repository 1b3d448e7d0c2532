"""A shuffled epoch keeps its order, however its batches are cut and whatever the table does."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import diskreplay as dr
from tests.helpers import episode


@pytest.mark.parametrize(
    ("steps", "selector", "expected"),
    [
        (20_000, dr.Shuffled(), [224, 19537, 12331, 9553, 15641]),
        (40_000, dr.Shuffled(), [10852, 38129, 18402, 14909, 31209]),
        (70_000, dr.Shuffled(rank=1, world_size=3), [60107, 33083, 33101, 50718, 22225]),
    ],
)
def test_a_seed_gives_the_order_that_saved_states_rely_on(store, steps, selector, expected):
    store.add_episode({"x": np.arange(steps)})
    sampler = dr.Sampler(store, dr.Windows(1), selector, seed=0)
    drawn = np.concatenate([sampler.sample(900)["x"][:, 0] for _ in range(20)])
    assert drawn[::4000].tolist() == expected


def add(store):
    store.add_episode(episode(range(8)), {"group": "kept"})


def add_in_another_handle(store):
    with dr.open(store.path, "a") as other:
        add(other)
    store.refresh()


def merge(store):
    store.flush()
    dr.compact(store.path)
    store.refresh()


def swap_groups(store):
    """As many steps as before have a share, but not the same ones."""
    ids = store.episodes()["id"]
    groups = ["left out" if row == len(ids) // 2 else "kept" for row in range(len(ids))]
    store.update_meta(ids, [{"group": group} for group in groups])


CHANGES = {
    "nothing": len,
    "add": add,
    "add in another handle": add_in_another_handle,
    "flush": dr.Store.flush,
    "merge": merge,
    "delete": lambda store: store.delete_episodes(store.episodes()["id"][1:2]),
    "swap groups": swap_groups,
    "restore": lambda store: store.restore("start"),
}
SELECTORS = [
    dr.Shuffled(),
    dr.Shuffled(rank=1, world_size=2),
    dr.Weighted("meta/group", shares={"kept": 1, "left out": 0}),
]


@given(
    changes=st.lists(st.sampled_from(list(CHANGES)), min_size=2, max_size=5),
    view=st.sampled_from([dr.Transitions(), dr.Windows(2, pad=None, stride=2)]),
    selector=st.sampled_from(SELECTORS),
    size=st.integers(1, 7),
)
@example(changes=["nothing", "swap groups"], view=dr.Transitions(), selector=SELECTORS[2], size=7)
@mock.patch("diskreplay.sampling.epoch._TURNS_AT_ONCE", 10)
def test_an_epoch_skips_only_the_steps_that_are_gone(changes, view, selector, size):
    with (
        tempfile.TemporaryDirectory() as folder,
        dr.open(Path(folder, "store"), "a", capacity=60) as store,
    ):
        for _ in range(8):
            add(store)
        store.update_meta([0], {"group": "left out"})
        store.tag("start")
        sampler, twin = (dr.Sampler(store, view, selector, seed=0) for _ in range(2))
        order, batches = next(twin.epoch(100))["ids"].tolist(), sampler.epoch(size)
        for change in changes:
            CHANGES[change](store)
            drawable, expected = set(twin.ids().tolist()), []
            while order and len(expected) < size:
                expected += drawable & {order.pop(0)}
            assert next(batches, {"ids": np.zeros(0)})["ids"].tolist() == expected
