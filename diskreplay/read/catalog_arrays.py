"""The arrays of a catalog: a row for each timeslice, and a row for each episode."""

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, grown


class _Arrays:
    """Arrays of one length with room to spare, of which `count` rows are in use."""

    def __init__(self) -> None:
        self.count = 0

    def extend(self, more: int) -> Array:
        """Add rows, and return their indexes."""
        for name, array in vars(self).items():
            if name != "count":
                setattr(self, name, grown(array, self.count + more))
        self.count += more
        return np.arange(self.count - more, self.count)


class SliceArrays(_Arrays):
    """A row for each timeslice, which holds the timesteps from `first` up to `stop`."""

    def __init__(self) -> None:
        super().__init__()
        self.episode = self.first = self.stop = self.position = NO_INDEXES
        # The address and the id that timestep 0 would have: 1026, if timestep 3 is at 1029.
        self.address0 = self.id0 = NO_INDEXES
        # The address of the observation that the last step led to; 0 if it is not known.
        self.next_obs_address = NO_INDEXES
        self.slice_address = self.cost = NO_INDEXES
        # The episode's neighbouring timeslices; -1 if there is none.
        self.previous = self.next = NO_INDEXES
        self.has_next_obs = self.jumps = np.zeros(0, bool)


class EpisodeArrays(_Arrays):
    """A row for each episode, whose live timesteps are those from `first` up to `stop`."""

    def __init__(self) -> None:
        super().__init__()
        self.id = self.first = self.stop = self.last_slice = NO_INDEXES
        # As a record's `previous_episode`.
        self.previous = NO_INDEXES
        self.end: Array = np.zeros(0, np.uint8)
        self.reward_sum: Array = np.zeros(0)
