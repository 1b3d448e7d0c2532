"""A sorted index that finds the timeslice of any timestep in an episode.

A goal can be far ahead of its step, and a streamed episode can have very many timeslices. Following
the links from one timeslice to the next would be slow, so `kernels.draw_goals` searches this index
first, and follows links only from the timeslice that it finds. The index may therefore lack the
newest timeslices, and need not be rebuilt for each add.
"""

from typing import NamedTuple

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.read.catalog import Catalog

# Rebuild the sorted index when it lacks over this share of the timeslices, and over `_FEW_SLICES`.
_UNSORTED_SHARE = 1 / 16
# Following this many links is cheap enough without an index.
_FEW_SLICES = 32


class SliceOrder(NamedTuple):
    """Timeslices, sorted by episode row and then by time.

    Laying all episodes end to end gives each step a *key*. With episodes of 5 and 2 steps, the
    `bases` are [0, 5], the `last_keys` are [4, 6], and timestep 1 of the second has the key 6.

    Attributes:
        keys: The key of each timeslice's first step. They are sorted.
        slice_rows: The slice row for each of `keys`.
        bases: By episode row: the key of timestep 0.
        last_keys: By episode row: the key of the last step that the episode had when sorted.
    """

    keys: Array = NO_INDEXES
    slice_rows: Array = NO_INDEXES
    bases: Array = NO_INDEXES
    last_keys: Array = NO_INDEXES


_EMPTY_ORDER = SliceOrder()


class TimestepIndex:
    """Keeps a `SliceOrder` of most of a catalog's timeslices."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        # The catalog's revision at the time of sorting. One attribute holds both, so that an
        # interrupt cannot separate them.
        self._order_and_revision = _EMPTY_ORDER, -1

    def order(self) -> SliceOrder:
        """The index, which is rebuilt first if it lacks too much or lists truncated timeslices.

        It is empty while there are hardly more timeslices than episodes.
        """
        catalog, slice_count = self._catalog, self._catalog.slices.count
        if slice_count - catalog.episodes.count <= _FEW_SLICES:
            return _EMPTY_ORDER
        order, revision = self._order_and_revision
        sorted_count = len(order.keys)
        truncation = catalog.truncation_since(revision)
        is_wrong = truncation is not None and truncation.slice_row < sorted_count
        if is_wrong or slice_count - sorted_count > max(_FEW_SLICES, _UNSORTED_SHARE * slice_count):
            order = _sort_slices(catalog)
            self._order_and_revision = order, catalog.revision
        return order


def _sort_slices(catalog: Catalog) -> SliceOrder:
    """Build the index of all timeslices in the catalog."""
    slices, episodes = catalog.slices, catalog.episodes
    lengths, episode_rows = episodes.stop[: episodes.count], slices.episode[: slices.count]
    last_keys = lengths.cumsum() - 1
    bases = last_keys + 1 - lengths
    # An episode's timeslices are in the order of time already, and a stable sort keeps that.
    slice_rows = episode_rows.argsort(kind="stable")
    keys = bases.take(episode_rows.take(slice_rows)) + slices.first.take(slice_rows)
    return SliceOrder(keys, slice_rows, bases, last_keys)
