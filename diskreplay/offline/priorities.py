"""Saved priorities for the report: without their ids, and without a second copy."""

from collections.abc import Iterator
from functools import partial

from diskreplay._arrays import Array, spread_in_blocks
from diskreplay.errors import reporting
from diskreplay.offline import scanning
from diskreplay.sampling import saver
from diskreplay.sampling.snapshot import Snapshot
from diskreplay.storage import names
from diskreplay.store.store import Store
from diskreplay.store.table import Table

_IDS_AT_ONCE = 1 << 18


def live_priorities(store: Store) -> Iterator[tuple[str, Array]]:
    """Each run's name, and the `priorities` that `saved_priorities` gives for it."""
    backend, table = store._session.backend, names.folder_for(store._table.name)
    with reporting(f"Reading the priorities in {store.path} failed", "Try again."):
        for run in sorted(backend.list(names.PRIORITIES)):
            if newest := saver.load_newest(backend, f"{names.PRIORITIES}/{run}/{table}"):
                yield newest[1].name, _only_live(store, newest[1])


def _only_live(store: Store, saved: Snapshot) -> Array:
    """Moves the values of live steps to the front of `saved.values`, and returns that part."""
    values, read, kept = saved.values, 0, 0
    for ids in spread_in_blocks(saved.first_ids, saved.lengths, 1, _IDS_AT_ONCE):
        live = values[read : read + len(ids)][scanning.read_table(store, partial(_are_live, ids))]
        values[kept : kept + len(live)] = live
        read, kept = read + len(ids), kept + len(live)
    return values[:kept]


def _are_live(ids: Array, table: Table) -> Array:
    catalog = table.sync()
    return catalog.are_live(catalog.step_ids.find(ids))
