"""The index: the state of a whole store at one version, as immutable values.

An `Index` has a `TableState` for each table, which lists the table's `Segment`s, oldest first, in
`Page`s. The `with_...` methods return changed copies, from which a commit builds the next version.
index_file.py converts an index to and from JSON.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from diskreplay._util.cached_property import cached_property
from diskreplay.storage import names
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.segment_file import SegmentFile

# When this attribute of the index changes, handles read everything anew. It is set by a repair, by
# a restore, and when deleted ids are forgotten.
REPAIRED = "repaired"
# A copy has the `store_id` of the original, because its step ids mean the same steps. This
# attribute tells the two stores apart.
COPIED = "copied"
# This attribute marks a store that a copy is still filling, or was filling when it was killed.
COPYING = "copying"


def table_of(key: str) -> str:
    """Return the table's name in the key of an attribute or a counter.

    This knows the keys `<kind>/<table>` and `limiter/<escaped name>/<table>`. For any other key,
    such as RLlib's counters `<table>/<counter>`, the result means nothing. So the caller must check
    that a table of the returned name exists.
    """
    kind, _, rest = key.partition("/")
    return rest.partition("/")[2] if kind == "limiter" else rest


class Segment(NamedTuple):
    """A segment as the index lists it.

    Attributes:
        file: The segment's main file.
        steps: The number of its steps, whether live or not.
        slices: The number of its timeslices.
        raw_bytes: The size of its steps before compression, without the lossy columns.
        data_bytes: The size of all its encoded chunks.
        cost: What it counts against the table's capacity. That is its steps, unless the table holds
            items, which have costs of their own.
        episodes: The `IdRanges.bounds` of a set that includes all its episode ids. They tell which
            episodes are affected if the file is lost.
        dead: The number of its steps that were deleted while they were live.
        patches: Further files, with columns that were added or replaced later.
    """

    file: SegmentFile
    steps: int
    slices: int
    raw_bytes: int
    data_bytes: int
    cost: int
    episodes: tuple[int, ...]
    dead: int = 0
    patches: tuple[SegmentFile, ...] = ()

    @property
    def files(self) -> tuple[SegmentFile, ...]:
        """The main file, followed by the patches."""
        return self.file, *self.patches

    @property
    def size(self) -> int:
        """The total size of the segment's files, in bytes."""
        return sum(file.size for file in self.files) if self.patches else self.file.size

    @property
    def kept(self) -> int:
        """The segment's cost without its deleted steps. Evicted steps still count."""
        return self.cost - self.dead

    def renamed(self, name: str) -> "Segment":
        """Return the same segment with another name for its main file."""
        return self._replace(file=self.file._replace(name=name))


@dataclass(frozen=True)
class Page:
    """Consecutive segments of a table.

    If the page has a `name`, the file of that name lists the segments, and the index only refers to
    that file. Otherwise the page is *inline*: the index file lists the segments itself.
    """

    segments: tuple[Segment, ...]
    name: str = ""

    @cached_property
    def kept(self) -> int:
        """The sum of `Segment.kept` over the page's segments."""
        return sum(segment.kept for segment in self.segments)

    @cached_property
    def disk_bytes(self) -> int:
        """The total size of the segments' files."""
        return sum(segment.size for segment in self.segments)

    @cached_property
    def files(self) -> frozenset[str]:
        """The names of the segments' files, including their patches."""
        return frozenset(file.name for segment in self.segments for file in segment.files)


class LabelFile(NamedTuple):
    """The name and the size of a file of changes to episodes' meta. See labels.py."""

    name: str
    size: int


class Reservation(NamedTuple):
    """The step ids from `start` up to `stop` were reserved by the writer with this random name.

    No step with an id from `start` up to `stored` is still waiting to be flushed.
    """

    start: int
    stop: int
    writer: str
    stored: int


