"""Reads episodes and tables of any size a block at a time, for exports, statistics and commands."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.kernels import spread
from diskreplay.read.column_selection import ColumnSelection
from diskreplay.read.live_steps import BLANK, LiveSteps
from diskreplay.segment.paths import Keys, part_at, shown_path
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


class Part(NamedTuple):
    """One array of an episode: the `path` by which users name it, and a step's dtype and shape."""

    keys: Keys
    path: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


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
        span = np.array([[self.id], [wanted.start], [wanted.stop]])
        return handle_of(self.store).read(read_spans, *span, names or self.names)[0]

    def parts(self) -> list[Part]:
        """Its arrays, in the order in which `read` gives them."""
        schema = schema_of(self.store)
        return [
            Part(column.keys, shown_path(column.keys), column.layout.dtype, column.layout.shape)
            for column in (*schema.columns.values(), *schema.next_obs.values())
            if column.keys[0] in self.names
        ]

    def read_part(self, start: int, stop: int, part: Part) -> Array:
        """These rows of one array."""
        # A top-level key with a slash in it can hide the path of a part.
        name = str(part.keys[0]) if part.path in self.names else part.path
        rows: Array = part_at(self.read(start, stop, [name]), part.keys)
        return rows

    def block_bounds(self, most_rows: int | None = None) -> Iterator[tuple[int, int]]:
        """The start and the stop of each block of its rows, or of its first `most_rows`."""
        count = len(self.timesteps[:most_rows])
        for start in range(0, count, self.rows_per_block):
            yield start, min(start + self.rows_per_block, count)


class Spans(NamedTuple):
    """Span i is the rows from `starts[i]` up to `stops[i]` of a listing's episode `numbers[i]`."""

    numbers: Array
    starts: Array
    stops: Array


class Listing:
    """A table's live episodes, or some. `facts` is as `queries.episodes_with_extents` gives."""

    def __init__(self, store: Store, ids: Array | None = None) -> None:
        self.facts = handle_of(store).read(queries.episodes_with_extents, ids)
        self._store = store

    def __iter__(self) -> Iterator[StoredEpisode]:
        if len(self.facts["id"]):
            yield from _episodes(self._store, self.facts)

    def has_discontinuity(self) -> Array:
        """For each episode, whether some `next_obs` differs from the next step's `obs`."""
        ids = self.facts["id"]
        differs: Array = handle_of(self._store).read(
            lambda steps: steps.has_discontinuity(steps.require_episodes(ids))
        )
        return differs

    def blocks(
        self, names: list[str], as_packets: Sequence[str]
    ) -> Iterator[tuple[Spans, dict[str, Any], Array]]:
        """All steps, as `read_spans` gives them, for a handle that was opened to be read through.

        A block takes in as many episodes as fit, and only a longer episode is cut. The lossy
        columns in `as_packets` come as `TableWriter.take_packets` wants them.
        """
        handle, facts = handle_of(self._store), self.facts
        size = _rows_per_block(schema_of(self._store), handle.segments, as_packets)
        read = partial(read_spans, as_packets=as_packets, is_pass=True)
        for spans in _in_blocks(facts["length"], size):
            ids, evicted = facts["id"][spans.numbers], facts["evicted"][spans.numbers]
            bounds = evicted + spans.starts, evicted + spans.stops
            yield spans, *handle.read(read, ids, *bounds, names)


def read_spans(
    steps: LiveSteps,
    ids: Array,
    first: Array,
    stop: Array,
    names: list[str],
    *,
    as_packets: Sequence[str] = (),
    is_pass: bool = False,
) -> tuple[dict[str, Any], Array]:
    """The timesteps from `first` up to `stop` of distinct episodes, one episode after another.

    Also returns whether each step's `next_obs` is known. If it is not, the step's `obs` stands in.
    `is_pass` lets go of the segments that earlier reads have mapped. It needs committed steps.
    """
    addresses, following = queries.span_addresses(steps, ids, first, stop)
    if is_pass:
        steps.unmap_apart_from(addresses)
    has_next_obs = following != BLANK
    following = np.where(has_next_obs, following, addresses)
    return _columns(steps, names, addresses, following, as_packets), has_next_obs


