"""Makes an epoch's plan: its steps and its number of batches, as all ranks agree on them."""

import math
from typing import Any

from diskreplay.errors import EmptyError, UsageError
from diskreplay.integrations.torch import ranks
from diskreplay.integrations.torch.plan import (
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


class Planner:
    """Cuts a source's epochs into this rank's batches. It keeps no position."""

    def __init__(self, source: Sampler | Mixture, batch_size: int, drop_last: bool) -> None:
        self.source = source
        self.samplers = samplers_of(source) if isinstance(source, Mixture) else [source]
        self.batch_size = batch_size
        self._drop_last = drop_last
        self._is_shuffled = isinstance(self.batchers[0].selector, Shuffled)

    @property
    def batchers(self) -> list[Batcher]:
        """Those of the samplers."""
        return list(map(batcher_of, self.samplers))

    def rank(self) -> tuple[int, int]:
        """The rank and the number of ranks. The process group may be made after the dataset."""
        batcher = self.batchers[0]
        if isinstance(selector := batcher.selector, Shuffled) and selector.world_size > 1:
            return selector.rank, selector.world_size
        rank, world_size = ranks.group_rank() or (0, 1)
        if isinstance(selector, Shuffled) and world_size > 1 and not batcher.has_seed:
            raise UsageError("Ranks are disjoint only with a common seed. Give the sampler one.")
        return rank, world_size

    def batch_count(self, seed: int) -> int:
        """How many batches each rank would get of a whole epoch that began now."""
        steps = self.batchers[0].read(StepList.of) if self._is_shuffled else None
        return self._count_of(steps, seed)

    def needs_new_cut(self, start: LoaderProgress) -> bool:
        """Whether the rest of a begun epoch is to be cut into other batches than its beginning."""
        saved = start.batch_size, start.world_size, start.drop_last
        own = self.batch_size, self.rank()[1], self._drop_last
        return start.has_batches_left and saved != own

    def plan(self, start: LoaderProgress, seed: int) -> EpochPlan:
        """Return the plan of an epoch that begins, or goes on, at `start`."""
        self._refuse_other_rank(start)
        for each in self.batchers:  # Workers cannot check this: each epoch's draws are their first.
            each.check_shares()
        steps = self._steps(start)
        least_size, done, has_met = self._agree_on_start(start, steps)
        start = start.after(done)
        if not start.has_begun:
            if steps is not None and self._is_shuffled and least_size < steps.size:
                # If the store only grows, all ranks then have one list, and any rank's state fits.
                steps = steps.oldest(least_size)
            start = start._replace(batch_count=max(self._count_of(steps, seed), 1))
        elif self.needs_new_cut(start):
            start = self._cut_again(start, steps, seed)
        if has_met:
            start = self._agree_on_count(start, steps)
        start = start._replace(
            batch_size=self.batch_size,
            world_size=self.rank()[1],
            drop_last=self._drop_last,
            id_ranges=None if steps is None else steps.id_ranges,
        )
        return self._plan_of(start._replace(seed=seed), steps, seed)

    def _agree_on_start(
        self, start: LoaderProgress, steps: StepList | None
    ) -> tuple[int, int, bool]:
        """The fewest steps and the fewest batches done of any rank, and whether ranks have met."""
        size = 0 if steps is None else steps.size
        answers = self._meet("start", [size, start.batches_done, self.needs_new_cut(start)])
        sizes, dones, new_cuts = zip(*answers, strict=True)
        if any(new_cuts) and not all(new_cuts):
            raise UsageError(
                f"Only some of the {self.rank()[1]} ranks have loaded a state from the middle of "
                "an epoch, so their steps would overlap. Load rank 0's state in every rank."
            )
        return min(sizes), min(dones), len(answers) > 1

    def _agree_on_count(self, start: LoaderProgress, steps: StepList | None) -> LoaderProgress:
        """A rank with fewer batches would leave the others waiting for it."""
        fingerprint = steps.fingerprint() if steps is not None and self._is_shuffled else None
        answers = self._meet("count", [start.batch_count, fingerprint])
        counts, fingerprints = zip(*answers, strict=True)
        only_rank = self.rank()[0] if len(set(fingerprints)) > 1 else None
        return start._replace(batch_count=min(counts), only_rank=only_rank)

    def _cut_again(
        self, start: LoaderProgress, steps: StepList | None, seed: int
    ) -> LoaderProgress:
        """Return the progress before the first of the batches that share what `start` has left."""
        cut = Cut(start.batches_done, start.batch_count, start.batch_size, start.world_size)
        start = start._replace(batches_done=0, earlier_cuts=(*start.earlier_cuts, cut))
        if steps is not None and self._is_shuffled:
            share = shuffled_order(steps, start, seed, 0, 1).size / self.rank()[1]
            count = self._count_of_shares(math.floor(share), math.ceil(share))
        else:
            batches_left = (cut.batch_count - cut.batches_done) * cut.world_size
            count = self._count_with_replacement(batches_left * cut.batch_size)
        return start._replace(batch_count=count)

    def _plan_of(self, start: LoaderProgress, steps: StepList | None, seed: int) -> EpochPlan:
        rank, world_size = self.rank()
        # Each cut has random streams of its own, or it would repeat the draws of the one before.
        stream_seed = seed + (len(start.earlier_cuts) << 128)
        batches: ShuffledBatches | RandomBatches | None = None
        if steps is not None and self._is_shuffled:
            order = shuffled_order(steps, start, seed, rank, world_size)
            batches = ShuffledBatches(order, self.batch_size, start.batch_count)
        elif steps is not None:
            batches = RandomBatches(steps, self.batch_size, stream_seed, start.epoch, rank)
        is_in_lockstep = world_size > 1 and ranks.group_rank() is not None
        return EpochPlan(start, stream_seed, rank, steps, batches, is_in_lockstep)

    def _refuse_other_rank(self, start: LoaderProgress) -> None:
        if start.only_rank is None or not start.has_batches_left:
            return
        if start.only_rank != self.rank()[0] or self.needs_new_cut(start):
            raise UsageError(
                f"The ranks saw different steps of {self.batchers[0].handle.location} in epoch "
                f"{start.epoch}, so this state fits only rank {start.only_rank} of "
                f"{start.world_size}, with batch_size={start.batch_size}. Load each rank's own "
                f"state, or go on with set_epoch({start.epoch + 1})."
            )

    def _meet(self, question: str, own_answer: list[Any]) -> list[Any]:
        if (world_size := self.rank()[1]) == 1:
            return [own_answer]
        return ranks.all_answers(self.batchers, (question, self.batch_size, world_size), own_answer)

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

    def _count_of(self, steps: StepList | None, seed: int) -> int:
        """Each rank's batches in a whole epoch of these steps, or of all that can be drawn."""
        batcher, (rank, world_size) = self.batchers[0], self.rank()
        total = len(self.source) if steps is None else steps.size
        if steps is None or not self._is_shuffled:
            count = self._count_with_replacement(total)
        else:
            (first_ids, counts), share = steps.id_ranges, RankShare.of(rank, world_size, seed)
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

    def _count_with_replacement(self, steps: int) -> int:
        batches = steps / (self.batch_size * self.rank()[1])
        return math.floor(batches) if self._drop_last else math.ceil(batches)

    def _count_of_shares(self, smallest: int, largest: int) -> int:
        """Enough batches for the largest share, but none that the smallest cannot fill."""
        if self._drop_last:
            return smallest // self.batch_size
        return min(math.ceil(largest / self.batch_size), smallest)
