"""The numbered index files of a store: finding the newest valid index, and publishing the next.

Version n is committed by creating the file `index/<n>.json`, which only one writer can do. Two
kinds of marker file make that safe:

- The *floor* is the version up to which garbage collection may have deleted index files. A writer
  that has stalled can create such a deleted file again, which is not a commit. So an index counts
  only if the floor, listed *after* the file was read or created, is below its version.
- The *head* is the highest version that has a marker in `head/`. A marker is written after each
  commit, so that the loss of the newest index file is noticed.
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

# Listings are repeated, because a listing can miss a name that is being renamed, or show a name
# that is being deleted.
_LISTING_ATTEMPTS = 50
_IMPORT_HINT = "If it is another tool's dataset, make a store of it with `diskreplay import`."
# What a file system or a file browser puts into a folder that is otherwise empty.
_IGNORED_NAMES = {"lost+found", ".DS_Store", ".gitkeep"}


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
        """Set `self.index` to `index` if that is newer, and return `self.index`."""
        # Another thread or a signal handler may advance too, and the version must never fall.
        while index.version > (current := self.index).version:
            atomic.compare_and_set(self, "index", current, index)
        return self.index


class Log(ReadableLog):
    """Follows the versions of one store, and can publish the next version."""

    backend: Backend

    def __init__(self, backend: Backend, index: Index) -> None:
        super().__init__(backend, index)

    def publish(self, draft: Index) -> bool:
        """Try to make `draft` the next version, and return whether that is known to have worked.

        After False the draft may still have landed, so the caller must refresh and look.
        """
        head = read_head(self.backend)
        if head >= draft.version:
            # That version was committed. If its index file is lost, creating the file again would
            # silently undo the commit. `load_newest` raises an error for such a loss.
            if max(versions(self.backend), default=0) < head:
                load_newest(self.backend)
            return False
        name, data = names.index_file(draft.version), index_file.encode(draft)
        try:
            if not self.backend.create(name, [data]):
                return False
        except FileNotFoundError:  # GC mistook the temporary file for a dead writer's.
            return False
        if read_floor(self.backend) >= draft.version:
            return False
        self._advance_to(draft)
        # Without the head marker, a store whose newest index is lost would pass for an older
        # version. The marker is a copy of the index, so `repair` can restore the newest index or a
        # tagged index from it. A failure is harmless: the next commit writes its own marker.
        with contextlib.suppress(OSError):
            self.backend.touch(names.spare_copy(name), data)
            if all(tag.version != draft.version - 1 for tag in draft.tags.values()):
                self.backend.delete(names.numbered(names.HEAD, draft.version - 1))
        return True

    def version_has_id(self, version: int, index_id: str) -> bool | None:
        """Whether that version's index has this id; None if the floor has reached the version."""
        try:
            data = index_file.read(self.backend, names.index_file(version))
        except FileNotFoundError:
            data = b""
        return None if read_floor(self.backend) >= version else _has_id(data, index_id)


class DraftLog(Log):
    """A log in memory, for a transaction whose changes will later be committed together.

    Each index that it publishes keeps the current version number of the `real` log. A segment's
    header records the version that its writer saw, and a repair compares that with real versions.
    """

    def __init__(self, real: Log, backend: Backend, index: Index) -> None:
        super().__init__(backend, index)
        self._real = real

    def refresh(self) -> Index:
        """Return `index`. No other writer can add versions to this log."""
        return self.index

    def publish(self, draft: Index) -> bool:
        """Keep `draft` in memory, unless another draft was published since it was begun."""
        at_real_version = replace(draft, version=self._real.index.version)
        parent = self.index  # Of two drafts with the same parent, only one may be kept.
        return draft.parent == parent.id and atomic.compare_and_set(
            self, "index", parent, at_real_version
        )


