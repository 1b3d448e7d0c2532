"""Commands change no value, overwrite no foreign file, and exit with 1 only for a finding."""

import os
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.offline import select_episodes
from tests import cli
from tests.formats.common import fill
from tests.helpers import files, segment_files
from tests.peaks import ENVIRONMENT


@pytest.fixture
def filled(path):
    return fill(path, [{"camera": np.zeros((2, 8, 8), np.uint8), "rewards": [1, 2]}] * 2)


def test_a_label_comes_back_as_it_was_typed(filled):
    values = {text: text for text in ("007", "a b", "1.2.3")}
    values |= {"1.1": 1.1, "2.0": 2.0, "-3": -3, "3e-4": 3e-4, "0.00001": 1e-5, "true": True}
    values |= {'"1"': "1", '[1.5,"1.10"]': [1.5, "1.10"], "9" * 30: 10**30 - 1}
    flags = [f"--set={number}={text}" for number, text in enumerate(values)]
    cli.run("label", filled, 0, *flags)
    meta = cli.facts("episodes", filled)["episodes"][0]["meta"]
    assert repr([meta[str(n)] for n in range(len(values))]) == repr(list(values.values()))
    assert '"1.10" for the text' in cli.run("label", filled, 0, "--set", "v=[1.10,2]", status=2)


@pytest.mark.parametrize("text", ["0.50", "12e45", "1e999", "inf", ".5", "0.12345678901234567890"])
def test_a_label_that_may_be_text_or_a_number_is_refused_with_both_spellings(filled, text):
    message = cli.run("label", filled, 0, "--set", f"v={text}", status=2)
    spellings = re.search(r"Write (\S+) for that number, or '(\S+)' for the text", message).groups()
    with dr.open(filled) as store:
        assert "v" not in store.episodes()["meta"][0]
        for spelling, expected in zip(spellings, (float(text), text), strict=True):
            cli.run("label", filled, 0, "--set", spelling)
            store.refresh()
            assert store.episodes()["meta"][0]["v"] == expected


def test_a_filter_tells_a_version_from_a_number(filled):
    cli.run("label", filled, 0, "--set", "v=1.1")
    assert "write v=1.1" in cli.run("episodes", filled, "--meta", "v=1.10", status=2)
    cli.run("label", filled, 1, "--set", 'v="1.10"')
    for text, expected in (("1.1", 0), ("1.10", 1)):
        found = cli.facts("episodes", filled, "--meta", f"v={text}")["episodes"]
        assert [episode["id"] for episode in found] == [expected]


def test_a_part_of_the_observation_is_no_reward(path):
    fill(path, [{"obs": {"r": [1, 2], "score": [1, 2]}}])
    assert cli.facts("episodes", path)["episodes"][0]["return"] == 0


@pytest.mark.parametrize(
    "columns", [{"reward": [1, 2]}, {"r": [1, 2]}, {"Score": [1, 2]}, {"next": {"reward": [1, 2]}}]
)
def test_returns_are_unknown_until_the_reward_is_called_rewards(path, columns):
    fill(path, [columns])
    assert cli.facts("episodes", path)["episodes"][0]["return"] is None
    assert "Returns are unknown" in cli.facts("report", path)["warnings"][-1]
    for flags in (["--max-return", 0], ["--sort", "return"]):
        assert "add_column('rewards'" in cli.run("episodes", path, *flags, status=2)
    with dr.open(path, "a") as store:
        assert np.isnan(store.episodes()["return"]).all()
        with pytest.raises(dr.SchemaError, match="no column 'rewards'"):
            select_episodes(store, min_return=1)
        store.add_column("rewards", lambda _: [1, 2])
        assert select_episodes(store, min_return=3).tolist() == [0]


@pytest.mark.parametrize(
    ("command", "suffix"),
    [
        ("report -o", "html"),
        ("show 0 -o", "html"),
        ("show 0 --frames", "png"),
        ("show 0 --frames", "gif"),
    ],
)
def test_an_output_replaces_only_an_earlier_output(filled, tmp_path, command, suffix):
    name, *flags = command.split()
    own, foreign, link = (tmp_path / f"{stem}.{suffix}" for stem in ("own", "foreign", "link"))
    own.touch()
    foreign.write_bytes(b"GIF89a" if suffix == "gif" else b"<!doctype html>Mine")
    link.symlink_to(segment := segment_files(filled)[0])
    for _ in range(2):
        cli.run(name, filled, *flags, own)
    before = files(tmp_path)
    for target in (foreign, link, segment, filled / "index" / f"{99:012d}.json"):
        assert "Choose another" in cli.run(name, filled, *flags, target, status=2)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt, 130), (MemoryError, 2), (ZeroDivisionError, 70)]
)
def test_a_check_that_is_cut_short_reports_no_damage(filled, error, status):
    with mock.patch("diskreplay.verify", side_effect=error):
        cli.run("verify", filled, status=status)


def test_a_closed_pipe_is_no_damage(filled):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "diskreplay_cli", "verify", filled]
    with open(writing, "wb") as pipe:
        ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=ENVIRONMENT)
    assert (ended.returncode, ended.stderr) == (141, b"")


@pytest.mark.parametrize(
    "shape", ["99999x99999", "9" * 30, "9" * 5000, "x".join("1" * 70)], ids=len
)
def test_a_vast_shape_is_bad_input(shape):
    cli.run("estimate", "--capacity", 5, "--column", f"obs=uint8:{shape}", status=2)
