import json
import pickle
import tempfile
import warnings
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import diskreplay as dr
from diskreplay.offline import (
    Mixture,
    column_stats,
    quantiles,
    select_episodes,
    split_episodes,
    statistics,
)
from tests.helpers import episode, everything


def test_quantiles_are_of_all_steps_and_a_large_mean_cancels_nothing(store):
    store.add_episode({"x": np.zeros(900)})
    store.add_episode({"x": np.full(100, 50.0)})
    assert column_stats(store, quantiles=[0.99])["x"].quantiles.tolist() == [50]
    store.table("large").add_episode({"x": np.float32([10_000, 10_001, 10_002])})
    assert column_stats(store.table("large"))["x"].std == pytest.approx(0.8165, abs=1e-4)


def columns(dtype):
    floats = (
        {"allow_infinity": False, "min_value": -6e4, "max_value": 6e4} if dtype[0] == "f" else None
    )
    numbers = arrays(dtype, st.tuples(st.integers(1, 30), st.just(3)), elements=floats)
    return st.tuples(numbers, st.integers(0, 3))


@given(st.sampled_from(["?", "u1", "i2", "i8", "f2", "f4", "f8"]).flatmap(columns))
def test_statistics_agree_with_numpy(case):
    values, nans = case
    if values.dtype.kind == "f":
        values[:nans, 0] = np.nan
    shares, exact = [0, 0.3, 0.5, 1], values.astype(np.float64)
    with (
        tempfile.TemporaryDirectory() as folder,
        dr.open(folder, "a") as store,
        mock.patch("diskreplay.offline.statistics._VALUES_AT_ONCE", 20),
        mock.patch("diskreplay.offline.quantiles._MOST_COUNTERS", 4096),
    ):
        for part in filter(len, np.array_split(values, 3)):
            store.add_episode({"x": {"a": part, "text": ["t"] * len(part)}})
        found = column_stats(store, quantiles=shares)["x"]
    with warnings.catch_warnings(action="ignore"):  # Of columns that are all NaN.
        expected = [f(exact, axis=0) for f in (np.nanmean, np.nanstd, np.nanmin, np.nanmax)]
        expected = [(exact == exact).sum(0), *expected, np.nanquantile(exact, shares, axis=0)]
    assert found["text"] is None
    for ours, theirs in zip(found["a"], expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-9 * np.abs(np.nan_to_num(exact)).max())


