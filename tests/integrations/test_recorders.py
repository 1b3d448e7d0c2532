"""Every stored transition, against a log that is kept inside each environment."""

import contextlib
import copy
import itertools
import json
import re
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv

import diskreplay as dr
from diskreplay._util import nested
from diskreplay.formats import export_dataset, import_dataset
from diskreplay.integrations.gymnasium import Recorder, VectorRecorder, spaces_of
from diskreplay.integrations.pettingzoo import ParallelRecorder
from tests import cli
from tests.helpers import ROOT, everything, extra, files
from tests.sweeping import Sweep, interrupt


class Logged(gymnasium.Env):
    """Reuses its observation's memory, ends at random, and logs what it really did."""

    observation_space = spaces.Dict(
        place=spaces.Box(np.float32([0, -np.inf]), np.inf),
        pair=spaces.Tuple([spaces.Discrete(9, start=1), spaces.MultiBinary(2)]),
    )
    action_space = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,))])

    def __init__(self):
        self.log, self.place = [], np.zeros(2, np.float32)

    def observe(self):
        self.place[:] = self.np_random.random(2)
        obs = {"place": self.place, "pair": (int(self.np_random.integers(1, 9)), np.int8([0, 1]))}
        self.last = copy.deepcopy(obs)
        return obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.log.append((seed, []))
        # In same-step mode, Gymnasium would let a reset overwrite the final observation.
        self.place = self.place.copy()
        return self.observe(), {"reset": True}

    def step(self, action):
        before, obs, (a, b, c) = self.last, self.observe(), self.np_random.random(3)
        info = {"rare": {"n": int(9 * c)}} if c < 0.3 else {"usual": float(c)}
        step = {"obs": before, "next_obs": self.last, "actions": copy.deepcopy(action)}
        step |= {
            "rewards": np.float32(c),
            "terminateds": a < 0.15,
            "truncateds": b < 0.1,
            "infos": info,
        }
        self.log[-1][1].append(step)
        return obs, c, bool(a < 0.15), bool(b < 0.1), info


def assert_stored(path, logs):
    expected = {
        steps[0]["obs"]["place"].tobytes(): (seed, steps)
        for log in logs
        for seed, steps in log
        if steps
    }
    with dr.open(path) as store:
        episodes = store.episodes()
        assert len(episodes["id"]) == len(expected) > 10
        assert spaces_of(store) == (Logged.observation_space, Logged.action_space)
        for episode_id, meta in zip(episodes["id"], episodes["meta"], strict=True):
            found = store.episode(episode_id)
            seed, steps = expected[found["obs"]["place"][0].tobytes()]
            assert meta.get("seed") == seed
            np.testing.assert_equal(
                [nested.rows_of(found, t) for t in range(len(found["rewards"]))], steps
            )
        assert (~episodes["finished"]).sum() <= len(logs)


def test_one_environment_with_manual_resets(store, path):
    env = Recorder(Logged(), store)
    with pytest.raises(dr.DiskReplayError, match="needs reset"):
        env.step(None)
    env.reset(seed=3)
    for t in range(200):
        *_, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated or t % 11 == 0:
            env.reset(seed=t + 10 if t % 2 else None)
        if t % 30 == 0:
            store.flush()
    env.close()
    assert_stored(path, [env.unwrapped.log])


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_vector_environment_in_each_autoreset_mode(store, path, kind, mode):
    envs = VectorRecorder(kind([Logged] * 3, autoreset_mode=mode, copy=False), store)
    envs.reset(seed=5)
    envs.action_space.seed(0)
    for t in range(80):
        *_, terminated, truncated, _ = envs.step(envs.action_space.sample())
        if mode == AutoresetMode.DISABLED and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
        if t == 40 and (kind is SyncVectorEnv or not (terminated | truncated).any()):
            envs.reset(seed=[50, None, 70])
    logs = envs.unwrapped.get_attr("log")
    envs.close()
    assert_stored(path, logs)


