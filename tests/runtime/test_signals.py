"""Real signals: `flush_on`, handlers that flush, forks beside threads, and the end of a program."""

import itertools
import signal
import textwrap
import threading

import pytest

import diskreplay as dr
from diskreplay.offline import Mixture
from tests.helpers import episode, extra, run_python, start_python, stored
from tests.sweeping import Sweep

ADD = """
import signal

def add(store, number):
    store.add_step({"obs": number, "next_obs": number + 1, "terminateds": False})

class Signalling:
    "A value that raises a signal in the middle of the add that converts it."
    def __init__(self, value, number=signal.SIGTERM):
        self.value, self.number = value, number
    def __add__(self, more):
        return self.value + more
    def __array__(self, *_, **__):
        signal.raise_signal(self.number)
        return np.array(self.value)
"""


def ending_of(code, path):
    """The exit code and the output of a program, and the steps that it left."""
    with start_python(ADD + textwrap.dedent(code), path) as process:
        output = process.stdout.read().split()
    with dr.open(path) as store:
        return process.returncode, output, sum(stored(store), [])  # noqa: RUF017


@pytest.mark.parametrize("rounds", [8, pytest.param(100, marks=pytest.mark.heavy)])
def test_a_loop_that_is_preempted_resumes_with_every_step(path, rounds):
    code = "from tests import preemption; preemption.main(sys.argv[1], int(sys.argv[2]))"
    steps, _ = map(int, run_python(code, path, rounds).split())
    assert steps > rounds


def test_the_process_dies_of_the_signal_after_flushing_all_its_stores(path, tmp_path):
    code = """
        options = dict(flush_every=None, flush_on=[signal.SIGUSR1, signal.SIGTERM])
        store, other = (dr.open(sys.argv[1] + end, "a", **options) for end in ("", "-other"))
        add(store, 0), add(other, 5), add(store.table("more"), 7)
        add(store, Signalling(1, signal.SIGUSR1))
    """
    assert ending_of(code, path) == (-signal.SIGUSR1, [], [0])
    assert len(dr.open(tmp_path / "store-other")) == len(dr.open(path, table="more")) == 1


def test_the_earlier_handler_runs_between_calls_and_comes_back_on_close(path):
    code = """
        def checkpoint(number, frame):
            print(len(dr.open(sys.argv[1])), len(sampler.sample(3)["ids"]), number)

        signal.signal(signal.SIGTERM, checkpoint)
        with dr.open(sys.argv[1], "a", flush_every=None, flush_on=[signal.SIGTERM]) as store:
            sampler = dr.Sampler(store)
            add(store, 0)
            add(store, Signalling(1))
            print("returned")
            signal.raise_signal(signal.SIGTERM)
        print(signal.getsignal(signal.SIGTERM) is checkpoint)
    """
    expected = ["2", "3", "15", "returned", "2", "3", "15", "True"]
    assert ending_of(code, path) == (0, expected, [0, 1])


def test_an_ignored_signal_only_flushes_and_ctrl_c_still_interrupts(path):
    code = """
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        store = dr.open(sys.argv[1], "a", flush_every=None, flush_on=(signal.SIGHUP, signal.SIGINT))
        add(store, 0)
        add(store, Signalling(1, signal.SIGHUP))
        print(len(dr.open(sys.argv[1])), flush=True)
        try:
            add(store, Signalling(2, signal.SIGINT))
        except KeyboardInterrupt:
            os._exit(3)
    """
    assert ending_of(code, path) == (3, ["1"], [0, 1])


def test_a_reader_saves_its_priorities(store, path):
    store.add_episode({"obs": [0, 1, 2], "rewards": [1, 1]})
    store.flush()
    code = """
        store = dr.open(sys.argv[1], flush_on=[signal.SIGTERM])
        sampler = dr.Sampler(store, selector=dr.Prioritized(name="run"))
        sampler.update_priorities(sampler.ids(), [3, 4])
        signal.raise_signal(signal.SIGTERM)
    """
    assert ending_of(code, path)[0] == -signal.SIGTERM
    assert dr.saved_priorities(store)["run"]["priorities"].tolist() == [3, 4]


def test_adds_of_other_threads_are_saved_and_a_child_just_dies(path):
    code = """
        import itertools, threading, warnings
        warnings.simplefilter("ignore")
        store = dr.open(sys.argv[1], "a", flush_on=[signal.SIGTERM])
        add(store, 0)
        if not os.fork():
            os._exit(signal.getsignal(signal.SIGTERM) != signal.SIG_DFL)
        print(os.wait()[1], flush=True)

        def collect():
            for number in itertools.count(1):
                add(store, number)
                os.write(1, b"%d " % number)

        threading.Thread(target=collect, daemon=True).start()
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)
    """
    status, (child, *returned), steps = ending_of(code, path)
    assert (status, child) == (-signal.SIGTERM, "0")
    assert steps == list(range(len(steps)))
    assert len(steps) > int(returned[-1])


