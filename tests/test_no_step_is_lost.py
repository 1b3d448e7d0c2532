"""Two writers with unflushed steps and live samplers, under every operation in any order.

test_against_model.py checks exact batches, where only one handle has unflushed steps.
"""

import contextlib
import itertools
import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import diskreplay as dr
from diskreplay.errors import SetAsideError
from tests.helpers import everything

handles = st.integers(0, 1)
picks = st.integers(0, 99)


@dataclass(frozen=True)
class Step:
    """It is known by its `obs`, and leads to `obs + 1`."""

    values: dict
    label: int | None = None


@dataclass(frozen=True)
class Table:
    """`revision` is new with each change of columns."""

    steps: dict = field(default_factory=dict)
    columns: tuple = ("rewards",)
    revision: int = 0


@dataclass
class Writer:
    store: dr.Store
    samplers: list
    # By obs: the step, and the table's revision when its add returned.
    unflushed: dict = field(default_factory=dict)


def contents(store, is_set_aside=False):
    """The steps by obs. Each episode must be consecutive steps of a stream, and add up."""
    found, listed = {}, store.episodes()
    keys = ("id", "return", "meta", "evicted")
    for episode_id, total, meta, earlier in zip(*map(listed.get, keys), strict=True):
        episode = store.episode(episode_id)
        obs = episode.pop("obs").tolist()
        assert obs == list(range(obs[0], obs[0] + len(obs)))
        assert episode.pop("next_obs").tolist() == [each + 1 for each in obs]
        assert not episode.pop("terminateds")[:-1].any()
        # The rest of an episode that was set aside keeps its timesteps, and the return so far.
        assert earlier == 0 or is_set_aside
        assert earlier or total == episode["rewards"].sum()
        for row, each in enumerate(obs):
            assert each not in found
            found[each] = Step({name: episode[name][row] for name in episode}, meta.get("label"))
    return found


def values_of(steps):
    return {obs: step.values for obs, step in steps.items()}


