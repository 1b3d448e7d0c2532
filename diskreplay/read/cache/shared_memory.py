"""Memory that the processes of one user on one host share, and find by what it holds.

It is made of System V segments that are marked for removal at once. Linux lets other processes
attach such a segment, and frees it when the last one has let go or ended. So even `kill -9` leaves
nothing behind, and neither a file, a descriptor nor room in /dev/shm is needed.

A segment that is marked for removal has no key. It begins with a *label*, the hash of what it
holds, and a few bits of the label are added to its size, which the system lists.
"""

import fcntl
import hashlib
import os
from typing import IO

from diskreplay import kernels
from diskreplay.errors import ignoring_os_errors
from diskreplay.kernels.maps import Mapping
from diskreplay.storage.flock import lock_exclusively

# Where a segment's content begins, after the label.
CONTENT_START = 64

_LISTING = "/proc/sysvipc/shm"
# Half of what Linux allows on a host by default.
_MOST_SEGMENTS = 2048
_SIZE_VARIANTS = 4096
_LOCK_SECONDS = 0.05


def is_available() -> bool:
    """Whether memory can be shared: only on Linux, and with the compiled kernels."""
    return kernels.CAN_MAP and os.path.exists(_LISTING)


def find_or_create(identity: str, content_bytes: int, host_limit: int) -> Mapping | None:
    """Return the segment for the content that `identity` names. A new one holds zeros.

    Returns None if there is none and the user's segments would exceed `host_limit` bytes with a new
    one, or if the system refuses.
    """
    label = hashlib.sha256(identity.encode("utf-8", "surrogatepass")).digest()
    size = CONTENT_START + content_bytes + int.from_bytes(label[:4]) % _SIZE_VARIANTS
    with ignoring_os_errors(), open(_LISTING, "rb") as listing:
        # Runs that start together would otherwise each make the segment, or all fill the last room.
        # If the holder is slow or stopped, that risk is better than keeping a copy for certain.
        with ignoring_os_errors():
            lock_exclusively(listing.fileno(), _LOCK_SECONDS)
        try:
            sizes_by_id = _segments_of_this_user(listing)
            for segment_id, listed_size in sizes_by_id.items():
                if listed_size == size and (mapping := _attach(segment_id, size, label)):
                    return mapping
            if len(sizes_by_id) < _MOST_SEGMENTS and sum(sizes_by_id.values()) + size <= host_limit:
                return kernels.Mapping.create_shared(size, label)
        finally:
            # Closing would not unlock if a child that was forked meanwhile has the file too.
            fcntl.flock(listing, fcntl.LOCK_UN)
    return None


def _segments_of_this_user(listing: IO[bytes]) -> dict[int, int]:
    """Return the size of each segment that this user has made and marked for removal, by its id."""
    names, *rows = map(bytes.split, listing)
    key, segment_id, size, creator = map(names.index, (b"key", b"shmid", b"size", b"cuid"))
    user = b"%d" % os.geteuid()
    return {
        int(row[segment_id]): int(row[size])
        for row in rows
        if row[creator] == user and row[key] == b"0"
    }


def _attach(segment_id: int, size: int, label: bytes) -> Mapping | None:
    with ignoring_os_errors():  # Its last process may have ended since the listing.
        return kernels.Mapping.attach_shared(segment_id, size, label)
    return None
