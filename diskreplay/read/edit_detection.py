"""Tells whether stored steps were changed or removed between two versions of a table."""

from typing import NamedTuple

from diskreplay.segment.schema_changes import Generation, generation_of
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import REPAIRED, Index, LabelFile


class EditState(NamedTuple):
    """Equal for two versions if only adds, their evictions and merges lie between them."""

    generation: Generation
    deleted: IdRanges
    labels: tuple[LabelFile, ...]
    capacity: int | None
    reload_mark: object


def edit_state_of(index: Index, table: str) -> EditState:
    """The relabellings, restores, deletions, labels, resizes and repairs up to this version."""
    state, reload_mark = index.table(table), index.attributes.get(REPAIRED)
    return EditState(
        generation_of(index, table), state.deleted, state.labels, state.capacity, reload_mark
    )


def hold_the_same_steps(old: Index, new: Index) -> bool:
    """Whether all tables read alike at both versions, whatever files their steps are in."""
    return (old.store_id, old.batches) == (new.store_id, new.batches) and all(
        old.table(name).live == state.live and edit_state_of(old, name) == edit_state_of(new, name)
        for name, state in new.tables.items()
    )
