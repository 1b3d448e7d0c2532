"""A `DataLoader` gives what its sampler's handle sees, and goes on where a saved state ends."""

import itertools
import json

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.offline import Mixture
from tests.helpers import episode, extra, start_python

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("default")]

FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT = FORKED | {"persistent_workers": True}
SPAWNED = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}


def add(store, first, count=10):
    return store.add_episode(episode(range(first, first + count + 1)))


def shuffled(store, **options):
    return dr.Sampler(store, selector=dr.Shuffled(**options), seed=0)


def loader_of(sampler, size=2, **options):
    dataset = extra("diskreplay.integrations.torch").BatchDataset(sampler, size)
    return extra("torch").utils.data.DataLoader(dataset, None, **options)


def values(batches, name="obs"):
    return [value for batch in batches for value in batch[name].tolist()]


def relabel(store):
    store.add_column("rewards", lambda steps: steps["rewards"] + 1, replace=True)


@pytest.mark.parametrize("options", [{}, FORKED, PERSISTENT, SPAWNED], ids=str)
def test_each_epoch_has_the_steps_of_the_handle(store, options):
    def check(*firsts):
        batches = list(loader)
        assert sorted(values(batches)) == [first + t for first in firsts for t in range(10)]
        assert len(batches) == len(loader)
        return set(values(batches, "rewards"))

    add(store, 0)
    store.tag("first")
    loader = loader_of(shuffled(store), **options)
    add(store, 100)
    check(0, 100)
    store.delete_episodes([0])
    add(store, 200)
    check(100, 200)
    relabel(store)
    assert check(100, 200) == {2}
    store.restore("first")
    assert check(0) == {1}


def test_persistent_workers_move_only_when_their_reader_does(store, path):
    add(store, 0)
    store.flush()
    with dr.open(path) as reader:
        loader = loader_of(shuffled(reader), **PERSISTENT)
        values(loader)
        add(store, 100)
        relabel(store)
        assert values(loader, "rewards") == [1] * 10
        reader.refresh()
        assert values(loader, "rewards") == [2] * 20


def test_workers_see_a_deletion_in_the_middle_of_an_epoch(store):
    add(store, 0, 50), add(store, 100, 50)
    batches = iter(loader_of(shuffled(store), prefetch_factor=1, **FORKED))
    next(batches)
    store.delete_episodes([0])
    assert min(values(itertools.islice(batches, 2, None))) >= 100


def test_a_map_style_datasets_persistent_workers_see_edits(store):
    add(store, 0), add(store, 100)
    dataset = extra("diskreplay.integrations.torch").StepDataset(dr.Sampler(store))
    loader = extra("torch").utils.data.DataLoader(dataset, 4, **PERSISTENT)
    assert values(loader, "rewards") == [1] * 20
    relabel(store)
    assert values(loader, "rewards") == [2] * 20
    store.delete_episodes([1])
    with pytest.raises(KeyError, match="cannot draw step 10"):
        list(loader)


@pytest.mark.parametrize("is_relabelled", [False, True])
def test_after_a_collection_workers_give_the_readers_values_or_raise(store, path, is_relabelled):
    for first in (0, 100):
        add(store, first)
        store.flush()
    with dr.open(path) as reader:
        loader = loader_of(shuffled(reader), **SPAWNED)
        add(store, 200)
        relabel(store) if is_relabelled else store.flush()
        dr.compact(path)
        dr.gc(path, grace=0)
        if is_relabelled:
            with pytest.raises(OSError, match="are gone"):
                list(loader)
        else:
            assert sorted(values(loader)) == [*range(10), *range(100, 110)]


SOURCES = {
    "shuffled": shuffled,
    "rank": lambda store: shuffled(store, rank=1, world_size=2),
    "unseeded": dr.Sampler,
    "mixture": lambda store: Mixture([dr.Sampler(store), dr.Sampler(store)]),
}


@pytest.mark.parametrize("loads_first", [False, True])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_saved_state_resumes_a_dataset_at_any_batch(store, kind, loads_first):
    def endless(loader):
        return itertools.chain.from_iterable(itertools.repeat(loader))

    add(store, 0)
    source, states, stream = SOURCES[kind](store), [], []
    batches = endless(loader_of(source))
    for _ in range(12):
        states.append(json.dumps(source.state_dict()))
        stream.append(next(batches))
    for done, state in enumerate(states):
        source = SOURCES[kind](store)
        loader = None if loads_first else loader_of(source)
        source.load_state_dict(json.loads(state))
        batches = endless(loader_of(source) if loads_first else loader)
        assert values(itertools.islice(batches, 12 - done)) == values(stream[done:])


@pytest.mark.parametrize("options", [{}, FORKED], ids=str)
def test_a_resumed_epoch_repeats_no_step_though_the_store_has_grown(store, options):
    add(store, 0, 100)
    early = values(itertools.islice(loader_of(sampler := shuffled(store), **options), 3))
    add(store, 500)
    loader = loader_of(resumed := shuffled(store), **options)
    resumed.load_state_dict(sampler.state_dict())
    loader.dataset.set_epoch(0)
    assert len(loader) == 55
    assert sorted(early + values(loader)) == list(range(100))
    assert (len(loader), len(values(loader))) == (55, 110)


