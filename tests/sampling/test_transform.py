"""A sampler's `transform`: each delivered batch passes through it once, on every route."""

import collections
import itertools
import pickle
import threading

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.offline import Mixture
from tests.helpers import episode, extra


@pytest.fixture
def filled(store):
    store.add_episode(episode(range(13), actions=np.ones((12, 2), np.float32)))
    return store


def doubled(batch):
    return batch | {"obs": 2 * batch["obs"], "names": [f"step {n}" for n in batch["ids"]]}


def with_tensors(batch):
    return doubled(batch) | {"obs": extra("torch").from_numpy(2 * batch["obs"])}


def assert_doubled(batches):
    assert batches
    for batch in batches:
        ids = batch["ids"].tolist()
        assert batch["obs"].tolist() == [2 * n for n in ids]
        assert list(batch["names"]) == [f"step {n}" for n in ids]


ROUTES = {
    "sample": lambda sampler: [sampler.sample(4)],
    "get": lambda sampler: [sampler.get([3, 1])],
    "batches": lambda sampler: list(itertools.islice(sampler.batches(4), 5)),
    "unprefetched": lambda sampler: [next(sampler.batches(4, prefetch=0))],
    "epoch": lambda sampler: list(sampler.epoch(5)),
    "pickle": lambda sampler: [pickle.loads(pickle.dumps(sampler)).sample(4)],
    "mixture": lambda sampler: [Mixture([sampler]).sample(4)],
    "mixture's batches": lambda sampler: list(itertools.islice(Mixture([sampler]).batches(4), 3)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_transforms_once(filled, route):
    filled.flush()
    assert_doubled(ROUTES[route](dr.Sampler(filled, transform=doubled)))


def test_it_sees_only_delivered_batches_in_the_callers_thread_and_may_read_the_store(filled):
    seen = []

    def note(batch):
        seen.append((threading.current_thread(), len(filled.episodes()["id"]), batch["ids"]))
        return batch

    taken = itertools.islice(dr.Sampler(filled, transform=note, seed=1).batches(3), 4)
    plain = itertools.islice(dr.Sampler(filled, seed=1).batches(3), 4)
    ids = [batch["ids"].tolist() for batch in taken]
    assert ids == [batch["ids"].tolist() for batch in plain] == [row[2].tolist() for row in seen]
    assert {row[:2] for row in seen} == {(threading.current_thread(), 1)}


def test_an_epoch_loses_no_step_to_a_transform_that_raises(filled):
    failures = [StopIteration, KeyboardInterrupt]

    def failing_at_first(batch):
        if failures:
            raise failures.pop()
        return batch

    epoch = dr.Sampler(filled, transform=failing_at_first).epoch(5)
    for error in KeyboardInterrupt, RuntimeError:
        with pytest.raises(error):
            next(epoch)
    assert sorted(step for batch in epoch for step in batch["ids"]) == list(range(12))


@pytest.mark.parametrize("key", ["step_ids", "groups"])
def test_a_mixture_refuses_to_lose_a_key_that_it_renumbers(filled, key):
    def renamed(batch):
        return {"other" if name == key else name: rows for name, rows in batch.items()}

    filled.update_meta(0, {"prompt": 1})
    view = dr.Episodes(group_by="meta/prompt")
    mixture = Mixture([dr.Sampler(filled, view, extras=["step_ids"], transform=renamed)])
    with pytest.raises(dr.DiskReplayError, match=f"dropped or renamed '{key}'"):
        mixture.sample(1)


def sorted_in_place(batch):
    batch["ids"].sort()
    return batch


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ("obs", "must be a function"),
        (lambda batch: None, "must return the batch as a dict, got None"),
        (lambda batch: {"obs": batch["obs"]}, "dropped the batch's 'ids'"),
        (lambda batch: {key: rows[:1] for key, rows in batch.items()}, "changed the batch's 'ids'"),
        (sorted_in_place, "changed the batch's 'ids'"),
        (lambda batch: batch | {"ids": np.float32(batch["ids"])}, "'ids' to float32"),
        (lambda batch: batch | {"obs": {"x": batch["obs"][1:]}}, r"3 rows.*'obs/x'.*\(2,\)"),
        (lambda batch: batch | {"robot": "arm"}, r"3 rows.*'robot'.*\(\)"),
    ],
)
def test_a_transform_that_breaks_the_batch_is_refused(filled, transform, message):
    with pytest.raises(dr.DiskReplayError, match=message):
        dr.Sampler(filled, transform=transform).get([2, 1, 0])


