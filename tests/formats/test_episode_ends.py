"""No import joins rows that did not follow each other. Observation 2 never led to 101."""

import gzip
import pickle

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests import cli
from tests.formats.common import column, held
from tests.formats.test_importing import MakesFolder, hdf5, lines, written
from tests.formats.test_own_arrays import npz
from tests.helpers import everything


def saved(tmp_path, obs, **more):
    return npz(tmp_path / "a", {"obs": obs, "actions": np.zeros(len(obs))} | more)


def refusal(source, path, **options):
    with pytest.raises(dr.DiskReplayError) as raised:
        import_dataset(source, path, **options)
    assert not path.exists()
    return str(raised.value)


@pytest.mark.parametrize(
    "more",
    [
        {"timestep": [0, 1, 0, 1]},
        {"timestep": [1.0, 2.0, 1.0, 2.0], "done": [0, 0, 0, 0]},
        {"Step": np.uint8([[0], [4], [0], [4]])},
        {"t": [0.0, 0.05, 0.0, 0.05]},
        {"episode": [0, 0, 0, 0], "t": [0, 1, 0, 1]},
        {"env_id": [0, 0, 1, 1], "done": [0, 0, 0, 1]},
        {"next_obs": [2, 3, 102, 103], "terminals": [0, 0, 0, 1], "obs": [1, 2, 101, 102]},
    ],
)
def test_what_shows_a_restart_ends_the_episode(tmp_path, path, more):
    arrays = {"obs": [1, 2, 101, 102], "actions": np.zeros(4)} | more
    import_dataset(npz(tmp_path / "a", arrays), path)
    assert column(path, "obs") == [[1, 2], [101, 102]]
    assert all(name in held(path)[0] for name in more.keys() - {"done", "terminals"})


@pytest.mark.parametrize(
    "more",
    [
        {"t": [20.5, 18.25, 19.0, 31.0]},
        {"t": [0.0, 0.3, 0.4, 2.5]},
        {"t": [0.0, 0.101, 0.2, 0.299]},
        {"timestep": [0.02] * 4},
        {"step": [8, 12, 16, 20]},
        {"env": ["ant"] * 4},
    ],
)
def test_what_shows_no_end_is_only_a_column(tmp_path, path, more):
    import_dataset(saved(tmp_path, [1, 2, 3, 4], **more), path)
    assert all(column(path, name) == [values] for name, values in more.items())


@pytest.mark.parametrize(
    "more",
    [
        {"timestep": [0, 1, 50, 51]},
        {"timestep": [5, 9, 6, 10]},
        {"infos/timestep": [0, 1, 50, 51]},
        {"run": [3, 3, 4, 4]},
        {"t": [0.0, 0.1, 5.0, 5.1]},
        {"episode": [7, 7, 7, 7], "step": [0, 1, 50, 51], "done": [0, 0, 0, 1]},
    ],
)
def test_steps_that_skip_or_go_back_need_an_option(tmp_path, path, more):
    source = saved(tmp_path, [1, 2, 101, 102], **more)
    assert "after row 1. If an episode ends at such places, pass gaps=" in refusal(source, path)
    cli.run("import", source, path, "--gaps", "split")
    assert column(path, "obs") == [[1, 2], [101, 102]]
    assert not held(path)[0]["finished"]
    import_dataset(source, tmp_path / "joined", gaps="join")
    assert column(tmp_path / "joined", "obs") == [[1, 2, 101, 102]]


@pytest.mark.parametrize("name", ["env", "worker_id", "who"])
@pytest.mark.parametrize("ids", [[0, 1] * 3, ["b", "a"] * 3])
def test_environments_that_take_turns(tmp_path, path, name, ids):
    more = {name: ids, "done": [0, 0, 1, 0, 0, 0], "t": [0, 0, 1, 1, 0, 2]}
    source, flags = saved(tmp_path, [1, 101, 2, 102, 11, 103], **more), []
    if name == "who":
        assert "--map env=NAME" in refusal(source, path)
        flags = ["--map", "env=who"]
    cli.run("import", source, path, *flags)
    found = sorted((e["obs"].tolist(), e["meta"]["env"], e["finished"]) for e in held(path))
    assert found == [
        ([1, 2], ids[0], True),
        ([11], ids[0], False),
        ([101, 102, 103], ids[1], False),
    ]


