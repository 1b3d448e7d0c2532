"""Makes tables hold what they held at an earlier version, as a new version.

Ids are never given out again, and the version that a restore replaces stays under a tag.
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
# With a table's name: {"version": that of its last restore, "open": ranges that cover the episodes
# which were unfinished at any restored version}.
_PREFIX = "restored/"
_MOST_OPEN_RANGES = 64
# The store of an RLlib class has this attribute. Its tables make sense only together.
_ONE_BUFFER = "rllib"


def mark(index: Index, table: str) -> object:
    """What changes with each restore of the table; None before the first."""
    return index.attributes.get(_PREFIX + table)


def existing_tables(*indexes: Index) -> set[str]:
    """The tables that exist in any of these versions."""
    return {name for index in indexes for name, state in index.tables.items() if state.exists}


def tagged_tables(index: Index, old: Index, tag: Tag) -> set[str]:
    """The tables that a tag of the version `old` stands for."""
    is_whole = not tag.tables or _ONE_BUFFER in index.attributes
    return existing_tables(index, old) if is_whole else set(tag.tables)


def with_undo_tag(index: Index, tables: Collection[str]) -> Index:
    """For a commit that takes these tables back: tag the version that it builds on.

    The undo of other tables is not lost with the tag: it stays as `before-restore/<table>`.
    """
    tags = {name: tag for name, tag in index.tags.items() if not is_undo_tag(name)}
    for tag in (tag for name, tag in index.tags.items() if is_undo_tag(name)):
        if others := tuple(name for name in tag.tables if name not in tables):
            tags[f"{UNDO_TAG}/{others[0][:900]}"] = tag._replace(tables=others)
    return replace(index, tags=tags).with_tag(UNDO_TAG, tables)


def undo_tag_of(index: Index, tables: Collection[str]) -> str:
    """The name of the tag that undoes the last restore of any of these tables."""
    undo_tags = {name: tag for name, tag in index.tags.items() if is_undo_tag(name)}
    own = [name for name, tag in undo_tags.items() if any(t in tables for t in tag.tables)]
    return max(own, key=lambda name: undo_tags[name].version, default=UNDO_TAG)


def is_undo_tag(name: str) -> bool:
    """Whether a restore has made this tag."""
    return name.partition("/")[0] == UNDO_TAG


def with_restored_tables(
    index: Index, old: Index, tables: Collection[str], open_episodes: Mapping[str, Array] = {}
) -> Index:
    """`index` with these tables as they are in `old`. Other tables stay, and so do the tags.

    `open_episodes` has the ids of those that are unfinished in `old`, by table, where known.
    """
    states = dict(index.tables)
    for name in tables:
        now, then = index.table(name), old.table(name)
        states[name] = replace(
            then,
            next_step_id=max(now.next_step_id, then.next_step_id),
            next_episode_id=max(now.next_episode_id, then.next_episode_id),
            reservations=now.reservations,
        )
    others = existing_tables(index).difference(tables)
    # What belongs to no table, such as the mark of an import, may tell of a table that stays.
    is_whole = all(index.table(name) == old.table(name) for name in others)

    def merged(now: Mapping[str, T], then: Mapping[str, T]) -> dict[str, T]:
        def goes_back(key: str) -> bool:
            if key.startswith(f"{training_runs.KIND}/"):
                return False
            table = table_of(key)
            return table in tables if key.startswith("attrs/") or table in states else is_whole

        kept = {key: value for key, value in now.items() if not goes_back(key)}
        return kept | {key: value for key, value in then.items() if goes_back(key)}

    attributes = merged(index.attributes, old.attributes)
    marks = {_PREFIX + name: _new_mark(index, name, open_episodes.get(name)) for name in tables}
    # Readers that know no restore take a table's columns to be there for good.
    is_reshaped = any(index.table(n).schema not in (None, states[n].schema) for n in tables)
    # A job that is restarted restores the same tag again, which must not cost it the undo.
    undo_tag = index.tags.get(undo_tag_of(index, tables))
    is_repeat = (
        undo_tag is not None
        and undo_tag.version >= old.version
        and set(tables) <= set(undo_tag.tables)
        and all(states[name] == index.table(name) for name in tables)
        and all(attributes.get(f"attrs/{n}") == index.attributes.get(f"attrs/{n}") for n in tables)
    )
    return replace(
        index if is_repeat else with_undo_tag(index, tables),
        tables=states,
        attributes=attributes | marks,
        counters=merged(index.counters, old.counters),
        batches=index.batches + 1,
        read_features=features.including(index.read_features, [features.RESTORE] * is_reshaped),
        write_features=features.including(index.write_features, [features.RESTORE]),
    ).with_reload_mark()


def _new_mark(index: Index, table: str, open_ids: Array | None) -> dict[str, object]:
    """Without `open`, a writer of version 1.1 continues no episode at all."""
    new: dict[str, object] = {"version": index.version + 1}
    earlier = index.attributes.get(_PREFIX + table, {"open": ()})
    if open_ids is not None:
        with contextlib.suppress(*fields.MALFORMED):
            ranges = IdRanges.from_pairs(earlier["open"]).with_ids(open_ids)
            new["open"] = list(map(list, ranges.widened(_MOST_OPEN_RANGES).pairs()))
    return new
