"""Pictures of the columns that hold images."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import click
import numpy as np

from diskreplay_cli.output_files import PICTURE_MARK

_MOST_CHANNELS = 4
_QUALITY = 85
_MILLISECONDS_A_FRAME = 50
# Pillow joins equal frames, and a frame can last at most 655 seconds.
_FRAMES_AT_ONCE = 1024
_GIF_TRAILER = b";"


def png(rows: Any) -> bytes:
    """Frames side by side."""
    image = _image(np.hstack(list(_plain(rows))))
    from PIL.PngImagePlugin import PngInfo

    (info := PngInfo()).add_text("Comment", PICTURE_MARK)
    image.save(file := io.BytesIO(), "PNG", pnginfo=info)
    return file.getvalue()


def jpeg(rows: Any, longest_side: int) -> bytes:
    """Frames side by side, each shrunk to fit a square."""
    plain = _plain(rows)
    image, scale = _image(np.hstack(list(plain))), min(longest_side / max(plain.shape[1:3]), 1)
    size = [max(round(side * scale), 1) for side in image.size]
    image.resize(size).save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
    return file.getvalue()


def gif(blocks: Iterable[Any]) -> Iterator[bytes]:
    """The pieces of a film of all frames.

    Pillow holds all frames of a file. So it makes short films, which are joined.
    """
    parts = (
        block[start : start + _FRAMES_AT_ONCE]
        for block in blocks
        for start in range(0, len(block), _FRAMES_AT_ONCE)
    )
    for number, rows in enumerate(parts):
        first, *rest = map(_image, _plain(rows))
        options = {"append_images": rest, "duration": _MILLISECONDS_A_FRAME}
        options |= {} if number else {"loop": 0, "comment": PICTURE_MARK}
        first.save(file := io.BytesIO(), "GIF", save_all=True, **options)
        film = file.getvalue().removesuffix(_GIF_TRAILER)
        yield _without_header(film) if number else film
    yield _GIF_TRAILER


def _without_header(film: bytes) -> bytes:
    """A GIF's frames. Its global colour table, which only the first one uses, becomes its own.

    The file has 13 bytes of header, with the table's flags in byte 10; the table; 8 bytes with the
    first frame's duration; and 10 bytes that describe that frame, whose last are its flags.
    """
    table_flags = film[10] & 0b1000_0111
    table_end = 13 + 3 * 2 ** (1 + (table_flags & 0b111))
    flags_at = table_end + 8 + 9
    flags = bytes([film[flags_at] | table_flags])
    return film[table_end:flags_at] + flags + film[13:table_end] + film[flags_at + 1 :]


def _plain(rows: Any) -> Any:
    """RGB or grey frames. Of a stack, the newest."""
    if rows.ndim == 3:
        return rows
    rows = rows if rows.shape[3] <= _MOST_CHANNELS else np.moveaxis(rows, 1, 3)
    return rows if rows.shape[3] == 3 else rows[..., -1]


def _image(frame: Any) -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        raise click.UsageError('Frames need pillow: pip install "diskreplay[images]".') from error
    return Image.fromarray(np.ascontiguousarray(frame))
