"""Where overlay files lie, and who may write them.

    overlays/<name>/<table>/values.bin      under the store; under a `path`, without `overlays/`
    overlays/<name>/<table>/run.lock        locked for as long as a run has the overlay open

The system releases that lock when the run's process ends, however it ends. An overlay without a
name is a file without a name, which the system deletes in the same way.
"""

import fcntl
import os
import tempfile
from collections.abc import Iterator

from diskreplay.errors import UsageError
from diskreplay.sampling.overlay.file import OverlayFile, new_file_bytes
from diskreplay.sampling.overlay.header import Header
from diskreplay.sampling.overlay.records import write_at
from diskreplay.storage import names
from diskreplay.storage.locations import is_url
from diskreplay.storage.posix import PosixBackend
from diskreplay.storage.readable_backend import ReadableBackend

_VALUES = "values.bin"
_RUN_LOCK = "run.lock"


def named_path(folder: str, name: str, table: str) -> str:
    """Return the path of a named overlay's file, given the folder that holds all names."""
    return os.path.join(folder, names.folder_for(name), names.folder_for(table), _VALUES)


def paths_in_store(backend: ReadableBackend, table: str | None = None) -> Iterator[str]:
    """Yield the paths of the overlay files under a store: those of one table, or all."""
    if is_url(backend.location):
        return
    for run in sorted(backend.list(names.OVERLAYS)):
        run_folder = f"{names.OVERLAYS}/{run}"
        for folder in backend.list(run_folder) if table is None else [names.folder_for(table)]:
            if os.path.isfile(path := os.path.join(backend.location, run_folder, folder, _VALUES)):
                yield path


def open_to_read(path: str) -> OverlayFile:
    """Open an overlay's file, which a run may be writing."""
    return OverlayFile(os.open(path, os.O_RDONLY), path)


def open_to_write(path: str, new_header: Header | None = None) -> OverlayFile:
    """Open an overlay's file. With a `new_header`, create the file if it is missing."""
    if new_header is not None and not os.path.exists(path):
        PosixBackend(os.path.dirname(path)).create(_VALUES, [new_file_bytes(new_header)])
    return OverlayFile(os.open(path, os.O_RDWR), path, os.open(path, os.O_RDWR | os.O_DSYNC))


def create_unnamed(folder: str, header: Header) -> OverlayFile:
    """Create a file without a name, on the disk of `folder`."""
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, prefix=names.TEMPORARY) as temporary:
        write_at(temporary.fileno(), new_file_bytes(header), 0)
        descriptor = os.dup(temporary.fileno())
    return OverlayFile(descriptor, f"The file of an unnamed overlay in {folder}", descriptor)


def claim(path: str) -> int:
    """Lock the overlay at `path` for this run, and return the descriptor that holds the lock.

    Call this and `is_claimed` through the file's `locked`, so that neither disturbs the other.
    """
    descriptor = os.open(_lock_path(path), os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BaseException as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            raise UsageError(
                f"A live run has the overlay {os.path.dirname(path)} open, in this process or in "
                "another. Close that overlay, or choose another name."
            ) from None
        raise
    return descriptor


def is_claimed(path: str) -> bool:
    """Return whether a live run has the overlay at `path` open."""
    try:
        with open(_lock_path(path), "rb") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False


def _lock_path(path: str) -> str:
    return os.path.join(os.path.dirname(path), _RUN_LOCK)
