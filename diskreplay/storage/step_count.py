"""A running count of the steps that are committed to a table, which rate limiters go by.

A table has no count until `with_counting` is committed. From then on each commit of steps raises
the count, and neither eviction nor deletion lowers it.
"""

from dataclasses import replace

from diskreplay.storage import features
from diskreplay.storage.index import Index

# The counter is `#added/<table>`. The counters of RLlib's buffers begin with an escaped name, which
# has no "#", so the two kinds cannot collide.
_PREFIX = "#added/"


def with_counting(index: Index, table: str) -> Index:
    """Return `index` with the table's steps counted from now on, unless they already are."""
    if is_counted(index, table) and features.COUNTING in index.write_features:
        return index
    write_features = features.including(index.write_features, [features.COUNTING])
    return replace(
        index, counters={_PREFIX + table: 0, **index.counters}, write_features=write_features
    )


def is_counted(index: Index, table: str) -> bool:
    """Whether the table's steps are counted."""
    return _PREFIX + table in index.counters


def steps_added(index: Index, table: str) -> int:
    """Return how many steps were committed to the table since counting began."""
    return index.counters[_PREFIX + table]


def with_added(index: Index, table: str, steps: int) -> Index:
    """Return `index` with the table's count raised by `steps`, if the table is counted."""
    if not is_counted(index, table):
        return index
    return replace(
        index, counters={**index.counters, _PREFIX + table: steps_added(index, table) + steps}
    )
