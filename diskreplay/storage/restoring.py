"""Makes tables hold what they held at an earlier version, as a new version.

Ids are never given out again, and the version that a restore replaces stays under a tag.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from diskreplay.storage import features
from diskreplay.storage.index import Index, table_of

T = TypeVar("T")

UNDO_TAG = "before-restore"
# With a table's name: {"version": that of its last restore}.
_PREFIX = "restored/"
# The store of an RLlib class has this attribute. Its tables make sense only together.
_ONE_BUFFER = "rllib"


def mark(index: Index, table: str) -> object:
    """What changes with each restore of the table; None before the first."""
    return index.attributes.get(_PREFIX + table)


def tagged_tables(index: Index, old: Index, named: Collection[str]) -> set[str]:
    """The tables that a tag of the version `old` stands for, if it names these.

    A tag that names no table which exists stands for the whole store.
    """
    existing = {name for each in (index, old) for name, t in each.tables.items() if t.exists}
    is_whole = existing.isdisjoint(named) or _ONE_BUFFER in index.attributes
    return existing if is_whole else existing.intersection(named)


def with_undo_tag(index: Index, tables: Collection[str]) -> Index:
    """For a commit that takes these tables back: tag the version that it builds on."""
    return index.with_tag(UNDO_TAG, tables)


def restored(index: Index, old: Index, tables: Collection[str]) -> Index:
    """`index` with these tables as they are in `old`. Other tables stay, and so do the tags."""
    states = dict(index.tables)
    for name in tables:
        now, then = index.table(name), old.table(name)
        states[name] = replace(
            then,
            next_step_id=max(now.next_step_id, then.next_step_id),
            next_episode_id=max(now.next_episode_id, then.next_episode_id),
            reservations=now.reservations,
        )
    others = {name for name, state in index.tables.items() if state.exists}.difference(tables)
    # What belongs to no table, such as the mark of an import, may tell of a table that stays.
    is_whole = all(index.table(name) == old.table(name) for name in others)

    def merged(now: Mapping[str, T], then: Mapping[str, T]) -> dict[str, T]:
        def goes_back(key: str) -> bool:
            table = table_of(key)
            return table in tables if key.startswith("attrs/") or table in states else is_whole

        kept = {key: value for key, value in now.items() if not goes_back(key)}
        return kept | {key: value for key, value in then.items() if goes_back(key)}

    marks = {_PREFIX + name: {"version": index.version + 1} for name in tables}
    # Readers that know no restore take a table's columns to be there for good.
    is_reshaped = any(index.table(n).schema not in (None, states[n].schema) for n in tables)
    return replace(
        with_undo_tag(index, tables),
        tables=states,
        attributes=merged(index.attributes, old.attributes) | marks,
        counters=merged(index.counters, old.counters),
        batches=index.batches + 1,
        read_features=features.including(index.read_features, [features.RESTORE] * is_reshaped),
        write_features=features.including(index.write_features, [features.RESTORE]),
    ).with_reload_mark()
