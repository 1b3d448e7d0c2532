"""Real simulator data, through diskreplay and through stock zarr."""

import numpy as np
import pytest

import diskreplay as dr
from bench import workloads
from tests.helpers import stock_zarr_arrays

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("cheetah", 20_000),
        ("atari", 4000),
        *(pytest.param(*full, marks=pytest.mark.soak) for full in workloads.FULL_SIZE.items()),
    ],
)
def test_a_workload_comes_back_bit_for_bit(path, name, steps):
    data = workloads.load(name, steps)
    workloads.write(data, path)
    expected = {column: data[column] for column in workloads.STEP_COLUMNS}

    start, finals = 0, []
    for arrays in stock_zarr_arrays(path):
        stop = start + len(arrays["steps/obs"])
        for column, rows in expected.items():
            assert arrays[f"steps/{column}"].dtype == rows.dtype
            assert arrays[f"steps/{column}"].tobytes() == rows[start:stop].tobytes()
        finals.append(arrays["slices/next_obs"])
        start = stop
    assert start == len(data["obs"])
    assert np.concatenate(finals).tobytes() == data["final_obs"].tobytes()

    expected["next_obs"] = workloads.next_obs(data)
    # The cache holds a fraction of the data, so that chunks come and go.
    with dr.open(path, cache=min(data["obs"].nbytes // 2, 10**8)) as store:
        sampler = dr.Sampler(store)
        ids = sampler.ids()
        assert len(ids) == len(data["obs"])
        for rows in np.array_split(np.arange(len(ids)), 50):
            batch = sampler.get(ids[rows])
            for column in expected:
                assert batch[column].tobytes() == expected[column][rows].tobytes()
    if name == "atari":
        on_disk = workloads.size_on_disk(path)
        assert on_disk <= sum(data[column].nbytes for column in workloads.STEP_COLUMNS) / 30
