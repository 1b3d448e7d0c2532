"""Reads logs with a row a step: CSV, JSON Lines and Parquet."""

import math
import operator
import re
import tempfile
from collections.abc import Callable, Iterator, Set
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._runtime import parallel
from diskreplay._util import nested
from diskreplay._util.arrays import Array
from diskreplay._util.extras import compute, pyarrow
from diskreplay.errors import FormatError, UsageError
from diskreplay.formats import arrow, blocks
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import FLAGS, KEY_ROLES, NESTED_ROLES
from diskreplay.formats.columns import Columns
from diskreplay.formats.files import in_natural_order
from diskreplay.formats.readers import boundaries, cells, records
from diskreplay.formats.readers.records import Block, Places
from diskreplay.formats.readers.roles import TIME_LIMIT, Roles, is_like
from diskreplay.formats.readers.spill import Spill
from diskreplay.formats.readers.timeline import LogRows, LogSteps, Timeline

# In CSV and JSON, these are floats even where all are integers, unless floats would round them.
_MEASURES = ("obs", "next_obs", "rewards")
_TEXT = np.dtype(object)
_ROWS_LOOKED_AT = 100


def read_csv(source: Path, assembler: Assembler) -> None:
    """With any usual delimiter, and decimal points or commas."""
    encoding, is_known = assembler.choices.encoding, Roles(assembler.choices).is_known
    delimiters: set[str] = set()
    parse = partial(records.csv_blocks, source, encoding, is_known, assembler.note, delimiters)
    _read("csv", parse, assembler, delimiters)


def read_json_lines(source: Path, assembler: Assembler) -> None:
    """Nested objects become columns with dotted names."""
    _read("json", lambda: records.json_blocks(source, assembler.choices.encoding), assembler)


def read_parquet(source: Path, assembler: Assembler) -> None:
    """Numbers keep their dtypes."""

    def parse() -> Iterator[Block]:
        last_file, count = "", 0
        for file, batch in arrow.parquet_batches(source, lambda _: True):
            last_file, count = file, len(batch) + (count if file == last_file else 0)
            places = Places.in_file(file, np.arange(count - len(batch), count) + 1, "row")
            yield places, pyarrow.Table.from_batches([batch])

    _read("parquet", parse, assembler)


def _read(
    kind: str,
    parse: Callable[[], Iterator[Block]],
    assembler: Assembler,
    delimiters: Set[str] = frozenset(),
) -> None:
    """If a column turns out to be text only in some blocks, all are read again."""
    texts: set[str] = set()
    while True:
        with tempfile.TemporaryDirectory(prefix="diskreplay-") as folder:
            numbers = cells.Cells(assembler.choices.decimal, delimiters)
            log = _LogReader(kind, Spill(folder), texts, numbers, assembler)
            parsed = records.merged(parse())
            if (block := next(parsed, None)) is None:
                return
            is_taken = True
            while block is not None and is_taken:  # The next block is parsed meanwhile.
                jobs = [partial(log.take, *block), partial(next, parsed, None)]
                is_taken, block = parallel.mapped(operator.call, jobs)
            if is_taken:
                return log.hand_over()


def _named(table: Any, places: Places) -> dict[str, Any]:
    """Its columns under plain names, with dots between the levels of nested ones."""
    while any(map(pyarrow.types.is_struct, table.schema.types)):
        table = table.flatten()
    columns = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        if (name := records.plain_name(field.name)) in columns:
            raise FormatError(
                f"{places.files[0]} has {name!r} twice, in any letter case. Rename one."
            )
        columns[name] = cells.plain(field, column)
    for name in [name[:-6] for name in columns if name.endswith(".bytes")]:
        if columns.pop(f"{name}.path", None) is not None:  # An image, as Hugging Face stores it.
            columns[name] = columns.pop(f"{name}.bytes")
    return columns


