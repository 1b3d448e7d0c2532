"""Converts users' infos, meta and attrs to JSON's types, within limits that any reader can take."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay._util.arrays import from_tensor
from diskreplay.errors import SchemaError
from diskreplay.storage import fields

# Readers parse and copy a value by recursion, and may already be deep in their own call stack.
DEEPEST = 100
# Values of these types are kept as they are, without a call of `convert`.
_SCALAR_TYPES = frozenset({type(None), bool, int, float})
# The fewest characters that an entry of a list or a dict takes: one digit and a comma.
_ENTRY_CHARACTERS = 2


def in_json_types(label: str, value: object, *, lenient: bool = False, depth: int = 0) -> Any:
    """Return a copy of `value` that has only dicts, lists, text, numbers and None.

    Tuples, arrays and tensors become lists. If `lenient`, keys that are not text become text, and a
    value that JSON cannot hold becomes its repr. Otherwise both raise SchemaError. `label` names
    the value in error messages. `depth` counts the lists and dicts that will be put around it.
    """
    return _JsonConverter(label, lenient).convert(value, depth)


def too_deep(label: str) -> SchemaError:
    """Return the error for a value that lies within more than `DEEPEST` lists and dicts."""
    return SchemaError(
        f"{label} contains itself, or is nested too deeply: the most is {DEEPEST} levels. "
        "Flatten it."
    )


def too_large(label: str) -> SchemaError:
    """Return the error for a value whose JSON is longer than `fields.LARGEST_TEXT`."""
    return SchemaError(
        f"{label} has a value that is too long as JSON: the most is 4 MiB. Store large arrays as "
        "columns of their own, or give a recorder infos=False."
    )


class _JsonConverter:
    """Converts one value, and keeps count of the least number of characters that its JSON needs.

    It stops as soon as that count passes the limit, and does not wait for the JSON. A small object,
    such as a list that holds the same list many times, can stand for a vast document.
    """

    __slots__ = ("_characters_left", "_is_lenient", "_label")

    def __init__(self, label: str, is_lenient: bool) -> None:
        self._label, self._is_lenient = label, is_lenient
        self._characters_left = fields.LARGEST_TEXT

    def convert(self, value: Any, depth: int) -> Any:
        """Return `value` in JSON's types. It lies within `depth` lists and dicts."""
        if depth > DEEPEST:
            raise too_deep(self._label)
        depth += 1
        if type(value) is dict:
            return self._convert_dict(value, depth)
        if isinstance(value, str):
            self._spend(len(value))
            return value
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, list | tuple):
            self._spend(_ENTRY_CHARACTERS * len(value))
            return [
                item if type(item) in _SCALAR_TYPES else self.convert(item, depth) for item in value
            ]
        if isinstance(value, Mapping):
            return self._convert_dict(value, depth)
        value = from_tensor(value)
        # JSON has no long doubles, dates or durations.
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
            converted[name] = item if type(item) in _SCALAR_TYPES else self.convert(item, depth)
        self._spend(characters)
        return converted

    def _key_as_text(self, key: object) -> str:
        if not self._is_lenient:
            raise SchemaError(
                f"{self._label} has the key {key!r:.40}, which would come back as text: JSON has "
                "no other keys. Convert it with str()."
            )
        return str(key)

    def _spend(self, characters: int) -> None:
        """Count these characters against the limit, and raise if it is passed."""
        self._characters_left -= characters
        if self._characters_left < 0:
            raise too_large(self._label)
