"""The rows of CSV and JSON Lines files, as people and spreadsheets save them."""

import collections
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from diskreplay.errors import FormatError
from diskreplay.formats import sizes
from diskreplay.formats.files import texts


class Place(NamedTuple):
    """Where a row is. It prints as messages say it."""

    file: str
    within: str = ""

    def __str__(self) -> str:
        return f"{self.within} {self.file}".lstrip()


# Where it is, its values by name, and its size in characters.
Record = tuple[Place, dict[str, Any], int]

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_BRACKET, _COMMA, _ARRAY_END = map(re.compile, (r"\[\s*", r"\s*,\s*", r"\s*\]"))


def plain_name(name: str) -> str:
    """A column's name whatever its letter case and spacing."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def json_lines(source: Path) -> Iterator[Record]:
    """One object a line, with empty lines skipped; or a file that is one array of objects."""
    for name, text in texts(source, sizes.LONGEST_JSON_LINE):
        for number, line in enumerate(text, 1):
            if not (line := line.strip("\ufeff\x1a \t\r\n")):
                continue
            where = Place(name, f"line {number:,} of")
            if line.startswith("["):
                yield from _array_items(name, itertools.chain([line, "\n"], text))
                break
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise FormatError(
                    f"{where} is not one whole JSON object ({error}): {line!r:.40}"
                ) from error
            if not isinstance(record, dict):
                raise FormatError(f"{where} must be one JSON object, got {line:.40}.")
            yield where, record, len(line)


def _array_items(name: str, lines: Iterable[str]) -> Iterator[Record]:
    """Its text is held whole, but only one of its objects."""
    held = io.StringIO()
    for line in lines:
        if held.tell() + held.write(line) > sizes.LONGEST_JSON_LINE:
            raise FormatError(
                f"The JSON array in {name} has more than {sizes.LONGEST_JSON_LINE:,} characters, "
                "which is the most. Save it with one object a line."
            )
    text, decoder, end = held.getvalue().rstrip("\x1a \t\r\n"), json.JSONDecoder(), 0
    held.close()
    for number in itertools.count(1):
        where = Place(name, f"item {number:,} of the JSON array in")
        if _ARRAY_END.fullmatch(text, end or 1):
            return
        if (before := (_COMMA if end else _BRACKET).match(text, end)) is None:
            raise FormatError(f"Before {where}, it is cut short, or goes on after its end.")
        try:
            record, end = decoder.raw_decode(text, before.end())
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{where} is not one whole JSON object ({error}).") from error
        if not isinstance(record, dict):
            raise FormatError(f"{where} must be an object, got {record!r:.40}.")
        yield where, record, end - before.end()


def csv_rows(
    source: Path, is_known: Callable[[str], bool], note: Callable[[str], None]
) -> Iterator[Record]:
    """The header is the first line that has the most names which `is_known`."""
    csv.field_size_limit(max(csv.field_size_limit(), sizes.LONGEST_CSV_ROW))
    for name, text in texts(source, sizes.LONGEST_CSV_ROW):
        start = list(itertools.islice(text, _LINES_ABOVE_HEADER))
        known, above, delimiter = max(
            (
                (sum(map(is_known, _names(line, each))), -number, each)
                for number, line in enumerate(start)
                for each in _DELIMITERS
            ),
            default=(0, 0, ","),
        )
        if known < 2:
            first = next((line.strip() for line in start if line.strip()), "")
            raise FormatError(
                f"No line at the top of {name} names the columns for the observation and the "
                f"action; the first has {first!r:.200}. Give it a header, or map its names, as in "
                "mapping={'obs': 'x,y', 'actions': 'a'} or --map obs=x,y --map actions=a."
            )
        header = _names(start[-above], delimiter)
        if any(
            line.strip(_DELIMITERS + " \r\n") and not line.startswith("sep=")
            for line in start[:-above]
        ):
            note("The lines above the header were skipped.")
        uses = collections.Counter(filter(None, header))
        if repeated := [each for each, count in uses.items() if count > 1]:
            raise FormatError(f"The header of {name} has {repeated[0]!r} twice. Rename one.")
        below = itertools.chain(start[1 - above :], text)
        for number, cells in _rows(name, below, delimiter, 1 - above):
            cells = [cell.strip().strip("\x1a") for cell in cells]
            if not any(cells) or cells == ["```"] or list(map(plain_name, cells)) == header:
                continue
            where = Place(name, f"line {number:,} of")
            pairs = list(itertools.zip_longest(header, cells, fillvalue=""))
            if any(cell for key, cell in pairs[1:] if not key):
                raise FormatError(
                    f"{where} has a cell under no column's name. If numbers have decimal commas, "
                    "separate the cells with semicolons."
                )
            yield (
                where,
                {key or "index": cell or None for key, cell in pairs if key or cell},
                sum(map(len, cells)),
            )


def _rows(
    name: str, lines: Iterable[str], delimiter: str, lines_above: int
) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row, with the number of its last line. Quotes can join many lines."""
    first = last = lines_above + 1
    size = 0

    def counted() -> Iterator[str]:
        nonlocal last, size
        for number, line in enumerate(lines, first):
            last, size = number, size + len(line)
            if size > sizes.LONGEST_CSV_ROW:
                raise FormatError(
                    f"The row from line {first:,} of {name} has more than "
                    f"{sizes.LONGEST_CSV_ROW:,} characters, which is the most. Look for a quote "
                    "that is not closed."
                )
            yield line

    for cells in csv.reader(counted(), delimiter=delimiter, skipinitialspace=True):
        if len(cells) > sizes.MOST_CSV_CELLS:
            raise FormatError(
                f"line {last:,} of {name} has {len(cells):,} cells, and the most is "
                f"{sizes.MOST_CSV_CELLS:,}. Put the numbers of a column in one cell, as a list."
            )
        yield last, cells
        first, size = last + 1, 0


def _names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return list(map(plain_name, cells[: sizes.MOST_CSV_CELLS]))
