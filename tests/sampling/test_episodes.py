"""Whole episodes and their groups. test_episodes_against_model.py checks them after any history."""

import os
import pickle
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import assert_frequencies, episode, everything, rows, segment_files

BY_PROMPT = dr.Episodes(group_by="meta/prompt")
UNIFORM = dr.Uniform()


def add_rollouts(store, prompts, length=2):
    """An episode for each prompt. Returns their ids."""
    return [store.add_episode(episode(range(length + 1)), {"prompt": each}) for each in prompts]


def grouped(store, selector=UNIFORM, **options):
    columns, extras = ["obs", "episode_ids"], ["meta/prompt"]
    return dr.Sampler(store, BY_PROMPT, selector, columns=columns, extras=extras, seed=0, **options)


def groups_in(batch):
    """The episode ids of each group."""
    return [batch["episode_ids"][batch["groups"] == n].tolist() for n in np.unique(batch["groups"])]


def drawable_groups(sampler):
    return groups_in(everything(sampler))


def drawable_prompts(sampler):
    return "".join(everything(sampler)["meta"]["prompt"])


def test_a_batch_has_the_finished_and_whole_episodes_with_zeros_on_the_right(store):
    store.resize(9)
    for obs in ([1, 2, 3], [4, 5, 6, 7], [8, 9]):
        store.add_episode(episode(obs))
    store.add(rows([1, 2, 3, 4, 5]))
    view = dr.Episodes(returns_to_go=True, gamma=0.5)
    sampler = dr.Sampler(store, view, columns=["obs", "next_obs"], extras=["step_ids"])
    batch = everything(sampler)
    ids = batch.pop("ids")
    assert {name: values.tolist() for name, values in batch.items()} == {
        "obs": [[4, 5, 6], [8, 0, 0]],
        "next_obs": [[5, 6, 7], [9, 0, 0]],
        "returns_to_go": [[1.75, 1.5, 1], [1, 0, 0]],
        "mask": [[True, True, True], [True, False, False]],
        "lengths": [3, 1],
        "step_ids": [[ids[0], ids[0] + 1, ids[0] + 2], [ids[1], -1, -1]],
    }
    assert sampler.get(ids[1:])["obs"].shape == (1, 1)
    assert sampler.get([])["next_obs"].shape == (0, 0)
    with pytest.raises(dr.DiskReplayError, match="cannot draw step"):
        sampler.get(ids[:1] + 1)


def test_a_last_step_without_a_next_observation_is_padding_unless_it_is_terminal(store):
    for obs, is_terminal in (([1, 2], True), ([3, 4], False), ([5], False)):
        store.add_episode({"obs": obs, "terminateds": [False, is_terminal][-len(obs) :]})
    batch = everything(dr.Sampler(store, dr.Episodes(), columns=["obs", "next_obs"]))
    assert (batch["obs"].tolist(), batch["lengths"].tolist()) == ([[1, 2], [3, 0]], [2, 1])
    assert batch["next_obs"].tolist() == [[2, 0], [4, 0]]
    assert everything(dr.Sampler(store, dr.Episodes()))["lengths"].tolist() == [2, 2, 1]


def assert_padded(padded, row, stored):
    if isinstance(stored, dict):
        for name in stored:
            assert_padded(padded[name], row, stored[name])
        return
    assert np.array_equal(padded[row, : len(stored)], stored)
    assert not any(padded[row, len(stored) :].flat)


