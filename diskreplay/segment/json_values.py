"""Users' infos, meta and attrs in JSON's types, within limits that every reader can take."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay._util.arrays import from_tensor
from diskreplay.errors import SchemaError
from diskreplay.storage import fields

# Readers parse and copy a value by recursion, from any depth of their own.
_DEEPEST = 100
_SMALL_TYPES = frozenset({type(None), bool, int, float})
# The least that an entry of a list or a dict takes: one digit and a comma.
_ENTRY_CHARACTERS = 2


def in_json_types(label: str, value: object, *, lenient: bool = False) -> Any:
    """A copy made of dicts, lists, text, numbers and None. Arrays become lists.

    If `lenient`, keys become text and any other value becomes its repr. Otherwise those raise.
    """
    return _Converter(label, lenient).convert(value, 0)


def too_large(label: str) -> SchemaError:
    """The error for a value whose JSON is longer than `fields.LARGEST_TEXT`."""
    return SchemaError(
        f"{label} has a value that is too long as JSON: the most is 4 MiB. Store large arrays as "
        "columns of their own, or give a recorder infos=False."
    )


class _Converter:
    """Counts characters before it copies, since lists that repeat a list can be vast."""

    __slots__ = ("_characters_left", "_is_lenient", "_label")

    def __init__(self, label: str, is_lenient: bool) -> None:
        self._label, self._is_lenient = label, is_lenient
        self._characters_left = fields.LARGEST_TEXT

    def convert(self, value: Any, depth: int) -> Any:
        if depth > _DEEPEST:
            raise SchemaError(
                f"{self._label} contains itself, or is nested too deeply: the most is {_DEEPEST} "
                "levels. Flatten it."
            )
        depth += 1
        if type(value) is dict:
            return self._convert_dict(value, depth)
        if isinstance(value, str):
            self._count(len(value))
            return value
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, list | tuple):
            self._count(_ENTRY_CHARACTERS * len(value))
            return [
                item if type(item) in _SMALL_TYPES else self.convert(item, depth) for item in value
            ]
        if isinstance(value, Mapping):
            return self._convert_dict(value, depth)
        value = from_tensor(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.char not in "gGMm":
            # An array with no elements still becomes a list for each row.
            entries = value.size or math.prod(filter(None, value.shape))
            if _ENTRY_CHARACTERS * entries > self._characters_left:
                raise too_large(self._label)
            return self.convert(value.tolist(), depth - 1)
        if self._is_lenient:
            return self.convert(repr(value), depth - 1)
        raise SchemaError(
            f"{self._label} holds a {type(value).__name__}, which JSON cannot. Use dicts, lists, "
            "text, numbers, booleans and None."
        )

    def _convert_dict(self, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        converted, characters = {}, 0
        for key, item in value.items():
            name = key if isinstance(key, str) else self._key_as_text(key)
            characters += len(name) + _ENTRY_CHARACTERS
            converted[name] = item if type(item) in _SMALL_TYPES else self.convert(item, depth)
        self._count(characters)
        return converted

    def _key_as_text(self, key: object) -> str:
        if not self._is_lenient:
            raise SchemaError(
                f"{self._label} has the key {key!r:.40}, which would come back as text: JSON has "
                "no other keys. Convert it with str()."
            )
        return str(key)

    def _count(self, characters: int) -> None:
        self._characters_left -= characters
        if self._characters_left < 0:
            raise too_large(self._label)
