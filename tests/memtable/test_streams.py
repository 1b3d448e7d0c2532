"""Streams that take turns: drawable at once, and stored the same however often they are read."""

import itertools
import shutil
import tempfile
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import zarr
from hypothesis import example, given
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.read.id_map import IdMap
from diskreplay.segment.codecs import NumberCodec
from diskreplay.write.ids import IdBlock
from tests import model
from tests.format1 import stock_reader
from tests.helpers import everything, wait_until


def vector_step(t, envs=4, length=100):
    obs = np.float32(1000 * np.arange(envs) + t)
    return {"obs": obs, "next_obs": obs + 1, "terminateds": np.full(envs, t % length == length - 1)}


def add_single_steps(store, columns):
    for stream in range(len(columns["obs"])):
        store.add_step({name: rows[stream] for name, rows in columns.items()}, stream)


def timeslices_in(path):
    """The arrays in `slices/`, as stock zarr reads them from each segment."""
    names = ("episode_id", "first_step", "length", "first_id", "end", "previous_episode")
    table = stock_reader.index_of(path)["tables"].get("default", {"segments": []})
    for entry in stock_reader.segments_of(path, table):
        with zarr.storage.ZipStore(path / entry["files"][0]["name"], mode="r") as archive:
            slices = zarr.open_group(archive, mode="r")["slices"]
            yield {name: slices[name][:].tolist() for name in names if name in slices}


@pytest.mark.parametrize("add", [dr.Store.add_vector_step, add_single_steps])
@pytest.mark.parametrize("selector", [dr.Uniform(), dr.Prioritized()], ids=repr)
def test_each_step_is_drawn_at_once_and_timeslices_stay_whole(path, add, selector):
    with dr.open(path, "a", flush_every=None) as store:
        sampler, ids = dr.Sampler(store, selector=selector), {}
        for t in range(200):
            add(store, vector_step(t))
            assert len(sampler) == store.stats()["steps"] == 4 * (t + 1)
            batch = sampler.sample(16)
            assert np.array_equal(batch["next_obs"], batch["obs"] + 1)
            ids |= dict(zip(batch["ids"].tolist(), batch["obs"].tolist(), strict=True))
        store.flush()
        assert store.stats()["timeslices"] == 8
    assert dr.Sampler(dr.open(path)).get(list(ids))["obs"].tolist() == list(ids.values())


def test_reading_commits_nothing(path):
    with dr.open(path, "a", flush_every=None) as store:
        for t in range(3000):
            store.add_vector_step(vector_step(t, length=2))
        version = store.version
        assert len(everything(dr.Sampler(store))["ids"]) == 12_000
        assert len(store.episodes()["id"]) == store.stats()["episodes"] == 6000
        assert dr.open(path).version == version


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 99)), max_size=60), st.randoms())
def test_many_ranges_of_ids_are_found_as_a_dict_finds_them(gaps_and_lengths, chance):
    stops = np.cumsum([5, *map(sum, gaps_and_lengths)])[1:].tolist()
    id_ranges = [
        range(stop - n, stop) for stop, (_, n) in zip(stops, gaps_and_lengths, strict=True)
    ]
    chance.shuffle(id_ranges)
    id_map, twin, ids = IdMap(), {}, np.array([-(2**63), *range(-3, 13_000), 2**63 - 1])
    for id_range in id_ranges:
        assert id_map.add(np.array([id_range.start]), np.array([len(id_range)]), len(twin))
        twin |= zip(id_range, itertools.count(len(twin)), strict=False)
        id_map.find(ids[:99])
    assert id_map.find(ids).tolist() == [twin.get(step_id, -1) for step_id in ids.tolist()]


