"""Reads the Parquet of our exports, and hands any other to the reader of logs."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from diskreplay._util import nested
from diskreplay.errors import FormatError
from diskreplay.formats import arrow
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.columns import HAS_NEXT_OBS, OWN_ATTRIBUTE, OWN_META, Columns
from diskreplay.formats.files import data_files
from diskreplay.formats.flattening import top_of
from diskreplay.formats.readers import logs


def read(source: Path, assembler: Assembler) -> None:
    """A file, or a folder of parts."""
    schema = arrow.parquet_schema(data_files(source)[0])
    if OWN_META not in schema.names:
        logs.read_parquet(source, assembler)
        return
    assembler.keep_own(json.loads((schema.metadata or {}).get(OWN_ATTRIBUTE.encode(), "{}")))
    pieces_by_episode = itertools.groupby(_own_pieces(source), lambda piece: piece[0])
    for (_, own_json), pieces in pieces_by_episode:
        own = json.loads(own_json)
        steps = (
            _own_steps(rows, assembler, has_next_obs=own["has_final_obs"]) for _, rows in pieces
        )
        assembler.episode_in_blocks(steps, own["meta"], finished=own["finished"])


def _own_pieces(source: Path) -> Iterator[tuple[tuple[int, str], Columns]]:
    """Rows of one episode at a time, with its number and what its first row says of it."""
    episode, following = (0, ""), (0, 0)
    for _, block in arrow.parquet_blocks(source):
        starts = np.flatnonzero(block["timestep"] == 0).tolist()
        for start, stop in itertools.pairwise(sorted({0, *starts, len(block["timestep"])})):
            ids, steps = block["episode_id"][start:stop], block["timestep"][start:stop]
            if steps[0] == 0:
                episode, following = (episode[0] + 1, block[OWN_META][start]), (ids[0], 0)
            if ((ids != following[0]) | (steps != following[1] + np.arange(len(steps)))).any():
                raise FormatError(
                    "Rows of this export were removed or reordered. To import it as a log, remove "
                    f"the column {OWN_META!r}, and the rows whose {HAS_NEXT_OBS!r} is false."
                )
            following = ids[0], steps[-1] + 1
            yield episode, nested.rows_of(block, slice(start, stop))


def _own_steps(rows: Columns, assembler: Assembler, *, has_next_obs: bool) -> Columns:
    dropped = {OWN_META, "episode_id", "timestep", *(() if has_next_obs else ["next_obs"])}
    leaves = {path: leaf for path, leaf in rows.items() if top_of(path) not in dropped}
    for path in (path for path in leaves if top_of(path) == "next_obs"):
        # pandas saves the NaN of an unknown final observation as null, which gives objects.
        obs = rows[path.removeprefix("next_")]
        if leaves[path].dtype.kind == "O" and obs.dtype.kind == "f":
            leaves[path] = np.array(leaves[path].tolist(), obs.dtype).reshape(obs.shape)
    return assembler.naming.columns(leaves, {}, "the source")
