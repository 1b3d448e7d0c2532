"""Where each stream stands: at the end of an open episode, or between two episodes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, are_in, objects
from diskreplay.segment.schema import Schema
from diskreplay.segment.timeslices import FIRST_ON_STREAM

NO_META = "{}"

# An observation's leaf, or all its leaves, as values that are equal only if every bit is.
# It is never empty, which stands for an unknown one.
ExactRow = bytes | tuple[object, ...]

# Streams may each be used once. One that is forgotten loses only the link to its last episode.
_IDLE_STREAMS_KEPT = 4096
_FEW_STREAMS = 16
_LARGEST_KEPT_LEAF = 256


class Tail(NamedTuple):
    """A stream's latest episode. `meta` is that episode's while it is open, and then the next's."""

    episode_id: int = FIRST_ON_STREAM
    meta: str = NO_META
    is_open: bool = False
    length: int = 0
    reward_sum: float = 0.0
    previous_episode: int = FIRST_ON_STREAM
    # What its last step led to; nothing if that is not known.
    next_obs: ExactRow = ()


NEW_STREAM = Tail()
# Many tails as one array.
TAIL = np.dtype(list(zip(Tail._fields, ["i8", "O", "?", "i8", "f8", "i8", "O"], strict=True)))


class Tails(NamedTuple):
    """An immutable map from streams to tails, in three layers. A newer one hides the others.

    `recent` changes are kept apart from `older` ones, so that a change does not copy the tails of
    all streams: an imported log can have a million open at once. In between are the tails that the
    last stage left, as an array, since a simulator with thousands of streams will ask for them all.
    """

    older: Mapping[int, Tail] = {}
    recent: Mapping[int, Tail] = {}
    # The streams rise.
    staged_streams: Array = NO_INDEXES
    staged: Array = np.zeros(0, TAIL)

    def get(self, stream: int) -> Tail:
        """The stream's tail."""
        if (tail := self.recent.get(stream)) is not None:
            return tail
        if len(streams := self.staged_streams):
            place = min(int(streams.searchsorted(stream)), len(streams) - 1)
            if streams.item(place) == stream:
                return Tail(*self.staged.item(place))
        return self.older.get(stream, NEW_STREAM)

    def take(self, streams: Array) -> Array:
        """The tails of many streams."""
        is_staged = are_in(streams, self.staged_streams) & ~are_in(streams, _keys(self.recent))
        places = self.staged_streams.searchsorted(streams)
        tails = (
            self.staged.take(places, mode="clip")
            if is_staged.any()
            else np.empty(len(streams), TAIL)
        )
        (others,) = (~is_staged).nonzero()
        tails[others] = np.fromiter(map(self.get, streams[others].tolist()), TAIL, len(others))
        return tails

    def all(self) -> dict[int, Tail]:
        """Every stream's tail."""
        return {**self.older, **self._staged_where(slice(None)), **self.recent}

    def with_changes(self, changes: Mapping[int, Tail]) -> "Tails":
        """With these tails in place of the streams' earlier ones."""
        recent = {**self.recent, **changes}
        changed = Tails(self.older, recent, self.staged_streams, self.staged)
        if len(recent) <= _FEW_STREAMS + 4 * math.isqrt(len(self.older) + len(self.staged)):
            return changed
        return changed._in_one_layer()

    def bounded(self, capacity: int | None) -> "Tails":
        """At a flush: keep little of streams that may never go on.

        Each open episode has a step, so all but the newest `capacity` of them are wholly evicted.
        """
        tails = self._in_one_layer() if len(self.recent) > _FEW_STREAMS else self
        if capacity is None or len(tails.older) <= capacity + 2 * _IDLE_STREAMS_KEPT:
            return tails
        opened = [stream for stream, tail in tails.older.items() if tail.length]
        evicted = set(opened[: -(capacity + _IDLE_STREAMS_KEPT)])
        return tails._replace(older={s: t for s, t in tails.older.items() if s not in evicted})

    def _in_one_layer(self) -> "Tails":
        """With all tails among the `older` ones, which keep only hashes of large observations."""
        recent = self._staged_where(slice(None)) | dict(self.recent)
        older = {stream: tail for stream, tail in self.older.items() if stream not in recent}
        idle = [s for s, tail in older.items() if not tail.is_open and tail.meta == NO_META]
        for stream in idle[:-_IDLE_STREAMS_KEPT]:
            del older[stream]
        return Tails(older | {s: _hashed(t) for s, t in recent.items() if t is not NEW_STREAM})

    def with_staged(self, streams: Array, tails: Array) -> "Tails":
        """With the tails that a stage has left, of distinct streams."""
        order = streams.argsort()
        streams, keys = streams.take(order), _keys(self.recent)
        others = self._staged_where(~are_in(self.staged_streams, streams))
        others |= {stream: self.recent[stream] for stream in keys[~are_in(keys, streams)].tolist()}
        rest = Tails(self.older).with_changes(others)
        return Tails(rest.older, rest.recent, streams, tails.take(order))

    def _staged_where(self, chosen: Array | slice) -> dict[int, Tail]:
        tails = map(Tail._make, self.staged[chosen].tolist())
        return dict(zip(self.staged_streams[chosen].tolist(), tails, strict=True))


def _keys(tails: Mapping[int, Tail]) -> Array:
    return np.array(sorted(tails), np.int64)


def exact_rows(leaves: Sequence[Array], rows: Array) -> Array:
    """The `ExactRow` for each of these rows of the leaves of an observation."""
    columns = []
    for leaf in leaves:
        values = leaf[rows]
        if values.dtype.kind != "O":
            values = np.frombuffer(values.tobytes(), f"V{leaf[0].nbytes}")
        columns.append(values.tolist())
    if len(leaves) == 1 and leaves[0].dtype.kind != "O":
        return objects(columns[0], len(rows))
    return objects(zip(*columns, strict=True) if leaves else [()] * len(rows), len(rows))


class _HashedLeaf:
    """In an `ExactRow`, a leaf of which only a 64-bit hash is kept."""

    __slots__ = ("_hash",)

    def __init__(self, leaf: object) -> None:
        self._hash = hash(leaf)

    def __eq__(self, other: object) -> bool:
        return hash(other) == self._hash


def _hashed(tail: Tail) -> Tail:
    def small(leaf: object) -> Any:
        is_large = isinstance(leaf, bytes | str) and len(leaf) > _LARGEST_KEPT_LEAF
        return _HashedLeaf(leaf) if is_large else leaf

    row = tail.next_obs
    smaller = tuple(map(small, row)) if isinstance(row, tuple) else small(row)
    return tail if smaller is row else tail._replace(next_obs=smaller)


class _AnyLeaf:
    """In an `ExactRow`, a leaf whose value is not known."""

    def __eq__(self, other: object) -> bool:
        return True


def exact_row_for_schema(row: ExactRow, old: Schema, new: Schema) -> ExactRow:
    """An observation after a change of columns. New and replaced leaves match anything."""
    if not row or old is new:
        return row
    leaves = zip(old.obs, row if isinstance(row, tuple) else [row], strict=True)
    unchanged = {path: leaf for path, leaf in leaves if new.has_same_column(old, path)}
    if not unchanged:
        return ()
    if len(new.obs) == 1 and not new.columns[new.obs[0]].layout.is_variable:
        return cast(bytes, unchanged[new.obs[0]])
    return tuple(unchanged.get(path, _AnyLeaf()) for path in new.obs)
