"""The one interface through which a store touches its files."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from diskreplay._util.arrays import Array
from diskreplay.storage.file_ranges import FileRanges

Bytes = bytes | memoryview

# A host that lists a folder while a file is being written can cache a partial size. So a file
# counts as damaged only if it still reads so after each of these pauses and a new listing.
PAUSES_IF_DAMAGED = (0.0, 0.02)


class FileInfo(NamedTuple):
    """A file's size, and the seconds since it was written, by the storage's own clock."""

    size: int
    age: float


class RangeReader(Protocol):
    """Reads many small ranges of immutable files in one call. For one thread at a time."""

    def read(self, ranges: FileRanges) -> Array:
        """Fill `ranges.data`. Returns how many bytes each range had: fewer where its file ends.

        Raises FileNotFoundError, with the name as its `filename`, for a file that is gone.
        """

    def distrust(self, name: str) -> bool:
        """Drop what is cached of a file that read as damaged. True if reading again may help."""

    def forget(self, names: Iterable[str]) -> None:
        """Release what is held for files that will not be read again."""

    def close(self) -> None:
        """Release everything. Reading again is allowed."""


class Backend(Protocol):
    """A place that holds files. Names are relative and use "/"; files never change.

    Failures are `OSError`s, and a change that failed may still have happened.
    """

    @property
    def location(self) -> str:
        """The path or URL, for messages and for opening the same place again."""

    def list(self, folder: str) -> list[str]:
        """The names directly in `folder`, as of now; none if it does not exist."""

    def find(self, folder: str) -> dict[str, FileInfo]:
        """Every file at any depth under `folder`, by its full name."""

    def read(self, name: str, most: int) -> bytes:
        """A whole file, or its first `most` bytes. Raises FileNotFoundError."""

    def under(self, folder: str) -> "Backend":
        """The backend for a folder within this one."""

    def check_writable(self) -> None:
        """Raise unless `create` can keep its promise here. Leaves nothing behind."""

    def range_reader(self, *, repeated: bool = False) -> RangeReader:
        """A new reader, which the caller closes. With `repeated`, it may cache on a local disk."""

    def write(self, name: str, pieces: Iterable[Bytes]) -> None:
        """Durably write a file whose name nobody else uses, and nothing refers to yet.

        Raises FileNotFoundError if a collection takes it meanwhile.
        """

    def create(self, name: str, pieces: Iterable[Bytes]) -> bool:
        """Durably make the file appear whole, unless the name is taken. Says whether it did."""

    def create_folder(self, folder: str, marker: str) -> None:
        """Make `folder` appear with one empty file in it, unless it holds something already."""

    def touch(self, name: str, data: bytes = b"") -> None:
        """Make a file without waiting for the disk. A failure may leave only a part of it."""

    def copy(self, old: str, new: str) -> None:
        """Durably give a file a second name that nobody else uses. Raises if it is absent."""

    def move(self, old: str, new: str) -> None:
        """Durably rename a file, which has at least one name throughout. Raises if it is absent."""

    def sync(self, folder: str) -> None:
        """Make the names now in `folder` durable, whoever made them."""

    def delete(self, name: str) -> None:
        """Remove a file, if it is there."""

    def free_bytes(self) -> int | None:
        """An upper bound on what can still be written, or None where there is no limit."""
