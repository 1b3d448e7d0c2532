"""Stores frames as JPEG files, through Pillow."""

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
    """Each packet is a whole JPEG file, so every frame is a keyframe and a GOP of its own."""

    name = "jpeg"

    def __init__(self, options: Jpeg, shape: tuple[int, ...]) -> None:
        super().__init__(options, shape, gop_size=1)
        self._quality = options.quality

    def encode_gop(self, frames: Array) -> list[bytes]:
        frame = frames[0].reshape(self.shape[:2]) if self.is_grey else frames[0]
        image = extras.require("PIL.Image", "video").fromarray(frame)
        # With `optimize`, Pillow fails unless the whole file fits its buffer, and noise does not.
        # So only files that are sure to fit are optimized. Those gain the most from it.
        unoptimized = self._encoded(image, optimize=False)
        buffer_bytes = extras.require("PIL.ImageFile", "video").MAXBLOCK
        return [
            self._encoded(image, optimize=True)
            if 2 * len(unoptimized) < buffer_bytes
            else unoptimized
        ]

    def begins_gop(self, packet: bytes) -> bool:
        return True

    def decode_gop(self, packets: Sequence[bytes], wanted: Sequence[int]) -> Iterator[Array]:
        (packet,) = packets
        height, width = self.shape[:2]
        expected = (width, height), "L" if self.is_grey else "RGB"
        # Pillow may not notice a truncated file: other libraries tell it, for the whole process, to
        # fill in what a file lacks.
        if not packet.endswith(_END_OF_IMAGE):
            raise ValueError("a JPEG is cut short")
        pillow = extras.require("PIL.Image", "video")
        open_jpeg = extras.require("PIL.JpegImagePlugin", "video").JpegImageFile
        try:
            image = open_jpeg(io.BytesIO(packet))  # Reads only the header.
            if (image.size, image.mode) != expected:
                raise ValueError(f"a JPEG is {image.mode} of {image.width}x{image.height} pixels")
            pixels = image.tobytes()
        except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
            # If Pillow's limit is below the column's own size, even an undamaged frame is refused.
            if width * height > pillow.MAX_IMAGE_PIXELS:
                raise
            raise ValueError("a JPEG has far too many pixels") from error
        except (OSError, SyntaxError) as error:
            if is_alarm(error):  # The program's own timeout is an OSError too, but no damage.
                raise
            raise ValueError(f"a JPEG does not decode ({error})") from error
        yield np.frombuffer(pixels, np.uint8).reshape(self.shape)

    def _encoded(self, image: Any, *, optimize: bool) -> bytes:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=self._quality, optimize=optimize)
        return file.getvalue()
