"""Makes episodes of whatever a reader finds, a block of rows at a time."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay import _nested
from diskreplay._arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import sizes
from diskreplay.formats.columns import (
    Columns,
)
from diskreplay.formats.flattening import with_infos
from diskreplay.storage.index import Index
from diskreplay.store.store import ENVIRONMENT, Store, handle_of
from diskreplay.write.table_writer import EpisodePart, TableWriter

_BLOCK_BYTES = 16 << 20
# What Python's objects take for a text, which may be parsed as JSON.
_BYTES_PER_TEXT = 256
_BYTES_PER_CHARACTER = 8
_TEXTS_LOOKED_AT = 64


class Assembler:
    """Columns have our names. Their leaves need only `len`, `shape`, `dtype` and slices.

    An episode that the source delimits is finished. One that only flags could end is not, until
    one does.
    """

    def __init__(self, draft: Store, progress: Callable[[int], object]) -> None:
        self.notes: dict[str, None] = {}
        self.counts: dict[str, dict[str, int]] = {}
        self.environments: dict[str, Mapping[str, Any]] = {}
        self._draft = draft
        self._progress = progress
        self._streams = itertools.count()
        self._open: dict[tuple[str, Hashable], int] = {}

    def note(self, text: str) -> None:
        """Tell the user, once, of something that was assumed or left out."""
        self.notes[text] = None

    def writer(self, table: str | None = None) -> TableWriter:
        """That of a table of the draft, by default the one that was asked for."""
        writer = handle_of(self._draft).writer_of(self._name(table))
        writer.advise = self.note
        return writer

    def note_if_no_final_obs(self, columns: Columns) -> None:
        """Say what it means that a flat source has no next observations."""
        if "next_obs" not in columns:
            self.note(
                "Final observations are not in the source, so an episode's last step is a "
                "transition only if it is terminal."
            )

    def rows_only(self, columns: Columns, count: int) -> Columns:
        """The leaves that have a row a step. The user is told of the others."""

        def kept(path: str, node: Any) -> Any:
            if isinstance(node, dict):
                children = {key: kept(f"{path}{key}/", child) for key, child in node.items()}
                return {key: child for key, child in children.items() if child is not None} or None
            if isinstance(node, tuple) or tuple(node.shape[:1]) == (count,):
                return node
            self.note(f"{path[:-1]!r} has no row for each step, and was left out.")
            return None

        return kept("", columns) or {}

    def describe(self, environment: Mapping[str, Any], table: str | None = None) -> None:
        """Keep what the source says of its environment."""
        self.environments[self._name(table)] = environment

    def with_environments(self, index: Index) -> Index:
        """`index` with those descriptions, for the tables that have none."""
        new = {ENVIRONMENT + table: each for table, each in self.environments.items()}
        for name in new.keys() - index.attributes.keys():
            index = index.with_attribute(name, new[name])
        return index

    def episode(
        self,
        columns: Columns,
        meta: Mapping[str, Any],
        where: str,
        *,
        table: str | None = None,
        finished: bool = True,
    ) -> None:
        """One episode, whose `obs` may have one more row. Only its last row's flags can count."""
        count = _row_count(columns, where, obs_may_be_longer=True)
        if not count:
            self.note("Episodes without a step were left out.")
        size = _rows_at_once(columns, where)
        has_final_obs = "obs" in columns and _length(columns["obs"]) > count

        def block(start: int) -> Columns:
            stop = min(start + size, count)
            return {
                name: _read(column, start, stop + (name == "obs" and has_final_obs))
                for name, column in columns.items()
            }

        blocks = map(block, range(0, count, size))
        self.episode_in_blocks(blocks, meta, table=table, finished=finished)

    def episode_in_blocks(
        self,
        blocks: Iterable[Columns],
        meta: Mapping[str, Any],
        *,
        table: str | None = None,
        finished: bool = True,
    ) -> None:
        """Like `episode`, for a source that can only be read from its start to its end."""
        stream = object()
        for block, is_last in _marking_last(blocks):
            for flag in {"terminateds", "truncateds"} & block.keys():
                block[flag] = _flags(flag, block[flag])
                if (inside := block[flag][: -1 if is_last else None]).any():
                    self.note(
                        f"{flag} inside an episode were cleared; only its last step can end it."
                    )
                    inside[:] = False
            self._add(table, stream, block, meta, is_last=finished and is_last)
        self._open.pop((self._name(table), stream), None)

    def copy(
        self,
        blocks: Iterable[Columns],
        meta: Mapping[str, Any],
        *,
        table: str | None,
        finished: bool,
    ) -> None:
        """An episode of another store, exactly as it is."""
        stream = object()
        for block, is_last in _marking_last(blocks):
            self._store(self._name(table), stream, block, meta, is_last=finished and is_last)

    def flat(
        self, columns: Columns, where: str, stops: Array | None = None, metas: Iterable[Any] = ()
    ) -> None:
        """Episodes one after another, which end at their flags, and before the rows in `stops`."""
        count, size = _row_count(columns, where), _rows_at_once(columns, where)
        stops = np.zeros(0, np.int64) if stops is None else np.asarray(stops, np.int64)
        if len(stops) and not (
            stops[0] >= 0 and stops[-1] <= count and (np.diff(stops) >= 0).all()
        ):
            raise FormatError(
                f"In {where}, the episodes' ends do not rise within its {count:,} rows."
            )
        stream, later_metas = object(), iter(metas)
        meta: Mapping[str, Any] = next(later_metas, {})
        for start in range(0, count, size):
            block = _with_flags(
                {n: _read(column, start, start + size) for n, column in columns.items()}
            )
            ends = _ends(block)
            ends[stops[(stops > start) & (stops <= start + size)] - start - 1] = True
            for first, last in _pieces(ends):
                self._add(
                    None,
                    stream,
                    _nested.rows_of(block, slice(first, last)),
                    meta,
                    is_last=ends[last - 1],
                )
                if ends[last - 1]:
                    meta = next(later_metas, {})

    def keyed(
        self,
        columns: Columns,
        keys: Sequence[Hashable],
        meta_of: Callable[[Any], Mapping[str, Any]],
        *,
        table: str | None = None,
    ) -> None:
        """Rows in time order of any episodes, each of which goes on until a flag ends it."""
        _row_count(columns, "the source")
        block, rows_by_key = _with_flags(columns), dict[Hashable, list[int]]()
        for row, key in enumerate(keys):
            rows_by_key.setdefault(key, []).append(row)
        ends = _ends(block)
        for key, rows in rows_by_key.items():
            for first, last in _pieces(ends[rows]):
                piece = _nested.rows_of(block, rows[first:last])
                self._add(table, key, piece, meta_of(key), is_last=ends[rows[last - 1]])

    def finish(self, key: Hashable) -> None:
        """The source says that this episode of `keyed` rows is over, if no flag has."""
        name = self._name(None)
        if (stream := self._open.pop((name, key), None)) is not None:
            self._draft.end_episode(stream)
            self.counts[name]["unfinished"] -= 1

    def _add(
        self,
        table: str | None,
        key: Hashable,
        block: Columns,
        meta: Mapping[str, Any],
        *,
        is_last: bool,
    ) -> None:
        block = with_infos(block)
        if "rewards" in block and block["rewards"].shape[1:] == (1,):
            block["rewards"] = block["rewards"][:, 0]
        self._store(self._name(table), key, block, meta, is_last=is_last)

    def _store(
        self, name: str, key: Hashable, block: Columns, meta: Mapping[str, Any], *, is_last: bool
    ) -> None:
        counts = self.counts.setdefault(name, {"steps": 0, "episodes": 0, "unfinished": 0})
        if (name, key) not in self._open:
            self._open[name, key] = next(self._streams)
            counts["episodes"] += 1
            counts["unfinished"] += 1
        part = EpisodePart(self._open[name, key], bool(is_last))
        self.writer(name).add_episode(block, meta, part)
        if is_last:
            del self._open[name, key]
            counts["unfinished"] -= 1
        steps = _row_count(block, "the source", obs_may_be_longer=True)
        counts["steps"] += steps
        self._progress(steps)

    def _name(self, table: str | None) -> str:
        return handle_of(self._draft).name if table is None else table


