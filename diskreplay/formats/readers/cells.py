"""Gives a log's columns their types. Arrow's casts read the numbers."""

import bisect
import contextlib
import json
import re
from collections.abc import Callable, Set
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay._util.extras import compute, pyarrow
from diskreplay.errors import FormatError
from diskreplay.formats import arrow, images

MIXED = "large_string"
_TRUE, _FALSE = ["true", "yes", "wahr", "vrai", "1"], ["false", "no", "falsch", "faux", "0"]
_ABSENT = ["", "na", "n/a", "#n/a", "null", "none", "-"]
_LIKE_NUMBERS = re.compile(r"""[-+\u2212\[(\s.,"]*\d[-+\u2212\d\s.,"'eE\[\]()]*""")
_PLAIN = {"string": "string", "binary": "large_binary", "decimal": "float64"}
_OTHER_MARK = {".": ",", ",": "."}
# A cast that fails is slow, so it is tried on a few cells first.
_LOOKED_AT = 25
# From here on, float64 does not have every integer.
_FIRST_INEXACT = 2**53


class Cells:
    """The numbers of one log. Without `decimal`, what its marks mean is known only at the end."""

    def __init__(self, decimal: str | None, delimiters: Set[str]) -> None:
        self._decimal, self._delimiters = decimal, delimiters
        # The marks that some cell shows to be decimal; a cell in which a mark may stand between
        # thousands; and the marks that are in doubt even without the other.
        self._sure: set[str] = set()
        self._doubtful: dict[str, str] = {}
        self._suspect = {","}

    def numbers(self, cells: Any, where: Callable[[int], str]) -> Any:
        """The numbers, booleans or lists of them that texts are; None if one is no such thing."""
        found, marks = None if self._decimal else cast(cells), "."
        if found is None and self._read(cells[:_LOOKED_AT]) is not None:
            found, marks = self._read(cells), ".,"
        for mark in marks if found and found.type == "double" and not self._decimal else ():
            self._record_mark(mark, cells, where)
        return found

    def first_non_number(self, texts: Array) -> int:
        """The row at which `numbers` fails."""
        cells, rows = pyarrow.array(texts), range(len(texts) - 1)
        return bisect.bisect_left(rows, True, key=lambda row: self._read(cells[: row + 1]) is None)

    def refuse_doubtful_marks(self) -> None:
        """Call it at the end."""
        for mark, cell in self._doubtful.items():
            is_beside_other = _OTHER_MARK[mark] in {*self._sure, *self._doubtful}
            if is_beside_other or mark in self._suspect - self._sure:
                raise FormatError(
                    f"The {mark!r} of {cell} may mark decimals or thousands. Name the log's "
                    "decimal mark: decimal=',' or decimal='.', or --decimal , or --decimal ."
                )

    def _read(self, cells: Any) -> Any:
        cells = trimmed(cells)
        if str(cells.drop_null()[:1].to_pylist()).startswith(("['[", "['(")):
            # In [0,5 1,5], spaces separate the numbers, so the commas are something else.
            is_spaced = compute.match_substring_regex(cells, r"\d,?\s+[-+\x{2212}]?\d")
            if not compute.match_substring_regex(cells.filter(is_spaced), r"\d,\d").true_count:
                return _lists(cells, ",", _scalars)
            return _lists(cells, ", ", self._read) if self._decimal else None
        if self._decimal:
            mark = _OTHER_MARK[self._decimal]
            is_grouped = compute.match_substring_regex(
                cells, rf"^\D?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{self._decimal}\d*)?$"
            )
            cells = compute.if_else(is_grouped, compute.replace_substring(cells, mark, ""), cells)
        return _scalars(
            cells if self._decimal == "." else compute.replace_substring(cells, ",", ".")
        )

    def _record_mark(self, mark: str, cells: Any, where: Callable[[int], str]) -> None:
        """See whether the column shows the mark to be decimal, or leaves it in doubt."""
        for some in (cells[:_LOOKED_AT], cells):
            marked = some.filter(has_mark := compute.match_substring(some, mark))
            pattern = rf"^\s*\D?[1-9]\d{{0,2}}\{mark}\d{{3}}\s*$"
            if compute.match_substring_regex(marked, pattern).false_count:
                self._sure.add(mark)
                return
        if len(marked):
            row = compute.index(has_mark, True).as_py()
            self._doubtful.setdefault(mark, f"{marked[0].as_py()!r} in {where(row)}")
            # Where a point is for thousands, semicolons separate cells, and commas do not.
            if ";" in self._delimiters or (has_mark.false_count and self._delimiters != {","}):
                self._suspect.add(mark)


def are_mostly_numbers(texts: Array) -> bool:
    """Whether words in this column are typos. Words such as "yes" do not count as numbers."""
    return 2 * sum(map(bool, map(_LIKE_NUMBERS.fullmatch, texts))) > sum(map(bool, texts))


