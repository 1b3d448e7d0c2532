"""Takes a batch through a `DataLoader` without needless work, and with the usual result.

| The loader would | Instead |
|---|---|
| Join the items into which a batch was just split | `items_for_loader` keeps the batch whole |
| Test each array of a batch for many types | `batches_for_loader` makes the tensors |
| Make a file of shared memory for each of a worker's tensors | Small ones are pickled |

A loader does not tell its dataset how it collates, so the dataset's caller is looked at. Only
torch's default functions get anything unusual. Any other code gets plain dicts of arrays, also
where torch's internals are not as expected.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate

from diskreplay._util.arrays import Array, objects

# Passing a file of shared memory takes about as long as sending this many bytes through a pipe.
_MOST_PICKLED_BYTES = 128 << 10
_NUMBER_KINDS = "biufc"


def items_of(node: Any, count: int) -> list[Any]:
    """Split a batch of `count` steps, or a part of it, into items that torch can collate."""
    if node is None:  # A tuple's member that was left out.
        return [{} for _ in range(count)]
    if isinstance(node, np.ndarray):
        return _texts(node) if node.dtype.kind == "O" else list(node)
    if not isinstance(node, Mapping | tuple):  # A tensor or a list, from the sampler's transform.
        return list(node)
    children = node.values() if isinstance(node, Mapping) else node
    rows = zip(*(items_of(child, count) for child in children), strict=True)
    if not node:
        return [{} if isinstance(node, Mapping) else () for _ in range(count)]
    if isinstance(node, Mapping):
        return [dict(zip(node, row, strict=True)) for row in rows]
    return list(rows)


def items_for_loader(batch: dict[str, Any], count: int, caller: FrameType | None) -> list[Any]:
    """Return `items_of` the batch, or a stand-in if only `default_collate` will see the result."""
    while caller is not None and caller.f_code is torch.utils.data.Subset.__getitems__.__code__:
        caller = caller.f_back  # A subset only passes the result on.
    if _collate_fn_of(caller, "_MapDatasetFetcher.fetch") is torch.utils.data.default_collate:
        return [_WholeBatch(batch, count)]
    return items_of(batch, count)


def batches_for_loader(batches: Iterator[Any], caller: FrameType | None) -> Iterator[Any]:
    """Return the batches, with tensors for arrays if only `default_convert` will see them."""
    collate_fn = _collate_fn_of(caller, "_IterableDatasetFetcher.__init__")
    if collate_fn is not torch.utils.data.default_convert:
        return batches
    batches = map(_with_tensors, batches)
    return batches if torch.utils.data.get_worker_info() is None else map(_from_worker, batches)


def _collate_fn_of(caller: FrameType | None, method: str) -> object:
    """Return a loader's `collate_fn` if `caller` runs that method of its fetcher, else None."""
    if caller is None or caller.f_code.co_qualname != method:
        return None
    return getattr(caller.f_locals.get("self"), "collate_fn", None)


def _with_tensors(node: Any) -> Any:
    """Convert the arrays of numbers in nested dicts, and leave the rest to `default_convert`."""
    if type(node) is np.ndarray and node.dtype.kind in _NUMBER_KINDS:
        # `from_numpy` is quicker than `as_tensor`, but ignores modes, such as a default device.
        return node if torch.overrides.has_torch_function_unary(node) else torch.from_numpy(node)
    if type(node) is dict:
        return {key: _with_tensors(child) for key, child in node.items()}
    return node


def _from_worker(batch: Any) -> Any:
    """Mark a batch that a worker will send to its parent, where it arrives as a plain dict."""
    return _WorkerBatch(batch) if type(batch) is dict else batch


class _WholeBatch:
    """Stands for all items of a batch."""

    def __init__(self, batch: dict[str, Any], count: int) -> None:
        self.batch = batch
        self.count = count


class _WorkerBatch(dict[str, Any]):
    """A dict whose small tensors `multiprocessing` pickles by value."""


class _TensorByValue:
    """Is unpickled as a tensor with the values of an array."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)


def _texts(column: Array) -> list[Any]:
    texts = [cell if isinstance(cell, str | bytes) else json.dumps(cell) for cell in column.flat]
    rows: list[Any] = objects(texts, len(texts)).reshape(column.shape).tolist()
    return rows


def _collate_whole(stand_ins: Sequence[_WholeBatch], **_: Any) -> Any:
    (whole,) = stand_ins
    batch = _collated(whole.batch, whole.count, list)
    return batch if torch.utils.data.get_worker_info() is None else _from_worker(batch)


def _collated(node: Any, count: int, sequence: type) -> Any:
    """Return what `default_collate` makes of the items of a part of a batch.

    Torch leaves texts in the `sequence` that it has gathered them in, which is a list for the
    values of a dict, and a tuple for the members of a tuple.
    """
    if isinstance(node, Mapping):
        return {key: _collated(child, count, list) for key, child in node.items()}
    if isinstance(node, tuple):
        return [_collated(child, count, tuple) for child in node]
    if isinstance(node, np.ndarray) and node.dtype.kind in _NUMBER_KINDS:
        return torch.as_tensor(np.ascontiguousarray(node))
    return torch.utils.data.default_collate(sequence(items_of(node, count)))


def _reduce_worker_batch(batch: _WorkerBatch) -> tuple[Any, ...]:
    return dict, (_small_tensors_by_value(dict(batch)),)


def _small_tensors_by_value(node: Any) -> Any:
    if type(node) is dict:
        return {key: _small_tensors_by_value(child) for key, child in node.items()}
    if type(node) is list:
        return list(map(_small_tensors_by_value, node))
    if type(node) is not torch.Tensor:
        return node
    try:
        array = node.numpy()
    except (TypeError, RuntimeError):  # NumPy has no such array, as for bfloat16 or on a GPU.
        return node
    is_small = array.nbytes <= _MOST_PICKLED_BYTES
    return _TensorByValue(array) if is_small else node


collate.default_collate_fn_map[_WholeBatch] = _collate_whole
ForkingPickler.register(_WorkerBatch, _reduce_worker_batch)
