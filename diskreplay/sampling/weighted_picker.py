"""Picks steps for the `Weighted` selector: first a group, then a step within that group.

A *group* is one episode, or all episodes that have the same value for one key of their meta. Each
group has two kinds of label:

- Its *group id* is an integer, for use in arrays: the episode's id, or the number that `MetaKey`
  gave to the value.
- Its *group name* is the canonical JSON text of the episode's id or of the value. The user's
  `shares` are looked up by name.

The groups are derived from the table, so this picker has no state to save.
"""

from typing import NamedTuple

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import EmptyError
from diskreplay.read.drawable import DrawableSteps
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling import meta_values
from diskreplay.sampling.picker import PickedSteps, Picker
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.selectors import Weighted, named_shares


class _GroupedOrder(NamedTuple):
    """The drawable steps, sorted so that each group's steps are next to each other.

    A step's *rank* counts the drawable steps from the oldest on, and its *offset* counts them in
    this order. Groups are sorted by their oldest steps, and the steps of a group by rank. So a seed
    gives the same batches however the steps are cut into timeslices and files.

    For three timeslices, of the groups A (2 steps), B (3 steps) and A again (1 step):

        offset   0 1 2 3 4 5      group_offsets = [0, 3]       group_sizes = [3, 3]
        group    A A A B B B      slice_offsets = [0, 2, 3]    slice_ranks = [0, 5, 2]
        rank     0 1 5 2 3 4

    Attributes:
        cumulative_shares: For each group, the chance of drawing it or an earlier one. It ends at 1.
        group_offsets: For each group, the offset of its first step.
        group_sizes: For each group, the number of its drawable steps.
        slice_offsets: For each timeslice in this order, the offset of its first drawable step.
        slice_ranks: For each timeslice in this order, the rank of that same step.
    """

    cumulative_shares: Array
    group_offsets: Array
    group_sizes: Array
    slice_offsets: Array
    slice_ranks: Array


