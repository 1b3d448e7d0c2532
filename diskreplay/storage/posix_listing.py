"""Listing a folder as it is now, and not as this host remembers it.

NFSv3 keeps a listing until the folder's times change, and two changes within one tick of the
server's clock leave the same times. Advice drops the kept listing, but not while another listing on
this host is using it. So on NFS they take turns, by a lock that never leaves the host.
"""

import fcntl
import functools
import os
import time

from diskreplay.errors import ignoring_os_errors
from diskreplay.storage.descriptors import close

_MOUNTS = "/proc/self/mountinfo"
# Whoever keeps the turn for longer is stopped or in a signal handler, and then uses no listing.
_LONGEST_WAIT = 1.0
_PAUSE = 0.001


def list_afresh(path: str) -> list[str]:
    """Like `os.listdir`."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_nfs(os.fstat(descriptor).st_dev):
            return _list(descriptor)
        try:
            _wait_for_turn(descriptor)
            return _list(descriptor)
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may have the descriptor too.
    finally:
        close(descriptor)


def _list(descriptor: int) -> list[str]:
    if hasattr(os, "posix_fadvise"):
        with ignoring_os_errors():  # Not every system takes advice on a folder.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    return os.listdir(descriptor)


def _wait_for_turn(descriptor: int) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_PAUSE)


@functools.cache
def _is_nfs(device: int) -> bool:
    number = b"%d:%d" % (os.major(device), os.minor(device))
    try:
        with open(_MOUNTS, "rb") as mounts:
            return any(line.split()[2] == number and b" - nfs" in line for line in mounts)
    except (FileNotFoundError, PermissionError):  # Not Linux, or a sandbox.
        return False
