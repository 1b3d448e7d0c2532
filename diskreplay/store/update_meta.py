"""`Store.update_meta`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import UsageError, WrongTypeError
from diskreplay.read.live_steps import LiveSteps
from diskreplay.segment.column import to_json
from diskreplay.segment.schema_changes import generation_of
from diskreplay.storage import features, labels, names
from diskreplay.storage.commit import (
    BelowHorizon,
    CommitConflict,
    refuse_below_horizon,
    retry_with_new_names,
)
from diskreplay.storage.index import Index, LabelFile
from diskreplay.storage.labels import Labels
from diskreplay.store.handle import Handle

# Episodes that were labelled while open, and then evicted: the newest so many keep their labels.
_MOST_AWAITED = 10_000


def checked(ids: Array, entries: object) -> Labels:
    """A user's entries, for all ids or for each, in JSON's types."""
    if isinstance(entries, Mapping):
        return dict.fromkeys(ids.tolist(), json.loads(to_json("entries", entries)))
    if not isinstance(entries, Sequence | np.ndarray) or isinstance(entries, str):
        raise WrongTypeError(
            f'entries must be a dict such as {{"good": True}}, or a list with one for each id, '
            f"got {entries!r:.80}."
        )
    if len(entries) != len(ids):
        raise UsageError(f"Got {len(ids)} ids, but {len(entries)} dicts. Pass one for each id.")
    found = Labels()
    for episode_id, own in zip(ids.tolist(), entries, strict=True):
        validation.instance("Each of the entries", own, Mapping, "a dict")
        found[episode_id] = {**found.get(episode_id, {}), **json.loads(to_json("entries", own))}
    return found


def update_meta(handle: Handle, new: Labels) -> None:
    """Merge checked entries into the meta of live episodes."""
    writer, table = handle.writer().writer, handle.name
    handle.refuse_items()
    if not new:
        return

    def catch_up() -> None:
        writer.flush()
        writer.refresh()

    def write_and_commit(seen: Index, lead: int) -> None:
        files, kept, data = handle.read(_merged, seen, new)
        file = LabelFile(names.new_labels(seen.version + lead), len(data))
        with writer.reporting("Nothing was changed."):
            try:
                writer.write_files(partial(writer.log.backend.write, file.name, [data]), len(data))
                change = partial(_with_labels, seen, table, files, (*files[:kept], file))
                index = writer.commit_unwrapped(change)
            except FileNotFoundError as error:  # GC deleted the file while it was being written.
                raise BelowHorizon from error
            if writer.upkeep is not None:
                writer.upkeep.after_commit(index, busy=False)

    retry_with_new_names(writer.log, write_and_commit, catch_up=catch_up, also_on=(CommitConflict,))


def _merged(steps: LiveSteps, seen: Index, new: Labels) -> tuple[Sequence[LabelFile], int, bytes]:
    """The files so far, how many of them stay, and the one that takes the place of the others."""
    rows = steps.require_episodes(ids := np.fromiter(new, np.int64))
    unfinished = ids[~steps.are_finished(rows)].tolist()
    files, data = steps.labels.files, labels.encode(seen, steps.table, new, unfinished)
    if (kept := labels.count_files_left_unmerged(files, len(data))) < len(files):
        try:
            data = labels.encode(seen, steps.table, *_still_needed(steps, seen, kept, new))
        except UsageError:  # Together they are too large.
            kept = len(files)
    return files, kept, data


def _still_needed(
    steps: LiveSteps, seen: Index, start: int, new: Labels
) -> tuple[Labels, list[int]]:
    """Of the files from `start` on, and `new`: the labels, and the episodes that may grow."""
    layers = steps.labels.layers(start)
    found = labels.combined([*(layer.labels for layer in layers), new])
    rows = steps.find_episodes(ids := np.fromiter(found, np.int64))
    live, rows = ids[rows >= 0], rows[rows >= 0]
    evicted = np.setdiff1d(ids[~seen.table(steps.table).deleted.contains(ids)], live)
    gone = {n for layer in layers for n in layer.unfinished}.intersection(evicted.tolist())
    unfinished = sorted(gone)[-_MOST_AWAITED:] + live[~steps.are_finished(rows)].tolist()
    return {n: found[n] for n in [*live.tolist(), *unfinished]}, unfinished


def _with_labels(
    seen: Index, table: str, old: Sequence[LabelFile], new: tuple[LabelFile, ...], index: Index
) -> Index:
    state = index.table(table)
    if state.labels != tuple(old) or generation_of(index, table) != generation_of(seen, table):
        raise CommitConflict
    refuse_below_horizon(index, [new[-1].name])
    return replace(
        index.with_table(table, replace(state, labels=new)),
        batches=index.batches + 1,
        read_features=features.including(index.read_features, [features.LABELS]),
    )