@pytest.mark.parametrize("cache", [0, None])
def test_long_episodes_of_all_kinds_of_columns_are_as_stored(path, cache):
    random = np.random.default_rng(0)
    with dr.open(path, "a", cache=cache, flush_every=None) as store:
        for stream, count, ends in [(0, 700, 0), (1, 1500, 1), (0, 1201, 1), (1, 3, 1), (1, 77, 1)]:
            obs = {"arm": random.random((count, 5)), "text": [f"at {t}" for t in range(count)]}
            columns = {"obs": obs, "flags": random.random(count) < 0.5}
            columns["sparse"] = (random.random((count, 300)) < 0.01).astype(np.float32)
            store.add(columns | {"terminateds": np.arange(count) == count - ends}, stream)
            if count > 100:
                store.flush()
        sampler = dr.Sampler(store, dr.Episodes())
        for _ in range(2):
            batch = everything(sampler)
            assert batch["lengths"].tolist() == [1901, 1500, 3, 77]
            for row, episode_id in enumerate(store.episodes()["id"]):
                assert_padded(batch, row, store.episode(episode_id))
        parts = everything(dr.Sampler(store, dr.Episodes(), columns=["obs/arm", "next_obs/text"]))
        assert np.array_equal(parts["obs"]["arm"], batch["obs"]["arm"])
        assert np.array_equal(parts["next_obs"]["text"][:, :-1], batch["obs"]["text"][:, 1:])


@pytest.mark.parametrize("bytes_kept", [32, -20_000], ids=["in its page", "pages before"])
def test_an_episode_in_a_mapped_file_that_was_truncated_gives_an_error(path, bytes_kept):
    noise = np.random.default_rng(0).random((2, 10_000, 16), np.float32) - 0.5
    with dr.open(path, "a") as store:
        for values in noise:
            store.add_episode({"raw": values})
    (file,) = segment_files(path)
    with dr.open(path, cache=0) as store:
        sampler = dr.Sampler(store, dr.Episodes())
        for _ in range(6):
            assert np.array_equal(everything(sampler)["raw"], noise)
        os.truncate(file, file.read_bytes().index(noise[0, -1].tobytes()) + bytes_kept)
        with pytest.raises(dr.CorruptionError, match=file.name):
            sampler.get(sampler.ids()[:1])


@pytest.mark.heavy
def test_episodes_of_video_are_as_stored(path):
    with dr.open(path, "a", codecs={"obs": dr.Video()}) as store:
        for length in (12, 5):
            frames = np.arange(1, length + 2, dtype=np.uint8).repeat(64 * 64 * 3) * 10
            store.add_episode({"obs": frames.reshape(-1, 64, 64, 3), "rewards": np.ones(length)})
        store.flush()
        batch = everything(dr.Sampler(store, dr.Episodes(), columns=["obs", "next_obs", "rewards"]))
        for row, episode_id in enumerate(store.episodes()["id"]):
            assert_padded(batch, row, store.episode(episode_id))


def test_episodes_come_as_often_as_the_selector_says_whatever_their_lengths(store):
    for length, task in ((1, "a"), (4, "a"), (9, "b")):
        store.add_episode(episode(range(length + 1)), {"task": task})
    prioritized = dr.Sampler(store, dr.Episodes(), dr.Prioritized(alpha=1, beta=1, eps=0), seed=0)
    prioritized.update_priorities(prioritized.ids(), [1, 2, 5])
    assert everything(prioritized)["weights"] == pytest.approx([1, 1 / 2, 1 / 5])
    for sampler, chances in [
        (dr.Sampler(store, dr.Episodes(), seed=0), [1 / 3] * 3),
        (dr.Sampler(store, dr.Episodes(), dr.Weighted("meta/task"), seed=0), [1 / 4, 1 / 4, 1 / 2]),
        (prioritized, [1 / 8, 2 / 8, 5 / 8]),
    ]:
        expected = dict(zip((1, 4, 9), chances, strict=True))
        assert_frequencies(sampler.sample(6000)["lengths"], expected)


def test_groups_come_as_often_as_the_selector_says_whatever_their_sizes(store):
    add_rollouts(store, "abcbcc")
    prioritized = grouped(store, dr.Prioritized(alpha=1, beta=1, eps=0))
    prioritized.update_priorities(everything(prioritized)["ids"], [1, 0, 2, 3, 5, 4])
    assert everything(prioritized)["weights"] == pytest.approx([1, 0.5, 0.5, 0.2, 0.2, 0.2])
    for sampler, chances in [
        (grouped(store), [1 / 3] * 3),
        (grouped(store, dr.Weighted("meta/prompt", {"a": 1, "c": 3})), [1 / 4, 0, 3 / 4]),
        (prioritized, [1 / 8, 2 / 8, 5 / 8]),
    ]:
        sizes = np.bincount(sampler.sample(4000)["groups"])
        assert_frequencies(sizes, dict(zip((1, 2, 3), chances, strict=True)))


