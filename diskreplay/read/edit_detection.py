"""Tells whether stored steps were changed or removed between two versions of a table."""

from typing import NamedTuple

from diskreplay.segment.schema_changes import Generation, generation_of
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import REPAIRED, Index, LabelFile


class EditState(NamedTuple):
    """The parts of an index that change when a table's stored steps are edited.

    It is equal at two versions if only adds, the evictions that they cause, and merges lie between
    them. `generation` changes with `add_column` and `restore`, and `reload_mark` with a repair.
    """

    generation: Generation
    deleted: IdRanges
    labels: tuple[LabelFile, ...]
    capacity: int | None
    reload_mark: object


def edit_state_of(index: Index, table: str) -> EditState:
    """The table's `EditState` at this version. It is only for comparing with another."""
    state, reload_mark = index.table(table), index.attributes.get(REPAIRED)
    return EditState(
        generation_of(index, table), state.deleted, state.labels, state.capacity, reload_mark
    )


def hold_the_same_steps(old: Index, new: Index) -> bool:
    """Whether all tables have the same steps and values at both versions, in whatever files."""
    # `batches` counts the commits that added or changed steps, which a merge does not.
    return (old.store_id, old.batches) == (new.store_id, new.batches) and all(
        old.table(name).live == state.live and edit_state_of(old, name) == edit_state_of(new, name)
        for name, state in new.tables.items()
    )
