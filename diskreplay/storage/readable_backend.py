"""The reading side of a backend: all that is needed to open a store and sample from it.

A backend is a place that holds a store's files, such as a folder or a prefix in an S3 bucket. Code
that only reads asks for a `ReadableBackend`. `Backend`, in backend.py, adds the writing side.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from diskreplay._util.arrays import Array
from diskreplay.kernels.maps import Mapping
from diskreplay.storage.file_ranges import FileRanges

Bytes = bytes | memoryview

# A host that lists a folder while a file is being written can cache a partial size. So a file
# counts as damaged only if it still reads as damaged after each of these pauses and a new listing.
PAUSES_IF_DAMAGED = (0.0, 0.02)


class FileInfo(NamedTuple):
    """A file's size in bytes, and the seconds since it was written, by the storage's own clock."""

    size: int
    age: float


class RangeReader(Protocol):
    """Reads many small byte ranges of immutable files in one call. For one thread at a time."""

    def read(self, ranges: FileRanges) -> Array:
        """Fill `ranges.data`, and return how many bytes were read for each range.

        A count is smaller than the range's size if the file ends early. A missing file raises
        FileNotFoundError, whose `filename` is the file's name in the store.
        """

    def map(self, name: str, offset: int, size: int) -> Mapping | None:
        """Map a range of a file into memory, or return None if that cannot be done.

        Call it only if `kernels.CAN_MAP`.
        """

    def distrust(self, name: str) -> bool:
        """Drop what is cached of a file that seems damaged. Return whether to try reading again."""

    def forget(self, names: Iterable[str]) -> None:
        """Release the resources held for these files, which will not be read again."""

    def close(self) -> None:
        """Release the resources held for all files. The reader can still be used afterwards."""


class ReadableBackend(Protocol):
    """A place whose files can be listed and read.

    Names are relative to the place and use "/". A file never changes once it is written. Every
    failure is an `OSError`. Listings must be fresh: log.py finds the newest version by them.
    """

    @property
    def location(self) -> str:
        """The path or URL, for messages and for opening the same place again."""

    def list(self, folder: str) -> list[str]:
        """Return the names that are directly in `folder` now. A missing folder has none."""

    def find(self, folder: str) -> dict[str, FileInfo]:
        """Return the size and age of every file at any depth under `folder`, by its full name."""

    def read(self, name: str, most: int) -> bytes:
        """Return a whole file, or only its first `most` bytes. Raises FileNotFoundError."""

    def under(self, folder: str) -> "ReadableBackend":
        """Return a backend whose root is `folder`."""

    def range_reader(self, *, repeated: bool = False) -> RangeReader:
        """Return a new range reader, which the caller must close.

        `repeated` says that the same files will be read many times, so that a remote backend
        should cache them on the local disk.
        """
