"""Many ranges of a few files, and the memory that they are read into."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from diskreplay._util.arrays import Array, objects


class FileRanges(NamedTuple):
    """Range i is `sizes[i]` bytes of the file `names[files[i]]`, from `offsets[i]` on.

    It is read into `data`, from `starts[i]` on. Each of the `names` has a range.
    """

    names: list[str]
    files: Array
    offsets: Array
    sizes: Array
    starts: Array
    data: Array

    @classmethod
    def among(cls, names: Array, files: Array, offsets: Array, sizes: Array) -> Self:
        """Ranges of some of the files `names`, which follow one another in `data`."""
        stops = sizes.cumsum()
        data = np.empty(stops[-1] if len(stops) else 0, np.uint8)
        return cls(*_used(names, files), offsets, sizes, stops - sizes, data)

    @classmethod
    def of(cls, names: Sequence[str], offsets: Sequence[int], sizes: Sequence[int]) -> Self:
        """From a name for each range."""
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        columns = np.array([[numbers[name] for name in names], offsets, sizes], np.int64)
        return cls.among(objects(numbers, len(numbers)), *columns)

    def where(self, chosen: Array | slice) -> "FileRanges":
        """Some of the ranges, which are read into the same memory."""
        names, files = _used(objects(self.names, len(self.names)), self.files[chosen])
        columns = self.offsets[chosen], self.sizes[chosen], self.starts[chosen]
        return FileRanges(names, files, *columns, self.data)

    def listed(self) -> list[tuple[str, int, int, int]]:
        """Each range's name, offset, size and start."""
        names = map(self.names.__getitem__, self.files.tolist())
        columns = self.offsets.tolist(), self.sizes.tolist(), self.starts.tolist()
        return list(zip(names, *columns, strict=True))

    def pieces(self, counts: Array) -> list[bytes]:
        """The first `counts` bytes of each range."""
        bounds = zip(self.starts.tolist(), (self.starts + counts).tolist(), strict=True)
        return [self.data[start:stop].tobytes() for start, stop in bounds]


def _used(names: Array, files: Array) -> tuple[list[str], Array]:
    is_used = np.zeros(len(names), bool)
    is_used[files] = True
    return names[is_used].tolist(), (is_used.cumsum() - 1).take(files)
