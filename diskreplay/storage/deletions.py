"""Keeps a table's list of deleted episodes to those that can still matter.

An id matters while a listed segment has deleted steps of it, or a writer may add more to it. Only
an episode that was unfinished when it was deleted can grow, so the index notes those.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from diskreplay._arrays import Array
from diskreplay.storage import fields
from diskreplay.storage.index import REPAIRED, Index, TableState
from diskreplay.storage.ranges import IdRanges

# Forgetting makes every handle read its catalogs anew, so it waits for this many ranges.
FEWEST_FORGOTTEN = 256
# No index tells whether a writer is alive, so only a count can limit these. Past it, a writer that
# slept through the deletion goes on with its episode, as if the steps before had been evicted.
MOST_UNFINISHED_RANGES = 4096

# With a table's name, the attribute that notes its unfinished deleted episodes.
_NOTE = "deleted/"


def with_deleted(
    index: Index, table: str, ids: Array, unfinished: Array, lost: Mapping[str, int]
) -> Index:
    """`index` with more deleted episodes, which had `lost` live steps in these segments."""
    state = index.table(table)
    may_grow = _may_grow(index, table).with_ids(unfinished)
    return _noted(index, table, state.with_deletion(state.deleted.with_ids(ids), lost), may_grow)


def is_long(state: TableState) -> bool:
    """Whether the table lists so many deleted episodes that forgetting some may be worth it."""
    return state.deleted.range_count > FEWEST_FORGOTTEN


def without_needless(index: Index) -> Index:
    """A change that forgets what no longer matters, wherever that is half of a long list."""
    for table, state in index.tables.items():
        if not is_long(state):
            continue
        may_grow = _may_grow(index, table)
        # Without `dead` steps, a segment has deleted ones only among those that are evicted.
        covers = (IdRanges(segment.episodes) for segment in state.segments if segment.dead)
        # One range always stays, to tell that ids may have been deleted.
        kept = state.deleted.overlapping(may_grow.with_ranges(state.deleted.last(1), *covers))
        if state.deleted.range_count - kept.range_count >= max(kept.range_count, FEWEST_FORGOTTEN):
            index = _noted(index, table, replace(state, deleted=kept), may_grow)
            # A handle that has not seen a deletion yet can no longer find it in the list.
            index = index.with_attribute(REPAIRED, index.version)
    return index


def _may_grow(index: Index, table: str) -> IdRanges:
    """The deleted episodes that may be unfinished.

    A repair, or a diskreplay that keeps no note, only adds ids. So the note is out of date exactly
    if its count of them is, and then any may be unfinished.
    """
    deleted, note = index.table(table).deleted, index.attributes.get(_NOTE + table, {})
    with contextlib.suppress(*fields.MALFORMED):
        if note["ids"] == deleted.id_count:
            return IdRanges.from_pairs(note["unfinished"])
    return deleted.last(MOST_UNFINISHED_RANGES)


def _noted(index: Index, table: str, state: TableState, may_grow: IdRanges) -> Index:
    # Ranges are forgotten whole, so the note need be no finer than they are.
    unfinished = state.deleted.overlapping(may_grow).last(MOST_UNFINISHED_RANGES)
    note = {"ids": state.deleted.id_count, "unfinished": list(map(list, unfinished.pairs()))}
    return index.with_table(table, state).with_attribute(_NOTE + table, note)
