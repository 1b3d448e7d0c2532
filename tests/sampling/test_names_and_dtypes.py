"""Names, shapes and dtypes that would make a sample wrong without an error."""

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.rllib import SampleBatch, SegmentationBuffer, Trajectory
from tests.helpers import everything, extra, run_python, stored

THREE_STEPS = dr.Transitions(n_step=3, gamma=1)
USUAL = {"obs": [0, 1, 2, 3, 4], "rewards": [1, 2, 4, 8], "terminateds": [0, 0, 0, 1]}
METHODS = ["add_episode", "add", "add_step", "add_vector_step"]


def add_all(store, method, values, name="x"):
    """Add a step for each value with the store's `method`, in as few calls as that allows."""
    if method in ("add", "add_episode"):
        getattr(store, method)({name: values, "terminateds": [False] * len(values)})
    elif method == "add_step":
        for value in values:
            store.add_step({name: value, "terminateds": False})
    else:
        for value in values:
            store.add_vector_step({name: [value], "terminateds": [False]})


@pytest.mark.parametrize(
    ("beside", "names"),
    [
        ([], "reward r R rew rews Rewards REWARD r_t rew_buf next.reward extrinsic_reward"),
        (["obs"], "total_reward rewards_ext rewardSum reward_player_1"),
        ([], "d term not_done nonterminal is_last discount timeouts TimeLimit.truncated next"),
        (["obs"], "new_obs obs2 obs_next nextObs NEXT_OBS obs_tp1 next_observations next_state"),
        (["observation", "s"], "next_observation observation_next s2 sp s_ s' next_obs_rgb"),
        (["terminateds", "truncateds"], "dones done Terminated terminals truncated dones_float"),
        (["obs", "rewards", "actions", "state"], "actions_next new_state"),
        (["rewards", "actions", "state"], "next_actions next_state"),
    ],
)
def test_n_step_refuses_a_lookalike_that_other_views_read_rightly(store, beside, names):
    names = names.split()
    store.add_episode({name: [0, 0, 0, 1] for name in [*beside, *names]})
    for name in names:
        with pytest.raises(dr.SchemaError, match=r"n_step=3.*Store .* columns=\[") as caught:
            dr.Sampler(store, THREE_STEPS, columns=[*beside, name])
        assert f"{name!r} would be of the first step" in str(caught.value)
    assert len(dr.Sampler(store, THREE_STEPS, columns=beside))
    for view in (dr.Transitions(), dr.Windows(1)):
        batch = everything(dr.Sampler(store, view))
        assert {name: batch[name].ravel()[:3].tolist() for name in names} == {
            name: [0, 0, 0] for name in names
        }


def test_the_next_value_of_a_column_is_that_of_the_last_step(store):
    state = np.arange(5)
    store.add_episode(USUAL | {"state": {"x": state[:-1]}, "next_state": {"x": state[1:]}})
    batch = everything(dr.Sampler(store, THREE_STEPS, columns=["obs", "state", "next_state/x"]))
    assert batch["state"]["x"].tolist() == [0, 1, 2, 3]
    assert batch["next_state"]["x"].tolist() == [3, 4, 4, 4]


def test_other_columns_ride_along_with_the_first_step(store):
    names = "reward r reward_ctrl prev_rewards observation state d o2 ns camera camera2 step goal"
    names = [*names.split(), "next_token", "new_episode", "is_first", "logp", "ob0", "ob1", "ob2"]
    store.add_episode(USUAL | {name: [5, 6, 7, 8] for name in names})
    batch = everything(dr.Sampler(store, dr.Transitions(n_step=3, gamma=1, frame_stack=2)))
    assert batch["rewards"].tolist() == [7, 14, 12, 8]
    assert all(batch[name].tolist() == [5, 6, 7, 8] for name in names)


def test_a_reward_of_another_step_rides_along_in_a_table_without_rewards(store):
    store.add_episode({"prev_reward": [0, 1, 2], "rewards_to_go": [7, 6, 4]})
    assert everything(dr.Sampler(store, THREE_STEPS))["prev_reward"].tolist() == [0, 1, 2]


