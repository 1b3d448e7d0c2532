"""The finished episodes of one policy, of which a random one makes way for each newcomer."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from diskreplay import _lifecycle
from diskreplay._arrays import NO_INDEXES, Array
from diskreplay.errors import EmptyError
from diskreplay.rllib.fragments import UNFINISHED, Fragments, Piece
from diskreplay.rllib.sample_batch import SampleBatch, checked_batch
from diskreplay.sampling.batches import BatchReader
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.windows import Windows
from diskreplay.store import changes
from diskreplay.store.catalog import Catalog
from diskreplay.store.store import Store

_FEWEST_DELETED_AT_ONCE = 16


class EpisodeTable:
    """A replaced episode is hidden at once, and deleted later, with others, in one commit.

    The caller holds `lock`, which comes before the session's.
    """

    def __init__(self, root: Store, name: str, capacity: int, randomness: Randomness) -> None:
        self.lock = threading.RLock()
        self.store = root.table(name)
        self._capacity = capacity
        self._randomness = randomness
        self._ids = self._lengths = NO_INDEXES
        self._replaced: set[int] = set()
        self._version = -1
        self._readers: dict[int, BatchReader] = {}
        metas = self.store.episodes()["meta"]
        joined = (fragment for meta in metas for fragment in meta.get("joins", ()))
        self.fragments = Fragments(root.table(name + UNFINISHED), joined)
        _lifecycle.watch_forks(self)

    def before_fork(self) -> None:
        """Nothing: the child finds its episodes anew."""

    def after_fork(self, in_child: bool) -> None:
        """The thread that held the lock does not exist in the child."""
        if in_child:
            self.lock, self._version = threading.RLock(), -1

    def live(self) -> tuple[Catalog, Array, Array]:
        """The catalog, and the ids and the lengths of the episodes, oldest first."""
        table = self.store._table
        with table.session.lock:
            catalog = table.sync()
            if table.version != self._version:
                rows = catalog.live_episodes()
                rows = rows[~np.isin(catalog.episodes.id[rows], list(self._replaced))]
                self._ids, self._lengths = catalog.episodes.id[rows], catalog.episodes.stop[rows]
                self._version = table.version
                self._make_room(0)  # Other handles have added theirs too.
            return catalog, self._ids, self._lengths

    def cut(self, batch: SampleBatch, longest: int) -> list[Piece]:
        """The checked pieces of a batch, for `add`."""
        self.store._writing()
        return self.fragments.cut(batch, longest, self.store._table.schema)

    def add(self, pieces: Sequence[Piece]) -> None:
        """Add checked pieces."""
        for piece in pieces:
            self.fragments.begin(piece)
            if not piece.ends:
                self.fragments.hold(piece)
                continue
            episode, joins = self.fragments.completed_by(piece)
            rewards = episode["rewards"].reshape(-1, 1)
            episode["returns_to_go"] = rewards[::-1].cumsum(axis=0, dtype=np.float64)[::-1]
            self.live()
            episode_id = self.store.add_episode(episode, {"joins": joins} if joins else None)
            self.fragments.release(piece.key)
            self._make_room(1)
            self._ids = np.append(self._ids, episode_id)
            self._lengths = np.append(self._lengths, len(rewards))
        waiting = max(len(self._replaced), len(self.fragments.spent))
        if waiting >= max(self._capacity // 4, _FEWEST_DELETED_AT_ONCE):
            self.delete_replaced()

    def delete_replaced(self) -> None:
        """Commit the deletions, but never so many that the table is left short."""

        def choose(catalog: Catalog) -> Array:
            ids = catalog.episodes.id[catalog.live_episodes()]
            ids = self._randomness.generator.permutation(ids)
            ids = ids[np.argsort(~np.isin(ids, list(self._replaced)), kind="stable")]
            return ids[: max(len(ids) - self._capacity, 0)]

        with self.lock:
            self.fragments.delete_spent()
            self.live()
            if self._replaced:
                changes.delete_episodes(self.store._table, choose)
                self._replaced, self._version = set(), -1

    def sample(self, count: int, length: int, *, by_length: bool) -> SampleBatch:
        """Draw windows that end at a step, padded on the left."""
        table, generator = self.store._table, self._randomness.generator
        with table.session.lock:
            catalog, ids, lengths = self.live()
            if not len(ids):
                raise EmptyError(
                    f"The buffer at {self.store.path} has no finished episode to draw from."
                )
            if by_length:
                stops = lengths.cumsum()
                places = stops.searchsorted(generator.integers(stops[-1], size=count), "right")
            else:
                places = generator.integers(len(ids), size=count)
            if length not in self._readers:
                view = Windows(length, offsets={"returns_to_go": range(1 - length, 2)})
                self._readers[length] = BatchReader(
                    table, view, ["obs", "actions", "returns_to_go"]
                )
            t = generator.integers(lengths[places])
            which = catalog.episodes.last_slice[catalog.find_episodes(ids[places])]
            batch = self._readers[length].read(catalog, catalog.holders(which, t[:, None])[:, 0], t)
        found = {name: batch[name] for name in ("obs", "actions", "returns_to_go")}
        found["t"] = batch["timesteps"].astype(np.int32)
        return checked_batch(found | {"attention_masks": batch["mask"].astype(np.float32)})

    def _make_room(self, more: int) -> None:
        if (excess := len(self._ids) + more - self._capacity) > 0:
            places = self._randomness.generator.choice(len(self._ids), excess, replace=False)
            self._replaced.update(self._ids[places].tolist())
            self._ids, self._lengths = (
                np.delete(self._ids, places),
                np.delete(self._lengths, places),
            )


def read_episode(store: Store, episode_id: int) -> SampleBatch:
    """An episode with its computed columns, or a fragment as it was given."""
    episode: dict[str, Any] = store.episode(episode_id)
    if "returns_to_go" in episode:
        count = len(episode["returns_to_go"])
        episode["returns_to_go"] = np.append(episode["returns_to_go"], [[0.0]], axis=0)
        episode["t"] = np.arange(count, dtype=np.int32)
        episode["attention_masks"] = np.ones(count, np.float32)
    return checked_batch(episode)
