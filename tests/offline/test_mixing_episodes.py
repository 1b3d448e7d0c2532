"""Whole episodes and their groups, in mixtures, loaders and TorchRL."""

import itertools

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.offline import Mixture
from tests.helpers import episode, extra

BY_PROMPT = dr.Episodes(group_by="meta/prompt")
COLUMNS = ["obs", "said", "infos", "episode_ids"]


def table_of(store, name, prompts_and_lengths):
    table = store.table(name)
    for prompt, length in prompts_and_lengths:
        more = {"said": ["x"] * length, "infos": [{"a": 1}] * length, "kind": np.ones(length, int)}
        table.add_episode(episode(range(1, length + 2), **more), {"prompt": prompt})
    return table


@pytest.fixture
def tables(store):
    short = table_of(store, "short", [("a", 1), ("a", 2), ("b", 2)])
    return short, table_of(store, "long", [("a", 4), ("a", 3), ("a", 5)])


def assert_padded(batch):
    lengths = batch["lengths"].tolist()

    def padded(row_of, blank):
        return [row_of(n) + [blank] * (max(lengths) - n) for n in lengths]

    assert batch["obs"].tolist() == padded(lambda n: list(range(1, n + 1)), 0)
    assert batch["mask"].tolist() == padded(lambda n: [True] * n, False)
    assert batch["said"].tolist() == padded(lambda n: ["x"] * n, "")
    assert batch["infos"].tolist() == padded(lambda n: [{"a": 1}] * n, {})
    return lengths


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("transform", [None, dict])
def test_episodes_are_padded_to_the_longest_of_all_sources(tables, size, transform):
    options = {"columns": COLUMNS, "extras": ["step_ids", "meta/prompt"], "transform": transform}
    view = dr.Episodes(returns_to_go=True)
    selectors = dr.Prioritized(), dr.Uniform()
    pairs = zip(tables, selectors, strict=True)
    mixture = Mixture([dr.Sampler(table, view, selector, **options) for table, selector in pairs])
    for batch in itertools.islice(mixture.batches(size), 4):
        lengths = assert_padded(batch)
        assert [length > 2 for length in lengths] == batch["sources"].tolist()
        assert batch["returns_to_go"][:, 0].tolist() == lengths
        step_ids = batch["ids"][:, None] + 2 * np.arange(max(lengths))
        assert np.array_equal(batch["step_ids"], np.where(batch["mask"], step_ids, -1))
        assert batch["weights"].shape == batch["meta"]["prompt"].shape == (size,)


def test_groups_of_all_sources_have_numbers_of_their_own(tables):
    selectors = dr.Uniform(), dr.Prioritized()
    pairs = zip(tables, selectors, strict=True)
    mixture = Mixture([dr.Sampler(table, BY_PROMPT, selector) for table, selector in pairs])
    batch = mixture.sample(6)
    assert_padded(batch)
    groups = [batch["lengths"][batch["groups"] == number].tolist() for number in range(6)]
    assert all(group in ([1, 2], [2]) for group in groups[:3])
    assert groups[3:] == [[4, 3, 5]] * 3
    assert batch["sources"].tolist() == (batch["groups"] >= 3).tolist()
    mixture.update_priorities(batch["ids"], batch["weights"])


def test_the_transform_of_a_source_without_rows_gets_lengths_that_fit_its_columns(tables):
    def with_last_obs(batch):
        return batch | {"last": batch["obs"][np.arange(len(batch["ids"])), batch["lengths"] - 1]}

    mixture = Mixture([dr.Sampler(each, dr.Episodes(), transform=with_last_obs) for each in tables])
    for batch in mixture.sample(1), mixture.sample(1):
        assert batch["last"].tolist() == assert_padded(batch)


def test_a_transform_sees_groups_from_0_and_may_make_each_row_a_group(tables):
    def with_own_numbers(batch):
        return batch | {"own": batch["groups"]}

    def singly(batch):
        return with_own_numbers(batch | {"groups": np.arange(len(batch["ids"]))})

    triples = dr.Sampler(tables[1], BY_PROMPT, transform=with_own_numbers)
    singles = dr.Sampler(tables[0], dr.Episodes(), transform=singly)
    batch = Mixture([triples, singles, triples]).sample(6)
    assert batch["own"].tolist() == [0, 0, 0, 1, 1, 1, 0, 1, 0, 0, 0, 1, 1, 1]
    assert batch["groups"].tolist() == [0, 0, 0, 1, 1, 1, 2, 3, 4, 4, 4, 5, 5, 5]


def test_a_mixture_pads_infos_with_separate_dicts_whatever_the_first_one_is(store):
    store.add_episode({"infos": [None, {"a": 1}], "raw": [b"x"] * 2})
    store.add_episode({"infos": [{}] * 4, "raw": [b"y"] * 4})
    batch = Mixture([dr.Sampler(store, dr.Episodes(), episodes=[n]) for n in (0, 1)]).sample(2)
    batch["infos"][0, 2]["b"] = 2
    assert batch["infos"][0].tolist() == [None, {"a": 1}, {"b": 2}, {}]
    assert batch["raw"][0].tolist() == [b"x", b"x", b"", b""]


