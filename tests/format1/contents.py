"""What the stores in this folder hold. They were written once, and must never be written again."""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
ODD_NAME = "__é/.."
NUMBERS = ["bool", "float16", "float32", "float64", "complex64", "complex128"] + [
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
]


def robot(number):
    """Episode 2 jumps, 3 lacks its final observation, and 1 is deleted after the tag."""
    count = 2 + number
    t = np.arange(count + 1) + 10 * number
    obs = {"wrist": np.tile(t.astype(np.uint8), (32, 32, 1)).T, "arm": (t / 4, t % 2 == 0)}

    def rows(which):
        return {"wrist": obs["wrist"][which], "arm": tuple(leaf[which] for leaf in obs["arm"])}

    columns = {
        "obs": rows(slice(count)),
        "rewards": np.float32(t[:-1]),
        "terminateds": (t[1:] == t[-1]) & (number % 2 == 0),
        ODD_NAME: np.array([f"step {each} \0é" for each in t[:-1]], object),
        "infos": np.array([{"t": int(each)} if each % 2 else {} for each in t[:-1]]),
    }
    if number == 3:
        return columns
    return columns | {"next_obs": rows([0, 2, 3, 4] if number == 2 else slice(1, None))}


def ring_step(stream, t):
    """Two streams take turns for six steps each, of which the last nine are live."""
    obs = np.int64(100 * stream + t)
    return {"obs": obs, "next_obs": obs + 1, "rewards": np.float32(1), "truncateds": False}


def numbers():
    """Every dtype, and enough noise for the frames that are not compressed."""
    noise = (np.arange(6000, dtype=np.uint64) + 1) ** 5 * np.uint64(0x9E3779B97F4A7C15)
    columns = {name: (np.arange(3000) % 7).astype(name) for name in NUMBERS}
    return columns | {"noise": noise.reshape(-1, 2)}


def item(number):
    """A padded batch of two sequences. Item 0 is evicted."""
    return {
        "obs": np.arange(4) + 10 * number,
        "seq_lens": np.int32([2, 1]),
        "state_in_0": np.float32([[number], [-number]]),
    }


def agents():
    """For lockstep replay: policy "b/2" is absent from the second step."""
    return {
        "a": {"obs": [1, 2], "eps_id": [7, 7], "t": [0, 1], "agent_index": [0, 0]},
        "b/2": {"obs": [3], "eps_id": [7], "t": [0], "agent_index": [1]},
    }


def fragment(eps_id, t, is_last):
    """One step for a segmentation buffer."""
    return {"obs": [t], "actions": [0], "rewards": [1], "dones": [is_last], "eps_id": [eps_id]}
