"""A segment tree of float64 masses, in which all draws and all updates of a batch move together."""

import numpy as np

from diskreplay._arrays import Array, distinct

_BITS = 4
_FAN_OUT = 1 << _BITS
# Up to this size, prefix sums over the top level cost less than one more level would.
_LARGEST_TOP = 8192
# The least mass is cached for each block of 256 leaves.
_BLOCK_BITS = 8
_ONES = np.ones(_FAN_OUT)
# `_BEFORE @ children` is the mass before each child: [1, 3, 2, ...] gives [0, 1, 4, ...].
_BEFORE = np.tril(np.ones((_FAN_OUT, _FAN_OUT)), -1)
_DEDUPLICATE_ABOVE = 2048
_BLOCKS_AT_ONCE = 2048


class SumTree:
    """Draws leaves in proportion to their masses. With a fan-out of 2 in place of 16:

        _levels[0]   1 0 2 1 0 0 3 1   the leaves
        _levels[1]    1   3   0   4    node i is the sum of its children, from i * fan-out on
        _prefix     0   1   4   4   8  prefix sums of the top level; None after a change

    Parents are computed anew from their children, never adjusted, so no error builds up.
    """

    def __init__(self) -> None:
        self._levels: list[Array] = [np.zeros(0)]
        self._prefix: Array | None = None
        # The least mass and its leaf. It is searched for again only when that leaf changes.
        self._least, self._least_at = np.inf, 0
        self._block_least: Array = np.zeros(0)
        self._block_is_stale: Array = np.zeros(0, bool)
        self.make_room(1)

    @property
    def total(self) -> float:
        """The sum of all masses."""
        return float(self._prefix_sums()[-1])

    @property
    def least(self) -> float:
        """The least mass above 0; infinite if there is none."""
        if self._levels[0][self._least_at] != self._least:
            self._find_least()
        return self._least

    def make_room(self, size: int) -> None:
        """Have at least `size` leaves. New ones have no mass."""
        old = self._levels[0]
        if size <= len(old):
            return
        size, depth = max(size, len(old) * 5 // 4), 0
        while size >> (_BITS * depth) > _LARGEST_TOP:
            depth += 1
        unit = 1 << max(_BITS * depth, _BLOCK_BITS)
        levels = [np.zeros(-(-size // unit) * unit)]
        levels[0][: len(old)] = old
        for _ in range(depth):
            levels.append(levels[-1].reshape(-1, _FAN_OUT) @ _ONES)
        blocks = len(levels[0]) >> _BLOCK_BITS
        self._block_least, self._block_is_stale = np.zeros(blocks), np.ones(blocks, bool)
        self._levels, self._prefix = levels, None

    def masses(self, leaves: Array) -> Array:
        """The mass of each of `leaves`."""
        return self._levels[0].take(leaves)

    def set(self, leaves: Array, masses: Array) -> None:
        """Give leaves finite masses of 0 or more. A repeated leaf must get the same each time."""
        if not len(leaves):
            return
        below, *above = self._levels
        self._prefix = None
        self._block_is_stale[leaves >> _BLOCK_BITS] = True
        below[leaves] = masses
        least = masses.argmin()
        if masses[least] == 0:
            least = _zeros_as_inf(masses).argmin()
        # Of equal masses the newest is kept, because it will be evicted last.
        if 0 < masses[least] <= self._least:
            self._least, self._least_at = float(masses[least]), int(leaves[least])
        nodes = leaves
        for level in above:
            nodes = nodes >> _BITS
            if len(nodes) > _DEDUPLICATE_ABOVE:
                nodes = distinct(nodes)
            level[nodes] = below.reshape(-1, _FAN_OUT).take(nodes, axis=0) @ _ONES
            below = level

    def draw(self, count: int, generator: np.random.Generator) -> Array:
        """Leaves, each with a chance in proportion to its mass. The total must be above 0."""
        leaves = self._descend(generator.random(count))
        # Rounding can carry a draw past the last child with mass.
        while np.count_nonzero(masses := self.masses(leaves)) < count:
            leaves[masses == 0] = self._descend(generator.random(int((masses == 0).sum())))
        return leaves

    def _descend(self, shares: Array) -> Array:
        """The leaves at which the leaves' prefix sum passes these shares of the total."""
        prefix = self._prefix_sums()
        rest = shares * prefix[-1]
        # In rising order, the searches take the same branches and so run twice as fast.
        order = rest.argsort()
        nodes: Array = np.empty_like(order)
        nodes[order] = prefix[1:-1].searchsorted(rest.take(order), "right")
        rest -= prefix.take(nodes)
        draws = np.arange(len(rest))
        for level in self._levels[-2::-1]:
            # A row for each child and a column for each draw, so that the rows are long.
            before = _BEFORE @ level.reshape(-1, _FAN_OUT).take(nodes, axis=0).T
            child = np.add.reduce((before[1:] <= rest).view(np.uint8), 0, np.uint8).astype(np.int64)
            nodes <<= _BITS
            nodes += child
            if level is not self._levels[0]:
                rest -= before.take(child * len(rest) + draws)
        return nodes

    def _prefix_sums(self) -> Array:
        if self._prefix is None:
            prefix = np.zeros(len(self._levels[-1]) + 1)
            self._levels[-1].cumsum(out=prefix[1:])
            self._prefix = prefix
        return self._prefix

    def _find_least(self) -> None:
        blocks = self._levels[0].reshape(-1, 1 << _BLOCK_BITS)
        (stale,) = self._block_is_stale.nonzero()
        for start in range(0, len(stale), _BLOCKS_AT_ONCE):
            some = stale[start : start + _BLOCKS_AT_ONCE]
            self._block_least[some] = _zeros_as_inf(blocks[some]).min(axis=1)
        self._block_is_stale[stale] = False
        block = _last_argmin(self._block_least)
        self._least_at = (block << _BLOCK_BITS) + _last_argmin(_zeros_as_inf(blocks[block]))
        self._least = float(self._block_least[block])


def _zeros_as_inf(masses: Array) -> Array:
    return np.where(masses > 0, masses, np.inf)


def _last_argmin(values: Array) -> int:
    return len(values) - 1 - int(values[::-1].argmin())
