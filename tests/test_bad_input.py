"""Each mistake gets an error that names it, and changes nothing."""

import re

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import ROOT, episode, files, rows, run_python, stored

GOOD = {"obs": np.zeros((2, 3), np.float32), "actions": [1, 2], "terminateds": [False, True]}


def without(name):
    return {other: column for other, column in GOOD.items() if other != name}


@pytest.mark.parametrize(
    "tokens",
    [[[1, 2], [3]], [[1, 2, 3]], [[]], np.array([np.ones(2), np.ones(3)], object)],
    ids=["within an add", "from add to add", "empty", "objects"],
)
def test_lengths_that_change_lead_to_the_recipe(store, tokens):
    store.add_episode({"tokens": [[1, 2]]})
    with pytest.raises(dr.SchemaError, match=r"pad it .* count .* docs/storing\.md") as refusal:
        store.add_episode({"tokens": tokens})
    heading = re.search('see "(.*?)"', str(refusal.value))[1]
    assert f"## {heading}\n" in (ROOT / "docs/storing.md").read_text()


@pytest.mark.parametrize("method", ["add", "add_episode", "add_vector_step"])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (GOOD | {"obs": np.zeros((2, 4))}, r"'obs' has shape \(3,\) a step .* got \(4,\)"),
        (GOOD | {"next_obs": np.zeros((2, 4))}, r"'next_obs' has shape \(3,\)"),
        (GOOD | {"actions": [0.5, 1]}, "'actions' has dtype int64"),
        (GOOD | {"actions": [1, 2, 3]}, "lengths differ: 'obs' 2, 'actions' 3"),
        (GOOD | {"obs": [[1, 2, 3], [1]]}, "'obs' is ragged"),
        (GOOD | {"obs": {"a": [1, 2]}}, "'obs' should hold numbers"),
        (GOOD | {"actions": 1}, "'actions' is a single value"),
        (GOOD | {"extra": [1, 2]}, "unknown: 'extra'"),
        (without("actions") | {"action": [1, 2]}, "missing: 'actions'; unknown: 'action'"),
        (without("terminateds") | {"dones": [0, 1]}, "Got 'dones' but no 'terminateds'"),
        ([GOOD], "must be a dict"),
    ],
)
def test_columns_that_do_not_fit_the_table(store, path, method, columns, message):
    store.add(GOOD)
    store.flush()
    before = files(path)
    with pytest.raises(dr.SchemaError, match=message):
        getattr(store, method)(columns)
    store.flush()
    assert len(store) == 2
    assert files(path) == before


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add", [without("terminateds")], "need 'terminateds' or 'truncateds'"),
        ("add", [GOOD | {"timeouts": [0, 1]}], "no 'truncateds'"),
        ("add_step", [{"obs": 1, "terminated": True}], "no 'terminateds'"),
        ("add_episode", [{"obs": [1], "done": [True]}], "no 'terminateds'"),
        ("add_episode", [{"obs": [1, 2], "terminateds": [True, True]}], "set at step 0"),
        ("add_episode", [{"obs": [1, 2, 3, 4], "actions": [1, 2]}], "lengths differ"),
        ("add_episode", [{"obs": [1, 2], "next_obs": [2], "actions": [1]}], "Leave out 'next_obs'"),
        ("add_episode", [{"next_obs": [1]}], "without 'obs'"),
        ("add_episode", [{"obs": []}], "at least one step"),
        ("add_episode", [{}], "1 to 10,000 columns"),
        ("add_episode", [{3: [1]}], "names must be text"),
        ("add_episode", [{"x": [{"a": 1}]}], "not a list of dicts"),
        ("add_episode", [{"x": [object()]}], "should hold numbers"),
        ("add_episode", [{"priorities": [-1.0]}], "finite and 0 or more"),
        ("add_episode", [GOOD, {"when": object()}], "meta holds a object"),
        ("add_episode", [GOOD, ["list"]], "meta must be a dict"),
        ("add_vector_step", [GOOD, [True]], "each of the 2 environments"),
        ("add_vector_step", [GOOD, [0, 1]], "booleans"),
        ("add", [GOOD, -1], "stream must be at least 0"),
    ],
)
def test_a_bad_first_add_fixes_no_schema(store, path, method, arguments, message):
    before = files(path)
    with pytest.raises(dr.DiskReplayError, match=message):
        getattr(store, method)(*arguments)
    store.flush()
    assert files(path) == before
    assert store.episode(store.add_episode({"other": [5]}))["other"] == 5


