"""Merges neighbouring segments, and drops their dead steps. The order of steps stays."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.kernels import spread
from diskreplay.read.row_reader import RowReader, uncached_reader
from diskreplay.segment import encoding, timeslices
from diskreplay.segment.column import to_json
from diskreplay.segment.schema import META, stored_schema
from diskreplay.segment.schema_changes import generation_of
from diskreplay.storage import names
from diskreplay.storage.commit import Committer
from diskreplay.storage.index import Index, Segment, TableState
from diskreplay.storage.labels import Labels
from diskreplay.storage.log import Log

# A merged segment is built in memory, so it grows only to about this weight.
FULL_WEIGHT = 32 << 20
_FEWEST_MERGED = 8
_MOST_MERGED = 512
# With this much growth at each merge, a byte is written only a few times in all.
_LEAST_GROWTH = 4
_RAW_BYTES_PER_WEIGHT = 16
# A merge drops its inputs, which take disk for the grace period beside what is evicted. So a table
# with a capacity keeps up to this many segments as they are, unless they are mostly overhead.
_SEGMENTS_LEFT_UNMERGED = 128
_SMALLEST_FULL_WEIGHT = 64 << 10
# And since a segment's file stays until its last step is evicted, none gets a larger share.
_LARGEST_SHARE = 1 / 16

AdjacentSegments = Sequence[Segment]


class Cancelled(Exception):  # noqa: N818
    """Raised by a merge's `pause` to end it."""


def next_due_merge(state: TableState, most_raw_bytes: float) -> AdjacentSegments:
    """Neighbours that are worth merging now, if there are any."""
    all_segments, full = state.segments, FULL_WEIGHT
    if state.capacity is not None:
        full = _full_weight(len(all_segments), sum(map(_weight, all_segments)))
    for stop in range(len(all_segments), 0, -1):
        best, total, largest, raw = stop, 0, 0, 0
        for start in range(stop - 1, max(stop - _MOST_MERGED, 0) - 1, -1):
            weight, raw = _weight(all_segments[start]), raw + all_segments[start].raw_bytes
            if 2 * weight >= full or total >= full or raw > most_raw_bytes:
                break
            total, largest = total + weight, max(largest, weight)
            grows = stop - start >= _FEWEST_MERGED and total >= _LEAST_GROWTH * largest
            best = start if grows or total >= full else best
        if best < stop:
            return all_segments[best:stop]
    budgets = state.budgets()
    for segment in all_segments:
        live = min(segment.kept, budgets[segment.file.name])
        is_mostly_waste = segment.dead > live or _is_mostly_replaced(segment)
        if is_mostly_waste and segment.raw_bytes <= most_raw_bytes:
            return [segment]
    return ()


def expected_merges(commit_bytes: float, table_bytes: float) -> tuple[int, float]:
    """About how often writers rewrite each step of a full table, and how large its segments get."""
    full = _full_weight(table_bytes / commit_bytes, table_bytes)
    merges = max(math.ceil(math.log(full / 2 / commit_bytes, _FEWEST_MERGED)), 0)
    return merges, full if merges else commit_bytes


def full_size_merges(state: TableState) -> list[list[Segment]]:
    """All segments, in runs that each make one of full size."""
    runs, total = list[list[Segment]](), FULL_WEIGHT
    for segment in state.segments:
        total += _weight(segment)
        if total > FULL_WEIGHT or len(runs[-1]) >= _MOST_MERGED:
            runs.append([])
            total = _weight(segment)
        runs[-1].append(segment)
    return runs


def merge(
    log: Log,
    committer: Committer,
    index: Index,
    table: str,
    run: AdjacentSegments,
    pause: Callable[[], None],
    labels: Labels | None = None,
) -> bool:
    """Replace `run` by one segment. False if the table changed so that it could not be.

    `pause` is called between blocks of rows. With the `labels` of `index`, the meta that they
    replace is dropped too.
    """
    state, backend = index.table(table), log.backend
    budgets = state.budgets()
    with uncached_reader(backend, stored_schema(backend.location, index, table)) as reader:
        parts = [
            timeslices.live_part(records, state.deleted, budgets[entry.file.name])
            for entry, records in zip(run, reader.attach(run), strict=True)
        ]
        merged = rewrite(reader, log, index, table, timeslices.joined(parts), pause, labels)
    replaced = {entry.file.name: () for entry in run} | {run[0].file.name: merged}
    landed = []

    def change(newest: Index) -> Index:
        now = newest.table(table)
        first = now.segments.index(run[0]) if run[0] in now.segments else len(now.segments)
        landed.append(
            now.segments[first : first + len(run)] == tuple(run)
            and now.deleted == state.deleted
            # A restore can make steps live again that were left out as evicted.
            and generation_of(newest, table) == generation_of(index, table)
            and all(names.version_seen(entry.file.name) >= newest.horizon for entry in merged)
        )
        return newest.with_table(table, now.with_replaced(replaced)) if landed[-1] else newest

    committer.commit(change)
    if not landed[-1]:
        for entry in merged:
            backend.delete(entry.file.name)
    return landed[-1]


