"""The store behind a training library's replay buffer."""

import multiprocessing.util
import weakref
from functools import cached_property

from diskreplay import _options
from diskreplay.errors import StoreNotFoundError
from diskreplay.store import changes
from diskreplay.store.frozen import Frozen, TemporaryFolder
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import DEFAULT_TABLE, Store, handle_of

# The store's path, unless that is temporary, and its files.
Saved = tuple[str | None, Frozen]

_opened: weakref.WeakSet["BufferStore"] = weakref.WeakSet()


class BufferStore:
    """A base class. Pickles of SB3's buffers hold `_path` and `_cache`."""

    _path: str | None
    _cache: int | str | None
    _folder: TemporaryFolder | None = None

    @cached_property
    def store(self) -> Store:
        """Its table. The first use opens it, so that loading a model does not."""
        if self._path is None:
            self._folder = self._folder or TemporaryFolder()
        path = self._folder.path if self._folder else self._path or ""
        _flush_others(path)
        store = open_store(path, "a", cache=self._cache)
        if self._folder:
            writer = handle_of(store).session.require_writer()
            multiprocessing.util.Finalize(self, writer.abandon, exitpriority=200)
        (wanted, slack), stored = self._wanted_capacity(), store.capacity
        if not len(store):
            store.resize(wanted)
        elif stored is None or abs(stored - wanted) > slack:
            _options.warn(
                f"{store.path} keeps its capacity of {stored}, though the buffer's is {wanted:,}. "
                "To change it, call the buffer's store.resize()."
            )
        _opened.add(self)
        return store

    def flush(self) -> None:
        """On return, all that was added survives a power loss."""
        if "store" in vars(self):
            self.store.flush()

    def _wanted_capacity(self) -> tuple[int, float]:
        """In steps, and by how many a store's may differ without a warning."""
        raise NotImplementedError

    def _saved(self) -> Saved:
        frozen = Frozen(self.store, self._folder)
        return None if self._folder else self.store.path, frozen

    def _load(self, path: str | None, frozen: Frozen) -> None:
        """Before `store` is open: take the one at `path` back, or else use a temporary copy."""
        self._path = path if path is not None and _roll_back(path, frozen.store) else None
        self._folder = None if self._path else frozen.copied()
        if path is not None and self._path is None:
            _options.warn(
                f"{path} no longer holds the store that this buffer was saved from, so it is "
                "loaded into a temporary folder."
            )


def _flush_others(path: str) -> None:
    """A buffer that is being replaced would commit later anyway."""
    for buffer in list(_opened):
        store = vars(buffer).get("store")
        if store and store.path == path and not handle_of(store).is_closed:
            buffer.flush()


def _roll_back(path: str, saved: Store) -> bool:
    """False if the path has no store, or another one."""
    _flush_others(path)
    try:
        with open_store(path, cache=0) as store:
            now, then = handle_of(store).index, handle_of(saved).index
    except StoreNotFoundError:
        return False
    if now.store_id != then.store_id:
        return False
    if len({(index.batches, index.table(DEFAULT_TABLE).live) for index in (now, then)}) > 1:
        with open_store(path, "a", cache=0) as store:
            changes.restore_from_copy(handle_of(store), handle_of(saved))
    return True