def _in_blocks(lengths: Array, size: int) -> Iterator[Spans]:
    span_counts = -(-lengths // size)
    numbers = np.repeat(np.arange(len(lengths)), span_counts)
    starts = spread(np.zeros_like(lengths), span_counts, size)
    stops = np.minimum(starts + size, lengths[numbers])
    rows_before, first = np.append(0, (stops - starts).cumsum()), 0
    while first < len(numbers):
        last = int(rows_before.searchsorted(rows_before[first] + size, "right")) - 1
        yield Spans(numbers[first:last], starts[first:last], stops[first:last])
        first = last


def episodes_without_meta(store: Store) -> dict[str, Array]:
    """`Store.episodes` without the key that is slow to read."""
    return handle_of(store).read(lambda steps: queries.episodes(steps, with_meta=False))


def find_episode(store: Store, episode_id: int) -> StoredEpisode:
    """Raises unless it is live."""
    ids = np.array([validation.whole("id", episode_id, -(2**60))])

    def facts(steps: LiveSteps) -> dict[str, Array]:
        rows = steps.require_episodes(ids)
        (first, stop), has_final_obs = steps.bounds(rows), steps.has_final_obs(rows)
        return {"id": ids, "evicted": first, "length": stop - first, "has_final_obs": has_final_obs}

    return next(_episodes(store, handle_of(store).read(facts)))


def _episodes(store: Store, facts: dict[str, Array]) -> Iterator[StoredEpisode]:
    schema = schema_of(store)
    stored, has_obs = list(schema.tree), bool(schema.obs)
    rows_per_block = _rows_per_block(schema, handle_of(store).segments, ())
    for number, first, length, has_final_obs in zip(
        facts["id"], facts["evicted"], facts["length"], facts["has_final_obs"], strict=True
    ):
        has_next_obs = has_obs and bool(has_final_obs)
        names = [*stored, NEXT_OBS] if has_next_obs else stored
        timesteps = range(first, first + length)
        yield StoredEpisode(store, int(number), timesteps, has_next_obs, names, rows_per_block)


def _columns(
    steps: LiveSteps, names: list[str], addresses: Array, following: Array, packets: Sequence[str]
) -> dict[str, Any]:
    selection = ColumnSelection.named(steps.schema, names)
    wanted, next_wanted = (
        {path: where for path in paths if path not in packets}
        for paths, where in ((selection.paths, addresses), (selection.next_paths, following))
    )
    if not packets:
        return selection.read_each(steps, wanted, next_wanted)
    arrays, next_arrays = steps.gather_each(wanted), steps.gather_each(next_wanted)
    # Where it is not the next row, a next observation is read alone, so that it needs no other.
    apart = np.flatnonzero(following != np.append(addresses[1:], BLANK))
    for path in packets:
        arrays[path] = steps.gather_to_copy(path, addresses)
        if path in selection.next_paths:
            next_arrays[path] = np.roll(arrays[path], -1)
            next_arrays[path][apart] = [
                steps.gather_to_copy(path, following[[n]])[0] for n in apart
            ]
    return selection.nested(arrays, next_arrays)


def _rows_per_block(schema: Schema, segments: Sequence[Segment], as_packets: Sequence[str]) -> int:
    """Text, bytes and packets are taken to have their mean length."""
    steps = max(sum(each.steps for each in segments), 1)
    decoded = [path for path in (*schema.columns, *schema.obs) if path not in as_packets]
    row_bytes = schema.row_bytes(decoded) + _ADDRESS_BYTES
    if as_packets:
        row_bytes += sum(each.data_bytes for each in segments) // steps
    if texts := sum(column.layout.is_variable for column in schema.columns.values()):
        characters = max(schema.raw_bytes(segments) // steps - schema.step_bytes, 0)
        row_bytes += texts * _BYTES_PER_TEXT + characters * _BYTES_PER_CHARACTER
    return max(_BLOCK_BYTES // row_bytes, 1)
