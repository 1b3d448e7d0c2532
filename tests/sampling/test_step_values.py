"""`StepValues`, against a dict."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diskreplay.kernels import spread
from diskreplay.sampling.step_values import StepValues

BLOCK, FAR = 4, 1 << 60
ALL_IDS = np.concatenate([np.arange(48), FAR + np.arange(48)])

ids = st.builds(int.__add__, st.sampled_from([0, FAR]), st.integers(0, 35))
numbers = st.integers(0, 100)
ranges = st.lists(st.tuples(ids, st.integers(0, 10)), max_size=3)
calls = st.one_of(
    st.tuples(st.just("set"), st.lists(st.tuples(ids, numbers), max_size=6), st.none()),
    st.tuples(st.sampled_from(["fill", "reserve", "keep_only"]), ranges, numbers),
)


@pytest.mark.parametrize("dtype", ["f8", "i1", "O", "(2,3)f4"])
@settings(max_examples=40)
@given(st.lists(calls, min_size=5, max_size=20))
def test_values_agree_with_a_dict(dtype, calls):
    values, expected = StepValues(dtype, -1, BLOCK), {}
    for name, pairs, number in calls:
        firsts, seconds = np.array(pairs, np.int64).reshape(-1, 2).T.copy()
        if name == "set":
            values.set(firsts, rows_of(seconds, dtype))
            expected.update(pairs)
        elif name == "fill":
            values.fill(firsts, seconds, number)
            expected.update(dict.fromkeys(spread(firsts, seconds).tolist(), number))
        elif name == "reserve":
            values.reserve(firsts, seconds)
            assert (values.slots(spread(firsts, seconds)) >= 0).all()
        else:
            values.keep_only(firsts, seconds)
            kept = set((spread(firsts, seconds) // BLOCK).tolist())
            expected = {step: value for step, value in expected.items() if step // BLOCK in kept}
        wanted = rows_of([expected.get(step, -1) for step in ALL_IDS.tolist()], dtype)
        np.testing.assert_array_equal(values.get(ALL_IDS), wanted, strict=True)


def rows_of(numbers, dtype):
    rows = np.zeros(len(numbers), dtype)
    rows.T[...] = numbers
    return rows


def test_a_moving_window_of_ids_reuses_its_blocks_and_moves_no_value():
    values = StepValues(np.int64, 0, BLOCK)
    values.reserve(np.array([0]), np.array([200]))  # With room for the blocks that are added ahead.
    values.set(np.arange(40), np.arange(40))
    array = values.array
    for first in range(8, 400, 8):
        staying = np.arange(first, first + 32)
        slots = values.slots(staying)
        values.keep_only(np.array([first]), np.array([32]))
        values.set(staying[-8:] + 8, staying[-8:] + 8)
        assert values.array is array
        assert values.drop_count == first // 8
        np.testing.assert_array_equal(array[slots], staying)
