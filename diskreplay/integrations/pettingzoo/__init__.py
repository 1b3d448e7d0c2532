"""A wrapper that records a PettingZoo parallel environment: by policy, or all agents jointly.

`recorder.py` has the wrapper. It leaves the rows to `policies.py` or `joint.py`.
"""

from diskreplay._util import extras

extras.require("pettingzoo.utils", "pettingzoo")

from diskreplay.integrations.pettingzoo.recorder import ParallelRecorder  # noqa: E402

__all__ = ["ParallelRecorder"]
