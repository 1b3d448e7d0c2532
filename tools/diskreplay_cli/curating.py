"""`diskreplay tag`, `delete`, `label` and `restore`."""

from collections.abc import Sequence

import click
import numpy as np

import diskreplay as dr
from diskreplay.offline.scanning import episodes_without_meta
from diskreplay_cli import browsing
from diskreplay_cli.output import Facts, counted, say, table


def tag(path: str, name: str | None, *, delete: bool, replace: bool, dry_run: bool) -> Facts:
    """Add or remove a tag, and return all tags."""
    with dr.open(path) as store:  # Mode "a" would make a store of a mistyped path.
        tags, version = store.tags, store.version
    if name is None:
        return {"tags": tags}
    if dry_run:
        if delete and name not in tags:
            raise click.UsageError(f"There is no tag {name!r} to delete.")
        if name in tags and not (delete or replace):
            raise click.UsageError(f"The tag {name!r} exists. Choose another, or add --replace.")
        others = {other: number for other, number in tags.items() if other != name}
        return {"tags": others if delete else others | {name: version}}
    with dr.open(path, "a") as store:
        if delete:
            store.untag(name)
        else:
            store.tag(name, replace=replace, tables=store.tables or None)
        return {"tags": store.tags}


def show_tags(found: Facts) -> None:
    """Print what `tag` returned."""
    if found["tags"]:
        table(["tag", "version"], found["tags"].items())
    else:
        say("There are no tags.")


def delete(path: str, table_name: str, ids: Sequence[int], *, dry_run: bool) -> Facts:
    """Delete episodes, and return how many steps they had."""
    with _opened_to_edit(path, table_name, dry_run=dry_run) as store:
        for episode_id in set(ids):
            store.episode(episode_id, [])  # Raises for one that is not live.
        episodes = episodes_without_meta(store)
        if not dry_run:
            store.delete_episodes(ids)
    steps = int(episodes["length"][np.isin(episodes["id"], ids)].sum())
    return {"episodes": sorted(set(ids)), "steps": steps, "dry_run": dry_run}


def show_deleted(found: Facts) -> None:
    """Print what `delete` returned."""
    verb = "Would delete" if found["dry_run"] else "Deleted"
    episodes, steps = counted(len(found["episodes"]), "episode"), counted(found["steps"], "step")
    say(f"{verb} {episodes} with {steps}.")


def label(
    path: str, name: str, ids: Sequence[int], conditions: Facts, entries: Facts, *, dry_run: bool
) -> Facts:
    """Merge entries into the meta of the episodes that have these ids and meet the conditions."""
    with _opened_to_edit(path, name, dry_run=dry_run) as store:
        chosen = browsing.chosen(store, ids, conditions)
        if not dry_run:
            store.update_meta(chosen, entries)
    return {"episodes": chosen.tolist(), "dry_run": dry_run}


def show_labelled(found: Facts) -> None:
    """Print what `label` returned."""
    verb = "Would label" if found["dry_run"] else "Labelled"
    say(f"{verb} {counted(len(found['episodes']), 'episode')}.")


def restore(path: str, tag: str, chosen: Sequence[str], *, dry_run: bool) -> Facts:
    """Return each table's steps and episodes `before` and `after`, and the new `version`."""
    with dr.open(path, cache=0) as now, dr.open(path, version=tag, cache=0) as then:
        names = sorted({*now.tables, *then.tables})
        if unknown := [name for name in chosen if name not in names]:
            raise click.UsageError(f"There is no table {unknown[0]!r}. The tables are {names}.")
        going_back = list(chosen) or now.tagged_tables(tag)
        tables = {
            name: {
                "before": _size(now, name),
                "after": _size(then if name in going_back else now, name),
            }
            for name in names
        }
        version = now.version
    if not dry_run:
        with dr.open(path, "a") as store:
            version = store.restore(tag, tables=going_back or None)
    return {
        "tag": tag,
        "version": version,
        "tables": tables,
        "restored": going_back,
        "dry_run": dry_run,
    }


def show_restored(found: Facts) -> None:
    """Print what `restore` returned."""
    rows = (
        [name, *(f"{each[when][what]:,}" for what in ("steps", "episodes") for when in each)]
        for name, each in found["tables"].items()
    )
    table(["table", "steps before", "after", "episodes before", "after"], rows)
    if staying := [name for name in found["tables"] if name not in found["restored"]]:
        say(f"These tables stay as they are, unless --table names them: {staying}.")
    if found["dry_run"]:
        say(f"Would restore {found['tag']!r}. Nothing was changed.")
    else:
        say(f"Restored {found['tag']!r}, as version {found['version']}.")
        say("To undo this, restore the tag 'before-restore'.")


def _opened_to_edit(path: str, name: str, *, dry_run: bool) -> dr.Store:
    """One handle to choose episodes and to change them, so that the table is loaded only once."""
    dr.open(path, table=name).close()  # Mode "a" would make a store of a mistyped path.
    return dr.open(path, "r" if dry_run else "a", table=name, cache=0)


def _size(store: dr.Store, name: str) -> Facts:
    stats = store.table(name).stats() if name in store.tables else {}
    return {key: stats.get(key, 0) for key in ("steps", "episodes")}
