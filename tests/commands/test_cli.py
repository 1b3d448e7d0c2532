import subprocess
import sys

import pytest

import diskreplay as dr
from tests import cli
from tests.helpers import episode, segment_files


def test_info_as_json(store, path):
    store.add_episode(episode(range(4)))
    store.table("other", capacity=9).add_episode({"a": {"b": [[1, 2]]}})
    version = store.tag("first")
    found = cli.facts("info", path)
    assert (found["version"], found["tags"]) == (store.version, {"first": version})
    default, other = found["tables"]["default"], found["tables"]["other"]
    assert (default["steps"], default["episodes"], default["raw_bytes"]) == (3, 1, 30)
    assert (other["capacity"], other["columns"]["a/b"]["shape"]) == (9, [2])
    on_disk = sum(file.stat().st_size for file in segment_files(path))
    assert default["disk_bytes"] + other["disk_bytes"] == on_disk


def test_info_shows_names_as_text(store, path):
    assert "empty" in cli.run("info", path)
    store.table("[/bold]\x1b[2J").add_episode({"[red]:smile:\x1b]0;\x07\u202e": [1]})
    store.tag("[link=x]\n")
    shown = cli.run("info", path)
    assert r"[red]:smile:\x1b]0;\x07\u202e" in shown
    assert r"[link=x]\n" in shown
    assert "\x1b" not in shown


def test_exit_statuses(store, path, tmp_path):
    assert "There is no store" in cli.run("info", tmp_path / "none", status=2)
    assert "No such option" in cli.run("info", path, "--jsno", status=2)
    assert "not empty" in cli.run("demo", path, status=2)
    store.add_episode(episode([1, 2]))
    store.flush()
    segment_files(path)[0].unlink()
    assert "is missing" in cli.run("info", path, status=1)


@pytest.mark.heavy
def test_the_demo_runs_and_keeps_its_store(path):
    command = [sys.executable, "-m", "diskreplay_cli", "demo", path]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "batches/s" in shown
    assert "priorities came back" in shown
    with dr.open(path) as store:
        assert len(store) == 30_000
