"""The kernel that turns decoded video into RGB."""

import numpy as np

from diskreplay._util.arrays import Array

_COLOURS_AT_ONCE = 1 << 13


def yuv_to_rgb(luma: Array, blue: Array, red: Array, height: int, width: int) -> Array:
    """An RGB frame from the top left of the uint8 planes of 4:2:0 video, in BT.601's TV range.

    Each sum has 5 bits of fraction and is rounded to the nearest level. FFmpeg's fast conversion
    rounds down, which darkens frames by a level.
    """
    rows, columns = (height + 1) // 2, (width + 1) // 2
    sizes = [(luma, 2 * rows, 2 * columns), (blue, rows, columns), (red, rows, columns)]
    if min(height, width) < 0 or any(
        plane.ndim != 2 or plane.shape[0] < down or plane.shape[1] < across
        for plane, down, across in sizes
    ):
        raise ValueError("a plane is smaller than the frame")
    frame = np.empty((2 * rows, 2 * columns, 3), np.uint8)
    # In strips, so that the temporary arrays stay in the processor's cache.
    strip = max(_COLOURS_AT_ONCE // max(columns, 1), 1)
    for start in range(0, rows, strip):
        stop = min(start + strip, rows)
        u, v = (plane[start:stop, :columns].astype(np.int32) - 128 for plane in (blue, red))
        y = luma[2 * start : 2 * stop, : 2 * columns]
        # The coefficients have 13 bits of fraction.
        light = (np.multiply(y, 9539, dtype=np.int32) >> 8).astype(np.int16)
        for channel, colour in enumerate([13075 * v, -3209 * u - 6660 * v, 16525 * u]):
            # The offset takes off the luma of black, and rounds. The product repeats each int16.
            pairs = ((colour - 148272) >> 8 & 0xFFFF) * 0x10001
            sums = light.reshape(len(u), 2, 2 * columns) + pairs.view(np.int16)[:, None]
            sums >>= 5
            sums.clip(np.int16(0), np.int16(255), out=sums)
            frame[2 * start : 2 * stop, :, channel] = sums.reshape(light.shape)
    return frame[:height, :width]
