"""What saving priorities costs, and what it survives."""

import base64
import contextlib
import errno
import gc
import itertools
import os
import random
import shutil
import sys
import time
import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.rllib import PrioritizedReplayBuffer, SampleBatch
from diskreplay.sampling.priorities import snapshot
from diskreplay.storage.locations import backend_for
from diskreplay.storage.posix import PosixBackend
from tests.format1 import stock_reader
from tests.helpers import ROOT, files, run_python, start_python, wait_until

RUN = dr.Prioritized(alpha=1, beta=1, eps=0, name="run")
FOLDER = "priorities/run/default"


@pytest.fixture(autouse=True)
def _no_background_saves():
    with mock.patch("diskreplay.sampling.priorities.saver._SHORTEST_PAUSE", 3600):
        yield


@pytest.fixture
def early_merges():
    with mock.patch("diskreplay.sampling.priorities.save_folder._FAN_IN", 3):
        yield


def steps(count, **more):
    flags = np.zeros(count, bool)
    obs = np.zeros(count, np.uint8)
    return {"obs": obs, "next_obs": obs, "terminateds": flags, "truncateds": flags, **more}


def fill(store, count):
    for start in range(0, count, 100_000):
        store.add_episode(steps(min(100_000, count - start)))
    store.flush()


def in_memory(sampler):
    """The exact priority of each drawable step, and the highest so far."""
    state = snapshot.decode(base64.b64decode(sampler.state_dict()["selector"]))
    ids = [first + n for first, count in zip(*state[1:3], strict=True) for n in range(count)]
    known = dict(zip(ids, state.values.tolist(), strict=True))
    return {step: known[step] for step in sampler.ids().tolist()}, state.highest


def on_disk(store, name="run"):
    saved = dr.saved_priorities(store)[name]
    return dict(zip(saved["ids"].tolist(), saved["priorities"].tolist(), strict=True))


def save_each(sampler, values):
    for step, value in enumerate(values):
        sampler.update_priorities([step], [value])
        sampler.flush()


@contextlib.contextmanager
def around(method, wrapper):
    """Call `wrapper(call)` in place of a backend's method, for the files of priorities."""
    real = getattr(PosixBackend, method)

    def patched(backend, name, *arguments):
        if name.endswith((".bin", ".merged")):
            return wrapper(lambda: real(backend, name, *arguments))
        return real(backend, name, *arguments)

    with mock.patch.object(PosixBackend, method, patched):
        yield


@contextlib.contextmanager
def counting_bytes():
    written, real = [], PosixBackend.create

    def create(backend, name, pieces):
        pieces = list(pieces)
        if name.startswith("priorities/"):
            written.append(sum(map(len, pieces)))
        return real(backend, name, pieces)

    with mock.patch.object(PosixBackend, "create", create):
        yield written


