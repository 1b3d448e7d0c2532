"""The store behind a training library's replay buffer."""

import inspect
import multiprocessing.util
import weakref
from functools import cached_property
from typing import Any

from diskreplay import _lifecycle, _options
from diskreplay._temporary import TemporaryFolder
from diskreplay.errors import StoreNotFoundError
from diskreplay.maintenance.copying import copy
from diskreplay.storage.index import Index
from diskreplay.store import changes
from diskreplay.store.frozen import Frozen
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import DEFAULT_TABLE, Store, handle_of

# In the table's attrs: bounded actions are stored between -1 and 1.
NORMALIZED = "actions_normalized"

# The store's path, unless that is temporary, and its files.
Saved = tuple[str | None, Frozen]

_opened: weakref.WeakSet["BufferStore"] = weakref.WeakSet()


class BufferStore:
    """A base class. Pickles of SB3's buffers hold `_path` and `_cache`."""

    _path: str | None
    _cache: int | str | None
    _folder: TemporaryFolder | None = None
    _normalizes_actions = True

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
            if self._path is not None and self._is_resuming():
                _options.warn(
                    f"This run has taken steps before, but {store.path} is empty. If its buffer "
                    "is elsewhere, give an absolute path."
                )
            store.resize(wanted)
            store.update_attrs({NORMALIZED: self._normalizes_actions})
        elif stored is None or abs(stored - wanted) > slack:
            _options.warn(
                f"{store.path} keeps its capacity of {stored}, though the buffer's is {wanted:,}. "
                "To change it, call the buffer's store.resize()."
            )
        if self._normalizes_actions:
            _warn_of_other_scale(store)
        _opened.add(self)
        return store

    def flush(self) -> None:
        """On return, all that was added survives a power loss."""
        if "store" in vars(self):
            self.store.flush()

    def _wanted_capacity(self) -> tuple[int, float]:
        """In steps, and by how many a store's may differ without a warning."""
        raise NotImplementedError

    def _is_resuming(self) -> bool:
        """Whether the model that is using it has taken steps before."""
        raise NotImplementedError

    def _saved(self) -> Saved:
        frozen = Frozen(self.store, self._folder)
        return None if self._folder else self.store.path, frozen

    def _load(self, saved: Saved, replaced: "BufferStore | None") -> None:
        """Before `store` is open. No store is changed but that of the buffer which it replaces."""
        (origin, frozen), own = saved, getattr(replaced, "_path", None)
        path, self._folder = own or origin, None
        if path is not None and (problem := _make_hold(path, saved, may_change=own is not None)):
            _options.warn(f"{path} {problem}, so the buffer is loaded into a temporary folder.")
            path = None
        if path is None:
            self._folder = TemporaryFolder()
            copy(frozen.store.path, self._folder.path, version=frozen.tag)
        self._path = path


def calling(kind: type) -> Any:
    """The nearest object of that kind whose method has led here, or None.

    Neither SB3 nor RLlib tells a buffer which model it is for.
    """
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def _warn_of_other_scale(store: Store) -> None:
    space = store.environment.get("action_space", {})
    is_other = space.get("type") == "Box" and (space["low"], space["high"]) != (-1, 1)
    if is_other and not store.attrs.get(NORMALIZED):
        _options.warn(
            f"{store.path} has actions from {space['low']} to {space['high']}, but this algorithm "
            "takes and adds actions from -1 to 1. Scale them with add_column, and then call "
            f"update_attrs({{{NORMALIZED!r}: True}})."
        )


def _flush_others(path: str) -> None:
    """A buffer that is being replaced would commit later anyway."""
    for buffer in list(_opened):
        store = vars(buffer).get("store")
        if store and store.path == path and not handle_of(store).is_closed:
            buffer.flush()


def _make_hold(path: str, saved: Saved, *, may_change: bool) -> str | None:
    """Make the store at `path` hold the saved steps, or say why it cannot."""
    origin, frozen = saved
    _flush_others(path)
    now, then = _index_at(path), handle_of(frozen.store).index
    if now is not None and (path, now.store_id) == (origin, then.store_id):
        steps = {(index.batches, index.table(DEFAULT_TABLE).live) for index in (now, then)}
        if len(steps) == 1:
            return None
    if not may_change:
        return "no longer holds just what was saved"
    if now is None:
        try:
            copy(frozen.store.path, path, version=frozen.tag)
        except OSError as error:
            return f"cannot be written ({error})"
    elif now.store_id == then.store_id:
        with open_store(path, "a", cache=0) as store:
            changes.restore_from_copy(handle_of(store), handle_of(frozen.store))
        _lifecycle.log.warning(
            "%s was taken back to a saved buffer, without its later steps.", path
        )
    else:
        return "holds another store than the saved one"
    return None


def _index_at(path: str) -> Index | None:
    try:
        with open_store(path, cache=0) as store:
            return handle_of(store).index
    except StoreNotFoundError:
        return None
