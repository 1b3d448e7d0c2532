"""CSV and JSON Lines as Arrow tables, a few megabytes at a time.

pyarrow parses them. A piece that it refuses or would change goes to Python's `csv` or `json`, which
take short rows, NaN and integers of any size, and tell the line of an error.
"""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util import extras
from diskreplay._util.arrays import Array
from diskreplay._util.extras import compute, pyarrow
from diskreplay.errors import FormatError
from diskreplay.formats import sizes
from diskreplay.formats.files import Pieces, line_ends, texts
from diskreplay.formats.readers import cells

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_SMALLEST_BLOCK_BYTES = 2 << 20
_INFOS = ("info", "infos")


class Places(NamedTuple):
    """Where the rows of a block are. Each has its file, its number there, and what that counts."""

    files: Array
    numbers: Array
    units: Array

    @classmethod
    def in_file(cls, file: str, numbers: Sequence[int] | Array, unit: str = "line") -> "Places":
        """For rows of one file."""
        files, units = (np.broadcast_to(np.array(t, object), len(numbers)) for t in (file, unit))
        return cls(files, np.asarray(numbers), units)

    def of(self, row: int) -> str:
        """As messages say it."""
        return f"{self.units[row]} {self.numbers[row]:,} of {self.files[row]}"


Block = tuple[Places, Any]


def merged(blocks: Iterable[Block]) -> Iterator[Block]:
    """Without empty blocks, and with small ones joined, since each takes time for each column."""
    filled = (block for block in blocks if len(block[1]))
    for _, alike in itertools.groupby(filled, lambda block: block[1].schema):
        for first in alike:
            group, size = [first], first[1].get_total_buffer_size()
            while size < _SMALLEST_BLOCK_BYTES and (block := next(alike, None)) is not None:
                group.append(block)
                size += block[1].get_total_buffer_size()
            places, tables = zip(*group, strict=True)
            joined = (
                Places(*map(np.concatenate, zip(*places, strict=True))) if group[1:] else first[0]
            )
            yield joined, pyarrow.concat_tables(tables)


def plain_name(name: str) -> str:
    """A column's name whatever its letter case and spacing."""
    return re.sub(r"[\s-]+", "_", name.strip("\ufeff").strip().lower())


def json_lines(source: Path) -> Iterator[tuple[str, dict[str, Any], int]]:
    """Each object, after its place and before its size in bytes."""
    for name, line, text in _json_pieces(source, None):
        places, records = _records(name, line, text)
        for row, record in enumerate(records):
            yield places.of(row), record, len(text) // len(records)


def json_blocks(source: Path, encoding: str | None) -> Iterator[Block]:
    """Of one object a line, or of a file that is one array of objects."""
    for name, line, text in _json_pieces(source, encoding):
        if (table := _json_table(text)) is None:
            places, records = _records(name, line, text)
            yield places, pyarrow.table(_json_columns(records))
        elif len(table) == line_ends(text) + (not text.endswith((b"\n", b"\r"))):
            yield Places.in_file(name, line + np.arange(len(table))), table
        else:
            numbers = [n for n, each in enumerate(text.splitlines(), line) if each.strip()]
            yield Places.in_file(name, np.resize(numbers, len(table))), table


def _json_pieces(source: Path, encoding: str | None) -> Iterator[tuple[str, int, bytes]]:
    """An array is one piece."""
    for name, pieces in texts(source, encoding, sizes.LONGEST_JSON_LINE):
        for line, text in pieces:
            for _, more in pieces if line == 1 and text.lstrip().startswith(b"[") else ():
                if len(text := text + more) > sizes.LONGEST_JSON_LINE:
                    raise FormatError(
                        f"The JSON array in {name} has more than {sizes.LONGEST_JSON_LINE:,} "
                        "bytes, which is the most. Save it with one object a line."
                    )
            yield name, line, text