class WeightedPicker(Picker):
    """Picks a group in proportion to its share, and then one of its steps uniformly."""

    def __init__(self, selector: Weighted) -> None:
        self._selector = selector
        # None if each episode is a group of its own.
        self._meta_key: meta_values.MetaKey | None = None
        if selector.by.startswith(meta_values.PREFIX):
            self._meta_key = meta_values.MetaKey(selector.by.removeprefix(meta_values.PREFIX))
        # Empty if the user gave no shares, so that all groups are equally likely.
        self._share_by_name = {
            meta_values.canonical_json(group): share for group, share in named_shares(selector)
        }
        # The order is built at the first draw, and again when the steps or their meta have changed.
        self._order: _GroupedOrder
        self._order_built_from: tuple[object, ...] = ()
        # At the first draw, a group with a share but no steps is an error, since its name may be a
        # typo. Later, a group may lose its steps to eviction or deletion, and is just left out.
        self._allows_empty_groups = False

    def draw(self, drawable: DrawableSteps, count: int, randomness: Randomness) -> PickedSteps:
        """Pick `count` steps with the sampler's own generator. Their positions are left as None."""
        return *self.draw_with(drawable, count, randomness.generator), None

    def restore(self, state: None, randomness: Randomness) -> None:
        """Let a resumed run go on without the groups that have lost their steps."""
        self._allows_empty_groups = True

    def draw_with(
        self, drawable: DrawableSteps, count: int, generator: np.random.Generator
    ) -> tuple[Array, Array]:
        """Pick `count` steps with `generator`, and return their slice rows and timesteps."""
        # Label files hold the changes that `update_meta` made to episodes' meta.
        inputs = drawable, drawable.revision, drawable.steps.labels.files
        if inputs != self._order_built_from:
            self._order = self._build_order(drawable)
            self._order_built_from = inputs
        order = self._order

        group_fractions, step_fractions = generator.random((2, count))
        groups = order.cumulative_shares.searchsorted(group_fractions, "right")
        within_groups = (step_fractions * order.group_sizes.take(groups)).astype(int)
        offsets = order.group_offsets.take(groups) + within_groups
        # Within one timeslice, offsets and ranks rise together.
        slices = order.slice_offsets.searchsorted(offsets, "right") - 1
        ranks = order.slice_ranks.take(slices) + offsets - order.slice_offsets.take(slices)
        return drawable.at_ranks(ranks)

    def shares_of(self, steps: LiveSteps, episode_rows: Array) -> Array:
        """Return the share of each episode's group: 0 if `shares` omits it, 1 without `shares`."""
        if self._selector.shares is None:
            return np.ones(len(episode_rows))
        group_ids, group_of_episode = np.unique(
            self._group_ids(steps, episode_rows), return_inverse=True
        )
        names = self._group_names(group_ids.tolist())
        shares = [self._share_by_name.get(name, 0.0) for name in names]
        return np.array(shares).take(group_of_episode)

    def describe_groups(self, steps: LiveSteps) -> str:
        """Return a sentence for an error message that lists the groups of the live episodes.

        Raises `SchemaError` if no episode has the meta key.
        """
        if self._meta_key is not None:
            self._meta_key.require(steps)
        groups = list(dict.fromkeys(self._group_ids(steps, steps.live_episodes()).tolist()))
        if self._meta_key is not None:
            groups = [self._meta_key.values[group_id] for group_id in groups]
        return f"By {self._selector.by!r}, the groups are {validation.listed(groups)}."

    def _build_order(self, drawable: DrawableSteps) -> _GroupedOrder:
        """Sort the timeslices that have drawable steps by group."""
        steps = drawable.steps
        slice_rows, slice_sizes = drawable.counts_by_slice()  # These come oldest first.
        if self._meta_key is not None:
            self._meta_key.require(steps)
        episode_rows = steps.episodes_of(slice_rows)
        # `oldest_slices` has, for each group, the index of its first timeslice in `slice_rows`.
        group_ids, oldest_slices, group_of_slice = np.unique(
            self._group_ids(steps, episode_rows), return_index=True, return_inverse=True
        )
        if not self._allows_empty_groups:
            self._refuse_empty_groups(steps, group_ids.tolist())
            self._allows_empty_groups = True

        # `np.unique` sorted the groups by id, and the ids of meta values depend on what this
        # sampler happened to see first. Sorting by age makes all samplers agree.
        groups_by_age = oldest_slices.argsort()
        group_sizes = np.bincount(group_of_slice, slice_sizes).astype(np.int64).take(groups_by_age)
        one_episode_per_group = episode_rows.take(oldest_slices.take(groups_by_age))
        shares = self.shares_of(steps, one_episode_per_group)
        # Scaling first keeps the sum of huge shares from overflowing. No share here is 0, because
        # `SelectorState` leaves the episodes of such groups out of the drawable steps.
        cumulative_shares = (shares / shares.max()).cumsum()

        # The sort is stable, so the timeslices of one group stay in the order of their ranks.
        slices_by_group = oldest_slices.take(group_of_slice).argsort(kind="stable")
        return _GroupedOrder(
            cumulative_shares=cumulative_shares / cumulative_shares[-1],
            group_offsets=_starts(group_sizes),
            group_sizes=group_sizes,
            slice_offsets=_starts(slice_sizes.take(slices_by_group)),
            slice_ranks=_starts(slice_sizes).take(slices_by_group),
        )

    def _group_ids(self, steps: LiveSteps, episode_rows: Array) -> Array:
        """Return the id of each episode's group. By meta, a dead episode may have -1."""
        if self._meta_key is None:
            return steps.episode_ids(episode_rows)
        return self._meta_key.value_numbers(steps).take(episode_rows)

    def _group_names(self, group_ids: list[int]) -> list[str]:
        """Return the name of each group. The id -1 gets "", which matches no share."""
        if self._meta_key is None:
            return list(map(str, group_ids))
        texts = self._meta_key.canonical_texts
        return [texts[group_id] if group_id >= 0 else "" for group_id in group_ids]

    def _refuse_empty_groups(self, steps: LiveSteps, drawable_group_ids: list[int]) -> None:
        """Raise if a group that has a share above 0 is not among the drawable groups."""
        wanted = {name for name, share in self._share_by_name.items() if share}
        if not wanted:
            return
        empty_groups = ", ".join(sorted(wanted - set(self._group_names(drawable_group_ids))))
        if empty_groups:
            raise EmptyError(
                f"shares has {empty_groups:.200}, of which no step of table {steps.table!r} can be "
                f"drawn. {self.describe_groups(steps)} Add such steps first, or leave that share "
                "out."
            )


def _starts(sizes: Array) -> Array:
    """Return where each range starts if ranges of these sizes are laid end to end from 0."""
    starts: Array = sizes.cumsum() - sizes
    return starts