def test_ids_that_come_again(tmp_path, path):
    source = saved(tmp_path, [1, 2, 11, 12, 101], episode=[0, 0, 1, 1, 0])
    assert "--gaps split" in refusal(source, path)
    import_dataset(source, path, gaps="split")
    assert column(path, "obs") == [[1, 2], [11, 12], [101]]
    import_dataset(source, tmp_path / "joined", gaps="join")
    assert sorted(column(tmp_path / "joined", "obs")) == [[1, 2, 101], [11, 12]]


def test_steps_show_whether_an_id_is_used_again(tmp_path, path):
    arrays = {"episode": [0, 0, 1, 0], "done": [0, 0, 1, 0]}
    assert "--gaps join" in refusal(saved(tmp_path, [1, 2, 11, 3], t=[0, 1, 0, 2], **arrays), path)
    import_dataset(saved(tmp_path, [1, 2, 11, 101], t=[0, 1, 0, 0], **arrays), path)
    assert column(path, "obs") == [[1, 2], [11], [101]]


def test_environments_that_take_turns_unnamed_are_refused(tmp_path, path):
    source = saved(tmp_path, [1, 101, 2, 102], timestep=[0, 0, 1, 1], done=[0, 0, 1, 1])
    assert "--map env=NAME" in refusal(source, path)


def test_steps_cut_each_environment_of_a_vector(tmp_path, path):
    obs = np.array([[1, 11], [2, 12], [101, 13]])
    arrays = {"obs": obs, "actions": obs, "timestep": [[0, 0], [1, 1], [0, 2]]}
    import_dataset(npz(tmp_path / "a", arrays), path, axes="time,env")
    assert sorted(column(path, "obs")) == [[1, 2], [11, 12, 13], [101]]


@pytest.mark.parametrize("name", ["done", "timeouts", "rewards"])
@pytest.mark.parametrize("axes", ["time", "time,env", "episode,time"])
def test_flags_and_rewards_that_do_not_fit_are_not_left_out(tmp_path, path, name, axes):
    arrays = {"obs": np.ones((3, 4)), "actions": np.ones((3, 4)), name: np.zeros((2, 4))}
    assert "drop" in refusal(npz(tmp_path / "a", arrays), path, axes=axes)


@pytest.mark.parametrize("save", [npz, hdf5])
def test_a_single_flag_is_the_last_steps(tmp_path, path, save):
    import_dataset(save(tmp_path / "a", {"obs": [1, 2, 3], "actions": [0, 0], "done": True}), path)
    assert column(path, "terminateds") == [[False, True]]


def test_rllibs_equal_observations_may_be_integers_and_floats(tmp_path, path):
    step = {"type": "SampleBatch", "eps_id": [0], "actions": [0]}
    steps = [step | {"obs": [0.5], "new_obs": [1]}, step | {"obs": [1.0], "new_obs": [1.5]}]
    import_dataset(written(tmp_path / "out.json", lines(steps)), path)
    assert column(path, "obs") == [[0.5, 1]]


def test_steps_cut_an_entry_of_the_first_axis(tmp_path, path):
    obs = np.array([[1, 2, 101], [11, 12, 13]])
    arrays = {"obs": obs, "actions": obs, "timestep": [[0, 1, 0], [0, 1, 2]]}
    import_dataset(npz(tmp_path / "a", arrays), path, axes="episode,time")
    assert column(path, "obs") == [[1, 2], [101], [11, 12, 13]]


def test_a_group_whose_next_observations_never_match_needs_an_option(tmp_path, path):
    arrays = {"ep_0/obs": [1.0, 2, 3], "ep_0/next_obs": [2.1, 3.1, 4.1], "ep_0/actions": [0] * 3}
    source = hdf5(tmp_path / "a.h5", arrays)
    assert "not the next obs" in refusal(source, path)
    import_dataset(source, path, gaps="join")
    assert column(path, "obs") == [[1, 2, 3]]


