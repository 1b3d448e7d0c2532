"""Where each stream stands between adds: in an open episode, or between two episodes.

A stream's *tail* holds all that is needed to place its next step, so that the writer never reads
earlier steps back. For example:

    after                                tail
    nothing                              NEW_STREAM
    3 steps of episode 7, rewards of 1   Tail(7, is_open=True, length=3, reward_sum=3.0, ...)
    a fourth step that terminates it     Tail(7), so the next episode will name 7 as its previous

A stream's step continues an open episode unless its `obs` differs from the tail's `next_obs`. At
such a discontinuity the step begins a new episode. An episode that is added in parts has a tail
too, but goes on across a discontinuity.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, are_in, objects
from diskreplay.segment.schema import Schema
from diskreplay.segment.timeslices import FIRST_ON_STREAM

# The JSON of an episode's meta when it has none.
NO_META = "{}"

# One observation, in a form that `==` compares bit by bit, so that NaN equals itself. An
# observation with one numeric leaf is that leaf's bytes. Any other is a tuple with a value for each
# leaf. The empty tuple stands for an unknown observation.
ExactRow = bytes | tuple[object, ...]

# A program may use a new stream for every episode, so only this many streams without an open
# episode are remembered. A forgotten stream loses only the link to its last episode.
_IDLE_STREAMS_KEPT = 4096
# This many tails may always stay in `Tails.recent`.
_FEW_STREAMS = 16
# In `Tails.older`, a leaf of `next_obs` that is longer than this is replaced by its hash.
_LARGEST_KEPT_LEAF = 256


class Tail(NamedTuple):
    """The state of one stream after its latest step.

    Attributes:
        episode_id: The stream's latest episode; `FIRST_ON_STREAM` if it has had none.
        meta: The JSON meta of that episode while it is open, and then that of the next episode.
        is_open: Whether the episode can go on. The attributes below matter only if it can.
        length: The episode's steps so far, which is the timestep of its next step. It is 0 if the
            episode is not open, or if a rebase has opened it and no step has come yet.
        reward_sum: The sum of the episode's rewards so far.
        previous_episode: The episode before it on this stream, as a record would give it.
        next_obs: The observation that its last step led to; empty if that is unknown.
    """

    episode_id: int = FIRST_ON_STREAM
    meta: str = NO_META
    is_open: bool = False
    length: int = 0
    reward_sum: float = 0.0
    previous_episode: int = FIRST_ON_STREAM
    next_obs: ExactRow = ()


# The tail of a stream that has had no step. Giving a stream this tail forgets the stream.
NEW_STREAM = Tail()
# The dtype of an array of tails. It has the fields of `Tail`.
TAIL = np.dtype(list(zip(Tail._fields, ["i8", "O", "?", "i8", "f8", "i8", "O"], strict=True)))


class Tails(NamedTuple):
    """An immutable map from stream numbers to tails.

    A single dict would have to be copied at every change, and an imported log can have a million
    streams open at once. So the map has three layers. A lookup tries `recent`, then `staged`, then
    `older`, and takes the first tail that it finds.

    Attributes:
        older: The large layer, which is rebuilt rarely. Its streams are in the order in which
            their tails were merged into it, oldest first.
        recent: The small layer, which takes the changes, and is merged into `older` once it grows.
        staged_streams: The streams that had rows in the last closed stage, in rising order.
        staged: Their tails, as an array of `TAIL`. A simulator with thousands of streams asks for
            all of them again in the next stage, and an array answers without a Python loop.
    """

    older: Mapping[int, Tail] = {}
    recent: Mapping[int, Tail] = {}
    staged_streams: Array = NO_INDEXES
    staged: Array = np.zeros(0, TAIL)

    def get(self, stream: int) -> Tail:
        """Return the stream's tail, which is `NEW_STREAM` for an unknown stream."""
        if (tail := self.recent.get(stream)) is not None:
            return tail
        if len(streams := self.staged_streams):
            place = min(int(streams.searchsorted(stream)), len(streams) - 1)
            if streams.item(place) == stream:
                return Tail(*self.staged.item(place))
        return self.older.get(stream, NEW_STREAM)

    def take(self, streams: Array) -> Array:
        """Return the tails of many streams, as an array of `TAIL`."""
        is_recent = are_in(streams, _sorted_streams(self.recent))
        is_staged = are_in(streams, self.staged_streams) & ~is_recent
        places = self.staged_streams.searchsorted(streams)
        # This is right for the streams that `is_staged` marks. The others are overwritten below.
        tails = (
            self.staged.take(places, mode="clip")
            if is_staged.any()
            else np.empty(len(streams), TAIL)
        )
        (other_places,) = (~is_staged).nonzero()
        other_streams = streams[other_places].tolist()
        tails[other_places] = np.fromiter(map(self.get, other_streams), TAIL, len(other_streams))
        return tails

    def all(self) -> dict[int, Tail]:
        """Return the tail of every remembered stream."""
        return {**self.older, **self._staged_as_dict(slice(None)), **self.recent}

    def with_changes(self, changes: Mapping[int, Tail]) -> "Tails":
        """Return a map in which these tails replace their streams' earlier ones."""
        recent = {**self.recent, **changes}
        changed = Tails(self.older, recent, self.staged_streams, self.staged)
        # Each change copies `recent`, and each merge copies all tails. A limit near the square root
        # of their number balances the two costs.
        if len(recent) <= _FEW_STREAMS + 4 * math.isqrt(len(self.older) + len(self.staged)):
            return changed
        return changed._merged_into_older()

    def bounded(self, capacity: int | None) -> "Tails":
        """Return a map that spends less memory on streams that may never go on. Called at a flush.

        Besides merging the layers, this forgets the oldest open episodes if there are far more of
        them than the table's `capacity`. Each has at least one step, so all but the newest
        `capacity` of them are wholly evicted.
        """
        tails = self._merged_into_older() if len(self.recent) > _FEW_STREAMS else self
        if capacity is None or len(tails.older) <= capacity + 2 * _IDLE_STREAMS_KEPT:
            return tails
        open_streams = [stream for stream, tail in tails.older.items() if tail.length]
        evicted = set(open_streams[: -(capacity + _IDLE_STREAMS_KEPT)])
        return tails._replace(
            older={stream: tail for stream, tail in tails.older.items() if stream not in evicted}
        )

    def _merged_into_older(self) -> "Tails":
        """Return a map that has only the layer `older`.

        The tails that move there keep only hashes of large observations. Of the idle streams that
        were there already, the oldest are forgotten. A stream is idle if it has no open episode and
        no meta for the next one.
        """
        newer = self._staged_as_dict(slice(None)) | dict(self.recent)
        older = {stream: tail for stream, tail in self.older.items() if stream not in newer}
        idle_streams = [
            stream for stream, tail in older.items() if not tail.is_open and tail.meta == NO_META
        ]
        for stream in idle_streams[:-_IDLE_STREAMS_KEPT]:
            del older[stream]
        for stream, tail in newer.items():
            if tail is not NEW_STREAM:  # That needs no entry, since `get` falls back on it.
                older[stream] = _with_large_leaves_hashed(tail)
        return Tails(older)

    def with_staged(self, streams: Array, tails: Array) -> "Tails":
        """Return a map with the tails that a closed stage has left. The `streams` are distinct."""
        order = streams.argsort()
        streams = streams.take(order)
        # The new layer replaces `staged`, and `recent` must not hide any of its streams. So the
        # tails of all other streams in those two layers make up the new `recent`.
        other_tails = self._staged_as_dict(~are_in(self.staged_streams, streams))
        recent_streams = _sorted_streams(self.recent)
        other_recent_streams = recent_streams[~are_in(recent_streams, streams)].tolist()
        other_tails |= {stream: self.recent[stream] for stream in other_recent_streams}
        rest = Tails(self.older).with_changes(other_tails)
        return Tails(rest.older, rest.recent, streams, tails.take(order))

    def _staged_as_dict(self, chosen: Array | slice) -> dict[int, Tail]:
        """Return the entries of the layer `staged` that the mask or slice `chosen` selects."""
        tails = map(Tail._make, self.staged[chosen].tolist())
        return dict(zip(self.staged_streams[chosen].tolist(), tails, strict=True))


