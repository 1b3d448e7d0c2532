"""Printing. What a store holds is shown as text, never as markup or terminal codes."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Facts = dict[str, Any]


def report(facts: Facts, show: Callable[[Facts], None], *, as_json: bool) -> None:
    """Print `facts` as JSON, or for people."""
    if as_json:
        click.echo(json.dumps(_strict(facts), indent=2))
    else:
        show(facts)


def printable(value: object) -> str:
    """`value` as text, with each control character spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def say(text: str = "", style: str = "") -> None:
    """Print one line."""
    Console(soft_wrap=True).print(Text(printable(text), style))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1) -> None:
    """Print a table whose first `left` columns are words, and the rest figures."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for place, heading in enumerate(headings):
        justify: Any = "left" if place < left else "right"
        grid.add_column(Text(printable(heading)), justify=justify, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    # In a pipe nothing is folded, so that each row can be searched for.
    (console if console.is_terminal else Console(width=10_000)).print(grid)


def counted(count: int, noun: str) -> str:
    """A number of things."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    """Bytes, in powers of 1000."""
    power = min(int(math.log10(max(count, 1))) // 3, 5)
    return f"{count / 1000**power:.1f} {' kMGTP'[power]}B" if power else f"{count:.0f} B"


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