@pytest.fixture(params=["npz", "jsonl"])
def table(request, tmp_path):
    """Saves four rows, with more columns, as arrays or as a log."""

    def save(more):
        columns = {"obs": [1, 2, 101, 102], "actions": [0] * 4, "terminated": [0, 0, 0, 1]} | more
        columns = {name: values for name, values in columns.items() if values}
        if request.param == "npz":
            return npz(tmp_path / "a", columns)
        rows = [{name: own[row] for name, own in columns.items()} for row in range(4)]
        return written(tmp_path / "log", lines(rows))

    return save


@pytest.mark.parametrize(
    "more",
    [
        {"is_truncated": [0, 1, 0, 0]},
        {"done": [0, 1, 0, 1]},
        {"done": [0, 1, 0, 1], "time_outs": [0, 1, 0, 0]},
        {"done": [0, 1, 0, 1], "terminated": None, "TimeLimit.truncated": [0, 1, 0, 0]},
        {"is_last": [0, 1, 0, 1]},
        {"episode_start": [1, 0, 1, 0]},
        {"episode_step": [0, 1, 0, 1]},
        {"next_obs": [2, 3, 102, 103]},
        {"next_obs": [2, 3, 102, 103], "env": [0] * 4},
    ],
)
def test_an_end_under_another_name_is_no_terminal(table, path, more):
    import_dataset(table(more), path)
    assert column(path, "obs") == [[1, 2], [101, 102]]
    assert column(path, "terminateds") == [[0, 0], [0, 1]]


@pytest.mark.parametrize(
    "more",
    [
        {"t": [20.5, 21.5, 20.5, 21.5]},
        {"t": [20, 21, 20, 21]},
        {"timestep": [0.01, 0.02, 0.01, 0.02]},
        {"time": [0.0, 0.1, 0.0, 0.1]},
        {"global_step": [0, 1, 50, 51]},
        {"hit_time_limit": [0, 1, 0, 0]},
        {"reset": [1, 0, 1, 0]},
        {"episode_length": [9, 9, 2, 2]},
        {"game_ids": [0, 0, 1, 1]},
        {"episode": [0] * 4, "step": [0, 1, 2, 3], "run": [0, 0, 1, 1]},
        {"episode": [0, 0, 0, 1], "next_obs": [2, 3, 102, 103], "obs": [1, 2, 101, 102]},
    ],
)
def test_a_column_that_disagrees_with_the_cuts_is_a_doubt(tmp_path, table, path, more):
    source = table(more)
    assert "--gaps split" in refusal(source, path)
    import_dataset(source, path, gaps="split")
    assert column(path, "obs")[0] == [1, 2]
    import_dataset(source, tmp_path / "joined", gaps="join")
    assert column(tmp_path / "joined", "obs")[0][:3] == [1, 2, 101]


def test_shuffled_tuples_are_not_chained(table, path):
    source = table({"next_obs": [7, 8, 9, 10]})
    assert "not the next obs" in refusal(source, path)
    import_dataset(source, path, gaps="split")
    assert column(path, "next_obs") == [[7], [8], [9], [10]]


def test_milliseconds_may_be_rounded(table, path):
    import_dataset(table({"t": [0, 33, 67, 100]}), path)
    assert column(path, "obs") == [[1, 2, 101, 102]]


def test_a_time_limit_in_a_logs_infos(tmp_path, path):
    infos = [{"TimeLimit.truncated": True}, {}]
    rows = [{"obs": 1, "action": 0, "done": True, "info": each} for each in infos]
    import_dataset(written(tmp_path / "log", lines(rows)), path)
    assert (column(path, "terminateds"), column(path, "truncateds")) == ([[0], [1]], [[1], [0]])


def test_lengths_end_episodes(tmp_path, path):
    assert "adds up to 3" in refusal(saved(tmp_path, [1, 2, 101, 102], traj_lengths=[1, 2]), path)
    import_dataset(saved(tmp_path, [1, 2, 101, 102], traj_lengths=[2, 2]), path)
    assert column(path, "obs") == [[1, 2], [101, 102]]


def test_a_demonstration_with_a_gap(tmp_path, path):
    arrays = {"obs/x": [1, 2, 101], "actions": [0] * 3, "timestep": [0, 1, 50]}
    source = hdf5(tmp_path / "a.h5", {f"data/demo_0/{n}": own for n, own in arrays.items()})
    assert "--gaps split" in refusal(source, path)
    import_dataset(source, path, gaps="split")
    assert column(path, "timestep") == [[0, 1], [50]]


