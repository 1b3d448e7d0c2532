"""No step is dropped when its table changes before it is flushed."""

import subprocess
import tracemalloc

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.errors import SetAsideError
from tests.helpers import episode, everything, rows, start_python, stored, wait_until


def double(columns):
    return 2 * columns["obs"]


def set_aside(store):
    """Return a handle on each table of set-aside steps."""
    store.refresh()
    return [store.table(name) for name in store.tables if ".set-aside-" in name]


@pytest.fixture
def collector(store, path):
    """Another handle, whose open episode has two flushed steps."""
    with dr.open(path, "a", flush_every=None) as opened:
        opened.begin_episode({"task": "push"})
        opened.add(rows([0, 1, 2]))
        opened.flush()
        store.refresh()
        yield opened


@pytest.mark.parametrize("has_noticed", [False, True])
@pytest.mark.parametrize("change", ["delete", "restore", "restore to before the episode"])
def test_steps_that_continue_what_is_gone_begin_an_episode(store, path, change, has_noticed):
    with dr.open(path, "a", flush_every=None) as collector:
        store.tag("restore to before the episode")
        collector.begin_episode({"task": "push"})
        collector.add(rows([0, 1]))
        collector.tag("restore")
        collector.add(rows([1, 2]))
        collector.flush()
        sampler = dr.Sampler(collector, dr.Transitions(n_step=9, gamma=1), extras=["timesteps"])
        collector.add(rows([2, 3], [10]))
        collector.add_episode(episode([50, 51]))
        collector.add_step({name: values[0] for name, values in rows([3, 4], [20]).items()})
        len(sampler)
        store.delete_episodes([0]) if change == "delete" else store.restore(change)
        collector.refresh() if has_noticed else collector.flush()
        collector.add(rows([4, 5], [40], end="terminateds"))
        batch = everything(sampler)
    before = [[0]] if change == "restore" else []
    assert batch["rewards"].tolist()[len(before) :] == [70, 1, 60, 40]
    assert batch["timesteps"].tolist()[len(before) :] == [0, 0, 1, 2]
    store.refresh()
    assert stored(store) == [*before, [2, 3, 4], [50]]
    assert store.episodes()["return"].tolist()[-2:] == [70, 1]
    assert store.episodes()["meta"].tolist()[-2:] == [{"task": "push"}, {}]
    assert dr.verify(path)["ok"]


@pytest.mark.parametrize("name", ["x", "rewards"])
def test_steps_that_lack_a_new_value_go_to_a_table_that_is_named(store, collector, path, name):
    collector.add(rows([2, 3]))
    collector.add_episode(episode([20, 21]))
    collector.table("other").add_episode(episode([1, 2]))
    store.add_column(name, double, replace=name == "rewards")
    with pytest.raises(SetAsideError, match=f"2 steps .* column '{name}'") as raised:
        collector.flush()
    collector.add(rows([3, 4], **{name: np.float32([6])}))
    collector.flush()
    (aside,) = set_aside(store)
    assert repr(store.tables[1]) in str(raised.value)
    assert (stored(aside), stored(aside, "next_obs")) == ([[2], [20]], [[3], [21]])
    assert stored(store, name) == [[0, 2], [6]]
    assert store.episodes()["meta"].tolist() == [{"task": "push"}] * 2
    assert len(store.table("other")) == 1
    assert dr.verify(path)["ok"]


@pytest.mark.parametrize("is_own_change", [False, True])
@pytest.mark.parametrize("name", ["x", "rewards"])
def test_an_open_episode_goes_on_after_a_change_of_columns(store, collector, name, is_own_change):
    (collector if is_own_change else store).add_column(name, double, replace=name == "rewards")
    collector.add(rows([2, 3], end="terminateds", **{name: np.float32([4])}))
    collector.flush()
    assert (set_aside(store), stored(store, name)) == ([], [[0, 2, 4]])
    assert store.episodes()["return"].tolist() == [6 if name == "rewards" else 3]


@pytest.mark.parametrize(("x", "lengths"), [(1, [2]), (9, [1, 1])])
def test_a_reset_is_still_seen_after_obs_has_got_a_part(store, x, lengths):
    store.add_step({"obs": {"x": 0}, "next_obs": {"x": 1}, "terminateds": False})
    store.add_column("obs/y", lambda _: [0.5, 1.5])
    step = {"obs": {"x": x, "y": 1.5}, "next_obs": {"x": 2, "y": 2.5}, "terminateds": False}
    store.add_step(step)
    assert store.episodes()["length"].tolist() == lengths


