"""Reads ranges of remote files by joining nearby ranges into few requests, sent in parallel."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from diskreplay._runtime import parallel
from diskreplay._util.arrays import Array
from diskreplay.storage.file_ranges import FileRanges
from diskreplay.storage.remote.off_main_thread import off_main_thread

# `fetch(name, start, stop)` returns these bytes of a file: fewer, or none, if the file ends before
# `stop`. For a missing file it raises FileNotFoundError with `name` as the `filename`. Several
# threads call it at once.
FetchRange = Callable[[str, int, int], bytes]

# Reading a gap of this size between two ranges is cheaper than another request.
_WIDEST_GAP = 64 << 10
# Ranges are joined only up to this size. A single range may be longer.
_LONGEST_REQUEST = 4 << 20


@dataclass
class _JoinedRequest:
    """The bytes from `start` up to `stop` of one file, and which of the ranges lie within them."""

    name: str
    start: int
    stop: int
    range_indices: list[int]


class JoiningRangeReader:
    """A `RangeReader` that asks a server, with up to `connections` requests at once."""

    def __init__(self, fetch: FetchRange, connections: int) -> None:
        self._fetch = fetch
        self._connections = connections

    def read(self, ranges: FileRanges) -> Array:
        listed = ranges.listed()
        requests = _joined_requests(listed)
        counts = np.zeros_like(ranges.sizes)
        target = ranges.data.data
        is_caller_waiting = True

        def send(request: _JoinedRequest) -> None:
            if not is_caller_waiting:  # Send no more requests after Ctrl-C.
                return
            reply = self._fetch(request.name, request.start, request.stop)
            for index in request.range_indices:
                _, offset, size, start = listed[index]
                piece = reply[offset - request.start : offset - request.start + size]
                target[start : start + len(piece)] = piece
                counts[index] = len(piece)

        def send_all() -> None:
            parallel.mapped(send, requests, thread_count=self._connections)

        try:
            if requests:  # All in one task, so that Ctrl-C waits for none of the requests.
                off_main_thread(send_all)
        finally:
            is_caller_waiting = False
        return counts

    def map(self, name: str, offset: int, size: int) -> None:
        """A remote file cannot be mapped."""

    def distrust(self, name: str) -> bool:
        """Nothing is cached, so reading again would not help."""
        return False

    def forget(self, names: Iterable[str]) -> None:
        """Nothing is held for any file."""

    def close(self) -> None:
        """Nothing is held for any file."""


def _joined_requests(ranges: Sequence[tuple[str, int, int, int]]) -> list[_JoinedRequest]:
    """Return requests that cover all non-empty ranges of a `FileRanges.listed()`."""
    requests: list[_JoinedRequest] = []
    for index in sorted(range(len(ranges)), key=ranges.__getitem__):
        name, offset, size, _ = ranges[index]
        last = requests[-1] if requests else None
        if (
            last is not None
            and last.name == name
            and offset - last.stop <= _WIDEST_GAP
            and offset + size - last.start <= _LONGEST_REQUEST
        ):
            last.stop = max(last.stop, offset + size)
            last.range_indices.append(index)
        elif size:
            requests.append(_JoinedRequest(name, offset, offset + size, [index]))
    return requests
