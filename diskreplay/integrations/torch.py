"""Datasets for PyTorch's `DataLoader`."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay import _extras, _nested, _options
from diskreplay._arrays import Array, objects
from diskreplay._temporary import TemporaryFolder
from diskreplay.errors import UsageError, WrongTypeError
from diskreplay.offline.mixture import Mixture, draw_with, samplers_of
from diskreplay.read.drawable import Drawable
from diskreplay.sampling.batcher import Batcher
from diskreplay.sampling.epoch import Epoch
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.sampling.selectors import Prioritized, Shuffled, Weighted
from diskreplay.storage.log import load_version

if TYPE_CHECKING:
    import torch
else:
    torch = _extras.require("torch", "torch")

__all__ = ["BatchDataset", "StepDataset"]

Transform = Callable[[dict[str, Any]], Any]
# From a batch's bounds in its epoch, and its generator. None if all its steps are gone.
_Draw = Callable[[Array, np.random.Generator], dict[str, Any] | None]

_MOST_WORKERS = 256
_EPOCHS_KEPT = 100


class _AgreedVersions:
    """The version for each epoch and sampler: that of the first worker to begin it.

    A symbolic link is made by one process only, and with its content, so no worker waits.
    """

    def __init__(self) -> None:
        self._folder = TemporaryFolder()

    def agree(self, epoch: int, sampler: int, own_version: int) -> int:
        Path(self._folder.path, f"{epoch - _EPOCHS_KEPT}-{sampler}").unlink(missing_ok=True)
        link = Path(self._folder.path, f"{epoch}-{sampler}")
        with contextlib.suppress(FileExistsError):
            link.symlink_to(str(own_version))
        return int(link.readlink().name)

    def forget(self) -> None:
        for link in Path(self._folder.path).glob("*"):
            link.unlink(missing_ok=True)


class StepDataset(torch.utils.data.Dataset):
    """Item i is the i-th of the steps that a sampler could draw when this was made.

    A `DataLoader` chooses the steps, and each of its batches takes one read. Text is `str`, and
    other JSON values are their JSON text, so that the default collation takes them.

    Args:
        sampler: It says what is read, and among which steps.
        transform: Called on each item, which is a dict.
    """

    def __init__(self, sampler: Sampler, transform: Transform | None = None) -> None:
        batcher = batcher_of(sampler)
        if isinstance(batcher.selector, Prioritized | Weighted):
            raise UsageError(
                f"The DataLoader chooses this dataset's steps, so {batcher.selector} would have no "
                "effect. Use a BatchDataset for Weighted, and sampler.batches() for Prioritized."
            )
        _flush(batcher)
        self._sampler, self._transform = sampler, _checked(transform)
        self._first_ids, counts, self._stride = batcher.read(lambda d: (*d.id_runs(), d.stride))
        self._starts = np.append(0, counts.cumsum())
        self._process = os.getpid()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[Any]:
        if self._process != os.getpid() and (info := torch.utils.data.get_worker_info()):
            _settle_in_worker(batcher_of(self._sampler), info.num_workers)
            self._process = os.getpid()
        places = _options.id_array("The indexes", indexes)
        if len(outside := places[(places < -len(self)) | (places >= len(self))]):
            raise IndexError(f"This dataset has {len(self):,} steps, got the index {outside[0]}.")
        runs = self._starts.searchsorted(places := places % len(self), "right") - 1
        ids = self._first_ids[runs] + (places - self._starts[runs]) * self._stride
        batch = _nested.mapped(lambda each: _collatable(each, len(ids)), self._sampler.get(ids))
        items = [_nested.rows_of(batch, row) for row in range(len(ids))]
        return items if self._transform is None else list(map(self._transform, items))


class BatchDataset(torch.utils.data.IterableDataset):
    """Whole batches of a sampler or a `Mixture`, for `DataLoader(dataset, batch_size=None)`.

    An epoch has as many steps as can be drawn: each once with `Shuffled`, or with replacement with
    the others. The ranks of `torch.distributed` share it, and get equally many batches. The batches
    depend on the sampler's seed and on the epoch, but not on the number of workers, which divide
    the store's cache budget. Workers see what was committed when they started, so persistent ones
    never see later steps. A step that is evicted before its turn is skipped.

    Args:
        sampler: It may not be prioritized, and a mixture's must draw with replacement.
        batch_size: The steps in each batch.
        transform: Called on each batch, in the worker.
    """

    def __init__(
        self, sampler: Sampler | Mixture, batch_size: int, transform: Transform | None = None
    ) -> None:
        self._sampler, self._transform = sampler, _checked(transform)
        self._batch_size = _options.whole("batch_size", batch_size, 1)
        for batcher in (batchers := self._batchers()):
            if isinstance(batcher.selector, Prioritized):
                raise UsageError(
                    "Workers would miss the updates of a prioritized sampler. Use its batches()."
                )
            if not isinstance(batcher.selector, Shuffled):
                batcher.refuse_large(self._batch_size)
            elif isinstance(sampler, Mixture):
                raise UsageError("In workers, a mixture draws with replacement. Use Uniform().")
            _flush(batcher)
        self._rank, self._world_size = 0, 1
        self._find_rank()
        # Workers are copied one after another, and such a handle can move on between two of them.
        sessions = [batcher.handle.session for batcher in batchers]
        may_move = any(s.writer is not None or s.settings.follow is not None for s in sessions)
        self._versions = _AgreedVersions() if may_move else None
        self._seed = batchers[0].engine.randomness.seed
        # Each worker of each size of loader counts its epochs here, where the next can see them.
        self._epochs = torch.zeros(
            _MOST_WORKERS + 1, _MOST_WORKERS, dtype=torch.int64
        ).share_memory_()

    def __getstate__(self) -> dict[str, Any]:
        self._find_rank()  # A spawned worker is in no process group.
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"_versions": None, "_transform": None} | state)
        if not self._epochs.is_shared():  # No worker, but a copy that will have workers of its own.
            self._epochs.share_memory_()
            self._versions = self._versions and _AgreedVersions()

    def set_epoch(self, epoch: int) -> None:
        """Go on with this epoch, as after a restart. Otherwise epochs count themselves."""
        self._epochs.fill_(_options.whole("epoch", epoch))
        if self._versions is not None:
            self._versions.forget()

    def __len__(self) -> int:
        self._find_rank()
        return (len(self._bounds(len(self._sampler))) - 1) // self._world_size

    def __iter__(self) -> Iterator[Any]:
        self._find_rank()
        info = torch.utils.data.get_worker_info()
        worker, workers = (0, 0) if info is None else (info.id, info.num_workers)
        if workers > _MOST_WORKERS:
            raise UsageError(f"num_workers can be at most {_MOST_WORKERS}, got {workers}.")
        counts = self._epochs.numpy()
        number = int(max(counts[workers, worker], np.delete(counts, workers, axis=0).max()))
        counts[workers, worker] = number + 1
        if workers:
            self._agree_with_other_workers(number, workers)
        steps, draw = self._begin(number)
        bounds, ranks = self._bounds(steps), self._world_size
        own = range(worker * ranks + self._rank, len(bounds) - 1, max(workers, 1) * ranks)
        found = filter(None, (draw(bounds[n : n + 2], self._generator(number, n)) for n in own))
        return found if self._transform is None else map(self._transform, found)

    def _batchers(self) -> list[Batcher]:
        given = self._sampler
        return list(map(batcher_of, samplers_of(given) if isinstance(given, Mixture) else [given]))

    def _find_rank(self) -> None:
        """At each use, since the process group may be made after the dataset."""
        batcher, group = self._batchers()[0], torch.distributed
        if isinstance(selector := batcher.selector, Shuffled) and selector.world_size > 1:
            self._rank, self._world_size = selector.rank, selector.world_size
        elif group.is_available() and group.is_initialized():
            self._rank, self._world_size = group.get_rank(), group.get_world_size()
        if isinstance(selector, Shuffled) and self._world_size > 1 and not batcher.has_seed:
            raise UsageError("Ranks are disjoint only with a common seed. Give the sampler one.")

    def _agree_with_other_workers(self, number: int, workers: int) -> None:
        """All must read one version, for their shares to fit together."""
        for place, batcher in enumerate(self._batchers()):
            _settle_in_worker(batcher, workers)
            if workers > 1 and self._versions is not None:
                batcher.read(lambda _: None)  # It moves on if its version's files are gone.
                source = batcher.handle.source
                version = self._versions.agree(number, place, source.log.index.version)
                source.gate.read(source.move_to, load_version(source.log.backend, version))

    def _begin(self, number: int) -> tuple[int, _Draw]:
        """The steps in an epoch, and how its batches are drawn."""
        given, size = self._sampler, self._batch_size
        if isinstance(given, Mixture):
            return max(len(given), 1), lambda _, generator: draw_with(given, size, generator)
        batcher = batcher_of(given)

        def begin(drawable: Drawable) -> Epoch:
            batcher.require_steps(drawable)
            generator = self._generator(number)
            return Epoch(drawable.id_runs(), drawable.stride, generator, cursor=0, step=1)

        def draw(bounds: Array, generator: np.random.Generator) -> dict[str, Any] | None:
            if isinstance(batcher.selector, Weighted):
                return batcher.read(batcher.draw_with, size, generator)
            if isinstance(batcher.selector, Shuffled):
                places = np.arange(bounds[0], bounds[1])
            else:
                places = generator.integers(epoch.size, size=size)
            return batcher.read(batcher.get_drawable, epoch.ids_at(places), generator)

        epoch = batcher.read(begin)
        return epoch.size, draw

    def _bounds(self, steps: int) -> Array:
        """Where each batch begins. The last round or two are shared out evenly among the ranks."""
        size, ranks = self._batch_size, self._world_size
        rounds, rest = divmod(steps, size * ranks)
        if 0 < steps < ranks:
            raise UsageError(f"{steps} steps cannot be shared among {ranks} ranks.")
        if rest < ranks and size == 1:
            return np.arange(rounds * ranks + 1)
        even = 0 if not rest else 1 if rest >= ranks else 2
        full = (rounds - (even == 2)) * ranks * size
        last = full + np.arange(1, even * ranks + 1) * (steps - full) // max(even * ranks, 1)
        return np.concatenate([np.arange(0, full + 1, size), last])

    def _generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))


def _checked(transform: Transform | None) -> Transform | None:
    if transform is not None and not callable(transform):
        raise WrongTypeError(f"transform must be a function, got {transform!r:.80}.")
    return transform


def _flush(batcher: Batcher) -> None:
    """Workers see only what is committed."""
    if (writer := batcher.handle.session.writer) is not None:
        writer.flush()


def _settle_in_worker(batcher: Batcher, workers: int) -> None:
    """Stay at one version, with a share of the cache."""
    session, source = batcher.handle.session, batcher.handle.source
    session.settings, source.follow = replace(session.settings, follow=None), None
    source.cache.set_budget(session.settings.cache // workers)


def _collatable(column: Array | None, count: int) -> Any:
    if column is None:  # A tuple's member that was left out.
        return [{}] * count
    if column.dtype.kind != "O":
        return column
    texts = [each if isinstance(each, str | bytes) else json.dumps(each) for each in column.flat]
    return objects(texts, len(texts)).reshape(column.shape).tolist()
