"""Counts the cache misses in each shard of one column, to tell when it is worth mapping."""

from collections.abc import Iterable, Iterator

import numpy as np

from diskreplay._util.arrays import Array

# A shard is first due once it has had a miss for every so many of its chunks. Until then, reading
# the chunks one by one has cost less than reading the whole shard in order would.
_CHUNKS_PER_FIRST_MISS = 16
_FEWEST_MISSES = 16
# After an attempt, it is due again once it has had a miss for each chunk, and at least this many.
_FEWEST_MISSES_TO_RETRY = 256
# While memory is short, a shard that was let go needs this many misses for each chunk.
_MISSES_PER_CHUNK_IN_SHORTAGE = 4
# The countdown of the chunks between two shards.
_NEVER = 1 << 62


class Countdowns:
    """The misses that each shard still needs to be *due*. A shard is a `range` of chunk numbers."""

    def __init__(self) -> None:
        # The sorted first and stop chunks of all shards, and a countdown for each stretch that they
        # delimit. The stretches with odd indexes are the shards. It is one value, so that an
        # interrupt cannot come between the two.
        self._state: tuple[Array, Array] = np.zeros(0, np.int64), np.full(1, _NEVER)

    def add(self, shards: Iterable[range]) -> None:
        """Begin to count the misses of these shards, which overlap no others."""
        if len(bounds := np.array([(shard.start, shard.stop) for shard in shards])):
            old_bounds, countdowns = self._state
            self._set(
                np.concatenate([old_bounds.reshape(-1, 2), bounds]),
                np.append(countdowns[1::2], _first_countdowns(bounds[:, 1] - bounds[:, 0])),
            )

    def remove(self, first: int, stop: int) -> None:
        """Forget the shards that begin with a chunk from `first` up to `stop`."""
        bounds, countdowns = self._state
        if len(bounds):
            is_kept = (bounds[::2] < first) | (bounds[::2] >= stop)
            self._set(bounds.reshape(-1, 2)[is_kept], countdowns[1::2][is_kept])

    def count(self, missed_chunks: Array) -> Iterator[range]:
        """Count these misses, and yield each of their shards that is due when its turn comes."""
        bounds, countdowns = self._state
        if not len(bounds):
            return
        stretches = bounds.searchsorted(missed_chunks, "right")
        np.subtract.at(countdowns, stretches, 1)
        for stretch in dict.fromkeys(stretches[countdowns.take(stretches) <= 0].tolist()):
            if countdowns.item(stretch) <= 0:
                yield range(bounds.item(stretch - 1), bounds.item(stretch))

    def restart(self, shard: range) -> None:
        """Note an attempt to map a shard, so that the next attempt is not soon."""
        bounds, countdowns = self._state
        stretch = bounds.searchsorted(shard.start, "right")
        countdowns[stretch] = max(len(shard), _FEWEST_MISSES_TO_RETRY)

    def restart_all(self, *, soon: bool) -> None:
        """Begin every countdown again: as for new shards if `soon`, and else as in a shortage."""
        bounds, countdowns = self._state
        sizes = bounds[1::2] - bounds[::2]
        countdowns[1::2] = (
            _first_countdowns(sizes) if soon else sizes * _MISSES_PER_CHUNK_IN_SHORTAGE
        )

    def _set(self, bounds: Array, shard_countdowns: Array) -> None:
        order = bounds[:, 0].argsort()
        countdowns = np.full(2 * len(order) + 1, _NEVER)
        countdowns[1::2] = shard_countdowns[order]
        self._state = bounds[order].ravel(), countdowns


def _first_countdowns(chunk_counts: Array) -> Array:
    return np.asarray(np.maximum(chunk_counts // _CHUNKS_PER_FIRST_MISS, _FEWEST_MISSES))
