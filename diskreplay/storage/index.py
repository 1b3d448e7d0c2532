"""The state of a store at one version, as immutable values, and the changes that commits make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from diskreplay.storage.ranges import IdRanges
from diskreplay.storage.segment import SegmentFile


class Segment(NamedTuple):
    """A segment as the index lists it.

    `cost` is what it counts against the capacity: its steps, unless they are items with costs of
    their own. `dead` counts the steps that were deleted while live.
    """

    file: SegmentFile
    steps: int
    slices: int
    raw_bytes: int
    data_bytes: int
    cost: int
    dead: int = 0

    @property
    def kept(self) -> int:
        """The cost of what was not deleted."""
        return self.cost - self.dead


@dataclass(frozen=True)
class TableState:
    """One table. Its live steps are the newest `live` steps of `segments` that are not deleted.

    Eviction is only that count, so a writer can evict without having read any segment. In a table
    of items it counts costs, and an item is live only if all of its cost is within it.
    """

    schema: Mapping[str, Any] | None = None
    holds_items: bool = False
    capacity: int | None = None
    live: int = 0
    next_step_id: int = 0
    next_episode_id: int = 0
    deleted: IdRanges = field(default_factory=IdRanges)
    segments: tuple[Segment, ...] = ()

    @property
    def exists(self) -> bool:
        """False if at most some ids were reserved for it."""
        return self.schema is not None or self.capacity is not None

    @cached_property
    def disk_bytes(self) -> int:
        """The size of the listed segments."""
        return sum(segment.file.size for segment in self.segments)

    def live_after(self, added: int) -> int:
        """How many steps are live once `added` more have come."""
        total = self.live + added
        return total if self.capacity is None else min(total, self.capacity)

    def with_segment(self, segment: Segment) -> "TableState":
        """The table with one more segment at its end."""
        return self._with((*self.segments, segment), self.live_after(segment.kept))

    def with_capacity(self, capacity: int | None) -> "TableState":
        """The table under another capacity. What was evicted stays evicted."""
        resized = replace(self, capacity=capacity)
        return resized._with(self.segments, resized.live_after(0))

    def emptied(self) -> "TableState":
        """The table with all its steps evicted."""
        return self._with((), 0)

    def with_deletion(self, deleted: IdRanges, lost: Mapping[str, int]) -> "TableState":
        """The table with more deleted episodes, which had `lost` live steps in these segments."""
        segments = [s._replace(dead=s.dead + lost.get(s.file.name, 0)) for s in self.segments]
        return replace(self, deleted=deleted)._with(segments, self.live - sum(lost.values()))

    def _with(self, segments: Sequence[Segment], live: int) -> "TableState":
        evicted = sum(segment.kept for segment in segments) - live
        first = 0
        while first < len(segments) and segments[first].kept <= evicted:
            evicted -= segments[first].kept
            first += 1
        return replace(self, segments=tuple(segments[first:]), live=live)


_NO_TABLE = TableState()


class Tag(NamedTuple):
    """A named version. The id guards against a version number that was made twice."""

    version: int
    index_id: str


class LastCommit(NamedTuple):
    """A writer's latest commit: its own count of it, and the version that it became."""

    number: int
    version: int


@dataclass(frozen=True)
class Index:
    """A whole store.

    `writers` and `pruned` let a writer find out whether its commit landed. `attributes` and
    `counters` belong to the layers above.
    """

    store_id: str
    id: str
    version: int
    tables: Mapping[str, TableState] = field(default_factory=dict)
    tags: Mapping[str, Tag] = field(default_factory=dict)
    writers: Mapping[str, LastCommit] = field(default_factory=dict)
    pruned: int = 0
    write_features: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    counters: Mapping[str, int] = field(default_factory=dict)
    # The id of the version that this one was made from. Only a draft knows it.
    parent: str = field(default="", compare=False)

    def table(self, name: str) -> TableState:
        """The table called `name`, which is empty if nothing made it yet."""
        return self.tables.get(name, _NO_TABLE)

    def with_attribute(self, name: str, value: object) -> "Index":
        """The store with one JSON attribute replaced or added."""
        return replace(self, attributes={**self.attributes, name: value})

    def with_table(self, name: str, state: TableState) -> "Index":
        """The store with one table replaced or added."""
        return replace(self, tables={**self.tables, name: state})
