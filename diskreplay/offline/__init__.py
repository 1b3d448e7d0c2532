"""What offline training does around its sampler: statistics, splits, filters and mixtures."""

from diskreplay.offline.mixture import Mixture
from diskreplay.offline.selecting import select_episodes, split_episodes
from diskreplay.offline.statistics import ColumnStats, column_stats

__all__ = ["ColumnStats", "Mixture", "column_stats", "select_episodes", "split_episodes"]
