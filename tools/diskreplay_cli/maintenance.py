"""`diskreplay verify`, `repair`, `compact`, `gc`, `tag` and `delete`."""

from collections.abc import Sequence

import numpy as np

import diskreplay as dr
from diskreplay_cli.output import Facts, counted, say, size, table


def show_verified(found: Facts) -> None:
    """Print what `verify` returned."""
    _show_damage(found["damage"])
    if found["ok"]:
        say(f"Version {found['version']} is sound: {counted(found['files'], 'file')} checked.")
    else:
        say(
            f"{counted(len(found['damage']), 'damaged file')}. `diskreplay repair` shows a plan.",
            "bold",
        )


def show_repaired(plan: Facts) -> None:
    """Print what `repair` returned."""
    if not plan["needed"]:
        say("The store is sound, so there is nothing to repair.")
        return
    _show_damage(plan["damage"])
    say("Done:" if plan["applied"] else "The plan, which --apply carries out:", "bold")
    if plan["rebuilds_index"]:
        say("- Rebuild the index from the segments. Steps that were deleted or evicted last, or")
        say("  whose commit had not landed, may come back.")
    say("- Copy out the whole episodes, and move the damaged files to damaged/ in the store.")
    for tag in sorted({tag for each in plan["damage"] for tag in each["tags"]}):
        say(f"- Remove the tag {tag!r}.")
    for name, steps in plan["steps"].items():
        say(f"- Leave table {name!r} with {counted(steps, 'step')}.")


def show_compacted(found: Facts) -> None:
    """Print what `compact` returned."""
    verb = "would become" if found["dry_run"] else "became"
    say(f"{counted(found['segments_before'], 'segment')} {verb} {found['segments_after']:,}.")


def show_collected(found: Facts) -> None:
    """Print what `gc` returned."""
    for name in found["files"] if found["dry_run"] else ():
        say(name)
    verb = "Would delete" if found["dry_run"] else "Deleted"
    say(f"{verb} {counted(len(found['files']), 'file')} ({size(found['bytes'])}).")


def tag(path: str, name: str | None, *, delete: bool, replace: bool, dry_run: bool) -> Facts:
    """Add or remove a tag, and return all tags."""
    with dr.open(path) as store:  # Mode "a" would make a store of a mistyped path.
        tags, version = store.tags, store.version
    if name is None:
        return {"tags": tags}
    if dry_run:
        others = {other: number for other, number in tags.items() if other != name}
        return {"tags": others if delete else {name: version} | (others if replace else tags)}
    with dr.open(path, "a") as store:
        if delete:
            store.untag(name)
        else:
            store.tag(name, replace=replace)
        return {"tags": store.tags}


def show_tags(found: Facts) -> None:
    """Print what `tag` returned."""
    if found["tags"]:
        table(["tag", "version"], found["tags"].items())
    else:
        say("There are no tags.")


def delete(path: str, table_name: str, ids: Sequence[int], *, dry_run: bool) -> Facts:
    """Delete episodes, and return how many steps they had."""
    with dr.open(path, table=table_name) as store:
        for episode_id in set(ids):
            store.episode(episode_id, [])  # Raises for one that is not live.
        episodes = store.episodes()
    steps = int(episodes["length"][np.isin(episodes["id"], ids)].sum())
    if not dry_run:
        with dr.open(path, "a", table=table_name) as store:
            store.delete_episodes(ids)
    return {"episodes": sorted(set(ids)), "steps": steps, "dry_run": dry_run}


def show_deleted(found: Facts) -> None:
    """Print what `delete` returned."""
    verb = "Would delete" if found["dry_run"] else "Deleted"
    episodes, steps = counted(len(found["episodes"]), "episode"), counted(found["steps"], "step")
    say(f"{verb} {episodes} with {steps}.")


def _show_damage(damage: list[Facts]) -> None:
    for each in damage:
        say(f"{each['file']}: {each['problem']}", "red")
        if each["table"] is not None:
            ids = np.array(each["episodes"], np.int64)
            runs = np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1) if len(ids) else []
            told = ", ".join(
                f"{run[0]}-{run[-1]}" if len(run) > 8 else ", ".join(map(str, run)) for run in runs
            )
            cost = counted(len(ids), "episode") + (told and f": {told}")
            say(f"  It costs table {each['table']!r} {cost}.")
        if each["tags"]:
            say(f"  These tags need it: {', '.join(map(repr, each['tags']))}.")
