"""Against the real Stable-Baselines3, beside its own buffers."""

import pickle
import shutil
import time

import gymnasium
import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import assert_frequencies, extra, files, start_python, wait_until

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("default")]


def dict_pendulum():
    env = gymnasium.make("Pendulum-v1", max_episode_steps=7)
    space = gymnasium.spaces.Dict(state=env.observation_space, up=gymnasium.spaces.Discrete(2))
    return gymnasium.wrappers.TransformObservation(
        env, lambda obs: {"state": obs, "up": int(obs[0] > 0)}, space
    )


def model_on(name, make, envs, steps=60, normalize=False, **kwargs):
    sb3, vec = extra("stable_baselines3"), extra("stable_baselines3.common.vec_env")
    env = vec.DummyVecEnv([make] * envs)
    env = vec.VecNormalize(env, norm_obs_keys=["state"]) if normalize else env
    policy = "MultiInputPolicy" if make is dict_pendulum else "MlpPolicy"
    model = getattr(sb3, name)(policy, env, buffer_size=1000, seed=0, learning_starts=60, **kwargs)
    return model.learn(steps)


def on_disk(path=None, **more):
    ours = extra("diskreplay.integrations.sb3").DiskReplayBuffer
    return {"replay_buffer_class": ours, "replay_buffer_kwargs": {"path": path, **more}}


def distinct_transitions(model):
    batch = model.replay_buffer.sample(3000, model.get_vec_normalize_env())
    parts = [
        part
        for field in batch
        if field is not None
        for part in (field.values() if isinstance(field, dict) else [field])
    ]
    rows = np.hstack([part.numpy() for part in parts]).astype(np.float64).round(4)
    return (
        type(batch),
        [(part.dtype, part.shape) for part in parts],
        np.unique(rows, axis=0).tolist(),
    )


def short_cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=14)


@pytest.mark.parametrize(
    ("name", "make", "envs", "normalize", "n_steps"),
    [
        ("DQN", short_cartpole, 1, False, 1),
        ("DQN", short_cartpole, 3, False, 3),
        ("DQN", lambda: gymnasium.make("FrozenLake-v1"), 1, False, 1),
        ("SAC", dict_pendulum, 3, True, 1),
        ("TD3", dict_pendulum, 1, False, 1),
    ],
)
def test_sb3_samples_what_its_own_buffer_would_and_trains(name, make, envs, normalize, n_steps):
    theirs = model_on(name, make, envs, normalize=normalize, n_steps=n_steps)
    ours = model_on(name, make, envs, normalize=normalize, n_steps=n_steps, **on_disk())
    for model in (ours, theirs):
        batch = distinct_transitions(model)
        if n_steps > 1:  # After termination ours has a discount of 0, which `dones` makes moot.
            batch[2][:] = sorted([*row[:-1], row[-1] * (1 - row[-3])] for row in batch[2])
        model.found = batch
    assert ours.found == theirs.found
    ours.learn(24, reset_num_timesteps=False)
    assert ours._n_updates > 0
    assert ours.replay_buffer.size() == 84 // envs


def test_sb3_saves_and_loads_its_buffer(path, tmp_path):
    model, file = model_on("DQN", short_cartpole, 1, **on_disk(path)), tmp_path / "buffer.pkl"
    saved = distinct_transitions(model)
    model.save_replay_buffer(file)
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model")
    assert distinct_transitions(loaded) == saved
    loaded.load_replay_buffer(file)
    assert distinct_transitions(loaded) == saved
    model.learn(20, reset_num_timesteps=False).replay_buffer.store.close()
    shutil.rmtree(path)
    assert pickle.loads(file.read_bytes()).size() == 60
    assert not path.exists()
    model.load_replay_buffer(file)
    assert distinct_transitions(model) == saved
    assert model.learn(20, reset_num_timesteps=False).replay_buffer.size() == 80
    assert model.replay_buffer.store.path == str(path)


