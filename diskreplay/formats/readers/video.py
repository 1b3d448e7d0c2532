"""The frames of a video file, for the rows of a dataset."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay import _extras
from diskreplay._arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import sizes
from diskreplay.segment.frames.h264 import has_our_colours, to_frame

# In seconds. Further ahead than this, seeking is quicker than decoding.
_NEAR = 2.0
# Of the time between two frames: how far the nearest may be from the time that a row states.
_TOLERANCE = 0.51


class VideoFile:
    """An MP4, read forwards. It must be closed."""

    def __init__(self, file: Path) -> None:
        av = _extras.require("av", "video")
        self.file = file
        with contextlib.ExitStack() as stack:
            # Given a name or a free choice of format, FFmpeg could be led to other files or hosts.
            opened = stack.enter_context(file.open("rb"))
            self._container = stack.enter_context(av.open(opened, format="mp4"))
            self._stream = stream = self._container.streams.video[0]
            decoder = stream.codec_context
            decoder.thread_type = "AUTO"
            self.shape = height, width, _ = decoder.height, decoder.width, 3
            sizes.check_step(str(file), height * width * 3)
            decoder.options = {"max_pixels": str(4 * max(height, 256) * max(width, 256))}
            self.close = stack.pop_all().close
        self.count: int = stream.frames
        self.period = 1 / float(stream.average_rate or stream.guessed_rate)
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._pictures: Iterator[Any] = self._container.decode(stream)
        self._current, self._following = None, next(self._pictures, None)
        self.start: float = self._following.time if self._following else 0.0

    def at(self, times: Array) -> Array:
        """The frames that are nearest to these times, in seconds."""
        frames = np.empty((len(times), *self.shape), np.uint8)
        for frame, time in zip(frames, times.tolist(), strict=True):
            self._go_to(time)
            frame[:] = self._pixels()
        return frames

    def run(self, count: int, start: float | None) -> Array:
        """Consecutive frames: from the one at `start`, or else after the last that was read."""
        frames = np.empty((count, *self.shape), np.uint8)
        for row, frame in enumerate(frames):
            if start is not None and not row:
                self._go_to(start)
            elif not self._advance():
                raise FormatError(f"{self.file} ends before its episode does. Download it again.")
            frame[:] = self._pixels()
        return frames

    def _go_to(self, time: float) -> None:
        here = self._current or self._following
        if here is None or not -self.period / 2 <= time - here.time <= _NEAR:
            self._container.seek(int(time / self._stream.time_base), stream=self._stream)
            self._pictures = self._container.decode(self._stream)
            self._current, self._following = None, next(self._pictures, None)
        while self._following is not None and (
            self._current is None
            or abs(self._following.time - time) < abs(self._current.time - time)
        ):
            self._advance()
        if self._current is None or abs(self._current.time - time) > _TOLERANCE * self.period:
            raise FormatError(
                f"{self.file} has no frame at {time:.3f} s, where a row expects one. Check that it "
                "is whole, or leave this camera out with drop= or --drop."
            )

    def _advance(self) -> bool:
        self._current, self._following = self._following, next(self._pictures, None)
        return self._current is not None

    def _pixels(self) -> Any:
        picture: Any = self._current
        if picture.is_corrupt or (picture.height, picture.width, 3) != self.shape:
            raise FormatError(f"The frame at {picture.time:.3f} s of {self.file} is damaged.")
        if has_our_colours(picture):
            return to_frame(picture, is_grey=False)
        return self._reformatter.reformat(picture, format="rgb24").to_ndarray()
