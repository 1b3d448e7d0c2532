"""The state of a store at one version, as immutable values, and the changes that commits make."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from diskreplay._util.cached_property import cached_property
from diskreplay.storage import names
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.segment_file import SegmentFile

# When this attribute changes, handles read everything anew: after a repair or a restore, and when
# deleted ids are forgotten.
REPAIRED = "repaired"
# A copy has the `store_id` of its source, since its ids mean the same. This tells the two apart.
COPIED = "copied"
# Only in a store that a copy is filling, or was when it was killed.
COPYING = "copying"


def table_of(key: str) -> str:
    """The table that an attribute or a counter belongs to, if there is a table of that name.

    A table's keys are `<kind>/<table>`, and `limiter/<name>/<table>`.
    """
    kind, _, rest = key.partition("/")
    return rest.partition("/")[2] if kind == "limiter" else rest


class Segment(NamedTuple):
    """A segment as the index lists it.

    `cost` is what it counts against the capacity: its steps, unless they are items with costs of
    their own. `dead` counts the steps that were deleted while live. `episodes` are the bounds of
    ranges that cover its episode ids, which tell what is lost if the file is. `patches` are
    further files, with columns that were added or replaced later.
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
        """Its own, and then its patches."""
        return self.file, *self.patches

    @property
    def size(self) -> int:
        """Of all its files."""
        return sum(file.size for file in self.files) if self.patches else self.file.size

    @property
    def kept(self) -> int:
        """The cost of what was not deleted."""
        return self.cost - self.dead

    def renamed(self, name: str) -> "Segment":
        """The same segment in another file."""
        return self._replace(file=self.file._replace(name=name))


@dataclass(frozen=True)
class Page:
    """Consecutive segments. With a `name`, that file lists them, and the index only names it."""

    segments: tuple[Segment, ...]
    name: str = ""

    @cached_property
    def kept(self) -> int:
        """The sum over its segments."""
        return sum(segment.kept for segment in self.segments)

    @cached_property
    def disk_bytes(self) -> int:
        """The size of its segments."""
        return sum(segment.size for segment in self.segments)

    @cached_property
    def files(self) -> frozenset[str]:
        """The names of its segments' files."""
        return frozenset(file.name for segment in self.segments for file in segment.files)


class LabelFile(NamedTuple):
    """Changes to episodes' meta."""

    name: str
    size: int