def test_a_failed_flush_is_logged_and_the_signal_still_has_its_effect(path):
    code = """
        import errno, logging
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        store = dr.open(sys.argv[1], "a", flush_every=None, flush_on=[signal.SIGTERM])
        add(store, 0)
        def fail(*_):
            raise OSError(errno.EIO, "broken")
        os.link = fail
        signal.raise_signal(signal.SIGTERM)
    """
    status, output, steps = ending_of(code, path)
    assert (status, output[:4], steps) == (
        -signal.SIGTERM,
        ["diskreplay", "could", "not", "flush"],
        [],
    )


@pytest.mark.parametrize(
    ("flush_on", "message"),
    [
        (signal.SIGTERM, r"a list of signals, such as \[signal.SIGTERM\]"),
        ("SIGTERM", "a list of signals"),
        (["SIGTERM"], "got 'SIGTERM' in it"),
        ([999], "no signal 999"),
        ([signal.SIGTERM, signal.SIGKILL], "Nothing can be flushed on SIGKILL"),
    ],
)
def test_bad_signals_are_refused_before_anything_is_made(path, flush_on, message):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(dr.DiskReplayError, match=message):
        dr.open(path, "a", flush_on=flush_on)
    assert not path.exists()
    assert signal.getsignal(signal.SIGTERM) is before


def test_only_the_main_thread_can_ask_for_signals(path):
    def open_it():
        with pytest.raises(ValueError, match="only the main thread") as raised:
            dr.open(path, "a", flush_on=[signal.SIGTERM])
        errors.append(raised)

    errors = []
    (thread := threading.Thread(target=open_it)).start()
    thread.join()
    assert errors


def test_a_timer_that_flushes_in_a_tight_loop(path):
    code = """
        import random
        store = dr.open(sys.argv[1], "a", flush_every=0.01)
        sampler, returned, flushes = dr.Sampler(store, selector=dr.Prioritized(name="run")), 0, 0

        def flush(*_):
            global flushes
            store.flush(), sampler.flush()
            assert len(dr.open(sys.argv[1])) >= returned
            flushes += 1
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 0.003) * (flushes < 100))

        signal.signal(signal.SIGALRM, flush)
        flush()
        while flushes < 100:
            add(store, returned)
            returned += 1
            batch = sampler.sample(8)
            assert (batch["next_obs"] == batch["obs"] + 1).all()
            sampler.update_priorities(batch["ids"], batch["obs"])
            if returned % 7 == 0:
                store.flush()
        print(returned)
    """
    status, (returned,), steps = ending_of(code, path)
    assert (status, steps) == (0, list(range(int(returned))))


def test_a_handler_may_close_the_store_and_exit(path):
    code = """
        store = dr.open(sys.argv[1], "a", flush_every=None)
        signal.signal(signal.SIGTERM, lambda *_: (store.close(), os._exit(4)))
        add(store, 0)
        add(store, Signalling(1))
    """
    assert ending_of(code, path) == (4, [], [0])


@pytest.mark.parametrize("has_added", [True, False])
@pytest.mark.parametrize("runs_last", [True, False])
def test_an_exit_handler_can_add_and_draw_where_no_thread_can_be_started(
    path, runs_last, has_added
):
    code = f"""
        import atexit, multiprocessing.util, threading

        def last_words():
            threading.stack_size(1 << 60)  # No thread starts, as on Python 3.12 at exit.
            add(store, 1)
            sampler = dr.Sampler(store, selector=dr.Prioritized(name="run"))
            sampler.update_priorities(next(sampler.batches(1))["ids"], [5])

        store = dr.open(sys.argv[1], "a")
        if {has_added}:
            add(store, 0)
        atexit.register(last_words)
        if {runs_last}:
            atexit.register(multiprocessing.util._exit_function)
    """
    assert ending_of(code, path) == (0, [], [0, 1] if has_added else [1])
    assert 5 in dr.saved_priorities(dr.open(path))["run"]["priorities"]


def test_children_forked_beside_a_thread_that_reads_ahead_can_draw(store, path):
    store.add_episode({"obs": range(5001), "rewards": [1] * 5000})
    store.flush()
    code = """
        import threading, warnings
        warnings.simplefilter("ignore")
        sys.setswitchinterval(1e-5)
        sampler = dr.Sampler(dr.open(sys.argv[1], cache=9000))
        threading.Thread(target=lambda: all(sampler.batches(64)), daemon=True).start()
        for _ in range(60):
            if not os.fork():
                signal.alarm(60)
                batches = sampler.sample(64), next(sampler.batches(64))
                os._exit(not all((each["obs"] == each["ids"]).all() for each in batches))
            print(os.wait()[1], flush=True)
    """
    assert ending_of(code, path)[:2] == (0, ["0"] * 60)


