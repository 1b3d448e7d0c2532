"""Converts a `Column` to and from its entry in a schema's JSON."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from diskreplay.segment.column import MOST_AXES, MOST_CHUNK_ROWS, Column, lossy_column
from diskreplay.segment.frames.choice import OPTIONS_BY_NAME, stored_frame_codec
from diskreplay.segment.layout import Layout
from diskreplay.segment.paths import Keys
from diskreplay.storage import fields

_NUMERIC_DTYPES = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
# The valid pairs of encoding and dtype for columns whose rows vary in size.
_VARIABLE_ENCODINGS = (("text", "string"), ("json", "string"), ("bytes", "bytes"))
# A chunk may have more bytes than this only if it is a single row.
_LARGEST_CHUNK = 1 << 20


def encode(column: Column) -> dict[str, object]:
    """Return the column's JSON. A lossy column gives the same for its frames and its packets."""
    revision = {"revision": column.revision} if column.revision else {}
    if (lossy := column.lossy) is not None:
        return {
            "path": column.path,
            "dtype": "uint8",
            "shape": list(lossy.shape),
            "chunk_rows": lossy.chunk_rows,
            "encoding": lossy.name,
            "settings": asdict(lossy.options),
            **revision,
        }
    return {
        "path": column.path,
        "dtype": column.codec.data_type,
        "shape": list(column.layout.shape),
        "chunk_rows": column.layout.chunk_rows,
        "encoding": column.encoding,
        **revision,
    }


def decode(keys: Keys, node: Mapping[str, Any]) -> Column:
    """Return the column at `keys` from its JSON. Raises one of `fields.MALFORMED` if invalid."""
    column = _decode_without_revision(keys, node)
    return replace(column, revision=fields.text(node["revision"])) if "revision" in node else column


def _decode_without_revision(keys: Keys, node: Mapping[str, Any]) -> Column:
    encoding, dtype = node["encoding"], node["dtype"]
    chunk_rows = fields.count(node["chunk_rows"], MOST_CHUNK_ROWS)
    shape = tuple(map(fields.count, node["shape"]))
    if encoding in OPTIONS_BY_NAME:
        return lossy_column(keys, stored_frame_codec(node, shape))
    if (encoding, dtype) in _VARIABLE_ENCODINGS and not shape:
        layout = Layout(np.dtype(object), (), chunk_rows)
    elif encoding == "raw" and dtype in _NUMERIC_DTYPES and len(shape) <= MOST_AXES:
        layout = Layout(np.dtype(dtype), shape, chunk_rows)
    else:
        raise ValueError(f"unknown encoding {encoding!r:.40} of dtype {dtype!r:.40}")
    largest = max(layout.row_bytes, _LARGEST_CHUNK)
    is_power_of_two = chunk_rows.bit_count() == 1
    if not is_power_of_two or not 0 < layout.row_bytes * chunk_rows <= largest:
        raise ValueError(f"impossible chunks of {chunk_rows} rows of shape {shape!r:.60}")
    return Column(keys, layout, encoding)
