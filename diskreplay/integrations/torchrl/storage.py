"""A read-only TorchRL storage over a store."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensordict
import torch
from torchrl import data

from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import ReadOnlyError, UsageError
from diskreplay.integrations.torchrl.index_meanings import IndexMeanings
from diskreplay.read.drawable import DrawableSteps
from diskreplay.sampling.episodes import Episodes
from diskreplay.sampling.read_ahead import Batch
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.sampling.selectors import Prioritized, Shuffled, Uniform
from diskreplay.sampling.transform import with_arrays
from diskreplay.sampling.transitions import Transitions, spans_of
from diskreplay.sampling.windows import Windows
from diskreplay.segment.schema import TERMINATEDS

_AT_ROOT = {"obs": "observation", "actions": "action"}
_IN_NEXT = {"rewards": "reward", "terminateds": "terminated", "truncateds": "truncated"}
# TorchRL needs a limit, and only writing would use it.
_ANY_SIZE = 2**62
_STATE_FILE = "sampler.json"


class SamplerStorage(data.Storage):
    """Index i is the i-th of the steps that the sampler can draw now, oldest first.

    Entries are TensorDicts in TorchRL's layout: `observation` and `action`, and under `next` the
    `observation`, `reward`, `terminated`, `truncated` and `done`. Other keys keep their names.
    Windows and episodes have the dimension "time". TorchRL's default sampler draws by this one's
    selector, and its other samplers need `Uniform`. With `Prioritized`, the buffer's
    `update_tensordict_priority` and `update_priority` reach the sampler. Give the `ReplayBuffer`
    `collate_fn=storage.collate`.
    """

    def __init__(self, sampler: Sampler) -> None:
        validation.instance("sampler", sampler, Sampler, "a Sampler")
        if batcher_of(sampler).has_groups:
            raise UsageError(
                "TorchRL takes one entry for each index, which cannot hold a group of episodes. "
                "Leave group_by out, or call the sampler itself."
            )
        self._sampler = sampler
        # The indexes of the last draw, and its batch, which was read before they could shift.
        self._drawn: tuple[Any, dict[str, Any]] | None = None
        self._meanings = IndexMeanings()
        self._buffers: list[Any] = []
        super().__init__(_ANY_SIZE)

    def attach(self, buffer: Any) -> None:
        """A `ReplayBuffer` calls this when it is made. From then on its updates come here."""
        super().attach(buffer)
        self._buffers.append(buffer)
        # A buffer passes updates only to TorchRL's own tree, and silently drops them otherwise.
        if isinstance(batcher_of(self._sampler).selector, Prioritized):
            buffer.update_priority = self._update_by_index
            if isinstance(buffer, data.TensorDictReplayBuffer):
                buffer.update_tensordict_priority = partial(self._update_from_batch, buffer)

    def get(self, index: Any) -> Any:
        """The entries at an index, a slice, or a list or tensor of indexes."""
        drawn, self._drawn = self._drawn, None
        if drawn and isinstance(index, torch.Tensor) and torch.equal(index.cpu(), drawn[0]):
            return self._entries(drawn[1])
        self._refuse_other_samplers()
        if isinstance(index, slice):
            index = range(len(self))[index]
        ranks = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
        ranks = np.flatnonzero(ranks) if ranks.dtype == bool else ranks.astype(np.int64)
        batcher = batcher_of(self._sampler)

        def read(drawable: DrawableSteps) -> tuple[Batch, Batch]:
            batch = batcher.at_ranks(drawable, ranks.ravel())
            return batch, self._spans(drawable, batch["ids"])

        batch, spans = batcher.read(read)
        batch = self._transformed(batch) | spans
        if batcher.is_prioritized:
            batch.pop("weights", None)  # These steps were not drawn by priority.
        found = self._entries(batch)
        return (
            found
            if ranks.ndim == 1
            else found.unflatten(0, ranks.shape)
            if ranks.ndim
            else found[0]
        )

    @staticmethod
    def collate(batch: Any) -> Any:
        """`get` returns whole batches, so there is nothing to collate."""
        return batch

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Refused."""
        raise ReadOnlyError("This storage only reads. Add steps through the diskreplay store.")

    def contains(self, item: Any) -> bool:
        """Whether this is one of the indexes."""
        return bool(0 <= item < len(self))

    def state_dict(self) -> dict[str, Any]:
        """The sampler's state, priorities included. The steps are in the store."""
        return {"sampler": self._sampler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a `state_dict()`. Those of earlier releases are empty."""
        if state_dict:
            self._sampler.load_state_dict(state_dict["sampler"])

    def dumps(self, path: Any) -> None:
        """Write `state_dict()` into a folder, for the buffer's `dumps`."""
        Path(path).mkdir(parents=True, exist_ok=True)
        Path(path, _STATE_FILE).write_text(json.dumps(self.state_dict()))

    def loads(self, path: Any) -> None:
        """Go on from what `dumps` wrote."""
        if (file := Path(path, _STATE_FILE)).exists():
            self.load_state_dict(json.loads(file.read_text()))

    def __len__(self) -> int:
        return len(self._sampler)

    def _rand_given_ndim(self, batch_size: int) -> Any:
        """What TorchRL's default sampler calls for its indexes."""
        batcher = batcher_of(self._sampler)

        def draw(drawable: DrawableSteps) -> tuple[Any, Batch, Batch]:
            batcher.require_steps(drawable)
            if isinstance(batcher.selector, Uniform):  # So that TorchRL's generator decides.
                index = torch.randint(drawable.total, (batch_size,), generator=self._rng)
                batch = batcher.at_ranks(drawable, index.numpy())
            else:
                batch = batcher.sample(drawable, batch_size, None)
                index = torch.from_numpy(drawable.ranks_of(*drawable.find(batch["ids"])[:2]))
            if batcher.is_prioritized:
                self._meanings.note_draw(index.numpy(), batch["ids"].copy())
            return index, batch, self._spans(drawable, batch["ids"])

        index, batch, spans = batcher.read(draw)
        batch = self._transformed(batch) | spans
        if batcher.is_prioritized and "weights" in batch:
            batch["priority_weight"] = batch["weights"]
        self._drawn = index, batch
        return index

    def _indexes_of_new(self, ids: Array) -> Any:
        """Return the indexes of those steps that can be drawn. `update_priority` accepts them."""
        batcher = batcher_of(self._sampler)

        def find(drawable: DrawableSteps) -> Array:
            slice_rows, timesteps, is_drawable = drawable.find(ids)
            indexes = drawable.ranks_of(slice_rows[is_drawable], timesteps[is_drawable])
            if batcher.is_prioritized and len(indexes):
                self._meanings.note_extend(indexes, ids[is_drawable])
            return indexes

        return torch.from_numpy(batcher.read(find))

    def _refuse_other_samplers(self) -> None:
        selector = batcher_of(self._sampler).selector
        for theirs in (type(buffer.sampler) for buffer in self._buffers):
            is_alike = theirs is data.SamplerWithoutReplacement and selector == Shuffled()
            if not (selector == Uniform() or is_alike or issubclass(theirs, data.RandomSampler)):
                raise UsageError(
                    f"TorchRL's {theirs.__name__} chooses the steps itself, so {selector} would "
                    "have no effect. Leave `sampler` out of the buffer, or use Uniform()."
                )

    def _update_from_batch(self, buffer: Any, data: Any) -> None:
        """As in TorchRL, a window gets the greatest of its steps' errors. Padding has none."""
        ids, errors = data.get("ids", None), data.get(buffer.priority_key, None)
        if ids is None or errors is None:
            raise UsageError(
                f"To update priorities, a batch needs its 'ids' and {buffer.priority_key!r}, but "
                f"it has {validation.listed(list(data.keys()))}. Pass it after the loss has run."
            )
        errors = errors.detach().reshape(ids.numel(), -1).amax(dim=1).cpu()
        mask = data.get(("collector", "mask"), torch.ones_like(ids, dtype=torch.bool))
        mask = mask.reshape(-1).cpu()
        distinct, rows = ids.reshape(-1).cpu()[mask].unique(return_inverse=True)
        greatest = errors.new_zeros(len(distinct))
        greatest.scatter_reduce_(0, rows, errors[mask], "amax", include_self=False)
        self._sampler.update_priorities(distinct, greatest)
        self._meanings.note_update((ids[:, 0] if ids.ndim > 1 else ids).cpu().numpy())

    def _update_by_index(self, index: Any, priority: Any) -> None:
        given = torch.as_tensor(index).cpu().numpy()
        if not given.size:
            return
        # A window has its index at each of its steps.
        is_repeated = given.ndim == 2 and given.dtype != bool and (given == given[:, :1]).all()
        indexes = given[:, 0] if is_repeated else given.reshape(-1)
        batcher = batcher_of(self._sampler)
        present_ids = partial(batcher.read, batcher.ids_at)
        if indexes.dtype == bool:
            ids = present_ids(np.flatnonzero(indexes))
        else:
            ids = self._meanings.ids_of(indexes, present_ids).repeat(given.size // len(indexes))
        priority = torch.as_tensor(priority).reshape(-1)
        self._sampler.update_priorities(
            ids, priority.expand(len(ids)) if len(priority) == 1 else priority
        )

    def _spans(self, drawable: DrawableSteps, ids: Array) -> Batch:
        """Return the key that tells TorchRL's losses how many steps each transition spans."""
        view = batcher_of(self._sampler).view
        if not isinstance(view, Transitions) or view.n_step == 1:
            return {}
        spans = spans_of(view, drawable.steps, *drawable.find(ids)[:2])
        return {"steps_to_next_obs": spans[:, None]}

    def _transformed(self, batch: Batch) -> Batch:
        batcher = batcher_of(self._sampler)
        return batch if batcher.transform is None else with_arrays(batcher.transformed(batch))

    def _entries(self, batch: dict[str, Any]) -> Any:
        batcher, shape = batcher_of(self._sampler), batch["ids"].shape
        view, schema = batcher.view, batcher.handle.schema
        is_sequence = isinstance(view, Episodes) or (isinstance(view, Windows) and not view.offsets)
        axes = shape if isinstance(view, Transitions) else _required(batch, "mask").shape
        following = {own: batch.pop(name) for name, own in _IN_NEXT.items() if name in batch}
        if schema is not None and TERMINATEDS not in schema.tree:
            following.setdefault("terminated", np.zeros(axes, bool))
        for flag in following.keys() & {"terminated", "truncated"}:  # A transform may give floats.
            following[flag] = following[flag].astype(bool, copy=False)
        if is_sequence:
            shape = axes
            _mark_sequences(batch, following, are_episodes=isinstance(view, Episodes))
        if flags := [following[name] for name in ("terminated", "truncated") if name in following]:
            following["done"] = np.logical_or.reduce(flags)
        following = {k: v[..., None] if v.ndim == len(axes) else v for k, v in following.items()}
        found = self._tensordict(batch, following, shape)
        return found.refine_names(None, "time") if is_sequence else found

    def _tensordict(self, batch: Batch, following: Batch, shape: tuple[int, ...]) -> Any:
        """Put the columns under TorchRL's keys. `following` has the reward and the end flags."""
        if "next_obs" in batch:
            following["observation"] = batch.pop("next_obs")
        entries = {_AT_ROOT.get(name, name): value for name, value in batch.items()}
        return as_tensors(entries | {"next": following}, shape)

    def _empty(self) -> None:
        self.set(0, None)


def _required(batch: Batch, key: str) -> Array:
    """Return one of the view's own keys, or raise if the sampler's transform has dropped it."""
    if key not in batch:
        raise UsageError(f"transform has dropped {key!r}, which TorchRL's layout needs. Keep it.")
    values: Array = batch[key]
    return values


def _mark_sequences(batch: Batch, following: Batch, *, are_episodes: bool) -> None:
    """Tell TorchRL where the steps of an episode begin and stop, and give each key a time axis."""
    mask = batch["mask"].astype(bool, copy=False)
    timesteps = np.arange(mask.shape[1]) if are_episodes else _required(batch, "timesteps")
    is_first = mask & (timesteps == 0)
    if "terminated" in following:
        # What follows a window may be more of its episode, but nothing follows a whole episode.
        is_last = np.full_like(mask, are_episodes)
        is_last[:, :-1] = is_first[:, 1:] | ~mask[:, 1:]
        is_cut = mask & is_last & ~following["terminated"]
        following["truncated"] = following.get("truncated", False) | is_cut
    is_first[:, 1:] |= mask[:, 1:] & ~mask[:, :-1]

    def with_time(name: str, values: Array | None) -> Array | None:
        if values is None or (values.ndim > 1 and name != "meta"):
            return values
        return values[:, None].repeat(mask.shape[1], 1)

    batch |= {name: nested.mapped(partial(with_time, name), part) for name, part in batch.items()}
    batch |= {"is_init": is_first[..., None], "collector": {"mask": mask}}


def as_tensors(value: Any, shape: tuple[int, ...]) -> Any:
    """Return nested arrays as a TensorDict of this batch shape. Objects become non-tensor data."""
    if isinstance(value, dict | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        parts = {str(key): as_tensors(part, shape) for key, part in items if part is not None}
        # Every part has that shape, and checking it again would take a tenth of a draw's time.
        return tensordict.TensorDict._new_unsafe(parts, torch.Size(shape))  # noqa: SLF001
    if value.dtype.kind != "O":
        return torch.from_numpy(value)
    if len(shape) > 1:
        return tensordict.NonTensorStack(*(as_tensors(row, shape[1:]) for row in value))
    return tensordict.NonTensorStack(*map(tensordict.NonTensorData, value.tolist()))
