"""Saved priorities outlast the absence of their steps, for as long as those can come back."""

import shutil
from unittest import mock

import pytest

import diskreplay as dr
from tests.format1 import stock_reader
from tests.helpers import episode, everything

RUN = dr.Prioritized(alpha=1, beta=1, eps=0, name="run")


def add(store, sampler, priorities):
    store.add_episode(episode([*priorities, 0]))
    store.flush()
    sampler.update_priorities(sampler.ids()[-len(priorities) :], priorities)
    sampler.flush()


def saved(store):
    return dr.saved_priorities(store)["run"]["priorities"].tolist()


def in_use(sampler):
    """The priorities, if the least is 1."""
    return (1 / everything(sampler)["weights"]).round().tolist()


@pytest.mark.parametrize("version", ["old", None], ids=["at a tag", "not refreshed"])
@pytest.mark.parametrize("also", [None, "loads a state", "replaces lost files"])
def test_a_handle_that_is_behind_keeps_the_priorities_of_later_steps(store, path, version, also):
    with dr.Sampler(store, selector=RUN) as sampler:
        add(store, sampler, [2, 3])
        store.tag("old")
        behind, state = dr.open(path, version=version), sampler.state_dict()
        add(store, sampler, [4, 5])
    with behind, dr.Sampler(behind, selector=RUN) as sampler:
        if also == "loads a state":
            sampler.load_state_dict(state)
        elif also == "replaces lost files":
            shutil.rmtree(path / "priorities")
        sampler.update_priorities([0], [1])
        sampler.flush()
        assert saved(store) == [1, 3, 4, 5]
        behind.refresh()
        assert in_use(sampler) == ([1, 3] if version else [1, 3, 4, 5])


@pytest.mark.parametrize("reopens", [False, True])
@pytest.mark.parametrize("capacity", [None, 4])
def test_priorities_come_back_with_a_restore_and_with_its_undo(path, capacity, reopens):
    def restore(tag):
        store.restore(tag)
        if not reopens:
            return sampler
        sampler.close()
        return dr.Sampler(store, selector=RUN)

    with (
        mock.patch("diskreplay.read.catalog_updater.DEAD_STEPS_KEPT", 0),
        dr.open(path, "a", capacity=capacity) as store,
    ):
        sampler = dr.Sampler(store, selector=RUN)
        add(store, sampler, [1, 2])
        store.tag("old")
        add(store, sampler, [1, 3, 4, 5])
        latest = in_use(sampler)
        sampler = restore("old")
        assert in_use(sampler) == [1, 2]
        add(store, sampler, [6, 7, 8, 9])
        sampler = restore("before-restore")
        assert in_use(sampler) == saved(store) == latest


def test_priorities_go_once_no_tag_holds_their_steps(path):
    with (
        mock.patch("diskreplay.read.catalog_updater.DEAD_STEPS_KEPT", 0),
        dr.open(path, "a", capacity=2) as store,
    ):
        sampler = dr.Sampler(store, selector=RUN)
        add(store, sampler, [1, 2])
        store.tag("old")
        add(store, sampler, [3, 4])
        add(store, sampler, [5, 6])
        assert sorted(stock_reader.priorities_of(path, "run", "default").values()) == [1, 2, 5, 6]
        store.untag("old")
        add(store, sampler, [7, 8])
        assert sorted(stock_reader.priorities_of(path, "run", "default").values()) == [7, 8]


@pytest.mark.parametrize(
    ("then", "expected"), [("look", [4, 5]), ("flush", [2, 3]), ("update", [7, 3])]
)
def test_a_loaded_state_is_saved_only_once_the_run_goes_on(store, then, expected):
    with dr.Sampler(store, selector=RUN) as sampler:
        add(store, sampler, [2, 3])
        state = sampler.state_dict()
        sampler.update_priorities([0, 1], [4, 5])
    with dr.Sampler(store, selector=RUN) as sampler:
        sampler.load_state_dict(state)
        sampler.sample(4)
        if then == "flush":
            sampler.flush()
        elif then == "update":
            sampler.update_priorities([0], [7])
    assert saved(store) == expected
