"""Adding items: timeslices that the store never cuts or interprets, each with a cost.

An item can have a part in several tables, under one episode id. All those tables have the same
capacity, so a part stays at least as long as the item does in the first table, which has them all.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from diskreplay._arrays import Array
from diskreplay.errors import CapacityError, SchemaError
from diskreplay.storage.index import Index
from diskreplay.store.capacity import StepSize
from diskreplay.store.schema import Schema, Steps
from diskreplay.store.store import Store
from diskreplay.store.table import Table
from diskreplay.store.writer import Writer


class Part(NamedTuple):
    """The rows that items have in one table, joined. An item with a length of 0 has none."""

    columns: Mapping[str, Any]
    lengths: Array


class Items(NamedTuple):
    """Items, and their parts by table. Every item has rows in the first."""

    costs: Array
    parts: Mapping[str, Part]


class ItemIntake:
    """The way in for the items of one store. The caller holds the session's lock."""

    def __init__(self, store: Store, capacity: int) -> None:
        self._store = store
        self._capacity = capacity
        # The version at which a table's rough estimate was made; None once it is sound.
        self._estimated_at: dict[str, int | None] = {}

    def add(self, groups: Sequence[Items]) -> None:
        """Add all, for one commit, or none. `Writer.wait_for_room` must have come just before."""
        writer = self._store._session.require_writer()
        for items in groups:
            if (highest := int(items.costs.max())) > self._capacity:
                raise CapacityError(
                    f"An item of {highest:,} steps cannot fit the capacity of {self._capacity:,}. "
                    "Cut it with timeslices(), or use a larger buffer."
                )
        checked = self._check(groups)
        if new := {n: s for n, (s, _) in checked.items() if self._table(n).schema is None}:
            writer.commit(lambda index: self._with_tables(index, new))
            checked = self._check(groups)  # Another writer may have been quicker.
        appenders = {name: writer.appender(name, schema) for name, (schema, _) in checked.items()}
        with writer.reporting("Nothing was added."):
            for items in groups:
                for place, name in enumerate(items.parts):
                    steps = len(checked[name][1].columns[0])
                    appenders[name].ids.reserve(steps, 0 if place else len(items.costs))
        self._append(writer, groups, {name: steps for name, (_, steps) in checked.items()})
        writer.added()

    def _append(self, writer: Writer, groups: Sequence[Items], steps: Mapping[str, Steps]) -> None:
        buffers = [writer.pending.open[name] for name in steps]
        before = [(each.steps.count, each.slots.count, each.surplus_cost) for each in buffers]
        try:
            for costs, parts in groups:
                first_id = writer.appenders[next(iter(parts))].ids.episodes.take(len(costs))
                for name, (_, lengths) in parts.items():
                    (which,) = lengths.nonzero()
                    appender = writer.appenders[name]
                    appender.add_items(steps[name], lengths[which], costs[which], first_id + which)
        except BaseException:
            for buffer, counts in zip(buffers, before, strict=True):
                buffer.steps.count, buffer.slots.count, buffer.surplus_cost = counts
            raise

    def _check(self, groups: Sequence[Items]) -> dict[str, tuple[Schema, Steps]]:
        checked = {}
        for costs, parts in groups:
            for name, part in parts.items():
                table = self._table(name)
                schema = table.schema or Schema.infer(part.columns, items=True)
                if not schema.holds_items:
                    raise SchemaError(f"Table {name!r} holds episodes, not items. Use a new path.")
                checked[name] = schema, schema.check_rows(part.columns)
                self._check_room(table, *checked[name], costs[part.lengths > 0])
        return checked

    def _check_room(self, table: Table, schema: Schema, steps: Steps, costs: Array) -> None:
        version = table.session.log.index.version
        if self._estimated_at.get(table.name, 0) in (None, version):
            return
        size = StepSize.of_table(schema, table.state)
        if size is None or size.rough:
            size = measure(schema, steps, costs)
        prioritized = schema.priorities is not None
        table.guard.check(
            schema, table.state, self._capacity, size, writes=True, prioritized=prioritized
        )
        self._estimated_at[table.name] = version if size.rough else None

    def _with_tables(self, index: Index, schemas: Mapping[str, Schema]) -> Index:
        for name, schema in schemas.items():
            if (state := index.table(name)).schema is None:
                state = replace(state, schema=schema.to_json(), holds_items=True)
                index = index.with_table(name, state.with_capacity(self._capacity))
        return index

    def _table(self, name: str) -> Table:
        return self._store._parts(name)[0]


def measure(schema: Schema, steps: Steps, costs: Array) -> StepSize:
    """What these items take for each unit of their cost."""
    rows = len(steps.columns[0])
    return StepSize.of_rows(schema, steps.columns, len(costs) / rows).scaled(rows / np.sum(costs))