def test_equal_numbers_are_one_group_and_an_episode_without_a_value_is_in_none(store):
    ids = add_rollouts(store, [1, True, "1", 1.0, None, [1], [1.0]])
    store.add_episode(episode([0, 1]))
    assert drawable_groups(grouped(store)) == [[ids[0], ids[3]], [ids[1]], [ids[2]], ids[5:]]


def test_a_group_waits_for_its_open_member_and_follows_labels_and_deletions(store):
    ids = add_rollouts(store, "aab")
    sampler = grouped(store)
    store.begin_episode({"prompt": "a"})
    store.add(rows([0, 1]))
    assert drawable_prompts(sampler) == "b"
    store.end_episode()
    assert drawable_prompts(sampler) == "aaab"
    store.update_meta(ids[0], {"prompt": "b"})
    assert drawable_prompts(sampler) == "bbaa"
    store.delete_episodes(ids[:2])
    assert drawable_prompts(sampler) == "ba"


def test_a_group_is_left_out_while_a_member_is_partly_evicted_and_then_has_the_others(store):
    store.resize(14)
    sampler = grouped(store)
    add_rollouts(store, "abcbabd")
    assert drawable_prompts(sampler) == "aabbbcd"
    add_rollouts(store, "e", length=1)
    assert drawable_prompts(sampler) == drawable_prompts(grouped(store)) == "bbbcde"
    add_rollouts(store, "f", length=3)
    assert drawable_prompts(sampler) == drawable_prompts(grouped(store)) == "cbbadef"


def test_a_restore_brings_a_group_back_with_its_evicted_member(store):
    store.resize(6)
    add_rollouts(store, "aab")
    store.tag("whole")
    sampler = grouped(store)
    add_rollouts(store, "b")
    assert drawable_prompts(sampler) == "abb"
    store.restore("whole")
    assert drawable_prompts(sampler) == "aab"


def test_a_group_of_which_only_some_members_are_allowed_is_left_out(store):
    ids = add_rollouts(store, "aabb")
    assert drawable_groups(grouped(store, episodes=ids[1:])) == [ids[2:]]
    store.update_meta(ids[:3], {"split": "train"})
    sampler = grouped(store, dr.Weighted("meta/split", {"train": 1}))
    assert drawable_groups(sampler) == [ids[:2]]
    store.update_meta(ids[3], {"split": "train"})
    assert drawable_groups(sampler) == [ids[:2], ids[2:]]


def test_get_takes_any_member_and_a_batchs_ids_give_that_batch(store):
    ids = add_rollouts(store, "abab")
    sampler = grouped(store)
    _, second_of_a, _, second_of_b = everything(sampler)["ids"]
    batch = sampler.get([second_of_b, second_of_a, second_of_b])
    assert groups_in(batch) == [ids[1::2], ids[::2], ids[1::2]]
    np.testing.assert_equal(sampler.get(batch["ids"]), batch)
    for wrong in (second_of_a + 1, 10**9, -1):
        with pytest.raises(dr.DiskReplayError, match=f"cannot draw step {wrong}"):
            sampler.get([wrong])


def test_a_group_keeps_its_named_priority_when_its_first_member_goes(store):
    ids = add_rollouts(store, "aaab")
    selector = dr.Prioritized(alpha=1, beta=1, eps=0, name="run")
    with grouped(store, selector) as sampler:
        members = everything(sampler)["ids"]
        with pytest.raises(dr.DiskReplayError, match="got nan at index 1"):
            sampler.update_priorities(members[:2], [1, np.nan])
        sampler.update_priorities(members[[2, 2, 3]], [9, 4, 1])
        assert sampler.stats()["updated_priorities"] == 3
    store.delete_episodes(ids[:1])
    assert everything(grouped(store, selector))["weights"].tolist() == [0.25, 0.25, 1]


