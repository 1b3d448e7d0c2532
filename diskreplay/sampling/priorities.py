"""A sampler's state for drawing by priority."""

import base64
from typing import Any

import numpy as np

from diskreplay._arrays import Array, grown, least, spread_in_blocks
from diskreplay._options import listed
from diskreplay.errors import EmptyError, UnknownError, UsageError
from diskreplay.read.catalog import Catalog
from diskreplay.read.idmap import IdMap
from diskreplay.sampling import delta, snapshot
from diskreplay.sampling.delta import Delta
from diskreplay.sampling.drawable import Change, Drawable
from diskreplay.sampling.draws import Draws
from diskreplay.sampling.journal import Added, Journal, Updated
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.runs import Runs
from diskreplay.sampling.selectors import Prioritized
from diskreplay.sampling.snapshot import Snapshot
from diskreplay.sampling.tree import SumTree
from diskreplay.store.table import Table

_BLOCK = 1 << 17
_UNCHANGED = "No priority was changed."
# So that no sum of masses overflows.
_LARGEST_MASS = 1e280
_UNRECORDED = Delta()


class PrioritizedDraws(Draws):
    """Priorities as they were given, and a tree of the masses of the drawable steps.

    Both go by the catalog's positions. When those change, priorities move over by id.

    Each change of the priorities goes into the `journal` in the same statement, and after them. So
    no interrupt can come between the two, and an entry that the saver sees has been applied.
    """

    def __init__(self, selector: Prioritized, table: Table) -> None:
        self._selector = selector
        self._table = table
        self._ids = IdMap()
        self._values: Array = np.zeros(0)
        self._count = 0
        self.highest = 1.0
        self.journal = Journal()
        # Whether other runs save in the same files, and whether `_ids` came from a snapshot.
        self._is_shared = self._is_loaded = False
        self._is_drawable: Array = np.zeros(0, bool)
        self._tree = SumTree()
        with np.errstate(all="ignore"):
            largest = np.float64(_LARGEST_MASS) ** (1 / max(np.float64(selector.alpha), 1))
        self._largest = float(largest) - selector.eps

    @property
    def count(self) -> int:
        """How many steps have a priority."""
        return self._count

    def start_journal(self, *, shared: bool) -> None:
        """Record the changes from now on."""
        self.journal, self._is_shared = Journal(is_recording=True), shared

    def follow(self, drawable: Drawable, change: Change) -> None:
        catalog = drawable.catalog
        if change.renumbered_from is not None:
            start = min(change.renumbered_from, self._count)
            self._clear_tree_from(start)
            self._move_to(catalog, start)
        if catalog.positions > self._count:
            self._values = grown(self._values, catalog.positions)
            if self._table.reader.schema.priorities is None:
                self._values[self._count : catalog.positions] = self.highest
            else:
                self._fill(catalog, self._values, self._count, IdMap())
            self._count_new_steps(catalog)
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
        given = len(ids)
        all_drawable = least(positions) >= 0 and least(self._is_drawable.take(positions))
        if not all_drawable:
            live = self._are_live(catalog, ids, positions)
            ids, positions, priorities = ids[live], positions[live], priorities[live]
            highest = priorities.max(initial=0)
        drawable = positions if all_drawable else positions[self._is_drawable[positions]]
        highest, journal = max(self.highest, float(highest)), self.journal
        key = journal.next_key(len(ids), self._count)
        entry = Updated(ids.copy(), priorities.copy()) if journal.is_recording else _UNRECORDED
        followed, self.drawable = self.drawable, None
        self._values[positions], self.highest, journal.entries[key], journal.due = (
            priorities, highest, entry, key,
        )  # fmt: skip
        self._tree.set(drawable, self._masses(drawable))
        self.drawable = followed
        return given - len(ids)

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
        """All priorities. Its values are not a copy. The saver calls this without any lock."""
        ids, values, count = self._ids, self._values, self._count
        first_ids, lengths, numbers = ids.runs
        order = np.flatnonzero(numbers < count)
        order = order[numbers[order].argsort()]
        lengths = np.minimum(lengths, count - numbers)
        store_id, values = self._table.session.log.index.store_id, values[:count]
        return Snapshot(store_id, first_ids[order], lengths[order], values, self.highest)

    def load(self, saved: Snapshot) -> None:
        """Replace all priorities."""
        self.checked_highest(np.array([saved.highest]), "Saved priorities")
        ids = IdMap()
        if len(saved.lengths):
            ids.add(saved.first_ids, saved.lengths, 0)
        journal, count = self.journal, len(saved.values)
        key, entry = journal.next_key(count, count), delta.from_snapshot(saved)
        (
            self._ids, self._values, self._count, self.highest, self.drawable, self._is_loaded,
            journal.entries[key], journal.due,
        ) = ids, saved.values, count, saved.highest, None, True, entry, key  # fmt: skip

    def state(self, randomness: Randomness) -> Any:
        return base64.b64encode(b"".join(snapshot.encode(self.snapshot()))).decode()

    def restore(self, state: Any, randomness: Randomness) -> None:
        self.load(snapshot.decode(base64.b64decode(state)))

    def _masses(self, positions: Array) -> Array:
        masses = self._values.take(positions)
        masses += self._selector.eps
        masses **= self._selector.alpha
        return masses

    def _clear_tree_from(self, start: int) -> None:
        if not start:
            self._tree, self._is_drawable = SumTree(), np.zeros(0, bool)
            return
        positions = start + np.flatnonzero(self._is_drawable[start:])
        self._is_drawable[start:] = False
        self._tree.set(positions, np.zeros(len(positions)))

    def _move_to(self, catalog: Catalog, start: int) -> None:
        """Go by the positions of `catalog`, which are as before up to `start`."""
        values = np.empty(catalog.positions)  # The saver may be reading the old array.
        values[:start] = self._values[:start]
        self._fill(catalog, values, start, self._ids)
        known, new = Runs.of(*self.snapshot()[1:3]), Runs.of(*catalog.step_ids.runs[:2])
        dropped, added = known.without(new), new.without(known)
        if self._is_shared and self._is_loaded:
            # Ids that this handle has never seen may be steps that another has yet to commit.
            is_older = dropped.stops <= (new.starts[0] if catalog.positions else 0)
            dropped = Runs(*(column[is_older] for column in dropped))
        entry = Delta(dropped, Runs.of(added.starts, added.lengths, self._first_priority()))
        journal, count = self.journal, catalog.positions
        key = journal.next_key(len(dropped.starts) + len(added.starts), count)
        self._ids, self._values, self._count, self._is_loaded, journal.entries[key] = (
            catalog.step_ids, values, count, False, entry,
        )  # fmt: skip

    def _count_new_steps(self, catalog: Catalog) -> None:
        """Take in the steps from position `_count` on, whose values have been set."""
        slices, start, stop = catalog.slices, self._count, catalog.positions
        last = slices.count - 1
        if (offset := start - slices.position.item(last)) >= 0:
            first_id = slices.id0.item(last) + slices.first.item(last) + offset
            entry = Added([first_id], [stop - start], self._first_priority())
        else:
            row = int(slices.position[:last].searchsorted(start, "right")) - 1
            rows = slice(row, last + 1)
            first = slices.first[rows] + np.maximum(start - slices.position[rows], 0)
            entry = Added(
                slices.id0[rows] + first, slices.stop[rows] - first, self._first_priority()
            )
        key = self.journal.next_key(len(entry.lengths), stop)
        self._count, self.journal.entries[key] = stop, entry

    def _first_priority(self) -> float:
        """What a new step gets, as the journal says it: NaN if the step has its own."""
        schema = self._table.schema
        return self.highest if schema is None or schema.priorities is None else np.nan

    def _fill(self, catalog: Catalog, values: Array, start: int, known: IdMap) -> None:
        """Give the steps from position `start` on their known priorities, or their first ones."""
        for first in range(start, catalog.positions, _BLOCK):
            block = values[first : min(first + _BLOCK, catalog.positions)]
            which, t = catalog.at_positions(np.arange(first, first + len(block)))
            before = known.find(catalog.slices.id0.take(which) + t)
            is_known = (before >= 0) & (before < self._count)
            block[:] = self.highest
            block[is_known] = self._values[before[is_known]]
            is_unread = np.isnan(block)  # Saved as the value in the step's own column.
            block[is_unread] = self.highest
            if (column := self._table.reader.schema.priorities) is not None:
                new = (~is_known | is_unread) & (t >= catalog.live_steps(which)[0])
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
