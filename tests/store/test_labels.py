"""`update_meta`, `diskreplay label`, and the meta of streams."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest

import diskreplay as dr
from diskreplay.integrations.gymnasium import Recorder, VectorRecorder
from diskreplay.offline import select_episodes
from tests import cli
from tests.helpers import episode, files, newest_index, rows


@pytest.fixture
def filled(store):
    for number in range(3):
        store.add_episode(episode(range(number + 2)), {"seed": number})
    store.flush()
    return store


def metas(store):
    return store.episodes()["meta"].tolist()


def test_entries_merge_for_all_or_for_each(location):
    with dr.open(location, "a") as store:
        ids = [store.add_episode(episode([0, 1]), {"seed": n}) for n in range(3)]
        store.tag("before")
        store.update_meta(ids[:2], {"good": True, "seed": None, "marks": [1]})
        store.update_meta(ids[1:], [{"score": np.float32(0.5)}, {"good": False}])
        store.update_meta(ids[0], {"by": "é"})
        metas(store)[0]["marks"].append(2)
        common = {"good": True, "seed": None, "marks": [1]}
        expected = [common | {"by": "é"}, common | {"score": 0.5}, {"seed": 2, "good": False}]
        assert metas(store) == metas(pickle.loads(pickle.dumps(store))) == expected
    dr.compact(location)
    dr.gc(location, grace=0)
    with dr.open(location) as store, dr.open(location, version="before") as old:
        assert select_episodes(store, meta={"good": True}).tolist() == ids[:2]
        assert metas(old) == [{"seed": n} for n in range(3)]


@pytest.mark.parametrize(
    ("ids", "entries", "told"),
    [
        ([0, 9], {"a": 1}, "no live episode with id 9"),
        ([0], "good", "must be a dict"),
        ([0, 1], [{"a": 1}], "2 ids, but 1"),
        ([0], [5], "must be a dict"),
        ([0], {"a": object()}, "JSON"),
    ],
)
def test_a_bad_update_changes_nothing(filled, path, ids, entries, told):
    before = files(path)
    with pytest.raises(dr.DiskReplayError, match=told):
        filled.update_meta(ids, entries)
    assert files(path) == before


def test_a_label_outlasts_the_rest_of_an_open_episode(store, path):
    with dr.open(path, "a") as collector:
        collector.begin_episode({"task": "push"}, "arm")
        collector.add(rows([0, 1]), "arm")
        collector.flush()
        store.refresh()
        store.update_meta(store.episodes()["id"], {"task": "pull"})
        collector.add(rows([1, 2], end="terminateds"), "arm")
        collector.add(rows([5, 6]), "arm")
        assert metas(collector)[1] == {}
    dr.compact(path)
    store.refresh()
    assert metas(store) == [{"task": "pull"}, {}]


@pytest.mark.heavy
def test_many_labels_do_not_grow_later_commits(store, path):
    count = 100_000
    store.add({"x": np.zeros(count, np.uint8), "terminateds": np.ones(count, bool)})
    ids = store.episodes()["id"]
    store.update_meta(ids, [{"score": n} for n in range(count)])
    for number in range(40):
        store.update_meta(ids[number::100][:50], {"round": number})
    store.update_attrs({})
    assert max((path / "index").iterdir()).stat().st_size < 2000
    assert len(newest_index(path)["tables"]["default"]["labels"]) <= 3
    assert sum(len(each) for each in files(path / "labels").values()) < 4_000_000
    assert metas(store)[4939:4941] == [{"score": 4939, "round": 39}, {"score": 4940}]


def test_the_labels_of_evicted_episodes_go(path):
    with dr.open(path, "a", capacity=5) as store:
        for _ in range(60):
            store.update_meta(store.add_episode(episode([0, 1])), {"text": "x" * 2000})
    dr.gc(path, grace=0)
    assert sum(map(len, files(path / "labels").values())) < 5000


def test_handles_that_label_at_once_lose_nothing(filled, path):
    def label(name):
        with dr.open(path, "a", grace=0) as store:
            for number in range(10):
                store.update_meta([number % 3], {f"{name}{number}": 1})

    with ThreadPoolExecutor() as pool:
        list(pool.map(label, "abc"))
    filled.refresh()
    assert sum(map(len, metas(filled))) == 3 + 30


def test_a_reader_that_stays_keeps_its_labels(filled, path):
    filled.update_meta([0], {"a": 1})
    with dr.open(path) as reader:
        filled.update_meta([0], {"a": 2})
        dr.gc(path, grace=0)
        assert metas(reader)[0]["a"] == 1


def test_damaged_labels_are_named_and_set_aside(filled, path):
    filled.update_meta([0], {"a": 1})
    (file,) = (path / "labels").iterdir()
    file.write_bytes(file.read_bytes().replace(b'"a":1', b'"a":2'))
    with pytest.raises(dr.CorruptionError, match=file.name), dr.open(path) as store:
        store.episodes()
    assert [each["file"] for each in dr.verify(path)["damage"]] == [f"labels/{file.name}"]
    dr.repair(path, apply=True)
    with dr.open(path) as store:
        assert metas(store) == [{"seed": n} for n in range(3)]


def test_a_lost_index_is_rebuilt_with_the_labels(filled, path):
    for number in range(12):
        filled.update_meta([0], {"a": number})
    for file in [*path.glob("index/*"), *path.glob("head/*")]:
        file.unlink()
    dr.repair(path, apply=True, guess=True)
    with dr.open(path) as store:
        assert metas(store)[0] == {"seed": 0, "a": 11}
    assert newest_index(path)["read_features"] == ["labels"]


def test_the_command(filled, path):
    assert "Would label 3" in cli.run("label", path, "--all", "--set", "a=1", "--dry-run")
    assert cli.facts("label", path, 0, 2, "--set=a=1", "--set", "by=Zoë")["episodes"] == [0, 2]
    cli.run("label", path, "--min-length", 2, "--meta", "a=1", "--set", 'a="1"')
    assert "--all" in cli.run("label", path, "--set", "a=2", status=2)
    assert "id 7" in cli.run("label", path, 1, 7, "--set", "a=2", status=2)
    filled.refresh()
    assert [meta.get("a") for meta in metas(filled)] == [1, None, "1"]
    assert metas(filled)[0]["by"] == "Zoë"


def test_recorders_give_each_episode_their_meta(store):
    env = Recorder(gym.make("CartPole-v1", max_episode_steps=2), store, meta={"policy": "a"})
    for policy in "bc":
        env.reset()
        env.meta["policy"] = policy
        env.step(0)
    envs = gym.make_vec("CartPole-v1", 2, "sync", max_episode_steps=2)
    (envs := VectorRecorder(envs, store, meta={"policy": "d"})).reset()
    for _ in range(4):
        envs.step(np.zeros(2, int))
    assert [meta["policy"] for meta in metas(store)] == list("abdddd")


def test_an_open_episode_keeps_its_label_while_it_has_no_live_step(path):
    with dr.open(path, "a", capacity=4) as store:
        store.add(rows([0, 1]), "slow")
        store.update_meta(0, {"bad": True})
        for _ in range(3):
            store.update_meta(store.add_episode(episode(range(5))), {"other": 1})
        store.add(rows([1, 2]), "slow")
        assert metas(store) == [{"other": 1}, {"bad": True}]
