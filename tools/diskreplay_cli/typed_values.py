"""The VALUE of a flag's KEY=VALUE: JSON, or else text."""

import json
import re
from decimal import Decimal
from typing import Any

import click

_FRACTION = r"\.(0|[0-9]*[1-9])"
# Such as 2.0, 0.00001 and 3e-4.
_USUAL_FLOAT = re.compile(rf"-?([0-9]+{_FRACTION}|[1-9]({_FRACTION})?[eE][-+]?[0-9]{{1,3}})")


class NumberLikeText(str):
    """Text such as 1.10 or 12e45, which as a `number` would not come back as it was typed."""

    __slots__ = ()

    @property
    def number(self) -> float:
        """What JSON makes of it."""
        return float(self)


def parsed(text: str) -> Any:
    """A version such as 1.10, or a hash such as 12e45, stays text."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if type(value) in (int, float):
        is_exact = _USUAL_FLOAT.fullmatch(text) and Decimal(text) == Decimal(repr(value))
        return value if is_exact or json.dumps(value) == text else NumberLikeText(text)
    return json.loads(text, parse_float=_exact_float)


def _exact_float(text: str) -> float:
    """For a number within a list or a dict."""
    if float(text) in (0, float("inf"), -float("inf")) and re.match(r"[^eE]*[1-9]", text):
        raise click.BadParameter(f"{text} would become {float(text)}. Put it in double quotes.")
    return float(text)
