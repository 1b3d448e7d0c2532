"""A request for many byte ranges of a few files, with the memory that they are read into."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from diskreplay._util.arrays import Array, objects


class FileRanges(NamedTuple):
    """Range i is `sizes[i]` bytes of the file `names[files[i]]`, from `offsets[i]` on.

    Attributes:
        names: The distinct files. Each of them has at least one range.
        files: For each range, the index of its file in `names`.
        offsets: For each range, where it begins in its file.
        sizes: For each range, its length in bytes.
        starts: For each range, where its bytes go in `data`.
        data: The uint8 array that a `RangeReader` fills.
    """

    names: list[str]
    files: Array
    offsets: Array
    sizes: Array
    starts: Array
    data: Array

    @classmethod
    def among(cls, names: Array, files: Array, offsets: Array, sizes: Array) -> Self:
        """Build a request whose `files` index the object array `names`, which may have unused ones.

        `data` is allocated here, and the ranges follow one another in it.
        """
        stops = sizes.cumsum()
        data = np.empty(stops[-1] if len(stops) else 0, np.uint8)
        return cls(*_without_unused_names(names, files), offsets, sizes, stops - sizes, data)

    @classmethod
    def of(cls, names: Sequence[str], offsets: Sequence[int], sizes: Sequence[int]) -> Self:
        """Build a request from one file name, one offset and one size for each range."""
        file_numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        columns = np.array([[file_numbers[name] for name in names], offsets, sizes], np.int64)
        return cls.among(objects(file_numbers, len(file_numbers)), *columns)

    def where(self, selection: Array | slice) -> "FileRanges":
        """Return a request for the selected ranges, which fills the same places of `data`."""
        all_names = objects(self.names, len(self.names))
        names, files = _without_unused_names(all_names, self.files[selection])
        columns = self.offsets[selection], self.sizes[selection], self.starts[selection]
        return FileRanges(names, files, *columns, self.data)

    def listed(self) -> list[tuple[str, int, int, int]]:
        """Return (file name, offset, size, start in `data`) for each range."""
        names = map(self.names.__getitem__, self.files.tolist())
        columns = self.offsets.tolist(), self.sizes.tolist(), self.starts.tolist()
        return list(zip(names, *columns, strict=True))

    def pieces(self, counts: Array) -> list[bytes]:
        """Return the first `counts[i]` bytes that were read for each range i."""
        bounds = zip(self.starts.tolist(), (self.starts + counts).tolist(), strict=True)
        return [self.data[start:stop].tobytes() for start, stop in bounds]


# Fills a request's `data`, and returns how many bytes were read for each range.
ReadRanges = Callable[[FileRanges], Array]


def read_in_halves(read: ReadRanges, ranges: FileRanges) -> Array:
    """Call `read` for each half of the ranges, because their files cannot all be open at once."""
    middle = len(ranges.sizes) // 2
    halves = slice(middle), slice(middle, None)
    return np.concatenate([read(ranges.where(half)) for half in halves])


def _without_unused_names(names: Array, files: Array) -> tuple[list[str], Array]:
    """Return the names that `files` refers to, and `files` as indices into that shorter list."""
    is_used = np.zeros(len(names), bool)
    is_used[files] = True
    return names[is_used].tolist(), (is_used.cumsum() - 1).take(files)
