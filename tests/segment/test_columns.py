"""Whatever is added comes back exactly."""

import enum
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import diskreplay as dr
from diskreplay.segment import codecs
from tests.helpers import IS_NUMPY_1, everything, stock_zarr_arrays

dtypes = st.sampled_from(
    ["?", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16", ">i4", ">f8"]
)
texts = st.text(st.characters(exclude_categories=[]), max_size=8)
keys = texts | st.sampled_from(["..", "a/b", "zarr.json", "c", "__x", "A", "a", "%", "0"])


def leaves(count):
    shapes = st.sampled_from([(), (1,), (3,), (2, 2), (200,)]).map(lambda shape: (count, *shape))
    text = st.lists(texts, min_size=count, max_size=count).map(lambda t: np.array(t, object))
    return arrays.arrays(dtypes, shapes) | text


def trees(count):
    def branches(children):
        return st.dictionaries(keys, children, min_size=1, max_size=3) | st.tuples(
            children, children
        )

    return st.recursive(leaves(count), branches, max_leaves=4)


def flat(tree, path=()):
    if isinstance(tree, np.ndarray):
        native = tree.astype(tree.dtype.newbyteorder("="))
        content = tree.tolist() if tree.dtype == object else native.tobytes()
        return {path: (native.dtype, tree.shape, content)}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {k: leaf for key, child in items for k, leaf in flat(child, (*path, key)).items()}


@given(st.integers(1, 9).flatmap(lambda n: st.fixed_dictionaries({"obs": trees(n), "x": trees(n)})))
def test_any_nesting_names_and_dtypes_come_back_bit_for_bit(columns):
    with tempfile.TemporaryDirectory() as folder:
        with dr.open(Path(folder) / "store", "a") as store:
            episode_id = store.add_episode(columns)
            assert flat(store.episode(episode_id)) == flat(columns)
        with dr.open(store.path) as store:
            assert flat(store.episode(episode_id)) == flat(columns)
            batch = everything(dr.Sampler(store, dr.Windows(99, pad="right")))
            assert flat(batch["x"]).keys() == flat(columns["x"]).keys()
        assert [file.name for file in Path(folder).iterdir()] == ["store"]
        (by_zarr,) = stock_zarr_arrays(store.path)
        found = [a for name, a in by_zarr.items() if name.startswith("steps/")]
        assert len(found) == len(flat(columns))
        numeric = [(a.dtype, a.shape, a.tobytes()) for a in found if a.dtype.kind in "biufc"]
        assert set(numeric) == {leaf for leaf in flat(columns).values() if leaf[0].kind != "O"}


def test_nested_observations_are_stacked_and_followed_alike(store):
    obs = {"wrist": np.arange(8).reshape(4, 2), "goal": (["a", "b", "c", "d"], np.arange(4.0))}
    store.add_episode({"obs": obs, "actions": [0, 1, 2]})
    batch = everything(dr.Sampler(store, dr.Transitions(frame_stack=2)))
    assert batch["obs"]["wrist"].shape == (3, 2, 2)
    assert batch["obs"]["goal"][0].tolist() == [["a", "a"], ["a", "b"], ["b", "c"]]
    assert batch["next_obs"]["goal"][1].tolist() == [[0, 1], [1, 2], [2, 3]]


def test_infos_keep_their_changing_keys(store):
    infos = [
        {},
        {"lives": 3, "nested": {"a": [1, None]}},
        {"x": np.float32(0.5), "v": np.arange(2)},
    ]
    expected = [{}, {"lives": 3, "nested": {"a": [1, None]}}, {"x": 0.5, "v": [0, 1]}]
    episode_id = store.add_episode({"infos": infos}, meta={"seed": np.int64(4), "é": "\x1b"})
    for _ in ("buffered", "committed", "cached"):
        found = store.episode(episode_id)["infos"]
        assert (found.dtype, found.tolist()) == (object, expected)
        assert store.episodes()["meta"].tolist() == [{"seed": 4, "é": "\x1b"}]
        found[1]["lives"] = 0
        store.flush()
    window = everything(dr.Sampler(store, dr.Windows(3)))["infos"][1]
    assert window.tolist() == [{}, *expected[:2]]


def test_the_first_add_fixes_the_dtypes(store):
    floats = {"x": 0.5, "obs": 0.5, "actions": np.float64(1)}
    store.add_step(floats | {"n": 1, "rewards": 1, "terminateds": False})
    assert [spec.dtype for spec in store.schema.values()] == ["f8", "f4", "f8", "i8", "f4", "?"]


def test_names_that_are_members_of_an_enum_are_stored_as_their_values(path):
    names = enum.Enum("Names", {"ARM": "arm", "STATE": "state"}, type=str)
    with dr.open(path, "a", table=names.ARM) as store:
        store.add_episode({names.STATE: {names.ARM: [1]}})
        store.add_episode({names.STATE: {names.ARM: [2]}})
        with pytest.raises(dr.DiskReplayError, match="two halves"):
            store.table("other").add_episode({"\ud83d\ude00": [1]})
    with dr.open(path, table="arm") as store:
        assert everything(dr.Sampler(store))["state"]["arm"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("dtype", "value", "fits"),
    [
        ("f4", np.float64(0.1), True),
        ("f4", np.nan, True),
        ("f4", 3, True),
        ("u1", 255, True),
        ("?", 1, True),
        ("i8", True, True),
        ("f4", 1e300, False),
        ("f4", 2**24 + 1, False),
        ("u1", 256, False),
        ("u1", -1, False),
        ("i8", 2**63, False),
        ("i8", 2**70, False),
        ("i8", 0.5, False),
        ("?", 2, False),
        ("?", 0.5, False),
        ("f4", 1j, False),
        ("f4", "1", False),
        ("f4", None, False),
    ],
)
@pytest.mark.parametrize("one_step", [True, False])
def test_later_values_are_cast_only_if_they_keep_their_meaning(store, dtype, value, fits, one_step):
    store.add({"x": np.zeros(1, dtype), "terminateds": [False]})

    def add():
        if one_step:
            store.add_step({"x": value, "terminateds": False})
        else:
            store.add({"x": [value], "terminateds": [False]})

    if fits:
        add()
    else:
        with pytest.raises(dr.SchemaError, match="'x'"):
            add()
    expected = np.array([0, value] if fits else [0], dtype)
    assert store.episode(0)["x"].tobytes() == expected.tobytes()


def test_input_is_copied(store):
    obs = np.zeros((1, 2))
    columns = {"obs": obs, "next_obs": obs, "terminateds": np.array([True])}
    for value, add in enumerate([store.add, store.add_episode, store.add_vector_step]):
        obs[:] = value
        add(columns)
    obs[:] = 3
    store.add_step({name: column[0] for name, column in columns.items()})
    obs[:] = -1
    store.flush()
    assert everything(dr.Sampler(store))["next_obs"][:, 0].tolist() == [0, 1, 2, 3]


def test_a_next_observation_that_differs_in_one_bit_comes_back(store):
    columns = {"obs": np.float32([np.nan, np.nan, 0.0]), "next_obs": np.float32([np.nan, -0.0, 1])}
    store.add(columns | {"terminateds": [False] * 3})
    assert store.episodes()["length"].tolist() == [2, 1]
    assert everything(dr.Sampler(store))["next_obs"].tobytes() == columns["next_obs"].tobytes()


@pytest.mark.parametrize("cache", [0, "3MB", None])
def test_large_reads_that_are_decoded_in_threads(path, cache):
    frames = np.random.default_rng(0).integers(4, size=(1500, 64, 64), dtype=np.uint8)
    with dr.open(path, "a", cache=cache) as store:
        sampler = dr.Sampler(store, seed=0)
        for part in np.array_split(np.arange(1500), [10, 100, 700]):
            store.add_episode({"frames": frames[part], "place": part})
            store.flush()
            for count in (20, 500, 3000):
                batch = sampler.sample(count)
                assert np.array_equal(batch["frames"], frames[batch["place"]])


@pytest.mark.skipif(IS_NUMPY_1, reason="an array of NumPy 1 has at most 32 axes")
def test_a_column_has_at_most_32_axes_a_step(store):
    with pytest.raises(dr.SchemaError, match="33 axes"):
        store.add_episode({"x": np.ones((2, *[1] * 33))})
    store.add_episode({"x": np.ones((2, *[1] * 32))})
    assert dr.Sampler(store).sample(3)["x"].shape == (3, *[1] * 32)


@pytest.mark.parametrize("missing", [0, 1, 7, 9])
def test_a_sound_chunk_that_is_too_short_is_damage(missing):
    data, out = bytes([0xA7] * 16), np.empty(16, np.uint8)
    encoded = zstandard.compress(data[missing:])
    if missing:
        with pytest.raises(ValueError, match="fewer rows"):
            codecs._decompress(encoded, out)
    else:
        codecs._decompress(encoded, out)
        assert out.tobytes() == data
