"""Arrays that users have saved themselves: their names, their axes and their episodes' ends."""

import shutil

import h5py
import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests import cli
from tests.formats.common import column, episode, fill, held, plain
from tests.formats.test_importing import ARRAYS, OBS, assert_holds_the_rows, hdf5, written


def as_zarr(file, arrays):
    root = zarr.open_group(file, mode="w")
    for name, array in arrays.items():
        root.create_array(name, data=np.asarray(array))
    return file


def npz(file, arrays):
    np.savez(file := file.with_suffix(".npz"), **arrays)
    return file


@pytest.fixture(params=[npz, hdf5, as_zarr])
def save(request, tmp_path):
    return lambda arrays: request.param(tmp_path / "source", arrays)


STATES, ACTIONS, REWARDS, ENDS = ARRAYS.values()
HOME_MADE = {"x": STATES, "next_x": STATES + 1, "expert": ACTIONS, "gain": REWARDS, "alive": ~ENDS}
FLAGS = ["--map", "obs=x", "--map", "actions=expert", "--map", "rewards=gain"]
FLAGS += ["--map", "terminateds=!alive", "--gaps", "join"]


def notes(report):
    return " ".join(report["notes"])


def test_a_mapping_and_drops(save, path):
    source = save(HOME_MADE | {"debug_a": np.zeros(5), "debug_b": np.zeros(9), "kept": ACTIONS})
    cli.run("import", source, path, *FLAGS, "--drop", "debug_*")
    assert_holds_the_rows(path)
    assert column(path, "next_obs") == [(np.array(rows) + 1).tolist() for rows in OBS]
    assert held(path)[0].keys() == {
        *("obs", "next_obs", "actions", "rewards", "terminateds", "kept", "meta", "finished")
    }


def test_an_error_lists_the_names_that_are_there(save, path):
    source = save(HOME_MADE)
    for flags, told in [([], "--map obs=NAME"), (["--map", "obs=y"], "is called 'y'")]:
        output = " ".join(cli.run("import", source, path, *flags, status=2).split())
        assert told in output
        assert all(repr(name) in output for name in HOME_MADE)
    assert not path.exists()


def test_states_are_observations_only_where_there_are_no_others(save, path, tmp_path):
    arrays = {"states": STATES, "actions": ACTIONS, "rewards": REWARDS, "dones": ENDS}
    import_dataset(source := save(arrays | {"obs": -STATES}), path)
    assert column(path, "states") == OBS
    import_dataset(source, tmp_path / "mapped", mapping={"obs": "states"}, drop="obs")
    assert_holds_the_rows(tmp_path / "mapped")
    import_dataset(npz(tmp_path / "alone", arrays), tmp_path / "plain")
    assert_holds_the_rows(tmp_path / "plain")


def test_several_arrays_become_the_parts_of_a_role(save, path):
    frames = np.arange(5 * 12, dtype=np.uint8).reshape(5, 2, 2, 3)
    source = save({"obs_rgb": frames, "obs_arm": STATES, "act": ACTIONS, "done": ENDS})
    import_dataset(source, path, mapping={"obs": "obs_*"})
    assert plain(held(path)[1]["obs"]) == plain({"obs_arm": STATES[2:], "obs_rgb": frames[2:]})


@pytest.mark.parametrize(
    ("more", "mapping"),
    [
        ({"run": [7, 7, 3, 3, 3]}, {"episode": "run"}),
        ({"n": [0, 1, 0, 1, 2]}, {"step": "n"}),
        ({"episode_id": [7, 7, 3, 3, 3]}, None),
        ({"episode_ends": [2, 5]}, None),
        ({"episode_ends": ENDS}, None),
        ({"episode_starts": [0, 2]}, None),
    ],
)
def test_episodes_without_flags(save, path, more, mapping):
    import_dataset(save({"obs": STATES, "actions": ACTIONS} | more), path, mapping=mapping)
    assert column(path, "obs") == OBS


def test_an_id_may_come_again_only_if_flags_end_the_episodes(tmp_path, path):
    arrays = {"obs": STATES, "actions": ACTIONS, "episode": [0, 0, 1, 0, 0]}
    with pytest.raises(dr.DiskReplayError, match="ids come again"):
        import_dataset(npz(tmp_path / "a", arrays), path)
    import_dataset(npz(tmp_path / "a", arrays | {"done": [0, 1, 1, 0, 1]}), path)
    assert column(path, "actions") == [[1, 0], [2], [3, 1]]