@pytest.mark.parametrize("size", [1, 6])
def test_a_mixture_joins_sources_that_were_renamed_and_padded(filled, size):
    other = filled.table("other robot")
    other.add_episode({"state": np.float32([50, 51]), "actions": [[2.0], [2.0]], "job": ["b", "b"]})

    def as_ours(batch):
        actions = np.stack([np.append(row, np.float32(0)) for row in batch["actions"]])
        return {"ids": batch["ids"], "obs": batch["state"], "actions": actions, "job": batch["job"]}

    def with_job(batch):
        kept = {key: batch[key] for key in ("ids", "obs", "actions")}
        return kept | {"job": np.full(len(batch["ids"]), "a")}

    samplers = dr.Sampler(filled, transform=with_job), dr.Sampler(other, transform=as_ours)
    mixture = Mixture(samplers)
    sources = []
    for batch in (mixture.sample(size), mixture.sample(size)):
        is_other = batch["sources"] == 1
        assert batch["obs"].tolist() == (batch["ids"] // 2 + 50 * is_other).tolist()
        assert batch["actions"].tolist() == [[2, 0] if row else [1, 1] for row in is_other]
        assert batch["job"].tolist() == ["b" if row else "a" for row in is_other]
        sources += batch["sources"].tolist()
    assert sorted(sources) == [0] * size + [1] * size


def test_a_mixtures_ids_do_not_overflow_the_dtype_that_a_transform_gave_them(store):
    def narrowed(batch):
        return batch | {key: batch[key].astype(np.int8) for key in ("ids", "step_ids")}

    store.add_episode({"t": np.arange(120)})
    sampler = dr.Sampler(store, dr.Windows(1), extras=["step_ids"], newest=9, transform=narrowed)
    batch = Mixture([sampler, sampler]).sample(4)
    expected = (2 * batch["t"][:, 0] + batch["sources"]).tolist()
    assert batch["ids"].tolist() == batch["step_ids"][:, 0].tolist() == expected


def test_a_mixture_takes_a_transforms_lists_unchanged_or_refuses_them(filled):
    def mixed(rows):
        sampler = dr.Sampler(filled, transform=lambda batch: batch | {"more": rows})
        return Mixture([sampler]).sample(2)["more"].tolist()

    for rows in [b"a\0", b"\0"], [["a\0"], ["b"]], [[1, 2], [3, 4]]:
        assert mixed(rows) == rows
    with pytest.raises(dr.DiskReplayError, match="all rows of 'more' one shape"):
        mixed([[1], [2, 3]])


@pytest.mark.heavy
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("transform", [doubled, with_tensors])
def test_loaders_transform_once(filled, transform, workers):
    datasets, data = extra("diskreplay.integrations.torch"), extra("torch.utils.data")

    def sampler(selector):
        return dr.Sampler(filled, selector=selector, transform=transform)

    uniform = sampler(dr.Uniform())
    for source in uniform, sampler(dr.Shuffled()), sampler(dr.Weighted("episode")):
        dataset = datasets.BatchDataset(source, 5)
        assert_doubled(list(data.DataLoader(dataset, None, num_workers=workers)))
    dataset = datasets.BatchDataset(Mixture([uniform]), 5)
    assert_doubled(list(data.DataLoader(dataset, None, num_workers=workers)))
    for of_items in None, dict:
        dataset = datasets.StepDataset(uniform, of_items)
        assert_doubled(list(data.DataLoader(dataset, 5, num_workers=workers)))


@pytest.mark.heavy
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("selector", [dr.Uniform(), dr.Prioritized()], ids=repr)
def test_torchrl_transforms_once(filled, selector):
    sampler = dr.Sampler(filled, dr.Transitions(n_step=2), selector, transform=with_tensors)
    storage = extra("diskreplay.integrations.torchrl").SamplerStorage(sampler)
    options = {"storage": storage, "batch_size": 9, "collate_fn": storage.collate}
    for batch in extra("torchrl.data").TensorDictReplayBuffer(**options).sample(), storage[2:5]:
        assert batch["observation"].tolist() == (2 * batch["ids"]).tolist()
        assert batch["steps_to_next_obs"][:, 0].tolist() == (2 - (batch["ids"] == 11) * 1).tolist()


def torchrl_entries(store, view, transform):
    sampler = dr.Sampler(store, view, transform=transform)
    return extra("diskreplay.integrations.torchrl").SamplerStorage(sampler)[:2]


@pytest.mark.heavy
@pytest.mark.filterwarnings("default")
def test_torchrl_takes_a_flipped_array(filled):
    entries = torchrl_entries(filled, dr.Transitions(), lambda b: b | {"back": b["obs"][::-1]})
    assert entries["back"].tolist() == [1, 0]


@pytest.mark.heavy
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("of_items", [None, dict])
def test_a_dataset_splits_any_mapping_such_as_a_tokenizers_result(filled, of_items):
    def tokenized(batch):
        return batch | {"text": collections.UserDict(tokens=batch["ids"] + 7)}

    sampler = dr.Sampler(filled, transform=tokenized)
    dataset = extra("diskreplay.integrations.torch").StepDataset(sampler, of_items)
    batch = next(iter(extra("torch.utils.data").DataLoader(dataset, 2)))
    assert batch["text"]["tokens"].tolist() == [7, 8]


@pytest.mark.heavy
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("view", [dr.Transitions(), dr.Windows(1)], ids=["transitions", "windows"])
def test_torchrl_keeps_the_flags_that_a_transform_makes(store, view):
    def with_flags(batch):
        flags = batch["success"].astype(np.float32)
        return batch | {"terminateds": flags, "truncateds": 0 * flags}

    store.add_episode({"obs": [0, 1, 2], "success": [False, True]})
    following = torchrl_entries(store, view, with_flags)["next"]
    for flag in "terminated", "done":
        assert following[flag].flatten().tolist() == [False, True]


@pytest.mark.heavy
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("view", [dr.Episodes(), dr.Windows(2, pad="right")], ids=repr)
def test_torchrl_gives_a_time_axis_to_a_transforms_value_for_each_sequence(store, view):
    def with_total(batch):
        return batch | {"total": batch["rewards"].sum(axis=1), "mask": batch["mask"] * 1.0}

    for obs in [0, 1], [2, 3, 4]:
        store.add_episode(episode(obs))
    entries = torchrl_entries(store, view, with_total)
    assert entries["total"].tolist() == [[1, 1], [2, 2]]
    assert entries["collector", "mask"].tolist() == [[True, False], [True, True]]
    with pytest.raises(dr.DiskReplayError, match="has dropped 'mask'"):
        torchrl_entries(store, view, lambda batch: {"ids": batch["ids"]})
