"""The packets of a `Video` column, put into an MP4 as they are."""

import io
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from diskreplay import _extras
from diskreplay.segment.frames.h264 import H264Codec


class Mp4:
    """A file that takes whole episodes. `count` is the number of its frames."""

    def __init__(self, file: Path, codec: H264Codec, fps: float) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self.count = self.size = 0
        self._av, self._codec = _extras.require("av", "video"), codec
        self._period = 1 / Fraction(fps).limit_denominator(1001)
        self._container = self._av.open(str(file), "w", format="mp4")
        self._stream: Any = None

    def add(self, packets: Sequence[bytes], *, begins_episode: bool) -> None:
        """An episode whose start was evicted is preceded by the frames that its first one needs."""
        for row, packet in enumerate(packets):
            pictures = self._codec.pictures_in(packet)
            for picture in pictures if begins_episode and not row else pictures[-1:]:
                self._write(picture)

    def close(self) -> None:
        """Write the index of the frames."""
        self._container.close()

    def _write(self, picture: bytes) -> None:
        if self._stream is None:
            with self._av.open(io.BytesIO(picture), format="h264") as probe:
                self._stream = self._container.add_stream_from_template(probe.streams.video[0])
            self._stream.time_base = self._period
        packet = self._av.Packet(picture)
        packet.stream, packet.time_base, packet.duration = self._stream, self._period, 1
        packet.pts = packet.dts = self.count
        packet.is_keyframe = self._codec.begins_group(picture)
        self._container.mux(packet)
        self.count, self.size = self.count + 1, self.size + len(picture)
