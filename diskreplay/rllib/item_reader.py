"""Reads one buffer's items from all the tables that hold their parts."""

from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.errors import CorruptionError, SchemaError
from diskreplay.read.column_selection import ColumnSelection
from diskreplay.read.live_steps import LiveSteps
from diskreplay.read.table_reader import TableReader
from diskreplay.rllib.packing import ITEM_ROWS, OWN, POLICIES, RETURNS, SEQUENCES
from diskreplay.segment.schema import ITEM_PRIORITY, Schema
from diskreplay.storage.index import Index
from diskreplay.store.handle import Handle
from diskreplay.write.items import ItemPart, Items


def ids_of(steps: LiveSteps, rows: Array) -> Array:
    """The episode ids of the items in these slice rows."""
    return steps.episode_ids(steps.episodes_of(rows))


def rows_of(steps: LiveSteps, ids: Array) -> Array:
    """The slice row of each live item, or -1."""
    rows = steps.find_episodes(ids)
    rows[rows >= 0] = steps.last_slices(rows[rows >= 0])
    return rows


class _PartTable(NamedTuple):
    reader: TableReader
    schema: Schema
    selection: ColumnSelection


class ItemReader:
    """An item is an episode of one timeslice, and is named by its slice row in the buffer's table.

    Its other parts are in the tables whose names add a *suffix* to that table's. The caller has the
    source's gate.
    """

    stride, spans_episodes = 1, False

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self._index: Index | None = None
        # By suffix; only the first has `OWN`.
        self._tables: dict[str, _PartTable] = {}
        self._others: dict[str, LiveSteps] = {}

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        """An item is drawn by its first step."""
        return steps.bounds(episode_rows)[0], np.ones(len(episode_rows), np.int64)

    def update_parts(self) -> bool:
        """After the buffer's own table: bring the others to its version. False if they are past."""
        tables = self._known_tables()
        self._others = {suffix: tables[suffix].reader.current() for suffix in tables if suffix}
        versions = {table.reader.version for table in tables.values()}
        return not self._others or versions == {self._index and self._index.version}

    def read(self, steps: LiveSteps, rows: Array) -> Items:
        """The live items in these slice rows of the buffer's own table."""
        parts = {OWN: self._part(OWN, steps, rows)}
        if self._others:
            ids = ids_of(steps, rows)
            for suffix, other in self._others.items():
                other_rows = rows_of(other, ids)
                if (found := other_rows >= 0).any():
                    columns, lengths = self._part(suffix, other, other_rows[found])
                    parts[suffix] = ItemPart(columns, np.zeros_like(other_rows))
                    parts[suffix].lengths[found] = lengths
            self._refuse_incomplete(parts)
        return Items(steps.costs(rows), parts)

    def size_bytes(self, steps: LiveSteps) -> int:
        """What the live items would take as arrays."""
        size, ids = 0, steps.episode_ids(steps.live_episodes()) if self._others else NO_INDEXES
        for suffix, (_, schema, selection) in self._tables.items():
            count = steps.count
            if suffix:
                rows = self._others[suffix].find_episodes(ids)
                count = int(self._others[suffix].bounds(rows[rows >= 0])[1].sum())
            if ITEM_ROWS not in schema.tree:
                size += count * schema.row_bytes(selection.paths)
        return size

    def mean_size(self, steps: LiveSteps, items: int) -> tuple[float, float]:
        """Roughly, the rows and the bytes of an item: parts of evicted items may still count."""
        size = sum(each.count * each.schema.step_bytes for each in (steps, *self._others.values()))
        return steps.count / items, size / items

    def refuse_other_kinds(self, items: Items) -> None:
        """Raise if the items lack a part that earlier ones have, or the other way round."""
        known = self._known_tables()
        if OWN in known:
            was_multi_agent = ITEM_ROWS in known[OWN].schema.tree
            if was_multi_agent != (ITEM_ROWS in items.parts[OWN].columns):
                kind = "multi-agent" if was_multi_agent else "plain"
                raise SchemaError(
                    f"This buffer holds {kind} batches, and cannot mix the two kinds."
                )
        for name in items.parts.keys() & known.keys():
            for suffix, column in ((SEQUENCES, "seq_lens"), (RETURNS, "returns_to_go")):
                if (name + suffix in known) != (name + suffix in items.parts):
                    has = "has" if name + suffix in known else "lacks"
                    raise SchemaError(
                        f"The first batch {has} {column!r}, and later ones need the same columns."
                    )

    def _known_tables(self) -> dict[str, _PartTable]:
        index, own = self.handle.store_reader.log.index, self.handle.name
        if index is not self._index:
            for name in index.tables:
                suffix = name.removeprefix(own)
                if suffix not in self._tables and (name == own or name.startswith(own + "/")):
                    reader = self.handle.other(name).reader
                    if (schema := reader.schema) is not None:
                        names = [column for column in schema.tree if column != ITEM_PRIORITY]
                        self._tables[suffix] = _PartTable(
                            reader, schema, ColumnSelection.named(schema, names)
                        )
            self._index = index
        return self._tables

    def _part(self, suffix: str, steps: LiveSteps, rows: Array) -> ItemPart:
        addresses, lengths = steps.item_addresses(rows)
        return ItemPart(self._tables[suffix].selection.read(steps, addresses), lengths)

    def _refuse_incomplete(self, parts: dict[str, ItemPart]) -> None:
        own = parts[OWN]
        if ITEM_ROWS in own.columns:
            found = sum(
                part.lengths for suffix, part in parts.items() if suffix.startswith(POLICIES)
            )
            is_whole = (own.columns[ITEM_ROWS] == found).all()
        else:
            is_whole = all(
                suffix in parts and parts[suffix].lengths.all() for suffix in self._others
            )
        if len(own.lengths) and not is_whole:
            raise CorruptionError(
                f"An item of table {self.handle.name!r} in {self.handle.location} has lost one "
                "of its parts. Restore the store from a copy, or load a state with set_state()."
            )
