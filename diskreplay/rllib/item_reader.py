"""Reads one buffer's items from all the tables that hold their parts."""

import numpy as np

from diskreplay._arrays import NO_INDEXES, Array, spread
from diskreplay.errors import CorruptionError, SchemaError
from diskreplay.read.catalog import Catalog
from diskreplay.read.selection import Selection
from diskreplay.rllib.packing import ITEM_ROWS, OWN, POLICIES, RETURNS, SEQUENCES
from diskreplay.segment.schema import ITEM_PRIORITY
from diskreplay.storage.index import Index
from diskreplay.store.items import Items, Part
from diskreplay.store.store import Store
from diskreplay.store.table import Table


def ids_of(catalog: Catalog, rows: Array) -> Array:
    """The episode ids of the items in these rows."""
    return catalog.episodes.id.take(catalog.slices.episode.take(rows))


def rows_of(catalog: Catalog, ids: Array) -> Array:
    """The row of each live item, or -1."""
    rows = catalog.find_episodes(ids)
    rows[rows >= 0] = catalog.episodes.last_slice[rows[rows >= 0]]
    return rows


class ItemReader:
    """An item is an episode of one timeslice. Its *row* is that of the timeslice in the catalog.

    The caller is in a read of the session's gate.
    """

    stride = 1

    def __init__(self, store: Store, name: str) -> None:
        self.table = store._parts(name)[0]
        self._store = store
        self._index: Index | None = None
        self._tables: dict[str, tuple[Table, Selection]] = {}
        self._catalogs: dict[str, Catalog] = {}

    def bounds(self, catalog: Catalog, episodes: Array) -> tuple[Array, Array]:
        """An item is drawn by its first row."""
        return catalog.episodes.first.take(episodes), np.ones(len(episodes), np.int64)

    def sync_parts(self) -> bool:
        """After the buffer's own table: bring the others to its version. False if they are past."""
        self._catalogs = {kind: table.sync() for kind, (table, _) in self._kinds().items() if kind}
        versions = {table.version for table, _ in self._tables.values()}
        return not self._catalogs or versions == {self._index and self._index.version}

    def read(self, catalog: Catalog, which: Array) -> Items:
        """The live items in these rows of the catalog of the buffer's own table."""
        parts = {OWN: self._part(OWN, catalog, which)}
        if self._catalogs:
            ids = ids_of(catalog, which)
            for kind, other in self._catalogs.items():
                rows = rows_of(other, ids)
                if (found := rows >= 0).any():
                    arrays, lengths = self._part(kind, other, rows[found])
                    parts[kind] = Part(arrays, np.zeros_like(rows))
                    parts[kind].lengths[found] = lengths
            self._refuse_incomplete(parts)
        return Items(catalog.slices.cost.take(which), parts)

    def live_rows(self, catalog: Catalog) -> Array:
        """The rows of the live items, oldest first."""
        return catalog.episodes.last_slice[catalog.live_episodes()] if catalog.live else NO_INDEXES

    def size_bytes(self, catalog: Catalog) -> int:
        """What the live items would take as arrays."""
        size, ids = 0, ids_of(catalog, self.live_rows(catalog)) if self._catalogs else None
        for kind, (table, selection) in self._tables.items():
            steps = catalog.live
            if ids is not None and kind:
                rows = rows_of(self._catalogs[kind], ids)
                steps = int(self._catalogs[kind].slices.stop[rows[rows >= 0]].sum())
            if ITEM_ROWS not in (schema := table.reader.schema).tree:
                size += steps * sum(schema.columns[n].layout.row_bytes for n in selection.numbers)
        return size

    def mean_size(self, catalog: Catalog, items: int) -> tuple[float, float]:
        """Roughly, the rows and the bytes of an item: parts of evicted items may still count."""
        size = catalog.live * self.table.reader.schema.step_bytes
        for kind, other in self._catalogs.items():
            size += other.live * self._tables[kind][0].reader.schema.step_bytes
        return catalog.live / items, size / items

    def refuse_other_kinds(self, items: Items) -> None:
        """Raise if the items lack a part that earlier ones have, or the other way round."""
        known = self._kinds()
        if OWN in known:
            was_multi_agent = ITEM_ROWS in known[OWN][0].reader.schema.tree
            if was_multi_agent != (ITEM_ROWS in items.parts[OWN].columns):
                kind = "multi-agent" if was_multi_agent else "plain"
                raise SchemaError(
                    f"This buffer holds {kind} batches, and cannot mix the two kinds."
                )
        for name in items.parts.keys() & known.keys():
            for kind, column in ((SEQUENCES, "seq_lens"), (RETURNS, "returns_to_go")):
                if (name + kind in known) != (name + kind in items.parts):
                    has = "has" if name + kind in known else "lacks"
                    raise SchemaError(
                        f"The first batch {has} {column!r}, and later ones need the same columns."
                    )

    def _kinds(self) -> dict[str, tuple[Table, Selection]]:
        index, own = self.table.session.log.index, self.table.name
        if index is not self._index:
            for name in index.tables:
                kind = name.removeprefix(own)
                if kind not in self._tables and (name == own or name.startswith(own + "/")):
                    table = self._store._parts(name)[0]
                    if (schema := table.schema) is not None:
                        names = [column for column in schema.tree if column != ITEM_PRIORITY]
                        self._tables[kind] = table, Selection(schema, names)
            self._index = index
        return self._tables

    def _part(self, kind: str, catalog: Catalog, which: Array) -> Part:
        table, selection = self._tables[kind]
        addresses = catalog.slices.address0.take(which)
        if catalog.positions == catalog.slices.count:
            return Part(selection.read(table.reader, addresses), np.ones(len(which), np.int64))
        lengths = catalog.slices.stop.take(which)
        return Part(selection.read(table.reader, spread(addresses, lengths)), lengths)

    def _refuse_incomplete(self, parts: dict[str, Part]) -> None:
        own = parts[OWN]
        if ITEM_ROWS in own.columns:
            found = sum(part.lengths for kind, part in parts.items() if kind.startswith(POLICIES))
            is_whole = (own.columns[ITEM_ROWS] == found).all()
        else:
            is_whole = all(kind in parts and parts[kind].lengths.all() for kind in self._catalogs)
        if len(own.lengths) and not is_whole:
            raise CorruptionError(
                f"An item of table {self.table.name!r} in {self._store.path} has lost one of its "
                "parts. Restore the store from a copy, or load a state with set_state()."
            )
