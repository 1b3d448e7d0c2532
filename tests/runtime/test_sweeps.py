"""An interrupt, a flush or a fork at every point of every call that an online loop makes."""

import contextlib
import itertools
import os
import shutil
import signal
import warnings

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.errors import ReentryError
from diskreplay.rllib import LocalReplayBuffer, MultiAgentBatch, SegmentationBuffer
from tests.sweeping import Sweep, interrupt

CAPACITY = 60
# Wide enough for chunks of four rows, so that every read crosses chunks.
WIDTH = 150


def frames(numbers):
    return np.float32(numbers)[:, None].repeat(WIDTH, 1)


class Loop:
    """A full table with two writers. Step number n has obs n, and leads to obs n + 2.

    So the even and the odd steps are each one stream's. `added` has those whose add has returned.
    """

    def __init__(self, path):
        self.path, self.added, self.adding = path, [], []
        self.priorities, self.updating = {}, {}
        self.ids_by_number = {}
        self._numbers = itertools.count(1)
        self.store = dr.open(path, "a", capacity=CAPACITY, flush_every=None, cache=9000)
        self.rival = dr.open(path, "a", flush_every=None)
        self.selector = dr.Prioritized(alpha=1, beta=1, eps=0, name="run")
        self.sampler = dr.Sampler(self.store, dr.Transitions(), self.selector, seed=0)

    def fill(self):
        for _ in range(2):
            self.add_episode(CAPACITY // 2)
            self.store.flush()
        self.update()
        self.sampler.sample(99)

    def columns(self, count):
        self.adding = numbers = np.array(list(itertools.islice(self._numbers, count)))
        flags = np.zeros(count, bool)
        return {"obs": frames(numbers), "next_obs": frames(numbers + 2), "terminateds": flags}

    def returned(self, ids=None):
        if ids is not None:
            self.ids_by_number |= zip(self.adding.tolist(), np.ravel(ids).tolist(), strict=True)
        self.added, self.adding = [*self.added, *self.adding], []

    def add_step(self):
        row = {name: rows[0] for name, rows in self.columns(1).items()}
        self.returned(self.store.add_step(row, f"stream {self.adding[0] % 2}"))

    def add_steps(self):
        for _ in range(6):
            self.add_step()

    def add_vector_step(self):
        self.returned(self.store.add_vector_step(self.columns(2)))

    def add_rows(self):
        self.returned(self.store.add(self.columns(3), 7))

    def add_episode(self, count=3, handle=None):
        (handle or self.store).add_episode(self.columns(count))
        self.returned()

    def rival_commits(self):
        """Before this handle's buffered steps, which so have to move."""
        buffered = self.added[-6:]
        self.add_episode(CAPACITY // 2, self.rival)
        self.rival.flush()
        self.added = [number for number in self.added if number not in buffered] + buffered

    def sample(self):
        check_batch(self.sampler.sample(20))

    def update(self):
        ids = self.sampler.ids()[-9:]
        self.updating = dict(zip(ids.tolist(), (ids % 7 + len(self.added)).tolist(), strict=True))
        self.sampler.update_priorities(ids, list(self.updating.values()))
        self.priorities, self.updating = self.priorities | self.updating, {}

    def save(self):
        self.store.flush()
        self.sampler.flush()

    def check(self, store, sampler=None):
        """It has the newest steps once each; those of a call that did not return, all or none."""
        sampler = sampler or dr.Sampler(store)
        found = check_batch(sampler.get(sampler.ids())) if len(sampler) else []
        options = [self.added[-CAPACITY:], [*self.added, *self.adding][-CAPACITY:]]
        assert sorted(found) in map(sorted, options)
        assert len(store) == len(found)
        ids = sampler.ids().tolist()
        assert list(map(self.ids_by_number.get, found, ids)) == ids
        return found

    def check_priorities(self, found):
        options = [self.priorities, self.priorities | self.updating]
        assert any(all(found[n] == each[n] for n in each.keys() & found.keys()) for each in options)

    def check_disk(self):
        with dr.open(self.path) as store:
            self.check(store)
            saved = dr.saved_priorities(store).get("run", {"ids": [], "priorities": []})
        assert "run" in os.listdir(self.path / "priorities")
        assert len(saved["ids"]) or not self.priorities
        self.check_priorities(dict(zip(saved["ids"], saved["priorities"], strict=True)))

    def check_everything(self):
        if self.sampler is not None:
            self.store.refresh()
            if self.check(self.store, self.sampler):
                self.check_against_a_new_sampler()
        self.store.close()
        self.rival.close()
        self.check_disk()
        assert dr.verify(self.path)["ok"]

    def check_against_a_new_sampler(self):
        twin = dr.Sampler(self.store, selector=dr.Prioritized(alpha=1, beta=1, eps=0))
        twin.load_state_dict(self.sampler.state_dict())
        ours, theirs = self.sampler.sample(200), twin.sample(200)
        check_batch(ours)
        assert np.array_equal(ours["ids"], theirs["ids"])
        assert np.array_equal(ours["weights"], theirs["weights"])


def check_batch(batch):
    numbers = batch["obs"][:, 0]
    assert np.array_equal(batch["obs"], frames(numbers))
    assert np.array_equal(batch["next_obs"], frames(numbers + 2))
    return numbers.astype(int).tolist()


def close(loop):
    loop.sampler = None
    loop.store.close()


def read_ahead(loop):
    for batch in itertools.islice(loop.sampler.batches(9), 2):
        check_batch(batch)


def refresh_and_sample(loop):
    loop.store.refresh()
    loop.sample()


def flush_only(loop):
    loop.store.flush()


# What comes before the call that is swept, and that call.
CALLS = {
    "the first add": ([], Loop.add_step),
    "add_step": ([Loop.fill, Loop.add_steps], Loop.add_step),
    "add_vector_step": ([Loop.fill, Loop.add_steps], Loop.add_vector_step),
    "add": ([Loop.fill, Loop.add_steps], Loop.add_rows),
    "add_episode": ([Loop.fill, Loop.add_steps], Loop.add_episode),
    "sample after adds": ([Loop.fill, Loop.add_steps], Loop.sample),
    "sample after a commit": ([Loop.fill, Loop.add_steps, Loop.sample, flush_only], Loop.sample),
    "update": ([Loop.fill, Loop.add_steps, Loop.sample], Loop.update),
    "flush": ([Loop.fill, Loop.add_steps, Loop.update, Loop.add_step], Loop.save),
    "refresh": ([Loop.fill, Loop.add_steps, Loop.update, Loop.rival_commits], refresh_and_sample),
    "batches": ([Loop.fill, Loop.add_steps], read_ahead),
    "close": ([Loop.fill, Loop.add_steps], close),
}
# Every how many points are tried, and whether those are lines. A point costs some 50 ms.
DEPTHS = [
    pytest.param(101, False, id="a few calls"),
    pytest.param(29, False, id="some calls", marks=pytest.mark.heavy),
    pytest.param(1, False, id="each call", marks=pytest.mark.soak),
    pytest.param(1, True, id="each line", marks=pytest.mark.soak),
]


def loops(folder, call, every):
    """A fresh loop for each point of the call, until the caller breaks."""
    before, action = CALLS[call]
    for point in itertools.count(len(call) % every, every):
        loop = Loop(folder / "store")
        for step in before:
            step(loop)
        yield point, loop, lambda loop=loop: action(loop)
        shutil.rmtree(loop.path)


def run_interrupted(sweep, action):
    """The interrupt must come out as itself, and not as an error that a loop would swallow."""
    try:
        sweep.run(action)
    except KeyboardInterrupt:
        return
    assert not sweep.has_fired or sweep.was_dropped


@pytest.mark.parametrize(("every", "lines"), DEPTHS)
@pytest.mark.parametrize("call", CALLS)
def test_an_interrupt_leaves_each_call_done_or_undone(tmp_path, call, every, lines):
    for point, loop, action in loops(tmp_path, call, every):
        sweep = Sweep(point, interrupt, lines=lines)
        run_interrupted(sweep, action)
        loop.check_everything()
        if not sweep.has_fired:
            break
    assert point > 10


@pytest.mark.parametrize(("every", "lines"), DEPTHS)
@pytest.mark.parametrize("call", CALLS)
def test_a_flush_in_the_middle_of_a_call_keeps_its_promise(tmp_path, call, every, lines):
    def flush():
        if loop.sampler is None:
            with contextlib.suppress(ValueError):  # Once it is closed, it says so.
                loop.store.flush()
        else:
            loop.save()
            loop.check_disk()

    for point, loop, action in loops(tmp_path, call, every):
        sweep = Sweep(point, flush, lines=lines)
        sweep.run(action)
        loop.check_everything()
        if not sweep.has_fired:
            break
    assert point > 10


@pytest.mark.parametrize(("every", "lines"), DEPTHS)
@pytest.mark.parametrize("call", ["add_step", "add_episode", "sample after adds", "flush"])
def test_other_calls_in_the_middle_of_one_work_or_are_refused(tmp_path, call, every, lines):
    def add_sample_and_close():
        adding, refused = loop.adding, contextlib.suppress(ReentryError)
        loop.add_step()
        loop.adding = adding
        with refused:
            loop.sample()
        loop.store.close()
        loop.check_disk()

    for point, loop, action in loops(tmp_path, call, every):
        sweep = Sweep(point, add_sample_and_close, lines=lines)
        try:
            sweep.run(action)
        except ValueError as error:
            assert "closed" in str(error)  # noqa: PT017
        if not sweep.has_fired:
            break
        assert "closed" in repr(loop.store)
        loop.sampler = None
        loop.check_everything()
    loop.check_everything()
    assert point > 10


@pytest.mark.parametrize(("every", "lines"), [DEPTHS[0], DEPTHS[2]])
@pytest.mark.parametrize("call", ["add_episode", "sample after a commit", "flush", "batches"])
def test_a_child_that_is_forked_in_a_call_reads_and_commits_nothing(tmp_path, call, every, lines):
    parent = os.getpid()

    def fork():
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child:
            assert os.waitpid(child, 0)[1] == 0
            return
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)

    for point, loop, action in loops(tmp_path, call, every):
        sweep, status = Sweep(point, fork, lines=lines), 1
        try:
            try:
                sweep.run(action)
            except dr.DiskReplayError:
                if os.getpid() == parent:
                    raise
            if os.getpid() != parent:
                sampler = dr.Sampler(loop.store)
                assert set(check_batch(sampler.get(sampler.ids()))) <= set(loop.added)
                loop.store.close()
                status = 0
        finally:
            if os.getpid() != parent:
                os._exit(status)
        loop.check_everything()
        if not sweep.has_fired:
            break
    assert point > 10


# These calls are several times as long, so their points are further apart, unless all are tried.
def pair(number):
    rows = {"obs": frames([number]), "rewards": [1.0]}
    return MultiAgentBatch({"a": rows, "b": rows}, 1)


@pytest.mark.heavy
@pytest.mark.parametrize(("every", "lines"), DEPTHS)
@pytest.mark.parametrize("event", ["interrupt", "flush"])
def test_an_rllib_buffer_keeps_its_policies_and_counts_together(tmp_path, event, every, lines):
    def turn():
        buffer.add_batch(pair(3))
        indexes = buffer.replay()["a"]["batch_indexes"]
        buffer.update_priorities({"a": (indexes, np.full(len(indexes), 2.0))})

    def held(buffer):
        a, b = ([item["obs"][0, 0] for item in each] for each in buffer.replay_buffers.values())
        assert a == b
        assert buffer.num_added == buffer.stats()["policy_b"]["added_count"] == a[-1]
        assert set(buffer.replay()["b"]["obs"].flat) <= set(a)
        return a

    for point in itertools.count(0, 4 * every - 3):
        path = tmp_path / str(point)
        with LocalReplayBuffer(learning_starts=0, capacity=2, path=path) as buffer:
            buffer.add_batch(pair(1))
            buffer.flush()
            buffer.add_batch(pair(2))
            sweep = Sweep(point, interrupt if event == "interrupt" else buffer.flush, lines=lines)
            run_interrupted(sweep, turn) if event == "interrupt" else sweep.run(turn)
            found = held(buffer)
            assert found == [2, 3] or (found, event) == ([1, 2], "interrupt")
        with LocalReplayBuffer(learning_starts=0, path=path) as buffer:
            assert held(buffer) == found
        shutil.rmtree(path)
        if not sweep.has_fired:
            break
    assert point > 10


@pytest.mark.parametrize(("every", "lines"), DEPTHS)
def test_an_interrupt_joins_no_fragment_twice(tmp_path, every, lines):
    def fragment(numbers, *, ends):
        flags = [False] * (len(numbers) - 1) + [ends]
        return {"obs": numbers, "actions": numbers, "rewards": numbers, "terminateds": flags}

    for point in itertools.count(0, 4 * every - 3):
        with SegmentationBuffer(path=tmp_path / "store") as buffer:
            buffer.add(fragment([1, 2], ends=False))
            sweep = Sweep(point, interrupt, lines=lines)
            run_interrupted(sweep, lambda buffer=buffer: buffer.add(fragment([3], ends=True)))
            buffer.add(fragment([4], ends=True))
            found = [each["obs"].tolist() for each in buffer]
            assert found in ([[1, 2, 3], [4]], [[1, 2, 4]])
        shutil.rmtree(tmp_path / "store")
        if not sweep.has_fired:
            break
    assert point > 10
