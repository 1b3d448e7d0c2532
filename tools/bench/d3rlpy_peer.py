"""`python -m bench.d3rlpy_peer STORE` prints the times of our buffer and of d3rlpy's, as JSON."""

import json
import sys
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import d3rlpy
import numpy as np

import diskreplay as dr
from bench import footage, peers
from bench.timing import race
from diskreplay.integrations.d3rlpy import DiskReplayBuffer

_DRAWS: dict[str, Callable[[Any], Any]] = {
    "256 transitions": methodcaller("sample_transition_batch", 256),
    "64 trajectories of 20": methodcaller("sample_trajectory_batch", 64, 20),
    "256 transitions with their rewards to go": lambda buffer: [
        transition.rewards_to_go for transition in buffer.sample_transition_batch(256).transitions
    ],
}


def main(path: str) -> None:
    """Both buffers have all episodes of the store."""
    with dr.open(path) as store:
        ours = DiskReplayBuffer(store)
        theirs = d3rlpy.dataset.create_infinite_replay_buffer(list(ours.episodes))
        peers.assert_equal(_seeded_batch(ours), _seeded_batch(theirs))
        times = {
            work: race({"ours": partial(draw, ours), "d3rlpy": partial(draw, theirs)})
            for work, draw in _DRAWS.items()
        }
    times["32 transitions of 128x128 video, cached"] = _camera_times(f"{path}-camera")
    print(json.dumps(times))


def _camera_times(path: str) -> dict[str, float]:
    """d3rlpy has the decoded frames in RAM, with their channels first."""
    with dr.open(path, "a", codecs={"obs": dr.Video()}) as store:
        for seed in range(5):
            frames = footage.generated(201, 128, 128, seed)
            store.add_episode({"obs": frames, "actions": np.full((200, 7), 0.5, np.float32)})
    with dr.open(path) as store:
        ours = DiskReplayBuffer(store)
        theirs = d3rlpy.dataset.create_infinite_replay_buffer(list(ours.episodes))
        peers.assert_equal(_seeded_batch(ours), _seeded_batch(theirs))
        buffers = {"ours": ours, "d3rlpy": theirs}
        return race({name: partial(b.sample_transition_batch, 32) for name, b in buffers.items()})


def _seeded_batch(buffer: Any) -> dict[str, Any]:
    np.random.seed(0)
    batch = buffer.sample_transition_batch(256)
    return {"obs": batch.observations, "next_obs": batch.next_observations, "a": batch.actions}


main(sys.argv[1])
