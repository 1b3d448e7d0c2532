"""Reads logs with a row a step: CSV, JSON Lines and Parquet.

Rows may come in any order, and a column's type shows only at the end. So they first go into a
temporary store, and only their episodes and step numbers stay in memory.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay import _nested
from diskreplay._arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import blocks
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import FLAGS
from diskreplay.formats.columns import Columns
from diskreplay.formats.readers import cells, records
from diskreplay.formats.readers.integers import Integers
from diskreplay.formats.readers.records import Place, Record, plain_name
from diskreplay.formats.readers.roles import Roles
from diskreplay.formats.readers.timeline import Timeline
from diskreplay.sampling.sampler import Sampler
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import Store

_BLOCK_CHARACTERS = 1 << 21
_CELLS_LOOKED_AT = 25
# Floats even where all are whole, unless floats would round them.
_MEASURES = ("obs", "next_obs", "rewards")

# Where each row is, and each column's cells.
_Block = tuple[Sequence[Place], Mapping[str, Any]]


def read_csv(source: Path, assembler: Assembler) -> None:
    """With any usual delimiter, and decimal points or commas."""
    is_known = Roles(assembler.choices).is_known
    _read(_in_blocks(records.csv_rows(source, is_known, assembler.note)), assembler)


def read_json_lines(source: Path, assembler: Assembler) -> None:
    """Nested objects become columns with dotted names."""
    rows = ((where, _dotted(row, where), size) for where, row, size in records.json_lines(source))
    _read(_in_blocks(rows), assembler)


def read_columns(parts: Iterable[tuple[str, Columns]], assembler: Assembler) -> None:
    """Blocks of Parquet, each with the name of its file."""
    flat = ((Place(name), _dotted(block, Place(name))) for name, block in parts)
    _read((([file] * len(next(iter(block.values()))), block) for file, block in flat), assembler)


def _dotted(row: Mapping[str, Any], where: Place, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in row.items():
        name = prefix + plain_name(key)
        if name in ("info", "infos") and not any(
            isinstance(v, np.ndarray) for v in _nested.leaves(value)
        ):
            value = json.dumps(value)
        more = _dotted(value, where, f"{name}.") if isinstance(value, Mapping) else {name: value}
        if twice := more.keys() & found.keys():
            raise FormatError(
                f"{where} has {twice.pop()!r} twice, in other letter case. Rename one."
            )
        found |= more
    return found


def _in_blocks(rows: Iterator[Record]) -> Iterator[_Block]:
    while True:
        block, size = [], 0
        while size < _BLOCK_CHARACTERS and (row := next(rows, None)) is not None:
            block.append(row)
            size += row[2] + 20
        if not block:
            return
        names = dict.fromkeys(name for _, values, _ in block for name in values)
        yield (
            [row[0] for row in block],
            {name: [row[1].get(name) for row in block] for name in names},
        )


def _read(parts: Iterable[_Block], assembler: Assembler) -> None:
    with (
        tempfile.TemporaryDirectory(prefix="diskreplay-") as folder,
        open_store(folder, "a", cache="128MB", capacity_check="off") as spill,
    ):
        log = _Log(spill, assembler)
        for places, block in parts:
            log.take(places, block)
        if len(spill):
            log.hand_over()


class _Log:
    def __init__(self, spill: Store, assembler: Assembler) -> None:
        self._spill, self._roles, self._assembler = spill, Roles(assembler.choices), assembler
        self._cells = cells.Cells()
        self._by_role: dict[str, list[str]] = {}
        self._is_numeric: dict[str, bool] = {}
        self._integers = Integers((), assembler.note)
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._timeline: Timeline

    def take(self, places: Sequence[Place], block: Mapping[str, Any]) -> None:
        block = {name: own for name, own in block.items() if not self._roles.is_dropped(name)}
        if not self._by_role:
            self._begin(block)
            self._timeline = Timeline(self._by_role, places[0], self._assembler.note)
        if new := block.keys() - self._is_numeric.keys():
            raise FormatError(
                f"{new.pop()!r} first comes near {places[0]}. Every row needs the same columns."
            )
        given = {name: block.get(name, [None] * len(places)) for name in self._is_numeric}
        arrays = {name: self._array(name, column, places) for name, column in given.items()}
        by_role = self._by_role
        is_final = np.logical_and.reduce([_is_absent(arrays[name]) for name in by_role["actions"]])
        for role, names in by_role.items():
            needed = np.ones(len(places), bool) if role in ("obs", "episode") else ~is_final
            for name in names:
                empty = [
                    row
                    for row in np.flatnonzero(_is_absent(arrays[name]) & needed).tolist()
                    if str(given[name][row]).lower() != "nan" or role in (*FLAGS, "step")
                ]
                if empty and role != "next_obs":  # A terminal step may have none.
                    cell = given[name][empty[0]]
                    told = repr(cell) if isinstance(cell, str) and cell else "empty"
                    raise FormatError(
                        f"{name!r} is {told} in {places[empty[0]]}. Fill it in, or remove the row."
                    )
                if arrays[name].dtype.kind == "f" and np.isnan(arrays[name][needed]).any():
                    self._assembler.note(f"{name!r} has NaN or null values, which are kept as NaN.")
        if any(np.nan_to_num(arrays[name][is_final]).any() for name in by_role.get("rewards", ())):
            self._assembler.note(
                "Rewards in the rows of final observations were left out. If a row's reward is for "
                "arriving there, move the rewards up by one row."
            )
        rests = {
            name: self._integers.remainders(name, given[name], arrays[name], ~is_final)
            for name in self._integers.names
        }
        self._place_in_time(places, arrays, rests, is_final)
        spilled = {f"_{name}": array for name, array in arrays.items()}
        self._spill.add_episode(spilled | {f"+{name}": rest for name, rest in rests.items()})

    def hand_over(self) -> None:
        self._cells.refuse_doubtful_commas()
        sampler = Sampler(self._spill)
        ids = sampler.ids()
        row_bytes = sum(int(np.prod(shape)) * 8 for shape in self._shapes.values()) + 64
        for number, run in enumerate(self._timeline.runs()):
            key, length = (number, run.key), len(run.rows) - run.has_final_obs
            for part in blocks.slices(length, row_bytes):
                batch = sampler.get(ids[run.rows[part.start : part.stop + run.has_final_obs]])
                count = part.stop - part.start
                late = run.late_flags if part.stop == length else []
                self._assembler.keyed(self._columns(batch, count, late), [key] * count, _meta)
            if run.has_final_obs or not set(FLAGS) & self._by_role.keys():
                self._assembler.finish(key)

    def _begin(self, block: Mapping[str, Any]) -> None:
        by_role = self._by_role = self._roles.assign(list(block))
        told = "; ".join(f"{role} = {', '.join(names)}" for role, names in by_role.items())
        self._assembler.note(f"Columns: {told}.")
        numeric = {name for role in ("rewards", "step", *FLAGS) for name in by_role.get(role, ())}
        numeric |= {
            name
            for role in ("obs", "next_obs")
            if len(by_role.get(role, ())) > 1
            for name in by_role[role]
        }
        numeric |= {
            name
            for role in ("obs", "next_obs", "actions")
            for name in by_role.get(role, ())
            if cells.holds_mostly_numbers(block[name][:_CELLS_LOOKED_AT])
        }
        untyped = []
        for name, column in block.items():
            is_typed = _is_typed(column)
            is_id = name in by_role.get("episode", ())
            self._is_numeric[name] = not is_id and (
                name in numeric or is_typed or cells.holds_numbers(column)
            )
            if self._is_numeric[name] and not is_typed:
                untyped.append(name)
            elif not is_typed and not is_id and any(map(_holds_objects, column)):
                self._assembler.note(f"{name!r} has lists of objects, and is kept as JSON text.")
        self._integers = Integers(untyped, self._assembler.note)

    def _array(self, name: str, column: Any, places: Sequence[Place]) -> Array:
        if not self._is_numeric[name]:
            return cells.as_text(column.tolist() if isinstance(column, np.ndarray) else column)
        array: Array = column if _is_typed(column) else self._cells.numbers(name, column, places)
        shape = self._shapes.setdefault(name, array.shape[1:])
        if array.shape[1:] != shape and _is_absent(array).all():
            return np.full((len(array), *shape), np.nan)
        return array

    def _place_in_time(
        self,
        places: Sequence[Place],
        arrays: Mapping[str, Array],
        rests: Mapping[str, Array],
        is_final: Array,
    ) -> None:
        names = {role: own[-1] for role, own in self._by_role.items()}
        columns = {role: arrays[names[role]] for role in names.keys() & {"episode", "step"}}
        for role in names.keys() & set(FLAGS):
            values = arrays[names[role]].reshape(len(places), -1)[:, 0]
            columns[role] = values == (not self._roles.is_inverted(role, names[role]))
        step_rests = rests.get(names.get("step", ""), np.zeros(len(places)))
        self._timeline.take(places, columns, step_rests, is_final)

    def _columns(self, batch: Mapping[str, Array], count: int, last_flags: list[str]) -> Columns:
        """Our columns for `count` steps. One more row gives their next observations."""
        rows, others = len(batch["ids"]), dict.fromkeys(self._is_numeric)
        columns: Columns = {}
        for role, names in self._by_role.items():
            length = rows if role == "obs" else count
            parts = self._typed(batch, names, length, prefers_floats=role in _MEASURES)
            others = {name: None for name in others if name not in names}
            joined = (
                parts[0]
                if len(parts) == 1
                else np.hstack([part.reshape(length, -1) for part in parts])
            )
            if role in FLAGS and self._roles.is_inverted(role, names[0]):
                joined = 1 - joined
            if role in last_flags:
                joined[-1] = 1
            if role not in ("episode", "step"):
                columns[role] = joined
        if rows > count:
            columns.setdefault("next_obs", columns["obs"][1:])
            columns["obs"] = columns["obs"][:-1]
        if (
            "truncateds" in columns
            and "terminateds" in columns
            and self._by_role["terminateds"][0].rstrip("s").endswith("done")
        ):
            columns["terminateds"] = (columns["terminateds"] != 0) & (columns["truncateds"] == 0)
        for name in others:
            (columns[f"source_{name}" if name in columns else name],) = self._typed(
                batch, [name], count
            )
        return columns

    def _typed(
        self,
        batch: Mapping[str, Array],
        names: Sequence[str],
        count: int,
        *,
        prefers_floats: bool = False,
    ) -> list[Array]:
        """The first rows of columns that are joined into one."""
        arrays = [batch[f"_{name}"][:count] for name in names]
        rests = (batch[f"+{name}"][:count] for name in names)
        return self._integers.typed(names, arrays, rests, prefers_floats=prefers_floats)


def _is_typed(column: Any) -> bool:
    """Whether it came with a dtype, and not as cells."""
    return isinstance(column, np.ndarray) and column.dtype.kind != "O"


def _is_absent(array: Array) -> Array:
    absent = ~array.astype(bool) if array.dtype.kind == "O" else array != array
    return np.asarray(absent.reshape(len(array), -1).all(axis=1))


def _holds_objects(cell: Any) -> bool:
    return isinstance(cell, list) and any(
        isinstance(each, dict) or _holds_objects(each) for each in cell
    )


def _meta(key: tuple[int, Any]) -> dict[str, Any]:
    return {} if key[1] is None else {"episode": key[1]}
