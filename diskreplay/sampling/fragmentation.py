"""Refuses a view of several steps where streams have fallen apart into scraps of episodes.

A `next_obs` that is not the next `obs` is taken for a reset. If that happens all the time, because
the two were normalised apart or the rows are in no order, the view would give single steps.
"""

import numpy as np

from diskreplay._arrays import Array
from diskreplay.errors import SchemaError
from diskreplay.read.drawable import Among
from diskreplay.read.live_steps import LiveSteps

_EPISODES_EXAMINED = 64
# So many cuts after a single step are no resets, however far the observations differ.
_FEWEST_SINGLE_STEPS = 32
# Cuts that are further apart cost a view little.
_LONGEST_SCRAP = 32
# No reset moves an observation so little: a share of what the step itself moved it, or an amount.
_SMALL_SHARE, _SMALL_AMOUNT = 0.05, 1e-3


class FragmentationCheck:
    """Looks at the newest episodes, and again whenever there are an eighth more."""

    def __init__(self, view: object, among: Among | None) -> None:
        self._view, self._among = view, among
        self._steps: LiveSteps | None = None
        self._next_count = 0

    def check(self, steps: LiveSteps) -> None:
        """Raise if most of them were cut off by something that cannot have been a reset."""
        count = steps.episode_count
        if steps is self._steps and count < self._next_count:
            return
        rows = np.arange(max(count - _EPISODES_EXAMINED, 0), count)
        rows = rows[steps.find_episodes(steps.episode_ids(rows)) >= 0]
        rows = rows if self._among is None else rows[self._among(steps, rows)]
        if cause := _cause(steps, rows):
            raise SchemaError(
                f"{self._view} needs consecutive steps, but the episodes of table {steps.table!r} "
                f"were cut wherever a step's next_obs was not the next step's obs, and {cause}. "
                "Add the steps in order, with the very same values as next_obs and as the next "
                "obs, or without next_obs; normalise the batches instead. Call end_episode() at a "
                "real reset. What is stored can be drawn with Transitions()."
            )
        self._steps, self._next_count = steps, count + count // 8 + 1


def _cause(steps: LiveSteps, rows: Array) -> str:
    before = steps.previous_episodes(rows)
    after, before = rows[before >= 0], before[before >= 0]
    lengths = steps.bounds(before)[1]
    is_cut = ~steps.are_finished(before) & steps.has_final_obs(before) & (lengths <= _LONGEST_SCRAP)
    if np.count_nonzero(is_cut & (lengths == 1)) >= max(_FEWEST_SINGLE_STEPS, len(rows) / 2):
        return "that is at nearly every step"
    fewest = max(2, len(after) / 2)
    if is_cut.sum() >= fewest and _are_slight(steps, before[is_cut], after[is_cut]).sum() >= fewest:
        return "the two differ only slightly, as under a running normaliser"
    return ""


def _are_slight(steps: LiveSteps, before: Array, after: Array) -> Array:
    """Whether each episode `after` begins almost at the final observation of the one `before`."""
    last = steps.last_slices(before), steps.bounds(before)[1] - 1
    last_obs = steps.addresses(*last)
    first = steps.bounds(after)[0]
    first_obs = steps.addresses(steps.locate(steps.last_slices(after), first), first)
    addresses = np.concatenate([last_obs, steps.outcomes(*last, last_obs)[0], first_obs])
    are_slight = np.ones(len(before), bool)
    for path in sorted(steps.schema.obs, key=lambda path: steps.schema.row_bytes([path])):
        if not are_slight.any():  # This spares most tables the reading of their frames.
            break
        obs, next_obs, given = steps.gather([path], addresses)[0].reshape(3, len(before), -1)
        if obs.dtype.kind != "f":
            are_slight &= (next_obs == given).all(axis=1)
            continue
        with np.errstate(all="ignore"):
            moved, jumped = (abs(next_obs - other).max(axis=1) for other in (obs, given))
        are_slight &= jumped <= np.maximum(_SMALL_SHARE * moved, _SMALL_AMOUNT)
    return are_slight
