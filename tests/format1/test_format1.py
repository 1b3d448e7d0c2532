"""Stores of format 1 open whole and go on, and docs/format.md is enough to read them."""

import json
import pickle
import shutil

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import rllib
from diskreplay._util import nested
from tests.format1 import contents, stock_reader
from tests.format1.write import write
from tests.helpers import ROOT, files

RING = {0: [2, 3, 4, 5], 1: [101, 102, 103, 104, 105]}


@pytest.fixture(scope="module", params=["as released", "as written now"])
def original(request, tmp_path_factory):
    if request.param == "as released":
        return contents.FOLDER / "released"
    write(folder := tmp_path_factory.mktemp("format"))
    return folder


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def plain(columns):
    return nested.mapped(lambda leaf: (leaf.dtype, leaf.tolist()), dict(columns))


def as_steps(columns):
    lists = nested.mapped(np.ndarray.tolist, columns)
    return [nested.rows_of(lists, t) for t in range(len(next(nested.leaves(columns))))]


def check_robot(store, numbers):
    listed = store.episodes()
    assert listed["meta"].tolist() == [{"number": number} for number in numbers]
    for episode_id, number in zip(listed["id"], numbers, strict=True):
        assert plain(store.episode(episode_id)) == plain(contents.robot(number))


def test_the_store_is_read_whole_and_left_as_it_is(original):
    before = files(original)
    assert dr.verify(original / "store", deep=True)["ok"]
    with dr.open(original / "store", table="robot", version="before") as store:
        check_robot(store, range(6))
    with dr.open(original / "store", table="robot") as store:
        check_robot(store, [0, 2, 3, 4, 5])
        assert plain(store.table("numbers").episode(0)) == plain(contents.numbers())
        ring = store.table("ring")
        assert {n: ring.episode(n)["obs"].tolist() for n in RING} == RING
        assert ring.episode(1)["next_obs"].tolist() == [102, 103, 104, 105, 106]
        listed = ring.episodes()
        assert sorted(zip(listed["id"], listed["finished"], listed["return"], strict=True)) == [
            (0, True, 6),
            (1, False, 6),
        ]
        saved = dr.saved_priorities(ring)["Run 1"]
        assert saved["priorities"].tolist() == dr.Sampler(ring).get(saved["ids"])["obs"].tolist()
        assert (ring.capacity, len(saved["ids"])) == (9, 9)
    assert files(original) == before


def test_a_copy_is_appended_to_merged_and_collected(copy):
    with dr.open(copy / "store", "a", table="robot") as store:
        store.add_episode(contents.robot(6), {"number": 6})
        store.table("ring").add_step(contents.ring_step(2, 0))
    dr.compact(copy / "store")
    dr.gc(copy / "store", grace=0)
    assert dr.verify(copy / "store", deep=True)["ok"]
    with dr.open(copy / "store", table="robot") as store:
        check_robot(store, [0, 2, 3, 4, 5, 6])
        selector = dr.Prioritized(alpha=1, beta=1, eps=0, name="Run 1")
        sampler = dr.Sampler(store.table("ring"), selector=selector)
        batch = sampler.get(sampler.ids())
    assert batch["obs"].tolist() == [2, 102, 3, 103, 4, 104, 5, 105, 200]
    assert batch["weights"] == pytest.approx(2 / np.minimum(batch["obs"], 105))
    with dr.open(copy / "store", table="robot", version="before") as store:
        check_robot(store, range(6))


def test_the_rllib_buffers_go_on(copy):
    with rllib.PrioritizedReplayBuffer(path=copy / "store") as buffer:
        assert list(map(plain, buffer)) == [plain(contents.item(n)) for n in (1, 2)]
        buffer.add(contents.item(3), 4.0)
        batch = buffer.sample(200, beta=1)
        assert set(zip(batch["batch_indexes"], batch["weights"], strict=True)) == {(2, 0.5), (3, 1)}
        assert buffer.stats()["added_count"] == 12
    with rllib.LocalReplayBuffer(path=copy / "lockstep") as buffer:
        first, second = buffer.replay_buffers["__all__"]
        assert (first["a"]["obs"], first["b/2"]["obs"], second["a"]["obs"]) == ([1], [3], [2])
        assert (buffer.num_added, "b/2" in second) == (2, False)
    with rllib.SegmentationBuffer(path=copy / "segmentation") as buffer:
        buffer.add(contents.fragment(2, 6, True))
        assert [episode["obs"].tolist() for episode in buffer] == [[0, 1], [5, 6]]


