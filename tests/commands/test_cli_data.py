"""Looking at a store, and converting it, from the command line."""

import numpy as np
import pytest

import diskreplay as dr
from tests import cli
from tests.helpers import start_python


@pytest.fixture
def filled(store, path):
    for length, reward in [(3, 5), (5, 1), (2, 4)]:
        columns = {"obs": np.arange(length + 1.0), "actions": np.arange(length)}
        meta = {"seed": length, "who": "[red]\x1b[2J"}
        store.add_episode(columns | {"rewards": np.full(length, reward, float)}, meta=meta)
    store.flush()
    return path


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        ("--sort return", [1, 2, 0]),
        ("--sort length --descending --limit 2", [1, 0]),
        ("--min-return 6 --max-length 2", [2]),
        ("--meta seed=5", [1]),
        ("--meta seed=five", []),
    ],
)
def test_episodes_are_sorted_and_filtered(filled, flags, ids):
    assert [each["id"] for each in cli.facts("episodes", filled, *flags.split())["episodes"]] == ids


def test_meta_stays_text(filled):
    assert r"[red]\u001b[2J" in cli.run("episodes", filled)


def test_show_gives_an_episodes_steps(filled):
    columns = cli.facts("show", filled, 2)["columns"]
    assert (columns["obs"][:2], columns["rewards"]) == ([0, 1], [4, 4])
    assert "rewards" in cli.run("show", filled, 2)
    assert "99" in cli.run("show", filled, 99, status=2)


def test_estimates_from_shapes_and_from_a_store(filled):
    shapes = "--capacity 1000 --column obs=uint8:84x84 --column rewards=float32"
    assert cli.facts("estimate", *shapes.split())["raw_bytes"] == 1000 * (84 * 84 + 4)
    assert "On disk" in cli.run("estimate", filled, "--capacity", 1000)
    assert "84x84" in cli.run("estimate", "--capacity", 9, "--column", "obs=wide", status=2)


def test_an_estimate_counts_dropped_files_at_a_given_rate():
    flags = "--capacity 1000 --column obs=uint8:1000 --steps-per-second 100 --grace 10"
    assert cli.facts("estimate", *flags.split())["dropped_bytes"] == 100_000 * (12 + 3 * 5)


def test_an_export_is_imported_once(filled, tmp_path):
    file, copy = tmp_path / "steps.npz", tmp_path / "copy"
    assert "10 steps in 3 episodes" in cli.run("export", filled, file)
    assert "10 steps in 3 episodes" in cli.run("import", file, copy)
    assert "imported before" in cli.run("import", file, copy, status=2)
    with dr.open(copy) as store:
        assert store.episodes()["return"].tolist() == [15, 5, 8]


def test_a_log_is_imported_with_a_mapping(tmp_path, path):
    log = tmp_path / "log.csv"
    log.write_text("trial,x,y,gain,act\n1,0,1,2,0\n1,2,3,4,1\n2,4,5,6,0\n")
    cli.run("import", log, path, "--map=episode=trial", "--map=obs=x,y", "--map=rewards=gain")
    with dr.open(path) as store:
        assert store.episodes()["return"].tolist() == [6, 6]
        assert store.episode(0)["obs"].tolist() == [[0, 1], [2, 3]]


def test_each_command_sees_one_version_while_a_writer_evicts(path):
    code = """
        import numpy as np
        store = dr.open(sys.argv[1], "a", capacity=200)
        for number in range(10**9):
            store.add_episode({"obs": np.arange(11) + number, "rewards": np.full(10, number)})
            store.flush()
            if number == 20:
                print(flush=True)
    """
    with start_python(code, path) as writer:
        try:
            writer.stdout.readline()
            for _ in range(10):
                assert cli.facts("info", path)["tables"]["default"]["steps"] == 200
                assert cli.facts("episodes", path)["matching"] == 20
                found = cli.facts("report", path)
                assert found["returns"]["mean"] == 10 * found["columns"]["rewards"]["mean"]
            assert writer.poll() is None
        finally:
            writer.kill()


def test_a_dry_run_of_tag_fails_where_the_command_would(store, path):
    store.tag("v1")
    assert "exists" in cli.run("tag", path, "v1", "--dry-run", status=2)
    assert "no tag" in cli.run("tag", path, "v2", "--delete", "--dry-run", status=2)
