"""Picks steps for the `Weighted` selector: first a group, then a step within that group.

A *group* is one episode, or all episodes that have equal values for one key of their meta. A
*grouping* gives each group a number, and `StepGroups` keeps each number's drawable steps. A
group's *name* is the canonical JSON text of the episode's id or of the value. The user's `shares`
are looked up by name.

The groups are derived from the table, so this picker has no state to save. Groups by the values of
a column are in `column_picker.py`.
"""

import abc
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import NO_INDEXES, Array, grown
from diskreplay.errors import EmptyError
from diskreplay.read.drawable import DrawableSteps, IntervalChange
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling import meta_values
from diskreplay.sampling.picker import PickedSteps, Picker
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.selectors import Weighted, named_shares
from diskreplay.sampling.step_groups import NO_GROUP, StepGroups

_LARGEST_ID = np.iinfo(np.int64).max


class _ByEpisode:
    """The grouping in which each episode is a group, whose number is its episode row.

    Attributes:
        numbering: An object that is replaced when the groups of one `LiveSteps` get other numbers.
    """

    numbering: object = None

    def __init__(self, share_by_name: Mapping[str, float]) -> None:
        by_id = {int(name): share for name, share in share_by_name.items()}
        # The last entry is above all ids, so that a search always lands on one.
        ids = [*sorted(episode_id for episode_id in by_id if episode_id < _LARGEST_ID), _LARGEST_ID]
        self._ids = np.array(ids)
        self._shares = np.array([by_id.get(episode_id, 0.0) for episode_id in ids])

    def groups_of(self, steps: LiveSteps, episode_rows: Array) -> Array:
        """Return the number of each episode's group. A dead episode may have `NO_GROUP`."""
        return episode_rows

    def shares_of(self, steps: LiveSteps, groups: Array) -> Array:
        """Return the share of each group, which is 0 if the user gave none."""
        ids = steps.episode_ids(groups)
        places = self._ids.searchsorted(ids)
        shares: Array = self._shares.take(places) * (self._ids.take(places) == ids)
        return shares

    def values_of(self, steps: LiveSteps, groups: Array) -> list[Any]:
        """Return what each group's episodes have in common, as the user would name it."""
        ids: list[int] = steps.episode_ids(groups).tolist()
        return ids

    def require(self, steps: LiveSteps) -> None:
        """Raise if the table cannot be grouped this way."""


class _ByMeta:
    """The grouping by one key of the meta. `_ByEpisode` documents the interface."""

    def __init__(self, key: str, share_by_name: Mapping[str, float]) -> None:
        self._meta_key = meta_values.MetaKey(key)
        self._share_by_name = share_by_name
        self.require = self._meta_key.require
        # The `MetaKey.values` that have groups, and how many of them do.
        self.numbering: object = None
        self._value_count = 0
        self._group_by_name: dict[str, int] = {}
        # These two end in a spare entry, so that the index -1 stands for a dead episode.
        self._group_by_value = NO_INDEXES
        self._share_by_group: Array = np.zeros(0)

    def groups_of(self, steps: LiveSteps, episode_rows: Array) -> Array:
        value_numbers, values = self._meta_key.value_numbers(steps), self._meta_key.values
        if values is not self.numbering:
            self._group_by_name, self._group_by_value = {}, np.full(1, NO_GROUP)
            self._share_by_group, self._value_count, self.numbering = np.zeros(1), 0, values
        if len(values) > self._value_count:
            self._add_groups(values)
        return self._group_by_value.take(value_numbers.take(episode_rows))

    def shares_of(self, steps: LiveSteps, groups: Array) -> Array:
        return self._share_by_group.take(groups)

    def values_of(self, steps: LiveSteps, groups: Array) -> list[Any]:
        _, first_values = np.unique(self._group_by_value[: self._value_count], return_index=True)
        return [self._meta_key.values[number] for number in first_values.take(groups).tolist()]

    def _add_groups(self, values: list[Any]) -> None:
        """Find or make the groups of the new values. After an exception it can be called again."""
        group_by_name = self._group_by_name
        names = list(map(meta_values.canonical_json, values[self._value_count :]))
        groups = [group_by_name.setdefault(name, len(group_by_name)) for name in names]
        self._group_by_value = grown(self._group_by_value, len(values) + 1, NO_GROUP)
        self._group_by_value[self._value_count : len(values)] = groups
        self._share_by_group = grown(self._share_by_group, len(group_by_name) + 1)
        self._share_by_group[groups] = [self._share_by_name.get(name, 0.0) for name in names]
        self._value_count = len(values)


