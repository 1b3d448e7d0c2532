"""`where`, `newest` and `Weighted` by a column, beside lists that are filtered step by step."""

import copy
import json
import tempfile
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.sampling.sampler import batcher_of
from diskreplay.write.ids import IdBlock

VIEWS = [
    dr.Transitions(),
    dr.Transitions(n_step=2, frame_stack=3),
    dr.Windows(1),
    dr.Windows(3, pad=None, stride=2),
    dr.Windows(2, pad="right", returns_to_go=True),
    dr.Windows(4, across_episodes=True),
]
SELECTORS = [
    dr.Uniform(),
    dr.Shuffled(),
    dr.Prioritized(alpha=1, beta=1, eps=0),
    dr.Weighted("episode"),
    dr.Weighted("meta/task", {"a": 1, None: 3}),
    dr.Weighted("source"),
    dr.Weighted("source", {0: 3, 1: 0, 2: 1}),
    dr.Weighted("who"),
]
WHERES = [{}, {"keep": [True]}, {"source": [0, 2]}, {"who": ["a", "b"], "keep": [False]}]
NEWEST = [None, None, 1, 7, 25]
COLUMNS = ["keep", "source", "who", "episode_ids"]


class Changes:
    """Makes random changes to a table, through two writers."""

    def __init__(self, folder, stores, random):
        self.folder, self.stores, self.random = folder, stores, random

    def choice(self, options):
        return options[self.random.integers(len(options))]

    def steps(self, count):
        random = self.random
        return {
            "obs": random.random(count, np.float32),
            "rewards": np.ones(count, np.float32),
            "terminateds": random.random(count) < 0.2,
            "keep": random.random(count) < 0.5,
            "source": random.integers(3, size=count),
            "who": random.choice(list("abcdefg"), count).tolist(),
        }

    def add(self, store):
        stream = self.choice([0, 0, 1, 2])
        self.choice(
            [
                lambda: store.add_step({k: v[0] for k, v in self.steps(1).items()}, stream),
                lambda: store.add(self.steps(self.choice([1, 5, 12])), stream),
                lambda: store.add_vector_step(self.steps(3)),
            ]
        )()

    def some_episodes(self, store):
        store.flush()
        store.refresh()
        return self.random.permutation(store.episodes()["id"])[:2]

    def delete(self, store):
        store.delete_episodes(self.some_episodes(store))

    def label(self, store):
        store.update_meta(self.some_episodes(store), {"task": self.choice(["a", "b"])})

    def merge(self, store):
        dr.compact(self.folder)
        store.refresh()

    def rewrite(self, store):
        """Change the generation, while neither writer has unflushed rows."""
        for writer in self.stores:
            writer.flush()
        store.refresh()
        if self.random.random() < 0.3:
            store.restore("start")
        elif len(store):
            store.add_column("keep", lambda episode: ~episode["keep"], replace=True)
        for writer in self.stores:
            writer.refresh()

    def make_one(self):
        store = self.stores[int(self.random.random() < 0.2)]
        commits = [dr.Store.flush, dr.Store.refresh] * 3
        edits = [self.delete, self.delete, self.label, self.merge, self.rewrite]
        self.choice([*[self.add] * 25, *commits, *edits])(store)


def twin_groups(store, view, selector, where, newest):
    """Each drawable step's group by its id, oldest step first."""
    live = dr.Sampler(store, dr.Windows(1), columns=COLUMNS)
    if not len(live):
        return {}
    ids, episodes = live.ids().tolist(), store.episodes()
    metas = dict(zip(episodes["id"].tolist(), episodes["meta"], strict=True))
    batch, in_view = live.get(ids), set(dr.Sampler(store, view).ids().tolist())
    by, shares = getattr(selector, "by", "episode"), getattr(selector, "shares", None)
    groups = {}
    for index, step_id in list(enumerate(ids))[-(newest or len(ids)) :]:
        step = {name: batch[name].ravel().tolist()[index] for name in COLUMNS}
        step["episode"] = step["episode_ids"]
        step["meta/task"] = metas[step["episode"]].get("task")
        matches = all(step[name] in values for name, values in where.items())
        if step_id in in_view and matches and (shares is None or shares.get(step[by])):
            groups[step_id] = step[by]
    return groups


