"""The finished episodes of one policy, of which a random one makes way for each newcomer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.errors import EmptyError
from diskreplay.read.live_steps import LiveSteps
from diskreplay.rllib.fragments import UNFINISHED, Fragments, Piece
from diskreplay.rllib.sample_batch import SampleBatch, wrap_columns
from diskreplay.sampling.batch_limits import refuse_large_batch
from diskreplay.sampling.batch_reader import BatchReader
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.windows import Windows
from diskreplay.store import edits, queries
from diskreplay.store.store import Store, handle_of

_FEWEST_DELETED_AT_ONCE = 16


class EpisodeTable:
    """One policy's episodes. A replaced one is hidden at once, and deleted later with others.

    The caller is in a read of its home's `episodes_gate`.
    """

    def __init__(self, root: Store, name: str, capacity: int, randomness: Randomness) -> None:
        self.name = name
        self.store = root.table(name)
        self._handle = handle_of(self.store)
        self._capacity = capacity
        self._randomness = randomness
        self.reload()

    def reload(self) -> None:
        """Forget all that is not in the store."""
        self._ids = self._lengths = NO_INDEXES
        self._replaced: set[int] = set()
        self._version = -1
        self._readers: dict[int, BatchReader] = {}
        self._steps: LiveSteps | None = None
        # An add was interrupted, so its episode may be stored without the arrays above knowing.
        self._is_half_changed = False
        joined = _joined_fragments(self.store.episodes())
        self.fragments = Fragments(self.store.table(self.name + UNFINISHED), joined)

    def live(self) -> tuple[Array, Array]:
        """The ids and the lengths of the episodes, oldest first."""
        self._handle.read(self._follow)
        return self._ids, self._lengths

    def cut(self, batch: SampleBatch, longest: int) -> list[Piece]:
        """The checked pieces of a batch, for `add`."""
        writer = self._handle.writer()
        self.live()
        return self.fragments.cut(batch, longest, writer.schema)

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
            meta = {"joins": joins, "has_dones": piece.has_dones}
            self.live()
            self._is_half_changed = True
            episode_id = self.store.add_episode(episode, {k: v for k, v in meta.items() if v})
            self.fragments.release(piece.key)
            self._make_room(1)
            self._ids = np.append(self._ids, episode_id)
            self._lengths = np.append(self._lengths, len(rewards))
            self._is_half_changed = False
        waiting = max(len(self._replaced), len(self.fragments.spent))
        if waiting >= max(self._capacity // 4, _FEWEST_DELETED_AT_ONCE):
            self.delete_replaced()

    def delete_replaced(self) -> None:
        """Commit the deletions, but never so many that the table is left short."""

        def choose(steps: LiveSteps) -> Array:
            ids = steps.episode_ids(steps.live_episodes())
            ids = self._randomness.generator.permutation(ids)
            ids = ids[np.argsort(~np.isin(ids, list(self._replaced)), kind="stable")]
            return ids[: max(len(ids) - self._capacity, 0)]

        self.live()
        self.fragments.delete_spent()
        self.live()
        if self._replaced:
            edits.delete_episodes(self._handle, choose)
            self._replaced, self._version = set(), -1

    def sample(self, count: int, length: int, by_length: bool) -> SampleBatch:
        """Draw windows that end at a step, padded on the left."""
        return self._handle.read(self._sample, count, length, by_length)

    def _sample(self, steps: LiveSteps, count: int, length: int, by_length: bool) -> SampleBatch:
        self._follow(steps)
        ids, lengths, generator = self._ids, self._lengths, self._randomness.generator
        if not len(ids):
            raise EmptyError(
                f"The buffer at {self.store.path} has no finished episode to draw from."
            )
        if length not in self._readers:
            view = Windows(length, offsets={"returns_to_go": range(1 - length, 2)})
            self._readers[length] = BatchReader(
                steps.schema, view, ["obs", "actions", "returns_to_go"]
            )
        plan = self._readers[length].plan
        refuse_large_batch(count, plan.steps_per_draw, plan.bytes_per_draw)
        if by_length:
            stops = lengths.cumsum()
            places = stops.searchsorted(generator.integers(stops[-1], size=count), "right")
        else:
            places = generator.integers(len(ids), size=count)
        timesteps = generator.integers(lengths[places])
        last_slices = steps.last_slices(steps.find_episodes(ids[places]))
        slice_rows = steps.locate(last_slices, timesteps)
        batch = self._readers[length].read(steps, slice_rows, timesteps)
        found = {name: batch[name] for name in ("obs", "actions", "returns_to_go")}
        found["t"] = batch["timesteps"].astype(np.int32)
        return wrap_columns(found | {"attention_masks": batch["mask"].astype(np.float32)})

    def _follow(self, steps: LiveSteps) -> None:
        version = self._handle.reader.version
        if self._is_half_changed:
            self.fragments.release_joined(_joined_fragments(queries.episodes(steps)))
        if steps is not self._steps or version != self._version or self._is_half_changed:
            self._version = -1
            rows = steps.live_episodes()
            rows = rows[~np.isin(steps.episode_ids(rows), list(self._replaced))]
            self._ids, self._lengths = steps.episode_ids(rows), steps.bounds(rows)[1]
            self._make_room(0)  # Other handles have added theirs too.
            self._steps, self._version, self._is_half_changed = steps, version, False

    def _make_room(self, more: int) -> None:
        if (excess := len(self._ids) + more - self._capacity) > 0:
            places = self._randomness.generator.choice(len(self._ids), excess, replace=False)
            self._replaced.update(self._ids[places].tolist())
            self._ids, self._lengths = (
                np.delete(self._ids, places),
                np.delete(self._lengths, places),
            )


def _joined_fragments(episodes: Mapping[str, Array]) -> set[int]:
    return {fragment for meta in episodes["meta"] for fragment in meta.get("joins", ())}


def read_episode(store: Store, episode_id: int) -> SampleBatch:
    """An episode with its computed columns, or a fragment as it was given."""
    episode: dict[str, Any] = store.episode(episode_id)
    if "returns_to_go" in episode:
        count = len(episode["returns_to_go"])
        episode["returns_to_go"] = np.append(episode["returns_to_go"], [[0.0]], axis=0)
        episode["t"] = np.arange(count, dtype=np.int32)
        episode["attention_masks"] = np.ones(count, np.float32)
        if not handle_of(store).read(_meta_of, episode_id).get("has_dones"):
            del episode["dones"]  # The batch still answers for it.
    return wrap_columns(episode)


def _meta_of(steps: LiveSteps, episode_id: int) -> Any:
    return steps.metas(steps.require_episodes(np.array([episode_id])))[0]
