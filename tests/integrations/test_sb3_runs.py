"""Several runs of Stable-Baselines3 at one path: resuming, sharing, looking and going back."""

import contextlib
import copy
import gc
import json
import os
import pickle
import platform
import shutil
import threading
import zipfile
from unittest import mock

import pytest

import diskreplay as dr
from diskreplay.errors import OtherRunError
from tests.helpers import extra, files, start_python
from tests.integrations.test_sb3 import on_disk

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("default")]


def dqn(path, **options):
    kind = extra("stable_baselines3").DQN
    return kind("MlpPolicy", "CartPole-v1", buffer_size=9999, **on_disk(path, **options))


def loaded(folder, *, with_buffer=False, **options):
    env = extra("gymnasium").make("CartPole-v1")
    model = extra("stable_baselines3").DQN.load(folder / "model", env, **options)
    if with_buffer:
        model.load_replay_buffer(folder / "buffer")
    return model


def saved(model, folder):
    model.save(folder / "model")
    model.save_replay_buffer(folder / "buffer")
    return model


def more(model, steps, callback=None):
    model.learn(steps, callback, reset_num_timesteps=False).replay_buffer.flush()
    return model


def stored(path, **options):
    with dr.open(path, **options) as store:
        return len(store)


def on_another_host(path, **options):
    with mock.patch.object(platform, "node", return_value="another host"):
        return dqn(path, **options).learn(20)


def test_a_new_model_goes_on_with_anothers_steps_only_if_it_says_so(path, tmp_path):
    saved(dqn(path).learn(20), tmp_path).replay_buffer.close()
    before, second = files(path), dqn(path)
    for call in (second.learn, second.learn, second.replay_buffer.sample):
        with pytest.raises(OtherRunError, match="resume=True"):
            call(4)
    assert files(path) == before
    assert dqn(path, resume=True).learn(20).replay_buffer.size() == 40
    assert loaded(tmp_path).learn(20).replay_buffer.size() == 60
    assert dqn(path, table="other").learn(8).replay_buffer.size() == 8


def test_a_checkpoint_resumes_its_own_steps_wherever_they_are_and_no_others(path, tmp_path):
    saved(dqn(path).learn(20), tmp_path).replay_buffer.close()
    moved = path.rename(tmp_path / "moved")
    dqn(path).learn(8).replay_buffer.close()
    dqn(moved, table="other").learn(8).replay_buffer.close()
    for model in (
        loaded(tmp_path),
        loaded(tmp_path, **on_disk(moved, table="other")),
        dqn(path, shared=True),
    ):
        for call in (model.replay_buffer.sample, model.learn):
            with pytest.raises(OtherRunError, match="resume=True"):
                call(4)
    assert loaded(tmp_path, **on_disk(moved)).learn(4).replay_buffer.size() == 24


def test_an_untrained_checkpoint_resumes_only_the_model_that_was_saved(path, tmp_path):
    (original := dqn(path)).save(tmp_path / "model")
    loaded(tmp_path).learn(8).replay_buffer.close()
    with pytest.raises(OtherRunError, match="resume=True"):
        loaded(tmp_path).learn(4)
    shutil.rmtree(path)
    original.learn(8)
    assert [loaded(tmp_path).learn(4).replay_buffer.size() for _ in range(2)] == [12, 16]


def test_a_model_that_another_in_its_process_replaces_stops_at_once(path, tmp_path):
    first = more(saved(dqn(path, flush_every=None).learn(20), tmp_path), 20)
    second = more(loaded(tmp_path, with_buffer=True), 4)
    buffer = first.replay_buffer
    for call in (buffer.size, lambda: buffer.sample(1), lambda: first.learn(4)):
        with pytest.raises(OtherRunError, match="before-restore"):
            call()
    assert len(second.replay_buffer.store.tables) == 1
    assert (stored(path), stored(path, version="before-restore")) == (24, 40)


def test_copies_leave_an_open_buffer_alone_and_reset_can_be_undone(path):
    model = dqn(path).learn(20)
    twin, pickled = copy.deepcopy(model.replay_buffer), pickle.dumps(model.replay_buffer)
    more(model, 20)
    twin.reset()
    with pytest.raises(OtherRunError, match="would cut its steps"):
        pickle.loads(pickled).reset()
    assert (twin.size(), more(model, 4).replay_buffer.size()) == (0, 44)
    model.replay_buffer.reset()
    assert (stored(path), stored(path, version="before-restore")) == (0, 44)
    more(model, 8).replay_buffer.close()
    (bare := pickle.loads(pickled)).reset()
    assert (bare.size(), stored(path, version="before-restore")) == (0, 8)
    with pytest.raises(OtherRunError, match="is adding"):
        dqn(path, resume=True).learn(4)


