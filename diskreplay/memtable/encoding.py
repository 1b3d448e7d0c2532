"""Encodes a buffer as a segment."""

import numpy as np

from diskreplay._util.arrays import objects
from diskreplay.memtable.buffer import Buffer
from diskreplay.segment import timeslices
from diskreplay.segment.encoding import SegmentOrigin, encode, needs_next_obs
from diskreplay.storage.backend import Bytes
from diskreplay.storage.index import Segment


def encode_buffer(about: SegmentOrigin, buffer: Buffer) -> tuple[list[Bytes], Segment]:
    """The segment for all that is in `buffer`."""
    records = timeslices.merged(buffer.records)
    slice_rows = records["slice_address"] - buffer.first_slice_address
    steps, slices = dict(buffer.steps.arrays), dict(buffer.slices.arrays)
    for path, column in buffer.schema.columns.items():
        if (codec := column.frame_codec) is not None:
            steps[path] = codec.encode_ranges(steps[path], records["length"])
            if path in slices:
                rows, frames = slice_rows[needs_next_obs(records)], slices[path]
                slices[path] = objects([b""] * buffer.slices.count, buffer.slices.count)
                slices[path][rows] = codec.encode_ranges(frames[rows], np.ones_like(rows))
    return encode(
        about,
        buffer.schema,
        records,
        lambda path, start, stop: steps[path][start:stop],
        lambda path, start, stop: slices[path][slice_rows[start:stop]],
    )
