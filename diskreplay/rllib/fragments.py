"""Keeps the fragments of a segmentation buffer's unfinished episodes, and joins them at the end.

A *fragment* is a range of consecutive steps of one episode, which came in one `add`. Until the
episode ends, each of its fragments is stored as an episode of its own in a separate table, with its
`eps_id` in the meta. So unfinished episodes survive a restart.

But a restarted program often uses the same `eps_id` for a new episode. So new rows continue the
fragments of another handle, which are called *inherited*, only on evidence:

- If both have the column `t`, then `t` must go on where the fragments stopped.
- Otherwise, the other handle must have *released* the fragments, which it does when it is closed.
- In both cases, the fragments' last next observation, if they have one, must equal the first
  observation of the new rows.
"""

import itertools
from collections.abc import Hashable, Iterable, Set
from typing import Any, NamedTuple

import numpy as np

from diskreplay._runtime.lifecycle import log
from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError
from diskreplay.rllib import columns, slicing
from diskreplay.rllib.sample_batch import SampleBatch, wrap_columns
from diskreplay.segment.schema import Schema
from diskreplay.storage.index import Index
from diskreplay.store import edits
from diskreplay.store.store import Store, handle_of

# Added to the name of a policy's table, it names the table of that policy's fragments.
UNFINISHED = "/unfinished"
# The buffer computes these columns itself, so the user's are not stored.
_COMPUTED_COLUMNS = ("t", "attention_masks", "returns_to_go")


class NewFragment(NamedTuple):
    """A checked fragment that is about to be added."""

    # None if the batch has no such column.
    eps_id: Hashable
    # The `t` of the first row, or None if the batch has no such column of integers.
    first_t: int | None
    rows: dict[str, Any]
    length: int
    ends_episode: bool
    # Whether the user gave a `dones` column. `rows` has one either way.
    has_dones: bool


class _StoredFragment(NamedTuple):
    # Its episode id in the table of fragments.
    id: int
    length: int
    # The `t` with which the episode's next fragment must begin, if that is known.
    next_t: int | None