def test_runs_that_branch_from_a_saved_buffer_keep_to_their_own_paths(tmp_path):
    def model_at(name):
        env, sb3 = short_cartpole(), extra("stable_baselines3")
        return sb3.DQN("MlpPolicy", env, buffer_size=999, **on_disk(tmp_path / name))

    first, file = model_at("first").learn(20), tmp_path / "buffer.pkl"
    first.save_replay_buffer(file)
    first.learn(20).replay_buffer.flush()
    assert pickle.loads(file.read_bytes()).size() == 20
    for name, steps in (("a", 4), ("b", 8), ("a", 12)):
        branch = model_at(name)
        branch.load_replay_buffer(file)
        branch.learn(steps).replay_buffer.store.close()
    assert [len(dr.open(tmp_path / name)) for name in ("first", "a", "b")] == [40, 32, 28]


def recorded(store, name, actions):
    env = extra("diskreplay.integrations.gymnasium").Recorder(gymnasium.make(name), store)
    env.reset(seed=0)
    for action in actions:
        env.step(action)
    return env


@pytest.mark.parametrize("by_recorder", [True, False])
def test_recorded_actions_are_drawn_in_sb3s_scale_and_new_ones_stored_in_theirs(
    store, path, by_recorder
):
    if by_recorder:
        recorded(store, "Pendulum-v1", [np.float32([2])] * 3)
    else:
        columns = {"obs": np.zeros((4, 3)), "actions": np.full((3, 1), 2.0), "rewards": np.ones(3)}
        store.add_episode(columns | {"terminateds": [False, False, True]})
    store.flush()
    model = extra("stable_baselines3").SAC("MlpPolicy", "Pendulum-v1", **on_disk(path))
    buffer = model.replay_buffer
    assert set(buffer.sample(9).actions.ravel().tolist()) == {1}
    buffer.add(np.zeros((1, 3)), np.ones((1, 3)), np.float32([[-0.25]]), [0], [True], [{}])
    assert set(buffer.sample(99).actions.ravel().tolist()) == {1, -0.25}
    assert set(dr.Sampler(buffer.store).sample(99)["actions"].ravel().tolist()) == {2, -0.5}
    assert model.learn(104)._n_updates


def test_a_buffer_converts_actions_only_once_it_has_a_model(store, path):
    recorded(store, "Pendulum-v1", [np.float32([2])]).close()
    store.flush()
    env, obs = gymnasium.make("Pendulum-v1"), np.zeros((1, 3))
    buffer = on_disk()["replay_buffer_class"](
        99, env.observation_space, env.action_space, path=path
    )
    buffer.add(obs, obs, np.float32([[2]]), [0], [True], [{}])
    assert set(dr.Sampler(buffer.store).sample(99)["actions"].ravel().tolist()) == {2}
    assert set(buffer.sample(99).actions.ravel().tolist()) == {2}
    model = extra("stable_baselines3").SAC("MlpPolicy", env, buffer_size=1)
    model.replay_buffer = buffer
    assert model.learn(1).replay_buffer.sample(99).actions.max() == 1


def test_actions_whose_scale_cannot_be_told_are_refused(store, path):
    store.add_episode({"obs": np.zeros((2, 3)), "actions": [[0.5]], "rewards": [0.0]})
    store.flush()
    model = extra("stable_baselines3").SAC("MlpPolicy", "Pendulum-v1", **on_disk(path))
    with pytest.raises(dr.SchemaError, match="actions_normalized"):
        model.learn(1)
    store.update_attrs({"actions_normalized": False})
    model.replay_buffer.close()
    assert model.replay_buffer.sample(1).actions.item() == 0.25


def test_a_recorder_adds_no_actions_of_another_scale_to_a_models(path):
    sac = extra("stable_baselines3").SAC("MlpPolicy", "Pendulum-v1", **on_disk(path))
    with pytest.raises(dr.SchemaError, match="from -1 to 1"):
        recorded(sac.learn(1).replay_buffer.store, "Pendulum-v1", [])


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
def test_a_collectors_table_keeps_its_capacity_and_only_buffer_size_steps_are_drawn(path, name):
    with dr.open(path, "a", capacity=10_000, flush_every=None) as store:
        recorded(store, name, [0])
        sb3 = extra("stable_baselines3")
        model = sb3.DQN("MlpPolicy", name, buffer_size=8, learning_starts=8, **on_disk(path))
        buffer = model.learn(40).replay_buffer
        newest = dr.Sampler(buffer.store)
        expected = newest.get(newest.ids()[-8:])["obs"].reshape(8, -1).tolist()
        assert set(map(tuple, buffer.sample(999).observations.tolist())) == {*map(tuple, expected)}
        buffer.close()
    with dr.open(path) as store:
        assert (len(store), store.capacity) == (41, 10_000)


