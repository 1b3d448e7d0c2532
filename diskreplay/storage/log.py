"""The numbered index files of a store: finding one that can be trusted, and adding the next.

A writer that stalled can make a file whose number was collected long ago. So an index counts only
if the floor, listed *after* the file was read or made, is below it.
"""

import contextlib
import os
from dataclasses import replace

from diskreplay._runtime import atomic
from diskreplay._util.validation import listed
from diskreplay.errors import (
    CorruptionError,
    StoreNotFoundError,
    UnknownError,
    corruption,
)
from diskreplay.storage import ancestry, index_file, names
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import COPYING, Index, Tag
from diskreplay.storage.readable_backend import ReadableBackend

# A listing can miss a name that is being renamed, or show one that is being deleted.
_LISTING_ATTEMPTS = 50
_IF_A_DATASET = "If it is another tool's dataset, make a store of it with `diskreplay import`."
# What a file system or a file browser puts into a folder that is otherwise empty.
_LITTER = {"lost+found", ".DS_Store", ".gitkeep"}


class ReadableLog:
    """Follows the versions of one store. Safe for threads.

    Attributes:
        backend: Where the store's files are.
        index: The newest index that has been seen so far.
    """

    def __init__(self, backend: ReadableBackend, index: Index) -> None:
        self.backend = backend
        self.index = index

    def refresh(self) -> Index:
        """Load the newest version into `index`, and return it."""
        return self._advance_to(load_newest(self.backend, self.index))

    def _advance_to(self, index: Index) -> Index:
        # One statement without a call, which no other thread and no signal handler can split.
        self.index = index if index.version > self.index.version else self.index
        return self.index


class Log(ReadableLog):
    """Follows the versions of one store, and can publish the next version."""

    backend: Backend

    def __init__(self, backend: Backend, index: Index) -> None:
        super().__init__(backend, index)

    def publish(self, draft: Index) -> bool:
        """Try to make `draft` the next version. False means "look again", not "it failed"."""
        if (head := read_head(self.backend)) >= draft.version:
            # If that version's index is lost, a commit in its place would undo it unnoticed.
            if max(versions(self.backend), default=0) < head:
                load_newest(self.backend)
            return False
        name, data = names.index_file(draft.version), index_file.encode(draft)
        try:
            if not self.backend.create(name, [data]):
                return False
        except FileNotFoundError:  # A collection took the temporary file for a dead writer's.
            return False
        if read_floor(self.backend) >= draft.version:
            return False
        self._advance_to(draft)
        # Without this marker, a store whose newest index is lost would pass for an older one.
        # It holds a copy of the index, from which `repair` restores a newest or a tagged one.
        with contextlib.suppress(OSError):  # The commit has landed, and the next one marks again.
            self.backend.touch(names.spare_copy(name), data)
            if all(tag.version != draft.version - 1 for tag in draft.tags.values()):
                self.backend.delete(names.numbered(names.HEAD, draft.version - 1))
        return True

    def holds(self, version: int, index_id: str) -> bool | None:
        """Whether that version is the index with this id; None if it may have been collected."""
        try:
            data = index_file.read(self.backend, names.index_file(version))
        except FileNotFoundError:
            data = b""
        return None if read_floor(self.backend) >= version else _has_id(data, index_id)


class DraftLog(Log):
    """Versions that only this process sees, for changes that will be committed as one."""

    def __init__(self, real: Log, backend: Backend, index: Index) -> None:
        super().__init__(backend, index)
        self._real = real

    def refresh(self) -> Index:
        """Nobody else adds versions."""
        return self.index

    def publish(self, draft: Index) -> bool:
        """Keep `draft` in memory, under the real version."""
        kept = replace(draft, version=self._real.index.version)
        parent = self.index  # Of two drafts with the same parent, only one may be kept.
        return draft.parent == parent.id and atomic.compare_and_set(self, "index", parent, kept)


def create_if_absent(backend: Backend, copy_of: str = "") -> None:
    """Make an empty store, unless there is one. Several processes may do so at once.

    With the id of a store that it is to be a copy of, it counts as unfinished until that is done.
    """
    if versions(backend):
        backend.check_writable()
        return
    present, foreign = set(backend.list("")), _foreign_names(backend)
    # The floor is made first, so without it even folders with our names are someone else's.
    if not foreign and names.FLOOR not in backend.list(""):
        foreign = sorted(present.intersection(names.FOLDERS))
    if foreign or os.path.isfile(backend.location):
        holds = f"holds other things ({listed(foreign, 5)})" if foreign else "is a file"
        raise StoreNotFoundError(
            f"{backend.location} is not a store, and it {holds}. Choose a new or empty folder. "
            f"{_IF_A_DATASET}"
        )
    if backend.list(names.SEGMENTS) or backend.list(names.HEAD):
        return  # Another process was quicker, or the index is lost; loading tells which.
    backend.check_writable()
    backend.create_folder(names.FLOOR, os.path.basename(names.numbered(names.FLOOR, 0)))
    if read_floor(backend) == 0:
        first = Index(store_id=copy_of or names.unique(), id=names.unique(), version=1)
        first = first.with_attribute(COPYING, True) if copy_of else first
        backend.create(names.index_file(1), [index_file.encode(first)])


def require_finished(location: str, index: Index) -> None:
    """Raise if the store is what an unfinished copy has left, which would pass for an empty one."""
    if COPYING in index.attributes and not index.tables:
        raise StoreNotFoundError(
            f"{location} is not a store yet: a copy into it is still running, or was cut short. "
            "Wait for it, or run the copy again."
        )


