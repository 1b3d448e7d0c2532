"""Finds the steps that a handle can still come to see, by a refresh or by a restore."""

import contextlib

import numpy as np

from diskreplay.sampling.priorities.range_map import NO_RANGES, RangeMap
from diskreplay.segment import encoding
from diskreplay.storage.index import Index, Segment, Tag
from diskreplay.storage.log import load_newest, load_tagged
from diskreplay.storage.readable_backend import ReadableBackend


class StoredIds:
    """The step ids in the segments of one table. Each tag and each segment is read only once."""

    def __init__(self, backend: ReadableBackend, table: str) -> None:
        self._backend = backend
        self._table = table
        self._tagged: dict[Tag, tuple[Segment, ...]] = {}
        self._by_segment: dict[str, RangeMap] = {}

    def beyond(self, known: Index, version: int) -> RangeMap:
        """At least the steps of each tag, and of the newest version unless that is `version`.

        `known` is any index of the store, whose pages need not be read again.
        """
        newest = load_newest(self._backend, known)
        self._tagged = {tag: self._segments_of(tag, newest) for tag in newest.tags.values()}
        versions = [*self._tagged.values()]
        if newest.version != version:
            versions.append(newest.table(self._table).segments)
        segments = {segment.file.name: segment for own in versions for segment in own}
        self._read([segments[name] for name in segments.keys() - self._by_segment.keys()])
        self._by_segment = {name: self._by_segment[name] for name in segments}
        return _covered_by(list(self._by_segment.values()))

    def _segments_of(self, tag: Tag, newest: Index) -> tuple[Segment, ...]:
        if tag in self._tagged:
            return self._tagged[tag]
        return load_tagged(self._backend, tag, newest).table(self._table).segments

    def _read(self, segments: list[Segment]) -> None:
        if not segments:
            return
        with contextlib.closing(self._backend.range_reader()) as files:
            headers = encoding.read_records(files, self._backend.location, segments)
        for segment, (_, records) in zip(segments, headers, strict=True):
            with_steps = records[records["length"] > 0]
            runs = RangeMap.of(with_steps["first_id"], with_steps["length"])
            self._by_segment[segment.file.name] = runs


def _covered_by(parts: list[RangeMap]) -> RangeMap:
    """The union of sets that may overlap, as a merged segment does with its tagged sources."""
    starts, stops, _ = map(np.concatenate, zip(NO_RANGES, *parts, strict=True))
    order = starts.argsort()
    stops = np.maximum.accumulate(stops[order])
    starts = np.maximum(starts[order], np.append(0, stops)[:-1])
    return RangeMap.of(starts[starts < stops], (stops - starts)[starts < stops])
