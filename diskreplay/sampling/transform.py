"""A sampler's `transform`, and the check that its result is still the batch that was drawn."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from diskreplay._util import nested
from diskreplay._util.arrays import Array, as_array, from_tensor, innermost
from diskreplay.errors import UsageError, WrongTypeError
from diskreplay.sampling.batch_reader import IDS
from diskreplay.sampling.read_ahead import Batch

Transform = Callable[[dict[str, Any]], Any]


def checked_transform(transform: Transform | None) -> Transform | None:
    """Return a user's `transform` argument, or raise if it is not a function."""
    if transform is not None and not callable(transform):
        raise WrongTypeError(f"transform must be a function, got {transform!r:.80}.")
    return transform


def transformed(transform: Transform, batch: Batch) -> Batch:
    """Return `transform(batch)`. Raises unless that has the batch's length and `ids`.

    Priorities, mixtures and loaders all take row i of each key for the step `ids[i]`.
    """
    ids = batch[IDS].copy()  # The function may change the batch in place.
    try:
        result = transform(batch)
    except StopIteration as error:  # It would end an epoch as if all batches had come.
        raise RuntimeError("transform raised StopIteration") from error
    if not isinstance(result, Mapping):
        raise WrongTypeError(f"transform must return the batch as a dict, got {result!r:.80}.")
    if IDS not in result or not np.array_equal(result_ids := from_tensor(result[IDS]), ids):
        raise UsageError(
            f"transform has {'changed' if IDS in result else 'dropped'} the batch's 'ids'. It must "
            "keep them and their order, as `batch | {...}` does. To leave steps out, use `where`."
        )
    if len(ids) and (dtype := np.asarray(result_ids).dtype).kind not in "iu":
        raise UsageError(
            f"transform has converted the batch's 'ids' to {dtype}, which cannot hold every id. "
            "Leave them as integers."
        )
    for keys, leaf in nested.keyed_leaves(result):
        shape = (len(leaf),) if isinstance(leaf, list) else tuple(getattr(leaf, "shape", ()))
        if leaf is not None and shape[:1] != ids.shape:
            raise UsageError(
                f"transform must keep the batch's {len(ids):,} rows, but gave "
                f"{'/'.join(map(str, keys))!r} the shape {shape}."
            )
    return dict(result)


def with_arrays(batch: Batch) -> Batch:
    """Return a transformed batch with its lists, tensors and texts as a sampler would give them."""
    arrays = {key: nested.mapped(partial(_as_column, key), part) for key, part in batch.items()}
    # A mixture multiplies the ids, and JAX has made them int32.
    return arrays | {IDS: arrays[IDS].astype(np.int64)}


def _as_column(key: str, leaf: Any) -> Array | None:
    if leaf is None:  # A tuple's member that was left out.
        return None
    if isinstance(innermost(leaf)[0], str | bytes):  # NumPy's own texts lose zeros at their ends.
        return np.array(leaf, object)
    try:
        array = as_array(leaf)
    except ValueError as error:
        raise UsageError(
            f"transform must give all rows of {key!r} one shape ({error}). Pad them."
        ) from error
    # Torch refuses an array that runs backwards, as a flipped image does.
    return array.astype(object) if array.dtype.kind in "SUT" else np.ascontiguousarray(array)
