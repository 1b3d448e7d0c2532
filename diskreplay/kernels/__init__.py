"""The loops that a draw or a commit spends its time in. They hold no state, and decide nothing.

A file such as `steps.py` says what its kernels do, in NumPy, and `plain.py` gathers those files.
The `.pxi` file of the same name gives the same results, bit for bit. `compiled.pyx` gathers those,
and is used if it was built and `DISKREPLAY_KERNELS` is not "numpy".
"""

import importlib
import importlib.util
import os
from typing import TYPE_CHECKING

from diskreplay.errors import UsageError
from diskreplay.kernels import maps, plain

_COMPILED = f"{__name__}.compiled"


def _choice() -> str:
    is_built = importlib.util.find_spec(_COMPILED) is not None
    choice = os.environ.get("DISKREPLAY_KERNELS") or ("compiled" if is_built else "numpy")
    if choice not in ("compiled", "numpy"):
        raise UsageError(f'DISKREPLAY_KERNELS must be "compiled" or "numpy", got {choice!r}.')
    if choice == "compiled" and not is_built:
        raise UsageError(
            'DISKREPLAY_KERNELS is "compiled", but diskreplay was installed without a C compiler. '
            "Install one, and then diskreplay again; or unset the variable."
        )
    return choice


IN_USE = _choice()

if TYPE_CHECKING:
    _module = plain
else:
    _module = importlib.import_module(_COMPILED) if IN_USE == "compiled" else plain

# Only the compiled kernels have these classes.
CAN_MAP = IN_USE == "compiled"
Mapping: type[maps.Mapping] = getattr(_module, "Mapping", maps.Mapping)
MappedChunks: type[maps.MappedChunks] = getattr(_module, "MappedChunks", maps.MappedChunks)

add_at = _module.add_at
add_reward_sums = _module.add_reward_sums
add_counts = _module.add_counts
affected_ranges = _module.affected_ranges
chase = _module.chase
copy_rows = _module.copy_rows
cut_lanes = _module.cut_lanes
count_ahead = _module.count_ahead
descend = _module.descend
discounted_sums = _module.discounted_sums
draw_goals = _module.draw_goals
encipher = _module.encipher
enter_steps = _module.enter_steps
episode_stops = _module.episode_stops
evict = _module.evict
find_counts = _module.find_counts
extend_slices = _module.extend_slices
find_members = _module.find_members
find_ranges = _module.find_ranges
following = _module.following
gather = _module.gather
gather_ranges = _module.gather_ranges
group = _module.group
join_alike = _module.join_alike
locate_episodes = _module.locate_episodes
locate_staged = _module.locate_staged
locate_transitions = _module.locate_transitions
locate_windows = _module.locate_windows
lane_discontinuities = _module.lane_discontinuities
map_runs = _module.map_runs
mass_ratios = _module.mass_ratios
members_at = _module.members_at
raw_frames = _module.raw_frames
read_ranges = _module.read_ranges
renew_prefix_sums = _module.renew_prefix_sums
rows_differ = _module.rows_differ
scale_to_ranks = _module.scale_to_ranks
set_intervals = _module.set_intervals
set_leaves = _module.set_leaves
spread = _module.spread
sum_to_episode_ends = _module.sum_to_episode_ends
toggle_leaves = _module.toggle_leaves
toggle_members = _module.toggle_members
total_length = _module.total_length
united = _module.united
yuv_to_rgb = _module.yuv_to_rgb
