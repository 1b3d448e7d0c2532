"""Decides which of the store's streams each row of a batch continues.

A row's *label* is its trajectory id. In a batch without ids, it is the environment's place in the
batch. A *piece* is rows of one label in time order, and a *tail* is where an unfinished piece left
off. Within a piece, the store itself ends an episode at a flag, and wherever a next observation is
not the following one.

A piece continues a tail if no other of its label led to the piece's first observation, and if no
reset can have given that observation. A *counter* among the observations shows that. Without one,
it takes ids that have each stood for one episode. A second collector counts its ids from 0 again,
so it also takes a lower id that has ended, or else an observation that has begun no episode.
"""

import collections
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay._runtime.lifecycle import log
from diskreplay._util.arrays import Array
from diskreplay._util.nested import rows_of_dicts
from diskreplay.errors import SchemaError
from diskreplay.segment.schema import NEXT_OBS, OBS, TERMINATEDS, TRUNCATEDS
from diskreplay.store.handle import Handle

COUNTERS = {"step_count", "is_init"}
# Each collector, or each source of rollouts, can have a tail with the same label.
_TAILS_OF_A_LABEL = 16
# Of labels, and of first observations. To forget a tail only leaves its episode unfinished.
_REMEMBERED = 1 << 15
# Shorter runs go in step by step, since each `add` stores one more observation and a record.
_SHORTEST_ADD, _SHORTEST_ADD_OF_LARGE_OBS, _LARGE_OBS_BYTES = 4, 16, 1024
_FEWEST_IN_A_VECTOR = 3


