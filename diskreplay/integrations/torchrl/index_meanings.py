"""Which steps the indexes in `update_priority` mean, since evictions shift all indexes.

The first rule that fits decides:

| The indexes are | They mean |
|---|---|
| The tensor that a call returned, or a view of it | That call's steps |
| Those of one or more draws, whole and in order | Those draws' steps |
| All among one draw's | Its steps, unless a later `extend` or a waiting draw had them all too |
| Any others | The steps that have them now, unless waiting draws had them all |

A draw is *waiting* until all its priorities have come back. Where "unless" holds
and the steps differ, nothing is updated.
"""

import collections
import dataclasses
from collections.abc import Callable

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import UsageError

_CALLS_REMEMBERED = 64


@dataclasses.dataclass
class _Call:
    """A draw or an `extend`. `returned` is the caller's memory, and `indexes` our copy of it."""

    number: int
    returned: Array
    indexes: Array
    ids: Array
    # For each index, whether its priority has yet to come back.
    is_waiting: Array

    def note_updated(self, indexes: Array) -> None:
        """Priorities have come back for these."""
        self.is_waiting &= ~np.isin(self.indexes, indexes)

    def has_all(self, indexes: Array) -> bool:
        """Whether it gave each of these. One look rules most calls out."""
        return indexes[0] in self.indexes and bool(np.isin(indexes, self.indexes).all())

    def ids_of(self, indexes: Array) -> Array:
        """-1 for an index that it lacks."""
        order = self.indexes.argsort()
        rows = order[self.indexes.searchsorted(indexes, sorter=order) % len(order)]
        return np.where(self.indexes[rows] == indexes, self.ids[rows], -1)


class IndexMeanings:
    """Remembers the recent draws and extends of a prioritized storage, newest first."""

    def __init__(self) -> None:
        self._draws: collections.deque[_Call] = collections.deque(maxlen=_CALLS_REMEMBERED)
        self._extends: collections.deque[_Call] = collections.deque(maxlen=_CALLS_REMEMBERED)
        self._call_count = 0

    def note_draw(self, indexes: Array, ids: Array) -> None:
        """A draw has returned these indexes for these steps."""
        self._note(self._draws, indexes, ids)

    def note_extend(self, indexes: Array, ids: Array) -> None:
        """An `extend` has returned these indexes for these steps."""
        self._note(self._extends, indexes, ids)

    def note_update(self, ids: Array) -> None:
        """A draw's priorities have come back by its ids."""
        for draw in list(self._draws):
            if np.array_equal(draw.ids, ids):
                draw.is_waiting[:] = False
                return

    def ids_of(self, indexes: Array, present_ids: Callable[[Array], Array]) -> Array:
        """Return the steps that one or more indexes mean. `present_ids` looks indexes up now."""
        draws, extends = list(self._draws), list(self._extends)
        for call in (*draws, *extends):
            if np.may_share_memory(call.returned, indexes) and call.has_all(indexes):
                call.note_updated(indexes)
                return call.ids_of(indexes)
        if sources := _joined_draws(indexes, draws):
            ids = np.concatenate([draw.ids for draw in sources])
        elif whole := [draw for draw in draws if draw.has_all(indexes)]:
            sources = [whole[0], *(draw for draw in whole[1:] if draw.is_waiting.any())]
            meanings = [draw.ids_of(indexes) for draw in sources]
            later = [call for call in extends if call.number > sources[-1].number]
            if any(call.has_all(indexes) for call in later):
                meanings.append(present_ids(indexes))
            ids = _only_meaning(indexes, meanings)
        else:
            waiting = [draw.ids_of(indexes) for draw in draws if draw.is_waiting.any()]
            had_all = bool(waiting) and (np.max(waiting, axis=0) >= 0).all()
            return _only_meaning(indexes, [present_ids(indexes), *(waiting if had_all else ())])
        for draw in sources:
            draw.note_updated(indexes)
        return ids

    def _note(self, calls: collections.deque[_Call], indexes: Array, ids: Array) -> None:
        self._call_count += 1
        if len(indexes):
            is_waiting = np.ones(len(indexes), bool)
            calls.appendleft(_Call(self._call_count, indexes, indexes.copy(), ids, is_waiting))


def _joined_draws(indexes: Array, draws: list[_Call]) -> list[_Call]:
    """Return the draws whose indexes, one after the other, are these; or none."""
    sources = []
    while len(indexes):
        firsts = (d for d in draws if np.array_equal(d.indexes, indexes[: len(d.indexes)]))
        if (first := next(firsts, None)) is None:
            return []
        sources.append(first)
        indexes = indexes[len(first.indexes) :]
    return sources


def _only_meaning(indexes: Array, meanings: list[Array]) -> Array:
    """Return each index's step, or raise if the meanings differ. In those, -1 is no meaning."""
    ids: Array = np.max(meanings, axis=0)
    is_unclear = np.any([(found >= 0) & (found != ids) for found in meanings], axis=0)
    if is_unclear.any():
        raise UsageError(
            f"Index {indexes[is_unclear][0]} has meant several steps since recent batches, as "
            "steps were evicted. No priority was changed. Use update_tensordict_priority(batch), "
            "or the sampler's update_priorities with 'ids'."
        )
    return ids