def test_a_sampler_that_was_made_before_the_first_add_refuses_too(store):
    sampler = dr.Sampler(store, THREE_STEPS)
    store.add_episode({"reward": [1, 2, 4, 8]})
    for _ in range(2):
        with pytest.raises(dr.SchemaError, match="Store the reward as 'rewards'"):
            sampler.sample(1)


def test_a_frame_stack_refuses_only_a_next_observation_that_it_would_not_stack(store):
    store.add_episode(USUAL | {name: [1, 2, 3, 4] for name in ("new_obs", "state", "next_state")})
    with pytest.raises(dr.SchemaError, match="but 'new_obs' would be a single frame"):
        dr.Sampler(store, dr.Transitions(frame_stack=2))
    sampler = dr.Sampler(store, dr.Transitions(frame_stack=2), columns=["obs", "next_state"])
    assert everything(sampler)["next_state"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("n_step", [1, 3])
def test_one_reward_with_an_axis_comes_in_the_shape_of_the_discounts(store, n_step):
    store.add_episode(USUAL | {"rewards": [[1], [2], [4], [8]]})
    view = dr.Transitions(n_step=n_step, gamma=1)
    batch = everything(dr.Sampler(store, view, extras=["returns_to_go"]))
    assert batch["rewards"].tolist() == ([1, 2, 4, 8] if n_step == 1 else [7, 14, 12, 8])
    assert batch["returns_to_go"].tolist() == [15, 14, 12, 8]
    assert "rewards" not in dr.Sampler(store, view, columns=["obs"]).sample(5)


@pytest.mark.parametrize(("dtype", "reward"), [("f2", 60000), ("i1", 100), ("?", 1)])
def test_sums_of_narrow_rewards_do_not_overflow(store, dtype, reward):
    store.add_episode({"rewards": np.full(3, reward, dtype)})
    expected = [3 * reward, 2 * reward, reward]
    assert everything(dr.Sampler(store, THREE_STEPS))["rewards"].tolist() == expected
    windows = everything(dr.Sampler(store, dr.Windows(1, returns_to_go=True)))
    assert windows["returns_to_go"].ravel().tolist() == expected
    assert store.episodes()["return"].tolist() == expected[:1]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("start", [1_700_000_000.0, 1.7e12, 1_798_218_601.123456])
@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: [0.5, t]])
def test_time_stamps_come_back_exactly(store, method, start, wrap):
    values = [wrap(start + 0.05 * step) for step in range(5)]
    add_all(store, method, values, "obs")
    assert stored(store, "obs") == [values]


@pytest.mark.parametrize("method", METHODS)
def test_python_floats_of_other_columns_come_back_exactly(store, method):
    values = [48.85837009, 48.85837109, 1e-50, 1e300, 0.1]
    add_all(store, method, values)
    assert stored(store, "x") == [values]


def test_an_added_column_and_a_trajectory_choose_dtypes_as_a_first_add_does(store):
    store.add_episode({"obs": {"a": [0.5, 0.5]}})
    trajectory = Trajectory()
    trajectory.add_init_obs(0, 0, 0, 0.0)
    row = {"actions": 0.1, "rewards": 0.1, "new_obs": 0.1, "dones": False, "latitude": 0.1}
    trajectory.add_action_reward_next_obs(0, 0, 0, row)
    batch = trajectory.get_sample_batch_and_reset(with_obs=True)
    assert batch["obs"].dtype == batch["new_obs"].dtype == np.float32
    for name, dtype in {"actions": "f4", "rewards": "f4", "latitude": "f8"}.items():
        store.add_column(name, lambda _: [0.1, 0.1])
        assert store.schema[name].dtype == batch[name].dtype == dtype


