"""For TorchRL: a replay buffer on a store, and a storage that only reads one.

`storage.py` draws, `layout.py` maps keys to columns, `joining.py` finds each row's episode, and
`buffer.py` puts the three together. `index_meanings.py` leads priorities back to their steps.
"""

from diskreplay._util import extras

extras.require("torchrl.data", "torchrl")

from diskreplay.integrations.torchrl.buffer import DiskReplayBuffer  # noqa: E402
from diskreplay.integrations.torchrl.storage import SamplerStorage  # noqa: E402

__all__ = ["DiskReplayBuffer", "SamplerStorage"]
