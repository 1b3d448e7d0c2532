"""Reads a source's columns a block of rows at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay import kernels
from diskreplay._util import nested
from diskreplay._util.arrays import Array, objects
from diskreplay.errors import FormatError
from diskreplay.formats import images, sizes
from diskreplay.formats.choices import FLAGS
from diskreplay.formats.columns import Columns
from diskreplay.formats.flattening import flattened

_BLOCK_BYTES = 16 << 20
# What Python's objects take for a text, which may be parsed as JSON.
_BYTES_PER_TEXT = 256
_BYTES_PER_CHARACTER = 8
_TEXTS_LOOKED_AT = 64


def of(columns: Columns, where: str, *, obs_may_be_longer: bool = False) -> Iterator[Columns]:
    """If `obs` has one more row than the other columns, so it has in each block."""
    count = row_count(columns, where, obs_may_be_longer=obs_may_be_longer)
    size = _rows_at_once(columns, where)
    has_final_obs = "obs" in columns and length(columns["obs"]) > count
    for start in range(0, count, size):
        stop = min(start + size, count)
        yield {
            name: _read(name, column, start, stop + (name == "obs" and has_final_obs))
            for name, column in columns.items()
        }


def slices(count: int, row_bytes: int) -> Iterator[slice]:
    """The blocks of `count` rows that take this much each, once they are decoded."""
    size = max(_BLOCK_BYTES // max(row_bytes, 1), 1)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def length(column: Any) -> int:
    """The rows of its longest leaf. A single value has -1."""
    return max(
        (int(leaf.shape[0]) if leaf.shape else -1 for leaf in nested.leaves(column)), default=0
    )


def row_count(columns: Columns, where: str, *, obs_may_be_longer: bool = False) -> int:
    """Raises unless all leaves agree on it."""
    lengths = {name: {length(leaf) for leaf in nested.leaves(c)} for name, c in columns.items()}
    count = min(itertools.chain(*lengths.values()), default=0)
    for name, own in lengths.items():
        if own - {count} and not (name == "obs" and obs_may_be_longer and own == {count + 1}):
            told = ", ".join(
                f"{name!r} {' and '.join(map(str, sorted(own)))}"
                for name, own in lengths.items()
                if own
            )
            raise FormatError(
                f"In {where}, the columns' lengths do not agree: {told}. Leave out what has no row "
                "for each step, with drop= or --drop."
            )
    return count


def check_stops(stops: Array, count: int, where: str) -> None:
    """Raise unless these can be the rows after each episode."""
    if (np.diff(stops.astype(np.int64), prepend=0, append=count) < 0).any():
        raise FormatError(f"In {where}, the episodes' ends do not rise within its {count:,} rows.")


def flags(name: str, column: Array) -> Array:
    """A new array of booleans. Raises unless the column has a 0 or a 1 for each step."""
    if column.size != len(column) or not np.isin(column, (0, 1)).all():
        raise FormatError(
            f"The source of {name!r} must be one 0 or 1 a step, got {column[:5]!r:.80}."
        )
    return np.not_equal(column.reshape(-1), 0, dtype=bool)


def with_flags(block: Columns) -> Columns:
    """With its end flags as booleans."""
    return block | {name: flags(name, block[name]) for name in FLAGS if name in block}


def ends(block: Columns) -> Array:
    """For each row of a block `with_flags`, whether one of them is set."""
    found = np.zeros(length(block.get("actions", block)), bool)
    for name in block.keys() & set(FLAGS):
        found |= block[name]
    return found


def pieces(is_last: Array) -> list[tuple[int, int]]:
    """The start and the stop of each run of rows. The last may go on."""
    stops = np.flatnonzero(is_last[:-1]) + 1
    return list(itertools.pairwise([0, *stops.tolist(), len(is_last)]))


def discontinuities(block: Columns) -> Array:
    """For each row, whether its `next_obs` differs in any bit from the `obs` of a following row."""
    obs, next_obs = (flattened(block.get(name)) for name in ("obs", "next_obs"))
    differs = np.zeros(length(block), bool)
    rows = np.arange(len(differs))
    for path in obs.keys() & next_obs.keys():
        if obs[path].shape == next_obs[path].shape:
            dtype = np.result_type(obs[path], next_obs[path])
            led_to, seen = (np.ascontiguousarray(leaves[path], dtype) for leaves in (next_obs, obs))
            differs[:-1] |= kernels.rows_differ(led_to, rows[:-1], seen, rows[1:])
    return differs


def without_last_next_obs(block: Columns) -> list[Columns]:
    """Rows of one episode whose last `next_obs` is unknown, in parts that can be added.

    An add has `next_obs` throughout or not at all. It is needed up to the last discontinuity.
    """
    rest = {name: column for name, column in block.items() if name != "next_obs"}
    if not len(rows := np.flatnonzero(discontinuities(block))):
        return [rest]
    stop = rows[-1] + 1
    return [nested.rows_of(block, slice(stop)), nested.rows_of(rest, slice(stop, None))]


def texts(name: str, cells: Any) -> Array:
    """Binary strings as text. Raises unless they are UTF-8."""
    try:
        return objects(map(bytes.decode, cells), len(cells))
    except UnicodeDecodeError as error:
        raise FormatError(
            f"{name!r} holds {error.object!r:.40}, which is no text in UTF-8. Save it as that, or "
            "leave it out with drop= or --drop."
        ) from error


def _rows_at_once(columns: Columns, where: str) -> int:
    """Raises if one step is too large."""
    row_bytes = {name: sum(map(sizes.row_bytes, nested.leaves(c))) for name, c in columns.items()}
    sizes.check_columns(where, row_bytes)
    text_bytes = sum(map(_text_bytes, nested.leaves(columns)))
    return max(_BLOCK_BYTES // max(sum(row_bytes.values()) + text_bytes, 1), 1)


def _text_bytes(leaf: Any) -> int:
    """What a row takes as Python's objects, if it is text. Its length is guessed from a few."""
    if leaf.dtype.kind not in "OTSU":
        return 0
    characters = leaf.dtype.itemsize // (4 if leaf.dtype.kind == "U" else 1)
    if leaf.dtype.kind in "OT" and length(leaf) > _TEXTS_LOOKED_AT:
        rows = leaf[:_TEXTS_LOOKED_AT]
        characters = sum(getattr(row, "nbytes", len(str(row))) for row in rows) // len(rows)
    return int(_BYTES_PER_TEXT + _BYTES_PER_CHARACTER * characters)


def _read(name: str, column: Any, start: int, stop: int) -> Any:
    def rows(leaf: Any) -> Array:
        block = np.asarray(leaf[start:stop])
        if block.dtype.kind in "OS" and block.size:
            if images.first_file(cells := block.reshape(-1)):
                return objects(map(images.unpadded, cells), len(cells)).reshape(block.shape)
            if isinstance(cells[0], bytes):
                return texts(name, cells).reshape(block.shape)
        return block.astype(object) if block.dtype.kind in "TU" else block

    return nested.mapped(rows, column)
