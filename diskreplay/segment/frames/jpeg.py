"""Frames as JPEG files, through Pillow."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from diskreplay._util import extras
from diskreplay._util.arrays import Array
from diskreplay.errors import is_alarm
from diskreplay.segment.frames.codec import FrameCodec
from diskreplay.segment.frames.options import Jpeg

_END_OF_IMAGE = b"\xff\xd9"


class JpegCodec(FrameCodec):
    """Every frame is a group of its own."""

    name = "jpeg"

    def __init__(self, options: Jpeg, shape: tuple[int, ...]) -> None:
        super().__init__(options, shape, gop_size=1)
        self._quality = options.quality

    def encode_gop(self, frames: Array) -> list[bytes]:
        frame = frames[0].reshape(self.shape[:2]) if self.is_grey else frames[0]
        image = extras.require("PIL.Image", "video").fromarray(frame)
        # With `optimize`, Pillow fails unless the whole file fits its buffer, and noise does not.
        # So only files that are sure to fit are optimized. Those gain the most from it.
        plain = self._encoded(image, optimize=False)
        buffer_bytes = extras.require("PIL.ImageFile", "video").MAXBLOCK
        return [self._encoded(image, optimize=True) if 2 * len(plain) < buffer_bytes else plain]

    def begins_gop(self, packet: bytes) -> bool:
        return True

    def decode_gop(self, packets: Sequence[bytes], wanted: Sequence[int]) -> Iterator[Array]:
        (packet,), expected = packets, (self.shape[1::-1], "L" if self.is_grey else "RGB")
        # Other libraries tell Pillow, for the whole process, to fill in what a file lacks.
        if not packet.endswith(_END_OF_IMAGE):
            raise ValueError("a JPEG is cut short")
        opened = extras.require("PIL.JpegImagePlugin", "video").JpegImageFile
        try:
            image = opened(io.BytesIO(packet))  # Reads only the header.
            if (image.size, image.mode) != expected:
                raise ValueError(f"a JPEG is {image.mode} of {image.width}x{image.height} pixels")
            pixels = image.tobytes()
        except (OSError, SyntaxError) as error:
            if is_alarm(error):
                raise
            raise ValueError(f"a JPEG does not decode ({error})") from error
        yield np.frombuffer(pixels, np.uint8).reshape(self.shape)

    def _encoded(self, image: Any, *, optimize: bool) -> bytes:
        image.save(file := io.BytesIO(), "JPEG", quality=self._quality, optimize=optimize)
        return file.getvalue()
