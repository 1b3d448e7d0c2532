"""One pass over a fixed set of steps in random order, without an array as long as the set.

The set is held as ranges of step ids, and the order is computed on demand. A cipher is a one-to-one
map, so enciphering 0, 1, 2, ... visits each member of the set once, in an order that looks random:

    turn (when a step comes)  --cipher-->  member (its index in the set)  --ranges-->  step id
"""

import base64

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.read.drawable import DrawableSteps
from diskreplay.sampling.rank_shares import RankShare, keyed_hash

# Epochs up to this size keep their order as a plain array.
_MAX_EXPLICIT_ORDER = 1 << 14
# Ids are computed this many at a time, which spreads the cost of the cipher over many batches.
_IDS_AT_ONCE = 1 << 14
_CIPHER_ROUNDS = 8

# The first id of each range of steps, and how many steps it has. Its ids are a stride apart.
IdRanges = tuple[Array, Array]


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
        id_ranges: The ids of the steps, oldest first.
        stride: The view's stride, which is the distance between the ids of one range.
        generator: Decides the order.
        share: Include only the steps of this data-parallel rank.
        max_size: Include only this many steps, the oldest ones.
        cursor_step: How far the cursor moves for each step that is taken. It is above 1 only for
            the saved states of earlier releases, whose ranks took turns in one common order.

    Attributes:
        size: The number of steps in the order.
        cursor: The turn that is taken next.
    """

    def __init__(
        self,
        id_ranges: IdRanges,
        stride: int,
        generator: np.random.Generator,
        share: RankShare | None = None,
        *,
        max_size: int | None = None,
        cursor_step: int = 1,
    ) -> None:
        self.id_ranges = id_ranges
        self.cursor = 0
        self.cursor_step = cursor_step
        self._stride = stride
        self._share = share if share and share.world_size > 1 else None
        # Divided by the stride, the ids of a range become consecutive numbers, called units.
        first_ids, counts = id_ranges
        firsts, self._id_remainders = np.divmod(first_ids, stride)
        if self._share is not None:
            # A rank owns one unit in each block of units, so the ranges become ranges of blocks.
            firsts, counts = self._share.block_ranges(firsts, counts)
            # If all ranks used one order, their simultaneous batches would hold neighbouring steps.
            generator = np.random.default_rng([int(generator.integers(2**63)), self._share.rank])
        self.size = int(counts.sum() if max_size is None else min(counts.sum(), max_size))
        # For each range: the member at which it stops, and what to add to one of its members to get
        # that member's unit (or block, with a share).
        self._range_stops = counts.cumsum()
        self._range_shifts = firsts - (self._range_stops - counts)
        # A cipher over few bits is far from uniform, and a small array costs nothing.
        is_small = self.size <= _MAX_EXPLICIT_ORDER
        self._explicit_order = generator.permutation(self.size) if is_small else None
        self._cipher_keys = generator.integers(2**64, size=_CIPHER_ROUNDS, dtype=np.uint64)
        # The ids from the cursor on that have been computed already.
        self._upcoming_ids = NO_INDEXES

    @property
    def remaining(self) -> int:
        """How many turns are still to be taken, including those of steps that have since died."""
        return len(range(self.cursor, self.size, self.cursor_step))

    def take_drawable(self, drawable: DrawableSteps, count: int) -> tuple[Array, Array]:
        """Take the next `count` steps, and return their slice rows and timesteps.

        Steps that can no longer be drawn are skipped. Fewer come only at the end of the epoch.
        """
        parts = [(NO_INDEXES, NO_INDEXES)]
        while count and self.remaining:
            slice_rows, timesteps, is_drawable = drawable.find(self._take_ids(count))
            slice_rows, timesteps = slice_rows[is_drawable], timesteps[is_drawable]
            parts.append((slice_rows, timesteps))
            count -= len(timesteps)
        slice_rows, timesteps = map(np.concatenate, zip(*parts, strict=True))
        return slice_rows, timesteps

    def ids_at(self, turns: Array) -> Array:
        """Return the ids of the steps that come at these turns. The cursor does not move."""
        if self._explicit_order is None:
            members = self._members_at(turns)
        else:
            members = self._explicit_order[turns]
        ranges = self._range_stops.searchsorted(members, "right")
        units = self._range_shifts[ranges] + members
        if self._share is not None:
            units = self._share.unit_in_each(blocks=units)
        ids: Array = units * self._stride + self._id_remainders[ranges]
        return ids

    def move_to(self, cursor: int) -> None:
        """Make `cursor` the turn that is taken next."""
        # One statement, so that Ctrl-C cannot leave the ids of one cursor with another cursor.
        self.cursor, self._upcoming_ids = cursor, NO_INDEXES

    def _take_ids(self, max_count: int) -> Array:
        """Return the ids of up to `max_count` next turns, and move the cursor past them."""
        count = min(max_count, self.remaining)
        if len(self._upcoming_ids) < count:
            turn_count = min(max(count, _IDS_AT_ONCE), self.remaining)
            self._upcoming_ids = self.ids_at(self.cursor + self.cursor_step * np.arange(turn_count))
        ids = self._upcoming_ids[:count]
        self._upcoming_ids = self._upcoming_ids[count:]
        self.cursor += count * self.cursor_step
        return ids

    def _members_at(self, turns: Array) -> Array:
        """Map turns to members, one to one.

        The cipher permutes a range whose length is a power of two, so a result may be too large.
        Such a result is enciphered again until it fits ("cycle walking").
        """
        members = self._encipher(turns.astype(np.uint64))
        too_large = np.flatnonzero(members >= self.size)
        while len(too_large):
            retried = self._encipher(members[too_large])
            members[too_large] = retried
            too_large = too_large[retried >= self.size]
        return members.astype(np.int64)

    def _encipher(self, numbers: Array) -> Array:
        """Apply a Feistel network over the fewest bits that hold every turn.

        Each round XORs a hash of the low bits into the high bits, and swaps the two halves.
        """
        bits = (self.size - 1).bit_length()
        low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
        for key in self._cipher_keys:
            low = numbers & np.uint64((1 << bits // 2) - 1)
            high = (numbers >> low_bits) ^ (keyed_hash(low, key) >> (np.uint64(64) - high_bits))
            numbers = (low << high_bits) | high
        return numbers
