"""`diskreplay show`. It reads only the rows that it shows, a block at a time."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from diskreplay.offline.scanning import StoredEpisode
from diskreplay_cli import frames
from diskreplay_cli.leaves import MOST_VALUES_IN_A_TABLE, cell, leaves_of
from diskreplay_cli.output import counted, json_text, say, table
from diskreplay_cli.output_files import write_file

_VALUES_AT_ONCE = 1 << 16


def print_json(episode: StoredEpisode, limit: int) -> None:
    """Print `{"columns": {path: rows}}` for the first `limit` rows; 0 is all."""
    click.echo('{\n  "columns": {', nl=False)
    for place, (path, leaf) in enumerate(leaves_of(episode).items()):
        separator = f"{',' if place else ''}\n    {json.dumps(path)}: ["
        for block in leaf.blocks(limit or None):
            size = max(_VALUES_AT_ONCE * len(block) // block.size, 1)
            for start in range(0, len(block), size):
                items = json_text(block[start : start + size].tolist())[1:-2]
                click.echo(separator + items.replace("\n", "\n    "), nl=False)
                separator = ","
        click.echo("\n    ]", nl=False)
    click.echo("\n  }\n}")


def print_table(episode: StoredEpisode, limit: int) -> None:
    """Print the first `limit` rows for people: as a table, or one by one if they are wide."""
    columns = leaves_of(episode)
    rows = (
        [row, *map(cell, values)]
        for start, stop in episode.block_bounds(limit or None)
        for row, *values in zip(
            range(start, stop), *_by_path(episode.read(start, stop)).values(), strict=True
        )
    )
    if all(leaf.size <= MOST_VALUES_IN_A_TABLE for leaf in columns.values()):
        table(["row", *columns], rows, left=0)
    else:
        width = max(map(len, columns))
        for row, *cells in rows:
            say(f"row {row}", "bold")
            for name, values in zip(columns, cells, strict=True):
                say(f"  {name:{width}}  {values}")
    say(f"{min(len(episode), limit or len(episode)):,} of {counted(len(episode), 'row')}")


def write_frames(episode: StoredEpisode, column: str | None, file: str) -> None:
    """Write an image column as a film or as a strip, as the file's suffix says."""
    images = {path: leaf for path, leaf in leaves_of(episode).items() if leaf.is_image}
    # As `info` prints them, which differs for a key with a slash.
    column = next((path for path, leaf in images.items() if leaf.path == column), column)
    if (suffix := Path(file).suffix.lower()) not in (".gif", ".png"):
        raise click.UsageError(f"--frames needs a .gif or .png file, got {file!r}.")
    if (name := column or next(iter(images), "")) not in images:
        raise click.UsageError(f"--frames needs a column of uint8 images, among {list(images)}.")
    leaf = images[name]
    write_file(file, frames.gif(leaf.blocks()) if suffix == ".gif" else [leaf.strip()])


def _by_path(columns: Any, label: str = "") -> dict[str, Any]:
    """Nested columns, by their paths."""
    if not isinstance(columns, Mapping | tuple):
        return {label: columns}
    parts = columns.items() if isinstance(columns, Mapping) else enumerate(columns)
    return {
        path: leaf
        for key, part in parts
        for path, leaf in _by_path(part, f"{label}/{key}" if label else str(key)).items()
    }
