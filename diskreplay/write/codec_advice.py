"""Suggests a lossy codec to the user, once, for image columns that compress poorly without loss."""

from collections.abc import Callable, Collection

import numpy as np

from diskreplay.segment import shard
from diskreplay.segment.frames.codec import is_frame_shape
from diskreplay.segment.paths import shown_path
from diskreplay.segment.schema import Columns, Schema

# Photographs compress by a factor of 2 or 3, and the screens of games by 10 or more.
_POOR_RATIO = 4
_SMALLEST_IMAGE_SIDE = 32
# The first frames are often blank, and the size of a tiny table does not matter.
_BYTES_BEFORE_MEASURING = 2 << 20
_SAMPLE_BYTES = 1 << 20


class CodecAdvice:
    """Watches the adds to a new table until it has seen enough frames to measure them once.

    It ignores the columns at `paths_with_codec`, for which the user has already made a choice.
    """

    def __init__(self, schema: Schema, paths_with_codec: Collection[str]) -> None:
        self._image_columns = {
            path: column
            for path, column in schema.columns.items()
            if path not in paths_with_codec
            and column.layout.dtype == np.uint8
            and is_frame_shape(column.layout.shape)
            and min(column.layout.shape[:2]) >= _SMALLEST_IMAGE_SIDE
        }
        self._seen_bytes = 0

    def observe(self, columns: Columns, advise: Callable[[str], object]) -> bool:
        """Look at the checked input of one add, and pass any advice to `advise`.

        Returns whether it wants to see the next add too.
        """
        self._seen_bytes += sum(columns[path].nbytes for path in self._image_columns)
        if self._seen_bytes < _BYTES_BEFORE_MEASURING:
            return bool(self._image_columns)
        poor_ratios = {}
        for path, column in self._image_columns.items():
            layout = column.layout
            frames = columns[path].reshape(-1, *layout.shape)
            sample_count = max(_SAMPLE_BYTES // layout.row_bytes, 1)
            raw_bytes, compressed_bytes = shard.measure(column.codec, frames[-sample_count:])
            ratio = raw_bytes / compressed_bytes
            if ratio < _POOR_RATIO:
                poor_ratios[shown_path(column.keys)] = ratio
        if poor_ratios:
            column_names = ", ".join(map(repr, poor_ratios))
            codecs = ", ".join(f"{name!r}: dr.Video()" for name in poor_ratios)
            advise(
                f"Without loss, the frames of {column_names} shrink only by "
                f"{max(*poor_ratios.values(), 1):.1f}. If they are a camera's, a new table with "
                f"codecs={{{codecs}}}, or an import "
                "with --codec NAME=video, takes about a twentieth of the space. Use dr.Jpeg() for "
                "frames that do not follow one another."
            )
        return False
