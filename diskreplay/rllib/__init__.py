"""RLlib's replay classes, on disk. Only `ReplayActor` needs Ray."""

from typing import Any

from diskreplay.rllib.capacity import warn_replay_buffer_size, warn_replay_capacity
from diskreplay.rllib.local import LocalReplayBuffer
from diskreplay.rllib.prioritized import PrioritizedReplayBuffer
from diskreplay.rllib.replay import ReplayBuffer
from diskreplay.rllib.sample_batch import (
    DEFAULT_POLICY_ID,
    MultiAgentBatch,
    SampleBatch,
    concat_samples,
)
from diskreplay.rllib.segmentation import MultiAgentSegmentationBuffer, SegmentationBuffer
from diskreplay.rllib.sequences import timeslice_along_seq_lens_with_overlap
from diskreplay.rllib.trajectory import Trajectory

# Without `ReplayActor`, so that `import *` works without Ray.
__all__ = [
    "DEFAULT_POLICY_ID",
    "LocalReplayBuffer",
    "MultiAgentBatch",
    "MultiAgentSegmentationBuffer",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "SampleBatch",
    "SegmentationBuffer",
    "Trajectory",
    "concat_samples",
    "timeslice_along_seq_lens_with_overlap",
    "warn_replay_buffer_size",
    "warn_replay_capacity",
]


def __getattr__(name: str) -> Any:
    if name != "ReplayActor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from diskreplay.rllib.actor import ACTOR_CLASS

    return ACTOR_CLASS
