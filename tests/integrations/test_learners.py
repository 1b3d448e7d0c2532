"""Against the real PyTorch, JAX, Stable-Baselines3 and TorchRL."""

import json
import pickle
import re
import shutil
import subprocess
import sys
from multiprocessing.process import BaseProcess
from unittest import mock

import gymnasium
import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import ROOT, episode, extra, run_python, start_python

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("default")]


@pytest.fixture
def filled(store):
    for first in range(0, 200, 20):
        store.add_episode(episode(range(first, first + 11), actions=np.arange(10)))
    store.flush()
    return store


def epochs(store, selector, count=2, **options):
    torch, ours = extra("torch"), extra("diskreplay.integrations.torch")
    dataset = ours.BatchDataset(dr.Sampler(store, selector=selector, seed=0), 16)
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, **options)
    found = [[batch["obs"].tolist() for batch in loader] for _ in range(count)]
    assert len(found[0]) == len(loader)
    return found


@pytest.mark.parametrize("selector", [dr.Uniform(), dr.Shuffled()])
def test_loader_batches_change_each_epoch_and_not_with_the_workers(filled, selector):
    first, second = expected = epochs(filled, selector)
    assert len({tuple(batch) for batch in first + second}) == 14
    if selector == dr.Shuffled():
        assert len(np.unique(np.concatenate(first))) == len(np.concatenate(first)) == 100
    assert epochs(filled, selector, num_workers=2, multiprocessing_context="fork") == expected
    spawned = {"multiprocessing_context": "spawn", "persistent_workers": True}
    assert epochs(filled, selector, num_workers=2, **spawned) == expected


def test_workers_divide_the_cache(filled, path):
    torch, ours = extra("torch"), extra("diskreplay.integrations.torch")
    with dr.open(path, cache=1000) as store:
        dataset = ours.BatchDataset(dr.Sampler(store), 50)
        options = {
            "num_workers": 2,
            "collate_fn": lambda _: store.stats()["cache_budget"],
            "multiprocessing_context": "fork",
        }
        assert list(torch.utils.data.DataLoader(dataset, None, **options)) == [500, 500]
        with pytest.raises(ValueError, match="miss the updates"):
            ours.BatchDataset(dr.Sampler(store, selector=dr.Prioritized()), 8)


@pytest.mark.parametrize(("ranks", "size"), [(3, 11), (3, 33), (7, 2), (2, 50), (3, 200)])
def test_ranks_get_every_step_once_in_equally_many_batches(filled, ranks, size):
    ours = extra("diskreplay.integrations.torch")
    samplers = [
        dr.Sampler(filled, selector=dr.Shuffled(rank=r, world_size=ranks), seed=0)
        for r in range(ranks)
    ]
    shares = [[batch["ids"] for batch in ours.BatchDataset(each, size)] for each in samplers]
    assert len(set(map(len, shares))) == 1
    assert all(0 < len(batch) <= size for share in shares for batch in share)
    assert sorted(np.concatenate([np.concatenate(share) for share in shares])) == list(range(100))


