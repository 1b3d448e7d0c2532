"""Against the real d3rlpy with its own pins, in processes of their own."""

import json
import textwrap

import gymnasium
import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from diskreplay.integrations.gymnasium import Recorder
from tests.formats.test_real_datasets import FOLDER
from tests.helpers import ROOT, run_python, unavailable

pytestmark = pytest.mark.heavy

PEER = ROOT / ".cache/d3rlpy"
# `ours` and `theirs` have the same steps. What d3rlpy logs is not printed.
PRELUDE = f"""
sys.path.insert(0, {str(PEER)!r})
import dataclasses, json, d3rlpy, structlog, torch
from diskreplay.integrations.d3rlpy import DiskReplayBuffer
structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
torch.set_num_threads(1)
store, algos, scalers = dr.open(sys.argv[1]), d3rlpy.algos, d3rlpy.preprocessing
ours = DiskReplayBuffer(store)

def fit(config, dataset, steps, seed=0, **options):
    d3rlpy.seed(seed)
    algo, quiet = config.create(), d3rlpy.logging.NoopAdapterFactory()
    logs = algo.fit(dataset, steps, steps, logger_adapter=quiet, show_progress=False, **options)
    return algo, logs
"""
THEIRS = """
def own(episode):
    obs, actions = episode["obs"], episode["actions"].reshape(len(episode["actions"]), -1)
    obs = list(obs.values()) if isinstance(obs, dict) else obs
    rewards, is_terminal = episode["rewards"][:, None], episode["terminateds"][-1]
    return d3rlpy.dataset.Episode(obs, actions, rewards, is_terminal)

episodes = [own(store.episode(n)) for n in store.episodes()["id"]]
theirs = d3rlpy.dataset.create_infinite_replay_buffer(episodes)
"""


def run(code, *arguments, prelude=PRELUDE + THEIRS):
    if not (PEER / "ready").exists():
        unavailable("d3rlpy is missing; `make test-all` installs it")
    return json.loads(run_python(prelude + textwrap.dedent(code), *arguments))


def fill(store, *, is_discrete=False, is_nested=False):
    random = np.random.default_rng(0)
    for length in (1, 7, 30, 12, 2):
        obs = random.random((length + 1, 3), np.float32)
        actions = random.integers(3, size=length) if is_discrete else obs[1:, :2]
        steps = {"obs": {"a": obs, "b": -obs[:, :1]} if is_nested else obs, "actions": actions}
        ends = np.arange(length) == (length - 1 if length % 3 else -1)
        store.add_episode(steps | {"rewards": np.float32(range(length)), "terminateds": ends})
    store.flush()


def test_batches_are_those_of_its_own_dataset(store, path):
    fill(store, is_discrete=True, is_nested=True)
    code = """
        def drawn(dataset):
            np.random.seed(0)
            steps = dataset.sample_transition_batch(200)
            parts = [steps, *steps.transitions, dataset.sample_trajectory_batch(200, 5)]
            parts += [dataset.sample_transition(), dataset.sample_trajectory(3)]
            parts += [dataset.dataset_info]
            return [{k: v for k, v in vars(each).items() if k != "transitions"} for each in parts]

        np.testing.assert_equal(drawn(ours), drawn(theirs))
        print([ours.transition_count, theirs.transition_count])
    """
    assert run(code, path) == [50, 50]


def test_rewards_to_go_are_right_in_blocks_and_after_an_eviction(store, path):
    store.add_episode({"obs": np.arange(41.0), "actions": np.ones(40) / 2, "rewards": range(40)})
    store.flush()
    code = """
        d3rlpy_adapter = sys.modules[DiskReplayBuffer.__module__]
        d3rlpy_adapter._REWARDS_AT_ONCE = 120
        writer = dr.open(sys.argv[1], "a")
        np.random.seed(1)
        batch = DiskReplayBuffer(writer).sample_transition_batch(7)
        firsts = batch.rewards.ravel().astype(int).tolist()
        writer.resize(40 - min(firsts))
        rewards = [step.rewards_to_go.ravel().tolist() for step in batch.transitions]
        print(json.dumps([firsts, rewards, len(writer)]))
    """
    firsts, rewards, live = run(code, path, prelude=PRELUDE)
    assert (rewards, live < 40) == ([list(range(first, 40)) for first in firsts], True)


