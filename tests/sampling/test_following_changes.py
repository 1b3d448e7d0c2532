"""Samplers that follow a table change by change: the same batches, for the cost of the change."""

import copy
import json
import tempfile
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay._util.sorted_set import SortedSet
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling.sampler import batcher_of
from diskreplay.write.ids import IdBlock
from tests.helpers import episode, everything, rows

TASKS = ["a", "b", "c", None, 1, 1.0, True]
VALUES = [[0, 1, 2], [1, 0.5, True, 2**53 + 1], [[1, 2], [0.5, 3], [1]], [1, None, "a", {"b": 1}]]
VIEWS = [
    dr.Windows(1),
    dr.Windows(3, pad=None, stride=2),
    dr.Windows(2, across_episodes=True),
    dr.Windows(7, across_episodes=True),
]
SELECTORS = [
    dr.Weighted("episode"),
    dr.Weighted("episode", {number: number % 3 for number in range(40)}),
    dr.Weighted("meta/task"),
    dr.Weighted("meta/task", {"a": 1, "b": 3, 1: 0.5}),
    dr.Prioritized(),
]


class Changes:
    """Makes random changes to a table, through two writers."""

    def __init__(self, folder, stores, random):
        self.folder, self.stores, self.random = folder, stores, random
        self.values = self.choice(VALUES)

    def choice(self, options):
        return options[self.random.integers(len(options))]

    def meta(self):
        return {"task": self.choice(TASKS), "value": self.choice(self.values)}

    def steps(self, count):
        ends = self.random.random(count) < 0.25
        return {"obs": self.random.random(count), "terminateds": ends}

    def add(self, store):
        stream = self.choice([0, 0, 1, 2])
        if self.random.random() < 0.4:
            store.begin_episode(self.meta(), stream)
        self.choice(
            [
                lambda: store.add_step({"obs": 0.0, "terminateds": False}, stream),
                lambda: store.add(self.steps(self.choice([1, 5])), stream),
                lambda: store.add_vector_step(self.steps(3)),
                lambda: store.add_episode(
                    {"obs": np.zeros(3), "terminateds": np.arange(3) == 2}, self.meta()
                ),
            ]
        )()

    def edit(self, store):
        store.flush()
        store.refresh()
        ids = self.random.permutation(store.episodes()["id"])[: self.choice([1, 1, 4])]
        if self.random.random() < 0.3:
            store.delete_episodes(ids)
        else:
            store.update_meta(ids, [self.meta() for _ in ids])

    def merge(self, store):
        dr.compact(self.folder)
        store.refresh()

    def make_one(self):
        store = self.stores[int(self.random.random() < 0.2)]
        others = [self.edit, self.edit, dr.Store.flush, dr.Store.refresh, self.merge]
        self.choice([*[self.add] * 10, *others])(store)


def weighted_ids(sampler, selector, count):
    """The ids of the sampler's next batch, by the rule itself."""
    ids, by_meta = sampler.ids(), selector.by != "episode"
    batch, steps_by_group = sampler.get(ids), {}
    groups = batch["meta"]["task"] if by_meta else batch["episode_ids"]
    for step_id, group in zip(ids.tolist(), groups.tolist(), strict=True):
        steps_by_group.setdefault("true" if group is True else group, []).append(step_id)
    shares = np.array([(selector.shares or {}).get(group, 1) for group in steps_by_group])
    sums, members = (shares / shares.max()).cumsum(), list(steps_by_group.values())
    group_fractions, fractions = copy.deepcopy(batcher_of(sampler).generator).random((2, count))
    drawn = [members[age] for age in (sums / sums[-1]).searchsorted(group_fractions, "right")]
    return [steps[int(u * len(steps))] for steps, u in zip(drawn, fractions, strict=True)]


def check(store, sampler, new_sampler, selector):
    ids = sampler.ids()
    assert ids.tolist() == new_sampler.ids().tolist()
    if not len(ids):
        return
    batch, expected = sampler.get(ids), new_sampler.get(ids)
    assert batch["step_ids"].tolist() == expected["step_ids"].tolist()
    assert batch["meta"]["value"].dtype == expected["meta"]["value"].dtype
    episodes = store.episodes()
    metas = dict(zip(episodes["id"].tolist(), episodes["meta"], strict=True))
    for key, values in batch["meta"].items():
        assert values.tolist() == [metas[number].get(key) for number in batch["episode_ids"]]
    if isinstance(selector, dr.Weighted):
        expected_ids = weighted_ids(sampler, selector, 40)
        assert sampler.sample(40)["ids"].tolist() == expected_ids
    else:
        assert np.isin(sampler.sample(40)["ids"], ids).all()


