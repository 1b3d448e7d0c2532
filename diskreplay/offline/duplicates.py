"""Finds episodes that hold the same numbers, for the report."""

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.kernels.blockwise import spread_in_blocks
from diskreplay.offline.images import is_image
from diskreplay.read.live_steps import LiveSteps
from diskreplay.store.store import Store, handle_of

_BYTES_AT_ONCE = 2 << 20
# What a value of a column of bytes is taken to weigh.
_BYTES_PER_VALUE = 32 << 10


def repeated_episodes(store: Store, episodes: dict[str, Array]) -> list[int]:
    """The ids of episodes whose values hash as those of an earlier one. Infos are not compared."""
    if not len(episodes["id"]):
        return []
    keys = _row_hashes([episodes["length"], np.nan_to_num(episodes["return"]) + 0.0])
    _, group, counts = np.unique(keys, return_inverse=True, return_counts=True)
    ids = np.sort(episodes["id"][counts[group] > 1])
    return handle_of(store).read(_repeats, ids)


def _repeats(steps: LiveSteps, ids: Array) -> list[int]:
    """Images, text and bytes are read only for the episodes that are alike in all other numbers."""
    layouts = {p: c.layout for p, c in steps.schema.columns.items() if not c.layout.is_variable}
    images = [path for path, layout in layouts.items() if is_image(layout.dtype, layout.shape)]
    variable = [p for p, c in steps.schema.columns.items() if c.encoding in ("text", "bytes")]
    hashes = np.zeros(len(ids), np.uint64)
    for paths in ([path for path in layouts if path not in images], images + variable):
        if len(ids):
            hashes += _episode_hashes(steps, ids, paths)
            _, group, counts = np.unique(hashes, return_inverse=True, return_counts=True)
            ids, hashes = ids[counts[group] > 1], hashes[counts[group] > 1]
    return list(np.delete(ids, np.unique(hashes, return_index=True)[1]).tolist())


def _episode_hashes(steps: LiveSteps, ids: Array, paths: list[str]) -> Array:
    """For each of the sorted `ids`, the sum of its steps' hashes."""
    slice_rows, first, counts = steps.step_ranges(steps.require_episodes(ids))
    row_bytes, stops = steps.schema.row_bytes(paths) + first.itemsize, counts.cumsum()
    row_bytes += _BYTES_PER_VALUE * sum(steps.schema.columns[p].layout.is_variable for p in paths)
    places = ids.searchsorted(steps.episode_ids(steps.episodes_of(slice_rows)))
    hashes, done = np.zeros(len(ids), np.uint64), 0
    for timesteps in spread_in_blocks(first, counts, 1, _BYTES_AT_ONCE // row_bytes + 1):
        runs = stops.searchsorted(np.arange(done, done + len(timesteps)), "right")
        columns = steps.scan(paths, steps.addresses(slice_rows[runs], timesteps))
        np.add.at(hashes, places[runs], _row_hashes([timesteps, *columns]))
        done += len(timesteps)
    return hashes


def _row_hashes(columns: list[Array]) -> Array:
    """One for each row. They are scrambled, so that their sum depends on every pairing."""
    columns = [np.fromiter(map(hash, c), np.int64) if c.dtype == object else c for c in columns]
    rows = np.hstack([np.ascontiguousarray(c).reshape(len(c), -1).view(np.uint8) for c in columns])
    words = rows @ np.random.default_rng(0).integers(2**64, size=rows.shape[1], dtype=np.uint64)
    for _ in range(2):
        words = (words ^ words >> 32) * np.uint64(0xD6E8FEB86659FD93)
    hashes: Array = words ^ words >> 32
    return hashes
