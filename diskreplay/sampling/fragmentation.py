"""Detects episodes that were cut up by mistake, before a view of several steps reads them.

When a step's `obs` is not the previous step's `next_obs`, the store takes that for a reset, and
*cuts* the stream: a new episode begins. If the user normalised the two apart, or added rows in no
order, that happens all the time. The table then consists of *scraps*, which are short, unfinished
episodes, and windows or n-step transitions would silently shrink to single steps.

Real resets can leave scraps too. So the check raises only on one of two signs:

- Many scraps have a single step.
- At most cuts, the two observations differ far less than one step changes an observation.
"""

import math

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError
from diskreplay.read.drawable import EpisodeFilter
from diskreplay.read.live_steps import LiveSteps

# An episode is no scrap if it is longer than this, and than twice the steps that the view reads.
_LONGEST_SCRAP = 32
# The fraction of all steps that may lie in scraps without any further check.
_TOLERATED_FRACTION = 0.05
# This many cuts after a single step cannot be resets, however much the observations differ.
_MIN_SINGLE_STEP_SCRAPS = 32
# The observations are compared at no more than this many cuts.
_MAX_CUTS_EXAMINED = 64
# A gap at a cut is slight if it is at most this fraction of the change in the step before the cut.
# With fewer than `_FEW_CUTS` cuts, real resets could pass by chance, so the limit is stricter.
_SLIGHT_GAP = 0.2
_SLIGHT_GAP_WITH_FEW_CUTS = 0.01
_FEW_CUTS = 16


class FragmentationCheck:
    """Checks a table at the first read, and again whenever it has an eighth more episodes.

    Args:
        view: The view, for the error message.
        reach: How many steps the view reads for each drawn step.
        episode_filter: Says which episodes the sampler draws from; None for all.
    """

    def __init__(self, view: object, reach: int, episode_filter: EpisodeFilter | None) -> None:
        self._view = view
        self._episode_filter = episode_filter
        self._longest_scrap = max(_LONGEST_SCRAP, 2 * reach)
        # The steps that last passed, and the number of episodes at which to check them again.
        self._checked_steps: LiveSteps | None = None
        self._next_check_at = 0

    def check(self, steps: LiveSteps) -> None:
        """Raise if many steps lie in episodes whose cuts cannot have been resets."""
        episode_count = steps.episode_count
        if steps is self._checked_steps and episode_count < self._next_check_at:
            return
        first, stop = steps.bounds(np.arange(episode_count))
        (episode_rows,) = (first < stop).nonzero()
        if self._episode_filter is not None:
            episode_rows = episode_rows[self._episode_filter(steps, episode_rows)]
        tolerated_steps = _TOLERATED_FRACTION * (stop - first)[episode_rows].sum()
        if sign := _sign_of_wrong_cuts(steps, episode_rows, self._longest_scrap, tolerated_steps):
            raise SchemaError(
                f"{self._view} needs consecutive steps, but the episodes of table {steps.table!r} "
                f"were cut wherever a step's next_obs was not the next step's obs, and {sign}. "
                "Add the steps in order, with the very same values as next_obs and as the next "
                "obs, or without next_obs; normalise the batches instead. Call end_episode() at a "
                "real reset. What is stored can be drawn with Transitions()."
            )
        self._next_check_at = episode_count + episode_count // 8 + 1
        self._checked_steps = steps


def _sign_of_wrong_cuts(
    steps: LiveSteps, episode_rows: Array, longest_scrap: int, tolerated_steps: float
) -> str:
    """Return what shows that these episodes were cut by mistake, in words; "" if nothing does."""

    def are_scraps(rows: Array) -> Array:
        is_short: Array = steps.bounds(rows)[1] <= longest_scrap
        return is_short & ~steps.are_finished(rows)

    if np.count_nonzero(are_scraps(episode_rows)) < 2:
        return ""
    # Pair each episode with the one before it on its stream. Keep the pairs whose earlier episode
    # is a scrap with a final observation, which is the `next_obs` that did not match.
    previous_rows = steps.previous_episodes(episode_rows)
    has_previous = previous_rows >= 0
    before, after = previous_rows[has_previous], episode_rows[has_previous]
    is_cut = are_scraps(before) & steps.has_final_obs(before)
    before, after = before[is_cut], after[is_cut]

    scrap_lengths = steps.bounds(before)[1]
    if np.count_nonzero(scrap_lengths == 1) >= max(_MIN_SINGLE_STEP_SCRAPS, tolerated_steps):
        return "that is often after a single step"
    if len(before) < 2 or scrap_lengths.sum() < tolerated_steps:
        return ""
    spacing = math.ceil(len(before) / _MAX_CUTS_EXAMINED)
    are_slight = _are_gaps_slight(steps, before[::spacing], after[::spacing])
    if are_slight.sum() >= max(2, 2 / 3 * len(are_slight)):
        return "the two differ only slightly, as under a running normaliser"
    return ""


def _are_gaps_slight(steps: LiveSteps, before: Array, after: Array) -> Array:
    """Return, for each cut, whether the next episode begins almost at the final observation.

    `before` and `after` are the rows of the episodes on the two sides of each cut. The gap must be
    slight in every part of `obs`. Parts that are not numbers must be equal.
    """
    last_slices, last_timesteps = steps.last_slices(before), steps.bounds(before)[1] - 1
    last_addresses = steps.addresses(last_slices, last_timesteps)
    final_addresses = steps.next_obs_addresses(last_slices, last_timesteps, last_addresses)
    first_timesteps = steps.bounds(after)[0]
    first_slices = steps.locate(steps.last_slices(after), first_timesteps)
    first_addresses = steps.addresses(first_slices, first_timesteps)
    addresses = np.concatenate([last_addresses, final_addresses, first_addresses])

    cut_count = len(before)
    limit = _SLIGHT_GAP if cut_count >= _FEW_CUTS else _SLIGHT_GAP_WITH_FEW_CUTS
    are_slight = np.ones(cut_count, bool)
    # The smallest parts come first. They mostly settle it, so that no images need to be read.
    for path in sorted(steps.schema.obs, key=lambda path: steps.schema.row_bytes([path])):
        if not are_slight.any():
            break
        (values,) = steps.gather([path], addresses)
        last_obs, final_obs, first_obs = values.reshape(3, cut_count, -1)
        if values.dtype.kind == "O":
            are_slight &= (final_obs == first_obs).all(axis=1)
            continue
        with np.errstate(all="ignore"):
            # As floats, so that differences of unsigned integers do not wrap around.
            final_obs = final_obs.astype(np.result_type(final_obs, np.float32))
            step_change = abs(final_obs - last_obs).max(axis=1)
            gap = abs(final_obs - first_obs).max(axis=1)
        are_slight &= gap <= step_change * limit
    return are_slight
