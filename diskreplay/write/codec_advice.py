"""Tells the user, once, which codec would help an image column that hardly shrinks."""

from collections.abc import Callable, Collection

import numpy as np

from diskreplay.segment import shard
from diskreplay.segment.frames.codec import is_frame_shape
from diskreplay.segment.paths import shown_path
from diskreplay.segment.schema import Columns, Schema

# Photographs shrink by 2 or 3, and the screens of games by 10 or more.
_POOR_RATIO = 4
_SMALLEST_SIDE = 32
# The first frames are often blank, and a toy's size does not matter.
_BYTES_BEFORE_A_LOOK = 2 << 20
_BYTES_LOOKED_AT = 1 << 20


class CodecAdvice:
    """Watches the adds to a new table. `settled` are the paths that the user chose a codec for."""

    def __init__(self, schema: Schema, settled: Collection[str]) -> None:
        self._images = {
            path: column
            for path, column in schema.columns.items()
            if path not in settled
            and column.layout.dtype == np.uint8
            and is_frame_shape(column.layout.shape)
            and min(column.layout.shape[:2]) >= _SMALLEST_SIDE
        }
        self._seen_bytes = 0

    def see(self, columns: Columns, say: Callable[[str], object]) -> bool:
        """Look at checked input. False once it has nothing more to say."""
        self._seen_bytes += sum(columns[path].nbytes for path in self._images)
        if self._seen_bytes < _BYTES_BEFORE_A_LOOK:
            return bool(self._images)
        ratios = {}
        for path, column in self._images.items():
            layout = column.layout
            frames = columns[path].reshape(-1, *layout.shape)
            frames = frames[-max(_BYTES_LOOKED_AT // layout.row_bytes, 1) :]
            raw_bytes, size = shard.measure(column.codec, frames)
            if (ratio := raw_bytes / size) < _POOR_RATIO:
                ratios[shown_path(column.keys)] = ratio
        if ratios:
            say(
                f"Without loss, the frames of {', '.join(map(repr, ratios))} shrink only by "
                f"{max(*ratios.values(), 1):.1f}. If they are a camera's, a new table with "
                f"codecs={{{', '.join(f'{name!r}: dr.Video()' for name in ratios)}}}, or an import "
                "with --codec NAME=video, takes about a twentieth of the space. Use dr.Jpeg() for "
                "frames that do not follow one another."
            )
        return False
