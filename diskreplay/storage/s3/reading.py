"""Reading ranges of objects, with many requests at once."""

import contextlib
import errno
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay._runtime import parallel
from diskreplay._util.arrays import Array
from diskreplay.errors import StorageError
from diskreplay.storage.file_ranges import FileRanges
from diskreplay.storage.s3.bucket import CONNECTIONS, Bucket, TryAgain, off_main_thread

# Reading a gap of this size between two ranges is cheaper than another request.
_WIDEST_GAP = 64 << 10
_LONGEST_SPAN = 4 << 20
_PIECE_BYTES = 8 << 20


@dataclass
class _Span:
    """The byte range of one request, and the indexes of the caller's ranges within it."""

    name: str
    start: int
    stop: int
    places: list[int]


class S3RangeReader:
    """The `RangeReader` that asks the server. Ranges that lie close together share a request."""

    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = prefix

    def read(self, ranges: FileRanges) -> Array:
        spans: list[_Span] = []
        listed = ranges.listed()
        for place, (name, start, size, _) in sorted(enumerate(listed), key=lambda each: each[1]):
            if (
                spans
                and spans[-1].name == name
                and start - spans[-1].stop <= _WIDEST_GAP
                and start + size - spans[-1].start <= _LONGEST_SPAN
            ):
                spans[-1].stop = max(spans[-1].stop, start + size)
                spans[-1].places.append(place)
            elif size:
                spans.append(_Span(name, start, start + size, [place]))
        counts, target, is_awaited = np.zeros_like(ranges.sizes), ranges.data.data, True

        def fetch(span: _Span) -> None:
            data = self._get(span) if is_awaited else b""  # No more requests after a Ctrl-C.
            for place in span.places:
                _, offset, size, start = listed[place]
                piece = data[offset - span.start : offset - span.start + size]
                target[start : start + len(piece)], counts[place] = piece, len(piece)

        try:
            if spans:  # As one task, so that a Ctrl-C waits for none of the requests.
                off_main_thread(lambda: parallel.mapped(fetch, spans, thread_count=CONNECTIONS))
        finally:
            is_awaited = False
        return counts

    def distrust(self, name: str) -> bool:
        return False

    def forget(self, names: Iterable[str]) -> None:
        """Nothing is held."""

    def close(self) -> None:
        """Nothing is held."""

    def _get(self, span: _Span) -> bytes:
        def get(s3: Any) -> bytes:
            reply = s3.get_object(
                Bucket=self._bucket.name,
                Key=self._prefix + span.name,
                Range=f"bytes={span.start}-{span.stop - 1}",
            )
            # The wrong range could be another chunk, which would pass its checksum.
            if not reply.get("ContentRange", "bytes 0-").startswith(f"bytes {span.start}-"):
                reply["Body"].close()
                raise StorageError(
                    f"The server of the bucket {self._bucket.name!r} does not honour range "
                    "requests. Use another server, or copy the store to a folder."
                )
            return body_of(reply, span.stop - span.start)

        try:
            return self._bucket.request(get)
        except OSError as error:
            if error.errno == errno.ERANGE:
                return b""
            if error.errno == errno.ENOENT:
                raise FileNotFoundError(
                    errno.ENOENT, os.strerror(errno.ENOENT), span.name
                ) from None
            raise


def body_of(reply: Mapping[str, Any], most: int) -> bytes:
    """The first `most` bytes of a reply. A dropped connection must not pass for a short file."""
    pieces, left = [], min(reply.get("ContentLength", most), most)
    with contextlib.closing(reply["Body"]) as body:
        while left and (piece := body.read(min(left, _PIECE_BYTES))):
            pieces.append(piece)
            left -= len(piece)
    if left and "ContentLength" in reply:
        raise TryAgain("the connection ended before the reply did")
    return b"".join(pieces)
