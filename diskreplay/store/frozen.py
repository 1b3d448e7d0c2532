"""A snapshot of a store for a replay buffer's checkpoint, and the loading of such checkpoints.

Taking a `FrozenStore` copies nothing: it tags the current version, so that garbage collection keeps
that version's files. Pickling it streams those files into the pickle, and unpickling streams them
into a temporary folder. Both take bounded memory, however large the store is.

Checkpoints are stored data, and they import `load` and `_arriving` from this module. Never move or
rename the module or those two functions.
"""

import importlib
import multiprocessing.util
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

from diskreplay._runtime.temporary_folders import TemporaryFolder
from diskreplay.errors import UsageError
from diskreplay.storage import index_file, labels, names, segment_file, state_tags
from diskreplay.storage.backend import Backend
from diskreplay.storage.commit import commit_cleanup
from diskreplay.storage.index import Index, Page
from diskreplay.storage.log import load_version
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import DEFAULT_TABLE, Store, handle_of, reader_at

# Pickle hands the loaded object up to 1,000 blocks at a time, so loading holds about 32 MB.
_BLOCK_BYTES = 1 << 15
_CACHE_BYTES = 16_000_000

# For each kind of object in a checkpoint, the module and the callable that rebuild it. Checkpoints
# hold the keys, so those never change; the values follow the code when it moves. They are text,
# because the process that loads a checkpoint may not have imported those modules yet.
_BUILDERS = {
    "store": ("diskreplay.store.frozen", "_arriving"),
    "items": ("diskreplay.rllib.item_state", "SavedItems"),
    "episodes": ("diskreplay.rllib.saved_episodes", "SavedEpisodes"),
}


def load(kind: str, *arguments: Any) -> Any:
    """Rebuild one object of a checkpoint. Such objects reduce to `load, (kind, *arguments)`.

    A pickle records the module and the name of every class or function that it needs. With this
    function as the only one, the classes behind it are free to move and to change their attributes.
    """
    if kind not in _BUILDERS:
        raise UsageError(f"This checkpoint holds an unknown {kind!r:.40}. Upgrade diskreplay.")
    module, name = _BUILDERS[kind]
    return getattr(importlib.import_module(module), name)(*arguments)


