"""`StepDataset` and `BatchDataset`."""

import functools
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import UsageError
from diskreplay.integrations.torch import ranks
from diskreplay.integrations.torch.batches import batches_for_loader, items_for_loader, items_of
from diskreplay.integrations.torch.delivery import Loader, is_loading_all_workers
from diskreplay.integrations.torch.epochs import Epochs
from diskreplay.integrations.torch.parent import InParent
from diskreplay.integrations.torch.plan import EpochPlan
from diskreplay.integrations.torch.planner import Planner
from diskreplay.integrations.torch.states import checking, identity_of, refuse_other_shares
from diskreplay.integrations.torch.versions import WorkerVersions
from diskreplay.offline.mixture import Mixture, shares_of
from diskreplay.sampling.loader_progress import LoaderProgress
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.sampling.selectors import Prioritized, Shuffled, Weighted
from diskreplay.sampling.step_list import StepList
from diskreplay.sampling.transform import Transform, checked_transform

_POLL_SECONDS = 0.005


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
        if not self._fits_other_ranks and not is_worker and ranks.group_rank():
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

    def state_dict(self) -> dict[str, Any]:
        """Which step each index means, as a JSON dict. A `StatefulDataLoader` saves it."""
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise unless each index means the same step as in the dataset that gave `state`."""
        batcher = batcher_of(self._sampler)
        with checking([batcher], state):
            count, _ = state["steps"]
            if list(state["steps"]) != self._state["steps"]:
                raise UsageError(
                    f"This state is of {count:,} steps of {batcher.handle.location}, and this "
                    f"dataset has {self._steps.size:,} that are not the same, so the loader's "
                    "indexes would mean other steps. Open the `version` that it was taken at, "
                    "begin a new epoch without the state, or use a BatchDataset."
                )

    @functools.cached_property
    def _state(self) -> dict[str, Any]:
        steps = [self._steps.size, self._steps.fingerprint()]
        return {"samplers": [identity_of(batcher_of(self._sampler))], "steps": steps}

    def _ids_at(self, indexes: Array) -> Array:
        size = len(self)
        if len(outside := indexes[(indexes < -size) | (indexes >= size)]):
            raise IndexError(f"This dataset has {size:,} steps, got the index {outside[0]}.")
        return self._steps.ids_at(indexes % size)

    def _require_same_steps_in_ranks(self) -> None:
        """Otherwise one index means other steps in other ranks, and their shares overlap."""
        batcher, count, own = batcher_of(self._sampler), self._steps.size, self._state["steps"]
        self._steps_in_ranks = self._steps_in_ranks or ranks.all_answers([batcher], "steps", own)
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

    After `load_state_dict`, its own or the sampler's, it goes on with the first batch that the
    loader had not handed out. Under torchdata's `StatefulDataLoader`, the loader's state is enough.
    Its length is always that of a whole epoch.

    Args:
        sampler: It may not be prioritized, and a mixture's must draw with replacement.
        batch_size: The steps in each batch.
        transform: Called on each batch, in the worker.
        drop_last: Give only batches of exactly `batch_size` steps, and leave out the epoch's odd
            steps. Uniform draws take the place of steps that are lost during the epoch.
    """

    def __init__(
        self,
        sampler: Sampler | Mixture,
        batch_size: int,
        transform: Transform | None = None,
        *,
        drop_last: bool = False,
    ) -> None:
        self._transform = checked_transform(transform)
        batch_size = validation.whole("batch_size", batch_size, 1)
        planner = Planner(sampler, batch_size, validation.flag("drop_last", drop_last))
        for batcher in planner.batchers:
            if isinstance(batcher.selector, Prioritized):
                raise UsageError(
                    "Workers would miss the updates of a prioritized sampler. Use its batches()."
                )
            if not isinstance(batcher.selector, Shuffled):
                batcher.refuse_large(batch_size)
            elif isinstance(sampler, Mixture):
                raise UsageError("In workers, a mixture draws with replacement. Use Uniform().")
        planner.rank()  # Raises for ranks without a common seed.
        self._epochs, self._versions = InParent(Epochs(planner)), WorkerVersions(planner.samplers)
        # The rest is for a worker's copy. Its epoch's plan, and the number of its next batch:
        self._plan: EpochPlan | None = None
        self._next_number = 0
        # The part of its state that stays the same during the epoch, once that was asked for.
        self._epoch_state: dict[str, Any] | None = None
        # After a load: how many batches it and the furthest worker are ahead of the earliest.
        self._loaded_leads: tuple[int, int] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Go on with this epoch. A loaded position in it is kept. Otherwise epochs count on."""
        self._epochs.call(Epochs.go_to, validation.whole("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches that the loader has handed out, as a JSON dict.

        In a worker, where a `StatefulDataLoader` calls it, the position is that worker's.
        """
        if (info := torch.utils.data.get_worker_info()) is None:
            return self._state_at(self._epochs.local.position(), workers=0)
        if self._plan is None:
            raise UsageError(
                "A worker has no position before iter(dataset). Give the loader the dataset "
                "itself, or call iter(dataset) at once in the wrapper's __iter__."
            )
        if self._epoch_state is None:
            self._epoch_state = self._state_at(self._plan.start, info.num_workers)
        return self._epoch_state | {"batches_done": self._next_number}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()` of a dataset with the same tables and sampler options.

        The rank, the number of ranks, `batch_size` and `drop_last` may differ.
        """
        info = torch.utils.data.get_worker_info()
        if info is not None and not is_loading_all_workers():
            raise UsageError(
                f"load_state_dict() was called in worker {info.id}, where only a "
                "StatefulDataLoader may do so. Call it in the training process, before the loop: "
                "the workers then go on from that state."
            )
        workers = 0 if info is None else info.num_workers
        with checking(self._epochs.local.planner.batchers, state):
            refuse_other_shares(self._epochs.local.planner.source, state["shares"])
            progress = LoaderProgress.from_json(
                state["epoch_plan"][0] | {key: state[key] for key in ("epoch", "batches_done")}
            )
            if state["workers"] != workers:
                raise UsageError(
                    f"This state is of a loader with num_workers={state['workers']}, and this one "
                    f"has {workers}. To change that, save the dataset's state_dict() instead."
                )
        if info is None:
            self._epochs.local.load(progress)
            return
        loader = self._loader_of(info)
        self._epochs.call(Epochs.load_in_worker, loader, info.id, progress)
        # torchdata loads all workers' states before it asks for a batch. If one of them fails,
        # it raises in the training process, and ends this one.
        while not (numbers := self._epochs.call(Epochs.resumed_numbers, loader)):
            time.sleep(_POLL_SECONDS)
        self._loaded_leads = progress.batches_done - numbers[0], numbers[-1] - numbers[0]

    def __len__(self) -> int:
        return self._epochs.call(Epochs.batch_count)

    def __iter__(self) -> Iterator[Any]:
        if (info := torch.utils.data.get_worker_info()) is None:
            self._epochs.local.go_to()
            batches = self._batches_here()
        else:
            loader = self._loader_of(info)
            (lead, most_lead), self._loaded_leads = self._loaded_leads or (info.id, 0), None
            is_direct = info.dataset is self and most_lead < info.num_workers
            plan = self._epochs.call(Epochs.plan_for, loader, info.id, is_direct)
            self._versions.begin(info.num_workers)
            self._plan, self._epoch_state = plan, None
            self._next_number = plan.start.batches_done + lead
            batches = self._batches(plan, self._next_number, info.num_workers)
        return batches_for_loader(batches, sys._getframe().f_back)  # noqa: SLF001

    def _loader_of(self, worker_info: Any) -> Loader:
        base_seed = worker_info.seed - worker_info.id
        return Loader(self._epochs.loader_number, base_seed, worker_info.num_workers)

    def _state_at(self, progress: LoaderProgress, workers: int) -> dict[str, Any]:
        plan = progress.to_json()
        return {
            "epoch": plan.pop("epoch"),
            "batches_done": plan.pop("batches_done"),
            "workers": workers,
            # torchdata walks through dicts at every batch, but takes a list as one value.
            "epoch_plan": [plan],
            "samplers": list(map(identity_of, self._epochs.local.planner.batchers)),
            "shares": shares_of(self._epochs.local.planner.source),
        }

    def _batches_here(self) -> Iterator[Any]:
        """The epoch begins only at its first batch, since torchdata discards unused iterators."""
        plan = self._epochs.local.begin()
        yield from self._batches(plan, plan.start.batches_done, 1)
        self._epochs.local.note_end(plan.start.epoch)

    def _batches(self, plan: EpochPlan, first: int, workers: int) -> Iterator[Any]:
        start, is_remote = plan.start, self._epochs.is_remote
        source = self._epochs.local.planner.source
        for number in range(first, start.batch_count, workers):
            batch = self._versions.read(plan.batch, source, number)
            is_empty = batch is None
            if batch is not None and self._transform is not None:
                batch = self._transform(batch)
            # The parent counts what workers deliver, and needs only their start and their gaps.
            if not is_remote or is_empty or number == first:
                self._epochs.call(Epochs.note_read, start.epoch, number, is_empty)
            self._next_number = number + workers
            if not is_empty:
                yield batch
