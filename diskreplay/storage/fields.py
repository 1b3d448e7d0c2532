"""Checks the values that are read from a store's JSON, which is not trusted."""

from diskreplay._util.validation import LARGEST_COUNT

# Limits that keep a hostile store from taking all memory. Real stores are far below them.
LARGEST_JSON = 32 << 20
LARGEST_HEADER = 256 << 20
LARGEST_TEXT = 4 << 20
LARGEST_STEP = 256 << 20
MOST_STEPS = 1 << 31
LARGEST_ID = 1 << 56

# The exceptions that code can raise when it reads JSON of the wrong form.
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
    """Return `value` if it is a whole number from 0 to `most`, and raise otherwise."""
    if type(value) is not int or not 0 <= value <= most:
        raise ValueError(f"expected a count of at most {most}, got {value!r:.40}")
    return value


def signed(value: object) -> int:
    """Return `value` if it is a whole number of either sign and not huge, and raise otherwise."""
    if type(value) is not int or abs(value) > LARGEST_COUNT:
        raise ValueError(f"expected a whole number, got {value!r:.40}")
    return value


def text(value: object) -> str:
    """Return `value` if it is a string, and raise otherwise."""
    if not isinstance(value, str):
        raise TypeError(f"expected text, got {value!r:.40}")
    return value
