"""Reads the Parquet of our exports, and hands any other to the reader of logs."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util import nested
from diskreplay.errors import FormatError
from diskreplay.formats import arrow, blocks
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
    for _, group in itertools.groupby(_own_pieces(source), lambda piece: piece.number):
        first = next(group)
        if len(first.abouts) > 1:
            _add_finished(first, assembler)
            continue
        (about,) = first.abouts
        steps = (
            _own_steps(piece.rows, assembler, has_next_obs=_needs_next_obs(about))
            for piece in itertools.chain([first], group)
        )
        assembler.episode_in_blocks(steps, about["meta"], finished=about["finished"])


class _Piece(NamedTuple):
    """Rows of one episode, whose pieces share a `number`; or several whole, finished episodes.

    `abouts` has what the first row says of each episode that begins here.
    """

    number: int
    rows: Columns
    abouts: list[dict[str, Any]]


def _own_pieces(source: Path) -> Iterator[_Piece]:
    number, last_id, last_step = 0, -1, -1
    for _, block in arrow.parquet_blocks(source):
        ids, steps = block["episode_id"], block["timestep"]
        follows = (np.diff(ids, prepend=last_id) == 0) & (np.diff(steps, prepend=last_step) == 1)
        if not (follows | (steps == 0)).all():
            raise FormatError(
                "Rows of this export were removed or reordered. To import it as a log, remove "
                f"the column {OWN_META!r}, and the rows whose {HAS_NEXT_OBS!r} is false."
            )
        last_id, last_step = ids[-1], steps[-1]
        edges = np.append(np.flatnonzero(steps == 0), len(steps))
        if edges[0]:
            yield _Piece(number, nested.rows_of(block, slice(edges[0])), [])
        abouts = list(map(json.loads, block[OWN_META][edges[:-1]]))
        is_alone = ~np.array([about["finished"] for about in abouts], bool)
        is_alone[-1:] = True  # It may go on in the next block.
        for first, last in blocks.pieces(is_alone | np.roll(is_alone, -1)) if abouts else ():
            rows = nested.rows_of(block, slice(edges[first], edges[last]))
            yield _Piece(number := number + 1, rows, abouts[first:last])


def _add_finished(piece: _Piece, assembler: Assembler) -> None:
    is_first = piece.rows["timestep"] == 0
    steps = _own_steps(piece.rows, assembler, has_next_obs=any(map(_needs_next_obs, piece.abouts)))
    has_final_obs = np.array([about["has_final_obs"] for about in piece.abouts], bool)
    steps[HAS_NEXT_OBS] = has_final_obs[is_first.cumsum() - 1]
    metas = [about["meta"] for about in piece.abouts]
    assembler.whole_episodes(steps, np.roll(is_first, -1), metas)


def _needs_next_obs(about: dict[str, Any]) -> bool:
    """Otherwise it only repeats `obs`, which a user may have edited since."""
    return bool(about["has_final_obs"] or about.get("has_discontinuity"))


def _own_steps(rows: Columns, assembler: Assembler, *, has_next_obs: bool) -> Columns:
    dropped = {OWN_META, "episode_id", "timestep", *(() if has_next_obs else ["next_obs"])}
    leaves = {path: leaf for path, leaf in rows.items() if top_of(path) not in dropped}
    for path in (path for path in leaves if top_of(path) == "next_obs"):
        # pandas saves the NaN of an unknown final observation as null, which gives objects.
        obs = rows[path.removeprefix("next_")]
        if leaves[path].dtype.kind == "O" and obs.dtype.kind == "f":
            leaves[path] = np.array(leaves[path].tolist(), obs.dtype).reshape(obs.shape)
    return assembler.naming.columns(leaves, {}, "the source")
