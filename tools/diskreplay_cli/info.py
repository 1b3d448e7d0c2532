"""`diskreplay info`."""

import textwrap

import diskreplay as dr
from diskreplay import kernels
from diskreplay.offline import redaction
from diskreplay.offline.overlays import saved_overlays
from diskreplay.offline.priorities import live_priorities
from diskreplay_cli.output import Facts, as_text, say, size, table

_TABLE_FACTS = ("steps", "episodes", "capacity", "segments", "raw_bytes", "disk_bytes", "columns")
_WIDEST_ATTR = 100
_FREEABLE = {
    "gc_bytes": ("Dropped files", "gc"),
    "grace_bytes": ("Dropped files in their grace period", "gc --grace 0"),
    "compact_bytes": ("Dropped data beside live data", "compact, then gc"),
    "tag_bytes": ("Files that only tags need", "tag --delete, then gc"),
}
_KERNELS = {
    "compiled": "compiled",
    "numpy": "NumPy, which is slower. Install with a C compiler, and unset DISKREPLAY_KERNELS.",
}


def facts(store: dr.Store) -> Facts:
    """What the store holds, at one version."""
    stats = {name: store.table(name).stats() for name in store.tables}
    freeable = dr.freeable(store.path)
    return {
        "path": store.path,
        "version": store.version,
        "tables": {
            name: {key: stats[name][key] for key in _TABLE_FACTS}
            | ({"attrs": attrs} if (attrs := redaction.table_attrs(store.table(name))) else {})
            for name in stats
        },
        "tags": store.tags,
        "kernels": kernels.IN_USE,
        "freeable_bytes": sum(freeable.values()),
        "freeable": freeable,
        "priority_runs": [
            {"run": run, "table": name, "steps": len(priorities)}
            for name in stats
            for run, priorities in live_priorities(store.table(name))
        ],
        "overlays": [overlay for name in stats for overlay in saved_overlays(store.table(name))],
    }


def show(store: Facts) -> None:
    """Print `facts` for people."""
    say(f"{store['path']}, version {store['version']}", "bold")
    if not store["tables"]:
        say("The store is empty.")
    for name, each in store["tables"].items():
        steps, capacity = each["steps"], each["capacity"]
        use = f", {steps / capacity:.0%} of its capacity of {capacity:,}" if capacity else ""
        say()
        say(f"Table {name!r}: {steps:,} steps in {each['episodes']:,} episodes{use}", "bold")
        rows = [
            (label, _kind(column), str(tuple(column["shape"])), *_sizes(column))
            for label, column in each["columns"].items()
        ]
        rows.append(("(all)", "", "", *_sizes(each)))
        table(["column", "dtype", "shape", "raw", "on disk", "ratio"], rows, left=3)
        for key, value in each.get("attrs", {}).items():
            say(textwrap.shorten(f"{key}: {as_text(value)}", _WIDEST_ATTR))
    if store["tags"]:
        say()
        table(["tag", "version"], store["tags"].items())
    if runs := store["priority_runs"]:
        say()
        table(["priority run", "table", "steps"], (run.values() for run in runs), left=2)
    if overlays := store["overlays"]:
        say()
        overlay_rows = [
            (each["name"], each["table"], ", ".join(each["columns"]), size(each["disk_bytes"]))
            for each in overlays
        ]
        table(["overlay", "table", "columns", "on disk"], overlay_rows, left=3)
    if parts := {key: count for key, count in store["freeable"].items() if count}:
        say()
        say(f"{size(store['freeable_bytes'])} can be freed", "bold")
        table(["what", "by", "size"], [(*_FREEABLE[k], size(n)) for k, n in parts.items()], left=2)
    say()
    say(f"Kernels: {_KERNELS[store['kernels']]}")


def _kind(column: Facts) -> str:
    return f"{column['dtype']} as {column['codec']}" if "codec" in column else column["dtype"]


def _sizes(part: Facts) -> tuple[str, str, str]:
    raw, disk = part["raw_bytes"], part["disk_bytes"]
    return size(raw), size(disk), f"{raw / disk:.1f}x" if disk else ""
