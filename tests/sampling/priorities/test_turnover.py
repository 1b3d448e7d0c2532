"""Samplers that live through many turnovers of a table, against a dict and against new samplers."""

import contextlib
import itertools
import json
import random
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.read.catalog import Catalog
from diskreplay.read.catalog_updater import CatalogUpdater
from diskreplay.sampling.priorities.step_priorities import StepPriorities
from diskreplay.sampling.priorities.stored_ids import StoredIds
from diskreplay.sampling.priorities.tree import SumTree
from diskreplay.store.store import handle_of
from tests.format1 import stock_reader
from tests.sweeping import Sweep, interrupt

EXACT = {"alpha": 1, "beta": 1, "eps": 0}
VIEWS = [
    dr.Transitions(),
    dr.Transitions(n_step=2, frame_stack=3),
    dr.Windows(4, pad=None, stride=2),
    dr.Windows(5, across_episodes=True),
]


@contextlib.contextmanager
def frequent_upkeep(dead_steps=0, freed=1):
    with (
        mock.patch("diskreplay.read.catalog_updater.DEAD_STEPS_KEPT", dead_steps),
        mock.patch("diskreplay.sampling.priorities.ring.FEWEST_FREED", freed),
        mock.patch("diskreplay.sampling.priorities.ring._MOST_FREED", 2 * freed),
        mock.patch("diskreplay.sampling.priorities.ring._LARGEST_COPIED", 20),
    ):
        yield


def rows(chance, count, has_column=False):
    columns = {
        "obs": np.float32([chance.random() for _ in range(count)]),
        "rewards": np.zeros(count),
        "terminateds": np.array([chance.random() < 0.1 for _ in range(count)]),
    }
    return columns | ({"priorities": np.ceil(columns["obs"] * 5)} if has_column else {})


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


class Run:
    """A prioritized sampler, and what its priorities should be."""

    def __init__(self, store, view, name):
        self.store, self.view, self.name = store, view, name
        self.sampler = dr.Sampler(store, view, dr.Prioritized(**EXACT, name=name), seed=0)
        self.uniform = dr.Sampler(store, view, seed=0)
        self.priorities, self.highest = {}, 1

    def check(self, chance, is_flushed=False):
        every_step = dr.Sampler(self.store, dr.Windows(1))
        live = every_step.get(every_step.ids())
        firsts = live["priorities"][:, 0] if "priorities" in live else [0] * len(live["ids"])
        for step, first in zip(live["ids"].tolist(), firsts, strict=True):
            self.priorities.setdefault(step, first or self.highest)
        new = dr.Sampler(self.store, self.view)
        ids = new.ids()
        assert self.sampler.ids().tolist() == self.uniform.ids().tolist() == ids.tolist()
        if len(ids):
            masses = np.array([self.priorities[step] for step in ids.tolist()], float)
            batch = self.sampler.get(ids)
            np.testing.assert_allclose(batch.pop("weights"), masses.min() / masses, rtol=1e-6)
            np.testing.assert_equal([batch, self.uniform.get(ids)], [new.get(ids)] * 2)
            twin = np.random.default_rng()
            twin.bit_generator.state = self.sampler._batcher.generator.bit_generator.state
            ranks = masses.cumsum().searchsorted(twin.random(16) * masses.sum(), "right")
            drawn = self.sampler.sample(16)["ids"].tolist()
            assert set(drawn) <= set(ids.tolist())
            # The tree has staged steps in the order of adding, unlike `ids`.
            assert drawn == ids[ranks].tolist() or not is_flushed
        changes = {
            step: chance.randint(1, 30) for step in chance.choices(live["ids"].tolist(), k=9)
        }
        self.sampler.update_priorities(list(changes), list(changes.values()))
        self.priorities |= changes
        self.highest = max(self.highest, *changes.values())


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.heavy] * (seed > 2)) for seed in range(80)]
)
def test_samplers_stay_right_through_turnovers(path, seed):
    chance = random.Random(seed)
    has_column, capacity = chance.random() < 0.3, chance.choice([30, 90, 90, None])
    with (
        frequent_upkeep(chance.choice([0, 0, 60]), chance.choice([1, 4])),
        dr.open(path, "a", capacity=capacity, flush_every=None) as store,
        dr.open(path, "a", flush_every=None) as rival,
    ):
        store.add(rows(chance, 9, has_column))
        store.flush()
        runs = [Run(store, chance.choice(VIEWS), name) for name in (None, "run")]
        for turn in range(40):
            for _ in range(chance.randint(0, 2)):
                store.add_vector_step(rows(chance, 3, has_column))
            action = chance.random()
            if action < 0.25:
                store.add(rows(chance, chance.randint(1, 20), has_column), chance.randint(4, 6))
            elif action < 0.5:
                store.flush()
            elif action < 0.6:
                rival.add(rows(chance, chance.randint(1, 20), has_column))
                rival.flush()
                store.refresh()
            elif action < 0.65:
                dr.compact(path)
                store.refresh()
            elif action < 0.68 and len(episodes := store.episodes()["id"]) > 1:
                store.delete_episodes([chance.choice(episodes)])
            elif action < 0.7:
                store.flush()
                store.resize(chance.choice([10, 200]))
            elif action < 0.73:
                store.tag("held", replace=True)
            len(dr.Sampler(store))
            for run in runs:
                if chance.random() < 0.3 or turn == 39:
                    run.check(chance, is_flushed=0.25 <= action < 0.5)
                elif chance.random() < 0.6:
                    len(run.sampler), len(run.uniform)
        runs[1].sampler.close()
        reopened = Run(store, runs[1].view, "run")
        reopened.priorities = runs[1].priorities
        store.flush()
        reopened.check(chance, is_flushed=True)


