"""Joins the fragments of episodes, which wait in a table of their own until their episode ends."""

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

UNFINISHED = "/unfinished"
_COMPUTED = ("t", "attention_masks", "returns_to_go")


class Piece(NamedTuple):
    """Consecutive rows of one episode. `key` is its `eps_id`, and `t` that of its first row."""

    key: Hashable
    t: int | None
    rows: dict[str, Any]
    length: int
    ends: bool
    # Whether it was given a 'dones' column. One is stored either way.
    has_dones: bool


class _Fragment(NamedTuple):
    id: int
    length: int
    next_t: int | None


class Fragments:
    """The unfinished episodes of one policy.

    Ids are often used again after a restart. So what another handle began is continued only if `t`
    continues it; or, without `t`, if that handle was closed. And it never is if its last next
    observation is not the first observation of the new rows.
    """

    def __init__(self, store: Store, joined: Iterable[int]) -> None:
        self.store, self._handle = store, handle_of(store)
        # By `eps_id`: the fragments that this handle has added, and those that others had.
        self.waiting: dict[Hashable, list[_Fragment]] = {}
        self._inherited: dict[Hashable, list[_Fragment]] = {}
        self._attribute = f"released/{self._handle.name}"
        # The fragments whose handle was closed.
        self._released = set(self._handle.index.attributes.get(self._attribute, ()))
        stored = store.episodes()
        # Fragments that are part of a finished episode, and only wait to be deleted.
        self.spent = set(joined) & set(stored["id"].tolist())
        for fragment, length, meta in zip(
            stored["id"].tolist(), stored["length"].tolist(), stored["meta"], strict=True
        ):
            key = meta.get("eps_id")
            if fragment not in self.spent and isinstance(key, int | float | str):
                self._inherited.setdefault(key, []).append(
                    _Fragment(fragment, length, meta.get("next_t"))
                )

    def __len__(self) -> int:
        return len(self.waiting.keys() | self._inherited.keys())

    def ids(self) -> list[int]:
        """The fragments that this handle could continue."""
        left = [
            each
            for key, each in self._inherited.items()
            if key not in self.waiting and each[-1].id in self._released
        ]
        return [fragment.id for each in (*left, *self.waiting.values()) for fragment in each]

    def cut(self, batch: SampleBatch, longest: int, finished: Schema | None) -> list[Piece]:
        """The pieces of a batch, checked whole against both tables and the longest episode."""
        batch = wrap_columns(slicing.without_padding(batch))
        steps = _stored_columns(batch)
        (self._handle.writer().schema or Schema.infer(steps)).check_rows(steps)
        if finished is not None:
            finished.check_rows(steps | {"returns_to_go": np.zeros((0, 1))})
        ends, keys, times = steps["dones"], steps.get("eps_id"), batch.get("t")
        has_times = isinstance(times, np.ndarray) and times.ndim == 1 and times.dtype.kind in "iu"
        cuts = ends if keys is None else ends | columns.id_changes(keys)
        bounds = [0, *(np.flatnonzero(cuts[:-1]) + 1).tolist(), batch.count]
        pieces, lengths = [], dict[Hashable, int]()
        for start, stop in itertools.pairwise(bounds):
            key = None if keys is None else keys.item(start)
            t = batch["t"].item(start) if has_times else None
            rows = nested.rows_of(steps, slice(start, stop))
            before = lengths.get(key, sum(each.length for each in self._before(key, t, rows)))
            if before + stop - start > longest:
                self.release(key)  # It can never be stored, and would hold up the next episode.
                raise SchemaError(
                    f"The episode at row {start} has {before + stop - start:,} steps, more than "
                    f"max_ep_len ({longest:,}). It is dropped, and nothing of this call was added."
                )
            lengths[key] = 0 if ends[stop - 1] else before + stop - start
            pieces.append(Piece(key, t, rows, stop - start, bool(ends[stop - 1]), "dones" in batch))
        return pieces

    def begin(self, piece: Piece) -> None:
        """Settle which stored fragments come before `piece`."""
        before = self._before(piece.key, piece.t, piece.rows)
        inherited = self._inherited.pop(piece.key, [])
        self.spent.update(
            each.id for each in inherited if each.id in self._released and each not in before
        )
        if before and piece.key not in self.waiting and piece.t is None:
            log.warning("eps_id %r continues an episode of an earlier run.", piece.key)
        self.waiting[piece.key] = before

    def hold(self, piece: Piece) -> None:
        """Keep a piece that does not end its episode."""
        next_t = None if piece.t is None else piece.t + piece.length
        fragment = self.store.add_episode(piece.rows, {"eps_id": piece.key, "next_t": next_t})
        self.waiting[piece.key].append(_Fragment(fragment, piece.length, next_t))

    def completed_by(self, piece: Piece) -> tuple[dict[str, Any], list[int]]:
        """The whole episode that `piece` ends, and the fragments that went into it."""
        ids = [fragment.id for fragment in self.waiting[piece.key]]
        parts = [*map(self.store.episode, ids), piece.rows]
        return nested.joined(parts, "The fragments' columns"), ids

    def release(self, key: Hashable) -> None:
        """Stop waiting for the end of an episode."""
        self.spent.update([fragment.id for fragment in self.waiting.get(key, ())])
        self.waiting.pop(key, None)

    def release_joined(self, joined: Set[int]) -> None:
        """Stop waiting for the episodes that these fragments have already gone into."""
        for key, fragments in list(self.waiting.items()):
            if fragments and fragments[0].id in joined:
                self.release(key)

    def hand_over(self) -> None:
        """On closing: let a later handle continue the episodes that have an id."""
        self.release(None)
        writer = self._handle.session.writer
        if writer is not None and (
            own := {each.id for all_of in self.waiting.values() for each in all_of}
        ):
            live = set(self.store.episodes()["id"].tolist())

            def change(index: Index) -> Index:
                released = own | (live & set(index.attributes.get(self._attribute, ())))
                return index.with_attribute(self._attribute, sorted(released))

            writer.commit(change)

    def delete_spent(self) -> None:
        """Commit the deletion of what no longer waits."""
        if len(ids := np.array(sorted(self.spent), np.int64)):
            edits.delete_episodes(self._handle, lambda steps: ids[steps.find_episodes(ids) >= 0])
            self.spent.clear()

    def _before(self, key: Hashable, t: int | None, rows: dict[str, Any]) -> list[_Fragment]:
        """The stored fragments that rows with this `eps_id` and first `t` continue."""
        is_own = key in self.waiting
        found = self.waiting[key] if is_own else self._inherited_before(key, t)
        if not found:
            return []
        # Another handle may have finished or replaced them.
        ids = np.array([each.id for each in found])
        if self._handle.read(lambda steps: steps.find_episodes(ids)).min() < 0:
            return []
        return found if is_own or _may_lead_to(self.store.episode(found[-1].id), rows) else []

    def _inherited_before(self, key: Hashable, t: int | None) -> list[_Fragment]:
        if not (found := self._inherited.get(key)):
            return []
        # An add that was interrupted can leave a fragment that its handle never counted.
        if t is not None and found[-1].next_t is not None:
            once = list({each.next_t or each: each for each in found}.values())
            return once if t == found[-1].next_t else []
        counted = [each for each in found if each.id in self._released]
        follows = t in (None, sum(each.length for each in counted))
        return counted if follows and found[-1].id in self._released else []


