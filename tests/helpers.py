"""Data that tells where it came from, and other processes."""

import collections
import importlib
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import zarr

from diskreplay.kernels import plain
from diskreplay.storage.file_ranges import FileRanges

ROOT = Path(__file__).parents[1]
IS_NUMPY_1 = np.__version__.startswith("1.")


def episode(obs, rewards=None, *, end="terminateds", **more):
    """An episode with these observations, the last of which is the final one."""
    count = len(obs) - 1
    columns = {
        "obs": np.array(obs, np.float32),
        "rewards": np.ones(count, np.float32) if rewards is None else np.float32(rewards),
        "terminateds": np.zeros(count, bool),
        "truncateds": np.zeros(count, bool),
    }
    if end:
        columns[end][-1] = True
    return columns | more


def rows(obs, rewards=None, *, end=None, **more):
    """The same steps for `add`, with `next_obs`."""
    columns = episode(obs, rewards, end=end, **more)
    return columns | {"obs": columns["obs"][:-1], "next_obs": columns["obs"][1:]}


def everything(sampler):
    return sampler.get(sampler.ids())


def assert_frequencies(drawn, chances):
    """A chi-square test of draws against their chances."""
    from scipy.stats import chisquare  # Processes that the tests start need none of it.

    counts, possible = collections.Counter(drawn), {k: p for k, p in chances.items() if p}
    assert sum(possible.values()) == pytest.approx(1)
    assert counts.keys() <= possible.keys()
    expected = counts.total() * np.array(list(possible.values()))
    assert chisquare([counts[each] for each in possible], expected).pvalue > 0.001


def stored(store, name="obs"):
    """One column of each live episode, as lists."""
    return [store.episode(each)[name].tolist() for each in store.episodes()["id"]]


def files(folder):
    """Every file under `folder`, with its bytes."""
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def segment_files(path):
    return sorted((Path(path) / "segments").iterdir())


def newest_index(path):
    return json.loads(max((Path(path) / "index").glob("*.json")).read_text())["content"]


def stock_zarr_arrays(path, table="default"):
    """Each segment's arrays by their paths, in the order of the index, read without diskreplay."""
    for entry in newest_index(path)["tables"][table]["segments"]:
        with zarr.storage.ZipStore(Path(path) / entry["files"][0]["name"], mode="r") as archive:
            members = zarr.open_group(archive, mode="r").members(max_depth=None)
            yield {name: node[...] for name, node in members if isinstance(node, zarr.Array)}


def start_python(code, *arguments, **options):
    prelude = "import os, sys, time\nimport numpy as np\nimport diskreplay as dr\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, **options)


def run_python(code, *arguments):
    """What `code` prints in a new process, which must succeed."""
    with start_python(code, *arguments) as process:
        output = process.stdout.read()
    assert process.returncode == 0
    return output


def read_pieces(reader, names, offsets, sizes):
    """The bytes that a `RangeReader` gives for each range."""
    ranges = FileRanges.of(names, offsets, sizes)
    return ranges.pieces(reader.read(ranges))


def reading_by_os_pread():
    """Lets a mock of `os.pread` see the ranges that are read, as it sees whole files."""
    return mock.patch("diskreplay.kernels.read_ranges", plain.read_ranges)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def unavailable(reason):
    """A missing server or extra skips a test, except in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def extra(module):
    """An optional package, imported by the test that needs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        unavailable(f"{error}; `make test-all` installs it")