def test_ids_stay_dense_enough(path):
    """JAX makes int32 of them, so they must not run far ahead of the steps."""
    with dr.open(path, "a", flush_every=None) as store:
        for t in range(400):
            store.add_vector_step(vector_step(t, envs=100))
            if t % 20 == 19:
                store.flush()
        ids, episode_ids = dr.Sampler(store).ids(), store.episodes()["id"]
    assert ids.max() < 2 * 100 * 1024 + 2 * len(ids)
    with dr.open(path, "a") as store:
        store.add_vector_step(vector_step(0, envs=100))
        assert store.episodes()["id"][-100] == episode_ids.max() + 1


def test_the_order_of_episodes_on_a_stream_survives_merges_and_eviction(path):
    with dr.open(path, "a", capacity=11, flush_every=None) as store:
        for t in range(9):
            store.add_vector_step(vector_step(t, envs=2, length=3))
            store.flush()
        store.add_episode({name: rows[-1:] for name, rows in vector_step(0).items()})
    dr.compact(path)
    (merged,) = timeslices_in(path)
    previous = dict(zip(merged["episode_id"], merged["previous_episode"], strict=True))
    assert previous == {2: 0, 3: 1, 4: 2, 5: 3, 6: -2}


endings = st.sampled_from(["on"] * 5 + ["terminated", "truncated", "discontinuity"])
streams = st.integers(0, 2)
calls = st.one_of(
    *[st.tuples(st.just("step"), streams, endings)] * 3,
    *[st.tuples(st.just("vector"), st.lists(st.none() | endings, min_size=3, max_size=3))] * 3,
    st.tuples(st.just("rows"), streams, st.lists(endings, min_size=1, max_size=3)),
    st.tuples(st.just("end"), streams),
    st.tuples(st.sampled_from(["flush", "rival"])),
)


class Program:
    """Makes each call on a store and on the model. The rival is a writer that only reserves ids."""

    def __init__(self, path, with_next_obs):
        self.store = dr.open(path, "a", flush_every=None)
        self.model, self.rivals = model.Table(None), []
        self._with_next_obs, self._tags, self._upcoming = with_next_obs, itertools.count(1), {}

    def step(self, stream, ending):
        tag = next(self._tags)
        obs = self._upcoming.pop(stream, float(tag))
        if ending == "on":
            self._upcoming[stream] = tag + 0.5
        next_obs = tag + 0.5 if self._with_next_obs else None
        return model.Step(
            tag, obs, next_obs, tag % 7, ending == "terminated", ending == "truncated"
        )

    def call(self, name, *arguments):
        if name == "step":
            self.store.add_step((step := self.step(*arguments)).row(), arguments[0])
            self.model.add([step], arguments[0])
        elif name == "vector":
            (turn,) = arguments
            steps = [self.step(i if end else "skip", end) for i, end in enumerate(turn)]
            self.store.add_vector_step(model.columns(steps), [end is None for end in turn])
            self.model.stage([(steps[i], i) for i, end in enumerate(turn) if end], None)
        elif name == "rows":
            steps = [self.step(arguments[0], ending) for ending in arguments[1]]
            self.store.add(model.columns(steps), arguments[0])
            self.model.add(steps, arguments[0])
        elif name == "end":
            self.store.end_episode(*arguments)
            self.model.end_episode(*arguments)
        elif name == "flush":
            self.store.flush()
        else:
            with dr.open(self.store.path, "a") as rival:
                rival.add_vector_step(model.columns([model.Step(0, 0, None, 0)]), [True])

    def check(self, sampler):
        """Compare what can be drawn, and give each new step a priority of its tag."""
        live = set(self.model.live)
        rows = [model.expected(dr.Transitions(n_step=2), s, live, with_next_obs=True) for s in live]
        expected = {row["tag"]: row for row in rows if row is not None}
        assert len(sampler) == len(expected)
        if not expected:
            return
        batch, by_tag = everything(sampler), {step.tag: step for step in live}
        for name in ("obs", "next_obs", "rewards", "discounts"):
            assert np.allclose(batch[name], [expected[tag][name] for tag in batch["tag"]]), name
        steps = [by_tag[tag] for tag in batch["tag"]]
        is_known = np.array([step.id is not None for step in steps])
        assert len(set((batch["weights"] * batch["tag"])[is_known].round(2))) <= 1
        for step, step_id, episode_id in zip(
            steps, batch["ids"], batch["episode_ids"], strict=True
        ):
            assert (step.id, step.episode.id) in itertools.product(
                (None, step_id), (None, episode_id)
            )
            step.id, step.episode.id = step_id, episode_id
        sampler.update_priorities(batch["ids"][~is_known], batch["tag"][~is_known])


