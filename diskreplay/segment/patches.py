"""Patches: further files of a segment, with columns that were added or replaced later.

`add_column` leaves a segment's file as it is, and writes a patch beside it. The patch has a row for
each step and each timeslice of the segment. A column is read from the newest of a segment's files
that stores it as the table's schema describes it, with the same column `revision`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import corruption
from diskreplay.segment.archive import SegmentHeader
from diskreplay.segment.schema import Schema
from diskreplay.storage import fields

# Two arrays in a patch's header, with a value for each timeslice. SKIPPED counts the timeslice's
# first steps that were dead when the patch was written, and whose rows are blank. REWARD_SUM is
# there only if the patch has the rewards, and replaces the `reward_sum` of the segment's records.
SKIPPED = "slices/skipped"
REWARD_SUM = "slices/reward_sum"


class PatchedSegment(NamedTuple):
    """A segment and its patches, seen as one file.

    Attributes:
        header: The segment's own header, but with the patches' shards for the patched columns.
        files: For each patched column's path, the name of the patch in which those shards lie.
    """

    header: SegmentHeader
    files: Mapping[str, str]


def apply_patches(
    location: str, headers: Sequence[SegmentHeader], schema: Schema
) -> PatchedSegment:
    """Find the file that holds each column of `schema`.

    `headers` has the header of the segment's own file, and then those of its patches, oldest first.
    Raises CorruptionError if a column is in none of them, or a patch belongs to another segment.
    """
    base = headers[0]
    if len(headers) == 1 and base.attributes.get("schema") == schema.to_json():
        return PatchedSegment(base, {})
    shards, patch_by_path, missing = dict(base.shards), {}, set(schema.columns)
    for header in reversed(headers):
        for path in missing & columns_in_file(header, schema):
            missing.remove(path)
            if header is not base:
                patch_by_path[path] = header.file.name
                for name in _array_names(schema, path):
                    if name in header.shards:
                        shards[name] = header.shards[name]
    if missing:
        raise corruption(location, base.file.name, "its columns are not those in the index")
    for header in headers[1:]:
        if header.attributes.get("of") != base.file.name:
            raise corruption(location, header.file.name, "it belongs to another segment")
    return PatchedSegment(SegmentHeader(base.file, base.attributes, shards), patch_by_path)


def columns_in_file(header: SegmentHeader, schema: Schema) -> set[str]:
    """Return the paths of the columns that this file stores exactly as `schema` describes them.

    A file whose own schema is malformed counts as having no columns.
    """
    try:
        file_schema = Schema.from_json(header.attributes["schema"], items=schema.holds_items)
    except fields.MALFORMED:
        return set()
    stored_paths = (path for path in schema.columns if f"steps/{path}" in header.shards)
    return {path for path in stored_paths if schema.has_same_column(file_schema, path)}


def is_patch(attributes: Mapping[str, Any]) -> bool:
    """Whether the file with these header attributes is a patch. "of" names a patch's segment."""
    return "of" in attributes


def header_arrays(skipped: Array, reward_sums: Array | None) -> dict[str, Array]:
    """Return the arrays for a patch's header. Only a patch of the rewards has `reward_sums`."""
    sums = {} if reward_sums is None else {REWARD_SUM: reward_sums.astype(np.float64)}
    return {SKIPPED: skipped.astype(np.int64), **sums}


def _array_names(schema: Schema, path: str) -> list[str]:
    """Return the names of a column's arrays in a segment. A leaf of `obs` has two."""
    if path in schema.next_obs:
        return [f"steps/{path}", f"slices/{schema.next_obs[path].path}"]
    return [f"steps/{path}"]
