"""Opening a version of a store, choosing episodes, and `diskreplay episodes`."""

from collections.abc import Sequence
from typing import Any

import click
import numpy as np

import diskreplay as dr
from diskreplay.offline import redaction, scanning, select_episodes
from diskreplay_cli.output import Facts, as_text, counted, say, table
from diskreplay_cli.typed_values import NumberLikeText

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
    found = _selected(store, conditions)
    for episode_id in np.setdiff1d(ids, found).tolist():
        store.episode(episode_id, [])  # Raises for one that is not live.
    return found[np.isin(found, ids)] if ids else found


def episodes(
    store: dr.Store, conditions: Facts, *, sort: str, descending: bool, limit: int
) -> Facts:
    """The first `limit` episodes that meet the conditions of `select_episodes`; 0 is all."""
    listed = scanning.episodes_without_meta(store)
    chosen = _selected(store, conditions) if conditions else listed["id"]
    if sort == "return":
        select_episodes(store, min_return=0)  # Raises for a table without rewards.
    rows = np.flatnonzero(np.isin(listed["id"], chosen))
    keys = listed[sort][rows]
    shown = rows[np.argsort(-keys if descending else keys, kind="stable")][: limit or None]
    # A listing has its episodes in the table's order.
    facts = redaction.episodes(store, scanning.Listing(store, listed["id"][shown]).facts)
    places = np.sort(shown).searchsorted(shown)
    columns = (facts[name][places].tolist() for name in _LISTED)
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


def _selected(store: dr.Store, conditions: Facts) -> Any:
    """`select_episodes`. Refuses to find nothing for 0.50 where episodes have the number 0.5."""
    for key, value in conditions.get("meta", {}).items():
        if (
            isinstance(value, NumberLikeText)
            and not len(select_episodes(store, meta={key: value}))
            and len(select_episodes(store, meta={key: value.number}))
        ):
            raise click.UsageError(
                f"No episode has the text {value!r} as {key!r}, but some have the number "
                f"{as_text(value.number)}. To choose those, write {key}={as_text(value.number)}."
            )
    return select_episodes(store, **conditions)
