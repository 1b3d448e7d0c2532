"""Detects a change of columns, or a restore, since some version of a table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from diskreplay._util.validation import listed
from diskreplay.segment.paths import shown_path
from diskreplay.segment.schema import Schema
from diskreplay.storage import restoring
from diskreplay.storage.index import Index


class Generation(NamedTuple):
    """A table's columns, and its last restore. Adding steps or deleting them changes neither."""

    schema: Mapping[str, Any] | None
    restored: object


def generation_of(index: Index, table: str) -> Generation:
    """That of a table at this version."""
    return Generation(index.table(table).schema, restoring.mark(index, table))


def change_since(generation: Generation, index: Index, table: str) -> str:
    """For a message: what has happened to the table, which has another basis now."""
    now = generation_of(index, table)
    if now.restored != generation.restored or generation.schema is None or now.schema is None:
        return f"table {table!r} was restored to an earlier version"
    old, new = (
        Schema.from_json(each or {}, items=False) for each in (generation.schema, now.schema)
    )
    names = [shown_path(c.keys) for p, c in new.columns.items() if not new.has_same_column(old, p)]
    return f"the column {listed(names)} of table {table!r} was added or replaced"
