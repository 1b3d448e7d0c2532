"""What `Store.schema` returns. Pickles name this module."""

from typing import Any, NamedTuple

import numpy as np

from diskreplay.segment.paths import nest
from diskreplay.segment.schema import Schema


class ColumnSpec(NamedTuple):
    """A column's dtype, and its shape a step. Text and `infos` have the dtype `object`."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def column_specs(schema: Schema) -> dict[str, Any]:
    """A `ColumnSpec` for each column, nested as the columns are."""
    layouts = {path: column.layout for path, column in schema.columns.items()}
    specs = {path: ColumnSpec(layout.dtype, layout.shape) for path, layout in layouts.items()}
    return {name: nest(node, specs.__getitem__) for name, node in schema.tree.items()}
