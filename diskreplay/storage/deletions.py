"""Records deleted episodes in the index, and forgets their ids once they no longer matter.

A deleted episode's id matters while a listed segment holds deleted steps of the episode, or while a
writer may still add steps to it. Only an episode that was unfinished when it was deleted can grow,
so the index keeps a *note* of those episodes for each table.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from diskreplay._util.arrays import Array
from diskreplay.storage import fields
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import Index, TableState

# Forgetting ids makes every handle rebuild its catalogs, so it waits until this many ranges can go.
FEWEST_FORGOTTEN = 256
# The index cannot tell whether a writer is alive, so only a fixed limit can bound the unfinished
# ranges. Once an id is forgotten for this reason, a writer that missed the deletion continues the
# episode, as if its earlier steps had been evicted.
MOST_UNFINISHED_RANGES = 4096

# The note is the attribute `deleted/<table>`:
# {"ids": how many ids the table lists as deleted, "unfinished": [start, stop] ranges among them}.
_NOTE_PREFIX = "deleted/"


def with_deleted(
    index: Index, table: str, ids: Array, unfinished: Array, lost: Mapping[str, int]
) -> Index:
    """Return `index` with the episodes `ids` deleted, of which `unfinished` may still grow.

    `lost` says, by file name, how many live steps each segment loses.
    """
    state = index.table(table)
    may_grow = _may_grow(index, table).with_ids(unfinished)
    state = state.with_deletion(state.deleted.with_ids(ids), lost)
    return _with_note(index, table, state, may_grow)


def has_many_deleted_ranges(state: TableState) -> bool:
    """Whether the table lists so many deleted episodes that forgetting some may be worthwhile."""
    return state.deleted.range_count > FEWEST_FORGOTTEN


def without_needless_ids(index: Index, pruned: Mapping[str, IdRanges]) -> Index:
    """Return `index` without the deleted ids that no longer matter, if half a long list can go.

    `pruned` has, by table, the deleted ids whose labels were just removed. A table with labels
    forgets no other id, since only the id tells that such labels must go.
    """
    for table, state in index.tables.items():
        if (kept := ids_to_keep(index, table)) == state.deleted:
            continue
        kept_or_pruned = kept.with_ranges(pruned.get(table, IdRanges()))
        if not state.labels or kept_or_pruned.covers(state.deleted):
            index = _with_note(index, table, replace(state, deleted=kept), _may_grow(index, table))
            # A handle that has not seen a deletion yet can no longer find it in the list.
            index = index.with_reload_mark()
    return index


def ids_to_keep(index: Index, table: str) -> IdRanges:
    """Return the table's deleted ids that `without_needless_ids` would leave."""
    state = index.table(table)
    if not has_many_deleted_ranges(state):
        return state.deleted
    # If a segment has no `dead` steps, any steps of deleted episodes in it are evicted anyway.
    in_segments_with_dead = (
        IdRanges(segment.episodes) for segment in state.segments if segment.dead
    )
    # The last range always stays, so that an empty list means that nothing was ever deleted.
    may_matter = _may_grow(index, table).with_ranges(state.deleted.last(1), *in_segments_with_dead)
    still_needed = state.deleted.overlapping(may_matter)
    needless_count = state.deleted.range_count - still_needed.range_count
    is_worthwhile = needless_count >= max(still_needed.range_count, FEWEST_FORGOTTEN)
    return still_needed if is_worthwhile else state.deleted


def _may_grow(index: Index, table: str) -> IdRanges:
    """Return the ids of the deleted episodes that may be unfinished.

    A repair, or an older diskreplay, adds ids without updating the note. Then the note's count of
    ids is wrong, and any deleted episode may be unfinished.
    """
    deleted = index.table(table).deleted
    note = index.attributes.get(_NOTE_PREFIX + table, {})
    with contextlib.suppress(*fields.MALFORMED):
        if note["ids"] == deleted.id_count:
            return IdRanges.from_pairs(note["unfinished"])
    return deleted.last(MOST_UNFINISHED_RANGES)


def _with_note(index: Index, table: str, state: TableState, may_grow: IdRanges) -> Index:
    """Return `index` with the table in this `state`, and with a note that matches the state."""
    # Only whole ranges of deleted ids are forgotten, so the note lists whole ranges too.
    unfinished = state.deleted.overlapping(may_grow).last(MOST_UNFINISHED_RANGES)
    note = {"ids": state.deleted.id_count, "unfinished": list(map(list, unfinished.pairs()))}
    return index.with_table(table, state).with_attribute(_NOTE_PREFIX + table, note)
