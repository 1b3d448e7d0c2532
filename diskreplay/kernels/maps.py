"""Chunks that `gather` reads straight from mapped memory: a segment file, or a decoded copy.

These classes exist only in `maps.pxi`. Touching a page of a file that was truncated, or that
another NFS client has deleted, raises SIGBUS, and only compiled code can go on after that. Without
a compiler nothing is mapped, and the ordinary way of reading gives the same rows.

A mapped chunk is its rows, followed by the low four bytes of their XXH64. That is how a zstd frame
that is not compressed ends. `gather` checks it before this process first uses the chunk, and
reports a miss if it is wrong. So a chunk that is damaged, unwritten or half written is never used.
"""

from typing import Protocol, Self

from diskreplay._util.arrays import Array

CHECKSUM_BYTES = 4
SMALLEST_CHUNK = 32


class Mapping(Protocol):
    """Memory that stays mapped for as long as this object exists. Failures raise OSError."""

    size: int

    @classmethod
    def of_file(cls, descriptor: int, offset: int, size: int) -> Self:
        """Map a range of an open file to read. The descriptor may be closed afterwards."""

    @classmethod
    def private(cls, size: int) -> Self:
        """Map zeros."""

    @classmethod
    def create_shared(cls, size: int, label: bytes) -> Self:
        """Make a System V segment that begins with `label`, and that only this user can attach.

        The system frees it when the last process has let go of it or ended.
        """

    @classmethod
    def attach_shared(cls, segment_id: int, size: int, label: bytes) -> Self | None:
        """Attach a segment that `create_shared` has made. Returns None if it has another label."""

    def load(self) -> bool:
        """Read all pages in order, and return whether all are there."""

    def use_huge_pages(self) -> None:
        """Move a shared segment to huge pages if the system can, which allocates all its pages."""


class MappedChunks(Protocol):
    """Where the mapped chunks of one column lie. It keeps their mappings alive.

    If `gather` meets a page of a file that is gone, it calls `remove_files` and reports misses.

    Attributes:
        chunk_count: How many chunks have a place.
        file_bytes, shared_bytes: The size of the mappings of files, and of shared memory.
    """

    chunk_count: int
    file_bytes: int
    shared_bytes: int

    def __init__(self, chunk_bytes: int) -> None: ...

    def __len__(self) -> int:
        """The number of ranges that have been added."""

    def __contains__(self, first: int) -> bool:
        """Whether a range that begins with this chunk has been added."""

    def add(self, first: int, mapping: Mapping, offsets: Array) -> None:
        """Place the chunk `first + i` at `offsets[i]` of `mapping`, unless that is negative."""

    def remove(self, first: int, stop: int) -> None:
        """Remove the ranges that begin with a chunk from `first` up to `stop`."""

    def remove_files(self) -> None:
        """Remove the ranges that lie in files."""

    def without_place(self, chunks: Array) -> Array:
        """The indexes of those `chunks` that `put` would skip."""

    def put(self, chunks: Array, source: Array, rows: Array) -> None:
        """Write `source[rows[i]]` to the place of `chunks[i]`, if it has one that is not a file.

        Threads and processes may do so at once, since all write the same bytes.
        """

    def used_shares(self) -> dict[int, float]:
        """By the first chunk of each shared range: the share of its chunks that are in use.

        A chunk is in use if it was added or read since the last `forget_uses`.
        """

    def forget_uses(self) -> None:
        """Count no chunk as in use."""
