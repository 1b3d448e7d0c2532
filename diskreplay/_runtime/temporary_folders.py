"""Temporary folders that do not pile up when processes are killed.

A folder's name ends with the name of the process that owns it. A later process can thus tell that
the owner is gone, and remove the folder.
"""

import multiprocessing.util
import re
import shutil
import tempfile
from pathlib import Path

from diskreplay._runtime import processes

_PREFIX = "diskreplay-"
_FOLDER_NAME = re.compile(rf"{_PREFIX}\w+(?:-\w+)?\.({processes.NAME})")


class TemporaryFolder:
    """A new folder at `path`, removed when this object is garbage collected or the process exits.

    A forked child never removes it.
    """

    def __init__(self) -> None:
        remove_orphans()
        self.path = tempfile.mkdtemp(prefix=_PREFIX, suffix=f".{processes.own_name()}")
        # `True` is `ignore_errors`. Higher priorities run first, so handles flush (at 100) before.
        multiprocessing.util.Finalize(self, shutil.rmtree, (self.path, True), exitpriority=50)


def folder_named(label: str, owner: str) -> Path:
    """Return the path for a folder that may stay for as long as the process named `owner` runs."""
    return Path(tempfile.gettempdir(), f"{_PREFIX}{label}.{owner}")


def remove_orphans() -> None:
    """Remove the folders whose process has ended. Folders that we may not remove stay."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        match = _FOLDER_NAME.fullmatch(folder.name)
        if match and processes.is_running(match[1]) is False:
            shutil.rmtree(folder, ignore_errors=True)