@pytest.mark.parametrize(("is_ended", "meta"), [(False, {"task": "push"}), (True, {})])
def test_an_episode_that_is_gone_hands_on_its_meta_unless_it_is_ended(collector, is_ended, meta):
    collector.delete_episodes([0])
    if is_ended:
        collector.end_episode()
    collector.add(rows([2, 3]))
    assert collector.episodes()["meta"].tolist() == [meta]


def test_a_table_that_a_restore_has_removed_comes_back_with_its_capacity(store, path):
    store.tag("empty")
    with dr.open(path, "a", capacity=7, flush_every=None) as collector:
        collector.add_episode(episode([0, 1]))
        collector.flush()
        collector.add_episode(episode([5, 6]))
        store.restore("empty")
    store.refresh()
    assert (stored(store), store.capacity) == ([[5]], 7)


def test_setting_aside_in_the_background_is_logged_and_raised(store, path, caplog):
    store.add_episode(episode([0, 1]))
    store.flush()
    late = dr.open(path, "a", flush_every=0.01)
    with late._handle.session.writer.lock._lock:  # So that the flush comes after the change.
        late.add_episode(episode([30, 31]))
        store.add_column("x", double)
    wait_until(lambda: "stored in table 'default.set-aside-" in caplog.text)
    with pytest.raises(SetAsideError, match="This call added nothing"):
        late.add_episode(episode([40, 41], x=[0]))
    late.close()
    assert stored(*set_aside(store)) == [[30]]


def test_setting_aside_at_exit_says_where(store, path):
    code = """
        with dr.open(sys.argv[1], "a") as curator:
            curator.add_episode({"obs": [0]})
            curator.flush()
            dr.open(sys.argv[1], "a").add_episode({"obs": [1, 2]})
            curator.add_column("x", lambda columns: columns["obs"])
    """
    with start_python(code, path, stderr=subprocess.PIPE) as process:
        errors = process.communicate()[1]
    assert stored(*set_aside(store)) == [[1, 2]]
    assert (process.returncode, store.tables[1] in errors, "lost" in errors) == (0, True, False)


def test_a_flush_at_exit_that_fails_gives_the_status_1(path):
    code = """
        import atexit, resource, signal
        atexit.register(print, "other handlers run")
        dr.open(sys.argv[1], "a").add_episode({"obs": [1, 2]})
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    """
    with start_python(code, path, stderr=subprocess.PIPE) as process:
        output, errors = process.communicate()
    assert (process.returncode, output) == (1, "other handlers run\n")
    assert "could not flush at exit" in errors


@pytest.mark.parametrize("add", ["add", "add_step"])
def test_streams_that_never_go_on_keep_no_observation(path, add):
    def step(stream, obs):
        row = {"obs": np.full(50_000, obs, np.uint8), "terminateds": np.False_}
        row["next_obs"] = row["obs"] + 1
        row = row if add == "add_step" else {name: values[None] for name, values in row.items()}
        getattr(store, add)(row, stream)

    with dr.open(path, "a", capacity=10, flush_every=None) as store:
        tracemalloc.start()
        for stream in range(400):
            step(stream, 0)
            if stream % 50 == 49:
                store.flush()
        kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/tails.py")])
        tracemalloc.stop()
        assert sum(trace.size for trace in kept.traces) < 1_500_000  # Of 20 MB.
        step(0, 1)
        step(1, 5)
        assert store.episodes()["evicted"].tolist()[-2:] == [1, 0]


def test_an_end_that_is_not_flushed_stays_in_its_table(store, collector):
    collector.end_episode()
    store.add_column("x", double)
    collector.flush()
    assert (set_aside(store), store.episodes()["finished"].tolist()) == ([], [True])


def test_a_table_that_its_own_restore_has_removed_keeps_its_capacity(store, path):
    store.tag("empty")
    with dr.open(path, "a", capacity=2) as run:
        run.add_episode(episode([0, 1]))
        run.restore("empty")
        run.add(rows([0, 1, 2, 3]))
        assert (len(run), run.capacity) == (2, 2)


def test_a_store_that_the_program_has_deleted_does_not_fail_its_exit(path):
    code = """
        import shutil
        dr.open(sys.argv[1], "a").add_episode({"obs": [1, 2]})
        shutil.rmtree(sys.argv[1])
    """
    with start_python(code, path, stderr=subprocess.PIPE) as process:
        assert "There is no store" in process.communicate()[1]
    assert process.returncode == 0


def test_a_capacity_that_another_handle_has_lifted_stays_lifted(store, path):
    store.resize(2)
    with dr.open(path, "a") as other:
        store.resize(None)
        other.refresh()
        other.add(rows([0, 1, 2, 3]))
        assert (len(other), other.capacity) == (3, None)
