"""Single steps, in the order in which they were added, until they are regrouped by episode.

Streams take turns, but a timeslice needs consecutive ids. So each stream gets a *lane* of ids, and
a step's *cell*, its id less the stage's first, is known as soon as it is added. With lanes of 4:

    row      0  1  2  3  4
    stream   a  b  a  b  a
    cell     0  4  1  5  2      a has the cells 0 to 3, and b those from 4 to 7

Ids and timeslices therefore do not depend on when, or whether, the steps are read.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from diskreplay.memtable.buffer import RowArrays
from diskreplay.memtable.tails import Tails
from diskreplay.segment.schema import Schema
from diskreplay.storage.id_ranges import IdRanges

# The arrays that a stage has besides the columns and their next observations.
LANE, STREAM = "/lane", "/stream"

_FIRST_LANE_LENGTH = 1024
_SHORTEST_LANE = 16
# A reader takes 4 bytes for each.
MOST_CELLS = 1 << 23
_FEWEST_LANES = 64
# Cells that stay empty are ids that are never used. This bounds them where streams differ in speed.
_MOST_CELLS_PER_STEP = 8


@dataclass(slots=True)
class LaneGroup:
    """The lanes of one stream, or of the streams of a vector environment."""

    first_lane: int
    width: int
    # No lane has more steps than this.
    step_count: int = 0


@dataclass(eq=False)
class LaneGrid:
    """A stage's ids and lanes. Drafts share it, so after an interrupted add it may overcount."""

    schema: Schema
    first_step_id: int
    first_episode_id: int
    # None of its steps belongs to one of these episodes.
    deleted: IdRanges
    has_next_obs: bool
    is_vector: bool
    lane_length: int
    lane_count: int = 0
    # By their first stream.
    groups: dict[int, LaneGroup] = field(default_factory=dict)

    def count_step(self, first_stream: int, width: int) -> LaneGroup | None:
        """Count a step of each of these streams. None if they do not fit."""
        group = self.groups.get(first_stream)
        if group is None:
            first_lane = self.lane_count
            if first_lane and not self._has_room_for(width):
                return None
            self.lane_count += width
            group = self.groups[first_stream] = LaneGroup(first_lane, width)
        elif group.width != width or (group.step_count >= self.lane_length and self.lane_count > 1):
            return None
        group.step_count += 1
        return group

    def copy(self) -> "LaneGrid":
        """One whose counts are its own."""
        return replace(self, groups={first: replace(each) for first, each in self.groups.items()})

    def most_steps(self) -> int:
        """No lane has more steps than this."""
        return max((group.step_count for group in self.groups.values()), default=0)

    def _has_room_for(self, lanes: int) -> bool:
        # A lane may outgrow its length for as long as it is the only one.
        has_outgrown = self.lane_count == 1 and self.most_steps() > self.lane_length
        return not has_outgrown and (self.lane_count + lanes) * self.lane_length <= MOST_CELLS


class ExplicitEnding(NamedTuple):
    """The episode of this row was finished by a call, which may have set the next one's meta."""

    row: int
    next_meta: str | None


class Stage(NamedTuple):
    """Steps that are not yet in a buffer. `tails` are the streams' before their first row here."""

    grid: LaneGrid
    rows: RowArrays
    endings: tuple[ExplicitEnding, ...]
    tails: Tails


def next_lane_length(last: LaneGrid | None, width: int) -> int:
    """For a stage that begins with `width` lanes: room for twice what the last one needed."""
    length = _FIRST_LANE_LENGTH if last is None else last.lane_length
    if last is not None and last.groups:
        mean = (
            sum(group.step_count * group.width for group in last.groups.values()) // last.lane_count
        )
        wanted = min(2 * last.most_steps(), _MOST_CELLS_PER_STEP * mean)
        length = max(wanted, length // 2, _SHORTEST_LANE)
    return max(min(length, MOST_CELLS // max(width, _FEWEST_LANES)), 1)