def make_sampler(store, view, selector):
    extras = ["step_ids", "meta/task", "meta/value"]
    sampler = dr.Sampler(store, view, selector, columns=["episode_ids"], extras=extras, seed=0)
    if isinstance(selector, dr.Weighted):  # A resumed sampler allows groups without steps.
        sampler.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    return sampler


@given(st.integers(0, 2**32), st.sampled_from([None, 15, 60]), st.sampled_from([0, 4096]))
def test_a_sampler_that_saw_each_change_draws_like_a_new_one(seed, capacity, values_kept):
    random = np.random.default_rng(seed)
    with (
        mock.patch("diskreplay.sampling.meta_values._FEWEST_FORGOTTEN", values_kept),
        mock.patch("diskreplay.sampling.fragmentation.FragmentationCheck.check"),
        mock.patch("os.fsync"),
        # A commit in the background would show a handle the other's steps in the midst of a check.
        mock.patch("diskreplay.write.upkeep.Upkeep.request_turn"),
        mock.patch("diskreplay.write.ids.FIRST_STEP_IDS", IdBlock(1 << 30)),
        mock.patch("diskreplay.write.ids.FIRST_EPISODE_IDS", IdBlock(1 << 30)),
        mock.patch("diskreplay.read.catalog_updater.DEAD_STEPS_KEPT", [20, 1000][seed % 2]),
        tempfile.TemporaryDirectory() as folder,
        dr.open(folder, "a", capacity=capacity, flush_every=None) as store,
        dr.open(folder, "a", flush_every=None) as rival,
    ):
        changes = Changes(folder, [store, rival], random)
        options = [(changes.choice(VIEWS), changes.choice(SELECTORS)) for _ in range(2)]
        store.add_episode({"obs": np.zeros(1), "terminateds": [True]}, {"task": "a", "value": 0})
        samplers = [make_sampler(store, *pair) for pair in options]
        for _ in range(20):
            for _ in range(changes.choice([1, 1, 3])):
                changes.make_one()
            if any("task" in meta for meta in store.episodes()["meta"]):
                number = changes.choice([0, 0, 1])
                view, selector = options[number]
                check(store, samplers[number], make_sampler(store, view, selector), selector)


@given(st.lists(st.sets(st.integers(0, 40), max_size=9)))
def test_a_sorted_set_follows_a_set(toggles):
    numbers, expected = SortedSet(), set()
    for toggled in toggles:
        kept = {number for number in toggled & expected if number % 3 == 0}
        removed, added = toggled & expected, (toggled - expected) | kept
        numbers.replace(np.fromiter(removed, int), np.fromiter(added, int))
        expected = (expected - removed) | added
        assert numbers.numbers.tolist() == sorted(expected)


def episodes_looked_at(samplers):
    """The most episodes whose bounds or metas one call asks for, in a draw of each sampler."""
    spies = {
        name: mock.create_autospec(method, side_effect=method)
        for name, method in (("bounds", LiveSteps.bounds), ("metas", LiveSteps.metas))
    }
    with mock.patch.multiple(LiveSteps, **spies):
        for sampler in samplers:
            sampler.sample(4)
    return max(len(call.args[1]) for spy in spies.values() for call in spy.call_args_list)


@pytest.mark.parametrize("shares", [None, {0: 1, 1: 1}])
def test_a_draw_looks_only_at_the_episodes_that_have_changed(path, shares):
    with dr.open(path, "a", capacity=900, flush_every=None) as store:
        for number in range(300):
            store.add_episode(episode([0, 1, 2, 3]), {"task": number % 3, "n": number or None})
        store.update_meta(range(300), {"note": 1})
        with dr.open(path) as other:
            options = dr.Windows(5, across_episodes=True), dr.Weighted("meta/task", shares)
            samplers = [dr.Sampler(at, *options, extras=["meta/n"]) for at in (store, other)]
            assert episodes_looked_at(samplers) == 300
            for change in (
                lambda: store.add(rows([0, 1, 2])),
                lambda: store.update_meta(150, {"task": 2}),
                lambda: store.update_meta(152, {"task": 0, "n": "text"}),
                lambda: store.delete_episodes([201]),
            ):
                change()
                other.refresh()
                assert episodes_looked_at(samplers) < 10


