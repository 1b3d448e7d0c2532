"""Nested columns, and the names by which users pick out their parts, such as "obs/state"."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from diskreplay.storage import names

# The way from a top-level name down to a part: ("obs", "arm", 0).
Keys = tuple[str | int, ...]
# Nested columns, whose leaves are paths: {"obs": {"state": "obs/state"}, "rewards": "rewards"}.
# In a tree that was `pruned`, None keeps the place of a tuple's member that was left out.
Tree = str | dict[str, "Tree"] | tuple["Tree", ...] | None


def path_of(keys: Keys) -> str:
    """What a column is called in segments and inside the library."""
    return "/".join(names.escaped(key if isinstance(key, str) else str(key)) for key in keys)


def shown_path(keys: Keys) -> str:
    """What users are shown. A key with a slash would look like nested columns, so it is escaped."""
    is_plain = not any("/" in str(key) or "%" in str(key) for key in keys)
    return "/".join(map(str, keys)) if is_plain else path_of(keys)


def keys_by_name(trees: Mapping[str, Tree]) -> dict[str, Keys]:
    """Every name that users may give for a part. A top-level name always means itself."""
    parts = list(_parts((), dict(trees)))
    return {
        **{"/".join(map(str, keys)): keys for keys in parts},
        **{shown_path(keys): keys for keys in parts},
        **{name: (name,) for name in trees},
    }


def nest(node: Tree, leaf: Callable[[str], Any]) -> Any:
    """`leaf(path)` for each column under `node`, nested alike."""
    if isinstance(node, str):
        return leaf(node)
    if isinstance(node, dict):
        return {key: nest(child, leaf) for key, child in node.items()}
    return None if node is None else tuple(nest(child, leaf) for child in node)


def leaves(node: Tree) -> list[str]:
    """The paths of the columns under `node`."""
    paths: list[str] = []
    nest(node, paths.append)
    return paths


def part_at(node: Any, keys: Keys) -> Any:
    """What these keys lead to, in a tree or in values that are nested alike."""
    for key in keys:
        node = node[key]
    return node


def grafted(node: Any, keys: Keys, part: Tree) -> Any:
    """A tree that has `part` at `keys`. Dicts are made on the way there as needed."""
    if not keys:
        return part
    key, below = keys[0], keys[1:]
    if isinstance(node, tuple):
        return tuple(
            grafted(each, below, part) if n == key else each for n, each in enumerate(node)
        )
    return {**node, key: grafted(node.get(key, {}), below, part)}


def pruned(node: Tree, parts: Collection[Keys]) -> Tree:
    """Only what is under one of `parts`, whose keys begin below `node`."""
    if () in parts:
        return node
    below: dict[str | int, list[Keys]] = {}
    for keys in parts:
        below.setdefault(keys[0], []).append(keys[1:])
    if isinstance(node, dict):
        return {key: pruned(child, below[key]) for key, child in node.items() if key in below}
    members: Any = node
    return tuple(pruned(each, below[n]) if n in below else None for n, each in enumerate(members))


def _parts(keys: Keys, node: Tree) -> Iterator[Keys]:
    if isinstance(node, dict | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield (*keys, key)
            yield from _parts((*keys, key), child)
