"""A change to priorities by step id, and how changes that follow one another add up."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from diskreplay._util import memory
from diskreplay._util.arrays import Array
from diskreplay.kernels.blockwise import spread_in_blocks
from diskreplay.sampling.priorities.range_map import NO_RANGES, RangeMap
from diskreplay.sampling.priorities.snapshot import PrioritySnapshot

BLOCK_ROWS = 1 << 16

# Rising ids, at least one and at most `BLOCK_ROWS`, and their priorities.
UpdateBlock = tuple[Array, Array]


class Delta(NamedTuple):
    """A change to priorities, in three parts. Applying it twice is the same as applying it once.

    1. The ids in `dropped` lose their priorities; all ids do, if it `is_complete`.
    2. The ids in `added` that have no priority get that of their run.
    3. The ids in `updates()`, whose blocks rise, get the priorities given there.

    Dropping {0}, adding {1, 2, 3} at 1.0 and updating 3 to 9.0 turns {0: 5.0, 1: 7.0} into
    {1: 7.0, 2: 1.0, 3: 9.0}. NaN stands for the step's value in the `priorities` column.
    """

    dropped: RangeMap = NO_RANGES
    added: RangeMap = NO_RANGES
    updates: Callable[[], Iterable[UpdateBlock]] = tuple
    is_complete: bool = False


def from_snapshot(snapshot: PrioritySnapshot) -> Delta:
    """The delta that replaces all priorities. It does not copy the snapshot's values."""
    first_ids, lengths, values = snapshot.first_ids, snapshot.lengths, snapshot.values

    def updates() -> Iterator[UpdateBlock]:
        order, places = first_ids.argsort(), lengths.cumsum() - lengths
        return zip(
            spread_in_blocks(first_ids[order], lengths[order], 1, BLOCK_ROWS),
            map(values.take, spread_in_blocks(places[order], lengths[order], 1, BLOCK_ROWS)),
            strict=True,
        )

    return Delta(added=RangeMap.of(first_ids, lengths), updates=updates, is_complete=True)


def in_blocks(parts: Sequence[UpdateBlock]) -> Iterator[UpdateBlock]:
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
    total, sources = _combined(deltas)
    return total._replace(updates=lambda: _interleaved([updates() for updates in sources]))


def priorities_after(deltas: Sequence[Delta]) -> tuple[RangeMap, Array]:
    """The ids that have a priority after these deltas, and the priorities in that order."""
    total, sources = _combined(deltas)
    runs = total.added
    while True:
        if 8 * (count := runs.lengths.sum(dtype=np.float64)) > memory.memory_limit():
            raise MemoryError(f"{count:,.0f} priorities do not fit into memory")
        values, shifts = runs.values.repeat(runs.lengths), runs.lengths.cumsum() - runs.stops
        # Where samplers share a folder, one can update a step that another has dropped. Such ids
        # are added to the runs, and the loop starts again.
        unlisted = NO_RANGES
        for ids, priorities in (block for updates in sources for block in updates()):
            if (rows := runs.find(ids)).min() >= 0:
                values[ids + shifts[rows]] = priorities
            else:
                unlisted = unlisted.union(RangeMap.of(ids, np.ones_like(ids)))
        if not len(unlisted.starts):
            return runs, values
        runs = runs.union(unlisted)


def _combined(
    deltas: Sequence[Delta],
) -> tuple[Delta, Sequence[Callable[[], Iterator[UpdateBlock]]]]:
    """The deltas' sum without updates; and each one's updates that still count, oldest first."""
    dropped, added, sources = NO_RANGES, NO_RANGES, []
    for delta in reversed(deltas):
        sources.append(partial(_kept_updates, delta, dropped))
        added = delta.added.without(dropped).union(added)
        if delta.is_complete:
            return Delta(added=added, is_complete=True), sources[::-1]
        dropped = dropped.union(delta.dropped)
    return Delta(dropped, added), sources[::-1]


def _kept_updates(delta: Delta, dropped_later: RangeMap) -> Iterator[UpdateBlock]:
    for ids, values in delta.updates():
        if (is_kept := dropped_later.find(ids) < 0).any():
            yield ids[is_kept], values[is_kept]


def _interleaved(streams: list[Iterator[UpdateBlock]]) -> Iterator[UpdateBlock]:
    """Merge streams of rising blocks, holding one block of each. The later stream wins an id."""
    heads = {stream: block for stream in streams if (block := next(stream, None))}
    while heads:
        limit, taken = min(ids[-1] for ids, _ in heads.values()), []
        for stream, (ids, values) in list(heads.items()):
            cut = ids.searchsorted(limit, "right")
            taken.append((ids[:cut], values[:cut]))
            if cut < len(ids):
                heads[stream] = ids[cut:], values[cut:]
            elif block := next(stream, None):
                heads[stream] = block
            else:
                del heads[stream]
        yield from in_blocks(taken)