def test_a_resumed_runs_table_grows_with_buffer_size_and_never_loses_steps_to_it(path):
    def capacity_after(size):
        sb3 = extra("stable_baselines3")
        model = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=size, **on_disk(path, resume=True))
        return model.learn(40).replay_buffer.store.capacity, model.replay_buffer.size()

    assert list(map(capacity_after, (30, 99, 10))) == [(30, 30), (99, 70), (99, 10)]


def test_vec_normalize_clips_each_reward_of_several_steps():
    def rewards(**options):
        vec = extra("stable_baselines3.common.vec_env")
        env = vec.VecNormalize(vec.DummyVecEnv([short_cartpole]), clip_reward=0.125)
        sb3 = extra("stable_baselines3")
        model = sb3.DQN("MlpPolicy", env, buffer_size=99, n_steps=3, gamma=0.5, seed=0, **options)
        return set(model.learn(40).replay_buffer.sample(999, env).rewards.ravel().tolist())

    assert rewards(**on_disk()) == rewards() == {0.125, 0.1875, 0.21875}


def test_n_steps_and_gamma_are_the_models(tmp_path):
    def longest_return(model):
        return model.replay_buffer.sample(999).rewards.max().item()

    for conflict in ({"gamma": 0.9}, {"n_steps": 2}):
        with pytest.raises(ValueError, match="the model has"):
            model_on("DQN", short_cartpole, 1, n_steps=3, gamma=0.5, **on_disk(**conflict))
    model = model_on("DQN", short_cartpole, 1, gamma=0.5, **on_disk(n_steps=3, gamma=0.5))
    assert longest_return(model) == 1.75
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = type(model).load(tmp_path / "model", gamma=1.0, n_steps=4)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert longest_return(loaded) == 4


def test_a_seeded_run_of_several_environments_repeats_whenever_it_commits(tmp_path):
    def run(name, flush_every):
        def pause(*_):
            time.sleep(0.002 if flush_every else 0)
            return True

        options = on_disk(tmp_path / name, flush_every=flush_every)
        model = model_on("DQN", short_cartpole, 3, 0, train_freq=40, **options).learn(1200, pause)
        batch = model.replay_buffer.sample(99)
        return model.replay_buffer, [batch.observations.tolist(), batch.next_observations.tolist()]

    (often, batch), (_, expected) = run("often", 0.01), run("never", None)
    assert batch == expected
    assert len(often.store) == 999
    wait_until(lambda: often.store.stats()["buffered_steps"] <= 3 * 64)
    often.close()
    assert dr.verify(tmp_path / "often")["ok"]


def test_a_killed_sb3_run_resumes_with_its_buffer(path):
    code = """
        from tests.integrations.test_sb3 import model_on, on_disk, short_cartpole
        model = model_on("DQN", short_cartpole, 1, **on_disk(sys.argv[1]))
        while not len(dr.open(sys.argv[1])):
            time.sleep(0.2)
        os.kill(os.getpid(), 9)
    """
    with start_python(code, path) as process:
        assert process.wait() == -9
    model = model_on("DQN", short_cartpole, 1, **on_disk(path, resume=True))
    assert model.replay_buffer.size() == 120


def test_loading_a_model_never_touches_the_store(path, tmp_path):
    model = model_on("DQN", short_cartpole, 1, optimize_memory_usage=True, **on_disk(path))
    with pytest.warns(UserWarning, match="will be truncated"):
        model.learn(12)
    model.save(tmp_path / "model")
    model.replay_buffer.store.close()
    before, load = files(path), type(model).load
    load(tmp_path / "model", custom_objects={"buffer_size": 1}).predict(np.zeros(4))
    assert files(path) == before
    envs = extra("stable_baselines3.common.vec_env").DummyVecEnv([short_cartpole] * 3)
    buffer = load(tmp_path / "model", envs).learn(12).replay_buffer
    assert (len(buffer.store), buffer.store.capacity) == (84, 1000)
    buffer.store.close()
    shutil.rmtree(path)
    model = load(tmp_path / "model", short_cartpole())
    assert not path.exists()
    for call in (model.replay_buffer.size, lambda: model.learn(4, reset_num_timesteps=False)):
        with pytest.raises(dr.StoreNotFoundError, match="give the buffer a new path"):
            call()
    branch = load(tmp_path / "model", short_cartpole(), **on_disk(tmp_path / "new"))
    assert branch.replay_buffer.size() == 0
    assert not path.exists()
    assert not (tmp_path / "new").exists()
    assert branch.learn(4).replay_buffer.size() == 4


