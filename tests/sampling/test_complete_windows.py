"""Windows that wait for their steps. test_against_model.py checks them after any history."""

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import episode, everything, rows


def drawable_timesteps(sampler, burn_in=0):
    return everything(sampler)["timesteps"][:, burn_in].tolist()


@pytest.mark.parametrize("ends_by_flag", [True, False])
def test_a_sequence_is_drawn_once_it_is_whole_or_its_episode_has_ended(store, ends_by_flag):
    view = dr.Windows(4, pad="right", burn_in=2, stride=2, complete=True)
    sampler = dr.Sampler(store, view, dr.Prioritized())
    for t in range(9):
        store.add(rows([t, t + 1], end="terminateds" if ends_by_flag and t == 8 else None))
        store.flush()
        if t < 8:
            assert drawable_timesteps(sampler, 2) == list(range(0, t - 2, 2))
            assert everything(sampler)["mask"][:, 2:].all()
    store.end_episode()
    assert drawable_timesteps(sampler, 2) == [0, 2, 4, 6, 8]
    assert everything(sampler)["mask"].sum(axis=1).tolist() == [4, 6, 6, 5, 3]


def test_a_window_waits_for_its_last_next_observation_and_for_its_offsets(store):
    store.add({"obs": np.arange(5), "actions": np.arange(5), "terminateds": np.zeros(5, bool)})
    view = dr.Windows(3, pad="right", complete=True)
    assert drawable_timesteps(dr.Sampler(store, view)) == [0, 1, 2]
    assert drawable_timesteps(dr.Sampler(store, view, columns=["obs", "next_obs"])) == [0, 1]
    chunks = dr.Windows(1, pad="right", complete=True, offsets={"actions": range(4)})
    assert drawable_timesteps(dr.Sampler(store, chunks)) == [0, 1]


@pytest.mark.parametrize("options", [{}, {"pad": None}, {"pad": "right", "across_episodes": True}])
def test_complete_needs_padding_on_the_right(options):
    with pytest.raises(dr.DiskReplayError, match='Use pad="right"'):
        dr.Windows(4, complete=True, **options)


def test_a_state_from_before_windows_could_be_complete_loads(store):
    store.add_episode(episode(range(9)))
    sampler = dr.Sampler(store, dr.Windows(2, pad="right"))
    state = sampler.state_dict()
    del state["options"]["complete"]
    sampler.load_state_dict(state)
    with pytest.raises(dr.DiskReplayError, match="complete=False"):
        dr.Sampler(store, dr.Windows(2, pad="right", complete=True)).load_state_dict(state)
