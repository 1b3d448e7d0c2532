"""One pass over a fixed set of steps in random order, with no array as long as the set."""

import numpy as np

from diskreplay._arrays import NO_INDEXES, Array
from diskreplay.read.drawable import Drawable

_BLOCK = 1 << 14
_ROUNDS = 8
_MIXERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


class Epoch:
    """Takes every `step`-th place of the order, from `cursor` on.

    The steps are runs of `counts` ids, `stride` apart, from each of `first_ids`.
    """

    def __init__(
        self,
        runs: tuple[Array, Array],
        stride: int,
        generator: np.random.Generator,
        *,
        cursor: int,
        step: int,
    ) -> None:
        self.runs = first_ids, counts = runs
        self.size = int(counts.sum())
        self.cursor = cursor
        self._step = step
        self._stride = stride
        self._ends = counts.cumsum()
        self._id0 = first_ids - (self._ends - counts) * stride
        # A cipher over few bits is far from uniform, and a small table costs nothing.
        self._table = generator.permutation(self.size) if self.size <= _BLOCK else None
        self._keys = generator.integers(2**64, size=_ROUNDS, dtype=np.uint64)
        self._ahead = NO_INDEXES

    @property
    def left(self) -> int:
        """How many of its places this pass has still to take."""
        return len(range(self.cursor, self.size, self._step))

    def take_drawable(self, drawable: Drawable, most: int) -> tuple[Array, Array]:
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
        ids: Array = self._id0[self._ends.searchsorted(ranks, "right")] + ranks * self._stride
        return ids

    def go_back_to(self, cursor: int) -> None:
        """Take the places from there on again."""
        self.cursor, self._ahead = cursor, NO_INDEXES

    def _take(self, most: int) -> Array:
        count = min(most, self.left)
        if len(self._ahead) < count:
            places = self.cursor + self._step * np.arange(min(max(count, _BLOCK), self.left))
            self._ahead = self.ids_at(places)
        ids, self._ahead = self._ahead[:count], self._ahead[count:]
        self.cursor += count * self._step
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
            noise = (low + key) * _MIXERS[0]
            noise = (noise ^ (noise >> np.uint64(32))) * _MIXERS[1]
            high = (numbers >> low_bits) ^ (noise >> (np.uint64(64) - high_bits))
            numbers = (low << high_bits) | high
        return numbers
