"""`diskreplay import` and `diskreplay export`."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console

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