CHANGES = [
    lambda store: store.add(rows([1, 2])),
    lambda store: store.add_episode(episode([1, 2])),
    lambda store: store.add_step({}),
    lambda store: store.add_vector_step(rows([1, 2])),
    lambda store: store.end_episode(),
    lambda store: store.delete_episodes([0]),
    lambda store: store.resize(1),
    lambda store: store.tag("x"),
    lambda store: store.untag("x"),
]
READS = [len, dr.Sampler, dr.Store.episodes, dr.Store.stats, dr.Store.refresh, dr.Store.flush]


def test_read_only_and_closed_handles(store, path):
    store.add_episode(episode([1, 2, 3]))
    sampler = dr.Sampler(store)
    store.close()
    before = files(path)
    with dr.open(path) as reader:
        for change in CHANGES:
            with pytest.raises(PermissionError, match='Open it with mode "a"'):
                change(reader)
    for use in (*CHANGES, *READS, lambda _: sampler.sample(1)):
        with pytest.raises(ValueError, match="is closed"):
            use(store)
    store.close()
    assert files(path) == before


def test_a_closed_sampler_leaves_its_store_open(store):
    store.add_episode(episode([1, 2]))
    with dr.Sampler(store) as sampler:
        sampler.sample(1)
    with pytest.raises(ValueError, match="sampler is closed"):
        sampler.sample(1)
    assert len(store) == 1


def test_nothing_to_draw(store):
    sampler = dr.Sampler(store)
    assert (len(sampler), sampler.ids().tolist()) == (0, [])
    for draw in (sampler.sample, sampler.epoch):
        with pytest.raises(dr.EmptyError, match="is empty"):
            draw(1)
    store.add_step({"obs": 1, "terminateds": False})
    with pytest.raises(dr.EmptyError, match="has 1 steps, but none"):
        sampler.sample(1)
    store.flush()
    with pytest.raises(dr.EmptyError, match="These tables have steps: 'default'"):
        dr.Sampler(store.table("other")).sample(1)


@pytest.mark.parametrize("mode", ["r", "a"])
@pytest.mark.parametrize("name", ["notes.txt", "index/notes.txt", "segments/a.mp4"])
def test_a_folder_that_is_no_store(path, mode, name):
    (path / name).parent.mkdir(parents=True)
    (path / name).write_text("mine")
    before = sorted(path.rglob("*"))
    for target in (path, path / name):
        with pytest.raises(dr.StoreNotFoundError, match=str(target)):
            dr.open(target, mode)
    assert sorted(path.rglob("*")) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "r"}, "There is no store"),
        ({"mode": "w"}, "mode must be one of 'r', 'a'"),
        ({"capacity": 0}, "capacity must be at least 1"),
        ({"capacity": 1.5}, "whole number"),
        ({"capacity_check": "no"}, "capacity_check must be one of"),
        ({"cache": "lots"}, "cache must be bytes"),
        ({"cache": -1}, "cache must be at least 0"),
        ({"version": 1}, 'needs mode "r"'),
        ({"follow": True}, "follow must be a number"),
        ({"flush_every": -1}, "flush_every must be"),
        ({"table": ""}, "table must have"),
        ({"storage_options": {"region": "x"}}, "are for URLs"),
    ],
)
def test_a_bad_option_makes_no_folder(path, options, message):
    with pytest.raises(dr.DiskReplayError, match=message):
        dr.open(path, **{"mode": "a"} | options)
    assert not path.exists()


