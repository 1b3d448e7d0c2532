"""A TorchRL replay buffer whose steps are a table of a store."""

from functools import partial
from typing import Any

import numpy as np
import tensordict
import torch
from torchrl import data

from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError, UsageError
from diskreplay.integrations.torchrl.joining import COUNTERS, Joiner
from diskreplay.integrations.torchrl.layout import EXTRAS, FLAGS, MASK, NEXT, Layout, Rows, blank
from diskreplay.integrations.torchrl.storage import SamplerStorage
from diskreplay.sampling.episodes import Episodes
from diskreplay.sampling.read_ahead import Batch
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.sampling.selectors import Prioritized, Selector, Uniform
from diskreplay.sampling.transitions import Transitions
from diskreplay.sampling.windows import Windows
from diskreplay.segment.schema import INFOS, TERMINATEDS, Schema, check_priorities
from diskreplay.store.store import Store, handle_of

_ATTR = "torchrl"
_TRAJ_IDS = ("collector", "traj_ids")
# What a collector adds for its own use. A table that TorchRL did not make has no place for it.
_BOOKKEEPING = ("collector", *FLAGS)


class DiskReplayBuffer(data.TensorDictReplayBuffer):
    """A `TensorDictReplayBuffer` on a table, whose capacity is the buffer's.

    `extend` takes a collector's batches in any shape, and joins each episode across them. `sample`
    gives back their keys, and those that `SamplerStorage` adds. `update_tensordict_priority`
    reaches a `Prioritized` selector.

    Args:
        store: The table. One that only reads can be drawn from.
        view: As for `Sampler`. Windows and episodes have their next observations.
        selector: As for `Sampler`.
        batch_size: The default for `sample`, and the size of the batches in a `for` loop.
        seed: Makes the draws repeatable.
        transform: A TorchRL transform, as for `append_transform`.
        priority_key: The key that holds the priorities.
    """

    def __init__(
        self,
        store: Store,
        view: Transitions | Windows | Episodes = Transitions(),
        selector: Selector = Uniform(),
        *,
        batch_size: int | None = None,
        seed: int | None = None,
        transform: Any = None,
        priority_key: str = "td_error",
    ) -> None:
        if batch_size is not None:
            batch_size = validation.whole("batch_size", batch_size, 1)
        sampler = Sampler(store, view, selector, seed=seed)
        self._table = _TableStorage(store, sampler)
        super().__init__(
            storage=self._table,
            collate_fn=self._table.collate,
            batch_size=batch_size,
            transform=transform,
            priority_key=priority_key,
            generator=None if seed is None else torch.Generator().manual_seed(seed % 2**64),
        )

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> Any:
        """Add a batch, but for its padding. Returns the indexes of the rows that can be drawn.

        Rows that have the `priority_key` get that priority, unless `update_priority` is False.
        A batch that is refused changes nothing.
        """
        validation.instance("The batch", tensordicts, tensordict.TensorDictBase, "a TensorDict")
        if len(self._transform):
            tensordicts = self._transform.inv(tensordicts)
        if tensordicts is None:  # A transform holds the rows back.
            return torch.zeros(0, dtype=torch.int64)
        priority_key = None if update_priority is False else self.priority_key
        with self._replay_lock:
            indexes = self._table.add_batch(tensordicts, priority_key)
        if hasattr(self, "_notify_replay_state_change"):  # Only later releases can wait for steps.
            self._notify_replay_state_change()
        return indexes

    def add(self, data: Any) -> Any:
        """Like `extend` for one step, or for one step of each environment."""
        validation.instance("The step", data, tensordict.TensorDictBase, "a TensorDict")
        return self.extend(data.unsqueeze(-1)).squeeze(0)

    def empty(self, empty_write_count: bool = True) -> None:
        """Delete all episodes of the table."""
        self._table.store.delete_episodes(self._table.store.episodes()["id"])
        if empty_write_count:
            self._table.write_count = 0

    def share(self, shared: bool = True) -> Any:
        """Refused, as is a collector with processes that is given this as its `replay_buffer`."""
        if shared:
            raise UsageError(
                "Other processes cannot write to a DiskReplayBuffer. Leave `replay_buffer` out of "
                "the collector, and call buffer.extend(batch) with each batch that it yields."
            )
        return super().share(False)

    @property
    def write_count(self) -> int:
        """The steps that the table had when the buffer was made, and all that it has added."""
        return self._table.write_count


