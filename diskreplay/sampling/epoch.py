"""One pass over a fixed set of steps in random order, without an array as long as the set.

The order is computed on demand. A cipher is a one-to-one map, so enciphering 0, 1, 2, ... visits
each member of the set once, in an order that looks random:

    turn (when a step comes)  --cipher-->  member (its place in the set)  -->  index in a `StepList`

A member differs from its index only if the set is one data-parallel rank's share of the list.
"""

import base64
import functools

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.read.drawable import DrawableSteps
from diskreplay.sampling.rank_shares import RankShare, keyed_hash
from diskreplay.sampling.step_list import IdRanges, StepList

# Epochs up to this size keep their order as a plain array.
_MAX_EXPLICIT_ORDER = 1 << 14
# Turns are computed this many at a time, which spreads the cost of the cipher over many batches.
_TURNS_AT_ONCE = 1 << 14
_CIPHER_ROUNDS = 8


def encode_id_ranges(id_ranges: IdRanges) -> str:
    """Return the ranges as base64 text, for a saved state."""
    return base64.b64encode(np.array(id_ranges, "<i8").tobytes()).decode()


def decode_id_ranges(text: str) -> IdRanges:
    """Invert `encode_id_ranges`. Raises one of `fields.MALFORMED` if `text` is malformed."""
    first_ids, counts = np.frombuffer(base64.b64decode(text), "<i8").reshape(2, -1)
    if (counts <= 0).any():
        raise ValueError("its epoch has an empty run of steps")
    return first_ids, counts


class Epoch:
    """A random order of some steps, and a cursor that moves through it.

    Args:
        steps: The steps of all data-parallel ranks.
        generator: Decides the order.
        share: Include only the steps of this data-parallel rank.
        cursor_step: How far the cursor moves for each step that is taken. It is above 1 only for
            the saved states of earlier releases, whose ranks took turns in one common order.

    Attributes:
        size: The number of steps in the order.
        cursor: The turn that is taken next.
    """

    def __init__(
        self,
        steps: StepList,
        generator: np.random.Generator,
        share: RankShare | None = None,
        *,
        cursor_step: int = 1,
    ) -> None:
        self.steps = steps
        self.cursor = 0
        self.cursor_step = cursor_step
        self._shared: _SharedSteps | None = None
        self.size = steps.size
        if share is not None and share.world_size > 1:
            self._shared = _SharedSteps(steps, share)
            self.size = self._shared.size
            # If all ranks used one order, their simultaneous batches would hold neighbouring steps.
            generator = np.random.default_rng([int(generator.integers(2**63)), share.rank])
        # A cipher over few bits is far from uniform, and a small array costs nothing.
        is_small = self.size <= _MAX_EXPLICIT_ORDER
        self._explicit_order = generator.permutation(self.size) if is_small else None
        self._cipher_keys = generator.integers(2**64, size=_CIPHER_ROUNDS, dtype=np.uint64)
        # The turns that were last computed, and the indexes of their steps.
        self._computed = range(0), NO_INDEXES

    @property
    def remaining(self) -> int:
        """How many turns are still to be taken, including those of steps that have since died."""
        return len(range(self.cursor, self.size, self.cursor_step))

    def take_drawable(self, drawable: DrawableSteps, count: int) -> tuple[Array, Array]:
        """Take the next `count` steps, and return their slice rows and timesteps.

        Steps that can no longer be drawn are skipped. Fewer come only at the end of the epoch.
        """
        parts = []
        while count and self.cursor < self.size:
            indexes = self.indexes_from(self.cursor, count)
            self.cursor += len(indexes) * self.cursor_step
            parts.append(self.steps.locate(drawable, indexes))
            count -= len(parts[-1][0])
        return joined_steps(parts)

    def indexes_from(self, turn: int, count: int) -> Array:
        """Return the indexes in `steps` for up to `count` turns. The cursor does not move."""
        turns, indexes = self._computed
        last_turn = turn + (count - 1) * self.cursor_step
        if turn not in turns or (last_turn >= turns.stop and turns.stop < self.size):
            turns = range(turn, self.size, self.cursor_step)[: max(count, _TURNS_AT_ONCE)]
            indexes = self._members_at(np.arange(turns.start, turns.stop, turns.step))
            if self._shared is not None:
                indexes = self._shared.indexes_of(indexes)
            self._computed = turns, indexes
        offset = (turn - turns.start) // turns.step
        return indexes[offset : offset + count]

    def _members_at(self, turns: Array) -> Array:
        """Map turns to members, one to one.

        The cipher permutes a range whose length is a power of two, so a result may be too large.
        Such a result is enciphered again until it fits ("cycle walking").
        """
        if self._explicit_order is not None:
            return self._explicit_order.take(turns)
        members = self._encipher(turns)
        (too_large,) = (members >= self.size).nonzero()
        while len(too_large):
            retried = self._encipher(members.take(too_large))
            members[too_large] = retried
            too_large = too_large[retried >= self.size]
        return members

    def _encipher(self, numbers: Array) -> Array:
        """Apply a Feistel network over the fewest bits that hold every turn.

        Each round XORs a hash of the low bits into the high bits, and swaps the two halves.
        """
        return kernels.encipher(numbers, self._round_tables, (self.size - 1).bit_length() // 2)

    @functools.cached_property
    def _round_tables(self) -> Array:
        """For each round and each value of the low bits: those bits moved up, above their hash.

        A table has at most the square root of twice the epoch's size in entries.
        """
        bits = (self.size - 1).bit_length()
        lows, high_bits = np.arange(1 << bits // 2, dtype=np.uint64), np.uint64(bits - bits // 2)
        hashes = keyed_hash(lows, self._cipher_keys[:, None]) >> (np.uint64(64) - high_bits)
        tables: Array = ((lows << high_bits) | hashes).astype(np.int64)
        return tables


class _SharedSteps:
    """The steps of a list that one data-parallel rank owns, numbered from 0 as *members*."""

    def __init__(self, steps: StepList, share: RankShare) -> None:
        self._share = share
        # Divided by the stride, the ids of a range become consecutive numbers, called units.
        first_ids, counts = steps.id_ranges
        first_units = first_ids // steps.stride
        # A rank owns one unit in each block of units, so the ranges become ranges of blocks.
        self._first_blocks, block_counts = share.block_ranges(first_units, counts)
        self._starts = np.append(0, block_counts.cumsum())
        # For each range: what to add to one of its units to get that step's index.
        self._index_shifts = steps.starts[:-1] - first_units
        self.size = int(self._starts[-1])

    def indexes_of(self, members: Array) -> Array:
        """Return the index of each member in the list."""
        ranges, blocks = kernels.find_ranges(
            self._starts, self._first_blocks, 0, len(self._first_blocks), members
        )
        indexes: Array = self._share.unit_in_each(blocks) + self._index_shifts.take(ranges)
        return indexes


def joined_steps(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Concatenate pairs of slice rows and timesteps."""
    if len(parts) == 1:
        return parts[0]
    slice_rows, timesteps = map(np.concatenate, zip((NO_INDEXES, NO_INDEXES), *parts, strict=True))
    return slice_rows, timesteps
