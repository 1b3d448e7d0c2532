"""Picks steps for a `Weighted` selector whose groups are the values of a column.

`MatchingSteps` lists each group's steps. The groups are in the order of their values, so a seed
gives the same batches whatever changes have led to the table.
"""

import array
import bisect
from typing import Any, cast

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.read.drawable import DrawableSteps, IntervalChange
from diskreplay.read.live_steps import LiveSteps
from diskreplay.read.matching_steps import MatchingSteps
from diskreplay.sampling.selectors import Weighted
from diskreplay.sampling.weighted_picker import WeightedPicker, added_up

# If more groups than this may have come or gone, all groups are sorted again.
_MOST_MOVED_GROUPS = 1024


class ColumnGroupPicker(WeightedPicker):
    """The `WeightedPicker` for groups of single steps."""

    def __init__(self, selector: Weighted) -> None:
        super().__init__(selector)
        # The codes of the groups that have drawable steps, in the order of their values.
        self._codes = array.array("q")
        # With shares: for each of those groups, the chance of drawing it or an earlier one.
        self._cumulative_shares = NO_INDEXES

    def follow(self, drawable: DrawableSteps, change: IntervalChange) -> None:
        """Note which groups have gained their first drawable step, or lost their last."""
        matching = cast(MatchingSteps, drawable)
        members, touched = matching.groups.members, matching.groups.touched
        if change.kept_rows and not touched:
            return
        value_of = matching.codes.values.__getitem__
        if not change.kept_rows or len(touched) > _MOST_MOVED_GROUPS:
            filled = [code for code, steps in enumerate(members) if steps]
            self._codes = array.array("q", sorted(filled, key=value_of))
        else:
            for code in (code for code in touched if members[code] is not None):
                place = bisect.bisect_left(self._codes, value_of(code), key=value_of)
                was_filled = code in self._codes[place : place + 1]
                if members[code] and not was_filled:
                    self._codes.insert(place, code)
                elif was_filled and not members[code]:
                    del self._codes[place]
        if self.has_shares and self._codes:
            shares = [self._share_by_name[name] for name in self._drawable_names(drawable)]
            self._cumulative_shares = added_up(np.array(shares))

    def describe_groups(self, steps: LiveSteps) -> str:
        """Return a sentence for an error message. Values without a share are not known."""
        return f"The groups are the values of column {self._selector.by!r}."

    def _drawable_values(self, drawable: DrawableSteps) -> list[Any]:
        values = cast(MatchingSteps, drawable).codes.values
        return [values[code] for code in self._codes]

    def _steps_at(self, drawable: DrawableSteps, fractions: Array) -> tuple[Array, Array]:
        if self.has_shares:
            places = self._cumulative_shares.searchsorted(fractions[0], "right")
        else:
            places = kernels.scale_to_ranks(fractions[0], len(self._codes))
        codes = np.frombuffer(self._codes, np.int64).take(places)
        members = cast(MatchingSteps, drawable).groups.members
        return drawable.steps.at_positions(kernels.members_at(members, codes, fractions[1]))