def test_a_trim_of_the_catalog_reads_no_meta_again(path):
    with (
        mock.patch("diskreplay.read.catalog_updater.DEAD_STEPS_KEPT", 0),
        mock.patch.object(LiveSteps, "metas", autospec=True, side_effect=LiveSteps.metas) as metas,
        dr.open(path, "a", capacity=40, flush_every=None) as store,
    ):
        sampler = dr.Sampler(store, columns=["obs"], extras=["meta/n"])
        for number in range(60):
            store.add_episode(episode([number] * 3), {"n": number})
            if number % 5 == 0:
                store.flush()
            batch = sampler.sample(8)
            assert batch["meta"]["n"].tolist() == batch["obs"].tolist()
    assert sum(len(call.args[1]) for call in metas.call_args_list) == 60


def test_labels_that_bring_new_values_without_end_take_bounded_memory(store):
    ids = [store.add_episode(episode([0, 1]), {"n": -1}) for _ in range(2)]
    sampler = dr.Sampler(store, selector=dr.Weighted("meta/n"), extras=["meta/n"], seed=0)
    with mock.patch("diskreplay.sampling.meta_values._FEWEST_FORGOTTEN", 0):
        for number in range(12):
            store.update_meta(ids[0], {"n": number})
            assert {*sampler.sample(40)["meta"]["n"]} == {-1, number}
    assert len(batcher_of(sampler)._batch_reader._meta_keys["n"].values) <= 5


@pytest.mark.parametrize(
    "values", [(1, 1.0), (1, True), (0.5, 2**53 + 1), (1, 2**63), ([1, 2], [1]), ("a", 1)]
)
def test_the_dtype_of_an_extra_depends_only_on_the_live_values(store, values):
    first, second = (store.add_episode(episode([0, 1]), {"n": value}) for value in values)
    sampler = dr.Sampler(store, extras=["meta/n"])
    for change in (
        lambda: None,
        lambda: store.update_meta(first, {"n": values[1]}),
        lambda: store.update_meta(second, {"n": values[0]}),
        lambda: store.delete_episodes([first]),
    ):
        change()
        expected = everything(dr.Sampler(store, extras=["meta/n"]))["meta"]["n"]
        assert repr(everything(sampler)["meta"]["n"]) == repr(expected)


def test_an_episode_that_came_and_went_between_two_draws(store):
    store.add_episode(episode([0, 1]), {"task": "a"})
    sampler = dr.Sampler(store, selector=dr.Weighted("meta/task"))
    sampler.sample(1)
    store.delete_episodes([store.add_episode(episode([2, 3]), {"task": "b"})])
    assert not sampler.sample(20)["obs"].any()


def test_labels_that_move_all_episodes_to_ever_new_groups_take_bounded_memory(store):
    ids = [store.add_episode(episode([0, 1]), {"round": -1}) for _ in range(16)]
    sampler = dr.Sampler(store, selector=dr.Weighted("meta/round"), seed=0)
    for number in range(30):
        store.update_meta(ids, {"round": number})
        assert len(set(sampler.sample(400)["ids"])) == 16
    assert len(batcher_of(sampler).selector_state.picker._groups._nodes) <= 16 * 16


@pytest.mark.parametrize("options", [{"extras": ["meta/n"]}, {"selector": dr.Weighted("meta/n")}])
def test_a_sampler_that_has_seen_a_key_goes_on_without_it(store, options):
    """Whether it does must not depend on when the catalog happens to be rebuilt."""
    store.add_episode(episode([0, 1]))
    store.tag("without")
    store.add_episode(episode([2, 3]), {"n": 1})
    sampler = dr.Sampler(store, **options)
    sampler.sample(1)
    store.restore("without")
    assert not sampler.sample(9)["obs"].any()
    with pytest.raises(dr.SchemaError, match="has 'n' in its meta"):
        dr.Sampler(store, **options).sample(1)