class TwoWriters(RuleBasedStateMachine):
    @initialize()
    def begin(self):
        self.stack = stack = contextlib.ExitStack()
        self.path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store")
        stack.enter_context(mock.patch.object(os, "fsync"))
        # No commit may come from the background while an index is being damaged.
        stack.enter_context(mock.patch("diskreplay.write.upkeep.Upkeep.request_turn"))
        self.table, self.set_aside, self.tags = Table(), {}, {}
        self.numbers, self.next_obs = itertools.count(1), {}
        self.writers = [self.open(number) for number in range(2)]
        self.add(0, 0, 2, "add", is_last=False)
        self.tag(0, "a")
        self.add(1, 0, 2, "add", is_last=False)
        self.flush(1)

    def open(self, number):
        store = dr.open(self.path, "a", flush_every=None)
        selectors = [dr.Prioritized(name=f"run-{number}"), dr.Shuffled()]
        view = dr.Transitions(n_step=2, gamma=1)
        return Writer(
            store, [dr.Sampler(store, view, each, extras=["spans"]) for each in selectors]
        )

    def teardown(self):
        if hasattr(self, "stack"):
            with self.stack:
                for number, writer in enumerate(self.writers):
                    self.flush(number)
                    writer.store.close()
                assert dr.verify(self.path)["ok"]

    @rule(
        who=handles,
        stream=st.integers(0, 1),
        count=st.integers(1, 3),
        method=st.sampled_from(["add", "add_step", "add_episode"]),
        is_last=st.booleans(),
    )
    def add(self, who, stream, count, method, is_last):
        writer, key = self.writers[who], (who, stream, method == "add_episode")
        first = self.next_obs.pop(key, None) or 1000 * next(self.numbers)
        obs = np.arange(first, first + count)
        if not is_last and method != "add_episode":
            self.next_obs[key] = first + count
        values = {name: np.float32(obs % 7) for name in self.table.columns}
        ends = (obs == obs[-1]) & is_last
        columns = {"obs": obs, "next_obs": obs + 1, "terminateds": ends, **values}
        if method == "add_step":
            for row in range(count):
                writer.store.add_step({name: each[row] for name, each in columns.items()}, stream)
        else:
            getattr(writer.store, method)(columns, *[stream] * (method == "add"))
        for row, each in enumerate(obs.tolist()):
            step = Step({name: values[name][row] for name in values})
            writer.unflushed[each] = step, self.table.revision

    @rule(who=handles, method=st.sampled_from(["add", "add_step"]), data=st.data())
    def change_beside_an_episode_that_is_partly_flushed(self, who, method, data):
        """Single rules seldom come in this order."""
        self.add(who, 0, 1, method, is_last=False)
        self.flush(who)
        self.add(who, 0, 2, method, is_last=False)
        changes = [(self.delete, 0), (self.restore, 0), (self.restore, 1), (self.label, 0)]
        changes += [(self.add_column, "x"), (self.add_column, "rewards")]
        change, argument = changes[data.draw(st.integers(0, len(changes) - 1))]
        change(1 - who, argument)

    @rule(who=handles)
    def flush(self, who):
        writer, message = self.writers[who], ""
        try:
            writer.store.flush()
        except SetAsideError as error:
            message = str(error)
        with dr.open(self.path) as reader:
            named = [name for name in reader.tables if repr(name) in message and name != "default"]
            moved = {o: s for name in named for o, s in contents(reader.table(name), True).items()}
            stored = contents(reader)
        assert moved.keys() <= writer.unflushed.keys()
        for obs, (step, revision) in writer.unflushed.items():
            if obs in moved:
                self.set_aside[obs] = step
            else:  # It has the label of the episode that it continues, if it does.
                assert revision == self.table.revision
                label = stored[obs].label
                assert label is None or label == self.table.steps[obs - 1].label
                self.change(steps={**self.table.steps, obs: replace(step, label=label)})
        writer.unflushed = {}

    def change(self, **changes):
        self.table = replace(self.table, **changes)

    def pick_episode(self, who, pick):
        self.flush(who)
        (store := self.writers[who].store).refresh()
        if not len(ids := store.episodes()["id"]):
            return [], []
        chosen = ids[-1 - pick % len(ids)]
        return [chosen], store.episode(chosen)["obs"].tolist()

    @rule(who=handles, pick=picks)
    def delete(self, who, pick):
        ids, obs = self.pick_episode(who, pick)
        self.writers[who].store.delete_episodes(ids)
        self.change(steps={each: s for each, s in self.table.steps.items() if each not in obs})

    @rule(who=handles, pick=picks)
    def label(self, who, pick):
        (ids, obs), label = self.pick_episode(who, pick), next(self.numbers)
        self.writers[who].store.update_meta(ids, {"label": label})
        steps = self.table.steps
        self.change(steps=steps | {each: replace(steps[each], label=label) for each in obs})

    @rule(who=handles, name=st.sampled_from(["rewards", "x"]))
    def add_column(self, who, name):
        self.flush(who)
        if not self.table.steps:
            return
        number, columns = next(self.numbers), self.table.columns
        self.writers[who].store.add_column(
            name, lambda own: np.float32((own["obs"] + number) % 5), replace=name in columns
        )
        steps = {
            obs: replace(step, values=step.values | {name: (obs + number) % 5})
            for obs, step in self.table.steps.items()
        }
        self.table = Table(steps, tuple(dict.fromkeys([*columns, name])), number)

    @rule(who=handles, name=st.sampled_from("ab"))
    def tag(self, who, name):
        self.flush(who)
        self.writers[who].store.tag(name, replace=True)
        self.tags[name] = self.table

    @rule(who=handles, pick=picks)
    def restore(self, who, pick):
        self.flush(who)
        name = sorted(self.tags)[pick % len(self.tags)]
        store, before = self.writers[who].store, self.table
        version, self.table = store.restore(name), self.tags[name]
        if store.tags["before-restore"] == version - 1:
            self.tags["before-restore"] = before
        else:  # Only a restore that changes nothing may leave the undo where it is.
            assert self.table == before

    @rule(damage=st.sampled_from(["emptied", "cut short", "deleted"]), flusher=st.none() | handles)
    def damage_the_index_and_repair(self, damage, flusher):
        newest = max((self.path / "index").glob("*.json"))
        data = newest.read_bytes()
        newest.unlink()
        if damage != "deleted":
            newest.write_bytes(data[: len(data) // 2 if damage == "cut short" else 0])
        if flusher is not None and (writer := self.writers[flusher]).unflushed:
            # A handle that has this very version in memory builds on that, and so mends the store.
            if damage == "cut short" and writer.store.version == int(newest.stem):
                self.flush(flusher)
                return
            with pytest.raises(dr.CorruptionError):
                writer.store.flush()
        assert dr.repair(self.path, apply=True)["applied"]

    @rule()
    def copy(self):
        with tempfile.TemporaryDirectory() as folder:
            dr.copy(self.path, folder)
            self.check_store(folder)

    @rule(compact=st.booleans())
    def tidy(self, compact):
        if compact:
            dr.compact(self.path)
        dr.gc(self.path, grace=0)

    @rule(who=handles)
    def reopen(self, who):
        self.flush(who)
        self.writers[who].store.close()
        self.writers[who] = self.open(who)

    @rule(who=handles, refresh=st.booleans())
    def sample(self, who, refresh):
        writer = self.writers[who]
        if refresh:
            writer.store.refresh()
        elif len(sampler := dr.Sampler(writer.store)):
            next(sampler.epoch(1000), None)  # A handle whose files were collected moves on here.
        steps = values_of(contents(writer.store))
        if refresh:
            own = {obs: step for obs, (step, _) in writer.unflushed.items() if obs in steps}
            assert steps == values_of(self.table.steps | own)
        for sampler in writer.samplers:
            assert len(sampler) == len(steps) == len(writer.store)
            for batch in (everything(sampler), sampler.sample(3)) if steps else ():
                spans = zip(batch["obs"].tolist(), batch["spans"].tolist(), strict=True)
                rewards = [sum(steps[obs + k]["rewards"] for k in range(n)) for obs, n in spans]
                assert batch["rewards"].tolist() == rewards
                assert (batch["next_obs"] == batch["obs"] + batch["spans"]).all()
                if "weights" in batch:
                    sampler.update_priorities(batch["ids"], batch["obs"] % 3)

    @invariant()
    def every_accepted_step_is_where_it_belongs(self):
        self.check_store(self.path)

    def check_store(self, path):
        with dr.open(path) as reader:
            assert contents(reader) == self.table.steps
            others = [reader.table(name) for name in reader.tables if name != "default"]
            moved = {obs: step for each in others for obs, step in contents(each, True).items()}
            assert values_of(moved) == values_of(self.set_aside)


TestNoStepIsLost = TwoWriters.TestCase
TestNoStepIsLost.settings = settings(stateful_step_count=30)
