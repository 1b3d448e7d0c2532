"""A store as it was, which can be pickled whole in bounded memory. Pickles name this module."""

import multiprocessing.util
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from diskreplay._runtime.temporary_folders import TemporaryFolder
from diskreplay.errors import UsageError
from diskreplay.storage import index_file, labels, names, segment_file, state_tags
from diskreplay.storage.backend import Backend
from diskreplay.storage.commit import commit_cleanup
from diskreplay.storage.index import Index, Page
from diskreplay.storage.log import load_version
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import DEFAULT_TABLE, Store, handle_of, reader_at

_PIECE_BYTES = 1 << 15
_CACHE = 16_000_000


class FrozenStore:
    """A tag keeps the files for as long as this object lives. A pickle of it holds them all."""

    store: Store
    # None in a store that came from a pickle, which has nothing later.
    tag: str | None = None
    _only_table: str | None = None

    def __init__(
        self, store: Store, folder: TemporaryFolder | None, table: str | None = None
    ) -> None:
        """With `table`, a pickle leaves the other tables out, which may be other runs'."""
        writer = handle_of(store).session.require_writer()
        self.tag = tag = state_tags.new_name()
        self.folder, self._only_table = folder, table
        # First, so that an interrupt cannot leave the tag behind.
        multiprocessing.util.Finalize(self, _untag, (writer.log.backend, tag), exitpriority=150)
        writer.flush_and_commit(lambda index: state_tags.without_orphans(index).with_tag(tag, ()))
        writer.forget_stages()  # So that the same adds after a load give the same batches.
        settings = replace(
            handle_of(store).session.settings, cache=_CACHE, follow=None, pinned=True
        )
        backend = writer.log.backend
        self.store = reader_at(backend, load_version(backend, tag), settings, DEFAULT_TABLE)

    def counter(self, name: str) -> int:
        """A counter as it was."""
        return handle_of(self.store).index.counters.get(name, 0)

    def __deepcopy__(self, memo: object) -> "FrozenStore":
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if protocol < 2:
            raise UsageError(f"A state needs pickle protocol 2 or later, got {protocol}.")
        return _arriving, (), True, self._pieces()

    def _pieces(self) -> Iterator[str | int]:
        """Each file's name, then its content as whole numbers.

        A pickler keeps every bytes object that it has written alive, but no number.
        """
        log = handle_of(self.store).store_reader.log
        tables = {
            name: state.with_pages([Page(state.segments)], state.live)
            for name, state in log.index.tables.items()
            if self._only_table in (None, name)
        }
        index = replace(log.index, tables=tables, tags={})
        yield names.numbered(names.FLOOR, 0)
        yield names.index_file(index.version)
        yield _as_number(index_file.encode(index))
        for table in index.tables.values():
            for file in (file for entry in table.segments for file in entry.files):
                yield from _file_pieces(file.name, segment_file.whole_file(log.backend, file))
            for name, _ in table.labels:
                yield from _file_pieces(name, [labels.read(log.backend, name)])

    def extend(self, pieces: Iterable[str | int]) -> None:
        """For unpickling: write out what `_pieces` gave."""
        for piece in pieces:
            self.append(piece)

    def append(self, piece: str | int) -> None:
        """For unpickling: begin a file, or add to it."""
        if isinstance(piece, str):
            self._file = os.path.join(self.folder.path if self.folder else "", piece)
            os.makedirs(os.path.dirname(self._file), exist_ok=True)
            piece = _as_number(b"")
        with open(self._file, "ab") as file:
            file.write(piece.to_bytes(piece.bit_length() // 8 + 1, "little")[:-1])

    def __setstate__(self, state: object) -> None:
        self.store = open_store(os.path.dirname(os.path.dirname(self._file)), cache=_CACHE)


def _arriving() -> FrozenStore:
    frozen = FrozenStore.__new__(FrozenStore)
    frozen.folder = TemporaryFolder()
    return frozen


def _file_pieces(name: str, blocks: Iterable[bytes]) -> Iterator[str | int]:
    yield name
    for block in blocks:
        for start in range(0, len(block), _PIECE_BYTES):
            yield _as_number(block[start : start + _PIECE_BYTES])


def _as_number(data: bytes) -> int:
    return int.from_bytes(data + b"\1", "little")


def _untag(backend: Backend, tag: str) -> None:
    commit_cleanup(backend, partial(_without_tag, tag), f"The tag {tag!r}")


def _without_tag(tag: str, index: Index) -> Index:
    return index.without_tags([tag]) if tag in index.tags else index