def _sorted_streams(tails: Mapping[int, Tail]) -> Array:
    return np.array(sorted(tails), np.int64)


def exact_rows(leaves: Sequence[Array], rows: Array) -> Array:
    """Return an object array with the `ExactRow` of each of these rows of an observation.

    `leaves` has an array for each leaf of the observation. Without leaves, every result is the
    empty tuple.
    """
    values_by_leaf = []
    for leaf in leaves:
        values = leaf[rows]
        if values.dtype.kind != "O":  # View each row as one value, which `tolist` turns into bytes.
            values = np.frombuffer(values.tobytes(), f"V{leaf[0].nbytes}")
        values_by_leaf.append(values.tolist())
    if len(leaves) == 1 and leaves[0].dtype.kind != "O":
        return objects(values_by_leaf[0], len(rows))
    return objects(zip(*values_by_leaf, strict=True) if leaves else [()] * len(rows), len(rows))


class _HashedLeaf:
    """Stands for a large leaf in an `ExactRow`, and equals any value with the same 64-bit hash."""

    __slots__ = ("_hash",)

    def __init__(self, leaf: object) -> None:
        self._hash = hash(leaf)

    def __eq__(self, other: object) -> bool:
        return hash(other) == self._hash


def _with_large_leaves_hashed(tail: Tail) -> Tail:
    """Return the tail with a hash for each large leaf of `next_obs`, so that it holds no image."""

    def hashed_if_large(leaf: object) -> Any:
        is_large = isinstance(leaf, bytes | str) and len(leaf) > _LARGEST_KEPT_LEAF
        return _HashedLeaf(leaf) if is_large else leaf

    row = tail.next_obs
    hashed_row = (
        tuple(map(hashed_if_large, row)) if isinstance(row, tuple) else hashed_if_large(row)
    )
    return tail if hashed_row is row else tail._replace(next_obs=hashed_row)


class _AnyLeaf:
    """Stands for an unknown leaf in an `ExactRow`, and equals everything."""

    def __eq__(self, other: object) -> bool:
        return True


def exact_row_for_schema(row: ExactRow, old: Schema, new: Schema) -> ExactRow:
    """Convert an observation of the `old` schema, so that it compares with those of the `new`.

    A leaf that was added or replaced since then matches any value. If no leaf is unchanged, the
    result is the unknown observation.
    """
    if not row or old is new:
        return row
    old_leaves = zip(old.obs, row if isinstance(row, tuple) else [row], strict=True)
    unchanged = {path: leaf for path, leaf in old_leaves if new.has_same_column(old, path)}
    if not unchanged:
        return ()
    if len(new.obs) == 1 and not new.columns[new.obs[0]].layout.is_variable:
        return cast(bytes, unchanged[new.obs[0]])
    return tuple(unchanged.get(path, _AnyLeaf()) for path in new.obs)
