"""Views of several steps refuse a stream that was cut because `next_obs` never quite matched."""

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import everything

VIEWS = [
    dr.Transitions(n_step=3),
    dr.Transitions(frame_stack=2),
    dr.Transitions(goals={"goal": dr.Goals("obs")}),
    dr.Windows(4),
    dr.Windows(1, returns_to_go=True),
]


def stream(count, error, every=1):
    """Random steps, of which each `every`-th has a `next_obs` that is off by `error`."""
    obs = np.random.default_rng(0).normal(size=(count + 1, 3))
    errors = error * (np.arange(count) % every == every - 1)
    columns = {"obs": obs[:-1], "next_obs": obs[1:] + errors[:, None], "rewards": np.ones(count)}
    return columns | {"terminateds": np.zeros(count, bool)}


@pytest.mark.parametrize("view", VIEWS, ids=repr)
@pytest.mark.parametrize(("count", "error", "every"), [(4, 1e-4, 1), (99, 0.1, 5), (99, 3, 1)])
def test_views_of_several_steps_refuse_a_fragmented_stream(store, view, count, error, every):
    store.add(stream(count, error, every))
    for _ in range(count - 4):  # Intact episodes do not hide the problem.
        store.add_episode({**stream(1, 0), "terminateds": [True]})
    store.end_episode()
    sampler = dr.Sampler(store, view)
    for _ in range(2):
        with pytest.raises(dr.SchemaError, match="next_obs was not the next step's obs"):
            sampler.sample(4)
    expected = stream(count, error, every)["next_obs"]
    assert np.array_equal(everything(dr.Sampler(store))["next_obs"][:count], expected)


def test_a_live_sampler_notices_when_the_cuts_begin(store):
    sampler = dr.Sampler(store, dr.Transitions(n_step=3))

    def add_and_sample(error):
        steps = stream(20, error)
        for t in range(20):
            store.add_vector_step({name: column[[t] * 4] for name, column in steps.items()})
            sampler.sample(1)

    add_and_sample(0)
    with pytest.raises(dr.SchemaError, match="running normaliser"):
        add_and_sample(1e-5)


@pytest.mark.parametrize(("error", "every"), [(3, 5), (1e-4, 50)])
def test_resets_without_a_flag_and_rare_cuts_are_drawn(store, error, every):
    store.add(stream(500, error, every))
    batch = everything(dr.Sampler(store, dr.Transitions(n_step=3, gamma=1)))
    assert batch["rewards"][: every + 1].tolist() == [*[3] * (every - 2), 2, 1, 3]


def test_a_long_view_refuses_cuts_that_a_short_one_can_bear(store):
    store.add(stream(500, 1e-4, 50))
    with pytest.raises(dr.SchemaError, match="running normaliser"):
        dr.Sampler(store, dr.Windows(64)).sample(1)
