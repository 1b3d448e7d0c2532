"""Returns-to-go, computed once for each finished episode, when it is first drawn."""

import numpy as np

from diskreplay._arrays import NO_INDEXES, Array, distinct, grown, spread
from diskreplay.read.catalog import Catalog
from diskreplay.read.rows import Reader
from diskreplay.segment.schema import REWARDS, Schema

_NOT_COMPUTED = np.iinfo(np.int64).max
_STEPS_AT_ONCE = 1 << 18


class ReturnsToGo:
    """The returns of the episodes of one catalog. It starts anew when it is shown another."""

    def __init__(self, schema: Schema, gamma: float) -> None:
        self._rewards = schema.leaves(REWARDS)
        layout = schema.columns[self._rewards[0]].layout
        self._gamma = gamma
        self._catalog: Catalog | None = None
        self._values = np.zeros((0, *layout.shape), np.promote_types(layout.dtype, np.float32))
        self._count = 0
        # For each episode: add t to it for the place of a step's value.
        self._places = NO_INDEXES

    def at(self, catalog: Catalog, reader: Reader, episodes: Array, timesteps: Array) -> Array:
        """The returns at a row of live `timesteps` for each of the finished `episodes`."""
        if catalog is not self._catalog:
            self._places, self._count, self._catalog = NO_INDEXES, 0, catalog
        self._places = grown(self._places, catalog.episodes.count, _NOT_COMPUTED)
        places = self._places.take(episodes)
        if np.count_nonzero(places == _NOT_COMPUTED):
            new = distinct(episodes[places == _NOT_COMPUTED])
            ends = (catalog.episodes.stop[new] - catalog.episodes.first[new]).cumsum()
            for part in np.split(new, np.flatnonzero(np.diff(ends // _STEPS_AT_ONCE)) + 1):
                self._compute(catalog, reader, part)
            places = self._places.take(episodes)
        return self._values.take(places[:, None] + timesteps, axis=0)

    def _compute(self, catalog: Catalog, reader: Reader, episodes: Array) -> None:
        first = catalog.episodes.first[episodes]
        lengths = catalog.episodes.stop[episodes] - first
        addresses = catalog.live_addresses(catalog.live_slices_of(episodes))
        (rewards,) = reader.read(self._rewards, addresses)
        start, stop = self._count, self._count + len(rewards)
        self._values = grown(self._values, stop)
        self._values[start:stop] = _discounted_sums(rewards, lengths, self._gamma)
        self._count = stop
        self._places[episodes] = start + lengths.cumsum() - lengths - first


def _discounted_sums(rewards: Array, lengths: Array, gamma: float) -> Array:
    """Each pass doubles the steps that a sum covers.

    Unlike differences of one running sum, this lets no episode's size or NaN reach another.
    """
    sums = rewards.astype(np.float64)
    steps_left = spread(lengths, lengths, -1).reshape(-1, *[1] * (rewards.ndim - 1))
    reach = 1
    with np.errstate(all="ignore"):
        while reach < lengths.max() and gamma > 0:
            sums[:-reach] += np.where(steps_left[:-reach] > reach, gamma**reach * sums[reach:], 0)
            reach *= 2
    return sums
