"""The stage: single steps in the order of adding, until they are regrouped into timeslices.

`add_step` and `add_vector_step` only copy a step to the stage's next row, which is cheap. Streams
take turns there, but a timeslice needs consecutive step ids. So each stream gets a *lane*: a range
of ids that is set aside for it. A step takes the next id in its stream's lane, and that id less the
stage's first id is the step's *cell*. With lanes of length 4:

    row      0  1  2  3  4
    stream   a  b  a  b  a
    lane     0  1  0  1  0
    cell     0  4  1  5  2      a has the cells 0 to 3, and b those from 4 to 7

If the stage's first id is 100, stream a has the steps 100 to 102, and b has 104 and 105. The ids of
cells that stay empty, here 103, are never used. A step's id is thus fixed when it is added, and
does not depend on when, or whether, the step is read.

When a step does not fit, the writer *closes* the stage: it cuts the rows into timeslices
(`cutting.py`), moves those to the buffer, and opens a new stage.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.memtable.buffer import RowArrays
from diskreplay.memtable.tails import Tails
from diskreplay.segment.schema import Schema
from diskreplay.storage.id_ranges import IdRanges

# The keys of two more arrays in `Stage.rows`, which hold each row's lane and stream.
LANE, STREAM = "/lane", "/stream"
# The keys of the arrays in `Stage.endings`.
ENDED_ROW, NEXT_META = "/row", "/next_meta"
NO_ENDINGS = RowArrays({ENDED_ROW: np.empty(0, np.int64), NEXT_META: np.empty(0, object)}, 0, 0)

# The lane length of a table's first stage, and the least that later stages shrink it to.
_FIRST_LANE_LENGTH = 1024
_SHORTEST_LANE = 16
# The limit on the cells of a stage with several lanes. A reader needs 4 bytes for each cell.
MOST_CELLS = 1 << 23
# Lanes are kept so short that this many fit into `MOST_CELLS`, since more streams may turn up.
_FEWEST_LANES = 64
# An empty cell is an id that is never used. Where one stream is much faster than the others, this
# limits a lane's length to a multiple of the mean number of steps in a lane.
_MOST_CELLS_PER_STEP = 8


@dataclass(slots=True)
class LaneGroup:
    """Neighbouring lanes that fill together: one stream's, or those of a vector environment.

    Attributes:
        first_lane: The number of the group's first lane.
        width: The number of lanes, which is that of the streams.
        step_count: How many adds were made to the group. No lane has more steps than this, but a
            lane has fewer if its environment skipped some vector steps.
    """

    first_lane: int
    width: int
    step_count: int = 0


@dataclass(eq=False)
class LaneGrid:
    """Which ids a stage gives out, and how they are divided into lanes.

    Step k of lane n has the cell `n * lane_length + k`.

    The counters here are the only part of a stage that changes in place. An add works on a draft of
    the writer's state, which shares this object, so an add that is interrupted may leave a step
    counted that has no row. That is harmless: the counters are only upper bounds, and a step's cell
    follows from the rows before it. `take_ids` notices such an add, and counts the rows again.

    Attributes:
        schema: The table's columns.
        first_step_id: The id of cell 0.
        first_episode_id: The id of the first episode that begins in this stage. Later episodes
            get the following ids, in the order of their first rows.
        deleted: The episodes that were deleted before the stage was opened. None of its steps
            belongs to one of them.
        has_next_obs: Whether the rows came with `next_obs`. All rows of a stage agree in this.
        is_vector: Whether the rows came from `add_vector_step`. All rows agree in this too.
        lane_length: The number of cells in a lane. A stage's only lane may outgrow it.
        lane_count: The number of lanes that were given out so far.
        groups: The lane groups, by the number of their first stream.
        next_ids: By lane, the id of its next step, as of the stage's first `rows_with_ids` rows.
    """

    schema: Schema
    first_step_id: int
    first_episode_id: int
    deleted: IdRanges
    has_next_obs: bool
    is_vector: bool
    lane_length: int
    lane_count: int = 0
    groups: dict[int, LaneGroup] = field(default_factory=dict)
    next_ids: Array = field(default_factory=NO_INDEXES.copy)
    rows_with_ids: int = 0

    def count_step(self, first_stream: int, width: int) -> LaneGroup | None:
        """Count one step for each of the `width` streams from `first_stream` on.

        Returns their lane group, which is made on their first step. Returns None, and counts
        nothing, if the step needs a new stage: the lanes are full, there is no room for more lanes,
        or the group had another width before.
        """
        group = self.groups.get(first_stream)
        if group is None:
            first_lane = self.lane_count
            if first_lane and not self._has_room_for(width):  # The first group always fits.
                return None
            self.lane_count += width
            group = self.groups[first_stream] = LaneGroup(first_lane, width)
        elif group.width != width or (group.step_count >= self.lane_length and self.lane_count > 1):
            return None
        group.step_count += 1
        return group

    def take_ids(self, rows: RowArrays, count: int, lanes: int | Array) -> Any:
        """Return the ids of the stage's last `count` rows, which lie in these distinct lanes."""
        start = rows.count - count
        is_current = self.rows_with_ids == start and len(self.next_ids) >= self.lane_count
        self.rows_with_ids = -1  # This stays if the call is interrupted.
        if not is_current:
            # Spare lanes keep a stage of many streams from counting again for each new one.
            sizes = np.bincount(rows.arrays[LANE][:start], minlength=2 * self.lane_count)
            self.next_ids = self.first_step_id + self.lane_length * np.arange(len(sizes)) + sizes
        ids = self.next_ids[lanes]
        self.next_ids[lanes] = ids + 1
        self.rows_with_ids = rows.count
        return ids

    def copy(self) -> "LaneGrid":
        """Return a copy with its own counters, for when a signal handler adds during an add."""
        groups = {first_stream: replace(group) for first_stream, group in self.groups.items()}
        return replace(self, groups=groups, next_ids=self.next_ids.copy())

    def most_steps(self) -> int:
        """Return an upper bound on the number of steps in any one lane."""
        return max((group.step_count for group in self.groups.values()), default=0)

    def _has_room_for(self, more_lanes: int) -> bool:
        """Whether this many lanes can be added after the present ones."""
        # An only lane that has outgrown its length has used the cells of the next lane.
        has_outgrown = self.lane_count == 1 and self.most_steps() > self.lane_length
        return not has_outgrown and (self.lane_count + more_lanes) * self.lane_length <= MOST_CELLS


