"""Kernels for the tree of priorities.

A node is the sum of `FAN_OUT` neighbours in the level below, added from left to right. `sums`
begins with the leaves. `minima` has no level for them, and holds the least mass above 0 under each
node, or 0 if there is none.
"""

from collections.abc import Sequence

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.kernels.indexing import checked_take, refuse_negative

FAN_OUT = 8
_ONE = np.uint64(1)


def set_leaves(
    sums: Sequence[Array], minima: Sequence[Array], leaves: Array, masses: Array
) -> None:
    """Set the masses of these leaves, and recompute the sums and the minima above them."""
    refuse_negative(leaves)
    sums[0][leaves], nodes = masses, leaves
    for level in range(1, len(sums)):
        nodes = nodes // FAN_OUT
        if len(nodes) > len(sums[level]):
            nodes = np.flatnonzero(np.bincount(nodes))
        children = sums[level - 1].reshape(-1, FAN_OUT).take(nodes, axis=0)
        sums[level][nodes] = children.cumsum(axis=1)[:, -1]
        if level > 1:
            children = minima[level - 2].reshape(-1, FAN_OUT).take(nodes, axis=0)
        # Masses are ordered like their bits. Less one, the bits of 0 wrap around to the highest.
        minima[level - 1].view(np.uint64)[nodes] = (children.view(np.uint64) - _ONE).min(1) + _ONE


def toggle_leaves(
    sums: Sequence[Array], minima: Sequence[Array], is_on: Array, leaves: Array, masses: Array
) -> None:
    """Invert `is_on` at distinct leaves. Those that are on then get `masses`, and the others 0."""
    are_on = ~checked_take(is_on, leaves)
    set_leaves(sums, minima, leaves, np.where(are_on, masses, 0.0))
    is_on[leaves] = are_on


def mass_ratios(masses: Array, leaves: Array, least: float) -> Array:
    """For each leaf, `least` divided by its mass, or 1 if its mass is not above `least`."""
    chosen = checked_take(masses, leaves)
    return np.divide(least, chosen, out=np.ones(len(chosen)), where=chosen > least)


def descend(sums: Sequence[Array], shares: Array, first_leaf: int) -> Array:
    """For each share from 0 to 1, the leaf at which the prefix sum passes that share of the total.

    The prefix sums begin at `first_leaf`, and go on at leaf 0 after the last leaf. It never returns
    a leaf without mass, however the sums were rounded.
    """
    if not 0 <= first_leaf < len(sums[0]):
        raise IndexError("an index is outside its array")
    total, skipped, node = sums[-1][0], 0.0, first_leaf
    for level in sums[:-1]:
        for sibling in level[node - node % FAN_OUT : node].tolist():
            skipped += sibling
        node //= FAN_OUT
    nodes, rest = np.zeros(len(shares), np.int64), shares * total
    if skipped:
        rest = np.where(rest < total - skipped, rest + skipped, rest - max(total - skipped, 0))
    for level in sums[-2::-1]:
        prefix = level.reshape(-1, FAN_OUT).take(nodes, axis=0).cumsum(axis=1)
        rest = np.minimum(rest, np.nextafter(prefix[:, -1], 0))
        children = (prefix[:, :-1] <= rest[:, None]).sum(axis=1)
        rest = rest - prefix[np.arange(len(rest)), children - 1] * (children > 0)
        nodes = nodes * FAN_OUT + children
    return nodes
