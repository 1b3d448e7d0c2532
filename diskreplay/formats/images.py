"""Columns of image files, and the codec that a source's frames are stored with."""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay._runtime import parallel
from diskreplay._util import extras, validation
from diskreplay._util.arrays import Array, objects
from diskreplay.errors import FormatError, is_alarm
from diskreplay.formats import sizes
from diskreplay.formats.flattening import keys_of
from diskreplay.segment.frames.choice import frame_codec
from diskreplay.segment.frames.codec import FrameCodec, is_frame_shape
from diskreplay.segment.frames.options import Jpeg, Lossy
from diskreplay.segment.paths import path_of, shown_path
from diskreplay.write.table_writer import TableWriter

_JPEG_START, _JPEG_END, _PNG_START = b"\xff\xd8\xff", b"\xff\xd9", b"\x89PNG"
_SMALLEST_FILE = 64
_GREY_MODES = ("L", "1")
# The byte of a PNG that has the bits of a channel.
_PNG_DEPTH = 24
_MODES_BY_CHANNELS = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


class Kind(NamedTuple):
    """What all images of a column must be like."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_jpeg: bool

    @property
    def row_bytes(self) -> int:
        """Of one image, decoded."""
        return int(np.prod(self.shape)) * self.dtype.itemsize


def first_file(rows: Array) -> bytes | None:
    """The first row that is not blank, if it is a JPEG, PNG or WebP file.

    A row may be a binary string, or bytes as uint8, and may be padded.
    """
    are_bytes = rows.dtype == np.uint8 and rows.ndim > 1 and rows.shape[2:] in ((), (1,))
    if not are_bytes and rows.dtype.kind not in "OSV":
        return None
    first = next((file for file in map(unpadded, rows) if file.strip(b"\0")), b"")
    is_image = first.startswith((_JPEG_START, _PNG_START)) or first[8:15] == b"WEBPVP8"
    return first if is_image and len(first) >= _SMALLEST_FILE else None


def unpadded(row: Any) -> bytes:
    """A row's bytes, up to the end of its JPEG. A PNG's reader ignores what follows its end."""
    file = np.asarray(row).tobytes() if isinstance(row, bytes | np.ndarray | np.void) else b""
    if file.startswith(_JPEG_START):
        return b"".join(file.rpartition(_JPEG_END)[:2]) or file.rstrip(b"\0")
    return file


def kind_of(label: str, file: bytes, channels: int | None = None) -> Kind:
    """That of this image, which is not decoded. By default it keeps its channels."""
    image = _opened(label, file)
    is_deep = image.mode.startswith("I")
    if image.format == "PNG" and file[_PNG_DEPTH] == 16 and not is_deep:
        raise FormatError(
            f"{label} has several channels of 16 bits, of which Pillow would keep only 8. Leave it "
            "out with drop= or --drop."
        )
    own = 1 if is_deep or image.mode in _GREY_MODES else 4 if image.mode == "RGBA" else 3
    shape = image.height, image.width, channels or own
    kind = Kind(shape, np.dtype(np.uint16 if is_deep else np.uint8), image.format == "JPEG")
    sizes.check_step(label, kind.row_bytes)
    return kind


def decoded(label: str, files: Sequence[Any], kind: Kind) -> Array:
    """The images' pixels. Raises unless each is of that kind."""
    frames = np.empty((len(files), *kind.shape), kind.dtype)

    def decode(row: int) -> None:
        image = _opened(label, bytes(files[row]))
        is_deep, channels = image.mode.startswith("I"), (*kind.shape, 1)[2]
        loses_colour = channels == 1 and image.mode.startswith("RGB")
        if image.size != kind.shape[1::-1] or is_deep != (kind.dtype != np.uint8) or loses_colour:
            raise FormatError(
                f"An image of {label} has {image.width} x {image.height} pixels ({image.mode}), "
                f"but the column has {kind.dtype} of shape {kind.shape}. All must be alike."
            )
        mode = image.mode if is_deep else _MODES_BY_CHANNELS[channels]
        with _refusing_damage(label):
            frames[row] = np.asarray(image.convert(mode)).reshape(kind.shape)

    parallel.mapped(decode, range(len(files)))
    return frames


def codec_for(path: str, writer: TableWriter, default: Lossy | None) -> Lossy | None:
    """What the frames at a path are stored with: as the table or the user has it, or `default`."""
    keys = keys_of(path)
    if writer.schema is not None:
        return codec.options if (codec := writer.schema.lossy.get(path_of(keys))) else None
    for depth in range(len(keys), 0, -1):
        if (name := shown_path(keys[:depth])) in writer.codecs:
            return writer.codecs[name]
    writer.codecs = {**writer.codecs, shown_path(keys): default}
    return default


class ImageFiles:
    """A source's columns of image files. JPEGs keep their bytes, unless the codec is another.

    `kinds` and `paths` go by the source's names. Make it before the first add.
    """

    def __init__(
        self,
        kinds: Mapping[str, Kind],
        paths: Mapping[str, str],
        writer: TableWriter,
        note: Callable[[str], None],
    ) -> None:
        self.row_bytes = sum(kind.row_bytes for kind in kinds.values())
        self.kinds, self._note = kinds, note
        # A next observation is stored in the column of the observation.
        stored = {
            n: paths[n].replace("next_obs", "obs", paths[n].startswith("next_obs")) for n in kinds
        }
        self._codecs: dict[str, FrameCodec] = {
            name: frame_codec(Jpeg(), kind.shape)
            for name, kind in kinds.items()
            if kind.is_jpeg
            and is_frame_shape(kind.shape)
            and codec_for(stored[name], writer, Jpeg()) == Jpeg()
        }
        offered = {path_of(keys_of(stored[name])): codec for name, codec in self._codecs.items()}
        taken = writer.take_packets(offered)
        self._codecs = {
            n: c for n, c in self._codecs.items() if path_of(keys_of(stored[n])) in taken
        }
        if self._codecs:
            names = validation.listed([paths[name] for name in self._codecs])
            self._note(f"The JPEGs of {names} keep their bytes, as dr.Jpeg() columns.")

    def rows(self, name: str, files: Sequence[bytes], where: str) -> Array:
        """What is added for these files: packets or pixels."""
        label, kind = f"{name!r} in {where}", self.kinds[name]
        if (codec := self._codecs.get(name)) is None:
            return decoded(label, files, kind)

        def packet(file: bytes) -> bytes:
            try:
                next(codec.decode_gop([file], [0]))
            except ValueError:
                self._note(f"Some images of {name!r} are unlike the first, and were encoded again.")
                return codec.encode_gop(decoded(label, [file], kind))[0]
            return file

        return objects(parallel.mapped(packet, files), len(files))


def _opened(label: str, file: bytes) -> Any:
    pillow = extras.require("PIL.Image", "images")
    with _refusing_damage(label):
        return pillow.open(io.BytesIO(file), formats=["JPEG", "PNG", "WEBP"])


@contextlib.contextmanager
def _refusing_damage(label: str) -> Iterator[None]:
    try:
        yield
    except extras.require("PIL.Image", "images").DecompressionBombError as error:
        raise FormatError(
            f"An image of {label} claims far too many pixels. Leave it out with drop= or --drop."
        ) from error
    except OSError as error:
        if is_alarm(error):
            raise
        raise FormatError(
            f"An image of {label} is no whole image file. Leave it out with drop= or --drop."
        ) from error