def _foreign_names(backend: ReadableBackend) -> list[str]:
    unknown = set(backend.list("")).difference(names.FOLDERS, _LITTER)
    return sorted(name for name in unknown if not names.is_temporary(name))


def load_newest(backend: ReadableBackend, known: Index | None = None) -> Index:
    """The newest index, which must descend from `known`. That is returned if it still is."""
    # Listed first: a head marker is made after its index, so the next listing must show that index.
    head = 0 if known else read_head(backend)
    older = None
    for _ in range(_LISTING_ATTEMPTS):
        numbers = versions(backend)
        if not numbers:
            # After a store was deleted, its writer may have put a segment there.
            is_deleted = known is not None and not backend.list(names.FLOOR)
            if head or (_has_segments(backend) and not is_deleted):
                if versions(backend):
                    continue
                raise corruption(backend.location, names.INDEX, "it holds no index file")
            is_taken = os.path.isfile(backend.location) or _foreign_names(backend)
            remedy = 'Check the path, or make one with diskreplay.open(path, "a").'
            raise StoreNotFoundError(
                f"There is no store at {backend.location}. {_IF_A_DATASET if is_taken else remedy}"
            )
        try:
            data = index_file.read(backend, names.index_file(numbers[-1]))
        except FileNotFoundError:
            continue
        if read_floor(backend) >= numbers[-1] or numbers[-1] < head:
            continue
        # The id is in every file, so this skips parsing without trusting the number alone.
        if known and known.version == numbers[-1] and _has_id(data, known.id):
            return known
        try:
            index = index_file.decode(backend, numbers[-1], data, known)
        except CorruptionError as error:
            if names.is_page(error.file) and versions(backend)[-1:] != numbers[-1:]:
                continue  # A later version has dropped the page.
            raise
        if known and index.store_id == known.store_id and index.version < known.version:
            older = index  # The listing may be out of date.
            continue
        if known:
            ancestry.require_descendant(backend.location, index, known)
        return index
    if known and older and read_head(backend) <= older.version:
        ancestry.require_descendant(backend.location, older, known)
    raise corruption(backend.location, names.INDEX, "its newest index file is missing")


def load_version(backend: ReadableBackend, version: int | str) -> Index:
    """The store as it was at a version number or a tag."""
    newest = load_newest(backend)
    while True:
        try:
            return _load_version(backend, version, newest)
        except CorruptionError:
            earlier, newest = newest, load_newest(backend, newest)
            if newest.tags == earlier.tags:  # Otherwise a tag may have gone, and its files with it.
                raise


def _load_version(backend: ReadableBackend, version: int | str, newest: Index) -> Index:
    tags = newest.tags
    if isinstance(version, str):
        if version not in tags:
            raise UnknownError(
                f"{backend.location} has no tag {version!r}. Its tags are: {listed(list(tags))}."
            )
        version = tags[version].version
    for tag in tags.values():
        if tag.version == version:
            return load_tagged(backend, tag, newest)
    try:
        # NFS would remember that a later version's file is missing, even once it is there.
        if version <= newest.version:
            data = index_file.read(backend, names.index_file(version))
            if read_floor(backend) < version:
                return index_file.decode(backend, version, data, newest)
    except FileNotFoundError:
        pass
    except CorruptionError as error:
        if not names.is_page(error.file):
            raise
    raise UnknownError(
        f"{backend.location} has no version {version}; the newest is {newest.version}. "
        "Old versions are kept only if they are tagged."
    )


def load_tagged(backend: ReadableBackend, tag: Tag, known: Index) -> Index:
    """The version that a tag names."""
    name = names.index_file(tag.version)
    try:
        index = index_file.load(backend, tag.version, known)
    except FileNotFoundError as error:
        raise corruption(backend.location, name, "it is tagged, but missing") from error
    if index.id != tag.index_id:
        raise corruption(backend.location, name, "it is not the index that was tagged")
    return index


def read_head(backend: ReadableBackend) -> int:
    """The highest version that is marked as committed, or 0."""
    return max(names.numbers_in(backend.list(names.HEAD)), default=0)


def read_floor(backend: ReadableBackend) -> int:
    """The version up to which index files may have been collected."""
    return _floor_markers(backend)[-1]


def raise_floor(backend: Backend, floor: int) -> None:
    """On return, the floor is durably at least this."""
    while (markers := _floor_markers(backend))[-1] < floor:
        *lower, old = (names.numbered(names.FLOOR, marker) for marker in markers)
        # On S3 there can be several, and a listing during the move might show only a lower one.
        for name in lower:
            backend.delete(name)
        with contextlib.suppress(FileNotFoundError):  # Another collector has moved it.
            backend.move(old, names.numbered(names.FLOOR, floor))
    backend.sync(names.FLOOR)


def versions(backend: ReadableBackend) -> list[int]:
    """The numbers of the index files, rising."""
    return names.numbers_in(backend.list(names.INDEX), ".json")


def _floor_markers(backend: ReadableBackend) -> list[int]:
    for _ in range(_LISTING_ATTEMPTS):
        if markers := names.numbers_in(backend.list(names.FLOOR)):
            return markers
    raise corruption(backend.location, names.FLOOR, "it holds no marker")


def _has_segments(backend: ReadableBackend) -> bool:
    folder = names.SEGMENTS
    return any(names.is_segment(f"{folder}/{file}") for file in backend.list(folder))


def _has_id(data: bytes, index_id: str) -> bool:
    return f'"id":"{index_id}"'.encode() in data[:400]
