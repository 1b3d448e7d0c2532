"""`Store.attrs`: a JSON dict for each table, which the index holds under "attrs/<table>"."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from diskreplay._util import validation
from diskreplay.errors import UsageError
from diskreplay.segment.column import to_json
from diskreplay.storage.index import Index

PREFIX = "attrs/"
# The limit is low because every commit writes the attrs again.
_MAX_BYTES = 256 << 10


def of(index: Index, table: str) -> dict[str, Any]:
    """Return a copy of the table's attrs."""
    stored = index.attributes.get(PREFIX + table)
    return copy.deepcopy(stored) if isinstance(stored, dict) else {}


def checked(entries: object) -> dict[str, Any]:
    """Check a user's entries, and return them as they will come back from JSON."""
    validation.instance("entries", entries, Mapping, 'a dict such as {"fps": 30}')
    return dict(json.loads(to_json("attrs", entries)))


def fit(entries: Mapping[str, Any]) -> bool:
    """Whether `entries` are small enough to be a table's attrs."""
    return len(json.dumps(entries)) <= _MAX_BYTES


def updated(index: Index, table: str, entries: Mapping[str, Any]) -> Index:
    """Return `index` with `entries` merged into the table's attrs, replacing equal keys."""
    merged = of(index, table) | dict(entries)
    if not fit(merged):
        raise UsageError(
            f"The attrs of table {table!r} would take more than {_MAX_BYTES >> 10} KiB as JSON. "
            "That is the most, since every commit repeats them. Use a column, or episodes' meta."
        )
    return index.with_attribute(PREFIX + table, merged)
