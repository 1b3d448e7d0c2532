"""Finds the steps that a handle can still come to see, by a refresh or by a restore.

The saved priorities of those steps have to be kept, even while the sampler does not see them.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from diskreplay.sampling.priorities.range_map import NO_RANGES, RangeMap
from diskreplay.segment import encoding
from diskreplay.storage.index import Index, Segment, TableState, Tag
from diskreplay.storage.log import load_newest, load_tagged
from diskreplay.storage.readable_backend import ReadableBackend


class StoredIds:
    """Reads the step ids in the segments of one table. It reads each tag and segment only once."""

    def __init__(self, backend: ReadableBackend, table: str) -> None:
        self._backend = backend
        self._table = table
        self._segments_by_tag: dict[Tag, tuple[Segment, ...]] = {}
        self._ids_by_segment: dict[str, RangeMap] = {}

    def in_versions(self, any_index: Index, own_version: int, displaced_count: int) -> RangeMap:
        """Return the ids in the segments of every tag, and of the newest version.

        If the newest is `own_version`, only its `displaced_count` oldest live steps count, since
        the handle sees the others. The result may include steps that are dead in those versions.
        `any_index` is an index of the store that is loaded; the lists of segments that it shares
        with the newest index are not read again.
        """
        newest = load_newest(self._backend, any_index)
        self._segments_by_tag = {
            tag: self._segments_of(tag, newest) for tag in newest.tags.values()
        }
        segment_lists = list(self._segments_by_tag.values())
        state = newest.table(self._table)
        if newest.version != own_version:
            segment_lists.append(state.segments)
        elif displaced_count:
            segment_lists.append(tuple(_oldest_segments(state, displaced_count)))
        segments = {segment.file.name: segment for listed in segment_lists for segment in listed}
        self._read_ids([segments[name] for name in segments.keys() - self._ids_by_segment.keys()])
        # Forget the segments that none of these versions lists any more.
        unlisted = self._ids_by_segment.keys() - segments.keys()
        for name in unlisted.difference(*(page.files for page in state.pages)):
            del self._ids_by_segment[name]
        return _union_of_all([self._ids_by_segment[name] for name in segments])

    def _segments_of(self, tag: Tag, newest: Index) -> tuple[Segment, ...]:
        if tag in self._segments_by_tag:
            return self._segments_by_tag[tag]
        return load_tagged(self._backend, tag, newest).table(self._table).segments

    def _read_ids(self, segments: list[Segment]) -> None:
        """Read the records of these segments, and remember their ids."""
        if not segments:
            return
        with contextlib.closing(self._backend.range_reader()) as files:
            headers_and_records = encoding.read_records(files, self._backend.location, segments)
        for segment, (_, records) in zip(segments, headers_and_records, strict=True):
            with_steps = records[records["length"] > 0]
            ids = RangeMap.of(with_steps["first_id"], with_steps["length"])
            self._ids_by_segment[segment.file.name] = ids


def _oldest_segments(state: TableState, live_count: int) -> Iterator[Segment]:
    """Yield the segments that hold the table's oldest `live_count` live steps."""
    evicted_count = sum(page.kept for page in state.pages) - state.live
    left = evicted_count + live_count
    for page in state.pages:
        for segment in page.segments:
            if left <= 0:
                return
            yield segment
            left -= segment.kept


def _union_of_all(sets: list[RangeMap]) -> RangeMap:
    """Return the union of the sets. They may overlap, as a merged segment and its inputs do."""
    starts, stops, _ = map(np.concatenate, zip(NO_RANGES, *sets, strict=True))
    order = starts.argsort()
    # Let each range start where all earlier ones have stopped, which may leave it empty.
    stops = np.maximum.accumulate(stops[order])
    starts = np.maximum(starts[order], np.append(0, stops)[:-1])
    has_ids = starts < stops
    return RangeMap.of(starts[has_ids], (stops - starts)[has_ids])