def test_a_group_for_each_episode(tmp_path, path):
    arrays = {
        f"run_{number}/{name}": array[rows]
        for number, rows in {2: slice(2), 10: slice(2, 5)}.items()
        for name, array in HOME_MADE.items()
    }
    cli.run("import", hdf5(tmp_path / "a.h5", arrays), path, *FLAGS)
    assert_holds_the_rows(path)
    assert [each["meta"]["name"] for each in held(path)] == ["run_2", "run_10"]


def grid(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_a_longer_second_axis_of_obs_shows_episodes(save, path):
    import_dataset(
        save({"obs": grid(3, 6, 2), "actions": grid(3, 5, 4), "rewards": grid(3, 5)}), path
    )
    assert column(path, "obs") == grid(3, 6, 2)[:, :-1].tolist()
    assert column(path, "next_obs") == grid(3, 6, 2)[:, 1:].tolist()
    assert column(path, "actions") == grid(3, 5, 4).tolist()
    assert column(path, "rewards") == grid(3, 5).tolist()


@pytest.mark.parametrize(
    ("axes", "rewards"),
    [
        ("episode,time", grid(3, 5).tolist()),
        ("time,env", grid(3, 5).T.tolist()),
        ("time", [grid(3, 5).tolist()]),
    ],
)
def test_axes_that_could_be_either_need_the_option(save, path, axes, rewards):
    source = save({"obs": grid(3, 5, 2), "actions": grid(3, 5, 4), "rewards": grid(3, 5)})
    with pytest.raises(dr.DiskReplayError, match="--axes"):
        import_dataset(source, path)
    cli.run("import", source, path, "--axes", axes)
    assert column(path, "rewards") == rewards


@pytest.mark.parametrize(
    "more",
    [
        {"obs": grid(3, 5, 2), "rewards": grid(3, 5), "terminated": [1, 0, 1]},
        {"obs": grid(3, 6, 2), "rewards": grid(3, 6)},
        {"obs": grid(3, 6, 2), "rewards": grid(3)},
        {"obs/x": grid(3, 6, 2), "obs/goal": grid(3, 2), "rewards": grid(3, 5)},
        {"obs": grid(3, 5, 2), "rewards": grid(3), "lengths": [5, 2, 3]},
        {"obs": grid(3, 5, 2)},
    ],
)
def test_other_doubtful_axes(tmp_path, path, more):
    with pytest.raises(dr.DiskReplayError, match="--axes"):
        import_dataset(npz(tmp_path / "a", {"actions": grid(3, 5, 4)} | more), path)


@pytest.mark.parametrize(
    "arrays",
    [
        {"obs": grid(6, 3, 8, 8), "actions": grid(6, 3)},
        {"obs": grid(6, 4), "actions": grid(6, 3), "rewards": grid(6)},
        {"obs": grid(6, 2, 5), "actions": grid(6, 2, 4), "rewards": grid(6)},
        {"obs/qpos": grid(6, 14), "obs/top": grid(6, 8, 8, 3), "actions": grid(6, 14)},
    ],
    ids=["channels first", "vectors", "agents", "ALOHA"],
)
def test_axes_that_agree_by_chance_are_steps(tmp_path, path, arrays):
    import_dataset(npz(tmp_path / "a", arrays), path)
    assert column(path, "actions") == [arrays["actions"].tolist()]


@pytest.mark.parametrize(
    ("more", "mapping"),
    [
        ({"episode_starts": [[1, 1], [0, 1], [1, 0]]}, None),
        ({"run": [[0, 5], [0, 6], [1, 6]]}, {"episode": "run"}),
    ],
)
def test_marks_cut_each_environments_steps(tmp_path, path, more, mapping):
    source = npz(tmp_path / "a", {"obs": grid(3, 2, 4), "actions": grid(3, 2)} | more)
    import_dataset(source, path, axes="time,env", mapping=mapping)
    assert sorted(column(path, "actions")) == [[0, 2], [1], [3, 5], [4]]


@pytest.mark.parametrize("more", [{"done": ENDS}, {"episode": [0, 0, 1, 1, 1]}])
def test_one_more_obs_after_several_episodes(tmp_path, path, more):
    arrays = {"obs": [*STATES, [9, 9]], "actions": ACTIONS}
    import_dataset(npz(tmp_path / "a", arrays | more), path)
    assert column(path, "obs") == OBS


@pytest.mark.parametrize("names", [["terminated"], ["timeout"], ["terminated", "timeout"]])
def test_a_time_limit_is_no_terminal_state(save, path, names):
    others = {"terminated": [0, 0, 0, 0, 1], "timeout": [0, 1, 0, 0, 0]}
    flags = {"done": ENDS} | {name: others[name] for name in names}
    import_dataset(save({"obs": STATES, "actions": ACTIONS} | flags), path)
    assert column(path, "terminateds") == [[0, 0], [0, 0, 1]]


@pytest.mark.parametrize("group", ["episode_{}", "traj_{}", "data/ep_{}"])
def test_groups_that_are_named_like_a_librarys(tmp_path, path, group):
    arrays = {
        f"{group.format(number)}/{name}": array[rows]
        for number, rows in enumerate([slice(2), slice(2, 5)])
        for name, array in ARRAYS.items()
    }
    import_dataset(hdf5(tmp_path / "a.h5", arrays), path)
    assert_holds_the_rows(path)


@pytest.mark.parametrize(
    ("more", "mapping", "told"),
    [
        ({"gain": [1, 2]}, {"rewards": "gain"}, "lengths do not agree"),
        ({"is_done": ENDS}, None, "--map terminateds=is_done"),
        ({"run": [0] * 5, "n": [1, 0, 2, 3, 4]}, {"episode": "run", "step": "n"}, "--gaps"),
    ],
)
def test_what_does_not_fit_is_explained(tmp_path, path, more, mapping, told):
    source = npz(tmp_path / "a", {"obs": STATES, "actions": ACTIONS} | more)
    with pytest.raises(dr.DiskReplayError, match=told):
        import_dataset(source, path, mapping=mapping)


def test_flags_cut_each_environments_steps(tmp_path, path):
    arrays = {"obs": grid(3, 2, 4), "actions": grid(3, 2), "dones": [[0, 1], [1, 0], [0, 0]]}
    import_dataset(npz(tmp_path / "a", arrays), path, axes="time,env")
    found = sorted((e["meta"]["env"], e["actions"].tolist(), e["finished"]) for e in held(path))
    assert found == [(0, [0, 2], True), (0, [4], False), (1, [1], True), (1, [3, 5], False)]


@pytest.mark.parametrize(
    "more",
    [
        {"lengths": [2, 4]},
        {"mask": [[1, 1, 0, 0], [1, 1, 1, 1]]},
        {"dones": [[0, 1, 0, 0], [0, 0, 0, 1]]},
        {"dones": [[0, 1, 1, 1], [0, 0, 0, 1]]},
    ],
)
def test_padding_is_left_out(tmp_path, path, more):
    arrays = {"obs": grid(2, 5, 3), "actions": [[1, 2, 0, 0], [3, 4, 5, 6]]} | more
    import_dataset(npz(tmp_path / "a", arrays), path, axes="episode,time")
    assert column(path, "actions") == [[1, 2], [3, 4, 5, 6]]
    assert column(path, "next_obs")[0] == grid(2, 5, 3)[0, 1:3].tolist()


def walks(tmp_path, **flags):
    """Two of four steps, which are near the goal from their second step on."""
    arrays = {"observations": grid(8, 2), "actions": grid(8), "rewards": grid(8)}
    return hdf5(tmp_path / "a.hdf5", arrays | {"terminals": [0, 1, 1, 1, 0, 1, 1, 0]} | flags)


def test_a_step_limit_where_there_are_no_timeouts(tmp_path, path):
    source = walks(tmp_path, terminals=[0, 1, 0, 0, 0, 0, 0, 1])
    cli.run("import", source, path, "--max-episode-steps", 3)
    assert column(path, "actions") == [[0, 1], [2, 3, 4], [5, 6, 7]]
    assert column(path, "truncateds") == [[0, 0], [0, 0, 1], [0, 0, 0]]


def test_repeated_terminals_do_not_restart_a_step_limit(tmp_path, path):
    import_dataset(walks(tmp_path), path, ignore_terminals=True, max_episode_steps=4)
    assert column(path, "actions") == [[0, 1], [4, 5], [7]]
    assert column(path, "truncateds")[-1] == [True]


CHUNK = {
    "image": np.array([0, 1, 2, 100, 101, 102, 103], np.uint8),
    "action": np.array([5, 6, 0, 7, 8, 9, 0]),
    "reward": np.array([0.0, 1, 2, 0, 3, 4, 5]),
    "is_first": np.array([1, 0, 0, 1, 0, 0, 0], bool),
    "is_last": np.array([0, 0, 1, 0, 0, 0, 1], bool),
    "is_terminal": np.array([0, 0, 1, 0, 0, 0, 0], bool),
}


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"stepid": np.zeros((7, 20), np.uint8), "dyn/deter": grid(7, 8)},
        {"action": np.roll(CHUNK["action"], 1)},
        {"action": [1, 5, 6, 1, 7, 8, 9], "discount": np.ones(7)},
    ],
    ids=["at the row", "with today's own arrays", "with dummy rows", "whose actions are not 0"],
)
@pytest.mark.parametrize("drop", [(), "is_first"])
def test_one_file_with_two_of_dreamers_episodes(tmp_path, path, more, drop):
    import_dataset(npz(tmp_path / "a", CHUNK | more), path, drop=drop)
    assert column(path, "obs") == [[0, 1], [100, 101, 102]]
    assert column(path, "next_obs") == [[1, 2], [101, 102, 103]]
    assert column(path, "actions") == [[5, 6], [7, 8, 9]]
    assert column(path, "rewards") == [[1, 2], [3, 4, 5]]
    assert column(path, "terminateds") == [[0, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ({"discount": 0.99}, {}),
        ({"discount": np.ones(5), "next_obs": np.roll(STATES, -1, axis=0)}, {}),
        ({"discount": np.ones(5)}, {"axes": "time"}),
    ],
)
def test_a_discount_does_not_make_steps_dreamers(tmp_path, path, more, options):
    arrays = {"obs": STATES, "action": ACTIONS, "reward": REWARDS, "done": ENDS}
    import_dataset(npz(tmp_path / "a", arrays | more), path, **options)
    assert_holds_the_rows(path)


