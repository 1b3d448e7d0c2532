"""The arrays of a catalog: a row for each timeslice, and a row for each episode.

A *slice row* is an index into `SliceArrays`, and an *episode row* an index into `EpisodeArrays`.
Both count from 0 in the order of appending. They are private to one handle, unlike step ids and
episode ids, which are stored and mean the same everywhere. A *timestep* counts the steps of one
episode from 0, evicted ones included. A slice row and a timestep together name a step.

In this example the episodes 7 and 8 took turns, and the first two steps of episode 7 are evicted.
All steps are in one segment, whose addresses begin at 1024.

    slice row   episode  first  stop  position  address0  id0  previous  next
        0          0       0     3       0        1024     0      -1       2
        1          1       0     2       3        1027     3      -1      -1
        2          0       3     5       5        1026     2       0      -1

    episode row   id  first  stop  last_slice
        0          7    2     5        2
        1          8    0     2        1

The fourth step of episode 7 has the timestep 3, the episode row 0 and the slice row 2. Its id is
`id0 + 3 = 5`, its address `address0 + 3 = 1029`, and its position `position + (3 - first) = 5`.
`catalog.py` explains positions, and `row_reader.py` addresses.
"""

from typing import Self

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, grown


class _GrowingArrays:
    """Parallel arrays, of which the first `count` rows are in use. The rest is room to grow.

    Every attribute of a subclass must be such an array. `extend` may replace the arrays, so do not
    keep a reference to one across a change of the catalog.
    """

    def __init__(self) -> None:
        self.count = 0

    def extend(self, more: int) -> Array:
        """Add `more` rows for the caller to fill, and return their indexes."""
        for name, array in vars(self).items():
            if name != "count" and len(array) < self.count + more:
                setattr(self, name, grown(array, self.count + more))
        self.count += more
        return np.arange(self.count - more, self.count)

    def _selected(self, rows: Array | slice, count: int) -> Self:
        """Return these rows of all arrays, of which the first `count` are in use."""
        selected = type(self)()
        for name, array in vars(self).items():
            setattr(selected, name, count if name == "count" else array[rows])
        return selected


class SliceArrays(_GrowingArrays):
    """A row for each timeslice. Within a timeslice, ids and addresses are consecutive.

    Attributes:
        episode: The episode row of the timeslice's episode.
        first, stop: The timeslice holds the timesteps from `first` up to `stop`. Eviction does not
            change these; it raises `EpisodeArrays.first`.
        position: The position of the first step. In a stage with several lanes it is the stage's
            first position plus the first step's cell; see `lane_positions.py`.
        address0, id0: The address and the id that timestep 0 would have, so that adding a timestep
            gives the step's own.
        next_obs_address: The address of the observation that the last step led to; 0 if unknown.
        slice_address: The address of the timeslice's own row, which holds the episode's meta and,
            if `has_next_obs`, the observation that the last step led to.
        cost: What an item counts against the capacity; 0 in a table of ordinary episodes.
        previous, next: The slice rows of the episode's neighbouring timeslices, or -1.
        has_next_obs: Whether the row at `slice_address` holds an observation.
        is_discontinuous: Whether the first step's `obs` differs from the `next_obs` of the step
            before it. Records store this as `jumps`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.episode = self.first = self.stop = self.position = NO_INDEXES
        self.address0 = self.id0 = self.next_obs_address = self.slice_address = NO_INDEXES
        self.cost = self.previous = self.next = NO_INDEXES
        self.has_next_obs = self.is_discontinuous = np.zeros(0, bool)

    def from_step(self, row: int, timestep: int, new_episode_rows: Array) -> "SliceArrays":
        """The timeslices from this step on, whose rows and positions count from 0 again.

        `new_episode_rows` goes by old episode row. The result takes over the memory of this object.
        """
        kept = self._selected(slice(row, None), self.count - row)
        kept.position[0] += timestep - kept.first[0]
        kept.first[0] = timestep
        kept.position -= kept.position.item(0)
        kept.episode[: kept.count] = new_episode_rows.take(kept.episode[: kept.count])
        for links in (kept.previous, kept.next):
            np.maximum(links - row, -1, out=links)
        return kept


class EpisodeArrays(_GrowingArrays):
    """A row for each episode. It stays until a trim, even if all of its steps are dead.

    Attributes:
        id: The episode's permanent id.
        first, stop: The live timesteps are those from `first` up to `stop`.
        last_slice: The slice row of the episode's newest timeslice, or -1 if it has none.
        previous_id: The id of the episode that came before on the same stream, or else
            `timeslices.FIRST_ON_STREAM` or `timeslices.NOT_STREAMED`.
        end: `timeslices.OPEN`, `FINISHED` or `TERMINATED`.
        reward_sum: The sum of the episode's rewards so far, evicted ones included.
    """

    def __init__(self) -> None:
        super().__init__()
        self.id = self.first = self.stop = self.last_slice = self.previous_id = NO_INDEXES
        self.end: Array = np.zeros(0, np.uint8)
        self.reward_sum: Array = np.zeros(0)

    def from_slice(self, slice_row: int) -> tuple["EpisodeArrays", Array]:
        """A copy of the episodes with a timeslice from this row on; and each old row's new one."""
        is_kept = self.last_slice[: self.count] >= slice_row
        (rows,) = is_kept.nonzero()
        kept = self._selected(rows, len(rows))
        kept.last_slice -= slice_row
        return kept, is_kept.cumsum() - 1
