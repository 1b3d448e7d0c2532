"""Samplers of episodes and of groups against plain lists, through all of `StoreMachine`'s rules."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule

import diskreplay as dr
from tests import model
from tests.test_against_model import StoreMachine, assert_rows, picks

pytestmark = pytest.mark.heavy

GAMMA = 0.5
values = st.sampled_from([1, 1.0, 2, 3, True, "1", None])


def group_of(episode):
    value = episode.meta.get("a")
    return None if value is None else (type(value) in (bool, str), value)


def usable_steps(episode, live, with_next_obs):
    """The steps in an episode's row; none if it cannot be drawn."""
    if not episode.finished or episode.steps[0] not in live:
        return []
    return [step for step in episode.steps if model.is_known(step) or not with_next_obs]


def expected_rows(episodes, live, with_next_obs):
    steps_by_row = [usable_steps(episode, live, with_next_obs) for episode in episodes]
    padding = model.BLANK | {"mask": False, "step_ids": -1, "returns_to_go": 0}
    rows = []
    for episode, steps in zip(episodes, steps_by_row, strict=True):
        cells = [
            step.row()
            | {"next_obs": model.frame(step.next_obs or 0), "mask": True, "step_ids": step.id}
            | {"returns_to_go": model.return_to_go(step, GAMMA)}
            for step in steps
        ]
        cells += [padding] * (max(map(len, steps_by_row)) - len(steps))
        names = [name for name in padding if with_next_obs or name != "next_obs"]
        row = {name: [cell[name] for cell in cells] for name in names}
        rows.append(row | {"lengths": len(steps), "ids": steps[0].id, "episode_ids": episode.id})
    return rows


class EpisodeMachine(StoreMachine):
    """`watching` reads after every rule. The others read seldom."""

    def open(self, capacity=None):
        super().open(capacity)
        self.plain = self.sampler_of(None, dr.Shuffled(), with_next_obs=False)
        self.plain_with_next_obs = self.sampler_of(None, dr.Prioritized(), with_next_obs=True)
        self.seldom = self.sampler_of("meta/a", dr.Weighted("episode"), with_next_obs=True)
        self.watching = self.sampler_of("meta/a", dr.Prioritized(), with_next_obs=False)

    def sampler_of(self, group_by, selector, with_next_obs):
        view = dr.Episodes(group_by=group_by, returns_to_go=True, gamma=GAMMA)
        columns = [name for name in model.BLANK if with_next_obs or name != "next_obs"]
        options = {"columns": [*columns, "episode_ids"], "extras": ["step_ids"], "seed": 0}
        return dr.Sampler(self.store, view, selector, **options)

    @rule()
    def reopen(self):
        self.flush()
        self.check_watching()
        state = self.watching.state_dict()
        super().reopen()
        self.watching.load_state_dict(state)

    @rule(members=st.lists(values, min_size=1, max_size=4), **StoreMachine.episode_arguments)
    def add_rollouts(self, members, **arguments):
        def add_episode(value, columns, meta):
            meta["a"] = value
            return self.store.add_episode(columns, meta)

        for value in members:
            handle = SimpleNamespace(add_episode=functools.partial(add_episode, value))
            self.model.add_episode(self.whole_episode(handle, **arguments))

    @precondition(lambda self: self.model.live)
    @rule(pick=picks, value=values)
    def move_to_a_group(self, pick, value):
        episode = self.model.live[-1 - pick % len(self.model.live)].episode
        self.store.update_meta([episode.id], {"a": value})
        self.model.flush()
        episode.meta = episode.meta | {"a": value}

    def check_meta(self, handle):
        """`StoreMachine` expects only numbers under the key."""

    @rule()
    def check_the_others(self):
        live = set(self.model.live)
        for sampler, with_next_obs in ((self.plain, False), (self.plain_with_next_obs, True)):
            episodes = model.episodes_of(self.model.live)
            whole = [[each] for each in episodes if usable_steps(each, live, with_next_obs)]
            self.check_draws(sampler, whole, with_next_obs)
        self.check_groups(self.seldom, True)

    @invariant()
    def check_watching(self):
        self.check_store()
        self.check_groups(self.watching, False)

    def groups(self):
        groups = {}
        for episode in sorted(model.episodes_of(self.model.live), key=lambda each: each.id):
            groups.setdefault(group_of(episode), []).append(episode)
        groups.pop(None, None)
        return groups

    def check_groups(self, sampler, with_next_obs):
        live = set(self.model.live)
        whole = [
            members
            for members in self.groups().values()
            if all(usable_steps(member, live, with_next_obs) for member in members)
        ]
        whole.sort(key=lambda members: self.model.live.index(members[0].steps[0]))
        self.check_draws(sampler, whole, with_next_obs)

    def check_draws(self, sampler, groups, with_next_obs):
        """Without `group_by`, each of `groups` is one episode."""
        by_id = {members[0].steps[0].id: members for members in groups}
        assert list(sampler.ids()) == list(by_id)
        if not groups:
            return
        last_members = [members[-1].steps[0].id for members in groups]
        for count, batch in ((len(groups), sampler.get(last_members)), (5, sampler.sample(5))):
            np.testing.assert_equal(sampler.get(batch["ids"]), batch)
            drawn = [by_id[step_id] for step_id in batch["ids"] if step_id in by_id]
            assert len(drawn) == count
            numbers = [number for number, members in enumerate(drawn) for _ in members]
            assert list(batch.pop("groups", range(count))) == numbers
            assert list(batch.pop("weights", [1] * len(numbers))) == [1] * len(numbers)
            episodes = [member for members in drawn for member in members]
            rows = expected_rows(episodes, set(self.model.live), with_next_obs)
            assert batch.keys() == rows[0].keys()
            assert_rows(batch, rows)


TestEpisodesAgreeWithLists = EpisodeMachine.TestCase
TestEpisodesAgreeWithLists.settings = settings(stateful_step_count=40)
