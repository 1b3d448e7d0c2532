"""Keeps a `BatchDataset`'s position, in the process that trains. Workers only carry plans out."""

from typing import Any

from diskreplay.errors import UsageError
from diskreplay.integrations.torch.delivery import Delivery, Loader, replays_batches
from diskreplay.integrations.torch.plan import EpochPlan
from diskreplay.integrations.torch.planner import Planner
from diskreplay.integrations.torch.workers import LoadedNumbers, WaitingPlans
from diskreplay.sampling.loader_progress import LoaderProgress
from diskreplay.sampling.sampler import batcher_of
from diskreplay.sampling.selectors import Weighted


class Epochs:
    """Counts a dataset's epochs, and keeps the samplers' states up to date with them."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.batch_size = planner.batch_size
        # None before its first epoch.
        self._next: LoaderProgress | None = None
        # Whether `_next` is from the dataset's own state, which a sampler's does not replace.
        self._has_own_state = False
        self._loaded_numbers, self._waiting = LoadedNumbers(), WaitingPlans()
        self._current: LoaderProgress | None = None
        # What `_next` was when the current epoch began.
        self._begun_at = LoaderProgress()
        # That of the current epoch, if workers read it.
        self._delivery: Delivery | None = None
        self._batches_per_epoch = 0
        for batcher in self.planner.batchers:
            batcher.loaders.register(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_delivery": None}

    @property
    def seed(self) -> int:
        """That of the dataset's loaded state, or else the first sampler's."""
        loaded_seed = None if self._next is None else self._next.seed
        return self.planner.batchers[0].seed if loaded_seed is None else loaded_seed

    def batch_count(self) -> int:
        """How many batches each rank would get of a whole epoch that began now.

        That holds after a resume too, since trainers ask once and use the answer for every epoch.
        """
        return self.planner.batch_count(self.seed)

    def go_to(self, epoch: int | None = None) -> None:
        """Leave the current epoch for this one, or else for the next. A loaded position is kept."""
        start = self._take_next(epoch)
        if self._is_to_begin_again(epoch):
            start = self._begun_at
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
        # As after a sampler's state, groups may have lost all steps.
        for batcher in self.planner.batchers:
            if isinstance(batcher.selector, Weighted):
                batcher.selector_state.picker.restore(None, batcher.selector_state.randomness)
        self._next, self._current, self._has_own_state = progress, None, True
        self._waiting = WaitingPlans()
        self.go_to()

    def load_in_worker(self, loader: Loader, worker: int, progress: LoaderProgress) -> None:
        """Take one worker's state. The epoch goes on with the earliest of all workers' batches."""
        self._loaded_numbers.note(loader, worker, progress.batches_done)
        if not (numbers := self.resumed_numbers(loader)):
            return
        start = progress.after(numbers[0])
        is_exact = numbers[-1] - numbers[0] < len(numbers) and not replays_batches(loader)
        if self.planner.needs_new_cut(start) and not is_exact:
            raise UsageError(
                f"This loader's state can only go on with {start.world_size} ranks, "
                f"batch_size={start.batch_size} and drop_last={start.drop_last}: it has "
                "in_order=False or snapshot_every_n_steps, or whole batches were deleted. Finish "
                "the epoch with those."
            )
        self.load(start)

    def resumed_numbers(self, loader: Loader) -> list[int]:
        """The sorted numbers of the workers' next batches. Empty until each has its state."""
        return self._loaded_numbers.of(loader)

    def begin(self) -> EpochPlan:
        """Begin the next epoch, or go on with a loaded one, and return its plan."""
        self.go_to()
        start = self._take_next()
        plan = self.planner.plan(start, self.seed)
        current = plan.start._replace(seed=start.seed)
        self._begun_at = start
        self._next, self._current = current.before(current.epoch + 1), current
        self._has_own_state, self._batches_per_epoch = False, current.batch_count
        return plan

    def plan_for(self, loader: Loader, worker: int, is_direct: bool) -> EpochPlan:
        """The plan that this loader's workers are beginning. The first to ask has it made.

        `is_direct` is as for a `Delivery`.
        """
        if (plan := self._waiting.take(loader, worker)) is None:
            plan = self.begin()
            numbers = range(plan.start.batches_done, plan.start.batch_count)
            self._follow(Delivery(loader, numbers, is_direct, self._record))
            self._waiting.keep(plan, loader, worker)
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
        if delivery.has_ended() or delivery.is_replaced():
            return upcoming
        return None if (done := delivery.batches_done()) is None else current.after(done)

    def _is_to_begin_again(self, wanted_epoch: int | None) -> bool:
        """Whether the current epoch was only looked at, so that its loaded position still holds."""
        current, delivery = self._current, self._delivery
        if current is None or (delivery is not None and delivery.has_ended()):
            return False
        if wanted_epoch is None:
            return delivery is not None and delivery.was_dropped_unused()
        return wanted_epoch == current.epoch

    def _follow(self, delivery: Delivery | None) -> None:
        if self._delivery is not None:
            self._delivery.stop()
        self._delivery = delivery

    def _take_next(self, wanted_epoch: int | None = None) -> LoaderProgress:
        """Where the next epoch begins. A state that was loaded since the last one decides."""
        batcher = self.planner.batchers[0]
        loaders = batcher.loaders
        if (loaded := loaders.loaded_for(self)) is not None and not self._has_own_state:
            is_over = loaded.has_begun and not loaded.has_batches_left
            if is_over and loaded.epoch != wanted_epoch:
                loaded = loaded.before(loaded.epoch + 1)
            self._next, self._current = loaded, None
        elif self._next is None:
            # Without a seed, a dataset that is made anew for each epoch must not repeat the last.
            following = loaders.last.epoch + bool(loaders.last.batches_done)
            self._next = LoaderProgress(0 if batcher.has_seed else following)
        for each in self.planner.batchers:
            each.loaders.register(self)  # A copy has new samplers.
            if loaded is not None:
                each.loaders.forget_loaded()
        return self._next

    def _record(self) -> None:
        """Leave the progress with the samplers, which may outlive the dataset."""
        if (known := self._known_progress()) is not None:
            for sampler in self.planner.samplers:
                batcher_of(sampler).loaders.record(known)
