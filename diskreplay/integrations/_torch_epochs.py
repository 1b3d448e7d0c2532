"""Plans a `BatchDataset`'s epochs, in the process that trains. Workers only carry the plans out."""

import collections
import math
from typing import Any

from diskreplay._util.arrays import Array
from diskreplay.errors import UsageError
from diskreplay.integrations import _torch_ranks
from diskreplay.integrations._torch_delivery import Delivery
from diskreplay.integrations._torch_plan import (
    EpochPlan,
    RandomBatches,
    ShuffledBatches,
    generator_for,
)
from diskreplay.offline.mixture import Mixture, samplers_of
from diskreplay.read.drawable import DrawableSteps
from diskreplay.sampling.batcher import Batcher
from diskreplay.sampling.epoch import Epoch
from diskreplay.sampling.loader_progress import LoaderProgress
from diskreplay.sampling.rank_shares import RankShare
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.sampling.selectors import Shuffled, Weighted
from diskreplay.sampling.step_list import StepList

# A worker that was ended early never asks for its plan, so only so many are kept waiting.
_MOST_WAITING_PLANS = 16


class Epochs:
    """Counts a dataset's epochs, and keeps the samplers' states up to date with them."""

    def __init__(self, source: Sampler | Mixture, batch_size: int) -> None:
        self.source = source
        self.samplers = samplers_of(source) if isinstance(source, Mixture) else [source]
        self.batch_size = batch_size
        # None before its first epoch.
        self._next: LoaderProgress | None = None
        # Each with its loader, and the workers that have yet to ask for it.
        self._waiting: collections.deque[tuple[object, set[int], EpochPlan]]
        self._waiting = collections.deque(maxlen=_MOST_WAITING_PLANS)
        self._current: LoaderProgress | None = None
        # That of the current epoch, if workers read it.
        self._delivery: Delivery | None = None
        self._batches_per_epoch = 0
        for batcher in self.batchers:
            batcher.loaders.register(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_delivery": None}

    @property
    def batchers(self) -> list[Batcher]:
        """Those of the samplers."""
        return list(map(batcher_of, self.samplers))

    def rank(self) -> tuple[int, int]:
        """The rank and the number of ranks. The process group may be made after the dataset."""
        batcher = self.batchers[0]
        if isinstance(selector := batcher.selector, Shuffled) and selector.world_size > 1:
            return selector.rank, selector.world_size
        rank, world_size = _torch_ranks.group_rank() or (0, 1)
        if isinstance(selector, Shuffled) and world_size > 1 and not batcher.has_seed:
            raise UsageError("Ranks are disjoint only with a common seed. Give the sampler one.")
        return rank, world_size

    def batch_count(self) -> int:
        """How many batches each rank would get of a whole epoch that began now.

        That holds after a resume too, since trainers ask once and use the answer for every epoch.
        """
        batcher = self.batchers[0]
        if not isinstance(batcher.selector, Shuffled):
            return self._count_with_replacement(len(self.source))
        return self._count_of_shares(batcher.read(StepList.of))

    def go_to(self, epoch: int) -> None:
        """Make this the next epoch. If a loaded state is in the middle of it, go on from there."""
        if (start := self._take_next()).epoch != epoch:
            start = LoaderProgress(epoch)
        self._next, self._current = start, None
        self._follow(None)
        self._record()

    def plan_here(self) -> EpochPlan:
        """The plan of an epoch that is read without workers."""
        plan = self._begin()
        self._follow(None)
        return plan

    def plan_for(self, loader: tuple[int, int], worker: int, is_direct: bool) -> EpochPlan:
        """The plan that this loader's workers are beginning. The first to ask has it made.

        `loader` and `is_direct` are as for a `Delivery`.
        """
        for entry in self._waiting:
            if entry[0] == loader and worker in entry[1]:
                entry[1].remove(worker)
                if not entry[1]:
                    self._waiting.remove(entry)
                return entry[2]
        plan = self._begin()
        numbers = range(plan.start.batches_done, plan.start.batch_count)
        self._follow(Delivery(loader, numbers, is_direct, self._record))
        if others := set(range(loader[1])) - {worker}:
            self._waiting.append((loader, others, plan))
        return plan

    def note_read(self, epoch: int, number: int, is_empty: bool) -> None:
        """This batch has been read. Without workers, it is handed out at once."""
        if (current := self._current) is None or current.epoch != epoch:
            return
        if self._delivery is not None:
            self._delivery.note_read(number, is_empty)
        elif number >= current.batches_done:
            self._current = current.after(number + 1)
            self._record()

    def progress(self) -> LoaderProgress | None:
        """Where a restart is to go on. None before the first epoch."""
        if (known := self._known_progress()) is None and self._current is not None:
            raise UsageError(
                f"It is not known which batches of epoch {self._current.epoch} the DataLoader's "
                "workers have delivered: it wraps the dataset, has a batch_size or in_order=False, "
                "or whole batches were evicted or deleted. Take the state between epochs or after "
                "set_epoch(), or use num_workers=0."
            )
        return known

    def batches_so_far(self) -> int:
        """About how many batches all epochs have had."""
        known = self._known_progress() or LoaderProgress()
        return known.epoch * self._batches_per_epoch + known.batches_done

    def _known_progress(self) -> LoaderProgress | None:
        if (current := self._current) is None:
            return self._next
        done = current.batches_done if self._delivery is None else self._delivery.batches_done()
        if done is None:
            return None
        if 0 < done < current.batch_count:
            return current if done == current.batches_done else current.after(done)
        return LoaderProgress(current.epoch + bool(done), batch_size=self.batch_size)

    def _follow(self, delivery: Delivery | None) -> None:
        if self._delivery is not None:
            self._delivery.stop()
        self._delivery = delivery

    def _take_next(self) -> LoaderProgress:
        """Where the next epoch begins. A state that was loaded since the last one decides."""
        batcher = self.batchers[0]
        loaders = batcher.loaders
        if (loaded := loaders.loaded_for(self)) is not None:
            self._next, self._current = loaded, None
        elif self._next is None:
            # Without a seed, a dataset that is made anew for each epoch must not repeat the last.
            following = loaders.last.epoch + bool(loaders.last.batches_done)
            self._next = LoaderProgress(0 if batcher.has_seed else following)
        for each in self.batchers:
            each.loaders.register(self)  # A copy has new samplers.
            if loaded is not None:
                each.loaders.forget_loaded()
        return self._next

    def _record(self) -> None:
        """Leave the progress with the samplers, which may outlive the dataset."""
        if (known := self._known_progress()) is not None:
            for sampler in self.samplers:
                batcher_of(sampler).loaders.record(known)

    def _is_cut_alike(self, start: LoaderProgress) -> bool:
        return (start.batch_size, start.world_size) == (self.batch_size, self.rank()[1])

    def _begin(self) -> EpochPlan:
        batcher, start, (rank, world_size) = self.batchers[0], self._take_next(), self.rank()
        seed, cut = batcher.seed, (self.batch_size, world_size)
        if start.batches_done and not self._is_cut_alike(start):
            start = LoaderProgress(start.epoch + 1)  # Its batches would be others.
        for each in self.batchers:  # Workers cannot check this: each epoch's draws are their first.
            each.check_shares()
        steps, count = self._steps(start)
        agreed, done = count, start.batches_done
        if world_size > 1:  # A rank with fewer batches would leave the others waiting for it.
            answers = _torch_ranks.all_answers(self.batchers, ("epoch", cut), (count, done))
            agreed, done = map(min, zip(*answers, strict=True))
        batches: ShuffledBatches | RandomBatches | None = None
        id_ranges = None
        if steps is not None and isinstance(batcher.selector, Shuffled):
            batches, id_ranges = self._shuffled(steps, start.epoch, agreed), steps.id_ranges
        elif steps is not None:
            batches = RandomBatches(steps, self.batch_size, seed, start.epoch, rank)
        start = LoaderProgress(start.epoch, done, agreed, *cut, id_ranges)
        self._next, self._current = LoaderProgress(start.epoch + 1), start
        self._batches_per_epoch = agreed
        is_in_lockstep = world_size > 1 and _torch_ranks.group_rank() is not None
        return EpochPlan(start._replace(id_ranges=None), seed, rank, batches, is_in_lockstep)

    def _steps(self, start: LoaderProgress) -> tuple[StepList | None, int]:
        """The epoch's steps if they are fixed, and this rank's count of batches."""
        batcher, resumed_count = self.batchers[0], start.batch_count * bool(start.batches_done)
        if isinstance(self.source, Mixture):
            return None, resumed_count or max(self.batch_count(), 1)

        def list_steps(drawable: DrawableSteps) -> StepList:
            batcher.require_steps(drawable)
            return StepList.of(drawable)

        steps = batcher.read(list_steps)
        if not isinstance(batcher.selector, Shuffled):
            count = resumed_count or self._count_with_replacement(steps.size)
            return None if isinstance(batcher.selector, Weighted) else steps, count
        count = resumed_count or self._count_of_shares(steps)
        return StepList(start.id_ranges, steps.stride) if start.id_ranges else steps, count

    def _shuffled(self, steps: StepList, epoch: int, batch_count: int) -> ShuffledBatches:
        """A rank that has more steps than the others' batches hold leaves out its newest ones."""
        batcher, share = self.batchers[0], self._share()
        has_too_many = batch_count < self._count_of_shares(steps)
        max_size = batch_count * self.batch_size if has_too_many else None
        order = Epoch(steps, generator_for(batcher.seed, epoch), share, max_size=max_size)
        if order.size < batch_count:
            raise UsageError(
                f"Rank {share.rank} has {order.size:,} steps of {batcher.handle.location}, too few "
                f"for the {batch_count:,} batches of the other ranks. Call refresh() in each rank."
            )
        return ShuffledBatches(order, self.batch_size, batch_count)

    def _share(self) -> RankShare:
        return RankShare.of(*self.rank(), self.batchers[0].seed)

    def _count_with_replacement(self, steps: int) -> int:
        return math.ceil(steps / (self.batch_size * self.rank()[1]))

    def _count_of_shares(self, steps: StepList) -> int:
        """Enough batches for the largest share, but none that the smallest cannot fill."""
        first_ids, counts = steps.id_ranges
        sizes: Array = self._share().sizes_of_all_ranks(first_ids // steps.stride, counts)
        if sizes.any() and not sizes.all():
            raise UsageError(
                f"{sizes.sum():,} steps cannot be shared among {len(sizes):,} ranks: one would get "
                "none. Add steps, or use Uniform()."
            )
        return min(math.ceil(sizes.max() / self.batch_size), int(sizes.min()))
