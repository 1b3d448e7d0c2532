"""Finding a source's files, and opening them as text."""

import contextlib
import gzip
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import chardet

from diskreplay._packed import LARGEST_PIECE
from diskreplay.errors import FormatError

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252")
_LFS_POINTER = b"version https://git-lfs"
_LOOKED_AT = 1 << 20
_BEST_RATIO_OF_DEFLATE = 1032


def in_natural_order(name: object) -> list[Any]:
    """A key by which "episode_2" sorts before "episode_10"."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(name))]


def data_files(source: Path) -> list[Path]:
    """A file itself; or a folder's files, without those that Spark and file browsers leave."""
    if not source.is_dir():
        return [source]
    found = (file for file in source.rglob("*") if file.is_file())
    parts = {file: file.relative_to(source).parts for file in found}
    return sorted(
        (f for f in parts if not any(p.startswith((".", "_")) for p in parts[f])),
        key=in_natural_order,
    )


def name_in(source: Path, file: Path) -> str:
    """A name that none of the source's other files has, though each run's may be `log.csv`."""
    return file.name if file == source else file.relative_to(source).as_posix()


def start_of(file: Path, size: int = 8) -> bytes:
    """A file's first bytes."""
    with file.open("rb") as opened:
        return opened.read(size)


def refuse_pointers(source: Path) -> None:
    """Raise if Git has left a placeholder where a file of the source should be."""
    for file in data_files(source):
        if start_of(file, len(_LFS_POINTER)) == _LFS_POINTER:
            raise FormatError(
                f"{file} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository."
            )


@contextlib.contextmanager
def open_zip(file: Path) -> Iterator[zipfile.ZipFile]:
    """An archive whose members can be read a little at a time."""
    with zipfile.ZipFile(file) as archive:
        # Zarr overwrites a member by adding another of its name.
        is_zarr = any(name.endswith((".zgroup", "zarr.json")) for name in archive.namelist())
        for each in archive.infolist():
            if archive.getinfo(each.filename) is not each and not (each.is_dir() or is_zarr):
                raise FormatError(
                    f"{file} has two members called {each.filename!r}, and only the last would be "
                    "read. Unpack it so that each gets a name of its own, or remove the stale one."
                )
            # zipfile bounds the output of deflate, but not of bzip2 and LZMA, which pack tighter.
            if each.file_size > max(LARGEST_PIECE, each.compress_size * _BEST_RATIO_OF_DEFLATE):
                raise FormatError(
                    f"{each.filename!r} in {file} unpacks from {each.compress_size:,} bytes to "
                    f"{each.file_size:,}, and the most that is read in one piece is "
                    f"{LARGEST_PIECE >> 20} MiB. Unpack it, or compress it with deflate."
                )
        yield archive


def texts(source: Path, longest_line: int) -> Iterator[tuple[str, Iterator[str]]]:
    """The name and the lines of each file, or of each member of a ZIP; gzip is undone."""
    for file in data_files(source):
        whole = name_in(source, file)
        with contextlib.ExitStack() as stack:
            if start_of(file, 2) != b"PK":
                opener: Any = gzip.open if start_of(file, 2) == b"\x1f\x8b" else open
                members: dict[str, Any] = {whole: stack.enter_context(opener(file, "rb"))}
            else:
                archive = stack.enter_context(open_zip(file))
                names = [n for n in archive.namelist() if not re.search(r"(^|/)[._]|/$", n)]
                names.sort(key=in_natural_order)
                members = {f"{name} in {whole}": archive.open(name) for name in names}
            for name, member in members.items():
                text = io.TextIOWrapper(member, _encoding(member), newline="")
                try:
                    yield name, _lines(name, stack.enter_context(text), longest_line)
                except UnicodeDecodeError as error:
                    raise FormatError(
                        f"{file} mixes encodings ({error}). Save it as UTF-8."
                    ) from error


def _lines(name: str, text: IO[str], longest: int) -> Iterator[str]:
    """The lines of a text. One of more than `longest` characters is refused, and never held."""
    for number, line in enumerate(iter(lambda: text.readline(longest + 1), ""), 1):
        if len(line) > longest:
            raise FormatError(
                f"line {number:,} of {name} has more than {longest:,} characters, which is the "
                "most. Save it with a line for each step, or for each small batch."
            )
        yield line


def _encoding(member: IO[bytes]) -> str:
    start = member.read(_LOOKED_AT)
    member.seek(0)
    found = chardet.detect(start, max_bytes=_LOOKED_AT, include_encodings=_ENCODINGS)["encoding"]
    # An ASCII start says nothing of the rest. None means control characters, and no UTF-8.
    return "utf-8" if found == "ascii" else found or "cp1252"
