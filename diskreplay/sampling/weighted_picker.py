"""A sampler's state for drawing by groups. It follows from the table, so there is none to save."""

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


class _Groups(NamedTuple):
    """Those that can be drawn, by the age of their oldest steps. *Places* count steps by group.

    The places from `starts[i]` on are the steps from the rank `ranks[i]` on.
    """

    # Running sums of the shares, which end at 1.
    shares: Array
    first_places: Array
    counts: Array
    starts: Array
    ranks: Array


class WeightedPicker(Picker):
    """Draws a group, and then one of its steps. Neither depends on how steps lie in files."""

    def __init__(self, selector: Weighted) -> None:
        self._selector = selector
        key = selector.by.removeprefix(meta_values.PREFIX)
        self._key = meta_values.MetaKey(key) if key != selector.by else None
        self._shares = {
            meta_values.identity_of(name): share for name, share in named_shares(selector)
        }
        self._made_for: tuple[object, ...] = ()
        self._groups: _Groups
        # Once drawing has begun, a group may lose its steps. Before, its name may be a mistake.
        self._has_begun = False

    def draw(self, drawable: DrawableSteps, count: int, randomness: Randomness) -> PickedSteps:
        """`count` steps."""
        return *self.draw_with(drawable, count, randomness.generator), None

    def restore(self, state: None, randomness: Randomness) -> None:
        """A resumed run goes on without the groups that have lost their steps."""
        self._has_begun = True

    def draw_with(
        self, drawable: DrawableSteps, count: int, generator: np.random.Generator
    ) -> tuple[Array, Array]:
        """The timeslices and the timesteps of `count` steps."""
        if (now := (drawable, drawable.revision, drawable.steps.labels.files)) != self._made_for:
            self._groups, self._made_for = self._grouped(drawable), now
        groups, (which, where) = self._groups, generator.random((2, count))
        chosen = groups.shares.searchsorted(which, "right")
        places = groups.first_places.take(chosen) + (where * groups.counts.take(chosen)).astype(int)
        runs = groups.starts.searchsorted(places, "right") - 1
        return drawable.at_ranks(groups.ranks.take(runs) + places - groups.starts.take(runs))

    def shares_of(self, steps: LiveSteps, episode_rows: Array) -> Array:
        """The share of each one's group."""
        if self._selector.shares is None:
            return np.ones(len(episode_rows))
        names, inverse = np.unique(self._names(steps, episode_rows), return_inverse=True)
        found = [self._shares.get(each, 0.0) for each in self._identities(names.tolist())]
        return np.array(found).take(inverse)

    def groups_told(self, steps: LiveSteps) -> str:
        """For a message."""
        if self._key is not None:
            self._key.require(steps)
        names = list(dict.fromkeys(self._names(steps, steps.live_episodes()).tolist()))
        values = names if self._key is None else [self._key.values[n] for n in names]
        return f"By {self._selector.by!r}, the groups are {validation.listed(values)}."

    def _grouped(self, drawable: DrawableSteps) -> _Groups:
        steps, (slice_rows, counts) = drawable.steps, drawable.counts_by_slice()
        if self._key is not None:
            self._key.require(steps)
        names = self._names(steps, episode_rows := steps.episodes_of(slice_rows))
        distinct, oldest, inverse = np.unique(names, return_index=True, return_inverse=True)
        if not self._has_begun:
            self._require_shared_groups(steps, distinct.tolist())
            self._has_begun = True
        by_age, order = oldest.argsort(), oldest.take(inverse).argsort(kind="stable")
        totals = np.bincount(inverse, counts).astype(np.int64).take(by_age)
        shares = self.shares_of(steps, episode_rows.take(oldest.take(by_age)))
        shares = (shares / shares.max()).cumsum()
        ranks, counts = (counts.cumsum() - counts).take(order), counts.take(order)
        return _Groups(
            shares / shares[-1], totals.cumsum() - totals, totals, counts.cumsum() - counts, ranks
        )

    def _names(self, steps: LiveSteps, episode_rows: Array) -> Array:
        """A number for each one's group."""
        if self._key is None:
            return steps.episode_ids(episode_rows)
        return self._key.numbers(steps).take(episode_rows)

    def _identities(self, names: list[int]) -> list[str]:
        if self._key is None:
            return list(map(str, names))
        return [self._key.identities[n] if n >= 0 else "" for n in names]

    def _require_shared_groups(self, steps: LiveSteps, names: list[int]) -> None:
        wanted = {name for name, share in self._shares.items() if share}
        if wanted and (absent := ", ".join(sorted(wanted - set(self._identities(names))))):
            raise EmptyError(
                f"shares has {absent:.200}, of which no step of table {steps.table!r} can be "
                f"drawn. {self.groups_told(steps)} Add such steps first, or leave that share out."
            )
