"""What the users of D4RL, d3rlpy, pandas and Zarr do next with an export."""

import h5py
import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats.common import column, fill, held, plain
from tests.formats.test_training_side import run_peer
from tests.helpers import extra
from tests.integrations.test_d3rlpy import run


def steps(first, *, terminated=False, truncated=False, has_final_obs=True):
    """Three steps, each of which leads to the observation that is one higher."""
    obs, is_last = first + np.arange(3 + has_final_obs, dtype=np.float32), np.arange(3) == 2
    columns = {"obs": np.c_[obs, -obs], "actions": obs[:3, None] / 100, "rewards": obs[:3]}
    return columns | {"terminateds": is_last & terminated, "truncateds": is_last & truncated}


EPISODES = [
    steps(10, terminated=True),
    steps(20, terminated=True, truncated=True),
    steps(30, truncated=True),
    steps(40, has_final_obs=False),
    steps(50, terminated=True, has_final_obs=False),
    steps(60),
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("source"), EPISODES)


@pytest.mark.parametrize("uses_next_observations", [False, True])
def test_d4rls_q_learning_transitions_are_real(source, tmp_path, uses_next_observations):
    """Its `qlearning_dataset` skips timeouts, and takes the next row. Forks take the column."""
    export_dataset(source, tmp_path / "out.hdf5")
    with h5py.File(tmp_path / "out.hdf5") as root:
        data = {name: dataset[()] for name, dataset in root.items()}
    kept = np.flatnonzero(~data["timeouts"][:-1])
    obs, terminals = data["observations"][kept, 0], data["terminals"][kept]
    following = data["next_observations"] if uses_next_observations else data["observations"][1:]
    assert obs[terminals].tolist() == [12, 22, 52]
    assert obs[~terminals].tolist() == [first + n for first in range(10, 70, 10) for n in (0, 1)]
    assert (following[kept, 0] == obs + 1)[~terminals].all()


@pytest.mark.heavy
def test_d3rlpy_trains_on_a_d4rl_export(source, tmp_path):
    export_dataset(source, tmp_path / "out.hdf5")
    code = """
        import h5py
        names = ["observations", "actions", "rewards", "terminals", "timeouts"]
        with h5py.File(sys.argv[2]) as root:
            dataset = d3rlpy.dataset.MDPDataset(*(root[name][:] for name in names))
        _, logs = fit(algos.IQLConfig(batch_size=8), dataset, 3)
        found = [[int(e.observations[0, 0]), len(e), bool(e.terminated)] for e in dataset.episodes]
        print(json.dumps([found, list(logs[0][1].values())]))
    """
    episodes, losses = run(code, source, tmp_path / "out.hdf5")
    assert episodes == [[first, 3, first in (10, 20, 50)] for first in range(10, 70, 10)]
    assert np.isfinite(losses).all()


@pytest.mark.parametrize("suffix", ["npz", pytest.param("parquet", marks=pytest.mark.heavy)])
def test_a_column_marks_the_real_next_observations(source, tmp_path, suffix):
    export_dataset(source, file := tmp_path / f"out.{suffix}")
    data = dict(np.load(file)) if suffix == "npz" else extra("pandas").read_parquet(file)
    obs, following = (np.stack(data[name])[:, 0] for name in ("obs", "next_obs"))
    assert obs[~np.asarray(data["has_next_obs"])].tolist() == [42, 52]
    assert (following == obs + 1).tolist() == data["has_next_obs"].tolist()
    assert obs[np.isnan(following)].tolist() == [42]


@pytest.mark.heavy
def test_pandas_groups_filters_and_saves_a_parquet_export(source, tmp_path, path):
    export_dataset(source, tmp_path / "out.parquet")
    frame = extra("pandas").read_parquet(tmp_path / "out.parquet")
    returns = frame.groupby("episode_id")["rewards"].transform("sum")
    frame[returns > 100].to_parquet(tmp_path / "best.parquet", index=False)
    import_dataset(tmp_path / "best.parquet", path)
    assert plain(held(path)) == plain(held(source)[3:])


@pytest.mark.heavy
@pytest.mark.parametrize("edit", ["without first rows", "without middle rows", "shuffled"])
def test_a_parquet_export_whose_rows_were_edited_gives_no_wrong_step(source, tmp_path, path, edit):
    export_dataset(source, tmp_path / "out.parquet")
    frame = extra("pandas").read_parquet(tmp_path / "out.parquet")
    kept = frame["timestep"] != int(edit == "without middle rows")
    edited = frame.sample(frac=1, random_state=0) if edit == "shuffled" else frame[kept]
    edited.to_parquet(tmp_path / "edited.parquet", index=False)
    with pytest.raises(dr.DiskReplayError, match="removed or reordered"):
        import_dataset(tmp_path / "edited.parquet", path)


@pytest.mark.heavy
def test_zarr_2_adds_an_episode_as_diffusion_policy_does(tmp_path, path):
    export_dataset(fill(tmp_path / "source", EPISODES[:2]), tmp_path / "out.zarr")
    code = """
import zarr
root = zarr.open(sys.argv[1], "a")
for array in root["data"].values():
    array.resize(9, *array.shape[1:])
    array[6:] = array[:3]
root["meta/episode_ends"].append([9])
found["truncateds"] = root["data/truncateds"][:]
"""
    assert np.flatnonzero(run_peer(code, tmp_path / "out.zarr")["truncateds"]).tolist() == [5]
    import_dataset(tmp_path / "out.zarr", path)
    assert column(path, "rewards") == [[10, 11, 12], [20, 21, 22], [10, 11, 12]]


def test_npz_refuses_a_text_that_it_would_shorten(tmp_path, path):
    fill(path, [steps(0) | {"text": np.array(["a", "b\0", "c"], object)}])
    with pytest.raises(dr.DiskReplayError, match="NUL"):
        export_dataset(path, tmp_path / "out.npz")
