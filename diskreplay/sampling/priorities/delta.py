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

    1. The ids in `dropped` lose their priorities; all ids do, if the delta `is_complete`.
    2. The ids in `added` that have no priority get the value of their range.
    3. The ids in `updates()` get the priorities given there. The ids rise from block to block.

    Dropping {0}, adding {1, 2, 3} at 1.0 and updating 3 to 9.0 turns {0: 5.0, 1: 7.0} into
    {1: 7.0, 2: 1.0, 3: 9.0}. NaN stands for the step's value in the `priorities` column.

    `updates` is a function so that the blocks can be decoded or merged one at a time, and read
    more than once.
    """

    dropped: RangeMap = NO_RANGES
    added: RangeMap = NO_RANGES
    updates: Callable[[], Iterable[UpdateBlock]] = tuple
    is_complete: bool = False


def from_snapshot(snapshot: PrioritySnapshot) -> Delta:
    """Return the delta that replaces all priorities by the snapshot's, without copying them."""
    first_ids, lengths, values = snapshot.first_ids, snapshot.lengths, snapshot.values

    def updates() -> Iterator[UpdateBlock]:
        order = first_ids.argsort()
        offsets = lengths.cumsum() - lengths  # Where each range's priorities start in `values`.
        id_blocks = spread_in_blocks(first_ids[order], lengths[order], 1, BLOCK_ROWS)
        index_blocks = spread_in_blocks(offsets[order], lengths[order], 1, BLOCK_ROWS)
        return zip(id_blocks, map(values.take, index_blocks), strict=True)

    # `added` only lists the ids, compactly. The updates then replace all of its NaNs.
    return Delta(added=RangeMap.of(first_ids, lengths), updates=updates, is_complete=True)


def ids_with_values(
    first_ids: Array, lengths: Array, values: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield the ids of these ranges, some at a time, each time with a view of their `values`."""
    done = 0
    for ids in spread_in_blocks(first_ids, lengths, 1, BLOCK_ROWS):
        yield ids, values[done : done + len(ids)]
        done += len(ids)


def in_blocks(parts: Sequence[UpdateBlock]) -> Iterator[UpdateBlock]:
    """Sort updates by id, and yield them in blocks. The last update of a repeated id wins."""
    if not parts:
        return
    ids, values = map(np.concatenate, zip(*parts, strict=True))
    order = ids.argsort(kind="stable")
    is_last_of_its_id = np.diff(ids[order], append=-1) != 0
    order = order[is_last_of_its_id]
    for start in range(0, len(order), BLOCK_ROWS):
        rows = order[start : start + BLOCK_ROWS]
        yield ids[rows], values[rows]


def merged(deltas: Sequence[Delta]) -> Delta:
    """Return one delta that does what these do in turn. Its updates are merged as they are read."""
    total, all_updates = _combine_ranges(deltas)
    return total._replace(updates=lambda: _merge_sorted([updates() for updates in all_updates]))


def priorities_after(deltas: Sequence[Delta]) -> tuple[RangeMap, Array]:
    """Apply the deltas to nothing. Return the ids with a priority, and their priorities in order.

    Raises MemoryError if the priorities would not fit into memory.
    """
    total, all_updates = _combine_ranges(deltas)
    ranges = total.added
    while True:
        count = ranges.lengths.sum(dtype=np.float64)
        if 8 * count > memory.memory_limit():
            raise MemoryError(f"{count:,.0f} priorities do not fit into memory")
        values = ranges.values.repeat(ranges.lengths)
        # An id plus the shift of its range is its index in `values`.
        shifts = ranges.lengths.cumsum() - ranges.stops
        # Where samplers share a folder, one can update a step that another has dropped. Such ids
        # are added to the ranges, and the loop starts again.
        unlisted = NO_RANGES
        for ids, priorities in (block for updates in all_updates for block in updates()):
            rows = ranges.find(ids)
            if rows.min() >= 0:
                values[ids + shifts[rows]] = priorities
            else:
                unlisted = unlisted.union(RangeMap.of(ids, np.ones_like(ids)))
        if not len(unlisted.starts):
            return ranges, values
        ranges = ranges.union(unlisted)


def _combine_ranges(
    deltas: Sequence[Delta],
) -> tuple[Delta, Sequence[Callable[[], Iterator[UpdateBlock]]]]:
    """Add up what the deltas drop and add, and keep their updates apart.

    Returns the sum as a delta without updates; and for each delta, oldest first, a function that
    yields its updates of the ids that no later delta drops. The deltas before the last complete
    one do not count.
    """
    dropped, added, all_updates = NO_RANGES, NO_RANGES, []
    for delta in reversed(deltas):
        all_updates.append(partial(_kept_updates, delta, dropped))
        added = delta.added.without(dropped).union(added)
        if delta.is_complete:
            return Delta(added=added, is_complete=True), all_updates[::-1]
        dropped = dropped.union(delta.dropped)
    return Delta(dropped, added), all_updates[::-1]


def _kept_updates(delta: Delta, dropped_later: RangeMap) -> Iterator[UpdateBlock]:
    """Yield the delta's updates without those of the ids in `dropped_later`."""
    for ids, values in delta.updates():
        is_kept = dropped_later.find(ids) < 0
        if is_kept.any():
            yield ids[is_kept], values[is_kept]


def _merge_sorted(inputs: list[Iterator[UpdateBlock]]) -> Iterator[UpdateBlock]:
    """Merge inputs whose ids rise, holding one block of each. The later input wins an id."""
    heads = {blocks: block for blocks in inputs if (block := next(blocks, None))}
    while heads:
        # No block that is still unread can have an id up to this one.
        limit = min(ids[-1] for ids, _ in heads.values())
        taken = []
        for blocks, (ids, values) in list(heads.items()):
            cut = ids.searchsorted(limit, "right")
            taken.append((ids[:cut], values[:cut]))
            if cut < len(ids):
                heads[blocks] = ids[cut:], values[cut:]
            elif block := next(blocks, None):
                heads[blocks] = block
            else:
                del heads[blocks]
        yield from in_blocks(taken)
