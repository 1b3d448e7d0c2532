"""The sampler that users hold."""

import functools
import secrets
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from diskreplay import _options
from diskreplay._arrays import NO_INDEXES, Array, spread
from diskreplay._gate import at_safe_point, reading
from diskreplay.errors import CorruptionError, EmptyError, UnknownError, UsageError, WrongTypeError
from diskreplay.read.catalog import Catalog
from diskreplay.read.selection import column_names
from diskreplay.sampling import limits, resuming
from diskreplay.sampling.batches import WEIGHTS, BatchReader
from diskreplay.sampling.drawable import Drawable
from diskreplay.sampling.engine import Engine
from diskreplay.sampling.epoch import Epoch
from diskreplay.sampling.priorities import PrioritizedDraws
from diskreplay.sampling.randomness import EPOCH_CALLS, Randomness
from diskreplay.sampling.read_ahead import ReadAhead
from diskreplay.sampling.selectors import Prioritized, Selector, Shuffled, Uniform
from diskreplay.sampling.transitions import Transitions
from diskreplay.sampling.view import View
from diskreplay.sampling.windows import Windows
from diskreplay.store.store import Store, require_store


class _Recipe(NamedTuple):
    """The checked arguments, which are all that a copy is made from."""

    store: Store
    view: Transitions | Windows
    selector: Selector
    columns: list[str] | None
    episode_ids: Array | None
    randomness: Randomness
    has_seed: bool


