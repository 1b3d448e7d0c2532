"""Compaction: merges adjacent segments into one, and leaves out their dead steps.

Every flush writes a segment, so a table gathers many small ones. A merge keeps the order of the
steps, because eviction goes by that order. It writes the new segment first, and then commits it in
place of the old ones, unless the table has meanwhile changed in a way that makes the result wrong.

A segment's *weight* measures how much work it is to rewrite: see `_weight`.
"""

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
# The number of segments in one merge. Fewer are merged only if they reach the full weight.
_FEWEST_MERGED = 8
_MOST_MERGED = 512
# The result must weigh this many times the largest input, so a byte is rewritten only a few times.
_LEAST_GROWTH = 4
_RAW_BYTES_PER_WEIGHT = 16
# The inputs of a merge stay on disk for the grace period, beside the evicted segments. So a table
# with a capacity keeps up to this many segments unmerged, unless they are mostly file overhead.
_SEGMENTS_LEFT_UNMERGED = 128
_SMALLEST_FULL_WEIGHT = 64 << 10
# A segment's file stays until its last step is evicted. So in a table with a capacity, a segment
# grows only to this share of the table.
_LARGEST_SHARE = 1 / 16

# Segments that follow one another in their table, oldest first.
AdjacentSegments = Sequence[Segment]


class MergeCancelled(Exception):  # noqa: N818
    """Raised by the `check_cancelled` callback of a merge, to abandon the merge."""


def next_due_merge(state: TableState, most_raw_bytes: float) -> AdjacentSegments:
    """Return the segments that are worth merging now; none if there is nothing to do.

    The first choice is the newest range of small segments that a merge would make much larger, or
    full. The second is a single segment that is mostly dead data. Either holds at most
    `most_raw_bytes` of uncompressed data.
    """
    segments = state.segments
    full_weight = FULL_WEIGHT
    if state.capacity is not None:
        full_weight = _full_weight_with_capacity(len(segments), sum(map(_weight, segments)))
    for stop in range(len(segments), 0, -1):
        # Extend a range backwards from `stop`, and remember the longest that is worth merging.
        best_start = stop
        total_weight = largest_weight = raw_bytes = 0
        for start in range(stop - 1, max(stop - _MOST_MERGED, 0) - 1, -1):
            weight = _weight(segments[start])
            raw_bytes += segments[start].raw_bytes
            is_large_enough = 2 * weight >= full_weight
            if is_large_enough or total_weight >= full_weight or raw_bytes > most_raw_bytes:
                break
            total_weight += weight
            largest_weight = max(largest_weight, weight)
            grows_enough = (
                stop - start >= _FEWEST_MERGED and total_weight >= _LEAST_GROWTH * largest_weight
            )
            if grows_enough or total_weight >= full_weight:
                best_start = start
        if best_start < stop:
            return segments[best_start:stop]
    budgets = state.budgets()
    for segment in segments:
        # `kept` leaves out the deleted steps, which `dead` counts, and the budget the evicted ones.
        live_steps = min(segment.kept, budgets[segment.file.name])
        is_mostly_waste = segment.dead > live_steps or _is_mostly_replaced(segment)
        if is_mostly_waste and segment.raw_bytes <= most_raw_bytes:
            return [segment]
    return ()


def expected_merges(commit_bytes: float, table_bytes: float) -> tuple[int, float]:
    """Estimate how many merges each step of a full table goes through, and its segments' size."""
    full_weight = _full_weight_with_capacity(table_bytes / commit_bytes, table_bytes)
    # Each merge joins about `_FEWEST_MERGED` segments, until they have half the full weight.
    merges = max(math.ceil(math.log(full_weight / 2 / commit_bytes, _FEWEST_MERGED)), 0)
    return merges, full_weight if merges else commit_bytes


def full_size_merges(state: TableState) -> list[list[Segment]]:
    """Divide all the table's segments into ranges, each of which merges into a full segment."""
    merges: list[list[Segment]] = []
    total_weight = 0
    for segment in state.segments:
        total_weight += _weight(segment)
        if not merges or total_weight > FULL_WEIGHT or len(merges[-1]) >= _MOST_MERGED:
            merges.append([])
            total_weight = _weight(segment)
        merges[-1].append(segment)
    return merges


def merge(
    log: Log,
    committer: Committer,
    index: Index,
    table: str,
    inputs: AdjacentSegments,
    check_cancelled: Callable[[], None],
    labels: Labels | None = None,
) -> bool:
    """Replace `inputs` by one segment with the steps that are live in `index`, and commit.

    Returns False, with the table unchanged, if a commit since `index` has made the result wrong.

    `check_cancelled` is called between blocks of rows, and may raise. If `labels` are given, which
    must be those of `index`, the meta values that they replace are left out too.
    """
    state, backend = index.table(table), log.backend
    budgets = state.budgets()
    with uncached_reader(backend, stored_schema(backend.location, index, table)) as reader:
        live_records = [
            timeslices.live_part(records, state.deleted, budgets[segment.file.name])
            for segment, records in zip(inputs, reader.attach(inputs), strict=True)
        ]
        all_records = timeslices.joined(live_records)
        outputs = rewrite(reader, log, index, table, all_records, check_cancelled, labels)
    # The output takes the place of the first input, and the other inputs are removed.
    replacements: dict[str, Sequence[Segment]] = {segment.file.name: () for segment in inputs}
    replacements[inputs[0].file.name] = outputs
    # Each attempt of the commit sets this anew. Only the last attempt can have landed.
    is_valid = False

    def change(newest: Index) -> Index:
        nonlocal is_valid
        current = newest.table(table)
        listed = current.segments
        first = listed.index(inputs[0]) if inputs[0] in listed else len(listed)
        is_valid = (
            listed[first : first + len(inputs)] == tuple(inputs)
            and current.deleted == state.deleted
            # A restore can make steps live again that were left out as evicted.
            and generation_of(newest, table) == generation_of(index, table)
            # Below the GC horizon, the new file may have been deleted.
            and all(names.version_seen(output.file.name) >= newest.horizon for output in outputs)
        )
        return newest.with_table(table, current.with_replaced(replacements)) if is_valid else newest

    committer.commit(change)
    if not is_valid:
        for output in outputs:
            backend.delete(output.file.name)
    return is_valid


