"""The VALUE of a flag's KEY=VALUE: JSON, or else text."""

import json
import re
import shlex
from decimal import Decimal
from typing import Any

import click

_FRACTION = r"\.(0|[0-9]*[1-9])"
# Such as 2.0, 0.00001 and 3e-4.
_USUAL_FLOAT = re.compile(rf"-?([0-9]+{_FRACTION}|[1-9]({_FRACTION})?[eE][-+]?[0-9]{{1,3}})")
# Other ways to write a number, which JSON lacks. Digits alone, such as 007, are a code.
_OTHER_NUMBER = re.compile(
    r"(?![0-9]+$)[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)", re.IGNORECASE
)


class NumberLikeText(str):
    """Text such as 1.10 or 12e45, which as a `number` would not come back as it was typed."""

    __slots__ = ()

    @property
    def number(self) -> float:
        """The number that it may mean."""
        return float(self)

    def refusal(self, prefix: str = "") -> click.BadParameter:
        """Says how to write either meaning, after `prefix`."""
        number = json.dumps(self.number)
        as_text = shlex.quote(f'{prefix}"{self}"') if prefix else f'"{self}"'
        return click.BadParameter(
            f"{self} may be text or a number, and as a number it would become {number}. "
            f"Write {prefix}{number} for that number, or {as_text} for the text."
        )


def parsed(text: str) -> Any:
    """A version such as 1.10, or a hash such as 12e45, is `NumberLikeText`."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return NumberLikeText(text) if _OTHER_NUMBER.fullmatch(text) else text
    if type(value) in (int, float):
        return value if _comes_back(text, value) else NumberLikeText(text)
    return json.loads(text, parse_float=_exact_float)


def _comes_back(text: str, number: float) -> bool:
    is_usual = _USUAL_FLOAT.fullmatch(text) is not None
    return json.dumps(number) == text or (is_usual and Decimal(text) == Decimal(repr(number)))


def _exact_float(text: str) -> float:
    """For a number within a list or a dict."""
    if not _comes_back(text, float(text)):
        raise NumberLikeText(text).refusal()
    return float(text)
