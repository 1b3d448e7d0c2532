"""The options by which users choose a lossy codec.

Saved pickles name this module and its classes, so they must not be moved or renamed.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from diskreplay._util import validation
from diskreplay.errors import WrongTypeError

_LONGEST_GOP = 256


@dataclass(frozen=True)
class Jpeg:
    """Stores each uint8 frame of a column as a JPEG. For frames that do not follow one another.

    Args:
        quality: From 1 to 100. Higher is larger and more faithful.
    """

    quality: int = 90

    def __post_init__(self) -> None:
        vars(self).update(quality=validation.whole("quality", self.quality, 1, 100))


@dataclass(frozen=True)
class Video:
    """Stores a column's uint8 frames as H.264. For cameras.

    Args:
        crf: From 0 to 51. Lower is larger and more faithful.
        keyframe_every: From 1 to 256. Reading a frame decodes from the keyframe before it, so more
            is smaller and slower.
    """

    crf: int = 21
    keyframe_every: int = 8

    def __post_init__(self) -> None:
        vars(self).update(
            crf=validation.whole("crf", self.crf, 0, 51),
            keyframe_every=validation.whole("keyframe_every", self.keyframe_every, 1, _LONGEST_GOP),
        )


Lossy = Jpeg | Video
# The `codecs` argument: the options for each named column, or dict or tuple of columns. None means
# lossless.
Codecs = Mapping[str, Lossy | None]


def checked_codecs(codecs: object) -> Codecs:
    """Check a user's `codecs` argument, and return it as a new dict. None gives an empty dict."""
    if codecs is None:
        return {}
    if not isinstance(codecs, Mapping) or not all(isinstance(name, str) for name in codecs):
        raise WrongTypeError(
            f'codecs must be a dict such as {{"obs/wrist": dr.Video()}}, got {codecs!r:.80}.'
        )
    for name, codec in codecs.items():
        validation.instance(f"codecs[{name!r}]", codec, Lossy | None, "Video(), Jpeg() or None")
    return dict(codecs)
