"""Writes Parquet: a row a step, with `episode_id` and `timestep`."""

import contextlib
import json
from pathlib import Path

import numpy as np

from diskreplay._util import extras
from diskreplay.formats.columns import OWN_ATTRIBUTE, OWN_META
from diskreplay.formats.writers.pieces import Export, Leaves, refuse_names, shrinks
from diskreplay.kernels import spread
from diskreplay.offline.scanning import Spans

# Encoding takes some 16 bytes for each value that a column has in a row group.
_VALUES_PER_GROUP = 1 << 22


def write(export: Export, target: Path) -> None:
    """Tensors are flat lists with their shape."""
    pyarrow, parquet = (extras.require(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    with contextlib.ExitStack() as stack:
        writer = None
        for spans, block in export.marked_blocks(with_next_obs=True):
            leaves = _with_places(spans, block, export)
            arrays, fields = [], []
            for path, leaf in leaves.items():
                flat = pyarrow.array(leaf.reshape(-1))
                arrays.append(
                    flat
                    if leaf.ndim == 1
                    else pyarrow.FixedSizeListArray.from_arrays(flat, leaf[0].size)
                )
                shape = {"shape": ",".join(map(str, leaf.shape[1:]))} if leaf.ndim > 2 else None
                fields.append(pyarrow.field(path, arrays[-1].type, metadata=shape))
            schema = pyarrow.schema(fields, {OWN_ATTRIBUTE: json.dumps(export.own)})
            writer = writer or stack.enter_context(
                parquet.ParquetWriter(
                    target, schema, compression="zstd", use_dictionary=_repetitive(leaves)
                )
            )
            widest = max(leaf[:1].size for leaf in leaves.values())
            writer.write_table(
                pyarrow.Table.from_arrays(arrays, schema=schema),
                row_group_size=max(_VALUES_PER_GROUP // widest, 1),
            )


def _repetitive(leaves: Leaves) -> list[str]:
    """Parquet's paths of the columns that a dictionary makes smaller. It enlarges the others."""
    return [
        path if leaf.ndim == 1 else f"{path}.list.element"
        for path, leaf in leaves.items()
        if leaf.dtype.kind != "f" or shrinks(leaf)
    ]


def _with_places(spans: Spans, leaves: Leaves, export: Export) -> Leaves:
    counts = spans.stops - spans.starts
    timesteps = spread(spans.starts, counts)
    about = np.full(len(timesteps), "", object)
    beginning = spans.numbers[spans.starts == 0].tolist()
    about[timesteps == 0] = [json.dumps(export.about(number)) for number in beginning]
    added = {
        "episode_id": np.repeat(export.listed["id"][spans.numbers], counts),
        "timestep": timesteps,
        OWN_META: about,
    }
    refuse_names(leaves, *added)
    return added | leaves
