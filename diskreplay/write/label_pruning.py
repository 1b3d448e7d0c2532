"""Removes the labels that can no longer be read from a table's label files.

*Labels* are the changes that `update_meta` makes to episodes' meta. A table lists its label files
oldest first, and a value in a later file replaces that key's value in an earlier file.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.segment.schema_changes import generation_of
from diskreplay.storage import labels, names
from diskreplay.storage.commit import BelowHorizon, CommitConflict, Committer, refuse_below_horizon
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import Index, LabelFile, TableState
from diskreplay.storage.log import Log
from diskreplay.storage.readable_backend import ReadableBackend

# Takes episode ids, and returns a mask that is False only for episodes that are surely not live.
MayBeLive = Callable[[Array], Array]


def in_listed_segments(state: TableState) -> MayBeLive:
    """Return a test that reads no file: whether an id is in the id ranges of a listed segment."""
    id_ranges = (IdRanges(segment.episodes) for segment in state.segments)
    return IdRanges().with_ranges(*id_ranges).contains


def pruned_files(
    backend: ReadableBackend, index: Index, table: str, may_be_live: MayBeLive
) -> dict[LabelFile, bytes]:
    """Return new content for each file that has needless labels; b"" if the whole file can go.

    Needless are the labels of deleted and evicted episodes, and values that later files replace.
    An evicted episode that was unfinished keeps its labels, since its writer may add more to it.
    """
    state = index.table(table)
    contents = {
        file: labels.decode(backend.location, file.name, labels.read(backend, file.name))
        for file in state.labels
    }
    unfinished = [episode for content in contents.values() for episode in content.unfinished]
    pruned = {}
    later_labels = labels.Labels()
    for file, content in reversed(contents.items()):
        ids = np.fromiter(content.labels, np.int64)
        is_needed = (may_be_live(ids) | np.isin(ids, unfinished)) & ~state.deleted.contains(ids)
        needed = {episode: content.labels[episode] for episode in ids[is_needed].tolist()}
        kept = labels.without_replaced(needed, later_labels)
        if kept != content.labels:
            # An episode whose values are all replaced is still in `kept`, so it stays unfinished.
            kept_unfinished = [episode for episode in content.unfinished if episode in kept]
            kept = {episode: entries for episode, entries in kept.items() if entries}
            if kept or kept_unfinished:
                pruned[file] = labels.encode(index, table, kept, kept_unfinished)
            else:
                pruned[file] = b""
        later_labels = labels.combined([kept, later_labels])
    return pruned


def commit(
    log: Log, committer: Committer, index: Index, table: str, pruned: Mapping[LabelFile, bytes]
) -> bool:
    """Write and commit what `pruned_files` returned for `index`, in place of the old files.

    Returns False, with the table unchanged, if its labels or its generation have changed since
    `index`, or if garbage collection may have deleted one of the new files.
    """
    if not pruned:
        return True
    old_files = index.table(table).labels
    replacements = {
        file: LabelFile(names.new_labels(log.index.version), len(data))
        for file, data in pruned.items()
        if data
    }
    new_files = tuple(
        replacements.get(file, file)
        for file in old_files
        if file in replacements or file not in pruned
    )

    def change(newest: Index) -> Index:
        state = newest.table(table)
        # The generation is checked because a restore can make episodes live again.
        if state.labels != old_files or generation_of(newest, table) != generation_of(index, table):
            raise CommitConflict
        refuse_below_horizon(newest, (file.name for file in replacements.values()))
        return newest.with_table(table, replace(state, labels=new_files))

    with contextlib.suppress(CommitConflict, BelowHorizon, FileNotFoundError):
        for file, replacement in replacements.items():
            log.backend.write(replacement.name, [pruned[file]])
        committer.commit(change)
        return True
    return False