def test_parts_come_in_the_given_order_and_rewards_of_another_name_are_refused(store, path):
    fill(store, is_nested=True)
    store.table("other").add_episode({"obs": [0, 1], "actions": [0, 0], "reward": [1, 1]})
    store.flush()
    code = """
        batch = DiskReplayBuffer(store, obs=["obs/b", "obs/a"]).sample_transition_batch(2)
        try:
            DiskReplayBuffer(store.table("other"))
        except dr.SchemaError as error:
            print(json.dumps([[each.shape[1] for each in batch.observations], str(error)]))
    """
    widths, error = run(code, path, prelude=PRELUDE)
    assert (widths, "has 'reward' but no 'rewards'" in error) == ([1, 3], True)


def test_fitting_with_scalers_and_evaluators_gives_what_its_own_dataset_gives(store, path):
    fill(store)
    code = """
        def results(dataset):
            found = []
            for name in ("CQL", "IQL", "CalQL", "BC", "DecisionTransformer"):
                config = getattr(algos, name + "Config")(
                    batch_size=8,
                    observation_scaler=scalers.StandardObservationScaler(),
                    action_scaler=scalers.MinMaxActionScaler(),
                    reward_scaler=scalers.ReturnBasedRewardScaler(),
                )
                if name == "DecisionTransformer":
                    actor = fit(config, dataset, 3)[0].as_stateful_wrapper(9)
                    found.append(actor.predict(np.ones(3, np.float32), 0).sum())
                    continue
                some = dataset.episodes[1:3]
                judges = {"diff": d3rlpy.metrics.ContinuousActionDiffEvaluator(some)}
                judges |= {} if name == "BC" else {"td": d3rlpy.metrics.TDErrorEvaluator()}
                metrics = fit(config, dataset, 3, evaluators=judges)[1][0][1]
                found += [metrics[judge] for judge in judges]
            return list(map(float, found))

        print(json.dumps([results(ours), results(theirs)]))
    """
    ours, theirs = run(code, path)
    assert len(ours) == 8
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_cameras_train_as_channels_first_frames_do_in_its_own_dataset(path):
    random = np.random.default_rng(0)
    with dr.open(path, "a", codecs={"obs": dr.Video()}) as store:
        for length in (2, 9, 4):
            frames = random.integers(256, size=(length + 1, 40, 48, 3), dtype=np.uint8)
            steps = {"actions": random.integers(3, size=length), "rewards": [1.0] * length}
            store.add_episode(steps | {"obs": frames, "terminateds": np.arange(length) == 8})
    code = """
        def turned(frames):
            return frames.transpose(0, 3, 1, 2)

        def cropped(frames):
            return torch.from_numpy(turned(frames))[:, :, :36, :36] / 255 - 0.5

        def results(dataset, scaler):
            np.random.seed(0)
            batches = dataset.sample_transition_batch(50), dataset.sample_trajectory_batch(20, 3)
            config = algos.DiscreteCQLConfig(batch_size=4, observation_scaler=scaler)
            judges = {"td": d3rlpy.metrics.TDErrorEvaluator()}
            error = fit(config, dataset, 2, evaluators=judges)[1][0][1]["td"]
            arrays = [vars(batch) | {"transitions": None} for batch in batches]
            return arrays, vars(dataset.dataset_info), error

        shapes = []
        for convert, scaler in ((turned, scalers.PixelObservationScaler()), (cropped, None)):
            ours = DiskReplayBuffer(store, obs_transform=None if convert is turned else convert)
            arrays = [np.ascontiguousarray(convert(each.observations)) for each in episodes]
            theirs = d3rlpy.dataset.create_infinite_replay_buffer(
                [dataclasses.replace(e, observations=a) for e, a in zip(episodes, arrays)]
            )
            np.testing.assert_equal(results(ours, scaler), results(theirs, scaler))
            shapes += ours.dataset_info.observation_signature.shape
        print(json.dumps(shapes))
    """
    assert run(code, path) == [[3, 40, 48], [3, 36, 36]]


