"""From a user's path to the backend that serves it."""

import os
import re
from collections.abc import Mapping

from diskreplay.errors import UsageError, WrongTypeError
from diskreplay.storage.backend import Backend
from diskreplay.storage.posix import PosixBackend

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


def backend_for(path: object, storage_options: Mapping[str, object] | None = None) -> Backend:
    """The backend for a folder. The path is made absolute, so a later `chdir` cannot move it."""
    if not isinstance(path, str | os.PathLike):
        raise WrongTypeError(f"path must be a str or a Path, got {path!r}.")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise UsageError(f"path must name a folder, got {text!r}.")
    if url := _URL.match(text):
        raise UsageError(f"path must be a folder, got a {url[1]}:// URL, which is not supported.")
    if storage_options:
        raise UsageError(f"storage_options are for URLs, and {text!r} is a folder. Leave them out.")
    return PosixBackend(os.path.realpath(os.path.expanduser(text)))
