"""Plans a `BatchDataset`'s epochs, in the process that trains. Workers only carry the plans out."""

import collections
import math
from typing import Any

from diskreplay.errors import EmptyError, UsageError
from diskreplay.integrations import _torch_ranks
from diskreplay.integrations._torch_delivery import Delivery, replays_batches
from diskreplay.integrations._torch_plan import (
    EpochPlan,
    RandomBatches,
    ShuffledBatches,
    shuffled_order,
)
from diskreplay.offline.mixture import Mixture, samplers_of
from diskreplay.read.drawable import DrawableSteps
from diskreplay.sampling.batcher import Batcher
from diskreplay.sampling.loader_progress import Cut, LoaderProgress
from diskreplay.sampling.rank_shares import RankShare
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.sampling.selectors import Shuffled, Weighted
from diskreplay.sampling.step_list import StepList

# A worker that was ended early never asks for its plan, so only so many are kept waiting.
_MOST_WAITING_PLANS = 16


class Epochs:
    """Counts a dataset's epochs, and keeps the samplers' states up to date with them."""

    def __init__(self, source: Sampler | Mixture, batch_size: int, drop_last: bool) -> None:
        self.source = source
        self.samplers = samplers_of(source) if isinstance(source, Mixture) else [source]
        self.batch_size = batch_size
        self._drop_last = drop_last
        # None before its first epoch.
        self._next: LoaderProgress | None = None
        # Whether `_next` is from the dataset's own state, which a sampler's does not replace.
        self._has_own_state = False
        # By loader and worker: the batch with which the worker's loaded state goes on.
        self._resuming: dict[tuple[int, int], dict[int, int]] = {}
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

    @property
    def seed(self) -> int:
        """That of the dataset's loaded state, or else the first sampler's."""
        loaded_seed = None if self._next is None else self._next.seed
        return self.batchers[0].seed if loaded_seed is None else loaded_seed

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
        is_shuffled = isinstance(batcher.selector, Shuffled)
        return self._count_of(batcher.read(StepList.of) if is_shuffled else None)

    def go_to(self, epoch: int | None = None) -> None:
        """Leave the current epoch for this one, or else for the next. A loaded position is kept."""
        start = self._take_next(epoch)
        self._next = start if epoch in (None, start.epoch) else start.before(epoch)
        self._current = None
        self._follow(None)
        self._record()

    def position(self) -> LoaderProgress:
        """The progress for the dataset's own state."""
        upcoming = self._take_next()
        return (self.progress() or upcoming)._replace(seed=self.seed)

    def load(self, progress: LoaderProgress) -> None:
        """Go on from a dataset's own state."""
        for batcher in self.batchers:  # As after a sampler's state, groups may have lost all steps.
            if isinstance(batcher.selector, Weighted):
                batcher.selector_state.picker.restore(None, batcher.selector_state.randomness)
        self._next, self._has_own_state = progress, True
        self._waiting.clear()
        self.go_to()

    def load_in_worker(
        self, loader: tuple[int, int], worker: int, progress: LoaderProgress
    ) -> None:
        """Take one worker's state. The epoch goes on with the earliest of all workers' batches."""
        if self.resumed_numbers(loader):  # They are those of an earlier load.
            del self._resuming[loader]
        self._resuming.setdefault(loader, {})[worker] = progress.batches_done
        if not (numbers := self.resumed_numbers(loader)):
            return
        start = progress.after(numbers[0])
        is_exact = numbers[-1] - numbers[0] < len(numbers) and not replays_batches(loader)
        if self._needs_new_cut(start) and not is_exact:
            raise UsageError(
                f"This loader's state can only go on with {start.world_size} ranks, "
                f"batch_size={start.batch_size} and drop_last={start.drop_last}: it has "
                "in_order=False or snapshot_every_n_steps, or whole batches were deleted. Finish "
                "the epoch with those."
            )
        self.load(start)

    def resumed_numbers(self, loader: tuple[int, int]) -> list[int]:
        """The sorted numbers of the workers' next batches. Empty until each has its state."""
        numbers = sorted(self._resuming.get(loader, {}).values())
        return numbers if len(numbers) == loader[1] else []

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
        plan = self.begin()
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

    def note_end(self, epoch: int) -> None:
        """The loop over an epoch without workers has ended."""
        if self._current is not None and self._current.epoch == epoch:
            self._current = None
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
        # Read at once, since the thread that answers workers may be beginning an epoch.
        current, delivery, upcoming = self._current, self._delivery, self._next
        if current is None or delivery is None:
            return current or upcoming
        if delivery.has_ended():
            return upcoming
        return None if (done := delivery.batches_done()) is None else current.after(done)

    def _follow(self, delivery: Delivery | None) -> None:
        if self._delivery is not None:
            self._delivery.stop()
        self._delivery = delivery

    def _take_next(self, wanted_epoch: int | None = None) -> LoaderProgress:
        """Where the next epoch begins. A state that was loaded since the last one decides."""
        batcher = self.batchers[0]
        loaders = batcher.loaders
        if (loaded := loaders.loaded_for(self)) is not None and not self._has_own_state:
            is_over = loaded.world_size and not loaded.has_batches_left
            if is_over and loaded.epoch != wanted_epoch:
                loaded = loaded.before(loaded.epoch + 1)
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

    def _needs_new_cut(self, start: LoaderProgress) -> bool:
        saved = start.batch_size, start.world_size, start.drop_last
        return start.has_batches_left and saved != (
            self.batch_size,
            self.rank()[1],
            self._drop_last,
        )

    def _refuse_other_rank(self, start: LoaderProgress) -> None:
        if start.only_rank is None or not start.has_batches_left:
            return
        if start.only_rank != self.rank()[0] or self._needs_new_cut(start):
            raise UsageError(
                f"The ranks saw different steps of {self.batchers[0].handle.location} in epoch "
                f"{start.epoch}, so this state fits only rank {start.only_rank} of "
                f"{start.world_size}, with batch_size={start.batch_size}. Load each rank's own "
                f"state, or go on with set_epoch({start.epoch + 1})."
            )

    def begin(self) -> EpochPlan:
        """Begin the next epoch, or go on with a loaded one, and return its plan."""
        self.go_to()
        start, (rank, world_size) = self._take_next(), self.rank()
        batcher, seed, is_resumed = self.batchers[0], self.seed, start.world_size > 0
        is_shuffled = isinstance(batcher.selector, Shuffled)
        needs_new_cut = self._needs_new_cut(start)
        self._refuse_other_rank(start)
        for each in self.batchers:  # Workers cannot check this: each epoch's draws are their first.
            each.check_shares()
        steps = self._steps(start)
        size = 0 if steps is None else steps.size
        answers = self._meet("start", [size, start.batches_done, needs_new_cut])
        sizes, dones, new_cuts = zip(*answers, strict=True)
        least_size, done = min(sizes), min(dones)
        if any(new_cuts) and not all(new_cuts):
            raise UsageError(
                f"Only some of the {world_size} ranks have loaded a state from the middle of an "
                "epoch, so their steps would overlap. Load rank 0's state in every rank."
            )
        if steps is not None and is_shuffled and not is_resumed and least_size < size:
            # If the store only grows, all ranks then have one list, and any rank's state fits all.
            steps = steps.oldest(least_size)
        if needs_new_cut:
            cut = Cut(done, start.batch_count, start.batch_size, start.world_size)
            start, done = start._replace(earlier_cuts=(*start.earlier_cuts, cut)), 0
            count = self._count_after(cut, start, steps if is_shuffled else None)
        else:
            count = start.batch_count if is_resumed else max(self._count_of(steps), 1)
        only_rank = start.only_rank
        if len(answers) > 1:  # A rank with fewer batches would leave the others waiting for it.
            fingerprint = steps.fingerprint() if steps is not None and is_shuffled else None
            counts, fingerprints = zip(*self._meet("count", [count, fingerprint]), strict=True)
            count, only_rank = min(counts), rank if len(set(fingerprints)) > 1 else None
        # Each cut has random streams of its own, or it would repeat the draws of the one before.
        stream_seed = seed + (len(start.earlier_cuts) << 128)
        batches: ShuffledBatches | RandomBatches | None = None
        if steps is not None and is_shuffled:
            order = shuffled_order(steps, start, seed, rank, world_size)
            batches = ShuffledBatches(order, self.batch_size, count)
        elif steps is not None:
            batches = RandomBatches(steps, self.batch_size, stream_seed, start.epoch, rank)
        id_ranges = None if steps is None else steps.id_ranges
        start = LoaderProgress(
            start.epoch,
            done,
            count,
            self.batch_size,
            world_size,
            id_ranges,
            self._drop_last,
            start.earlier_cuts,
            only_rank,
            start.seed,
        )
        self._next, self._current = start.before(start.epoch + 1), start
        self._has_own_state, self._batches_per_epoch = False, count
        is_in_lockstep = world_size > 1 and _torch_ranks.group_rank() is not None
        return EpochPlan(
            start._replace(seed=seed), stream_seed, rank, steps, batches, is_in_lockstep
        )

    def _meet(self, question: str, own_answer: list[Any]) -> list[Any]:
        if (world_size := self.rank()[1]) == 1:
            return [own_answer]
        return _torch_ranks.all_answers(
            self.batchers, (question, self.batch_size, world_size), own_answer
        )

    def _steps(self, start: LoaderProgress) -> StepList | None:
        """The epoch's steps, unless groups or sources decide."""
        if isinstance(self.source, Mixture):
            return None
        batcher = self.batchers[0]

        def list_steps(drawable: DrawableSteps) -> StepList:
            batcher.require_steps(drawable)
            return StepList.of(drawable)

        steps = batcher.read(list_steps)
        if isinstance(batcher.selector, Weighted):
            return None
        return StepList(start.id_ranges, steps.stride) if start.id_ranges else steps

    def _count_of(self, steps: StepList | None) -> int:
        """Each rank's batches in a whole epoch of these steps, or of all that can be drawn."""
        batcher, (rank, world_size) = self.batchers[0], self.rank()
        total = len(self.source) if steps is None else steps.size
        if steps is None or not isinstance(batcher.selector, Shuffled):
            count = self._count_with_replacement(total)
        else:
            (first_ids, counts), share = steps.id_ranges, RankShare.of(rank, world_size, self.seed)
            sizes = share.sizes_of_all_ranks(first_ids // steps.stride, counts)
            if total and not sizes.all():
                raise UsageError(
                    f"{total:,} steps cannot be shared among {world_size:,} ranks: one would get "
                    "none. Add steps, or use Uniform()."
                )
            count = self._count_of_shares(int(sizes.min()), int(sizes.max()))
        if self._drop_last and not count:
            raise EmptyError(
                f"With drop_last, an epoch needs {self.batch_size:,} steps for each of "
                f"{world_size:,} ranks, and the {total:,} that can be drawn from "
                f"{batcher.handle.location} are too few. Add steps, or lower batch_size."
            )
        return count

    def _count_after(self, cut: Cut, start: LoaderProgress, shuffled: StepList | None) -> int:
        """Each rank's batches in what the last of `start.earlier_cuts` has left of the epoch."""
        if shuffled is None:
            batches_left = (cut.batch_count - cut.batches_done) * cut.world_size
            return self._count_with_replacement(batches_left * cut.batch_size)
        share = shuffled_order(shuffled, start, self.seed, 0, 1).size / self.rank()[1]
        return self._count_of_shares(math.floor(share), math.ceil(share))

    def _count_with_replacement(self, steps: int) -> int:
        batches = steps / (self.batch_size * self.rank()[1])
        return math.floor(batches) if self._drop_last else math.ceil(batches)

    def _count_of_shares(self, smallest: int, largest: int) -> int:
        """Enough batches for the largest share, but none that the smallest cannot fill."""
        if self._drop_last:
            return smallest // self.batch_size
        return min(math.ceil(largest / self.batch_size), smallest)
