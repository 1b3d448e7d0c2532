"""A store, a rival writer and long-lived samplers, against plain lists of steps."""

import itertools
import pickle
import resource
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import diskreplay as dr
from diskreplay.write.ids import IdBlock
from tests import model

small = st.integers(1, 4)
streams = st.integers(0, 2)
capacities = st.sampled_from([None, 6, 11, 25, 45])
gammas = st.sampled_from([0.0, 0.5, 1.0])
offsets = st.dictionaries(
    st.sampled_from(["obs", "tag"]), st.lists(st.integers(-3, 3), min_size=1, max_size=3)
)
fills = st.sampled_from(["zero", "edge"])
GOALS = {
    "any": dr.Goals("obs", future=0.4, current=0.2, random=0.2, final=0.2, discount=0.7),
    "later": dr.Goals("obs"),
    "last": dr.Goals("obs", final=1),
    "waypoint": dr.Goals("obs", steps=2),
}
views = st.one_of(
    st.builds(
        dr.Transitions,
        n_step=small,
        gamma=gammas,
        frame_stack=small,
        fill=fills,
        goals=st.sampled_from([None, GOALS]),
    ),
    st.builds(
        dr.Windows,
        small,
        pad=st.sampled_from(["left", "right", None]),
        fill=fills,
        burn_in=st.integers(0, 2),
        stride=st.integers(1, 3),
        offsets=offsets,
        returns_to_go=st.booleans(),
        gamma=gammas,
    ),
    st.builds(
        dr.Windows,
        small,
        pad=st.just("right"),
        burn_in=st.integers(0, 2),
        stride=st.integers(1, 3),
        offsets=offsets,
        complete=st.just(True),
    ),
    st.builds(
        dr.Windows, st.integers(1, 9), stride=st.integers(1, 2), across_episodes=st.just(True)
    ),
)
extras = st.sets(st.sampled_from([*model.WINDOW_EXTRAS, *model.TRANSITION_EXTRAS]))
# How a step ends: it goes on, a flag is set, or the next observation will not be the promised one.
endings = st.sampled_from(["on"] * 6 + ["terminated", "truncated", "jump"])
picks = st.integers(0, 1000)
watchers = st.integers(0, 4)


@dataclass
class Watched:
    view: object
    selector: object
    with_next_obs: bool
    wished_extras: set
    sampler: object = None
    priorities: dict = field(default_factory=dict)
    highest: float = 1.0

    @property
    def columns(self):
        return [n for n in (*model.BLANK, "episode_ids") if self.with_next_obs or n != "next_obs"]

    @property
    def extras(self):
        if isinstance(self.view, dr.Transitions):
            return sorted(self.wished_extras & {*model.TRANSITION_EXTRAS})
        return sorted(self.wished_extras & {"step_ids", *["masks"] * bool(self.view.offsets)})

    def sampler_of(self, store, selector):
        options = {"columns": self.columns, "extras": self.extras, "seed": 0}
        return dr.Sampler(store, self.view, selector, **options)

    def start(self, store):
        self.sampler = self.sampler_of(store, self.selector)


def few_descriptors(kind, real=resource.getrlimit):
    return (1, 1) if kind == resource.RLIMIT_NOFILE else real(kind)


