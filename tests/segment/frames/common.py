"""Frames that tell which they are, even after lossy compression."""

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
    found = _scene(*shape[:2])[numbers % 64].copy()
    bits = numbers[:, None] >> (np.arange(shape[1]) * _BITS // shape[1]) & 1
    found[:, :4] = 255 * bits[:, None, :, None]
    return found if shape[2:] == (3,) else found[..., 0].reshape(-1, *shape)


def numbers_of(found, shape=SHAPE):
    """The inverse of `frames`, with any leading axes."""
    leading = found.shape[: found.ndim - len(shape)]
    lines = found.reshape(-1, *shape[:2], *(shape[2:] or (1,)))[:, 1].mean(axis=-1)
    middles = (2 * np.arange(_BITS) + 1) * shape[1] // (2 * _BITS)
    return ((lines[:, middles] > 128) << np.arange(_BITS)).sum(axis=1).reshape(leading).tolist()


def obs(numbers):
    return {"camera": frames(numbers), "state": np.array(numbers, np.int64)}


def episode(first, length):
    """Its last observation is the final one."""
    return {"obs": obs(range(first, first + length + 1)), "actions": np.arange(length)}


def step(number, *, ends=False):
    now, following = ({k: v[0] for k, v in obs([n]).items()} for n in (number, number + 1))
    return {"obs": now, "next_obs": following, "actions": 0, "terminateds": ends}


def recorded(location, codec, *lengths, **options):
    """A store whose episode n begins with frame 100 n."""
    with dr.open(location, "a", codecs={"obs/camera": codec}, **options) as store:
        for number, length in enumerate(lengths):
            store.add_episode(episode(100 * number, length))
            store.flush()


def cameras(location, **options):
    """The bytes of each live frame, by its number. Next observations must agree with them."""
    found = {}
    with dr.open(location, cache=0, **options) as store:
        for episode_id in store.episodes()["id"]:
            columns = store.episode(episode_id)
            for each in filter(None, map(columns.get, ("obs", "next_obs"))):
                assert numbers_of(each["camera"]) == each["state"].tolist()
                for number, frame in zip(each["state"].tolist(), each["camera"], strict=True):
                    assert found.setdefault(number, frame.tobytes()) == frame.tobytes()
    return found


@functools.cache
def _scene(height, width):
    return footage.generated(64, height, width)