class Stage(NamedTuple):
    """A snapshot of the steps that are not yet in a buffer.

    Attributes:
        grid: The ids and lanes. All snapshots of one stage have the same grid object.
        rows: The steps in the order of adding. There is an array for each column, for each leaf of
            `next_obs` if the rows have it, and for `LANE` and `STREAM`.
        endings: The *explicit endings*: the ends of episodes that a call such as `end_episode`
            gave, rather than a row's flag, in the order of the calls. Under `ENDED_ROW` is the
            stream's last row at the time of the call. Under `NEXT_META` is the JSON meta of the
            stream's next episode, or None if the call gave none.
        tails: Where each stream stood before its first row in this stage.
    """

    grid: LaneGrid
    rows: RowArrays
    endings: RowArrays
    tails: Tails


def next_lane_length(last_grid: LaneGrid | None, width: int) -> int:
    """Choose the lane length of a new stage whose first add has `width` streams.

    Short lanes close the stage often, and long lanes waste ids. So the aim is twice the steps of
    the last stage's fullest lane, but the length at most halves from one stage to the next, unless
    `MOST_CELLS` demands it. `last_grid` is None for a first stage.
    """
    length = _FIRST_LANE_LENGTH if last_grid is None else last_grid.lane_length
    if last_grid is not None and last_grid.groups:
        mean_steps = (
            sum(group.step_count * group.width for group in last_grid.groups.values())
            // last_grid.lane_count
        )
        wanted_length = min(2 * last_grid.most_steps(), _MOST_CELLS_PER_STEP * mean_steps)
        length = max(wanted_length, length // 2, _SHORTEST_LANE)
    return max(min(length, MOST_CELLS // max(width, _FEWEST_LANES)), 1)