def measure(path, size, *, saves, per_save, runs=1, online=False, dtype=np.float64):
    """Update random steps. Returns the worst figures that any save or close left behind."""
    generator, updates = np.random.default_rng(0), 0
    worst = {"bytes written an update": 0, "files": 0, "bytes on disk a step": 0}

    def note(written):
        sizes = []
        for file in (path / FOLDER).iterdir():
            with contextlib.suppress(FileNotFoundError):
                sizes.append(file.stat().st_size)
        for name, now in zip(
            worst, (sum(written) / updates, len(sizes), sum(sizes) / size), strict=True
        ):
            worst[name] = max(worst[name], now)

    with dr.open(path, "a", capacity=size) as store, counting_bytes() as written:
        fill(store, size)
        for _ in range(runs):
            with dr.Sampler(store, selector=RUN) as sampler:
                ids = sampler.ids()
                for _ in range(saves):
                    if online:
                        store.add(steps(per_save // 4))
                        ids = sampler.ids()
                    chosen = generator.choice(ids, per_save)
                    sampler.update_priorities(chosen, generator.random(per_save, dtype))
                    sampler.flush()
                    updates += per_save
                    note(written)
                expected = sampler.state_dict()["selector"]
            note(written)
        started = time.process_time()
        reopened = dr.Sampler(store, selector=RUN)
        worst["CPU seconds to reopen"] = time.process_time() - started
        before, after = (
            snapshot.decode(base64.b64decode(state))
            for state in (expected, reopened.state_dict()["selector"])
        )
        assert np.array_equal(before.values[-size:], after.values[-size:])
    return worst


@pytest.mark.parametrize(
    "options",
    [
        {"saves": 100, "per_save": 256},
        {"saves": 30, "per_save": 2000, "online": True},
        {"saves": 1, "per_save": 32, "runs": 40},
    ],
    ids=["updates", "online", "short runs"],
)
def test_saving_costs_what_changed(path, options):
    worst = measure(path, 10_000, **options)
    assert worst["bytes written an update"] <= 4 * 12
    assert len(list((path / FOLDER).iterdir())) < 40
    assert sum(map(len, files(path / FOLDER).values())) < 25 * 10_000


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("size", [10**6, 10**7])
@pytest.mark.parametrize("load", ["fast", "float32", "online", "slow", "short runs"])
def test_saving_costs_what_changed_at_full_size(path, size, load):
    options = {
        "fast": {"saves": size // 5_000, "per_save": 25_000},
        "float32": {"saves": size // 5_000, "per_save": 25_000, "dtype": np.float32},
        "online": {"saves": 200, "per_save": size // 50, "online": True},
        "slow": {"saves": size // 160, "per_save": 256},
        "short runs": {"saves": 2, "per_save": 256, "runs": 60},
    }[load]
    worst = measure(path, size, **options)
    print(size, load, {name: round(value, 1) for name, value in worst.items()})
    assert worst["bytes written an update"] <= 4 * 12
    assert len(files(path / FOLDER)) <= 100
    assert sum(map(len, files(path / FOLDER).values())) < 20 * size


@pytest.mark.usefixtures("early_merges")
@pytest.mark.parametrize("has_column", [False, True])
def test_what_is_loaded_is_what_was_in_memory(path, has_column):
    chance = random.Random(0)

    def add(handle):
        count = chance.randint(1, 9)
        own = {"priorities": [chance.random() * 3 for _ in range(count)]} if has_column else {}
        handle.add(steps(count, **own), chance.randrange(3))

    with (
        mock.patch("diskreplay.read.catalog_updater.DEAD_STEPS_KEPT", 20),
        mock.patch("diskreplay.sampling.priorities.ring.FEWEST_FREED", 2),
        mock.patch("diskreplay.sampling.priorities.journal._SPARE_ROWS", 200),
        dr.open(path, "a", capacity=60, flush_every=None) as store,
        dr.open(path, "a", flush_every=None) as other,
    ):
        add(store)
        sampler = dr.Sampler(store, selector=RUN)
        state = sampler.state_dict()
        for turn in range(1, 180):
            for _ in range(chance.randrange(3)):
                add(store)
            ids = chance.choices(sampler.ids().tolist(), k=4)
            sampler.update_priorities(ids, [chance.random() * turn for _ in ids])
            if chance.random() < 0.3:
                sampler.flush()
                assert on_disk(store) == in_memory(sampler)[0]
            if turn % 17 == 0:
                add(other)
                other.flush()
                store.refresh()
            if turn % 31 == 0:
                state, older = sampler.state_dict(), state
                sampler.load_state_dict(older)
            if turn % 23 == 0:
                expected = in_memory(sampler)
                sampler.close()
                sampler = dr.Sampler(store, selector=RUN)
                assert in_memory(sampler) == expected
        sampler.close()
        by_the_manual = stock_reader.priorities_of(path, "run", "default")
        assert list(path.glob(f"{FOLDER}/*.merged"))
        assert len(by_the_manual) < 2 * 60
        for step, priority in on_disk(store).items():
            assert by_the_manual[step] == priority or (has_column and np.isnan(by_the_manual[step]))


def test_a_save_of_the_first_release_is_built_on_and_that_release_is_locked_out(tmp_path):
    path = shutil.copytree(ROOT / "tests/format1/released/store", tmp_path / "store")
    (old,) = path.glob("priorities/Run*/ring/*")
    with dr.open(path) as store:
        ring = store.table("ring")
        before = on_disk(ring, "Run 1")
        with dr.Sampler(ring, selector=dr.Prioritized(name="Run 1")) as sampler:
            sampler.update_priorities([min(before)], [0.5])
        assert on_disk(ring, "Run 1") == before | {min(before): 0.5}
    first, newest = sorted(old.parent.glob("*.bin"))
    assert first == old
    assert stock_reader.unsealed(newest.read_bytes().partition(b"\n")[0] + b"\n")["format"] == 2


KILLED = """
    from diskreplay.sampling.priorities import save_folder
    save_folder._FAN_IN = 3
    store = dr.open(sys.argv[1])
    sampler = dr.Sampler(store, selector=dr.Prioritized(name="run"))
    for turn in range(int(sys.argv[2]) + 1, 10**9):
        sampler.update_priorities(np.random.default_rng(turn).choice(500, 50), [turn] * 50)
        if turn % 2:
            sampler.flush()
            print(turn, flush=True)
"""


@pytest.mark.parametrize("kills", [2, pytest.param(100, marks=pytest.mark.soak)])
def test_after_a_kill_the_priorities_are_those_of_one_moment_since_the_last_flush(
    store, path, kills
):
    fill(store, 500)
    chance, expected, done = random.Random(0), np.ones(500), 1
    for _ in range(kills):
        with start_python(KILLED, path, done) as process:
            first = process.stdout.readline()
            time.sleep(chance.random() * 0.2)
            process.kill()
            flushed = int((first + process.stdout.read()).split()[-1])
        found = dr.saved_priorities(store)["run"]["priorities"]
        assert found.max() >= flushed
        for turn in range(done + 1, int(found.max()) + 1):
            expected[np.random.default_rng(turn).choice(500, 50)] = done = turn
        assert np.array_equal(found, expected)
    dr.Sampler(store, selector=RUN).close()
    assert len(files(path / FOLDER)) < 40


@contextlib.contextmanager
def at_call(number, action):
    """Run `action` at this call or return of a function, as a signal would. Yields if it did."""
    counter, has_run = itertools.count(), []

    def hook(frame, event, argument):
        if event == "c_call" and argument.__name__ == "__exit__":
            return  # CPython runs no handler between the body of a `with` and a C `__exit__`.
        if frame.f_globals["__name__"].startswith("diskreplay") and next(counter) == number:
            has_run.append(True)
            action()

    sys.setprofile(hook)
    try:
        yield has_run
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("stride", [29, pytest.param(1, marks=pytest.mark.soak)])
@pytest.mark.usefixtures("early_merges")
def test_a_flush_in_the_middle_of_any_call_saves_every_update_that_has_returned(
    store, path, stride
):
    fill(store, 10)
    sampler, returned, seen = dr.Sampler(store, selector=RUN), [], []

    def handler():
        sampler.flush()
        seen.append((dr.saved_priorities(reader)["run"]["priorities"][0], returned[-1]))

    def update():
        sampler.update_priorities([0], [len(returned)])
        returned.append(len(returned))

    with dr.open(path) as reader:
        for number in itertools.count(0, stride):
            update()
            with at_call(number, handler) as has_run:
                store.add(steps(1))
                sampler.sample(2)
                update()
                sampler.flush()
            if not has_run:
                break
    assert len(seen) > 300 / stride
    assert all(saved in (last, last + 1) for saved, last in seen)


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.soak)])
@pytest.mark.parametrize("call", ["update", "load"])
def test_after_ctrl_c_what_is_saved_is_what_is_in_memory(store, call, stride):
    def interrupt():
        raise KeyboardInterrupt

    fill(store, 4)
    sampler = dr.Sampler(store, selector=RUN)
    state, outcomes = sampler.state_dict(), set()
    for number in itertools.count(0, stride):
        sampler.update_priorities([0, 1], [2, 2])
        sampler.flush()
        with contextlib.suppress(KeyboardInterrupt), at_call(number, interrupt) as has_run:
            if call == "update":
                sampler.update_priorities([0, 1], [1, 1])
            else:
                sampler.load_state_dict(state)
        sampler.flush()
        assert on_disk(store) == in_memory(sampler)[0]
        if not has_run:
            break
        outcomes.add(tuple(on_disk(store).values()))
    assert outcomes == {(2, 2, 1, 1), (1, 1, 1, 1)}


def test_a_child_that_is_forked_in_the_middle_of_a_save_never_saves(store, path):
    fill(store, 2)
    code = """
        import threading
        from diskreplay.storage.posix import PosixBackend
        sampler = dr.Sampler(dr.open(sys.argv[1]), selector=dr.Prioritized(name="run"))
        create, has_begun, may_end = PosixBackend.create, threading.Event(), threading.Event()

        def slow(*arguments):
            has_begun.set()
            may_end.wait()
            return create(*arguments)

        PosixBackend.create = slow
        sampler.update_priorities([0], [5])
        threading.Thread(target=sampler.flush).start()
        has_begun.wait()
        if not os.fork():
            PosixBackend.create = create
            sampler.flush()
            sampler.close()
            sys.exit()
        print(os.wait()[1], os.listdir(sys.argv[2]))
        may_end.set()
    """
    assert run_python(code, path, path / FOLDER) == "0 []\n"
    assert on_disk(store) == {0: 5, 1: 1}


def fail(create):
    raise OSError(errno.EIO, "Input/output error")


def test_the_journal_stays_small_while_saves_fail(store):
    fill(store, 1000)
    sampler, generator = dr.Sampler(store, selector=RUN), np.random.default_rng(0)
    with (
        mock.patch("diskreplay.sampling.priorities.journal._SPARE_ROWS", 4000),
        around("create", fail),
    ):
        tracemalloc.start()
        for turn in range(200):
            sampler.update_priorities(generator.choice(1000, 1000), generator.random(1000))
            if turn % 50 == 0:
                with pytest.raises(OSError, match="still in memory"):
                    sampler.flush()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 200 * 1000 * 16 / 5
    sampler.flush()
    assert on_disk(store) == in_memory(sampler)[0]


def test_the_arrays_of_an_update_may_be_reused(store):
    fill(store, 2)
    ids, priorities = np.array([0]), np.array([5.0])
    with dr.Sampler(store, selector=RUN) as sampler:
        sampler.update_priorities(ids, priorities)
        ids[0], priorities[0] = 1, 7
    assert on_disk(store) == {0: 5, 1: 1}


def test_a_save_that_is_reported_as_taken_is_not_mistaken_for_another_runs(store):
    fill(store, 3)
    with around("create", lambda create: create() and False):
        save_each(dr.Sampler(store, selector=RUN), [2, 3, 4])
    assert on_disk(store) == {0: 2, 1: 3, 2: 4}


@pytest.mark.parametrize("lands", ["at once", "during the next save"])
def test_a_save_that_lands_after_its_error_hides_no_later_update(store, path, lands):
    fill(store, 2)
    sampler, late = dr.Sampler(store, selector=RUN), {}

    def lose_reply(create):
        create()
        if lands != "at once":
            late.update(files(path / FOLDER))
            next(iter(late)).unlink()
        raise TimeoutError(errno.ETIMEDOUT, "Connection timed out")

    def land_first(create):
        if late:
            file, data = late.popitem()
            file.write_bytes(data)
        return create()

    sampler.update_priorities([0], [2])
    with around("create", lose_reply), pytest.raises(OSError, match="still in memory"):
        sampler.flush()
    sampler.update_priorities([1], [3])
    with around("create", land_first):
        sampler.flush()
    assert on_disk(store) == {0: 2, 1: 3}


@pytest.mark.parametrize("harm", ["first missing", "middle missing", "misnamed", "foreign"])
def test_a_broken_series_of_saves_is_damage_which_repair_sets_aside(store, path, harm):
    fill(store, 3)
    for name in ("other", "run"):
        with dr.Sampler(store, selector=dr.Prioritized(name=name)) as sampler:
            save_each(sampler, [2, 3, 4])
    first, middle, last = sorted((path / FOLDER).iterdir())
    harmed = first if harm == "first missing" else middle
    harmed.unlink()
    if harm == "misnamed":
        shutil.copy(last, middle)
    elif harm == "foreign":
        shutil.copy(path / "priorities/other/default" / middle.name, middle)
    with pytest.raises(dr.CorruptionError, match=harmed.name):
        dr.Sampler(store, selector=RUN)
    assert not dr.verify(path)["ok"]
    dr.repair(path, apply=True)
    assert dr.verify(path)["ok"]
    assert dr.saved_priorities(store).keys() == {"other"}


@pytest.mark.usefixtures("early_merges")
@pytest.mark.parametrize("harm", ["all", "first", "last", "rot"])
def test_a_live_run_replaces_files_that_are_lost(store, path, harm):
    fill(store, 20)
    with dr.Sampler(store, selector=RUN) as sampler:
        save_each(sampler, [2, 3])
        first, last = sorted((path / FOLDER).iterdir())
        for file in {"all": [first, last], "first": [first], "last": [last], "rot": []}[harm]:
            file.unlink()
        if harm == "rot":  # The next merge notices.
            last.write_bytes(last.read_bytes()[:-1])
        for step in range(2, 20):
            sampler.update_priorities([step], [step + 2])
            sampler.flush()
    assert on_disk(store) == {step: step + 2 for step in range(20)}


@pytest.mark.usefixtures("early_merges")
def test_a_reader_copes_with_a_merge_of_the_files_that_it_has_listed(store, path):
    fill(store, 20)
    sampler = dr.Sampler(store, selector=RUN)
    save_each(sampler, [2, 3])
    listed, waiting = set(files(path / FOLDER)), [sampler]

    def merge_first(read):
        if waiting:
            with waiting.pop():
                save_each(sampler, range(20))
        return read()

    with dr.open(path) as reader, around("read", merge_first):
        assert on_disk(reader) == {step: step for step in range(20)}
    assert not listed & set(files(path / FOLDER))


@pytest.mark.usefixtures("early_merges")
def test_a_flush_does_not_wait_for_a_merge(store, path):
    fill(store, 20)
    stalled, released = [], []

    def stall(read):
        stalled.append(True)
        wait_until(lambda: released)
        return read()

    with dr.Sampler(store, selector=RUN) as sampler, around("read", stall):
        save_each(sampler, range(10))
        wait_until(lambda: stalled)
        save_each(sampler, range(20))
        assert len(os.listdir(path / FOLDER)) == 30
        released.append(True)
    assert on_disk(store) == {step: step for step in range(20)}


@pytest.mark.usefixtures("early_merges")
def test_a_merge_that_fails_loses_nothing_and_the_next_run_does_it(store, path, caplog):
    fill(store, 20)
    with around("read", fail), dr.Sampler(store, selector=RUN) as sampler:
        save_each(sampler, range(20))
    assert "Merging priorities" in caplog.text
    assert len(files(path / FOLDER)) == 20
    dr.Sampler(store, selector=RUN).close()
    assert len(files(path / FOLDER)) == 2
    assert on_disk(store) == {step: step for step in range(20)}


@pytest.mark.usefixtures("early_merges")
def test_runs_that_share_a_name_keep_each_others_updates_through_merges(path):
    chance, expected = random.Random(0), []
    buffers = [PrioritizedReplayBuffer(100, path=path)]
    for _ in range(10):
        buffers[0].add(SampleBatch({"obs": np.zeros(1)}), 1)
        expected.append(1)
    buffers[0].flush()
    buffers += [PrioritizedReplayBuffer(path=path) for _ in range(2)]
    for turn in range(2, 40):
        buffer, index = chance.choice(buffers), chance.randrange(10)
        buffer.update_priorities([index], [50 - turn])
        buffer.flush()
        expected[index] = 50 - turn
    for buffer in buffers:
        buffer.close()
    with PrioritizedReplayBuffer(path=path) as buffer:
        state = buffer.get_state()
    assert (state["priorities"].tolist(), state["max_priority"]) == (expected, 48)
    assert len(files(path / "priorities")) < 15


@pytest.mark.usefixtures("early_merges")
def test_saves_are_merged_in_a_place_of_their_own(location, tmp_path):
    selector = dr.Prioritized(name="run", path=location)
    with dr.open(tmp_path / "steps", "a") as store:
        fill(store, 20)
        with dr.Sampler(store, selector=selector) as sampler:
            save_each(sampler, range(20))
        assert in_memory(dr.Sampler(store, selector=selector)) == (dict(enumerate(range(20))), 19)
    assert len(backend_for(location).list("run/default")) < 10


def test_background_saves_follow_one_another(store):
    fill(store, 1)
    with (
        mock.patch("diskreplay.sampling.priorities.saver._SHORTEST_PAUSE", 0.01),
        dr.Sampler(store, selector=RUN) as sampler,
    ):
        for priority in (2, 3, 4):
            sampler.update_priorities([0], [priority])
            wait_until(
                lambda due={0: priority}: dr.saved_priorities(store) and on_disk(store) == due
            )


def test_a_closed_saver_lets_go_of_the_priorities(store):
    fill(store, 2)
    sampler = dr.Sampler(store, selector=RUN)
    sampler.update_priorities([0], [2])
    saver, priorities = (
        sampler._batcher.selector_state.saver,
        weakref.ref(sampler._batcher.selector_state.priorities),
    )
    sampler.close()
    del sampler
    gc.collect()
    assert priorities() is None
    saver.flush()
