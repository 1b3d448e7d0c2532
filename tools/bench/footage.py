"""Camera frames: those of real videos, or a generated scene."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt
from scipy import ndimage

Frames = npt.NDArray[np.uint8]

_MARGIN = 24
_THINGS = 3


def of_videos(folder: Path) -> Iterator[Frames]:
    """The frames of each MP4 under a folder."""
    import av

    for file in sorted(folder.rglob("*.mp4")):
        with av.open(str(file)) as video:
            yield np.stack([each.to_ndarray(format="rgb24") for each in video.decode(video=0)])


def generated(count: int, height: int, width: int, seed: int = 0) -> Frames:
    """A swaying camera, with a little noise, looks at textured things that move over a table."""
    random = np.random.default_rng(seed)
    table = _texture(random, height + 2 * _MARGIN, width + 2 * _MARGIN)
    side = max(min(height, width) // 4, 1)
    things = [_texture(random, side, side) for _ in range(_THINGS)]
    speeds, phases = random.uniform(0.01, 0.04, (2, 1 + _THINGS, 2)) * [[[1]], [[200]]]
    noise = random.normal(0, 1, (height + _MARGIN, width + _MARGIN, 3)).astype(np.float32)
    frames = np.empty((count, height, width, 3), np.uint8)
    for t, frame in enumerate(frames):
        sway, *places = (1 + np.sin(speeds * t + phases)) / 2
        scene = table.copy()
        for thing, place in zip(things, places, strict=True):
            top, left = (_MARGIN + place * (height - side, width - side)).astype(int)
            scene[top : top + side, left : left + side] = thing
        (top, left), (y, x) = (sway * 2 * _MARGIN).astype(int), random.integers(_MARGIN, size=2)
        seen = scene[top : top + height, left : left + width] + noise[y : y + height, x : x + width]
        frame[:] = seen.clip(0, 255)
    return frames


def psnr(frames: Frames, originals: Frames) -> float:
    """The peak signal-to-noise ratio over all values, in dB."""
    pairs = zip(frames, originals, strict=True)
    error = np.mean([np.square(one.astype(np.float32) - other).mean() for one, other in pairs])
    return float(10 * np.log10(255**2 / error))


def _texture(random: np.random.Generator, height: int, width: int) -> npt.NDArray[np.float32]:
    """As in photographs, there is detail at every scale, and less of it in colour."""

    def blotches(scale: int, channels: int) -> npt.NDArray[np.float32]:
        values = random.normal(0, scale, (height, width, channels)).astype(np.float32)
        return np.asarray(ndimage.gaussian_filter(values, (scale, scale, 0), mode="wrap"))

    light = 12 * blotches(1, 1) + 30 * blotches(3, 1) + 70 * blotches(9, 1)
    return light + 50 * blotches(16, 3) + random.uniform(80, 170, 3).astype(np.float32)