def rewrite(
    reader: RowReader,
    log: Log,
    index: Index,
    table: str,
    records: Array,
    pause: Callable[[], None] = lambda: None,
    labels: Labels | None = None,
) -> tuple[Segment, ...]:
    """Write the segment for records at `reader`'s addresses; none if there are no records."""
    if not len(records):
        return ()
    (first_file,) = reader.files_at(records["slice_address"][:1])
    order = reader.segments[first_file].header.attributes["order"]
    about = encoding.SegmentOrigin(index, table, order)
    data, entry = encoding.encode(
        about, reader.schema, *repacked(reader, records, labels or {}, pause)
    )
    entry = entry.renamed(names.new_segment(max(log.index.version, index.version)))
    log.backend.write(entry.file.name, data)
    return (entry,)


def repacked(
    reader: RowReader, records: Array, labels: Labels, pause: Callable[[], None] = lambda: None
) -> tuple[Array, encoding.RowSource, encoding.RowSource]:
    """Records at `reader`'s addresses as a segment of their own has them, and its rows."""
    stops = records["length"].cumsum()
    starts, sources = stops - records["length"], records["address"]
    packed = records.copy()
    packed["address"] = starts
    packed = timeslices.merged(packed)

    def step_rows(path: str, start: int, stop: int) -> Array:
        pause()
        part = slice(stops.searchsorted(start, "right"), starts.searchsorted(stop))
        first, last = np.maximum(starts[part], start), np.minimum(stops[part], stop)
        addresses = spread(sources[part] + first - starts[part], last - first)
        return reader.gather_to_copy(path, addresses)

    def slice_rows(path: str, start: int, stop: int) -> Array:
        if path == META:
            return metas_without_replaced(reader, packed[start:stop], labels)[0]
        return reader.gather_stored({path: packed["slice_address"][start:stop]})[path]

    return packed, step_rows, slice_rows


def metas_without_replaced(reader: RowReader, records: Array, labels: Labels) -> tuple[Array, int]:
    """The records' meta as JSON, with null for the values that labels hide; and their size."""
    ids, addresses = records["episode_id"].tolist(), records["slice_address"]
    documents, size = reader.gather_stored({META: addresses})[META], 0
    if places := [place for place, episode in enumerate(ids) if episode in labels]:
        for place, meta in zip(places, reader.gather([META], addresses[places])[0], strict=True):
            hidden = [key for key in meta if key in labels[ids[place]] and meta[key] is not None]
            if hidden:
                shorter = to_json("meta", meta | dict.fromkeys(hidden))
                size += max(len(documents[place]) - len(shorter), 1)
                documents[place] = shorter
    return documents, size


def _is_mostly_replaced(segment: Segment) -> bool:
    """Whether the old values of replaced columns take more of its files than all that is read."""
    if not segment.patches:
        return False
    used = segment.data_bytes + sum(file.header_end - file.header_start for file in segment.files)
    return segment.size > max(2 * used, _SMALLEST_FULL_WEIGHT)


def _full_weight(segment_count: float, table_weight: float) -> int:
    """The weight up to which the segments of a table with a capacity are merged."""
    share = _LARGEST_SHARE if segment_count > _SEGMENTS_LEFT_UNMERGED else 0
    return min(max(int(share * table_weight), _SMALLEST_FULL_WEIGHT), FULL_WEIGHT)


def _weight(segment: Segment) -> int:
    """Its size on disk, or more if it is so compressible that rewriting it would take long."""
    return max(segment.size, segment.raw_bytes // _RAW_BYTES_PER_WEIGHT)
