"""`diskreplay verify`, `repair`, `compact` and `gc`."""

import numpy as np

from diskreplay_cli.output import Facts, counted, say, size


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
    flags = "--apply --guess" if plan["unknown"] else "--apply"
    say("Done:" if plan["applied"] else f"The plan, which {flags} carries out:", "bold")
    if plan["rebuilds_index"]:
        say("- Rebuild the index.")
    for sentence in plan["unknown"]:
        say(f"  {sentence}")
    say("- Copy out the whole episodes, and move the damaged files to damaged/ in the store.")
    for tag in sorted({tag for each in plan["damage"] for tag in each["tags"]}):
        place = plan["kept_tags"] or "a store under damaged/"
        say(f"- Remove the tag {tag!r}, and keep what is sound of it in {place}.")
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