def _length(column: Any) -> int:
    return max(
        (int(leaf.shape[0]) if leaf.shape else -1 for leaf in _nested.leaves(column)), default=0
    )


def _row_count(columns: Columns, where: str, *, obs_may_be_longer: bool = False) -> int:
    lengths = {name: {_length(leaf) for leaf in _nested.leaves(c)} for name, c in columns.items()}
    count = min(itertools.chain(*lengths.values()), default=0)
    for name, own in lengths.items():
        if own - {count} and not (name == "obs" and obs_may_be_longer and own == {count + 1}):
            told = ", ".join(f"{name!r} {max(own)}" for name, own in lengths.items() if own)
            raise FormatError(f"In {where}, the columns' lengths do not agree: {told}.")
    return count


def _rows_at_once(columns: Columns, where: str) -> int:
    """Raises if one step is too large."""
    row_bytes = {name: sum(map(sizes.row_bytes, _nested.leaves(c))) for name, c in columns.items()}
    sizes.check_columns(where, row_bytes)
    text_bytes = sum(map(_text_bytes, _nested.leaves(columns)))
    return max(_BLOCK_BYTES // max(sum(row_bytes.values()) + text_bytes, 1), 1)


def _text_bytes(leaf: Any) -> int:
    """What a row takes as Python's objects, if it is text. Its length is guessed from a few."""
    if leaf.dtype.kind not in "OTSU":
        return 0
    characters = leaf.dtype.itemsize // (4 if leaf.dtype.kind == "U" else 1)
    if leaf.dtype.kind in "OT" and _length(leaf) > _TEXTS_LOOKED_AT:
        characters = sum(len(str(row)) for row in leaf[:_TEXTS_LOOKED_AT]) // _TEXTS_LOOKED_AT
    return int(_BYTES_PER_TEXT + _BYTES_PER_CHARACTER * characters)


def _marking_last(blocks: Iterable[Columns]) -> Iterator[tuple[Columns, bool]]:
    """Each block, and whether it is the last."""
    blocks = iter(blocks)
    block = next(blocks, None)
    while block is not None:
        following = next(blocks, None)
        yield block, following is None
        block = following


def _read(column: Any, start: int, stop: int) -> Any:
    def rows(leaf: Any) -> Array:
        block = np.asarray(leaf[start:stop])
        if block.dtype.kind in "OS" and block.size and isinstance(block.flat[0], bytes):
            return np.array([text.decode() for text in block], object)
        return block.astype(object) if block.dtype.kind in "TU" else block

    return _nested.mapped(rows, column)


def _flags(name: str, column: Array) -> Array:
    if column.size != len(column) or not np.isin(column, (0, 1)).all():
        raise FormatError(
            f"The source of {name!r} must be one 0 or 1 a step, got {column[:5]!r:.80}."
        )
    return np.not_equal(column.reshape(-1), 0, dtype=bool)


def _with_flags(block: Columns) -> Columns:
    return block | {n: _flags(n, block[n]) for n in ("terminateds", "truncateds") if n in block}


def _ends(block: Columns) -> Array:
    ends = np.zeros(_length(block), bool)
    for name in {"terminateds", "truncateds"} & block.keys():
        ends |= block[name]
    return ends


def _pieces(ends: Array) -> list[tuple[int, int]]:
    return list(itertools.pairwise([0, *(np.flatnonzero(ends[:-1]) + 1).tolist(), len(ends)]))