def test_two_recorders_share_a_table_but_not_with_other_spaces(store):
    envs = [Recorder(gymnasium.make(name), store) for name in ("CartPole-v1", "CartPole-v1")]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    for env in envs * 3:
        env.step(0)
    assert store.episodes()["length"].tolist() == [3, 3]
    assert store.environment["id"] == "CartPole-v1"
    with pytest.raises(dr.SchemaError, match="another observation_space"):
        Recorder(gymnasium.make("Pendulum-v1"), store)


class Comings(ParallelEnv):
    """Agent n lives from step n to step 2n + 1. The last one vanishes without a flag."""

    possible_agents = ("red_0", "blue_1", "red_2")

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2 if "red" in agent else 1,), int)

    def action_space(self, agent):
        return spaces.Discrete(99)

    def observe(self, agents):
        return {
            a: np.full(self.observation_space(a).shape, 10 * int(a[-1]) + self.t) for a in agents
        }

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["red_0"]
        return self.observe(self.agents), {}

    def step(self, actions):
        self.t += 1
        self.agents = [
            a for a in self.possible_agents if int(a[-1]) <= self.t <= 2 * int(a[-1]) + 1
        ]
        seen = {*actions, *self.agents} - ({"red_2"} - set(self.agents))
        ended = {agent: agent not in self.agents for agent in seen}
        return (
            self.observe(seen),
            dict.fromkeys(seen, self.t),
            ended,
            dict.fromkeys(seen, False),
            {},
        )


def test_agents_that_join_and_leave_go_to_their_policys_table(store, path):
    env = ParallelRecorder(Comings(), store, policy_of=lambda agent: agent.split("_")[0])
    for seed in (7, 8):
        env.reset(seed=seed)
        while env.agents:
            env.step(dict.fromkeys(env.agents, 50 + env.env.t))
    env.close()
    with dr.open(path) as reader:
        assert reader.tables == ["blue", "red"]
        lives = {
            (meta["seed"], meta["agent"]): (table.episode(episode_id), finished)
            for table in map(reader.table, reader.tables)
            for episode_id, finished, meta in zip(
                *map(table.episodes().get, ("id", "finished", "meta")), strict=True
            )
        }
    assert len(lives) == 6
    for (_, agent), (life, finished) in lives.items():
        n = int(agent[-1])
        t = np.arange(n, 2 * n + 2)
        found = [life["obs"][:, 0], life["actions"], life["rewards"], life["env_step"]]
        np.testing.assert_equal(found, [10 * n + t, 50 + t, (t + 1) * (t < 5), t])
        assert (finished, life["terminateds"].sum(), "next_obs" in life) == (True, n < 2, n < 2)


def test_an_agent_without_an_action_is_refused_before_the_step(store):
    env = ParallelRecorder(Comings(), store)
    env.reset()
    with pytest.raises(ValueError, match="red_0"):
        env.step({})
    assert env.env.t == 0


def test_an_automatic_reset_is_no_step(store):
    env = Recorder(gymnasium.wrappers.Autoreset(gymnasium.make("CartPole-v1")), store)
    env.reset(seed=0)
    rewards = [env.step(0)[1] for _ in range(25)]
    episodes = store.episodes()
    assert episodes["length"].tolist() == episodes["return"].tolist()
    assert len(store) == sum(rewards) < 25


class Counting(gymnasium.Env):
    """A step adds 1 to its observation, and a reset goes to the next hundred."""

    observation_space, action_space = spaces.Discrete(10**6), spaces.Discrete(2)
    count = 0

    def reset(self, *, seed=None, options=None):
        self.count += 100 - self.count % 100
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 1.0, self.count % 100 % 3 == 0, False, {}


