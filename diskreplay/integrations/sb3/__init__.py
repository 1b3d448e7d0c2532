"""Replay buffers for Stable-Baselines3's DQN, SAC and TD3, and a DQN with prioritized replay.

`buffer.py` has the buffer, and `hindsight.py` its variant for goals. `frame_stacks.py` and
`layout.py` fit SB3's arrays to a table's columns. `dqn.py` trains by the priorities that
`priorities.py` keeps for a buffer.

Checkpoints import both buffer classes from this module, which is therefore their `__module__`.
"""

from diskreplay._util import extras

extras.require("stable_baselines3", "sb3")

from diskreplay.integrations.sb3.buffer import DiskReplayBuffer  # noqa: E402
from diskreplay.integrations.sb3.dqn import PrioritizedDQN  # noqa: E402
from diskreplay.integrations.sb3.hindsight import DiskHerReplayBuffer  # noqa: E402

__all__ = ["DiskHerReplayBuffer", "DiskReplayBuffer", "PrioritizedDQN"]
