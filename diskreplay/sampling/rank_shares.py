"""Divides steps among the ranks of data-parallel training. Here, a *rank* is one such process.

Which rank owns a step depends only on the seed and on the step's id. So two ranks never get the
same step, whatever version of the store each sees and whichever epoch it is in.

A step's *unit* is its id divided by the view's stride. Units are cut into *blocks* of `world_size`,
and each rank owns one unit of every block. A hash of the block's number rotates the owners:

    unit    0 1 2 | 3 4 5 | 6 7 8
    block     0   |   1   |   2
    owner   2 0 1 | 0 1 2 | 1 2 0      with the rotations 1, 0 and 2

So the ranks' shares of a range of consecutive units differ by at most one step at each end.
"""

from typing import NamedTuple, Self

import numpy as np

from diskreplay._util.arrays import Array

_HASH_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


class RankShare(NamedTuple):
    """The steps that one rank owns. `key` keys the hash, and is the same for all ranks."""

    rank: int
    world_size: int
    key: np.uint64

    @classmethod
    def of(cls, rank: int, world_size: int, seed: int) -> Self:
        """Return the share of one of `world_size` ranks that all have this seed."""
        return cls(rank, world_size, np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])

    def block_ranges(self, first_units: Array, counts: Array) -> tuple[Array, Array]:
        """For each range of units, return the range of blocks whose owned unit lies inside it.

        Ranges come and go as two arrays: their first numbers, and their lengths.
        """
        first_blocks = self._first_block_from(first_units)
        return first_blocks, self._first_block_from(first_units + counts) - first_blocks

    def unit_in_each(self, blocks: Array) -> Array:
        """Return the unit that this rank owns in each block."""
        offsets = (self.rank + self._rotations(blocks)) % self.world_size
        units: Array = blocks * self.world_size + offsets
        return units

    def sizes_of_all_ranks(self, first_units: Array, counts: Array) -> Array:
        """Return, by rank, how many units of these ranges each rank owns."""
        if self.world_size == 1:
            return np.array([counts.sum()])
        sizes: Array = self._owned_below(first_units + counts) - self._owned_below(first_units)
        return sizes

    def _first_block_from(self, units: Array) -> Array:
        """For each unit, return the first block in which this rank owns that unit or a later."""
        blocks = units // self.world_size
        first_blocks: Array = blocks + (self.unit_in_each(blocks) < units)
        return first_blocks

    def _owned_below(self, limits: Array) -> Array:
        """Return, by rank, how many units the rank owns below a limit, summed over all `limits`."""
        size = self.world_size
        # Every rank owns one unit of each whole block below a limit.
        whole_blocks, extra_units = np.divmod(limits, size)
        # The extra units begin the limit's own block, and go to consecutive ranks. Mark where those
        # ranks start and stop, so that a running sum counts them. They may wrap around past the
        # last rank, so count on a line of twice the length, and then add its two halves.
        first_owners = -self._rotations(whole_blocks) % size
        marks = np.bincount(first_owners, minlength=2 * size)
        marks -= np.bincount(first_owners + extra_units, minlength=2 * size)
        totals: Array = whole_blocks.sum() + marks.cumsum().reshape(2, size).sum(axis=0)
        return totals

    def _rotations(self, blocks: Array) -> Array:
        """Return the offset of rank 0's unit in each block.

        With a fixed offset and episodes of equal length, a rank could get the same few timesteps
        of every episode. So the offset is pseudo-random.
        """
        noise = keyed_hash(blocks.astype(np.uint64), self.key) >> np.uint64(32)
        return noise.astype(np.int64) % self.world_size


def keyed_hash(numbers: Array, key: np.uint64 | Array) -> Array:
    """Hash uint64 numbers. The high bits of the result are the most random."""
    noise = (numbers + key) * _HASH_MULTIPLIERS[0]
    hashed: Array = (noise ^ (noise >> np.uint64(32))) * _HASH_MULTIPLIERS[1]
    return hashed
