"""Checks of the values in a store's JSON, which is not trusted."""

from diskreplay._util.validation import LARGEST_COUNT

# Limits that keep a hostile store from taking all memory. Real ones are far below them.
LARGEST_JSON = 32 << 20
LARGEST_HEADER = 256 << 20
LARGEST_TEXT = 4 << 20
LARGEST_STEP = 256 << 20
MOST_STEPS = 1 << 31
LARGEST_ID = 1 << 56

# What reading JSON of the wrong form can raise.
MALFORMED = (
    ValueError,
    TypeError,
    KeyError,
    IndexError,
    AttributeError,
    OverflowError,
    RecursionError,
)


def count(value: object, most: int = LARGEST_COUNT) -> int:
    """A whole number from 0 to `most`."""
    if type(value) is not int or not 0 <= value <= most:
        raise ValueError(f"expected a count of at most {most}, got {value!r:.40}")
    return value


def signed(value: object) -> int:
    """A whole number of either sign."""
    if type(value) is not int or abs(value) > LARGEST_COUNT:
        raise ValueError(f"expected a whole number, got {value!r:.40}")
    return value


def text(value: object) -> str:
    """A string."""
    if not isinstance(value, str):
        raise TypeError(f"expected text, got {value!r:.40}")
    return value
