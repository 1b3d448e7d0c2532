"""A damaged or forged packet is a CorruptionError, and loses only its own episode."""

import contextlib
import errno
import io
from unittest import mock

import av
import numpy as np
import pytest
from PIL import Image, ImageFile

import diskreplay as dr
from diskreplay.segment.frames.codec import FrameCodec
from diskreplay.segment.frames.h264 import H264Codec
from diskreplay.storage import index_file
from tests.helpers import newest_index, segment_files, stock_zarr_arrays
from tests.segment.frames.common import cameras, each_codec, episode, frames, recorded


def write_forged(path, codec, forge):
    """Write two episodes with valid checksums. `forge` changes the first episode's packets."""
    encode = FrameCodec.encode_ranges

    def forging(self, rows, lengths):
        packets = encode(self, rows, lengths)
        if len(packets) == 16:
            packets[:8] = forge(list(packets[:8]))
        return packets

    with (
        mock.patch.object(FrameCodec, "encode_ranges", forging),
        dr.open(path, "a", codecs={"obs/camera": codec}, flush_every=None) as store,
    ):
        store.add_episode(episode(0, 8))
        store.add_episode(episode(100, 8))


def assert_costs_the_first_episode(path):
    with dr.open(path) as store:
        for _ in range(2):
            with pytest.raises(dr.CorruptionError, match=r"'obs'\['camera'\]") as raised:
                store.episode(0)
        assert raised.value.file == f"segments/{segment_files(path)[0].name}"
        assert store.episode(0, ["obs/state"])["obs"]["state"].tolist() == list(range(8))
        second = list(map(bytes, store.episode(1)["obs"]["camera"]))
    assert [damage["episodes"] for damage in dr.verify(path)["damage"]] == [[0]]
    dr.repair(path, apply=True)
    assert list(cameras(path).values())[:8] == second
    assert dr.verify(path, deep=True)["ok"]


def with_row(row, change):
    return lambda packets: [change(p) if n == row else p for n, p in enumerate(packets)]


def other_video(shape):
    return H264Codec(dr.Video(), shape).encode_gop(np.zeros((1, *shape), np.uint8))[0]


