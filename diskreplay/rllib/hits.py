"""How often each item was drawn before it was evicted."""

import numpy as np

from diskreplay._arrays import NO_INDEXES, Array, grown
from diskreplay.read.catalog import Catalog
from diskreplay.rllib.summary import Summary

_GONE = -1


class Hits:
    """Counts this handle's draws, by the rows of a catalog's episodes."""

    def __init__(self) -> None:
        self.evicted = Summary("evicted_hit")
        self._catalog = Catalog()
        self._revision = 0
        self._rows = 0
        self._counts = NO_INDEXES
        self._evicted_before: int | None = None

    def drawn(self, rows: Array) -> None:
        """Count a draw of each."""
        np.add.at(self._counts, rows, 1)

    def follow(self, catalog: Catalog, evicted: int) -> None:
        """Push the counts of newly evicted items. `evicted` is how many there have ever been."""
        if self._evicted_before is None:
            self._evicted_before = evicted
        count = catalog.episodes.count
        if catalog is not self._catalog:
            self._move_to(catalog)
        elif catalog.revision != self._revision:
            self._counts = grown(self._counts, count)
            changed = catalog.changed_since(self._revision)
            rows = np.arange(count) if changed is None else catalog.slices.episode[changed]
            gone = rows[(catalog.episodes.first[rows] > 0) & (self._counts[rows] != _GONE)]
            self.evicted.push(self._counts[gone])
            self._counts[gone] = _GONE
        self._catalog, self._revision, self._rows = catalog, catalog.revision, count
        # Some items come and go between two looks.
        if (unseen := evicted - self._evicted_before - self.evicted.count) > 0:
            self.evicted.push(np.broadcast_to(0, unseen))

    def _move_to(self, catalog: Catalog) -> None:
        (old,) = (self._counts[: self._rows] != _GONE).nonzero()
        new = catalog.find_episodes(self._catalog.episodes.id[old])
        counts = np.where(catalog.episodes.first[: catalog.episodes.count] > 0, _GONE, 0)
        counts[new[new >= 0]] = self._counts[old[new >= 0]]
        self.evicted.push(self._counts[old[new < 0]])
        self._counts = counts