class _TableStorage(SamplerStorage):
    """A `SamplerStorage` that adds batches, and gives them back under their own keys."""

    def __init__(self, store: Store, sampler: Sampler) -> None:
        super().__init__(sampler)
        batcher_of(sampler).include_next_obs()
        self.store = store
        self._view = view = batcher_of(sampler).view
        self._reads_several_steps = not (
            isinstance(view, Transitions) and view.n_step == view.frame_stack == 1
        )
        self.write_count = len(store)
        self._joiner: Joiner | None = None
        self._layout_of_schema: tuple[Schema | None, Layout | None] = None, None
        if (layout := self._layout()) is not None:
            self._refuse_misread_keys(layout)

    def __getstate__(self) -> dict[str, Any]:
        """A copy only reads, as a copy of the store does."""
        state: dict[str, Any] = super().__getstate__()
        return state | {"_joiner": None, "_layout_of_schema": (None, None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        batcher_of(self._sampler).include_next_obs()

    def add_batch(self, batch: Any, priority_key: Any) -> Any:
        """See `DiskReplayBuffer.extend`."""
        handle = handle_of(self.store)
        self._joiner = self._joiner or Joiner(handle, reads_several_steps=self._reads_several_steps)
        rows = Rows(batch)
        has_ids = _TRAJ_IDS in rows.arrays
        labels = _labels(rows, batch)
        if not (is_step := labels >= 0).all():
            rows.arrays, labels = nested.rows_of(rows.arrays, is_step), labels[is_step]
        if not len(labels):
            return torch.zeros(0, dtype=torch.int64)
        is_flat = not has_ids and "time" not in batch.names and batch.shape[-1:].numel() > 1
        if not has_ids and self._reads_several_steps:
            self._refuse_unconnected_rows(batch, is_flat)
        priorities = self._priorities(rows, priority_key)
        columns = self._columns(rows, len(labels))
        ids = self._joiner.add(columns, labels, has_ids, is_flat)
        self.write_count += len(ids)
        if priorities is not None:
            self._sampler.update_priorities(ids, priorities)
        return self._indexes_of_new(ids)

    def state_dict(self) -> dict[str, Any]:
        """Flush first, so that the steps of a checkpoint survive as long as it does."""
        self.store.flush()
        return super().state_dict()

    def _priorities(self, rows: Rows, key: Any) -> Array | None:
        """Return each row's greatest value under `key`, if the selector has a use for it."""
        values = rows.arrays.get((key,) if isinstance(key, str) else key)
        if values is None or not isinstance(batcher_of(self._sampler).selector, Prioritized):
            return None
        priorities: Array = values.reshape(len(values), -1).max(axis=1)
        check_priorities(repr(key), priorities)
        return priorities

    def _columns(self, rows: Rows, count: int) -> dict[str, Any]:
        """Check the rows, make the table ready for them, and return them as its columns."""
        schema, stored = handle_of(self.store).schema, self._layout()
        is_foreign = schema is not None and stored is None
        if is_foreign:
            rows.leaves = {k: leaf for k, leaf in rows.leaves.items() if k[0] not in _BOOKKEEPING}
        layout = Layout.infer(rows) if stored is None else stored.including(rows)
        self._refuse_misread_keys(layout)
        columns = layout.columns(rows.arrays, count)
        if schema is not None and (is_foreign or layout is stored):
            if INFOS in schema.tree:
                columns[INFOS] = np.full(count, {})
            if is_foreign or layout.has_text:  # Otherwise the layout has checked all there is.
                schema.check_rows(columns)
            return columns

        Schema.infer(columns).check_rows(columns)
        new_keys = [] if stored is None else sorted(layout.leaves.keys() - stored.leaves.keys())
        if new_keys and not len(self.store):
            raise SchemaError(
                f"A table that was emptied cannot get the keys {validation.listed(new_keys)}. "
                "Leave them out of its first batch, or use another table."
            )
        # The attrs go first, so that no process sees a column without its key.
        self.store.update_attrs({_ATTR: layout.to_json()})
        for leaf in map(layout.leaves.__getitem__, new_keys):
            compute = partial(lambda leaf, steps: blank(leaf, len(steps[TERMINATEDS])), leaf)
            self.store.add_column("/".join(leaf.column), compute, columns=[TERMINATEDS])
        return columns

    def _refuse_unconnected_rows(self, batch: Any, is_flat: bool) -> None:
        """Raise if nothing tells which rows of a batch without ids follow each other."""
        if is_flat:
            lack = "a dimension named 'time'"
            remedy = "Pass it as env.rollout gave it, or call batch.refine_names(..., 'time')."
        elif "time" not in batch.names and COUNTERS.isdisjoint(batch.keys()):
            lack, remedy = "'step_count'", "Give the environment a StepCounter."
        else:
            return
        raise SchemaError(
            f"{self._view} needs to know which steps follow each other, but this batch of shape "
            f"{tuple(batch.shape)} has neither {_TRAJ_IDS} nor {lack}. {remedy}"
        )

    def _refuse_misread_keys(self, layout: Layout) -> None:
        """Raise if a key would be wrong, or hidden, in the batches that this buffer draws."""
        view = self._view
        if ("ids",) in layout.leaves:
            raise SchemaError("Drawn batches have 'ids' of their own. Rename or exclude this key.")
        if not self._reads_several_steps:
            return
        if ("steps_to_next_obs",) in layout.leaves:
            raise SchemaError(
                f"{view} needs single steps, but these rows have 'steps_to_next_obs'. Leave "
                "MultiStep out: Transitions(n_step=...) does its work."
            )
        unsummed = [key for key, leaf in layout.leaves.items() if leaf.column[0] == NEXT]
        if unsummed and isinstance(view, Transitions) and view.n_step > 1:
            raise SchemaError(
                f"With n_step={view.n_step}, {validation.listed(unsummed)} would be of the first "
                "step alone. Leave that out with batch.exclude(), or use n_step=1 or Windows."
            )

    def _layout(self) -> Layout | None:
        """Return the table's layout; None if it has no columns, or if TorchRL did not make it."""
        schema = handle_of(self.store).schema
        if schema is not self._layout_of_schema[0]:
            content, layout = self.store.attrs.get(_ATTR), None
            if schema is not None and content is not None:
                leaves, groups = Layout.from_json(content)
                # A new key is in the attrs before the table has its column.
                present = {column.keys for column in schema.columns.values()}
                leaves = {
                    key: leaf
                    for key, leaf in leaves.items()
                    if leaf.column[0] != EXTRAS or leaf.column in present
                }
                layout = Layout(leaves, groups)
            self._layout_of_schema = schema, layout
        return self._layout_of_schema[1]

    def _tensordict(self, batch: Batch, following: Batch, shape: tuple[int, ...]) -> Any:
        if (layout := self._layout()) is None:
            return super()._tensordict(batch, following, shape)
        return layout.tensordict(batch, following, shape)


def _labels(rows: Rows, batch: Any) -> Array:
    """Return each row's label, as `joining.py` defines it, and -1 for padding."""
    if _TRAJ_IDS in rows.arrays:  # A worker that was preempted leaves ids of -1.
        labels = rows.arrays[_TRAJ_IDS].ravel()
    else:
        time_axis = batch.names.index("time") if "time" in batch.names else batch.ndim - 1
        lanes = [1 if axis == time_axis else size for axis, size in enumerate(batch.shape)]
        numbers = np.arange(np.prod(lanes, dtype=int)).reshape(lanes)
        labels = np.broadcast_to(numbers, batch.shape).ravel()
    # `split_trajectories` puts both its keys at the root of a batch that no collector made.
    mask_key = ("mask",) if ("traj_ids",) in rows.arrays else MASK
    mask = rows.arrays.get(mask_key)
    return labels if mask is None else np.where(mask.ravel(), labels, -1)
