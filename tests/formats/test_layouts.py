"""The values of layouts that shift, split or flag their rows in ways of their own."""

import json
import shutil

import numpy as np
import pyarrow.parquet
import pytest
import zarr

from diskreplay.formats import import_dataset
from tests.formats.common import column, held
from tests.formats.test_importing import ARRAYS, OBS, ROWS, assert_holds_the_rows, hdf5

SPANS = [slice(0, 2), slice(2, 5)]
FINAL = [[8.0, 9.0], [10.0, 11.0]]
WITH_FINAL = [np.array([*rows, final]) for rows, final in zip(OBS, FINAL, strict=True)]
ACTIONS, REWARDS = ARRAYS["actions"], ARRAYS["rewards"]


def assert_holds_the_steps(path):
    assert column(path, "obs") == OBS
    assert column(path, "actions") == [[1, 0], [2, 3, 1]]
    assert column(path, "rewards") == [[0.5, 1.5], [2.5, 3.5, 4.5]]


def assert_holds_the_final_obs(path):
    assert column(path, "next_obs") == [rows[1:].tolist() for rows in WITH_FINAL]


def assert_terminated_then_truncated(path):
    assert column(path, "terminateds") == [[False, True], [False, False, False]]
    assert column(path, "truncateds") == [[False, False], [False, False, True]]


def test_d3rlpy_1_splits_only_at_episode_terminals(tmp_path, path):
    flags = {"terminals": [1.0, 1, 0, 0, 0], "episode_terminals": [0.0, 1, 0, 0, 1]}
    assert import_dataset(hdf5(tmp_path / "data", ARRAYS | flags), path)["format"] == "d3rlpy"
    assert_holds_the_steps(path)
    assert_terminated_then_truncated(path)


def test_d3rlpy_2(tmp_path, path):
    arrays = {"num_episodes": 2, "version": "2.1"}
    for number, span in enumerate(SPANS):
        arrays |= {
            f"observations_{number}": OBS[number],
            f"actions_{number}": ACTIONS[span, None],
            f"rewards_{number}": REWARDS[span, None],
            f"terminated_{number}": number == 0,
        }
    assert import_dataset(hdf5(tmp_path / "data", arrays), path)["format"] == "d3rlpy"
    assert_holds_the_steps(path)
    assert_terminated_then_truncated(path)


def test_maniskill(tmp_path, path):
    arrays = {}
    for name, span, obs in zip(("traj_2", "traj_10"), SPANS, WITH_FINAL, strict=True):
        arrays |= {
            f"{name}/obs": obs,
            f"{name}/env_states": -obs,
            f"{name}/actions": ACTIONS[span],
            f"{name}/rewards": REWARDS[span],
            f"{name}/terminated": (np.arange(5) == 1)[span],
            f"{name}/truncated": (np.arange(5) == 4)[span],
        }
    metas = [{"episode_id": 2, "seed": 7}, {"episode_id": 10, "seed": 8}]
    (tmp_path / "data.json").write_text(json.dumps({"episodes": metas}))
    assert import_dataset(hdf5(tmp_path / "data.h5", arrays), path)["format"] == "maniskill"
    assert_holds_the_steps(path)
    assert_holds_the_final_obs(path)
    assert_terminated_then_truncated(path)
    assert column(path, "env_states") == [(-np.array(rows)).tolist() for rows in OBS]
    assert [each["meta"] for each in held(path)] == [own | {"source": "data.h5"} for own in metas]


def test_rllib_parquet_episodes_go_on_across_files(tmp_path, path):
    after = [row for rows in WITH_FINAL for row in rows[1:].tolist()]
    steps = [
        {"eps_id": e, "obs": [x, y], "new_obs": new, "actions": a, "rewards": r, "dones": done == 1}
        for (e, _, x, y, a, r, done), new in zip(ROWS, after, strict=True)
    ]
    (folder := tmp_path / "data").mkdir()
    for name, part in {"part-2": steps[:3], "part-10": steps[3:]}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), folder / f"{name}.parquet")
    assert import_dataset(folder, path)["format"] == "rllib-parquet"
    assert_holds_the_rows(path)
    assert_holds_the_final_obs(path)


@pytest.mark.parametrize("version", [2, 3])
def test_zipped_zarr(tmp_path, path, version):
    root = zarr.open_group(tmp_path / "root", mode="w", zarr_format=version)
    root.create_array("data/state", data=ARRAYS["observations"], chunks=(2, 2))
    root.create_array("data/action", data=ACTIONS, chunks=(2,))
    root.create_array("meta/episode_ends", data=np.array([2, 5]))
    file = shutil.make_archive(str(tmp_path / "data.zarr"), "zip", tmp_path / "root")
    assert import_dataset(file, path)["format"] == "zarr"
    assert [each["obs"]["state"].tolist() for each in held(path)] == OBS
    assert column(path, "actions") == [[1, 0], [2, 3, 1]]


def test_imitation_has_one_more_obs_for_each_episode(tmp_path, path):
    file, obs = tmp_path / "data.npz", np.concatenate(WITH_FINAL)
    np.savez(file, obs=obs, acts=ACTIONS, rews=REWARDS, indices=[2], terminal=[True, False])
    import_dataset(file, path)
    assert_holds_the_steps(path)
    assert_holds_the_final_obs(path)
    assert column(path, "terminateds") == [[False, True], [False, False, False]]


def test_stable_baselines_marks_first_rows(tmp_path, path):
    np.savez(
        file := tmp_path / "data.npz",
        obs=ARRAYS["observations"],
        actions=ACTIONS,
        rewards=REWARDS,
        episode_starts=[True, False, True, False, False],
        episode_returns=[2.0, 10.5],
    )
    import_dataset(file, path)
    assert_holds_the_steps(path)


def test_a_file_for_each_episode_has_a_dummy_first_row(tmp_path, path):
    (folder := tmp_path / "data").mkdir()
    for number, discount in enumerate([[0, 1, 0], [1, 1, 1, 1]]):
        np.savez(
            folder / f"episode_{9 + number}.npz",
            observation=WITH_FINAL[number],
            action=np.append(0, ACTIONS[SPANS[number]]),
            reward=np.append(0, REWARDS[SPANS[number]]),
            discount=discount,
        )
    import_dataset(folder, path)
    assert_holds_the_steps(path)
    assert_holds_the_final_obs(path)
    assert_terminated_then_truncated(path)
