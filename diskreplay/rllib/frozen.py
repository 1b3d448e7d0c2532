"""What the states of all buffers share: a store as it was, and the checks for loading one."""

import multiprocessing.util
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from diskreplay import _lifecycle, _options
from diskreplay.errors import UsageError
from diskreplay.rllib.home import STATE_TAG, Home, TemporaryFolder
from diskreplay.storage import index_file, names, segment
from diskreplay.storage.backend import Backend
from diskreplay.storage.commit import Committer
from diskreplay.storage.index import Index, Page
from diskreplay.storage.log import Log, load_newest
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import Store
from diskreplay.store.transaction import transaction

_PIECE_BYTES = 1 << 15
_CACHE = "16MB"


class Frozen:
    """A tag keeps the files for as long as this object lives. A pickle of it holds them all."""

    store: Store

    def __init__(self, home: Home) -> None:
        home.flush()
        tag = f"{STATE_TAG}{os.getpid()}-{names.unique()}"
        home.store.tag(tag)
        self._folder = home.folder
        multiprocessing.util.Finalize(self, _untag, (home.session.backend, tag), exitpriority=150)
        self.store = open_store(home.store.path, version=tag, cache=_CACHE)

    def counter(self, name: str) -> int:
        """A counter as it was."""
        return self.store._session.log.index.counters.get(name, 0)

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
        session = self.store._session
        tables = {
            name: state.with_pages([Page(state.segments)], state.live)
            for name, state in session.log.index.tables.items()
        }
        index = replace(session.log.index, tables=tables, tags={})
        yield names.numbered(names.FLOOR, 0)
        yield names.index_file(index.version)
        yield _as_number(index_file.encode(index))
        for table in index.tables.values():
            for name, size, *_ in (entry.file for entry in table.segments):
                yield name
                for start in range(0, size, _PIECE_BYTES):
                    wanted = [name], [start], [min(_PIECE_BYTES, size - start)]
                    with session.lock:
                        (piece,) = segment.read_ranges(session.files, self.store.path, *wanted)
                    yield _as_number(piece)

    def extend(self, pieces: Iterable[str | int]) -> None:
        """For unpickling: write out what `_pieces` gave."""
        for piece in pieces:
            self.append(piece)

    def append(self, piece: str | int) -> None:
        """For unpickling: begin a file, or add to it."""
        if isinstance(piece, str):
            self._file = os.path.join(self._folder.path if self._folder else "", piece)
            os.makedirs(os.path.dirname(self._file), exist_ok=True)
            piece = _as_number(b"")
        with open(self._file, "ab") as file:
            file.write(piece.to_bytes(piece.bit_length() // 8 + 1, "little")[:-1])

    def __setstate__(self, state: object) -> None:
        self.store = open_store(os.path.dirname(os.path.dirname(self._file)), cache=_CACHE)


def replacing(
    home: Home, tables: Collection[str], counters: Mapping[str, int]
) -> AbstractContextManager[Store]:
    """A transaction that replaces these tables and those under them, and sets `counters`."""

    def change(index: Index) -> Index:
        old = {n: t.emptied() for n, t in index.tables.items() if n.partition("/")[0] in tables}
        return replace(
            index, tables={**index.tables, **old}, counters={**index.counters, **counters}
        )

    return transaction(home.store, change)


def entry(state: object, name: str) -> Any:
    """One entry of a state that a user passed."""
    if not isinstance(state, Mapping) or name not in state:
        raise UsageError(f"A state needs {name!r}. Pass what get_state() of this class returned.")
    return state[name]


def whole_entry(state: object, name: str) -> int:
    """One of the counters in a state."""
    return _options.whole(f"state[{name!r}]", entry(state, name))


def refuse_other_capacity(state: Mapping[str, Any], capacity: int, needed: int) -> None:
    """Raise unless a state, whose content needs that much, is for a buffer of this capacity."""
    saved = max(whole_entry(state, "capacity") if "capacity" in state else capacity, needed)
    if saved != capacity:
        raise UsageError(
            f"This state needs a buffer of capacity {saved:,}, and this one has {capacity:,}. "
            "Nothing was changed."
        )


def _arriving() -> Frozen:
    frozen = Frozen.__new__(Frozen)
    frozen._folder = TemporaryFolder()
    return frozen


def _as_number(data: bytes) -> int:
    return int.from_bytes(data + b"\1", "little")


def _untag(backend: Backend, tag: str) -> None:
    """With a log of its own, because a finalizer can run while any lock is held."""

    def change(index: Index) -> Index:
        return replace(index, tags={name: t for name, t in index.tags.items() if name != tag})

    try:
        Committer(Log(backend, load_newest(backend))).commit(change)
    except FileNotFoundError:  # The store is gone, and the tag with it.
        pass
    except OSError as error:
        _lifecycle.log.warning("The tag %r of a dropped state stays: %s", tag, error)