@pytest.mark.parametrize("name", [None, "run"])
def test_a_read_of_a_full_table_costs_what_has_changed(path, name):
    chance = random.Random(0)
    with frequent_upkeep(freed=8), dr.open(path, "a", capacity=2000, flush_every=None) as store:
        store.add(rows(chance, 2000), 9)
        store.flush()
        sampler = dr.Sampler(store, selector=dr.Prioritized(name=name))
        sampler.sample(1)
        with (
            spy(CatalogUpdater, "__init__") as built,
            spy(Catalog, "trimmed") as trimmed,
            spy(StepPriorities, "_look_up") as looked_up,
            spy(SumTree, "set") as set_leaves,
            spy(StoredIds, "_read_ids") as read_ids,
        ):
            for turn in range(110):
                store.add_vector_step(rows(chance, 20))
                if turn % 5 == 4:
                    store.flush()
                sampler.sample(1)
        assert not built.called
        assert trimmed.call_count == 7
        for call in looked_up.call_args_list + set_leaves.call_args_list:
            assert len(call.args[1]) <= 150
        files = [segment.file.name for call in read_ids.call_args_list for segment in call.args[1]]
        assert len(files) == len(set(files))


def test_a_tag_keeps_the_priorities_that_are_forgotten_a_few_at_a_time(path):
    chance = random.Random(0)
    with frequent_upkeep(freed=2), dr.open(path, "a", capacity=60, flush_every=None) as store:
        store.add(rows(chance, 60), 9)
        run = Run(store, dr.Windows(1), "run")
        for _ in range(6):
            run.check(chance)
        store.tag("old")
        for turn in range(30):
            store.add_vector_step(rows(chance, 3))
            if turn % 7 == 6:
                store.flush()
            len(run.sampler)
        store.restore("old")
        run.check(chance)


@pytest.mark.parametrize(("lane_count", "rebuilds"), [(3, False), (25, False), (3, True)])
def test_steps_that_only_made_way_for_unflushed_ones_keep_their_saved_priorities(
    path, lane_count, rebuilds
):
    chance = random.Random(0)
    with frequent_upkeep(freed=2), dr.open(path, "a", capacity=160, flush_every=None) as store:
        store.add(rows(chance, 160), 9)
        sampler = dr.Sampler(store, dr.Windows(1), dr.Prioritized(name="run"))
        for _ in range(8):
            store.flush()
            committed = sampler.ids()
            sampler.update_priorities(committed, committed + 1)
            for _ in range(5):
                store.add_vector_step(rows(chance, lane_count))
                if rebuilds:
                    handle_of(store).reader.release()
                sampler.update_priorities([], [])
            sampler.flush()
            saved = stock_reader.priorities_of(path, "run", "default")
            assert [saved[step] - 1 for step in committed.tolist()] == committed.tolist()


def test_a_step_that_made_way_keeps_its_saved_priority_behind_deleted_ones(path):
    with (
        frequent_upkeep(dead_steps=1000, freed=2),
        dr.open(path, "a", capacity=160, flush_every=None) as store,
    ):
        episodes = [store.add_episode({"obs": np.zeros(length)}) for length in (2, 30, 128)]
        store.flush()
        sampler = dr.Sampler(store, dr.Windows(1), dr.Prioritized(name="run"))
        oldest = sampler.ids()[:2].tolist()
        sampler.update_priorities(oldest, [7, 8])
        store.delete_episodes([episodes[1]])
        store.add_episode({"obs": np.zeros(30)})
        store.flush()
        store.add_episode({"obs": np.zeros(3)})
        sampler.update_priorities([], [])
        sampler.flush()
        saved = stock_reader.priorities_of(path, "run", "default")
        assert [saved.get(step) for step in oldest] == [7, 8]


@pytest.mark.parametrize("name", [None, "run"])
def test_a_step_that_was_first_seen_evicted_comes_back_with_its_column_s_priority(path, name):
    chance = random.Random(0)
    with dr.open(path, "a", capacity=40, flush_every=None) as store:
        store.add(rows(chance, 40, has_column=True), 9)
        store.tag("old")
        len(dr.Sampler(store))
        store.add(rows(chance, 20, has_column=True), 9)
        run = Run(store, dr.Windows(1), name)
        run.check(chance)
        run.sampler.load_state_dict(json.loads(json.dumps(run.sampler.state_dict())))
        run.sampler.flush()
        store.restore("old")
        run.check(chance)


@pytest.mark.heavy
@pytest.mark.parametrize("capacity", [60, None])
def test_an_interrupt_anywhere_in_a_read_loses_no_priority(path, capacity):
    chance = random.Random(0)
    with frequent_upkeep(), dr.open(path, "a", capacity=capacity, flush_every=None) as store:
        store.add(rows(chance, 60), 9)
        for point, turn in itertools.product(range(40, 440, 2), range(2)):
            if not turn:
                if capacity is None:  # Only a new sampler's ring has to grow.
                    store.delete_episodes(store.episodes()["id"][:-3])
                run = Run(store, dr.Windows(1), f"run{point}")
                run.check(chance)
            for _ in range(3):
                store.add_vector_step(rows(chance, 3))
            if chance.random() < 0.5:
                store.flush()
            len(run.uniform)  # The catalog catches up, which leaves the sampler's part to sweep.
            with contextlib.suppress(KeyboardInterrupt):
                Sweep(point + turn, interrupt, lines=True).run(run.sampler.__len__)
            run.check(chance)
            run.sampler.flush()
            saved = stock_reader.priorities_of(path, f"run{point}", "default")
            for step in saved.keys() & run.sampler.ids().tolist():
                assert saved[step] == run.priorities[step]
            if turn:
                run.sampler.close()
