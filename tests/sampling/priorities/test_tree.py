"""The segment tree against a plain array, and draw frequencies against their chances."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import diskreplay as dr
from diskreplay.kernels.blockwise import spread_in_blocks
from diskreplay.sampling.priorities.tree import SumTree
from tests.helpers import everything

masses = st.sampled_from([0.0, 1.0, 2.0**-20, 3.0, 2.0**20])
changes = st.lists(st.dictionaries(st.integers(0, 5000), masses, max_size=20), max_size=12)


@given(changes, st.integers(0, 5000))
def test_the_tree_agrees_with_a_plain_array(changes, first):
    tree, plain, shares = SumTree(5001), np.zeros(5001), np.arange(64) / 64
    for change in changes:
        leaves, values = np.array(list(change), int), np.array(list(change.values()))
        tree.set(leaves, values)
        plain[leaves] = values
        assert tree.least == min(plain[plain > 0], default=0)
        if tree.least:
            passed = np.roll(plain, -first).cumsum().searchsorted(shares * plain.sum(), "right")
            assert tree.draw(shares, first).tolist() == ((passed + first) % 5001).tolist()


@given(
    st.lists(st.tuples(st.integers(0, 99), st.integers(0, 9)), min_size=1),
    st.integers(1, 3),
    st.integers(1, 12),
)
def test_ranges_in_blocks_agree_with_loops(ranges, step, size):
    expected = [start + k * step for start, count in ranges for k in range(count)]
    starts, counts = np.array(ranges).T
    blocks = list(spread_in_blocks(starts, counts, step, size))
    assert [number for block in blocks for number in block] == expected
    assert all(0 < len(block) <= size for block in blocks)


def fill(store, steps):
    random = np.random.default_rng(0)
    store.add({"x": np.arange(steps), "terminateds": random.random(steps) < 0.05})


@pytest.mark.parametrize("steps", [3, 500, 200_000])
def test_prioritized_frequencies_pass_a_chi_square_test(store, steps):
    fill(store, steps)
    sampler = dr.Sampler(store, selector=dr.Prioritized(alpha=0.7, beta=0.5, eps=0.01), seed=1)
    groups = min(steps, 500)
    priorities = np.random.default_rng(1).exponential(size=groups)[np.arange(steps) % groups]
    sampler.update_priorities(sampler.ids(), priorities)
    chances = (priorities + 0.01) ** 0.7
    drawn = sampler.sample(300_000)["x"]
    for group_of in (np.arange(steps) % groups, np.arange(steps) * groups // steps):
        expected = np.bincount(group_of, chances) / chances.sum() * len(drawn)
        assert chisquare(np.bincount(group_of[drawn], minlength=groups), expected).pvalue > 0.001
    assert np.allclose(everything(sampler)["weights"], (chances / chances.min()) ** -0.5)


def test_uniform_frequencies_pass_a_chi_square_test(path):
    with dr.open(path, "a", capacity=700) as store:
        sampler = dr.Sampler(store, seed=1)
        fill(store, 1000)
        counts = np.bincount(sampler.sample(300_000)["x"])
    assert not counts[:300].any()
    assert chisquare(counts[300:]).pvalue > 0.001


@pytest.mark.parametrize("steps", [50, 20_000])
def test_shuffled_orders_pass_a_chi_square_test(store, steps):
    fill(store, steps)
    sampler = dr.Sampler(store, selector=dr.Shuffled(), seed=1)
    epochs = sampler.sample(100_000)["x"].reshape(-1, steps)
    assert (np.sort(epochs) == np.arange(steps)).all()
    tenth, place = epochs * 10 // steps, np.arange(steps) * 10 // steps
    assert chisquare(np.bincount((tenth * 10 + place).ravel()), ddof=18).pvalue > 0.001
    distances = np.diff(epochs) % steps
    assert chisquare(np.bincount(distances.ravel())[1:]).pvalue > 0.001
