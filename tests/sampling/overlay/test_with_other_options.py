"""An overlay under whole episodes, and beside the options that choose steps by a column."""

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.offline import Mixture
from tests.helpers import episode, everything


@pytest.fixture
def overlay(store):
    store.add_episode(episode(range(4), source=[0, 1, 1]), {"prompt": 1})
    store.flush()
    store.add_episode(episode(range(10, 13), source=[1, 0]), {"prompt": 1})
    return dr.Overlay(store)


@pytest.mark.parametrize("group_by", [None, "meta/prompt"])
def test_whole_episodes_read_the_overlay(store, overlay, group_by):
    ids = dr.Sampler(store).ids()
    overlay.update(ids[[1, 4]], {"z": [7, 8], "obs": [70.0, 80.0]})
    view, columns = dr.Episodes(group_by=group_by), ["z", "obs", "next_obs", "rewards"]
    batch = everything(dr.Sampler(store, view, columns=columns, overlay=overlay))
    assert batch["z"].tolist() == [[0, 7, 0], [0, 8, 0]]
    assert batch["obs"].tolist() == [[0, 70, 2], [10, 80, 0]]
    assert batch["next_obs"].tolist() == [[70, 2, 3], [80, 12, 0]]
    assert np.array_equal(batch["rewards"], batch["mask"])


def test_episodes_returns_refuse_updated_rewards(store, overlay):
    overlay.update([0], {"rewards": [2.0]})
    with pytest.raises(ValueError, match="returns_to_go goes by the table's own 'rewards'"):
        dr.Sampler(store, dr.Episodes(returns_to_go=True), overlay=overlay)


def test_steps_are_chosen_by_stored_columns_only(store, overlay):
    choices = [{"where": {"source": 1}}, {"selector": dr.Weighted("source", {1: 1})}]
    samplers = [dr.Sampler(store, overlay=overlay, **choice) for choice in choices]
    overlay.update(samplers[0].ids(), {"z": [1, 2, 3]})
    assert all(everything(sampler)["z"].tolist() == [1, 2, 3] for sampler in samplers)
    with pytest.raises(ValueError, match="'z'"):
        dr.Sampler(store, where={"z": 1}, overlay=overlay)
    overlay.update([0], {"source": [1]})
    for sampler in samplers:
        with pytest.raises(ValueError, match="goes by the table's own 'source'"):
            sampler.sample(1)


def test_a_mixture_passes_each_row_to_its_samplers_overlay(store):
    tables = store, store.table("second"), store.table("third")
    for table in tables:
        table.add_episode({"rewards": [1.0, 1.0], "value": [0.0, 0.0]})
    shared, own = dr.Overlay(store), dr.Overlay(tables[1])
    pairs = (store, shared), (tables[1], own), (tables[2], None), (store, shared)
    options = {"view": dr.Windows(2), "extras": ["step_ids"]}
    samplers = [dr.Sampler(table, overlay=overlay, **options) for table, overlay in pairs]
    mixture = Mixture(samplers)
    batch = mixture.sample(400)
    assert (batch["step_ids"] == -1).any()
    mixture.update_overlays(batch["step_ids"], {"value": batch["step_ids"]})
    values = [sampler.get([1])["value"].tolist() for sampler in samplers]
    assert values == [[[3, 7]], [[1, 5]], [[0, 0]], [[3, 7]]]
    with pytest.raises(dr.DiskReplayError, match="'second' has no step with id"):
        mixture.update_overlays([4, 4 * 10**9 + 1], {"value": [9, 9]})
    with pytest.raises(dr.DiskReplayError, match="No step has the id -2"):
        mixture.update_overlays([4, -2], {"value": [9, 9]})
    with pytest.raises(dr.DiskReplayError, match="update_overlays"):
        shared.update(batch["step_ids"], {"value": batch["value"]})
    assert samplers[0].get([1])["value"].tolist() == [[3, 7]]
    with pytest.raises(dr.DiskReplayError, match="None of the samplers has an overlay"):
        Mixture(samplers[2:3]).update_overlays([0], {"value": [1]})
