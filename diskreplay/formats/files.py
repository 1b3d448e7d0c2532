"""Finding a source's files, and opening them as text."""

import contextlib
import gzip
import io
import json
import posixpath
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from diskreplay._util.packed_arrays import LARGEST_PIECE
from diskreplay.errors import FormatError
from diskreplay.formats import sizes

ZARR_ROOTS = (".zgroup", "zarr.json")
_LFS_POINTER = b"version https://git-lfs"
# Folders, notes, and names with a dot or an underscore first, which Spark and Arrow skip too.
_NO_DATA = re.compile(r"/$|(^|/)(\.(?!/)|_|(README|LICENSE)(\.md|\.txt)?$)")
_PIECE_CHARACTERS = 8 << 20

# Whole lines in UTF-8, after the number of the first.
Pieces = Iterator[tuple[int, bytes]]


def in_natural_order(name: object) -> list[Any]:
    """A key by which "episode_2" sorts before "episode_10"."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(name))]


def data_files(source: Path) -> list[Path]:
    """A file itself; or a folder's files, without those that Spark and file browsers leave."""
    if not source.is_dir():
        return [source]
    found = (file for file in source.rglob("*") if file.is_file())
    kept = (file for file in found if not _NO_DATA.search(name_in(source, file)))
    return sorted(kept, key=in_natural_order)


def skipped_files(source: Path) -> list[str]:
    """The names in a folder or a ZIP that are skipped for an underscore, but end as data does."""
    names = [name_in(source, file) for file in source.rglob("*")] if source.is_dir() else []
    if source.is_file() and is_zip(source) and source.suffix != ".npz":
        with open_zip(source) as archive:
            names = archive.namelist()
    suffixes = {Path(name).suffix for name in names if not _NO_DATA.search(name)} - {""}
    skipped = (name for name in names if re.search(r"(^|/)_(?!_|temporary/|index_)", name))
    return sorted(name for name in skipped if Path(name).suffix in suffixes)


def name_in(source: Path, file: Path) -> str:
    """A name that none of the source's other files has, though each run's may be `log.csv`."""
    return file.name if file == source else file.relative_to(source).as_posix()


def start_of(file: Path, size: int = 8) -> bytes:
    """A file's first bytes."""
    with file.open("rb") as opened:
        return opened.read(size)


def is_zip(file: Path) -> bool:
    """Whether it begins as a ZIP archive does, with a member or without."""
    return start_of(file, 4) in (b"PK\3\4", b"PK\5\6")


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
        is_zarr = any(name.endswith(ZARR_ROOTS) for name in archive.namelist())
        counts = Counter(map(posixpath.normpath, archive.namelist()))
        for each in archive.infolist():
            if counts[posixpath.normpath(each.filename)] > 1 and not (each.is_dir() or is_zarr):
                raise FormatError(
                    f"{file} has two members called {each.filename!r}, and only the last would be "
                    "read. Unpack it so that each gets a name of its own, or remove the stale one."
                )
            # zipfile bounds the output of deflate, but not of bzip2 and LZMA, which pack tighter.
            if sizes.is_packed_too_tightly(each.file_size, each.compress_size):
                raise FormatError(
                    f"{each.filename!r} in {file} unpacks from {each.compress_size:,} bytes to "
                    f"{each.file_size:,}, and the most that is read in one piece is "
                    f"{LARGEST_PIECE >> 20} MiB. Unpack it, or compress it with deflate."
                )
        yield archive


def texts(source: Path, encoding: str | None, longest_line: int) -> Iterator[tuple[str, Pieces]]:
    """The name and the text of each file, or of each member of a ZIP; gzip is undone."""
    for file in data_files(source):
        whole = name_in(source, file)
        with contextlib.ExitStack() as stack:
            if not is_zip(file):
                opener: Any = gzip.open if start_of(file, 2) == b"\x1f\x8b" else open
                members: dict[str, Any] = {whole: stack.enter_context(opener(file, "rb"))}
            else:
                archive = stack.enter_context(open_zip(file))
                names = [n for n in archive.namelist() if not _NO_DATA.search(n)]
                names.sort(key=in_natural_order)
                members = {f"{name} in {whole}": archive.open(name) for name in names}
            for name, member in members.items():
                own = encoding or json.detect_encoding(member.peek(4))  # By its byte order mark.
                with io.TextIOWrapper(member, own, newline="") as text:
                    yield name, _pieces(name, text, longest_line)


def _pieces(name: str, text: IO[str], longest: int) -> Pieces:
    """A line of more than `longest` characters is refused, and never held."""
    line = 1
    try:
        while piece := text.read(min(_PIECE_CHARACTERS, longest)):
            end = "\n" if "\n" in piece else "\r"
            begun = len(piece) - piece.rfind(end) - 1
            if begun + len(rest := text.readline(longest + 1)) > longest:
                raise FormatError(
                    f"line {line + piece.count(end):,} of {name} has more than {longest:,} "
                    "characters, which is the most. Save it with a line for each step or batch."
                )
            yield line, (encoded := (piece + rest).rstrip("\x1a").encode())
            line += line_ends(encoded)
    except UnicodeDecodeError as error:
        raise FormatError(
            f"{name} is not text in {error.encoding}: it has the bytes "
            f"{error.object[max(error.start - 12, 0) : error.end + 8]!r}. Name its encoding, as in "
            "encoding='cp1252' or --encoding cp1252. If it is no text, it is of no format that can "
            "be imported. Pickles are never read."
        ) from error


def line_ends(text: bytes) -> int:
    """How many lines end in it."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n"))) or text.count(b"\r")
