"""Lets a view read an overlay's columns like the table's, at the same addresses."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import GoneError, reporting
from diskreplay.read.live_steps import BLANK, LiveSteps
from diskreplay.sampling.overlay.file import OverlayFile
from diskreplay.segment.schema import Schema


def overlaid(
    steps: LiveSteps, schema: Schema, file: OverlayFile, version: Callable[[], int]
) -> LiveSteps:
    """Return a `LiveSteps` over the same catalog, whose gathers also serve the file's columns.

    `schema` is the table's, extended by those columns. `version` gives the store's version that
    the catalog is at.
    """
    overlay_paths = frozenset(file.header.columns)

    def read_column(path: str, addresses: Array, ids: Array) -> Array:
        with reporting(f"Reading {file.label} failed", "Try again."):
            rows, is_found = file.read(path, ids)
        if (
            not file.is_writing
            and version() < file.freed_at_version
            and (ids[~is_found] >= 0).any()
        ):
            raise GoneError(
                f"The overlay has freed the values of steps that were evicted or deleted after "
                f"version {version()}, which this copy of the store is at. Call refresh()."
            )
        if path in steps.schema.columns:
            (unchanged,) = (~is_found & (addresses.reshape(-1) != BLANK)).nonzero()
            if len(unchanged):
                (rows[unchanged],) = steps.gather([path], addresses.take(unchanged))
        return rows.reshape(addresses.shape + rows.shape[1:])

    def gather_each(wanted: Mapping[str, Array]) -> dict[str, Array]:
        arrays = steps.gather_each({p: wanted[p] for p in wanted if p not in overlay_paths})
        addresses, ids = None, np.zeros(0, np.int64)
        for path in filter(overlay_paths.__contains__, wanted):
            if wanted[path] is not addresses:  # Most columns are read at the same addresses.
                addresses = wanted[path]
                ids = steps.ids_at(addresses.reshape(-1))
            arrays[path] = read_column(path, wanted[path], ids)
        return arrays

    def gather(paths: Sequence[str], addresses: Array) -> list[Array]:
        arrays = gather_each(dict.fromkeys(paths, addresses))
        return [arrays[path] for path in paths]

    def gather_ranges(wanted: Mapping[str, Any]) -> dict[str, Array]:
        stored = {path: wanted[path] for path in wanted if path not in overlay_paths}
        addresses = {path: wanted[path].to_array() for path in wanted if path in overlay_paths}
        return steps.gather_ranges(stored) | gather_each(addresses)

    result = copy.copy(steps)
    result.schema, result.gather_each, result.gather_ranges = schema, gather_each, gather_ranges
    result.gather = result.scan = gather
    return result
