"""`Mixture`."""

import itertools
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from diskreplay._runtime.locks import SignalSafeLock, reading
from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import EmptyError, SchemaError, UsageError
from diskreplay.sampling.batch_limits import MOST_PREFETCHED, batch_size
from diskreplay.sampling.batch_reader import META
from diskreplay.sampling.sampler import Sampler, batcher_of, checked_update
from diskreplay.segment.schema import REWARDS, check_priorities
from diskreplay.segment.schema_changes import Generation, generation_of

# By source: the call that draws its rows.
_Draws = Mapping[int, Callable[[], dict[str, Any]]]
# Integers here are plain numbers, never pixels or the indexes of actions.
_UNSCALED = (REWARDS, "returns_to_go", META)


class Mixture:
    """Batches with a fixed share from each sampler, such as half offline and half online.

    Rows come in the order of the samplers, and `sources` says whose each is. `ids`, and the extra
    `step_ids`, are the mixture's own: a step's id times the number of samplers, plus its source.
    If any sampler is prioritized, the rows of the others get `weights` of 1.

    Args:
        samplers: Their batches need the same keys and shapes; `columns` can see to that. Dtypes
            that may mean other scales, such as uint8 and float32, are refused, except in rewards
            and meta. Others, such as float32 and float64, give the wider one in every batch.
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
        # Keeps other threads and `flush_on`'s handlers from between the samplers' calls.
        self._lock = SignalSafeLock()

    @reading
    def sample(self, n: int, *, beta: float | None = None) -> dict[str, Any]:
        """Draw `n` steps. `beta` overrides that of the prioritized samplers."""
        counts, owed = self._counts(batch_size("n", n))
        while True:
            checkpoints = [each.read(each.prepare_undo) for each in map(batcher_of, self._samplers)]
            is_kept = False
            try:
                bases, batch = self._bases(), self._drawn(counts, beta)
                if is_kept := self._bases() == bases:
                    self._owed = owed
                    return batch
            finally:  # Or a shuffled sampler's epoch would skip those rows.
                for put_back in () if is_kept else checkpoints:
                    put_back()

    def batches(self, n: int, *, prefetch: int = 2) -> Generator[dict[str, Any], None, None]:
        """Endless batches, as `Sampler.batches` gives them.

        They are read ahead only if the shares divide `n`.
        """
        sizes = batch_size("n", n) * self._shares
        counts = sizes.round().astype(np.int64)
        if not np.allclose(sizes, counts, rtol=0, atol=1e-9):
            validation.whole("prefetch", prefetch, 0, MOST_PREFETCHED)
            return (self.sample(n) for _ in itertools.count())
        draws = {
            source: self._samplers[source].batches(count, prefetch=prefetch).__next__
            for source, count in enumerate(counts.tolist())
            if count
        }
        # The first is drawn as by `sample`, which puts all rows back if a source cannot draw.
        take = partial(self._lock.read, self._joined_consistently, draws)
        return (take() if k else self.sample(n) for k in itertools.count())

    def __len__(self) -> int:
        """The steps that the samplers with a share can draw."""
        return sum(len(self._samplers[source]) for source in np.flatnonzero(self._shares))

    def __bool__(self) -> bool:
        """True even when it is empty."""
        return True

    def _counts(self, n: int) -> tuple[Array, Array]:
        """Each sampler's rows in the next batch, and what each is owed after that."""
        counts = np.floor(n * self._shares + 1e-9).astype(np.int64)
        owed = self._owed + n * self._shares - counts
        turns = np.argsort(-np.where(n * self._shares > counts + 1e-9, owed, -np.inf))
        odd_rows = turns[: n - counts.sum()]
        counts[odd_rows] += 1
        owed[odd_rows] -= 1
        return counts, owed

    def _drawn(self, counts: Array, beta: float | None) -> dict[str, Any]:
        weighted = any(map(_is_prioritized, self._samplers))
        return self._joined(
            {
                source: partial(
                    each.sample,
                    int(count),
                    beta=beta if _is_prioritized(each) or not weighted else None,
                )
                for source, (each, count) in enumerate(zip(self._samplers, counts, strict=True))
                if count
            }
        )

    def _bases(self) -> list[Generation]:
        """After a relabelling or a restore amid a draw, sources may disagree on a step's values."""
        handles = [batcher_of(sampler).handle for sampler in self._samplers]
        if len({(handle.location, handle.name) for handle in handles}) == len(handles):
            return []
        return [generation_of(handle.index, handle.name) for handle in handles]

    def _joined_consistently(self, draws: _Draws) -> dict[str, Any]:
        while True:
            bases, batch = self._bases(), self._joined(draws)
            if self._bases() == bases:
                return batch

    def _joined(self, draws: _Draws) -> dict[str, Any]:
        weighted = any(map(_is_prioritized, self._samplers))
        batches = {}
        # A source that has no row this time still has its say in the keys and the dtypes.
        for source in self._shares.nonzero()[0].tolist():
            batcher = batcher_of(self._samplers[source])
            try:
                batch = draws[source]() if source in draws else batcher.read(batcher.empty_batch)
            except (EmptyError, SchemaError) as error:
                raise type(error)(f"In {self._called(source)}: {error}") from error
            added = [
                "sources",
                *["weights"] * (weighted and not _is_prioritized(self._samplers[source])),
            ]
            if taken := [name for name in added if name in batch]:
                raise SchemaError(
                    f"A mixture adds {taken[0]!r} itself, but {self._called(source)} has it. Leave "
                    "that column out."
                )
            batch["ids"], count = batch["ids"] * len(self._samplers) + source, len(batch["ids"])
            if "step_ids" in batcher_of(self._samplers[source]).extras:
                own = batch["step_ids"]
                batch["step_ids"] = np.where(own < 0, own, own * len(self._samplers) + source)
            ones = {"weights": np.ones(count, np.float32)} if weighted else {}
            batches[source] = ones | batch | {"sources": np.full(count, source)}
        self._refuse_differences(batches)
        joined: dict[str, Any] = nested.joined(list(batches.values()), "The samplers' keys")
        return joined

    def _refuse_differences(self, batches: Mapping[int, dict[str, Any]]) -> None:
        arrays = {source: _by_path(batch) for source, batch in batches.items()}
        forms = {source: _forms(own) for source, own in arrays.items()}
        # Sources whose arrays are alike need only one comparison.
        distinct: list[int] = []
        for source, own in forms.items():
            if all(own != forms[other] for other in distinct):
                distinct.append(source)
        for first, second in itertools.combinations(distinct, 2):
            for path in {**arrays[first], **arrays[second]}:
                if difference := _difference(
                    path, arrays[first].get(path), arrays[second].get(path)
                ):
                    in_first, in_second, remedy = difference
                    raise SchemaError(
                        f"The column {path!r} {in_first} in {self._called(first)}, but {in_second} "
                        f"in {self._called(second)}. {remedy}"
                    )

    def _called(self, source: int) -> str:
        handle = batcher_of(self._samplers[source]).handle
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
            if _is_prioritized(sampler)
        ]
        for sampler, *update in updates:
            batcher = batcher_of(sampler)
            batcher.read(batcher.check_update, *update)
        for sampler, *update in updates:
            sampler.update_priorities(*update)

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


