"""A change to priorities by step id, and how changes that follow one another add up."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from diskreplay import _memory
from diskreplay._arrays import Array, spread_in_blocks
from diskreplay.sampling.runs import NO_RUNS, Runs
from diskreplay.sampling.snapshot import Snapshot

BLOCK_ROWS = 1 << 16

# Rising ids, at least one and at most `BLOCK_ROWS`, and their priorities.
Block = tuple[Array, Array]


class Delta(NamedTuple):
    """Three steps, in this order. Applying a delta twice is the same as applying it once.

    1. The ids in `dropped` lose their priorities; all ids do, if it `is_complete`.
    2. The ids in `added` that have no priority get that of their run.
    3. The ids in `updates()`, whose blocks rise, get the priorities given there.

    NaN stands for the step's value in the `priorities` column.
    """

    dropped: Runs = NO_RUNS
    added: Runs = NO_RUNS
    updates: Callable[[], Iterable[Block]] = tuple
    is_complete: bool = False


def from_snapshot(snapshot: Snapshot) -> Delta:
    """The delta that replaces all priorities. It does not copy the snapshot's values."""
    first_ids, lengths, values = snapshot.first_ids, snapshot.lengths, snapshot.values

    def updates() -> Iterator[Block]:
        order, places = first_ids.argsort(), lengths.cumsum() - lengths
        return zip(
            spread_in_blocks(first_ids[order], lengths[order], 1, BLOCK_ROWS),
            map(values.take, spread_in_blocks(places[order], lengths[order], 1, BLOCK_ROWS)),
            strict=True,
        )

    return Delta(added=Runs.of(first_ids, lengths), updates=updates, is_complete=True)


def in_blocks(parts: Sequence[Block]) -> Iterator[Block]:
    """Updates in any order, as rising blocks. The last of a repeated id wins."""
    if not parts:
        return
    ids, values = map(np.concatenate, zip(*parts, strict=True))
    order = ids.argsort(kind="stable")
    order = order[np.diff(ids[order], append=-1) != 0]
    for start in range(0, len(order), BLOCK_ROWS):
        rows = order[start : start + BLOCK_ROWS]
        yield ids[rows], values[rows]


def merged(deltas: Sequence[Delta]) -> Delta:
    """One delta that does what these do in turn. Its updates are merged as they are read."""
    total, parts = _combined(deltas)
    return total._replace(updates=lambda: _interleaved(list(map(_kept_updates, parts))))


def priorities_after(deltas: Sequence[Delta]) -> tuple[Runs, Array]:
    """The ids that have a priority after these deltas, and the priorities in that order."""
    total, parts = _combined(deltas)
    runs = total.added
    while True:
        if 8 * (count := runs.lengths.sum(dtype=np.float64)) > _memory.memory_limit():
            raise MemoryError(f"{count:,.0f} priorities do not fit into memory")
        values, shifts = runs.values.repeat(runs.lengths), runs.lengths.cumsum() - runs.stops
        # A run that shares its name can update a step that another has dropped.
        unlisted = NO_RUNS
        for ids, priorities in (block for part in parts for block in _kept_updates(part)):
            if (rows := runs.find(ids)).min() >= 0:
                values[ids + shifts[rows]] = priorities
            else:
                unlisted = unlisted.union(Runs.of(ids, np.ones_like(ids)))
        if not len(unlisted.starts):
            return runs, values
        runs = runs.union(unlisted)


class _Part(NamedTuple):
    delta: Delta
    dropped_later: Runs


def _combined(deltas: Sequence[Delta]) -> tuple[Delta, list[_Part]]:
    """The sum of the deltas without its updates, and the deltas that count, oldest first."""
    dropped, added, parts = NO_RUNS, NO_RUNS, []
    for delta in reversed(deltas):
        parts.append(_Part(delta, dropped))
        added = delta.added.without(dropped).union(added)
        if delta.is_complete:
            return Delta(added=added, is_complete=True), parts[::-1]
        dropped = dropped.union(delta.dropped)
    return Delta(dropped, added), parts[::-1]


def _kept_updates(part: _Part) -> Iterator[Block]:
    for ids, values in part.delta.updates():
        if (is_kept := part.dropped_later.find(ids) < 0).any():
            yield ids[is_kept], values[is_kept]


def _interleaved(streams: list[Iterator[Block]]) -> Iterator[Block]:
    """Merge streams of rising blocks, holding one block of each. The later stream wins an id."""
    heads = {stream: block for stream in streams if (block := next(stream, None))}
    while heads:
        limit, taken = min(ids[-1] for ids, _ in heads.values()), []
        for stream, (ids, values) in list(heads.items()):
            cut = ids.searchsorted(limit, "right")
            taken.append((ids[:cut], values[:cut]))
            if rest := (ids[cut:], values[cut:]) if cut < len(ids) else next(stream, None):
                heads[stream] = rest
            else:
                del heads[stream]
        yield from in_blocks(taken)
