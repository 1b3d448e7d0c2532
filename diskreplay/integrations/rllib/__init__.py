"""For the algorithms of RLlib's new API stack: a replay buffer, and offline data."""

from diskreplay._util import extras

extras.require("ray.rllib", "rllib")

from diskreplay.integrations.rllib.buffer import DiskEpisodeReplayBuffer  # noqa: E402
from diskreplay.integrations.rllib.offline import DiskOfflineData  # noqa: E402

__all__ = ["DiskEpisodeReplayBuffer", "DiskOfflineData"]