@given(
    values=st.sampled_from(["?", "u1", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8"]).flatmap(
        lambda dtype: arrays(dtype, st.tuples(st.integers(1, 40), st.integers(1, 5)))
    ),
    most_sorted=st.sampled_from([0, 8, 30, 1000]),
    counters=st.sampled_from([1, 1 << 14]),
    narrow_step=st.sampled_from([0, 9]),
)
def test_quantiles_are_exact_after_any_passes(values, most_sorted, counters, narrow_step):
    """Values have NaN, infinities and ties. With 41 rows, each share is one of them."""
    values = np.resize(values, (41, values.shape[1]))
    with (
        tempfile.TemporaryDirectory() as folder,
        dr.open(folder, "a") as store,
        mock.patch.multiple(statistics, _VALUES_AT_ONCE=50, _NARROW_STEP=narrow_step),
        mock.patch.multiple(quantiles, _MOST_SORTED=most_sorted, _MOST_CACHED_COUNTERS=counters),
    ):
        store.add_episode({"x": values})
        got = column_stats(store, quantiles=[0.75, 0, 0.5, 1])["x"].quantiles
    for element, column in zip(got.T, values.T, strict=True):
        numbers = np.sort(column[column == column]).astype(np.float64)
        if len(numbers) == len(column):
            assert element.tolist() == numbers[[30, 0, 20, 40]].tolist()
        elif len(numbers):
            assert element[[1, 3]].tolist() == numbers[[0, -1]].tolist()


def test_statistics_cover_only_live_steps_of_the_given_episodes(path):
    with dr.open(path, "a", capacity=4) as store:
        with pytest.raises(dr.EmptyError):
            column_stats(store)
        ids = [store.add_episode({"x": values}) for values in ([100, 1, 2], [3, 4])]
        assert column_stats(store)["x"].max == 4
        assert column_stats(store, ["x"], episodes=ids[:1])["x"].mean == 1.5
        with pytest.raises(dr.SchemaError, match="no column of numbers 'y'"):
            column_stats(store, ["y"])


def test_a_split_stays_as_the_store_grows(store):
    def grow():
        for _ in range(1000):
            store.add_episode({"x": [0]})
        return split_episodes(store, 0.2, seed=1)

    (train, validation), (more_train, more_validation) = grow(), grow()
    assert sorted([*train, *validation]) == list(range(1000))
    assert (set(train) < set(more_train), set(validation) < set(more_validation)) == (True, True)
    assert validation[:5].tolist() == [7, 15, 18, 23, 28]  # The same in every release.
    assert len(more_validation) == pytest.approx(400, abs=60)
    assert not np.array_equal(split_episodes(store, 0.2, seed=2)[1], more_validation)
    assert [len(split_episodes(store, share)[1]) for share in (0, 1)] == [0, 2000]


def test_filters(store):
    for length in range(1, 5):
        store.add_episode(episode(range(length + 1), [2] * length), {"odd": length % 2})
    store.add({**episode(range(2), end=None), "obs": [0]})

    def chosen(**conditions):
        return select_episodes(store, **conditions).tolist()

    assert chosen(min_return=4, max_length=3) == [1, 2]
    assert (chosen(meta={"odd": 1}), chosen(meta=lambda meta: not meta)) == ([0, 2], [4])
    assert (chosen(finished=False), chosen(min_length=9, meta={"odd": 1})) == ([4], [])
    with pytest.raises(TypeError, match="must be numbers"):
        chosen(min_return="high")


@pytest.fixture
def samplers(store):
    store.add_episode(episode(range(4)))
    store.table("online").add_episode(episode(range(100, 104)))
    ranked = dr.Prioritized(alpha=1, beta=1, eps=0)
    return dr.Sampler(store), dr.Sampler(store.table("online"), selector=ranked)


def test_a_mixture_keeps_its_shares_and_routes_updates_back(samplers):
    mixture = Mixture(samplers)
    batch = mixture.sample(200)
    assert batch["sources"].tolist() == (batch["obs"] >= 100).tolist() == [0] * 100 + [1] * 100
    with pytest.raises(ValueError, match="finite"):
        mixture.update_priorities(batch["ids"], np.where(batch["sources"], 5, np.nan))
    mixture.update_priorities(batch["ids"], np.where(batch["obs"] == 101, 4, 1))
    assert everything(samplers[1])["weights"].tolist() == [1, 0.25, 1]
    uneven = Mixture(samplers, [1, 2])
    assert [uneven.sample(4)["sources"].sum() for _ in range(3)] == [3, 2, 3]


def test_a_mixtures_step_ids_lead_back_to_their_source(store):
    tables = [store.table(name) for name in "ab"]
    for table in tables:
        table.add_episode({"obs": [0, 1, 2]})
    samplers = [
        dr.Sampler(table, dr.Windows(4), dr.Prioritized(alpha=1), extras=["step_ids"], seed=0)
        for table in tables
    ]
    batch = (mixture := Mixture(samplers)).sample(200)
    assert ((batch["step_ids"] == -1) == ~batch["mask"]).all()
    is_chosen = batch["mask"] & (batch["obs"] != batch["sources"][:, None])
    mixture.update_priorities(batch["step_ids"][is_chosen], np.zeros(is_chosen.sum()))
    for source, sampler in enumerate(samplers):
        assert np.mean(sampler.sample(200)["ids"] == sampler.ids()[source]) > 0.95


def test_a_mixture_resumes_and_refuses_batches_that_differ(samplers, store):
    mixture = Mixture(samplers, [0.3, 0.7])
    mixture.sample(5)
    state = json.dumps(mixture.state_dict())
    expected = [mixture.sample(5)["ids"].tolist() for _ in range(4)]
    mixture.load_state_dict(json.loads(state))
    assert [mixture.sample(5)["ids"].tolist() for _ in range(4)] == expected
    with pytest.raises(dr.SchemaError, match="keys must match"):
        Mixture([samplers[0], dr.Sampler(store, columns=["obs"])]).sample(4)


def test_a_mixture_that_raises_has_changed_nothing(store):
    store.add_episode(episode(range(9)))
    offline = dr.Sampler(store, selector=dr.Shuffled(), seed=0)
    with pytest.raises(dr.EmptyError):
        Mixture([offline, dr.Sampler(store.table("online"))]).sample(6)
    fresh = dr.Sampler(store, selector=dr.Shuffled(), seed=0)
    assert offline.sample(8)["ids"].tolist() == fresh.sample(8)["ids"].tolist()
    samplers = [dr.Sampler(store, selector=dr.Prioritized()) for _ in range(2)]
    with pytest.raises(KeyError, match="999"):
        Mixture(samplers).update_priorities([0, 1999], [50, 1])
    assert samplers[0].get(range(8))["weights"].tolist() == [1] * 8


def test_a_stored_column_does_not_pass_for_importance_weights(store):
    store.add_episode(episode(range(3)))
    store.table("old").add_episode(episode(range(3), weights=np.float32([7, 7])))
    samplers = [dr.Sampler(store.table("old")), dr.Sampler(store, selector=dr.Prioritized())]
    with pytest.raises(dr.SchemaError, match="weights"):
        Mixture(samplers).sample(4)


@pytest.mark.parametrize("goal", [(1, 2), np.array([1, 2])])
def test_meta_is_compared_as_it_is_stored(store, goal):
    store.add_episode(episode(range(3)), meta={"goal": goal})
    assert select_episodes(store, meta={"goal": goal}).tolist() == [0]


def test_an_infinity_in_an_early_block_is_the_mean(store):
    store.add_episode({"x": np.float32([np.inf, 1, 2])})
    with mock.patch("diskreplay.offline.statistics._VALUES_AT_ONCE", 1):
        assert column_stats(store)["x"].mean == np.inf


def test_a_mixture_joins_nested_columns_by_name(store):
    def sampler(name, obs, **options):
        store.table(name).add_episode({"obs": obs})
        return dr.Sampler(store.table(name), dr.Windows(1), **options)

    first = sampler("first", {"a": ([1], [2]), "b": [3]})
    batch = Mixture([first, sampler("second", {"b": [6], "a": ([4], [5])})]).sample(2)
    columns = *batch["obs"]["a"], batch["obs"]["b"]
    assert np.hstack(columns).tolist() == [[1, 2, 3], [4, 5, 6]]
    parts = [sampler(name, ([1], [2]), columns=["obs/1"]) for name in ("third", "fourth")]
    assert Mixture(parts).sample(2)["obs"][0] is None
    for number, obs in enumerate([{"a": [4], "b": [6]}, {"a": ([4],), "b": [6]}, [7]]):
        with pytest.raises(dr.SchemaError, match=r"'obs/a/\d' has the shape.*is missing in"):
            Mixture([first, sampler(f"other {number}", obs)]).sample(2)


def test_a_failed_mixture_puts_back_the_rows_of_a_sampler_that_it_has_twice(store):
    store.add_episode(episode(range(9)))
    twice, fresh = (dr.Sampler(store, selector=dr.Shuffled(), seed=0) for _ in range(2))
    with pytest.raises(dr.EmptyError, match="In source 2"):
        Mixture([twice, twice, dr.Sampler(store.table("online"))]).sample(6)
    assert twice.sample(8)["ids"].tolist() == fresh.sample(8)["ids"].tolist()


class NamedMixture(Mixture):
    name = None


def test_a_copy_of_a_mixture_keeps_the_attributes_of_a_subclass(store):
    store.add_episode(episode(range(9)))
    store.flush()
    mixture = NamedMixture([dr.Sampler(store), dr.Sampler(store)], [1, 2])
    mixture.name = "demonstrations"
    mixture.sample(1)
    copy = pickle.loads(pickle.dumps(mixture))
    assert (copy.name, copy.sample(1)["sources"].tolist()) == ("demonstrations", [0])


def two_sources(store, name, first, second):
    tables = store.table("first"), store.table("second")
    for table, value in zip(tables, (first, second), strict=True):
        table.add_episode({name: np.full(2, value)})
    return [dr.Sampler(table, dr.Windows(1)) for table in tables]


@pytest.mark.parametrize("other", [np.float32(1), np.uint16(65535), np.True_, np.uint64(1)])
@pytest.mark.parametrize("size", [1, 4])
def test_a_mixture_refuses_columns_that_may_have_other_scales(store, other, size):
    with pytest.raises(dr.SchemaError, match=f"'obs' is uint8 in source 0.* {other.dtype} in"):
        Mixture(two_sources(store, "obs", np.uint8(255), other)).sample(size)


@pytest.mark.parametrize(
    ("name", "first", "second", "dtype"),
    [
        ("obs", np.float32(1), np.float64(2), "f8"),
        ("actions", np.uint8(1), np.int64(2), "i8"),
        ("rewards", np.int8(1), np.float32(2), "f4"),
    ],
)
def test_a_mixture_has_one_dtype_in_every_batch(store, name, first, second, dtype):
    mixture = Mixture(two_sources(store, name, first, second))
    columns = [mixture.sample(1)[name] for _ in range(2)]
    assert [(each.item(), each.dtype) for each in columns] == [(1, dtype), (2, dtype)]


@pytest.mark.parametrize(
    "values",
    [
        np.int64([1_700_000_000, 1_700_000_001]),
        np.int32([1_700_000_000, 1_700_001_280]),
        np.int64([1_700_000_000_000_000_000, 1_700_000_000_033_554_432]),
        np.float32([10_000_000, 10_000_001]),
        np.float64([48.85837009, 48.85837109]),
        np.float64([1e-9, 3e-9]),
    ],
)
def test_normalizing_keeps_small_differences(store, values):
    store.add_episode({"x": values})
    stats = column_stats(store)["x"]
    assert stats.normalize(values).tolist() == pytest.approx([-1, 1])
    restored = stats.denormalize(np.float32([-1, 1]))
    assert restored.tolist() == pytest.approx(values.tolist(), abs=1e-3 * stats.std)


def test_a_small_float64_signal_beside_a_large_one_is_scaled(store):
    store.add_episode({"x": (values := np.array([[0, 0], [1, 1e-7]]))})
    assert column_stats(store)["x"].normalize(values)[1].tolist() == pytest.approx([1, 1])


def test_normalizing_refuses_integers_that_float64_cannot_tell_apart(store):
    store.add_episode({"x": (times := np.int64([2**60, 2**60 + 1]))})
    with pytest.raises(dr.SchemaError, match="Subtract an origin"):
        column_stats(store)["x"].normalize(times)


@pytest.mark.parametrize(
    "parked",
    [
        np.float64([0, 1e-17, 0, -1e-17]),
        np.float32([0, 8.7e-8, 0, -8.7e-8]),
        np.float32([0, 2e-7, 0, -2e-7]),
        np.float32([1.5, 1.5000002, 1.5, 1.4999998]),
    ],
)
def test_a_parked_joint_is_only_shifted(store, parked):
    store.add_episode({"x": np.stack([parked, np.array([-1, 1, -1, 1], parked.dtype)], axis=1)})
    stats, moved = column_stats(store)["x"], [parked[0] + 0.001, 1]
    assert stats.normalize(moved).tolist() == pytest.approx([0.001, 1], abs=1e-6)
    assert stats.denormalize([0.001, 1]).tolist() == pytest.approx(moved, abs=1e-6)