class UnfinishedEpisodes:
    """The unfinished episodes of one policy. Its `len` is their number.

    Other handles' fragments are listed only once, when this object is made. So `len` misses the
    episodes that those handles begin later, and still counts those that they finish.

    Attributes:
        store: A handle on the table of fragments.
        in_progress: By `eps_id`, the fragments of each episode that this handle is adding to.
        ids_to_delete: The fragments that are no longer needed, but are not deleted yet.
    """

    def __init__(self, store: Store, joined_ids: Iterable[int]) -> None:
        """`joined_ids` are the fragments that finished episodes were made from."""
        self.store = store
        self._handle = handle_of(store)
        self.in_progress: dict[Hashable, list[_StoredFragment]] = {}
        # By `eps_id`: the fragments that were in the table already, until `attach` sees that id.
        self._inherited: dict[Hashable, list[_StoredFragment]] = {}
        # This attribute of the index lists the released fragments.
        self._released_attribute = f"released/{self._handle.name}"
        self._released_ids = set(self._handle.index.attributes.get(self._released_attribute, ()))
        stored = store.episodes()
        self.ids_to_delete = set(joined_ids) & set(stored["id"].tolist())
        for fragment_id, length, meta in zip(
            stored["id"].tolist(), stored["length"].tolist(), stored["meta"], strict=True
        ):
            eps_id = meta.get("eps_id")
            if fragment_id not in self.ids_to_delete and isinstance(eps_id, int | float | str):
                fragment = _StoredFragment(fragment_id, length, meta.get("next_t"))
                self._inherited.setdefault(eps_id, []).append(fragment)

    def __len__(self) -> int:
        return len(self.in_progress.keys() | self._inherited.keys())

    def ids_for_state(self) -> list[int]:
        """Return the fragments that a saved state holds: the released ones, and this handle's."""
        released = [
            fragments
            for eps_id, fragments in self._inherited.items()
            if eps_id not in self.in_progress and fragments[-1].id in self._released_ids
        ]
        episodes = (*released, *self.in_progress.values())
        return [fragment.id for fragments in episodes for fragment in fragments]

    def check_and_split(
        self, batch: SampleBatch, max_ep_len: int, finished_schema: Schema | None
    ) -> list[NewFragment]:
        """Split a batch after each end flag, and wherever `eps_id` changes.

        Raises if the batch does not suit the table of fragments or that of finished episodes, or if
        it would make an episode longer than `max_ep_len`. Such an episode is discarded.
        """
        batch = wrap_columns(slicing.without_padding(batch))
        steps = _columns_to_store(batch)
        (self._handle.writer().schema or Schema.infer(steps)).check_rows(steps)
        if finished_schema is not None:
            finished_schema.check_rows(steps | {"returns_to_go": np.zeros((0, 1))})
        dones, eps_ids, times = steps["dones"], steps.get("eps_id"), batch.get("t")
        has_times = isinstance(times, np.ndarray) and times.ndim == 1 and times.dtype.kind in "iu"
        is_last_row = dones if eps_ids is None else dones | columns.id_changes(eps_ids)
        bounds = [0, *(np.flatnonzero(is_last_row[:-1]) + 1).tolist(), batch.count]
        fragments = []
        # By `eps_id`: the episode's length after the fragments of this batch so far.
        lengths: dict[Hashable, int] = {}
        # By `eps_id`: the stored fragments that this batch's open episode continues.
        continued: dict[Hashable, list[_StoredFragment]] = {}
        for start, stop in itertools.pairwise(bounds):
            eps_id = None if eps_ids is None else eps_ids.item(start)
            first_t = batch["t"].item(start) if has_times else None
            rows = nested.rows_of(steps, slice(start, stop))
            predecessors = self._predecessors(eps_id, first_t, rows)
            if predecessors:
                continued[eps_id] = predecessors
            stored_length = sum(fragment.length for fragment in predecessors)
            episode_length = lengths.get(eps_id, stored_length) + stop - start
            if episode_length > max_ep_len:
                # The episode can never be finished, and would block the next one with its id.
                if eps_id in continued:
                    self._inherited.pop(eps_id, None)
                    self.in_progress[eps_id] = continued[eps_id]
                self.discard(eps_id)
                raise SchemaError(
                    f"The episode at row {start} has {episode_length:,} steps, more than "
                    f"max_ep_len ({max_ep_len:,}). It is dropped, and nothing of this call was "
                    "added."
                )
            ends_episode = bool(dones[stop - 1])
            lengths[eps_id] = 0 if ends_episode else episode_length
            if ends_episode:
                continued.pop(eps_id, None)
            fragments.append(
                NewFragment(eps_id, first_t, rows, stop - start, ends_episode, "dones" in batch)
            )
        return fragments

    def attach(self, new: NewFragment) -> None:
        """Decide which stored fragments `new` continues, and put those into `in_progress`.

        Released fragments with the same `eps_id` that it does not continue are discarded.
        Unreleased ones stay in the store, since their handle may still be adding to them.
        """
        predecessors = self._predecessors(new.eps_id, new.first_t, new.rows)
        inherited = self._inherited.pop(new.eps_id, [])
        self.ids_to_delete.update(
            fragment.id
            for fragment in inherited
            if fragment.id in self._released_ids and fragment not in predecessors
        )
        # Without `t`, a new episode that reuses the `eps_id` may pass for a continuation.
        if predecessors and new.eps_id not in self.in_progress and new.first_t is None:
            log.warning("eps_id %r continues an episode of an earlier run.", new.eps_id)
        self.in_progress[new.eps_id] = predecessors

    def store_fragment(self, new: NewFragment) -> None:
        """After `attach`: store a fragment that does not end its episode."""
        next_t = None if new.first_t is None else new.first_t + new.length
        fragment_id = self.store.add_episode(new.rows, {"eps_id": new.eps_id, "next_t": next_t})
        self.in_progress[new.eps_id].append(_StoredFragment(fragment_id, new.length, next_t))

    def join_episode(self, last: NewFragment) -> tuple[dict[str, Any], list[int]]:
        """After `attach`: return the whole episode that `last` ends, and its stored fragments."""
        fragment_ids = [fragment.id for fragment in self.in_progress[last.eps_id]]
        parts = [*map(self.store.episode, fragment_ids), last.rows]
        return nested.joined(parts, "The fragments' columns"), fragment_ids

    def discard(self, eps_id: Hashable) -> None:
        """Stop waiting for the end of an episode, and mark its fragments for deletion."""
        self.ids_to_delete.update([fragment.id for fragment in self.in_progress.get(eps_id, ())])
        self.in_progress.pop(eps_id, None)

    def discard_joined(self, joined_ids: Set[int]) -> None:
        """After an interrupted add: discard the fragments that a finished episode was made from."""
        for eps_id, fragments in list(self.in_progress.items()):
            if fragments and fragments[0].id in joined_ids:
                self.discard(eps_id)

    def release(self) -> None:
        """On closing: commit that later handles may continue this handle's episodes.

        An episode without an `eps_id` could not be recognized, so it is discarded.
        """
        self.discard(None)
        own_ids = {fragment.id for fragments in self.in_progress.values() for fragment in fragments}
        if not own_ids or not self._handle.is_writing:
            return
        live_ids = set(self.store.episodes()["id"].tolist())

        def with_released(index: Index) -> Index:
            released_earlier = set(index.attributes.get(self._released_attribute, ()))
            released = own_ids | (released_earlier & live_ids)
            return index.with_attribute(self._released_attribute, sorted(released))

        self._handle.require_writer().commit(with_released)

    def delete_discarded(self) -> None:
        """Commit the deletion of `ids_to_delete`, but for those that another handle has deleted."""
        ids = np.array(sorted(self.ids_to_delete), np.int64)
        if len(ids):
            edits.delete_episodes(self._handle, lambda steps: ids[steps.find_episodes(ids) >= 0])
            self.ids_to_delete.clear()

    def _predecessors(
        self, eps_id: Hashable, first_t: int | None, rows: dict[str, Any]
    ) -> list[_StoredFragment]:
        """Return the stored fragments that these rows continue; none if they begin an episode."""
        is_in_progress = eps_id in self.in_progress
        if is_in_progress:
            fragments = self.in_progress[eps_id]
        else:
            fragments = self._inherited_predecessors(eps_id, first_t)
        if not fragments:
            return []
        # Another handle may have deleted them, after it finished the episode or began it anew.
        ids = np.array([fragment.id for fragment in fragments])
        if self._handle.read(lambda steps: steps.find_episodes(ids)).min() < 0:
            return []
        if is_in_progress or _observations_connect(self.store.episode(fragments[-1].id), rows):
            return fragments
        return []

    def _inherited_predecessors(
        self, eps_id: Hashable, first_t: int | None
    ) -> list[_StoredFragment]:
        """Return the inherited fragments that new rows may continue, judging by `t` and release.

        An interrupted add can leave a stored fragment that its handle never counted, and that the
        user then added again. Both branches leave such a duplicate out.
        """
        fragments = self._inherited.get(eps_id)
        if not fragments:
            return []
        last = fragments[-1]
        if first_t is not None and last.next_t is not None:
            if first_t != last.next_t:
                return []
            # Of the fragments that end at the same `t`, the latest one wins. A fragment without
            # `t` is its own key, so it is always kept.
            by_end = {fragment.next_t or fragment: fragment for fragment in fragments}
            return list(by_end.values())
        released = [fragment for fragment in fragments if fragment.id in self._released_ids]
        does_t_fit = first_t in (None, sum(fragment.length for fragment in released))
        return released if does_t_fit and last.id in self._released_ids else []


