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
from diskreplay.segment.schema import Schema, Steps
from diskreplay.storage.index import Index
from diskreplay.store.store import Store
from diskreplay.store.table import Table
from diskreplay.write.appender import Appender
from diskreplay.write.capacity import StepSize
from diskreplay.write.pending import Pending


class Part(NamedTuple):
    """The rows that items have in one table, joined. An item with a length of 0 has none."""

    columns: Mapping[str, Any]
    lengths: Array


class Items(NamedTuple):
    """Items, and their parts by table. Every item has rows in the first."""

    costs: Array
    parts: Mapping[str, Part]


class ItemIntake:
    """The way in for the items of one store. The caller holds the gate."""

    def __init__(self, store: Store, capacity: int) -> None:
        self._store = store
        self._capacity = capacity
        # For each table, the version at which there was last seen to be room.
        self._checked_at: dict[str, int] = {}
        self._soundly_estimated: set[str] = set()

    def add(self, groups: Sequence[Items], counts: Mapping[str, int]) -> None:
        """Add all, and add to the counters, for one commit; or do nothing.

        `Writer.make_room` must have come just before.
        """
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
        for name in checked.keys() - writer.pending.appenders.keys():
            writer.open_table(name, checked[name][0], {})

        def append(draft: Pending) -> None:
            for costs, parts in groups:
                first_id = draft.append(next(iter(parts)), Appender.take_episode_ids, len(costs))
                for name, (_, lengths) in parts.items():
                    (which,) = lengths.nonzero()
                    rows = checked[name][1], lengths[which], costs[which], first_id + which
                    draft.append(name, Appender.add_items, *rows)
            draft.count(counts)

        writer.change(append)
        writer.added()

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
        if self._checked_at.get(table.name) == version:
            return
        upkeep = table.session.require_writer().upkeep
        table.guard.watch(table.state, self._capacity, upkeep)
        if table.name not in self._soundly_estimated:
            self._estimate(table, schema, steps, costs)
        self._checked_at[table.name] = version

    def _estimate(self, table: Table, schema: Schema, steps: Steps, costs: Array) -> None:
        size = StepSize.of_table(schema, table.state)
        if size is None or size.rough:
            size = measure(schema, steps, costs)
        prioritized = schema.priorities is not None
        table.guard.check(
            schema, table.state, self._capacity, size, writes=True, prioritized=prioritized
        )
        if not size.rough:
            self._soundly_estimated.add(table.name)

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