def samplers_of(mixture: Mixture) -> list[Sampler]:
    """The library's way in to a mixture."""
    return mixture._samplers  # noqa: SLF001


def draw_with(mixture: Mixture, n: int, generator: np.random.Generator) -> dict[str, Any]:
    """A batch that depends only on `generator`, which also gives out the odd rows."""
    ends = mixture._shares.cumsum()  # noqa: SLF001
    counts = np.diff((n * (ends / ends[-1]) + generator.random()).astype(np.int64), prepend=0)
    batchers = map(batcher_of, samplers_of(mixture))
    draws = {
        source: partial(each.read, each.draw_with, count, generator)
        for source, (each, count) in enumerate(zip(batchers, counts.tolist(), strict=True))
        if count
    }
    return mixture._joined(draws)  # noqa: SLF001


def _by_path(node: Any, prefix: str = "") -> dict[str, Array]:
    """Return a batch's arrays by path. It runs for every batch, so it does without `nested`."""
    arrays = {}
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(child, np.ndarray):
            arrays[f"{prefix}{key}"] = child
        elif child is not None:
            arrays |= _by_path(child, f"{prefix}{key}/")
    return arrays


def _forms(arrays: Mapping[str, Array]) -> dict[str, object]:
    return {path: (array.shape[1:], array.dtype) for path, array in arrays.items()}


def _difference(path: str, first: Array | None, second: Array | None) -> tuple[str, ...]:
    """Why two sources' arrays cannot be joined: words for each, and a remedy. Empty if they can."""
    if first is None or second is None or first.shape[1:] != second.shape[1:]:
        shapes = (
            "is missing" if array is None else f"has the shape {array.shape[1:]}"
            for array in (first, second)
        )
        return *shapes, "The samplers' keys must match: choose with `columns`."
    if path.partition("/")[0] in _UNSCALED or _have_one_scale(first.dtype, second.dtype):
        return ()
    remedy = (
        "Their scales may differ, as 255 and 1.0 do. Convert one with add_column(..., "
        "replace=True), or leave it out with `columns`."
    )
    return f"is {first.dtype}", f"is {second.dtype}", remedy


def _have_one_scale(first: np.dtype[Any], second: np.dtype[Any]) -> bool:
    """Images of uint8 and of uint16 have not, and nor have integers and floats."""
    kinds = {first.kind, second.kind}
    if kinds == {"i", "u"}:
        return np.promote_types(first, second).kind == "i"
    return first == second or (len(kinds) == 1 and kinds != {"u"})


def _is_prioritized(sampler: Sampler) -> bool:
    return batcher_of(sampler).is_prioritized
