"""Downloads an object, or one byte range of an object."""

import contextlib
import errno
import os
from collections.abc import Mapping
from typing import Any

from diskreplay.errors import StorageError
from diskreplay.storage.s3.bucket import Bucket, TryAgain

_BYTES_PER_READ = 8 << 20


def fetch_range(bucket: Bucket, prefix: str, name: str, start: int, stop: int) -> bytes:
    """Return these bytes of the object `prefix + name`, as a `FetchRange` of remote/ must."""

    def get(s3: Any) -> bytes:
        byte_range = f"bytes={start}-{stop - 1}"
        reply = s3.get_object(Bucket=bucket.name, Key=prefix + name, Range=byte_range)
        # Bytes from the wrong place could be another chunk, which would pass its checksum.
        if not reply.get("ContentRange", "bytes 0-").startswith(f"bytes {start}-"):
            reply["Body"].close()
            raise StorageError(
                f"The server of the bucket {bucket.name!r} does not honour range "
                "requests. Use another server, or copy the store to a folder."
            )
        return read_body(reply, stop - start)

    try:
        return bucket.request(get)
    except OSError as error:
        if error.errno == errno.ERANGE:  # The object ends before `start`.
            return b""
        if error.errno == errno.ENOENT:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name) from None
        raise


def read_body(reply: Mapping[str, Any], most: int) -> bytes:
    """Return the body of a `get_object` reply, or only its first `most` bytes.

    A body that is cut short raises `TryAgain`: a dropped connection must not pass for a short file.
    """
    pieces = []
    remaining = min(reply.get("ContentLength", most), most)
    with contextlib.closing(reply["Body"]) as body:
        while remaining:
            piece = body.read(min(remaining, _BYTES_PER_READ))
            if not piece:
                break
            pieces.append(piece)
            remaining -= len(piece)
    if remaining and "ContentLength" in reply:
        raise TryAgain("the connection ended before the reply did")
    return b"".join(pieces)
