"""Which of many consecutive ranges holds a number, in constant time."""

import numpy as np

from diskreplay._arrays import Array, grown

_ONE = np.uint64(1)
# For each place in a word, the bits up to and including it.
_UP_TO = ~np.uint64(0) >> np.arange(63, -1, -1, dtype=np.uint64)


class Marks:
    """A bit for each number, set where a range begins, and the count of set bits before each word.

    Ranges that begin at 0, 3 and 5 set the bits 100101. Up to the number 4, two of them are set, so
    4 is in the second range. A binary search over a million ranges would miss the processor's
    cache ten times for each number.
    """

    def __init__(self) -> None:
        self._bits: Array = np.zeros(1, np.uint64)
        self._before: Array = np.full(1, -1)
        self._count = self._last_word = 0

    def follow(self, starts: Array, count: int, end: int) -> None:
        """Mark the first `count` of the rising `starts`, whose last range stops at `end`."""
        old, last = self._last_word, end >> 6
        if (count, last) == (self._count, old):
            return
        self._bits, self._before = grown(self._bits, last + 1), grown(self._before, last + 1)
        new = starts[self._count : count]
        np.bitwise_or.at(self._bits, new >> 6, _ONE << (new & 63).astype(np.uint64))
        counts = np.bitwise_count(self._bits[old:last]).cumsum(dtype=np.int64)
        self._before[old + 1 : last + 1] = self._before[old] + counts
        self._count, self._last_word = count, last

    def forget_from(self, place: int, start: int) -> None:
        """Drop the ranges from this place on, the first of which begins at `start`."""
        if (word := start >> 6) <= self._last_word:
            self._bits[word] &= _UP_TO[start & 63] >> _ONE
            self._bits[word + 1 : self._last_word + 1] = 0
            self._count, self._last_word = min(place, self._count), word

    def find(self, numbers: Array) -> Array:
        """The place in `starts` of the range that holds each number."""
        words = numbers >> 6
        bits = self._bits.take(words)
        bits &= _UP_TO.take(numbers & 63)
        found: Array = self._before.take(words) + np.bitwise_count(bits)
        return found
