"""The cache keeps within what the process may have."""

import json
import sys

import numpy as np
import pytest

import diskreplay as dr
from diskreplay._util import memory
from diskreplay.offline import column_stats
from tests.helpers import run_python

FRAME_BYTES = 1 << 16
STEPS = 2400


def ram_limit():
    return dr.estimate({"obs": 1.0}, 10)["ram_limit"]


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """157 MB in two columns. Each frame holds its step's number."""
    path = tmp_path_factory.mktemp("frames")
    with dr.open(path, "a") as store:
        for start in range(0, STEPS, 200):
            rows = np.arange(start, start + 200, dtype=np.uint16).repeat(FRAME_BYTES // 4)
            store.add_episode(dict.fromkeys(["left", "right"], rows.reshape(200, 128, -1)))
    return path


SAMPLE_ALL = """
    with dr.open(sys.argv[1], cache=cache) as store:
        for batch in dr.Sampler(store).epoch(50):
            for side in ("left", "right"):
                assert (batch[side][:, ::50, ::50].T == batch["ids"]).all()
        limit = dr.estimate(store, 10)["ram_limit"]
        print(json.dumps([store.stats()["cache_bytes"], store.stats()["cache_budget"], limit]))
"""


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="Others do not enforce these limits.")
@pytest.mark.parametrize(("kind", "cache"), [("AS", ""), ("AS", "4GB"), ("DATA", "4GB")])
def test_the_cache_leaves_room_under_ulimit(frames, kind, cache):
    code = """
    import json, psutil, resource
    used, cache = psutil.Process().memory_info(), sys.argv[3] or None
    limit = (used.vms if sys.argv[2] == "AS" else used.data) + 120_000_000
    resource.setrlimit(getattr(resource, f"RLIMIT_{sys.argv[2]}"), (limit, limit))
    """
    cached, budget, limit = json.loads(run_python(code + SAMPLE_ALL, frames, kind, cache))
    assert 10e6 < cached <= budget <= 60e6
    assert cache or budget <= limit / 10


def test_a_cache_that_is_refused_memory_goes_on_smaller(frames):
    code = """
    import errno, json, mmap
    real, cache = mmap.mmap, "4GB"

    def stingy(file, size, **options):
        if size > 30e6:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return real(file, size, **options)

    mmap.mmap = stingy
    """
    cached, budget, _ = json.loads(run_python(code + SAMPLE_ALL, frames))
    assert 10e6 < cached <= budget <= 30e6


def test_statistics_leave_the_cache_to_samplers(frames):
    with dr.open(frames) as store:
        stats = column_stats(store, ["left"], episodes=[1], quantiles=())
        assert (stats["left"].max.max(), store.stats()["cache_bytes"]) == (399, 0)
        dr.Sampler(store).sample(1)
        assert store.stats()["cache_bytes"] > 0


@pytest.mark.parametrize(
    ("variables", "mebibytes"),
    [
        ({"MEM_PER_GPU": "300", "GPUS_ON_NODE": "2", "GPUS": "8"}, 600),
        ({"MEM_PER_GPU": "300", "JOB_GPUS": "0,4,5"}, 900),
        ({"MEM_PER_GPU": "300", "GPUS": "a100:2"}, 600),
        ({"MEM_PER_CPU": "100", "CPUS_ON_NODE": "7"}, 700),
    ],
)
def test_slurms_allocation_is_the_limit(monkeypatch, variables, mebibytes):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert ram_limit() == mebibytes << 20


def test_an_ancestors_memory_high_is_the_limit(monkeypatch, tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    files = {"own": "0::/job/step", "job/step/memory.high": "max", "job/memory.high": "500000000"}
    for name, text in (files | {"job/memory.max": "600000000"}).items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert ram_limit() == 500_000_000
