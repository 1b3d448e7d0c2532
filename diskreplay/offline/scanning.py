"""Reads episodes and tables of any size a block at a time, for exports, statistics and commands."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from diskreplay import _options
from diskreplay._arrays import Array
from diskreplay.read.catalog import Catalog
from diskreplay.segment.schema import NEXT_OBS, Schema
from diskreplay.store import queries
from diskreplay.store.changes import find_episodes
from diskreplay.store.store import Store
from diskreplay.store.table import Table

T = TypeVar("T")

# For a handle that is opened to be read through: short episodes share their chunks.
CACHE_BYTES = 64_000_000
_BLOCK_BYTES = 16 << 20
# What a row takes in memory besides its values: its addresses, and Python's objects for text.
_ADDRESS_BYTES = 128
_BYTES_PER_TEXT = 256
_BYTES_PER_CHARACTER = 8


def read_table(store: Store, read: Callable[[Table], T]) -> T:
    """`read` of the handle's table, which nothing changes meanwhile. It may be called again."""
    return store._read(read)


def schema_of(store: Store) -> Schema:
    """The schema of a table that has steps."""
    return read_table(store, lambda table: table.reader.schema)


@dataclass(frozen=True)
class StoredEpisode:
    """The steps that an episode had when it was found. Row 0 is the first of `timesteps`."""

    store: Store
    id: int
    timesteps: range
    has_final_obs: bool
    # The top-level columns that `Store.episode` gives for it.
    names: list[str]
    rows_per_block: int

    def __len__(self) -> int:
        return len(self.timesteps)

    def read(self, start: int, stop: int, names: list[str] | None = None) -> dict[str, Any]:
        """These rows of `Store.episode`. Raises if they were evicted and are gone."""
        wanted = self.timesteps[start:stop]
        return read_table(
            self.store, lambda table: queries.episode(table, self.id, names or self.names, wanted)
        )

    def block_bounds(self, most_rows: int | None = None) -> Iterator[tuple[int, int]]:
        """The start and the stop of each block of its rows, or of its first `most_rows`."""
        count = len(self.timesteps[:most_rows])
        for start in range(0, count, self.rows_per_block):
            yield start, min(start + self.rows_per_block, count)


class Listing:
    """A table's live episodes. `facts` has the keys of `Store.episodes` and `queries.extents`."""

    def __init__(self, store: Store) -> None:
        self.facts = read_table(store, lambda t: queries.episodes(t) | queries.extents(t))
        self._store = store

    def __iter__(self) -> Iterator[StoredEpisode]:
        return _episodes(self._store, self.facts) if len(self.facts["id"]) else iter(())


def find_episode(store: Store, episode_id: int) -> StoredEpisode:
    """Raises unless it is live."""
    ids = np.array([_options.whole("id", episode_id, -(2**60))])

    def facts(table: Table) -> dict[str, Array]:
        catalog = table.sync()
        rows = find_episodes(table, catalog, ids)
        first, stop = catalog.episodes.first[rows], catalog.episodes.stop[rows]
        return {"id": ids, "length": stop - first, **queries.extents(table, rows)}

    return next(_episodes(store, read_table(store, facts)))


def timeslices_of(table: Table, catalog: Catalog, ids: Array | None) -> Array:
    """All timeslices; or those of the live episodes with these ids, by id and then by time."""
    if ids is None:
        return np.arange(catalog.slices.count)
    episode_rows = catalog.slices.episode[: catalog.slices.count]
    which = np.flatnonzero(np.isin(episode_rows, find_episodes(table, catalog, ids)))
    return which[np.lexsort((which, catalog.episodes.id[episode_rows[which]]))]


def read_uncached(table: Table, numbers: list[int], addresses: Array) -> list[Array]:
    """The rows of these columns, without filling the handle's cache with the whole table."""
    with table.session.cache.not_growing():
        return table.reader.read(numbers, addresses)


def _episodes(store: Store, facts: dict[str, Array]) -> Iterator[StoredEpisode]:
    stored, rows_per_block = list(schema_of(store).tree), read_table(store, _rows_per_block)
    has_obs = bool(schema_of(store).obs)
    for number, first, length, has_final_obs in zip(
        facts["id"], facts["first"], facts["length"], facts["has_final_obs"], strict=True
    ):
        has_next_obs = has_obs and bool(has_final_obs)
        names = [*stored, NEXT_OBS] if has_next_obs else stored
        timesteps = range(first, first + length)
        yield StoredEpisode(store, int(number), timesteps, has_next_obs, names, rows_per_block)


def _rows_per_block(table: Table) -> int:
    """Text is taken to have its mean length."""
    schema, segments = table.reader.schema, table.state.segments
    row_bytes = schema.step_bytes + _ADDRESS_BYTES
    row_bytes += sum(column.layout.row_bytes for column in schema.next_columns)
    if texts := sum(column.layout.is_text for column in schema.columns):
        mean = sum(each.raw_bytes for each in segments) // max(sum(s.steps for s in segments), 1)
        characters = max(mean - schema.step_bytes, 0)
        row_bytes += texts * _BYTES_PER_TEXT + characters * _BYTES_PER_CHARACTER
    return max(_BLOCK_BYTES // row_bytes, 1)
