"""A dataset for PyTorch's `DataLoader`."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay import _extras, _options
from diskreplay._arrays import Array
from diskreplay.errors import UsageError
from diskreplay.read.drawable import Drawable
from diskreplay.sampling.epoch import Epoch
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.sampling.selectors import Prioritized, Shuffled, Weighted
from diskreplay.store.frozen import TemporaryFolder

if TYPE_CHECKING:
    import torch
else:
    torch = _extras.require("torch", "torch")

__all__ = ["BatchDataset"]

_MOST_WORKERS = 256
_EPOCHS_KEPT = 100


class _AgreedVersions:
    """The version for each epoch: that of the first worker to begin it.

    A symbolic link is made by one process only, and with its content, so no worker waits.
    """

    def __init__(self) -> None:
        self._folder = TemporaryFolder()

    def agree(self, epoch: int, own_version: int) -> int:
        folder = Path(self._folder.path)
        (folder / str(epoch - _EPOCHS_KEPT)).unlink(missing_ok=True)
        with contextlib.suppress(FileExistsError):
            (folder / str(epoch)).symlink_to(str(own_version))
        return int((folder / str(epoch)).readlink().name)

    def forget(self) -> None:
        for link in Path(self._folder.path).glob("*"):
            link.unlink(missing_ok=True)


class BatchDataset(torch.utils.data.IterableDataset):
    """Whole batches of a sampler, for `DataLoader(dataset, batch_size=None)`.

    An epoch has as many steps as can be drawn: each once with `Shuffled`, or with replacement with
    the others. The ranks of `torch.distributed` share it, and get equally many batches. The batches
    depend on the sampler's seed and on the epoch, but not on the number of workers, which divide
    the store's cache budget. Workers see what was committed when they started, so persistent ones
    never see later steps. A step that is evicted before its turn is skipped.
    """

    def __init__(self, sampler: Sampler, batch_size: int) -> None:
        batcher = batcher_of(sampler)
        selector, group = batcher.selector, torch.distributed
        if isinstance(selector, Prioritized):
            raise UsageError(
                "Workers would miss the updates of a prioritized sampler. Use sampler.batches()."
            )
        self._rank, self._world_size = 0, 1
        if isinstance(selector, Shuffled) and selector.world_size > 1:
            self._rank, self._world_size = selector.rank, selector.world_size
        elif group.is_available() and group.is_initialized():
            self._rank, self._world_size = group.get_rank(), group.get_world_size()
        if isinstance(selector, Shuffled) and self._world_size > 1 and not batcher.has_seed:
            raise UsageError("Ranks are disjoint only with a common seed. Give the sampler one.")
        session = batcher.handle.session
        if session.writer is not None:
            batcher.handle.writer().writer.flush()
        # Workers are copied one after another, and such a handle can move on between two of them.
        may_move = session.writer is not None or session.settings.follow is not None
        self._versions = _AgreedVersions() if may_move else None
        self._sampler, self._seed = sampler, batcher.engine.randomness.seed
        self._batch_size = _options.whole("batch_size", batch_size, 1)
        if not isinstance(selector, Shuffled):
            batcher.refuse_large(self._batch_size)
        # Each worker of each size of loader counts its epochs here, where the next can see them.
        self._epochs = torch.zeros(
            _MOST_WORKERS + 1, _MOST_WORKERS, dtype=torch.int64
        ).share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"_versions": None} | state)
        if not self._epochs.is_shared():  # No worker, but a copy that will have workers of its own.
            self._epochs.share_memory_()
            self._versions = self._versions and _AgreedVersions()

    def set_epoch(self, epoch: int) -> None:
        """Go on with this epoch, as after a restart. Otherwise epochs count themselves."""
        self._epochs.fill_(_options.whole("epoch", epoch))
        if self._versions is not None:
            self._versions.forget()

    def __len__(self) -> int:
        return (len(self._bounds(len(self._sampler))) - 1) // self._world_size

    def __iter__(self) -> Iterator[dict[str, Any]]:
        info = torch.utils.data.get_worker_info()
        worker, workers = (0, 0) if info is None else (info.id, info.num_workers)
        if workers > _MOST_WORKERS:
            raise UsageError(f"num_workers can be at most {_MOST_WORKERS}, got {workers}.")
        counts = self._epochs.numpy()
        number = int(max(counts[workers, worker], np.delete(counts, workers, axis=0).max()))
        counts[workers, worker] = number + 1
        epoch = self._begin(number, workers)
        return self._batches(epoch, number, worker, max(workers, 1))

    def _begin(self, number: int, workers: int) -> Epoch:
        batcher = batcher_of(self._sampler)
        session, source = batcher.handle.session, batcher.handle.source
        if workers:  # All must read one version, for their shares to fit together.
            session.settings, source.follow = replace(session.settings, follow=None), None
            source.cache.set_budget(session.settings.cache // workers)
        if workers > 1 and self._versions is not None:
            len(self._sampler)  # It moves on if its version's files are gone.
            source.gate.read(source.move_to, self._versions.agree(number, source.log.index.version))

        def begin(drawable: Drawable) -> Epoch:
            batcher.require_steps(drawable)
            generator = self._generator(number)
            return Epoch(drawable.id_runs(), drawable.stride, generator, cursor=0, step=1)

        return batcher.read(begin)

    def _batches(
        self, epoch: Epoch, number: int, worker: int, workers: int
    ) -> Iterator[dict[str, Any]]:
        bounds, ranks = self._bounds(epoch.size), self._world_size
        batcher = batcher_of(self._sampler)
        for batch in range(worker * ranks + self._rank, len(bounds) - 1, workers * ranks):
            generator = self._generator(number, batch)
            if isinstance(batcher.selector, Weighted):
                yield batcher.read(batcher.draw_by_groups, self._batch_size, generator)
                continue
            if isinstance(batcher.selector, Shuffled):
                places = np.arange(bounds[batch], bounds[batch + 1])
            else:
                places = generator.integers(epoch.size, size=self._batch_size)
            ids = epoch.ids_at(places)
            if (found := batcher.read(batcher.get_drawable, ids, generator)) is not None:
                yield found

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
