"""Pictures of the columns that hold images."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import click
import numpy as np

_LEAST_SIDE = 8
_MOST_CHANNELS = 4
_IN_A_STRIP = 8
_MILLISECONDS_A_FRAME = 50


def is_image(dtype: object, shape: Sequence[int]) -> bool:
    """Whether a step of this kind is grey, RGB or a stack of frames, channels first or last."""
    sides = list(shape)
    if len(sides) == 3 and min(sides[0], sides[2]) <= _MOST_CHANNELS:
        sides.remove(min(sides[0], sides[2]))
    return str(dtype) == "uint8" and len(sides) == 2 and min(sides) >= _LEAST_SIDE


def images_in(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves of an episode that hold images."""
    return {name: rows for name, rows in columns.items() if is_image(rows.dtype, rows.shape[1:])}


def png(rows: Any) -> bytes:
    """A few frames side by side, from the first to the last."""
    chosen = np.unique(np.linspace(0, len(rows) - 1, _IN_A_STRIP).round().astype(int))
    _image(np.hstack(list(_plain(rows[chosen])))).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def gif(rows: Any) -> bytes:
    """All frames, as a film."""
    first, *rest = map(_image, _plain(rows))
    options = {"append_images": rest, "duration": _MILLISECONDS_A_FRAME, "loop": 0}
    first.save(file := io.BytesIO(), "GIF", save_all=True, **options)
    return file.getvalue()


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