class FrozenStore:
    """One version of a store, whose files are kept for as long as this object lives.

    Attributes:
        store: A read-only handle on that version.
        tag: The tag that keeps the files. It is None after unpickling, because the temporary store
            has no other version.
        folder: The store's temporary folder, if it is in one. This reference keeps the folder from
            being removed.
    """

    store: Store
    tag: str | None = None
    _only_table: str | None = None

    def __init__(
        self, store: Store, folder: TemporaryFolder | None, table: str | None = None
    ) -> None:
        """Flush `store`, and tag the resulting version.

        With `table`, a pickle leaves out the other tables, which may belong to other training runs.
        """
        handle = handle_of(store)
        writer, backend = handle.require_writer(), handle.backend
        self.tag = tag = state_tags.new_name()
        self.folder = folder
        self._only_table = table
        # Arrange the tag's removal before its commit, so that an interrupt cannot leave it behind.
        multiprocessing.util.Finalize(self, _remove_tag, (backend, tag), exitpriority=150)
        writer.flush_and_commit(lambda index: state_tags.without_orphans(index).with_tag(tag, ()))
        # A buffer that loads this snapshot starts with a new writer. Start afresh here too, so that
        # the same adds give the same batches in both buffers.
        writer.forget_stages()
        settings = replace(
            handle.session.settings, cache=_CACHE_BYTES, shared_cache=0, follow=None, pinned=True
        )
        self.store = reader_at(backend, load_version(backend, tag), settings, DEFAULT_TABLE)

    def counter(self, name: str) -> int:
        """Return the value that one of the store's counters had at the snapshot."""
        return handle_of(self.store).index.counters.get(name, 0)

    def __deepcopy__(self, memo: object) -> Self:
        """The snapshot never changes, so copies of a state share it."""
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle the files as if they were the entries of a list, which pickle takes one by one.

        Unpickling calls `load("store")`, passes the entries to `extend` or `append`, and ends with
        `__setstate__`. The state `True` is there only to bring about that last call.
        """
        if protocol < 2:
            raise UsageError(f"A state needs pickle protocol 2 or later, got {protocol}.")
        return load, ("store",), True, self._file_stream()

    def _file_stream(self) -> Iterator[str | int]:
        """Yield each file's name, followed by its content in blocks (see `_block_as_int`).

        The files make a complete store with a single version, and without tags or page files.
        """
        log = handle_of(self.store).log
        tables = {
            name: state.with_pages([Page(state.segments)], state.live)
            for name, state in log.index.tables.items()
            if self._only_table in (None, name)
        }
        index = replace(log.index, tables=tables, tags={})
        yield names.numbered(names.FLOOR, 0)  # Every store needs a floor marker, an empty file.
        yield names.index_file(index.version)
        yield _block_as_int(index_file.encode(index))
        for table in index.tables.values():
            for segment in table.segments:
                for file in segment.files:
                    yield from _stream_of(file.name, segment_file.whole_file(log.backend, file))
            for name, _ in table.labels:
                yield from _stream_of(name, [labels.read(log.backend, name)])

    def extend(self, entries: Iterable[str | int]) -> None:
        """For unpickling: write out several entries of `_file_stream`."""
        for entry in entries:
            self.append(entry)

    def append(self, entry: str | int) -> None:
        """For unpickling: create the file with this name, or add a block to the latest file."""
        if isinstance(entry, str):
            self._latest_file = os.path.join(self._unpickled_path(), entry)
            os.makedirs(os.path.dirname(self._latest_file), exist_ok=True)
            block = b""
        else:
            block = _int_as_block(entry)
        with open(self._latest_file, "ab") as file:
            file.write(block)

    def __setstate__(self, state: object) -> None:
        """For unpickling: open the store, now that all its files are written."""
        self.store = open_store(self._unpickled_path(), cache=_CACHE_BYTES)

    def _unpickled_path(self) -> str:
        """Return the temporary folder that unpickling writes the files into."""
        if self.folder is None:
            raise LookupError("only a FrozenStore that is being unpickled takes files")
        return self.folder.path


def _arriving() -> FrozenStore:
    """Return an empty `FrozenStore` for unpickling to fill. Checkpoints of 1.0 and 1.1 name it."""
    frozen = FrozenStore.__new__(FrozenStore)
    frozen.folder = TemporaryFolder()
    return frozen


def _stream_of(name: str, parts: Iterable[bytes]) -> Iterator[str | int]:
    """Yield the entries for one file, whose content is `parts` joined."""
    yield name
    for part in parts:
        for start in range(0, len(part), _BLOCK_BYTES):
            yield _block_as_int(part[start : start + _BLOCK_BYTES])


def _block_as_int(block: bytes) -> int:
    """Encode bytes as an integer, the only type of any size that pickle does not hold on to.

    To detect shared references, pickle keeps every `bytes`, `bytearray`, `str` and `PickleBuffer`
    in its memo until the whole pickle is written, and again until it is loaded. So plain bytes
    would put the entire store into memory. Integers are not memoized, and from protocol 2 on they
    are written as their raw bytes. The added top byte preserves the block's trailing zeros.
    """
    return int.from_bytes(block + b"\1", "little")


def _int_as_block(number: int) -> bytes:
    """Decode what `_block_as_int` returned."""
    return number.to_bytes(number.bit_length() // 8 + 1, "little")[:-1]


def _remove_tag(backend: Backend, tag: str) -> None:
    """Commit the removal of a snapshot's tag, once the snapshot is no longer used."""
    commit_cleanup(backend, partial(_without_tag, tag), f"The tag {tag!r}")


def _without_tag(tag: str, index: Index) -> Index:
    return index.without_tags([tag]) if tag in index.tags else index
