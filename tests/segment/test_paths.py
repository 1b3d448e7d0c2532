"""Paths such as "obs/state" name a part of a nested column, and no other part is read."""

import json
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.offline import Mixture, column_stats

STEPS = 6
PARTS = ["obs", "obs/state", "obs/cameras", "obs/cameras/top", "obs/hands", "obs/hands/1"]


def robot_episode(start=0):
    values = start + np.arange(STEPS + 1, dtype=np.float32)
    return {
        "obs": {
            "state": values,
            "cameras": {"top": values + 100, "wrist": values + 200},
            "hands": (values + 300, values + 400),
        },
        "actions": {"arm": values[:-1] + 500, "grip": values[:-1] + 600},
        "rewards": np.ones(STEPS),
    }


def flat(tree, path=""):
    """Each array by its path."""
    if not isinstance(tree, dict | tuple):
        return {} if tree is None else {path[1:]: tree.tolist()}
    parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {p: leaf for key, part in parts for p, leaf in flat(part, f"{path}/{key}").items()}


def under(arrays, *names):
    return {p: a for p, a in arrays.items() if any(f"{p}/".startswith(f"{n}/") for n in names)}


@pytest.fixture
def robot(store):
    store.add_episode(robot_episode())
    store.add_episode(robot_episode(10))
    store.flush()
    return store


@given(
    st.lists(st.sampled_from([*PARTS, "actions/grip", "rewards"]), min_size=1, unique=True),
    st.lists(st.sampled_from(["next_obs", "next_obs/cameras/wrist"]), unique=True),
    st.sampled_from([dr.Transitions(n_step=2, frame_stack=2), dr.Windows(3), None]),
)
def test_parts_are_those_of_the_whole(names, next_names, view):
    obs_parts = [name for name in names if name.startswith("obs")]
    next_parts = [name for name in next_names if name != "next_obs"]
    if "next_obs" in next_names or isinstance(view, dr.Transitions):
        bare = ["next_obs"] if "next_obs" in next_names else []
        next_parts += [f"next_{name}" for name in obs_parts] or bare
    with tempfile.TemporaryDirectory() as folder, dr.open(folder, "a") as store:
        store.add_episode(robot_episode())

        def read(columns):
            if view is None:
                return flat(store.episode(0, columns))
            return flat(dr.Sampler(store, view, columns=columns).get(np.arange(STEPS)))

        whole, found = read(["obs", "next_obs", "actions", "rewards"]), read(names + next_names)
    own_keys = ["ids", "discounts", "mask", "timesteps"]
    assert found == under(whole, *names, *next_parts, *own_keys)


def test_a_tuple_keeps_the_places_of_its_members(robot):
    hands = robot.episode(0, ["obs/hands/1"])["obs"]["hands"]
    assert (hands[0], hands[1].tolist()) == (None, list(range(400, 406)))
    samplers = [dr.Sampler(robot, columns=["obs/hands/1"]) for _ in range(2)]
    hands = Mixture(samplers).sample(4)["next_obs"]["hands"]
    assert (hands[0], hands[1].shape) == (None, (4,))
    with pytest.raises(dr.SchemaError, match="'obs/hands/0' is missing in source 0"):
        Mixture([samplers[0], dr.Sampler(robot, columns=["obs/hands"])]).sample(4)


def test_a_parts_offsets_win_over_those_of_its_column(robot):
    offsets = {"obs/cameras/top": [0], "obs": [-1, 0], "next_obs/state": [1], "actions/arm": [2]}
    view = dr.Windows(3, pad="right", offsets=offsets)
    columns = ["obs/state", "obs/cameras", "next_obs", "actions"]
    batch = flat(dr.Sampler(robot, view, columns=columns).get([1]))
    assert under(batch, "obs", "next_obs", "actions") == {
        "obs/state": [[0, 1]],
        "obs/cameras/top": [[101]],
        "obs/cameras/wrist": [[200, 201]],
        "next_obs/state": [[3]],
        "next_obs/cameras/top": [[102, 103, 104]],
        "next_obs/cameras/wrist": [[202, 203, 204]],
        "actions/arm": [[503]],
        "actions/grip": [[601, 602, 603]],
    }


@pytest.mark.parametrize(
    "read",
    [
        lambda store: dr.Sampler(store, columns=["obs/state"]).sample(8),
        lambda store: dr.Sampler(store, dr.Windows(2), columns=["obs/state", "next_obs"]).sample(8),
        lambda store: store.episode(0, ["obs/state", "next_obs"]),
        lambda store: column_stats(store, ["obs/state"]),
    ],
)
def test_no_other_part_is_read(path, read):
    camera = np.random.default_rng(0).integers(256, size=(9, 64, 64), dtype=np.uint8)
    with dr.open(path, "a") as store:
        store.add_episode({"obs": {"state": np.arange(9), "camera": camera}, "actions": range(8)})
    with dr.open(path, cache=0) as store:
        assert list(read(store)["obs"]) == ["state"]
        assert 0 < store.stats()["bytes_read"] < camera[0].nbytes


def test_statistics_of_a_part_are_nested(robot):
    found = column_stats(robot, ["obs/cameras/top", "actions/arm"])
    assert (found["obs"]["cameras"]["top"].max, found["actions"]["arm"].min) == (115, 500)
    assert (list(found["obs"]), list(found["obs"]["cameras"])) == (["cameras"], ["top"])


def test_keys_with_slashes_go_by_the_name_that_info_prints(store):
    store.add_episode({"obs": {"walker/joints": [1], "walker": {"joints": [2]}}, "a/b": [3]})
    names = list(store.stats()["columns"])
    assert names == ["obs/walker%2Fjoints", "obs/walker/joints", "a%2Fb"]
    assert [json.dumps(flat(store.episode(0, [name]))) for name in (*names, "a/b")] == [
        '{"obs/walker/joints": [1]}',
        '{"obs/walker/joints": [2]}',
        *['{"a/b": [3]}'] * 2,
    ]


@pytest.mark.parametrize("name", ["obs/stat", "obs/", "obs/hands/2", "obs/state/0", "state"])
def test_an_unknown_path_is_told_the_known_ones(robot, name):
    for read in (
        lambda: dr.Sampler(robot, columns=[name]),
        lambda: dr.Sampler(robot, dr.Windows(2, offsets={name: [0]})),
        lambda: robot.episode(0, [name]),
        lambda: column_stats(robot, [name]),
    ):
        with pytest.raises(dr.SchemaError, match=f"'{name}'. Choose from .*'obs/cameras/top'"):
            read()


def test_a_part_of_a_lookalike_is_refused_as_its_column_is(store):
    store.add_episode({"obs": [0, 1], "rewards": [1, 1], "next_state": {"x": [1, 2]}})
    with pytest.raises(dr.SchemaError, match=r"'next_state/x' would be.*columns=\['obs'\]"):
        dr.Sampler(store, dr.Transitions(n_step=2), columns=["obs", "next_state/x"])
