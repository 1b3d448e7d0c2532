"""Chooses the backend for a user's path or URL."""

import os
import re
from collections.abc import Mapping
from typing import Any

from diskreplay.errors import UsageError, WrongTypeError
from diskreplay.storage.backend import Backend
from diskreplay.storage.posix import PosixBackend
from diskreplay.storage.s3.backend import SCHEME, S3Backend

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

# This also matches `s3:/`, because `pathlib` turns the two slashes of a URL into one.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://|(s3):/")


def is_url(path: object) -> bool:
    """Whether `path` is meant as a URL, of whatever scheme."""
    return isinstance(path, str | os.PathLike) and _URL.match(os.fsdecode(path)) is not None


def backend_for(path: object, storage_options: StorageOptions = None) -> Backend:
    """Return the backend for an S3 URL or a folder, whose path is made absolute now."""
    if not isinstance(path, str | os.PathLike):
        raise WrongTypeError(f"path must be a str or a Path, got {path!r}.")
    if not isinstance(storage_options, Mapping | None):
        raise WrongTypeError(f"storage_options must be a dict, got a {type(storage_options)}.")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise UsageError(f"path must name a folder, got {text!r}.")
    if text.startswith(SCHEME):
        return S3Backend.at(text, storage_options or {})
    if url := _URL.match(text):
        raise UsageError(
            f"path must be a folder, or an s3:// URL as a str, got one that begins {url[0]!r}."
        )
    if storage_options:
        raise UsageError(f"storage_options are for URLs, and {text!r} is a folder. Leave them out.")
    return PosixBackend(os.path.realpath(os.path.expanduser(text)))
