"""The names of the files in a store.

    index/<version>.json                      the index of each version
    head/<version>                            marks a version as committed, and copies its index
    floor/<version>                           index files up to this version may have been deleted
    segments/<version>-<random>.zarr.zip      steps
    pages/<version>-<random>.json             a part of an index's list of segments
    labels/<version>-<random>.json            changes to episodes' meta
    priorities/                               saved priorities
    overlays/                                 values that learners write back
    staging/                                  uncommitted files of long-running changes
    damaged/                                  what a repair or a stranded writer has set aside

The version in the name of a segment, a page or a label file is the newest that its writer had seen,
or a later one. Garbage collection uses it to spare files that may still be committed.
"""

import hashlib
import re
import secrets
from collections.abc import Iterable

INDEX = "index"
FLOOR = "floor"
SEGMENTS = "segments"
PRIORITIES = "priorities"
OVERLAYS = "overlays"
PAGES = "pages"
LABELS = "labels"
HEAD = "head"
STAGING = "staging"
DAMAGED = "damaged"
# This folder is not part of the store. It holds the stores of a Tune sweep's further trials.
TRIALS = "trials"
FOLDERS = (INDEX, FLOOR, SEGMENTS, PRIORITIES, OVERLAYS, PAGES, LABELS, HEAD, STAGING, DAMAGED)

# The prefix of a temporary file's random name.
TEMPORARY = ".tmp-"
# The suffix that a file has until `Backend.write` has written all of it.
PARTIAL = ".part"
# Numbers in names have 12 digits.
LARGEST_NUMBER = 10**12 - 1

_SEGMENT = re.compile(r"segments/[0-9]{12}-[0-9a-f]{16}\.zarr\.zip")
_PAGE = re.compile(r"pages/[0-9]{12}-[0-9a-f]{16}\.json")
_LABELS = re.compile(r"labels/[0-9]{12}-[0-9a-f]{16}\.json")
# This also matches the first of two leading underscores, because Zarr reserves that prefix.
_NEEDS_ESCAPE = re.compile(r"[^A-Za-z0-9_-]|^_(?=_)")


def unique() -> str:
    """Return a random name that no seed and no fork can repeat."""
    return secrets.token_hex(8)


def numbered(folder: str, number: int, suffix: str = "") -> str:
    """Return the name of a numbered file in `folder`. Such names sort by their numbers."""
    return f"{folder}/{number:012d}{suffix}"


def numbers_in(listing: Iterable[str], suffix: str = "") -> list[int]:
    """Return the numbers of the numbered files in a folder's listing, in rising order."""
    pattern = re.compile(r"[0-9]{12}" + re.escape(suffix))
    return sorted(int(name[:12]) for name in filter(pattern.fullmatch, listing))


def index_file(version: int) -> str:
    """Return the name of the index of this version."""
    return numbered(INDEX, version, ".json")


def spare_copy(name: str) -> str:
    """Return the name of the second copy of an index or a page. An index's is its head marker."""
    file = name.partition("/")[2]
    return f"{HEAD}/{file if is_page(name) else file.removesuffix('.json')}"


def new_segment(version_seen: int) -> str:
    """Return a fresh segment name, which is safe from GC until the horizon passes this version."""
    return numbered(SEGMENTS, version_seen, f"-{unique()}.zarr.zip")


def is_segment(name: object) -> bool:
    """Whether `name` has the form of a segment's name, and so cannot point outside the store."""
    return isinstance(name, str) and _SEGMENT.fullmatch(name) is not None


def new_page(version_seen: int) -> str:
    """Like `new_segment`, for a page of the index."""
    return numbered(PAGES, version_seen, f"-{unique()}.json")


def is_page(name: str) -> bool:
    """Like `is_segment`, for a page of the index."""
    return _PAGE.fullmatch(name) is not None


def new_labels(version_seen: int) -> str:
    """Like `new_segment`, for a label file."""
    return numbered(LABELS, version_seen, f"-{unique()}.json")


def is_labels(name: object) -> bool:
    """Like `is_segment`, for a label file."""
    return isinstance(name, str) and _LABELS.fullmatch(name) is not None


def version_seen(name: str) -> int:
    """Return the version in the name of a segment, a page or a label file."""
    return int(name.partition("/")[2][:12])


def is_temporary(name: str) -> bool:
    """Whether this is a temporary file, which is being written or was left by a dead writer."""
    return name.rpartition("/")[2].startswith(TEMPORARY)


def escaped(text: str) -> str:
    """Turn any text into one path part that Zarr accepts. Different texts give different parts."""
    return _NEEDS_ESCAPE.sub(_percent_encoded, text) or "%"


def folder_for(text: str) -> str:
    """Like `escaped`, but also short enough for a file system, and safe if that ignores case."""
    part = escaped(text)
    if len(part) <= 100 and text == text.lower():
        return part
    return f"{part[:100]}.{hashlib.sha256(part.encode()).hexdigest()[:16]}"


def _percent_encoded(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode("utf-8", "surrogatepass"))