@pytest.mark.parametrize("name", ["x", "obs"])
@pytest.mark.parametrize(
    "mixed", [[2**63 + 1, -1], [0.5, 2**53 + 1], [np.uint64(1), np.int64(2**60 + 1)]]
)
def test_a_list_whose_integers_no_dtype_holds_is_refused(store, name, mixed):
    for _ in ("first", "later"):
        for method in METHODS:
            with pytest.raises(dr.SchemaError, match="would become"):
                add_all(store, method, [mixed], name)
        add_all(store, "add", [[2**60, 1e18]], name)
    with pytest.raises(dr.SchemaError, match="would become"):
        SampleBatch({name: mixed})
    assert len(store) == 2


def test_only_the_part_that_needs_it_is_float64(store):
    uptime = [2e6 + 0.05 * step for step in range(9)]
    parts = {"uptime": uptime, "late": [0, *(1.7e9 + t for t in uptime[1:])], "x": [0.1] * 9}
    store.add_episode({"obs": parts})
    assert [spec.dtype for spec in store.schema["obs"].values()] == ["f8", "f8", "f4"]
    assert store.episode(0)["obs"]["uptime"].tolist() == uptime


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["obs", "x"])
def test_ordinary_floats_are_rounded_into_float32(store, method, name):
    rng = np.random.default_rng(0)
    fixed = [0.1, 1e-30, 123456.789, 1e9, 1e10, -3e15, 1e30, np.inf, np.nan]
    scales = 10.0 ** np.arange(-3, 9)
    walks = scales + (scales * rng.normal(0, 1e-3, (200, len(scales)))).cumsum(axis=0)
    settling = 1 + 0.5 ** np.arange(200)
    values = np.column_stack([np.tile(fixed, (200, 1)), walks, settling, settling * 1e-6 + 1e5])
    if name == "x":
        add_all(store, method, np.float32(values[:1]))
    add_all(store, method, values.tolist(), name)
    add_all(store, method, values, name)
    assert store.schema[name].dtype == np.float32
    last_rows = np.vstack(stored(store, name))[-200:]
    assert np.array_equal(last_rows, values.astype("f4"), equal_nan=True)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("wrap", [float, np.float64, lambda t: np.array([0.5, t])])
@pytest.mark.parametrize(("dtype", "start"), [("f4", 1.7e9), ("f4", 2e6), ("f2", 1000.0)])
def test_values_that_a_column_is_too_coarse_for_are_refused(store, method, wrap, dtype, start):
    add_all(store, method, np.array([wrap(0)], dtype))
    values = [wrap(start + 0.05 * t) for t in range(4)]
    with pytest.raises(dr.SchemaError, match=r"too coarse.* pass np\.float"):
        add_all(store, method, values)
    before = np.array([wrap(0), values[0]], dtype)[: 1 + (method not in ("add", "add_episode"))]
    assert stored(store, "x") == [before.tolist()]
    add_all(store, method, np.array(values, dtype))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["obs", "rewards", "x"])
def test_a_value_that_only_looks_like_a_time_is_rounded(store, method, name):
    add_all(store, method, np.float32([[0, 0]]), name)
    for volume in (5e8 + 1, 3e9 + 7, 1.2e9 + 7, 1.3e9 + 1, 1.7e12 + 1):
        add_all(store, method, [[0.1, volume]], name)
    assert len(store) == 6


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("wrap", [float, lambda latitude: [0.5, latitude]])
@pytest.mark.parametrize(("noisy", "close"), [(0, 2), (1, 2), (200, 100)])
def test_coordinates_that_keep_becoming_equal_are_refused(store, method, wrap, noisy, close):
    add_all(store, method, np.float32([wrap(0)]))
    noise = np.random.default_rng(0).random(noisy).tolist()
    noise[100:101] = [value + 1e-9 for value in noise[99:100]]  # One close pair, as by chance.
    if noise:
        add_all(store, method, list(map(wrap, noise)))
    with pytest.raises(dr.SchemaError, match=r"48\.858.* would both become"):
        add_all(store, method, [wrap(48.85837009 + 1e-6 * step) for step in range(close)])


