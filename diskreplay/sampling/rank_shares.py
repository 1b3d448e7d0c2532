"""Which steps belong to which rank. That depends only on the seed and on a step's id.

So ranks never share a step, whatever version of the store each sees and whichever epoch it is in.
Ids are counted in *units* of the view's stride, and each *block* of `world_size` consecutive units
has one for every rank. Shares of consecutive ids thus differ by at most one step at each end.
"""

from typing import NamedTuple, Self

import numpy as np

from diskreplay._util.arrays import Array

_MIXERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


class RankShare(NamedTuple):
    """One rank's steps. `key` is the same for all ranks."""

    rank: int
    world_size: int
    key: np.uint64

    @classmethod
    def of(cls, rank: int, world_size: int, seed: int) -> Self:
        """The share of a rank among those that have this seed."""
        return cls(rank, world_size, np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])

    def block_runs(self, first_units: Array, counts: Array) -> tuple[Array, Array]:
        """For each run of units: the first block that gives this rank one, and how many do."""
        first_blocks = self._next_block(first_units)
        return first_blocks, self._next_block(first_units + counts) - first_blocks

    def units_in(self, blocks: Array) -> Array:
        """This rank's unit of each block."""
        places = (self.rank + self._rotations(blocks)) % self.world_size
        units: Array = blocks * self.world_size + places
        return units

    def all_sizes(self, first_units: Array, counts: Array) -> Array:
        """How many of these units each rank has."""
        sizes: Array = self._count_below(first_units + counts) - self._count_below(first_units)
        return sizes

    def _next_block(self, units: Array) -> Array:
        blocks = units // self.world_size
        following: Array = blocks + (self.units_in(blocks) < units)
        return following

    def _count_below(self, units: Array) -> Array:
        """For each rank, the sum over `units` of how many of its units lie below."""
        size = self.world_size
        blocks, rests = np.divmod(units, size)
        # In a unit's own block, those below it belong to `rests` ranks in a row, which may wrap.
        first_ranks = -self._rotations(blocks) % size
        edges = np.bincount(first_ranks, minlength=2 * size)
        edges -= np.bincount(first_ranks + rests, minlength=2 * size)
        totals: Array = blocks.sum() + edges.cumsum().reshape(2, size).sum(axis=0)
        return totals

    def _rotations(self, blocks: Array) -> Array:
        """Random, or a rank would get only some timesteps of episodes that are equally long."""
        noise = mixed(blocks.astype(np.uint64), self.key) >> np.uint64(32)
        return noise.astype(np.int64) % self.world_size


def mixed(numbers: Array, key: np.uint64) -> Array:
    """A keyed hash of uint64 numbers, whose high bits are the most random."""
    noise = (numbers + key) * _MIXERS[0]
    hashed: Array = (noise ^ (noise >> np.uint64(32))) * _MIXERS[1]
    return hashed
