"""The half of a sampler that decides which steps are drawn. It reads no batch.

`Batcher` builds on it, and so do the RLlib buffers' tables of items, which have no view.
"""

from collections.abc import Callable

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, are_in
from diskreplay.errors import UsageError, reporting
from diskreplay.read.drawable import AllLiveSteps, DrawableSteps, DrawBounds, EpisodeFilter
from diskreplay.read.live_steps import LiveSteps
from diskreplay.read.matching_steps import MatchingSteps
from diskreplay.read.step_codes import StepCodes
from diskreplay.sampling import meta_values
from diskreplay.sampling.column_picker import ColumnGroupPicker
from diskreplay.sampling.loader_progress import LoaderRegistry
from diskreplay.sampling.picker import Picker, ShuffledPicker
from diskreplay.sampling.priorities.prioritized_picker import PrioritizedPicker
from diskreplay.sampling.priorities.save_folder import SaveFolder
from diskreplay.sampling.priorities.saver import PrioritySaver
from diskreplay.sampling.priorities.snapshot import PrioritySnapshot
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.selectors import Prioritized, Selector, Shuffled, Weighted, grouping_column
from diskreplay.sampling.step_filter import NO_FILTER, StepFilter, new_step_codes
from diskreplay.sampling.weighted_picker import EpisodeGroupPicker
from diskreplay.segment.schema import Schema
from diskreplay.storage import names
from diskreplay.storage.index import Reservation
from diskreplay.storage.labels import Layers
from diskreplay.storage.locations import backend_for
from diskreplay.store.handle import Handle

# Codes are read anew at a trim if there are this many more empty groups than filled ones.
_EMPTY_GROUPS_KEPT = 4096


