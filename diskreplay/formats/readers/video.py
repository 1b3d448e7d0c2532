"""The frames of a video file, for the rows of a dataset."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util import extras
from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import sizes
from diskreplay.segment.frames.h264 import has_our_colours, to_frame

# In seconds. Further ahead than this, seeking is quicker than decoding.
_NEAR = 2.0
# Of the time between two frames: how far the nearest may be from the time that a row states.
_TOLERANCE = 0.51
# swscale's POINT, FULL_CHR_H_INT and ACCURATE_RND. Its quicker conversions darken frames.
_EXACTLY = 0x10 | 0x2000 | 0x40000
# FFmpeg's numbers for matrices and for ranges.
_BT709, _BT601 = 1, 5
_LIMITED, _FULL = 1, 2


class VideoFile:
    """An MP4, read forwards. It must be closed.

    Frames are RGB, turned as a player shows them. A video that `is_deep` has more than 8 bits,
    which are kept if `gives_uint16` is set. A frame whose time is outside `span` is refused.
    """

    def __init__(self, file: Path) -> None:
        av = extras.require("av", "video")
        self.file, self.span = file, (-np.inf, np.inf)
        with contextlib.ExitStack() as stack:
            # Given a name or a free choice of format, FFmpeg could be led to other files or hosts.
            opened = stack.enter_context(file.open("rb"))
            self._container = stack.enter_context(av.open(opened, format="mp4"))
            self._stream = stream = self._container.streams.video[0]
            decoder = stream.codec_context
            decoder.thread_type = "AUTO"
            self._sides = height, width = decoder.height, decoder.width
            sizes.check_step(str(file), height * width * 3)
            decoder.options = {"max_pixels": str(4 * max(height, 256) * max(width, 256))}
            self._pictures: Iterator[Any] = self._container.decode(stream)
            if (first := next(self._pictures, None)) is None:
                raise FormatError(f"{file} has no frame. Download it again.")
            self._is_transposed, self._directions = _orientation(file, first)
            self.close = stack.pop_all().close
        self.count: int = stream.frames
        self.start: float = first.time
        self.period = 1 / float(stream.average_rate or stream.guessed_rate)
        self.is_deep = self.gives_uint16 = first.format.components[0].bits > 8
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._current: Any = None
        self._following, self._last_time = first, None
        self.frame_bytes = height * width * (6 if self.is_deep else 3)

    def at(self, times: Array) -> Array:
        """The frames that are nearest to these times, in seconds."""
        frames = []
        for time in times.tolist():
            self._go_to(time)
            if self._current.time == self._last_time:
                raise FormatError(
                    f"Two rows have the frame at {time:.3f} s of {self.file}, so their timestamps "
                    "or its frame rate are wrong. Leave this camera out with drop= or --drop."
                )
            self._last_time = self._current.time
            frames.append(self._pixels(self._current))
        return np.stack(frames)

    def run(self, count: int, start: float | None) -> Array:
        """Consecutive frames: from the one at `start`, or else after the last that was read."""
        frames = []
        for row in range(count):
            if start is not None and not row:
                self._go_to(start)
            elif not self._advance():
                raise FormatError(f"{self.file} ends before its episode does. Download it again.")
            frames.append(self._pixels(self._current))
        return np.stack(frames)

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

    def _pixels(self, picture: Any) -> Array:
        if picture.is_corrupt or (picture.height, picture.width) != self._sides:
            raise FormatError(f"The frame at {picture.time:.3f} s of {self.file} is damaged.")
        if not self.span[0] <= picture.time + self.period / 2 < self.span[1]:
            raise FormatError(
                f"An episode has {self.span[0]:.3f} to {self.span[1]:.3f} s of {self.file}, but a "
                f"row needs the frame at {picture.time:.3f} s. Delete that episode, or leave this "
                "camera out with drop= or --drop."
            )
        frame = to_frame(picture, is_grey=False) if has_our_colours(picture) else self._rgb(picture)
        return (frame.swapaxes(0, 1) if self._is_transposed else frame)[self._directions]

    def _rgb(self, picture: Any) -> Any:
        is_full = picture.format.is_rgb or picture.format.name.startswith(("yuvj", "gray"))
        return self._reformatter.reformat(
            picture,
            format="rgb48le" if self.gives_uint16 else "rgb24",
            interpolation=_EXACTLY,
            src_colorspace=picture.colorspace,
            src_color_range=picture.color_range or (_FULL if is_full else _LIMITED),
            # RGB has no matrix, but PyAV 15 and 16 heed the source's only if the target's differs.
            dst_colorspace=_BT601 if picture.colorspace == _BT709 else _BT709,
            dst_color_range=_FULL,
        ).to_ndarray()


def _orientation(file: Path, picture: Any) -> tuple[bool, tuple[slice, slice]]:
    """Whether a player swaps the picture's axes, and then how it runs through rows and columns."""
    matrix = picture.side_data.get("DISPLAYMATRIX")
    linear = np.eye(2) if matrix is None else np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]
    if np.count_nonzero(linear) != 2:
        raise FormatError(f"{file} is turned by no right angle. Leave it out with drop= or --drop.")
    across, down = (slice(None, None, int(sign)) for sign in np.sign(linear.sum(axis=0)))
    return not linear[0, 0], (down, across)
