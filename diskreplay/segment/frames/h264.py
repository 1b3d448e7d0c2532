"""Frames as bare H.264 packets, through PyAV."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from diskreplay import kernels
from diskreplay._util import extras
from diskreplay._util.arrays import Array
from diskreplay.errors import MissingExtraError
from diskreplay.segment.frames import h264_packets
from diskreplay.segment.frames.codec import FrameCodec
from diskreplay.segment.frames.options import Video

# Without lookahead, a keyframe's quality does not depend on the frames after it.
_TUNING = {"preset": "veryfast", "tune": "psnr,zerolatency"}
# CABAC would save 4%, and double the time to decode. A log would take the lock of `logging`.
_PARAMETERS = "keyint=infinite:scenecut=0:bframes=0:cabac=0:weightp=0:log=-1"
# Up to here, smoothing the edges of blocks changes next to nothing, and slows decoding by a tenth.
_HIGHEST_CRF_UNSMOOTHED = 23
_COLOURS = {"colorspace": "smpte170m", "color_range": "tv"}
# FFmpeg's numbers: for no matrix, for which it assumes BT.601, and for BT.601's two names.
_BT601_MATRICES = (2, 5, 6)
_FULL_RANGE = 2
_GREYS = {"color_range": "pc"}


class H264Codec(FrameCodec):
    """Each group has an encoder of its own, so groups are encoded side by side."""

    name = "h264"

    def __init__(self, options: Video, shape: tuple[int, ...]) -> None:
        super().__init__(options, shape, options.keyframe_every)
        self._crf = options.crf
        # Colour is stored for squares of four pixels, so an odd side gets one more.
        self._sides = [side + side % 2 for side in shape[:2]]
        # By their last keyframe. A pass over an episode goes on where its last block ended.
        self._idle: dict[bytes, _Decoder] = {}

    def encode_gop(self, frames: Array) -> list[bytes]:
        av = _pyav("libx264")
        encoder, converter = av.CodecContext.create("libx264", "w"), _Converter(av)
        encoder.height, encoder.width = self._sides
        encoder.pix_fmt = "gray" if self.is_grey else "yuv420p"
        encoder.time_base, encoder.framerate, encoder.thread_count = Fraction(1, 30), 30, 1
        parameters = f"{_PARAMETERS}:no-deblock={int(self._crf <= _HIGHEST_CRF_UNSMOOTHED)}"
        settings = {"crf": str(self._crf), "x264-params": parameters}
        encoder.options = settings | _TUNING | (_GREYS if self.is_grey else _COLOURS)
        packets = []
        for number, frame in enumerate(frames):
            picture = converter.to_picture(self._padded(frame))
            picture.pts = number
            (packet,) = encoder.encode(picture)
            packets.append(h264_packets.trimmed(bytes(packet)))
        return h264_packets.pictures(packets, self._sides, self.gop_size)

    def begins_gop(self, packet: bytes) -> bool:
        return h264_packets.is_keyframe(packet)

    def pictures_in(self, packet: bytes) -> list[bytes]:
        """The packets that were joined into this one, or itself."""
        if not self.begins_gop(packet):
            return [packet]
        return h264_packets.pictures([packet], self._sides, self.gop_size)

    def decode_gop(self, packets: Sequence[bytes], wanted: Sequence[int]) -> Iterator[Array]:
        av, (height, width) = _pyav("h264"), self.shape[:2]
        pictures = h264_packets.pictures(packets, self._sides, self.gop_size)
        decoder = self._idle.pop(pictures[0], None) or self._any_decoder(av)
        for place in wanted:
            try:
                frame = decoder.last_frame(pictures[: len(pictures) - len(packets) + place + 1])
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):  # That says nothing of the packet.
                    raise
                raise ValueError(f"a video packet does not decode ({error})") from error
            yield frame[:height, :width].reshape(self.shape)
        # Not after an error, which may have left it in any state.
        self._idle[pictures[0]] = decoder

    def _any_decoder(self, av: Any) -> "_Decoder":
        try:
            return self._idle.popitem()[1]
        except KeyError:
            return _Decoder(av, self._sides, is_grey=self.is_grey)

    def _padded(self, frame: Array) -> Array:
        frame = frame.reshape(self.shape[:2]) if self.is_grey else frame
        padding = [(0, side % 2) for side in self.shape[:2]] + [(0, 0)] * (frame.ndim - 2)
        return np.pad(frame, padding, "edge") if np.any(padding) else np.ascontiguousarray(frame)


def _pyav(codec: str) -> Any:
    av = extras.require("av", "video")
    if codec not in av.codecs_available:
        raise MissingExtraError(f"This build of PyAV lacks {codec}. Install its wheel from PyPI.")
    return av


class _Converter:
    """From arrays to FFmpeg's pictures."""

    def __init__(self, av: Any) -> None:
        self._av = av
        self._reformatter = av.video.reformatter.VideoReformatter()
        # From 17 on, PyAV would start threads, which a forked child then waits for.
        self._options = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}

    def to_picture(self, frame: Array) -> Any:
        if frame.ndim == 2:
            return self._av.VideoFrame.from_ndarray(frame, "gray")
        picture = self._av.VideoFrame.from_ndarray(frame, "rgb24")
        return self._reformatter.reformat(
            picture, format="yuv420p", interpolation="AREA", **self._options
        )


def has_our_colours(picture: Any) -> bool:
    """Whether `to_frame` converts this picture of any video to RGB rightly."""
    is_even = not (picture.height % 2 or picture.width % 2)
    is_bt601 = picture.colorspace in _BT601_MATRICES and picture.color_range != _FULL_RANGE
    return picture.format.name == "yuv420p" and is_even and is_bt601


def to_frame(picture: Any, *, is_grey: bool) -> Array:
    """The pixels of a decoded picture."""
    planes = [
        np.frombuffer(plane, np.uint8).reshape(plane.height, plane.line_size)
        for plane in picture.planes
    ]
    if is_grey:
        return planes[0][:, : picture.width]
    if picture.format.name != "yuv420p":
        raise ValueError(f"a colour picture has the format {picture.format.name}")
    luma, blue, red = planes
    return kernels.yuv_to_rgb(luma, blue, red, picture.height, picture.width)


class _Decoder:
    """Remembers the pictures that it was given since a keyframe, and does not decode them again."""

    def __init__(self, av: Any, sides: Sequence[int], *, is_grey: bool) -> None:
        self._av, self._sides, self._is_grey = av, sides, is_grey
        self._context = av.CodecContext.create("h264", "r")
        self._context.thread_count = 1
        self._context.options = {"flags": "+low_delay", "err_detect": "+explode+bitstream+buffer"}
        self._given: list[bytes] = []
        self._picture: Any = None

    def last_frame(self, pictures: list[bytes]) -> Array:
        known = len(self._given) if pictures[: len(self._given)] == self._given else 0
        for packet in pictures[known:]:
            decoded = self._context.decode(self._av.Packet(packet))
            if len(decoded) != 1 or decoded[0].is_corrupt:
                raise ValueError("a video packet does not hold one whole picture")
            (self._picture,) = decoded
            if [self._picture.height, self._picture.width] != self._sides:
                raise ValueError(f"a picture has {decoded[0].width}x{decoded[0].height} pixels")
        self._given = pictures
        return to_frame(self._picture, is_grey=self._is_grey)
