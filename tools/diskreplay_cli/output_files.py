"""Writes pages and pictures, which may replace an earlier one of ours and no other file."""

import itertools
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path

import click

# In a comment near the start of each picture.
PICTURE_MARK = "Written by diskreplay"

_OWN_START = re.compile(
    rb'<!doctype html><html lang="en"><meta charset="utf-8"><title>[^<]*</title><meta [^>]*>'
    rb"""<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:"""
    rb"|(GIF89a|\x89PNG).*" + PICTURE_MARK.encode(),
    re.DOTALL,
)
_START_BYTES = 4096


def check_target(file: str) -> None:
    """Raise if writing `file` would destroy data. A pipe, a device or an empty file has none."""
    path = Path(file)
    if path.is_file():
        with path.open("rb") as opened:
            start = opened.read(_START_BYTES)
        if start and not _OWN_START.match(start):
            raise click.UsageError(
                f"{file!r} exists, and is no page or picture that diskreplay wrote. Choose another "
                "name, or delete it first."
            )
    if any(map(_is_store, Path(os.path.realpath(file)).parent.parents)):
        raise click.UsageError(f"{file!r} would lie in a folder of a store. Choose another.")


def write_file(file: str, pieces: Iterable[bytes]) -> None:
    """Write all of a file, or leave none. It is not opened until there is a first piece."""
    pieces = iter(pieces)
    first = next(pieces)
    check_target(file)
    with open(file, "wb") as opened:
        try:
            opened.writelines(itertools.chain([first], pieces))
            opened.flush()
        except BaseException:
            if stat.S_ISREG(os.lstat(file).st_mode):  # Not a link, such as /dev/stdout.
                os.unlink(file)
            raise


def _is_store(folder: Path) -> bool:
    return any(folder.glob(f"index/{'[0-9]' * 12}.json"))