@pytest.mark.parametrize("options", [FORKED, PERSISTENT], ids=str)
def test_a_state_counts_only_the_batches_that_workers_have_delivered(store, options):
    def rest():
        (resumed := shuffled(store)).load_state_dict(sampler.state_dict())
        return values(loader_of(resumed))

    add(store, 0)
    loader = loader_of(sampler := shuffled(store), **options)
    for _ in range(2):
        early = []
        for batch in itertools.islice(loader, 4):
            early += values([batch])
            assert sorted(early + rest()) == list(range(10))
        assert len(rest()) == 2
    values(loader)
    assert len(rest()) == 10


def test_a_state_is_refused_while_delivered_batches_cannot_be_counted(store):
    add(store, 0)
    data, dataset = extra("torch").utils.data, loader_of(sampler := shuffled(store)).dataset
    batches = iter(data.DataLoader(data.ChainDataset([dataset]), None, **FORKED))
    next(batches)
    with pytest.raises(ValueError, match="between epochs"):
        sampler.state_dict()
    list(batches)
    assert sampler.state_dict()["loader"]["epoch"] == 1


def test_an_evaluation_leaves_the_training_position_in_the_state(store):
    add(store, 0, 20)
    sampler, resumed = shuffled(store), shuffled(store)
    evaluation, training = loader_of(sampler, 10), loader_of(sampler)
    early = values(itertools.islice(training, 4))
    values(evaluation)
    resumed.load_state_dict(sampler.state_dict())
    evaluation, training = loader_of(resumed, 10), loader_of(resumed)
    assert len(values(evaluation)) == 20
    assert sorted(early + values(training)) == list(range(20))


def test_workers_raise_an_error_that_cannot_be_pickled_and_the_next_ones_work(store, monkeypatch):
    def fail():
        raise ValueError(lambda: None)

    add(store, 0)
    loader = loader_of(shuffled(store), timeout=60, **FORKED)
    with monkeypatch.context() as patch:
        patch.setattr("diskreplay.integrations.torch.ranks.group_rank", fail)
        with pytest.raises(RuntimeError, match="lambda"):
            next(iter(loader))
    assert len(values(loader)) == 10


def test_an_unseeded_dataset_that_is_made_for_each_epoch_gives_other_batches(store):
    add(store, 0, 100)
    sampler = dr.Sampler(store)
    assert values(loader_of(sampler)) != values(loader_of(sampler))


@pytest.mark.parametrize(("ranks", "size"), [(2, 4), (3, 2), (5, 3), (4, 100)])
def test_ranks_with_uneven_shares_get_equally_many_batches(store, ranks, size):
    for first in range(0, 2000, 20):
        add(store, first, 4)
    view = dr.Windows(3, pad=None)
    samplers = [
        dr.Sampler(store, view, dr.Shuffled(rank=rank, world_size=ranks), seed=0)
        for rank in range(ranks)
    ]
    shares = [list(loader_of(sampler, size)) for sampler in samplers]
    assert set(map(len, shares)) == {len(loader_of(samplers[0], size))}
    assert all(0 < len(batch["ids"]) <= size for share in shares for batch in share)
    assert sorted(values(itertools.chain(*shares), "ids")) == samplers[0].ids().tolist()


RANK = """
    import json, torch
    from unittest import mock
    from diskreplay.integrations.torch import BatchDataset, StepDataset
    rank, found = int(sys.argv[3]), []
    store = dr.open(sys.argv[1], version=["earlier", "later"][rank])
    torch.distributed.init_process_group("gloo", sys.argv[2], rank=rank, world_size=2)
    dataset = BatchDataset(dr.Sampler(store, selector=dr.Shuffled(), seed=0), 10)
    loader = torch.utils.data.DataLoader(dataset, None, num_workers=rank)
    if rank == 0:  # It looks alone, and need not wait long for the test's sake.
        with mock.patch("diskreplay.integrations.torch.ranks._PATIENCE_SECONDS", 0.01):
            next(iter(loader)), len(StepDataset(dr.Sampler(store)))
    torch.distributed.barrier()
    found.append([batch["ids"].tolist() for batch in loader])
    later = dr.open(sys.argv[1], version="later")
    dataset = BatchDataset(dr.Sampler(later, selector=dr.Shuffled(), seed=0), 10)
    found.append([batch["ids"].tolist() for batch in dataset])
    assert len(StepDataset(dr.Sampler(later))) == 106
    try:
        torch.utils.data.DistributedSampler(StepDataset(dr.Sampler(store)))
        is_refused = False
    except ValueError:
        is_refused = True
    print(json.dumps([found, is_refused]))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""


def test_distributed_ranks_at_other_versions_stay_disjoint_and_in_step(
    store, path, tmp_path, monkeypatch
):
    extra("torch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for tag, count in (("earlier", 100), ("later", 6)):
        add(store, 0, count)
        store.tag(tag)
    ranks = [start_python(RANK, path, (tmp_path / "meet").as_uri(), rank) for rank in range(2)]
    epochs, refusals = zip(*(json.loads(rank.communicate()[0]) for rank in ranks), strict=True)
    for batches, steps, shares in zip((5, 6), (100, 106), zip(*epochs, strict=True), strict=True):
        assert list(map(len, shares)) == [batches, batches]
        drawn = sorted(np.concatenate([*shares[0], *shares[1]]))
        assert (drawn[:100], len(drawn), len(set(drawn))) == (list(range(100)), steps, steps)
    assert refusals == (True, True)
