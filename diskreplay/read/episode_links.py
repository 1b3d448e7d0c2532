"""Which live episode follows which, for windows that go on across episodes.

A streamed episode follows the one that came before it on its stream, if that is live. The others
follow one another in the order in which they are stored. Only live episodes count, so all handles
at one version agree.
"""

from typing import NamedTuple

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array
from diskreplay.read.catalog import Catalog
from diskreplay.segment.timeslices import NOT_STREAMED


class EpisodeLinks(NamedTuple):
    """By episode row. Steps are usable up to `stop`, and `ahead` more follow, up to a limit.

    The next of those has the timestep `next_first`, in the timeslice `next_slice`.
    """

    catalog: Catalog
    stop: Array
    ahead: Array
    next_slice: Array
    next_first: Array

    def windows(
        self, slice_rows: Array, timesteps: Array, length: int
    ) -> tuple[Array, Array, Array]:
        """The timeslices and timesteps from each step on, and where another episode begins."""
        slices, episodes = self.catalog.slices, (self.stop, self.next_slice, self.next_first)
        ranges = slices.episode, slices.stop, slices.next
        return kernels.chase(ranges, episodes, slice_rows, timesteps, length)


def link_episodes(catalog: Catalog, stop: Array, allowed: Array, most_ahead: int) -> EpisodeLinks:
    """Among the `allowed` episodes, whose steps are usable up to `stop`.

    It takes a pass over the timeslices.
    """
    slices, episodes, count = catalog.slices, catalog.episodes, len(stop)
    first, first_slices = episodes.first[:count], catalog.first_live_slices()
    first_slices = first_slices[allowed.take(slices.episode.take(first_slices))]
    live = slices.episode.take(first_slices)
    # Each array has one more entry, at -1, which stands for no episode and follows itself.
    following, is_live = np.full(count + 1, -1), np.zeros(count + 1, bool)
    is_live[live], previous = True, episodes.previous.take(live)
    whole, before = live[previous == NOT_STREAMED], catalog.episode_ids.find(previous)
    following[whole[:-1]] = whole[1:]
    following[before[is_live[before]]] = live[is_live[before]]

    lengths = np.append(np.maximum(stop - first, 0), 0)
    is_empty = is_live & (lengths == 0)
    for _ in range(count.bit_length() + 1):
        if not len(skipping := is_empty.take(following).nonzero()[0]):
            break
        following[skipping] = following[following[skipping]]
    following[is_empty[following]] = -1  # Only forged episodes can follow in a circle.

    # Each round doubles the episodes that have been counted.
    ahead, reached = lengths[following], following.copy()
    for _ in range(most_ahead.bit_length()):
        if not len(short := ((ahead < most_ahead) & (reached >= 0)).nonzero()[0]):
            break
        ahead[short], reached[short] = ahead[short] + ahead[reached[short]], reached[reached[short]]
    starts = np.full(count + 1, -1)
    starts[live], following = first_slices, following[:-1]
    return EpisodeLinks(
        catalog, stop, np.minimum(ahead[:-1], most_ahead), starts[following], first[following]
    )
