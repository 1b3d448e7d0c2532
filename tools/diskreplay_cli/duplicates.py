"""Finds episodes that hold the same numbers."""

from typing import Any

import numpy as np

import diskreplay as dr
from diskreplay_cli.browsing import leaves

_BYTES_AT_ONCE = 4 << 20


def repeated_episodes(store: dr.Store, episodes: dict[str, Any], step_bytes: int) -> list[int]:
    """The ids of episodes whose numbers hash as those of an earlier one. Text is not compared."""
    keys = np.stack([episodes["length"], np.nan_to_num(episodes["return"])], axis=1)
    _, group, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    ids = np.sort(episodes["id"][counts[group.reshape(-1)] > 1])
    if not len(ids):
        return []
    names = list(store.episode(ids[0]).keys() - {"next_obs"})
    hashes, at_once = np.zeros(len(ids), np.uint64), max(_BYTES_AT_ONCE // step_bytes, 1)
    with dr.Sampler(store, dr.Windows(1), columns=[*names, "episode_ids"], episodes=ids) as sampler:
        steps = sampler.ids()
        for start in range(0, len(steps), at_once):
            batch = sampler.get(steps[start : start + at_once])
            columns = leaves({name: batch[name] for name in {*names, "timesteps"}})
            np.add.at(hashes, ids.searchsorted(batch["episode_ids"].ravel()), _hashes(columns))
    return list(np.delete(ids, np.unique(hashes, return_index=True)[1]).tolist())


def _hashes(columns: dict[str, Any]) -> Any:
    """One for each row. They are scrambled, so that their sum depends on every pairing."""
    numbers = [columns[name] for name in sorted(columns) if columns[name].dtype.kind in "biufc"]
    rows = np.hstack([np.ascontiguousarray(n).reshape(len(n), -1).view(np.uint8) for n in numbers])
    words = rows @ np.random.default_rng(0).integers(2**64, size=rows.shape[1], dtype=np.uint64)
    for _ in range(2):
        words = (words ^ words >> 32) * np.uint64(0xD6E8FEB86659FD93)
    return words ^ words >> 32
