"""Stores frames as bare H.264 packets, through PyAV.

Here a *frame* is an array of pixels, and a *picture* is the same image on FFmpeg's side: a PyAV
`VideoFrame`, or the packet of exactly one image.
"""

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
# x264's parameters. CABAC would save 4%, but double the time to decode. The log is off because a
# commit must not wait for the lock of `logging`.
_PARAMETERS = "keyint=infinite:scenecut=0:bframes=0:cabac=0:weightp=0:log=-1"
# Up to this crf the deblocking filter is off: it changes very little, and slows decoding by 10%.
_HIGHEST_CRF_UNSMOOTHED = 23
_COLOUR_OPTIONS = {"colorspace": "smpte170m", "color_range": "tv"}
# FFmpeg's numbers for colour matrices: unspecified, which it takes for BT.601, and BT.601's two
# names. Then its number for the full range of values, as opposed to the TV range.
_BT601_MATRICES = (2, 5, 6)
_FULL_RANGE = 2
_GREY_OPTIONS = {"color_range": "pc"}


class H264Codec(FrameCodec):
    """Encodes each GOP with a new encoder, so that GOPs can be encoded in parallel."""

    name = "h264"

    def __init__(self, options: Video, shape: tuple[int, ...]) -> None:
        super().__init__(options, shape, options.keyframe_every)
        self._crf = options.crf
        # The height and width as they are encoded. Colour is stored for squares of four pixels, so
        # an odd side is padded by one pixel.
        self._padded_sides = [side + side % 2 for side in shape[:2]]
        # Decoders that no thread is using, by the keyframe that each has last decoded. A pass over
        # an episode, block by block, thus goes on within a GOP without decoding its start again.
        self._idle_decoders: dict[bytes, _Decoder] = {}

    def encode_gop(self, frames: Array) -> list[bytes]:
        av = _pyav("libx264")
        encoder, converter = av.CodecContext.create("libx264", "w"), _PictureConverter(av)
        encoder.height, encoder.width = self._padded_sides
        encoder.pix_fmt = "gray" if self.is_grey else "yuv420p"
        encoder.time_base, encoder.framerate, encoder.thread_count = Fraction(1, 30), 30, 1
        parameters = f"{_PARAMETERS}:no-deblock={int(self._crf <= _HIGHEST_CRF_UNSMOOTHED)}"
        settings = {"crf": str(self._crf), "x264-params": parameters}
        encoder.options = settings | _TUNING | (_GREY_OPTIONS if self.is_grey else _COLOUR_OPTIONS)
        packets = []
        for number, frame in enumerate(frames):
            picture = converter.to_picture(self._padded(frame))
            picture.pts = number
            (packet,) = encoder.encode(picture)
            packets.append(h264_packets.trimmed(bytes(packet)))
        # This returns the same packets, after the check that a reader will make.
        return h264_packets.pictures(packets, self._padded_sides, self.gop_size)

    def begins_gop(self, packet: bytes) -> bool:
        return h264_packets.is_keyframe(packet)

    def pictures_in(self, packet: bytes) -> list[bytes]:
        """Return a packet for each picture in a stored packet, as a video file needs them.

        There are several only where a merge dropped a GOP's first steps; see `decode_gop`.
        """
        if not self.begins_gop(packet):
            return [packet]
        return h264_packets.pictures([packet], self._padded_sides, self.gop_size)

    def decode_gop(self, packets: Sequence[bytes], wanted: Sequence[int]) -> Iterator[Array]:
        av, (height, width) = _pyav("h264"), self.shape[:2]
        pictures = h264_packets.pictures(packets, self._padded_sides, self.gop_size)
        decoder = self._idle_decoders.pop(pictures[0], None) or self._any_decoder(av)
        # The number of pictures that were joined in front of the first packet's own.
        joined_count = len(pictures) - len(packets)
        for index in wanted:
            try:
                frame = decoder.last_frame(pictures[: joined_count + index + 1])
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):  # That does not mean that the packet is damaged.
                    raise
                raise ValueError(f"a video packet does not decode ({error})") from error
            yield frame[:height, :width].reshape(self.shape)
        # After an error the decoder is not reused, since it may be in any state.
        self._idle_decoders[pictures[0]] = decoder

    def _any_decoder(self, av: Any) -> "_Decoder":
        """Take any idle decoder, or make one. `popitem` is atomic, so threads never share one."""
        try:
            return self._idle_decoders.popitem()[1]
        except KeyError:
            return _Decoder(av, self._padded_sides, is_grey=self.is_grey)

    def _padded(self, frame: Array) -> Array:
        """Return the frame as a contiguous array with even sides. Grey has no channel axis."""
        frame = frame.reshape(self.shape[:2]) if self.is_grey else frame
        padding = [(0, side % 2) for side in self.shape[:2]] + [(0, 0)] * (frame.ndim - 2)
        return np.pad(frame, padding, "edge") if np.any(padding) else np.ascontiguousarray(frame)