def create_if_absent(backend: Backend, copy_of: str = "") -> None:
    """Create an empty store, unless a store is there. Several processes may do so at once.

    `copy_of` is the id of a store that will be copied into the new one. The new store then takes
    that id, and is marked as unfinished until the copy is done.
    """
    if versions(backend):
        backend.check_writable()
        return
    refuse_foreign(backend)
    if backend.list(names.SEGMENTS) or backend.list(names.HEAD):
        return  # Another process was quicker, or the index is lost. Loading will tell which.
    backend.check_writable()
    backend.create_folder(names.FLOOR, os.path.basename(names.numbered(names.FLOOR, 0)))
    if read_floor(backend) == 0:  # Otherwise the store exists, and GC may have deleted version 1.
        first_index = Index(store_id=copy_of or names.unique(), id=names.unique(), version=1)
        if copy_of:
            first_index = first_index.with_attribute(COPYING, True)
        backend.create(names.index_file(1), [index_file.encode(first_index)])


def refuse_foreign(backend: ReadableBackend) -> None:
    """Raise unless a location without versions may become a store. It writes nothing."""
    present = set(backend.list(""))
    foreign = _foreign_names(backend)
    # The floor is made first, so without it even folders with our names are someone else's. The
    # floor is looked for after `present` was listed, as another process may be creating the store.
    if not foreign and names.FLOOR not in backend.list(""):
        foreign = sorted(present.intersection(names.FOLDERS))
    if foreign or os.path.isfile(backend.location):
        contents = f"holds other things ({listed(foreign, 5)})" if foreign else "is a file"
        raise StoreNotFoundError(
            f"{backend.location} is not a store, and it {contents}. Choose a new or empty folder. "
            f"{_IMPORT_HINT}"
        )


def require_finished(location: str, index: Index) -> None:
    """Raise if the store is an unfinished copy, which would otherwise pass for an empty store."""
    # A copy's only commit of tables also removes the mark. So a marked store that has tables was
    # filled by another writer, and the copy will be refused.
    if COPYING in index.attributes and not index.tables:
        raise StoreNotFoundError(
            f"{location} is not a store yet: a copy into it is still running, or was cut short. "
            "Wait for it, or run the copy again."
        )


def _foreign_names(backend: ReadableBackend) -> list[str]:
    """Return the names in the store's root folder that diskreplay would not have put there."""
    unknown = set(backend.list("")).difference(names.FOLDERS, _IGNORED_NAMES)
    return sorted(name for name in unknown if not names.is_temporary(name))


def load_newest(backend: ReadableBackend, previous: Index | None = None) -> Index:
    """Return the store's newest index.

    `previous` is an index that the caller has already seen. It is returned if it is still the
    newest, and its pages are not read again. If the newest index does not descend from `previous`,
    this raises `StrandedError`.
    """
    # The head is listed first. A head marker is written after its index, so the listing of the
    # indexes below must then show that version.
    head = 0 if previous else read_head(backend)
    older_index = None
    for _ in range(_LISTING_ATTEMPTS):
        listed_versions = versions(backend)
        if not listed_versions:
            # Segments without an index mean damage, unless the whole store was deleted and a writer
            # has put a segment there since.
            is_deleted = previous is not None and not backend.list(names.FLOOR)
            if head or (_has_segments(backend) and not is_deleted):
                if versions(backend):
                    continue
                raise corruption(backend.location, names.INDEX, "it holds no index file")
            has_other_content = os.path.isfile(backend.location) or _foreign_names(backend)
            remedy = 'Check the path, or make one with diskreplay.open(path, "a").'
            hint = _IMPORT_HINT if has_other_content else remedy
            raise StoreNotFoundError(f"There is no store at {backend.location}. {hint}")
        try:
            data = index_file.read(backend, names.index_file(listed_versions[-1]))
        except FileNotFoundError:
            continue
        if read_floor(backend) >= listed_versions[-1] or listed_versions[-1] < head:
            continue
        # Skip parsing if nothing has changed. The id is compared too, as a number can be reused.
        if previous and previous.version == listed_versions[-1] and _has_id(data, previous.id):
            return previous
        try:
            index = index_file.decode(backend, listed_versions[-1], data, previous)
        except CorruptionError as error:
            if names.is_page(error.file) and versions(backend)[-1:] != listed_versions[-1:]:
                continue  # A later version has dropped the page, and GC has deleted it.
            raise
        if previous and index.store_id == previous.store_id and index.version < previous.version:
            older_index = index  # The listing may be out of date, so try again.
            continue
        if previous:
            ancestry.require_descendant(backend.location, index, previous)
        return index
    if previous and older_index and read_head(backend) <= older_index.version:
        # The store really is at an older version now, as after a backup was put back. This raises.
        ancestry.require_descendant(backend.location, older_index, previous)
    raise corruption(backend.location, names.INDEX, "its newest index file is missing")