class _LogReader:
    def __init__(
        self, kind: str, spill: Spill, texts: set[str], numbers: cells.Cells, assembler: Assembler
    ) -> None:
        self._kind, self._spill, self._texts, self._assembler = kind, spill, texts, assembler
        self._roles, self._cells = Roles(assembler.choices), numbers
        self._by_role: dict[str, list[str]] = {}
        self._role_of: dict[str, str | None] = {}
        self._numeric: set[str] = set()
        # The columns of JSON or Parquet in which not all values are typed as text.
        self._with_numbers: set[str] = set()
        self._has_time = False
        # For each block: which rows have no action, no next observation, no step number;
        # and which have a time limit in their infos.
        self._lacks: list[Array] = []

    def take(self, places: Places, table: Any) -> bool:
        """False if a column has to be read again as text."""
        given = {n: c for n, c in _named(table, places).items() if not self._roles.is_dropped(n)}
        if not self._by_role:
            self._by_role = self._roles.assign(list(given))
            self._role_of = dict.fromkeys(given)
            self._role_of |= {name: role for role, own in self._by_role.items() for name in own}
        for name in given.keys() - self._role_of.keys():
            if given[name].null_count < len(table):
                raise FormatError(
                    f"{name!r} first comes near {places.of(0)}. Every row needs the same columns; "
                    "or leave it out with drop= or --drop."
                )
        given = {name: given.get(name, pyarrow.nulls(len(table))) for name in self._role_of}
        if self._kind == "json":
            mixed = (field.name for field in table.schema if field.type == cells.MIXED)
            self._with_numbers.update(map(records.plain_name, mixed))
        typed = parallel.mapped(lambda name: self._typed(name, given[name], places), list(given))
        columns = dict(zip(given, typed, strict=True))
        if self._numeric & self._texts:
            return False
        gaps = {name: self._spill.gaps(name, column, places) for name, column in columns.items()}
        lacks = {
            role: np.logical_and.reduce([gaps[name][1] for name in self._by_role.get(role, ())])
            for role in ("actions", "next_obs", "step")
        }
        for name, role in self._role_of.items():
            is_empty = gaps[name][0] | (gaps[name][1] & (role in (*KEY_ROLES, *FLAGS)))
            is_empty &= ~(lacks["actions"] & (role not in ("obs", "episode", "env")))
            is_empty &= ~(lacks["next_obs"] & (role == "next_obs"))
            is_empty &= not (role and is_like(TIME_LIMIT, name))
            if role and is_empty.any():
                told = given[name][row := int(is_empty.argmax())].as_py()
                raise FormatError(
                    f"{name!r} is {'empty' if told is None else repr(told):.60} in {places.of(row)}"
                    ". Fill it in, remove the row, or leave the column out with drop= or --drop."
                )
            if is_empty.any():
                self._spill.dtypes[name].add(np.dtype(float))
        self._lacks.append(np.array(np.broadcast_arrays(*lacks.values(), _time_limits(columns))))
        self._spill.add(columns, places)
        return True

    def _typed(self, name: str, column: Any, places: Places) -> Any:
        role, may_be_numbers = self._role_of[name], name not in self._texts
        if column.null_count == len(column) or column.type == "large_binary":
            return column
        if holds_numbers := cells.holds_numbers(column):
            self._with_numbers.add(name)
        if column.type != "string" and not (may_be_numbers and holds_numbers):
            column = cells.as_text(column.to_pylist())
        if column.type == "string" and may_be_numbers and not self._stays_text(name):
            if role == "episode":  # As floats, 1.1 and 1.10 would be one.
                column = cells.cast(column, ("int64",)) or column
            elif self._kind == "csv":
                column = self._cells.numbers(column, places.of) or column
            else:  # Some programs put quotes around the numbers of a list, too.
                unquoted = compute.replace_substring(column, '"', "")
                column = self._cells.numbers(unquoted, places.of) or column
        (self._texts if column.type == "string" else self._numeric).add(name)
        return cells.trimmed(column) if column.type == "string" and self._kind == "csv" else column

    def _stays_text(self, name: str) -> bool:
        """JSON and Parquet have types. Text is read as numbers only where no text can be meant."""
        role = self._role_of[name]
        is_typed = role is None or (role in NESTED_ROLES and name not in self._with_numbers)
        return is_typed and self._kind != "csv"

    def _refuse_slips(self) -> None:
        """Raise for text where numbers belong, or among them."""
        spill = self._spill
        some = np.unique(np.linspace(0, spill.starts[-1] - 1, _ROWS_LOOKED_AT).astype(int))
        for name, role in self._role_of.items():
            if (
                name not in self._texts
                or role in (None, "episode", "env")
                or self._stays_text(name)
            ):
                continue
            may_be_text = role in NESTED_ROLES and (len(self._by_role[role]) == 1 or "." in name)
            if not may_be_text or cells.are_mostly_numbers(spill.read({name: _TEXT}, some)[name]):
                row = self._cells.first_non_number(texts := spill.column(name))
                raise FormatError(
                    f"{name!r} in {spill.where(row)} should be a plain number, or a list of them, "
                    f"got {texts[row]!r:.60}. Correct it, or use drop= or --drop. If it has commas "
                    "within numbers, name the decimal mark, as in decimal=',' or --decimal ,"
                )

    def hand_over(self) -> None:
        """Give the assembler all steps, in time order."""
        self._refuse_slips()
        self._cells.refuse_doubtful_marks()
        spill, by_role = self._spill, self._by_role
        told = "; ".join(f"{role} = {', '.join(names)}" for role, names in by_role.items())
        self._assembler.note(f"Columns: {told}.")
        steps = self._steps()
        if not steps.has_next_obs.any():
            self._assembler.note_if_no_final_obs({})
        if "done" in (flag := by_role.get("terminateds", [""])[0]):  # It is set at time limits too.
            steps.flags[:, 0] &= ~steps.flags[:, 1]
            if "truncateds" not in by_role:
                sign = "!" if self._roles.is_inverted("terminateds", flag) else ""
                self._assembler.done_flags.watch(sign + flag)
        elif "done" in by_role.get("truncateds", [""])[0]:
            steps.flags[:, 1] &= ~steps.flags[:, 0]
        if self._assembler.choices.max_episode_steps and not self._assembler.done_flags.is_watching:
            raise UsageError(
                "In a log, max_episode_steps is for an unmapped `done` that is the only flag. "
                "Leave it out."
            )
        # An add has next observations throughout or not at all, and can leave only its last open.
        breaks = steps.is_cut | np.append(np.diff(steps.has_next_obs), True)
        streams = np.cumsum(steps.is_cut) - steps.is_cut
        for part in blocks.slices(len(steps.rows), spill.row_bytes + 64):
            own = LogSteps(*(each[part] for each in steps))
            block = self._columns(own.rows)
            if "next_obs" not in by_role and own.has_next_obs.any():
                block["next_obs"] = self._joined("obs", own.next_rows)
            block |= {name: own.flags[:, n] for n, name in enumerate(FLAGS) if name in by_role}
            for start, stop in blocks.pieces(breaks[part]):
                piece = nested.rows_of(block, slice(start, stop))
                if not own.has_next_obs[start]:
                    piece.pop("next_obs", None)
                ends = own.is_finished[start:stop]
                ids = own.ids[start:stop][np.append(ends[:-1], True)]
                metas = [{} if each is None else {"episode": each} for each in ids]
                self._assembler.in_a_row(streams[part][start], piece, ends, metas)

    def _steps(self) -> LogSteps:
        spill, choices = self._spill, self._assembler.choices
        is_final, lacks_next, lacks_step, is_at_limit = np.hstack(self._lacks)
        names, count = {role: own[0] for role, own in self._by_role.items()}, len(is_final)
        if "rewards" in names and len(finals := np.flatnonzero(is_final)):
            for row in finals[np.nan_to_num(self._joined("rewards", finals)).nonzero()[0]]:
                raise FormatError(
                    f"{spill.where(row)} has a reward but no action. If a row's reward is for "
                    "arriving there, move the rewards up by one row; or else remove this one."
                )
        flags, steps = np.zeros((count, len(FLAGS)), bool), np.full(count, np.nan)
        for place, flag in enumerate(FLAGS):
            if flag in names:
                values = spill.column(names[flag], float)
                if is_like(TIME_LIMIT, names[flag]):
                    values = np.nan_to_num(values)
                blocks.flags(flag, values[~is_final])
                flags[:, place] = values.ravel() == (not self._roles.is_inverted(flag, names[flag]))
        if "truncateds" not in names and is_at_limit.any():
            flags[:, 1], self._by_role["truncateds"] = is_at_limit, ["TimeLimit.truncated"]
        if "step" in names and not lacks_step.all():
            numbers = spill.column(names["step"]).ravel()[~lacks_step]
            # So that float64 tells nanoseconds apart, and only what was 0 is 0.
            steps[~lacks_step] = numbers - numbers.min() + (numbers.min() != 0)
            if not ("step" in choices.mapping or boundaries.is_step_number(names["step"], numbers)):
                name, self._has_time = names.pop("step"), True
                if boundaries.counts_time(name, numbers):
                    names["time"] = name
                else:
                    steps[:] = np.nan
        episodes, envs, ids = np.zeros(count, int), np.zeros(count, int), np.full(count, None)
        if "episode" in names:
            episodes, ids = _numbered(spill.column(names["episode"]))
        for name in self._by_role.get("env", ()):
            # Unless it is mapped, text is only a reason for doubt: it may be the agent's input.
            values = spill.column(name)
            if "env" in choices.mapping or (values.ndim == 1 and boundaries.are_whole(values)):
                envs = _paired(envs, _numbered(values)[0])
        files = np.concatenate([places.files for places in spill.places])
        files = np.append(0, np.cumsum(files[1:] != files[:-1]))
        rows = LogRows(
            np.arange(count),
            _paired(episodes, envs),
            envs,
            ids,
            steps,
            files,
            is_final,
            lacks_next,
            flags,
        )
        shows_resets = {"episode", "step", "truncateds", "next_obs"} & self._by_role.keys()
        has_only_terminals = "terminateds" in names and "done" not in names["terminateds"]
        may_lack_limits = has_only_terminals and not (shows_resets or is_final.any())
        has_vectors = spill.dtype(self._by_role["obs"]).kind == "f"
        obs = partial(self._joined, "obs") if may_lack_limits and has_vectors else None
        timeline = Timeline(rows, names, self._assembler, spill.where)
        return timeline.steps(self._hints(), self._leads_to, obs)

    def _hints(self) -> dict[str, Array]:
        """The columns that have no say in the order, but may tell where episodes end."""
        names = (n for n, role in self._role_of.items() if role in (None, "env"))
        wanted = (
            n for n in names if is_like(boundaries.HINT_NAMES, n) and not self._spill.shapes.get(n)
        )
        return {name: self._spill.column(name) for name in wanted}

    def _leads_to(self, rows: Array, following: Array) -> Array:
        found = np.ones(len(rows), bool)
        for part in blocks.slices(len(rows), self._spill.row_bytes):
            pair = self._joined("next_obs", rows[part]), self._joined("obs", following[part])
            for one, other in zip(*map(nested.leaves, pair), strict=False):
                if one.shape != other.shape:
                    continue
                is_same = (one == other) | ((one != one) & (other != other))
                found[part] &= is_same.reshape(len(one), -1).all(axis=1)
        return found

    def _columns(self, rows: Array) -> Columns:
        """All but the flags. A time is kept too, and step numbers across which rows were joined."""
        spill, roles = self._spill, [r for r in self._by_role if r not in KEY_ROLES]
        columns = {role: self._joined(role, rows) for role in roles if role not in FLAGS}
        others = {n: spill.dtype([n]) for n, role in self._role_of.items() if role in (None, "env")}
        gaps = self._assembler.choices.gaps
        for name in self._by_role.get("step", ()):
            if self._has_time or spill.dtype([name]).kind == "f" or gaps == "join":
                others[name] = spill.dtype([name])
        found = spill.read(others, rows) if others else {}
        return columns | {f"source_{n}" if n in roles else n: each for n, each in found.items()}

    def _joined(self, role: str, rows: Array) -> Any:
        """The role's columns as one vector; or as its parts, if one is text or an image."""
        spill, names = self._spill, self._by_role[role]
        dtype_of = partial(
            spill.dtype, prefers_floats=role in _MEASURES and self._kind != "parquet"
        )
        if len(names) > 1 and dtype_of(names) == _TEXT:
            parts = spill.read({name: dtype_of([name]) for name in names}, rows)
            return {re.sub(r"^(next[._])?[^.]*\.|^next_", "", n): part for n, part in parts.items()}
        arrays = list(spill.read(dict.fromkeys(names, dtype_of(names)), rows).values())
        return (
            np.hstack([a.reshape(len(a), math.prod(a.shape[1:])) for a in arrays])
            if names[1:]
            else arrays[0]
        )