def d4rl(tmp_path, terminals, **more):
    rows = np.arange(len(terminals), dtype=np.float32)
    arrays = {"observations": rows, "actions": rows, "rewards": np.float32(terminals)}
    return hdf5(tmp_path / "a.hdf5", arrays | {"terminals": terminals} | more)


def test_d4rl_without_any_end_needs_an_option(tmp_path, path):
    source = d4rl(tmp_path, [0] * 6)
    assert "--max-episode-steps" in refusal(source, path)
    import_dataset(source, path, max_episode_steps=3)
    assert column(path, "obs") == [[0, 1, 2], [3, 4, 5]]
    import_dataset(source, tmp_path / "walk", gaps="join")
    assert column(tmp_path / "walk", "obs") == [[0, 1, 2, 3, 4, 5]]


@pytest.mark.parametrize("flag", ["terminals", "terminated"])
def test_a_longer_walk_than_any_limit_of_d4rl_needs_an_option(tmp_path, path, flag):
    rows = np.arange(1500.0)
    source = saved(tmp_path, rows, rewards=rows, **{flag: np.isin(rows, [99, 1499])})
    assert "no terminal in 1,400 rows" in refusal(source, path)
    import_dataset(source, path, max_episode_steps=1000)
    assert list(map(len, column(path, "obs"))) == [100, 1000, 400]


@pytest.mark.parametrize("flag", ["terminals", "terminated"])
def test_observations_show_a_reset_that_no_flag_marks(tmp_path, path, flag):
    def walks(*lengths):
        obs = np.concatenate([np.c_[np.arange(n), np.ones(n)] / 10 for n in lengths])
        ends = np.concatenate([np.arange(n) == (n - 1 if n < 50 else -1) for n in lengths])
        arrays = {"observations": obs, "actions": obs[:, 0], "rewards": obs[:, 0], flag: ends}
        return hdf5(tmp_path / "a.hdf5", arrays)

    source = walks(30, 50, 40, 20)
    assert "`obs` leaps as at a reset after row 79" in refusal(source, path)
    import_dataset(source, path, max_episode_steps=50)
    assert list(map(len, column(path, "obs"))) == [30, 50, 40, 20]
    import_dataset(walks(30, 49, 40, 20), tmp_path / "all terminal")
    assert list(map(len, column(tmp_path / "all terminal", "obs"))) == [30, 49, 40, 20]


def test_a_log_that_begins_within_an_episode_is_split_at_each_reset(tmp_path, path):
    rows = [{"obs": t % 20 / 10, "action": 0, "terminated": False} for t in range(13, 85)]
    import_dataset(written(tmp_path / "log", lines(rows)), path, gaps="split")
    assert list(map(len, column(path, "obs"))) == [7, 20, 20, 20, 5]


@pytest.mark.parametrize("flag", ["terminated", "done"])
def test_a_logs_observations_show_a_time_limit(tmp_path, path, flag):
    rows = [{"obs": [t % 20 / 10, 1], "action": 0, flag: t == 84} for t in range(85)]
    source = written(tmp_path / "log", lines(rows))
    if flag == "terminated":  # `done` would be set at a time limit too.
        assert "`obs` leaps as at a reset" in refusal(source, path)
    import_dataset(source, path, gaps="split")
    assert list(map(len, column(path, "obs"))) == ([85] if flag == "done" else [20] * 4 + [5])


def test_next_obs_may_have_more_bits_than_obs(tmp_path, path):
    source = saved(tmp_path, np.float32([0.1, 0.2]), next_obs=[0.2, 0.3], done=[0, 1])
    assert import_dataset(source, path)["tables"]["default"]["episodes"] == 1


def test_lengths_cut_no_environments_that_take_turns(tmp_path, path):
    more = {"env": [0, 1, 0, 1], "done": [0, 0, 1, 1], "episode_lengths": [2, 2]}
    import_dataset(saved(tmp_path, [1, 101, 2, 102], **more), path)
    assert column(path, "obs") == [[1, 2], [101, 102]]


