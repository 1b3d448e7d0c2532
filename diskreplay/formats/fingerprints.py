"""Recognises a source that shares episodes with an earlier import, other than by chance."""

import heapq
import itertools
import zlib
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from diskreplay._util import nested
from diskreplay._util.arrays import Array
from diskreplay.formats.choices import FLAGS
from diskreplay.formats.columns import Columns
from diskreplay.formats.flattening import flattened, top_of

_LONGEST_REMEMBERED = 5
# A source in which a larger share of the episodes recur may have any one episode by chance.
_MOST_RECURRING = 0.02
# A run of episodes is long enough if the chance of it is below 2**-_RUN_BITS.
_RUN_BITS, _SHORTEST_RUN, _LONGEST_RUN, _SPREAD_RUNS = 40, 3, 256, 16
# The base of the polynomial hash of runs, and its inverse in uint64.
_BASE = 0x9E3779B97F4A7C15
_INVERSE = pow(_BASE, -1, 2**64)
# These change in an episode that goes on, or whose end is written later.
_NOT_COMPARED = ("next_obs", *FLAGS)


class Fingerprints:
    """A fingerprint is a number of an episode's first steps, and their checksum.

    Runs of consecutive episodes show an overlap. The longest episodes show a source that has grown,
    even a small or reordered one. `earlier` has what `remembered` gave for each earlier import.
    """

    def __init__(self, earlier: list[Mapping[str, Any]]) -> None:
        self._earlier = earlier
        self._unseen = {tuple(pair) for record in earlier for pair in record["episodes"]}
        self._lengths = sorted({length for length, _ in self._unseen})
        self._open: dict[int, tuple[int, dict[str, int]]] = {}
        self._finished = array("q")

    def add(self, table: str, stream: int, block: Columns, count: int, *, is_last: bool) -> None:
        """The next `count` steps of an episode."""
        start, checksums = self._open.pop(stream, (0, {}))
        leaves, seed, done = _compared(block), zlib.crc32(ascii(table).encode()), 0
        for stop in [*(n - start for n in self._lengths if 0 < n - start < count), count]:
            for path, leaf in leaves.items():
                checksums[path] = _checksum(leaf[done:stop], checksums.get(path, seed))
            self._unseen.discard(fingerprint := (start + stop, sum(checksums.values())))
            done = stop
        if is_last:
            self._finished.extend(fingerprint)
        else:
            self._open[stream] = start + count, checksums

    def add_many(self, table: str, block: Columns, stops: Array) -> None:
        """Whole episodes. Their first steps matter only if there was an earlier import."""
        parts = list(itertools.starmap(slice, itertools.pairwise([0, *stops.tolist()])))
        if self._earlier:
            for rows in parts:
                self.add(
                    table, -1, nested.rows_of(block, rows), rows.stop - rows.start, is_last=True
                )
            return
        seed, leaves = zlib.crc32(ascii(table).encode()), _compared(block).values()
        checksums = np.sum([[_checksum(leaf[rows], seed) for rows in parts] for leaf in leaves], 0)
        self._finished.frombytes(np.column_stack([np.diff(stops, prepend=0), checksums]).tobytes())

    def remembered(self, source: str) -> dict[str, Any]:
        """What another source is unlikely to have by chance."""
        lengths, checksums, counts = self._episodes()
        bits, longest = np.log2(len(counts) / counts), []
        if np.mean(counts > 1) <= _MOST_RECURRING:
            bits = np.maximum(bits, lengths * (counts == 1))
            pairs = zip(
                map(int, lengths[counts == 1]), map(int, checksums[counts == 1]), strict=True
            )
            longest = list(map(list, heapq.nlargest(_LONGEST_REMEMBERED, pairs)))
        runs = [[len(run), _run_hashes(run, len(run)).item()] for run in _runs(checksums, bits)]
        return {"source": source, "episodes": longest, "runs": runs}

    def repeated_source(self) -> str | None:
        """The name of an earlier source, of which a run or most long episodes have come again."""
        _, checksums, counts = self._episodes()
        for record in self._earlier:
            if record["episodes"] and np.mean(counts > 1) <= _MOST_RECURRING:
                share = np.mean([tuple(pair) not in self._unseen for pair in record["episodes"]])
                if share == 1 or (share > 0.5 and record["episodes"][0][0] > 1):
                    return str(record["source"])
            if any(hashed in _run_hashes(checksums, count) for count, hashed in record["runs"]):
                return str(record["source"])
        return None

    def _episodes(self) -> tuple[Array, Array, Array]:
        """Each episode's length and checksum, and how often the source has that episode."""
        unfinished = [n for steps, own in self._open.values() for n in (steps, sum(own.values()))]
        lengths, checksums = np.array(self._finished + array("q", unfinished)).reshape(-1, 2).T
        _, kinds, counts = np.unique(checksums, return_inverse=True, return_counts=True)
        return lengths, checksums, counts[kinds]


def _compared(block: Columns) -> dict[str, Array]:
    return {p: leaf for p, leaf in flattened(block).items() if top_of(p) not in _NOT_COMPARED}


def _checksum(rows: Array, seed: int) -> int:
    is_text = rows.dtype.kind == "O"
    data: Any = "".join(map(ascii, rows)).encode() if is_text else np.ascontiguousarray(rows)
    return zlib.crc32(data, seed)


def _runs(checksums: Array, bits: Array) -> Iterator[Array]:
    """Spread over the source, and closer near its end, which a rolling log keeps longest."""
    count = len(checksums)
    spread = (count * place // _SPREAD_RUNS for place in range(_SPREAD_RUNS))
    for start in sorted({*spread, *(max(count - 2**power, 0) for power in range(2, 9))}):
        # A policy that repeats itself does so in other logs too, so each succession counts once.
        successions = {}
        for last in range(start, min(start + _LONGEST_RUN, count)):
            successions[checksums[max(last - 1, start)], checksums[last]] = bits[last]
            if last - start + 1 >= _SHORTEST_RUN and sum(successions.values()) >= _RUN_BITS:
                yield checksums[start : last + 1]
                break


def _run_hashes(checksums: Array, count: int) -> Array:
    """One for each run of `count` episodes, small enough for any reader of JSON."""
    powers, inverses = (np.full(len(checksums), n, np.uint64).cumprod() for n in (_BASE, _INVERSE))
    sums = np.insert((checksums.astype(np.uint64) * powers).cumsum(), 0, 0)
    windows = sums[count:] - sums[:-count]
    return np.asarray(windows * inverses[: len(windows)] >> 11)
