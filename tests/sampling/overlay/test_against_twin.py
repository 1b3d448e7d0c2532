"""An overlay beside its slow twin, a dict by each step's serial number.

Every step stores its serial number, from 1. A sampler without the overlay tells which step each
place of a batch holds, and the twin then tells what the overlay must give there.
"""

import itertools
import tempfile

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import diskreplay as dr
from tests.helpers import everything

WIDE = 2500
OFFSETS = [-2, 0, 3]
VIEWS = [
    (dr.Transitions(), []),
    (dr.Transitions(n_step=3, frame_stack=2), ["next_actions"]),
    (dr.Transitions(goals={"goal": dr.Goals("obs", future=0.5, random=0.5)}), []),
    (dr.Windows(3, burn_in=1), []),
    (dr.Windows(3, pad="right", fill="edge"), []),
    (dr.Windows(4, across_episodes=True), []),
    (dr.Windows(2, offsets=dict.fromkeys(["obs", "actions", "serial", "wide"], OFFSETS)), []),
]


def steps_of(serials, ends):
    return dict.fromkeys(["obs", "actions", "serial"], serials) | {"terminateds": np.array(ends)}


class OverlayMachine(RuleBasedStateMachine):
    @initialize(capacity=st.sampled_from([None, 12, 40]), is_outside=st.booleans())
    def begin(self, capacity, is_outside):
        self.folder = tempfile.TemporaryDirectory()
        self.path = f"{self.folder.name}/store"
        self.overlay_path = f"{self.folder.name}/outside" if is_outside else None
        self.serials, self.values = itertools.count(1), itertools.count(10_000)
        self.twin = {"wide": {}, "obs": {}, "actions": {}}
        self.ever_seen, self.next_serials = set(), self.new_serials(3)
        self.store = dr.open(self.path, "a", capacity=capacity, flush_every=None)
        self.add_episode(5)
        with dr.Overlay(self.store, "run", self.overlay_path) as overlay:
            overlay.update([], {"wide": np.zeros((0, WIDE), np.int32)})
        self.open_overlay()

    def teardown(self):
        if hasattr(self, "store"):
            self.store.close()
            self.folder.cleanup()

    def open_overlay(self):
        self.overlay = dr.Overlay(self.store, "run", self.overlay_path)
        self.samplers = [
            dr.Sampler(self.store, view, extras=extras, overlay=self.overlay)
            for view, extras in VIEWS
        ]

    def new_serials(self, count):
        return np.array([next(self.serials) for _ in range(count)])

    def live(self):
        """The serial number of each live step, by its id."""
        batch = everything(dr.Sampler(self.store, dr.Windows(1), columns=["serial"]))
        return dict(zip(batch["ids"].tolist(), batch["serial"][:, 0].tolist(), strict=True))

    @rule(length=st.integers(1, 9))
    def add_episode(self, length):
        steps = steps_of(self.new_serials(length), np.arange(length) == length - 1)
        self.store.add_episode(steps | {"obs": np.append(steps["obs"], -1)})

    @rule(ends=st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=1, max_size=5))
    def add_vector_steps(self, ends):
        for stream_ends in ends:
            serials, self.next_serials = self.next_serials, self.new_serials(3)
            # Some steps lead to another observation than their stream's next step has.
            next_obs = np.where(stream_ends | (serials % 11 == 0), -(10**6), self.next_serials)
            self.store.add_vector_step(steps_of(serials, stream_ends) | {"next_obs": next_obs})

    @rule(name=st.sampled_from(["wide", "obs", "actions"]), seed=st.integers(0, 99))
    def update(self, name, seed):
        live = self.live()
        self.ever_seen |= live.keys()
        ids = np.random.default_rng(seed).choice([-1, *sorted(self.ever_seen), *live], (4, 5))
        values = np.array([next(self.values) for _ in range(ids.size)])
        rows = values.reshape(ids.shape)
        self.overlay.update(
            ids, {name: rows[..., None].repeat(WIDE, 2) if name == "wide" else rows}
        )
        for step_id, value in zip(ids.flat, values.tolist(), strict=True):
            if step_id in live:
                self.twin[name][live[step_id]] = value

    @rule(place=st.integers(0, 99), relabels=st.booleans())
    def edit_episode(self, place, relabels):
        if len(ids := self.store.episodes()["id"]) > 1:
            if relabels:
                self.store.update_meta(ids[place % len(ids)], {"place": place})
            else:
                self.store.delete_episodes([ids[place % len(ids)]])

    @rule()
    def flush(self):
        self.overlay.flush()

    @rule()
    def compact(self):
        dr.compact(self.path)
        self.store.refresh()

    @rule()
    def tag(self):
        self.store.tag("tag", replace=True)

    @precondition(lambda self: self.store.tags)
    @rule(place=st.integers(0, 1))
    def restore(self, place):
        tags = sorted(self.store.tags)
        self.store.restore(tags[place % len(tags)])

    @rule()
    def reopen(self):
        self.store.close()
        dr.gc(self.path, grace=0)
        self.store = dr.open(self.path, "a", flush_every=None)
        self.open_overlay()

    @invariant()
    def samplers_agree(self):
        def updated(name, serials, default=None):
            def value_of(serial):
                return self.twin[name].get(serial, serial if default is None else default)

            return np.vectorize(value_of, otypes=[np.int64])(serials)

        steps = everything(dr.Sampler(self.store, dr.Windows(1), columns=["serial", "episode_ids"]))
        episode_by_id = dict(zip(steps["ids"], steps["episode_ids"], strict=True))
        episode_by_serial = dict(zip(steps["serial"][:, 0], steps["episode_ids"], strict=True))

        def updated_obs(batch, key):
            """A final observation stays as stored, even if another episode goes on from it."""
            episodes = np.vectorize(episode_by_serial.get, otypes=[object])(batch[key])
            drawn_episodes = [episode_by_id[step_id] for step_id in batch["ids"]]
            is_step = np.equal(episodes.T, drawn_episodes).T
            if key == "goal":
                is_step |= batch["goal_distance"] == -1  # A random goal is any episode's step.
            return np.where(is_step | ("is_first" in batch), updated("obs", batch[key]), batch[key])

        for sampler, (view, extras) in zip(self.samplers, VIEWS, strict=True):
            if offsets := getattr(view, "offsets", None):
                view = dr.Windows(2, offsets={k: v for k, v in offsets.items() if k != "wide"})
            plain = dr.Sampler(self.store, view, extras=extras)
            plain.load_state_dict(plain.state_dict() if offsets else sampler.state_dict())
            assert np.array_equal(sampler.ids(), plain.ids())
            if not len(plain):
                continue
            batch, expected = everything(sampler), everything(plain)
            for key in expected.keys() & {"obs", "next_obs", "goal"}:
                expected[key] = updated_obs(expected, key)
            for key in expected.keys() & {"actions", "next_actions"}:
                expected[key] = updated("actions", expected[key])
            expected["wide"] = updated("wide", expected["serial"], 0)[..., None].repeat(WIDE, -1)
            assert batch.keys() == expected.keys()
            for key, value in expected.items():
                assert np.array_equal(batch[key], value), (view, key)


@pytest.mark.parametrize(
    "limits",
    [
        {"stateful_step_count": 4, "max_examples": 3},
        pytest.param({"stateful_step_count": 30}, marks=pytest.mark.heavy),
    ],
)
def test_an_overlay_agrees_with_its_twin(limits):
    run_state_machine_as_test(OverlayMachine, settings=settings(**limits))
