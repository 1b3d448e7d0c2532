"""Finds the timeslice of a timestep without following all of its episode's links."""

import numpy as np

from diskreplay._arrays import NO_INDEXES, Array
from diskreplay.read.catalog import Catalog

# It is sorted anew once this share of the timeslices has come since, and at least `_FEW`.
_UNSORTED_SHARE = 1 / 16
_FEW = 32


class SliceFinder:
    """The timeslices so far, sorted by episode and time. The newest are reached by their links.

    A *key* counts timesteps over all episodes: those of an episode begin at its `_bases`.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._revision = -1
        self._rows = self._keys = self._bases = self._last_keys = NO_INDEXES

    def near(self, slice_rows: Array, timesteps: Array) -> Array:
        """For a live timestep of each timeslice's episode: one that is few links away from it."""
        catalog, slices = self._catalog, self._catalog.slices
        if slices.count - catalog.episodes.count <= _FEW:
            return slice_rows
        cut = catalog.truncation_since(self._revision)
        if (cut and cut.slice_row < len(self._rows)) or slices.count - len(self._rows) > max(
            _FEW, _UNSORTED_SHARE * slices.count
        ):
            self._sort()
        episode_rows = slices.episode.take(slice_rows)
        keys = self._bases.take(episode_rows, mode="clip") + timesteps
        np.minimum(keys, self._last_keys.take(episode_rows, mode="clip"), out=keys)
        found = self._rows.take(self._keys.searchsorted(keys, "right") - 1)
        return np.where(slices.episode.take(found) == episode_rows, found, slice_rows)

    def _sort(self) -> None:
        slices, episodes = self._catalog.slices, self._catalog.episodes
        stops, owners = episodes.stop[: episodes.count], slices.episode[: slices.count]
        last_keys, rows = stops.cumsum() - 1, owners.argsort(kind="stable")
        bases = last_keys + 1 - stops
        keys = bases.take(owners.take(rows)) + slices.first.take(rows)
        # In one statement, which no interrupt can split.
        self._rows, self._keys, self._bases, self._last_keys, self._revision = (
            rows, keys, bases, last_keys, self._catalog.revision,
        )  # fmt: skip
