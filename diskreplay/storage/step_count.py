"""The count of all steps that were committed to a table, which is kept once someone needs it."""

from dataclasses import replace

from diskreplay.storage import features
from diskreplay.storage.index import Index

# With a table's name, the counter. Those of RLlib's buffers begin with an escaped name.
_PREFIX = "#added/"


def with_counting(index: Index, table: str) -> Index:
    """`index` with the table's steps counted from now on, if they are not yet."""
    if is_counted(index, table) and features.COUNTING in index.write_features:
        return index
    needed = features.including(index.write_features, [features.COUNTING])
    return replace(index, counters={_PREFIX + table: 0, **index.counters}, write_features=needed)


def is_counted(index: Index, table: str) -> bool:
    """Whether the table's steps are counted."""
    return _PREFIX + table in index.counters


def steps_added(index: Index, table: str) -> int:
    """The steps since then."""
    return index.counters[_PREFIX + table]


def with_added(index: Index, table: str, steps: int) -> Index:
    """For a commit of more steps."""
    if not is_counted(index, table):
        return index
    return replace(
        index, counters={**index.counters, _PREFIX + table: steps_added(index, table) + steps}
    )