def has_large(numbers: Any) -> bool:
    """Whether one is so large that float64 has only some of the integers around it."""
    ends = compute.min_max(numbers).as_py().values()
    return any(abs(end or 0) >= _FIRST_INEXACT for end in ends)


def trimmed(cells: Any) -> Any:
    """Texts without the spaces around them; null where nothing else is left."""
    cells = compute.utf8_trim_whitespace(cells)
    return compute.if_else(compute.equal(cells, ""), None, cells)


def of_values(values: list[Any]) -> Any:
    """Python's values as numbers, booleans or lists of them, if they are; or else as text.

    Where their types differ, the text has the type `MIXED`.
    """
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return column if holds_numbers(column := pyarrow.array(values)) else as_text(values)
    texts = as_text(values)
    return (set(map(type, values)) <= {int, type(None)} and cast(texts)) or texts.cast(MIXED)


def plain(field: Any, column: Any) -> Any:
    """A column in one piece, and of one type for all text and one for all bytes."""
    column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    column = getattr(column, "storage", column)
    if (shape := arrow.declared_shape(field)) is not None and not column.null_count:
        column = arrow.unnested(column)[0]
        for size in reversed(shape):
            column = pyarrow.FixedSizeListArray.from_arrays(column, size)
    column = column.dictionary_decode() if pyarrow.types.is_dictionary(column.type) else column
    are_bytes = arrow.is_list(column.type) and column.type.value_type == "uint8"
    if are_bytes and not column.null_count and images.first_file(np.array([column[0].values])):
        return pyarrow.array((np.asarray(row.values).tobytes() for row in column), "large_binary")
    own = str(column.type).removeprefix("large_").removeprefix("fixed_size_")
    return next(
        (column.cast(kind) for name, kind in _PLAIN.items() if own.startswith(name)), column
    )


def holds_numbers(column: Any) -> bool:
    """Whether it has numbers, or lists of them that are not all empty. Nulls may be numbers."""
    while arrow.is_list(column.type):
        column = column.flatten()
    return len(column) > 0 and (arrow.is_number(column.type) or column.type == "null")


def as_text(values: list[Any]) -> Any:
    """What is not text already becomes its JSON."""
    texts = (
        json.dumps(value, default=str) if isinstance(value, list | dict | int | float) else value
        for value in values
    )
    return pyarrow.array([None if text is None else str(text) for text in texts], "string")


def cast(cells: Any, kinds: tuple[str, ...] = ("int64", "uint64", "float64")) -> Any:
    """None if a text is no plain number, or an integer that would be rounded."""
    for kind in kinds:
        with contextlib.suppress(pyarrow.ArrowInvalid):
            cells[:_LOOKED_AT].cast(kind)
            found = cells.cast(kind)
            if kind == "float64" and has_large(found):
                large = cells.filter(
                    compute.greater_equal(compute.abs(found), float(_FIRST_INEXACT))
                )
                return (
                    None if compute.match_substring_regex(large, r"^\D?\d+$").true_count else found
                )
            return found
    return None


def _scalars(cells: Any) -> Any:
    """Also as people type them."""
    if (found := cast(cells)) is not None:
        return found
    cells = compute.utf8_lower(compute.replace_substring(cells, "\u2212", "-"))
    cells = compute.if_else(compute.is_in(cells, pyarrow.array(_ABSENT)), None, cells)
    if (found := cast(compute.utf8_ltrim(cells, "+"))) is not None:
        return found
    places = compute.index_in(cells, pyarrow.array(_TRUE + _FALSE))
    return compute.less(places, len(_TRUE)) if places.null_count == cells.null_count else None


def _lists(cells: Any, separator: str, read: Callable[[Any], Any]) -> Any:
    """As JSON, Python or NumPy print them. "(3.5)" is no tuple, but an accountant's negative."""
    is_tuple = compute.and_(compute.starts_with(cells, "("), compute.match_substring(cells, ","))
    if is_tuple.true_count:
        cells = compute.replace_substring(compute.replace_substring(cells, "(", "["), ")", "]")
    if compute.and_(compute.starts_with(cells, "["), compute.ends_with(cells, "]")).false_count:
        return None
    first = cells.drop_null()[0].as_py()
    depth = len(first) - len(first.lstrip("["))
    return _split(compute.replace_substring(cells, separator, " "), depth, read)


def _split(cells: Any, depth: int, read: Callable[[Any], Any]) -> Any:
    cells = compute.ascii_trim(cells, "[] \t\r\n")
    if compute.equal(cells, "").true_count:
        return None
    if depth == 1:
        parts = compute.ascii_split_whitespace(cells)
        items = read(parts.flatten())
    else:
        parts = compute.split_pattern(cells, "]" * (depth - 1))
        items = _split(parts.flatten(), depth - 1, read)
    if items is None or items.null_count == len(items):
        return None
    return pyarrow.ListArray.from_arrays(np.asarray(parts.offsets), items, mask=parts.is_null())