def test_a_batch_that_another_sources_padding_makes_too_large_is_refused(store):
    for length in (1, 200_000):
        store.add_episode({"tokens": np.zeros(length, np.uint8)})
    mixture = Mixture([dr.Sampler(store, dr.Episodes(), episodes=[n]) for n in (0, 1)], [999, 1])
    with pytest.raises(dr.DiskReplayError, match=r"1,000 with 200,000 step\(s\) each would take"):
        mixture.sample(1000)


def test_a_step_filter_goes_by_an_episodes_first_step(store):
    for keep in ([True, False], [False, True], [True, True, True]):
        store.add_episode({"keep": keep}, {"prompt": len(keep)})
    for view, options, lengths in [
        (dr.Episodes(), {"where": "keep"}, [2, 3]),
        (dr.Episodes(), {"newest": 5}, [2, 3]),
        (dr.Episodes(), {"newest": 4}, [3]),
        (BY_PROMPT, {"newest": 6}, [3]),
        (BY_PROMPT, {"newest": 7}, [2, 2, 3]),
    ]:
        sampler = dr.Sampler(store, view, **options)
        assert sampler.get(sampler.ids())["lengths"].tolist() == lengths


@pytest.mark.parametrize("options", [{"where": {"kind": 1}}, {"selector": dr.Weighted("kind")}])
def test_a_column_cannot_choose_groups(tables, options):
    with pytest.raises(dr.DiskReplayError, match="cannot speak for a group"):
        dr.Sampler(tables[0], BY_PROMPT, **options)


@pytest.mark.heavy
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("workers", [0, 2])
def test_loaders_give_each_episode_and_each_group_once(tables, workers):
    datasets, data = extra("diskreplay.integrations.torch"), extra("torch.utils.data")

    def loaded(dataset, batch_size=None):
        return list(data.DataLoader(dataset, batch_size, num_workers=workers))

    def batch_lengths(source):
        return sorted(map(assert_padded, loaded(datasets.BatchDataset(source, 1))))

    assert batch_lengths(dr.Sampler(tables[0], dr.Episodes(), dr.Shuffled())) == [[1], [2], [2]]
    assert batch_lengths(dr.Sampler(tables[0], BY_PROMPT, dr.Shuffled())) == [[1, 2], [2]]
    mixture = Mixture([dr.Sampler(table, BY_PROMPT) for table in tables])
    assert all(
        assert_padded(b)[-3:] == [4, 3, 5] for b in loaded(datasets.BatchDataset(mixture, 2))
    )
    (batch,) = loaded(datasets.StepDataset(dr.Sampler(tables[0], dr.Episodes())), 3)
    assert batch["obs"].tolist() == [[1, 0], [1, 2], [1, 2]]
    with pytest.raises(dr.DiskReplayError, match="use a BatchDataset"):
        datasets.StepDataset(dr.Sampler(tables[0], BY_PROMPT))


@pytest.mark.heavy
@pytest.mark.filterwarnings("default")
def test_torchrl_gets_episodes_along_time(tables):
    adapter = extra("diskreplay.integrations.torchrl")
    columns = ["obs", "next_obs", "rewards", "terminateds"]
    sampler = dr.Sampler(tables[0], dr.Episodes(), dr.Prioritized(), columns=columns)
    storage = adapter.SamplerStorage(sampler)
    entries = storage[:2]
    assert entries.names == [None, "time"]
    assert entries["next", "observation"].tolist() == [[2, 0], [2, 3]]
    assert entries["next", "done"][..., 0].tolist() == [[True, False], [False, True]]
    assert entries["is_init"][..., 0].tolist() == [[True, False]] * 2
    options = {"storage": storage, "batch_size": 64, "collate_fn": storage.collate}
    buffer = extra("torchrl.data").TensorDictReplayBuffer(**options)
    batch = buffer.sample()
    buffer.update_tensordict_priority(batch.set("td_error", batch["lengths"] - 1.0))
    assert (sampler.sample(100)["lengths"] == 2).mean() > 0.9
    with pytest.raises(dr.DiskReplayError, match="cannot hold a group"):
        adapter.SamplerStorage(dr.Sampler(tables[0], BY_PROMPT))


@pytest.mark.heavy
@pytest.mark.filterwarnings("default")
def test_in_torchrl_the_longest_episode_is_done_at_its_end_too(store):
    for length in (1, 2):
        store.add_episode({"obs": np.arange(length + 1), "rewards": np.ones(length)})
    sampler = dr.Sampler(store, dr.Episodes())
    following = extra("diskreplay.integrations.torchrl").SamplerStorage(sampler)[:]["next"]
    for flag in "truncated", "done":
        assert following[flag][..., 0].tolist() == [[True, False], [False, True]]
