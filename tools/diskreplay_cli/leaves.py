"""An episode's arrays as `show` and the pages take them: read in blocks, named and put in words."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from diskreplay.offline.images import is_image
from diskreplay.offline.scanning import Part, StoredEpisode
from diskreplay_cli import frames
from diskreplay_cli.output import as_text, counted

# Of one step of a column: the most numbers that are shown, and that are shown in a table.
_MOST_VALUES, MOST_VALUES_IN_A_TABLE = 256, 8
_IN_A_STRIP = 8
_LONGEST_STRIDE_READ_THROUGH = 16


class Leaf:
    """One array of an episode, which is read when it is asked for."""

    def __init__(self, episode: StoredEpisode, part: Part) -> None:
        self.name, self.path = part.keys[0], part.path
        self.dtype, self.size = part.dtype, math.prod(part.shape)
        self.is_image = is_image(part.dtype, part.shape)
        self._episode, self._part = episode, part

    def __len__(self) -> int:
        return len(self._episode)

    def blocks(self, most_rows: int | None = None) -> Iterator[Any]:
        """Its rows, or the first `most_rows`."""
        return (self._read(*bounds) for bounds in self._episode.block_bounds(most_rows))

    def every(self, stride: int) -> Iterator[Any]:
        """Blocks of its rows whose numbers are multiples of `stride`."""
        if stride > _LONGEST_STRIDE_READ_THROUGH:
            return (self._read(row, row + 1) for row in range(0, len(self), stride))
        bounds = self._episode.block_bounds()
        return (self._read(start, stop)[-start % stride :: stride] for start, stop in bounds)

    def few(self, most: int) -> Any:
        """Some of its rows, from the first to the last."""
        rows = np.unique(np.linspace(0, len(self) - 1, most).round().astype(int)).tolist()
        return np.concatenate([self._read(row, row + 1) for row in rows])

    def strip(self) -> bytes:
        """A PNG of a few of its frames."""
        return frames.png(self.few(_IN_A_STRIP))

    def dimension_names(self) -> list[str]:
        """Those of the first numbers of a step."""
        return dimension_names(self._episode.store.attrs, self.path, self._part.shape)

    def _read(self, start: int, stop: int) -> Any:
        return self._episode.read_part(start, stop, self._part)


def leaves_of(episode: StoredEpisode) -> dict[str, Leaf]:
    """By their paths."""
    return {"/".join(map(str, part.keys)): Leaf(episode, part) for part in episode.parts()}


def dimension_names(attrs: Mapping[str, Any], path: str, shape: tuple[int, ...]) -> list[str]:
    """For the first numbers of a step: their `names` in attrs, or else their indexes."""
    given = names.get(path) if isinstance(names := attrs.get("names"), Mapping) else None
    if isinstance(given, Mapping):  # LeRobot may group them, as {"motors": [...]}.
        given = [name for own in given.values() if isinstance(own, list) for name in own]
    if isinstance(given, list) and len(given) == math.prod(shape):
        return list(map(str, given[:_MOST_VALUES]))
    places = np.unravel_index(range(min(math.prod(shape), _MOST_VALUES)), shape) if shape else ()
    return [", ".join(map(str, each)) for each in zip(*places, strict=True)] or [""]


def cell(value: Any) -> str:
    """One step of a column. Of very many numbers it gives the first few, and their range."""
    if isinstance(value, bytes):
        return counted(len(value), "byte")
    if not isinstance(value, np.ndarray | np.generic):
        return as_text(value)
    if value.size <= _MOST_VALUES:
        return " ".join(map(number, value.ravel().tolist()))
    first = cell(value.ravel()[:MOST_VALUES_IN_A_TABLE])
    low, high = (number(each.item()) for each in (value.min(), value.max()))
    return f"{first} ... ({value.dtype} {value.shape}, from {low} to {high})"


def number(value: object) -> str:
    """With few digits, if it is a float."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)
