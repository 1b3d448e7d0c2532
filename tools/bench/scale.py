"""Larger, more scattered and busier stores, beside the plain one."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from bench import atari, workloads
from bench.timing import Result, against, medians, race, seconds

_ERRORS = np.random.default_rng(0).random(256)
_MEMORY = """
import json, sys, diskreplay as dr
def size(name):
    return 1024 * int(open("/proc/self/status").read().split(name + ":")[1].split()[0])
with dr.open(sys.argv[1], cache="256MB") as store:
    sampler, peak = dr.Sampler(store, selector=dr.Prioritized()), 0
    for _ in range(1500):
        batch = sampler.sample(256)
        sampler.update_priorities(batch["ids"], abs(batch["rewards"]))
        peak = max(peak, size("VmHWM") - size("RssFile"))
    print(json.dumps([peak, 256e6 + 150e6 + 24 * len(store)]))
"""


def large_cheetah(folder: Path) -> Iterator[Result | str]:
    """Ten times the steps, and the same steps from 256 environments flushed every 10 steps."""
    data = workloads.stored("cheetah", folder)
    columns = {name: data[name] for name in workloads.STEP_COLUMNS}
    for _ in range(10):
        workloads.write(data, folder / "cheetah-10")
    with dr.open(folder / "scattered", "a") as store:
        for t, step in enumerate(
            workloads.vector_steps(columns | {"next_obs": workloads.next_obs(data)}, 256)
        ):
            store.add_vector_step(step)
            if t % 10 == 9:
                store.flush()
    with dr.open(folder / "cheetah") as plain:
        base = _draws(plain)
        for name, label in (("cheetah-10", "10M steps"), ("scattered", "256 interleaved streams")):
            with dr.open(folder / name, cache="2GB") as store:
                for work, own in _draws(store).items():
                    times = race({"ours": own, "plain 1M": base[work]})
                    yield from against(f"{label}, {work}", times)
        with dr.open(folder / "cheetah", cache=plain.stats()["raw_bytes"] // 4) as small:
            samplers = workloads.warmed(dr.Sampler(small)), dr.Sampler(plain)
            times = race(
                {
                    "ours": lambda: samplers[0].sample(256),
                    "all cached": lambda: samplers[1].sample(256),
                }
            )
            yield from against("cheetah, data 4 times the cache", times)

    tiled: Any = {name: np.concatenate([column] * 10) for name, column in columns.items()}
    np.savez(folder / "tiled.npz", **tiled)
    timers = {
        "ours": lambda: seconds(lambda: len(dr.Sampler(dr.open(folder / "cheetah-10")))),
        "`np.load`": lambda: seconds(lambda: dict(np.load(folder / "tiled.npz"))),
    }
    yield from against("opening 10M steps", medians(timers, 3))
    command = [sys.executable, "-c", _MEMORY, str(folder / "cheetah-10")]
    peak, allowed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    label = "Peak memory without mapped files, 10M prioritized steps, 256 MB cache"
    yield f"{label}: {peak / 1e6:.0f} MB of {allowed / 1e6:.0f} MB allowed"


def large_atari(folder: Path) -> Iterator[Result]:
    """Ten times the frames, which no cache here could hold; and a cache of a quarter."""
    data = workloads.stored("atari", folder)
    for _ in range(10):
        workloads.write(data, folder / "atari-10")
    caches = [("atari-10", 0), ("atari", 0), ("atari", data["obs"].nbytes // 4)]
    large, plain, quarter = (
        dr.Sampler(dr.open(folder / name, cache=cache), atari.VIEW) for name, cache in caches
    )
    workloads.warmed(quarter)
    for _ in range(20):  # The table of each segment's chunks is read on first use.
        large.sample(256)
    times = race({"ours": lambda: large.sample(256), "plain 200k": lambda: plain.sample(256)})
    yield from against("atari, 2M steps, `cache=0`", times)
    times = race({"ours": lambda: quarter.sample(256), "`cache=0`": lambda: plain.sample(256)})
    yield from against("atari, data 4 times the cache", times)


def slowest_batches(folder: Path) -> Iterator[str]:
    """The online loop on a full table, with a commit every 0.1 s, and so merges too."""
    data = workloads.stored("cheetah", folder)
    columns = {name: data[name] for name in workloads.STEP_COLUMNS} | {
        "next_obs": workloads.next_obs(data)
    }
    with dr.open(folder / "busy", "a", capacity=len(data["obs"]), flush_every=0.1) as store:
        store.add(columns)
        store.flush()
        sampler, times = workloads.warmed(dr.Sampler(store, selector=dr.Prioritized())), []
        for t in range(20_000):
            store.add_step({name: column[t] for name, column in columns.items()})
            started = time.perf_counter()
            sampler.update_priorities(sampler.sample(256)["ids"], _ERRORS)
            times.append(time.perf_counter() - started)
        stats = store.stats()
    median, slow, slowest = np.percentile(times, [50, 99, 100]) * 1e3
    yield (
        f"Online batches during {stats['commits']} commits, merged into {stats['segments']} "
        f"segments: median {median:.2f} ms, 99th percentile {slow:.2f} ms, slowest {slowest:.0f} ms"
    )


def _draws(store: dr.Store) -> dict[str, Any]:
    uniform, ranked = (
        workloads.warmed(dr.Sampler(store)),
        dr.Sampler(store, selector=dr.Prioritized()),
    )
    windows = dr.Sampler(store, dr.Windows(20))
    return {
        "256 transitions": lambda: uniform.sample(256),
        "prioritized": lambda: ranked.update_priorities(ranked.sample(256)["ids"], _ERRORS),
        "64 windows": lambda: windows.sample(64),
    }
