"""Detects a schema change or a restore since some version of a table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from diskreplay._util.validation import listed
from diskreplay.segment.paths import shown_path
from diskreplay.segment.schema import Schema
from diskreplay.storage import restoring
from diskreplay.storage.index import Index


class Generation(NamedTuple):
    """A table's schema and its last restore. Adding or deleting steps changes neither.

    Unflushed rows belong to the generation in which they were added, and must be adapted before
    they can be committed to another.

    Attributes:
        schema: The schema's JSON; None while the table has no columns.
        restored: A value that changes with each restore of the table; None before the first.
    """

    schema: Mapping[str, Any] | None
    restored: object


def generation_of(index: Index, table: str) -> Generation:
    """Return the table's generation at the version of `index`."""
    return Generation(index.table(table).schema, restoring.mark(index, table))


def change_since(generation: Generation, index: Index, table: str) -> str:
    """Say, for an error message, why the table at `index` is no longer in this generation."""
    current = generation_of(index, table)
    if (
        current.restored != generation.restored
        or generation.schema is None
        or current.schema is None
    ):
        return f"table {table!r} was restored to an earlier version"
    old, new = (
        Schema.from_json(stored or {}, items=False)
        for stored in (generation.schema, current.schema)
    )
    changed = [
        shown_path(column.keys)
        for path, column in new.columns.items()
        if not new.has_same_column(old, path)
    ]
    return f"the column {listed(changed)} of table {table!r} was added or replaced"