@pytest.mark.parametrize("error", ["TimeoutError", "KeyboardInterrupt", "SystemExit"])
def test_a_handler_that_raises_during_the_flush_stops_neither_it_nor_the_signal(path, error):
    code = f"""
        import contextlib
        from diskreplay.write.pending import PendingWrites
        store = dr.open(sys.argv[1], "a", flush_every=None, flush_on=[signal.SIGTERM])
        add(store, 0)
        seal = PendingWrites.seal

        def raise_once(*_):
            PendingWrites.seal = seal
            raise {error}

        PendingWrites.seal = raise_once
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
    """
    assert ending_of(code, path) == (-signal.SIGTERM, [], [0])


def test_priorities_that_cannot_be_saved_do_not_hold_up_the_others(store, path):
    store.add_episode({"obs": [0, 1], "rewards": [1]})
    store.flush()
    code = """
        import logging, shutil
        logging.disable()
        store, away = dr.open(sys.argv[1], flush_on=[signal.SIGTERM]), sys.argv[1] + "-away"
        selectors = [dr.Prioritized(name=n, path=p) for n in "abcde" for p in (away, None)]
        samplers = [dr.Sampler(store, selector=each) for each in selectors]
        shutil.rmtree(away, ignore_errors=True)
        open(away, "w").close()
        for sampler in samplers:
            sampler.update_priorities([0], [3])
        signal.raise_signal(signal.SIGTERM)
    """
    assert ending_of(code, path)[0] == -signal.SIGTERM
    assert sorted(dr.saved_priorities(store)) == list("abcde")


def test_a_checkpoint_sees_only_flushed_steps_and_whole_calls(path):
    def mixture():
        return Mixture([dr.Sampler(store, selector=dr.Shuffled(), seed=seed) for seed in (0, 1)])

    def checkpoint(*_):
        assert len(store) == len(dr.open(path))
        states.append(drawing.state_dict())

    def signalling(point):
        return Sweep(point, lambda: signal.raise_signal(signal.SIGUSR1))

    states, before = [], signal.signal(signal.SIGUSR1, checkpoint)
    try:
        with dr.open(path, "a", flush_on=[signal.SIGUSR1]) as store:
            store.add_episode(episode(range(99)))
            drawing = mixture()
            whole = [drawing.state_dict(), drawing.sample(8) and drawing.state_dict()]
            for point in itertools.count(0, 15):
                drawing, sweep = mixture(), signalling(point)
                sweep.run(lambda: drawing.sample(8))  # noqa: B023
                if point and not sweep.has_fired:  # The call has fewer points.
                    break
                assert states.pop() in whole
            for point in range(0, 100, 20):
                signalling(point).run(lambda: store.add_episode(episode([0, 1])))
            assert len(states) == 5
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_signal_in_an_add_ends_the_process_while_another_thread_closes(path):
    code = """
        import faulthandler, threading, time
        from diskreplay.sampling.priorities.saver import PrioritySaver

        faulthandler.dump_traceback_later(60, exit=True)
        store = dr.open(sys.argv[1], "a", flush_every=None, flush_on=[signal.SIGTERM])
        add(store, 0)
        sampler = dr.Sampler(store, selector=dr.Prioritized(name="run"))
        has_flushed, is_adding = threading.Event(), threading.Event()
        PrioritySaver.finish = lambda self: (has_flushed.set(), is_adding.wait())

        class Slow(Signalling):
            def __array__(self, *_, **__):
                is_adding.set()
                time.sleep(0.2)  # For the other thread to reach its wait for this add.
                return super().__array__()

        threading.Thread(target=store.close).start()
        has_flushed.wait()
        add(store, Slow(1))
    """
    assert ending_of(code, path) == (-signal.SIGTERM, [], [0])


def test_sigterm_is_handled_by_default_only_for_writers_that_leave_it_alone(path):
    code = """
        import faulthandler, gc, weakref
        def is_handled(**options):
            with dr.open(sys.argv[1], **options):
                print(callable(signal.getsignal(signal.SIGTERM)), signal.getsignal(signal.SIGHUP))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # As under nohup.
        is_handled(mode="a"), is_handled(mode="a", flush_on=()), is_handled(mode="r")
        faulthandler.register(signal.SIGTERM), is_handled(mode="a")
        faulthandler.unregister(signal.SIGTERM)
        source = weakref.ref(dr.open(sys.argv[1], "a")._handle.store_reader)
        gc.collect()
        print(source(), flush=True)
        add(dr.open(sys.argv[1], "a"), 7)  # Its handle is dropped.
        gc.collect()
        signal.raise_signal(signal.SIGTERM)
    """
    output = ["True", "1", *["False", "1"] * 3, "None"]
    assert ending_of(code, path) == (-signal.SIGTERM, output, [7])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_of_collectors_keeps_every_step(path, tmp_path, method):
    (script := tmp_path / "collect.py").write_text(
        textwrap.dedent("""
        import multiprocessing, sys
        import diskreplay as dr

        def open_store(path):
            global store
            store = dr.open(path, "a")

        def collect(number):
            store.add_episode({"obs": [number] * 3})

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[2])
            with context.Pool(2, open_store, sys.argv[1:2]) as pool:
                pool.map(collect, range(8), 1)
        """)
    )
    run_python("os.execv(sys.executable, [sys.executable, *sys.argv[1:]])", script, path, method)
    assert sorted(stored(dr.open(path))) == [[number] * 3 for number in range(8)]


