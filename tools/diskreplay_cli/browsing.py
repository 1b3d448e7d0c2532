"""`diskreplay episodes` and `diskreplay show`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

import diskreplay as dr
from diskreplay.offline import select_episodes
from diskreplay_cli import frames
from diskreplay_cli.output import Facts, counted, say, table

_LISTED = ("id", "length", "return", "finished", "meta")
_MOST_VALUES_SHOWN = 8


def episodes(
    store: dr.Store, conditions: Facts, *, sort: str, descending: bool, limit: int
) -> Facts:
    """The first `limit` episodes that meet the conditions of `select_episodes`; 0 is all."""
    listed = store.episodes()
    chosen = select_episodes(store, **conditions) if conditions else listed["id"]
    rows = np.flatnonzero(np.isin(listed["id"], chosen))
    keys = listed[sort][rows]
    shown = rows[np.argsort(-keys if descending else keys, kind="stable")][: limit or None]
    columns = (listed[name][shown].tolist() for name in _LISTED)
    found = [dict(zip(_LISTED, row, strict=True)) for row in zip(*columns, strict=True)]
    return {"matching": len(rows), "episodes": found}


def show_episodes(found: Facts) -> None:
    """Print `episodes` for people."""
    rows = (
        (each["id"], each["length"], f"{each['return']:.6g}", each["finished"], _text(each["meta"]))
        for each in found["episodes"]
    )
    table(_LISTED, rows, left=0)
    say(f"{len(found['episodes']):,} of {counted(found['matching'], 'matching episode')}")


def leaves(columns: Any, label: str = "") -> dict[str, Any]:
    """Nested columns, by their paths."""
    if not isinstance(columns, Mapping) and type(columns) not in (tuple, list):
        return {label: columns}
    parts = columns.items() if isinstance(columns, Mapping) else enumerate(columns)
    return {
        path: leaf
        for key, part in parts
        for path, leaf in leaves(part, f"{label}/{key}" if label else str(key)).items()
    }


def steps(columns: Mapping[str, Any], limit: int) -> Facts:
    """The first `limit` rows of an episode's `leaves`; 0 is all."""
    return {"columns": {name: rows[: limit or None].tolist() for name, rows in columns.items()}}


def show_steps(columns: Mapping[str, Any], limit: int) -> None:
    """Print the first `limit` rows for people. A large value shows only its dtype and shape."""
    length = max(map(len, columns.values()))
    shown = range(min(length, limit or length))
    rows = (
        [t, *(_cell(each[t]) if t < len(each) else "" for each in columns.values())] for t in shown
    )
    table(["row", *columns], rows, left=0)
    say(f"{len(shown):,} of {counted(length, 'row')}")


def write_frames(columns: Mapping[str, Any], column: str | None, file: str) -> None:
    """Write an image column as a film or as a strip, as the file's suffix says."""
    images = frames.images_in(columns)
    encode = {".gif": frames.gif, ".png": frames.png}.get(Path(file).suffix.lower())
    if encode is None:
        raise click.UsageError(f"--frames needs a .gif or .png file, got {file!r}.")
    if (name := column or next(iter(images), "")) not in images:
        raise click.UsageError(f"--frames needs a column of uint8 images, among {list(images)}.")
    Path(file).write_bytes(encode(images[name]))


def _cell(value: Any) -> str:
    if not isinstance(value, np.ndarray | np.generic):
        return _text(value)
    if value.size > _MOST_VALUES_SHOWN:
        return f"{value.dtype} {value.shape}"
    return " ".join(f"{v:.4g}" if isinstance(v, float) else str(v) for v in value.ravel().tolist())


def _text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
