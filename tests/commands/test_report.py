"""The report, and frames."""

import base64
import html
import io
import json
import os
import re
import shutil
import subprocess
from unittest import mock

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


@pytest.fixture
def demonstrations(store, path):
    store.update_attrs({"fps": 10, "names": {"actions": ["turn", HOSTILE]}})
    for number, (length, task) in enumerate([(12, "pick"), (3, HOSTILE), (100, "pick")]):
        shades = np.arange(length, dtype=np.uint8)[:, None, None] * np.full((1, 9, 12), 2, np.uint8)
        columns = {
            "obs": {"top": shades, HOSTILE: 255 - shades, "state": np.arange(length) + 0.5},
            "actions": np.stack([np.arange(length), np.full(length, -number)], axis=1),
            "words": [f"</script>{HOSTILE}{t}" for t in range(length)],
        }
        store.add_episode(columns, {"task": task, "seed": 10 - 4 * number, HOSTILE: 1})
    store.flush()
    return path


def test_the_facts_of_data_without_rewards(demonstrations):
    found = cli.facts("report", demonstrations)
    assert found["extremes"] == {}
    turn, other = found["columns"]["actions"]["dimensions"]
    assert (turn["name"], turn["max"], other["name"], other["min"]) == ("turn", 99, HOSTILE, -2)
    assert other["mean"] == pytest.approx(-203 / 115)
    assert found["meta"]["task"]["values"] == [
        {"value": "pick", "episodes": 2, "steps": 112},
        {"value": HOSTILE, "episodes": 1, "steps": 3},
    ]
    assert [each["length"] for each in found["listing"]] == [12, 3, 100]
    thumbnail = Image.open(io.BytesIO(base64.b64decode(found["listing"][2]["frames"])))
    assert np.asarray(thumbnail)[4, 6::12].tolist() == pytest.approx([0, 100, 198], abs=6)


def test_show_prints_the_values_of_wide_columns(store, path):
    store.add_episode({"obs": {"arm": np.arange(44)[None] / 4, "top": np.full((1, 20, 20), 7)}})
    store.flush()
    shown = cli.run("show", path, 0)
    assert " ".join(f"{n / 4:g}" for n in range(44)) in shown
    assert "7 7 7 7 7 7 7 7 ... (int64 (20, 20), from 7 to 7)" in shown


def in_chromium(page, script):
    """What an async function of the page's `document` returns, with what the page has fetched."""
    if (chromium := shutil.which("chromium")) is None:
        unavailable("chromium is missing; `make test-all` installs it")
    (harness := page.with_name("harness.html")).write_text(f"""
        <meta charset="utf-8"><iframe width="1200" src="{page.name}"></iframe><pre></pre>
        <script>onload = async () => {{
          const inner = frames[0].document, all = (query) => [...inner.querySelectorAll(query)];
          const found = await (async (document) => {{ {script} }})(inner);
          const fetched = frames[0].performance.getEntriesByType("resource").length;
          const hostile = all("#hostile").length + (inner.title == "run");
          document.querySelector("pre").textContent = JSON.stringify([found, fetched, hostile]);
        }}</script>""")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files "
        "--virtual-time-budget=5000 --dump-dom"
    )
    command = [chromium, *flags.split(), f"--user-data-dir={page.with_name('profile')}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [harness.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found, fetched, hostile = json.loads(html.unescape(re.search("<pre>(.*)</pre>", dom)[1]))
    assert (fetched, hostile) == (0, 0)
    return found


@pytest.mark.heavy
def test_hostile_names_stay_text_in_a_browser(filled, tmp_path):
    cli.run("report", filled, "-o", page := tmp_path / "page.html")
    script = "return [document.body.textContent, all('img.strip').length, all('svg').length]"
    text, *counts = in_chromium(page, script)
    assert text.count(HOSTILE) >= 4
    assert counts == [2, 4]


@pytest.mark.heavy
def test_the_table_of_episodes_sorts_in_a_browser(demonstrations, tmp_path):
    cli.run("report", demonstrations, "-o", page := tmp_path / "page.html")
    script = """
        const sorted = (name) => {
          all("#episodes button").find((button) => button.textContent == name).click();
          return all("#episodes tbody tr").map((row) => row.cells[0].textContent).join("");
        };
        const widths = all("#episodes img").map((image) => image.naturalWidth);
        return [["length", "length", "seed", "task"].map(sorted), widths, document.body.innerText];
    """
    orders, widths, text = in_chromium(page, script)
    assert (orders, widths) == (["102", "201", "210", "120"], [36] * 3)
    assert "best" not in text


@pytest.mark.heavy
def test_an_episode_plays_and_seeks_in_a_browser(demonstrations, tmp_path):
    cli.run("show", demonstrations, 2, "-o", page := tmp_path / "page.html")
    script = """
        const state = async () => {
          const shades = await Promise.all(all("#cameras img").map(async (image) => {
            while (!image.complete) await new Promise((done) => (image.onload = done));
            const canvas = document.createElement("canvas").getContext("2d");
            canvas.drawImage(image, 0, 0);
            return canvas.getImageData(4, 4, 1, 1).data[0];
          }));
          const cursors = new Set(all("#plots line").map((line) => line.getAttribute("transform")));
          return [all("output").map((each) => each.textContent), shades, [...cursors]];
        };
        await new Promise((done) => setTimeout(done, 1000));
        document.getElementById("play").click();
        const played = await state();
        const [plot] = all("#plots svg"), box = plot.getBoundingClientRect();
        const place = { buttons: 1, clientX: box.left + 0.805 * box.width };
        plot.dispatchEvent(new PointerEvent("pointerdown", place));
        return [played, await state(), all("#plots path").length];
    """
    played, sought, lines = in_chromium(page, script)
    assert 5 <= int(played[0][1]) < 80
    for (outputs, shades, cursors), t in ((played, int(played[0][1])), (sought, 80)):
        words = json.dumps(f"</script>{HOSTILE}{t}")
        assert outputs == [f"step {t}, {t / 10:.2f} s", str(t), "-2", f"{t}.5", words]
        assert shades == pytest.approx([2 * t, 255 - 2 * t], abs=2)
        assert cursors == [f"translate({t})"]
    assert lines == 3


def test_the_page_of_a_long_episode_still_shows_a_lone_reward(store, path, tmp_path):
    rewards = np.zeros(100_003)
    rewards[[54_321, 70_000]] = 7, np.nan
    store.add_episode({"rewards": rewards})
    store.flush()
    with mock.patch("diskreplay.offline.scanning._BLOCK_BYTES", 100_000):
        cli.run("show", path, 0, "-o", page := tmp_path / "page.html")
    text = page.read_text()
    assert len(text) < 100_000
    assert "one step in 101 is shown" in text
    points = re.findall(r"(\d+) (\d+)", re.search('<path .*? d="(.*?)"', text)[1])
    assert [moment for moment, depth in points if depth == "0"] == ["537"]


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


def test_episodes_that_differ_only_in_text_are_no_duplicates(store, path):
    for answer in ("yes", "no", "yes"):
        store.add_episode({"answer": [answer], "rewards": [1]})
    store.flush()
    assert "1 duplicate episode, such as 2." in cli.facts("report", path)["warnings"]
