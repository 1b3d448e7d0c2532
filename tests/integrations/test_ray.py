"""Actors and Ray Data, on a real local Ray."""

import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import diskreplay as dr
from diskreplay._util import nested
from diskreplay.store.store import handle_of
from diskreplay.write.appender import EpisodePart
from faults.episodes import check_store, episode
from servers import local
from tests.helpers import ROOT, files, rows, run_python, unavailable, wait_until
from tests.test_docs import program

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.xdist_group("ray"),
    # Ray's own: it leaves files open, and recommends expressions over functions.
    pytest.mark.filterwarnings(
        "ignore::ResourceWarning",
        "ignore::pytest.PytestUnraisableExceptionWarning",
        "ignore:Use 'expr'",
        "ignore:::ray.*",
    ),
]


@pytest.fixture(scope="module")
def ray():
    if importlib.util.find_spec("ray") is None:
        unavailable("`make test-all` installs Ray")
    with local.ray_cluster(cpus=2) as found:
        # Workers cannot import the tests.
        found.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        yield found


@pytest.fixture
def data(ray):
    return importlib.import_module("diskreplay.integrations.ray")


@pytest.fixture
def actors(ray):
    return importlib.import_module("diskreplay.rllib").ReplayActor


def fill(path, numbers, **options):
    with dr.open(path, "a", **options) as store:
        for number in numbers:
            store.add_episode(episode(number), {"number": number})
            store.flush()


def kill_and_await(ray, actor, number):
    pid = ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))
    os.kill(pid, number)
    wait_until(lambda: not psutil.pid_exists(pid))
    ray.get(actor.get_host.options(max_task_retries=-1).remote())


@pytest.mark.parametrize("has_path", [True, False])
def test_a_killed_actor_comes_back_with_its_flushed_steps_and_priorities(
    ray, actors, path, has_path
):
    actor = actors.remote(2, 0, 100, 64, 1.0, path=str(path) if has_path else None)
    actor.add_batch.remote({"obs": np.arange(60)})
    errors = np.where(np.arange(10, 60) == 33, 1e9, 1e-3)
    actor.update_priorities.remote({"default_policy": (np.arange(10, 60), errors)})
    ray.get(actor.flush.remote())
    kill_and_await(ray, actor, signal.SIGKILL if has_path else signal.SIGTERM)
    batch = ray.get(actor.replay.remote())["default_policy"]
    assert batch["obs"].tolist() == batch["batch_indexes"].tolist() == [33] * 64
    ray.get(
        actor.update_priorities.remote({"default_policy": (batch["batch_indexes"], batch["obs"])})
    )
    state = ray.get(actor.get_state.remote())
    items = state["replay_buffers"]["default_policy"]["_storage"]
    assert (state["num_added"], sorted(each["obs"][0] for each in items)) == (60, [*range(10, 60)])
    other = actors.remote(2, 0, 100, 64, 1.0)
    ray.get(other.set_state.remote(state))
    assert ray.get(other.stats.remote())["policy_default_policy"]["num_entries"] == 50
    ray.get(actor.close.remote())
    if tuple(map(int, ray.__version__.split(".")[:2])) < (2, 54):
        other.__ray_terminate__.remote()  # It would be killed when its last handle goes.
    else:
        del other
    wait_until(lambda: not list(Path(os.environ["TMPDIR"]).glob("diskreplay-actor-*")))
    if has_path:  # Arguments that are left out take their stored values.
        assert ray.get(actors.remote(path=str(path)).get_state.remote())["num_added"] == 60


def test_the_next_actor_removes_the_temporary_store_of_one_that_was_killed(ray, actors):
    def folder_of(actor):
        return Path(ray.get(actor.__ray_call__.remote(lambda buffer: buffer.path)))

    alive, killed = actors.remote(), actors.remote()
    kept, left = folder_of(alive), folder_of(killed)
    ray.kill(killed)
    with pytest.raises(ray.exceptions.RayActorError):
        wait_until(lambda: not folder_of(killed))
    ray.get(actors.remote().close.remote())
    assert (kept.exists(), left.exists()) == (True, False)
    ray.get(alive.close.remote())