class CountingAlone(ParallelEnv):
    agents = possible_agents = ("default",)
    metadata = {}  # noqa: RUF012

    def __init__(self):
        self.own = Counting()

    def observation_space(self, agent):
        return Counting.observation_space

    def action_space(self, agent):
        return Counting.action_space

    def reset(self, seed=None, options=None):
        return tuple({"default": each} for each in self.own.reset())

    def step(self, actions):
        return tuple({"default": each} for each in self.own.step(0))


@pytest.mark.parametrize("every", [7, pytest.param(1, marks=pytest.mark.soak)])
@pytest.mark.parametrize("kind", ["single", "vector", "parallel"])
def test_after_an_interrupt_no_transition_is_made_up(store, kind, every):
    if kind == "single":
        env, action = Recorder(Counting(), store), 0
    elif kind == "vector":
        env, action = VectorRecorder(SyncVectorEnv([Counting]), store), np.zeros(1, int)
    else:
        env, action = ParallelRecorder(CountingAlone(), store), {"default": 0}
    for point in itertools.count(0, every):
        env.reset()
        env.step(action)
        sweep = Sweep(point, interrupt)
        with contextlib.suppress(KeyboardInterrupt):
            sweep.run(lambda: env.step(action))
        for _ in range(4):
            env.step(action)
        if not sweep.has_fired:
            break
    batch = everything(dr.Sampler(store))
    assert len(batch["obs"]) > 3 * point / every > 20
    assert (batch["next_obs"] == batch["obs"] + 1).all()


def test_an_observation_with_its_axes_in_another_order_is_refused(store):
    env = gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"),
        lambda _: np.zeros((4, 5, 3), np.float32),
        gymnasium.spaces.Box(0, 1, (3, 4, 5)),
    )
    with pytest.raises(dr.SchemaError, match=r"needs the shape \(3, 4, 5\), got \(4, 5, 3\)"):
        Recorder(env, store).reset()


