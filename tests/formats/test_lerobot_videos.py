"""Videos come as a player shows them, on every version of PyAV."""

import json
import os
import struct
import subprocess
import sys

import av
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.formats.common import held
from tests.helpers import ROOT, unavailable

LEROBOTS_PYAV = ROOT / ".cache/lerobot-av"
# FFmpeg's number for each matrix, and its weights of red and blue.
MATRICES = {"bt709": (1, 0.2126, 0.0722), "bt601": (6, 0.299, 0.114), "bt2020": (9, 0.2627, 0.0593)}
COLOURS = np.array([(30, 200, 30), (200, 40, 90), (0, 0, 255), (255, 255, 0), (255,) * 3, (0,) * 3])
SIDES = 16, 32


def write_video(file, pictures, pix_fmt="yuv420p", matrix=2, color_range=0):
    """Without loss. A picture has a value, or an array, for each plane."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(file, "w") as container:
        stream = container.add_stream("libx264", 10, {"qp": "0"}, pix_fmt=pix_fmt)
        stream.codec_context.height, stream.codec_context.width = SIDES
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, color_range
        dtype = np.dtype("<u2" if "10" in pix_fmt else "u1")
        for values in pictures:
            frame = av.VideoFrame(*SIDES[::-1], pix_fmt)
            for plane, value in zip(frame.planes, values, strict=False):
                rows = np.zeros((plane.height, plane.line_size // dtype.itemsize), dtype)
                rows[:, : plane.width] = np.round(value)
                plane.update(rows.tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


def dataset(root, lengths, spans=None):
    """Of version 3, with one video, whose file is returned. `spans` count frames."""
    stops = np.cumsum(spans or lengths)
    episodes = [
        {"episode_index": number, "length": length}
        | {"videos/top/from_timestamp": (stop - span) / 10, "videos/top/to_timestamp": stop / 10}
        for number, (length, span, stop) in enumerate(
            zip(lengths, spans or lengths, stops, strict=True)
        )
    ]
    rows = [
        {"episode_index": number, "timestamp": row / 10}
        for number, length in enumerate(lengths)
        for row in range(length)
    ]
    for folder, table in {"meta/episodes": episodes, "data": rows}.items():
        (root / folder).mkdir(parents=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), root / folder / "0.parquet")
    info = {"codebase_version": "v3.0", "video_path": "top.mp4"}
    (root / "meta/info.json").write_text(
        json.dumps(info | {"features": {"top": {"dtype": "video"}}})
    )
    return root / "top.mp4"


def imported(root, **options):
    import_dataset(root, store := root.with_name("store"), **options)
    return np.concatenate([episode["obs"]["top"] for episode in held(store)])


def yuv(colour, matrix, is_full, bits):
    (_, of_red, of_blue), (red, green, blue) = MATRICES[matrix], colour / 255
    luma = of_red * red + (1 - of_red - of_blue) * green + of_blue * blue
    chroma = np.array([(blue - luma) / (2 - 2 * of_blue), (red - luma) / (2 - 2 * of_red)])
    if is_full:
        return np.clip(
            [luma * (2**bits - 1), *chroma * (2**bits - 1) + 2 ** (bits - 1)], 0, 2**bits - 1
        )
    return np.array([16 + 219 * luma, *128 + 224 * chroma]) * 2 ** (bits - 8)


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p", "yuv420p10le"])
@pytest.mark.parametrize("is_full", [False, True], ids=["limited", "full"])
@pytest.mark.parametrize("matrix", MATRICES)
def test_colours_follow_the_tags(tmp_path, matrix, is_full, pix_fmt):
    bits = 10 if "10" in pix_fmt else 8
    colours = np.concatenate([COLOURS, np.random.default_rng(0).integers(20, 236, (30, 3))])
    pictures = [yuv(colour, matrix, is_full, bits) for colour in colours]
    file = dataset(tmp_path / "source", [len(colours)])
    write_video(file, pictures, pix_fmt, MATRICES[matrix][0], 1 + is_full)
    errors = imported(file.parent, codecs={"obs": None}) / (256 if bits > 8 else 1)
    errors -= colours[:, None, None]
    assert abs(errors).max() <= 2
    assert abs(errors.mean()) < 0.4


@pytest.mark.parametrize("pix_fmt", ["yuv420p10le", "gray10le"])
def test_ten_bits_are_kept(tmp_path, pix_fmt):
    file = dataset(tmp_path / "source", [8])
    write_video(file, [(level, 512, 512) for level in range(400, 408)], pix_fmt)
    found = imported(file.parent)
    assert found.dtype == np.uint16
    assert (np.diff(found.astype(int), axis=0) > 0).all()


def test_a_lossy_codec_takes_eight_of_ten_bits(tmp_path):
    file = write_video(dataset(tmp_path / "source", [1]), [(502, 512, 512)], "yuv420p10le")
    found = imported(file.parent, codecs={"obs": dr.Video()})
    assert found.dtype == np.uint8
    assert abs(found - 127.5).max() < 2


def test_a_grey_video_keeps_its_levels(tmp_path):
    file = write_video(dataset(tmp_path / "source", [3]), [[5], [100], [250]], "gray", 2, 2)
    assert imported(file.parent, codecs={"obs": None})[:, 0, 0, 1].tolist() == [5, 100, 250]


def turn(file, a, b, c, d):
    """Set the track's matrix, which the MP4 standard puts 44 bytes after its header's name."""
    content = bytearray(file.read_bytes())
    values = [int(value * 65536) for value in (a, b, 0, c, d)]
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, *values)
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), lambda luma: np.rot90(luma, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), np.flip),
        ((-1, 0, 0, 1), np.fliplr),
        ((0, 1, 1, 0), np.transpose),
    ],
)
def test_frames_are_turned_as_a_player_turns_them(tmp_path, matrix, shown):
    luma = np.random.default_rng(0).choice([16, 235], SIDES)
    turn(file := write_video(dataset(tmp_path / "source", [2]), [(luma, 128, 128)] * 2), *matrix)
    for frame in imported(file.parent, codecs={"obs": None}):
        assert np.array_equal(frame[..., 0], shown(255 * (luma > 16)))


def test_a_slanted_video_is_refused(tmp_path):
    turn(
        file := write_video(dataset(tmp_path / "source", [1]), [(16, 128, 128)]),
        0.7,
        0.7,
        -0.7,
        0.7,
    )
    with pytest.raises(dr.DiskReplayError, match="no right angle"):
        imported(file.parent)


def test_an_episode_never_gets_a_frame_of_the_next(tmp_path):
    file = write_video(dataset(tmp_path / "source", [4, 2], [3, 2]), [(16, 128, 128)] * 5)
    with pytest.raises(dr.DiskReplayError, match=r"0\.000 to 0\.300 s.*frame at 0\.300 s"):
        imported(file.parent)
    assert not (tmp_path / "store").exists()


def test_an_episode_that_the_metadata_lacks_gets_no_frames_of_another(tmp_path):
    file = write_video(dataset(tmp_path / "source", [2, 2]), [(16, 128, 128)] * 4)
    listed = file.parent / "meta/episodes/0.parquet"
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(listed).slice(0, 1), listed)
    with pytest.raises(dr.DiskReplayError, match="where episode 1 is"):
        imported(file.parent)


@pytest.mark.heavy
def test_the_video_tests_pass_on_the_pyav_that_lerobot_pins(tmp_path):
    if not (LEROBOTS_PYAV / "ready").exists():
        unavailable("LeRobot's PyAV is missing; `make test-all` installs it")
    program = "import av, pytest, sys; assert av.__version__[:3] == '15.'; sys.exit(pytest.main())"
    tests = ["tests/segment/frames", *map(str, ROOT.glob("tests/formats/test_*.py"))]
    chosen = [
        "-m",
        "not heavy and not soak",
        "-k",
        "segment or lerobot",
        "--basetemp",
        tmp_path / "t",
    ]
    settings = os.environ | {"PYTHONPATH": str(LEROBOTS_PYAV), "HYPOTHESIS_PROFILE": "brief"}
    command = [sys.executable, "-c", program, "-q", "-p", "no:cacheprovider", *chosen, *tests]
    subprocess.run(command, check=True, cwd=ROOT, env=settings)


def test_two_rows_never_get_one_frame(tmp_path):
    write_video(dataset(root := tmp_path / "in", [3], spans=[4]), [(16, 128, 128)] * 4)
    rows = pyarrow.table({"episode_index": [0] * 3, "timestamp": [0.0, 0.0, 0.1]})
    pyarrow.parquet.write_table(rows, root / "data/0.parquet")
    with pytest.raises(dr.DiskReplayError, match="Two rows have the frame"):
        imported(root)
