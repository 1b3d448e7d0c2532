"""Reads episodes and tables of any size a block at a time, for exports, statistics and commands."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay import _options
from diskreplay._arrays import Array
from diskreplay.read.live_steps import LiveSteps
from diskreplay.segment.schema import NEXT_OBS, Schema
from diskreplay.storage.index import Segment
from diskreplay.store import queries
from diskreplay.store.store import Store, handle_of

# For a handle that is opened to be read through: short episodes share their chunks.
CACHE_BYTES = 64_000_000
_BLOCK_BYTES = 16 << 20
# What a row takes in memory besides its values: its addresses, and Python's objects for text.
_ADDRESS_BYTES = 128
_BYTES_PER_TEXT = 256
_BYTES_PER_CHARACTER = 8


def schema_of(store: Store) -> Schema:
    """The schema of a table that has steps."""
    schema: Schema = handle_of(store).read(lambda steps: steps.schema)
    return schema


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
        return handle_of(self.store).read(queries.episode, self.id, names or self.names, wanted)

    def block_bounds(self, most_rows: int | None = None) -> Iterator[tuple[int, int]]:
        """The start and the stop of each block of its rows, or of its first `most_rows`."""
        count = len(self.timesteps[:most_rows])
        for start in range(0, count, self.rows_per_block):
            yield start, min(start + self.rows_per_block, count)


class Listing:
    """A table's live episodes. `facts` has the keys of `queries.episodes_with_extents`."""

    def __init__(self, store: Store) -> None:
        self.facts = handle_of(store).read(queries.episodes_with_extents)
        self._store = store

    def __iter__(self) -> Iterator[StoredEpisode]:
        return _episodes(self._store, self.facts) if len(self.facts["id"]) else iter(())


def find_episode(store: Store, episode_id: int) -> StoredEpisode:
    """Raises unless it is live."""
    ids = np.array([_options.whole("id", episode_id, -(2**60))])

    def facts(steps: LiveSteps) -> dict[str, Array]:
        rows = steps.require_episodes(ids)
        (first, stop), has_final_obs = steps.bounds(rows), steps.has_final_obs(rows)
        return {"id": ids, "first": first, "length": stop - first, "has_final_obs": has_final_obs}

    return next(_episodes(store, handle_of(store).read(facts)))


def _episodes(store: Store, facts: dict[str, Array]) -> Iterator[StoredEpisode]:
    schema = schema_of(store)
    stored, has_obs = list(schema.tree), bool(schema.obs)
    rows_per_block = _rows_per_block(schema, handle_of(store).reader.state.segments)
    for number, first, length, has_final_obs in zip(
        facts["id"], facts["first"], facts["length"], facts["has_final_obs"], strict=True
    ):
        has_next_obs = has_obs and bool(has_final_obs)
        names = [*stored, NEXT_OBS] if has_next_obs else stored
        timesteps = range(first, first + length)
        yield StoredEpisode(store, int(number), timesteps, has_next_obs, names, rows_per_block)


def _rows_per_block(schema: Schema, segments: Sequence[Segment]) -> int:
    """Text is taken to have its mean length."""
    row_bytes = schema.step_bytes + schema.row_bytes(schema.obs) + _ADDRESS_BYTES
    if texts := sum(column.layout.is_text for column in schema.columns.values()):
        mean = sum(each.raw_bytes for each in segments) // max(sum(s.steps for s in segments), 1)
        characters = max(mean - schema.step_bytes, 0)
        row_bytes += texts * _BYTES_PER_TEXT + characters * _BYTES_PER_CHARACTER
    return max(_BLOCK_BYTES // row_bytes, 1)
