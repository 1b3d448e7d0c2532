"""Recognises a source that has grown since it was imported, by the episodes that it still has."""

import heapq
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay import _nested
from diskreplay._arrays import Array
from diskreplay.formats.choices import FLAGS
from diskreplay.formats.columns import Columns
from diskreplay.formats.flattening import flattened, top_of

_EPISODES_REMEMBERED = 5
# These change in an episode that goes on, or whose end is written later.
_NOT_COMPARED = ("next_obs", *FLAGS)


class Fingerprints:
    """A fingerprint is a number of an episode's first steps, and their checksum.

    `earlier` has what `remembered` gave for each earlier import.
    """

    def __init__(self, earlier: list[Mapping[str, Any]]) -> None:
        self._earlier = earlier
        self._unseen = {tuple(pair) for record in earlier for pair in record["episodes"]}
        self._lengths = sorted({length for length, _ in self._unseen})
        self._open: dict[int, tuple[int, dict[str, int]]] = {}
        self._longest: list[tuple[int, int]] = []

    def add(self, table: str, stream: int, block: Columns, count: int, *, is_last: bool) -> None:
        """The next `count` steps of an episode."""
        start, checksums = self._open.pop(stream, (0, {}))
        leaves = {p: leaf for p, leaf in flattened(block).items() if top_of(p) not in _NOT_COMPARED}
        seed, done = zlib.crc32(ascii(table).encode()), 0
        for stop in [*(n - start for n in self._lengths if 0 < n - start < count), count]:
            for path, leaf in leaves.items():
                rows = np.ascontiguousarray(leaf[done:stop])
                data: Any = "".join(map(ascii, rows)).encode() if rows.dtype.kind == "O" else rows
                checksums[path] = zlib.crc32(data, checksums.get(path, seed))
            self._unseen.discard(fingerprint := (start + stop, sum(checksums.values())))
            done = stop
        if is_last:
            self._longest = heapq.nlargest(_EPISODES_REMEMBERED, {*self._longest, fingerprint})
        else:
            self._open[stream] = start + count, checksums

    def add_many(self, table: str, block: Columns, stops: Array) -> None:
        """Whole episodes. Unless there was an earlier import, only the longest matter."""
        lengths = np.diff(stops, prepend=0)
        for each in lengths.argsort()[0 if self._earlier else -_EPISODES_REMEMBERED :]:
            rows = _nested.rows_of(block, slice(stops[each] - lengths[each], stops[each]))
            self.add(table, -1, rows, lengths.item(each), is_last=True)

    def remembered(self, source: str) -> dict[str, Any]:
        """The longest episodes, which another source is least likely to have by chance."""
        unfinished = ((n, sum(checksums.values())) for n, checksums in self._open.values())
        longest = heapq.nlargest(_EPISODES_REMEMBERED, {*self._longest, *unfinished})
        return {"source": source, "episodes": list(map(list, longest))}

    def repeated_source(self) -> str | None:
        """The name of an earlier source, most of whose remembered episodes have come again."""
        for record in self._earlier:
            if np.mean([tuple(pair) not in self._unseen for pair in record["episodes"]]) > 0.5:
                return str(record["source"])
        return None
