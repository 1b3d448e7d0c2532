"""Test frames that show their own numbers, which can be read even after lossy compression."""

import functools

import numpy as np
import pytest

import diskreplay as dr
from bench import footage

SHAPE = (18, 24, 3)
CODECS = [dr.Video(keyframe_every=4), dr.Jpeg()]
each_codec = pytest.mark.parametrize("codec", CODECS, ids=["video", "jpeg"])

_BITS = 12


def frames(numbers, shape=SHAPE):
    """A moving scene, whose top rows spell each frame's number in black and white."""
    numbers = np.asarray(numbers)
    images = _scene(*shape[:2])[numbers % 64].copy()
    bits = numbers[:, None] >> (np.arange(shape[1]) * _BITS // shape[1]) & 1
    images[:, :4] = 255 * bits[:, None, :, None]
    return images if shape[2:] == (3,) else images[..., 0].reshape(-1, *shape)


def numbers_of(images, shape=SHAPE):
    """The inverse of `frames`, with any leading axes."""
    leading = images.shape[: images.ndim - len(shape)]
    lines = images.reshape(-1, *shape[:2], *(shape[2:] or (1,)))[:, 1].mean(axis=-1)
    middles = (2 * np.arange(_BITS) + 1) * shape[1] // (2 * _BITS)
    return ((lines[:, middles] > 128) << np.arange(_BITS)).sum(axis=1).reshape(leading).tolist()


def obs(numbers):
    return {"camera": frames(numbers), "state": np.array(numbers, np.int64)}


def episode(first, length):
    """Return an episode of the frames from `first` on. Its last observation is the final one."""
    return {"obs": obs(range(first, first + length + 1)), "actions": np.arange(length)}


def step(number, *, ends=False):
    now, following = ({k: v[0] for k, v in obs([n]).items()} for n in (number, number + 1))
    return {"obs": now, "next_obs": following, "actions": 0, "terminateds": ends}


def recorded(location, codec, *lengths, **options):
    """Write a store with episodes of these lengths. Episode n begins with frame 100 * n."""
    with dr.open(location, "a", codecs={"obs/camera": codec}, **options) as store:
        for number, length in enumerate(lengths):
            store.add_episode(episode(100 * number, length))
            store.flush()


def cameras(location, **options):
    """Return the bytes of each live frame by its number, and check that `next_obs` has the same."""
    bytes_by_number = {}
    with dr.open(location, cache=0, **options) as store:
        for episode_id in store.episodes()["id"]:
            columns = store.episode(episode_id)
            for observation in filter(None, map(columns.get, ("obs", "next_obs"))):
                assert numbers_of(observation["camera"]) == observation["state"].tolist()
                for number, frame in zip(
                    observation["state"].tolist(), observation["camera"], strict=True
                ):
                    assert bytes_by_number.setdefault(number, frame.tobytes()) == frame.tobytes()
    return bytes_by_number


@functools.cache
def _scene(height, width):
    return footage.generated(64, height, width)
