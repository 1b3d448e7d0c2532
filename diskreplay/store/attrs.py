"""A table's own JSON, which the index holds as an attribute."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from diskreplay._util import validation
from diskreplay.errors import UsageError
from diskreplay.segment.column import to_json
from diskreplay.storage.index import Index

PREFIX = "attrs/"
# Every commit writes them again.
_LARGEST = 256 << 10


def of(index: Index, table: str) -> dict[str, Any]:
    """A copy of the table's attrs."""
    found = index.attributes.get(PREFIX + table)
    return copy.deepcopy(found) if isinstance(found, dict) else {}


def checked(entries: object) -> dict[str, Any]:
    """A user's entries in JSON's types."""
    validation.instance("entries", entries, Mapping, 'a dict such as {"fps": 30}')
    return dict(json.loads(to_json("attrs", entries)))


def fit(entries: Mapping[str, Any]) -> bool:
    """Whether a table can have all of these."""
    return len(json.dumps(entries)) <= _LARGEST


def updated(index: Index, table: str, entries: Mapping[str, Any]) -> Index:
    """`index` with these entries in place of those that have their keys."""
    if not fit(merged := of(index, table) | dict(entries)):
        raise UsageError(
            f"The attrs of table {table!r} would take more than {_LARGEST >> 10} KiB as JSON. "
            "That is the most, since every commit repeats them. Use a column, or episodes' meta."
        )
    return index.with_attribute(PREFIX + table, merged)
