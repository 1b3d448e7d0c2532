"""The public `Sampler`. It checks the user's arguments, and leaves the work to its `Batcher`."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from diskreplay._runtime.locks import at_safe_point
from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import UsageError, WrongTypeError
from diskreplay.kernels import spread
from diskreplay.read.column_selection import column_names
from diskreplay.read.drawable import DrawableSteps
from diskreplay.sampling import batch_limits, polling, rate_limiter, sampler_state
from diskreplay.sampling.batch_reader import View, added_keys
from diskreplay.sampling.batcher import Batcher
from diskreplay.sampling.episodes import Episodes
from diskreplay.sampling.epoch import Epoch
from diskreplay.sampling.overlay.overlay import Overlay, checked_overlay, values_of
from diskreplay.sampling.randomness import EPOCH_CALLS, Randomness
from diskreplay.sampling.rank_shares import RankShare
from diskreplay.sampling.selectors import Prioritized, Selector, Shuffled, Uniform, Weighted
from diskreplay.sampling.step_filter import StepFilter
from diskreplay.sampling.step_list import StepList
from diskreplay.sampling.transform import checked_transform
from diskreplay.sampling.transitions import Transitions
from diskreplay.sampling.windows import Windows
from diskreplay.store.store import Store, handle_of


class _SamplerArguments(NamedTuple):
    """A sampler's checked arguments. A pickled sampler holds only these."""

    store: Store
    view: View
    selector: Selector
    columns: list[str] | None
    episode_ids: Array | None
    randomness: Randomness
    has_seed: bool
    extras: tuple[str, ...]
    step_filter: StepFilter
    transform: Callable[[dict[str, Any]], Any] | None
    overlay: Overlay | None