def _time_limits(columns: dict[str, Any]) -> Any:
    """The rows with Gym's flag in their infos, which are text by now."""
    for name in ("info", "infos"):
        if name in columns and columns[name].type == "string":
            found = compute.match_substring_regex(columns[name], r"TimeLimit.truncated.: ?[tT]rue")
            return np.asarray(found.fill_null(False))
    return False


def _numbered(values: Array) -> tuple[Array, Array]:
    """For each row, the place of its id in natural order, and that id."""
    encoded = pyarrow.array(values.ravel()).dictionary_encode()
    own = encoded.dictionary.to_pylist()
    own, order = (own, None) if values.dtype.kind in "iu" else ([*map(_id, own)], in_natural_order)
    places = {each: place for place, each in enumerate(sorted(set(own), key=order))}
    indexes = encoded.indices.to_numpy()
    return np.array([places[each] for each in own])[indexes], np.array(own, object)[indexes]


def _paired(first: Array, second: Array) -> Array:
    """A number for each pair of numbers, in their order."""
    return np.asarray(first * (second.max() + 1) + second)


def _id(value: Any) -> int | str:
    """A spreadsheet may have saved 7 as 7.0."""
    whole = re.fullmatch(r"(-?\d{1,29})([.,]00?)?", str(value))
    return int(whole[1]) if whole else str(value)
