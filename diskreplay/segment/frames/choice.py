"""Makes a lossy column's codec, from the user's options or from a schema's JSON."""

from collections.abc import Mapping
from typing import Any

from diskreplay.segment.frames.codec import FrameCodec, is_frame_shape
from diskreplay.segment.frames.h264 import H264Codec
from diskreplay.segment.frames.jpeg import JpegCodec
from diskreplay.segment.frames.options import Jpeg, Lossy, Video

OPTIONS_BY_NAME: Mapping[str, type[Lossy]] = {JpegCodec.name: Jpeg, H264Codec.name: Video}


def frame_codec(options: Lossy, shape: tuple[int, ...]) -> FrameCodec:
    """Return the codec that `options` choose, for a shape that `is_frame_shape` allows."""
    return JpegCodec(options, shape) if isinstance(options, Jpeg) else H264Codec(options, shape)


def stored_frame_codec(node: Mapping[str, Any], shape: tuple[int, ...]) -> FrameCodec:
    """Return the codec for a column's JSON. Raises one of `fields.MALFORMED` if that is invalid."""
    codec = frame_codec(OPTIONS_BY_NAME[node["encoding"]](**node["settings"]), shape)
    expected = "uint8", codec.chunk_rows
    if not is_frame_shape(shape) or (node["dtype"], node["chunk_rows"]) != expected:
        raise ValueError(f"impossible frames of shape {shape!r:.60}")
    return codec
