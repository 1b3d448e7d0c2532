"""What Parquet and Arrow files say of their sizes, checked before any value is decoded."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from diskreplay import _extras
from diskreplay._packed import LARGEST_PIECE
from diskreplay.errors import FormatError
from diskreplay.formats import sizes

_VALUE_BYTES = {
    **dict.fromkeys(["BOOLEAN", "INT_8", "UINT_8"], 1),
    **dict.fromkeys(["INT_16", "UINT_16"], 2),
    **dict.fromkeys(["INT32", "FLOAT"], 4),
    **dict.fromkeys(["INT64", "DOUBLE"], 8),
}
# In Thrift's compact protocol: the types of fields, and the two fields of a page's header.
_INTEGERS, _BINARY, _STRUCT = (4, 5, 6), 8, 12
_UNCOMPRESSED_SIZE, _COMPRESSED_SIZE = 2, 3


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
            if chunk.total_uncompressed_size > LARGEST_PIECE:
                sizes.check_piece(f"A page of {label}", _largest_page(file, chunk))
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
        is_primitive = _extras.require("pyarrow", "parquet").types.is_primitive(kind)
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


def _largest_page(file: Path, chunk: Any) -> int:
    """A text lies in one page, which is decompressed whole. pyarrow does not tell their sizes."""
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    largest = 0
    with file.open("rb") as stream:
        stream.seek(start)
        while stream.tell() < start + chunk.total_compressed_size:
            header = _thrift_integers(stream)
            largest = max(largest, header[_UNCOMPRESSED_SIZE])
            stream.seek(header[_COMPRESSED_SIZE], os.SEEK_CUR)
    return largest


def _thrift_integers(stream: IO[bytes]) -> dict[int, int]:
    """Read a struct, and return its integers, none of which is negative, by their field ids."""
    found, field = {}, 0
    while head := stream.read(1)[0]:
        step, kind = divmod(head, 16)
        field = field + step if step else _varint(stream) >> 1
        if kind in _INTEGERS:
            found[field] = _varint(stream) >> 1
        elif kind == _BINARY:
            stream.seek(_varint(stream), os.SEEK_CUR)
        elif kind == _STRUCT:
            _thrift_integers(stream)
    return found


def _varint(stream: IO[bytes]) -> int:
    byte = stream.read(1)[0]
    return byte if byte < 128 else byte - 128 + (_varint(stream) << 7)