@dataclass(frozen=True)
class TableState:
    """One table. Its live steps are the newest `live` steps of `segments` that are not deleted.

    Eviction is only that count, so a writer can evict without having read any segment. In a table
    of items, `live` and `capacity` count costs, and an item is live only if its whole cost is
    within `live`.

    Attributes:
        schema: The table's columns as JSON; None before the first add.
        holds_items: Whether its timeslices are items, which are never cut.
        capacity: The most steps that may be live; None for no limit.
        live: The number of live steps.
        next_step_id: All lower step ids have been reserved by writers.
        next_episode_id: All lower episode ids have been reserved by writers.
        deleted: The ids of deleted episodes. deletions.py forgets ids that no longer matter.
        pages: The segments, oldest first.
        labels: The label files, oldest first.
        reservations: The latest reservations of step ids, oldest first. They show whether an id
            means the same step in a copy of the store. See ancestry.py.
    """

    schema: Mapping[str, Any] | None = None
    holds_items: bool = False
    capacity: int | None = None
    live: int = 0
    next_step_id: int = 0
    next_episode_id: int = 0
    deleted: IdRanges = field(default_factory=IdRanges)
    pages: tuple[Page, ...] = ()
    labels: tuple[LabelFile, ...] = ()
    reservations: tuple[Reservation, ...] = ()

    @property
    def exists(self) -> bool:
        """Whether the table has a schema or a capacity. Reserving ids does not create a table."""
        return self.schema is not None or self.capacity is not None

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        """All segments of the table, oldest first."""
        return tuple(itertools.chain.from_iterable(page.segments for page in self.pages))

    @cached_property
    def disk_bytes(self) -> int:
        """The total size of the files of the table's segments."""
        return sum(page.disk_bytes for page in self.pages)

    @cached_property
    def cached_forms(self) -> dict[str, str]:
        """Where `index_file.py` keeps this state's JSON. A changed copy begins with none."""
        return {}

    def budgets(self) -> dict[str, int]:
        """Return, by file name, how much of `live` is left for each segment and the older ones.

        A segment's live steps are its last `budget` steps that are not deleted. For example, with
        `live` = 25 and three segments of 10 steps, the budgets are 5, 15 and 25, oldest first.
        """
        budgets, remaining = {}, self.live
        for segment in reversed(self.segments):
            budgets[segment.file.name] = max(remaining, 0)
            remaining -= segment.kept
        return budgets

    def live_after(self, added: int) -> int:
        """Return how many steps will be live after `added` more steps are added."""
        total = self.live + added
        return total if self.capacity is None else min(total, self.capacity)

    def with_segment(self, segment: Segment) -> "TableState":
        """Return the table with a segment appended, and old steps evicted to fit the capacity."""
        return self.with_pages([*self.pages, Page((segment,))], self.live_after(segment.kept))

    def with_capacity(self, capacity: int | None) -> "TableState":
        """Return the table with another capacity. Evicted steps stay evicted."""
        resized = replace(self, capacity=capacity)
        return resized.with_pages(self.pages, resized.live_after(0))

    def emptied(self) -> "TableState":
        """Return the table with all its steps evicted."""
        return self.with_pages((), 0)

    def with_deletion(self, deleted: IdRanges, lost: Mapping[str, int]) -> "TableState":
        """Return the table after a deletion of episodes.

        `deleted` is the new set of all deleted ids. `lost` says, by file name, how many live steps
        each segment loses. Items cannot be deleted, so a step's cost is always 1 here.
        """
        replacements = {
            segment.file.name: [segment._replace(dead=segment.dead + lost[segment.file.name])]
            for segment in self.segments
            if segment.file.name in lost
        }
        live = self.live - sum(lost.values())
        return replace(self, deleted=deleted, live=live).with_replaced(replacements)

    def with_replaced(self, new: Mapping[str, Sequence[Segment]]) -> "TableState":
        """Return the table with each segment named in `new` replaced by zero or more segments."""
        pages = []
        for page in self.pages:
            if page.files.isdisjoint(new):
                pages.append(page)
            else:  # The page's file no longer matches, so its segments are listed inline.
                replacements = (new.get(old.file.name, [old]) for old in page.segments)
                pages.append(Page(tuple(itertools.chain.from_iterable(replacements))))
        return self.with_pages(pages, self.live)

    def with_pages(self, pages: Iterable[Page], live: int) -> "TableState":
        """Return the table with these pages and this many live steps.

        Segments that are wholly evicted are dropped, and neighbouring inline pages are joined.
        """
        pages = list(pages)
        to_evict = sum(page.kept for page in pages) - live
        new_pages: list[Page] = []
        for page in pages:
            if not new_pages:  # All earlier segments were evicted.
                first = 0
                while first < len(page.segments) and page.segments[first].kept <= to_evict:
                    to_evict -= page.segments[first].kept
                    first += 1
                if first:
                    page = Page(page.segments[first:])
            if new_pages and not new_pages[-1].name and not page.name:
                new_pages[-1] = Page(new_pages[-1].segments + page.segments)
            elif page.segments:
                new_pages.append(page)
        return replace(self, pages=tuple(new_pages), live=live)


