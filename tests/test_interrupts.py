"""Ctrl-C and exit in the middle of reading."""

from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.sampling import tree
from diskreplay.store.arena import Arena
from tests.helpers import run_python


def test_rows_are_right_after_an_interrupt_while_the_cache_grows(store):
    def add():
        store.add_episode({"obs": np.ones((101, 4096), np.uint8), "rewards": np.ones(100)})
        store.flush()

    def release_and_stop(*arguments):
        release(*arguments)
        raise KeyboardInterrupt

    add()
    sampler, release = dr.Sampler(store, columns=["obs"]), Arena._release
    sampler.get(sampler.ids())
    for _ in range(9):
        add()
    with mock.patch.object(Arena, "_release", release_and_stop), pytest.raises(KeyboardInterrupt):
        sampler.get(sampler.ids())
    assert sampler.get(sampler.ids())["obs"].all()


def test_an_interrupted_update_leaves_the_tree_whole(store):
    store.add_episode({"obs": np.arange(20_001), "rewards": np.ones(20_000)})
    sampler = dr.Sampler(store, selector=dr.Prioritized(alpha=1, eps=0), seed=0)
    stopping = mock.Mock(wraps=tree.distinct, side_effect=[KeyboardInterrupt, *[mock.DEFAULT] * 9])
    with mock.patch.object(tree, "distinct", stopping), pytest.raises(KeyboardInterrupt):
        sampler.update_priorities(np.arange(10_000), np.full(10_000, 9.0))
    assert (sampler.sample(5000)["ids"] < 10_000).mean() == pytest.approx(0.9, abs=0.02)


def test_a_script_ends_while_its_iterator_reads_ahead(store, path):
    store.add_episode({"obs": np.ones((2001, 8192), np.uint8), "rewards": np.ones(2000)})
    store.flush()
    code = """
        batches = dr.Sampler(dr.open(sys.argv[1], cache=0)).batches(1024, prefetch=8)
        print(len(next(batches)["ids"]))
    """
    assert int(run_python(code, path)) == 1024
