"""The report, and frames."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import diskreplay as dr
from tests import cli
from tests.helpers import unavailable

HOSTILE = '"><script>document.title="run"</script><b id=hostile>'


@pytest.fixture
def filled(store, path):
    for rewards in ([1, 2], [2, 1], [1, 2], [9, 9]):
        shades = np.arange(3, dtype=np.uint8)[:, None, None] * 100
        columns = {"obs": {HOSTILE: np.tile(shades, (1, 9, 12))}, "rewards": np.float32(rewards)}
        store.add_episode(columns | {"x": [[np.nan, 5], [2, 5]]}, meta={HOSTILE: HOSTILE})
    with dr.Sampler(store, selector=dr.Prioritized(name=HOSTILE)) as sampler:
        sampler.update_priorities(sampler.ids(), np.arange(8))
    store.flush()
    return path


def test_the_facts_and_the_warnings(filled):
    found = cli.facts("report", filled)
    assert [found["returns"][key] for key in ("min", "mean", "max")] == [3, 6.75, 18]
    assert found["returns_over_time"] == [3, 3, 3, 18]
    assert found["columns"]["rewards"]["std"] == pytest.approx(np.std([1, 2] * 3 + [9, 9]))
    assert found["columns"]["x"]["mean"] == pytest.approx(4)
    assert (found["extremes"]["best"]["id"], found["priorities"][HOSTILE]["max"]) == (3, 7)
    assert {"x has 4 NaNs.", "x is constant.", "1 duplicate episode, such as 2."} <= {
        *found["warnings"]
    }
    assert cli.facts("info", filled)["priority_runs"] == [
        {"run": HOSTILE, "table": "default", "steps": 8}
    ]


def test_priorities_are_those_of_live_steps(store, filled, monkeypatch):
    monkeypatch.setattr("diskreplay.offline.priorities._IDS_AT_ONCE", 3)
    store.delete_episodes([0, 2])
    live = dr.saved_priorities(store)[HOSTILE]["priorities"]
    found = cli.facts("report", filled)["priorities"][HOSTILE]
    assert live.tolist() == [2, 3, 6, 7]
    assert found == {"counts": [1, 1, 0, 0, 1, 1], "min": 2, "max": 7, "mean": 4.5}


def test_a_table_without_rewards_or_an_end(store, path, tmp_path):
    store.table("other").add_step({"word": "a", "terminateds": False})
    store.flush()
    assert "other" in cli.run("report", path, status=2)
    shown = cli.run("report", path, "--table=other", "-o", tmp_path / "page.html")
    assert "1 episode unfinished" in shown


@pytest.mark.parametrize("shape", [(9, 12), (9, 12, 3), (3, 9, 12), (4, 9, 12), (9, 12, 1)])
def test_frames_as_a_film_and_as_a_strip(store, path, tmp_path, shape):
    store.add_episode({"camera": np.stack([np.full(shape, n, np.uint8) for n in (0, 90, 200)])})
    store.flush()
    for name in ("a.gif", "a.png"):
        cli.run("show", path, 0, "--frames", tmp_path / name)
    with Image.open(tmp_path / "a.gif") as film, Image.open(tmp_path / "a.png") as strip:
        assert (film.n_frames, film.size) == (3, (12, 9))
        assert np.asarray(strip.convert("L"))[0, ::12].tolist() == [0, 90, 200]
    assert "camera" in cli.run("show", path, 0, "--frames=a.png", "--column=obs", status=2)


@pytest.mark.heavy
def test_hostile_names_stay_text_in_a_browser(filled, tmp_path):
    if (chromium := shutil.which("chromium")) is None:
        unavailable("chromium is missing; `make test-all` installs it")
    cli.run("report", filled, "-o", page := tmp_path / "page.html")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --dump-dom"
    )
    command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "<title>diskreplay report</title>" in dom
    assert '<b id="hostile">' not in dom
    assert dom.count("&lt;b id=hostile&gt;") >= 6
    assert (dom.count("<img "), dom.count("<svg ")) == (2, 4)


@pytest.mark.parametrize("key", ["state", "walker/joints", "50%"])
def test_a_nan_is_found_beside_a_camera(store, path, key):
    for number in range(50):
        state = np.float32(
            [[number], [np.nan if number == 7 else 1], [np.inf if number == 9 else 2]]
        )
        obs = {"camera": np.full((3, 8, 8), number, np.uint8), key: state}
        store.add_episode({"obs": obs, "rewards": np.float32([number, 1])})
    store.flush()
    found = cli.facts("report", path)
    assert found["warnings"] == [
        f"obs/{key} has 1 NaN.",
        f"The final obs/{key} of episodes has infinite values.",
    ]
    assert [found["columns"][f"obs/{each}"]["steps"] for each in ("camera", key)] == [20, 100]
