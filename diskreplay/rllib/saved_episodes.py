"""The episodes in the state of a segmentation buffer, which stay on disk until they are read."""

from typing import Any

from diskreplay.rllib.disk_sequence import DiskSequence
from diskreplay.rllib.episode_table import read_episode
from diskreplay.rllib.sample_batch import SampleBatch
from diskreplay.store.frozen import FrozenStore, load


class SavedEpisodes(DiskSequence[SampleBatch]):
    """The episodes with these ids in one table of a snapshot. With None, it has all of them."""

    def __init__(self, frozen: FrozenStore, table: str, episode_ids: list[int] | None) -> None:
        self._frozen = frozen
        self._table = table
        if episode_ids is None and table in frozen.store.tables:
            episode_ids = frozen.store.table(table).episodes()["id"].tolist()
        self._episode_ids: list[int] = episode_ids or []

    def __len__(self) -> int:
        return len(self._episode_ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return load, ("episodes", self._frozen, self._table, self._episode_ids)

    def _read_entry(self, index: int) -> SampleBatch:
        return read_episode(self._frozen.store.table(self._table), self._episode_ids[index])
