"""An overlay on a real disk that is full. Mounting it needs root."""

import errno

import numpy as np
import pytest

import diskreplay as dr
from tests.sampling.overlay.common import add_steps, latents, live_ids, seen
from tests.write.test_small_disks import MB, mount  # noqa: F401

pytestmark = pytest.mark.heavy


def test_a_full_disk_is_an_error_until_dead_rows_make_room(store, mount):  # noqa: F811
    with dr.Overlay(store, "run", mount(16 * MB)) as overlay:
        ids = add_steps(store, 2500)
        with pytest.raises(OSError, match="Free some space") as caught:
            overlay.update(ids, {"z": latents(ids)})
        assert caught.value.errno == errno.ENOSPC
        rows = seen(store, overlay)
        is_written = (rows == latents(ids)).all(1)
        assert 500 < is_written.sum() < 2000
        assert not rows[~is_written].any()

        store.resize(500)
        ids = live_ids(store)
        overlay.update(ids, {"z": latents(ids)})
        assert np.array_equal(seen(store, overlay), latents(ids))
