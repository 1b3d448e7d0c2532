"""An overlay's file: its name, its size, its upkeep, and what kills and damage do to it."""

import os
import shutil
import signal
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import diskreplay as dr
from diskreplay.sampling.stored_steps import StoredSteps
from diskreplay_cli.main import main
from tests.helpers import episode, everything, files, run_python, start_python
from tests.sampling.overlay.common import (
    add_steps,
    latents,
    live_ids,
    rows_on_disk,
    seen,
    values_file,
)


def fill(store, name="run", path=None):
    """Give each live step its `latents`, and close the overlay."""
    ids = live_ids(store)
    with dr.Overlay(store, name, path) as overlay:
        overlay.update(ids, {"z": latents(ids)})


def assert_filled(store, name="run", path=None):
    with dr.Overlay(store, name, path) as overlay:
        assert np.array_equal(seen(store, overlay), latents(live_ids(store)))


def test_names_and_tables_have_values_of_their_own(path, store):
    add_steps(store, 10)
    add_steps(other := store.table("other"), 10)
    fill(store, name := "../Run/\0é")
    assert values_file(path.parent).is_relative_to(path / "overlays")
    assert_filled(store, name)
    for table, other_name in ((store, name.lower()), (other, name)):
        assert "z" not in dr.Sampler(table, overlay=dr.Overlay(table, other_name)).sample(1)
    first = dr.Overlay(store, name)
    with pytest.raises(ValueError, match="A live run has the overlay"):
        dr.Overlay(store, name)
    first.update([0], {"z": latents([0])})


def test_an_unnamed_overlay_has_no_file_to_leave(path, store):
    ids = add_steps(store, 10)
    before, overlay = sorted(path.rglob("*")), dr.Overlay(store)
    overlay.update(ids, {"z": latents(ids)})
    assert sorted(path.rglob("*")) == before


