"""Each kernel in NumPy: its specification, its oracle in the tests, and its stand-in.

Indexes are int64. One that lies outside its array raises IndexError, even if it is negative.
"""

from diskreplay.kernels.cipher import encipher as encipher
from diskreplay.kernels.episodes import add_counts as add_counts
from diskreplay.kernels.episodes import count_ahead as count_ahead
from diskreplay.kernels.episodes import find_counts as find_counts
from diskreplay.kernels.eviction import evict as evict
from diskreplay.kernels.files import raw_frames as raw_frames
from diskreplay.kernels.files import read_ranges as read_ranges
from diskreplay.kernels.intervals import affected_ranges as affected_ranges
from diskreplay.kernels.intervals import locate_staged as locate_staged
from diskreplay.kernels.intervals import renew_prefix_sums as renew_prefix_sums
from diskreplay.kernels.intervals import set_intervals as set_intervals
from diskreplay.kernels.intervals import united as united
from diskreplay.kernels.lanes import add_reward_sums as add_reward_sums
from diskreplay.kernels.lanes import cut_lanes as cut_lanes
from diskreplay.kernels.lanes import enter_steps as enter_steps
from diskreplay.kernels.lanes import extend_slices as extend_slices
from diskreplay.kernels.lanes import lane_discontinuities as lane_discontinuities
from diskreplay.kernels.members import find_members as find_members
from diskreplay.kernels.members import members_at as members_at
from diskreplay.kernels.members import toggle_members as toggle_members
from diskreplay.kernels.rewards import discounted_sums as discounted_sums
from diskreplay.kernels.rewards import sum_to_episode_ends as sum_to_episode_ends
from diskreplay.kernels.rows import copy_rows as copy_rows
from diskreplay.kernels.rows import gather as gather
from diskreplay.kernels.rows import gather_ranges as gather_ranges
from diskreplay.kernels.rows import group as group
from diskreplay.kernels.rows import join_alike as join_alike
from diskreplay.kernels.rows import rows_differ as rows_differ
from diskreplay.kernels.rows import total_length as total_length
from diskreplay.kernels.steps import add_at as add_at
from diskreplay.kernels.steps import chase as chase
from diskreplay.kernels.steps import draw_goals as draw_goals
from diskreplay.kernels.steps import find_ranges as find_ranges
from diskreplay.kernels.steps import following as following
from diskreplay.kernels.steps import map_runs as map_runs
from diskreplay.kernels.steps import scale_to_ranks as scale_to_ranks
from diskreplay.kernels.steps import spread as spread
from diskreplay.kernels.tree import descend as descend
from diskreplay.kernels.tree import mass_ratios as mass_ratios
from diskreplay.kernels.tree import set_leaves as set_leaves
from diskreplay.kernels.tree import toggle_leaves as toggle_leaves
from diskreplay.kernels.video import yuv_to_rgb as yuv_to_rgb
from diskreplay.kernels.views import episode_stops as episode_stops
from diskreplay.kernels.views import locate_episodes as locate_episodes
from diskreplay.kernels.views import locate_transitions as locate_transitions
from diskreplay.kernels.views import locate_windows as locate_windows
