"""A sampler's state for drawing by groups. It follows from the table, so there is none to save."""

from typing import Any, NamedTuple

import numpy as np

from diskreplay import _options
from diskreplay._arrays import Array
from diskreplay.errors import EmptyError
from diskreplay.read.drawable import Drawable
from diskreplay.sampling import metas
from diskreplay.sampling.draws import Drawn, Draws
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


class WeightedDraws(Draws):
    """Draws a group, and then one of its steps. Neither depends on how steps lie in files."""

    def __init__(self, selector: Weighted) -> None:
        self._selector = selector
        key = selector.by.removeprefix(metas.PREFIX)
        self._key = metas.MetaKey(key) if key != selector.by else None
        self._shares = {metas.identity_of(name): share for name, share in named_shares(selector)}
        self._made_for: tuple[object, ...] = ()
        self._groups: _Groups

    def draw(self, drawable: Drawable, count: int, randomness: Randomness) -> Drawn:
        """`count` steps. Raises if only groups without a share have any."""
        return *self.draw_with(drawable, count, randomness.generator), None

    def draw_with(
        self, drawable: Drawable, count: int, generator: np.random.Generator
    ) -> tuple[Array, Array]:
        """The timeslices and the timesteps of `count` steps."""
        if (now := (drawable, drawable.revision, drawable.steps.labels.files)) != self._made_for:
            self._groups, self._made_for = self._grouped(drawable), now
        groups, (which, where) = self._groups, generator.random((2, count))
        chosen = groups.shares.searchsorted(which, "right")
        places = groups.first_places.take(chosen) + (where * groups.counts.take(chosen)).astype(int)
        runs = groups.starts.searchsorted(places, "right") - 1
        return drawable.at_ranks(groups.ranks.take(runs) + places - groups.starts.take(runs))

    def _grouped(self, drawable: Drawable) -> _Groups:
        steps, (slice_rows, counts) = drawable.steps, drawable.counts_by_slice()
        names = steps.episodes_of(slice_rows)
        names = steps.episode_ids(names) if self._key is None else self._key.numbers(steps)[names]
        distinct, oldest, inverse = np.unique(names, return_index=True, return_inverse=True)
        by_age, order = oldest.argsort(), oldest.take(inverse).argsort(kind="stable")
        totals = np.bincount(inverse, counts).astype(np.int64).take(by_age)
        shares = self._shares_of(distinct.take(by_age).tolist()).cumsum()
        ranks, counts = (counts.cumsum() - counts).take(order), counts.take(order)
        return _Groups(
            shares / shares[-1], totals.cumsum() - totals, totals, counts.cumsum() - counts, ranks
        )

    def _shares_of(self, names: list[int]) -> Array:
        if self._selector.shares is None:
            return np.ones(len(names))
        values: list[Any] = names if self._key is None else [self._key.values[n] for n in names]
        found = list(map(str if self._key is None else metas.identity_of, values))
        shares = np.array([self._shares.get(name, 0.0) for name in found])
        groups = f"By {self._selector.by!r}, the groups are {_options.listed(values)}."
        if not shares.any():
            raise EmptyError(f"No step that can be drawn is in a group that has a share. {groups}")
        if not self._made_for and (absent := self._shares.keys() - set(found)):
            named = f"{', '.join(sorted(absent)):.200}"
            _options.warn(f"shares has {named}, of which no step can be drawn now. {groups}")
        return shares