def _may_lead_to(earlier: dict[str, Any], later: dict[str, Any]) -> bool:
    """False if the earlier rows end in another observation than the later ones begin with."""
    if (next_obs := earlier.get("new_obs", earlier.get("next_obs"))) is None:
        return True

    def is_same(ends: Array, begins: Array) -> bool:
        first = begins[:1].astype(ends.dtype)
        return np.array_equal(ends[-1:], first, equal_nan=ends.dtype.kind == "f")

    return all(nested.leaves(nested.mapped(is_same, next_obs, later["obs"])))


def _stored_columns(batch: SampleBatch) -> dict[str, Any]:
    steps = {name: batch[name] for name in columns.step_names(batch) if name not in _COMPUTED}
    if "terminateds" not in steps and "dones" in steps:
        steps["terminateds"] = steps["dones"]
    if missing := [n for n in ("obs", "actions", "rewards", "terminateds") if n not in steps]:
        raise SchemaError(
            f"Episodes need 'obs', 'actions', 'rewards', and 'terminateds' or 'dones', but this "
            f"batch lacks {validation.listed(missing)}."
        )
    if np.shape(steps["rewards"])[1:] not in ((), (1,)):
        raise SchemaError(f"'rewards' must be one number a step, got {steps['rewards'].shape[1:]}.")
    # All three flags, so that batches with either form can follow each other.
    ends: Any = columns.episode_ends(steps)
    terminal = columns.one_per_step("terminateds", steps["terminateds"]) != 0
    timed_out = steps["truncateds"].reshape(-1) != 0 if "truncateds" in steps else ends & ~terminal
    return steps | {"terminateds": terminal, "truncateds": timed_out, "dones": ends}
