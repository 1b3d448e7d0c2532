"""One pass over a fixed set of steps in random order, with no array as long as the set."""

import base64

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.read.drawable import DrawableSteps
from diskreplay.sampling.rank_shares import RankShare, mixed

_BLOCK = 1 << 14
_ROUNDS = 8

# The first id of each run of steps, and how many it has. They are a stride apart.
IdRanges = tuple[Array, Array]


def encode_id_ranges(runs: IdRanges) -> str:
    """For a saved state."""
    return base64.b64encode(np.array(runs, "<i8").tobytes()).decode()


def decode_id_ranges(text: str) -> IdRanges:
    """Raises one of `fields.MALFORMED` if `text` is not sound."""
    first_ids, counts = np.frombuffer(base64.b64decode(text), "<i8").reshape(2, -1)
    if (counts <= 0).any():
        raise ValueError("its epoch has an empty run of steps")
    return first_ids, counts


class Epoch:
    """The steps of `runs` that belong to a share, or all; with `most`, only so many of the oldest.

    It takes every `step`-th place of their order, from `cursor` on. Only the saved states of
    earlier releases have a `step` above 1, by which their ranks divided an epoch.
    """

    def __init__(
        self,
        runs: IdRanges,
        stride: int,
        generator: np.random.Generator,
        share: RankShare | None = None,
        *,
        most: int | None = None,
        step: int = 1,
    ) -> None:
        self.runs = first_ids, counts = runs
        self.cursor = 0
        self.step = step
        self._stride = stride
        self._share = share if share and share.world_size > 1 else None
        # Runs are of units, which are ids over the stride; or of the blocks that hold a share's.
        firsts, self._remainders = np.divmod(first_ids, stride)
        if self._share is not None:
            firsts, counts = self._share.block_runs(firsts, counts)
            # In one order, the ranks' batches would hold neighbouring steps.
            generator = np.random.default_rng([int(generator.integers(2**63)), self._share.rank])
        self.size = int(counts.sum() if most is None else min(counts.sum(), most))
        self._ends = counts.cumsum()
        self._shifts = firsts - (self._ends - counts)
        # A cipher over few bits is far from uniform, and a small table costs nothing.
        self._table = generator.permutation(self.size) if self.size <= _BLOCK else None
        self._keys = generator.integers(2**64, size=_ROUNDS, dtype=np.uint64)
        self._ahead = NO_INDEXES

    @property
    def left(self) -> int:
        """How many of its places this pass has still to take."""
        return len(range(self.cursor, self.size, self.step))

    def take_drawable(self, drawable: DrawableSteps, most: int) -> tuple[Array, Array]:
        """The timeslices and timesteps of the next steps that can still be drawn."""
        found = [(NO_INDEXES, NO_INDEXES)]
        while most and self.left:
            slice_rows, timesteps, is_drawable = drawable.find(self._take(most))
            found.append((slice_rows[is_drawable], timesteps[is_drawable]))
            most -= len(found[-1][0])
        slice_rows, timesteps = map(np.concatenate, zip(*found, strict=True))
        return slice_rows, timesteps

    def ids_at(self, places: Array) -> Array:
        """The ids at these places of the order."""
        ranks = self._permuted(places) if self._table is None else self._table[places]
        runs = self._ends.searchsorted(ranks, "right")
        units = self._shifts[runs] + ranks
        if self._share is not None:
            units = self._share.units_in(units)
        ids: Array = units * self._stride + self._remainders[runs]
        return ids

    def go_back_to(self, cursor: int) -> None:
        """Take the places from there on again."""
        self.cursor, self._ahead = cursor, NO_INDEXES

    def _take(self, most: int) -> Array:
        count = min(most, self.left)
        if len(self._ahead) < count:
            places = self.cursor + self.step * np.arange(min(max(count, _BLOCK), self.left))
            self._ahead = self.ids_at(places)
        ids, self._ahead = self._ahead[:count], self._ahead[count:]
        self.cursor += count * self.step
        return ids

    def _permuted(self, places: Array) -> Array:
        """Encipher again until the result is in range, which keeps the map one to one."""
        ranks = self._enciphered(places.astype(np.uint64))
        outside = np.flatnonzero(ranks >= self.size)
        while len(outside):
            ranks[outside] = again = self._enciphered(ranks[outside])
            outside = outside[again >= self.size]
        return ranks.astype(np.int64)

    def _enciphered(self, numbers: Array) -> Array:
        """A Feistel network over the fewest bits that hold every place."""
        bits = (self.size - 1).bit_length()
        low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
        for key in self._keys:
            low = numbers & np.uint64((1 << bits // 2) - 1)
            high = (numbers >> low_bits) ^ (mixed(low, key) >> (np.uint64(64) - high_bits))
            numbers = (low << high_bits) | high
        return numbers