def test_a_live_run_in_another_process_is_neither_joined_nor_cut(path, tmp_path):
    code = """
        from pathlib import Path
        from tests.integrations.test_sb3_runs import dqn, more, saved
        model = more(saved(dqn(sys.argv[1]).learn(20), Path(sys.argv[2])), 40)
        print(flush=True)
        time.sleep(600)
    """
    with start_python(code, path, tmp_path) as process:
        try:
            process.stdout.readline()
            before, old = files(path), loaded(tmp_path, with_buffer=True)
            assert (old.replay_buffer.size(), len(old.replay_buffer.sample(5).rewards)) == (20, 5)
            assert loaded(tmp_path).replay_buffer.size() == 60
            with pytest.raises(OtherRunError, match="would cut its steps"):
                old.learn(4)
            for model in (loaded(tmp_path), dqn(path, resume=True), dqn(path, shared=True)):
                with pytest.raises(OtherRunError, match=f"process {process.pid}.*shared=True"):
                    model.learn(4)
            assert files(path) == before
            shutil.copytree(path, tmp_path / "copy")
            with mock.patch("diskreplay.store.live_buffers._SILENT_SECONDS", 0):
                assert dqn(tmp_path / "copy", resume=True).learn(4).replay_buffer.size() == 64
        finally:
            process.kill()
    more(old, 4).replay_buffer.close()
    assert stored(path) == 24
    with dr.open(path, "a") as store:
        store.restore("before-restore")
        assert len(store) == 60


def test_going_back_cuts_a_collectors_steps_only_once_it_has_ended(path, tmp_path):
    saved(dqn(path).learn(20), tmp_path).replay_buffer.close()
    step = {"obs": [0.0] * 4, "next_obs": [0.0] * 4, "actions": [0], "rewards": 0.0}
    step |= {"terminateds": True, "truncateds": False}
    code = f"""
        with dr.open(sys.argv[1], "a") as store:
            store.add_step({step})
            store.flush()
            print(flush=True)
            time.sleep(600)
    """
    old = loaded(tmp_path, with_buffer=True)
    with start_python(code, path) as process:
        try:
            process.stdout.readline()
            before = files(path)
            with pytest.raises(OtherRunError, match=f"process {process.pid}.*would cut its steps"):
                old.learn(4)
            assert files(path) == before
        finally:
            process.kill()
    with dr.open(path, "a") as store:
        store.add_step(step)
        store.flush()
        with pytest.raises(OtherRunError, match=f"process {os.getpid()}"):
            old.learn(4)
    assert more(old, 4).replay_buffer.size() == 24


def test_a_callback_that_loads_an_old_buffer_changes_nothing(path, tmp_path):
    model, sizes = more(saved(dqn(path).learn(20), tmp_path), 20), set()

    def look(*_):
        sizes.add(pickle.loads((tmp_path / "buffer.pkl").read_bytes()).size())
        with pytest.raises(OtherRunError, match="would cut its steps"):
            loaded(tmp_path, with_buffer=True).learn(4)
        return True

    assert (more(model, 4, look).replay_buffer.size(), sizes, stored(path)) == (44, {20}, 44)


def test_a_loaded_buffer_is_refused_at_a_path_that_holds_another_store(path, tmp_path):
    saved(dqn(tmp_path / "first").learn(20), tmp_path)
    dqn(path).learn(8).replay_buffer.close()
    before, model = files(path), dqn(path)
    model.load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(OtherRunError, match="holds another store"):
        model.learn(4)
    assert files(path) == before


def test_a_closed_buffer_says_nothing_of_a_later_store_at_its_path(path, caplog):
    model = dqn(path).learn(8)
    model.replay_buffer.close()
    shutil.rmtree(path)
    dr.open(path, "a").close()
    del model
    gc.collect()
    assert not caplog.records


def test_a_branch_whose_path_was_looked_at_first_can_go_back_again(path, tmp_path):
    saved(dqn(tmp_path / "first").learn(20), tmp_path)
    for steps in (8, 4):
        (model := dqn(path)).replay_buffer.size()
        model.load_replay_buffer(tmp_path / "buffer")
        assert more(model, steps).replay_buffer.size() == stored(path) == 20 + steps


def test_a_model_without_a_path_changes_no_store_by_a_loaded_buffer(path, tmp_path):
    saved(dqn(path, table="run").learn(20), tmp_path).replay_buffer.close()
    before = files(path)
    for model in (dqn(None), extra("stable_baselines3").DQN("MlpPolicy", "CartPole-v1")):
        model.load_replay_buffer(tmp_path / "buffer")
        assert more(model, 4).replay_buffer.size() == 24
    assert files(path) == before


def test_a_model_that_was_saved_with_its_buffer_goes_on_at_its_path(path, tmp_path):
    (model := dqn(path).learn(20)).save(tmp_path / "model", include=["replay_buffer"])
    more(model, 20)
    more(loaded(tmp_path), 4)
    assert (stored(path), stored(path, version="before-restore")) == (24, 40)


def test_a_new_model_may_have_a_path_whose_store_was_removed(path):
    earlier = more(dqn(path), 8)
    shutil.rmtree(path)
    assert more(dqn(path), 4).replay_buffer.size() == 4 < earlier.num_timesteps


def test_shared_runs_train_on_each_others_steps(path):
    one, two = dqn(path, shared=True, follow=0), dqn(path, shared=True, follow=0)
    for model in (one, two, one):
        more(model, 8)
    assert one.replay_buffer.size() == two.replay_buffer.size() == 24


