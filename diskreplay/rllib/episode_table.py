"""The finished episodes of one policy in a segmentation buffer.

When the buffer is full, each new episode replaces a random older one. A deletion takes a commit,
so a replaced episode is at first only hidden from this handle. `delete_replaced` later deletes many
of them in one commit.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.errors import EmptyError
from diskreplay.read.live_steps import LiveSteps
from diskreplay.rllib.fragments import UNFINISHED, NewFragment, UnfinishedEpisodes
from diskreplay.rllib.sample_batch import SampleBatch, wrap_columns
from diskreplay.sampling.batch_limits import refuse_large_batch
from diskreplay.sampling.batch_reader import BatchReader
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.windows import Windows
from diskreplay.store import edits, queries
from diskreplay.store.store import Store, handle_of

# An add commits the deletions once a quarter of the capacity is waiting, and at least this many.
_FEWEST_DELETED_AT_ONCE = 16


class EpisodeTable:
    """Adds, replaces and draws from one policy's episodes. The caller holds `episodes_lock`.

    Each episode is stored with its `returns_to_go`. Its meta has "joins", the ids of the stored
    fragments that went into it, and "has_dones" if the user gave a `dones` column.

    Attributes:
        store: A handle on the table of finished episodes.
        unfinished: The policy's episodes that have not ended yet.
    """

    def __init__(self, store: Store, name: str, capacity: int, randomness: Randomness) -> None:
        self.name = name
        self.store = store.table(name)
        self._handle = handle_of(self.store)
        self._capacity = capacity
        self._randomness = randomness
        self.reload()

    def reload(self) -> None:
        """Forget all state in memory, and start again from what the store holds."""
        # The ids and lengths of the episodes that can be drawn, oldest first.
        self._ids = self._lengths = NO_INDEXES
        # The ids of the episodes that are hidden, but not deleted yet.
        self._replaced_ids: set[int] = set()
        # What those arrays were computed from. A version of -1 has them computed again.
        self._version = -1
        self._steps: LiveSteps | None = None
        # By window length.
        self._batch_readers: dict[int, BatchReader] = {}
        # Stays set if an add is interrupted, whose episode may be stored but not in the arrays.
        self._is_mid_add = False
        joined_ids = _joined_fragment_ids(self.store.episodes())
        self.unfinished = UnfinishedEpisodes(self.store.table(self.name + UNFINISHED), joined_ids)

    def live_episodes(self) -> tuple[Array, Array]:
        """Catch up with the store, and return the episodes' ids and lengths, oldest first.

        Catching up also discards the fragments that an interrupted add had already joined, and
        hides any episodes over the capacity. Some callers want only these effects.
        """
        self._handle.read(self._catch_up)
        return self._ids, self._lengths

    def check_and_split(self, batch: SampleBatch, max_ep_len: int) -> list[NewFragment]:
        """Check a whole batch, and split it at the ends of episodes into fragments for `add`."""
        writer = self._handle.writer()  # Raises if the handle is closed, or only reads.
        self.live_episodes()  # New rows must not continue fragments that are already joined.
        return self.unfinished.check_and_split(batch, max_ep_len, writer.schema)

    def add(self, fragments: Sequence[NewFragment]) -> None:
        """Add checked fragments. One that ends an episode is joined with that episode's others."""
        for fragment in fragments:
            self.unfinished.attach(fragment)
            if not fragment.ends_episode:
                self.unfinished.store_fragment(fragment)
                continue
            episode, joined_ids = self.unfinished.join_episode(fragment)
            rewards = episode["rewards"].reshape(-1, 1)
            episode["returns_to_go"] = rewards[::-1].cumsum(axis=0, dtype=np.float64)[::-1]
            meta: dict[str, Any] = {}
            if joined_ids:
                meta["joins"] = joined_ids
            if fragment.has_dones:
                meta["has_dones"] = True
            self.live_episodes()  # The arrays must be current before they are changed below.
            self._is_mid_add = True
            episode_id = self.store.add_episode(episode, meta)
            self.unfinished.discard(fragment.eps_id)
            self._make_room(1)
            self._ids = np.append(self._ids, episode_id)
            self._lengths = np.append(self._lengths, len(rewards))
            self._is_mid_add = False
        waiting_deletions = max(len(self._replaced_ids), len(self.unfinished.ids_to_delete))
        if waiting_deletions >= max(self._capacity // 4, _FEWEST_DELETED_AT_ONCE):
            self.delete_replaced()

    def delete_replaced(self) -> None:
        """Commit the deletion of the replaced episodes, and of fragments that are not needed."""

        def choose_excess(steps: LiveSteps) -> Array:
            """Return the episodes over the capacity: replaced ones first, then random ones.

            Other handles delete too, so deleting all replaced ones could leave the table short.
            """
            ids = steps.episode_ids(steps.live_episodes())
            ids = self._randomness.generator.permutation(ids)
            is_kept = ~np.isin(ids, list(self._replaced_ids))
            ids = ids[np.argsort(is_kept, kind="stable")]
            return ids[: max(len(ids) - self._capacity, 0)]

        self.live_episodes()  # After an interrupted add, this may discard more fragments.
        self.unfinished.delete_discarded()
        self.live_episodes()  # That commit may have brought other handles' episodes into view.
        if self._replaced_ids:
            edits.delete_episodes(self._handle, choose_excess)
            # One statement, so that Ctrl-C cannot come between the two.
            self._replaced_ids, self._version = set(), -1

    def sample(self, count: int, length: int, by_length: bool) -> SampleBatch:
        """Draw `count` windows of `length` steps, which end at a drawn step and are left-padded.

        With `by_length` all steps are equally likely, and otherwise all episodes.
        """
        return self._handle.read(self._sample, count, length, by_length)

    def _sample(self, steps: LiveSteps, count: int, length: int, by_length: bool) -> SampleBatch:
        self._catch_up(steps)
        ids, lengths, generator = self._ids, self._lengths, self._randomness.generator
        if not len(ids):
            raise EmptyError(
                f"The buffer at {self.store.path} has no finished episode to draw from."
            )
        if length not in self._batch_readers:
            # The returns reach one step further than the window.
            view = Windows(length, offsets={"returns_to_go": range(1 - length, 2)})
            self._batch_readers[length] = BatchReader(
                steps.schema, view, ["obs", "actions", "returns_to_go"]
            )
        batch_reader = self._batch_readers[length]
        plan = batch_reader.plan
        refuse_large_batch(count, plan.steps_per_draw, plan.bytes_per_draw)
        # `drawn` has indexes into `ids` and `lengths`.
        if by_length:
            stops = lengths.cumsum()
            drawn = stops.searchsorted(generator.integers(stops[-1], size=count), "right")
        else:
            drawn = generator.integers(len(ids), size=count)
        timesteps = generator.integers(lengths[drawn])
        # `locate` finds a timestep's timeslice from any timeslice of the same episode.
        last_slices = steps.last_slices(steps.find_episodes(ids[drawn]))
        slice_rows = steps.locate(last_slices, timesteps)
        windows = batch_reader.read(steps, slice_rows, timesteps)
        columns = {name: windows[name] for name in ("obs", "actions", "returns_to_go")}
        columns["t"] = windows["timesteps"].astype(np.int32)
        columns["attention_masks"] = windows["mask"].astype(np.float32)
        return wrap_columns(columns)

    def _catch_up(self, steps: LiveSteps) -> None:
        """Compute the ids and lengths again after any commit, or after an interrupted add."""
        version = self._handle.catalog_version
        if self._is_mid_add:
            self.unfinished.discard_joined(_joined_fragment_ids(queries.episodes(steps)))
        if steps is not self._steps or version != self._version or self._is_mid_add:
            self._version = -1  # If this call is interrupted, the next one starts over.
            rows = steps.live_episodes()
            rows = rows[~np.isin(steps.episode_ids(rows), list(self._replaced_ids))]
            self._ids, self._lengths = steps.episode_ids(rows), steps.bounds(rows)[1]
            self._make_room(0)  # Other handles' episodes may have taken the table over capacity.
            self._steps, self._version, self._is_mid_add = steps, version, False

    def _make_room(self, new_count: int) -> None:
        """Hide random episodes, until `new_count` more fit within the capacity."""
        excess = len(self._ids) + new_count - self._capacity
        if excess > 0:
            chosen = self._randomness.generator.choice(len(self._ids), excess, replace=False)
            self._replaced_ids.update(self._ids[chosen].tolist())
            self._ids, self._lengths = (
                np.delete(self._ids, chosen),
                np.delete(self._lengths, chosen),
            )


def _joined_fragment_ids(episodes: Mapping[str, Array]) -> set[int]:
    """Return the ids of all fragments that went into these episodes, a result of `episodes()`."""
    return {fragment_id for meta in episodes["meta"] for fragment_id in meta.get("joins", ())}


def read_episode(store: Store, episode_id: int) -> SampleBatch:
    """Read a finished episode, with the columns that RLlib computes; or a fragment, as stored."""
    episode: dict[str, Any] = store.episode(episode_id)
    is_finished = "returns_to_go" in episode
    if is_finished:
        length = len(episode["returns_to_go"])
        episode["returns_to_go"] = np.append(episode["returns_to_go"], [[0.0]], axis=0)
        episode["t"] = np.arange(length, dtype=np.int32)
        episode["attention_masks"] = np.ones(length, np.float32)
        if not handle_of(store).read(_meta_of, episode_id).get("has_dones"):
            del episode["dones"]  # `batch["dones"]` still works: it is derived from the flags.
    return wrap_columns(episode)


def _meta_of(steps: LiveSteps, episode_id: int) -> Any:
    return steps.metas(steps.require_episodes(np.array([episode_id])))[0]