class SelectorState:
    """One sampler's state for drawing steps from one table.

    The caller holds the store reader's lock, except to start or to use the `saver`.

    Args:
        handle: The table.
        selector: Decides the kind of picker.
        randomness: The sampler's random streams.
        episode_ids: The sorted ids of the episodes to draw from, or None for all.
        step_filter: The sampler's `where` and `newest`.
        bounds_depend_on_meta: Whether a label can change which steps the view can draw.

    Attributes:
        picker: Picks the steps, and holds the drawable steps that it is up to date with.
        priorities: The same object as `picker` if the selector is `Prioritized`, or else None.
        saver: Saves named priorities in the background. None until `start_saving`.
        loaders: The progress of data loaders, which is saved with the sampler's state.
        episode_filter: Says which episodes may be drawn from, given `episode_ids` and the shares of
            a `Weighted` selector that groups episodes. None if all may.
        leaves_steps_out: Whether `episode_ids`, `where` or shares may leave out any new step.
    """

    def __init__(
        self,
        handle: Handle,
        selector: Selector,
        randomness: Randomness,
        episode_ids: Array | None = None,
        step_filter: StepFilter = NO_FILTER,
        *,
        bounds_depend_on_meta: bool = False,
    ) -> None:
        self.step_filter = step_filter
        self.handle = handle
        self.selector = selector
        self.randomness = randomness
        self.picker = Picker()
        self.priorities: PrioritizedPicker | None = None
        if isinstance(selector, Prioritized):
            self.picker = self.priorities = PrioritizedPicker(selector, handle.reader)
        elif isinstance(selector, Shuffled):
            self.picker = ShuffledPicker(selector)
        elif isinstance(selector, Weighted):
            is_by_column = grouping_column(selector) is not None
            self.picker = (ColumnGroupPicker if is_by_column else EpisodeGroupPicker)(selector)
        self.saver: PrioritySaver | None = None
        self.loaders = LoaderRegistry()
        self._episode_ids = episode_ids
        has_shares = isinstance(selector, Weighted) and selector.shares is not None
        self.leaves_steps_out = has_shares or episode_ids is not None or bool(step_filter.where)
        self.episode_filter: EpisodeFilter | None = None
        if episode_ids is not None or (has_shares and isinstance(self.picker, EpisodeGroupPicker)):
            self.episode_filter = self._are_allowed
        # A `LiveSteps.build`, and its steps' codes. Those are None unless a column chooses steps.
        self._codes: tuple[object, StepCodes | None] = None, None
        # The labels that `picker.drawable` is up to date with; None if they do not affect it.
        # They are the results of `update_meta`, which can move an episode to another group.
        is_by_meta = isinstance(selector, Weighted) and selector.by.startswith(meta_values.PREFIX)
        self._labels: Layers | None = () if is_by_meta or bounds_depend_on_meta else None

    def current(self, make_bounds: Callable[[Schema], DrawBounds | None]) -> DrawableSteps:
        """Bring the drawable steps and the picker up to date with the table, and return the steps.

        `make_bounds` is called when the drawable steps must be built from scratch. It returns the
        view's bounds for a schema, or None if that has no columns.
        """
        if self.priorities is not None and self.randomness.is_copy:
            raise UsageError(
                "This prioritized sampler is a copy, made by a fork or by pickle, so it would miss "
                "updates. Sample in the process that updates priorities (num_workers=0)."
            )
        steps, drawable = self.handle.reader.current(), self.picker.drawable
        labels = None if self._labels is None else steps.labels.layers()
        relabelled = NO_INDEXES
        if drawable is None or drawable.steps is not steps:
            # A table without columns has no steps, so any bounds do.
            drawable = self._new_drawable(steps, make_bounds(steps.schema) or AllLiveSteps())
        elif self._labels is not None and self._labels is not labels:
            relabelled = steps.episodes_relabelled_since(self._labels)
        is_outdated = drawable.revision != steps.revision or labels is not self._labels
        if is_outdated and steps.schema.columns:
            # If an exception interrupts the update, the None stays, and the next call rebuilds.
            self.picker.drawable = None
            self.picker.follow(drawable, drawable.update(relabelled))
            self.picker.drawable = drawable
        self._labels = labels
        return drawable

    def _new_drawable(self, steps: LiveSteps, bounds: DrawBounds) -> DrawableSteps:
        """Return new drawable steps. After a trim, they take over the earlier codes."""
        older, (build, codes) = self.picker.drawable, self._codes
        if not isinstance(older, MatchingSteps) or older.codes is not codes:
            older = None
        if build is not steps.build or (older is not None and _has_many_empty_groups(older)):
            older, codes = None, self.new_codes(steps.schema)
            self._codes = steps.build, codes
        newest = self.step_filter.newest
        return self.handle.reader.drawable(bounds, self.episode_filter, newest, codes, older)

    def new_codes(self, schema: Schema | None) -> StepCodes | None:
        """Return empty codes, if the sampler goes by columns. Raises unless those suit it."""
        if schema is None or not schema.columns:
            return None
        return new_step_codes(schema, self.step_filter, self.selector)

    def _are_allowed(self, steps: LiveSteps, episode_rows: Array) -> Array:
        """Return whether each episode is among `episode_ids`, and in a group that has a share."""
        if isinstance(self.picker, EpisodeGroupPicker):
            are_allowed = self.picker.have_shares(steps, episode_rows)
        else:
            are_allowed = np.ones(len(episode_rows), bool)
        if self._episode_ids is not None:
            are_allowed &= are_in(steps.episode_ids(episode_rows), self._episode_ids)
        return are_allowed

    def prepare_undo(self) -> Callable[[], None]:
        """Return a function that puts the generator and the picker back to where they are now.

        The function does nothing once the generator has been replaced, as in a forked child.
        """
        generator, picker = self.randomness.generator, self.picker
        generator_state = generator.bit_generator.state
        bookmark = picker.bookmark()

        def undo() -> None:
            if generator is self.randomness.generator:
                generator.bit_generator.state = generator_state
                picker.rewind(bookmark)

        return undo

    def raise_highest_priority(self, priority: float) -> None:
        """Make `priority` the highest so far, which new steps get, unless that is higher."""
        if self.priorities is not None and priority > self.priorities.highest:
            self.priorities.highest = priority
            if self.saver is not None:
                self.saver.changed()

    def forget_priorities(self, highest: float) -> None:
        """Treat each step as new: it gets its `priorities` column if any, or else `highest`."""
        if self.priorities is not None:
            self.priorities.load(PrioritySnapshot("", NO_INDEXES, NO_INDEXES, np.zeros(0), highest))

    def has_saved(self, name: str) -> bool:
        """Whether the store has priorities under `name`."""
        with reporting(f"Reading priorities in {self.handle.location} failed", "Try again."):
            return bool(self.handle.backend.list(f"{names.PRIORITIES}/{self._subfolder(name)}"))

    def load_saved(self, name: str) -> None:
        """Load the priorities that are saved in the store under `name`, if any. Writes nothing."""
        path = f"{names.PRIORITIES}/{self._subfolder(name)}"
        with reporting(f"Reading priorities in {self.handle.location} failed", "Try again."):
            _, snapshot = SaveFolder(self.handle.backend, path).load()
        if snapshot is not None and self.priorities is not None:
            self.priorities.load(snapshot)

    def start_saving(self, name: str | None = None, *, shared: bool = False) -> None:
        """Load the priorities that are saved under a name, and save them there from now on.

        The name is `name`, or else the selector's. Without one, or without priorities, this does
        nothing. With `shared`, training runs that save under the same name merge their updates.
        """
        selector, session, reader = self.selector, self.handle.session, self.handle.reader
        if not isinstance(selector, Prioritized) or self.priorities is None:
            return
        name = name or selector.name
        if name is None:
            return
        if selector.path is None:
            folder = SaveFolder(session.backend, f"{names.PRIORITIES}/{self._subfolder(name)}")
        else:
            folder = SaveFolder(backend_for(selector.path), self._subfolder(name))

        def with_room(write: Callable[[], None]) -> None:
            """If the store's own disk is full, its writer collects garbage and tries again."""
            writer = session.writer
            if selector.path is None and writer is not None:
                writer.with_room(write)
            else:
                write()

        def reservations() -> tuple[Reservation, ...]:
            """Return the table's reservations of ids, if the priorities lie outside the store.

            Such priorities could be loaded for a copy of the store that has given the same ids to
            other steps. Saving the reservations with them lets the saver detect that.
            """
            return () if selector.path is None else reader.state.reservations

        store_id = session.store_reader.log.index.store_id
        saver = PrioritySaver(folder, store_id, name, with_room, reservations, shared=shared)
        saver.start(self.priorities)
        self.saver = saver
        self.handle.keep_saved(saver)

    def _subfolder(self, name: str) -> str:
        """Return the relative path for this table's priorities under that name."""
        return f"{names.folder_for(name)}/{names.folder_for(self.handle.name)}"


def _has_many_empty_groups(matching: MatchingSteps) -> bool:
    """Whether most groups have come and gone, as in a full table with a new value each episode."""
    members = matching.groups.members
    most = 2 * sum(map(bool, members)) + _EMPTY_GROUPS_KEPT
    return matching.codes.is_grouped and len(members) > most
