"""Opening a version of a store, choosing episodes, and `diskreplay episodes`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import diskreplay as dr
from diskreplay.offline import select_episodes
from diskreplay_cli.output import Facts, as_text, counted, say, table

_LISTED = ("id", "length", "return", "finished", "meta")


def version_named(path: str, text: str | None) -> int | str | None:
    """What `--version` means: a tag, or else a number."""
    if text is None or not text.isdecimal():
        return text
    with dr.open(path, cache=0) as store:
        return text if text in store.tags else int(text)


def opened(path: str, name: str, version: str | None) -> dr.Store:
    """A table, for a command that reads it."""
    return dr.open(path, table=name, version=version_named(path, version), cache=0)


def chosen(store: dr.Store, ids: Sequence[int], conditions: Facts) -> Any:
    """The ids that meet the conditions of `select_episodes`, among `ids` if there are any."""
    found = select_episodes(store, **conditions)
    for episode_id in np.setdiff1d(ids, store.episodes()["id"]).tolist():
        store.episode(episode_id, [])  # Raises.
    return found[np.isin(found, ids)] if ids else found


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
        (
            each["id"],
            each["length"],
            f"{each['return']:.6g}",
            each["finished"],
            as_text(each["meta"]),
        )
        for each in found["episodes"]
    )
    table(_LISTED, rows, left=0)
    say(f"{len(found['episodes']):,} of {counted(found['matching'], 'matching episode')}")