def test_a_run_that_was_taken_over_stops_and_keeps_its_last_steps_apart(path):
    paused = on_another_host(path, flush_every=None)
    paused.replay_buffer.flush()
    with pytest.raises(OtherRunError, match="resume=True"):
        dqn(path).learn(4)
    with (
        mock.patch("diskreplay.store.live_buffers._SILENT_SECONDS", 0),
        mock.patch.dict(
            "diskreplay.store.live_buffers._members_here", clear=True
        ),  # It is elsewhere.
    ):
        successor = more(dqn(path, resume=True), 8)
    paused.learn(4)
    with pytest.raises(dr.SchemaError, match="another run took their table over"):
        paused.replay_buffer.flush()
    for call in (paused.learn, paused.replay_buffer.sample):
        with pytest.raises(OtherRunError, match="has taken over"):
            call(4)
    store = more(successor, 4).replay_buffer.store
    assert [len(store.table(name)) for name in store.tables] == [32, 4]
    assert dr.verify(path)["ok"]


def test_a_run_on_another_host_that_keeps_committing_is_not_taken_over(path):
    elsewhere, is_over = on_another_host(path, flush_every=0.05), threading.Event()
    thread = threading.Thread(
        target=elsewhere.learn, args=(10**9, lambda *_: not is_over.wait(0.01))
    )
    with contextlib.ExitStack() as stack:
        thread.start()
        stack.callback(thread.join)
        stack.callback(is_over.set)
        with pytest.raises(OtherRunError, match="on another host"):
            dqn(path, resume=True).learn(4)
    more(elsewhere, 4)


def test_a_buffer_that_is_closed_or_dropped_holds_nobody_up(path):
    on_another_host(path).replay_buffer.store.close()
    gc.collect()
    with mock.patch("time.sleep", side_effect=AssertionError):
        assert dqn(path, resume=True).learn(4).replay_buffer.size() == 24
    gc.collect()
    assert stored(path) == 24


def test_a_relative_path_is_found_from_another_working_directory(tmp_path, monkeypatch):
    (first := tmp_path / "first").mkdir()
    monkeypatch.chdir(first)
    saved(dqn("replay").learn(20), tmp_path).replay_buffer.close()
    monkeypatch.chdir(tmp_path)
    with loaded(tmp_path).learn(4).replay_buffer.store as store:
        assert len(store) == 24
    branch = loaded(tmp_path, replay_buffer_kwargs={"path": "new"})
    assert branch.learn(4).replay_buffer.size() == 4
    moved = first.rename(tmp_path / "moved")
    with pytest.raises(dr.StoreNotFoundError, match="relative path 'replay'"):
        loaded(tmp_path).learn(4)
    assert not (tmp_path / "replay").exists()
    monkeypatch.chdir(moved)
    assert loaded(tmp_path).learn(4).replay_buffer.size() == 28


def test_a_run_on_s3_goes_back_and_its_checkpoints_hold_no_keys(url, tmp_path):
    keys = {
        name.lower(): os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    }
    more(saved(dqn(url, storage_options=keys).learn(20), tmp_path), 20).replay_buffer.close()
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        assert b"aws_secret" not in archive.read("data") + (tmp_path / "buffer.pkl").read_bytes()
    more(loaded(tmp_path, with_buffer=True), 4).replay_buffer.close()
    assert (stored(url), stored(url, version="before-restore")) == (24, 40)


def test_sigterm_at_any_moment_loses_no_step_while_another_process_looks(path, tmp_path):
    code = "from tests.integrations.preempted_dqn import main; main(*sys.argv[1:])"
    with start_python(code, path, tmp_path) as process:
        report = json.loads(process.stdout.read())
    assert process.returncode == 0
    assert len(report["steps"]) == 20
    assert report["steps"] == sorted(set(report["steps"]))
    assert report["looks"] >= 20
    assert dr.verify(path)["ok"]


@pytest.mark.parametrize("with_buffer", [False, True])
def test_a_checkpoint_starts_again_where_it_was_killed_before_its_next_one(
    path, tmp_path, with_buffer
):
    saved(dqn(path).learn(20), tmp_path).replay_buffer.close()
    options = on_disk(tmp_path / "new")
    more(loaded(tmp_path, with_buffer=with_buffer, **options), 8).replay_buffer.close()
    assert more(loaded(tmp_path, **options), 4).replay_buffer.size() == 12 + 20 * with_buffer


@pytest.mark.parametrize("with_buffer", [False, True])
def test_two_branches_of_one_checkpoint_are_two_runs(path, tmp_path, with_buffer):
    saved(dqn(path).learn(20), tmp_path).replay_buffer.close()
    places = [on_disk(tmp_path / name) for name in "bc"]
    branches = [more(loaded(tmp_path, with_buffer=with_buffer, **place), 8) for place in places]
    branches[0].save(tmp_path / "model")
    for branch in branches:
        branch.replay_buffer.close()
    with pytest.raises(OtherRunError, match="resume=True"):
        more(loaded(tmp_path, **places[1]), 4)
