"""The `Batcher`, which does the work behind a user's `Sampler`.

The rest of the library gets at a sampler's batcher with `batcher_of(sampler)`. Methods whose first
parameter is `drawable` need the store reader's lock and the current drawable steps. `read` supplies
both, so they are called like this:

    batch = batcher.read(batcher.sample, 256, None)

Every batch is made by `_read_batch`, with the lock held, and perhaps on a `ReadAhead`'s thread.
Not all go straight to the user: mixtures and the adapters in `integrations/` call these methods
too, and build on the batch's keys. Whoever hands a batch out passes it through `transformed` first.
"""

import collections.abc
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.random import Generator

from diskreplay._util import validation
from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay._util.validation import listed
from diskreplay.errors import EmptyError, UnknownError, UsageError, WrongTypeError
from diskreplay.read.drawable import DrawableSteps
from diskreplay.read.edit_detection import EditState, edit_state_of
from diskreplay.sampling.batch_limits import MOST_PREFETCHED, refuse_large_batch
from diskreplay.sampling.batch_reader import WEIGHTS, BatchReader, View, ViewPlan
from diskreplay.sampling.episode_groups import EpisodeGroups
from diskreplay.sampling.episodes import GROUPS, Episodes
from diskreplay.sampling.epoch import Epoch, joined_steps
from diskreplay.sampling.loader_progress import LoaderRegistry
from diskreplay.sampling.overlay.values import OverlayValues
from diskreplay.sampling.overlay_binding import OverlayBinding
from diskreplay.sampling.picker import PickedSteps
from diskreplay.sampling.priorities.prioritized_picker import PrioritizedPicker
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.read_ahead import Batch, ReadAhead, Undo
from diskreplay.sampling.selector_state import SelectorState
from diskreplay.sampling.selectors import Prioritized, Selector, grouping_column
from diskreplay.sampling.step_filter import StepFilter
from diskreplay.sampling.step_list import StepList
from diskreplay.sampling.transform import Transform, transformed
from diskreplay.sampling.weighted_picker import WeightedPicker
from diskreplay.segment.schema import Schema
from diskreplay.store.handle import Handle

T = TypeVar("T")
Endless = collections.abc.Generator[Batch, None, None]


