"""Reads the priorities that named samplers have saved under a store."""

import numpy as np

from diskreplay._arrays import Array, spread
from diskreplay.errors import reporting
from diskreplay.sampling.chain import Chain
from diskreplay.sampling.snapshot import Snapshot
from diskreplay.storage import names
from diskreplay.store.store import Store, require_store
from diskreplay.store.table import Table

_BLOCK = 1 << 17


def saved_priorities(store: Store) -> dict[str, dict[str, Array]]:
    """For each run with priorities saved under the store: live steps' `ids` and `priorities`."""
    require_store(store)
    store._require_open()
    session, table, found = store._session, store._table, {}
    with reporting(f"Reading the priorities in {store.path} failed", "Try again."):
        for run in sorted(session.backend.list(names.PRIORITIES)):
            folder = f"{names.PRIORITIES}/{run}/{names.folder_for(table.name)}"
            _, saved = Chain(session.backend, folder).load()
            if saved is not None:
                found[saved.name] = store._read(_live, saved)
    return found


def _live(table: Table, saved: Snapshot) -> dict[str, Array]:
    """The live steps among the saved ones, in the order of the table."""
    catalog, ids = table.sync(), spread(saved.first_ids, saved.lengths)
    positions = catalog.step_ids.find(ids)
    rows = np.flatnonzero(catalog.are_live(positions))
    rows = rows[positions[rows].argsort(kind="stable")]
    values = saved.values[rows]
    unread = np.flatnonzero(np.isnan(values))
    for start in range(0, len(unread), _BLOCK):
        block = unread[start : start + _BLOCK]
        if (column := table.reader.schema.priorities) is None:
            values[block] = saved.highest
        else:
            which, t = catalog.at_positions(positions[rows[block]])
            addresses = catalog.slices.address0[which] + t
            values[block] = table.reader.read([column], addresses)[0].reshape(-1)
    return {"ids": ids[rows], "priorities": values}
