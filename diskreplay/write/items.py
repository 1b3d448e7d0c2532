"""Adding *items*: timeslices that the store never cuts or interprets, each with a cost.

An item can have a part in several tables, under one episode id. All those tables have the same
capacity, so a part stays at least as long as the item does in the first table, which has them all.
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


class ItemPart(NamedTuple):
    """The rows that items have in one table, joined.

    With the `lengths` [2, 0, 1], the first item has two rows, the second none, and the third one.
    """

    columns: Mapping[str, Any]
    lengths: Array


class Items(NamedTuple):
    """Items, and their parts by table. Every item has rows in the first."""

    costs: Array
    parts: Mapping[str, ItemPart]


def add_items(
    writer_of: Callable[[str], TableWriter],
    groups: Sequence[Items],
    capacity: int,
    counts: Mapping[str, int],
) -> None:
    """Add all, and add to the counters, for one commit; or do nothing."""
    for items in groups:
        if (highest := int(items.costs.max())) > capacity:
            raise CapacityError(
                f"An item of {highest:,} steps cannot fit the capacity of {capacity:,}. Cut it "
                "with timeslices(), or use a larger buffer."
            )
    tables = {name: writer_of(name) for items in groups for name in items.parts}
    writer = next(iter(tables.values())).writer

    def add() -> None:
        for table in tables.values():
            table.follow_changes()
        checked = _checked(tables, groups, capacity)
        if new := {n: schema for n, (schema, _) in checked.items() if tables[n].schema is None}:
            writer.commit(partial(_with_tables, schemas=new, capacity=capacity))
            checked = _checked(tables, groups, capacity)  # Another writer may have been quicker.
        for name, (schema, _) in checked.items():
            tables[name].open_appender(schema)
        writer.change(_append, groups, checked, counts)

    writer.add(add)


def measure(schema: Schema, columns: Columns, costs: Array) -> StepSize:
    """What these items take for each unit of their cost."""
    rows = row_count(columns)
    return StepSize.of_rows(schema, columns, len(costs) / rows).scaled(rows / np.sum(costs))


def _checked(
    tables: Mapping[str, TableWriter], groups: Sequence[Items], capacity: int
) -> dict[str, tuple[Schema, Columns]]:
    checked: dict[str, tuple[Schema, Columns]] = {}
    for costs, parts in groups:
        for name, part in parts.items():
            schema = tables[name].schema or Schema.infer(part.columns, items=True)
            if not schema.holds_items:
                raise SchemaError(f"Table {name!r} holds episodes, not items. Use a new path.")
            checked[name] = schema, schema.check_rows(part.columns)
            if tables[name].is_check_due():
                own_costs = costs[part.lengths > 0]
                tables[name].check_fit(
                    schema, capacity, partial(measure, *checked[name], own_costs)
                )
    return checked


def _append(
    draft: PendingWrites,
    groups: Sequence[Items],
    checked: Mapping[str, tuple[Schema, Columns]],
    counts: Mapping[str, int],
) -> None:
    for costs, parts in groups:
        first_id = draft.append(next(iter(parts)), Appender.take_episode_ids, len(costs))
        for name, (_, lengths) in parts.items():
            (present,) = lengths.nonzero()
            schema, columns = checked[name]
            rows = columns, lengths[present], costs[present], first_id + present
            draft.append_checked(schema, name, Appender.add_items, *rows)
    draft.count(counts)


def _with_tables(index: Index, schemas: Mapping[str, Schema], capacity: int) -> Index:
    for name, schema in schemas.items():
        if index.table(name).schema is None:
            index = with_schema(index, name, schema)
            index = index.with_table(name, index.table(name).with_capacity(capacity))
    return index