@given(st.lists(calls, min_size=10, max_size=40), st.booleans(), st.sampled_from([1, 2, 5]))
def test_a_store_is_the_same_whether_or_not_it_was_read(program, with_next_obs, lane_length):
    folder = Path(tempfile.mkdtemp())
    with (
        mock.patch.multiple(
            "diskreplay.memtable.stage", _FIRST_LANE_LENGTH=lane_length, _SHORTEST_LANE=1
        ),
        mock.patch.multiple(
            "diskreplay.write.ids",
            FIRST_STEP_IDS=IdBlock(1),
            FIRST_EPISODE_IDS=IdBlock(1),
            FEWEST_STAGED_EPISODES=1,
        ),
        mock.patch("diskreplay.write.upkeep.COMMITS_PER_TURN", 1000),
    ):
        read, unread = (Program(folder / name, with_next_obs) for name in ("read", "unread"))
        selector, columns = dr.Prioritized(alpha=1, beta=1, eps=0), [*model.BLANK, "episode_ids"]
        sampler = dr.Sampler(read.store, dr.Transitions(n_step=2), selector, columns=columns)
        for call in [*program, ("flush",)]:
            unread.call(*call)
            read.call(*call)
            read.check(sampler)
        read.store.close()
        unread.store.close()
    stored = list(timeslices_in(folder / "read"))
    assert stored == list(timeslices_in(folder / "unread"))
    previous = {}
    for arrays in stored:
        previous |= zip(arrays["episode_id"], arrays["previous_episode"], strict=True)
    for episode in model.episodes_of(read.model.live):
        if episode.id is not None and (episode.previous is None or episode.previous.id is not None):
            assert previous[episode.id] == (episode.previous.id if episode.previous else -1)
    shutil.rmtree(folder)


def test_an_add_does_not_wait_for_a_batch_that_is_being_read_ahead(path):
    def held_decode(*arguments):
        if is_holding.is_set():
            is_decoding.set()
            assert may_go_on.wait(30)
        decode(*arguments)

    is_holding, is_decoding, may_go_on = (threading.Event() for _ in range(3))
    decode = NumberCodec.decode
    with (
        dr.open(path, "a", cache=0) as store,
        mock.patch.object(NumberCodec, "decode", held_decode),
    ):
        store.add_vector_step(vector_step(0))
        store.flush()
        batches = (sampler := dr.Sampler(store)).batches(64)
        next(batches)
        len(sampler)  # Waits until two more are ready.
        is_holding.set()
        next(batches)
        wait_until(is_decoding.is_set)
        add_single_steps(store, vector_step(1))
        store.flush()
        assert len(store) == 8
        may_go_on.set()
        # Two batches were asked for before the add, and however late they are read, lack it.
        assert [int(max(next(batches)["obs"] % 1000)) for _ in range(3)] == [0, 0, 1]


def test_episodes_are_deleted_beside_a_thread_that_never_stops_adding(store):
    def add():
        for t in itertools.count():
            if is_done.is_set():
                return
            store.add_vector_step(vector_step(t, length=5))

    is_done, thread = threading.Event(), threading.Thread(target=add)
    thread.start()
    try:
        wait_until(lambda: len(store) > 200)
        store.delete_episodes([1, 6])
    finally:
        is_done.set()
        thread.join()
    assert store.episodes()["id"][:6].tolist() == [0, 2, 3, 4, 5, 7]


