"""Makes a store hold what it held at an earlier version, as a new version.

Ids are never given out again. A writer that missed the restore may go on, but not with an episode
that was open at that version: some of its later steps may have been dropped, which leaves a hole.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from diskreplay._arrays import Array
from diskreplay.storage import features, fields
from diskreplay.storage.index import REPAIRED, Index
from diskreplay.storage.ranges import IdRanges

# With a table's name: {"version": that of its last restore, "open": ranges of those episodes}.
_PREFIX = "restored/"
_MOST_OPEN_RANGES = 64
_ALL_IDS = IdRanges((0, fields.LARGEST_ID))


def mark(index: Index, table: str) -> object:
    """What changes with each restore; None before the first."""
    return index.attributes.get(_PREFIX + table)


def closed_episodes(index: Index, table: str) -> IdRanges:
    """At least those that were open at a version which has been restored."""
    with contextlib.suppress(*fields.MALFORMED):
        return IdRanges.from_pairs(index.attributes.get(_PREFIX + table, {"open": ()})["open"])
    return _ALL_IDS


def restored(
    index: Index, old: Index, open_episodes: Mapping[str, Array], only: str | None = None
) -> Index:
    """`index` with the tables of `old`, or only one, which had these open episodes. Tags stay."""
    tables, attributes = dict(index.tables), {**old.attributes, REPAIRED: index.version}
    for name in {**index.tables, **old.tables} if only is None else [only]:
        now, then = index.table(name), old.table(name)
        tables[name] = replace(
            then,
            next_step_id=max(now.next_step_id, then.next_step_id),
            next_episode_id=max(now.next_episode_id, then.next_episode_id),
        )
        ids = open_episodes.get(name, np.zeros(0, np.int64))
        closed = closed_episodes(index, name).with_ids(ids).widened(_MOST_OPEN_RANGES)
        note = {"version": index.version + 1, "open": list(map(list, closed.pairs()))}
        attributes[_PREFIX + name] = note
    # Readers that know no restore take a table's columns to be there for good.
    is_reshaped = any(index.table(n).schema not in (None, t.schema) for n, t in tables.items())
    return replace(
        index,
        tables=tables,
        attributes=attributes,
        counters=old.counters,
        batches=index.batches + 1,
        read_features=features.including(index.read_features, [features.RESTORE] * is_reshaped),
        write_features=features.including(index.write_features, [features.RESTORE]),
    )