def test_an_option_that_would_do_nothing_is_refused(tmp_path, path):
    with pytest.raises(dr.DiskReplayError, match=r"layout of DreamerV3.*'max_episode_steps'"):
        import_dataset(npz(tmp_path / "a", CHUNK), path, max_episode_steps=2)
    with pytest.raises(dr.DiskReplayError, match="keep_last_row is for rlds; and this is npz"):
        import_dataset(npz(tmp_path / "a", ARRAYS), path, keep_last_row=True)


def test_robocasa_has_more_states_than_actions(tmp_path, path):
    arrays = {}
    for name, rows, states in (("demo_1", slice(2), 3), ("demo_2", slice(2, 5), 7)):
        own = {"obs/arm": STATES[rows], "actions": ACTIONS[rows], "states": grid(states, 4)}
        arrays |= {f"data/{name}/{key}": array for key, array in own.items()}
    assert "'states' has no row" in notes(import_dataset(hdf5(tmp_path / "a.h5", arrays), path))
    assert [each["obs"]["arm"].tolist() for each in held(path)] == OBS
    assert "states" not in held(path)[0]


def test_what_cannot_be_read_can_be_dropped(tmp_path, path):
    with h5py.File(source := hdf5(tmp_path / "a.h5", ARRAYS), "a") as root:
        root.create_dataset("huge", (5, 1 << 30), "u1", chunks=(1, 1024))
    with pytest.raises(dr.DiskReplayError, match="huge"):
        import_dataset(source, path)
    import_dataset(source, path, drop="huge")
    assert_holds_the_rows(path)


