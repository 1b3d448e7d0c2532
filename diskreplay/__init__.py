"""An on-disk, persistent experience store for reinforcement learning."""

from diskreplay.errors import (
    CapacityError,
    CapacityWarning,
    CorruptionError,
    DiskReplayError,
    EmptyError,
    SchemaError,
    StoreNotFoundError,
)
from diskreplay.maintenance.cleanup import compact, freeable, gc
from diskreplay.maintenance.copying import copy
from diskreplay.maintenance.estimating import estimate
from diskreplay.maintenance.repairing import repair
from diskreplay.maintenance.verification import verify
from diskreplay.offline.priorities import saved_priorities
from diskreplay.sampling.episodes import Episodes
from diskreplay.sampling.goals import Goals
from diskreplay.sampling.overlay.overlay import Overlay
from diskreplay.sampling.rate_limiter import RateLimiter
from diskreplay.sampling.sampler import Sampler
from diskreplay.sampling.selectors import Prioritized, Shuffled, Uniform, Weighted
from diskreplay.sampling.transitions import Transitions
from diskreplay.sampling.windows import Windows
from diskreplay.segment.frames.options import Jpeg, Video
from diskreplay.store.opening import open
from diskreplay.store.store import Store

__version__ = "1.1.0"

__all__ = [
    "CapacityError",
    "CapacityWarning",
    "CorruptionError",
    "DiskReplayError",
    "EmptyError",
    "Episodes",
    "Goals",
    "Jpeg",
    "Overlay",
    "Prioritized",
    "RateLimiter",
    "Sampler",
    "SchemaError",
    "Shuffled",
    "Store",
    "StoreNotFoundError",
    "Transitions",
    "Uniform",
    "Video",
    "Weighted",
    "Windows",
    "compact",
    "copy",
    "estimate",
    "freeable",
    "gc",
    "open",
    "repair",
    "saved_priorities",
    "verify",
]