def test_a_copy_through_ray_data_is_exact(data, store, path, tmp_path):
    for number, count in enumerate([3, 1, 3, 5]):
        obs = {"a": np.full((count + 1, 2), number, np.uint8), "b": (np.arange(count + 1.0) / 3,)}
        infos = [{"t": t} if t else {} for t in range(count)]
        columns = {"half": np.ones((count, 1), np.float16), "text": ["é\0"] * count, "infos": infos}
        flags = {"terminateds": np.arange(count) == count - 1}
        store.add_episode({"obs": obs, **columns, **flags}, {"seed": [number]})
    store.add({"obs": nested.rows_of(obs, slice(5)), **columns, "terminateds": [False] * 5})
    store.flush()
    dataset = data.read_episodes(path, override_num_blocks=3).map(lambda row: row)
    assert data.write_episodes(dataset, tmp_path / "copy") == {"episodes": 5, "steps": 17}

    def whole(opened):
        listed = opened.episodes()
        return sorted(
            repr(
                (meta, finished, nested.mapped(lambda a: (a.dtype, a.tolist()), opened.episode(n)))
            )
            for n, meta, finished in zip(*map(listed.get, ("id", "meta", "finished")), strict=True)
        )

    with dr.open(tmp_path / "copy") as copy:
        assert whole(copy) == whole(store)
    assert list((tmp_path / "copy/staging").iterdir()) == []


def test_a_differing_next_obs_is_copied_without_a_final_one(data, store, path, tmp_path):
    writer = handle_of(store).writer()  # As an import of a log adds them.
    writer.add_episode({"obs": [0, 1], "next_obs": [50, 2]}, None, EpisodePart(0, is_last=False))
    writer.add_episode({"obs": [2]}, None, EpisodePart(0, is_last=True))
    store.flush()
    written = data.write_episodes(data.read_episodes(path), tmp_path / "copy")
    assert written == {"episodes": 1, "steps": 3}
    with dr.open(tmp_path / "copy") as copy:
        sampler = dr.Sampler(copy)
        assert sampler.get(sampler.ids())["next_obs"].tolist() == [50, 2]
        assert copy.episodes()["finished"].tolist() == [True]


def test_a_dataset_does_not_move_on_to_replaced_values(data, store, path):
    for number in range(2):
        store.add_episode({"obs": [number], "rewards": [1]})
        store.flush()
    dataset = data.read_episodes(path)
    store.add_column("rewards", lambda own: 2 * own["rewards"], replace=True)
    dr.compact(path)
    dr.gc(path, grace=0)
    with pytest.raises(Exception, match="other columns"):
        dataset.take_all()


def test_a_dataset_stays_at_its_version_through_adds_merges_and_collection(data, store, path):
    for number in range(6):
        store.add(rows(range(10 * number, 10 * number + 4)), stream=number)
        store.flush()
    dataset = data.read_episodes(path, columns=["next_obs"], override_num_blocks=3)
    store.add(rows([3, 4, 5], end="terminateds"), stream=0)
    store.add(rows([7, 8]), stream=9)
    store.flush()
    dr.compact(path)
    assert len(dr.gc(path, grace=0)["files"]) == 7
    blocks = list(dataset.iter_batches(batch_size=None))
    found = sorted(
        (r["obs"].tolist(), r["next_obs"].tolist(), r["finished"]) for r in dataset.take_all()
    )
    assert found == [([n, n + 1, n + 2], [n + 1, n + 2, n + 3], False) for n in range(0, 60, 10)]
    assert [len(block["obs"]) for block in blocks] == [2, 2, 2]
    assert "rewards" not in blocks[0]

    store.tag("kept")
    tagged = data.read_episodes(path, version="kept")
    store.resize(len(store) - 1)
    dr.compact(path)
    dr.gc(path, grace=0)
    assert sum(len(row["obs"]) for row in tagged.iter_rows()) == 21
    with pytest.raises(Exception, match=r"Episode 0 .* evicted or deleted.*Tag"):
        dataset.take_all()
    store.close()
    shutil.rmtree(path)
    with dr.open(path, "a") as other:
        other.add(rows(range(50, 60)))
    with pytest.raises(Exception, match="now holds another store"):
        dataset.take_all()