class Reservation(NamedTuple):
    """The step ids from `start` up to `stop` were reserved by the writer with this random name.

    No step with an id below `stored` is still waiting in a handle to be flushed.
    """

    start: int
    stop: int
    writer: str
    stored: int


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
    pages: tuple[Page, ...] = ()
    labels: tuple[LabelFile, ...] = ()
    # The latest ones, oldest first. They show whether an id means the same step in a copy.
    reservations: tuple[Reservation, ...] = ()

    @property
    def exists(self) -> bool:
        """False if at most some ids were reserved for it."""
        return self.schema is not None or self.capacity is not None

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        """All its segments, oldest first."""
        return tuple(itertools.chain.from_iterable(page.segments for page in self.pages))

    @cached_property
    def disk_bytes(self) -> int:
        """The size of the listed segments."""
        return sum(page.disk_bytes for page in self.pages)

    def budgets(self) -> dict[str, int]:
        """For each segment, how many steps would be live from its end backwards."""
        found, live = {}, self.live
        for segment in reversed(self.segments):
            found[segment.file.name], live = max(live, 0), live - segment.kept
        return found

    def live_after(self, added: int) -> int:
        """How many steps are live once `added` more have come."""
        total = self.live + added
        return total if self.capacity is None else min(total, self.capacity)

    def with_segment(self, segment: Segment) -> "TableState":
        """The table with one more segment at its end."""
        return self.with_pages([*self.pages, Page((segment,))], self.live_after(segment.kept))

    def with_capacity(self, capacity: int | None) -> "TableState":
        """The table under another capacity. What was evicted stays evicted."""
        resized = replace(self, capacity=capacity)
        return resized.with_pages(self.pages, resized.live_after(0))

    def emptied(self) -> "TableState":
        """The table with all its steps evicted."""
        return self.with_pages((), 0)

    def with_deletion(self, deleted: IdRanges, lost: Mapping[str, int]) -> "TableState":
        """The table with more deleted episodes, which had `lost` live steps in these segments."""
        hit = (segment for segment in self.segments if segment.file.name in lost)
        new = {
            each.file.name: [each._replace(dead=each.dead + lost[each.file.name])] for each in hit
        }
        live = self.live - sum(lost.values())
        return replace(self, deleted=deleted, live=live).with_replaced(new)

    def with_replaced(self, new: Mapping[str, Sequence[Segment]]) -> "TableState":
        """The table with other segments, or none, in place of the named ones."""
        pages = (
            page
            if page.files.isdisjoint(new)
            else Page(
                tuple(each for old in page.segments for each in new.get(old.file.name, [old]))
            )
            for page in self.pages
        )
        return self.with_pages(pages, self.live)

    def with_pages(self, pages: Iterable[Page], live: int) -> "TableState":
        """The table with these pages, less the segments that are wholly evicted."""
        pages = list(pages)
        evicted, kept = sum(page.kept for page in pages) - live, list[Page]()
        for page in pages:
            if not kept:
                first = 0
                while first < len(page.segments) and page.segments[first].kept <= evicted:
                    evicted -= page.segments[first].kept
                    first += 1
                page = Page(page.segments[first:]) if first else page
            if kept and not kept[-1].name and not page.name:
                kept[-1] = Page(kept[-1].segments + page.segments)
            elif page.segments:
                kept.append(page)
        return replace(self, pages=tuple(kept), live=live)


_NO_TABLE = TableState()


class Tag(NamedTuple):
    """A named version. The id guards against a version number that was made twice.

    `tables` are those that a restore takes back. With none named, it takes all.
    """

    version: int
    index_id: str
    tables: tuple[str, ...] = ()


class LastCommit(NamedTuple):
    """A writer's latest commit: its own count of it, and the version that it became."""

    number: int
    version: int


@dataclass(frozen=True)
class Index:
    """A whole store.

    `writers` and `pruned` let a writer find out whether its commit landed. `sweep` is the version
    that the last collection went by, and no new file may be named below `horizon`. `batches` counts
    the commits that added or changed steps. `attributes` and `counters` belong to the layers above.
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
    # The id of the version that this one was made from. Only a draft knows it.
    parent: str = field(default="", compare=False)

    def table(self, name: str) -> TableState:
        """The table called `name`, which is empty if nothing made it yet."""
        return self.tables.get(name, _NO_TABLE)

    def pages(self) -> list[Page]:
        """The pages of all tables."""
        return [page for table in self.tables.values() for page in table.pages]

    def files(self) -> set[str]:
        """All segments, pages and labels that this version needs."""
        pages, labels = self.pages(), (f.name for each in self.tables.values() for f in each.labels)
        return {page.name for page in pages if page.name}.union(labels, *(p.files for p in pages))

    def with_attribute(self, name: str, value: object) -> "Index":
        """The store with one JSON attribute replaced or added."""
        return replace(self, attributes={**self.attributes, name: value})

    def with_reload_mark(self) -> "Index":
        """For a commit that handles cannot follow step by step. The mark never repeats."""
        return self.with_attribute(REPAIRED, names.unique())

    def with_tag(self, name: str, tables: Iterable[str]) -> "Index":
        """The store with a tag of this very version, which stands for these tables."""
        tag = Tag(self.version, self.id, tuple(sorted(tables)))
        return replace(self, tags={**self.tags, name: tag})

    def without_tags(self, removed: Collection[str]) -> "Index":
        """A copy that has none of these tags."""
        return replace(self, tags={n: tag for n, tag in self.tags.items() if n not in removed})

    def with_table(self, name: str, state: TableState) -> "Index":
        """The store with one table replaced or added."""
        return replace(self, tables={**self.tables, name: state})
