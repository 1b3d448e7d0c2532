"""Which live episode follows which, for windows that go on across the ends of episodes.

A streamed episode follows the one that came before it on its stream, if that one is live. Episodes
that were not streamed follow one another in the order in which they are stored. Only live episodes
count, so all handles at one version agree.
"""

from typing import NamedTuple

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array
from diskreplay.read.catalog import Catalog
from diskreplay.segment.timeslices import NOT_STREAMED


class EpisodeLinks(NamedTuple):
    """Where a window goes on after each episode. All arrays go by episode row.

    Attributes:
        catalog: The catalog, whose next change makes the links invalid.
        stop: Windows use the episode's steps up to this timestep.
        ahead: The number of usable steps in the episodes that follow, counted up to a limit.
        next_slice, next_first: The slice row and the timestep of the first of those steps.
            The slice row is -1 if there is none.
    """

    catalog: Catalog
    stop: Array
    ahead: Array
    next_slice: Array
    next_first: Array

    def windows(
        self, slice_rows: Array, timesteps: Array, length: int
    ) -> tuple[Array, Array, Array]:
        """Find the window of `length` steps that begins at each given step.

        Returns three arrays of the shape (steps, length): the slice rows, the timesteps, and
        whether the window enters another episode at that step.
        """
        slices = self.catalog.slices
        ranges = slices.episode, slices.stop, slices.next
        episodes = self.stop, self.next_slice, self.next_first
        return kernels.chase(ranges, episodes, slice_rows, timesteps, length)


def link_episodes(catalog: Catalog, stop: Array, allowed: Array, most_ahead: int) -> EpisodeLinks:
    """Link the live episodes. This takes a pass over all timeslices.

    Args:
        catalog: The table's catalog.
        stop: By episode row: the timestep up to which steps are usable.
        allowed: By episode row: whether the episode takes part. The others count as not live.
        most_ahead: The limit up to which `EpisodeLinks.ahead` counts.
    """
    slices, episodes, count = catalog.slices, catalog.episodes, len(stop)
    first = episodes.first[:count]
    first_slices = catalog.first_live_slices()
    first_slices = first_slices[allowed.take(slices.episode.take(first_slices))]
    live_rows = slices.episode.take(first_slices)

    # The arrays by episode row have one more entry, at the index -1. It stands for "no episode",
    # is not live, has no steps and follows itself.
    is_live = np.zeros(count + 1, bool)
    is_live[live_rows] = True
    successors = np.full(count + 1, -1)
    previous_ids = episodes.previous_id.take(live_rows)
    unstreamed = live_rows[previous_ids == NOT_STREAMED]
    successors[unstreamed[:-1]] = unstreamed[1:]
    predecessors = catalog.episode_ids.find(previous_ids)
    has_predecessor = is_live[predecessors]
    successors[predecessors[has_predecessor]] = live_rows[has_predecessor]

    # Link past the episodes that have no usable step. Each round doubles how many are skipped.
    lengths = np.append(np.maximum(stop - first, 0), 0)
    is_empty = is_live & (lengths == 0)
    for _ in range(count.bit_length() + 1):
        (before_empty,) = is_empty.take(successors).nonzero()
        if not len(before_empty):
            break
        successors[before_empty] = successors[successors[before_empty]]
    # An empty successor is left only where episodes follow in a circle, which takes forged records.
    successors[is_empty[successors]] = -1

    # Add up the steps ahead. `ahead` includes the episode `reached`, and each round adds what that
    # episode has counted so far, which doubles the number of episodes covered.
    ahead, reached = lengths[successors], successors.copy()
    for _ in range(most_ahead.bit_length()):
        (counting,) = ((ahead < most_ahead) & (reached >= 0)).nonzero()
        if not len(counting):
            break
        ahead[counting] += ahead[reached[counting]]
        reached[counting] = reached[reached[counting]]

    first_slice_of = np.full(count + 1, -1)
    first_slice_of[live_rows] = first_slices
    successors, ahead = successors[:-1], np.minimum(ahead[:-1], most_ahead)
    return EpisodeLinks(catalog, stop, ahead, first_slice_of[successors], first[successors])