def test_tasks_that_die_after_writing_add_nothing_twice(data, path, tmp_path):
    fill(source := tmp_path / "source", range(24))
    fill(path, [100])
    (marks := tmp_path / "marks").mkdir()

    def die_once_after_writing(row):
        from diskreplay.store import transaction

        real = transaction.__dict__.setdefault("real_prepared", transaction.prepared)
        mark = marks / str(row["episode_id"])

        def staged(*arguments):
            transaction.prepared, found = real, real(*arguments)
            if not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return found

        transaction.prepared = staged
        return json.loads(row["meta"])["number"] % 3 > 0

    dataset = data.read_episodes(source, override_num_blocks=3).filter(die_once_after_writing)
    assert data.write_episodes(dataset, path)["episodes"] == 16
    assert len(list(marks.iterdir())) == 3
    with dr.open(path) as store:
        assert check_store(store, []) == {100, *(n for n in range(24) if n % 3)}
    assert files(path / "staging") == {}
    assert dr.verify(path)["ok"]


def test_a_dataset_with_a_bad_row_adds_nothing(ray, data, path):
    fill(path, [1])
    good, bad = episode(2), episode(3) | {"wide": np.zeros((4, 3))}
    with pytest.raises(Exception, match=r"one whole episode.*'wide' has shape"):
        data.write_episodes(ray.data.from_items([good, good, bad], override_num_blocks=3), path)
    with pytest.raises(TypeError, match=r"ray\.data\.Dataset"):
        data.write_episodes([good], path)
    with pytest.raises(dr.SchemaError, match="no column 'typo'"):
        data.read_episodes(path, columns=["typo"])
    with dr.open(path) as store:
        assert check_store(store, []) == {1}


def test_lists_keep_their_dtype_and_empty_datasets_work(ray, data, path):
    import pyarrow

    dr.open(path, "a").close()
    assert data.write_episodes(data.read_episodes(path), path) == {"episodes": 0, "steps": 0}
    table = pyarrow.table(
        {"obs": [[[0.1], [0.2]], [[0.3]]], "meta": [{"a": 1}, {"b": 2}], "finished": [None, False]}
    )
    data.write_episodes(ray.data.from_arrow(table), path)
    with dr.open(path) as store:
        assert store.episode(0)["obs"].tolist() == [[0.1], [0.2]]
        assert store.episodes()["meta"].tolist() == [{"a": 1}, {"b": 2}]
        assert store.episodes()["finished"].tolist() == [True, False]


def test_tasks_get_the_storage_options(data, url, endpoint, tmp_path):
    options = {"endpoint_url": endpoint, "cache_dir": tmp_path / "cache", **local.KEYS}
    fill(url, range(5))
    dataset = data.read_episodes(url, override_num_blocks=2, storage_options=options)
    data.write_episodes(dataset, f"{url}-copy", storage_options=options)
    with dr.open(f"{url}-copy") as store:
        assert check_store(store, []) == set(range(5))
    assert b"testsecret" not in dataset.serialize_lineage()
    logs = Path(os.environ["HOME"], "ray/session_latest/logs")
    assert [file for file, text in files(logs).items() if b"testsecret" in text] == []


def test_the_apex_example_goes_on_where_it_stopped(ray, path):
    command = [sys.executable, ROOT / "docs/examples/apex.py", path, "100"]
    first, second = (
        json.loads(re.search(r"hold (.*) steps", subprocess.check_output(command, text=True))[1])
        for _ in range(2)
    )
    assert 250 <= first[0] < second[0]
    assert 250 <= first[1] < second[1]


def test_the_manual(ray):
    with tempfile.TemporaryDirectory() as folder:
        run_python(f"os.chdir(sys.argv[1])\n{program(ROOT / 'docs/ray.md')}", folder)
        assert dr.verify(Path(folder) / "good")["ok"]


def test_ray_listens_only_on_loopback(ray):
    addresses = {
        connection.laddr.ip.removeprefix("::ffff:")
        for child in psutil.Process().children(recursive=True)
        if child.name() in ("gcs_server", "raylet")
        for connection in child.net_connections()
    }
    assert addresses == {"127.0.0.1"}
