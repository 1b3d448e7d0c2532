"""Kernels for what samplers keep about groups and chains of episodes.

A *count tree* is a Fenwick tree over a row of counts. It takes as many nodes as there are counts, a
power of two. Counting from 1, node i is the sum of the `i & -i` counts that end with count i, so
the last node is the total. Many trees lie in one array of nodes, each from its `start` on:

    counts   2  0  3  1
    nodes    2  2  3  6
"""

from collections.abc import Sequence

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.kernels.indexing import checked_take, refuse_negative


def add_counts(forest: Sequence[Array], trees: Array, indexes: Array, amounts: Array) -> None:
    """Add each amount to the count at its index in its count tree.

    `forest` is three arrays: the nodes, and each tree's start and size.
    """
    nodes, starts, sizes = _checked_trees(forest, trees)
    if ((indexes < 0) | (indexes >= sizes)).any():
        raise IndexError("an index is outside its tree")
    numbers = indexes + 1
    while len(numbers):
        np.add.at(nodes, starts + numbers - 1, amounts)
        numbers = numbers + (numbers & -numbers)
        (inside,) = (numbers <= sizes).nonzero()
        numbers, amounts = numbers.take(inside), amounts.take(inside)
        starts, sizes = starts.take(inside), sizes.take(inside)


def find_counts(forest: Sequence[Array], trees: Array, fractions: Array) -> tuple[Array, Array]:
    """Find the item that lies a fraction of the way through all that each count tree counts.

    Returns the place of its count among the nodes, and how many items of that count come before it.
    In the example above, 0.5 is item 3 of 6, which has the place `start + 2` and 1 item before it.
    """
    nodes, places, sizes = _checked_trees(forest, trees)
    rest = (fractions * nodes.take(places + sizes - 1)).astype(np.int64)
    halves = sizes >> 1
    while np.count_nonzero(halves):
        lower_half = nodes.take(places + halves - 1)
        is_passed = (halves > 0) & (lower_half <= rest)
        rest -= lower_half * is_passed
        places += halves * is_passed
        halves >>= 1
    return places, rest


def count_ahead(
    links: Sequence[Array], own: Sequence[Array], ahead: Sequence[Array], rows: Array, limit: int
) -> Array:
    """Update what lies ahead of the episodes `rows`, which have changed, and of those before them.

    All arrays go by episode row. Returns the rows whose counts changed, perhaps more than once.

    Args:
        links: Two arrays: each episode's predecessor and its successor, or -1.
        own: Three arrays: the range and the timestep of its first step, and its stop timestep.
        ahead: Three arrays, which are changed: the range and the timestep of the first step in the
            episodes that follow, or -1 and 0; and the number of their steps, counted up to `limit`.
        rows: The changed episodes. It is quickest if predecessors come first.
        limit: See `ahead`.
    """
    (predecessors, successors), (ranges, firsts, stops) = links, own
    next_ranges, next_firsts, counts = ahead

    def follow_link(linked: Array, row: int) -> int:
        other: int = linked.item(row)
        if other < -1:
            raise IndexError("an index is negative")
        return other

    def lying_ahead_of(row: int) -> tuple[int, int, int]:
        return next_ranges.item(row), next_firsts.item(row), counts.item(row)

    refuse_negative(rows)
    recounted = []
    for changed_row in rows[::-1].tolist():
        row, is_changed_row = changed_row, True
        while row >= 0:
            old, new = lying_ahead_of(row), (-1, 0, 0)
            if (successor := follow_link(successors, row)) >= 0:
                new = lying_ahead_of(successor)
                if (length := stops.item(successor) - firsts.item(successor)) > 0:
                    count = min(length + new[2], limit)
                    new = ranges.item(successor), firsts.item(successor), count
            if new == old and not is_changed_row:
                break
            next_ranges[row], next_firsts[row], counts[row] = new
            if new[2] != old[2]:
                recounted.append(row)
            row, is_changed_row = follow_link(predecessors, row), False
    return np.array(recounted, np.int64)


def _checked_trees(forest: Sequence[Array], trees: Array) -> tuple[Array, Array, Array]:
    """Return the nodes, and the start and the size of each of `trees`, which must lie in them."""
    nodes, starts, sizes = forest[0], checked_take(forest[1], trees), forest[2].take(trees)
    if ((starts < 0) | (sizes < 1) | (sizes > len(nodes) - starts)).any():
        raise IndexError("a tree is outside the nodes")
    return nodes, starts, sizes