class StoreMachine(RuleBasedStateMachine):
    @initialize(
        capacity=capacities,
        cache=st.sampled_from([0, 12_000, None]),
        dead_steps=st.sampled_from([0, 1000]),
        chosen=st.lists(st.tuples(views, st.booleans(), extras), min_size=5, max_size=5),
    )
    def begin(self, capacity, cache, dead_steps, chosen):
        self.patches = [
            mock.patch("diskreplay.read.catalog_updater.DEAD_STEPS_KEPT", dead_steps),
            mock.patch("diskreplay.sampling.priorities.ring.FEWEST_FREED", dead_steps + 1),
            mock.patch("diskreplay.write.compaction._MOST_MERGED", 3),
            mock.patch("diskreplay.storage.paging.PAGE_SEGMENTS", 1),
            mock.patch("diskreplay.read.timestep_index._FEW_SLICES", 1),
            # A stage also ends when a lane or a block of ids does, which test_streams.py covers.
            mock.patch("diskreplay.memtable.stage._SHORTEST_LANE", 1024),
            mock.patch("diskreplay.write.ids.FIRST_STEP_IDS", IdBlock(1 << 30)),
            mock.patch("diskreplay.write.ids.FIRST_EPISODE_IDS", IdBlock(1 << 30)),
            # Few descriptors, so that collected files are soon out of reach.
            mock.patch("resource.getrlimit", few_descriptors),
        ]
        for patch in self.patches:
            patch.start()
        self.folder, self.cache = tempfile.mkdtemp(), cache
        self.model = model.Table(capacity)
        self.tags = itertools.count(1)
        self.upcoming = {}
        self.id_owners, self.by_meta = {}, {}
        self.snapshots, self.was_restored = {}, False
        selectors = [dr.Uniform(), dr.Shuffled()]
        selectors += [dr.Prioritized(alpha=1, beta=1, eps=0, name=name) for name in "ab"]
        selectors.append(dr.Weighted("episode"))
        self.watched = [Watched(v, s, *o) for (v, *o), s in zip(chosen, selectors, strict=True)]
        self.open(capacity)
        self.store.flush()
        self.rival = dr.open(self.folder, "a", flush_every=None)
        self.reader = dr.open(self.folder, cache=cache)

    def open(self, capacity=None):
        self.store = dr.open(
            self.folder, "a", capacity=capacity, cache=self.cache, flush_every=None
        )
        for watched in self.watched:
            watched.start(self.store)

    def teardown(self):
        if hasattr(self, "folder"):
            for handle in (self.store, self.rival, self.reader):
                handle.close()
            for patch in self.patches:
                patch.stop()
            shutil.rmtree(self.folder)

    def step(self, stream, ending, with_next_obs):
        tag = next(self.tags)
        obs = self.upcoming.pop(stream, float(tag))
        if ending == "on":
            self.upcoming[stream] = tag + 0.5
        next_obs = tag + 0.5 if with_next_obs else None
        flags = ending == "terminated", ending == "truncated"
        step = model.Step(tag, obs, next_obs, tag % 7 - 2, *flags)
        for watched in self.watched:
            watched.priorities[step] = watched.highest
        return step

    def whole_episode(self, handle, length, form, ending):
        inner = "jump" if form == "jumping" else "on"
        steps = [self.step("whole", inner, form != "plain") for _ in range(length - 1)]
        steps.append(self.step("whole", ending, form != "plain"))
        episode = model.Episode(meta={"first": steps[0].tag})
        for step in steps:
            step.join(episode)
        episode.finished = True
        columns = model.columns(steps)
        if form == "longer obs":
            columns["obs"] = np.concatenate([columns["obs"], columns.pop("next_obs")[-1:]])
        episode.id = handle.add_episode(columns, episode.meta)
        return steps

    episode_arguments = dict(  # noqa: C408, RUF012
        length=st.integers(1, 6),
        form=st.sampled_from(["plain", "next_obs", "longer obs", "jumping"]),
        ending=st.sampled_from(["terminated", "truncated", "jump"]),
    )

    @rule(**episode_arguments)
    def add_episode(self, **arguments):
        self.model.add_episode(self.whole_episode(self.store, **arguments))

    @rule(**episode_arguments)
    def rival_commits(self, **arguments):
        steps = self.whole_episode(self.rival, **arguments)
        self.rival.flush()
        self.model.commit(steps)
        self.store.refresh()

    @rule(stream=streams, ends=st.lists(endings, min_size=1, max_size=8), known=st.booleans())
    def add(self, stream, ends, known):
        steps = [self.step(stream, ending, known) for ending in ends]
        self.store.add(model.columns(steps), stream)
        self.model.add(steps, stream)

    @rule(stream=streams, ends=st.lists(endings, min_size=1, max_size=4), known=st.booleans())
    def add_steps(self, stream, ends, known):
        for ending in ends:
            step = self.step(stream, ending, known)
            self.store.add_step(step.row(), stream)
            self.model.stage([(step, stream)], (False, known))

    @rule(
        turns=st.lists(st.lists(st.none() | endings, min_size=3, max_size=3), max_size=8),
        known=st.booleans(),
        as_vector=st.booleans(),
        watcher=st.none() | watchers,
    )
    def streams_take_turns(self, turns, known, as_vector, watcher):
        for turn in turns:
            steps = [self.step(i if end else "skip", end, known) for i, end in enumerate(turn)]
            taken = [(steps[stream], stream) for stream, end in enumerate(turn) if end]
            if as_vector:
                self.store.add_vector_step(model.columns(steps), [end is None for end in turn])
                self.model.stage(taken, (True, known))
            for step, stream in () if as_vector else taken:
                self.store.add_step(step.row(), stream)
                self.model.stage([(step, stream)], (False, known))
            if watcher is not None:
                len(self.watched[watcher].sampler)
        if watcher is not None:
            self.check_one_sampler(watcher)

    @rule(stream=streams)
    def end_episode(self, stream):
        self.store.end_episode(stream)
        self.model.end_episode(stream)

    @rule()
    def flush(self):
        self.store.flush()
        self.model.flush()
        self.reader.refresh()
        self.check_handle(self.reader)

    @rule(which=watchers)
    def all_handles_at_one_version_draw_alike(self, which):
        self.flush()
        self.store.refresh()
        self.rival.refresh()
        watched = self.watched[which]
        is_prioritized = isinstance(watched.selector, dr.Prioritized)
        if not len(watched.sampler) or (is_prioritized and not self.has_mass(watched)):
            return
        state, batches = watched.sampler.state_dict(), []
        selector = replace(watched.selector, name=None) if is_prioritized else watched.selector
        for handle in (self.rival, self.reader):
            twin = watched.sampler_of(handle, selector)
            twin.load_state_dict(state)
            batches.append(twin.sample(20))
        np.testing.assert_equal(batches, [watched.sampler.sample(20)] * 2)

    def has_mass(self, watched):
        self.check_store()
        return any(watched.priorities[self.id_owners[each]] for each in watched.sampler.ids())

    @rule(compact=st.booleans(), collect=st.booleans())
    def tidy(self, compact, collect):
        if compact:
            dr.compact(self.folder)
        if collect:
            dr.gc(self.folder, grace=0)

    @rule(view=views, compact_first=st.booleans())
    def a_reader_stays_while_its_rows_move(self, view, compact_first):
        self.flush()
        if not self.model.live:
            return
        with dr.open(self.folder, cache=0) as reader:
            sampler = dr.Sampler(reader, view, columns=list(model.BLANK))
            state = sampler.state_dict()
            before = pickle.dumps((sampler.get(sampler.ids()), reader.episodes()))
            for stream in range(
                3 if len(self.model.live) + 3 <= (self.model.capacity or 999) else 0
            ):
                self.add(stream, ["on"], known=True)
                self.flush()
                self.tidy(compact=compact_first, collect=False)
            self.tidy(compact=True, collect=True)
            reader._handle.store_reader.files.close()
            sampler.load_state_dict(state)
            assert pickle.dumps((sampler.get(sampler.ids()), reader.episodes())) == before

    @rule(lose_index=st.booleans())
    def verify(self, lose_index):
        self.reopen()
        assert dr.verify(self.folder)["ok"]
        if lose_index and self.model.live:
            copy = shutil.copytree(
                self.folder, f"{self.folder}/.tmp-copy", ignore=shutil.ignore_patterns("index")
            )
            dr.repair(copy, apply=True)
            with dr.open(copy) as rebuilt:
                sampler = dr.Sampler(rebuilt, dr.Windows(1))
                batch = sampler.get(sampler.ids()) if len(rebuilt) else {"tag": [], "rewards": []}
                rewards = dict(zip(np.ravel(batch["tag"]), np.ravel(batch["rewards"]), strict=True))
                assert len(rewards) == len(batch["tag"])
                # A restore that no segment knows of is lost with the index.
                if rebuilt.capacity is None and not self.was_restored:
                    assert rewards.items() >= {(s.tag, s.reward) for s in self.model.live}
            shutil.rmtree(copy)

    @rule()
    def reopen(self):
        self.store.close()
        self.model.flush()
        self.model.tails.clear()
        self.open()

    @precondition(lambda self: self.model.live)
    @rule(pick=picks)
    def delete(self, pick):
        self.check_store()
        episode = self.model.live[pick % len(self.model.live)].episode
        self.store.delete_episodes([episode.id])
        self.model.flush()
        self.model.delete(episode)

    @precondition(lambda self: self.model.committed)
    @rule(pick=picks)
    def rival_deletes(self, pick):
        self.check_store()
        episode = self.model.committed[pick % len(self.model.committed)].episode
        if episode.id is not None:
            self.rival.delete_episodes([episode.id])
            self.changed_by_rival(lambda: self.model.delete(episode))

    @rule(capacity=capacities)
    def resize(self, capacity):
        self.store.resize(capacity)
        self.model.flush()
        self.model.resize(capacity)

    @rule(capacity=capacities)
    def rival_resizes(self, capacity):
        self.rival.resize(capacity)
        self.changed_by_rival(lambda: self.model.resize(capacity))

    @precondition(lambda self: self.model.live)
    @rule(shift=small, by_rival=st.booleans(), name=st.sampled_from(["rewards", "text"]))
    def replace_a_column(self, shift, by_rival, name):
        def compute(own):
            texts = [f"step {tag}" for tag in own["tag"]]
            return np.float32((own["tag"] + shift) % 5) if name == "rewards" else texts

        self.flush()
        (self.rival if by_rival else self.store).add_column(name, compute, replace=True)
        if name == "rewards":
            self.model.relabel(lambda tag: (tag + shift) % 5)
        self.refresh_all()

    @precondition(lambda self: self.model.live)
    @rule(pick=picks, entries=st.dictionaries(st.sampled_from(["first", "a", "b"]), small))
    def update_meta(self, pick, entries):
        self.check_store()
        episode = self.model.live[pick % len(self.model.live)].episode
        self.store.update_meta([episode.id], entries)
        self.model.flush()
        episode.meta = episode.meta | entries

    @rule(name=st.sampled_from("ab"))
    def tag(self, name):
        self.store.tag(name, replace=True)
        self.model.flush()
        self.snapshots[name] = self.model.snapshot()

    @precondition(lambda self: self.snapshots)
    @rule(pick=picks, by_rival=st.booleans())
    def restore(self, pick, by_rival):
        name = sorted(self.snapshots)[pick % len(self.snapshots)]
        self.flush()
        (self.rival if by_rival else self.store).restore(name)
        self.was_restored = True
        self.changed_by_rival(self.snapshots[name])
        self.refresh_all()

    @rule()
    def copy(self):
        self.flush()
        with tempfile.TemporaryDirectory() as folder:
            dr.copy(self.folder, folder)
            with dr.open(folder) as copy:
                self.check_handle(copy)

    def refresh_all(self):
        for handle in (self.store, self.rival, self.reader):
            handle.refresh()
        self.check_handle(self.reader)

    def changed_by_rival(self, change):
        before = set(self.model.live)
        change()
        self.store.refresh()
        # A step that had only made way for buffered ones is back, with either priority.
        if back := [step for step in self.model.live if step not in before]:
            self.check_store()
            for watched in self.watched[2:4]:
                watched.sampler.update_priorities([step.id for step in back], [1] * len(back))
                watched.priorities |= dict.fromkeys(back, 1)

    @precondition(lambda self: self.id_owners)
    @rule(which=st.sampled_from([2, 3]), changes=st.lists(st.tuples(picks, st.integers(0, 9))))
    def update_priorities(self, which, changes):
        watched, known = self.watched[which], list(self.id_owners.values())
        steps = [known[-1 - pick % len(known)] for pick, _ in changes]
        live = set(self.model.live)
        steps = [step for step in steps if step in live or self.model.capacity]
        values = [value for _, value in changes][: len(steps)]
        skipped = watched.sampler.stats()["skipped_updates"]
        watched.sampler.update_priorities([step.id for step in steps], values)
        for step, value in zip(steps, values, strict=True):
            if step in live:
                watched.priorities[step], watched.highest = value, max(watched.highest, value)
        skipped += sum(step not in live for step in steps)
        assert watched.sampler.stats()["skipped_updates"] == skipped

    @invariant()
    def has_the_right_length(self):
        assert len(self.store) == len(self.model.live)

    @rule()
    def check_everything(self):
        self.check_store()
        for watched in self.watched:
            self.check_sampler(watched)

    @rule(which=watchers)
    def check_one_sampler(self, which):
        self.check_store()
        self.check_sampler(self.watched[which])

    def check_store(self):
        self.check_handle(self.store)

    def check_handle(self, handle):
        """Compare the episodes, and learn the ids, which must then never change."""
        listed = handle.episodes()
        by_tag = {step.tag: step for step in self.model.live}
        assert listed["length"].sum() == len(by_tag)
        if not by_tag:
            return
        sampler = dr.Sampler(handle, dr.Windows(1), columns=["tag", "episode_ids"])
        batch = sampler.get(sampler.ids())
        assert list(batch["tag"][:, 0]) == list(by_tag)
        for tag, step_id, episode_id in zip(
            batch["tag"][:, 0], batch["ids"], batch["episode_ids"], strict=True
        ):
            step = by_tag[tag]
            assert step.id in (None, step_id)
            assert step.episode.id in (None, episode_id)
            assert self.id_owners.setdefault(step_id, step) is step
            step.id, step.episode.id = step_id, episode_id
        episodes = model.episodes_of(self.model.live)
        assert list(listed["id"]) == [episode.id for episode in episodes]
        for episode, steps in episodes.items():
            row = list(listed["id"]).index(episode.id)
            assert listed["length"][row] == len(steps)
            assert listed["return"][row] == sum(step.reward for step in episode.steps)
            assert listed["finished"][row] == episode.finished
            assert listed["meta"][row] == episode.meta
            assert listed["evicted"][row] == steps[0].t
            rows = [step.row() | {"next_obs": model.frame(step.next_obs or 0)} for step in steps]
            found = handle.episode(episode.id)
            assert ("next_obs" in found) == (steps[-1].next_obs is not None)
            assert found.keys() | {"next_obs"} == rows[0].keys()
            assert_rows(found, rows)
        if any("a" in episode.meta for episode in episodes):
            self.check_meta(handle)

    def check_meta(self, handle):
        if self.by_meta.get(handle) is None:
            selector = dr.Weighted("meta/a")
            self.by_meta[handle] = dr.Sampler(handle, dr.Windows(1), selector, extras=["meta/a"])
        sampler = self.by_meta[handle]
        for batch in (sampler.get(sampler.ids()), sampler.sample(9)):
            metas = [self.id_owners[each].episode.meta for each in batch["ids"]]
            assert batch["meta"]["a"].tolist() == [meta.get("a") for meta in metas]

    def check_sampler(self, watched):
        live, sampler = dict.fromkeys(self.model.live), watched.sampler
        rows, masses = {}, {}
        for step in self.model.live:
            options = {"with_next_obs": watched.with_next_obs, "extras": watched.extras}
            row = model.expected(watched.view, step, live, **options)
            if row is not None:
                rows[step.id] = row | {"ids": step.id, "episode_ids": step.episode.id}
                masses[step.id] = watched.priorities[step]
        assert list(sampler.ids()) == list(rows)
        assert len(sampler) == len(rows)
        if not rows:
            return
        likely = set(rows)
        if isinstance(watched.selector, dr.Prioritized):
            likely = {step_id for step_id, mass in masses.items() if mass}
            least = min((masses[step_id] for step_id in likely), default=1)
            for step_id, row in rows.items():
                row["weights"] = least / (masses[step_id] or least)
        batches = [sampler.get(list(rows))]
        if likely:
            batches.append(sampler.sample(8))
            assert likely.issuperset(batches[-1]["ids"])
        for batch in batches:
            for name in getattr(watched.view, "goals", None) or ():
                self.check_goals(name, batch, rows)
            assert batch.keys() == next(iter(rows.values())).keys()
            assert_rows(batch, [rows[step_id] for step_id in batch["ids"]])

    def check_goals(self, name, batch, drawable_ids):
        """Takes them out of the batch."""
        goals, distances = batch.pop(name), batch.pop(f"{name}_distance")
        for step_id, goal, distance in zip(batch["ids"], goals, distances, strict=True):
            ahead = model.goals_ahead(self.id_owners[step_id])
            least = min(
                {"any": -1, "later": 1, "waypoint": 2, "last": np.inf}[name], len(ahead) - 1
            )
            assert least <= distance < (least + 1 if name == "waypoint" else len(ahead))
            assert np.array_equal(goal, model.frame(goal[0] if distance < 0 else ahead[distance]))
            assert distance >= 0 or goal[0] in [self.id_owners[each].obs for each in drawable_ids]


def assert_rows(batch, rows):
    for name, found in batch.items():
        if isinstance(found, dict):
            assert_rows(found, [row[name] for row in rows])
            continue
        expected = np.array([row[name] for row in rows], found.dtype)
        assert found.flags.c_contiguous
        assert found.flags.writeable
        assert found.shape == expected.shape, name
        if name in ("weights", "returns_to_go"):
            assert np.allclose(found, expected, rtol=1e-6, atol=1e-9), name
        else:
            assert np.array_equal(found, expected), name


TestStoreAgreesWithLists = StoreMachine.TestCase
TestStoreAgreesWithLists.settings = settings(stateful_step_count=40)
