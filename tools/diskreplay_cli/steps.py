"""`diskreplay show`. It reads only the rows that it shows, a block at a time."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from diskreplay.offline.images import is_image
from diskreplay.offline.scanning import Part, StoredEpisode
from diskreplay_cli import frames
from diskreplay_cli.output import as_text, counted, json_text, say, table, write_file

_MOST_VALUES_SHOWN = 8
_VALUES_AT_ONCE = 1 << 16


def leaves(columns: Any, label: str = "") -> dict[str, Any]:
    """Nested columns, by their paths."""
    if not isinstance(columns, Mapping | tuple):
        return {label: columns}
    parts = columns.items() if isinstance(columns, Mapping) else enumerate(columns)
    return {
        path: leaf
        for key, part in parts
        for path, leaf in leaves(part, f"{label}/{key}" if label else str(key)).items()
    }


class Leaf:
    """One array of an episode, which is read when it is asked for."""

    def __init__(self, episode: StoredEpisode, part: Part) -> None:
        self.name, self.path = part.keys[0], part.path
        self.is_image = is_image(part.dtype, part.shape)
        self._episode, self._part = episode, part

    def blocks(self, most_rows: int | None = None) -> Iterator[Any]:
        """Its rows, or the first `most_rows`."""
        return (self._read(*bounds) for bounds in self._episode.block_bounds(most_rows))

    def strip(self) -> bytes:
        """A PNG of a few of its frames."""
        rows = frames.rows_for_strip(len(self._episode))
        return frames.png(np.concatenate([self._read(row, row + 1) for row in rows]))

    def _read(self, start: int, stop: int) -> Any:
        return self._episode.read_part(start, stop, self._part)


def leaves_of(episode: StoredEpisode) -> dict[str, Leaf]:
    """By their paths."""
    return {"/".join(map(str, part.keys)): Leaf(episode, part) for part in episode.parts()}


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
    """Print the first `limit` rows for people. A large value shows only its dtype and shape."""
    rows = (
        [row, *map(_cell, values)]
        for start, stop in episode.block_bounds(limit or None)
        for row, *values in zip(
            range(start, stop), *leaves(episode.read(start, stop)).values(), strict=True
        )
    )
    table(["row", *leaves_of(episode)], rows, left=0)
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


def _cell(value: Any) -> str:
    if isinstance(value, bytes):
        return counted(len(value), "byte")
    if not isinstance(value, np.ndarray | np.generic):
        return as_text(value)
    if value.size > _MOST_VALUES_SHOWN:
        return f"{value.dtype} {value.shape}"
    return " ".join(f"{v:.4g}" if isinstance(v, float) else str(v) for v in value.ravel().tolist())