def test_a_part_of_an_observation_is_no_hint(tmp_path, path):
    arrays = {"player": [12, 15], "dealer": [3, 3], "action": [1, 0], "done": [0, 1]}
    import_dataset(npz(tmp_path / "a", arrays), path, mapping={"obs": ["player", "dealer"]})
    assert column(path, "actions") == [[1, 0]]


def test_d4rls_next_observations_show_its_resets(tmp_path, path):
    import_dataset(d4rl(tmp_path, [0] * 6, next_observations=np.float32([1, 2, 9, 4, 5, 9])), path)
    assert column(path, "obs") == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("flags", "episodes"),
    [
        (["--ignore-terminals"], [[0, 1], [4, 5], [7]]),
        (["--no-ignore-terminals"], [[0, 1], [2], [3], [4, 5], [6], [7]]),
    ],
)
def test_no_target_of_antmaze_bootstraps_through_the_goal(tmp_path, path, flags, episodes):
    source = d4rl(tmp_path, [0, 1, 1, 1, 0, 1, 1, 0], timeouts=[0, 0, 0, 1, 0, 0, 0, 1])
    assert flags[0] in refusal(source, path)
    cli.run("import", source, path, *flags)
    assert column(path, "obs") == episodes
    batch = everything(dr.Sampler(dr.open(path)))
    assert (batch["discounts"] == 0).tolist() == (batch["rewards"] == 1).tolist()


def test_antmazes_whole_walks_have_no_terminals(tmp_path, path):
    source = d4rl(tmp_path, [0, 1, 1, 1, 0, 1, 1, 0], timeouts=[0, 0, 0, 1, 0, 0, 0, 1])
    import_dataset(source, path, drop="terminals")
    assert column(path, "obs") == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("more", [{}, {"t": [0, 1]}])
def test_an_rllib_run_that_restarts_in_a_new_file(tmp_path, path, more):
    (folder := tmp_path / "out").mkdir()
    for first in (1, 101):
        obs = {"obs": [first, first + 1], "new_obs": [first + 1, first + 2]}
        batch = {"type": "SampleBatch", "eps_id": [0, 0], "actions": [0, 0], "dones": [False] * 2}
        written(folder / f"{first}.json", lines([batch | obs | more]))
    import_dataset(folder, path)
    assert column(path, "obs") == [[1, 2], [101, 102]]


@pytest.mark.parametrize("form", ["{name}_{number}", "{name}/{number}", "ep{number}_{name}"])
@pytest.mark.parametrize("save", [npz, hdf5])
def test_numbered_arrays_are_episodes(tmp_path, path, save, form):
    episodes = {10: [101, 102, 103], 2: [1, 2]}
    arrays = {
        form.format(name=name, number=number): obs
        for number, obs in episodes.items()
        for name in ("states", "actions")
    }
    import_dataset(save(tmp_path / "a", arrays | {"seed": 3}), path)
    assert column(path, "obs") == [[1, 2], [101, 102, 103]]


def test_numbered_arrays_may_be_the_parts_of_vectors(tmp_path, path):
    arrays = {f"{name}_{n}": [n, n + 5] for name in ("obs", "action") for n in range(2)}
    source = npz(tmp_path / "a", arrays)
    assert "--map actions=action" in refusal(source, path)
    import_dataset(source, path, mapping={"actions": "action"})
    assert column(path, "obs") == [[0, 5], [1, 6]]
    import_dataset(source, tmp_path / "parts", mapping={"obs": "obs_*", "actions": "action_*"})
    assert held(tmp_path / "parts")[0]["obs"]["obs_1"].tolist() == [1, 6]


def checkpoint(folder, obs, stack, ends=None, added=None, protocol=4):
    """The last row is terminal, and an action is 0 where the observation is."""
    obs, added = np.uint8(obs), added or len(obs)
    arrays = {"$store$_observation": obs, "$store$_action": obs, "$store$_reward": 0.0 * obs}
    arrays |= {"$store$_terminal": np.arange(len(obs)) == (added - 1) % len(obs)}
    arrays |= {"add_count": added, "invalid_range": (added + np.arange(-1, stack)) % len(obs)}
    for name, array in arrays.items():
        with gzip.open(folder / f"{name}_ckpt.0.gz", "wb") as file:
            np.save(file, array)
    if ends is not None:
        content = gzip.compress(pickle.dumps(ends, protocol))
        (folder / "episode_end_indices_ckpt.0.gz").write_bytes(content)
    return folder


