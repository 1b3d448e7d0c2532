"""The cache follows the working set, within its budget, and never changes what is read."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.segment.codecs import NumberCodec

EPISODES, LENGTH = 100, 512
# A twentieth of the table, and less than its narrow column alone.
BUDGET = EPISODES * LENGTH * (64 + 8) // 20


def values(ids):
    return {"wide": np.float32(ids[:, None] + np.arange(16)), "narrow": ids}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with dr.open(path := tmp_path_factory.mktemp("cache"), "a") as store:
        for table in (store, store.table("other")):
            for number in range(EPISODES):
                table.add_episode(values(number * LENGTH + np.arange(LENGTH)))
    return path


def decoded_by(store, sampler, batches):
    """How many chunks these batches decode. Each must be right, and the cache within its budget."""
    before = store.stats()["chunks_decoded"]
    for _ in range(batches):
        batch = sampler.sample(64)
        expected = values(batch["ids"])
        assert all(np.array_equal(batch[name], expected[name]) for name in expected.keys() & batch)
    assert store.stats()["cache_bytes"] <= store.stats()["cache_budget"]
    return store.stats()["chunks_decoded"] - before


def scan(store):
    sampler = dr.Sampler(store)
    for ids in np.split(sampler.ids(), EPISODES):
        sampler.get(ids)


@pytest.mark.parametrize("table", ["default", "other"])
@pytest.mark.parametrize("columns", [None, ["wide"], ["narrow"]])
def test_a_small_hot_set_is_soon_cached_after_a_scan(folder, table, columns):
    with dr.open(folder, cache=BUDGET) as store:
        scan(store)
        for episodes in ([50, 51, 70], [3, 98, 99]):
            hot = dr.Sampler(store.table(table), columns=columns, episodes=episodes, seed=0)
            assert decoded_by(store, hot, 150) > 0
            assert decoded_by(store, hot, 50) == 0


def test_a_scan_leaves_the_hot_set_in_a_full_cache(folder):
    with dr.open(folder, cache=BUDGET) as store:
        hot = dr.Sampler(store, episodes=[50, 51, 70], seed=0)
        scan(store)
        decoded_by(store, hot, 150)
        scan(store)
        assert decoded_by(store, hot, 50) == 0


def test_a_hot_set_stays_beside_uniform_draws(folder):
    with dr.open(folder, cache=BUDGET) as store:
        hot, uniform = dr.Sampler(store, episodes=[50, 51], seed=0), dr.Sampler(store, seed=0)
        rounds = [(decoded_by(store, uniform, 1), decoded_by(store, hot, 3)) for _ in range(80)]
    first, *later = (by_hot for _, by_hot in rounds)
    assert sum(later[40:]) < first


def test_under_uniform_draws_a_narrow_column_wins_its_room_from_a_wide_one(folder):
    with dr.open(folder, cache=EPISODES * LENGTH * 12) as store:
        decoded_by(store, dr.Sampler(store, columns=["wide"], seed=0), 30)
        decoded_by(store, dr.Sampler(store, seed=0), 300)
        narrow = dr.Sampler(store, columns=["narrow"], seed=0)
        assert decoded_by(store, narrow, 20) < 0.05 * 20 * 64


def test_a_table_that_commits_before_every_draw_wins_room_from_an_idle_one(path):
    with dr.open(path, "a", cache=BUDGET, flush_every=None) as store:
        for table in (store.table("other"), store):
            for number in range(10):
                table.add_episode(values(number * LENGTH + np.arange(LENGTH)))
        store.flush()
        decoded_by(store, dr.Sampler(store.table("other"), seed=0), 20)
        hot = dr.Sampler(store, episodes=[1, 2], seed=0)
        decoded = []
        for _ in range(30):
            store.add_episode(values(np.arange(2)))
            store.flush()
            decoded.append(decoded_by(store, hot, 1))
        assert decoded[-1] < decoded[0] / 4


def test_a_hot_set_of_long_texts_stays_within_the_budget(path):
    with dr.open(path, "a") as store:
        for number in range(100):
            store.add_episode({"text": [f"{t}" * (1 if number > 4 else 2000) for t in range(128)]})
    with dr.open(path, cache=300_000) as store:
        uniform, hot = dr.Sampler(store, seed=0), dr.Sampler(store, episodes=range(5), seed=0)
        decoded_by(store, hot, 1)
        tracemalloc.start()
        try:
            for sampler in (uniform, hot):
                decoded_by(store, sampler, 100)
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert held < 1.5 * 300_000


def test_a_read_that_fails_takes_no_room_from_the_cache(folder):
    with dr.open(folder) as store:
        sampler = dr.Sampler(store, seed=0)
        stopping = mock.patch.object(NumberCodec, "decode", side_effect=KeyboardInterrupt)
        with stopping, pytest.raises(KeyboardInterrupt):
            sampler.sample(999)
        sampler.get(sampler.ids())
        assert decoded_by(store, sampler, 50) == 0


@given(
    st.sampled_from([2048, 5000, 30_000, BUDGET]),
    st.sampled_from([0, 2**32 - 20]),
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4), st.integers(0, 2)), max_size=8),
)
def test_rows_are_right_whatever_the_cache_has_seen(folder, budget, clock, phases):
    with dr.open(folder, cache=budget) as store:
        store._handle.store_reader.cache._now = clock
        for first, count, kind in phases:
            table = store.table("other") if first % 2 else store
            columns = [None, ["wide"], ["narrow"]][kind]
            sampler = dr.Sampler(
                table, columns=columns, episodes=range(first, first + count), seed=0
            )
            decoded_by(store, sampler, 15)