def rewrite(
    reader: RowReader,
    log: Log,
    index: Index,
    table: str,
    records: Array,
    check_cancelled: Callable[[], None] = lambda: None,
    labels: Labels | None = None,
) -> tuple[Segment, ...]:
    """Copy the timeslices of `records` from `reader` into a new segment file, without a commit.

    Returns the new segment in a tuple, which is empty if there are no records.
    """
    if not len(records):
        return ()
    # A repair sorts segments by `order`, so the new segment inherits that of its first source.
    (first_file,) = reader.files_at(records["slice_address"][:1])
    order = reader.segments[first_file].header.attributes["order"]
    origin = encoding.SegmentOrigin(index, table, order)
    data, segment = encoding.encode(
        origin, reader.schema, *repacked(reader, records, labels or {}, check_cancelled)
    )
    segment = segment.renamed(names.new_segment(max(log.index.version, index.version)))
    log.backend.write(segment.file.name, data)
    return (segment,)


def repacked(
    reader: RowReader,
    records: Array,
    labels: Labels,
    check_cancelled: Callable[[], None] = lambda: None,
) -> tuple[Array, encoding.RowSource, encoding.RowSource]:
    """Return what `encoding.encode` needs to make one segment of these timeslices of `reader`.

    That is the new segment's records, whose steps lie one after another from row 0; a function that
    reads a range of its step rows; and a function that reads a range of its timeslice rows.
    """
    # Where each timeslice's steps will be in the new segment, and where `reader` has them now.
    stops = records["length"].cumsum()
    starts = stops - records["length"]
    source_addresses = records["address"]
    packed = records.copy()
    packed["address"] = starts
    packed = timeslices.merged(packed)

    def step_rows(path: str, start: int, stop: int) -> Array:
        check_cancelled()
        overlapping = slice(stops.searchsorted(start, "right"), starts.searchsorted(stop))
        clipped_starts = np.maximum(starts[overlapping], start)
        clipped_stops = np.minimum(stops[overlapping], stop)
        first_addresses = source_addresses[overlapping] + clipped_starts - starts[overlapping]
        return reader.gather_to_copy(path, spread(first_addresses, clipped_stops - clipped_starts))

    def slice_rows(path: str, start: int, stop: int) -> Array:
        if path == META:
            return metas_without_replaced(reader, packed[start:stop], labels)[0]
        return reader.gather_stored({path: packed["slice_address"][start:stop]})[path]

    return packed, step_rows, slice_rows


def metas_without_replaced(reader: RowReader, records: Array, labels: Labels) -> tuple[Array, int]:
    """Return each record's meta as JSON, with null for every value that `labels` replace.

    Also returns about how many bytes that saves, which is at least 1 for each meta that changed.
    """
    episode_ids, addresses = records["episode_id"].tolist(), records["slice_address"]
    documents = reader.gather_stored({META: addresses})[META]
    saved_bytes = 0
    labelled_rows = [row for row, episode_id in enumerate(episode_ids) if episode_id in labels]
    if labelled_rows:
        metas = reader.gather([META], addresses[labelled_rows])[0]
        for row, meta in zip(labelled_rows, metas, strict=True):
            new_values = labels[episode_ids[row]]
            replaced_keys = [key for key in meta if key in new_values and meta[key] is not None]
            if replaced_keys:
                document = to_json("meta", meta | dict.fromkeys(replaced_keys))
                saved_bytes += max(len(documents[row]) - len(document), 1)
                documents[row] = document
    return documents, saved_bytes


def _is_mostly_replaced(segment: Segment) -> bool:
    """Whether the old values of replaced columns take more than half of the segment's files."""
    if not segment.patches:
        return False
    header_bytes = sum(file.header_end - file.header_start for file in segment.files)
    return segment.size > max(2 * (segment.data_bytes + header_bytes), _SMALLEST_FULL_WEIGHT)


def _full_weight_with_capacity(segment_count: float, table_weight: float) -> int:
    """Return the weight up to which the segments of a table with a capacity are merged.

    While the table has few segments, that is `_SMALLEST_FULL_WEIGHT`, so only tiny ones are merged.
    """
    share = _LARGEST_SHARE if segment_count > _SEGMENTS_LEFT_UNMERGED else 0
    return min(max(int(share * table_weight), _SMALLEST_FULL_WEIGHT), FULL_WEIGHT)


def _weight(segment: Segment) -> int:
    """Return its size on disk, or more if it compresses so well that a rewrite would take long."""
    return max(segment.size, segment.raw_bytes // _RAW_BYTES_PER_WEIGHT)
