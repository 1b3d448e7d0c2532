"""`estimate` and `saved_priorities`."""

import numpy as np
import pytest

import diskreplay as dr
from tests.formats.common import episode


def test_a_step_is_taken_not_to_compress():
    step = {"obs": np.zeros((10, 10), np.uint8), "actions": np.int64(0), "terminateds": False}
    sizes = dr.estimate(step, 1000, cache=0)
    assert sizes["raw_bytes"] == sizes["disk_bytes"] == 109_000
    assert dr.estimate(step, 1000, cache="1GB") == sizes  # So little data fills no cache.
    without, cached = (dr.estimate(step, 10**8, cache=size)["ram_bytes"] for size in (0, 5000))
    assert cached == without + 5000


def test_the_estimate_from_a_table_is_near_what_it_grows_to(store, path):
    def add(seed):
        store.add_episode(
            episode(200, seed, obs=lambda random, rows: random.integers(0, 4, (rows, 999), "u1"))
        )
        store.flush()

    add(0)
    sizes = dr.estimate(store, 1000)
    for seed in range(1, 5):
        add(seed)
    store.close()
    dr.compact(path)  # The estimate leaves out what each commit's own file adds until then.
    with dr.open(path) as compacted:
        on_disk = compacted.stats()["disk_bytes"]
    assert sizes["disk_bytes"] == pytest.approx(on_disk, rel=0.1)
    assert sizes["raw_bytes"] == pytest.approx(1000 * (999 + 8 + 4 + 2), rel=0.01)


def test_an_empty_table_or_no_capacity_has_no_estimate(store):
    with pytest.raises(dr.EmptyError, match="no committed step"):
        dr.estimate(store, 10)
    with pytest.raises(dr.DiskReplayError, match="capacity"):
        dr.estimate({"obs": 0.0}, 0)


def test_saved_priorities_are_those_of_each_run_for_live_steps(store, path):
    first = store.add_episode(episode(2))
    store.add_episode(episode(3))
    store.flush()
    assert dr.saved_priorities(store) == {}
    runs = {"run-7": [1, 2, 4, 8, 16], "lr=0.1/Seed 2": [5, 4, 3, 2, 1]}
    for name, priorities in runs.items():
        with dr.Sampler(store, selector=dr.Prioritized(alpha=0.5, name=name)) as sampler:
            sampler.update_priorities(ids := sampler.ids(), priorities)
    store.delete_episodes([first])
    store.flush()
    with dr.open(path) as reader:
        found = dr.saved_priorities(reader)
    assert found.keys() == runs.keys()
    for name, priorities in runs.items():
        assert found[name]["ids"].tolist() == ids[2:].tolist()
        assert found[name]["priorities"].tolist() == priorities[2:]
    assert dr.saved_priorities(store.table("other")) == {}


def test_a_step_that_was_never_updated_has_the_priority_of_its_column(store):
    store.add_episode({"priorities": [5.0, 6.0, 7.0]})
    with dr.Sampler(store, selector=dr.Prioritized(name="run")) as sampler:
        sampler.update_priorities(sampler.ids()[1:2], [1])
    assert dr.saved_priorities(store)["run"]["priorities"].tolist() == [5, 1, 7]


def test_runs_with_long_names_are_told_apart(store):
    store.add_episode({"rewards": [1]})
    names = ["a" * 150 + end for end in "12"]
    for priority, name in enumerate(names):
        with dr.Sampler(store, selector=dr.Prioritized(name=name)) as sampler:
            sampler.update_priorities(sampler.ids(), [priority])
    saved = dr.saved_priorities(store)
    assert [saved[name]["priorities"].tolist() for name in names] == [[0], [1]]


@pytest.mark.parametrize("call", [dr.saved_priorities, lambda path: dr.estimate(path, 9)])
def test_a_path_in_place_of_a_store_is_refused(call):
    with pytest.raises(TypeError, match="must be"):
        call("runs/cheetah")
