"""`Mixture`."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._runtime.locks import SignalSafeLock, reading
from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import EmptyError, SchemaError, UnknownError, UsageError
from diskreplay.offline.mixture_joining import bytes_per_step, joined, with_length
from diskreplay.sampling.batch_limits import MOST_PREFETCHED, batch_size, refuse_large_batch
from diskreplay.sampling.batch_reader import IDS, WEIGHTS, added_keys
from diskreplay.sampling.batcher import Batcher
from diskreplay.sampling.episodes import GROUPS, KEYS_BY_STEP, Episodes
from diskreplay.sampling.overlay.values import id_array_of_any_shape
from diskreplay.sampling.read_ahead import Batch
from diskreplay.sampling.sampler import Sampler, batcher_of, checked_update
from diskreplay.sampling.transform import with_arrays
from diskreplay.segment.schema import check_priorities
from diskreplay.segment.schema_changes import generation_of
from diskreplay.store.handle import Handle

_SOURCES = "sources"
# Given a source and a count, draws that many steps, without the sampler's `transform`.
_Draw = Callable[[int, int], Batch]


class Mixture:
    """Batches with a fixed share from each sampler, such as half offline and half online.

    Rows come in the order of the samplers, and `sources` says whose each is. `ids`, and the extra
    `step_ids`, are the mixture's own: a step's id times the number of samplers, plus its source.
    If any sampler is prioritized, the rows of the others get `weights` of 1.
    Whole episodes are padded to the longest of all sources, and no two share a number in `groups`
    unless they were drawn as one group.

    Args:
        samplers: Their batches need the same keys and shapes, after each one's `columns` and
            `transform`. Dtypes that may mean other scales, such as uint8 and float32, are refused,
            except in rewards and meta. Others, such as float32 and float64, give the wider one in
            every batch.
        shares: Relative sizes, by default equal. Where they do not divide a batch, the odd rows
            take turns.
    """

    def __init__(self, samplers: Sequence[Sampler], shares: Sequence[float] | None = None) -> None:
        validation.instance("samplers", samplers, Iterable, "a list of samplers")
        self._samplers = list(samplers)
        for sampler in self._samplers:
            batcher_of(sampler, "Each of samplers")
        sizes = validation.real_array(
            "shares", [1] * len(self._samplers) if shares is None else shares
        )
        check_priorities("shares", sizes)
        if len(sizes) != len(self._samplers) or not sizes.any():
            raise UsageError(
                f"Each of the {len(self._samplers)} samplers needs a share, got {shares}."
            )
        self._shares = sizes / sizes.sum()
        self._owed = np.zeros(len(sizes))
        self._split = _Split(self._shares, 1)
        # Keeps other threads and `flush_on`'s handlers from between the samplers' calls.
        self._lock = SignalSafeLock()
        self._inspect_samplers()

    def __getstate__(self) -> dict[str, Any]:
        # The copies of the samplers have batchers and handles of their own.
        return vars(self) | {"_batchers": None, "_shared_tables": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._inspect_samplers()

    def _inspect_samplers(self) -> None:
        """Look up once what each draw needs to know of the samplers."""
        self._batchers = list(map(batcher_of, self._samplers))
        self._has_weights = any(batcher.is_prioritized for batcher in self._batchers)
        self._sources = np.arange(len(self._samplers))
        # Only the sources that have a share have a say in a batch.
        sharing = self._shares.nonzero()[0].tolist()
        self._sharing_names = list(map(self._name_of, sharing))
        # For those that draw whole episodes: their `_keys_without_steps`.
        self._of_episodes = {
            source: _keys_without_steps(self._batchers[source])
            for source in sharing
            if isinstance(self._batchers[source].view, Episodes)
        }
        self._has_groups = any(self._batchers[source].has_groups for source in sharing)
        self._shared_tables = _handles_of_shared_tables(self._batchers)

    def sample(self, n: int, *, beta: float | None = None) -> dict[str, Any]:
        """Draw `n` steps. `beta` overrides that of the prioritized samplers."""
        n = batch_size("n", n)
        if beta is not None:
            if not self._has_weights:
                self._batchers[0].require_priorities("beta")
            beta = validation.real("beta", beta)
        return self._lock.read(self._sample, n, beta)

    def batches(self, n: int, *, prefetch: int = 2) -> Generator[dict[str, Any], None, None]:
        """Endless batches, as `Sampler.batches` gives them.

        They are read ahead only if the shares divide `n`.
        """
        sizes = batch_size("n", n) * self._shares
        counts = sizes.round().astype(np.int64)
        if not np.allclose(sizes, counts, rtol=0, atol=1e-9):
            validation.whole("prefetch", prefetch, 0, MOST_PREFETCHED)
            return (self.sample(n) for _ in itertools.count())
        iterators = {
            source: self._batchers[source].batches(count, prefetch)
            for source, count in enumerate(counts.tolist())
            if count
        }

        def draw(source: int, _: int) -> Batch:
            return next(iterators[source])

        def take() -> Batch:
            while True:
                if (batch := self._joined_unless_edited(counts, draw)) is not None:
                    return batch

        # The first is drawn as by `sample`, which puts all rows back if a source cannot draw.
        return (self._lock.read(take) if k else self.sample(n) for k in itertools.count())

    def __len__(self) -> int:
        """The steps that the samplers with a share can draw."""
        return sum(len(self._samplers[source]) for source in np.flatnonzero(self._shares))

    def __bool__(self) -> bool:
        """True even when it is empty."""
        return True

    def _sample(self, n: int, beta: float | None) -> Batch:
        def draw(source: int, count: int) -> Batch:
            batcher = self._batchers[source]
            return batcher.read(batcher.sample_undoably, count, beta, undos)

        if self._split.size != n:
            self._split = _Split(self._shares, n)
        counts, owed = self._split.next_counts(self._owed)
        while True:
            undos: list[Callable[[], None]] = []
            try:
                if (batch := self._joined_unless_edited(counts, draw)) is not None:
                    self._owed, undos = owed, []
                    return batch
            finally:  # Or a shuffled sampler's epoch would skip those rows.
                for undo in reversed(undos):
                    undo()

    def _joined_unless_edited(self, counts: Array, draw: _Draw) -> Batch | None:
        """Like `_joined`, but return None if a table was relabelled or restored amid the draws.

        Sources that share the table may then disagree on a step's values.
        """
        if not self._shared_tables:
            return self._joined(counts, draw)
        indexes = [(handle, handle.index) for handle in self._shared_tables]
        batch = self._joined(counts, draw)
        for handle, before in indexes:
            after, table = handle.index, handle.name
            if after is not before and generation_of(after, table) != generation_of(before, table):
                return None
        return batch

    def _joined(self, counts: Array, draw: _Draw) -> Batch:
        """Draw as many steps from each source as `counts` says, and join their batches."""
        sizes, batches = counts.tolist(), {}
        for source, count in enumerate(sizes):
            if count or self._shares[source]:
                batches[source] = self._drawn(source, count, draw)
            else:
                self._batchers[source].require_open()
        if self._of_episodes:
            self._pad_episodes(batches, sizes)
        parts = [self._part_of(source, batch, sizes[source]) for source, batch in batches.items()]
        if self._has_groups:
            for source, part in zip(batches, parts, strict=True):
                if GROUPS in part:  # A transform may have given it to any source.
                    part[GROUPS] = part[GROUPS].astype(np.int64) + sum(sizes[:source])
        batch: Batch = joined(parts, self._sharing_names)
        if self._of_episodes:  # A drawn group has several rows.
            counts = np.zeros_like(counts)
            counts[list(batches)] = [len(part[IDS]) for part in parts]
        batch[_SOURCES] = sources = self._sources.repeat(counts)
        batch[IDS] *= len(self._samplers)
        batch[IDS] += sources
        return batch

    def _drawn(self, source: int, count: int, draw: _Draw) -> Batch:
        """Draw from one source. With a `count` of 0, it still has its say in keys and dtypes."""
        batcher = self._batchers[source]
        try:
            if count:
                return draw(source, count)
            if batcher.transform is None:
                return batcher.read(batcher.empty_batch)
            # A user's function may fail on no rows, as `np.stack` does. `_part_of` drops this one.
            return batcher.read(batcher.draw_with, 1, np.random.default_rng(0))
        except (EmptyError, SchemaError) as error:
            raise type(error)(f"In {self._name_of(source)}: {error}") from error

    def _pad_episodes(self, batches: dict[int, Batch], counts: list[int]) -> None:
        """Give the batches of whole episodes one length.

        It comes before the transforms, after which nothing tells which keys have an axis of steps.
        """
        lengths = (
            batches[source]["mask"].shape[1] for source in self._of_episodes if counts[source]
        )
        longest = max(lengths, default=0)
        row_count = sum(len(batches[source][IDS]) for source in self._of_episodes)
        for source, keys_without_steps in self._of_episodes.items():
            step_bytes = bytes_per_step(batches[source], keys_without_steps)
            refuse_large_batch(row_count, longest, longest * step_bytes)
            schema = self._batchers[source].handle.reader.schema
            batches[source] = with_length(batches[source], longest, keys_without_steps, schema)

    def _part_of(self, source: int, batch: Batch, count: int) -> Batch:
        """Return what a source's batch adds to the mixture's."""
        batcher = self._batchers[source]
        if batcher.transform is not None:
            batch = with_arrays(batcher.transformed(batch))
            renumbered = {"step_ids": "step_ids" in batcher.extras, GROUPS: batcher.has_groups}
            if lost := [key for key, is_due in renumbered.items() if is_due and key not in batch]:
                raise UsageError(
                    f"The transform of {self._name_of(source)} has dropped or renamed {lost[0]!r}, "
                    "which the mixture must renumber. Keep it, and rename it in the joined batch."
                )
            if not count:
                batch = nested.mapped(lambda leaf: None if leaf is None else leaf[:0], batch)
        lacks_weights = self._has_weights and not batcher.is_prioritized
        if _SOURCES in batch or (lacks_weights and WEIGHTS in batch):
            raise SchemaError(
                f"A mixture adds {_SOURCES if _SOURCES in batch else WEIGHTS!r} itself, but "
                f"{self._name_of(source)} has it. Leave that column out."
            )
        if lacks_weights:
            batch[WEIGHTS] = np.ones(len(batch[IDS]), np.float32)
        if "step_ids" in batcher.extras:
            ids = batch["step_ids"].astype(np.int64, copy=False)
            batch["step_ids"] = np.where(ids < 0, ids, ids * len(self._samplers) + source)
        return batch

    def _name_of(self, source: int) -> str:
        handle = self._batchers[source].handle
        return f"source {source} (table {handle.name!r} of {handle.location})"

    @reading
    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Pass each priority to the sampler that drew its step, if that one is prioritized."""
        ids, values = checked_update(ids, priorities)
        steps, sources = np.divmod(ids, len(self._samplers))
        check_priorities("priorities", values)
        updates = [
            (sampler, steps[sources == source], values[sources == source])
            for source, sampler in enumerate(self._samplers)
            if self._batchers[source].is_prioritized
        ]
        for sampler, *update in updates:
            batcher = batcher_of(sampler)
            batcher.read(batcher.check_update, *update)
        for sampler, *update in updates:
            sampler.update_priorities(*update)

    @reading
    def update_overlays(self, ids: Any, values: Mapping[str, Any]) -> None:
        """Like `Overlay.update` for the mixture's ids: each row goes to its sampler's overlay.

        The rows of a sampler that has no overlay are skipped.
        """
        overlays = [batcher.overlay for batcher in self._batchers]
        if not any(overlays):
            raise UsageError("None of the samplers has an overlay. Make one with overlay=.")
        id_array = id_array_of_any_shape(ids)
        if len(negative := id_array[id_array < -1]):
            raise UnknownError(f"No step has the id {negative[0]}. Pass a batch's ids.")
        steps, sources = np.divmod(id_array, len(overlays))
        # One update for each overlay, so that the last id wins also if several samplers share it.
        updates = {}
        for overlay in dict.fromkeys(filter(None, overlays)):
            is_served = np.array([other is overlay for other in overlays])
            updates[overlay] = np.where(is_served[sources] & (id_array != -1), steps, -1)
        for overlay, own_ids in updates.items():
            overlay.check_update(own_ids, values)
        for overlay, own_ids in updates.items():
            overlay.update(own_ids, values)

    @reading
    def state_dict(self) -> dict[str, Any]:
        """What resumes this stream of batches, as a JSON dict."""
        return {"owed": self._owed.tolist(), "samplers": [s.state_dict() for s in self._samplers]}

    @reading
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()` of a mixture of the same samplers."""
        validation.instance("state", state, Mapping, "what state_dict() returned")
        owed: Array = validation.real_array("state['owed']", state.get("owed", ()))
        lengths = {len(owed), len(state.get("samplers", ())), len(self._samplers)}
        if len(lengths) > 1 or not np.isfinite(owed).all():
            raise UsageError(
                f"This is not the state of a mixture of {len(self._samplers)} samplers."
            )
        before = [sampler.state_dict() for sampler in self._samplers]
        try:
            for sampler, own in zip(self._samplers, state["samplers"], strict=True):
                sampler.load_state_dict(own)
        except UsageError:
            for sampler, own in zip(self._samplers, before, strict=True):
                sampler.load_state_dict(own)
            raise
        self._owed = owed


class _Split:
    """Divides batches of one `size` among the sources."""

    def __init__(self, shares: Array, size: int) -> None:
        self.size = size
        self._exact = size * shares
        self._whole = np.floor(self._exact + 1e-9).astype(np.int64)
        self._odd_count = size - int(self._whole.sum())
        # A source whose share is a whole number of rows comes last for an odd row.
        self._handicaps = np.where(self._exact > self._whole + 1e-9, 0, np.inf)

    def next_counts(self, owed: Array) -> tuple[Array, Array]:
        """Given the rows that each source is owed, return its count, and what it is owed then."""
        if not self._odd_count:
            return self._whole, owed
        owed = owed + self._exact - self._whole
        turns = (self._handicaps - owed).argsort()[: self._odd_count]
        odd_rows = np.bincount(turns, minlength=len(owed))
        return self._whole + odd_rows, owed - odd_rows


def samplers_of(mixture: Mixture) -> list[Sampler]:
    """The library's way in to a mixture."""
    return mixture._samplers  # noqa: SLF001


def shares_of(source: Sampler | Mixture) -> list[float]:
    """Each sampler's part of a batch. They add up to 1."""
    shares: list[float] = source._shares.tolist() if isinstance(source, Mixture) else [1.0]  # noqa: SLF001
    return shares


def draw_with(mixture: Mixture, n: int, generator: np.random.Generator) -> Batch:
    """A batch that depends only on `generator`, which also gives out the odd rows."""

    def draw(source: int, count: int) -> Batch:
        batcher = batcher_of(samplers_of(mixture)[source])
        return batcher.read(batcher.draw_with, count, generator)

    ends = mixture._shares.cumsum()  # noqa: SLF001
    stops = (n * (ends / ends[-1]) + generator.random()).astype(np.int64)
    counts = stops.copy()
    counts[1:] -= stops[:-1]
    return mixture._joined(counts, draw)  # noqa: SLF001


def _keys_without_steps(batcher: Batcher) -> set[str]:
    """Return the keys that have one value for each episode, in a batch of whole episodes."""
    keys = added_keys(batcher.view, batcher.extras, has_weights=batcher.is_prioritized)
    return set(keys) - KEYS_BY_STEP


def _handles_of_shared_tables(batchers: Sequence[Batcher]) -> list[Handle]:
    """Return the distinct handles of the tables that several sources draw from."""
    by_table = collections.defaultdict(list)
    for batcher in batchers:
        by_table[batcher.handle.location, batcher.handle.name].append(batcher.handle)
    shared = [handle for handles in by_table.values() if len(handles) > 1 for handle in handles]
    return list(dict.fromkeys(shared))
