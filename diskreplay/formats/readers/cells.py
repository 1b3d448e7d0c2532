"""Turns the cells of a log's columns into arrays."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from diskreplay._arrays import Array, objects
from diskreplay.errors import FormatError
from diskreplay.formats.readers.records import Place

_WORDS = {
    **dict.fromkeys(["true", "yes", "wahr", "vrai"], 1.0),
    **dict.fromkeys(["false", "no", "falsch", "faux"], 0.0),
}
_ABSENT = {"na", "n/a", "#n/a", "null", "none", "-"}
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+(?:[eE][+-]?\d+)?")
# A spreadsheet's negative number, which must not pass for a tuple of a positive one.
_IN_BRACKETS = re.compile(r"\([\d.]+\)")
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Cells:
    """The numbers of one log. What its commas mean is known at the end."""

    def __init__(self) -> None:
        # A value with a comma that may mark thousands; and whether another shows that it does not.
        self._doubtful: tuple[str, Place] | None = None
        self._has_decimal_commas = self._has_decimal_points = False

    def numbers(self, name: str, cells: Sequence[Any], places: Sequence[Place]) -> Array:
        """Float64 rows, which are NaN where a cell is empty."""
        values = []
        for cell, where in zip(cells, places, strict=True):
            try:
                values.append(self.number(cell, where))
            except (ValueError, TypeError, OverflowError) as error:
                wanted = "a list of numbers" if isinstance(cell, list) else "a plain number"
                raise FormatError(
                    f"{name!r} in {where} should be {wanted}, got {cell!r:.60}."
                ) from error
        shapes = [np.shape(value) if isinstance(value, np.ndarray) else () for value in values]
        shape = next(
            (own for own, value in zip(shapes, values, strict=True) if value is not None), ()
        )
        for own, value, where in zip(shapes, values, places, strict=True):
            if value is not None and own != shape:
                raise FormatError(f"{name!r} in {where} has shape {own}, but elsewhere {shape}.")
        absent = np.full(shape, np.nan)
        return np.array([absent if value is None else value for value in values], np.float64)

    def refuse_doubtful_commas(self) -> None:
        """Call it at the end."""
        if self._doubtful and (self._has_decimal_points or not self._has_decimal_commas):
            raise FormatError(
                f"The comma of {self._doubtful[0]!r} in {self._doubtful[1]} may mark decimals or "
                "thousands. Save the numbers with decimal points, and with no other marks."
            )

    def number(self, cell: Any, where: Place) -> Any:
        """A float or an array of them; None if the cell is empty."""
        if isinstance(cell, list):
            return np.array(cell, np.float64)
        if not isinstance(cell, str):
            return None if cell is None else float(cell)
        text = cell.strip().replace("\u2212", "-")
        if not text or text.lower() in _ABSENT:
            return None
        if _IN_BRACKETS.fullmatch(text):
            raise ValueError(text)
        if text[0] in "[(":
            items = re.sub(
                r"(?<=[\d.\]])\s+(?=[-+\d\[])", ",", text.replace("(", "[").replace(")", "]")
            )
            return np.array(
                json.loads(re.sub(r"\.(?!\d)", ".0", items).lower().replace("nan", "NaN")),
                np.float64,
            )
        if _DECIMAL_COMMA.fullmatch(text):
            if _COULD_BE_THOUSANDS.fullmatch(text):
                self._doubtful = self._doubtful or (text, where)
            else:
                self._has_decimal_commas = True
            return float(text.replace(",", "."))
        if "_" in text:
            raise ValueError(text)
        self._has_decimal_points |= "." in text
        return _WORDS[text.lower()] if text.lower() in _WORDS else float(text)


def holds_numbers(cells: Sequence[Any]) -> bool:
    """Whether the first cell that is not empty is a number, or a list of them."""
    has_empty_lists = False
    for cell in cells:
        try:
            number = Cells().number(cell, Place(""))
        except (ValueError, TypeError, OverflowError):
            return False
        if number is not None and np.size(number):
            return True
        has_empty_lists |= number is not None
    return not has_empty_lists


def holds_mostly_numbers(cells: Sequence[Any]) -> bool:
    """Whether text in this column is a slip. Words such as "yes" do not count as numbers."""
    numbers = sum(bool(re.search(r"\d", str(cell))) and holds_numbers([cell]) for cell in cells)
    return 2 * numbers > sum(cell is not None for cell in cells)


def as_text(cells: Sequence[Any]) -> Array:
    """Cells that are no numbers. What is neither text nor bytes becomes its JSON."""
    if any(isinstance(cell, bytes) for cell in cells):
        return objects((cell or b"" for cell in cells), len(cells))
    texts = (
        c if isinstance(c, str) else "" if c is None else json.dumps(c, default=str) for c in cells
    )
    return objects(texts, len(cells))