def test_saved_states_load(original):
    with rllib.PrioritizedReplayBuffer(6) as buffer:
        buffer.set_state(pickle.loads((original / "buffer.pickle").read_bytes()))
        assert list(map(plain, buffer)) == [plain(contents.item(n)) for n in (1, 2)]
        assert sorted(buffer.get_state()["priorities"]) == [2, 8]
    saved = json.loads((original / "sampler.json").read_text())
    with dr.open(original / "store", table="ring") as store:
        sampler = dr.Sampler(store, selector=dr.Shuffled())
        sampler.load_state_dict(saved["state"])
        assert sorted([*saved["drawn"], *sampler.sample(5)["obs"]]) == RING[0] + RING[1]


def test_json_and_stock_zarr_read_the_same(original):
    store = original / "store"

    def read(table, tag=None):
        return stock_reader.episodes_of(store, stock_reader.index_of(store, tag)["tables"][table])

    def without_ids(episode):
        return [{n: value for n, value in step.items() if n != "id"} for step in episode["steps"]]

    for tag, numbers in ((None, [0, 2, 3, 4, 5]), ("before", range(6))):
        episodes = read("robot", tag)
        assert [each["meta"]["number"] for each in episodes.values()] == list(numbers)
        for number, episode in episodes.items():
            expected = as_steps(contents.robot(number))
            if number == 3:
                for t, step in enumerate(expected[:-1]):
                    step["next_obs"] = expected[t + 1]["obs"]
            assert (without_ids(episode), episode["end"]) == (expected, 2 - number % 2)
    assert without_ids(read("numbers")[0]) == as_steps(contents.numbers())
    ring, priorities = read("ring"), stock_reader.priorities_of(store, "Run 1", "ring")
    for number, episode in ring.items():
        found = [(s["obs"], s["next_obs"], priorities[s["id"]]) for s in episode["steps"]]
        assert found == [(obs, obs + 1, obs) for obs in RING[number]]
    assert {n: (each["end"], each["reward_sum"]) for n, each in ring.items()} == {
        0: (1, 6),
        1: (0, 6),
    }
    for table, name in (("default", "obs"), ("default/sequences", "state_in_0")):
        found = {n: [step[name] for step in each["steps"]] for n, each in read(table).items()}
        assert found == {n: contents.item(n)[name].tolist() for n in (1, 2)}


def test_the_page_on_the_format_names_every_key(original):
    store, text = original / "store", (ROOT / "docs/format.md").read_text()
    index = stock_reader.index_of(store)
    robot = index["tables"]["robot"]
    segments = list(stock_reader.segments_of(store, robot))
    assert any("page" in entry for entry in robot["segments"])
    assert any(entry["dead"] for entry in segments)
    keys = [*index, *robot, *segments[0], *segments[0]["files"][0], *robot["schema"]["rewards"]]
    assert [key for key in keys if f"`{key}`" not in text and f'"{key}"' not in text] == []


def test_replaced_columns_and_labels_are_read_by_the_page_on_the_format(store, path):
    for first in (0, 10):
        store.add_episode({"obs": {"x": first + np.arange(3)}, "rewards": [1, 1]}, {"a": 1})
        store.flush()
    store.add_column("rewards", lambda own: own["obs"]["x"] + 0.5, replace=True)
    for factor in (2, 3):
        store.add_column(
            "obs/y",
            lambda own, n=factor: n * (own["obs"]["x"][0] + np.arange(3)),
            replace=factor > 2,
        )
    store.update_meta([1], {"b": 2})
    index = stock_reader.index_of(path)
    assert index["read_features"] == ["columns", "labels"]
    last = stock_reader.episodes_of(path, index["tables"]["default"])[1]
    assert (last["meta"], last["reward_sum"]) == ({"a": 1, "b": 2}, 22)
    assert [(step["rewards"], step["next_obs"]) for step in last["steps"]] == [
        (10.5, {"x": 11, "y": 33}),
        (11.5, {"x": 12, "y": 36}),
    ]
