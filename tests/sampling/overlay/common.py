"""Tables and looks at overlays that the tests of this folder share."""

from pathlib import Path

import numpy as np

import diskreplay as dr
from tests.helpers import episode, everything

WIDTH = 2048  # Rows of 8 kB, so that each covers a whole page.


def add_steps(store, count, length=10):
    """Add episodes of `length` steps, and return the new steps' ids."""
    for _ in range(count // length):
        store.add_episode(episode(range(length + 1)))
    return live_ids(store)[-count:]


def live_ids(store):
    return dr.Sampler(store, dr.Windows(1)).ids()


def latents(ids, round_number=0):
    """Wide rows that tell their step and their update."""
    return np.repeat(np.float32(np.asarray(ids) * 1000 + round_number + 1)[..., None], WIDTH, -1)


def seen(store, overlay, name="z"):
    """A name's value at each live step."""
    return everything(dr.Sampler(store, dr.Windows(1), overlay=overlay))[name][:, 0]


def values_file(folder):
    (file,) = Path(folder).rglob("values.bin")
    return file


def rows_on_disk(folder):
    """About how many wide rows the overlay under `folder` takes."""
    return values_file(folder).stat().st_blocks * 512 / (4 * WIDTH)
