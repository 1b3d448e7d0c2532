"""A segment tree of float64 masses, in which all draws and all updates of a batch move together."""

import numpy as np

from diskreplay._arrays import Array, distinct

_BITS = 4
_FAN_OUT = 1 << _BITS
# Up to this size, a running sum over the top level costs less than one more level would.
_LARGEST_TOP = 8192
_BLOCK_BITS = 8
_ONES = np.ones(_FAN_OUT)
# This times a column of children is the mass before each child.
_BEFORE = np.tril(np.ones((_FAN_OUT, _FAN_OUT)), -1)
_MANY = 2048


class SumTree:
    """Parents are computed anew from their children, never adjusted, so no error builds up."""

    def __init__(self) -> None:
        # The leaves first.
        self._levels: list[Array] = [np.zeros(0)]
        self._running: Array | None = None
        # The least mass is looked for again only when the leaf that had it changes.
        self._least, self._least_at = np.inf, 0
        self._block_least: Array = np.zeros(0)
        self._block_is_stale: Array = np.zeros(0, bool)
        self.make_room(1)

    @property
    def total(self) -> float:
        """The sum of all masses."""
        return float(self._running_sums()[-1])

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
        self._levels, self._running = levels, None

    def masses(self, leaves: Array) -> Array:
        """The mass of each of `leaves`."""
        return self._levels[0].take(leaves)

    def set(self, leaves: Array, masses: Array) -> None:
        """Give leaves finite masses of 0 or more. A repeated leaf must get the same each time."""
        if not len(leaves):
            return
        below, *above = self._levels
        self._running = None
        self._block_is_stale[leaves >> _BLOCK_BITS] = True
        below[leaves] = masses
        least = masses.argmin()
        if masses[least] == 0:
            least = np.where(masses > 0, masses, np.inf).argmin()
        # Of equal masses the newest is kept, because it will be evicted last.
        if 0 < masses[least] <= self._least:
            self._least, self._least_at = float(masses[least]), int(leaves[least])
        nodes = leaves
        for level in above:
            nodes = nodes >> _BITS
            if len(nodes) > _MANY:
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
        running = self._running_sums()
        rest = shares * running[-1]
        # In rising order, the searches take the same branches and so run twice as fast.
        order = rest.argsort()
        nodes: Array = np.empty_like(order)
        nodes[order] = running[1:-1].searchsorted(rest.take(order), "right")
        rest -= running.take(nodes)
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

    def _running_sums(self) -> Array:
        if self._running is None:
            running = np.zeros(len(self._levels[-1]) + 1)
            self._levels[-1].cumsum(out=running[1:])
            self._running = running
        return self._running

    def _find_least(self) -> None:
        blocks = self._levels[0].reshape(-1, 1 << _BLOCK_BITS)
        (stale,) = self._block_is_stale.nonzero()
        for start in range(0, len(stale), _MANY):
            some = stale[start : start + _MANY]
            self._block_least[some] = _positive(blocks[some]).min(axis=1)
        self._block_is_stale[stale] = False
        block = _last_least(self._block_least)
        self._least_at = (block << _BLOCK_BITS) + _last_least(_positive(blocks[block]))
        self._least = float(self._block_least[block])


def _positive(masses: Array) -> Array:
    return np.where(masses > 0, masses, np.inf)


def _last_least(values: Array) -> int:
    return len(values) - 1 - int(values[::-1].argmin())