def twin_draw(groups, selector, generator, count):
    """The ids that `Uniform` or `Weighted` draws with this generator."""
    if isinstance(selector, dr.Uniform):
        return [list(groups)[int(u * len(groups))] for u in generator.random(count)]
    names = list(dict.fromkeys(groups.values()))
    names = sorted(names) if selector.by in COLUMNS else names
    members = [[step for step in groups if groups[step] == name] for name in names]
    shares = np.array([(selector.shares or {}).get(name, 1) for name in names])
    group_fractions, fractions = generator.random((2, count))
    drawn = (shares.cumsum() / shares.sum()).searchsorted(group_fractions, "right")
    return [members[n][int(u * len(members[n]))] for n, u in zip(drawn, fractions, strict=True)]


def check(store, sampler, view, selector, where, newest):
    groups = twin_groups(store, view, selector, where, newest)
    ids = list(groups)
    assert len(sampler) == len(ids)
    if not ids:
        with pytest.raises(dr.EmptyError):
            sampler.sample(1)
        return
    if isinstance(selector, dr.Prioritized):
        priorities = 1 + np.array(ids) % 5
        sampler.update_priorities(ids, priorities)
        batch = sampler.sample(30)
        assert set(batch["ids"]) <= set(ids)
        assert batch["weights"] == pytest.approx(priorities.min() / (1 + batch["ids"] % 5))
    elif isinstance(selector, dr.Shuffled):
        assert set(sampler.sample(2 * len(ids))["ids"]) == set(ids)
    else:
        expected = twin_draw(groups, selector, copy.deepcopy(batcher_of(sampler).generator), 30)
        assert sampler.sample(30)["ids"].tolist() == expected
    if len(ids) % 3 == 0:  # Not always, since listing all steps makes a sampler keep more state.
        assert sampler.ids().tolist() == ids
        assert sorted(step for batch in sampler.epoch(50) for step in batch["ids"]) == sorted(ids)
    assert sampler.get(ids)["ids"].tolist() == ids
    for left_out in sorted(set(dr.Sampler(store, view).ids().tolist()) - set(ids))[-2:]:
        with pytest.raises(KeyError):
            sampler.get([left_out])


def make_sampler(store, view, selector, where, newest):
    sampler = dr.Sampler(store, view, selector, where=where, newest=newest, seed=0)
    # A resumed sampler allows groups without steps.
    sampler.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    return sampler


@example(300135769, 15)  # In one trim, a timeslice gains steps and a later one loses some.
@given(st.integers(0, 2**32), st.sampled_from([None, 15, 60]))
def test_a_sampler_that_saw_each_change_draws_like_the_twin(seed, capacity):
    with (
        mock.patch("diskreplay.sampling.fragmentation.FragmentationCheck.check"),
        mock.patch("os.fsync"),
        # A commit in the background would show a handle the other's steps in the midst of a check.
        mock.patch("diskreplay.write.upkeep.Upkeep.request_turn"),
        mock.patch("diskreplay.write.ids.FIRST_STEP_IDS", IdBlock(1 << 30)),
        mock.patch("diskreplay.write.ids.FIRST_EPISODE_IDS", IdBlock(1 << 30)),
        mock.patch("diskreplay.read.catalog_updater.DEAD_STEPS_KEPT", [5, 1000][seed % 3 == 0]),
        mock.patch("diskreplay.sampling.selector_state._EMPTY_GROUPS_KEPT", [0, 99][seed % 2]),
        tempfile.TemporaryDirectory() as folder,
        dr.open(folder, "a", capacity=capacity, flush_every=None) as store,
        dr.open(folder, "a", flush_every=None) as rival,
    ):
        changes = Changes(folder, [store, rival], np.random.default_rng(seed))
        options = [list(map(changes.choice, (VIEWS, SELECTORS, WHERES, NEWEST))) for _ in range(3)]
        for chosen in options:  # The twin does not know that such windows need a share all along.
            if chosen[0] is VIEWS[-1] and chosen[1] is SELECTORS[4]:
                chosen[0] = VIEWS[0]
        samplers = [make_sampler(store, *chosen) for chosen in options]
        store.add_episode(changes.steps(1) | {"terminateds": [True]}, {"task": "a"})
        store.tag("start")
        rival.refresh()
        for sampler, chosen in zip(samplers, options, strict=True):
            check(store, sampler, *chosen)
        for _ in range(20):
            for _ in range(changes.choice([1, 1, 4])):
                changes.make_one()
            number = changes.choice([0, 0, 0, 1, 1, 2])
            check(store, samplers[number], *options[number])
