"""Nested columns, and the names by which they are known.

Users nest their columns in dicts and tuples. A *part* is anything in that nesting: one column, or a
dict or tuple of columns. For the step `{"obs": {"arm": (a, b)}}`, the column `a` has:

    keys    ("obs", "arm", 0)
    path    obs/arm/0            its name in a segment and inside the library
    label   'obs'['arm'][0]      its name in error messages (see `column.py`)

Users pick a part by a name such as "obs/arm", which `keys_by_name` resolves.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from diskreplay._util import nested
from diskreplay.storage import names

# The keys that lead from the top level down to a part: ("obs", "arm", 0).
Keys = tuple[str | int, ...]
# The nesting of some columns, with each column's path as a leaf:
# {"obs": {"state": "obs/state"}, "rewards": "rewards"}.
# In a tree that was `pruned`, None keeps the place of a tuple's member that was left out.
Tree = str | dict[str, "Tree"] | tuple["Tree", ...] | None


def path_of(keys: Keys) -> str:
    """Return the path of the column at `keys`: its name in segments and inside the library."""
    return "/".join(names.escaped(key if isinstance(key, str) else str(key)) for key in keys)


def shown_path(keys: Keys) -> str:
    """Return the name of a part as users are shown it.

    That is the keys joined by slashes. If a key has a slash or a percent sign, the escaped path is
    returned instead, so that the key does not look like nested columns.
    """
    is_plain = not any("/" in str(key) or "%" in str(key) for key in keys)
    return "/".join(map(str, keys)) if is_plain else path_of(keys)


def keys_by_name(trees: Mapping[str, Tree]) -> dict[str, Keys]:
    """Map every name that users may give for a part to that part's keys.

    A part is known by its keys joined by slashes, and by its `shown_path`. If two parts share a
    name, a `shown_path` wins over joined keys, and a top-level name wins over both.
    """
    parts = [keys for keys, _ in nested.parts(trees) if keys]
    return {
        **{"/".join(map(str, keys)): keys for keys in parts},
        **{shown_path(keys): keys for keys in parts},
        **{name: (name,) for name in trees},
    }


def nest(node: Tree, value_of: Callable[[str], Any]) -> Any:
    """Return the tree `node` with each path replaced by `value_of(path)`. None stays None.

    This builds every batch, so it does without the checks of `nested.mapped`.
    """
    if isinstance(node, str):
        return value_of(node)
    if isinstance(node, dict):
        return {key: nest(child, value_of) for key, child in node.items()}
    return None if node is None else tuple(nest(child, value_of) for child in node)


def leaves(node: Tree) -> list[str]:
    """Return the paths of the columns under `node`, in order."""
    paths: list[str] = []
    nest(node, paths.append)
    return paths


def part_at(node: Any, keys: Keys) -> Any:
    """Return what `keys` lead to, in a tree or in values that are nested like it."""
    for key in keys:
        node = node[key]
    return node


def grafted(node: Any, keys: Keys, part: Tree) -> Any:
    """Return a copy of the tree `node` that has `part` at `keys`. Missing dicts are created."""
    if not keys:
        return part
    key, keys_below = keys[0], keys[1:]
    if isinstance(node, tuple):
        return tuple(
            grafted(member, keys_below, part) if index == key else member
            for index, member in enumerate(node)
        )
    return {**node, key: grafted(node.get(key, {}), keys_below, part)}


def pruned(node: Tree, parts: Collection[Keys]) -> Tree:
    """Return the tree `node` with only the columns under `parts`, whose keys start at `node`.

    A member of a tuple that is left out becomes None, so that the others keep their indexes.
    """
    if () in parts:
        return node
    parts_by_child: dict[str | int, list[Keys]] = {}
    for keys in parts:
        parts_by_child.setdefault(keys[0], []).append(keys[1:])
    if isinstance(node, dict):
        return {
            key: pruned(child, parts_by_child[key])
            for key, child in node.items()
            if key in parts_by_child
        }
    members: Any = node
    return tuple(
        pruned(member, parts_by_child[index]) if index in parts_by_child else None
        for index, member in enumerate(members)
    )
