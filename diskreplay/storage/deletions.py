"""Prunes a table's list of deleted episode ids to those that can still matter.

An id matters while a listed segment has deleted steps of it, or a writer may add more to it. Only
an episode that was unfinished when it was deleted can grow, so the index notes those.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from diskreplay._util.arrays import Array
from diskreplay.storage import fields
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import Index, TableState

# Forgetting makes every handle read its catalogs anew, so it waits for this many ranges.
FEWEST_FORGOTTEN = 256
# No index tells whether a writer is alive, so only a count can bound the unfinished ranges. Past
# it, a writer that missed the deletion continues its episode, as if the earlier steps were evicted.
MOST_UNFINISHED_RANGES = 4096

# The attribute `deleted/<table>` is the note: {"ids": how many are deleted, "unfinished": ranges}.
_NOTE_PREFIX = "deleted/"


def with_deleted(
    index: Index, table: str, ids: Array, unfinished: Array, lost: Mapping[str, int]
) -> Index:
    """`index` with more deleted episodes, which had `lost` live steps in these segments."""
    state = index.table(table)
    may_grow = _may_grow(index, table).with_ids(unfinished)
    state = state.with_deletion(state.deleted.with_ids(ids), lost)
    return _with_note(index, table, state, may_grow)


def has_many_deleted_ranges(state: TableState) -> bool:
    """Whether the table lists so many deleted episodes that forgetting some may be worth it."""
    return state.deleted.range_count > FEWEST_FORGOTTEN


def without_needless_ids(index: Index) -> Index:
    """A change that forgets the ids that no longer matter, if they are half of a long list."""
    for table, state in index.tables.items():
        if not has_many_deleted_ranges(state):
            continue
        may_grow = _may_grow(index, table)
        # Without `dead` steps, a segment has deleted ones only among those that are evicted.
        in_segments = (IdRanges(segment.episodes) for segment in state.segments if segment.dead)
        # The last range always stays, so that an empty list means that nothing was ever deleted.
        kept = state.deleted.overlapping(may_grow.with_ranges(state.deleted.last(1), *in_segments))
        if state.deleted.range_count - kept.range_count >= max(kept.range_count, FEWEST_FORGOTTEN):
            index = _with_note(index, table, replace(state, deleted=kept), may_grow)
            # A handle that has not seen a deletion yet can no longer find it in the list.
            index = index.with_reload_mark()
    return index


def _may_grow(index: Index, table: str) -> IdRanges:
    """The deleted episodes that may be unfinished.

    A repair, or an older diskreplay, adds ids without updating the note. Then the note's count of
    ids is wrong, and any deleted episode may be unfinished.
    """
    deleted, note = index.table(table).deleted, index.attributes.get(_NOTE_PREFIX + table, {})
    with contextlib.suppress(*fields.MALFORMED):
        if note["ids"] == deleted.id_count:
            return IdRanges.from_pairs(note["unfinished"])
    return deleted.last(MOST_UNFINISHED_RANGES)


def _with_note(index: Index, table: str, state: TableState, may_grow: IdRanges) -> Index:
    # Ranges are forgotten whole, so the note need be no finer than they are.
    unfinished = state.deleted.overlapping(may_grow).last(MOST_UNFINISHED_RANGES)
    note = {"ids": state.deleted.id_count, "unfinished": list(map(list, unfinished.pairs()))}
    return index.with_table(table, state).with_attribute(_NOTE_PREFIX + table, note)
