"""Named additions to the format. A diskreplay that lacks one must refuse the store.

The commit that first uses a feature adds its name to the index's `read_features` if readers need
it, or to `write_features` if only writers do. Later commits keep both lists.
"""

from collections.abc import Iterable

from diskreplay._util.validation import listed
from diskreplay.errors import NewerFormatError

# A column has this encoding.
ENCODINGS = frozenset({"bytes", "h264", "jpeg"})
# A column was added or replaced after steps were stored.
COLUMNS = "columns"
# A table's steps are counted, which every writer must keep up. See step_count.py.
COUNTING = "counting"
# A table has label files. See labels.py.
LABELS = "labels"
# A table was restored to an earlier version. See restoring.py.
RESTORE = "restore"
KNOWN = ENCODINGS | {COLUMNS, COUNTING, LABELS, RESTORE}


def including(names: Iterable[str], more: Iterable[str]) -> tuple[str, ...]:
    """Return a list of features with `more` added, sorted and without repeats."""
    return tuple(sorted({*names, *more}))


def require_for_reading(location: str, names: Iterable[str]) -> None:
    """Raise unless all of a store's `read_features` are known."""
    if unknown := [name for name in names if name not in KNOWN]:
        raise NewerFormatError(
            f"Reading {location} needs features that this diskreplay lacks: {listed(unknown)}. "
            "Upgrade diskreplay."
        )


def require_for_writing(location: str, names: Iterable[str]) -> None:
    """Raise unless all of a store's `write_features` are known."""
    if unknown := [name for name in names if name not in KNOWN]:
        raise NewerFormatError(
            f"Writing to {location} needs features that this diskreplay lacks: {listed(unknown)}. "
            'Upgrade diskreplay, or open it with mode "r".'
        )