@pytest.mark.parametrize(
    "arguments",
    [
        ([1, 2, 101, 102], 1, {np.int64(1), np.int64(3)}),
        ([102, 1, 2, 101], 1, {np.int64(2), np.int64(0)}, 9, 3),
        ([0, 0, 0, 1, 2, 0, 0, 0, 101, 102], 4),
    ],
    ids=["a stack of one", "wrapped, from Python 3.7", "2021"],
)
def test_dopamines_time_limits(tmp_path, tmp_path_factory, path, arguments):
    import_dataset(checkpoint(tmp_path_factory.mktemp("run"), *arguments), path)
    assert column(path, "obs") == [[1, 2], [101, 102]]
    assert column(path, "truncateds") == [[0, 1], [0, 0]]


def test_dopamines_blank_frames_may_be_steps(tmp_path_factory, path):
    obs = [0, 1, 0, 0, 2, 0, 101]
    source = checkpoint(tmp_path_factory.mktemp("run"), obs, 2)
    assert "--max-episode-steps" in refusal(source, path)
    import_dataset(source, path, max_episode_steps=4)
    import_dataset(checkpoint(source, obs, 2, {4, 6}), path, table="listed")
    assert column(path, "obs") == column(path, "obs", "listed") == [[1, 0, 0, 2], [101]]


def test_dopamines_list_of_ends_is_not_run(tmp_path, tmp_path_factory, path):
    refusal(checkpoint(tmp_path_factory.mktemp("run"), [1], 1, MakesFolder(tmp_path / "ran")), path)
    assert not (tmp_path / "ran").exists()


def test_dopamine_without_a_list_of_ends_marks_time_limits_as_terminal(tmp_path_factory, path):
    source = checkpoint(tmp_path_factory.mktemp("run"), [1, 2, 101, 102], 1)
    import_dataset(source, path, max_episode_steps=2)
    assert column(path, "truncateds") == [[0, 1], [0, 1]]


def test_rllibs_infos_tell_time_limits(tmp_path, path):
    batch = {"type": "SampleBatch", "eps_id": [0, 1], "obs": [1, 2], "actions": [0, 0]}
    batch |= {"dones": [True, True], "infos": [{"TimeLimit.truncated": True}, {}]}
    both = {"type": "MultiAgentBatch", "policy_batches": {"p": batch}}
    import_dataset(written(tmp_path / "out.json", lines([batch, both])), path)
    for table in ("default", "p"):
        assert column(path, "terminateds", table) == [[0], [1]]
        assert all(each["finished"] for each in held(path, table))


def test_imitations_time_limits(tmp_path, path):
    arrays = {"obs": np.arange(5), "acts": [0] * 3, "indices": [2], "terminal": [True, True]}
    import_dataset(npz(tmp_path / "a", arrays), path, max_episode_steps=2)
    assert column(path, "terminateds") == [[0, 0], [1]]


def with_one_flag(kind, folder, lengths):
    """A source whose episodes all end in its one flag, and that flag's name."""
    stops, count = np.cumsum(lengths), sum(lengths)
    steps = {"obs": np.arange(count), "actions": np.ones(count, int)}
    steps["dones"] = np.isin(steps["obs"] + 1, stops).astype(int)
    episodes = [
        {name: values[stop - length : stop].tolist() for name, values in steps.items()}
        for stop, length in zip(stops, lengths, strict=True)
    ]
    if kind == "imitation":
        arrays = {"obs": np.arange(count + len(stops)), "acts": steps["actions"]}
        arrays |= {"indices": stops[:-1], "terminal": np.ones(len(stops), bool)}
        return npz(folder / "a", arrays), "terminal"
    if kind == "rllib":  # A line has one step of each episode, so only their ids tell lengths.
        batches = [
            {name: [e[name][t] for e in episodes if t < len(e[name])] for name in steps}
            | {"type": "SampleBatch", "eps_id": np.flatnonzero(np.array(lengths) > t).tolist()}
            for t in range(max(lengths))
        ]
        return written(folder / "out.json", lines(batches)), "dones"
    if kind == "log":
        rows = ["obs,actions,dones", *(f"{o},{a},{d}" for o, a, d in np.c_[*steps.values()])]
        return written(folder / "log.csv", "\n".join(rows)), "dones"
    if kind == "flat":
        return npz(folder / "a", steps), "dones"
    group = {"robomimic": "data/demo", "groups": "episode"}[kind]
    arrays = {f"{group}_{n}/{k}": v for n, e in enumerate(episodes) for k, v in e.items()}
    return hdf5(folder / "a.h5", arrays), "dones"


