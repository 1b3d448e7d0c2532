"""Refuses a view of several steps where streams have fallen apart into scraps of episodes.

A `next_obs` that is not the next `obs` is taken for a reset. If that happens all the time, because
the two were normalised apart or the rows are in no order, the view would give single steps.
"""

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError
from diskreplay.read.drawable import EpisodeFilter
from diskreplay.read.live_steps import LiveSteps

# Cuts that are further apart, and further than a view reaches, cost it little.
_LONGEST_SCRAP = 32
# The share of the steps that may lie in scraps which no reset explains.
_TOLERATED_SHARE = 0.05
# So many cuts after a single step are no resets, however far the observations differ.
_FEWEST_SINGLE_STEPS = 32
_CUTS_EXAMINED = 64
# A reset moves an observation by more than this share of what the step before moved it. Among only
# a few cuts, chance could pass the larger one.
_SLIGHT, _SLIGHT_AMONG_FEW, _FEW_CUTS = 0.2, 0.01, 16


class FragmentationCheck:
    """Looks at all episodes, and again whenever there are an eighth more."""

    def __init__(self, view: object, reach: int, among: EpisodeFilter | None) -> None:
        self._view, self._among, self._longest = view, among, max(_LONGEST_SCRAP, 2 * reach)
        self._steps: LiveSteps | None = None
        self._next_count = 0

    def check(self, steps: LiveSteps) -> None:
        """Raise if many steps were cut off by something that cannot have been a reset."""
        count = steps.episode_count
        if steps is self._steps and count < self._next_count:
            return
        first, stop = steps.bounds(np.arange(count))
        (rows,) = (first < stop).nonzero()
        rows = rows if self._among is None else rows[self._among(steps, rows)]
        tolerated_steps = _TOLERATED_SHARE * (stop - first)[rows].sum()
        if cause := _cause(steps, rows, self._longest, tolerated_steps):
            raise SchemaError(
                f"{self._view} needs consecutive steps, but the episodes of table {steps.table!r} "
                f"were cut wherever a step's next_obs was not the next step's obs, and {cause}. "
                "Add the steps in order, with the very same values as next_obs and as the next "
                "obs, or without next_obs; normalise the batches instead. Call end_episode() at a "
                "real reset. What is stored can be drawn with Transitions()."
            )
        self._steps, self._next_count = steps, count + count // 8 + 1


def _cause(steps: LiveSteps, rows: Array, longest_scrap: int, tolerated_steps: float) -> str:
    def are_scraps(episodes: Array) -> Array:
        is_short: Array = steps.bounds(episodes)[1] <= longest_scrap
        return is_short & ~steps.are_finished(episodes)

    if np.count_nonzero(are_scraps(rows)) < 2:
        return ""
    before = steps.previous_episodes(rows)
    after, before = rows[before >= 0], before[before >= 0]
    is_cut = are_scraps(before) & steps.has_final_obs(before)
    after, before = after[is_cut], before[is_cut]
    lengths = steps.bounds(before)[1]
    if np.count_nonzero(lengths == 1) >= max(_FEWEST_SINGLE_STEPS, tolerated_steps):
        return "that is often after a single step"
    if len(before) < 2 or lengths.sum() < tolerated_steps:
        return ""
    examined = slice(None, None, -(-len(before) // _CUTS_EXAMINED))
    are_slight = _are_slight(steps, before[examined], after[examined])
    if are_slight.sum() >= max(2, 2 / 3 * len(are_slight)):
        return "the two differ only slightly, as under a running normaliser"
    return ""


def _are_slight(steps: LiveSteps, before: Array, after: Array) -> Array:
    """Whether each episode `after` begins almost at the final observation of the one `before`."""
    last = steps.last_slices(before), steps.bounds(before)[1] - 1
    last_obs = steps.addresses(*last)
    first = steps.bounds(after)[0]
    first_obs = steps.addresses(steps.locate(steps.last_slices(after), first), first)
    addresses = np.concatenate([last_obs, steps.next_obs_addresses(*last, last_obs)[0], first_obs])
    are_slight = np.ones(len(before), bool)
    for path in sorted(steps.schema.obs, key=lambda path: steps.schema.row_bytes([path])):
        if not are_slight.any():  # This spares most tables the reading of their frames.
            break
        obs, next_obs, given = steps.gather([path], addresses)[0].reshape(3, len(before), -1)
        if obs.dtype.kind == "O":
            are_slight &= (next_obs == given).all(axis=1)
            continue
        with np.errstate(all="ignore"):
            next_obs = next_obs.astype(np.result_type(next_obs, np.float32))
            moved, jumped = (abs(next_obs - other).max(axis=1) for other in (obs, given))
        are_slight &= jumped <= moved * (_SLIGHT if len(before) >= _FEW_CUTS else _SLIGHT_AMONG_FEW)
    return are_slight