def test_an_added_column_does_not_round_coordinates_to_its_first_dtype(store):
    store.add_episode({"obs": [0, 1]})
    store.add_episode({"obs": [2, 3]})
    values = {0: np.float32([1, 1]), 2: [48.85837009, 48.85837109]}
    with pytest.raises(dr.SchemaError, match="would both become"):
        store.add_column("x", lambda steps: values[steps["obs"][0]])


@pytest.mark.parametrize("count", [2, 16])
def test_clocks_of_several_environments_are_refused(store, count):
    flags, starts = np.zeros(count, bool), 1.7e9 + 86400.0 * np.arange(count)
    store.add_vector_step({"obs": np.zeros(count, "f4"), "terminateds": flags})
    store.add_vector_step({"obs": starts, "terminateds": flags})
    with pytest.raises(dr.SchemaError, match="would both become"):
        store.add_vector_step({"obs": starts + 1, "terminateds": flags})


def test_a_clock_that_begins_after_many_large_values_is_refused(store):
    add_all(store, "add_step", [1e5 * step for step in range(1, 100)], "obs")
    with pytest.raises(dr.SchemaError, match="'obs' has dtype float32"):
        add_all(store, "add_step", [3e6 + 0.05 * step for step in range(8)], "obs")


@pytest.mark.parametrize("method", METHODS)
def test_only_observations_actions_and_rewards_may_be_rounded_to_zero(store, method):
    for name in ("x", "obs"):
        add_all(store.table(name), method, np.float32([1]), name)
        add_all(store.table(name), method, [0.0, 0.1, 1e-44], name)
    add_all(store.table("obs"), method, [1e-50], "obs")
    with pytest.raises(dr.SchemaError, match="1e-50 would become 0"):
        add_all(store.table("x"), method, [1e-50])


def test_a_trajectory_keeps_time_stamps():
    trajectory, times = Trajectory(), [1.7e9, 1.7e9 + 0.05]
    trajectory.add_init_obs(0, 0, 0, 0.0)
    for now in times:
        row = {"actions": 0, "rewards": 0.1, "new_obs": 0.0, "dones": False, "time": now}
        trajectory.add_action_reward_next_obs(0, 0, 0, row)
    batch = trajectory.get_sample_batch_and_reset()
    assert (batch["time"].tolist(), batch["rewards"].dtype) == (times, np.float32)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("first", [None, 1.0, 1, np.float16(1), np.float64(1)])
def test_a_bad_priority_of_any_type_is_refused(store, method, first):
    if first is not None:
        add_all(store, method, [first], "priorities")
    kinds = [float, np.float16, np.float32, np.float64, np.array]
    bad = [kind(value) for kind in kinds for value in (-1.0, np.nan, np.inf, -np.inf)]
    for value in [*bad, -1, np.int8(-1), np.int64(-1), -1e5, -(10**30), 1j, "1", None]:
        with pytest.raises(dr.SchemaError, match="'priorities'"):
            add_all(store, method, [value], "priorities")
    assert len(store) == (first is not None)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("obs", "next_obs", "dtype"),
    [
        (0, 0.5, "f4"),
        (0, 1.0, "f4"),
        (True, 0.0, "f4"),
        (2**24 + 1, 0.5, "f8"),
        (0.0, 1.7e9 + 0.05, "f8"),
        (np.zeros(2, int), np.float32([0.5, 1]), "f4"),
        (np.zeros(2, int), np.float64([0.1, 1]), "f8"),
        (np.uint8([200]), np.int8([-7]), "i2"),
        (np.uint8([200]), [7], "u1"),
    ],
)
def test_the_first_obs_gets_a_dtype_that_holds_next_obs_too(store, method, obs, next_obs, dtype):
    wrap = (lambda value: value) if method == "add_step" else (lambda value: [value])
    row = {"obs": {"a": wrap(obs)}, "next_obs": {"a": wrap(next_obs)}, "terminateds": wrap(True)}
    getattr(store, method)(row)
    read_back = store.episode(0)
    assert read_back["obs"]["a"].dtype == dtype
    np.testing.assert_equal(
        [read_back["obs"]["a"][0], read_back["next_obs"]["a"][0]], [obs, next_obs]
    )


