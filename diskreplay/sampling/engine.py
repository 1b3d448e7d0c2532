"""What every kind of sampler shares: the drawable steps, a selector's state, saved priorities."""

from collections.abc import Callable

from diskreplay._arrays import Array
from diskreplay.errors import CorruptionError, UsageError
from diskreplay.sampling.chain import Chain
from diskreplay.sampling.drawable import Drawable
from diskreplay.sampling.draws import Draws, ShuffledDraws
from diskreplay.sampling.priorities import PrioritizedDraws
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.saver import Saver
from diskreplay.sampling.selectors import Prioritized, Selector, Shuffled
from diskreplay.sampling.view import Bounds
from diskreplay.storage import names
from diskreplay.storage.locations import backend_for
from diskreplay.store.table import Table


class Engine:
    """Draws steps of one table. Except for saving, the caller is in a read of the session's gate.

    `rule` gives the bounds of the drawable steps, or None while the table has no schema.
    """

    def __init__(
        self,
        table: Table,
        selector: Selector,
        rule: Callable[[], Bounds | None],
        randomness: Randomness,
        episode_ids: Array | None = None,
    ) -> None:
        self.randomness = randomness
        self.draws = Draws()
        self.priorities: PrioritizedDraws | None = None
        if isinstance(selector, Prioritized):
            self.draws = self.priorities = PrioritizedDraws(selector, table)
        elif isinstance(selector, Shuffled):
            self.draws = ShuffledDraws(selector)
        self.saver: Saver | None = None
        self.table = table
        self.selector = selector
        self._rule = rule
        self._episode_ids = episode_ids

    def sync(self) -> Drawable | None:
        """The drawable steps, up to date; None while the table has no schema."""
        if self.priorities is not None and self.randomness.is_copy:
            raise UsageError(
                "This prioritized sampler is a copy, made by a fork or by pickle, so it would miss "
                "updates. Sample in the process that updates priorities (num_workers=0)."
            )
        catalog, drawable = self.table.sync(for_sampling=True), self.draws.drawable
        if drawable is None or drawable.catalog is not catalog:
            if (bounds := self._rule()) is None:
                return None
            drawable = Drawable(catalog, bounds, self._episode_ids)
        if drawable.revision != catalog.revision:
            self.draws.drawable = None
            try:
                self.draws.follow(drawable, drawable.update())
            except CorruptionError as error:
                self.table.session.recover(error)
                return self.sync()
            self.draws.drawable = drawable
        return drawable

    def checkpoint(self) -> Callable[[], None]:
        """A way to undo the draws that follow. In a forked child it does nothing."""
        generator, draws = self.randomness.generator, self.draws
        bits, place = generator.bit_generator.state, draws.place()

        def undo() -> None:
            if generator is self.randomness.generator:
                generator.bit_generator.state = bits
                draws.go_back_to(place)

        return undo

    def restart(self) -> None:
        """Take up a state that `draws` was given."""
        self.sync()
        if self.saver is not None:
            self.saver.changed()

    def start_saving(self, *, shared: bool = False) -> None:
        """Load the selector's saved priorities, if it has a name, and save them from now on.

        With `shared`, runs that save under one name merge their updates.
        """
        selector, priorities, session = self.selector, self.priorities, self.table.session
        if not isinstance(selector, Prioritized) or priorities is None or selector.name is None:
            return
        folder = f"{names.folder_for(selector.name)}/{names.folder_for(self.table.name)}"
        if selector.path is None:
            chain = Chain(session.backend, f"{names.PRIORITIES}/{folder}")
        else:
            chain = Chain(backend_for(selector.path), folder)

        def with_room(write: Callable[[], None]) -> None:
            if selector.path is None and (writer := session.writer) is not None:
                writer.with_room(write)
            else:
                write()

        saver = Saver(chain, session.log.index.store_id, selector.name, with_room, shared=shared)
        saver.start(priorities)
        self.saver = saver
