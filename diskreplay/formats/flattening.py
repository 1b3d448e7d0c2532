"""Nested columns as flat paths with "/", for formats that have no nesting, and back."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from diskreplay._util import nested
from diskreplay._util.arrays import Array, objects
from diskreplay.errors import FormatError
from diskreplay.segment.column import to_json
from diskreplay.segment.paths import Keys
from diskreplay.segment.schema import INFOS, Schema

# Formats that cannot hold dicts have the `infos` column as text under this name.
INFOS_AS_TEXT = "infos_json"

_UNSAFE_NAME = re.compile(r"^$|^\.|^__|^zarr\.json$|[\\\0]")
# A slash within a key is written %2F. A key's own %2F gains a 25, and so stays apart from it.
_ESCAPED_SLASH = re.compile(r"%((?:25)*)2F")
_TUPLE_PART = re.compile(r"_index_(\d+)")


def flat_episode(columns: Mapping[str, Any], schema: Schema) -> dict[str, Array]:
    """What `scanning.read_spans` gave, with the same paths for every episode of the table."""
    columns = dict(columns)
    if INFOS_AS_TEXT in columns:
        raise FormatError(f"The column name {INFOS_AS_TEXT!r} is needed for 'infos' as text.")
    if INFOS in columns and any(column.encoding == "json" for column in schema.columns.values()):
        columns = _converted(columns, INFOS, INFOS_AS_TEXT, partial(to_json, INFOS))
    leaves = flattened(columns)
    for name in filter(_UNSAFE_NAME.search, (key for path in leaves for key in path.split("/"))):
        raise FormatError(f"The column name {name!r} cannot be part of a path in another format.")
    return leaves


def flattened(node: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of nested columns, by their paths."""
    return {
        (prefix + "".join(f"{flat_path([key])}/" for key in keys))[:-1]: leaf
        for keys, leaf in nested.keyed_leaves(node)
        if leaf is not None
    }


def flat_path(keys: Sequence[str | int]) -> str:
    """The path of the part that has these keys."""
    return "/".join(
        _ESCAPED_SLASH.sub(r"%25\g<1>2F", key).replace("/", "%2F")
        if isinstance(key, str)
        else f"_index_{key}"
        for key in keys
    )


def keys_of(path: str) -> Keys:
    """The inverse of `flat_path`."""
    return tuple(
        int(place[1]) if (place := _TUPLE_PART.fullmatch(key)) else _unescaped(key)
        for key in path.split("/")
    )


def top_of(path: str) -> str:
    """The top-level name that a path lies under."""
    return path.partition("/")[0]


def with_infos(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The columns, with `infos` for their text, if they have that."""
    return _converted(columns, INFOS_AS_TEXT, INFOS, json.loads)


def unflattened(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Nested columns from paths, in which `_index_<i>` are the parts of a tuple."""

    def finished(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        places = [f"_index_{place}" for place in range(len(node))]
        if node and node.keys() == set(places):
            return tuple(finished(node[place]) for place in places)
        return {key: finished(child) for key, child in node.items()}

    tree: dict[str, Any] = {}
    for path, leaf in leaves.items():
        *folders, name = map(_unescaped, path.split("/"))
        node = tree
        for folder in folders:
            node = node.setdefault(folder, {})
        node[name] = leaf
    return {name: finished(node) for name, node in tree.items()}


def _converted(
    columns: Mapping[str, Any], old: str, new: str, convert: Callable[[Any], object]
) -> dict[str, Any]:
    """The columns in their order, with one renamed and each of its rows converted."""
    return dict(
        (new, objects(map(convert, rows), len(rows))) if name == old else (name, rows)
        for name, rows in columns.items()
    )


def _unescaped(key: str) -> str:
    return _ESCAPED_SLASH.sub(lambda found: f"%{found[1][2:]}2F" if found[1] else "/", key)