_NO_TABLE = TableState()


class Tag(NamedTuple):
    """A named version, whose files garbage collection keeps.

    Attributes:
        version: The number of the tagged version.
        index_id: The id of its index, which guards against an index file that was created twice.
        tables: The tables that a restore of the tag takes back. If empty, it takes back all tables.
    """

    version: int
    index_id: str
    tables: tuple[str, ...] = ()


class LastCommit(NamedTuple):
    """A writer's latest commit: its `Commit.number`, and the version that it became."""

    number: int
    version: int


@dataclass(frozen=True)
class Index:
    """The state of a whole store at one version.

    Attributes:
        store_id: The store's random id, which its copies share.
        id: The random id of this index.
        version: The number of this index. Each commit adds 1.
        tables: Each table's state, by name.
        tags: The tagged versions, by name.
        writers: The latest commit of each recent writer, by which a writer finds out whether its
            commit has landed.
        pruned: The highest version among the commits that were dropped from `writers`.
        gc_version: The version that the last garbage collection committed, and went by.
        horizon: The GC horizon. A new file that is named for a lower version may have been deleted,
            and must not be committed.
        batches: The number of commits so far that added or changed steps.
        read_features: The features that a reader must know. See features.py.
        write_features: The features that a writer must know.
        attributes: JSON values by name, mostly for the layers above.
        counters: Whole numbers by name, mostly for the layers above.
        parent: The id of the index that this one was made from. It is not stored, so it is empty in
            an index that was read from a file.
    """

    store_id: str
    id: str
    version: int
    tables: Mapping[str, TableState] = field(default_factory=dict)
    tags: Mapping[str, Tag] = field(default_factory=dict)
    writers: Mapping[str, LastCommit] = field(default_factory=dict)
    pruned: int = 0
    gc_version: int = 0
    horizon: int = 0
    batches: int = 0
    read_features: tuple[str, ...] = ()
    write_features: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    counters: Mapping[str, int] = field(default_factory=dict)
    parent: str = field(default="", compare=False)

    def table(self, name: str) -> TableState:
        """Return the state of the table `name`, which is empty if there is no such table."""
        return self.tables.get(name, _NO_TABLE)

    def pages(self) -> list[Page]:
        """Return the pages of all tables."""
        return [page for table in self.tables.values() for page in table.pages]

    def files(self) -> set[str]:
        """Return the names of all segment files, page files and label files of this version."""
        files = {file.name for table in self.tables.values() for file in table.labels}
        for page in self.pages():
            files |= page.files
            if page.name:
                files.add(page.name)
        return files

    def with_attribute(self, name: str, value: object) -> "Index":
        """Return the index with one JSON attribute replaced or added."""
        return replace(self, attributes={**self.attributes, name: value})

    def with_reload_mark(self) -> "Index":
        """Return the index with a new mark that makes every handle read its tables anew.

        A commit needs the mark if handles cannot follow it by updating their catalogs.
        """
        return self.with_attribute(REPAIRED, names.unique())

    def with_tag(self, name: str, tables: Iterable[str]) -> "Index":
        """Return the index with a tag that names this very version, for these tables."""
        tag = Tag(self.version, self.id, tuple(sorted(tables)))
        return replace(self, tags={**self.tags, name: tag})

    def without_tags(self, removed: Collection[str]) -> "Index":
        """Return the index without these tags."""
        tags = {name: tag for name, tag in self.tags.items() if name not in removed}
        return replace(self, tags=tags)

    def with_table(self, name: str, state: TableState) -> "Index":
        """Return the index with one table replaced or added."""
        return replace(self, tables={**self.tables, name: state})
