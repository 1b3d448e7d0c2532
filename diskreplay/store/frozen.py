"""A store as it was, which can be pickled whole in bounded memory. Pickles name this module."""

import multiprocessing.util
import os
import platform
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import psutil

from diskreplay import _lifecycle
from diskreplay.errors import UsageError
from diskreplay.storage import index_file, labels, names, segment
from diskreplay.storage.backend import Backend
from diskreplay.storage.commit import Committer
from diskreplay.storage.index import Index, Page
from diskreplay.storage.log import Log, load_newest
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import Store, handle_of

_PIECE_BYTES = 1 << 15
_CACHE = "16MB"

# The tags that keep the files of states. The id of the process follows.
STATE_TAG = f"state-{platform.node()}-"


class TemporaryFolder:
    """Removed when nothing refers to it any more, or at exit, but never by a forked child."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="diskreplay-")
        multiprocessing.util.Finalize(self, shutil.rmtree, (self.path, True), exitpriority=50)


class Frozen:
    """A tag keeps the files for as long as this object lives. A pickle of it holds them all."""

    store: Store
    # None in a store that came from a pickle, which has nothing later.
    tag: str | None = None

    def __init__(self, store: Store, folder: TemporaryFolder | None) -> None:
        self.tag = tag = f"{STATE_TAG}{os.getpid()}-{names.unique()}"
        store.tag(tag)
        self.folder = folder
        multiprocessing.util.Finalize(
            self, _untag, (handle_of(store).session.backend, tag), exitpriority=150
        )
        self.store = open_store(store.path, version=tag, cache=_CACHE)

    def counter(self, name: str) -> int:
        """A counter as it was."""
        return handle_of(self.store).index.counters.get(name, 0)

    def __deepcopy__(self, memo: object) -> "Frozen":
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if protocol < 2:
            raise UsageError(f"A state needs pickle protocol 2 or later, got {protocol}.")
        return _arriving, (), True, self._pieces()

    def _pieces(self) -> Iterator[str | int]:
        """Each file's name, then its content as whole numbers.

        A pickler keeps every bytes object that it has written alive, but no number.
        """
        log = handle_of(self.store).source.log
        tables = {
            name: state.with_pages([Page(state.segments)], state.live)
            for name, state in log.index.tables.items()
        }
        index = replace(log.index, tables=tables, tags={})
        yield names.numbered(names.FLOOR, 0)
        yield names.index_file(index.version)
        yield _as_number(index_file.encode(index))
        for table in index.tables.values():
            for file in (file for entry in table.segments for file in entry.files):
                yield from _file_pieces(file.name, segment.whole_file(log.backend, file))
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


def without_dead_tags(index: Index) -> Index:
    """A process that was killed while it held a state has left its tag."""
    owners = {
        name: name.removeprefix(STATE_TAG).partition("-")[0]
        for name in index.tags
        if name.startswith(STATE_TAG)
    }
    dead = {
        name
        for name, pid in owners.items()
        if pid.isdecimal() and len(pid) < 9 and not psutil.pid_exists(int(pid))
    }
    return index.without_tags(dead) if dead else index


def _arriving() -> Frozen:
    frozen = Frozen.__new__(Frozen)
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
    """With a log of its own, because a finalizer can run while any lock is held."""

    try:
        Committer(Log(backend, load_newest(backend))).commit(lambda i: i.without_tags([tag]))
    except FileNotFoundError:  # The store is gone, and the tag with it.
        pass
    except OSError as error:
        _lifecycle.log.warning("The tag %r of a dropped state stays: %s", tag, error)