def test_dones_answers_without_being_a_column():
    batch = SampleBatch(terminateds=[0, 1, 0], truncateds=[0, 0, 1])
    assert batch["dones"].tolist() == batch.get("dones").tolist() == [False, True, True]
    assert list(batch) == ["terminateds", "truncateds"]
    assert SampleBatch(obs=[1]).get("dones", 7) == 7
    with pytest.raises(KeyError, match="obs"):
        batch["obs"]


def test_an_episode_lists_dones_only_if_it_was_added_with_them():
    steps = {"obs": [1, 2], "actions": [0, 0], "rewards": [1, 1]}
    with SegmentationBuffer() as buffer, SegmentationBuffer() as restored:
        buffer.add(steps | {"terminateds": [False, False], "truncateds": [False, True]})
        buffer.add(steps | {"dones": [False, True]})
        restored.set_state(buffer.get_state())
        for episodes in (buffer, restored):
            assert ["dones" in episodes[0], "dones" in episodes[1]] == [False, True]
            assert episodes[0]["dones"].tolist() == episodes[1]["dones"].tolist() == [False, True]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("library", "dtypes"),
    [
        ("jax.numpy", "bfloat16 float8_e5m2 float8_e4m3fn float32"),
        ("ml_dtypes", "bfloat16 float8_e5m2 float4_e2m1fn"),
        ("torch", "bfloat16 float8_e5m2"),
    ],
)
def test_floats_that_numpy_lacks_become_float32(tmp_path, library, dtypes):
    extra(library)
    # In another process, because JAX objects to the forks of later tests.
    code = f"""
        import {library} as library
        from tests.sampling.test_names_and_dtypes import check_round_trip
        for name in sys.argv[2:]:
            values = getattr(library, "asarray", np.array)([0.5, 2], dtype=getattr(library, name))
            check_round_trip(f"{{sys.argv[1]}}/{{name}}", values)
            print(name)
    """
    assert run_python(code, tmp_path, *dtypes.split()).split() == dtypes.split()


def check_round_trip(path, values):
    """Store `values`, which are [0.5, 2] in another library's dtype, and check what is read."""
    store = dr.open(path, "a")
    one, two = values[0], values[1]
    store.add(
        {"x": values, "nested": [[one], [two]], "priorities": [one, two], "rewards": values}
        | {"infos": [{"q": values}, {"q": two}], "terminateds": [False, False]}
    )
    store.add_step(
        {"x": two, "nested": values[1:], "priorities": two, "rewards": two}
        | {"infos": {"q": [one]}, "terminateds": True}
    )
    store.close()
    with dr.open(path) as reader:
        sampler = dr.Sampler(reader, selector=dr.Prioritized(alpha=1, beta=1, eps=0))
        batch = everything(sampler)
        for name in ("x", "nested", "priorities", "rewards"):
            assert (batch[name].dtype, batch[name].ravel().tolist()) == ("f4", [0.5, 2, 2])
        assert [info["q"] for info in batch["infos"]] == [[0.5, 2], 2, [0.5]]
        sampler.update_priorities(batch["ids"][1:], values)
        sampler.update_priorities(batch["ids"][:1], [two])
        assert everything(sampler)["weights"].tolist() == [0.25, 1, 0.25]
    assert SampleBatch(x=[one, two])["x"].tolist() == [0.5, 2]


def test_a_spring_that_comes_to_rest_in_a_float32_column_is_not_refused(store):
    position = speed = 0.0
    store.add_step({"position": np.float32(0), "terminateds": False})
    for _ in range(1000):
        speed += 0.05 * (1 - position - speed)
        position += 0.05 * speed
        store.add_step({"position": position, "terminateds": False})
    assert store.episode(0)["position"][-1] == 1


def test_coordinates_are_refused_after_an_episode_nearby(store):
    store.add_episode({"x": np.float32([48])})
    store.add_episode({"x": [48.0, 48.0]})
    with pytest.raises(dr.SchemaError, match="would both become"):
        store.add_episode({"x": (48.6 + np.arange(1000) * 1e-6).tolist()})
