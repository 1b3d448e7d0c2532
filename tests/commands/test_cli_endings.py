"""Commands that are told to end, are killed, or cannot print what they have."""

import asyncio
import errno
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from zarr.storage import LocalStore

import diskreplay as dr
from diskreplay.formats import export_dataset
from tests.formats.common import episode, fill
from tests.peaks import ENVIRONMENT

# Runs a command, and sends it a signal in the middle: when it first calls the function named.
SIGNALLED = """
import os, pkgutil, signal, sys
from diskreplay_cli.main import main

where, number, how, *arguments = sys.argv[1:]
owner, name = pkgutil.resolve_name(where.rpartition(".")[0]), where.rpartition(".")[2]
real = getattr(owner, name)
if how == "in a finalizer":
    signal.signal(int(number), signal.SIG_DFL)  # The tests may run under nohup.

class Finalized:
    def __del__(self):
        os.kill(os.getpid(), int(number))
        abs(0)

def signalling(*given, **options):
    setattr(owner, name, real)
    if how == "in a finalizer":
        Finalized()
        __import__("time").sleep(20)
    else:
        try:
            os.kill(os.getpid(), int(number))
        finally:
            os.kill(os.getpid(), int(number))
    return real(*given, **options)

setattr(owner, name, signalling)
main(arguments)
"""
IN_AN_EXPORT = "diskreplay.formats.writers.pieces.flat_episode"


def signalled(where, number, *arguments, how="twice", **options):
    command = [sys.executable, "-c", SIGNALLED, where, str(int(number)), how, *map(str, arguments)]
    ended = subprocess.run(
        command, capture_output=True, text=True, **{"env": ENVIRONMENT} | options
    )
    assert ended.stderr == ""
    return ended.returncode


@pytest.fixture
def filled(path, monkeypatch):
    monkeypatch.setattr("diskreplay.offline.scanning._rows_per_block", lambda *_: 4)  # Two blocks.
    return fill(path, [episode(3), episode(4)])


@pytest.mark.parametrize(
    ("number", "how", "name"),
    [(signal.SIGTERM, "twice", "out.zarr"), (signal.SIGHUP, "in a finalizer", "out.npz")],
)
def test_an_export_cleans_up_and_dies_of_the_signal(filled, tmp_path, number, how, name):
    assert signalled(IN_AN_EXPORT, number, "export", filled, tmp_path / name, how=how) == -number
    assert list(tmp_path.iterdir()) == [filled]


def test_an_import_cleans_up_and_dies_of_the_signal(tmp_path, path):
    (log := tmp_path / "log.csv").write_text("episode,obs,action\n1,0,0\n1,1,1\n")
    where, environment = (
        "diskreplay.formats.readers.logs._paired",
        ENVIRONMENT | {"TMPDIR": str(tmp_path)},
    )
    assert signalled(where, signal.SIGTERM, "import", log, path, env=environment) == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == [log]


def test_half_a_film_is_not_left(path, tmp_path):
    fill(path, [{"camera": np.zeros((1030, 8, 8), np.uint8)}])
    where, film = "diskreplay_cli.frames._without_header", tmp_path / "film.gif"
    assert signalled(where, signal.SIGTERM, "show", path, 0, "--frames", film) == -signal.SIGTERM
    assert not film.exists()


def test_nohup_still_protects_an_export(filled, tmp_path):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert signalled(IN_AN_EXPORT, signal.SIGHUP, "export", filled, tmp_path / "out.npz") == 0
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert (tmp_path / "out.npz").exists()


def test_a_later_export_clears_what_a_killed_one_left(filled, tmp_path):
    target = tmp_path / "out.npz"
    assert signalled(IN_AN_EXPORT, signal.SIGKILL, "export", filled, target) == -signal.SIGKILL
    assert len(list(tmp_path.glob(".*"))) == 1
    export_dataset(filled, target)
    assert set(tmp_path.iterdir()) == {filled, target}


@pytest.mark.parametrize("second_stays", [False, True])
def test_a_second_export_does_not_harm_one_that_runs(filled, tmp_path, second_stays):
    def export_meanwhile(steps):
        if steps == 3:
            export_dataset(filled, target)
            if not second_stays:
                target.unlink()

    target = tmp_path / "out.npz"
    if second_stays:
        with pytest.raises(dr.DiskReplayError, match="there already"):
            export_dataset(filled, target, progress=export_meanwhile)
    else:
        export_dataset(filled, target, progress=export_meanwhile)
    assert set(tmp_path.iterdir()) == {filled, target}


def test_an_export_whose_files_were_removed_does_not_pass_for_whole(filled, tmp_path, monkeypatch):
    def export_meanwhile(steps):
        if steps == 3:
            with pytest.raises(ZeroDivisionError):
                export_dataset(filled, target, progress=lambda _: 1 / 0)

    target = tmp_path / "out.zarr"
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # As between machines that share no locks.
    with pytest.raises(dr.DiskReplayError, match="Another export"):
        export_dataset(filled, target, progress=export_meanwhile)
    assert list(tmp_path.iterdir()) == [filled]


def test_no_command_fails_under_an_ascii_locale(tmp_path):
    code = """
import sys
from diskreplay_cli.main import main

for command in sys.argv[1:]:
    try:
        main(command.split())
    except SystemExit as end:
        print("status", end.code)
"""
    with dr.open(tmp_path / "s\xe9", "a") as store:
        store.add_episode({"obs": {"\u89d2": [np.nan, 1.0]}, "w\xf6rd": ["\u2713"]}, {"\xe9": 1})
        store.table("\u8868").add_episode({"x": [1]})
        store.tag("\u2605")
    (tmp_path / "log.csv").write_text("episode,obs,action,\u89d2\n1,0,0,a\n", encoding="utf-8")
    commands = [
        f"{name} s\xe9" for name in ("info", "episodes", "report", "verify", "compact", "gc")
    ]
    commands += ["repair s\xe9", "show s\xe9 0", "export s\xe9 \xe9.npz", "import s\xe9 copy"]
    commands += ["import log.csv log", "estimate s\xe9 --capacity=9", "--help"]
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    ended = subprocess.run(
        [sys.executable, "-c", code, *commands, "export s\xe9 out.zarr", "info \xe9"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env={k: v for k, v in ENVIRONMENT.items() if k != "PYTHONIOENCODING"} | ascii_only,
    )
    statuses = [line[7:] for line in ended.stdout.splitlines() if line.startswith("status ")]
    assert statuses[: len(commands)] == ["0"] * len(commands), ended.stderr
    assert (ended.returncode, statuses[-1]) == (0, "2"), ended.stderr
    assert r'"\u2713"' in ended.stdout
    assert not [name for name in os.listdir(tmp_path) if name.startswith(".")]


def test_a_zarr_export_that_fails_leaves_no_write_running(store, tmp_path, monkeypatch):
    async def failing_or_slow(self, key, *arguments):
        if key.endswith("obs/.zarray"):
            raise OSError(errno.EIO, "broken")
        begun.append(key)
        await asyncio.sleep(0.02)
        await put(self, key, *arguments)
        ended.append(key)

    begun, ended, put = [], [], LocalStore.set
    monkeypatch.setattr(LocalStore, "set", failing_or_slow)
    store.add_episode({"obs": [0.0, 1.0], "actions": [1]})
    store.flush()
    with pytest.raises(OSError, match="broken"):
        export_dataset(store.path, tmp_path / "out.zarr")
    assert sorted(begun) == sorted(ended)
    assert os.listdir(tmp_path) == ["store"]