class Joiner:
    """Adds batches to a table, and remembers their tails.

    If the view `reads_several_steps`, a batch that may or may not follow a reset is refused.
    """

    def __init__(self, handle: Handle, *, reads_several_steps: bool) -> None:
        self._handle, self._reads_several_steps = handle, reads_several_steps
        self._first_stream = self._next_stream = handle.writer().new_streams()
        # Streams whose last episode has finished.
        self._idle_streams: list[int] = []
        # By label, oldest first: the hash of each tail's next observation, and its stream.
        self._tails: dict[tuple[bool, int], list[tuple[int, int]]] = {}
        # The hashes of observations with which a piece began and that no tail led to.
        self._starts: collections.OrderedDict[int, None] = collections.OrderedDict()
        # Whether one id has stood for two episodes, as with a second collector.
        self._are_ids_reused = False
        # Collectors count from 0, so another one would reuse this id before any higher one.
        self._lowest_ended_id = math.inf
        self._has_warned = False

    def add(self, columns: Mapping[str, Any], labels: Array, has_ids: bool, is_flat: bool) -> Array:
        """Add checked rows, and return their step ids.

        `is_flat` says that the rows of one label may be those of several environments.
        """
        order = labels.argsort(kind="stable")
        is_first = np.ones(len(order), bool)
        is_first[1:] = labels[order[1:]] != labels[order[:-1]]
        if is_flat:  # Only a first observation tells where the next environment's rows may begin.
            hashes = _hashes(columns[OBS], order)
            is_first |= [seen in self._starts or seen == hashes[0] for seen in hashes]
        (starts,) = is_first.nonzero()
        stops = np.append(starts[1:], len(order))
        in_batch_order = order[starts].argsort()
        starts, stops = starts[in_batch_order], stops[in_batch_order]
        firsts, lasts = order[starts], order[stops - 1]
        numbers, first_hashes = labels[firsts].tolist(), _hashes(columns[OBS], firsts)
        if has_ids and any(map(self._is_reused, numbers, first_hashes)):
            self._are_ids_reused = True
        are_ids_unique = has_ids and not self._are_ids_reused
        pieces = zip(
            numbers,
            first_hashes,
            _hashes(columns[NEXT_OBS], lasts),
            (columns[TERMINATEDS][lasts] | columns[TRUNCATEDS][lasts]).tolist(),
            map(slice, starts.tolist(), stops.tolist()),
            strict=True,
        )

        runs: dict[int, list[int]] = {}
        ordered_rows = order.tolist()
        # The streams that are idle after this batch. The last may be that of the previous piece.
        finished: list[int] = []
        was_done = False
        has_counter = type(columns[OBS]) is dict and not COUNTERS.isdisjoint(columns[OBS])
        for number, first_obs, last_obs, is_done, rows in pieces:
            label = has_ids, number
            tails = self._tails.pop(label, [])
            may_be_reset = first_obs in self._starts and number <= self._lowest_ended_id
            is_no_reset = has_counter or (are_ids_unique and not may_be_reset)
            stream = self._take_tail(tails, first_obs, is_no_reset)
            if stream is None:
                stream = finished.pop() if was_done else self._idle_stream()
            runs.setdefault(stream, []).extend(ordered_rows[rows])
            if was_done := is_done:
                finished.append(stream)
                if has_ids and not tails:
                    self._lowest_ended_id = min(self._lowest_ended_id, number)
            else:
                tails.append((last_obs, stream))
            self._tails[label] = tails
        if len(self._tails) > 2 * _REMEMBERED:
            self._tails = dict(list(self._tails.items())[-_REMEMBERED:])
        try:
            ids = self._write(columns, runs)
        except BaseException:
            self._forget_tails()
            raise
        self._idle_streams += finished
        return ids

    def _forget_tails(self) -> None:
        """After a batch that was not added, the tails may be ahead of what the store has."""
        self._tails.clear()
        self._lowest_ended_id = math.inf

    def _is_reused(self, traj_id: int, first_obs: int) -> bool:
        """Whether the id is known, and none of its episodes led to this observation."""
        tails = self._tails.get((True, traj_id))
        return tails is not None and all(first_obs != last_obs for last_obs, _ in tails)

    def _idle_stream(self) -> int:
        """Return a stream that has no open episode."""
        if self._idle_streams:
            return self._idle_streams.pop()
        self._next_stream += 1
        return self._next_stream - 1

    def _take_tail(
        self, tails: list[tuple[int, int]], first_obs: int, is_no_reset: bool
    ) -> int | None:
        """Remove the tail whose stream a piece goes to, and return that stream, if there is one.

        Tails that are in doubt stay, so that another piece is in doubt about them too.
        """
        fitting = [tail for tail in tails if tail[0] == first_obs]
        if len(fitting) == 1 and is_no_reset:
            tails.remove(fitting[0])
            return fitting[0][1]
        if not fitting:
            self._starts[first_obs] = None
            self._starts.move_to_end(first_obs)
            if len(self._starts) > _REMEMBERED:
                self._starts.popitem(last=False)
        elif not is_no_reset and self._reads_several_steps:
            self._forget_tails()
            raise SchemaError(
                "DiskReplayBuffer cannot tell whether this batch continues an episode or follows a "
                "reset, and its view reads several steps of an episode. Nothing was added. Give "
                "the environment a StepCounter, and use a new table."
            )
        elif not is_no_reset and not self._has_warned:
            self._has_warned = True
            log.warning(
                "DiskReplayBuffer cannot tell whether a batch continues an episode or follows a "
                "reset. It stores every step and draws it as given, but marks such episodes as "
                "unfinished. To have them joined, give the environment a StepCounter."
            )
        if len(tails) < _TAILS_OF_A_LABEL:
            return None
        # The store begins a new episode here, and its views notice if that happens at every step.
        last_obs, stream = tails.pop(0)
        return None if last_obs == first_obs else stream

    def _write(self, columns: Mapping[str, Any], runs: dict[int, list[int]]) -> Array:
        """Add each stream's rows, in few calls. Returns the step id of each row."""
        writer, ids = self._handle.writer(), np.empty(len(columns[TERMINATEDS]), np.int64)
        longest, width = max(map(len, runs.values())), self._next_stream - self._first_stream
        is_large = sum(leaf[:1].nbytes for leaf in _leaves(columns[OBS])) > _LARGE_OBS_BYTES
        if longest >= max(_SHORTEST_ADD_OF_LARGE_OBS if is_large else _SHORTEST_ADD, len(runs)):
            for stream, run in runs.items():
                rows = np.array(run)
                ids[rows] = writer.add(rows_of_dicts(columns, rows), stream)
        elif len(runs) < max(_FEWEST_IN_A_VECTOR, width / 16):
            for stream, run in runs.items():
                for row in run:
                    ids[row] = writer.add_step(rows_of_dicts(columns, row), stream)
        else:
            # Each vector step is over all our streams, since those of a stage must not overlap.
            streams = range(self._first_stream, self._next_stream)
            by_stream = [runs.get(stream, ()) for stream in streams]
            grid = np.array(list(itertools.zip_longest(*by_stream, fillvalue=-1)))
            for rows, skip in zip(grid, grid < 0, strict=True):
                step_ids = writer.add_vector_step(
                    rows_of_dicts(columns, rows), skip, self._first_stream
                )
                ids[rows[~skip]] = step_ids[~skip]
        return ids


def _leaves(obs: Any) -> list[Array]:
    """Return the parts by name, since TorchRL's order differs between the root and "next"."""
    if type(obs) is not dict:
        return [obs]
    return [leaf for name in sorted(obs) for leaf in _leaves(obs[name])]


def _hashes(obs: Any, rows: Array) -> list[int]:
    """Hash these rows' bits. The store compares them exactly, so a collision joins nothing."""
    parts = [_bits(leaf.take(rows, axis=0)) for leaf in _leaves(obs) if leaf.size]
    return list(map(hash, zip(*parts, strict=True)))


def _bits(rows: Array) -> Any:
    """Return a list with each row's bytes, or with its text."""
    if rows.dtype != object:
        rows = rows.reshape(len(rows), -1).view(f"V{rows.nbytes // len(rows)}").ravel()
    return rows.tolist()
