"""Walks through values that are nested in dicts and tuples, such as a batch of nested columns.

Such a value is a *tree*, and all in it that is not a dict or a tuple is a *leaf*. A list is a leaf.

Use these functions for any new walk. Only two kinds of walk are written out elsewhere. Some do more
than visit: they check input against a schema, infer a schema, or turn it into JSON. The others run
for every add or batch, where the checks and generators here would cost time; the main one is `nest`
in `segment/paths.py`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError


def leaves(tree: Any) -> Iterator[Any]:
    """Yield every leaf of `tree`, in order."""
    if isinstance(tree, Mapping | tuple):
        for child in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(child)
    else:
        yield tree


def parts(tree: Any, keys: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield `tree` and every dict, tuple and leaf in it, each with the keys that lead to it.

    A container comes before its contents. `keys` is put in front of all keys.
    """
    yield keys, tree
    if isinstance(tree, Mapping | tuple):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from parts(child, (*keys, key))


def keyed_leaves(tree: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each of the `leaves` with the keys that lead to it, such as ("obs", "arm", 0)."""
    return ((keys, part) for keys, part in parts(tree) if not isinstance(part, Mapping | tuple))


def mapped(function: Callable[..., Any], *trees: Any, label: str = "The columns") -> Any:
    """Call `function` with the matching leaves of `trees`, and return the results nested alike.

    Raises SchemaError if the trees are nested differently. `label` names them in that message.
    """
    first = trees[0]
    if len(trees) > 1 and any(_structure(tree) != _structure(first) for tree in trees):
        other = next(tree for tree in trees if _structure(tree) != _structure(first))
        raise SchemaError(f"{label} must match, got {_described(first)} and {_described(other)}.")
    if isinstance(first, Mapping):
        return {
            key: mapped(function, *(tree[key] for tree in trees), label=f"The parts of {key!r}")
            for key in first
        }
    if isinstance(first, tuple):
        return tuple(
            mapped(function, *members, label=label) for members in zip(*trees, strict=True)
        )
    return function(*trees)


def joined(trees: Sequence[Any], label: str) -> Any:
    """Concatenate the matching leaves of `trees`. `label` names the trees in error messages."""

    def concatenated(*arrays: Any) -> Any:
        if any(array is None for array in arrays):  # A tuple's member that was left out.
            if any(array is not None for array in arrays):
                raise SchemaError(f"{label} must match, but only some have a part of a tuple.")
            return None
        shapes = {array.shape[1:] for array in arrays}
        if len(shapes) > 1:
            raise SchemaError(f"A column must have one shape a step, got {sorted(shapes)}.")
        return np.concatenate(arrays)

    return mapped(concatenated, *trees, label=label)


def rows_of(tree: Any, rows: Any) -> Any:
    """Return a tree in which each leaf is indexed by `rows`."""
    return mapped(lambda leaf: leaf[rows], tree)


def rows_of_dicts(columns: Mapping[str, Any], rows: Any) -> dict[str, Any]:
    """Like `rows_of` for dicts alone, without the checks that would slow down a short add."""
    return {
        name: rows_of_dicts(part, rows) if isinstance(part, dict) else part[rows]
        for name, part in columns.items()
    }


def _structure(tree: Any) -> object:
    """Return a value that is equal for trees whose top levels match."""
    if isinstance(tree, Mapping):
        return tree.keys()
    return len(tree) if isinstance(tree, tuple) else None


def _described(tree: Any) -> str:
    """Describe the top level of `tree` for an error message."""
    if isinstance(tree, Mapping):
        return str(sorted(map(str, tree)))
    return f"a {len(tree)}-tuple" if isinstance(tree, tuple) else "a single array"