def _json_table(text: bytes) -> Any:
    """None if pyarrow refuses the text, or would change a value."""
    parser = extras.require("pyarrow.json", "parquet")
    try:
        first = json.loads(io.BytesIO(text).readline()) if text.startswith(b"{") else {}
        # Or else it would take some texts for times.
        strings = {key: pyarrow.string() for key, value in first.items() if isinstance(value, str)}
        options = parser.ParseOptions(explicit_schema=pyarrow.schema(strings))
        table = parser.read_json(pyarrow.py_buffer(text), parse_options=options)
        table.validate()
    except (ValueError, RecursionError):
        return None
    has_infos = any(plain_name(name) in _INFOS for name in table.column_names)
    return table if not has_infos and all(map(_is_exact, table.columns)) else None


def _is_exact(column: Any) -> bool:
    """Whether pyarrow cannot have rounded an integer, parsed a time, or filled up an object."""
    if pyarrow.types.is_struct(column.type):
        return all(map(_is_exact, column.flatten()))
    while pyarrow.types.is_list(column.type):
        column = compute.list_flatten(column)
    if column.type == "double":
        return not cells.has_large(column)
    return str(column.type) in ("int64", "bool", "string", "null")


def _records(name: str, line: int, text: bytes) -> tuple[Places, list[dict[str, Any]]]:
    if line == 1 and text.lstrip().startswith(b"["):
        records = _parsed(text, f"The JSON array in {name}")
        places = Places.in_file(name, range(1, len(records) + 1), "item")
    else:
        lines = {n: each for n, each in enumerate(text.splitlines(), line) if each.strip()}
        places = Places.in_file(name, list(lines))
        records = [_parsed(each, f"line {n:,} of {name}") for n, each in lines.items()]
    for row in (row for row, record in enumerate(records) if not isinstance(record, dict)):
        raise FormatError(f"{places.of(row)} must be one JSON object, got {records[row]!r:.40}.")
    return places, records