def test_an_epoch_gives_each_group_once_with_the_members_that_it_has_by_then(store):
    add_rollouts(store, "abc")
    sampler = grouped(store, dr.Shuffled())
    sampler.wait(3)
    (first,) = sampler.sample(1)["meta"]["prompt"]
    add_rollouts(store, "abc")
    others = sorted(2 * [*{*"abc"} - {first}])
    assert sorted(next(sampler.batches(2))["meta"]["prompt"]) == others
    assert [len(batch["ids"]) for batch in sampler.epoch(2)] == [4, 2]


def test_a_sampler_that_seldom_draws_regroups_only_the_episodes_that_have_changed(store):
    add_rollouts(store, range(50))
    sampler, busy = grouped(store), dr.Sampler(store)
    for _ in range(70):  # More changes than the catalog remembers.
        add_rollouts(store, "a")
        len(busy)
    with mock.patch("diskreplay.sampling.meta_values.canonical_json", wraps=repr) as naming:
        assert len(sampler) == 51
    assert naming.call_args_list == [mock.call("a")]


def test_groups_stay_right_when_old_values_are_forgotten_and_the_rest_renumbered(store):
    ids = add_rollouts(store, "abbc")
    sampler = grouped(store)
    with mock.patch("diskreplay.sampling.meta_values._FEWEST_FORGOTTEN", 0):
        for prompt in "defghijklc":
            store.update_meta(ids[0], {"prompt": prompt})
            assert drawable_prompts(sampler) == ("ccbb" if prompt == "c" else f"{prompt}bbc")


def test_an_interrupt_while_groups_change_does_no_harm(store):
    store.resize(8)
    sampler = grouped(store)
    add_rollouts(store, "abac")
    len(sampler)
    add_rollouts(store, "d")
    choosing = "diskreplay.sampling.episode_groups.EpisodeGroups._choose_leaders"
    with mock.patch(choosing, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        len(sampler)
    assert drawable_prompts(sampler) == "bacd"


@pytest.mark.parametrize("view", [dr.Episodes(), BY_PROMPT], ids=["episodes", "groups"])
def test_a_batch_of_too_many_steps_is_refused(store, view):
    store.add_episode({"tokens": np.zeros(200_000, np.uint8)}, {"prompt": 0})
    with pytest.raises(dr.DiskReplayError, match=r"200,000 step\(s\) each would take"):
        dr.Sampler(store, view).sample(1000)


def test_a_batch_of_too_many_members_is_refused(store):
    add_rollouts(store, "a" * 1001, length=1)
    with pytest.raises(dr.DiskReplayError, match="the most is 100,000,000"):
        grouped(store).sample(100_000)


@pytest.mark.parametrize(
    ("view_options", "options", "message"),
    [
        ({"group_by": "prompt"}, {}, 'as "meta/prompt" does'),
        ({"group_by": 1}, {}, "group_by must be"),
        ({"group_by": "meta/promt"}, {}, "has 'promt' in its meta. The keys are: 'prompt'"),
        ({"group_by": "meta/prompt"}, {"episodes": [0]}, "So must all members of its group"),
        ({"gamma": 2}, {}, "gamma must be"),
        ({}, {"extras": ["masks"]}, "Episodes has no extra 'masks'"),
        ({}, {"episodes": [2]}, "An episode must be finished"),
    ],
)
def test_what_cannot_be_drawn_is_refused(store, view_options, options, message):
    add_rollouts(store, "aa")
    store.add(rows([0, 1]))
    with pytest.raises(dr.DiskReplayError, match=message):
        dr.Sampler(store, dr.Episodes(**view_options), **options).sample(1)


def test_a_sampler_of_groups_can_begin_on_a_table_without_columns(store):
    sampler = pickle.loads(pickle.dumps(dr.Sampler(store, BY_PROMPT)))
    sampler.load_state_dict(sampler.state_dict())
    dr.Sampler(store, BY_PROMPT, dr.Prioritized()).update_priorities([], [])
    with pytest.raises(dr.EmptyError, match="is empty"):
        sampler.get([0])