class Steering(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {}


def test_only_frames_are_turned_and_what_d3rlpy_cannot_take_is_refused_at_once(store, path):
    shapes = {"stack": (40, 40, 12), "first": (3, 40, 40), "grid": (7, 7, 3), "matrix": (40, 40)}
    obs = {name: np.zeros((3, *shape), np.float32) for name, shape in shapes.items()}
    obs["depth"] = np.zeros((3, 40, 40), np.uint16)
    store.add_episode({"obs": obs, "actions": [0, 1], "state": [0, 1]})
    store.table("team").add_episode({"obs": [0, 1], "actions": [0, 1], "rewards": np.eye(2)})
    game = Recorder(Steering(), store.table("wheels"))
    game.reset()
    for _ in range(2):
        game.step([1, 0])
    store.flush()
    code = """
        def shapes(table="default", **options):
            try:
                dataset = DiskReplayBuffer(store.table(table), **options)
            except dr.DiskReplayError as error:
                return str(error)
            return dataset.dataset_info.observation_signature.shape

        flat = {"obs/grid": lambda rows: rows.reshape(len(rows), -1)}
        found = [shapes(), shapes(obs=["obs/depth", "obs/grid"], obs_transform=flat)]
        found += [shapes(obs_transform=wrong) for wrong in (lambda rows: rows[0], flat, 3)]
        print(json.dumps([*found, shapes(obs=["state"]), shapes("team"), shapes("wheels")]))
    """
    default, by_name, *errors = run(code, path, prelude=PRELUDE)
    assert default == [[12, 40, 40], [3, 40, 40], [7, 7, 3], [40, 40], [1, 40, 40]]
    assert by_name == [[1, 40, 40], [147]]
    causes = "keep the 1 rows", "Name it", "a function", "parts of it", "one reward", "one discrete"
    assert [cause in error for cause, error in zip(causes, errors, strict=True)] == [True] * 6


def test_memory_does_not_grow_with_the_data(store, path):
    for _ in range(60):
        store.add_episode({"obs": np.ones((100, 25_000), np.float32), "actions": np.ones(100) / 2})
    store.flush()
    code = """
        import resource
        ours = DiskReplayBuffer(dr.open(sys.argv[1], cache="20MB"))
        encoder = d3rlpy.models.VectorEncoderFactory([2])
        config = algos.BCConfig(batch_size=8, encoder_factory=encoder)
        fit(config, ours, 1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        config = dataclasses.replace(config, observation_scaler=scalers.StandardObservationScaler())
        fit(config, ours, 200, evaluators={"diff": d3rlpy.metrics.ContinuousActionDiffEvaluator()})
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert run(code, path, prelude=PRELUDE) * 1024 < 600_000_000 / 4


@pytest.mark.soak
def test_discrete_cql_learns_cartpole_as_well_as_from_its_own_dataset(path):
    if not (sample := FOLDER / "d3rlpy/cartpole_v2.h5").exists():
        pytest.skip("the sample datasets are absent")
    import_dataset(sample, path)
    code = """
        import gymnasium
        with open(sys.argv[2], "rb") as file:
            theirs = d3rlpy.dataset.ReplayBuffer.load(file, d3rlpy.dataset.InfiniteBuffer())

        def score(dataset, seed):
            config = algos.DiscreteCQLConfig(learning_rate=1e-3, target_update_interval=100)
            algo = fit(config, dataset, 3000, seed)[0]
            env = gymnasium.make("CartPole-v1")
            env.reset(seed=seed)
            return d3rlpy.metrics.evaluate_qlearning_with_environment(algo, env, 10)

        print(json.dumps([[score(each, seed) for seed in range(3)] for each in (ours, theirs)]))
    """
    ours, theirs = run(code, path, sample, prelude=PRELUDE)
    print(ours, theirs)
    assert np.mean(ours) >= 0.95 * np.mean(theirs) > 100
