"""Takes the labels that no episode shows any more out of a table's files of labels."""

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

# Says for each episode id whether it may be live.
MayBeLive = Callable[[Array], Array]


def in_listed_segments(state: TableState) -> MayBeLive:
    """What the index alone tells of which episodes are live."""
    return IdRanges().with_ranges(*(IdRanges(each.episodes) for each in state.segments)).contains


def pruned_files(
    backend: ReadableBackend, index: Index, table: str, may_be_live: MayBeLive
) -> dict[LabelFile, bytes]:
    """New bytes for each file that has needless labels; empty if none of its labels is needed.

    Those are the labels of deleted and evicted episodes, and values that later files replace. An
    evicted episode that was unfinished keeps its labels, since its writer may add more to it.
    """
    state, pruned = index.table(table), {}
    layers = {
        file: labels.decode(backend.location, file.name, labels.read(backend, file.name))
        for file in state.labels
    }
    unfinished = [episode for layer in layers.values() for episode in layer.unfinished]
    later = labels.Labels()
    for file, layer in reversed(layers.items()):
        ids = np.fromiter(layer.labels, np.int64)
        ids = ids[(may_be_live(ids) | np.isin(ids, unfinished)) & ~state.deleted.contains(ids)]
        kept = labels.without_replaced({n: layer.labels[n] for n in ids.tolist()}, later)
        if kept != layer.labels:
            awaited = [episode for episode in layer.unfinished if episode in kept]
            kept = {episode: entries for episode, entries in kept.items() if entries}
            pruned[file] = labels.encode(index, table, kept, awaited) if kept or awaited else b""
        later = labels.combined([kept, later])
    return pruned


def commit(
    log: Log, committer: Committer, index: Index, table: str, pruned: Mapping[LabelFile, bytes]
) -> bool:
    """Put `pruned_files` in place. False if the table changed so that they could not be."""
    if not pruned:
        return True
    old, written = index.table(table).labels, {}
    for file, data in pruned.items():
        if data:
            written[file] = LabelFile(names.new_labels(log.index.version), len(data))
    new = tuple(written.get(file, file) for file in old if file in written or file not in pruned)

    def change(newest: Index) -> Index:
        state = newest.table(table)
        # A restore can make episodes live again.
        if state.labels != old or generation_of(newest, table) != generation_of(index, table):
            raise CommitConflict
        refuse_below_horizon(newest, (file.name for file in written.values()))
        return newest.with_table(table, replace(state, labels=new))

    with contextlib.suppress(CommitConflict, BelowHorizon, FileNotFoundError):
        for file, replacement in written.items():
            log.backend.write(replacement.name, [pruned[file]])
        committer.commit(change)
        return True
    return False