class WeightedPicker(Picker, abc.ABC):
    """Picks a group in proportion to its share, and then one of its steps uniformly."""

    def __init__(self, selector: Weighted) -> None:
        self._selector = selector
        self.has_shares = selector.shares is not None
        # Empty if the user gave no shares, so that all groups are equally likely.
        self._share_by_name = {
            meta_values.canonical_json(group): share for group, share in named_shares(selector)
        }
        # At the first draw, a group with a share but no steps is an error, since its name may be a
        # typo. Later, a group may lose its steps to eviction or deletion, and is just left out.
        self._allows_empty_groups = False

    def draw(self, drawable: DrawableSteps, count: int, randomness: Randomness) -> PickedSteps:
        """Pick `count` steps with the sampler's own generator. Their positions are left as None."""
        self.check_first_draw(drawable)
        return *self.draw_with(drawable, count, randomness.generator), None

    def restore(self, state: None, randomness: Randomness) -> None:
        """Let a resumed run go on without the groups that have lost their steps."""
        self._allows_empty_groups = True

    def draw_with(
        self, drawable: DrawableSteps, count: int, generator: np.random.Generator
    ) -> tuple[Array, Array]:
        """Pick `count` steps with `generator`, and return their slice rows and timesteps."""
        return self._steps_at(drawable, generator.random((2, count)))

    def check_first_draw(self, drawable: DrawableSteps) -> None:
        """Raise if a group with a share has no step while others do, until this has once passed."""
        if drawable.total and not self._allows_empty_groups:
            self._refuse_empty_groups(drawable)
            self._allows_empty_groups = True

    @abc.abstractmethod
    def describe_groups(self, steps: LiveSteps) -> str:
        """Return a sentence for an error message that says which groups there are."""

    @abc.abstractmethod
    def _drawable_values(self, drawable: DrawableSteps) -> list[Any]:
        """Return the groups that have drawable steps, as the user would name them."""

    @abc.abstractmethod
    def _steps_at(self, drawable: DrawableSteps, fractions: Array) -> tuple[Array, Array]:
        """Pick groups by the first row of `fractions`, and a step of each by the second."""

    def _drawable_names(self, drawable: DrawableSteps) -> list[str]:
        """Return the names of the groups that have drawable steps."""
        return list(map(meta_values.canonical_json, self._drawable_values(drawable)))

    def _refuse_empty_groups(self, drawable: DrawableSteps) -> None:
        """Raise if a group that has a share above 0 is not among the drawable groups."""
        wanted = {name for name, share in self._share_by_name.items() if share}
        if not wanted:
            return
        steps = drawable.steps
        if empty_groups := ", ".join(sorted(wanted.difference(self._drawable_names(drawable)))):
            raise EmptyError(
                f"shares has {empty_groups:.200}, of which no step of table {steps.table!r} can be "
                f"drawn. {self.describe_groups(steps)} Add such steps first, or leave that share "
                "out."
            )


class EpisodeGroupPicker(WeightedPicker):
    """The `WeightedPicker` for groups of whole episodes."""

    def __init__(self, selector: Weighted) -> None:
        super().__init__(selector)
        self._grouping: _ByEpisode | _ByMeta
        if selector.by.startswith(meta_values.PREFIX):
            key = selector.by.removeprefix(meta_values.PREFIX)
            self._grouping = _ByMeta(key, self._share_by_name)
        else:
            self._grouping = _ByEpisode(self._share_by_name)
        self._groups = StepGroups()
        # The grouping's `numbering` that `_groups` goes by.
        self._numbering: object = None
        # What the shares were last added up for; and for each group, by age, the chance of drawing
        # it or an earlier one.
        self._cumulative_shares: tuple[object, Array] = None, NO_INDEXES

    def follow(self, drawable: DrawableSteps, change: IntervalChange) -> None:
        """Put the changed timeslices into their groups."""
        steps, slice_rows, kept_rows = drawable.steps, change.slice_rows, change.kept_rows
        groups = self._grouping.groups_of(steps, steps.episodes_of(slice_rows))
        is_renumbered = self._numbering is not self._grouping.numbering
        if kept_rows and (is_renumbered or self._groups.is_wasteful):
            slice_rows, kept_rows = np.arange(drawable.slice_count), 0
            groups = self._grouping.groups_of(steps, steps.episodes_of(slice_rows))
        if not kept_rows:
            self._groups, self._numbering = StepGroups(), self._grouping.numbering
        self._groups.update(slice_rows, kept_rows, groups, drawable.counts_in(slice_rows))

    def have_shares(self, steps: LiveSteps, episode_rows: Array) -> Array:
        """Return whether each episode's group has a share above 0. Without `shares`, all do."""
        if not self.has_shares:
            return np.ones(len(episode_rows), bool)
        groups = self._grouping.groups_of(steps, episode_rows)
        return self._grouping.shares_of(steps, groups).astype(bool)

    def describe_groups(self, steps: LiveSteps) -> str:
        """Return a sentence for an error message that lists the groups of the live episodes.

        Raises `SchemaError` if no episode has the meta key.
        """
        self._grouping.require(steps)
        groups = dict.fromkeys(self._grouping.groups_of(steps, steps.live_episodes()).tolist())
        values = self._grouping.values_of(steps, np.fromiter(groups, np.int64))
        return f"By {self._selector.by!r}, the groups are {validation.listed(values)}."

    def _drawable_values(self, drawable: DrawableSteps) -> list[Any]:
        return self._grouping.values_of(drawable.steps, self._groups.by_age())

    def _steps_at(self, drawable: DrawableSteps, fractions: Array) -> tuple[Array, Array]:
        self._grouping.require(drawable.steps)
        if self.has_shares:
            ages = self._added_up_shares(drawable.steps).searchsorted(fractions[0], "right")
        else:
            ages = (fractions[0] * self._groups.count).astype(np.int64)
        slice_rows, offsets = self._groups.steps_at(self._groups.by_age(ages), fractions[1])
        return slice_rows, drawable.timesteps_at(slice_rows, offsets)

    def _added_up_shares(self, steps: LiveSteps) -> Array:
        """Return, for each group by age, the chance of drawing it or an earlier one."""
        inputs = self._groups, self._groups.revision
        if self._cumulative_shares[0] != inputs:
            shares = self._grouping.shares_of(steps, self._groups.by_age())
            self._cumulative_shares = inputs, added_up(shares)
        return self._cumulative_shares[1]


def added_up(shares: Array) -> Array:
    """Return the chance of drawing each group or an earlier one.

    No share here is 0, since the steps of such a group are not drawable.
    """
    sums = (shares / shares.max()).cumsum()  # Scaling first keeps huge shares from overflowing.
    chances: Array = sums / sums[-1]
    return chances
