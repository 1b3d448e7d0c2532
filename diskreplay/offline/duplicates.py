"""Finds episodes that hold the same numbers, for the report."""

import numpy as np

from diskreplay._arrays import Array, spread_in_blocks
from diskreplay.offline import scanning
from diskreplay.store.store import Store
from diskreplay.store.table import Table

_BYTES_AT_ONCE = 2 << 20


def repeated_episodes(store: Store, episodes: dict[str, Array]) -> list[int]:
    """The ids of episodes whose numbers hash as those of an earlier one. Text is not compared."""
    keys = np.stack([episodes["length"], np.nan_to_num(episodes["return"])], axis=1)
    _, group, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    ids = np.sort(episodes["id"][counts[group.reshape(-1)] > 1])
    if not len(ids):
        return []
    hashes = scanning.read_table(store, lambda table: _episode_hashes(table, ids))
    return list(np.delete(ids, np.unique(hashes, return_index=True)[1]).tolist())


def _episode_hashes(table: Table, ids: Array) -> Array:
    """For each of the sorted `ids`, the sum of its steps' hashes."""
    catalog, schema = table.sync(), table.reader.schema
    which = scanning.timeslices_of(table, catalog, ids)
    first, counts = catalog.live_steps(which)
    address0, ends = catalog.slices.address0[which], counts.cumsum()
    places = ids.searchsorted(catalog.episodes.id[catalog.slices.episode[which]])
    numbers = [n for n, column in enumerate(schema.columns) if not column.layout.is_text]
    hashes, done = np.zeros(len(ids), np.uint64), 0
    for timesteps in spread_in_blocks(first, counts, 1, _BYTES_AT_ONCE // schema.step_bytes + 1):
        holders = ends.searchsorted(np.arange(done, done + len(timesteps)), "right")
        columns = scanning.read_uncached(table, numbers, address0[holders] + timesteps)
        np.add.at(hashes, places[holders], _row_hashes([timesteps, *columns]))
        done += len(timesteps)
    return hashes


def _row_hashes(columns: list[Array]) -> Array:
    """One for each row. They are scrambled, so that their sum depends on every pairing."""
    rows = np.hstack([np.ascontiguousarray(c).reshape(len(c), -1).view(np.uint8) for c in columns])
    words = rows @ np.random.default_rng(0).integers(2**64, size=rows.shape[1], dtype=np.uint64)
    for _ in range(2):
        words = (words ^ words >> 32) * np.uint64(0xD6E8FEB86659FD93)
    hashes: Array = words ^ words >> 32
    return hashes
