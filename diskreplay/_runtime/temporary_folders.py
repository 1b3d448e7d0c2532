"""Temporary folders. Each is named for a process, so that a later one can clear up after a kill."""

import multiprocessing.util
import re
import shutil
import tempfile
from pathlib import Path

from diskreplay._runtime import processes

_PREFIX = "diskreplay-"
_FOLDER = re.compile(rf"{_PREFIX}\w+(?:-\w+)?\.({processes.NAME})")


class TemporaryFolder:
    """Removed when nothing refers to it any more, or at exit, but never by a forked child."""

    def __init__(self) -> None:
        remove_orphans()
        self.path = tempfile.mkdtemp(prefix=_PREFIX, suffix=f".{processes.own_name()}")
        multiprocessing.util.Finalize(self, shutil.rmtree, (self.path, True), exitpriority=50)


def folder_named(label: str, owner: str) -> Path:
    """Where a folder belongs that may stay for as long as the process `owner` runs."""
    return Path(tempfile.gettempdir(), f"{_PREFIX}{label}.{owner}")


def remove_orphans() -> None:
    """Remove the folders whose process has ended. Other users' folders refuse that, and stay."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        if (match := _FOLDER.fullmatch(folder.name)) and processes.is_running(match[1]) is False:
            shutil.rmtree(folder, ignore_errors=True)