def _observations_connect(earlier: dict[str, Any], later: dict[str, Any]) -> bool:
    """Return False if `earlier` ends in another observation than `later` begins with."""
    next_obs = earlier.get("new_obs", earlier.get("next_obs"))
    if next_obs is None:
        return True

    def leaf_connects(earlier_leaf: Array, later_leaf: Array) -> bool:
        first = later_leaf[:1].astype(earlier_leaf.dtype)
        return np.array_equal(earlier_leaf[-1:], first, equal_nan=earlier_leaf.dtype.kind == "f")

    return all(nested.leaves(nested.mapped(leaf_connects, next_obs, later["obs"])))


def _columns_to_store(batch: SampleBatch) -> dict[str, Any]:
    """Return the batch's per-step columns, less the computed ones. Raises if one is missing.

    The result always has `terminateds`, `truncateds` and `dones`, so that batches with RLlib's old
    and new end flags fit one schema.
    """
    steps = {
        name: batch[name] for name in columns.step_names(batch) if name not in _COMPUTED_COLUMNS
    }
    if "terminateds" not in steps and "dones" in steps:
        steps["terminateds"] = steps["dones"]
    missing = [name for name in ("obs", "actions", "rewards", "terminateds") if name not in steps]
    if missing:
        raise SchemaError(
            f"Episodes need 'obs', 'actions', 'rewards', and 'terminateds' or 'dones', but this "
            f"batch lacks {validation.listed(missing)}."
        )
    if np.shape(steps["rewards"])[1:] not in ((), (1,)):
        raise SchemaError(f"'rewards' must be one number a step, got {steps['rewards'].shape[1:]}.")
    dones: Any = columns.episode_ends(steps)
    terminateds = columns.one_per_step("terminateds", steps["terminateds"]) != 0
    if "truncateds" in steps:
        truncateds = steps["truncateds"].reshape(-1) != 0
    else:
        truncateds = dones & ~terminateds
    return steps | {"terminateds": terminateds, "truncateds": truncateds, "dones": dones}
