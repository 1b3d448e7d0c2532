"""What 1.1 added to the format stays readable, works together, and is refused by 1.0."""

import io
import json
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.offline import Mixture
from tests.format1 import contents, features, stock_reader
from tests.format1.features import LENGTH, level
from tests.helpers import ROOT, files, unavailable

LIVE = [(n, t) for n in range(4) for t in range(LENGTH)][1:]


@pytest.fixture(scope="module", params=["as released", "as written now"])
def original(request, tmp_path_factory):
    if request.param == "as released":
        return contents.FOLDER / "released-1.1"
    features.write(folder := tmp_path_factory.mktemp("features"))
    return folder


def check_obs(obs, levels):
    assert np.array_equal(obs["level"], levels)
    assert np.array_equal(obs["doubled"], 2 * np.array(levels))
    for name in ("video", "photo"):
        pixels = np.reshape(obs[name], (np.size(levels), -1))
        assert np.abs(pixels - np.reshape(levels, (-1, 1))).max() <= 3


def check_store(store):
    sampler = dr.Sampler(store, extras=["meta/number", "meta/task", "timesteps"])
    batch = sampler.get(sampler.ids())
    numbers, times = batch["meta"]["number"], batch["timesteps"]
    assert sorted(zip(numbers, times, strict=True)) == LIVE
    check_obs(batch["obs"], level(numbers, times))
    check_obs(batch["next_obs"], level(numbers, times + 1))
    assert (batch["rewards"] == level(numbers, times)).all()
    assert list(map(len, batch["blob"])) == times.tolist()
    assert batch["meta"]["task"].tolist() == [("lift", "push")[n % 2] for n in numbers]
    assert (store.attrs, "mistake" in batch) == ({"fps": 30}, False)


def test_it_is_read_whole_and_left_as_it_is(original):
    before = files(original)
    assert dr.verify(original / "store", deep=True)["ok"]
    with dr.open(original / "store") as store:
        check_store(store)
        across = dr.Sampler(store, dr.Windows(LENGTH + 1, across_episodes=True), seed=0)
        levels = across.sample(99)["obs"]["level"]
        assert set(levels[:, -1] - levels[:, 0]) == {level(2, 0) - level(0, 0)}
        saved = dr.saved_priorities(store)["run"]
        assert (saved["priorities"] == dr.Sampler(store).get(saved["ids"])["rewards"]).all()
        saved = json.loads((original / "sampler.json").read_text())
        sampler = dr.Sampler(store, features.GOALS, features.BALANCED)
        sampler.load_state_dict(saved["state"])
        batch = sampler.sample(20)
        assert batch["ids"].tolist() == saved["ids"]
        check_obs(batch["goal"], saved["goals"])
    with dr.open(original / "store", version="recorded") as store:
        assert not store.episodes()["return"].any()
    assert files(original) == before


def test_a_copy_is_merged_and_its_limiter_goes_on(original, path):
    shutil.copytree(original / "store", path)
    dr.compact(path)
    dr.gc(path, grace=0)
    with dr.open(path, "a") as store:
        check_store(store)
        limiter = features.limiter_of(store)
        for _ in range(10):  # The target of 38 and the slack of 8, less the 4 of the first run.
            limiter.wait_to_sample(4, timeout=0)
        with pytest.raises(TimeoutError):
            limiter.wait_to_sample(4, timeout=0)


def test_the_page_on_the_format_is_enough_to_read_it(original):
    path = original / "store"
    index = stock_reader.index_of(path)
    assert {*index["read_features"], *index["write_features"]} == stock_reader.FEATURES
    episodes = stock_reader.episodes_of(path, index["tables"]["default"]).values()
    steps = [(each["meta"], step) for each in episodes for step in each["steps"]]
    priorities = stock_reader.priorities_of(path, "run", "default")
    assert sorted((meta["number"], len(step["blob"])) for meta, step in steps) == LIVE
    for meta, step in steps:
        number, t = meta["number"], len(step["blob"])
        check_obs(step["obs"], level(number, t))
        check_obs(step["next_obs"], level(number, t + 1))
        assert step["rewards"] == priorities[step["id"]] == level(number, t)
        assert meta["task"] == ("lift", "push")[number % 2]