class Sampler:
    """Draws batches from one table, and follows what its handle adds, evicts and takes up.

    It is safe to share between threads. A copy, made by a fork or by pickle, draws its own
    reproducible stream; a copy of a prioritized sampler would miss updates, and raises.

    Args:
        store: The table to draw from.
        view: What is read around a drawn step: `Transitions` or `Windows`.
        selector: Which steps are drawn: `Uniform`, `Prioritized` or `Shuffled`.
        columns: Read only these. `next_obs` goes with `obs` in transitions, and `episode_ids`
            comes when it is named.
        episodes: Draw only from the episodes with these ids.
        seed: At one version of the store, the same arguments and seed give the same batches.
    """

    def __init__(
        self,
        store: Store,
        view: Transitions | Windows = Transitions(),
        selector: Uniform | Prioritized | Shuffled = Uniform(),
        *,
        columns: Iterable[str] | None = None,
        episodes: Any = None,
        seed: int | None = None,
    ) -> None:
        require_store(store)
        _options.instance("view", view, View, "Transitions(...) or Windows(...)")
        _options.instance("selector", selector, Selector, "Uniform(), Prioritized() or Shuffled()")
        if seed is None and isinstance(selector, Shuffled) and selector.world_size > 1:
            raise UsageError("Ranks are disjoint only with a common seed. Pass seed= to each.")
        randomness = Randomness(secrets.randbits(128) if seed is None else _options.seed(seed))
        allowed = None if episodes is None else np.unique(_options.id_array("episodes", episodes))
        names, has_seed = column_names(columns), seed is not None
        self.__setstate__(_Recipe(store, view, selector, names, allowed, randomness, has_seed))
        self._check_arguments()
        self._engine.start_saving()
        if (saver := self._engine.saver) is not None:
            store._keep_saved(saver)
        self._gate.read(self._sync)

    def __getstate__(self) -> _Recipe:
        self._require_open()
        return self._recipe._replace(randomness=self._engine.randomness)

    def __setstate__(self, recipe: _Recipe) -> None:
        self._recipe = recipe
        self._store, self._view, self._selector = recipe.store, recipe.view, recipe.selector
        self._session, self._table = self._store._session, self._store._table
        self._gate = self._session.gate
        self._build()
        self._counts = dict.fromkeys(["batches", "updated_priorities", "skipped_updates"], 0)
        self._ahead: ReadAhead | None = None
        self._closed = False

    @reading
    def sample(self, n: int, *, beta: float | None = None) -> dict[str, Any]:
        """Draw `n` steps: a dict of fresh arrays, with the steps' `ids`.

        `beta` overrides that of a `Prioritized` selector.
        """
        if type(n) is not int or not 0 < n <= limits.MOST_BATCH_STEPS:
            n = limits.batch_size("n", n)
        if beta is not None:
            self._require_priorities("beta")
            beta = _options.real("beta", beta)
        if self._ahead is not None:
            self._recall()
        return self._sample(n, beta)

    def batches(self, n: int, *, prefetch: int = 2) -> Generator[dict[str, Any], None, None]:
        """Endless batches of `n` steps, of which a thread reads `prefetch` ahead.

        A batch does not reflect the adds and updates of the `prefetch` rounds before it, but timing
        never changes it. Batches that were read and not taken are put back before `sample`,
        `state_dict` or another iterator's turn, so none is skipped.
        """
        self._require_open()
        n = limits.batch_size("n", n)
        prefetch = _options.whole("prefetch", prefetch, 0, limits.MOST_PREFETCHED)
        self._gate.read(self._batches.refuse_large, n * (prefetch + 1))
        return self._batches_of(n, prefetch)

    @reading
    def get(self, ids: Any) -> dict[str, Any]:
        """The batch for the given drawable steps."""
        ids = _options.id_array("ids", ids)
        while (drawable := self._sync()) is not None:
            which, t, is_drawable = drawable.find(ids)
            if not is_drawable.all():
                steps = _options.listed(ids[~is_drawable].tolist(), 5)
                raise UnknownError(
                    f"This sampler cannot draw step {steps}: it was evicted, deleted or never "
                    "added, or the view or `episodes` leaves it out. ids() has the drawable steps."
                )
            if (batch := self._read(drawable, which, t)) is not None:
                return batch
        raise self._empty()

    @reading
    def ids(self) -> Array:
        """The ids of all drawable steps, oldest first."""
        drawable = self._sync()
        if drawable is None or not drawable.total:
            return NO_INDEXES.copy()
        return spread(*drawable.id_runs(), drawable.stride)

    @reading
    def epoch(self, batch_size: int) -> Iterator[dict[str, Any]]:
        """Every step that is drawable now, once, in a new random order at each call.

        The last batch may be short. A step that is evicted before its turn is skipped. With
        `Shuffled`, a rank gets only its share; with `Prioritized`, all `weights` are 1.
        """
        batch_size = _options.whole("batch_size", batch_size, 1)
        share = self._selector if isinstance(self._selector, Shuffled) else Shuffled()
        drawable, randomness = self._sync(), self._engine.randomness
        if drawable is None or not drawable.total:
            raise self._empty()
        generator = randomness.generator_for(EPOCH_CALLS, randomness.epoch_calls)
        randomness.epoch_calls += 1
        runs, stride = drawable.id_runs(), drawable.stride
        epoch = Epoch(runs, stride, generator, cursor=share.rank, step=share.world_size)
        return iter(lambda: self._next_of(epoch, batch_size), None)

    @reading
    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set the priorities of steps: arrays, lists or tensors of shape `(n,)` or `(n, 1)`.

        The last of a repeated id wins. An evicted or deleted id is skipped, and counted in
        `stats()`. A NaN, infinite or negative value refuses the whole call.
        """
        draws = self._require_priorities("update_priorities")
        ids, values = _options.id_array("ids", ids), _options.real_array("priorities", priorities)
        if len(ids) != len(values):
            raise UsageError(f"Got {len(ids)} ids, but {len(values)} priorities. Pass one an id.")
        drawable, saver = self._sync(), self._engine.saver
        if saver is not None:
            saver.check_before_change()
        skipped = draws.update(drawable.catalog if drawable else Catalog(), ids, values)
        self._counts["updated_priorities"] += len(ids) - skipped
        self._counts["skipped_updates"] += skipped
        if saver is not None:
            saver.changed()

    @reading
    def state_dict(self) -> dict[str, Any]:
        """What resumes this stream of batches, priorities included, as a JSON dict."""
        self._sync()
        self._recall()
        return resuming.state_of(self._engine, self._view)

    @reading
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()` of a sampler with the same view and kind of selector."""
        self._sync()
        self._recall()
        if self._engine.saver is not None:
            self._engine.saver.check_before_change()
        resuming.restore(self._engine, self._view, state)

    def stats(self) -> dict[str, int]:
        """The `drawable` steps, and counts of what this sampler has done.

        `skipped_updates` counts the priorities that came for steps which were no longer live.
        """
        return {"drawable": len(self), **self._counts}

    def flush(self) -> None:
        """Save named priorities. On return they survive a power loss.

        It may be called from a signal handler, whatever call that interrupts.
        """
        self._require_open()
        if self._engine.saver is not None:
            self._engine.saver.flush()

    def close(self) -> None:
        """Save named priorities, and end this sampler. The store stays open."""
        if self._gate.is_held_here():  # The call that a signal handler interrupts must end first.
            if not self._closed:
                self.flush()
            at_safe_point(self.close)
            return
        if self._engine.saver is not None:
            self._engine.saver.finish()
        self._gate.run(self._release)

    @reading
    def __len__(self) -> int:
        drawable = self._sync()
        return 0 if drawable is None else drawable.total

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<diskreplay.Sampler of {self._store.path!r}, {self._view}, {self._selector}>"

    def _sync(self) -> Drawable | None:
        self._require_open()
        return self._engine.sync()

    def _build(self) -> None:
        recipe, weighted = self._recipe, isinstance(self._selector, Prioritized)
        self._batches = BatchReader(self._table, self._view, recipe.columns, weighted=weighted)
        self._engine = Engine(
            self._table, self._selector, self._batches.bind, recipe.randomness, recipe.episode_ids
        )

    def _release(self) -> None:
        if self._engine.saver is not None:
            self._engine.saver.close()
        self._closed = True
        self._recall()
        self._build()  # Anew, which lets go of the priorities and all else that has grown.

    def _sample(self, n: int, beta: float | None = None) -> dict[str, Any]:
        while (drawable := self._sync()) is not None and drawable.total:
            self._batches.refuse_large(n)
            draws = self._engine.draws
            place = draws.place()
            try:
                which, t = draws.draw(drawable, n, self._engine.randomness)
                if (batch := self._read(drawable, which, t, beta)) is not None:
                    return batch
            except BaseException:  # Or a shuffled epoch would skip those steps.
                draws.go_back_to(place)
                raise
            draws.go_back_to(place)
        raise self._empty()

    def _batches_of(self, n: int, prefetch: int) -> Generator[dict[str, Any], None, None]:
        ahead = None
        # The next draw recalls what is left over: a finalizer that waited for the gate could hang.
        while True:
            self._require_open()
            if prefetch and (ahead is None or self._ahead is not ahead or ahead.is_inherited):
                ahead = self._start_reading_ahead(n)
            # Without a thread to read ahead, the batches are drawn here.
            yield (ahead.take(prefetch) if ahead else None) or self.sample(n)

    @reading
    def _start_reading_ahead(self, n: int) -> ReadAhead:
        self._recall()
        self._ahead = ReadAhead(
            self._gate, lambda: self._engine.checkpoint(), lambda: self._sample(n)
        )
        return self._ahead

    @reading
    def _checkpoint(self) -> Callable[[], None]:
        """A way to put back the draws that follow."""
        self._sync()
        self._recall()
        return functools.partial(self._gate.run, self._engine.checkpoint())

    @reading
    def _check_update(self, ids: Array, priorities: Array) -> None:
        draws = self._require_priorities("update_priorities")
        drawable = self._sync()
        draws.check(drawable.catalog if drawable else Catalog(), ids, priorities)

    @reading
    def _get_drawable(self, ids: Array) -> dict[str, Any] | None:
        """The batch for those of these steps that can still be drawn, if any."""
        while (drawable := self._sync()) is not None:
            which, t, is_drawable = drawable.find(ids)
            if not is_drawable.any():
                break
            if (batch := self._read(drawable, which[is_drawable], t[is_drawable])) is not None:
                return batch
        return None

    def _recall(self) -> None:
        if self._ahead is not None:
            self._ahead.recall()
            self._ahead = None

    def _read(
        self, drawable: Drawable, which: Array, t: Array, beta: float | None = None
    ) -> dict[str, Any] | None:
        """None if files were collected, and the handle has moved to a newer version."""
        try:
            batch = self._batches.read(drawable.catalog, which, t)
        except CorruptionError as error:
            self._session.recover(error)
            has_stayed = self._table.version == self._session.log.index.version
            return self._read(drawable, which, t, beta) if has_stayed else None
        if (priorities := self._engine.priorities) is not None:
            weights = priorities.weights(drawable.catalog, which, t, beta)
            batch[WEIGHTS] = weights.astype(np.float32)
        self._counts["batches"] += 1
        return batch

    @reading
    def _next_of(self, epoch: Epoch, count: int) -> dict[str, Any] | None:
        while (drawable := self._sync()) is not None:
            self._batches.refuse_large(min(count, epoch.left))
            cursor = epoch.cursor
            try:
                which, t = epoch.take_drawable(drawable, count)
                if not len(t):
                    break
                if (batch := self._read(drawable, which, t, beta=0)) is not None:
                    return batch
            except BaseException:
                epoch.go_back_to(cursor)
                raise
            epoch.go_back_to(cursor)
        return None

    @reading
    def _check_arguments(self) -> None:
        self._store._require_open()
        self._refuse_unknown_episodes()
        self._batches.bind()
        if isinstance(self._selector, Prioritized):
            self._table.check_capacity(self._table.capacity, prioritized=True)

    def _refuse_unknown_episodes(self) -> None:
        if self._recipe.episode_ids is None:
            return
        table = self._table
        seen = table.sync().episode_ids
        if len(
            unknown := table.never_given(
                self._recipe.episode_ids, seen, table.state.next_episode_id
            )
        ):
            raise UnknownError(
                f"Table {table.name!r} has no episode with id "
                f"{_options.listed(unknown.tolist(), 5)}. episodes()['id'] has the live ones."
            )

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError("This sampler is closed. Make a new one.")
        self._store._require_open()

    def _require_priorities(self, what: str) -> PrioritizedDraws:
        if self._engine.priorities is None:
            raise WrongTypeError(
                f"{what} needs a Prioritized selector, and this sampler has {self._selector}."
            )
        return self._engine.priorities

    def _empty(self) -> EmptyError:
        table, index = self._table, self._session.log.index
        where = f"Table {table.name!r} of {self._store.path}"
        if live := table.live_steps():
            among = "" if self._recipe.episode_ids is None else " in the given episodes"
            return EmptyError(
                f"{where} has {live:,} steps, but none{among} that {self._view} can draw. A "
                "transition needs its next observation, an unpadded window its full length, and "
                "returns-to-go a finished episode."
            )
        others = [name for name, state in index.tables.items() if state.live]
        hint = f" These tables have steps: {_options.listed(others)}." if others else ""
        return EmptyError(f"{where} is empty. Add steps, or refresh() to see new ones.{hint}")
