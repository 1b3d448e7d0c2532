"""The commands, each in a new process, beside a Python that only imports NumPy."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import diskreplay as dr
from bench import workloads
from bench.timing import Result, against, medians, seconds
from diskreplay.formats import import_dataset

_COMMANDS = (
    *("info STORE", "episodes STORE", "show STORE 1", "report STORE -o OUT/a.html"),
    *("verify STORE", "copy STORE OUT/a", "gc STORE", "export STORE OUT/a.npz"),
    "import STORE OUT/a",
)


def commands(folder: Path) -> Iterator[Result]:
    """On a tiny store, on 10M steps, and on a million short episodes."""
    episodes = list(workloads.episodes(workloads.load("cheetah", workloads.FULL_SIZE["cheetah"])))
    makers: dict[str, Callable[[Path], None]] = {
        "3 episodes": partial(_write, episodes[:3]),
        "10M steps": partial(_write, episodes * 10),
        "1M episodes of 5": _write_short,
    }
    store, out = folder / "commanded", folder / "out"
    for label, make in makers.items():
        make(store)
        for command in _COMMANDS:
            words = [
                w.replace("STORE", str(store)).replace("OUT", str(out)) for w in command.split()
            ]
            timers = {
                "ours": partial(_run, ["-m", "diskreplay_cli", *words], out),
                "`import numpy`": partial(_run, ["-c", "import numpy"], out),
            }
            yield from against(f"`{words[0]}`, {label}", medians(timers, 3))
        shutil.rmtree(store)


def _run(arguments: list[str], out: Path) -> float:
    out.mkdir()
    run = partial(subprocess.run, [sys.executable, *arguments], capture_output=True, check=True)
    taken = seconds(run)
    shutil.rmtree(out)
    return taken


def _write(episodes: list[workloads.Columns], path: Path) -> None:
    with dr.open(path, "a") as store:
        for episode in episodes:
            store.add_episode(episode)


def _write_short(path: Path) -> None:
    random, count, file = np.random.default_rng(0), 5_000_000, path.with_suffix(".npz")
    np.savez(
        file,
        obs=random.random((count, 4), np.float32),
        actions=random.integers(4, size=count),
        rewards=random.random(count, np.float32),
        truncated=np.arange(count) % 5 == 4,
    )
    import_dataset(file, path)
    file.unlink()