@pytest.mark.parametrize("kind", ["imitation", "rllib", "log", "flat", "robomimic", "groups"])
def test_one_flag_that_ends_five_of_the_longest_episodes_may_be_a_time_limit(tmp_path, path, kind):
    def ends(path, flag):
        return sorted((len(values), values[-1]) for values in column(path, flag))

    source, name = with_one_flag(kind, tmp_path, [3, 3, 2, 3, 3, 3])
    message = refusal(source, path)
    assert "5 episodes" in message
    assert "max_episode_steps=3 " in message
    assert f"--map terminateds={name}." in message
    import_dataset(source, path, max_episode_steps=3)
    assert ends(path, "terminateds") == [(2, True)] + 5 * [(3, False)]
    assert ends(path, "truncateds") == [(2, False)] + 5 * [(3, True)]
    import_dataset(source, tmp_path / "mapped", mapping={"terminateds": name})
    assert ends(tmp_path / "mapped", "terminateds") == [(2, True)] + 5 * [(3, True)]
    for number, lengths in enumerate([[3, 3, 2, 3, 3], [3, 3, 3, 3, 3, 4]]):
        (folder := tmp_path / str(number)).mkdir()
        import_dataset(with_one_flag(kind, folder, lengths)[0], folder / "store")
        assert ends(folder / "store", "terminateds") == [(n, True) for n in sorted(lengths)]


@pytest.mark.parametrize("write", [npz, hdf5])
def test_not_done_in_arrays_is_an_inverted_done_flag(tmp_path, path, write):
    def source(name, not_done):
        steps = {"state": np.arange(len(not_done)), "action": np.ones(len(not_done))}
        return write(tmp_path / name, steps | {"not_done": np.array(not_done, float)[:, None]})

    import_dataset(source("a", [1, 1, 0, 1, 0]), path)
    assert column(path, "terminateds") == [[0, 0, 1], [0, 1]]
    tied = source("b", 5 * [1, 0])
    assert "--map 'terminateds=!not_done'" in refusal(tied, tmp_path / "tied")
    import_dataset(tied, tmp_path / "tied", max_episode_steps=2)
    assert column(tmp_path / "tied", "truncateds") == 5 * [[0, 1]]


@pytest.mark.parametrize("mapping", [None, {"terminateds": "!not_done"}])
@pytest.mark.parametrize("values", [[1, np.nan, 0], ["True", "True", "False"]])
def test_an_inverted_flag_must_hold_numbers(tmp_path, path, mapping, values):
    steps = {"state": np.arange(3), "action": np.ones(3), "not_done": np.array(values)}
    message = refusal(npz(tmp_path / "a", steps), path, mapping=mapping)
    assert "The source of 'terminateds' must be one number a step" in message


def rllib_episodes(count, **more):
    steps = {"type": "SampleBatch", "obs": [1, 2], "actions": [0, 0], "dones": [False, True]}
    return [steps | {"eps_id": [number] * 2} | more for number in range(count)]


def test_rllibs_ties_count_for_each_policy_unless_infos_show_the_limit(tmp_path, path):
    def source(name, **by_policy):
        pairs = [(policy, batch) for policy, batches in by_policy.items() for batch in batches]
        return written(tmp_path / name, lines([{"policy_batches": {p: b}} for p, b in pairs]))

    longer = rllib_episodes(1, obs=[1, 2, 3], actions=[0] * 3, dones=[0, 0, 1], eps_id=[0] * 3)
    assert "table 'p'" in refusal(source("a.json", p=rllib_episodes(5), q=longer), path)
    import_dataset(source("b.json", p=rllib_episodes(4), q=rllib_episodes(4)), path)
    shown = rllib_episodes(5, infos=[{}, {"TimeLimit.truncated": False}])
    import_dataset(source("c.json", r=shown), path)
    assert column(path, "terminateds", "r") == 5 * [[0, 1]]