def _parsed(text: bytes, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        start = text[:40].decode(errors="ignore")
        raise FormatError(f"{where} is not one whole JSON value ({error}): {start!r}") from error


def _json_columns(records: list[Any], prefix: str = "") -> dict[str, Any]:
    """Nested objects become columns with dotted names."""
    columns = {}
    for key in dict.fromkeys(itertools.chain.from_iterable(records)):
        name, values = prefix + key, [record.get(key) for record in records]
        if plain_name(name) in _INFOS:
            columns[name] = pyarrow.array(map(json.dumps, values))
        elif set(map(type, values)) - {type(None)} == {dict}:
            columns |= _json_columns([value or {} for value in values], f"{name}.")
        else:
            columns[name] = cells.of_values(values)
    return columns


def csv_blocks(
    source: Path,
    encoding: str | None,
    is_known: Callable[[str], bool],
    note: Callable[[str], None],
    delimiters: set[str],
) -> Iterator[Block]:
    """Columns of text. The header is the first line that has the most names which `is_known`.

    Each file's delimiter is added to `delimiters`.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 2 * sizes.LONGEST_CSV_ROW))
    for name, pieces in texts(source, encoding, sizes.LONGEST_CSV_ROW):
        text = next(pieces, (1, b""))[1]
        top = list(itertools.islice(_lines(text), _LINES_ABOVE_HEADER))
        above, delimiter, header = _header(name, top, is_known)
        delimiters.add(delimiter)
        if any(line.strip(_DELIMITERS + " \r\n") and line[:4] != "sep=" for line in top[:above]):
            note("The lines above the header were skipped.")
        below = above + 2, text[len("".join(top[: above + 1]).encode()) :]
        for places, table in _tables(name, itertools.chain([below], pieces), delimiter, header):
            yield _under_names(places, table, header)


def _header(
    name: str, top: list[str], is_known: Callable[[str], bool]
) -> tuple[int, str, list[str]]:
    """How many lines are above it, its delimiter, and its names."""
    candidates = [
        (above, each, list(map(plain_name, next(_rows([line], each))[: sizes.MOST_CSV_CELLS])))
        for above, line in enumerate(top)
        if any(map(str.isalpha, line.replace("e", "")))
        for each in _DELIMITERS
    ]
    best = max(candidates, key=lambda each: sum(map(is_known, each[2])), default=(0, ",", []))
    if sum(map(is_known, best[2])) < 2:
        first = next((line.strip() for line in top if line.strip()), "")
        raise FormatError(
            f"No line at the top of {name} names the columns for the observation and the action; "
            f"the first has {first!r:.200}. Give it a header, or map its names, as in "
            "mapping={'obs': 'x,y', 'actions': 'a'} or --map obs=x,y --map actions=a."
        )
    return best


def _tables(name: str, pieces: Pieces, delimiter: str, header: list[str]) -> Iterator[Block]:
    """A row whose quotes are open at the end of a piece is held for the next."""
    held, start = b"", 0
    for line, piece in pieces:
        if len(held) > sizes.LONGEST_CSV_ROW:
            break
        if held and b'"' not in piece:
            held += piece
            continue
        # The empty line is a row only if no quote is open.
        text = piece + (b"\n" if piece.endswith(b"\n") else b"\n\n")
        if not held and (table := _csv_table(text, delimiter, len(header))) is not None:
            yield Places.in_file(name, line + np.arange(len(table))), table
            continue
        start, lines = start if held else line, list(_lines(held + piece))
        reader, rows, ends = _rows([*lines, "\n"], delimiter), [], [0]
        for row in reader:
            if len(row) > sizes.MOST_CSV_CELLS or "".join(row[len(header) :]).strip():
                _refuse_cells(f"line {start + ends[-1]:,} of {name}", len(row))
            rows.append(row[: len(header)] + [""] * (len(header) - len(row)))
            ends.append(reader.line_num)
        columns = [
            pyarrow.array([c or None for c in own[:-1]], "string")
            for own in zip(*rows, strict=True)
        ]
        yield Places.in_file(name, np.add(ends[:-2], start)), pyarrow.table(columns, header)
        held, start = "".join(lines[ends[-2] :]).encode(), start + ends[-2]
    if held:
        raise FormatError(
            f"The row from line {start:,} of {name} has a quote that is not closed, or not within "
            f"{sizes.LONGEST_CSV_ROW:,} bytes, which is the most. Close the quote."
        )


def _csv_table(text: bytes, delimiter: str, width: int) -> Any:
    """None unless each line is one row, of this many cells or none."""
    has_quotes = b'"' in text
    parser, names = extras.require("pyarrow.csv", "parquet"), list(map(str, range(width)))
    with contextlib.suppress(pyarrow.ArrowInvalid):
        table = parser.read_csv(
            pyarrow.py_buffer(text),
            parser.ReadOptions(column_names=names),
            parser.ParseOptions(
                delimiter=delimiter, newlines_in_values=has_quotes, ignore_empty_lines=False
            ),
            parser.ConvertOptions(
                column_types=dict.fromkeys(names, pyarrow.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
        # After a space, it takes quotes for text.
        is_padded = (compute.any(compute.starts_with(each, " ")).as_py() for each in table.columns)
        if len(table) == line_ends(text) and not (has_quotes and any(is_padded)):
            return table[:-1]
    return None


def _under_names(places: Places, table: Any, header: list[str]) -> Block:
    """Without empty rows and repeated headers. A first column without a name is an index."""
    is_filler = np.ones(len(table), bool)
    for name, column in zip(header, table.columns, strict=True):
        if is_filler.any():
            words = compute.utf8_lower(compute.utf8_trim(column.fill_null(""), " \t`\ufeff"))
            fillers = pyarrow.array(["", name, name.replace("_", " "), name.replace("_", "-")])
            is_filler &= compute.is_in(words, fillers).to_numpy()
    if is_filler.any():
        table = table.filter(~is_filler)
        places = Places(*(each[~is_filler] for each in places))
    names = [name or "index" for name in header]
    for place in reversed([place for place, name in enumerate(header) if not name]):
        filled = np.flatnonzero(cells.trimmed(table[place].combine_chunks()).is_valid())
        if len(filled) and place:
            _refuse_cells(places.of(filled[0]), place + 1)
        if not len(filled):
            table, _ = table.remove_column(place), names.pop(place)
    return places, table.rename_columns(names)


def _refuse_cells(where: str, count: int) -> None:
    raise FormatError(
        f"{where} has {count:,} cells, which is more than the header has names for. If numbers "
        "have decimal commas, separate the cells with semicolons."
    )


def _lines(text: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="")


def _rows(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