def load_version(backend: ReadableBackend, version: int | str) -> Index:
    """Return the index of a version, which is given by its number or by a tag."""
    newest = load_newest(backend)
    while True:
        try:
            return _load_version(backend, version, newest)
        except CorruptionError:
            # The files may be missing only because their tag was removed meanwhile.
            earlier = newest
            newest = load_newest(backend, earlier)
            if newest.tags == earlier.tags:
                raise


def _load_version(backend: ReadableBackend, version: int | str, newest: Index) -> Index:
    """Make one attempt at `load_version`, going by the tags of `newest`."""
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
        # Do not look for a future version: NFS would remember that its file is missing.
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


def load_tagged(backend: ReadableBackend, tag: Tag, previous: Index) -> Index:
    """Return the index that a tag names. Pages that `previous` has are not read again."""
    name = names.index_file(tag.version)
    try:
        index = index_file.load(backend, tag.version, previous)
    except FileNotFoundError as error:
        raise corruption(backend.location, name, "it is tagged, but missing") from error
    if index.id != tag.index_id:
        raise corruption(backend.location, name, "it is not the index that was tagged")
    return index


def read_head(backend: ReadableBackend) -> int:
    """Return the highest version that is marked as committed, or 0."""
    return max(names.numbers_in(backend.list(names.HEAD)), default=0)


def read_floor(backend: ReadableBackend) -> int:
    """Return the version up to which garbage collection may have deleted index files."""
    return _floor_markers(backend)[-1]


def raise_floor(backend: Backend, floor: int) -> None:
    """Durably raise the floor to `floor`, unless it is already at least that high."""
    while True:
        markers = _floor_markers(backend)
        if markers[-1] >= floor:
            break
        *lower, highest = (names.numbered(names.FLOOR, marker) for marker in markers)
        # On S3 there can be several markers. Delete the lower ones first, or a listing during the
        # move might show only a lower marker.
        for name in lower:
            backend.delete(name)
        with contextlib.suppress(FileNotFoundError):  # Another process has moved the marker.
            backend.move(highest, names.numbered(names.FLOOR, floor))
    backend.sync(names.FLOOR)


def versions(backend: ReadableBackend) -> list[int]:
    """Return the versions that have an index file, in rising order."""
    return names.numbers_in(backend.list(names.INDEX), ".json")


def _floor_markers(backend: ReadableBackend) -> list[int]:
    """Return the numbers of the floor's marker files, in rising order. There is at least one."""
    for _ in range(_LISTING_ATTEMPTS):
        if markers := names.numbers_in(backend.list(names.FLOOR)):
            return markers
    raise corruption(backend.location, names.FLOOR, "it holds no marker")


def _has_segments(backend: ReadableBackend) -> bool:
    folder = names.SEGMENTS
    return any(names.is_segment(f"{folder}/{file}") for file in backend.list(folder))


def _has_id(data: bytes, index_id: str) -> bool:
    """Whether an index file has this id, which comes near its start. The file is not parsed."""
    return f'"id":"{index_id}"'.encode() in data[:400]