class Batcher:
    """Picks steps with a `SelectorState`, and reads their batch with a `BatchReader`.

    `Sampler` has checked the types of the arguments. `check_arguments` checks that they suit the
    table.

    Attributes:
        columns: The columns to read, or None for all.
        extras: The further keys that the user asked for.
        episode_ids: The sorted ids of the episodes to draw from, or None for all.
        has_seed: Whether the user gave a seed.
        has_groups: Whether each draw is a group of episodes, and so may be several rows.
        overlay: What is behind the user's `Overlay`, or None.
        counts: The counters of `Sampler.stats`.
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
        extras: Sequence[str],
        step_filter: StepFilter,
        transform: Transform | None,
        overlay: OverlayValues | None,
    ) -> None:
        self.handle = handle
        self.view = view
        self.selector = selector
        self.columns = columns
        self.extras = extras
        self.episode_ids = episode_ids
        self.step_filter = step_filter
        self.transform = transform
        self.overlay = overlay
        self.has_seed = has_seed
        self.has_groups = isinstance(view, Episodes) and view.group_by is not None
        self.counts = dict.fromkeys(["batches", "updated_priorities", "skipped_updates"], 0)
        self.is_closed = False
        self._includes_next_obs = False
        # What reads ahead for an iterator from `Sampler.batches`. At most one is active.
        self._read_ahead: ReadAhead | None = None
        # The table's edit state and the overlay's number of columns when that began. After a change
        # in either, its batches are stale.
        self._edits_at_read_ahead: tuple[EditState, int] | None = None
        self._reset(randomness)
        # Ends the writer's `keep_order_of_newest`, when the sampler is closed or dropped.
        self._stop_ordering: Callable[[], object] | None = None
        if step_filter.newest is not None and (table_writer := handle.writer_if_any) is not None:
            stop_ordering = table_writer.keep_order_of_newest(step_filter.newest)
            self._stop_ordering = weakref.finalize(self, stop_ordering)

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
        """Raise if the sampler or its store is closed."""
        if self.is_closed:
            raise UsageError("This sampler is closed. Make a new one.")
        self.handle.require_open()

    def require_priorities(self, feature: str) -> PrioritizedPicker:
        """Return the prioritized picker, or raise an error that says that `feature` needs one."""
        if self.selector_state.priorities is None:
            raise WrongTypeError(
                f"{feature} needs a Prioritized selector, and this sampler has {self.selector}."
            )
        return self.selector_state.priorities

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """Return `action(drawable, *arguments)`, called with the store reader's lock.

        `drawable` is the current `DrawableSteps`. If garbage collection has deleted a file that
        `action` needs, it may be called again, as with `TableReader.read`.
        """
        result: T = self.handle.store_reader.read(self._with_drawable, action, arguments)
        return result

    def transformed(self, batch: Batch) -> Batch:
        """Apply the user's `transform`, if any.

        Call it outside `read`, on the thread that takes the batch. The user's function may then
        read the store, and sees each delivered batch once, in order.
        """
        return batch if self.transform is None else transformed(self.transform, batch)

    def include_next_obs(self) -> None:
        """Make "all columns" include `next_obs` in every view. Call it before the first draw.

        This is for an adapter whose table has no columns yet, so that it cannot name them.
        """
        self._includes_next_obs = True
        self._forget_batch_reader()

    def has_saved_priorities(self, name: str) -> bool:
        """Whether the store has priorities of this table under `name`."""
        return self.selector_state.has_saved(name)

    def load_saved_priorities(self, name: str) -> None:
        """Take over the priorities that are saved in the store under `name`, and write nothing."""
        self.read(lambda _: self.selector_state.load_saved(name))

    def start_saving_priorities(self, name: str, *, shared: bool) -> None:
        """Load the priorities that are saved under `name`, and save them there from now on.

        Call it before the first update, since it replaces the present priorities. With `shared`,
        training runs that save under the same name merge their updates.
        """
        self.read(lambda _: self.selector_state.start_saving(name, shared=shared))

    def priority_state(self) -> str:
        """Return the priorities alone, as text. It needs no lock, and no open store."""
        return str(self.require_priorities("A state").state(self.selector_state.randomness))

    def load_priority_state(self, state: str) -> None:
        """Take over a `priority_state` of these steps, whatever view and options its sampler had.

        With "", every step is as new. Saved priorities are replaced at the next update or flush.
        """
        picker, selector_state = self.require_priorities("A state"), self.selector_state
        if state:
            self.read(lambda _: picker.restore(state, selector_state.randomness))
        else:
            self.read(lambda _: selector_state.forget_priorities(1.0))

    def check_arguments(self) -> None:
        """Raise if the episode ids, the view, the columns or the selector do not suit the table."""
        handle = self.handle
        if self.episode_ids is not None:
            # Refuse only ids that never existed, and not those of evicted or deleted episodes.
            seen_limit = handle.read(lambda steps: steps.episode_id_limit)
            reserved_limit = handle.reader.state.next_episode_id
            unknown = handle.reader.never_issued(self.episode_ids, seen_limit, reserved_limit)
            if len(unknown):
                raise UnknownError(
                    f"Table {handle.name!r} has no episode with id {listed(unknown.tolist(), 5)}. "
                    "episodes()['id'] has the live ones."
                )
        handle.require_open()
        self._reader_for(handle.reader.schema)  # Making the reader checks the view and the columns.
        self.selector_state.new_codes(handle.reader.schema)  # Likewise for `where` and `Weighted`.
        if self.has_groups and (self.step_filter.where or grouping_column(self.selector)):
            raise UsageError(
                "`where`, and Weighted by a column, go by one step, which cannot speak for a group "
                'of episodes. Choose episodes with episodes=, or weigh them by "meta/KEY".'
            )
        if isinstance(self.selector, Prioritized):
            handle.check_capacity(handle.capacity, prioritized=True)

    def check_shares(self) -> None:
        """Make the check of a `Weighted` sampler's first draw now, in place of that draw."""
        if isinstance(picker := self.selector_state.picker, WeightedPicker):
            self.read(picker.check_first_draw)

    def refuse_large(self, count: int) -> None:
        """Raise if a batch of `count` drawn steps would read too many steps or bytes."""
        reader = self._batch_reader or self._reader_for(self.handle.reader.schema)
        if reader is not None:
            refuse_large_batch(count, reader.steps_per_draw, reader.bytes_per_draw)

    def require_steps(self, drawable: DrawableSteps) -> None:
        """Raise `EmptyError`, with the likely reason, unless there is a step to draw."""
        if drawable.total:
            return
        handle, picker = self.handle, self.selector_state.picker
        table = f"Table {handle.name!r} of {handle.location}"
        if live_count := drawable.steps.count:
            restriction = "" if self.episode_ids is None else " in the given episodes"
            groups = ""
            if isinstance(picker, WeightedPicker) and picker.has_shares:
                # `Weighted(shares=...)` draws only from the groups that have a share.
                restriction += " with a share"
                groups = f" {picker.describe_groups(drawable.steps)}"
            if step_filter := self.step_filter.describe():
                raise EmptyError(
                    f"{table} has {live_count:,} steps, but with {step_filter} there is none"
                    f"{restriction} that {self.view} can draw. Add such steps, or loosen the "
                    f"filter.{groups}"
                )
            needs = (
                "A transition needs its next observation, an unpadded or complete window its full "
                "length, and returns-to-go a finished episode."
            )
            if isinstance(self.view, Episodes):
                needs = "An episode must be finished, and have lost no step to eviction."
            if (episode_groups := self._groups) is not None:
                episode_groups.require_key(drawable.steps)
                needs += " So must all members of its group, and none may be left out."
            raise EmptyError(
                f"{table} has {live_count:,} steps, but none{restriction} that {self.view} can "
                f"draw. {needs}{groups}"
            )
        tables = handle.store_reader.log.index.tables
        filled_tables = [name for name, state in tables.items() if state.live]
        hint = f" These tables have steps: {listed(filled_tables)}." if filled_tables else ""
        raise EmptyError(f"{table} is empty. Add steps, or refresh() to see new ones.{hint}")

    def sample(self, drawable: DrawableSteps, count: int, beta: float | None) -> Batch:
        """Draw the sampler's next batch, for `Sampler.sample`."""
        if self._read_ahead is not None:  # This saves a call on the hot path.
            self.cancel_read_ahead()
        return self._draw(drawable, count, beta)

    def get(self, drawable: DrawableSteps, ids: Array, generator: Generator | None = None) -> Batch:
        """Return the batch for these step ids. Raises unless all of them are drawable.

        Goals are drawn with `generator`, or else with the sampler's own.
        """
        if self._batch_reader is None:  # The table has no columns, so this raises that it is empty.
            self.require_steps(drawable)
        if (groups := self._groups) is not None:
            ids = groups.leader_ids(drawable.steps, ids)
        slice_rows, timesteps, is_drawable = drawable.find(ids)
        if np.count_nonzero(is_drawable) < len(ids):  # Quicker than `all`.
            raise UnknownError(
                f"This sampler cannot draw step {listed(ids[~is_drawable].tolist(), 5)}: it was "
                "evicted, deleted or never added, or the view, `episodes`, `where`, `newest` or a "
                "share leaves it out. ids() has the drawable steps."
            )
        return self._read_given(drawable, slice_rows, timesteps, generator)

    def get_listed(
        self,
        drawable: DrawableSteps,
        steps: StepList,
        indexes: Array,
        generator: Generator | None,
        refill_generator: Callable[[], Generator] | None,
    ) -> Batch | None:
        """Like `get`, for those `steps` at `indexes` that are still drawable. None if none is.

        With `refill_generator`, uniform draws take the place of the steps that are gone.
        """
        slice_rows, timesteps = steps.locate(drawable, indexes)
        if refill_generator is not None and (missing := len(indexes) - len(timesteps)):
            self.require_steps(drawable)
            drawn = drawable.at_ranks(refill_generator().integers(drawable.total, size=missing))
            slice_rows, timesteps = joined_steps([(slice_rows, timesteps), drawn])
        if not len(timesteps):
            return None
        return self._read_given(drawable, slice_rows, timesteps, generator)

    def empty_batch(self, drawable: DrawableSteps) -> Batch:
        """Return a batch without rows, which shows the keys, shapes and dtypes.

        It does not use the sampler's generator, and is not counted in `stats()`.
        """
        batch = self.get(drawable, NO_INDEXES, np.random.default_rng(0))
        self.counts["batches"] -= 1
        return batch

    def draw_with(self, drawable: DrawableSteps, count: int, generator: Generator) -> Batch:
        """Draw a batch with `generator` in place of the sampler's own, as a loader's workers do.

        A `Weighted` sampler draws by its groups. Any other draws uniformly, with replacement.
        """
        self.require_steps(drawable)
        picker = self.selector_state.picker
        if isinstance(picker, WeightedPicker):
            slice_rows, timesteps = picker.draw_with(drawable, count, generator)
        else:
            ranks = generator.integers(drawable.total, size=count)
            slice_rows, timesteps = drawable.at_ranks(ranks)
        return self._read_batch(drawable, (slice_rows, timesteps, None), None, generator)

    def at_ranks(self, drawable: DrawableSteps, ranks: Array) -> Batch:
        """Return the batch for the drawable steps of these ranks. See `ids_at`."""
        slice_rows, timesteps = _steps_at(drawable, ranks)
        if self._batch_reader is None:  # The table has no columns, so this raises that it is empty.
            self.require_steps(drawable)
        return self._read_given(drawable, slice_rows, timesteps, None)

    def ids_at(self, drawable: DrawableSteps, ranks: Array) -> Array:
        """Return the ids of the drawable steps of these ranks: 0 is the oldest, -1 the newest."""
        return drawable.steps.step_ids(*_steps_at(drawable, ranks))

    def next_epoch_batch(
        self, drawable: DrawableSteps, epoch: Epoch, count: int, generator: Generator
    ) -> Batch | None:
        """Return the next batch of `epoch`, or None at its end. `generator` draws the goals."""
        self.refuse_large(min(count, epoch.remaining))
        cursor = epoch.cursor
        try:
            slice_rows, timesteps = epoch.take_drawable(drawable, count)
            if not len(timesteps):
                return None
            # Each step comes once, so there is no bias to correct: a beta of 0 gives weights of 1.
            return self._read_batch(drawable, (slice_rows, timesteps, None), 0, generator)
        except BaseException:
            epoch.cursor = cursor  # The next call then takes the same steps again.
            raise

    def update_priorities(self, drawable: DrawableSteps, ids: Array, priorities: Array) -> None:
        """Set these steps' priorities, and schedule a save if the priorities are named."""
        picker = self.require_priorities("update_priorities")
        saver = self.selector_state.saver
        if saver is not None:
            saver.check_before_change()
        given_count = len(ids)
        if (groups := self._groups) is not None:
            picker.check(drawable.steps, ids, priorities)
            ids, priorities = groups.shared_priorities(drawable.steps, ids, priorities)
        skipped = picker.update(drawable.steps, ids, priorities)
        self.counts["updated_priorities"] += given_count - skipped
        self.counts["skipped_updates"] += skipped
        if saver is not None:
            saver.changed()

    def check_update(self, drawable: DrawableSteps, ids: Array, priorities: Array) -> None:
        """Raise if `update_priorities` would refuse these arguments. It changes nothing."""
        self.require_priorities("update_priorities").check(drawable.steps, ids, priorities)

    def sample_undoably(
        self, drawable: DrawableSteps, count: int, beta: float | None, undos: list[Undo]
    ) -> Batch:
        """Like `sample`, but first append to `undos` a function that puts the steps back."""
        if self._read_ahead is not None:
            self.cancel_read_ahead()
        undo = self.selector_state.prepare_undo()
        undos.append(functools.partial(self.handle.store_reader.lock.run, undo))
        return self._draw(drawable, count, beta)

    def batches(self, count: int, prefetch: int) -> Endless:
        """Return the batches of `Sampler.batches`, before the user's `transform`."""
        self.require_open()
        prefetch = validation.whole("prefetch", prefetch, 0, MOST_PREFETCHED)
        self.refuse_large(count * (prefetch + 1))
        # The generator is a method of its own, so that the checks above raise at once.
        return self._endless_batches(count, prefetch)

    def _endless_batches(self, count: int, prefetch: int) -> Endless:
        # An abandoned iterator does not cancel its read-ahead: that needs the lock, and a finalizer
        # that waits for a lock can hang. The sampler's next draw cancels it instead.
        read_ahead = None
        while True:
            self.require_open()
            if prefetch:
                read_ahead = self._current_read_ahead(read_ahead, count)
            # `take` gives None if it was cancelled or got no thread; then the batch is drawn here.
            # No variable holds the batch, so its memory is freed as soon as the user drops it.
            yield (read_ahead.take(prefetch) if read_ahead else None) or self.read(
                self.sample, count, None
            )

    def _current_read_ahead(self, previous: ReadAhead | None, count: int) -> ReadAhead:
        """Return the `ReadAhead` from which an iterator takes its next batch of `count` steps.

        That is the iterator's `previous` one, unless it was cancelled, the table has been edited,
        or the process has forked. Then a new one takes the place of whichever is active.
        """
        store_reader = self.handle.store_reader
        overlay_columns = 0 if self.overlay is None else len(self.overlay.columns)
        edits = edit_state_of(store_reader.latest_point()[0], self.handle.name), overlay_columns
        is_current = previous is self._read_ahead and edits == self._edits_at_read_ahead
        if previous is not None and is_current and not previous.is_inherited:
            return previous

        def start() -> ReadAhead:
            self.cancel_read_ahead()
            self._edits_at_read_ahead = edits
            draw = functools.partial(self._with_drawable, self._draw, (count, None))
            # The lambda looks `selector_state` up at each call, because `release` replaces it.
            self._read_ahead = ReadAhead(
                store_reader, lambda: self.selector_state.prepare_undo(), draw
            )
            return self._read_ahead

        return store_reader.lock.read(start)

    def cancel_read_ahead(self) -> None:
        """Undo the draws of batches that were read ahead and not taken. It needs the lock."""
        if self._read_ahead is not None:
            self._read_ahead.cancel()
            self._read_ahead = None

    def release(self) -> None:
        """Save named priorities, close the sampler, and free its memory. It needs the lock."""
        if self.selector_state.saver is not None:
            self.selector_state.saver.close()
        self.is_closed = True
        if self._stop_ordering is not None:
            self._stop_ordering()
        self.cancel_read_ahead()
        self._reset(self.selector_state.randomness)

    def _reset(self, randomness: Randomness) -> None:
        """Give all that grows with the table a new, empty state."""
        # None until the table has columns.
        self._batch_reader: BatchReader | None = None
        self._binding: OverlayBinding | None = None
        if self.overlay is not None:
            self._binding = OverlayBinding(
                self.overlay, self.handle, self.view, self.selector, self.extras, self.step_filter
            )
        self.selector_state = SelectorState(
            self.handle,
            self.selector,
            randomness,
            self.episode_ids,
            self.step_filter,
            bounds_depend_on_meta=self.has_groups,
        )

    def _forget_batch_reader(self) -> None:
        """The next read makes it again, and with it the drawable steps."""
        self._batch_reader = None
        self.selector_state.picker.drawable = None

    @property
    def _groups(self) -> EpisodeGroups | None:
        """The groups of a view with `group_by`, once the table has columns."""
        return None if self._batch_reader is None else self._batch_reader.groups

    def _reader_for(self, schema: Schema | None) -> BatchReader | None:
        """Return the batch reader, made anew if the schema has changed. None without columns."""
        if schema is None or not schema.columns:
            return None
        if self._binding is not None:
            schema = self._binding.schema_for(schema)
        if self._batch_reader is None or self._batch_reader.schema is not schema:
            self.handle.refuse_items()
            view, columns, with_overlay = self.view, self.columns, None
            if columns is None and self._includes_next_obs:
                columns = list(schema.readable)
            if self._binding is not None:
                view, columns = self._binding.options_for(schema, columns)
                with_overlay = functools.partial(self._binding.steps_for, schema)
            self._batch_reader = BatchReader(
                schema,
                view,
                columns,
                self.extras,
                with_overlay=with_overlay,
                has_weights=isinstance(self.selector, Prioritized),
                episode_filter=self.selector_state.episode_filter,
            )
        return self._batch_reader

    def _plan_for(self, schema: Schema) -> ViewPlan | None:
        reader = self._reader_for(schema)
        return None if reader is None else reader.plan

    def _with_drawable(self, action: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        """Bring the drawable steps up to date, and call `action` with them. It needs the lock."""
        self.require_open()
        if self._binding is not None and self._binding.is_outdated():
            self.selector_state.picker.drawable = None  # So the view is bound again.
        return action(self.selector_state.current(self._plan_for), *arguments)

    def _draw(self, drawable: DrawableSteps, count: int, beta: float | None) -> Batch:
        """Pick `count` steps with the selector, and read their batch."""
        self.require_steps(drawable)
        self.refuse_large(count)
        picker = self.selector_state.picker
        bookmark = picker.bookmark()
        try:
            picked = picker.draw(drawable, count, self.selector_state.randomness)
            return self._read_batch(drawable, picked, beta)
        except BaseException:
            # The user never gets these steps, so a shuffled epoch must not count them as taken.
            picker.rewind(bookmark)
            raise

    def _read_given(
        self,
        drawable: DrawableSteps,
        slice_rows: Array,
        timesteps: Array,
        generator: Generator | None,
    ) -> Batch:
        """Read the batch for drawable steps that the caller has chosen."""
        reader = self._batch_reader
        if generator is None and reader is not None and reader.goals is not None:
            # Reading ahead has moved the sampler's generator on, and the goals must not see that.
            self.cancel_read_ahead()
        self.refuse_large(len(timesteps))
        return self._read_batch(drawable, (slice_rows, timesteps, None), None, generator)

    def _read_batch(
        self,
        drawable: DrawableSteps,
        picked: PickedSteps,
        beta: float | None,
        generator: Generator | None = None,
    ) -> Batch:
        """Read the view's keys for the picked steps, and add goals and importance weights.

        A `beta` of None means the selector's, and a `generator` of None the sampler's.
        """
        steps, reader = drawable.steps, self._batch_reader
        slice_rows, timesteps, positions = picked
        if reader is None:
            raise LookupError("a table without a schema has nothing to read")
        # If a file has been deleted, retry only the read, so that the same steps are returned.
        retrying = self.handle.reader.retry_at_this_version
        groups = reader.groups
        if groups is None:
            batch = retrying(reader.read, steps, slice_rows, timesteps)
        else:
            member_slices, group_numbers = groups.members_of(steps, slice_rows)
            batch = retrying(reader.read, steps, member_slices, np.zeros_like(member_slices))
            batch[GROUPS] = group_numbers
        if (goals := reader.goals) is not None:
            generator = generator or self.selector_state.randomness.generator
            chances = goals.chances(generator, len(timesteps))
            batch |= retrying(goals.read, drawable, slice_rows, timesteps, chances)
        if (priorities := self.selector_state.priorities) is not None:
            if positions is None:
                positions = steps.positions_of(slice_rows, timesteps)
            weights = priorities.weights(positions, beta).astype(np.float32)
            batch[WEIGHTS] = weights if groups is None else weights.take(batch[GROUPS])
        self.counts["batches"] += 1
        return batch


def _steps_at(drawable: DrawableSteps, ranks: Array) -> tuple[Array, Array]:
    """Return the slice rows and timesteps at a user's ranks, which may count from the end."""
    out_of_range = ranks[(ranks < -drawable.total) | (ranks >= drawable.total)]
    if len(out_of_range):
        raise IndexError(f"{drawable.total:,} steps can be drawn, got the index {out_of_range[0]}.")
    return drawable.at_ranks(ranks % max(drawable.total, 1))
