"""Against the real PyTorch and JAX, and the examples."""

import json
import pickle
import re
import subprocess
import sys
from multiprocessing.process import BaseProcess
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.offline import Mixture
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
        sampler = dr.Sampler(dr.open(sys.argv[1]), selector=dr.Shuffled(), seed=0)
        dataset = BatchDataset(sampler, 8)
        torch.distributed.init_process_group("gloo", sys.argv[2], rank=rank, world_size=2)
        workers = {"num_workers": 1, "multiprocessing_context": ["fork", "spawn"][rank]}
        loader = torch.utils.data.DataLoader(dataset, None, **workers)
        print([i for batch in loader for i in batch["ids"].tolist()])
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


@pytest.mark.parametrize("workers", [0, 2])
def test_a_map_style_dataset_reads_a_batch_at_once_and_collates_text(store, workers):
    torch, ours = extra("torch"), extra("diskreplay.integrations.torch")
    for first, meta in ((0, {"task": "lift"}), (10, {})):
        obs = (np.arange(first, first + 5), np.zeros(5))
        store.add_episode({"obs": obs, "infos": [{f"k{t}": t} for t in range(5)]}, meta)
    view, columns = dr.Windows(1, stride=2), ["obs/0", "infos"]
    sampler = dr.Sampler(store, view, columns=columns, extras=["meta/task"])
    dataset = ours.StepDataset(sampler, transform=lambda item: item | {"x": 2 * item["obs"][0]})
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    first, second = torch.utils.data.DataLoader(dataset, batch_size=4, **options)
    assert sampler.stats()["batches"] == (0 if workers else 2)
    assert first["x"].ravel().tolist() + second["x"].ravel().tolist() == [0, 4, 8, 20, 24, 28]
    assert list(first["meta"]["task"]) == ["lift", "lift", "lift", "null"]
    assert [json.loads(each) for each in second["infos"][0]] == [{"k2": 2}, {"k4": 4}]
    assert dataset[-1]["x"] == 28
    with pytest.raises(IndexError, match="has 6 steps"):
        dataset[6]
    with pytest.raises(ValueError, match="would have no effect"):
        ours.StepDataset(dr.Sampler(store, selector=dr.Weighted("episode")))


def test_workers_draw_a_mixture_and_transform_it(filled):
    torch, ours = extra("torch"), extra("diskreplay.integrations.torch")
    selectors = dr.Weighted("episode", {0: 1}), dr.Weighted("episode", {1: 1}), dr.Uniform()
    mixture = Mixture([dr.Sampler(filled, selector=each, seed=0) for each in selectors], [1, 2, 0])
    found = []
    for workers in (0, 2):
        dataset = ours.BatchDataset(mixture, 4, transform=lambda batch: batch["obs"] // 20)
        forked = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
        loader = torch.utils.data.DataLoader(dataset, None, **forked)
        found.append(torch.stack([batch for _ in range(10) for batch in loader]))
    assert torch.equal(*found)
    assert (len(loader), set(found[0].sum(1).tolist())) == (5, {2, 3})
    assert found[0].mean() == pytest.approx(2 / 3, abs=0.05)
    with pytest.raises(ValueError, match="with replacement"):
        ours.BatchDataset(Mixture([dr.Sampler(filled, selector=dr.Shuffled())]), 4)
