"""A read-only TorchRL storage over a store."""

from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay import _extras, _options
from diskreplay.errors import ReadOnlyError
from diskreplay.sampling.sampler import Sampler

if TYPE_CHECKING:
    import tensordict
    import torch
    from torchrl import data
else:
    data, tensordict, torch = (
        _extras.require(module, "torchrl") for module in ("torchrl.data", "tensordict", "torch")
    )

__all__ = ["SamplerStorage"]

_AT_ROOT = {"obs": "observation", "actions": "action"}
_IN_NEXT = {"rewards": "reward", "terminateds": "terminated", "truncateds": "truncated"}


class SamplerStorage(data.Storage):
    """Index i is the i-th of the steps that the sampler could draw when this was made.

    Entries are TensorDicts in TorchRL's layout: `observation` and `action`, and under `next` the
    `observation`, `reward`, `terminated`, `truncated` and `done`. Other keys keep their names.
    Give the `ReplayBuffer` `collate_fn=storage.collate`.
    """

    def __init__(self, sampler: Sampler) -> None:
        _options.instance("sampler", sampler, Sampler, "a Sampler")
        self._sampler, self._ids = sampler, sampler.ids()
        super().__init__(len(self._ids))

    def get(self, index: Any) -> Any:
        """The entries at an index, a slice, or a list or tensor of indexes."""
        ids = self._ids[index.cpu().numpy() if isinstance(index, torch.Tensor) else index]
        batch = self._sampler.get(np.ravel(ids))
        following = {own: batch.pop(name) for name, own in _IN_NEXT.items() if name in batch}
        if flags := [following[name] for name in ("terminated", "truncated") if name in following]:
            following["done"] = np.logical_or.reduce(flags)
        steps_axes = batch["mask"].ndim if "timesteps" in batch and "mask" in batch else 1
        following = {k: v[..., None] if v.ndim == steps_axes else v for k, v in following.items()}
        if "next_obs" in batch:
            following["observation"] = batch.pop("next_obs")
        entries = {_AT_ROOT.get(name, name): value for name, value in batch.items()}
        found = _tensors(entries | {"next": following}, np.size(ids))
        return found.reshape(np.shape(ids)) if np.ndim(ids) else found[0]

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
        """Nothing: the steps are in the store."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Nothing: the steps are in the store."""

    def __len__(self) -> int:
        return len(self._ids)

    def _empty(self) -> None:
        self.set(0, None)


def _tensors(value: Any, count: int) -> Any:
    if isinstance(value, dict | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        parts = {str(key): _tensors(part, count) for key, part in items if part is not None}
        return tensordict.TensorDict(parts, [count])
    if value.dtype.kind == "O":
        return tensordict.NonTensorStack(*map(tensordict.NonTensorData, value.tolist()))
    return torch.from_numpy(value)
