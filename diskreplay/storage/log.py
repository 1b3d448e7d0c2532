"""The numbered index files of a store: finding one that can be trusted, and adding the next.

A writer that stalled can make a file whose number was collected long ago. So an index counts only
if the floor, listed *after* the file was read or made, is below it.
"""

import os
import threading
from dataclasses import replace

from diskreplay._options import listed
from diskreplay.errors import StorageError, StoreNotFoundError, UnknownError, corruption
from diskreplay.storage import index_file, names
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index

# A listing can miss a name that is being renamed, or show one that is being deleted.
_LOOKS = 50
# What a file system or a file browser puts into a folder that is otherwise empty.
_LITTER = {"lost+found", ".DS_Store", ".gitkeep"}


class Log:
    """The versions of one store. `index` is the newest that was taken up. Safe for threads."""

    def __init__(self, backend: Backend, index: Index) -> None:
        self.backend = backend
        self.index = index
        self._lock = threading.Lock()

    def refresh(self) -> Index:
        """Take up the newest version."""
        newest = load_newest(self.backend, self.index)
        if newest.store_id != self.index.store_id:
            raise StorageError(
                f"{self.backend.location} now holds another store than the one that was opened. "
                "Open it again."
            )
        return self._take_up(newest)

    def publish(self, draft: Index) -> bool:
        """Try to make `draft` the next version. False means "look again", not "it failed"."""
        name = names.index_file(draft.version)
        if not self.backend.create(name, [index_file.encode(draft)]):
            return False
        if read_floor(self.backend) >= draft.version:
            return False
        self._take_up(draft)
        return True

    def _take_up(self, index: Index) -> Index:
        with self._lock:
            if index.version > self.index.version:
                self.index = index
            return self.index


class DraftLog(Log):
    """Versions that only this process sees, for changes that will be committed as one."""

    def __init__(self, real: Log, index: Index) -> None:
        super().__init__(real.backend, index)
        self.real = real

    def refresh(self) -> Index:
        """Nobody else adds versions."""
        return self.index

    def publish(self, draft: Index) -> bool:
        """Keep `draft` in memory, under the real version, which new segments are named by."""
        with self._lock:
            if draft.parent != self.index.id:
                return False
            self.index = replace(draft, version=self.real.index.version)
        return True


def create_if_absent(backend: Backend) -> None:
    """Make an empty store, unless there is one. Several processes may do so at once."""
    if _versions(backend):
        return
    present = backend.list("")
    strangers = sorted(
        name
        for name in present
        if name not in names.FOLDERS
        and name not in _LITTER
        and not name.startswith(names.TEMPORARY)
    )
    # The floor is made first, so without it even folders with our names are someone else's.
    if not strangers and names.FLOOR not in backend.list(""):
        strangers = sorted(set(present) & set(names.FOLDERS))
    if strangers or os.path.isfile(backend.location):
        holds = f"holds other things ({listed(strangers, 5)})" if strangers else "is a file"
        raise StoreNotFoundError(
            f"{backend.location} is not a store, and it {holds}. Choose a new or empty folder."
        )
    if backend.list(names.SEGMENTS):
        return  # Another process was quicker, or the index is lost; loading tells which.
    backend.create_folder(names.FLOOR, names.numbered("", 0)[1:])
    if read_floor(backend) == 0:
        first = Index(store_id=names.unique(), id=names.unique(), version=1)
        backend.create(names.index_file(1), [index_file.encode(first)])


def load_newest(backend: Backend, known: Index | None = None) -> Index:
    """The newest index. `known` is returned if it still is."""
    for _ in range(_LOOKS):
        versions = _versions(backend)
        if not versions:
            if backend.list(names.SEGMENTS) and backend.list(names.FLOOR):
                if _versions(backend):
                    continue
                raise corruption(backend.location, names.INDEX, "it holds no index file")
            raise StoreNotFoundError(
                f"There is no store at {backend.location}. Check the path, or make one with "
                'diskreplay.open(path, "a").'
            )
        try:
            data = backend.read(names.index_file(versions[-1]))
        except FileNotFoundError:
            continue
        if read_floor(backend) >= versions[-1]:
            continue
        # The id is in every file, so this skips parsing without trusting the number alone.
        if known and known.version == versions[-1] and f'"id":"{known.id}"'.encode() in data[:400]:
            return known
        index = index_file.decode(backend.location, versions[-1], data)
        if known and index.store_id == known.store_id and index.version < known.version:
            continue
        return index
    raise corruption(backend.location, names.INDEX, "its newest index file is missing")


def load_version(backend: Backend, version: int | str) -> Index:
    """The store as it was at a version number or a tag."""
    newest = load_newest(backend)
    tags = newest.tags
    if isinstance(version, str):
        if version not in tags:
            raise UnknownError(
                f"{backend.location} has no tag {version!r}. Its tags are: {listed(list(tags))}."
            )
        version = tags[version].version
    tagged_ids = {tag.index_id for tag in tags.values() if tag.version == version}
    name = names.index_file(version)
    try:
        index = index_file.decode(backend.location, version, backend.read(name))
    except FileNotFoundError:
        index = None
    if index and (index.id in tagged_ids if tagged_ids else read_floor(backend) < version):
        return index
    if tagged_ids:
        raise corruption(backend.location, name, "it is tagged, but missing or replaced")
    raise UnknownError(
        f"{backend.location} has no version {version}; the newest is {newest.version}. "
        "Old versions are kept only if they are tagged."
    )


def read_floor(backend: Backend) -> int:
    """The version up to which index files may have been collected."""
    for _ in range(_LOOKS):
        if markers := names.numbers_in(backend.list(names.FLOOR)):
            return markers[-1]
    raise corruption(backend.location, names.FLOOR, "it holds no marker")


def _versions(backend: Backend) -> list[int]:
    return names.numbers_in(backend.list(names.INDEX), ".json")
