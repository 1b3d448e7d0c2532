"""Printing. What a store holds is shown as text, never as markup or terminal codes."""

import base64
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Facts = dict[str, Any]

# Rich holds a whole table, and takes long over each cell.
_MOST_ROWS_LAID_OUT = 1000
_ONE_LINE = json.JSONEncoder(ensure_ascii=False)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, which is the status for damage."""
        raise BrokenPipeError


def report(facts: Facts, show: Callable[[Facts], None], *, as_json: bool) -> None:
    """Print `facts` as JSON, or for people."""
    if as_json:
        click.echo(json_text(facts))
    else:
        show(facts)


def json_text(value: object) -> str:
    """What `--json` prints."""
    return json.dumps(_strict(value), indent=2)


def as_text(value: object) -> str:
    """A JSON value on one line, for people."""
    return _ONE_LINE.encode(value)


def printable(value: object) -> str:
    """`value` as text, with each control character spelled out."""
    if (text := str(value)).isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str = "", style: str = "") -> None:
    """Print one line."""
    _Console(soft_wrap=True).print(Text(printable(text), style))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1) -> None:
    """Print a table whose first `left` columns are words, and the rest figures."""
    rows = iter(rows)
    first = list(itertools.islice(rows, _MOST_ROWS_LAID_OUT + 1))
    if len(first) > _MOST_ROWS_LAID_OUT:
        _long_table(itertools.chain([headings], first, rows), left)
        return
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for place, heading in enumerate(headings):
        justify: Any = "left" if place < left else "right"
        grid.add_column(Text(printable(heading)), justify=justify, overflow="fold")
    for row in first:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = _Console()
    # In a pipe nothing is folded, so that each row can be searched for.
    (console if console.is_terminal else _Console(width=10_000)).print(grid)


def _long_table(rows: Iterator[Sequence[object]], left: int) -> None:
    """Print rows as they come. Columns widen as they need to, and nothing is folded."""
    widths: list[int] = []
    while page := [list(map(printable, r)) for r in itertools.islice(rows, _MOST_ROWS_LAID_OUT)]:
        needed = (max(map(len, column)) for column in zip(*page, strict=True))
        widths = list(map(max, itertools.zip_longest(needed, widths, fillvalue=0)))
        cells = (f"{{:{'<' if place < left else '>'}{w}}}" for place, w in enumerate(widths))
        line = f" {'   '.join(cells)} "
        click.echo("\n".join(line.format(*row) for row in page))


def counted(count: int, noun: str) -> str:
    """A number of things."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    """Bytes, in powers of 1000."""
    power = min(int(math.log10(max(count, 1))) // 3, 5)
    return f"{count / 1000**power:.1f} {' kMGTP'[power]}B" if power else f"{count:.0f} B"


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null. Bytes become base64."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
