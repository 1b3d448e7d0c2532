"""Reads one policy's items, by gathering their parts from all the tables that hold them.

`packing.py` explains items, their parts and the suffixes of their tables. In each table, an item is
an episode with a single timeslice. So an item is named either by its episode id, which is the same
in all tables, or by its slice row in the main table.
"""

from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.errors import CorruptionError, SchemaError
from diskreplay.read.column_selection import ColumnSelection
from diskreplay.read.live_steps import LiveSteps
from diskreplay.read.table_reader import TableReader
from diskreplay.rllib.packing import ITEM_ROWS, MAIN, POLICIES, RETURNS, SEQUENCES
from diskreplay.segment.schema import ITEM_PRIORITY, Schema
from diskreplay.storage.index import Index
from diskreplay.store.handle import Handle
from diskreplay.write.items import ItemPart, Items


def item_ids_at(steps: LiveSteps, slice_rows: Array) -> Array:
    """Return the episode ids of the items in these slice rows."""
    return steps.episode_ids(steps.episodes_of(slice_rows))


def find_items(steps: LiveSteps, episode_ids: Array) -> Array:
    """Return the slice row of each of these items, or -1 for an item that is not live."""
    rows = steps.find_episodes(episode_ids)
    is_live = rows >= 0
    rows[is_live] = steps.last_slices(rows[is_live])
    return rows


class _PartTable(NamedTuple):
    """A table that holds one part of the items. `selection` has the columns that users see."""

    reader: TableReader
    schema: Schema
    selection: ColumnSelection


