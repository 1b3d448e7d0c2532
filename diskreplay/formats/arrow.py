"""Arrow and Parquet columns as arrays."""

import json
import pickletools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util import extras
from diskreplay._util.arrays import Array, objects
from diskreplay.formats import arrow_sizes
from diskreplay.formats.columns import Columns
from diskreplay.formats.files import data_files, name_in

# Decoding takes up to 16 bytes for each value.
_BLOCK_BYTES = 4 << 20


def parquet_blocks(
    source: Path, is_wanted: Callable[[str], bool] = lambda _: True
) -> Iterator[tuple[str, Columns]]:
    """Each file's name, with the rows of its wanted columns a block at a time."""
    return ((name, as_columns(batch)) for name, batch in parquet_batches(source, is_wanted))


def parquet_batches(source: Path, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
    """The same as record batches."""
    parquet = extras.require("pyarrow.parquet", "parquet")
    for file in data_files(source):
        with parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as opened:
            if not opened.metadata.num_rows:
                continue
            names = list(filter(is_wanted, opened.schema_arrow.names))
            mean_row_bytes = arrow_sizes.check_parquet(file, opened.metadata, names)
            # Stored sizes say little: a dictionary can encode a frame in a few bytes.
            row_bytes = max(next(_batches(opened, 1, names)).nbytes, mean_row_bytes, 1)
            for batch in _batches(opened, min(max(_BLOCK_BYTES // row_bytes, 1), 65_536), names):
                yield name_in(source, file), batch


def parquet_schema(file: Path) -> Any:
    """Its Arrow schema."""
    return extras.require("pyarrow.parquet", "parquet").read_schema(file)


def whole_table(parts: list[Path]) -> Columns:
    """All rows of these Parquet or Arrow files."""
    datasets, kind = extras.require("pyarrow.dataset", "parquet"), parts[0].suffix[1:]
    for file in parts:
        if kind == "parquet":
            metadata = extras.require("pyarrow.parquet", "parquet").read_metadata(file)
            arrow_sizes.check_parquet(file, metadata, parquet_schema(file).names)
        else:
            arrow_sizes.check_arrow(file, datasets.dataset(str(file), format=kind))
    return as_columns(datasets.dataset(list(map(str, parts)), format=kind).to_table())


def as_columns(batch: Any) -> Columns:
    """A record batch or a table as nested arrays."""
    return {
        field.name: _as_array(field, column)
        for field, column in zip(batch.schema, batch.columns, strict=True)
    }


def is_list(kind: Any) -> bool:
    """Whether an Arrow type is one of its lists."""
    kinds = extras.pyarrow.types
    return bool(kinds.is_list(kind) or kinds.is_large_list(kind) or kinds.is_fixed_size_list(kind))


def is_number(kind: Any) -> bool:
    """Whether an Arrow type is one of integers, floats or booleans."""
    kinds = extras.pyarrow.types
    return bool(kinds.is_integer(kind) or kinds.is_floating(kind) or kinds.is_boolean(kind))


def unnested(values: Any) -> tuple[Any, list[int]]:
    """What lists hold, and their lengths, as far down as those are all the same."""
    sizes = []
    while is_list(values.type) and len(values) and not values.null_count:
        if np.ptp(lengths := values.value_lengths().to_numpy()):
            break
        values = values.flatten()
        sizes.append(int(lengths[0]))
    return values, sizes


def _batches(opened: Any, rows: int, names: list[str]) -> Iterator[Any]:
    # Parquet takes a name with dots for a path, and so may give more columns than were asked for.
    is_all = names == opened.schema_arrow.names
    for batch in opened.iter_batches(rows, columns=None if is_all else names):
        yield batch if is_all else batch.select(names)


def _as_array(field: Any, column: Any) -> Any:
    column = column.combine_chunks() if hasattr(column, "chunks") else column
    shape = declared_shape(field)
    column = getattr(column, "storage", column)
    rows = len(column)
    if extras.pyarrow.types.is_struct(column.type) and not column.null_count:
        return {
            own.name: _as_array(own, child)
            for own, child in zip(column.type, column.flatten(), strict=True)
        }
    values, sizes = unnested(column)
    if not is_number(values.type) or values.null_count:
        return objects(column.to_pylist(), rows)
    array: Array = values.to_numpy(zero_copy_only=False)
    return array.reshape(rows, *(sizes if shape is None else shape))


def declared_shape(field: Any) -> list[int] | None:
    """Of a tensor that is stored flat: by us, by Minari, by Ray, or as Arrow's own type."""
    metadata = field.metadata or {}
    if b"shape" in metadata:
        return [int(size) for size in metadata[b"shape"].split(b",") if size]
    if metadata.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):
        text = metadata.get(b"ARROW:extension:metadata", b"")
        # Ray 2.49 to 2.54 pickle the shape. Only its numbers are read.
        if text.startswith(b"\x80"):
            codes = pickletools.genops(text)
            return [int(size or 0) for code, size, _ in codes if code.name.startswith("BININT")]
        return list(map(int, json.loads(text))) if text.startswith(b"[") else None
    shape = getattr(field.type, "shape", None)
    return None if shape is None else list(shape)