def claiming_16000_pixels(keyframe):
    """Give a keyframe a sequence parameter set for 1,000 by 1,000 blocks, and 16 references."""
    bits = (
        f"{100:08b}{62:016b}" + "1 010 1 1 0 0 1 011 000010001 0" + f"{1000:019b}" * 2 + "1 1 0 0 1"
    )
    bits = bits.replace(" ", "")
    content = int(bits + "0" * (-len(bits) % 8), 2).to_bytes(-(-len(bits) // 8))
    return b"\0\0\1\x67" + content + keyframe[keyframe.index(b"\0\0\1", 3) :]


def other_image(shape, kind="JPEG"):
    Image.fromarray(np.zeros(shape, np.uint8)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def claiming_65000_pixels(jpeg):
    at = jpeg.index(b"\xff\xc0") + 5
    return jpeg[:at] + (65000).to_bytes(2) * 2 + jpeg[at + 4 :]


FOR_BOTH = {
    "empty": with_row(2, lambda _: b""),
    "empty keyframe": with_row(0, lambda _: b""),
    "noise": with_row(0, lambda packet: np.random.default_rng(0).bytes(len(packet))),
    "cut short": with_row(0, lambda packet: packet[: len(packet) * 3 // 4]),
    "only a start": with_row(0, lambda packet: packet[:6]),
}
FOR_VIDEO = {
    "no keyframe": lambda packets: [packets[1], *packets[1:]],
    "a picture left out": lambda packets: [*packets[:2], *packets[3:], packets[7]],
    "pictures swapped": lambda packets: [packets[0], packets[2], packets[1], *packets[3:]],
    "two pictures in a row": with_row(3, lambda packet: packet * 2),
    "endless pictures": with_row(0, lambda packet: packet + b"\0\0\1\x41\x9a" * 1_000_000),
    "another size": with_row(0, lambda _: other_video((64, 64, 3))),
    "another size in the same blocks": lambda _: [other_video((20, 24, 3))] * 8,
    "a vast size": with_row(0, claiming_16000_pixels),
    "a vast size later": with_row(
        3, lambda packet: packet + claiming_16000_pixels(b"xxx" + packet)
    ),
}
FOR_JPEG = {
    "another size": with_row(0, lambda _: other_image((24, 18, 3))),
    "grey": with_row(0, lambda _: other_image((18, 24))),
    "a PNG": with_row(0, lambda _: other_image((18, 24, 3), "PNG") + b"\xff\xd9"),
    "a vast size": with_row(0, claiming_65000_pixels),
}


@pytest.mark.parametrize("kind", FOR_BOTH | FOR_VIDEO)
def test_a_forged_video_packet(path, kind):
    write_forged(path, dr.Video(), (FOR_BOTH | FOR_VIDEO)[kind])
    assert_costs_the_first_episode(path)


@pytest.mark.parametrize("kind", FOR_BOTH | FOR_JPEG)
def test_a_forged_jpeg(path, kind):
    write_forged(path, dr.Jpeg(), (FOR_BOTH | FOR_JPEG)[kind])
    with mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", True):  # As many libraries set it.
        assert_costs_the_first_episode(path)


def test_a_low_limit_of_pillow_is_no_damage(path):
    recorded(path, dr.Jpeg(), 3)
    before = cameras(path)
    with (
        mock.patch.object(Image, "MAX_IMAGE_PIXELS", 10),
        contextlib.suppress(Image.DecompressionBombError),  # Older versions do not check.
    ):
        assert dr.verify(path, deep=True)["ok"]
    assert cameras(path) == before


def test_a_vast_picture_is_refused_before_the_decoder_sees_it(path):
    write_forged(path, dr.Video(), FOR_VIDEO["a vast size"])
    with dr.open(path) as store, pytest.raises(dr.CorruptionError, match="16000x16000 pixels"):
        store.episode(0)


def test_a_decoder_that_is_short_of_memory_is_no_damage(path):
    recorded(path, dr.Video(), 3)
    shortage = av.error.MemoryError(errno.ENOMEM, "Cannot allocate memory")
    with dr.open(path) as store:
        with mock.patch("av.Packet", side_effect=shortage), pytest.raises(MemoryError):
            store.episode(0)
        assert len(store.episode(0)["obs"]["camera"]) == 3


@each_codec
def test_a_flipped_bit_in_a_packet(path, codec):
    write_forged(path, codec, lambda packets: packets)
    (file,), (arrays,) = segment_files(path), stock_zarr_arrays(path)
    data, packet = bytearray(file.read_bytes()), arrays["steps/obs/camera"][1]
    data[data.index(packet) + len(packet) - 5] ^= 1
    file.write_bytes(data)
    assert_costs_the_first_episode(path)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [18, 24, 4]},
        {"shape": [9000, 9000, 3]},
        {"shape": [24, 18, 3]},
        {"dtype": "float32"},
        {"chunk_rows": 2},
        {"encoding": "jpeg"},
        {"settings": {"crf": 21, "keyframe_every": 10**9}},
        {"settings": {"options": "-y"}},
        {"settings": None},
    ],
    ids=str,
)
def test_a_forged_schema(path, change):
    recorded(path, dr.Video(), 3)
    content = newest_index(path)
    content["tables"]["default"]["schema"]["obs"]["dict"]["camera"] |= change
    max((path / "index").iterdir()).write_bytes(index_file.seal(content))
    with pytest.raises(dr.CorruptionError):
        dr.open(path).episode(0)
    assert not dr.verify(path)["ok"]


@pytest.mark.parametrize(
    "chunk", [b"\xff" * 12, b"\1\0\0\0\xff\xff\xff\x7fabc", b"\1\0\0\0", b"\1"]
)
def test_a_chunk_of_bytes_that_lies_about_its_sizes(path, chunk):
    with (
        mock.patch("diskreplay.segment.codecs._BYTES", mock.Mock(encode=lambda _: chunk)),
        dr.open(path, "a") as store,
    ):
        store.add_episode({"x": [b"abc"], "camera": frames([0])})
    with dr.open(path) as store, pytest.raises(dr.CorruptionError):
        store.episode(0)
