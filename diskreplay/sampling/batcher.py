"""What is behind a `Sampler`, for the rest of the library."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.random import Generator

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay._util.validation import listed
from diskreplay.errors import EmptyError, UnknownError, UsageError, WrongTypeError
from diskreplay.read.drawable import DrawableSteps
from diskreplay.read.edit_detection import EditState, edit_state_of
from diskreplay.sampling.batch_limits import refuse_large_batch
from diskreplay.sampling.batch_reader import WEIGHTS, BatchReader, View, ViewPlan
from diskreplay.sampling.epoch import Epoch
from diskreplay.sampling.loader_progress import LoaderRegistry
from diskreplay.sampling.picker import PickedSteps
from diskreplay.sampling.priorities.prioritized_picker import PrioritizedPicker
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.read_ahead import Batch, ReadAhead
from diskreplay.sampling.selector_state import SelectorState
from diskreplay.sampling.selectors import Prioritized, Selector
from diskreplay.sampling.weighted_picker import WeightedPicker
from diskreplay.segment.schema import Schema
from diskreplay.store.handle import Handle

T = TypeVar("T")


class Batcher:
    """Joins a selector's draws with a view's reading. Its arguments have been checked.

    Methods that take a `drawable` are actions for `read`.
    """

    def __init__(
        self,
        handle: Handle,
        view: View,
        selector: Selector,
        columns: list[str] | None,
        episode_ids: Array | None,
        randomness: Randomness,
        has_seed: bool,
        extras: Sequence[str] = (),
    ) -> None:
        self.handle = handle
        self.view = view
        self.selector = selector
        self.has_seed = has_seed
        self.counts = dict.fromkeys(["batches", "updated_priorities", "skipped_updates"], 0)
        self.is_closed = False
        self.columns, self.extras = columns, extras
        self.episode_ids = episode_ids
        self._ahead: ReadAhead | None = None
        # The table's edits when reading ahead began. After another edit, those batches are stale.
        self._ahead_edits: EditState | None = None
        self._start(randomness)

    @property
    def is_prioritized(self) -> bool:
        """Whether the selector is `Prioritized`."""
        return self.selector_state.priorities is not None

    @property
    def seed(self) -> int:
        """The user's seed, or the random one that stands in for it, or that of a loaded state."""
        return self.selector_state.randomness.seed

    @property
    def generator(self) -> Generator:
        """The sampler's own random generator, whose position its `state_dict` saves."""
        return self.selector_state.randomness.generator

    @property
    def loaders(self) -> LoaderRegistry:
        """The data loaders' datasets that draw from this sampler, and their progress."""
        return self.selector_state.loaders

    def require_open(self) -> None:
        """Raise if it, or its store, is closed."""
        if self.is_closed:
            raise UsageError("This sampler is closed. Make a new one.")
        self.handle.require_open()

    def require_priorities(self, what: str) -> PrioritizedPicker:
        """Raises, with `what` as the one who needs them, if the selector has none."""
        if self.selector_state.priorities is None:
            raise WrongTypeError(
                f"{what} needs a Prioritized selector, and this sampler has {self.selector}."
            )
        return self.selector_state.priorities

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """Like `TableReader.read`, but `action` gets the current `DrawableSteps`."""
        result: T = self.handle.store_reader.read(self._with_drawable, action, arguments)
        return result

    def load_saved_priorities(self, name: str) -> None:
        """Take over the priorities that are saved in the store under `name`, and write nothing."""
        self.read(lambda _: self.selector_state.load_saved(name))

    def start_saving_priorities(self, name: str, *, shared: bool) -> None:
        """Load the priorities that are saved under `name`, and save them there from now on."""
        self.read(lambda _: self.selector_state.start_saving(name, shared=shared))

    def check_arguments(self) -> None:
        """Raise if they do not suit the table."""
        handle = self.handle
        if self.episode_ids is not None:
            seen = handle.read(lambda steps: steps.episode_id_limit)
            reserved = handle.reader.state.next_episode_id
            if len(unknown := handle.reader.never_issued(self.episode_ids, seen, reserved)):
                raise UnknownError(
                    f"Table {handle.name!r} has no episode with id {listed(unknown.tolist(), 5)}. "
                    "episodes()['id'] has the live ones."
                )
        handle.require_open()
        self._batch_reader(handle.reader.schema)
        if isinstance(self.selector, Prioritized):
            handle.check_capacity(handle.capacity, prioritized=True)

    def refuse_large(self, draws: int) -> None:
        """Raise if a batch of that many draws would be past the limits."""
        if (batches := self._batches or self._batch_reader(self.handle.reader.schema)) is not None:
            refuse_large_batch(draws, batches.steps_per_draw, batches.bytes_per_draw)

    def require_steps(self, drawable: DrawableSteps) -> None:
        """Raise unless there is a step to draw."""
        if drawable.total:
            return
        handle = self.handle
        where = f"Table {handle.name!r} of {handle.location}"
        if live := drawable.steps.count:
            among = "" if self.episode_ids is None else " in the given episodes"
            groups = ""
            if (
                isinstance(draws := self.selector_state.picker, WeightedPicker)
                and self.selector_state.among
            ):
                among, groups = f"{among} with a share", f" {draws.groups_told(drawable.steps)}"
            raise EmptyError(
                f"{where} has {live:,} steps, but none{among} that {self.view} can draw. A "
                "transition needs its next observation, an unpadded window its full length, and "
                f"returns-to-go a finished episode.{groups}"
            )
        others = [
            name for name, state in handle.store_reader.log.index.tables.items() if state.live
        ]
        hint = f" These tables have steps: {listed(others)}." if others else ""
        raise EmptyError(f"{where} is empty. Add steps, or refresh() to see new ones.{hint}")

    def sample(self, drawable: DrawableSteps, count: int, beta: float | None) -> Batch:
        """See `Sampler.sample`."""
        if self._ahead is not None:
            self.recall()
        return self._draw(drawable, count, beta)

    def get(self, drawable: DrawableSteps, ids: Array, generator: Generator | None = None) -> Batch:
        """See `Sampler.get`. Goals are drawn with `generator`, or else with the sampler's own."""
        if generator is None and self._batches is not None and self._batches.goals is not None:
            self.recall()
        if self._batches is None:
            self.require_steps(drawable)
        slice_rows, timesteps, is_drawable = drawable.find(ids)
        if not is_drawable.all():
            raise UnknownError(
                f"This sampler cannot draw step {listed(ids[~is_drawable].tolist(), 5)}: it was "
                "evicted, deleted or never added, or the view or `episodes` leaves it out. ids() "
                "has the drawable steps."
            )
        self.refuse_large(len(ids))
        return self._batch(drawable, (slice_rows, timesteps, None), None, generator)

    def get_drawable(
        self, drawable: DrawableSteps, ids: Array, generator: Generator
    ) -> Batch | None:
        """The batch for those of these steps that can still be drawn, if any."""
        is_drawable = drawable.find(ids)[2]
        return self.get(drawable, ids[is_drawable], generator) if is_drawable.any() else None

    def no_rows(self, drawable: DrawableSteps) -> Batch:
        """A batch without rows, for its keys, shapes and dtypes. It draws nothing."""
        batch = self.get(drawable, NO_INDEXES, np.random.default_rng(0))
        self.counts["batches"] -= 1
        return batch

    def draw_with(self, drawable: DrawableSteps, count: int, generator: Generator) -> Batch:
        """A batch that depends only on `generator`: by groups if it has those, or else uniform."""
        self.require_steps(drawable)
        if isinstance(draws := self.selector_state.picker, WeightedPicker):
            drawn = draws.draw_with(drawable, count, generator)
        else:
            drawn = drawable.at_ranks(generator.integers(drawable.total, size=count))
        return self._batch(drawable, (*drawn, None), None, generator)

    def at_ranks(self, drawable: DrawableSteps, ranks: Array) -> Batch:
        """The batch for the steps at these places among the drawable ones, oldest first."""
        return self.get(drawable, self.ids_at(drawable, ranks))

    def ids_at(self, drawable: DrawableSteps, ranks: Array) -> Array:
        """The ids of the steps at these places."""
        if len(outside := ranks[(ranks < -drawable.total) | (ranks >= drawable.total)]):
            raise IndexError(f"{drawable.total:,} steps can be drawn, got the index {outside[0]}.")
        steps = drawable.at_ranks(ranks % max(drawable.total, 1))
        return drawable.steps.step_ids(*steps)

    def next_of(
        self, drawable: DrawableSteps, epoch: Epoch, count: int, generator: Generator
    ) -> Batch | None:
        """The epoch's next batch; None at its end."""
        self.refuse_large(min(count, epoch.left))
        cursor = epoch.cursor
        try:
            slice_rows, timesteps = epoch.take_drawable(drawable, count)
            drawn = slice_rows, timesteps, None
            return self._batch(drawable, drawn, 0, generator) if len(timesteps) else None
        except BaseException:
            epoch.go_back_to(cursor)
            raise

    def update(self, drawable: DrawableSteps, ids: Array, priorities: Array) -> None:
        """See `Sampler.update_priorities`."""
        draws, saver = self.require_priorities("update_priorities"), self.selector_state.saver
        if saver is not None:
            saver.check_before_change()
        skipped = draws.update(drawable.steps, ids, priorities)
        self.counts["updated_priorities"] += len(ids) - skipped
        self.counts["skipped_updates"] += skipped
        if saver is not None:
            saver.changed()

    def check_update(self, drawable: DrawableSteps, ids: Array, priorities: Array) -> None:
        """Raise what `update` would."""
        self.require_priorities("update_priorities").check(drawable.steps, ids, priorities)

    def checkpoint(self, drawable: DrawableSteps) -> Callable[[], None]:
        """A way to put back the draws that follow."""
        self.recall()
        return functools.partial(
            self.handle.store_reader.lock.run, self.selector_state.checkpoint()
        )

    def read_ahead(self, last: ReadAhead | None, count: int) -> ReadAhead:
        """`last`, if nothing has recalled it; or else a new one, for batches of `count` steps."""
        edits = edit_state_of(self.handle.store_reader.latest_point()[0], self.handle.name)
        is_current = last is self._ahead and edits == self._ahead_edits
        if last is not None and is_current and not last.is_inherited:
            return last

        def start() -> ReadAhead:
            self.recall()
            self._ahead_edits = edits
            draw = functools.partial(self._with_drawable, self._draw, (count, None))
            self._ahead = ReadAhead(
                self.handle.store_reader, lambda: self.selector_state.checkpoint(), draw
            )
            return self._ahead

        return self.handle.store_reader.lock.read(start)

    def recall(self) -> None:
        """With the gate: put back the batches that were read ahead and not taken."""
        if self._ahead is not None:
            self._ahead.recall()
            self._ahead = None

    def release(self) -> None:
        """With the gate: save, close, and let go of the priorities and all else that has grown."""
        if self.selector_state.saver is not None:
            self.selector_state.saver.close()
        self.is_closed = True
        self.recall()
        self._start(self.selector_state.randomness)

    def _start(self, randomness: Randomness) -> None:
        self._batches: BatchReader | None = None
        self.selector_state = SelectorState(
            self.handle, self.selector, randomness, self.episode_ids
        )

    def _batch_reader(self, schema: Schema | None) -> BatchReader | None:
        """None while the table has no columns."""
        if schema is None or not schema.columns:
            return None
        if self._batches is None or self._batches.schema is not schema:
            self.handle.refuse_items()
            weighted = isinstance(self.selector, Prioritized)
            self._batches = BatchReader(
                schema,
                self.view,
                self.columns,
                self.extras,
                weighted=weighted,
                among=self.selector_state.among,
            )
        return self._batches

    def _plan(self, schema: Schema) -> ViewPlan | None:
        return None if (batches := self._batch_reader(schema)) is None else batches.plan

    def _with_drawable(self, action: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        self.require_open()
        return action(self.selector_state.current(self._plan), *arguments)

    def _draw(self, drawable: DrawableSteps, count: int, beta: float | None) -> Batch:
        self.require_steps(drawable)
        self.refuse_large(count)
        draws = self.selector_state.picker
        place = draws.place()
        try:
            return self._batch(
                drawable, draws.draw(drawable, count, self.selector_state.randomness), beta
            )
        except BaseException:  # Or a shuffled epoch would skip those steps.
            draws.go_back_to(place)
            raise

    def _batch(
        self,
        drawable: DrawableSteps,
        drawn: PickedSteps,
        beta: float | None,
        generator: Generator | None = None,
    ) -> Batch:
        steps, batches, (slice_rows, timesteps, positions) = drawable.steps, self._batches, drawn
        if batches is None:
            raise LookupError("a table without a schema has nothing to read")
        retrying = self.handle.reader.retry_at_this_version
        batch = retrying(batches.read, steps, slice_rows, timesteps)
        if (goals := batches.goals) is not None:
            chances = goals.chances(
                generator or self.selector_state.randomness.generator, len(timesteps)
            )
            batch |= retrying(goals.read, drawable, slice_rows, timesteps, chances)
        if (priorities := self.selector_state.priorities) is not None:
            if positions is None:
                positions = steps.positions_of(slice_rows, timesteps)
            batch[WEIGHTS] = priorities.weights(positions, beta).astype(np.float32)
        self.counts["batches"] += 1
        return batch
