"""Tells how many batches a `DataLoader` with workers has handed to the training loop.

Only the loader's iterator knows: workers read ahead, and their batches are collated, unpickled and
pinned before their turn. No dataset is told of the iterator, so it is looked for on the call stack
while it starts its workers. Where torch's internals are not as expected, the count is unknown.
"""

import inspect
import itertools
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple


class Loader(NamedTuple):
    """What a worker knows of its loader's iterator.

    Attributes:
        number: From `note_starting_loader`. Seeds alone do not tell iterators apart.
    """

    number: int | None
    base_seed: int
    workers: int


_iterators: weakref.WeakValueDictionary[Loader, Any] = weakref.WeakValueDictionary()
_loaders: weakref.WeakKeyDictionary[Any, Loader] = weakref.WeakKeyDictionary()
# By the id of the dataset, which need not be hashable.
_newest_by_dataset: weakref.WeakValueDictionary[int | None, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_COUNTS = ("_num_yielded", "_rcvd_idx", "_send_idx", "_sampler_iter")


def note_starting_loader() -> int | None:
    """Remember the iterator that is starting a worker in this thread, and return its number."""
    # The name of torchdata's class ends like that of torch's.
    if (frame := _caller("MultiProcessingDataLoaderIter.__init__")) is None:
        return None
    if (iterator := frame.f_locals["self"]) not in _loaders:
        seed, workers = (getattr(iterator, name, 0) for name in ("_base_seed", "_num_workers"))
        _loaders[iterator] = loader = Loader(next(_numbers), seed, workers)
        _iterators[loader] = _newest_by_dataset[id(getattr(iterator, "_dataset", None))] = iterator
    return _loaders[iterator].number


def is_loading_all_workers() -> bool:
    """Whether the caller is torchdata, which gives each worker its state when that starts."""
    return _caller("try_to_deserialize") is not None


def _caller(name_ending: str) -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and not frame.f_code.co_qualname.endswith(name_ending):
        frame = frame.f_back
    return frame


def replays_batches(loader: Loader) -> bool:
    """Whether torchdata resumes this loader at an earlier snapshot, and discards batches."""
    return getattr(_iterators.get(loader), "_snapshot_interval", 1) != 1


class Delivery:
    """Follows one epoch of one loader.

    Args:
        loader: The loader that reads the epoch.
        numbers: Those of the epoch's batches.
        is_direct: Whether the loader has the dataset without a wrapper, and no worker starts ahead.
        at_end: Called when the loader's iterator is dropped.
    """

    def __init__(
        self, loader: Loader, numbers: range, is_direct: bool, at_end: Callable[[], None]
    ) -> None:
        self._numbers, self._workers, self._loader = numbers, loader.workers, loader
        self._empty: set[int] = set()
        # The iterator's attributes. Holding those does not keep it from ending its workers.
        self._fields: dict[str, Any] = {}
        # Persistent workers keep their iterator, which replaces this object for each epoch.
        self._epoch_mark: object = None
        # torchdata's count goes on from that of a loaded state.
        self._yielded_before = 0
        self._finalizer: Any = None
        self._is_dropped = False
        if (iterator := _iterators.get(loader)) is not None:
            self._fields = vars(iterator)
            self._finalizer = weakref.finalize(iterator, self._end, at_end)
            self._finalizer.atexit = False
        # Only without a wrapper is that sure to live as long as this.
        self._dataset_id = id(self._fields.get("_dataset")) if is_direct else None
        is_plain = self._fields.get("_in_order", True) and not self._fields.get("_auto_collation")
        self._is_countable = is_direct and is_plain

    def note_read(self, number: int, is_empty: bool) -> None:
        """A worker has read its first batch, or an empty one, which is not handed on."""
        if self._epoch_mark is None:
            self._yielded_before = self._fields.get("_num_yielded", 0)
            self._epoch_mark = self._fields.get("_sampler_iter")
        if is_empty:
            self._empty.add(number)

    def has_ended(self) -> bool:
        """Whether the loop over the loader has ended. It has not yet at its last batch."""
        fields = self._fields
        has_begun_again = self._epoch_mark not in (None, fields.get("_sampler_iter"))
        return has_begun_again or 0 < fields.get("_send_idx", 0) <= fields.get("_rcvd_idx", 0)

    def was_dropped_unused(self) -> bool:
        """Whether the iterator is gone, and has handed out no batch."""
        return self._is_dropped and self.batches_done() == self._numbers.start

    def is_replaced(self) -> bool:
        """Whether the dataset has a newer iterator, whose workers will begin the next epoch."""
        newest = _newest_by_dataset.get(self._dataset_id)
        return (
            newest is not None
            and _loaders[newest] != self._loader
            and not self.was_dropped_unused()
        )

    def batches_done(self) -> int | None:
        """The number before which all batches were handed out, and after which none; or None."""
        fields, numbers = self._fields, self._numbers
        if not fields.keys() >= set(_COUNTS):
            return None
        if self._epoch_mark is None or not (count := fields["_num_yielded"] - self._yielded_before):
            return numbers.start
        if not self._is_countable:
            return None
        if not (empty := self._empty.copy()):
            return numbers.start + int(count)
        # Workers take turns, so one that has left a batch out is ahead of the others.
        full = [number for number in numbers if number not in empty]
        shares = [
            [number for number in numbers[worker :: self._workers] if number not in empty]
            for worker in range(self._workers)
        ]
        turns = itertools.chain.from_iterable(itertools.zip_longest(*shares))
        handed_out = sorted([number for number in turns if number is not None][:count])
        return handed_out[-1] + 1 if handed_out == full[:count] else None

    def stop(self) -> None:
        """Another epoch has begun."""
        if self._finalizer is not None:
            self._finalizer.detach()

    def _end(self, at_end: Callable[[], None]) -> None:
        self._fields = {name: self._fields[name] for name in _COUNTS if name in self._fields}
        self._is_dropped = True
        at_end()
