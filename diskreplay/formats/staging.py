"""The hidden folder beside an export's target, in which it is written until it is whole.

A running export holds a lock on a file in its folder. The system releases that when the process
dies, however it dies, and so a later export can tell what is left over.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from diskreplay.errors import StorageError, UsageError
from diskreplay.storage import posix

_LOCK, _PARTIAL = "lock", "partial"


def refuse_existing(target: Path) -> None:
    """An export overwrites nothing."""
    if os.path.lexists(target):
        raise UsageError(f"{target} is there already. Remove it, or choose another name.")


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A new path with the target's name, which becomes the target if the block succeeds.

    It is on the disk before it takes that name, so a power loss leaves all of it or nothing.
    """
    prefix = f".diskreplay-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}-"
    target.parent.mkdir(parents=True, exist_ok=True)
    for folder in target.parent.glob(f"{prefix}*"):
        _remove_if_abandoned(folder)
    with (
        tempfile.TemporaryDirectory("", prefix, target.parent, ignore_cleanup_errors=True) as name,
        open(Path(name, _LOCK), "ab") as lock,
    ):
        with contextlib.suppress(OSError):  # Where there are no locks, nothing is cleared either.
            fcntl.flock(lock, fcntl.LOCK_EX)
        (partial := Path(name, _PARTIAL)).mkdir()
        yield partial / target.name
        posix.sync_tree(str(partial))
        if not _is_in_place(lock):  # Some file systems do not show a lock to other machines.
            raise StorageError(f"Another export to {target} removed this one's files. Run one.")
        refuse_existing(target)
        os.rename(partial / target.name, target)
        try:
            # A folder that is only writable cannot be synced.
            if os.access(target.parent, os.R_OK):
                posix.sync_folder(str(target.parent))
        except OSError:
            os.rename(target, partial / target.name)
            raise


def _remove_if_abandoned(folder: Path) -> None:
    """One that is locked, or is not ours to remove, stays."""
    # An export makes that subfolder only once it has its lock. Until then it has written nothing.
    if folder.is_symlink() or not (folder / _PARTIAL).is_dir():
        return
    with contextlib.suppress(OSError):
        with open(
            os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "ab"
        ) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (folder / _LOCK).unlink()
        shutil.rmtree(folder)


def _is_in_place(lock: IO[bytes]) -> bool:
    try:
        return os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name))
    except FileNotFoundError:
        return False
