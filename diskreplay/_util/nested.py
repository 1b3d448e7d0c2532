"""Arrays nested in dicts and tuples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError


def leaves(tree: Any) -> Iterator[Any]:
    """Everything in `tree` that is not a dict or a tuple."""
    if isinstance(tree, Mapping | tuple):
        for child in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(child)
    else:
        yield tree


def mapped(function: Callable[..., Any], *trees: Any, label: str = "The columns") -> Any:
    """`function` of the matching leaves of `trees`, nested alike."""
    first = trees[0]
    if len(trees) > 1 and any(_form(tree) != _form(first) for tree in trees):
        other = next(tree for tree in trees if _form(tree) != _form(first))
        raise SchemaError(f"{label} must match, got {_told(first)} and {_told(other)}.")
    if isinstance(first, Mapping):
        return {
            k: mapped(function, *(t[k] for t in trees), label=f"The parts of {k!r}") for k in first
        }
    if isinstance(first, tuple):
        return tuple(mapped(function, *items, label=label) for items in zip(*trees, strict=True))
    return function(*trees)


def joined(trees: Sequence[Any], label: str) -> Any:
    """The matching leaves, concatenated."""

    def concatenated(*arrays: Any) -> Any:
        if any(array is None for array in arrays):  # A tuple's member that was left out.
            if any(array is not None for array in arrays):
                raise SchemaError(f"{label} must match, but only some have a part of a tuple.")
            return None
        if len(shapes := {array.shape[1:] for array in arrays}) > 1:
            raise SchemaError(f"A column must have one shape a step, got {sorted(shapes)}.")
        return np.concatenate(arrays)

    return mapped(concatenated, *trees, label=label)


def rows_of(tree: Any, rows: Any) -> Any:
    """Each leaf, indexed by `rows`."""
    return mapped(lambda leaf: leaf[rows], tree)


def _form(tree: Any) -> object:
    return tree.keys() if isinstance(tree, Mapping) else isinstance(tree, tuple) and (len(tree),)


def _told(tree: Any) -> str:
    if isinstance(tree, Mapping):
        return str(sorted(map(str, tree)))
    return f"a {len(tree)}-tuple" if isinstance(tree, tuple) else "a single array"