def test_after_a_preemption_the_usual_calls_roll_the_buffer_back_in_place(path, tmp_path):
    code = """
        from tests.integrations.test_sb3 import model_on, on_disk, short_cartpole
        model = model_on("DQN", short_cartpole, 2, **on_disk(sys.argv[1]))
        model.save(sys.argv[2] + "/model")
        model.save_replay_buffer(sys.argv[2] + "/buffer")
        model.learn(1200, reset_num_timesteps=False).replay_buffer.store.flush()
        os.kill(os.getpid(), 9)
    """
    with start_python(code, path, tmp_path) as process:
        assert process.wait() == -9
    with dr.open(path, "a") as store:
        for tag in store.tags:
            store.untag(tag)
    dr.compact(path)
    dr.gc(path, grace=0)
    model = extra("stable_baselines3").DQN.load(tmp_path / "model", short_cartpole())
    model.load_replay_buffer(tmp_path / "buffer")
    assert distinct_transitions(model) == distinct_transitions(model_on("DQN", short_cartpole, 2))
    assert (model.replay_buffer.size(), len(dr.open(path))) == (32, 1000)
    add_one_step(model)
    model.replay_buffer.close()
    assert (len(dr.open(path)), len(dr.open(path, version="before-restore"))) == (66, 1000)
    assert dr.verify(path)["ok"]


def add_one_step(model):
    obs, each = np.zeros((model.replay_buffer.n_envs, 4)), np.zeros(model.replay_buffer.n_envs)
    model.replay_buffer.add(obs, obs, each, each, each, [{}] * len(each))


def test_loading_a_buffer_leaves_the_other_tables_and_their_writers_alone(path, tmp_path):
    model = model_on("DQN", short_cartpole, 2, **on_disk(path))
    with dr.open(path, "a") as store:
        scores = store.table("scores")
        scores.add_step({"score": 1.0, "terminateds": False})
        scores.flush()
        model.save_replay_buffer(tmp_path / "buffer")
        model.learn(100, reset_num_timesteps=False)
        scores.add_step({"score": 2.0, "terminateds": False})
        model.load_replay_buffer(tmp_path / "buffer")
        add_one_step(model)
        model.replay_buffer.flush()
        scores.add_step({"score": 3.0, "terminateds": False})
    with dr.open(path) as store:
        assert len(store) == 66
        assert store.table("scores").episodes()["length"].tolist() == [3]


