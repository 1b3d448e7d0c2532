"""`diskreplay estimate`."""

import re
from collections.abc import Mapping
from typing import Any

import click
import numpy as np

import diskreplay as dr
from diskreplay_cli import browsing
from diskreplay_cli.output import Facts, say, size, table

_SHAPE = re.compile(r"(bool|u?int(?:8|16|32|64)|float(?:16|32|64))(?::([1-9]\d*(?:x[1-9]\d*)*))?")


def of_store(
    path: str, name: str, version: str | None, capacity: int, cache: str | None, **writing: Any
) -> Facts:
    """By the compression that a table has reached, and the rate at which it was written."""
    with browsing.opened(path, name, version) as store:
        return dr.estimate(store, capacity, cache=cache, **writing)


def of_shapes(
    columns: Mapping[str, str], capacity: int, cache: str | None, **writing: Any
) -> Facts:
    """For columns such as {"obs": "uint8:84x84"}, as if they did not compress."""
    step = {}
    for name, text in columns.items():
        if (match := _SHAPE.fullmatch(text)) is None:
            raise click.UsageError(f"--column needs a form like obs=uint8:84x84, got {text!r}.")
        try:
            shape = [int(side) for side in match[2].split("x")] if match[2] else []
            step[name] = np.broadcast_to(np.zeros((), match[1]), shape)
        except ValueError as error:
            raise click.UsageError(
                f"The shape of --column {name!r} is too large: a step takes at most 256 MiB, in 32 "
                f"axes, got {text:.60}."
            ) from error
    return dr.estimate(step, capacity, cache=cache, **writing)


def show(found: Facts) -> None:
    """Print an estimate for people."""
    labels = {
        "raw_bytes": "Raw",
        "disk_bytes": "On disk",
        "dropped_bytes": "Of that, dropped files in their grace period",
        "ram_bytes": "In RAM, with a writer and priorities",
        "ram_limit": "RAM here",
    }
    table(["when full", "size"], [(label, size(found[key])) for key, label in labels.items()])
    if found["bytes_per_second"]:
        say(f"Dropped files are counted at a rate of {size(found['bytes_per_second'])}/s.")
    else:
        say("No rate of writing is known. To count dropped files, give --steps-per-second.")
