"""Encodes a buffer as a segment."""

import numpy as np

from diskreplay._util.arrays import objects
from diskreplay.memtable.buffer import Buffer
from diskreplay.segment import timeslices
from diskreplay.segment.encoding import SegmentOrigin, encode, needs_next_obs
from diskreplay.storage.index import Segment
from diskreplay.storage.readable_backend import Bytes


def encode_buffer(origin: SegmentOrigin, buffer: Buffer) -> tuple[list[Bytes], Segment]:
    """Return the bytes of a segment with all that is in `buffer`, and its entry for the index."""
    records = timeslices.merged(buffer.records)
    # Merging dropped some records. This is the row in `buffer.slices` of each that remains.
    slice_rows = records["slice_address"] - buffer.first_slice_address
    steps, slices = dict(buffer.steps.arrays), dict(buffer.slices.arrays)
    for path, column in buffer.schema.columns.items():
        if (codec := column.frame_codec) is not None:  # Replace the frames with their packets.
            steps[path] = codec.encode_ranges(steps[path], records["length"])
            if path in slices:
                # Each observation after a timeslice is a keyframe of its own. Only those that the
                # segment stores are encoded.
                needed_rows, frames = slice_rows[needs_next_obs(records)], slices[path]
                slices[path] = objects([b""] * buffer.slices.count, buffer.slices.count)
                slices[path][needed_rows] = codec.encode_ranges(
                    frames[needed_rows], np.ones_like(needed_rows)
                )
    return encode(
        origin,
        buffer.schema,
        records,
        lambda path, start, stop: steps[path][start:stop],
        lambda path, start, stop: slices[path][slice_rows[start:stop]],
    )
