"""Which columns hold images, by their dtype and shape."""

from collections.abc import Sequence

_LEAST_SIDE = 8
_MOST_CHANNELS = 4


def is_image(dtype: object, shape: Sequence[int]) -> bool:
    """Whether a step of this kind is grey, RGB or a stack of frames, channels first or last."""
    return str(dtype) == "uint8" and pixel_axes(shape) is not None


def pixel_axes(shape: Sequence[int]) -> tuple[int, int] | None:
    """The axes of an image's height and width, if this can be the shape of one."""
    has_channels = len(shape) == 3 and min(shape[0], shape[2]) <= _MOST_CHANNELS
    if len(shape) != 2 and not has_channels:
        return None
    first = int(has_channels and shape[2] > _MOST_CHANNELS)
    return (first, first + 1) if min(shape[first : first + 2]) >= _LEAST_SIDE else None
