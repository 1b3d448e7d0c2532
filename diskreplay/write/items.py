"""Adds *items*: timeslices that the store never cuts or interprets. RLlib's batches are items.

An item has a *cost*, which is what it counts against the capacity. Its rows can lie in several
tables under one episode id, and its rows in one table are a *part*. Every item has a part in the
first table. All these tables have the same capacity, and the others hold only some of the items,
so no part is evicted before the item's part in the first table.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import CapacityError, SchemaError
from diskreplay.segment.schema import Columns, Schema, row_count, with_schema
from diskreplay.storage.index import Index
from diskreplay.write.appender import Appender
from diskreplay.write.capacity import StepSize
from diskreplay.write.pending import PendingWrites
from diskreplay.write.table_writer import TableWriter

# By table: its schema, and the columns that passed that schema's checks.
_CheckedParts = Mapping[str, tuple[Schema, Columns]]


class ItemPart(NamedTuple):
    """The rows that some items have in one table, concatenated.

    With the `lengths` [2, 0, 1], the first item has two rows, the second none, and the third one.
    """

    columns: Mapping[str, Any]
    lengths: Array


class Items(NamedTuple):
    """Some items: the cost of each, and their parts by table. Each has rows in the first table."""

    costs: Array
    parts: Mapping[str, ItemPart]


def add_items(
    writer_of: Callable[[str], TableWriter],
    groups: Sequence[Items],
    capacity: int,
    counts: Mapping[str, int],
) -> None:
    """Add all `groups`, and add `counts` to the store's counters; or raise, and add nothing.

    One commit will store all of it. No two groups may share a table. Tables that have no schema yet
    are created, with this `capacity`.
    """
    for items in groups:
        highest_cost = int(items.costs.max())
        if highest_cost > capacity:
            raise CapacityError(
                f"An item of {highest_cost:,} steps cannot fit the capacity of {capacity:,}. Cut "
                "it with timeslices(), or use a larger buffer."
            )
    tables = {name: writer_of(name) for items in groups for name in items.parts}
    writer = next(iter(tables.values())).writer

    def check_and_append() -> None:
        for table in tables.values():
            table.follow_changes()
        checked = _check_parts(tables, groups, capacity)
        new_schemas = {
            name: schema for name, (schema, _) in checked.items() if tables[name].schema is None
        }
        if new_schemas:
            writer.commit(partial(_with_new_tables, schemas=new_schemas, capacity=capacity))
            # Another writer may have created the tables first, with other schemas.
            checked = _check_parts(tables, groups, capacity)
        for name, (schema, _) in checked.items():
            tables[name].open_appender(schema)
        writer.change(_append_items, groups, checked, counts)

    writer.add(check_and_append)


def measure(schema: Schema, columns: Columns, costs: Array) -> StepSize:
    """Return the disk and memory that these items take for each unit of their cost."""
    rows = row_count(columns)
    return StepSize.of_rows(schema, columns, len(costs) / rows).scaled(rows / np.sum(costs))


def _check_parts(
    tables: Mapping[str, TableWriter], groups: Sequence[Items], capacity: int
) -> _CheckedParts:
    """Check each part against its table's schema, and that the full table will fit the machine.

    A table that has no schema yet is checked against a schema inferred from its part.
    """
    checked = {}
    for costs, parts in groups:
        for name, part in parts.items():
            table = tables[name]
            schema = table.schema or Schema.infer(part.columns, items=True)
            if not schema.holds_items:
                raise SchemaError(f"Table {name!r} holds episodes, not items. Use a new path.")
            columns = schema.check_rows(part.columns)
            checked[name] = schema, columns
            if table.is_fit_check_due():
                costs_in_table = costs[part.lengths > 0]
                table.check_fit(schema, capacity, partial(measure, schema, columns, costs_in_table))
    return checked


def _append_items(
    draft: PendingWrites, groups: Sequence[Items], checked: _CheckedParts, counts: Mapping[str, int]
) -> None:
    """Buffer the checked parts. An item takes its id from the first table, and has it in all."""
    for costs, parts in groups:
        first_table = next(iter(parts))
        first_id = draft.update_appender(first_table, Appender.take_episode_ids, len(costs))
        for name, (_, lengths) in parts.items():
            (present,) = lengths.nonzero()
            schema, columns = checked[name]
            arguments = columns, lengths[present], costs[present], first_id + present
            draft.add_checked_rows(schema, name, Appender.add_items, *arguments)
    draft.add_counts(counts)


def _with_new_tables(index: Index, schemas: Mapping[str, Schema], capacity: int) -> Index:
    """Return `index` with these schemas and this capacity, for the tables that have no schema."""
    for name, schema in schemas.items():
        if index.table(name).schema is None:
            index = with_schema(index, name, schema)
            index = index.with_table(name, index.table(name).with_capacity(capacity))
    return index
