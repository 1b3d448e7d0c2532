"""`diskreplay import`, `export` and `copy`."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console

import diskreplay as dr
from diskreplay_cli import browsing
from diskreplay_cli.output import Facts, counted, say


@contextlib.contextmanager
def progress(verb: str) -> Iterator[Callable[[int], None]]:
    """Counts steps on standard error, where that is a terminal."""
    total = 0

    def count(steps: int) -> None:
        nonlocal total
        total += steps
        status.update(f"{verb}: {counted(total, 'step')}")

    with Console(stderr=True).status(verb, spinner="line") as status:
        yield count


def chosen(path: str, table: str, ids: list[int], conditions: Facts, version: str | None) -> Facts:
    """The `version` and the `episodes` that a command's flags mean."""
    if not ids and not conditions:
        return {"version": browsing.version_named(path, version)}
    with browsing.opened(path, table, version) as store:
        if not len(episodes := browsing.chosen(store, ids, conditions)):
            raise dr.EmptyError(f"No episode of table {table!r} meets these conditions.")
        return {"version": store.version, "episodes": episodes}


def show_copied(found: Facts) -> None:
    """Print what was written."""
    say(f"Copied version {found['version']}.", "bold")
    for name, each in found["tables"].items():
        say(f"Table {name!r}: {_amount(each)}")


def show_imported(found: Facts) -> None:
    """Print what was found and assumed."""
    say(f"Imported as {found['format']}.", "bold")
    for name, each in found["tables"].items():
        say(f"Table {name!r}: {_amount(each)}, {each['unfinished']:,} unfinished")
    _show_notes(found)


def show_exported(found: Facts) -> None:
    """Print what was written, and what the format could not keep."""
    say(f"Exported {_amount(found)} as {found['format']}.", "bold")
    _show_notes(found)


def _amount(found: Facts) -> str:
    return f"{counted(found['steps'], 'step')} in {counted(found['episodes'], 'episode')}"


def _show_notes(found: Facts) -> None:
    for note in found["notes"]:
        say(f"- {note}")
