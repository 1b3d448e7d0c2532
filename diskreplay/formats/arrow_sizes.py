"""What Parquet and Arrow files say of their sizes, checked before any value is decoded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diskreplay._util import extras
from diskreplay._util.packed_arrays import LARGEST_PIECE
from diskreplay.errors import FormatError
from diskreplay.formats import sizes

_VALUE_BYTES = {
    **dict.fromkeys(["BOOLEAN", "INT_8", "UINT_8"], 1),
    **dict.fromkeys(["INT_16", "UINT_16"], 2),
    **dict.fromkeys(["INT32", "FLOAT"], 4),
    **dict.fromkeys(["INT64", "DOUBLE"], 8),
}


def check_parquet(file: Path, metadata: Any, names: Sequence[str]) -> int:
    """Raise if a size of these columns is past its limit.

    Returns the largest mean size of a row group's rows.
    """
    prefixes, largest = tuple(f"{name}." for name in names), 0
    stored = enumerate(map(metadata.schema.column, range(metadata.num_columns)))
    columns = [(n, column) for n, column in stored if f"{column.path}.".startswith(prefixes)]
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        step_bytes = {}
        for number, column in columns if group.num_rows else ():
            chunk = group.column(number)
            size = _decoded_bytes(column, chunk)
            step_bytes[column.path] = size // group.num_rows
            label = f"{column.path!r} in {file}"
            sizes.check_step(label, step_bytes[column.path])
            # A mean can hide one huge row among many small ones.
            unpacked = chunk.total_uncompressed_size
            if sizes.is_packed_too_tightly(unpacked, chunk.total_compressed_size):
                sizes.check_piece(f"A row group of {label}", unpacked)
            if size > LARGEST_PIECE and _is_ragged(chunk, group.num_rows):
                raise FormatError(
                    f"{label} has {size:,} bytes in {group.num_rows:,} lists that differ in "
                    "length. Every step needs the same shape."
                )
        sizes.check_columns(str(file), step_bytes)
        largest = max(largest, sum(step_bytes.values()))
    return largest


def check_arrow(file: Path, dataset: Any) -> None:
    """Raise if the types in an Arrow file, or its size, make a step too large."""
    sizes.check_columns(str(file), {each.name: _fixed_bytes(each.type) for each in dataset.schema})
    sizes.check_step(str(file), file.stat().st_size // max(dataset.count_rows(), 1))


def _fixed_bytes(kind: Any) -> int:
    """The least that a value of an Arrow type takes."""
    kind = getattr(kind, "storage_type", kind)
    if not kind.num_fields:
        is_primitive = extras.pyarrow.types.is_primitive(kind)
        return max(int(kind.bit_width) // 8, 1) if is_primitive and str(kind) != "null" else 0
    if hasattr(kind, "value_type"):
        return int(getattr(kind, "list_size", 0)) * _fixed_bytes(kind.value_type)
    return sum(_fixed_bytes(field.type) for field in kind)


def _decoded_bytes(column: Any, chunk: Any) -> int:
    if column.physical_type == "BYTE_ARRAY":
        return int(chunk.total_uncompressed_size)
    width = _VALUE_BYTES.get(column.converted_type) or _VALUE_BYTES.get(column.physical_type)
    return int(chunk.num_values * (width or column.length))


def _is_ragged(chunk: Any, rows: int) -> bool:
    """Whether the numbers cannot be spread evenly over the rows. A null counts as one value."""
    known = chunk.statistics
    if chunk.physical_type == "BYTE_ARRAY" or known is None or not known.has_null_count:
        return False
    nulls = known.null_count
    # Either the nulls are values in the lists, or they are whole rows.
    return bool(chunk.num_values % rows and (chunk.num_values - nulls) % max(rows - nulls, 1))