def test_torch_distributed_ranks(filled, path, tmp_path, monkeypatch):
    code = """
        import torch
        from diskreplay.integrations.torch import BatchDataset
        rank = int(sys.argv[3])
        torch.distributed.init_process_group("gloo", sys.argv[2], rank=rank, world_size=2)
        sampler = dr.Sampler(dr.open(sys.argv[1]), selector=dr.Shuffled(), seed=0)
        print([i for batch in BatchDataset(sampler, 8) for i in batch["ids"].tolist()])
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    extra("torch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [start_python(code, path, (tmp_path / "meet").as_uri(), rank) for rank in range(2)]
    shares = [json.loads(rank.communicate()[0]) for rank in ranks]
    assert (list(map(len, shares)), sorted(shares[0] + shares[1])) == ([50, 50], list(range(100)))


def test_tensors_go_in_and_jax_takes_batches_as_they_are(store, path):
    torch = extra("torch")
    store.add_episode(
        {"obs": torch.arange(4.0, requires_grad=True).bfloat16(), "rewards": torch.ones(3)}
    )
    sampler = dr.Sampler(store, selector=dr.Prioritized(alpha=1, eps=0))
    sampler.update_priorities(torch.tensor([0, 1]), torch.zeros(2, 1, requires_grad=True))
    assert set(sampler.sample(9)["obs"]) == {2}
    store.flush()
    code = """
        import jax
        batch = dr.Sampler(dr.open(sys.argv[1])).sample(5)
        print(jax.jit(lambda batch: (batch["next_obs"] - batch["obs"]).sum())(batch))
    """
    assert float(run_python(code, path)) == 5


def test_torchrl_reads_a_store(filled):
    torch, data = extra("torch"), extra("torchrl.data")
    storage = extra("diskreplay.integrations.torchrl").SamplerStorage(dr.Sampler(filled))
    options = {"sampler": data.SamplerWithoutReplacement(), "collate_fn": storage.collate}
    buffer = data.TensorDictReplayBuffer(storage=storage, batch_size=25, **options)
    steps = torch.cat(list(buffer))
    assert len(buffer) == len(steps["observation"].unique()) == 100
    assert (steps["next", "observation"] == steps["observation"] + 1).all()
    assert torch.equal(steps["next", "done"], steps["action"][:, None] == 9)
    assert (storage[11]["observation"], storage[2:4].shape) == (21, (2,))
    with pytest.raises(PermissionError):
        buffer.extend(steps)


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
    ours = model_on(name, make, envs, normalize=normalize, **on_disk(n_steps=n_steps, gamma=0.99))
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
    assert (loaded.replay_buffer.store.path, distinct_transitions(loaded)) == (str(path), saved)
    model.learn(20, reset_num_timesteps=False).replay_buffer.store.close()
    shutil.rmtree(path)
    with pytest.warns(UserWarning, match="temporary folder"):
        model.load_replay_buffer(file)
    assert distinct_transitions(model) == saved
    assert model.learn(20, reset_num_timesteps=False).replay_buffer.size() == 80


def test_a_killed_sb3_run_resumes_with_its_buffer(path):
    code = """
        from tests.integrations.test_learners import model_on, on_disk, short_cartpole
        model = model_on("DQN", short_cartpole, 1, **on_disk(sys.argv[1]))
        while not len(dr.open(sys.argv[1])):
            time.sleep(0.2)
        os.kill(os.getpid(), 9)
    """
    with start_python(code, path) as process:
        assert process.wait() == -9
    assert model_on("DQN", short_cartpole, 1, **on_disk(path)).replay_buffer.size() == 120


def example(name, *arguments):
    extra("torch")
    command = [sys.executable, ROOT / "docs/examples" / name, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_the_dqn_example_is_killed_halfway_and_resumes(tmp_path):
    with example("dqn.py", tmp_path, 3000) as first:
        next(line for line in first.stdout if "saved at 1500" in line)
        first.kill()
    shown = example("dqn.py", tmp_path, 3000).communicate()[0]
    assert 1500 <= int(re.search(r"starting with (\d+)", shown)[1]) < 3000
    assert "mean return" in shown


@pytest.mark.parametrize(
    ("name", "size", "last_words"),
    [
        ("decision_transformer.py", 20, "\nmean return"),
        ("collectors.py", 4000, "from 3 collectors"),
        ("sac.py", 200, "mean return"),
    ],
)
def test_an_example_runs(path, name, size, last_words):
    assert last_words in example(name, path, size).communicate()[0]
    with dr.open(path) as store:
        assert len(store) >= size


def test_the_hindsight_example_runs(tmp_path):
    assert "without hindsight: 0%" in example("hindsight.py", tmp_path, 3).communicate()[0]


@pytest.mark.soak
def test_hindsight_goals_learn_bit_flipping(tmp_path):
    rates = re.findall(r"(\d+)%", example("hindsight.py", tmp_path).communicate()[0])
    assert int(rates[0]) > 90 > 10 > int(rates[1])


def test_workers_draw_groups_and_goals_as_the_main_process_does(filled):
    torch, ours = extra("torch"), extra("diskreplay.integrations.torch")
    view = dr.Transitions(goals={"goal": dr.Goals("obs")})
    sampler, found = dr.Sampler(filled, view, dr.Weighted("episode", {1: 1}), seed=0), []
    for workers in (0, 2):
        loader = torch.utils.data.DataLoader(
            ours.BatchDataset(sampler, 16), None, num_workers=workers
        )
        found.append([batch["goal"].tolist() for batch in loader])
    assert found[0] == found[1]
    assert set(np.concatenate(found[0])) <= set(range(21, 31))


def test_epochs_go_on_across_loaders_and_skip_what_is_deleted(filled):
    torch, ours = extra("torch"), extra("diskreplay.integrations.torch")
    dataset = ours.BatchDataset(dr.Sampler(filled, selector=dr.Shuffled(), seed=0), 16)
    loaders = [torch.utils.data.DataLoader(dataset, None, num_workers=n) for n in (0, 1)]
    found = [[batch["obs"].tolist() for batch in loader] for loader in loaders]
    assert found == epochs(filled, dr.Shuffled())
    batches = iter(dataset)
    filled.delete_episodes([0])
    assert sorted(np.concatenate([batch["ids"] for batch in batches])) == list(range(10, 100))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_read_one_version_though_commits_land_while_they_start(filled, context):
    def start(process):
        real_start(process)
        filled.add_episode(episode(np.arange(8) + 100 * len(filled), actions=np.arange(7)))
        filled.flush()
        versions.append(dr.Sampler(filled).ids().tolist())

    torch, ours = extra("torch"), extra("diskreplay.integrations.torch")
    dataset = ours.BatchDataset(dr.Sampler(filled, selector=dr.Shuffled(), seed=0), 16)
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=2, multiprocessing_context=context
    )
    real_start = BaseProcess.start
    for _ in range(2 if context == "fork" else 1):
        versions = [dr.Sampler(filled).ids().tolist()]
        with mock.patch.object(BaseProcess, "start", start):
            assert sorted(np.concatenate([batch["ids"] for batch in loader])) in versions


def test_chained_datasets_and_refreshing_workers_hold_up_no_worker(filled):
    torch, ours = extra("torch"), extra("diskreplay.integrations.torch")

    class Refreshing(torch.utils.data.ChainDataset):
        def __iter__(self):
            filled.refresh()
            return super().__iter__()

    parts = [ours.BatchDataset(dr.Sampler(filled, selector=dr.Shuffled()), 40) for _ in range(4)]
    options = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True}
    loader = torch.utils.data.DataLoader(Refreshing(parts), batch_size=None, **options)
    for _ in range(2):
        drawn = np.concatenate([batch["ids"] for batch in loader])
        assert sorted(drawn) == dr.Sampler(filled).ids().repeat(4).tolist()
        filled.add_episode(episode(np.arange(8) + 1000, actions=np.arange(7)))
        filled.flush()


def test_a_copy_of_a_dataset_counts_its_own_epochs(filled):
    torch, ours = extra("torch"), extra("diskreplay.integrations.torch")
    dataset = pickle.loads(pickle.dumps(ours.BatchDataset(dr.Sampler(filled, seed=0), 50)))
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=2, multiprocessing_context="fork"
    )
    first, second = ([batch["ids"].tolist() for batch in loader] for _ in range(2))
    assert first != second
