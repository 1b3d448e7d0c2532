"""Importing logs, beside the time that pyarrow takes only to read them."""

import csv
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.timing import Result, against, medians, seconds
from diskreplay._util import extras
from diskreplay.formats import import_dataset

_ROWS = 200_000
_MEMORY = """
import sys
from diskreplay.formats import import_dataset
import_dataset(*sys.argv[1:])
print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""
_SHAPES: dict[str, dict[str, Any]] = {
    "200,000 rows of 25 numbers": {},
    "episodes of 10": {"length": 10},
    "16 episodes at a time": {"width": 16},
    "lists in cells": {"has_lists": True},
    "with text": {"has_text": True},
}


def logs(folder: Path) -> Iterator[Result | str]:
    """The whole import into a new store, synced; and then ten times the rows."""
    for form, reader in (("csv", "csv"), ("jsonl", "json")):
        read = getattr(extras.require(f"pyarrow.{reader}", "parquet"), f"read_{reader}")
        small, large, store = (folder / name for name in (f"a.{form}", f"b.{form}", "imported"))
        for label, shape in _SHAPES.items():
            _write(small, _ROWS, **shape)
            timers = {
                "ours": lambda file=small, store=store: _import(file, store),
                f"`pyarrow.{reader}`": lambda file=small, read=read: seconds(lambda: read(file)),
            }
            yield from against(f"importing {form}, {label}", medians(timers, 6, skipped=1))
        _write(small, _ROWS)
        _write(large, 10 * _ROWS)
        timers = {
            name: lambda file=file, store=store: _import(file, store)
            for name, file in (("ours", large), ("200,000 rows", small))
        }
        yield from against(f"importing {form}, 2M rows", medians(timers, 3))
        command = [sys.executable, "-c", _MEMORY, str(large), str(store)]
        peak = int(subprocess.run(command, capture_output=True, check=True).stdout)
        yield f"Peak memory, importing 2M rows of {form}: {peak / 1e6:.0f} MB"
        shutil.rmtree(store)
        large.unlink()


def _import(file: Path, store: Path) -> float:
    taken = seconds(lambda: import_dataset(file, store))
    shutil.rmtree(store)
    return taken


def _write(
    file: Path,
    count: int,
    *,
    length: int = 1000,
    width: int = 1,
    has_lists: bool = False,
    has_text: bool = False,
) -> None:
    """`width` episodes take turns. Floats have all their digits, as Python prints them."""
    random = np.random.default_rng(0)
    with file.open("w", newline="") as opened:
        writer = csv.writer(opened)
        for number in range(count):
            turn, env = divmod(number, width)
            *obs, reward = random.normal(size=18).tolist()
            row: dict[str, Any] = {"episode": turn // length * width + env}
            for name, values in (("obs", obs), ("action", random.normal(size=5).tolist())):
                parts = {f"{name}_{place}": value for place, value in enumerate(values)}
                row |= {name: values} if has_lists else parts
            row |= {"reward": reward, "truncated": int(turn % length == length - 1)}
            row |= {"task": f"pick up block {number % 977}, then wait"} if has_text else {}
            if file.suffix == ".jsonl":
                opened.write(json.dumps(row) + "\n")
            else:
                writer.writerows([row.values()] if number else [row.keys(), row.values()])
