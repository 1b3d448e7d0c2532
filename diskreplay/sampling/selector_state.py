"""What every kind of sampler shares: the drawable steps, a selector's state, saved priorities."""

from collections.abc import Callable

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, are_in
from diskreplay.errors import UsageError, reporting
from diskreplay.read.drawable import DrawableSteps, DrawBounds, EpisodeFilter
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling.loader_progress import LoaderRegistry
from diskreplay.sampling.picker import Picker, ShuffledPicker
from diskreplay.sampling.priorities.prioritized_picker import PrioritizedPicker
from diskreplay.sampling.priorities.save_folder import SaveFolder
from diskreplay.sampling.priorities.saver import PrioritySaver
from diskreplay.sampling.priorities.snapshot import PrioritySnapshot
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.selectors import Prioritized, Selector, Shuffled, Weighted
from diskreplay.sampling.weighted_picker import WeightedPicker
from diskreplay.segment.schema import Schema
from diskreplay.storage import names
from diskreplay.storage.index import Reservation
from diskreplay.storage.locations import backend_for
from diskreplay.store.handle import Handle


class _NoSteps:
    """The bounds in a table without a schema."""

    stride, spans_episodes = 1, False

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        return steps.bounds(episode_rows)


class SelectorState:
    """Draws steps of one table. Except for saving, the caller is in a read of the source."""

    def __init__(
        self,
        handle: Handle,
        selector: Selector,
        randomness: Randomness,
        episode_ids: Array | None = None,
    ) -> None:
        self.randomness = randomness
        self.picker = Picker()
        self.priorities: PrioritizedPicker | None = None
        if isinstance(selector, Prioritized):
            self.picker = self.priorities = PrioritizedPicker(selector, handle.reader)
        elif isinstance(selector, Shuffled):
            self.picker = ShuffledPicker(selector)
        elif isinstance(selector, Weighted):
            self.picker = WeightedPicker(selector)
        self.saver: PrioritySaver | None = None
        self.loaders = LoaderRegistry()
        self.handle = handle
        self.selector = selector
        self._episode_ids = episode_ids
        has_shares = isinstance(selector, Weighted) and selector.shares is not None
        self.among: EpisodeFilter | None = (
            self._among if has_shares or episode_ids is not None else None
        )
        # Those that `draws.drawable` goes by, if labels decide which steps can be drawn.
        self._labels: object = () if has_shares else None

    def current(self, make_bounds: Callable[[Schema], DrawBounds | None]) -> DrawableSteps:
        """The drawable steps, up to date. `make_bounds` gives None while there is no schema."""
        if self.priorities is not None and self.randomness.is_copy:
            raise UsageError(
                "This prioritized sampler is a copy, made by a fork or by pickle, so it would miss "
                "updates. Sample in the process that updates priorities (num_workers=0)."
            )
        reader, drawable = self.handle.reader, self.picker.drawable
        steps = reader.current()
        if self._labels is not None and self._labels is not steps.labels.files:
            self.picker.drawable = drawable = None
            self._labels = steps.labels.files
        if drawable is None or drawable.steps is not steps:
            drawable = reader.drawable(make_bounds(steps.schema) or _NoSteps(), self.among)
        if drawable.revision != steps.revision and steps.schema.columns:
            self.picker.drawable = None
            self.picker.follow(drawable, drawable.update())
            self.picker.drawable = drawable
        return drawable

    def _among(self, steps: LiveSteps, episode_rows: Array) -> Array:
        found = np.ones(len(episode_rows), bool)
        if self._episode_ids is not None:
            found &= are_in(steps.episode_ids(episode_rows), self._episode_ids)
        if isinstance(self.picker, WeightedPicker):
            found &= self.picker.shares_of(steps, episode_rows) > 0
        return found

    def checkpoint(self) -> Callable[[], None]:
        """A way to undo the draws that follow. In a forked child it does nothing."""
        generator, draws = self.randomness.generator, self.picker
        bits, place = generator.bit_generator.state, draws.place()

        def undo() -> None:
            if generator is self.randomness.generator:
                generator.bit_generator.state = bits
                draws.go_back_to(place)

        return undo

    def raise_highest_priority(self, priority: float) -> None:
        """Make `priority` the highest so far, which new steps get, unless that is higher."""
        if self.priorities is not None and priority > self.priorities.highest:
            self.priorities.highest = priority
            if self.saver is not None:
                self.saver.changed()

    def forget_priorities(self, highest: float) -> None:
        """Drop all priorities, so that each step gets its first priority again."""
        if self.priorities is not None:
            self.priorities.load(PrioritySnapshot("", NO_INDEXES, NO_INDEXES, np.zeros(0), highest))

    def load_saved(self, name: str) -> None:
        """Take the priorities that a run has saved in the store, and write nothing."""
        folder = f"{names.PRIORITIES}/{self._folder_of(name)}"
        with reporting(f"Reading priorities in {self.handle.location} failed", "Try again."):
            saved = SaveFolder(self.handle.session.backend, folder).load()[1]
        if saved is not None and self.priorities is not None:
            self.priorities.load(saved)

    def start_saving(self, name: str | None = None, *, shared: bool = False) -> None:
        """Load the selector's saved priorities, if it has a name, and save them from now on.

        `name` is for a selector that has none. With `shared`, runs that save under one name merge
        their updates.
        """
        selector, priorities, session = self.selector, self.priorities, self.handle.session
        if not isinstance(selector, Prioritized) or priorities is None:
            return
        if (name := name or selector.name) is None:
            return
        folder = self._folder_of(name)
        if selector.path is None:
            chain = SaveFolder(session.backend, f"{names.PRIORITIES}/{folder}")
        else:
            chain = SaveFolder(backend_for(selector.path), folder)

        def with_room(write: Callable[[], None]) -> None:
            if selector.path is None and (writer := session.writer) is not None:
                writer.with_room(write)
            else:
                write()

        reader, store_id = self.handle.reader, session.store_reader.log.index.store_id

        def reservations() -> tuple[Reservation, ...]:
            return () if selector.path is None else reader.state.reservations

        saver = PrioritySaver(chain, store_id, name, with_room, reservations, shared=shared)
        saver.start(priorities)
        self.saver = saver
        self.handle.keep_saved(saver)

    def _folder_of(self, name: str) -> str:
        return f"{names.folder_for(name)}/{names.folder_for(self.handle.name)}"
