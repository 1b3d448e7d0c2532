"""A *patch* is a further file of a segment, with columns that were added or replaced later.

It has a row for each step and each timeslice of the segment. A column is read from the last of a
segment's files whose schema has it as the table's does, with the same `revision`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import corruption
from diskreplay.segment.archive import SegmentHeader
from diskreplay.segment.schema import Schema
from diskreplay.storage import fields

# In a patch's header: for each timeslice, how many of its first steps were dead, and are blank.
SKIPPED = "slices/skipped"
REWARD_SUM = "slices/reward_sum"


class PatchedSegment(NamedTuple):
    """A segment's files as one. `files` has the patch that holds a column, by its path."""

    header: SegmentHeader
    files: Mapping[str, str]


def apply_patches(
    location: str, headers: Sequence[SegmentHeader], schema: Schema
) -> PatchedSegment:
    """Raises unless they have all columns of `schema`. The first is the segment's own."""
    base = headers[0]
    if len(headers) == 1 and base.attributes.get("schema") == schema.to_json():
        return PatchedSegment(base, {})
    shards, files, missing = dict(base.shards), {}, set(schema.columns)
    for header in reversed(headers):
        for path in missing & columns_in_file(header, schema):
            missing.remove(path)
            if header is not base:
                files[path] = header.file.name
                shards |= {n: s for n, s in header.shards.items() if n in _arrays_of(schema, path)}
    if missing:
        raise corruption(location, base.file.name, "its columns are not those in the index")
    for header in headers[1:]:
        if header.attributes.get("of") != base.file.name:
            raise corruption(location, header.file.name, "it belongs to another segment")
    return PatchedSegment(SegmentHeader(base.file, base.attributes, shards), files)


def columns_in_file(header: SegmentHeader, schema: Schema) -> set[str]:
    """The paths of the columns of `schema` that this file has."""
    try:
        own = Schema.from_json(header.attributes["schema"], items=schema.holds_items)
    except fields.MALFORMED:
        return set()
    stored = (path for path in schema.columns if f"steps/{path}" in header.shards)
    return {path for path in stored if schema.has_same_column(own, path)}


def is_patch(attributes: Mapping[str, Any]) -> bool:
    """Whether the file with these attributes is one."""
    return "of" in attributes


def header_arrays(skipped: Array, reward_sums: Array | None) -> dict[str, Array]:
    """A patch of the rewards has the sums that take the place of the segment's own."""
    sums = {} if reward_sums is None else {REWARD_SUM: reward_sums.astype(np.float64)}
    return {SKIPPED: skipped.astype(np.int64), **sums}


def _arrays_of(schema: Schema, path: str) -> Collection[str]:
    following = schema.next_obs.get(path)
    return [f"steps/{path}", *([f"slices/{following.path}"] if following else [])]
