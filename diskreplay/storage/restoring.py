"""Restores tables to what they held at an earlier version, by committing a new version.

Step ids and episode ids are never given out again. The version that a restore replaces stays under
an *undo tag*, so that the restore can itself be undone.
"""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from diskreplay._util.arrays import Array
from diskreplay.storage import features, fields, training_runs
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import Index, Tag, table_of

T = TypeVar("T")

UNDO_TAG = "before-restore"
# A table's restore mark is the attribute `restored/<table>`: {"version": the version of its last
# restore, "open": ranges that cover the episodes that were unfinished at any restored version}.
_MARK_PREFIX = "restored/"
_MOST_OPEN_RANGES = 64
# The store of an RLlib buffer class has this attribute. Its tables make sense only together.
_RLLIB_ATTRIBUTE = "rllib"


def mark(index: Index, table: str) -> object:
    """Return a value that changes at each restore of the table; None before the first restore."""
    return index.attributes.get(_MARK_PREFIX + table)


def existing_tables(*indexes: Index) -> set[str]:
    """Return the names of the tables that exist in any of these versions."""
    return {name for index in indexes for name, state in index.tables.items() if state.exists}


def tagged_tables(index: Index, old: Index, tag: Tag) -> set[str]:
    """Return the tables that a restore of `tag` takes back. `old` is the tagged version."""
    covers_all_tables = not tag.tables or _RLLIB_ATTRIBUTE in index.attributes
    return existing_tables(index, old) if covers_all_tables else set(tag.tables)


def with_undo_tag(index: Index, tables: Collection[str]) -> Index:
    """Return `index` with an undo tag of this very version, before these tables are restored.

    An earlier undo tag that covers other tables is kept for them, as `before-restore/<table>`.
    """
    tags = {name: tag for name, tag in index.tags.items() if not is_undo_tag(name)}
    undo_tags = [tag for name, tag in index.tags.items() if is_undo_tag(name)]
    for tag in undo_tags:
        other_tables = tuple(table for table in tag.tables if table not in tables)
        if other_tables:
            # The table's name is cut, so that the tag's name stays within the limit for names.
            tags[f"{UNDO_TAG}/{other_tables[0][:900]}"] = tag._replace(tables=other_tables)
    return replace(index, tags=tags).with_tag(UNDO_TAG, tables)


def undo_tag_of(index: Index, tables: Collection[str]) -> str:
    """Return the name of the tag that undoes the last restore of any of these tables."""
    undo_tags = {name: tag for name, tag in index.tags.items() if is_undo_tag(name)}
    matching = [
        name for name, tag in undo_tags.items() if any(table in tables for table in tag.tables)
    ]
    return max(matching, key=lambda name: undo_tags[name].version, default=UNDO_TAG)


def is_undo_tag(name: str) -> bool:
    """Whether this is the name of an undo tag."""
    return name.partition("/")[0] == UNDO_TAG


def with_restored_tables(
    index: Index, old: Index, tables: Collection[str], open_episodes: Mapping[str, Array] = {}
) -> Index:
    """Return `index` with these tables, their attributes and their counters as they are in `old`.

    Other tables stay as they are, and so do the user's tags. `open_episodes` has, by table, the ids
    of the episodes that are unfinished in `old`, where they are known.
    """
    states = dict(index.tables)
    for name in tables:
        current, earlier = index.table(name), old.table(name)
        states[name] = replace(
            earlier,
            next_step_id=max(current.next_step_id, earlier.next_step_id),
            next_episode_id=max(current.next_episode_id, earlier.next_episode_id),
            reservations=current.reservations,
        )
    other_tables = existing_tables(index).difference(tables)
    # A key that belongs to no table, such as the record of an import, may describe one of the other
    # tables. So such keys are restored only if all other tables are as they were in `old`.
    is_whole_store = all(index.table(name) == old.table(name) for name in other_tables)

    def restore_keys(current: Mapping[str, T], earlier: Mapping[str, T]) -> dict[str, T]:
        """Return attributes or counters with each restored key as it is in `earlier`."""

        def is_restored(key: str) -> bool:
            if key.startswith(f"{training_runs.KIND}/"):
                return False
            table = table_of(key)
            # The user can set a table's attrs before the index lists the table.
            if key.startswith("attrs/") or table in states:
                return table in tables
            return is_whole_store

        kept = {key: value for key, value in current.items() if not is_restored(key)}
        return kept | {key: value for key, value in earlier.items() if is_restored(key)}

    attributes = restore_keys(index.attributes, old.attributes)
    marks = {
        _MARK_PREFIX + name: _new_mark(index, name, open_episodes.get(name)) for name in tables
    }
    # Readers that do not know of restores assume that a table never loses a column. If a schema
    # changes, they must refuse the store.
    changes_a_schema = any(
        index.table(name).schema not in (None, states[name].schema) for name in tables
    )
    read_features = [features.RESTORE] if changes_a_schema else []
    # A restarted job restores the same tag again. That repeat must not overwrite the undo tag,
    # which still names the version before the first restore. An undo tag that is older than `old`
    # cannot come from a restore of `old`.
    undo_tag = index.tags.get(undo_tag_of(index, tables))
    is_repeat = (
        undo_tag is not None
        and undo_tag.version >= old.version
        and set(tables) <= set(undo_tag.tables)
        and all(states[name] == index.table(name) for name in tables)
        and all(
            attributes.get(f"attrs/{name}") == index.attributes.get(f"attrs/{name}")
            for name in tables
        )
    )
    return replace(
        index if is_repeat else with_undo_tag(index, tables),
        tables=states,
        attributes=attributes | marks,
        counters=restore_keys(index.counters, old.counters),
        batches=index.batches + 1,
        read_features=features.including(index.read_features, read_features),
        write_features=features.including(index.write_features, [features.RESTORE]),
    ).with_reload_mark()


def _new_mark(index: Index, table: str, open_ids: Array | None) -> dict[str, object]:
    """Return the table's restore mark for the commit that builds on `index`.

    Its `open` ranges are for writers of release 1.1, which continue no episode at all if the ranges
    are missing.
    """
    new_mark: dict[str, object] = {"version": index.version + 1}
    last_mark = index.attributes.get(_MARK_PREFIX + table, {"open": ()})
    if open_ids is not None:
        with contextlib.suppress(*fields.MALFORMED):
            ranges = IdRanges.from_pairs(last_mark["open"]).with_ids(open_ids)
            new_mark["open"] = list(map(list, ranges.widened(_MOST_OPEN_RANGES).pairs()))
    return new_mark
