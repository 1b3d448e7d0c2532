"""Says which steps each batch of a `BatchDataset`'s epoch has, in whichever process reads it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.errors import EmptyError
from diskreplay.offline.mixture import Mixture, draw_with
from diskreplay.sampling.epoch import Epoch
from diskreplay.sampling.loader_progress import LoaderProgress
from diskreplay.sampling.rank_shares import RankShare
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.sampling.step_list import StepList
from diskreplay.sampling.transitions import Transitions

# One generator draws about this many indexes, which spreads its cost over many batches.
_INDEXES_AT_ONCE = 1 << 14


class Leftovers:
    """A rank's part of the steps that an earlier cut of a shuffled epoch did not hand out.

    Args:
        parts: Ranges of turns in the earlier ranks' orders. They follow each other in this order.
    """

    def __init__(self, parts: "_Parts") -> None:
        self._parts = parts
        self.size = sum(len(turns) for _, turns in parts)

    def between(self, start: int, stop: int) -> "_Parts":
        """Return the parts that hold these turns."""
        parts = []
        for order, turns in self._parts:
            if inside := turns[max(start, 0) : max(stop, 0)]:
                parts.append((order, inside))
            start, stop = start - len(turns), stop - len(turns)
        return parts

    def indexes_from(self, turn: int, count: int) -> Array:
        """Like `Epoch.indexes_from`."""
        parts = self.between(turn, turn + count)
        return np.concatenate([order.indexes_from(turns[0], len(turns)) for order, turns in parts])


_Parts = list[tuple[Epoch | Leftovers, range]]


def shuffled_order(
    steps: StepList, start: LoaderProgress, seed: int, rank: int, world_size: int
) -> Epoch | Leftovers:
    """Return the order of a rank's share, without the steps that any rank had in earlier cuts."""

    def first_order(rank: int, world_size: int) -> Epoch:
        return Epoch(steps, generator_for(seed, start.epoch), RankShare.of(rank, world_size, seed))

    def share_of(rest: Leftovers, rank: int, world_size: int) -> Leftovers:
        bounds = rest.size * rank // world_size, rest.size * (rank + 1) // world_size
        return Leftovers(rest.between(*bounds))

    order_of: Callable[[int, int], Epoch | Leftovers] = first_order
    for cut in start.earlier_cuts:
        parts: _Parts = []
        for earlier_rank in range(cut.world_size):
            order = order_of(earlier_rank, cut.world_size)
            batches = ShuffledBatches(order, cut.batch_size, cut.batch_count)
            parts.append((order, range(batches.first_turn(cut.batches_done), order.size)))
        order_of = functools.partial(share_of, Leftovers(parts))
    return order_of(rank, world_size)


class ShuffledBatches:
    """Cuts a rank's shuffled epoch into `batch_count` batches.

    They are full but for the last few, which evenly share what the rank is short of.
    """

    def __init__(self, order: Epoch | Leftovers, batch_size: int, batch_count: int) -> None:
        self._order = order
        self._batch_size = batch_size
        self._missing = max(batch_count * batch_size - order.size, 0)
        self._short_count = 1
        if self._missing >= batch_size:
            self._short_count = min(math.ceil(2 * self._missing / batch_size), batch_count)
        self._full_count = batch_count - self._short_count

    def indexes(self, number: int) -> Array:
        """Return the indexes of this batch in the epoch's steps."""
        first_turn = self.first_turn(number)
        return self._order.indexes_from(first_turn, self.first_turn(number + 1) - first_turn)

    def first_turn(self, number: int) -> int:
        """Return how many steps come before this batch."""
        turn = number * self._batch_size
        if number > self._full_count:
            turn -= (number - self._full_count) * self._missing // self._short_count
        return turn


class RandomBatches:
    """A rank's batches of one epoch, drawn with replacement from `steps`."""

    def __init__(self, steps: StepList, batch_size: int, seed: int, epoch: int, rank: int) -> None:
        self.steps = steps
        self._block_shape = max(_INDEXES_AT_ONCE // batch_size, 1), batch_size
        self._stream = seed, epoch, rank
        # The number of the block of batches that was last drawn, and a row of indexes for each.
        self._block = -1, NO_INDEXES

    def indexes(self, number: int) -> Array:
        """Return the indexes in `steps` of this batch."""
        block_number, row = divmod(number, self._block_shape[0])
        if self._block[0] != block_number:
            generator = generator_for(*self._stream, block_number)
            self._block = block_number, generator.integers(self.steps.size, size=self._block_shape)
        indexes: Array = self._block[1][row]
        return indexes


class EpochPlan(NamedTuple):
    """One rank's batches of one epoch.

    Attributes:
        steps: The epoch's steps, unless groups or sources decide.
        batches: Which of `steps` each batch has.
        is_in_lockstep: Whether other ranks wait for each of this one's batches.
    """

    start: LoaderProgress
    seed: int
    rank: int
    steps: StepList | None
    batches: ShuffledBatches | RandomBatches | None
    is_in_lockstep: bool

    def batch(self, source: Sampler | Mixture, number: int) -> dict[str, Any] | None:
        """The rank's batch of this number. None if all its steps are gone."""
        if isinstance(source, Mixture):
            return draw_with(source, self.start.batch_size, self._generator(number))
        batcher, batches = batcher_of(source), self.batches
        if batches is not None and self.steps is not None:
            has_goals = isinstance(batcher.view, Transitions) and batcher.view.goals
            generator = self._generator(number) if has_goals else None
            indexes = batches.indexes(number)
            refill = functools.partial(self._generator, number) if self.start.drop_last else None
            batch = batcher.read(batcher.get_listed, self.steps, indexes, generator, refill)
            if batch is not None or not self.is_in_lockstep:
                return batch and batcher.transformed(batch)
        if isinstance(batches, ShuffledBatches):
            raise EmptyError(
                f"All steps of a batch of rank {self.rank} were evicted or deleted from "
                f"{batcher.handle.location} during the epoch, and the other ranks would wait for "
                "it. Use drop_last=True or Uniform(), or open a tagged `version`."
            )
        count, generator = self.start.batch_size, self._generator(number)
        return batcher.transformed(batcher.read(batcher.draw_with, count, generator))

    def _generator(self, number: int) -> np.random.Generator:
        start = self.start
        return generator_for(self.seed, start.epoch, number * start.world_size + self.rank)


def generator_for(seed: int, *key: int) -> np.random.Generator:
    """Return a new generator, at the start of the stream that the seed and `key` identify."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