@pytest.mark.parametrize("flushes", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_the_size_follows_the_live_steps(path, flushes):
    with dr.open(path, "a", capacity=60, flush_every=None) as store:
        overlay = dr.Overlay(store, "run")
        for _ in range(12):
            for _ in range(10):  # Each stream has a lane of ids, and leaves the rest of it unused.
                store.add_vector_step({"obs": np.zeros(4), "terminateds": np.zeros(4, bool)})
            if flushes:
                store.flush()
            ids = live_ids(store)
            overlay.update(ids, {"z": latents(ids)})
            assert rows_on_disk(path) < 2 * 60
        assert values_file(path).stat().st_size < latents(range(6 * 60)).nbytes
        assert np.array_equal(seen(store, overlay), latents(ids))


def test_a_flush_makes_no_pass_over_the_table(store, monkeypatch):
    ids, overlay = add_steps(store, 100), dr.Overlay(store, "run")
    overlay.update(ids, {"z": latents(ids)})
    add_steps(store, 10)
    with monkeypatch.context() as patch:
        patch.delattr(StoredSteps, "live_steps")
        overlay.flush()


def test_gc_frees_deleted_steps_unless_a_tag_or_a_live_run_may_need_them(path, store):
    add_steps(store, 100)
    fill(store)
    store.tag("all")
    store.delete_episodes(store.episodes()["id"][1::2])
    dr.gc(path)
    assert rows_on_disk(path) > 100
    with dr.open(path) as reader, dr.Overlay(reader, "run"):
        store.untag("all")
        dr.gc(path)
        assert rows_on_disk(path) > 100
    assert 50 < rows_on_disk(path) < 60  # The run has freed them at its close.
    store.delete_episodes(store.episodes()["id"][1:])
    expected = dr.freeable(path)["gc_bytes"]
    assert dr.gc(path, dry_run=True)["bytes"] == expected > latents(range(35)).nbytes
    assert dr.gc(path)["bytes"] == expected
    assert rows_on_disk(path) < 15
    assert dr.freeable(path)["gc_bytes"] == 0
    assert_filled(store)


def test_a_handle_at_an_old_version_keeps_the_values_of_later_steps(path, store):
    add_steps(store, 20)
    store.flush()
    with dr.open(path, version=store.version) as old:
        add_steps(store, 20)
        fill(store)
        store.delete_episodes(store.episodes()["id"][:1])
        fill(old)
        assert_filled(old)
    assert_filled(store)


def test_values_outlast_a_restore_and_its_undo(store):
    store.resize(20)
    add_steps(store, 20)
    fill(store)
    store.tag("early")
    add_steps(store, 20)
    fill(store)
    for tag in ("early", "before-restore"):
        store.restore(tag)
        assert_filled(store)


def test_a_path_is_refused_for_another_store_and_a_diverged_copy(tmp_path, path, store):
    outside = tmp_path / "outside"
    add_steps(store, 20)
    fill(store, path=outside)
    dr.copy(path, tmp_path / "part", episodes=store.episodes()["id"][:1])
    with dr.open(tmp_path / "part") as part:
        assert_filled(part, path=outside)
    assert_filled(store, path=outside)  # The partial copy has freed nothing.
    store.close()
    with dr.open(path, "a") as source:
        add_steps(source, 10)
        fill(source, path=outside)
    for folder, message in (("part", "a copy of this store"), ("other", "another store")):
        with dr.open(tmp_path / folder, "a") as other:
            for _ in range(2):  # Before it has given out the same ids, and after.
                with pytest.raises(ValueError, match=f"holds values for {message}"):
                    dr.Overlay(other, "run", outside)
                add_steps(other, 10)
    with pytest.raises(ValueError, match="path must be a folder"):
        dr.Overlay(dr.open(path), path="s3://bucket/overlays")


def test_gc_and_copy_leave_the_overlay_of_a_diverged_store_alone(tmp_path, path, store):
    add_steps(store, 10)
    store.close()
    shutil.copytree(path, backup := tmp_path / "backup")
    for folder in (path, backup):
        with dr.open(folder, "a") as each:
            add_steps(each, 20 if folder == path else 10)
    with dr.open(path) as original:
        fill(original)
    shutil.move(path / "overlays", backup / "overlays")
    with pytest.raises(ValueError, match=r"a copy of this store.*Nothing was copied"):
        dr.copy(backup, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
    assert not list((tmp_path / "copy").rglob("values.bin"))
    dr.gc(backup)
    with dr.open(path) as original:
        assert_filled(original, path=backup / "overlays")


def test_copy_takes_the_rows_of_the_copied_steps_and_columns(tmp_path, path, store):
    add_steps(store, 50)
    fill(store)
    dr.Overlay(store, "run").update(live_ids(store), {"rewards": np.zeros(50)})
    target = tmp_path / "copy"
    dr.copy(path, target, episodes=store.episodes()["id"][[1, 3]], columns=["obs"])
    assert 20 < rows_on_disk(target) < 25
    with dr.open(target, "a") as copy:
        assert_filled(copy)
        assert "rewards" not in dr.Sampler(copy, overlay=dr.Overlay(copy, "run")).sample(1)


def test_info_lists_overlays(path, store):
    add_steps(store, 100)
    fill(store)
    lines = CliRunner().invoke(main, ["info", str(path)]).output.splitlines()
    (row,) = [line.split() for line in lines if "run" in line.split()]
    assert row[:3] == ["run", "default", "z"]
    assert 820 < float(row[3]) < 850


def test_overlays_count_in_the_capacity_check(path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    with dr.open(path, "a", capacity=200_000) as store:
        ids, overlay = add_steps(store, 10), dr.Overlay(store, "run")
        before = files(path / "overlays")
        with pytest.raises(dr.CapacityError, match=r"overlays of .* about 1\.6 GB of disk"):
            overlay.update(ids, {"z": latents(ids)})
        assert files(path / "overlays") == before
        store.resize(100_000)
        with pytest.warns(dr.CapacityWarning, match=r"820\.4 MB of disk"):
            overlay.update(ids, {"z": latents(ids)})
        with pytest.raises(dr.CapacityError, match="overlays of"):
            store.resize(200_000)
        overlay.close()
        store.resize(200_000)
        with pytest.raises(dr.CapacityError, match="overlays of"):
            dr.Overlay(store, "run")


def test_a_torn_row_and_another_steps_row_read_as_the_default(path, store):
    ids = add_steps(store, 10)
    fill(store)
    data = bytearray(values_file(path).read_bytes())
    first, second, third, fourth = (data.index(latents(step).tobytes()) for step in range(4))
    size = second - first
    data[first + 100] ^= 1
    data[second:third] = data[third:fourth]
    # Here only the sector with the step's own id is new.
    data[third : fourth - 12] = data[fourth : fourth + size - 12]
    data[fourth - 4 : fourth] = data[fourth + size - 4 : fourth + size]
    values_file(path).write_bytes(data)
    assert np.array_equal(seen(store, dr.Overlay(store, "run")), latents(ids) * (ids > 2)[:, None])


def test_damage_to_the_header_is_an_error_that_repair_clears(path, store):
    add_steps(store, 10)
    fill(store)
    file = values_file(path)
    sound = file.read_bytes()
    header = sound.rindex(b'"block_length"')
    flipped = [sound[:at] + b"\xff" + sound[at + 1 :] for at in (0, 24, 39, 50, header)]
    for data in (b"", sound[:5000], sound[:-1], *flipped):
        file.write_bytes(data)
        with pytest.raises(dr.CorruptionError, match=r"values\.bin is damaged"):
            dr.Overlay(store, "run")
    dr.gc(path)
    assert [each["file"] for each in dr.verify(path)["damage"]] == [str(file.relative_to(path))]
    dr.repair(path, apply=True)
    store.refresh()
    fill(store)


@pytest.mark.parametrize("closes_store", [False, True])
def test_an_overlay_closes_although_its_store_cannot_be_read(tmp_path, path, store, closes_store):
    ids = add_steps(store, 10)
    store.close()
    reader = dr.open(path, follow=1e-9)
    overlay = dr.Overlay(reader, "run", tmp_path / "outside")
    overlay.update(ids, {"z": latents(ids)})
    path.rename(moved := tmp_path / "moved")
    overlay.flush()
    (reader if closes_store else overlay).close()
    with dr.open(moved) as again:
        assert_filled(again, path=tmp_path / "outside")


def test_a_file_that_is_cut_short_in_use_is_an_error(path):
    store = dr.open(path, "a")
    ids, overlay = add_steps(store, 10), dr.Overlay(store, "run")
    overlay.update(ids, {"z": latents(ids)})
    sampler, file = dr.Sampler(store, overlay=overlay), values_file(path)
    os.truncate(file, 20_000)
    for call in (lambda: everything(sampler), lambda: overlay.update(ids, {"z": latents(ids)})):
        with pytest.raises(dr.CorruptionError, match="cut short"):
            call()
    assert file.stat().st_size == 20_000
    store.close()


@pytest.mark.heavy
def test_a_store_on_s3_needs_a_path(tmp_path, path, store, url):
    with dr.open(url, "a") as remote:
        add_steps(remote, 10)
        for name in (None, "run"):
            with pytest.raises(ValueError, match="Pass path="):
                dr.Overlay(remote, name)
        fill(remote, path=tmp_path / "local")
        assert_filled(remote, path=tmp_path / "local")
    add_steps(store, 10)
    fill(store)
    with pytest.raises(ValueError, match=r"cannot hold it.*Nothing was copied"):
        dr.copy(path, url + "-copy")
    with pytest.raises(dr.StoreNotFoundError):
        dr.open(url + "-copy")
    store.close()
    shutil.move(path / "overlays", tmp_path / "moved")
    dr.copy(path, url + "-copy")
    with dr.open(url + "-copy") as remote:
        assert_filled(remote, path=tmp_path / "moved")


@pytest.mark.heavy
def test_a_write_that_does_not_fit_is_an_error_and_can_be_repeated(path, store):
    store.add_episode(episode(range(101)))
    store.flush()
    code = """
        import resource
        store = dr.open(sys.argv[1])
        overlay, rows = dr.Overlay(store, "run"), np.ones((100, 2048))
        overlay.update([0], {"z": rows[:1]})
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
        try:
            overlay.update(range(100), {"z": rows})
        except dr.DiskReplayError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        sampler = dr.Sampler(store, overlay=overlay)
        print(sorted(set(sampler.get(range(100))["z"].mean(1).tolist())))
        overlay.update(range(100), {"z": rows})
        print(sampler.get(range(100))["z"].min())
    """
    error, means, least = run_python(code, path).splitlines()
    assert "File too large. Some of its rows may be written. Free some space" in error
    assert (means, least) == ("[0.0, 1.0]", "1.0")


@pytest.mark.heavy
def test_a_killed_runs_name_is_free_while_its_child_lives(path, store):
    code = """
        overlay = dr.Overlay(dr.open(sys.argv[1]), "run")
        if not os.fork():
            print("ready", flush=True)
        sys.stdin.read()
    """
    with start_python(code, path, stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "ready\n"
        with pytest.raises(ValueError, match="A live run has the overlay"):
            dr.Overlay(store, "run")
        process.kill()
        process.wait()
        dr.Overlay(store, "run").close()


@pytest.mark.heavy
def test_after_a_kill_each_row_is_its_steps_own_or_the_default(path):
    code = """
        store = dr.open(sys.argv[1], "a", capacity=300, flush_every=0.02)
        named, unnamed = dr.Overlay(store, "run"), dr.Overlay(store)
        sampler, random = dr.Sampler(store, dr.Windows(1)), np.random.default_rng()
        for number in range(10**9):
            store.add_episode({"serial": random.integers(1, 2**40, 20)})
            batch = sampler.get(sampler.ids())
            rows = {"z": (batch["serial"] * 1000 + number % 1000).repeat(3000, 1)}
            named.update(batch["ids"], rows)
            unnamed.update(batch["ids"], rows)
            if number == 20:
                named.flush()
                print("ready", flush=True)
    """
    for delay in np.random.default_rng(0).uniform(0, 0.2, 15):
        with start_python(code, path) as process:
            assert process.stdout.readline() == "ready\n"
            time.sleep(delay)
            process.send_signal(signal.SIGKILL)
        with dr.open(path) as store, dr.Overlay(store, "run") as overlay:
            batch = everything(dr.Sampler(store, dr.Windows(1), overlay=overlay))
        rows, serials = batch["z"][:, 0], batch["serial"][:, 0]
        assert (rows == rows[:, :1]).all()
        is_default = rows[:, 0] == 0
        assert np.array_equal(rows[~is_default, 0] // 1000, serials[~is_default])
        assert is_default.sum() <= 21  # The last episode, and the row that was being written.
        # The rows of steps that the kill has lost are freed too.
        assert values_file(path).stat().st_blocks * 512 < 1.1 * rows.nbytes
        assert not [file for file in path.iterdir() if file.is_file()]
