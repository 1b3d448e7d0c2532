"""Joins the fragments of episodes, which wait in a table of their own until their episode ends."""

import itertools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from diskreplay import _nested, _options
from diskreplay.errors import SchemaError
from diskreplay.rllib import columns
from diskreplay.rllib.sample_batch import SampleBatch
from diskreplay.store import changes
from diskreplay.store.schema import Schema
from diskreplay.store.store import Store

UNFINISHED = "/unfinished"
_COMPUTED = ("t", "attention_masks", "returns_to_go")


class Piece(NamedTuple):
    """Consecutive rows of one episode. Without an `eps_id` column, `key` is None."""

    key: Hashable
    rows: dict[str, Any]
    length: int
    ends: bool


class Fragments:
    """The unfinished episodes of one policy. Only those with an `eps_id` outlive the handle."""

    def __init__(self, store: Store, joined: Iterable[int]) -> None:
        self.store = store
        # Fragments that are part of a finished episode, and only wait to be deleted.
        self.spent = set(joined)
        self._waiting: dict[Hashable, list[tuple[int, int]]] = {}
        stored = store.episodes()
        self.spent &= set(stored["id"].tolist())
        for fragment, length, meta in zip(
            stored["id"].tolist(), stored["length"].tolist(), stored["meta"], strict=True
        ):
            if fragment not in self.spent and isinstance(
                key := meta.get("eps_id"), int | float | str
            ):
                self._waiting.setdefault(key, []).append((fragment, length))

    def __len__(self) -> int:
        return len(self._waiting)

    def ids(self) -> list[int]:
        """The fragments that wait."""
        return [fragment for each in self._waiting.values() for fragment, _ in each]

    def cut(self, batch: SampleBatch, longest: int, finished: Schema | None) -> list[Piece]:
        """The pieces of a batch, checked whole against both tables and the longest episode."""
        steps = _stored_columns(batch._without_padding())
        (self.store._table.schema or Schema.infer(steps)).check_rows(steps)
        if finished is not None:
            finished.check_rows(steps | {"returns_to_go": np.zeros((0, 1))})
        ends: Any = columns.episode_ends(steps)
        keys = steps["eps_id"].reshape(batch.count) if "eps_id" in steps else None
        cuts = ends if keys is None else ends | columns.id_changes(keys)
        bounds = [0, *(np.flatnonzero(cuts[:-1]) + 1).tolist(), batch.count]
        pieces, lengths = [], dict[Hashable, int]()
        for start, stop in itertools.pairwise(bounds):
            key = None if keys is None else keys[start : start + 1].tolist()[0]
            before = lengths.get(key, sum(length for _, length in self._waiting.get(key, ())))
            if before + stop - start > longest:
                raise SchemaError(
                    f"The episode at row {start} has {before + stop - start:,} steps, more than "
                    f"max_ep_len ({longest:,}). Nothing was added."
                )
            lengths[key] = 0 if ends[stop - 1] else before + stop - start
            rows = _nested.rows_of(steps, slice(start, stop))
            pieces.append(Piece(key, rows, stop - start, bool(ends[stop - 1])))
        return pieces

    def hold(self, piece: Piece) -> None:
        """Keep a piece that does not end its episode."""
        fragment = self.store.add_episode(piece.rows, {"eps_id": piece.key})
        self._waiting.setdefault(piece.key, []).append((fragment, piece.length))

    def completed_by(self, piece: Piece) -> tuple[dict[str, Any], list[int]]:
        """The whole episode that `piece` ends, and the fragments that went into it."""
        ids = [fragment for fragment, _ in self._waiting.get(piece.key, ())]
        parts = [*map(self.store.episode, ids), piece.rows]
        return _nested.mapped(lambda *leaves: np.concatenate(leaves), *parts), ids

    def release(self, key: Hashable) -> None:
        """Stop waiting for the end of an episode."""
        self.spent.update(fragment for fragment, _ in self._waiting.pop(key, ()))

    def delete_spent(self) -> None:
        """Commit the deletion of what no longer waits."""
        if len(ids := np.array(sorted(self.spent), np.int64)):
            table = self.store._table
            changes.delete_episodes(table, lambda catalog: ids[catalog.find_episodes(ids) >= 0])
            self.spent.clear()


def _stored_columns(batch: SampleBatch) -> dict[str, Any]:
    steps = {name: batch[name] for name in columns.step_names(batch) if name not in _COMPUTED}
    if "terminateds" not in steps and "dones" in steps:
        steps["terminateds"] = steps["dones"]
    if missing := [n for n in ("obs", "actions", "rewards", "terminateds") if n not in steps]:
        raise SchemaError(
            f"Episodes need 'obs', 'actions', 'rewards', and 'terminateds' or 'dones', but this "
            f"batch lacks {_options.listed(missing)}."
        )
    if np.shape(steps["rewards"])[1:] not in ((), (1,)):
        raise SchemaError(f"'rewards' must be one number a step, got {steps['rewards'].shape[1:]}.")
    return steps