@pytest.mark.parametrize(
    ("stuck", "steps"),
    [
        ("hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)", [0]),
        pytest.param("sum(range(10**15))", [], marks=pytest.mark.heavy),  # It holds the GIL.
    ],
)
def test_a_process_that_is_stuck_in_c_code_still_dies(path, stuck, steps):
    extra("diskreplay.store.signal_relay")
    code = f"""
        import hashlib, subprocess
        store = dr.open(sys.argv[1], "a", flush_every=None)
        add(store, 0)
        subprocess.Popen(["sh", "-c", "sleep 0.3; kill $PPID"])
        {stuck}
    """
    status, _, kept = ending_of(code, path)
    assert (status, kept[: len(steps)]) == (-signal.SIGTERM, steps)


def test_a_flush_that_hangs_does_not_keep_the_process_alive(path):
    extra("diskreplay.store.signal_relay")
    code = """
        from diskreplay.store import watchdog
        watchdog._SECONDS_FOR_A_FLUSH = watchdog._SECONDS_FOR_THE_GIL = 1
        store = dr.open(sys.argv[1], "a")
        add(store, 0)
        os.link = lambda *_: time.sleep(1000)
        signal.raise_signal(signal.SIGTERM)
    """
    assert ending_of(code, path) == (-signal.SIGTERM, [], [])


def test_a_child_that_is_terminated_as_it_is_forked_dies_and_its_parent_does_not(path):
    extra("diskreplay.store.signal_relay")
    code = """
        import multiprocessing, warnings
        warnings.simplefilter("ignore")
        with dr.open(sys.argv[1], "a"):
            for _ in range(20):
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[9])
                child.start(), child.terminate(), child.join()
                print(child.exitcode)
    """
    assert ending_of(code, path) == (0, ["-15"] * 20, [])


def test_a_later_handler_that_calls_ours_decides_how_the_program_ends(path):
    code = """
        store = dr.open(sys.argv[1], "a", flush_every=None)
        add(store, 0)
        earlier = signal.signal(signal.SIGTERM, lambda *given: earlier(*given))
        signal.raise_signal(signal.SIGTERM)
        add(store, 1), store.flush()
        os._exit(3)
    """
    assert ending_of(code, path) == (3, [], [0, 1])


@pytest.mark.parametrize("returned", ["earlier", "signal.SIG_DFL"])
def test_a_signal_that_was_borrowed_is_handled_again(path, returned):
    extra("diskreplay.store.signal_relay")
    code = f"""
        import hashlib, subprocess
        store = dr.open(sys.argv[1], "a", flush_every=None)
        earlier = signal.signal(signal.SIGTERM, print)
        signal.signal(signal.SIGTERM, {returned})
        add(store, 0)
        subprocess.Popen(["sh", "-c", "sleep 0.1; kill $PPID"])
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
    """
    assert ending_of(code, path) == (-signal.SIGTERM, [], [0])


def test_a_handler_waits_for_a_call_that_itself_waits_for_another_thread(path):
    code = """
        import signal, threading, time
        signal.signal(signal.SIGUSR1, lambda *_: store.close())
        store = dr.open(sys.argv[1], "a", flush_on=[signal.SIGUSR1])
        store.add_step({"obs": 0, "terminateds": False})
        has_lock, main = threading.Event(), threading.get_ident()

        class Slow:
            "A value whose add holds the lock until the main thread has waited, and got a signal."
            def __array__(self, *_, **__):
                if not has_lock.is_set():
                    has_lock.set()
                    time.sleep(0.2)
                    signal.pthread_kill(main, signal.SIGUSR1)
                    time.sleep(0.1)
                return np.array(1)

        row = {"obs": Slow(), "terminateds": False}
        threading.Thread(target=store.add_step, args=(row,)).start()
        has_lock.wait()
        store.add_step({"obs": 2, "terminateds": False})
    """
    run_python(code, path)
    with dr.open(path) as store:
        assert stored(store) == [[0, 1, 2]]