def _pyav(codec: str) -> Any:
    """Import PyAV. Raises MissingExtraError if it is missing, or was built without this codec."""
    av = extras.require("av", "video")
    if codec not in av.codecs_available:
        raise MissingExtraError(f"This build of PyAV lacks {codec}. Install its wheel from PyPI.")
    return av


class _PictureConverter:
    """Converts frames to pictures in the encoder's pixel format."""

    def __init__(self, av: Any) -> None:
        self._av = av
        self._reformatter = av.video.reformatter.VideoReformatter()
        # From version 17 on, PyAV would start threads, which a forked child then waits for.
        self._options = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}

    def to_picture(self, frame: Array) -> Any:
        if frame.ndim == 2:
            return self._av.VideoFrame.from_ndarray(frame, "gray")
        picture = self._av.VideoFrame.from_ndarray(frame, "rgb24")
        return self._reformatter.reformat(
            picture, format="yuv420p", interpolation="AREA", **self._options
        )


def has_our_colours(picture: Any) -> bool:
    """Whether `to_frame` gives the right RGB for this picture, which may be of any video."""
    is_even = not (picture.height % 2 or picture.width % 2)
    is_bt601 = picture.colorspace in _BT601_MATRICES and picture.color_range != _FULL_RANGE
    return picture.format.name == "yuv420p" and is_even and is_bt601


def to_frame(picture: Any, *, is_grey: bool) -> Array:
    """Return the pixels of a decoded picture, as a grey or an RGB array."""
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
    """An FFmpeg decoder that remembers which packets it has decoded since their keyframe."""

    def __init__(self, av: Any, sides: Sequence[int], *, is_grey: bool) -> None:
        self._av, self._padded_sides, self._is_grey = av, sides, is_grey
        self._context = av.CodecContext.create("h264", "r")
        self._context.thread_count = 1
        self._context.options = {"flags": "+low_delay", "err_detect": "+explode+bitstream+buffer"}
        self._decoded_packets: list[bytes] = []
        self._picture: Any = None

    def last_frame(self, pictures: list[bytes]) -> Array:
        """Return the last frame of `pictures`, which are packets from a keyframe on.

        If they begin with the packets of the last call, those are not decoded again.
        """
        already_decoded = (
            len(self._decoded_packets)
            if pictures[: len(self._decoded_packets)] == self._decoded_packets
            else 0
        )
        for packet in pictures[already_decoded:]:
            decoded = self._context.decode(self._av.Packet(packet))
            if len(decoded) != 1 or decoded[0].is_corrupt:
                raise ValueError("a video packet does not hold one whole picture")
            (self._picture,) = decoded
            if [self._picture.height, self._picture.width] != self._padded_sides:
                raise ValueError(f"a picture has {decoded[0].width}x{decoded[0].height} pixels")
        self._decoded_packets = pictures
        return to_frame(self._picture, is_grey=self._is_grey)
