"""A `DataLoader` gives the same batches whether or not it can take them whole."""

import os

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import extra, wait_until

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("default")]

FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
SPAWNED = {"num_workers": 1, "multiprocessing_context": "spawn"}


@pytest.fixture
def filled(store):
    for first in range(0, 30, 10):
        numbers = np.arange(first, first + 10)
        words = [f"word {number}" for number in numbers]
        steps = {
            "obs": {"pair": (numbers, numbers.astype(np.float16), words), "words": words},
            "frames": np.broadcast_to(numbers.astype(np.uint8)[:, None, None], (10, 200, 200)),
            "rewards": numbers.astype(np.float64),
            "flags": numbers % 2 == 0,
            "infos": [{"number": int(number)} for number in numbers],
        }
        store.add_episode(steps, {"task": f"task {first}", "level": first})
    store.flush()
    return store


def step_dataset(store, *arguments, **options):
    sampler = dr.Sampler(store, *arguments, extras=["meta/task", "meta/level"], **options)
    return extra("diskreplay.integrations.torch").StepDataset(sampler)


def described(node):
    """Equal for equal types, dtypes, shapes and values."""
    if isinstance(node, dict):
        return type(node), [(key, described(child)) for key, child in node.items()]
    if isinstance(node, list | tuple):
        return type(node), list(map(described, node))
    if hasattr(node, "dtype"):
        return (
            type(node),
            str(node.dtype),
            node.shape,
            node.flatten()[:: 1 + node.nbytes // 999].tolist(),
        )
    return node


def collated_one_by_one(dataset, size):
    collate, count = extra("torch").utils.data.default_collate, len(dataset)
    parts = (range(start, min(start + size, count)) for start in range(0, count, size))
    return [collate([dataset[index] for index in part]) for part in parts]


@pytest.mark.parametrize("options", [{}, FORKED, {"pin_memory": True}], ids=str)
@pytest.mark.parametrize("view", [dr.Transitions(), dr.Windows(3, stride=2)], ids=str)
@pytest.mark.parametrize("columns", [None, ["obs/pair/1", "rewards"]], ids=str)
def test_a_whole_batch_is_what_torch_makes_of_the_items(filled, view, columns, options):
    dataset = step_dataset(filled, view, columns=columns)
    loader = extra("torch").utils.data.DataLoader(dataset, 7, **options)
    assert described(list(loader)) == described(collated_one_by_one(dataset, 7))


def test_torchs_wrappers_give_the_same_batches(filled):
    data, dataset = extra("torch").utils.data, step_dataset(filled)
    part, _ = data.random_split(dataset, [0.7, 0.3])
    wrappers = [
        part,
        data.Subset(part, [5, 0, 5, 2]),
        data.ConcatDataset([dataset, part]),
        data.StackDataset(dataset, dataset),
        data.Subset(data.StackDataset(one=part), [3, 1]),
    ]
    for wrapper in wrappers:
        loader = data.DataLoader(wrapper, 4)
        assert described(list(loader)) == described(collated_one_by_one(wrapper, 4))
    assert described(list(data.DataLoader(dataset, 4, **SPAWNED))) == described(
        collated_one_by_one(dataset, 4)
    )


def test_a_users_own_code_gets_a_list_of_plain_items(filled):
    torch, ours = extra("torch"), extra("diskreplay.integrations.torch")

    def mark_and_reverse(items):
        assert (type(items), {type(item) for item in items}) == (list, {dict})
        items[0]["rewards"] = np.float32(-1)
        return items[::-1]

    class Marking(ours.StepDataset):
        def __getitems__(self, indexes):
            return mark_and_reverse(super().__getitems__(indexes))

    def collate(items):
        return torch.utils.data.default_collate(mark_and_reverse(items))

    sampler = dr.Sampler(filled, columns=["rewards"])
    for dataset, collate_fn in ((Marking(sampler), None), (ours.StepDataset(sampler), collate)):
        batch = next(iter(torch.utils.data.DataLoader(dataset, 3, collate_fn=collate_fn)))
        assert batch["rewards"].tolist() == [2, 1, -1]


def test_the_default_collation_splits_no_batch_of_numbers(filled, monkeypatch):
    data, ours = extra("torch").utils.data, extra("diskreplay.integrations.torch")
    dataset = ours.StepDataset(dr.Sampler(filled, columns=["rewards"]))
    monkeypatch.setattr("diskreplay.integrations.torch.batches.items_of", None)
    assert next(iter(data.DataLoader(data.Subset(dataset, [4, 2]), 2)))["ids"].tolist() == [4, 2]


def test_a_workers_batch_arrives_as_it_was_made(filled):
    torch, ours = extra("torch"), extra("diskreplay.integrations.torch")

    def transform(batch):
        rewards = torch.from_numpy(batch["rewards"])
        return batch | {"odd": [rewards.bfloat16(), rewards[::2], rewards.sum(), rewards[:0]]}

    def batches(**options):
        dataset = ours.BatchDataset(dr.Sampler(filled, seed=0), 8, transform)
        return list(torch.utils.data.DataLoader(dataset, None, **options))

    from_workers = batches(**FORKED)
    assert described(from_workers) == described(batches())
    assert from_workers[0]["frames"].is_shared()
    assert not from_workers[0]["rewards"].add_(1).is_shared()


@pytest.mark.parametrize("options", [{}, FORKED], ids=str)
@pytest.mark.parametrize("columns", [None, ["obs/pair/1", "rewards"]], ids=str)
def test_a_loaders_batch_is_what_torch_makes_of_the_datasets(filled, columns, options):
    data, ours = extra("torch").utils.data, extra("diskreplay.integrations.torch")
    loaded, direct = (
        ours.BatchDataset(dr.Sampler(filled, columns=columns, extras=["meta/task"], seed=0), 8)
        for _ in range(2)
    )
    expected = list(map(data.default_convert, direct))
    assert described(list(data.DataLoader(loaded, None, **options))) == described(expected)


@pytest.mark.parametrize("options", [{}, FORKED], ids=str)
def test_a_users_own_code_gets_a_plain_dict_of_arrays(filled, options):
    """To the `tree_map` of torch or of JAX, a subclass of dict is a leaf."""
    data, ours = extra("torch").utils.data, extra("diskreplay.integrations.torch")

    def type_names(batch):
        return f"{type(batch).__name__} of {type(batch['rewards']).__name__}"

    class Naming(ours.BatchDataset):
        def __iter__(self):
            return map(type_names, super().__iter__())

    sampler = dr.Sampler(filled)
    for kind, collate_fn in ((Naming, None), (ours.BatchDataset, type_names)):
        loader = data.DataLoader(kind(sampler, 8), None, collate_fn=collate_fn, **options)
        assert set(loader) == {"dict of ndarray"}


def test_tensors_are_made_on_torchs_default_device(filled):
    torch, ours = extra("torch"), extra("diskreplay.integrations.torch")
    sampler = dr.Sampler(filled, columns=["rewards"])
    for dataset, size in ((ours.StepDataset(sampler), 4), (ours.BatchDataset(sampler, 4), None)):
        batches = iter(torch.utils.data.DataLoader(dataset, size))
        with torch.device("meta"):
            assert next(batches)["ids"].is_meta


def test_ended_workers_leave_no_connection_open(filled):
    loader = extra("torch").utils.data.DataLoader(step_dataset(filled), 30, **FORKED)
    list(loader)
    descriptors = len(os.listdir("/dev/fd"))
    for _ in range(3):
        list(loader)
    wait_until(lambda: len(os.listdir("/dev/fd")) <= descriptors)


def test_draws_with_replacement_do_not_repeat_between_blocks_or_epochs(store):
    store.add_episode({"x": np.arange(50_000)})
    sampler = dr.Sampler(store, dr.Windows(1), seed=0)
    dataset = extra("diskreplay.integrations.torch").BatchDataset(sampler, 5000)
    drawn = np.array([batch["ids"] for _ in range(2) for batch in dataset])
    assert len(np.unique(drawn, axis=0)) == 20
    assert len(np.unique(drawn)) == pytest.approx(50_000 * (1 - np.exp(-2)), rel=0.01)
