"""RLlib's replay classes, on disk. Only `ReplayActor` needs Ray.

There are two families of buffers, and each buffer has one store (`rllib_store.py`).

`ReplayBuffer`, `PrioritizedReplayBuffer` and `LocalReplayBuffer` hold *items*: batches that are
added, drawn and evicted whole. `packing.py` lays an item out in the store's tables, `item_table.py`
adds and draws one policy's items, and `item_state.py` saves and loads them.

`SegmentationBuffer` and its multi-agent form hold whole episodes, and draw windows of them.
`episode_table.py` has one policy's finished episodes, and `fragments.py` its unfinished ones.

`SampleBatch`, `MultiAgentBatch` and `Trajectory` are in memory, and know nothing of stores.
"""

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
