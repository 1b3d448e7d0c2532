"""The name of every file in a store."""

import hashlib
import re
import secrets
from collections.abc import Iterable

INDEX = "index"
FLOOR = "floor"
SEGMENTS = "segments"
PRIORITIES = "priorities"
PAGES = "pages"
LABELS = "labels"
HEAD = "head"
STAGING = "staging"
DAMAGED = "damaged"
# Not part of the store: it has the stores of a sweep's further trials.
TRIALS = "trials"
FOLDERS = (INDEX, FLOOR, SEGMENTS, PRIORITIES, PAGES, LABELS, HEAD, STAGING, DAMAGED)

TEMPORARY = ".tmp-"
PARTIAL = ".part"
LARGEST_NUMBER = 10**12 - 1

_SEGMENT = re.compile(r"segments/[0-9]{12}-[0-9a-f]{16}\.zarr\.zip")
_PAGE = re.compile(r"pages/[0-9]{12}-[0-9a-f]{16}\.json")
_LABELS = re.compile(r"labels/[0-9]{12}-[0-9a-f]{16}\.json")
# Also the first of two leading underscores, because Zarr reserves that prefix.
_NEEDS_ESCAPE = re.compile(r"[^A-Za-z0-9_-]|^_(?=_)")


def unique() -> str:
    """A random name that no seed and no fork can repeat."""
    return secrets.token_hex(8)


def numbered(folder: str, number: int, suffix: str = "") -> str:
    """A name that sorts by its number."""
    return f"{folder}/{number:012d}{suffix}"


def numbers_in(listing: Iterable[str], suffix: str = "") -> list[int]:
    """The numbers of the numbered files in a folder's listing, in rising order."""
    pattern = re.compile(r"[0-9]{12}" + re.escape(suffix))
    return sorted(int(name[:12]) for name in filter(pattern.fullmatch, listing))


def index_file(version: int) -> str:
    """The index of one version."""
    return numbered(INDEX, version, ".json")


def spare_copy(name: str) -> str:
    """The second copy of an index file or a page. That of an index is its head marker."""
    file = name.partition("/")[2]
    return f"{HEAD}/{file if is_page(name) else file.removesuffix('.json')}"


def new_segment(version_seen: int) -> str:
    """A fresh segment name that is safe from collection until the horizon passes this version."""
    return numbered(SEGMENTS, version_seen, f"-{unique()}.zarr.zip")


def is_segment(name: object) -> bool:
    """Whether `name` has the form of a segment's, and so stays inside the store."""
    return isinstance(name, str) and _SEGMENT.fullmatch(name) is not None


def new_page(version_seen: int) -> str:
    """Like `new_segment`, for a page of the index."""
    return numbered(PAGES, version_seen, f"-{unique()}.json")


def is_page(name: str) -> bool:
    """Like `is_segment`, for a page of the index."""
    return _PAGE.fullmatch(name) is not None


def new_labels(version_seen: int) -> str:
    """Like `new_segment`, for a file of labels."""
    return numbered(LABELS, version_seen, f"-{unique()}.json")


def is_labels(name: object) -> bool:
    """Like `is_segment`, for a file of labels."""
    return isinstance(name, str) and _LABELS.fullmatch(name) is not None


def version_seen(name: str) -> int:
    """The version in the name of a segment, a page or a file of labels."""
    return int(name.partition("/")[2][:12])


def is_temporary(name: str) -> bool:
    """Whether this is a file that is still being written, or was when its writer died."""
    return name.rpartition("/")[2].startswith(TEMPORARY)


def escaped(text: str) -> str:
    """Any text as one path part that Zarr accepts. Different texts give different parts."""
    return _NEEDS_ESCAPE.sub(_percent_encoded, text) or "%"


def folder_for(text: str) -> str:
    """Like `escaped`, but also short enough for a disk, and safe on one that ignores case."""
    part = escaped(text)
    if len(part) <= 100 and text == text.lower():
        return part
    return f"{part[:100]}.{hashlib.sha256(part.encode()).hexdigest()[:16]}"


def _percent_encoded(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode("utf-8", "surrogatepass"))