class Sampler:
    """Draws batches from one table, and follows what its handle adds, evicts and refreshes.

    It is safe to share between threads. A copy, made by a fork or by pickle, draws its own
    reproducible stream; a copy of a prioritized sampler would miss updates, and raises.

    Args:
        store: The table to draw from.
        view: What is read around a drawn step: `Transitions`, `Windows` or `Episodes`.
        selector: Which steps are drawn: `Uniform`, `Prioritized`, `Shuffled` or `Weighted`.
        columns: Read only these, or parts of them such as "obs/state". `next_obs` goes with `obs`
            in transitions, and `episode_ids` comes when it is named.
        episodes: Draw only from the episodes with these ids.
        extras: More keys. "meta/task" gives `batch["meta"]["task"]` for each step's episode.
            Transitions have "timesteps", "returns_to_go", "spans" and "next_actions", windows
            "step_ids" and "masks", and episodes "step_ids".
        seed: At one version of the store, the same arguments and seed give the same batches.
        where: Draw only the steps at which this boolean column is true. Or a dict such as
            `{"source": [1, 2]}`, which gives columns of integers, booleans or text a value or a
            list; all entries must hold. The view still reads all steps around a drawn one.
        newest: Draw only among this many of the table's live steps: those that eviction would take
            last. They are counted before the view, `episodes` and `where` leave any out.
        transform: Each batch becomes `transform(batch)`, in the thread that takes it. It must
            return a dict with the same number of rows and the same `ids`.
        overlay: Its names are read like columns, from the first update of each on. `where`,
            `Weighted` and returns-to-go cannot go by them.
    """

    def __init__(
        self,
        store: Store,
        view: Transitions | Windows | Episodes = Transitions(),
        selector: Uniform | Prioritized | Shuffled | Weighted = Uniform(),
        *,
        columns: Iterable[str] | None = None,
        episodes: Any = None,
        extras: Iterable[str] = (),
        seed: int | None = None,
        where: str | Mapping[str, Any] | None = None,
        newest: int | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        overlay: Overlay | None = None,
    ) -> None:
        handle_of(store)  # This raises unless `store` is a `Store`.
        validation.instance("view", view, View, "Transitions(...), Windows(...) or Episodes(...)")
        validation.instance(
            "selector", selector, Selector, "Uniform(), Prioritized(), Shuffled() or Weighted(...)"
        )
        if seed is None and isinstance(selector, Shuffled) and selector.world_size > 1:
            raise UsageError("Ranks are disjoint only with a common seed. Pass seed= to each.")
        randomness = Randomness.from_seed(seed)
        episode_ids = None
        if episodes is not None:
            episode_ids = np.unique(validation.id_array("episodes", episodes))
        arguments = _SamplerArguments(
            store=store,
            view=view,
            selector=selector,
            columns=column_names(columns),
            episode_ids=episode_ids,
            randomness=randomness,
            has_seed=seed is not None,
            extras=tuple(column_names(extras, "extras") or ()),
            step_filter=StepFilter.checked(where, newest),
            transform=checked_transform(transform),
            overlay=checked_overlay(overlay, store),
        )
        # This raises for unknown extras, even while the table has no columns to bind the view to.
        added_keys(view, arguments.extras, has_weights=isinstance(selector, Prioritized))
        self._set_up(arguments)
        self._batcher.check_arguments()
        self._batcher.selector_state.start_saving()
        len(self)  # This loads the table's catalog and the priorities now, not at the first draw.

    def __getstate__(self) -> _SamplerArguments:
        self._batcher.require_open()
        # `load_state_dict` may have replaced the random streams since the sampler was made.
        return self._arguments._replace(randomness=self._batcher.selector_state.randomness)

    def __setstate__(self, arguments: _SamplerArguments) -> None:
        self._set_up(arguments)

    def _set_up(self, arguments: _SamplerArguments) -> None:
        self._arguments = arguments
        self._batcher = Batcher(
            handle_of(arguments.store),
            arguments.view,
            arguments.selector,
            arguments.columns,
            arguments.episode_ids,
            arguments.randomness,
            arguments.has_seed,
            arguments.extras,
            arguments.step_filter,
            arguments.transform,
            None if arguments.overlay is None else values_of(arguments.overlay),
        )

    def sample(self, n: int, *, beta: float | None = None) -> dict[str, Any]:
        """Draw `n` steps: a dict of fresh arrays, with the steps' `ids`.

        `beta` overrides that of a `Prioritized` selector.
        """
        # The usual argument skips the call to the full check.
        if type(n) is not int or not 0 < n <= batch_limits.MOST_BATCH_STEPS:
            n = batch_limits.batch_size("n", n)
        if beta is not None:
            self._batcher.require_priorities("beta")
            beta = validation.real("beta", beta)
        return self._batcher.transformed(self._batcher.read(self._batcher.sample, n, beta))

    def batches(self, n: int, *, prefetch: int = 2) -> Generator[dict[str, Any], None, None]:
        """Endless batches of `n` steps, of which `prefetch` are read ahead.

        A thread reads them, unless draws take less time than a thread would.

        A batch is drawn from the steps and priorities of `prefetch` rounds before, and timing never
        changes it. Batches that were read and not taken are put back before `sample`, `state_dict`
        or another iterator's turn, so none is skipped. They are also put back once the handle has
        seen a deletion, a relabelling, new meta, a resize or a restore. Adds put none back, so a
        batch may hold steps that have been evicted since it was drawn.
        """
        batcher = self._batcher
        batches = batcher.batches(batch_limits.batch_size("n", n), prefetch)
        if batcher.transform is None:
            return batches
        # No variable holds a batch, so its memory is freed as soon as the user drops it.
        return (batcher.transformed(next(batches)) for _ in itertools.count())

    def get(self, ids: Any) -> dict[str, Any]:
        """The batch for the given drawable steps. Goals are drawn anew."""
        batcher = self._batcher
        return batcher.transformed(batcher.read(batcher.get, validation.id_array("ids", ids)))

    def wait(self, steps: int, timeout: float | None = None) -> None:
        """Return once that many steps can be drawn, or raise `TimeoutError` after some seconds.

        It moves the handle to the newest version, as `refresh` does. Collectors that a
        `RateLimiter` holds back for this learner may go on until there are enough.
        """
        steps = validation.whole("steps", steps)
        seconds = polling.checked_timeout(timeout)
        handle, newest = self._batcher.handle, self._arguments.step_filter.newest
        if newest is not None and steps > newest:
            raise UsageError(
                f"A sampler with newest={newest} never has {steps:,} steps. Wait for fewer, or "
                "raise newest."
            )
        turnover = polling.TurnoverWatch()

        def has_enough() -> bool:
            capacity = handle.capacity
            if capacity is not None and steps > capacity:
                raise UsageError(f"A table of capacity {capacity:,} never has {steps:,} steps.")
            drawable_count = len(self)
            if drawable_count >= steps:
                return True
            # A sampler that draws from only some steps may still be waiting for those.
            draws_from_all = not self._batcher.selector_state.leaves_steps_out
            if capacity and draws_from_all and turnover.is_complete(handle):
                limit, span = "the capacity", f"{capacity:,}"
                if newest is not None and newest < capacity:
                    limit, span = "newest", f"{newest:,} newest"
                raise UsageError(
                    f"All steps of the full table {handle.name!r} have been replaced, and still "
                    f"{self._batcher.view} can draw only {drawable_count:,} of its {span}. "
                    f"Wait for fewer than {steps:,}, or raise {limit}."
                )
            rate_limiter.unblock_collectors(handle)
            return False

        def describe_timeout() -> str:
            return f"only {len(self):,} of {steps:,} steps can be drawn."

        polling.wait_until(handle, has_enough, seconds, describe_timeout)

    def ids(self) -> Array:
        """The ids of all drawable steps, oldest first."""

        def all_ids(drawable: DrawableSteps) -> Array:
            first_ids, counts = drawable.id_ranges()
            return spread(first_ids, counts, drawable.stride)

        return self._batcher.read(all_ids)

    def epoch(self, batch_size: int) -> Iterator[dict[str, Any]]:
        """Every step that is drawable now, once, in a new random order at each call.

        The last batch may be short. A step that is evicted before its turn is skipped. With
        `Shuffled`, a rank gets only its share; with `Prioritized`, all `weights` are 1.
        """
        batcher = self._batcher
        batch_size = validation.whole("batch_size", batch_size, 1)
        # Other selectors get the whole epoch, as the only rank of the default `Shuffled()` does.
        shuffled = batcher.selector if isinstance(batcher.selector, Shuffled) else Shuffled()

        def start_epoch(drawable: DrawableSteps) -> tuple[Epoch, np.random.Generator]:
            batcher.require_steps(drawable)
            randomness = batcher.selector_state.randomness
            generator = randomness.generator_for(EPOCH_CALLS, randomness.epoch_calls)
            randomness.epoch_calls += 1
            share = RankShare.of(shuffled.rank, shuffled.world_size, randomness.seed)
            epoch = Epoch(StepList.of(drawable), generator, share)
            goal_generator = np.random.default_rng([int(generator.integers(2**63)), share.rank])
            return epoch, goal_generator

        epoch, goal_generator = batcher.read(start_epoch)

        def next_batch() -> dict[str, Any] | None:
            cursor = epoch.cursor
            batch = batcher.read(batcher.next_epoch_batch, epoch, batch_size, goal_generator)
            try:
                return batch and batcher.transformed(batch)
            except BaseException:
                epoch.cursor = cursor  # The next call then takes the same steps again.
                raise

        # Unlike a generator, this iterator can go on after one of its batches has raised.
        return iter(next_batch, None)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set the priorities of steps: arrays, lists or tensors of shape `(n,)` or `(n, 1)`.

        The last of a repeated id wins. An evicted or deleted id is skipped, and counted in
        `stats()`. A NaN, infinite or negative value refuses the whole call.
        """
        self._batcher.require_priorities("update_priorities")
        ids, values = checked_update(ids, priorities)
        self._batcher.read(self._batcher.update_priorities, ids, values)

    def state_dict(self) -> dict[str, Any]:
        """What resumes this stream of batches, priorities included, as a JSON dict.

        It also holds how far a `BatchDataset` over this sampler has come.
        """
        batcher = self._batcher
        if batcher.is_prioritized and batcher.handle.session.writer is not None:
            # Draws by priority depend on the order of the steps. A resumed sampler sees them in
            # the order in which they were stored, so put the unflushed steps in that order now.
            batcher.handle.writer().regroup()

        def build_state(drawable: DrawableSteps) -> dict[str, Any]:
            batcher.cancel_read_ahead()
            return sampler_state.state_of(batcher.selector_state, batcher.view)

        return batcher.read(build_state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()` of a sampler with the same view and kind of selector.

        Named priorities on disk stay as they are until the next `update_priorities` or `flush`.
        """
        batcher = self._batcher

        def load(drawable: DrawableSteps) -> None:
            batcher.cancel_read_ahead()
            if batcher.selector_state.saver is not None:
                # This raises if a background save has failed, or the saver is closed.
                batcher.selector_state.saver.check_before_change()
            sampler_state.restore(batcher.selector_state, batcher.view, state)

        batcher.read(load)
        len(self)  # Steps that the state lacks get their priorities now, not at the next draw.

    def stats(self) -> dict[str, int]:
        """The `drawable` steps, and counts of what this sampler has done.

        `skipped_updates` counts the priorities that came for steps which were no longer live.
        """
        return {"drawable": len(self), **self._batcher.counts}

    def flush(self) -> None:
        """Save named priorities. On return they survive a power loss.

        It may be called from a signal handler, whatever call that interrupts.
        """
        self._batcher.require_open()
        if (saver := self._batcher.selector_state.saver) is not None:
            saver.make_loaded_state_due()  # Priorities from `load_state_dict` are saved too.
            saver.flush()

    def close(self) -> None:
        """Save named priorities, and end this sampler. The store stays open."""
        batcher = self._batcher
        if batcher.handle.session.is_in_a_call():
            # A signal handler has interrupted another call. Save now, and close when that ends.
            if not batcher.is_closed and batcher.selector_state.saver is not None:
                batcher.selector_state.saver.flush()
            at_safe_point(self.close)
            return
        if batcher.selector_state.saver is not None:
            batcher.selector_state.saver.finish()
        batcher.handle.store_reader.lock.run(batcher.release)

    def __len__(self) -> int:
        return int(self._batcher.read(lambda drawable: drawable.total))

    def __enter__(self) -> Self:
        self._batcher.require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        store, view, selector, *_ = self._arguments
        parts = repr(store.path), str(view), str(selector), self._arguments.step_filter.describe()
        return f"<diskreplay.Sampler of {', '.join(filter(None, parts))}>"


def checked_update(ids: Any, priorities: Any) -> tuple[Array, Array]:
    """Check the arguments of `update_priorities`, and return them as flat arrays of one length."""
    ids = validation.id_array("ids", ids)
    values = validation.real_array("priorities", priorities)
    if len(ids) != len(values):
        raise UsageError(
            f"Got {len(ids)} ids, but {len(values)} priorities. Pass one priority per id."
        )
    return ids, values


def batcher_of(sampler: object, name: str = "sampler") -> Batcher:
    """Return a sampler's `Batcher`. Raises unless the user's argument `name` is a `Sampler`."""
    if not isinstance(sampler, Sampler):
        raise WrongTypeError(f"{name} must be a Sampler, got {sampler!r:.80}.")
    return sampler._batcher  # noqa: SLF001
