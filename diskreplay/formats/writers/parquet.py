"""Writes Parquet: a row a step, with `episode_id` and `timestep`."""

import contextlib
import json
from pathlib import Path

import numpy as np

from diskreplay._util import extras
from diskreplay.formats.columns import OWN_ATTRIBUTE, OWN_META
from diskreplay.formats.writers.pieces import EpisodePiece, Export, Leaves, joined, refuse_names

# Encoding takes some 16 bytes for each value that a column has in a row group.
_VALUES_PER_GROUP = 1 << 22


def write(export: Export, target: Path) -> None:
    """Tensors are flat lists with their shape."""
    pyarrow, parquet = (extras.require(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    with contextlib.ExitStack() as stack:
        writer = None
        for _, leaves in joined(_with_places(piece, export) for piece in export.pieces()):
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
                parquet.ParquetWriter(target, schema, compression="zstd")
            )
            widest = max(leaf[:1].size for leaf in leaves.values())
            writer.write_table(
                pyarrow.Table.from_arrays(arrays, schema=schema),
                row_group_size=max(_VALUES_PER_GROUP // widest, 1),
            )


def _with_places(piece: EpisodePiece, export: Export) -> Leaves:
    timesteps = np.arange(piece.rows.start, piece.rows.stop)
    own = np.full(len(timesteps), "", object)
    own[0] = "" if piece.rows.start else json.dumps(piece.own)
    added = {
        "episode_id": np.full(len(timesteps), piece.episode_id),
        "timestep": timesteps,
        OWN_META: own,
    }
    refuse_names(piece.leaves, *added)
    return added | export.with_known_next_obs(piece)