class Overwriting(gymnasium.Env):
    """Counts to 3 in one array, which its reset overwrites."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, **arguments):
        self.count, self.arguments = np.zeros(1, np.float32), arguments

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 1.0, False, bool(self.count[0] == 3), {}


@pytest.mark.parametrize(("kind", "known"), [(SyncVectorEnv, 3), (AsyncVectorEnv, 2)])
def test_a_final_observation_that_a_reset_overwrites_is_right_or_absent(store, kind, known):
    envs = VectorRecorder(kind([Overwriting] * 2, autoreset_mode=AutoresetMode.SAME_STEP), store)
    envs.reset()
    for _ in range(6):
        envs.step(np.zeros(2, int))
    envs.close()
    episodes, batch = store.episodes(), everything(dr.Sampler(store))
    assert (episodes["length"].tolist(), episodes["finished"].all()) == ([3] * 4, True)
    assert (len(batch["ids"]), (batch["next_obs"] - batch["obs"] == 1).all()) == (4 * known, True)


@pytest.mark.heavy
@pytest.mark.parametrize("seed", [50, np.array([50, 51])], ids=["number", "array"])
def test_a_partial_reset_of_ale_stores_the_seeds_that_it_used(store, seed):
    make = extra("ale_py.vector_env").AtariVectorEnv
    envs, steps = VectorRecorder(make("pong", 3), store), np.zeros(3, int)
    envs.reset(seed=0)
    envs.step(steps)
    envs.reset(seed=seed, options={"reset_mask": np.array([False, True, True])})
    envs.step(steps)
    episodes = store.episodes()
    assert sorted(meta["seed"] for meta in episodes["meta"]) == [0, 1, 2, 50, 51]
    for number, meta in zip(episodes["id"], episodes["meta"], strict=True):
        _, expected = make("pong", 1).reset(seed=meta["seed"])
        frames = store.episode(number)["infos"][0]["episode_frame_number"]
        assert frames == expected["episode_frame_number"][0] + 4


def test_a_vector_environment_with_one_generator_and_no_mask(store):
    envs = VectorRecorder(gymnasium.make_vec("CartPole-v1", 2, "vector_entry_point"), store)
    for seed, options in [(1, None), (2, {"reset_mask": np.array([True, False])})]:
        envs.reset(seed=seed, options=options)
        envs.step(np.zeros(2, int))
    episodes = store.episodes()
    assert sorted(meta["vector_seed"] for meta in episodes["meta"]) == [1, 1, 2, 2]
    assert episodes["finished"].sum() == 2


def test_a_space_whose_dtype_was_set_to_a_type(store):
    def make():
        env, wide = Overwriting(), spaces.Box(-1e300, 1e300, (1,), np.float64)
        env.action_space = spaces.Discrete(2)
        return gymnasium.wrappers.TransformObservation(env, np.float64, wide)

    envs = SyncVectorEnv([make])
    envs.single_observation_space.dtype = envs.single_action_space.dtype = np.float32
    envs = VectorRecorder(envs, store)
    envs.reset()
    envs.step(np.zeros(1, int))
    assert spaces_of(store) == (spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2))
    assert (store.schema["obs"].dtype, store.schema["actions"].dtype) == (np.float32, np.int64)


def test_a_reward_that_float32_cannot_hold_is_refused(store):
    env = Recorder(gymnasium.wrappers.TransformReward(Overwriting(), lambda _: 1e300), store)
    env.reset()
    with pytest.raises(dr.SchemaError, match="too large for float32"):
        env.step(0)


def test_a_tiny_reward_is_not_too_large_where_numpy_raises_on_underflow(store):
    reward = np.array(1e-60)
    env = Recorder(gymnasium.wrappers.TransformReward(Overwriting(), lambda _: reward), store)
    env.reset()
    with np.errstate(all="raise"):
        env.step(0)
    assert everything(dr.Sampler(store))["rewards"].tolist() == [0]


def test_the_tables_of_policies_get_the_handles_capacity_and_codecs(path):
    class Seeing(Comings):
        def observation_space(self, agent):
            return spaces.Box(0, 255, (8, 8), np.uint8)

    with dr.open(path, "a", capacity=3, codecs={"obs": dr.Jpeg()}) as store:
        store.table("blue", capacity=4, codecs={"obs": None})
        env = ParallelRecorder(Seeing(), store, policy_of=lambda agent: agent.split("_")[0])
        for _ in range(3):
            env.reset()
            while env.agents:
                env.step(dict.fromkeys(env.agents, 0))
        found = [(len(table), table.codecs) for table in map(store.table, ("red", "blue"))]
    assert found == [(3, {"obs": dr.Jpeg()}), (4, {})]


SECRETS = {
    "api_key": "hush-1",
    "backend": {"url": "https://me:hush-2@host", "users": {"hush-3-0123456789": 1}},
    "account": 98765432101,
    "pin": 7654.321,
}


class Signed(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    def __init__(self, env, signature):
        gymnasium.utils.RecordConstructorArgs.__init__(self, signature=signature)
        super().__init__(env)


def secret_spec():
    kwargs = SECRETS | {"size": 5, "gravity": 9.81, "hard": True}
    return gymnasium.envs.registration.EnvSpec(
        "Secret-v0", f"{__name__}:Overwriting", kwargs=kwargs, disable_env_checker=True
    )


def assert_no_secret(*contents):
    for content in contents:
        assert not any(part in content for part in (b"hush", b"98765432101", b"7654.321"))


def recovered(path, target, **arguments):
    export_dataset(path, target, format="minari")
    return extra("minari").MinariDataset(target / "data").recover_environment(**arguments).unwrapped


def test_no_secret_is_recorded_and_the_other_arguments_are(store, path, tmp_path):
    env = Recorder(Signed(gymnasium.make(secret_spec()), "hush-4"), store)
    envs = VectorRecorder(SyncVectorEnv([Overwriting]), store)
    for recorder, action in ((env, 0), (envs, np.zeros(1, int))):
        recorder.reset(options=SECRETS | {"client": Exception("hush-5"), "goal": np.ones(2)})
        recorder.step(action)
        recorder.close()
    assert_no_secret(repr(store.episodes()).encode(), *files(path).values())
    assert [meta["options"]["goal"] for meta in store.episodes()["meta"]] == [[1, 1]] * 2
    arguments = store.attrs["env_spec"]["kwargs"]
    assert [arguments[name] for name in ("size", "gravity", "hard", "account")] == [
        *(5, 9.81, True, "<not recorded>")
    ]
    with pytest.raises(ValueError, match="cannot be recovered"):
        recovered(path, tmp_path / "out")


def test_an_environment_is_recovered_once_its_key_is_passed(store, path, tmp_path):
    spec = secret_spec()
    spec.kwargs = {"api_key": "hush-1", "size": 5}
    Recorder(gymnasium.make(spec), store).close()
    store.add_episode({"obs": np.zeros((2, 1)), "actions": [0]})
    store.flush()
    arguments = recovered(path, tmp_path / "out", api_key="mine").arguments
    assert arguments == {"api_key": "mine", "size": 5}
    assert_no_secret(*files(tmp_path).values())


def test_the_registered_arguments_never_stand_in_for_unknown_ones(store, path, tmp_path):
    with mock.patch.dict(gymnasium.registry, {"Secret-v0": secret_spec()}):
        env = Recorder(gymnasium.make("Secret-v0", size=6, client=object()), store)
        env.reset()
        env.step(0)
        env.close()
        with pytest.raises(ValueError, match="cannot be recovered"):
            recovered(path, tmp_path / "out")
    assert_no_secret(*files(tmp_path).values())


def test_an_ordinary_environment_is_recovered_with_its_text_arguments(store, path, tmp_path):
    env = Recorder(gymnasium.make("FrozenLake-v1", map_name="8x8", is_slippery=False), store)
    env.reset()
    env.step(0)
    env.close()
    assert recovered(path, tmp_path / "out").desc.shape == (8, 8)


GOALS = {"open the door": 0, "stack_3": 1}


class Configured(Overwriting):
    def __init__(self, reward_type="dense", login="hunter2", **arguments):
        super().__init__(**arguments, is_sparse=reward_type == "sparse", login=login)

    def reset(self, *, seed=None, options=None):
        self.goal = GOALS.get((options or {}).get("goal"))
        return super().reset(seed=seed)


@pytest.fixture
def configured():
    spec = gymnasium.envs.registration.EnvSpec(
        "Configured-v0", f"{__name__}:Configured", kwargs={"task": "lift"}, disable_env_checker=True
    )
    with mock.patch.dict(gymnasium.registry, {spec.id: spec}):
        yield spec


def record_a_step(env, **options):
    env.reset(options=options)
    env.step(np.zeros(env.action_space.shape, int))
    env.close()


def test_ordinary_settings_are_recorded_and_passed_on(store, path, tmp_path, configured):
    numbers = {"level_id": 12345, "max_steps": 65536, "has_key": 1, "limit": 2**63 - 1}
    options = numbers | {"goal": "open the door", "start_key": [1, 2]}
    env = gymnasium.make(configured.id, reward_type="sparse", **numbers)
    record_a_step(Recorder(env, store), **options)
    record_a_step(VectorRecorder(gymnasium.make_vec(configured.id, 1, "async"), store), **options)
    record_a_step(Recorder(Configured(), store, meta={"options": {"goal": "My own 1st"}}))
    shown = [episode["meta"]["options"] for episode in cli.facts("episodes", path)["episodes"]]
    assert shown == [options, options, {"goal": "My own 1st"}]
    export_dataset(path, tmp_path / "zarr", format="zarr")
    import_dataset(tmp_path / "zarr", tmp_path / "back")
    with dr.open(tmp_path / "back") as back:
        assert back.attrs["env_spec"]["kwargs"] == env.spec.kwargs


def test_an_environment_is_recovered_with_its_own_choices(store, path, tmp_path, configured):
    record_a_step(Recorder(gymnasium.make(configured.id, reward_type="sparse"), store))
    arguments = recovered(path, tmp_path / "out").arguments
    assert (arguments["is_sparse"], arguments["task"]) == (True, "lift")


def test_a_secret_is_no_choice_even_in_code_or_a_registration(store, path, configured):
    secrets = ["hunter2", "SECRET", "sk-abc123", "sk-abc", "https://me:pw@host", "xKqPzRtwLm"]
    configured.kwargs |= {"login": "hunter2", "others": secrets, "password": "lift"}
    record_a_step(Recorder(gymnasium.make(configured.id, word="swordfish"), store), a=secrets)
    kept = store.attrs["env_spec"]["kwargs"]
    assert kept["login"] == kept["word"] == kept["password"] == "<not recorded>"
    assert {*kept["others"], *store.episodes()["meta"][0]["options"]["a"]} == {"<not recorded>"}


@pytest.mark.heavy
@pytest.mark.parametrize("then", ["nothing", "recorded into", "imported"])
def test_secrets_that_a_store_already_holds_are_not_passed_on(store, path, tmp_path, then):
    with mock.patch("diskreplay.offline.redaction.with_screening", lambda index, *_: index):
        env = Recorder(Overwriting(), store, meta={"options": SECRETS})  # As version 1.1 did.
    store.update_attrs({"env_spec": json.loads(secret_spec().to_json())})
    record_a_step(env)
    if then == "recorded into":
        record_a_step(Recorder(Overwriting(), store))
    if then == "imported":
        with dr.open(tmp_path / "new", "a") as new:
            record_a_step(Recorder(Overwriting(), new))
        import_dataset(path, path := tmp_path / "new")
    (out := tmp_path / "out").mkdir()
    for name in ("minari", "lerobot", "d4rl", "zarr", "npz", "parquet"):
        export_dataset(path, out / name, format=name)
        import_dataset(out / name, tmp_path / name)
        with dr.open(tmp_path / name) as imported:
            assert_no_secret(repr([imported.attrs, imported.episodes()]).encode())
    cli.run("report", path, "-o", out / "report.html")
    cli.run("show", path, store.episodes()["id"][0], "-o", out / "episode.html")
    printed = [cli.run(command, path, "--json") for command in ("info", "episodes", "report")]
    assert_no_secret(*map(str.encode, printed), *files(out).values())


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_clock_in_a_float32_space_is_refused(store, is_vector):
    times = itertools.count(1.7e9)
    if is_vector:
        envs = SyncVectorEnv([Overwriting] * 2)
        envs = gymnasium.wrappers.vector.TransformObservation(
            envs, lambda _: np.array([[1e6], [0]]) + next(times)
        )
        env, action = VectorRecorder(envs, store), np.zeros(2, int)
    else:
        env = gymnasium.wrappers.TransformObservation(Overwriting(), lambda _: [next(times)], None)
        env, action = Recorder(env, store), 0
    env.reset()
    with pytest.raises(dr.SchemaError, match=r"would both become.*dtype=np\.float64"):
        env.step(action)
    assert not len(store)


def test_the_manuals_own_loops_store_only_true_transitions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/training.md").read_text().partition("## Gymnasium and")[0]
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.S)), {})  # noqa: S102
    cartpole = gymnasium.make("CartPole-v1").unwrapped
    for name in ("replay", "same-step"):
        with dr.open(name) as store:
            batch = everything(dr.Sampler(store))
        assert len(batch["obs"]) > 700
        for obs, action, next_obs, is_terminal in zip(
            *map(batch.get, ("obs", "actions", "next_obs", "terminateds")), strict=True
        ):
            cartpole.state, cartpole.steps_beyond_terminated = obs, None
            expected, _, terminated, *_ = cartpole.step(action)
            assert (abs(next_obs - expected).max() < 1e-5, is_terminal) == (True, terminated)