def test_a_misspelt_option_is_named(path):
    with pytest.raises(TypeError, match="capasity"):
        dr.open(path, "a", capasity=5)
    assert not path.exists()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: dr.Transitions(n_step=0), "n_step must be at least 1"),
        (lambda _: dr.Transitions(gamma=1.5), "gamma must be from 0 to 1"),
        (lambda _: dr.Windows(0), "length must be at least 1"),
        (lambda _: dr.Windows(2, pad="both"), "pad must be one of"),
        (lambda _: dr.Windows(2, fill=0), "fill must be one of"),
        (lambda _: dr.Windows(2, offsets=[1]), "offsets must be a dict"),
        (lambda _: dr.Windows(2, offsets={"x": []}), "at least one step"),
        (lambda _: dr.Windows(2, offsets={"x": [0.5]}), "whole number"),
        (lambda _: dr.Prioritized(alpha=-1), "alpha must be"),
        (lambda _: dr.Prioritized(path="here"), "Pass a name"),
        (lambda _: dr.Shuffled(rank=2, world_size=2), "rank must be below"),
        (lambda s: dr.Sampler(s, selector=dr.Shuffled(world_size=2)), "common seed"),
        (lambda s: dr.Sampler(s.path), "store must be what diskreplay.open returns"),
        (lambda s: dr.Sampler(s, dr.Prioritized()), "view must be"),
        (lambda s: dr.Sampler(s, selector=dr.Uniform), "selector must be"),
        (lambda s: dr.Sampler(s, seed=-1), "seed must be"),
        (lambda s: dr.Sampler(s, columns="x"), "list of names"),
        (lambda s: dr.Sampler(s, columns=["y"]), "no column 'y'"),
        (lambda s: dr.Sampler(s, episodes=[True]), "boolean mask"),
        (lambda s: dr.Sampler(s, episodes=[5]), "no episode with id 5"),
        (lambda s: dr.Sampler(s, dr.Windows(2)), r"'mask' has the name .* columns=\['x'\]"),
        (lambda s: dr.Sampler(s, dr.Transitions(frame_stack=2)), "stacks the column 'obs'"),
        (lambda s: dr.Sampler(s, dr.Windows(2, returns_to_go=True), columns=[]), "'rewards'"),
        (lambda s: dr.Sampler(s, dr.Windows(2, offsets={"y": [0]}), columns=[]), "no column 'y'"),
        (lambda s: dr.Sampler(s).sample(0), "n must be at least 1"),
        (lambda s: dr.Sampler(s).sample(1, beta=1), "needs a Prioritized"),
        (lambda s: dr.Sampler(s).update_priorities([0], [1]), "needs a Prioritized"),
        (lambda s: dr.Sampler(s).get([0, 9]), "cannot draw step 9"),
        (lambda s: s.episode(9), "no live episode with id 9"),
        (lambda s: s.episode(0, ["y"]), "no column 'y'"),
        (lambda s: s.delete_episodes([0, 9]), "no live episode with id 9"),
        (lambda s: s.delete_episodes([False]), "boolean mask"),
        (lambda s: s.resize(0), "capacity must be at least 1"),
        (lambda s: s.untag("x"), "no tag 'x'"),
        (lambda s: dr.open(s.path, version="x"), "no tag 'x'"),
        (lambda s: dr.open(s.path, version=99), "no version 99"),
        (lambda s: dr.open(s.path, table="x"), "no table 'x'"),
        (lambda s: dr.open(s.path, "a", capacity=5), r"has no capacity.*resize\(\)"),
    ],
)
def test_a_bad_argument(store, make, message):
    store.add_episode({"x": [1, 2], "mask": [1, 1]})
    with pytest.raises(dr.DiskReplayError, match=message):
        make(store)
    assert stored(store, "x") == [[1, 2]]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("module", "needs"),
    [
        ("gymnasium", "gymnasium"),
        ("pettingzoo", "pettingzoo"),
        ("d3rlpy", "d3rlpy"),
        ("rllib", "ray"),
        ("sb3", "stable_baselines3"),
        ("torch", "torch"),
        ("torchrl", "torchrl"),
    ],
)
def test_a_missing_package_names_its_extra(module, needs):
    code = f"""
        heavy = {{"gymnasium", "pettingzoo", "torch", "zarr", "scipy"}} & sys.modules.keys()
        sys.modules["{needs}"] = None
        try:
            import diskreplay.integrations.{module}
        except ImportError as error:
            print(heavy, error)
    """
    assert re.match(rf'set\(\) .*"diskreplay\[{module}\]"', run_python(code))
