"""Kernels for lists of steps that are kept in the order of their ranks (`read/step_lists.py`).

A *list* is a bytearray of uint32 positions, its *members*. A bytearray grows at its end and shrinks
at both ends without moving what lies between.

Positions rise with ranks, except in a stage with several lanes, whose steps go by slice row first.
So `stage` is a pair: the first position of such a stage, and the slice row of each of its steps.
Without such a stage, it is a number above all positions and an empty array.
"""

from collections.abc import Sequence

import numpy as np

from diskreplay._util.arrays import Array, distinct
from diskreplay.kernels.indexing import refuse_negative

POSITION_LIMIT = 1 << 32
MEMBER_BYTES = 4


def view_of(members: bytearray) -> Array:
    """A view of a list, which cannot be resized while the view exists.

    So put the view in no variable: the traceback of a Ctrl-C could keep it alive.
    """
    return np.frombuffer(members, np.uint32)


def find_members(members: bytearray, positions: Array, stage: tuple[int, Array]) -> Array:
    """How many members come before each position."""
    staged_from, keys = stage[0], _order_keys(positions, stage)
    places = view_of(members).searchsorted(np.minimum(positions, staged_from).astype(np.uint32))
    if (is_staged := positions >= staged_from).any():
        first_staged = view_of(members).searchsorted(np.uint32(staged_from))
        staged = view_of(members)[first_staged:].astype(np.int64)
        places[is_staged] += _order_keys(staged, stage).searchsorted(keys[is_staged])
    return places


def toggle_members(
    lists: Sequence[bytearray | None], numbers: Array, positions: Array, stage: tuple[int, Array]
) -> tuple[int, bool]:
    """Remove each position from the list of its number if it is a member, and otherwise insert it.

    The positions are distinct, and in the order of their ranks. A list that is None stays so.
    Returns how many more members there are now, and whether a list has become or ceased to be
    empty.
    """
    refuse_negative(numbers)
    if (np.diff(_order_keys(positions, stage)) <= 0).any():
        raise ValueError("the positions are out of order")
    gained, has_emptiness_changed = 0, False
    for number, indexes in _indexes_by_number(numbers):
        if (members := lists[number]) is None:
            continue
        old_count, toggled = len(members) // MEMBER_BYTES, positions.take(indexes)
        places = find_members(members, toggled, stage)
        # Each half is changed from its own end, so that the members in the middle do not move.
        half = int(places.searchsorted(old_count // 2))
        if half < len(places):
            _toggle_between(members, places.item(half), old_count, places[half:], toggled[half:])
        if half:
            _toggle_between(members, 0, places.item(half - 1) + 1, places[:half], toggled[:half])
        gained += len(members) // MEMBER_BYTES - old_count
        has_emptiness_changed |= bool(old_count) != bool(members)
    return gained, has_emptiness_changed


def members_at(lists: Sequence[bytearray | None], numbers: Array, fractions: Array) -> Array:
    """The member that lies each fraction of the way through the list of each number."""
    refuse_negative(numbers)
    positions = np.empty(len(numbers), np.int64)
    for number, indexes in _indexes_by_number(numbers):
        members = lists[number] or bytearray()
        places = (fractions.take(indexes) * (len(members) // MEMBER_BYTES)).astype(np.int64)
        refuse_negative(places)
        positions[indexes] = view_of(members).take(places)
    return positions


def _order_keys(positions: Array, stage: tuple[int, Array]) -> Array:
    """Numbers that rise with the ranks of the steps at these positions."""
    staged_from, slice_rows = stage
    refuse_negative(positions)
    keys, is_staged = positions.copy(), positions >= staged_from
    keys[is_staged] += (slice_rows.take(positions[is_staged] - staged_from) + 1) * POSITION_LIMIT
    return keys


def _indexes_by_number(numbers: Array) -> list[tuple[int, Array]]:
    """Each distinct number, with the rising indexes at which it occurs."""
    order, present = numbers.argsort(kind="stable"), distinct(numbers)
    parts = np.split(order, numbers.take(order).searchsorted(present))[1:]
    return list(zip(present.tolist(), parts, strict=True))


def _toggle_between(
    members: bytearray, start: int, stop: int, places: Array, positions: Array
) -> None:
    """Toggle positions whose places lie from `start` to `stop`, by replacing that part."""
    part = slice(start * MEMBER_BYTES, stop * MEMBER_BYTES)
    old, places = view_of(members[part]), places - start
    is_member = places < len(old)
    is_member[is_member] = old.take(places[is_member]) == positions[is_member]
    removed, added = places[is_member], places[~is_member]
    kept = np.delete(old, removed)
    members[part] = np.insert(kept, added - removed.searchsorted(added), positions[~is_member]).data