class ItemReader:
    """Reads the items whose main table is that of `handle`. The caller holds the read lock.

    It also serves the selector as its `DrawBounds`, by `stride` and `bounds`.
    """

    stride = 1

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        # By suffix, the main table included; and the index in which they were last looked for.
        self._tables: dict[str, _PartTable] = {}
        self._index: Index | None = None
        # By suffix: the live steps of all tables but the main one, as of `update_side_tables`.
        self._side_steps: dict[str, LiveSteps] = {}

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        """Return the start and stop of each item's drawable timesteps. The stop is always 1.

        Only an item's first step can be drawn, so that long items are no likelier than short ones.
        """
        return steps.bounds(episode_rows)[0], np.ones(len(episode_rows), np.int64)

    def update_side_tables(self) -> bool:
        """Bring the other tables up to date, after the caller has done so for the main table.

        Returns False if a commit came in between, so that the tables are at different versions. The
        caller must then update the main table and call this again.
        """
        tables = self._find_tables()
        self._side_steps = {
            suffix: table.reader.current() for suffix, table in tables.items() if suffix != MAIN
        }
        versions = {table.reader.version for table in tables.values()}
        index_version = None if self._index is None else self._index.version
        return not self._side_steps or versions == {index_version}

    def read(self, steps: LiveSteps, slice_rows: Array) -> Items:
        """Read the live items in these slice rows of the main table, whose steps are `steps`."""
        parts = {MAIN: self._read_part(MAIN, steps, slice_rows)}
        if self._side_steps:
            episode_ids = item_ids_at(steps, slice_rows)
            for suffix, side_steps in self._side_steps.items():
                side_rows = find_items(side_steps, episode_ids)
                # A multi-agent item has no part for a policy that did not act in it.
                has_part = side_rows >= 0
                if has_part.any():
                    columns, part_lengths = self._read_part(suffix, side_steps, side_rows[has_part])
                    lengths = np.zeros_like(side_rows)
                    lengths[has_part] = part_lengths
                    parts[suffix] = ItemPart(columns, lengths)
            self._refuse_incomplete(parts)
        return Items(steps.costs(slice_rows), parts)

    def size_bytes(self, steps: LiveSteps) -> int:
        """Return the memory that all live items would take as arrays."""
        live_ids = steps.episode_ids(steps.live_episodes()) if self._side_steps else NO_INDEXES
        size = 0
        for suffix, (_, schema, selection) in self._tables.items():
            if suffix == MAIN:
                row_count = steps.count
            else:
                # A side table may still hold parts of items that the main table has evicted.
                side_steps = self._side_steps[suffix]
                episode_rows = side_steps.find_episodes(live_ids)
                row_count = int(side_steps.bounds(episode_rows[episode_rows >= 0])[1].sum())
            if ITEM_ROWS not in schema.tree:  # That column is ours, and not part of a batch.
                size += row_count * schema.row_bytes(selection.paths)
        return size

    def mean_size(self, steps: LiveSteps, item_count: int) -> tuple[float, float]:
        """Estimate an item's rows and bytes, quickly.

        Unlike `size_bytes`, this also counts the buffer's own columns, and the parts of evicted
        items that side tables still hold.
        """
        all_steps = (steps, *self._side_steps.values())
        size = sum(table.count * table.schema.step_bytes for table in all_steps)
        return steps.count / item_count, size / item_count

    def refuse_other_layout(self, items: Items) -> None:
        """Raise unless new items have the same kinds of parts as the items stored before them."""
        tables = self._find_tables()
        if MAIN in tables:
            holds_multi_agent = ITEM_ROWS in tables[MAIN].schema.tree
            if holds_multi_agent != (ITEM_ROWS in items.parts[MAIN].columns):
                kind = "multi-agent" if holds_multi_agent else "plain"
                raise SchemaError(
                    f"This buffer holds {kind} batches, and cannot mix the two kinds."
                )
        for suffix in items.parts.keys() & tables.keys():
            for further_suffix, column in ((SEQUENCES, "seq_lens"), (RETURNS, "returns_to_go")):
                is_stored = suffix + further_suffix in tables
                if is_stored != (suffix + further_suffix in items.parts):
                    verb = "has" if is_stored else "lacks"
                    raise SchemaError(
                        f"The first batch {verb} {column!r}, and later ones need the same columns."
                    )

    def _find_tables(self) -> dict[str, _PartTable]:
        """Return the part tables by suffix, after adding any that are new in the current index."""
        index, main_name = self.handle.log.index, self.handle.name
        if index is self._index:
            return self._tables
        for name in index.tables:
            suffix = name.removeprefix(main_name)
            is_part_table = name == main_name or name.startswith(main_name + "/")
            if is_part_table and suffix not in self._tables:
                reader = self.handle.reader_of(name)
                schema = reader.schema
                if schema is not None:
                    column_names = [column for column in schema.tree if column != ITEM_PRIORITY]
                    selection = ColumnSelection.named(schema, column_names)
                    self._tables[suffix] = _PartTable(reader, schema, selection)
        self._index = index
        return self._tables

    def _read_part(self, suffix: str, steps: LiveSteps, slice_rows: Array) -> ItemPart:
        """Read all rows of these timeslices from one table."""
        addresses, lengths = steps.item_addresses(slice_rows)
        return ItemPart(self._tables[suffix].selection.read(steps, addresses), lengths)

    def _refuse_incomplete(self, parts: dict[str, ItemPart]) -> None:
        """Raise if one of the items that were read lacks a part, as after a lost file."""
        main_part = parts[MAIN]
        if ITEM_ROWS in main_part.columns:
            rows_read = sum(
                part.lengths for suffix, part in parts.items() if suffix.startswith(POLICIES)
            )
            is_complete = (main_part.columns[ITEM_ROWS] == rows_read).all()
        else:  # Every plain item has rows in every table.
            is_complete = all(
                suffix in parts and parts[suffix].lengths.all() for suffix in self._side_steps
            )
        if len(main_part.lengths) and not is_complete:
            raise CorruptionError(
                f"An item of table {self.handle.name!r} in {self.handle.location} has lost one "
                "of its parts. Restore the store from a copy, or load a state with set_state()."
            )