class Pictures(gymnasium.Env):
    """Each episode begins with the same picture, and some steps repeat it."""

    observation_space = gymnasium.spaces.Box(0, 255, (8, 9, 2), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)
    start = np.arange(144, dtype=np.uint8).reshape(8, 9, 2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.start, {}

    def step(self, action):
        obs = self.start * np.uint8(self.np_random.integers(1, 4))
        return obs, 1.0, self.np_random.random() < 0.15, self.np_random.random() < 0.1, {}


def stacked_model(make, size, **options):
    sb3, vec = extra("stable_baselines3"), extra("stable_baselines3.common.vec_env")
    env = vec.DummyVecEnv([make] * 2)
    env = vec.VecFrameStack(env, size) if size else env
    kind = sb3.SAC if make is dict_pendulum else sb3.DQN
    policy = "MultiInputPolicy" if make is dict_pendulum else "MlpPolicy"
    model = kind(policy, env, buffer_size=1000, seed=0, learning_starts=999, **options)
    return model.learn(40).learn(24)


def edge_stacks():
    return gymnasium.wrappers.FrameStackObservation(
        gymnasium.wrappers.TransformObservation(
            Pictures(), lambda obs: obs[..., 0], gymnasium.spaces.Box(0, 255, (8, 9), np.uint8)
        ),
        3,
    )


@pytest.mark.parametrize(
    ("make", "size", "frame"),
    [(Pictures, 3, (2, 8, 9)), (short_cartpole, 3, (4,)), (edge_stacks, 0, (1, 8, 9))],
)
def test_stacks_come_back_exactly_from_single_frames(path, make, size, frame):
    def rows(model):
        batch = model.replay_buffer.sample(3000)
        parts = [each.reshape(3000, -1).numpy() for each in batch if each is not None]
        return batch.observations.shape, np.unique(np.hstack(parts), axis=0).tolist()

    ours = stacked_model(make, size, **on_disk(path, frame_stack=3))
    assert rows(ours) == rows(stacked_model(make, size))
    assert ours.replay_buffer.store.episode(0)["obs"].shape[1:] == frame
    ours.replay_buffer.store.close()
    with pytest.raises(dr.SchemaError, match="recorded with frame_stack=3, got 2"):
        stacked_model(make, 2, **on_disk(path, frame_stack=2))


@pytest.mark.parametrize("size", [0, 4])
def test_what_is_no_such_stack_is_refused(size):
    with pytest.raises(dr.SchemaError, match="with one more frame"):
        stacked_model(short_cartpole, size, **on_disk(frame_stack=2))


def test_images_with_their_channels_elsewhere_are_refused():
    class Endless(Pictures):  # At an episode's end, SB3 itself fails before it adds.
        def step(self, action):
            return self.start, 1.0, False, False, {}

    vec = extra("stable_baselines3.common.vec_env")
    env = vec.VecNormalize(vec.DummyVecEnv([Endless]), norm_obs=False)
    with pytest.raises(dr.SchemaError, match="VecTransposeImage inside VecNormalize"):
        extra("stable_baselines3").DQN("MlpPolicy", env, buffer_size=99, **on_disk()).learn(4)


def hindsight_model(kind, bits, seed=0, learning_starts=1000, **options):
    sb3, envs = extra("stable_baselines3"), extra("stable_baselines3.common.envs")
    classes = {"ours": extra("diskreplay.integrations.sb3").DiskHerReplayBuffer}
    return sb3.DQN(
        "MultiInputPolicy",
        envs.BitFlippingEnv(bits, max_steps=bits),
        replay_buffer_class=classes.get(kind, sb3.HerReplayBuffer),
        replay_buffer_kwargs=options,
        buffer_size=100_000,
        learning_starts=learning_starts,
        learning_rate=1e-3,
        batch_size=128,
        gamma=0.95,
        target_update_interval=500,
        exploration_final_eps=0.1,
        seed=seed,
    )


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_hindsight_rows_come_as_often_as_from_its_own_buffer(tmp_path, strategy):
    def rows(model, count):
        batch = model.replay_buffer.sample(count)
        parts = [*batch.observations.values(), *batch.next_observations.values(), *batch[3:5]]
        return list(map(bytes, np.hstack([*parts, batch.actions]).astype(np.int8)))

    options = {"goal_selection_strategy": strategy, "copy_info_dict": True}
    ours, theirs = (hindsight_model(k, 4, **options).learn(12) for k in ("ours", "theirs"))
    for model in (ours, theirs):
        model.save_replay_buffer(tmp_path / "buffer")
        model.load_replay_buffer(tmp_path / "buffer")
    values, counts = np.unique(np.array(rows(theirs, 400_000), object), return_counts=True)
    assert_frequencies(rows(ours, 10_000), dict(zip(values, counts / 400_000, strict=True)))
    ours.learning_starts = 0
    assert ours.learn(20)._n_updates


@pytest.mark.soak
def test_hindsight_replay_learns_bit_flipping_as_well_as_its_own():
    def solved(kind, seed):
        model = hindsight_model(kind, 10, seed).learn(20_000)
        evaluate = extra("stable_baselines3.common.evaluation").evaluate_policy
        returns, lengths = evaluate(model, model.get_env(), 200, return_episode_rewards=True)
        return np.mean(-np.array(returns) < lengths)

    ours, theirs = ([solved(kind, seed) for seed in range(3)] for kind in ("ours", "theirs"))
    print(ours, theirs)
    assert np.mean(ours) > max(np.mean(theirs) - 0.05, 0.9)
