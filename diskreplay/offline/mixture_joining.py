"""Joins the batches of a `Mixture`'s sources, and refuses those that do not fit together."""

import itertools
import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from diskreplay import kernels
from diskreplay._util import nested
from diskreplay._util.arrays import Array, objects
from diskreplay.errors import SchemaError
from diskreplay.sampling.batch_reader import META
from diskreplay.sampling.read_ahead import Batch
from diskreplay.segment.schema import REWARDS, Schema

# Integers here are plain numbers, never pixels or the indexes of actions.
_UNSCALED = (REWARDS, "returns_to_go", META)


def joined(parts: list[Any], source_names: Sequence[str], keys: tuple[Any, ...] = ()) -> Any:
    """Concatenate the sources' batches, or the parts of them to which `keys` lead.

    Only parts that differ are compared in full. `source_names` are for the errors.
    """
    if (alike := kernels.join_alike(parts)) is not None:
        return alike

    def joined_at(key: Any) -> Any:
        return joined([part[key] for part in parts], source_names, (*keys, key))

    first = parts[0]
    kind = type(first) if len(set(map(type, parts))) == 1 else None
    if kind is dict and all(part.keys() == first.keys() for part in parts):
        return {key: joined_at(key) for key in first}
    if kind is tuple and len(set(map(len, parts))) == 1:
        return tuple(map(joined_at, range(len(first))))
    if kind is type(None):  # A tuple's member that was left out.
        return None
    _refuse_differences(parts, source_names, keys)
    return nested.joined(parts, "The samplers' keys")


def bytes_per_step(batch: Batch, keys_without_steps: Collection[str]) -> int:
    """Return what one step takes in a batch of whole episodes."""
    parts = tuple(part for key, part in batch.items() if key not in keys_without_steps)
    arrays = (leaf for leaf in nested.leaves(parts) if leaf is not None)
    return sum(array.itemsize * math.prod(array.shape[2:]) for array in arrays)


def with_length(
    batch: Batch, length: int, keys_without_steps: Collection[str], schema: Schema
) -> Batch:
    """Return a batch of whole episodes, cut to this many steps, or padded as a sampler pads."""
    json_keys = {path for path, column in schema.columns.items() if column.encoding == "json"}

    def resized(key: str, rows: Array | None) -> Array | None:
        if rows is None or rows.shape[1] == length:
            return rows
        result = np.zeros((len(rows), length, *rows.shape[2:]), rows.dtype)
        result[:, : rows.shape[1]] = rows[:, :length]
        padding = result[:, rows.shape[1] :]
        if key == "step_ids":
            padding.fill(-1)
        elif key in json_keys:  # The user may change one of these dicts, and not the others.
            padding.flat[:] = objects(({} for _ in range(padding.size)), padding.size)
        elif rows.dtype.kind == "O" and rows.size:  # Empty text, or empty bytes.
            padding.fill(rows.flat[0][:0])
        return result

    return {
        key: part if key in keys_without_steps else nested.mapped(partial(resized, key), part)
        for key, part in batch.items()
    } | {"lengths": np.minimum(batch["lengths"], length)}


def _refuse_differences(
    parts: Sequence[Any], source_names: Sequence[str], keys: tuple[Any, ...]
) -> None:
    # Sources whose arrays are alike need only one comparison.
    distinct: dict[object, tuple[str, dict[str, Array]]] = {}
    for name, part in zip(source_names, parts, strict=True):
        arrays = {
            "/".join(map(str, (*keys, *leaf_keys))): leaf
            for leaf_keys, leaf in nested.keyed_leaves(part)
            if leaf is not None
        }
        forms = frozenset((path, array.shape[1:], array.dtype) for path, array in arrays.items())
        distinct.setdefault(forms, (name, arrays))
    for (first_name, first), (second_name, second) in itertools.combinations(distinct.values(), 2):
        for path in first | second:
            if difference := _difference(path, first.get(path), second.get(path)):
                in_first, in_second, remedy = difference
                raise SchemaError(
                    f"The column {path!r} {in_first} in {first_name}, but {in_second} in "
                    f"{second_name}. {remedy}"
                )


def _difference(path: str, first: Array | None, second: Array | None) -> tuple[str, ...]:
    """Why two sources' arrays cannot be joined: words for each, and a remedy. Empty if they can."""
    if first is None or second is None or first.shape[1:] != second.shape[1:]:
        shapes = (
            "is missing" if array is None else f"has the shape {array.shape[1:]}"
            for array in (first, second)
        )
        remedy = "The samplers' keys must match: choose with `columns`, or adapt with `transform`."
        return *shapes, remedy
    if path.partition("/")[0] in _UNSCALED or _have_one_scale(first.dtype, second.dtype):
        return ()
    remedy = (
        "Their scales may differ, as 255 and 1.0 do. Convert one with its sampler's `transform`, "
        "or leave it out with `columns`."
    )
    return f"is {first.dtype}", f"is {second.dtype}", remedy


def _have_one_scale(first: np.dtype[Any], second: np.dtype[Any]) -> bool:
    """Images of uint8 and of uint16 have not, and nor have integers and floats."""
    kinds = {first.kind, second.kind}
    if kinds == {"i", "u"}:
        return np.promote_types(first, second).kind == "i"
    return first == second or (len(kinds) == 1 and kinds != {"u"})
