"""Shortcuts to the timeslice of a timestep, so that few of its episode's links are followed."""

from typing import NamedTuple

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.read.catalog import Catalog

# They are made anew once this share of the timeslices has come since, and at least `_FEW`.
_UNSORTED_SHARE = 1 / 16
_FEW = 32


class SliceOrder(NamedTuple):
    """Timeslices, sorted by the *keys* of their first steps, which count over all episodes.

    An episode has the keys from its `bases` to its `last_keys`. What came later is not among them.
    """

    keys: Array = NO_INDEXES
    slice_rows: Array = NO_INDEXES
    bases: Array = NO_INDEXES
    last_keys: Array = NO_INDEXES


class TimestepIndex:
    """Keeps an `SliceOrder` of most of a catalog's timeslices."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._made = SliceOrder(), -1

    def order(self) -> SliceOrder:
        """It is empty while episodes have hardly more than a timeslice each."""
        catalog, count = self._catalog, self._catalog.slices.count
        if count - catalog.episodes.count <= _FEW:
            return _NO_ORDER
        order, revision = self._made
        cut, known = catalog.truncation_since(revision), len(order.keys)
        if (cut and cut.slice_row < known) or count - known > max(_FEW, _UNSORTED_SHARE * count):
            self._made = _sorted(catalog), catalog.revision
        return self._made[0]


_NO_ORDER = SliceOrder()


def _sorted(catalog: Catalog) -> SliceOrder:
    slices, episodes = catalog.slices, catalog.episodes
    stops, owners = episodes.stop[: episodes.count], slices.episode[: slices.count]
    last_keys, rows = stops.cumsum() - 1, owners.argsort(kind="stable")
    bases = last_keys + 1 - stops
    return SliceOrder(
        bases.take(owners.take(rows)) + slices.first.take(rows), rows, bases, last_keys
    )