def test_the_features_work_together(location):
    features.write_store(location)
    with dr.open(location, "a") as store:
        check_store(store)
        samplers = [
            dr.Sampler(store, features.GOALS, selector, extras=["meta/task"], seed=0)
            for selector in (features.BALANCED, dr.Prioritized(name="run", alpha=0))
        ]
        mixture = Mixture(samplers)
        batch = mixture.sample(4000)
        mixture.update_priorities(batch["ids"], batch["rewards"])
        check_obs(batch["goal"], batch["goal"]["level"])
        is_later = batch["goal_distance"] > 0
        ahead = batch["goal"]["level"] - batch["obs"]["level"]
        assert (ahead == 7 * batch["goal_distance"])[is_later].all()
        share = (batch["meta"]["task"] == "push").mean()
        assert share == pytest.approx((3 / 4 + 10 / 19) / 2, abs=0.03)
        store.restore("recorded")
        batch = dr.Sampler(store, features.GOALS).sample(9)
        assert ("doubled" in batch["goal"], batch["rewards"].any()) == (False, False)
        store.restore("curated")
        check_store(store)
        check_obs(batch := mixture.sample(9)["goal"], batch["level"])


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """Gives what some code prints there."""
    command = ["git", "archive", "b2c8e55", "diskreplay"]
    if (archive := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode:
        unavailable("this checkout lacks the first release's commit")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder := tmp_path_factory.mktemp("release"), filter="data")
    prelude = """
import os, sys, diskreplay as dr
assert dr.__version__ == "1.0.0"
vars(os).setdefault("RWF_NOWAIT", 0)  # That release needs it, and conda's Python lacks it.
"""
    return lambda code, *paths: subprocess.check_output(
        [sys.executable, "-c", prelude + code, *paths], cwd=folder, text=True
    ).splitlines()


def test_the_first_release_refuses_each_feature_by_name(first_release, tmp_path):
    frames = np.zeros((1, 16, 16), np.uint8)
    changes = {
        "bytes": lambda store: store.table("b").add_episode({"x": [b"a"]}),
        "h264": lambda store: store.table("b", codecs={"x": dr.Video()}).add_episode({"x": frames}),
        "jpeg": lambda store: store.table("b", codecs={"x": dr.Jpeg()}).add_episode({"x": frames}),
        "columns": lambda store: store.add_column("y", lambda own: own["x"]),
        "labels": lambda store: store.update_meta(0, {"a": 1}),
        "counting": lambda store: features.limiter_of(store).wait_to_add(),
        "restore": lambda store: (store.tag("a"), store.restore("a")),
    }
    assert changes.keys() == stock_reader.FEATURES
    for name, change in changes.items():
        with dr.open(tmp_path / name, "a") as store:
            for _ in range(2):
                store.add_episode({"x": [1]})
                store.flush()
            change(store)
    code = """
for path in sys.argv[1:]:
    for call in (
        lambda p: dr.open(p).episode(0)["x"],
        lambda p: dr.open(p, "a"),
        dr.compact,
        lambda p: dr.gc(p, grace=0),
    ):
        try:
            print(call(path))
        except dr.DiskReplayError as error:
            print(str(error).split("lacks: ")[1].split(".")[0])
"""
    before = files(tmp_path)
    printed = first_release(code, *(tmp_path / name for name in changes))
    for name in changes:
        read = "[1]" if name in ("counting", "restore") else repr(name)
        assert [printed.pop(0) for _ in range(4)] == [read, *[repr(name)] * 3]
    after = files(tmp_path)
    assert before.items() <= after.items()
    # Its merge is refused only at the commit, which leaves a file for the next collection.
    assert {file.parent.name for file in after.keys() - before} <= {"segments"}


def test_the_first_release_reads_and_goes_on_with_a_plain_store(first_release, store, path):
    for t in range(4):
        store.add_vector_step({"obs": [t, 9], "next_obs": [t + 1, 9], "terminateds": [t == 1] * 2})
        store.flush()
    store.update_attrs({"fps": 30})
    code = """
with dr.open(sys.argv[1], "a") as store:
    print(sorted(store.episode(n)["next_obs"].tolist() for n in store.episodes()["id"]))
    store.add_episode({"obs": [7, 8], "terminateds": [True]})
dr.compact(sys.argv[1])
"""
    assert first_release(code, path) == ["[[1, 2], [3, 4], [9, 9], [9, 9]]"]
    store.refresh()
    assert (len(store), store.attrs, dr.verify(path, deep=True)["ok"]) == (9, {"fps": 30}, True)


def test_the_first_release_reads_the_steps_but_refuses_newer_priorities(first_release, store, path):
    store.add_episode({"obs": [1, 2]})
    store.flush()
    with dr.Sampler(store, selector=dr.Prioritized(name="run")) as sampler:
        sampler.update_priorities(sampler.ids(), [3])
    code = """
store = dr.open(sys.argv[1])
print(store.episode(0)["obs"])
try:
    dr.Sampler(store, selector=dr.Prioritized(name="run"))
except dr.DiskReplayError as error:
    print("needs a newer diskreplay" in str(error))
"""
    before = files(path)
    assert (first_release(code, path), files(path)) == (["[1 2]", "True"], before)
