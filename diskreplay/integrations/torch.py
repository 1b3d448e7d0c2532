"""Datasets for PyTorch's `DataLoader`."""

import hashlib
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay._util import extras, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import UsageError
from diskreplay.integrations import _torch_ranks
from diskreplay.integrations._torch_batches import batches_for_loader, items_for_loader, items_of
from diskreplay.integrations._torch_epochs import Epochs
from diskreplay.integrations._torch_parent import InParent
from diskreplay.integrations._torch_plan import EpochPlan
from diskreplay.integrations._torch_versions import WorkerVersions
from diskreplay.offline.mixture import Mixture
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.sampling.selectors import Prioritized, Shuffled, Weighted
from diskreplay.sampling.step_list import StepList
from diskreplay.sampling.transform import Transform, checked_transform

if TYPE_CHECKING:
    import torch
else:
    torch = extras.require("torch", "torch")

__all__ = ["BatchDataset", "StepDataset"]


class StepDataset(torch.utils.data.Dataset):
    """Item i is the i-th of the steps that a sampler could draw when this was made.

    A `DataLoader` chooses the steps, and each of its batches takes one read. Text is `str`, and
    other JSON values are their JSON text, so that the default collation takes them. Workers see the
    relabellings and deletions that the sampler's handle has seen; a step that is gone raises. So
    does a rank of `torch.distributed` whose dataset has other steps than the other ranks'.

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
        if batcher.has_groups:
            raise UsageError(
                "An item is one row of a batch, so it cannot hold a group of episodes. With "
                "group_by, use a BatchDataset."
            )
        self._sampler, self._transform = sampler, checked_transform(transform)
        self._steps = batcher.read(StepList.of)
        self._versions = WorkerVersions([sampler])
        # The count and the hash of each rank's steps, once they were compared.
        self._steps_in_ranks: list[Any] = []
        self._fits_other_ranks = False

    def __len__(self) -> int:
        # A DistributedSampler asks for it, and by then there is a process group.
        is_worker = torch.utils.data.get_worker_info() is not None
        if not self._fits_other_ranks and not is_worker and _torch_ranks.group_rank():
            self._require_same_steps_in_ranks()
        return self._steps.size

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[Any]:
        if (info := torch.utils.data.get_worker_info()) and not self._versions.has_begun:
            self._versions.begin(info.num_workers)
        ids = self._ids_at(validation.id_array("The indexes", indexes))
        batch = self._versions.read(self._sampler.get, ids)
        if self._transform is None:
            return items_for_loader(batch, len(ids), sys._getframe().f_back)  # noqa: SLF001
        return list(map(self._transform, items_of(batch, len(ids))))

    def _ids_at(self, indexes: Array) -> Array:
        size = len(self)
        if len(outside := indexes[(indexes < -size) | (indexes >= size)]):
            raise IndexError(f"This dataset has {size:,} steps, got the index {outside[0]}.")
        return self._steps.ids_at(indexes % size)

    def _require_same_steps_in_ranks(self) -> None:
        """Otherwise one index means other steps in other ranks, and their shares overlap."""
        batcher, count = batcher_of(self._sampler), self._steps.size
        (first_ids, _), starts = self._steps.id_ranges, self._steps.starts
        # Merges join runs, so only those that do not continue the one before tell steps apart.
        shifts = first_ids - starts[:-1] * self._steps.stride
        (breaks,) = np.diff(shifts, prepend=shifts[:1] - 1).nonzero()
        runs = np.array([first_ids[breaks], starts[breaks]])
        own = [count, hashlib.sha256(runs.tobytes()).hexdigest()]
        self._steps_in_ranks = self._steps_in_ranks or _torch_ranks.all_answers(
            [batcher], "steps", own
        )
        if others := [steps for steps in self._steps_in_ranks if steps != own]:
            raise UsageError(
                f"This rank's dataset has {count:,} steps of {batcher.handle.location}, and "
                f"another rank's has {others[0][0]:,} that are not the same. Open one "
                "tagged `version` in all ranks, or use a BatchDataset, whose ranks need not agree."
            )
        self._fits_other_ranks = True


class BatchDataset(torch.utils.data.IterableDataset):
    """Whole batches of a sampler or a `Mixture`, for `DataLoader(dataset, batch_size=None)`.

    An epoch has as many steps as the sampler can draw when it begins, with or without workers: each
    once with `Shuffled`, or with replacement with the others. Workers see each edit that the
    sampler's handle has seen, and skip the steps that are gone. The ranks of `torch.distributed`
    share the epoch, and get equally many batches. The batches depend on the sampler's seed and on
    the epoch, but not on the number of workers.

    After the sampler's `load_state_dict`, it goes on with the first batch that the loader had not
    handed out. Its length is always that of a whole epoch.

    Args:
        sampler: It may not be prioritized, and a mixture's must draw with replacement.
        batch_size: The steps in each batch.
        transform: Called on each batch, in the worker.
    """

    def __init__(
        self, sampler: Sampler | Mixture, batch_size: int, transform: Transform | None = None
    ) -> None:
        self._transform = checked_transform(transform)
        batch_size = validation.whole("batch_size", batch_size, 1)
        epochs = Epochs(sampler, batch_size)
        for batcher in epochs.batchers:
            if isinstance(batcher.selector, Prioritized):
                raise UsageError(
                    "Workers would miss the updates of a prioritized sampler. Use its batches()."
                )
            if not isinstance(batcher.selector, Shuffled):
                batcher.refuse_large(batch_size)
            elif isinstance(sampler, Mixture):
                raise UsageError("In workers, a mixture draws with replacement. Use Uniform().")
        epochs.rank()  # Raises for ranks without a common seed.
        self._epochs, self._versions = InParent(epochs), WorkerVersions(epochs.samplers)

    def set_epoch(self, epoch: int) -> None:
        """Go on with this epoch. Otherwise epochs count themselves."""
        self._epochs.call(Epochs.go_to, validation.whole("epoch", epoch))

    def __len__(self) -> int:
        return self._epochs.call(Epochs.batch_count)

    def __iter__(self) -> Iterator[Any]:
        if (info := torch.utils.data.get_worker_info()) is None:
            batches = self._batches(self._epochs.local.plan_here())
        else:
            loader = info.seed - info.id, info.num_workers
            plan = self._epochs.call(Epochs.plan_for, loader, info.id, info.dataset is self)
            self._versions.begin(info.num_workers)
            batches = self._batches(plan, info.id, info.num_workers)
        return batches_for_loader(batches, sys._getframe().f_back)  # noqa: SLF001

    def _batches(self, plan: EpochPlan, worker: int = 0, workers: int = 1) -> Iterator[Any]:
        start, source, is_remote = plan.start, self._epochs.local.source, self._epochs.is_remote
        numbers = range(start.batches_done + worker, start.batch_count, workers)
        for number in numbers:
            batch = self._versions.read(plan.batch, source, number)
            # The parent counts what workers deliver, and needs only their start and their gaps.
            if not is_remote or batch is None or number == numbers.start:
                self._epochs.call(Epochs.note_read, start.epoch, number, batch is None)
            if batch is not None:
                yield batch if self._transform is None else self._transform(batch)