@given(
    st.integers(1, 3),
    st.lists(
        st.tuples(st.integers(1, 12), st.sampled_from(["look", "draw", "flush"])), max_size=20
    ),
)
@example(1, [(7, "draw"), (5, "look"), (5, "draw"), (12, "draw")])
def test_priorities_follow_the_steps_however_many_stages_a_sampler_sits_out(envs, rounds):
    with (
        tempfile.TemporaryDirectory() as folder,
        dr.open(folder, "a", capacity=50 * envs, flush_every=None) as store,
    ):
        sampler, steps = dr.Sampler(store, selector=dr.Prioritized(), seed=0), itertools.count()
        for count, action in rounds:
            for t in itertools.islice(steps, count):
                store.add_vector_step(vector_step(t, envs, length=1000))
            if action == "draw":
                assert set(sampler.sample(5000)["ids"]) == set(sampler.ids())
            else:
                (store.episodes if action == "look" else store.flush)()


@pytest.mark.parametrize("capacity", [None, 100])
def test_staged_steps_of_an_episode_that_another_writer_deletes_begin_a_new_one(path, capacity):
    with dr.open(path, "a", capacity=capacity, flush_every=None) as store:
        add_single_steps(store, vector_step(0, envs=1))
        store.flush()
        store.add_episode({"obs": [100.0, 101.0], "terminateds": [True]})
        for t in (1, 2):
            add_single_steps(store, vector_step(t, envs=1))
        with dr.open(path, "a") as rival:
            rival.delete_episodes(rival.episodes()["id"])
        store.refresh()
        assert len(store) == 3
        add_single_steps(store, vector_step(3, envs=1))
        assert everything(dr.Sampler(store))["obs"].tolist() == [100, 1, 2, 3]
        assert store.episodes()["length"].tolist() == [1, 3]


@pytest.mark.parametrize("add", [dr.Store.add_vector_step, add_single_steps])
@pytest.mark.parametrize("selector", [dr.Uniform(), dr.Shuffled(), dr.Prioritized()], ids=repr)
def test_a_state_that_was_taken_before_the_flush_resumes_the_same_batches(path, add, selector):
    with dr.open(path, "a", flush_every=None) as store:
        sampler = dr.Sampler(store, selector=selector, seed=0)
        for t in range(50):
            add(store, vector_step(t))
        state, expected = sampler.state_dict(), sampler.sample(30)["obs"]
    with dr.open(path) as store:
        resumed = dr.Sampler(store, selector=selector)
        resumed.load_state_dict(state)
        assert resumed.sample(30)["obs"].tolist() == expected.tolist()


def test_a_rebuilt_index_gives_out_no_id_of_a_running_writers_lanes(store, path):
    store.add_episode({"obs": np.zeros(10, np.float32), "terminateds": np.zeros(10, bool)})
    store.flush()
    store.add_vector_step(vector_step(0, envs=8))
    shutil.rmtree(path / "index")
    dr.repair(path, apply=True)
    with dr.open(path, "a") as other:
        other.add_episode({"obs": np.zeros(2000, np.float32), "terminateds": np.zeros(2000, bool)})
    store.close()
    with dr.open(path) as reader:
        assert len(set(dr.Sampler(reader, dr.Windows(1)).ids())) == 2018


@pytest.mark.parametrize("later_steps", [0, 1, 2, 3, 4, 5])
def test_an_episode_is_ended_however_long_ago_its_last_step_was_staged(store, later_steps):
    store.add_vector_step(vector_step(0, 1024))
    for t in range(1, 1 + later_steps):
        store.add_vector_step(vector_step(t, 1024), skip=np.arange(1024) == 0)
    store.begin_episode({"is_second": True}, stream=0)
    store.add_vector_step(vector_step(1, 1024), skip=np.arange(1024) != 0)
    episodes = store.episodes()
    assert len(episodes["id"]) == 1025
    assert episodes["meta"][episodes["id"].argmax()] == {"is_second": True}