def test_rllibs_limit_goes_by_t_and_is_only_for_dones(tmp_path, path):
    source = written(tmp_path / "a.json", lines(rllib_episodes(1, t=[7, 8])))
    assert "Leave out" in refusal(
        source, path, max_episode_steps=9, mapping={"terminateds": "dones"}
    )
    import_dataset(source, path, max_episode_steps=9)
    assert (column(path, "terminateds"), column(path, "truncateds")) == ([[0, 0]], [[0, 1]])


@pytest.mark.parametrize(
    "more",
    [
        {"discount": [1, 0, 1, 0], "action": [0, 5, 6, 7]},
        {"discount": [1, 1, 1, 1]},
        {"is_first": [1, 0, 1, 0], "reward": [1, 1, 1, 1]},
        {"is_first": [1, 0, 1, 0], "is_last": [0, 1, 0, 1]},
        {"is_first": [1, 0, 1, 0], "done": [0, 0, 0, 0]},
    ],
)
def test_steps_are_not_shifted_for_having_dreamers_names(tmp_path, path, more):
    arrays = {"observation": [1, 2, 101, 102], "action": [4, 5, 6, 7], "reward": [0, 1, 0, 1]}
    source = npz(tmp_path / "a", arrays | {"done": [0, 1, 0, 1]} | more)
    assert "--axes time" in refusal(source, path)
    import_dataset(source, path, axes="time")
    assert column(path, "obs") == [[1, 2], [101, 102]]


@pytest.mark.parametrize("form", ["{name}_{number}", "robot{number}/{name}"])
def test_numbered_agents_are_no_episodes(tmp_path, path, form):
    arrays = {
        form.format(name=name, number=number): np.full((4, width), number)
        for name, width in {"obs": 3, "action": 2}.items()
        for number in range(2)
    }
    source = hdf5(tmp_path / "a.h5", arrays | {"done": [0, 1, 0, 1]})
    assert "may be agents" in refusal(source, path)
    patterns = (form.format(name=name, number="*") for name in ("obs", "action"))
    import_dataset(source, path, mapping=dict(zip(("obs", "actions"), patterns, strict=True)))
    assert column(path, "terminateds") == [[0, 1], [0, 1]]


def test_an_episodes_name_may_go_on_after_its_number(tmp_path, path):
    groups = {"ep0": [1, 2], "ep1_success": [101, 102], "ep_last": [7]}
    groups |= {"epoch_stats": [0, 1], "p99_stats": [0, 1]}
    arrays = {f"{g}/{name}": obs for g, obs in groups.items() for name in ("obs", "actions")}
    import_dataset(hdf5(tmp_path / "a.h5", arrays), path)
    assert column(path, "obs") == [[1, 2], [101, 102], [7]]


def test_early_d3rlpy_has_each_reward_a_row_late(tmp_path, path):
    arrays = {"observations": [1, 2, 3, 101, 102], "actions": [4, 5, 0, 6, 0]}
    arrays |= {"rewards": [0, 7, 8, 0, 9], "terminals": [0, 0, 1, 0, 0], "discrete_action": True}
    import_dataset(hdf5(tmp_path / "a.h5", arrays | {"episode_terminals": [0, 0, 1, 0, 1]}), path)
    assert column(path, "next_obs") == [[2, 3], [102]]
    assert column(path, "actions") == [[4, 5], [6]]
    assert column(path, "rewards") == [[7, 8], [9]]
    assert column(path, "terminateds") == [[0, 1], [0]]


def test_ogbenchs_compact_form(tmp_path, path):
    arrays = {"observations": [1, 2, 3, 101, 102, 103], "actions": [0] * 6}
    arrays |= {"terminals": [0, 1, 1] * 2, "valids": [1, 1, 0] * 2}
    import_dataset(npz(tmp_path / "a", arrays), path)
    assert column(path, "next_obs") == [[2, 3], [102, 103]]
