"""Real simulator data, through diskreplay and through stock zarr."""

import numpy as np
import pytest

import diskreplay as dr
from bench import workloads
from tests.helpers import stock_zarr_arrays

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("name", workloads.FULL_SIZE)
def test_a_workload_comes_back_bit_for_bit(path, name):
    data = workloads.load(name, workloads.FULL_SIZE[name])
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
    with dr.open(path, cache="100MB") as store:
        sampler = dr.Sampler(store)
        ids = sampler.ids()
        assert len(ids) == len(data["obs"])
        for rows in np.array_split(np.arange(len(ids)), 50):
            batch = sampler.get(ids[rows])
            for column in expected:
                assert batch[column].tobytes() == expected[column][rows].tobytes()
    if name == "atari":
        on_disk = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        assert on_disk <= sum(data[column].nbytes for column in workloads.STEP_COLUMNS) / 30
