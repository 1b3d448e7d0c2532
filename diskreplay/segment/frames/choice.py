"""Which codec a column has: by the user's options, or by a schema's JSON."""

from collections.abc import Mapping
from typing import Any

from diskreplay.segment.frames.codec import FrameCodec, is_frame_shape
from diskreplay.segment.frames.h264 import H264Codec
from diskreplay.segment.frames.jpeg import JpegCodec
from diskreplay.segment.frames.options import Jpeg, Lossy, Video

OPTIONS_BY_NAME: Mapping[str, type[Lossy]] = {JpegCodec.name: Jpeg, H264Codec.name: Video}


def frame_codec(options: Lossy, shape: tuple[int, ...]) -> FrameCodec:
    """For frames of a shape that `is_frame_shape`."""
    return JpegCodec(options, shape) if isinstance(options, Jpeg) else H264Codec(options, shape)


def stored_frame_codec(node: Mapping[str, Any], shape: tuple[int, ...]) -> FrameCodec:
    """That of a column in a schema. Raises one of `fields.MALFORMED` if it is not sound."""
    codec = frame_codec(OPTIONS_BY_NAME[node["encoding"]](**node["settings"]), shape)
    expected = "uint8", codec.chunk_rows
    if not is_frame_shape(shape) or (node["dtype"], node["chunk_rows"]) != expected:
        raise ValueError(f"impossible frames of shape {shape!r:.60}")
    return codec