def test_a_zipped_store(tmp_path, path):
    source = fill(tmp_path / "source", [episode(3), episode(2, 1)])
    file = shutil.make_archive(str(tmp_path / "store"), "zip", tmp_path, "source")
    assert import_dataset(file, path)["format"] == "diskreplay"
    assert plain(held(path)) == plain(held(source))


@pytest.mark.parametrize("name", ["a.hdf5", "a.csv", "a.parquet", "a.npz"])
def test_a_pointer_of_git_lfs_is_told_from_data(tmp_path, path, name):
    file = written(tmp_path / name, "version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with pytest.raises(dr.DiskReplayError, match="git lfs pull"):
        import_dataset(file, path)


@pytest.mark.parametrize("mode", ["r", "a"])
def test_opening_a_dataset_advises_importing_it(tmp_path, mode):
    with pytest.raises(dr.DiskReplayError, match="diskreplay import"):
        dr.open(hdf5(tmp_path / "x.hdf5", ARRAYS), mode)


def test_a_files_attributes_are_kept(tmp_path, path):
    arrays = {f"episode_{n}/{k}": v for n in range(2) for k, v in HOME_MADE.items()}
    with h5py.File(source := hdf5(tmp_path / "a.h5", arrays), "a") as root:
        root.attrs.update({"hz": 50, "robot": b"arm"})
    cli.run("import", source, path, *FLAGS)
    assert cli.facts("info", path)["tables"]["default"]["attrs"] == {"hz": 50, "robot": "arm"}


@pytest.mark.parametrize(("name", "pattern"), [("run", "ru*"), ("info/run", "info/run")])
def test_environments_are_cut_by_any_array_that_is_mapped_to_episode(tmp_path, path, name, pattern):
    runs = np.repeat([[0, 1], [2, 3]], 3, axis=0)
    source = npz(tmp_path / "a", {"obs": np.zeros((6, 2, 3)), "actions": 0 * runs, name: runs})
    import_dataset(source, path, axes="time,env", mapping={"episode": pattern})
    with dr.open(path) as store:
        assert store.episodes()["length"].tolist() == [3] * 4
