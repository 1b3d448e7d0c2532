"""A sampler's state for drawing by priority."""

import base64
from typing import Any

import numpy as np

from diskreplay._arrays import Array, grown, least, spread_in_blocks
from diskreplay._options import listed
from diskreplay.errors import EmptyError, UnknownError, UsageError
from diskreplay.sampling import snapshot
from diskreplay.sampling.drawable import Change, Drawable
from diskreplay.sampling.draws import Draws
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.selectors import Prioritized
from diskreplay.sampling.snapshot import Snapshot
from diskreplay.sampling.tree import SumTree
from diskreplay.store.catalog import Catalog
from diskreplay.store.idmap import IdMap
from diskreplay.store.table import Table

_BLOCK = 1 << 17
_UNCHANGED = "No priority was changed."
# So that no sum of masses overflows.
_LARGEST_MASS = 1e280


class PrioritizedDraws(Draws):
    """Priorities as they were given, and a tree of the masses of the drawable steps.

    Both go by the catalog's positions. When the catalog is replaced, priorities move over by id.
    """

    def __init__(self, selector: Prioritized, table: Table) -> None:
        self._selector = selector
        self._table = table
        self._ids = IdMap()
        self._values: Array = np.zeros(0)
        self._count = 0
        self.highest = 1.0
        self._drawable: Drawable | None = None
        self._is_drawable: Array = np.zeros(0, bool)
        self._tree = SumTree()
        with np.errstate(all="ignore"):
            largest = np.float64(_LARGEST_MASS) ** (1 / max(np.float64(selector.alpha), 1))
        self._largest = float(largest) - selector.eps

    def follow(self, drawable: Drawable, change: Change) -> None:
        catalog = drawable.catalog
        if drawable is not self._drawable:
            self._drawable, self._tree, self._is_drawable = None, SumTree(), np.zeros(0, bool)
            self._move_to(catalog)
            self._drawable = drawable
        if catalog.positions > self._count:
            self._values = grown(self._values, catalog.positions)
            if self._table.reader.schema.priorities is None:
                self._values[self._count : catalog.positions] = self.highest
            else:
                self._fill(catalog, self._values, self._count, IdMap())
            self._count = catalog.positions
        self._is_drawable = grown(self._is_drawable, self._count)
        self._tree.make_room(self._count)
        for positions in spread_in_blocks(*drawable.moved(change), drawable.stride, _BLOCK):
            self._is_drawable[positions] = is_drawable = ~self._is_drawable.take(positions)
            self._tree.set(positions, self._masses(positions) * is_drawable)

    def draw(self, drawable: Drawable, count: int, randomness: Randomness) -> tuple[Array, Array]:
        if not self._tree.total:
            raise EmptyError(
                f"All {drawable.total:,} drawable steps have priority 0, so none can be drawn. "
                "Raise some priorities, or use an eps above 0."
            )
        return drawable.catalog.at_positions(self._tree.draw(count, randomness.generator))

    def weights(self, catalog: Catalog, which: Array, t: Array, beta: float | None) -> Array:
        """The importance weights of these steps. A step that has no chance gets 1."""
        positions = catalog.slices.position.take(which) + t - catalog.slices.first.take(which)
        lowest = min(self._tree.least, _LARGEST_MASS)
        ratios: Array = lowest / np.maximum(self._tree.masses(positions), lowest)
        ratios **= self._selector.beta if beta is None else beta
        return ratios

    def update(self, catalog: Catalog, ids: Array, priorities: Array) -> int:
        """Set float64 priorities, all or none. Returns how many ids are no longer live."""
        if not len(ids):
            return 0
        highest = self.checked_highest(priorities, "priorities")
        positions = catalog.step_ids.find(ids)
        all_drawable = least(positions) >= 0 and least(self._is_drawable.take(positions))
        if not all_drawable:
            live = self._are_live(catalog, ids, positions)
            positions, priorities = positions[live], priorities[live]
            highest = priorities.max(initial=0)
        drawable = positions if all_drawable else positions[self._is_drawable[positions]]
        self.highest = max(self.highest, float(highest))
        try:
            self._values[positions] = priorities
            self._tree.set(drawable, self._masses(drawable))
        except BaseException:  # After Ctrl-C, the tree must still agree with the priorities.
            self._tree.set(drawable, self._masses(drawable))
            raise
        return len(ids) - len(positions)

    def check(self, catalog: Catalog, ids: Array, priorities: Array) -> None:
        """Raise what `update` would."""
        if len(ids):
            self.checked_highest(priorities, "priorities")
            self._are_live(catalog, ids, catalog.step_ids.find(ids))

    def masses_at(self, positions: Array) -> Array:
        """What these steps weigh in the tree."""
        return self._tree.masses(positions)

    def values_at(self, positions: Array) -> Array:
        """The priorities of these steps."""
        return self._values.take(positions)

    def snapshot(self) -> Snapshot:
        """All priorities. Its values are not a copy."""
        first_ids, lengths, numbers = self._ids.runs
        order = np.flatnonzero(numbers < self._count)
        order = order[numbers[order].argsort()]
        lengths = np.minimum(lengths, self._count - numbers)
        store_id, values = self._table.session.log.index.store_id, self._values[: self._count]
        return Snapshot(store_id, first_ids[order], lengths[order], values, self.highest)

    def load(self, saved: Snapshot) -> None:
        """Replace all priorities. The next `follow` must bring a new `drawable`."""
        self.checked_highest(np.array([saved.highest]), "Saved priorities")
        ids = IdMap()
        if len(saved.lengths):
            ids.add(saved.first_ids, saved.lengths, 0)
        self._ids, self._values, self._count = ids, saved.values, len(saved.values)
        self.highest = saved.highest

    def state(self, randomness: Randomness) -> Any:
        return base64.b64encode(b"".join(snapshot.encode(self.snapshot()))).decode()

    def restore(self, state: Any, randomness: Randomness) -> None:
        self.load(snapshot.decode(base64.b64decode(state)))

    def _masses(self, positions: Array) -> Array:
        masses = self._values.take(positions)
        masses += self._selector.eps
        masses **= self._selector.alpha
        return masses

    def _move_to(self, catalog: Catalog) -> None:
        values = np.empty(catalog.positions)
        self._fill(catalog, values, 0, self._ids)
        self._ids, self._values, self._count = catalog.step_ids, values, catalog.positions

    def _fill(self, catalog: Catalog, values: Array, start: int, known: IdMap) -> None:
        """Give the steps from position `start` on their known priorities, or their first ones."""
        for first in range(start, catalog.positions, _BLOCK):
            block = values[first : min(first + _BLOCK, catalog.positions)]
            which, t = catalog.at_positions(np.arange(first, first + len(block)))
            before = known.find(catalog.slices.id0.take(which) + t)
            is_known = (before >= 0) & (before < self._count)
            block[:] = self.highest
            block[is_known] = self._values[before[is_known]]
            if (column := self._table.reader.schema.priorities) is not None:
                new = ~is_known & (t >= catalog.live_steps(which)[0])
                addresses = catalog.slices.address0[which[new]] + t[new]
                block[new] = self._table.reader.read([column], addresses)[0].reshape(-1)
                given = self.checked_highest(block, "The 'priorities' column")
                self.highest = max(self.highest, given)

    def _are_live(self, catalog: Catalog, ids: Array, positions: Array) -> Array:
        unknown = self._table.never_given(ids, catalog.step_ids, self._table.state.next_step_id)
        if len(unknown):
            raise UnknownError(
                f"No step of table {self._table.name!r} has id {listed(unknown.tolist(), 5)}. Pass "
                f"a batch's 'ids'. {_UNCHANGED}"
            )
        return catalog.are_live(positions)

    def checked_highest(self, priorities: Array, label: str) -> float:
        """The highest of `priorities`. Raises unless the tree can hold them all."""
        highest = float(priorities[priorities.argmax()])
        if least(priorities) >= 0 and highest <= self._largest:
            return highest
        place = int(np.argmin((priorities >= 0) & (priorities <= self._largest)))
        bad = priorities[place]
        expected = f"at most {self._largest:.3g}" if 0 < bad < np.inf else "finite and 0 or more"
        raise UsageError(f"{label} must be {expected}, got {bad} at index {place}. {_UNCHANGED}")
