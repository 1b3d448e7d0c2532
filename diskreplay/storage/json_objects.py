"""Reads and writes a JSON object member by member, so that known members need no work."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

# Takes a member's key and the position of its value. Returns the value, and the position after it.
ValueParser = Callable[[str, int], tuple[Any, int]]

parse_value: Callable[[str, int], tuple[Any, int]] = json.JSONDecoder().raw_decode
compact_json: Callable[[object], str] = json.JSONEncoder(separators=(",", ":")).encode

_SPACE = r"[ \t\n\r]*+"
_KEY = rf'{_SPACE}("(?:[^"\\]|\\.)*+"){_SPACE}:{_SPACE}'
# A member's key with all that surrounds it, or else the object's end.
_FIRST_KEY = re.compile(rf"{_SPACE}\{{(?:{_KEY}|{_SPACE}\}}{_SPACE})")
_NEXT_KEY = re.compile(rf"{_SPACE}(?:,{_KEY}|\}}{_SPACE})")


def object_json(members: Iterable[tuple[str, str]]) -> str:
    """Return the JSON of an object, given each key and the JSON of its value."""
    # The values can be long, so they are copied only once.
    parts: list[str] = []
    for key, value in members:
        parts += ",", compact_json(key), ":", value
    return "".join(["{", *parts[1:], "}"])


def parse_object(text: str, position: int, parse_member: ValueParser) -> tuple[dict[str, Any], int]:
    """Return the object at `position`, and the position after it. Raises ValueError."""
    members, match = {}, _FIRST_KEY.match(text, position)
    while match is not None and match[1] is not None:
        key, _ = parse_value(match[1], 0)
        members[key], position = parse_member(key, match.end())
        match = _NEXT_KEY.match(text, position)
    if match is None:
        raise ValueError(f"it is no JSON object, from character {position} on")
    return members, match.end()
