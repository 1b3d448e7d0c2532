"""The packets of a `Video` column, put into an MP4 as they are."""

import io
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util import extras
from diskreplay._util.arrays import Array
from diskreplay.segment.frames.h264 import H264Codec


def timestamps(frames: Array | int, fps: float) -> Array:
    """The times of an episode's frames in float32, as LeRobot has them.

    Late ones are rounded up, since torchcodec cannot seek to a frame that is shown too early.
    """
    exact = np.divide(frames, fps)
    nearest = np.float32(exact)
    return np.where(nearest < exact - 1e-5, np.nextafter(nearest, np.float32(np.inf)), nearest)


class Mp4:
    """A file that takes whole episodes. `count` is the number of its frames.

    LeRobot rounds a row's time to float32, and wants a frame within 0.1 ms of it. Past 2,048 s the
    rounding is more than that, so each frame is shown at its rounded time.
    """

    def __init__(self, file: Path, codec: H264Codec, fps: float) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self.count = self.size = self._episode_start = 0
        self._av, self._codec, self._fps = extras.require("av", "video"), codec, fps
        self._container = self._av.open(str(file), "w", format="mp4")
        self._stream: Any = None

    def add(self, packets: Sequence[bytes], *, begins_episode: bool) -> None:
        """An episode whose start was evicted is preceded by the frames that its first one needs."""
        for row, packet in enumerate(packets):
            pictures = self._codec.pictures_in(packet)
            if begins_episode and not row:
                self._episode_start = self.count + len(pictures) - 1
                for picture in pictures[:-1]:
                    self._write(picture)
            self._write(pictures[-1])

    def close(self) -> None:
        """Write the index of the frames."""
        self._container.close()

    def _write(self, picture: bytes) -> None:
        if self._stream is None:
            with self._av.open(io.BytesIO(picture), format="h264") as probe:
                self._stream = self._container.add_stream_from_template(probe.streams.video[0])
            self._stream.time_base = 1 / Fraction(self._fps).limit_denominator(1001)
            self._container.start_encoding()  # This divides the time base, to 0.1 ms or less.
        packet, tick = self._av.Packet(picture), self._stream.time_base
        offset = timestamps(self.count - self._episode_start, self._fps)
        packet.stream, packet.time_base = self._stream, tick
        packet.pts = packet.dts = round((self._episode_start / self._fps + float(offset)) / tick)
        packet.duration = round((self.count + 1) / self._fps / tick) - packet.pts
        packet.is_keyframe = self._codec.begins_gop(picture)
        self._container.mux(packet)
        self.count, self.size = self.count + 1, self.size + len(picture)
