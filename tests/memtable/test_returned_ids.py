"""The ids that adds return are those under which samplers give the same steps."""

import itertools
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.memtable.stage import LaneGrid
from tests.helpers import everything

HANDLES = st.integers(0, 1)
CALLS = st.one_of(
    st.tuples(HANDLES, st.just("step"), st.lists(st.sampled_from([0, 1, 2, "a"]), max_size=40)),
    st.tuples(HANDLES, st.just("rows"), st.integers(0, 5)),
    st.tuples(HANDLES, st.just("vector"), st.lists(st.booleans(), min_size=3, max_size=4)),
    st.tuples(HANDLES, st.just("flush"), st.none()),
)


def columns(numbers):
    return {"number": np.int64(numbers), "terminateds": np.int64(numbers) % 7 == 0}


def ids_by_number(store):
    batch = everything(dr.Sampler(store))
    return dict(zip(batch["number"].tolist(), batch["ids"].tolist(), strict=True))


@given(st.lists(CALLS, max_size=25))
def test_each_add_returns_the_ids_of_its_steps(calls):
    numbers, returned = itertools.count(), {}
    with (
        tempfile.TemporaryDirectory() as path,
        dr.open(path, "a", flush_every=None) as first,
        dr.open(path, "a", flush_every=None) as second,
    ):
        for handle, kind, argument in [(0, "step", [0]), *calls]:
            store = (first, second)[handle]
            if kind == "step":
                for stream, number in zip(argument, numbers, strict=False):
                    returned[number] = store.add_step(columns(number), stream)
                    assert type(returned[number]) is int
            elif kind == "rows":
                added = list(itertools.islice(numbers, argument))
                returned |= zip(added, store.add(columns(added), 1).tolist(), strict=True)
            elif kind == "vector":
                added = np.array(list(itertools.islice(numbers, len(argument))))
                # With 20 steps a lane fills, and the stage is replaced.
                for _ in range(20):
                    ids = store.add_vector_step(columns(added), skip := np.array(argument))
                    assert ids.dtype == np.int64
                    assert (ids[skip] == -1).all()
                    returned |= zip(added[~skip].tolist(), ids[~skip].tolist(), strict=True)
                    ids[:] = -5  # The array is the caller's.
                    added += 10_000
            else:
                store.flush()
        assert ids_by_number(first).items() <= returned.items()
        second.flush()
        first.flush()
        assert ids_by_number(dr.open(path)) == returned


def test_an_interrupted_add_shifts_no_later_id(store, monkeypatch):
    take_ids = LaneGrid.take_ids

    def interrupted(*arguments):
        take_ids(*arguments)
        raise KeyboardInterrupt

    returned = {number: store.add_step(columns(number), number % 2) for number in (1, 2)}
    with monkeypatch.context() as patch:
        patch.setattr(LaneGrid, "take_ids", interrupted)
        with pytest.raises(KeyboardInterrupt):
            store.add_step(columns(3), 0)
    returned |= {number: store.add_step(columns(number), number % 2) for number in (5, 6)}
    assert ids_by_number(store) == returned


def test_a_new_step_takes_its_priority_at_once(store):
    sampler = dr.Sampler(store, selector=dr.Prioritized(alpha=1, beta=1, eps=0))
    sampler.update_priorities(store.add_vector_step(columns([1, 2])), [1, 2])
    sampler.update_priorities([store.add_step(columns(4))], [4])
    batch = everything(sampler)
    assert (batch["weights"] * batch["number"]).tolist() == [1, 1, 1]
